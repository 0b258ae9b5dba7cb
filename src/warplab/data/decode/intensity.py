"""Select an image's bands and scale its values to uint8."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from .types import ImageDecodeError, Preprocessing, Raster, ValueRange, ValueRangeError

MAX_OVERSHOOT = 0.5  # the largest excursion beyond [0, 1] after bicubic resizing
# If a larger fraction of values is over 0.1 outside [0, 1], the data is zero-centered.
MAX_CLIPPED_VALUE_FRACTION = 0.15
MAX_STANDARDIZED_VALUE = 8  # upper bound after division by the standard deviation
# The fraction of nonzero pixels that must be fully opaque in an alpha band, by `Raster.alpha`.
MIN_OPAQUE_FRACTION_CERTAIN = 0.1
MIN_OPAQUE_FRACTION_POSSIBLE = 0.75
TRIM_FRACTION = 0.001  # trimmed from each tail of a band, to exclude hot pixels
RANGE_SAMPLE_SIZE = 2**14


def has_alpha_band(raster: Raster) -> bool:
    """Return whether the last band appears to be alpha rather than measured data."""
    if not raster.alpha:
        return False
    band = raster.values[..., -1]
    visible = band[band > 0]
    opaque_count = np.count_nonzero(visible == _get_opaque_value(band))
    if raster.alpha == "certain":
        return bool(
            opaque_count >= MIN_OPAQUE_FRACTION_CERTAIN * len(visible) or band.min() == band.max()
        )
    return bool(opaque_count and opaque_count >= MIN_OPAQUE_FRACTION_POSSIBLE * len(visible))


def select_bands(
    raster: Raster, preprocessing: Preprocessing
) -> tuple[Raster, NDArray[np.uint8] | None]:
    """Return the raster with the configured bands, and its H×W opacity or None."""
    values, band_count, opacity = raster.values, raster.values.shape[2], None
    if not (raster.alpha or preprocessing.bands) and band_count == preprocessing.channels:
        return raster, None
    expected_count = preprocessing.source_bands or preprocessing.channels
    if raster.alpha and band_count != expected_count:
        if raster.alpha == "certain" or (
            has_alpha_band(raster) if preprocessing.blends is None else preprocessing.blends
        ):
            opacity = _scale_to_uint8(values[..., -1:], (0, _get_opaque_value(values)))[..., 0]
        values, band_count = values[..., :-1], band_count - 1
    if preprocessing.bands and band_count == expected_count:
        values = values[..., np.subtract(preprocessing.bands, 1)]
    elif not preprocessing.supports_channels(band_count):
        noun = "bands" if band_count > 1 else "band"
        raise ImageDecodeError(
            f"it has {band_count} {noun} instead of {expected_count}; all images of a dataset or "
            "model need the same bands, which data.bands selects"
        )
    return raster._replace(values=values), opacity


def convert_to_uint8(
    raster: Raster, opacity: NDArray[np.uint8] | None, intensity: Any
) -> NDArray[np.uint8]:
    """Scale to uint8, compositing transparent pixels on white and setting nodata pixels to 0."""
    values = raster.values
    if values.dtype != np.uint8:
        ranges = np.reshape(intensity or infer_value_range(raster), (-1, 2))
        if len(ranges) != values.shape[2]:
            ranges = np.array([[ranges.min(), ranges.max()]])  # one range for all bands
        values = _scale_to_uint8(values, (ranges[:, 0], ranges[:, 1]))
        if raster.nodata_value is not None:
            values[get_nodata_mask(raster.values, raster.nodata_value)] = 0
    if opacity is None:
        return values
    if raster.alpha == "premultiplied":
        return np.asarray(np.minimum(values, opacity[..., None]) + ~opacity[..., None])
    image = Image.fromarray(np.dstack([values, opacity]))
    background = Image.new(image.mode[:-1], image.size, "white")
    background.paste(image, mask=image)
    return np.array(background).reshape(values.shape)


def compute_band_ranges(raster: Raster) -> NDArray[np.float64]:
    """Return each band's trimmed minimum and maximum as C×2, or NaN if it has no valid values."""
    values = raster.values
    step = int((values[..., 0].size / RANGE_SAMPLE_SIZE) ** 0.5) | 1  # odd, for a Bayer pattern
    sample = values[::step, ::step].transpose(2, 0, 1).reshape(values.shape[2], -1)
    ranges = _compute_trimmed_ranges(sample, raster.nodata_value)
    # The sample can miss all nonzero pixels of a sparse image.
    if step > 1 and not (ranges[:, 1] > ranges[:, 0]).all():
        ranges = _compute_trimmed_ranges(values.reshape(-1, values.shape[2]).T, raster.nodata_value)
    return ranges


def choose_display_range(low: float, high: float) -> ValueRange:
    """Return the values that map to 0 and 255.

    This is a standard range if the data spans over a quarter of it, and otherwise the data's range.
    """
    for maximum, tolerance in ((1.0, 0.05), (255.0, 0), (65535.0, 0)):
        if (
            low >= -tolerance
            and high <= maximum + tolerance
            and (high - low > maximum / 4 or high == low)
        ):
            return 0.0, maximum
    return low, high if high > low else low + max(abs(low), 1.0)


