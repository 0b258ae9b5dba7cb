"""Decode TIFF files, including the ImageJ, OME and GDAL extensions."""

import io
import logging
import math
import operator
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .arrays import (
    detect_allocation_failure,
    infer_band_axis,
    invert_values,
    merge_pages,
    normalize_dtype,
    validate_page_mode,
)
from .intensity import get_nodata_mask
from .types import ImageDecodeError, Raster, validate_image_size

TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
CR2_SIGNATURE = b"II*\0\x10\0\0\0CR\x02"
BAND_AXES = "CSE"  # tifffile's channels, samples and wavelengths
PAGE_KINDS = {"Z": "planes in depth", "T": "frames in time"}
ALPHA_KINDS: dict[int, Any] = {1: "premultiplied", 2: "possible"}


@contextmanager
def _silence_tifffile() -> Iterator[None]:
    """Drop the current thread's tifffile log records, which omit the file name."""
    logger, thread_id = logging.getLogger("tifffile"), threading.get_ident()

    def is_from_other_thread(record: logging.LogRecord) -> bool:
        return record.thread != thread_id

    logger.addFilter(is_from_other_thread)
    try:
        yield
    finally:
        logger.removeFilter(is_from_other_thread)


@_silence_tifffile()
def read_tiff(data: bytes, page_mode: str) -> Raster | None:
    """Decode a TIFF, or return None if Pillow must convert its color model (palette, CMYK)."""
    import tifffile

    # An OME header may name other files, which a server must not open for its clients.
    # tifffile's objects have reference cycles, so close the stream to free the data immediately.
    with io.BytesIO(data) as stream, tifffile.TiffFile(stream, _multifile=False) as file:
        if not (all_series := [series for series in file.series if not series.keyframe.is_mask]):
            raise ImageDecodeError("the file is truncated")
        main_series = max(all_series, key=lambda series: series.size)  # a thumbnail may come first
        page = main_series.keyframe
        matching_series = [series for series in all_series if series.shape == main_series.shape]
        photometric = tifffile.PHOTOMETRIC(page.photometric).name
        if file.is_dng or photometric in ("CFA", "LINEAR_RAW") or data.startswith(CR2_SIGNATURE):
            raise ImageDecodeError("it is a camera raw file; convert it to JPEG or TIFF")
        axes = "Q" + _get_series_axes(main_series)
        shape = (len(matching_series), *main_series.shape)
        axis_sizes = list(zip(axes, shape, strict=True))
        page_axes = [
            (axis, size) for axis, size in axis_sizes if axis not in "YX" + BAND_AXES and size > 1
        ]
        page_count = math.prod(size for _, size in page_axes)
        description = PAGE_KINDS.get("".join(axis for axis, _ in page_axes))
        validate_page_mode(
            page_count, description or "pages, which may be channels, depth or time", page_mode
        )
        if photometric == "YCBCR" and page.compression == tifffile.COMPRESSION.JPEG:
            photometric = "RGB"  # the JPEG codec converts to RGB
        is_direct_color = (
            photometric in ("MINISBLACK", "MINISWHITE", "RGB") or page.dtype == np.uint16
        )
        if not is_direct_color and (
            len(main_series) == 1 == page_count or (page_mode == "first" and "C" not in axes)
        ):
            return None
        validate_image_size(
            page.imagelength, page.imagewidth, math.prod(shape) // math.prod(page.shaped[2:4])
        )
        if not all(_is_page_complete(series[-1], len(data)) for series in matching_series):
            raise ImageDecodeError("the file is truncated")
        with detect_allocation_failure(math.prod(shape)):
            arrays = [series.asarray(maxworkers=1) for series in matching_series]
        stack = _reshape_to_pages(np.stack(arrays) if len(arrays) > 1 else arrays[0][None], axes)
        stack = _normalize_tiff_values(stack, page.bitspersample, photometric == "MINISWHITE")
        nodata_value = None
        with suppress(ValueError):  # for example, Windows spellings of NaN
            nodata_value = float(page.tags.valueof("GDAL_NODATA", "").replace(",", "."))
        if nodata_value is not None and page_count > 1 and stack.dtype != np.uint8:
            stack = np.where(get_nodata_mask(stack, nodata_value), np.float32("nan"), stack)
        values = merge_pages(stack, page_mode)
        alpha = None
        if values.shape[2] == page.samplesperpixel == (4 if photometric == "RGB" else 2):
            alpha = ALPHA_KINDS.get(page.extrasamples[-1]) if page.extrasamples else None
        return Raster(
            _apply_tiff_orientation(values, page.tags.valueof("Orientation", 1)),
            alpha,
            nodata_value,
        )


def _is_page_complete(page: Any, file_size: int) -> bool:
    """Detect a truncated or missing page, which tifffile would silently fill with zeros."""
    return (
        page is not None
        and max(map(operator.add, page.dataoffsets, page.databytecounts)) <= file_size
    )


def _get_series_axes(series: Any) -> str:
    """Return the axis codes, correcting for an H×W×C array that tifffile wrote as H pages."""
    return (
        "YXS" if series.axes == "QYX" and infer_band_axis(series.shape) == 2 else str(series.axes)
    )


def _reshape_to_pages(values: NDArray[Any], axes: str) -> NDArray[Any]:
    """Transpose and reshape `values` to P×H×W×C according to the tifffile codes in `axes`."""
    axis_indices = {"Y": 1, "X": 2} | dict.fromkeys(BAND_AXES, 3)
    output_axes = [axis_indices.get(axis, 0) for axis in axes]
    shape = [
        math.prod(
            size
            for size, output_axis in zip(values.shape, output_axes, strict=True)
            if output_axis == target_axis
        )
        for target_axis in range(4)
    ]
    return values.transpose(np.argsort(output_axes, kind="stable").tolist()).reshape(shape)


def _normalize_tiff_values(values: NDArray[Any], bit_depth: int, inverted: bool) -> NDArray[Any]:
    if values.dtype == np.uint8 and isinstance(bit_depth, int) and bit_depth < 8:
        values, bit_depth = (values * (255 / (2**bit_depth - 1))).round().astype(np.uint8), 8
    return normalize_dtype(invert_values(values, bit_depth) if inverted else values)


def _apply_tiff_orientation(values: NDArray[Any], orientation: int) -> NDArray[Any]:
    values = values.swapaxes(0, 1) if orientation in (5, 6, 7, 8) else values
    values = values[::-1] if orientation in (3, 4, 7, 8) else values
    return values[:, ::-1] if orientation in (2, 3, 6, 7) else values
