"""The decode worker: decode a chunk of images and compute the metadata for splitting."""

import hashlib
import os
import re
import signal
import threading
import time
from typing import Any

import numpy as np
from numpy.typing import NDArray

from warplab.data.decode import ImageDecodeError, Preprocessing, decode_image, resize_to_square
from warplab.data.decode.formats import JPEG_SIGNATURE, is_heic, load_raster, read_file
from warplab.data.decode.intensity import compute_band_ranges, convert_to_uint8, select_bands
from warplab.data.decode.types import Raster, ValueRangeError
from warplab.data.process_settings import ignore_warnings
from warplab.data.source import EncodedImage

# Five `ImageRecord` fields: content hash, pixel hash, color flag, band ranges and patient hash.
# A plain tuple is much faster to send between processes.
DecodedMetadata = tuple[int, int, bool, str | None, int | None]
# The N×H×W×C pixels of the readable images, and each image's metadata or decode error message.
DecodedChunk = tuple[NDArray[np.uint8], list[DecodedMetadata | str | None]]


class ImageMemoryError(MemoryError):
    """Decoding ran out of memory. The only argument is the image's index in its chunk."""


def decode_chunk(
    images: list[EncodedImage], preprocessing: Preprocessing, for_dataset: bool
) -> DecodedChunk:
    """Decode `images`, recording an error message for each unreadable one.

    Unless `for_dataset`, the images are model inputs: their metadata is None, and values outside
    the model's intensity scale raise `ValueRangeError`.
    """
    pixels = np.empty(
        (len(images), preprocessing.size, preprocessing.size, preprocessing.channels), np.uint8
    )
    results: list[DecodedMetadata | str | None] = []
    decoded_count = 0
    with ignore_warnings():  # decoder warnings do not name the file
        for image in images:
            try:
                decoded = (
                    _decode_with_metadata(image, preprocessing)
                    if for_dataset
                    else (decode_image(image, preprocessing), None)
                )
            except MemoryError:
                raise ImageMemoryError(len(results)) from None
            except ValueRangeError:
                raise
            except ImageDecodeError as error:
                results.append(str(error))
            else:
                pixels[decoded_count] = decoded[0]
                results.append(decoded[1])
                decoded_count += 1
    return pixels[:decoded_count], results


def initialize_worker(parent_pid: int) -> None:
    """Ignore SIGINT, which the parent handles, and exit when the parent dies for any reason."""

    def poll_parent() -> None:
        while os.getppid() == parent_pid:
            time.sleep(0.5)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=poll_parent, daemon=True).start()


def compute_channel_ranges(raster: Raster, channels: int) -> NDArray[np.float64]:
    """Return `channels`×2 (min, max), even if `raster` has a different number of bands."""
    ranges = compute_band_ranges(raster)
    if np.isnan(ranges).all():
        raise ImageDecodeError("it has no finite value")
    if len(ranges) == channels:
        return ranges
    return np.tile([np.nanmin(ranges), np.nanmax(ranges)], (channels, 1))


def _decode_with_metadata(
    image: EncodedImage, preprocessing: Preprocessing
) -> tuple[NDArray[np.uint8], DecodedMetadata]:
    data = read_file(image) if isinstance(image, str) else image
    full_raster = load_raster(data, preprocessing)
    raster, opacity = select_bands(full_raster, preprocessing)
    is_high_bit_depth = raster.values.dtype != np.uint8
    ranges_hex = None
    if is_high_bit_depth:
        ranges_hex = compute_channel_ranges(raster, preprocessing.channels).tobytes().hex()
    pixels = resize_to_square(
        convert_to_uint8(raster, opacity, preprocessing.intensity), preprocessing
    )
    # The decoded resolution of a JPEG or HEIC depends on the target size, so hash its file bytes.
    is_photo = isinstance(data, bytes) and (data.startswith(JPEG_SIGNATURE) or is_heic(data))
    content_hash = hash_content(
        data if is_photo and isinstance(data, bytes) else full_raster.values
    )
    pixel_hash = (
        content_hash if pixels is full_raster.values and not is_photo else hash_content(pixels)
    )
    patient_hash = hash_patient_id(full_raster.patient_id) if full_raster.patient_id else None
    return pixels, (content_hash, pixel_hash, raster.values.shape[2] == 3, ranges_hex, patient_hash)


def hash_patient_id(identifier: str) -> int:
    """Hash `identifier`, ignoring case, whitespace and leading zeros, which spreadsheets drop."""
    text = " ".join(identifier.casefold().split())
    return hash_content(re.sub(r"^0+(?=\d+$)", "", text).encode(errors="replace"))


def hash_content(data: bytes | NDArray[Any]) -> int:
    buffer = data if isinstance(data, bytes) else np.ascontiguousarray(data).data
    return int.from_bytes(hashlib.sha256(buffer).digest()[:8])