def infer_value_range(raster: Raster) -> ValueRange:
    """Return the range for an 8-bit model, preserving images that were cast or divided by 255."""
    ranges, dtype = compute_band_ranges(raster), raster.values.dtype
    low, high = float(np.fmin.reduce(ranges[:, 0])), float(np.fmax.reduce(ranges[:, 1]))
    if np.isnan(low):
        raise ImageDecodeError("it has no finite value")
    if dtype.kind == "f" and low >= -MAX_OVERSHOOT and high <= 1 + MAX_OVERSHOOT:
        return 0.0, 1.0
    if dtype == np.uint16 and raster.is_array:
        return 0.0, 65535.0
    if low >= 0 and high <= 255 and dtype != np.uint16 and (dtype.kind != "f" or high > 255 / 4):
        return 0.0, 255.0
    return choose_display_range(low, high)


def validate_value_range(raster: Raster, intensity: Any) -> None:
    """Raise `ValueRangeError` if an array is not in the model's units.

    The scale of an array is fixed per model and does not depend on the values of an image or batch.
    """
    values = raster.values
    if not raster.is_array or values.dtype == np.uint8:
        return
    if intensity:
        low, high = np.min(intensity), np.max(intensity)
        is_rescaled = (
            high - low > 100
            and np.abs(values).max() < MAX_STANDARDIZED_VALUE
            and (values % 1).any()
        )
        if is_rescaled or ((low, high) == (0, 1) and np.median(values) > MAX_STANDARDIZED_VALUE):
            raise ValueRangeError(
                f"{_describe_value_range(raster)}, but the model was trained on {low:g} to "
                f"{high:g}; use the same units"
            )
        return
    if values.dtype.kind == "f":
        is_in_range = (
            infer_value_range(raster) == (0, 1)
            and (np.abs(values - 0.5) > 0.6).mean() < MAX_CLIPPED_VALUE_FRACTION
        )
        requirement = "floats must be from 0 to 1"
    elif values.dtype == np.uint16:
        is_in_range = not 0 < values.max() < 2**14
        requirement = "uint16 values must use the scale 0 to 65535"
    else:
        is_in_range = infer_value_range(raster) == (0, 255)
        requirement = "integers must be from 0 to 255"
    if not is_in_range:
        raise ValueRangeError(
            f"{_describe_value_range(raster)}, but {requirement}; scale them, or pass uint8"
        )


def _describe_value_range(raster: Raster) -> str:
    return f"its values are from {np.nanmin(raster.values):g} to {np.nanmax(raster.values):g}"


def _get_opaque_value(values: NDArray[Any]) -> int:
    return 1 if values.dtype.kind == "f" else 65535 if values.dtype == np.uint16 else 255


def get_nodata_mask(values: NDArray[Any], nodata_value: float) -> NDArray[np.bool_]:
    if values.dtype.kind == "f":  # the value may be rounded in the TIFF tag
        return np.isclose(values, np.float64(nodata_value), 1e-5, 0)
    return np.asarray(values == nodata_value)


def _scale_to_uint8(values: NDArray[Any], value_range: tuple[Any, Any]) -> NDArray[np.uint8]:
    if values.dtype == np.uint8:
        return values
    low, high = (np.asarray(bound, float) for bound in value_range)
    compute_dtype = np.float32 if np.abs(low).max() < 2**14 * (high - low).min() else np.float64
    with np.errstate(over="ignore"):
        scaled = np.subtract(values, low.astype(compute_dtype), dtype=compute_dtype)
        scaled *= (255 / (high - low)).astype(compute_dtype)
    np.fmin(np.fmax(scaled, 0, out=scaled), 255, out=scaled)  # NaN becomes 0
    return np.asarray(np.rint(scaled, out=scaled).astype(np.uint8))


def _compute_trimmed_ranges(rows: NDArray[Any], nodata_value: float | None) -> NDArray[np.float64]:
    if nodata_value is not None:
        rows = np.where(get_nodata_mask(rows, nodata_value), np.nan, rows)
    last_index = np.full(len(rows), rows.shape[1] - 1)
    if rows.dtype.kind == "f" and not (finite := np.isfinite(rows)).all():
        rows, last_index = np.where(finite, rows, np.nan), finite.sum(1) - 1
    # Most CPUs have vectorized sorting for 32-bit values but not for 16-bit values.
    sorted_rows = rows.astype(np.float32 if rows.itemsize < 4 else rows.dtype, order="C")
    sorted_rows.sort()
    trim_count = np.rint(TRIM_FRACTION * last_index).astype(int)
    indices = np.stack([trim_count, last_index - trim_count, 0 * last_index, last_index], 1)
    bounds = np.take_along_axis(sorted_rows, indices, 1).astype(float)
    return np.where(bounds[:, 1:2] > bounds[:, :1], bounds[:, :2], bounds[:, 2:])
