"""Estimate the intensity range of 16-bit or float images, and validate their contrast."""

import logging
import math

import numpy as np
from numpy.typing import NDArray

from warplab.core.errors import WarplabError
from warplab.data.decode.intensity import choose_display_range
from warplab.data.decode.types import ValueRange
from warplab.data.prepare.decode_buffer import DecodeBuffer, ImageRecord
from warplab.data.process_settings import ignore_warnings

logger = logging.getLogger(__name__)


OUTLIER_FRACTION = 0.01  # of the images at each end, such as those with an undeclared no-data value
# Three bands share one range, preserving color balance, if each covers this fraction of it.
MIN_SHARED_COVERAGE = 0.25
# Up to this many pixel values, any change of range triggers a second decode.
MAX_REDECODE_VALUES = 2**26
# Limits for keeping the sampled range, as fractions of it.
MAX_CLIPPED_FRACTION, MIN_COVERAGE = 0.1, 0.5
FLAT_TOLERANCE, MAX_FLAT_FRACTION, MAX_FLATTENED_FRACTION, MIN_CHECKED_IMAGES = 3, 0.9, 0.6, 10
MAX_CHECKED_IMAGES, MAX_CHECKED_BYTES = 200, 2**23

Ranges = tuple[ValueRange, ...]


def can_set_range(split: str | None) -> bool:
    return split not in ("val", "test")


def compute_value_ranges(image_ranges: NDArray[np.float64]) -> Ranges:
    """Return each band's range, or one shared range, from N×C×2 per-image (min, max) values."""
    with ignore_warnings():  # NumPy warns about an all-NaN band
        lows = np.nanquantile(image_ranges[..., 0], OUTLIER_FRACTION, 0, method="lower")
        highs = np.nanquantile(image_ranges[..., 1], 1 - OUTLIER_FRACTION, 0, method="higher")
    lows, highs = np.nan_to_num(lows), np.nan_to_num(highs)
    if len(lows) == 3 and (highs - lows).min() >= MIN_SHARED_COVERAGE * (highs.max() - lows.min()):
        lows, highs = lows.min(keepdims=True), highs.max(keepdims=True)
    return tuple(map(choose_display_range, lows.tolist(), highs.tolist()))


def refit_value_ranges(decode_buffer: DecodeBuffer, value_count: int) -> Ranges | None:
    """Return the ranges over all images, or None if the buffer's sampled ranges are adequate."""
    records = [record for record in decode_buffer.records if record.band_ranges_hex]
    if not (records := [record for record in records if can_set_range(record.split)] or records):
        return None
    ranges = compute_value_ranges(_parse_ranges(records))
    if not decode_buffer.preprocessing.intensity:
        return ranges
    (low, high), (new_low, new_high) = (
        np.reshape(bounds, (-1, 2)).T for bounds in (decode_buffer.preprocessing.intensity, ranges)
    )
    clipped_fraction = np.maximum(low - new_low, new_high - high) / (high - low)
    is_acceptable = (clipped_fraction <= MAX_CLIPPED_FRACTION) & (
        new_high - new_low >= MIN_COVERAGE * (high - low)
    )
    is_equal = (low == new_low) & (high == new_high)
    is_adequate = is_equal if value_count <= MAX_REDECODE_VALUES else is_acceptable
    return None if is_adequate.all() else ranges


def validate_contrast(decode_buffer: DecodeBuffer) -> None:
    """Raise WarplabError if most sampled images decode to the same constant color."""
    if len(decode_buffer.records) < MIN_CHECKED_IMAGES:
        return
    sample_size = min(
        MAX_CHECKED_IMAGES,
        max(MIN_CHECKED_IMAGES, MAX_CHECKED_BYTES // math.prod(decode_buffer.image_shape)),
    )
    step = math.ceil(len(decode_buffer.records) / sample_size)
    images = decode_buffer.read_strided(step)
    records = decode_buffer.records[::step]
    intensity = decode_buffer.preprocessing.intensity
    tolerance = FLAT_TOLERANCE if intensity else 0  # 8-bit images are not rescaled, however faint
    is_flat = np.array([_is_flat(image, tolerance) for image in images])
    if is_flat.any():
        colors = images[:, 0, 0]
        is_flat &= abs(colors - np.median(colors[is_flat], 0)).max(1) <= FLAT_TOLERANCE
    # Images that are constant after scaling, although their source values vary.
    is_flattened = is_flat & [
        bool(record.band_ranges_hex) and (np.diff(_parse_ranges([record])) > 0).any()
        for record in records
    ]
    if is_flat.mean() < MAX_FLAT_FRACTION and is_flattened.mean() < MAX_FLATTENED_FRACTION:
        if is_flattened.any():
            logger.info(
                f"About {is_flattened.mean():.0%} of the images are a constant colour after "
                "intensity scaling, although their files are not. If their value range differs "
                "from the rest, convert all files to one scale."
            )
        return
    if intensity and is_flattened.any():
        cause = (
            f"The intensity range is {np.min(intensity):g} to {np.max(intensity):g}, so some may "
            "have a no-data value or another scale; set data.range to the range of the valid values"
        )
    else:
        cause = (
            "They may be blank, transparent, or have their content near an edge "
            "or in another band; inspect some, and check data.fit and data.bands"
        )
    raise WarplabError(
        f"{is_flat.mean():.0%} of the images are a constant colour after preprocessing. {cause}."
    )


def _parse_ranges(records: list[ImageRecord]) -> NDArray[np.float64]:
    """Return the N×C×2 (min, max) values stored in the `band_ranges_hex` of `records`."""
    hex_text = "".join(record.band_ranges_hex or "" for record in records)
    return np.frombuffer(bytes.fromhex(hex_text)).reshape(len(records), -1, 2)


def _is_flat(image: NDArray[np.uint8], tolerance: int) -> bool:
    bands = image.transpose(2, 0, 1)
    return all(np.ptp(band) <= tolerance for band in bands)
