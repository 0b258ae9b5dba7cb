"""Decode DICOM files in the modality's units, with high values as white."""

import io
from typing import Any

import numpy as np

from .arrays import (
    detect_allocation_failure,
    invert_values,
    merge_pages,
    normalize_dtype,
    validate_page_mode,
)
from .types import ImageDecodeError, Raster, validate_image_size

RADIOGRAPH_MODALITIES = ("CR", "DX", "MG")  # unitless, with a vendor-specific bit depth


def is_dicom(header: bytes) -> bool:
    return header[128:132] == b"DICM"


def read_dicom(data: bytes, page_mode: str) -> Raster:
    import pydicom

    pixels: Any = pydicom.pixels
    dataset: Any = pydicom.dcmread(io.BytesIO(data))
    if "Rows" not in dataset:
        raise ImageDecodeError("it is a DICOM file without pixel data")
    frame_count = int(dataset.get("NumberOfFrames") or 1)
    validate_page_mode(frame_count, "frames", page_mode)
    validate_image_size(dataset.Rows, dataset.Columns, frame_count, dataset.SamplesPerPixel)
    transfer_syntax = dataset.file_meta.TransferSyntaxUID
    if not pixels.get_decoder(transfer_syntax).is_available:
        raise ImageDecodeError(
            f"its compression is {transfer_syntax.name}; run `pip install python-gdcm`"
        )
    with detect_allocation_failure(
        frame_count * dataset.Rows * dataset.Columns * dataset.SamplesPerPixel
    ):
        stored_values = pixels.pixel_array(dataset)
    photometric, bit_depth = dataset.PhotometricInterpretation, int(dataset.get("BitsStored") or 0)
    values = (
        pixels.apply_color_lut(stored_values, dataset)
        if photometric == "PALETTE COLOR"
        else stored_values
    )
    if photometric == "MONOCHROME1":
        values = invert_values(values, bit_depth)
    # Enhanced DICOM stores the rescale parameters in the shared functional groups.
    (shared_groups, *_) = dataset.get("SharedFunctionalGroupsSequence") or [{}]
    (rescale, *_) = shared_groups.get("PixelValueTransformationSequence") or [dataset]
    slope = float(rescale.get("RescaleSlope") or 1)
    intercept = float(rescale.get("RescaleIntercept") or 0)
    if "ModalityLUTSequence" in dataset:
        values = pixels.apply_modality_lut(values, dataset)
    elif (slope, intercept) != (1, 0):
        values = values * np.float32(slope) + np.float32(intercept)
    if dataset.get("Modality") in RADIOGRAPH_MODALITIES and 8 < bit_depth < 16:
        values = values.astype(np.float32) * 2 ** (16 - bit_depth)
    padding = dataset.get("PixelPaddingValue")
    if padding is not None and bit_depth > 8 and values.shape == stored_values.shape:
        # A negative padding value is often stored as unsigned.
        padding = np.array(padding).astype(stored_values.dtype)
        values = np.where(stored_values == padding, np.float32("nan"), values)
    stack = normalize_dtype(values).reshape(frame_count, dataset.Rows, dataset.Columns, -1)
    return Raster(
        merge_pages(stack, page_mode), patient_id=str(dataset.get("PatientID") or "") or None
    )
