"""Infer the image, page and band axes of an array, and normalize its layout and dtype."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .types import STANDARD_BAND_COUNTS, ImageDecodeError, Preprocessing, Raster

MAX_UNAMBIGUOUS_BANDS = 4  # an axis this short is never a height or width
MIN_TYPICAL_SIDE = 16  # a shorter axis is rarely a height or width
CODEC_BYTES_PER_VALUE = 8  # an upper estimate of a codec's buffers; JPEG 2000 needs the most


@contextmanager
def detect_allocation_failure(value_count: int) -> Iterator[None]:
    """Raise MemoryError if a codec fails and buffers for `value_count` values cannot be allocated.

    Codecs report a failed allocation like a corrupt file, for example as "broken data stream".
    """
    try:
        yield
    except ImageDecodeError:
        raise
    except Exception:
        np.empty(CODEC_BYTES_PER_VALUE * value_count, np.uint8)  # its pages are never touched
        raise


def infer_band_axis(shape: Sequence[int]) -> int | None:
    """Return the band axis (0 or 2) of a 3-D image, or None if `shape` is ambiguous."""
    first, middle, last = shape
    heuristics = (
        (first <= MAX_UNAMBIGUOUS_BANDS, last <= MAX_UNAMBIGUOUS_BANDS),
        (middle == last, middle == first),  # the two spatial axes are equal
        (2 * first < min(middle, last), 2 * last < min(first, middle)),
    )
    return next(
        (0 if is_first else 2 for is_first, is_last in heuristics if is_first != is_last), None
    )


def is_channels_last(shape: Sequence[int]) -> bool:
    """Return whether the last of three axes is too short to be the width of a grayscale stack."""
    shorter, longer = sorted(shape[:2])
    return shape[2] <= MAX_UNAMBIGUOUS_BANDS or (
        2 * shape[2] < min(2 * MIN_TYPICAL_SIDE, shorter) and longer < 1.5 * shorter
    )


def is_one_image(shape: Sequence[int], preprocessing: Preprocessing | None) -> bool:
    """Return whether an array of `shape` is one image rather than a stack, for `preprocessing`."""
    if len(shape) != 3:
        return len(shape) < 3
    band_counts = (
        {preprocessing.channels, preprocessing.source_bands} - {*STANDARD_BAND_COUNTS, None}
        if preprocessing
        else set()
    )
    if is_channels_last(shape) or band_counts & {shape[0], shape[2]}:
        return True
    if preprocessing and preprocessing.channels == 3 == shape[0]:
        raise ImageDecodeError(
            f"{format_shape(shape)} may be one colour image or three greyscale images; pass four "
            "axes, as 1×3×H×W or 3×H×W×1"
        )
    return False


def convert_array_to_raster(values: NDArray[Any]) -> Raster:
    values = values[0] if values.ndim == 4 and len(values) == 1 else values
    if values.ndim == 2:
        values = values[..., None]
    elif values.ndim != 3:
        raise ImageDecodeError(f"an image is H×W, H×W×C or C×H×W, not {format_shape(values.shape)}")
    elif (axis := infer_band_axis(values.shape)) == 0:
        values = values.transpose(1, 2, 0)
    elif axis is None and len(set(values.shape)) > 1:  # three equal axes are read as H×W×C
        raise ImageDecodeError(
            f"the band axis of {format_shape(values.shape)} may be the first or the last; save it "
            "as a TIFF"
        )
    return Raster(
        normalize_dtype(values), "possible" if values.shape[2] == 4 else None, is_array=True
    )


def normalize_dtype(values: NDArray[Any]) -> NDArray[Any]:
    """Return `values` in native byte order, with bool and int8 converted to uint8."""
    if not values.size:
        raise ImageDecodeError("it has no pixels")
    if values.dtype.kind not in "buif":
        raise ImageDecodeError(f"its values are {values.dtype}, not real numbers")
    if values.dtype.kind == "b":
        return np.asarray(values * np.uint8(255))
    if values.dtype == np.int8:
        return np.asarray(values.view(np.uint8) ^ np.uint8(128))
    return values.astype(values.dtype.newbyteorder("="), copy=False)


def invert_values(values: NDArray[Any], bits: int) -> NDArray[Any]:
    if values.dtype.kind == "f":
        return np.asarray(1 - values)
    return np.asarray(2**bits - 1 - values if values.dtype.kind == "u" else ~values)


def validate_page_mode(page_count: int, description: str, page_mode: str) -> None:
    if page_count > 1 and page_mode == "auto":
        raise ImageDecodeError(
            f"it has {page_count:,} {description}; set data.pages to bands, or to first, middle, "
            "max or mean"
        )


def merge_pages(stack: NDArray[Any], page_mode: str) -> NDArray[Any]:
    """Reduce P×H×W×C to H×W×C according to `page_mode`, the `data.pages` setting."""
    if len(stack) == 1 or page_mode in ("first", "middle"):
        return np.asarray(stack[len(stack) // 2 if page_mode == "middle" else 0])
    if page_mode == "bands":
        return np.concatenate(stack, 2)
    if page_mode == "max":
        return np.asarray(np.fmax.reduce(stack))
    mean = np.asarray(stack.mean(0))
    return mean if stack.dtype.kind == "f" else mean.round().astype(stack.dtype)


def format_shape(shape: Sequence[int]) -> str:
    return "×".join(map(str, shape)) or "a scalar"
