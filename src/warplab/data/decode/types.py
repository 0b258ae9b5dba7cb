"""The types, limits and errors of image decoding."""

import math
from dataclasses import dataclass, fields
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

MAX_PIXELS = 256_000_000  # the largest phone sensors have 200 million
MAX_VALUES = 4 * MAX_PIXELS  # over all bands and pages
NON_SQUARE_ASPECT = 1.1  # the aspect ratio above which the choice of `Preprocessing.fit` matters
MAX_AUTO_CROP_ASPECT = 1.52  # a camera's 3:2, plus a tolerance
STANDARD_BAND_COUNTS = (1, 3)  # grayscale and RGB, which can be converted to each other

ValueRange = tuple[float, float]


class ImageDecodeError(ValueError):
    """An image cannot be decoded. The message gives the reason, without the file name."""


class ValueRangeError(ImageDecodeError):
    """An array is in the wrong units, which also applies to the other arrays from its source."""


class Raster(NamedTuple):
    """A decoded image before band selection, scaling and resizing."""

    values: NDArray[Any]  # H×W×C in the source dtype, with orientation applied
    # Whether the last band is alpha. In TIFFs and arrays, it is often measured data instead.
    alpha: Literal["certain", "possible", "premultiplied"] | None = None
    nodata_value: float | None = None  # in addition to NaN
    patient_id: str | None = None
    is_array: bool = False


@dataclass(frozen=True)
class Preprocessing:
    """Settings that convert an image to a network input. Stored settings may omit defaults."""

    size: int
    channels: int
    # The 16-bit or float values that map to 0 and 255: one range for all bands, or one per band.
    intensity: ValueRange | tuple[ValueRange, ...] | None = None
    # timm's `crop_pct` for pretrained weights: decode in full, resize, then keep this fraction.
    crop: float | None = None
    resampling: str = "bicubic"
    stretch: bool = False  # resize to a square before applying `crop`
    # "crop", "pad" or "stretch". Older files may have "auto": crop up to MAX_AUTO_CROP_ASPECT.
    fit: str = "crop"
    pages: str = "first"
    bands: tuple[int, ...] | None = None  # 1-based band indices
    source_bands: int | None = None  # the band count before selecting `bands`
    blends: bool | None = None  # whether a TIFF's or an array's extra band is alpha
    # The dataset's stored size, if it exceeds `size`. `decode_image` resizes to it first.
    stored_size: int | None = None
    # With `crop`: the RGB value that pads a resized side shorter than `size`.
    border_color: tuple[int, ...] | None = None

    def __post_init__(self) -> None:
        if self.intensity is not None:  # JSON deserializes tuples as lists
            ranges = tuple(map(tuple, np.reshape(self.intensity, (-1, 2)).astype(float).tolist()))
            object.__setattr__(self, "intensity", ranges if len(set(ranges)) > 1 else ranges[0])
        if self.bands is not None:
            object.__setattr__(self, "bands", tuple(self.bands))
        if self.border_color is not None:
            object.__setattr__(self, "border_color", tuple(self.border_color))

    def to_dict(self) -> dict[str, Any]:
        required_keys = {"intensity", *(("resampling", "stretch") if self.crop else ())}
        field_values = ((field, getattr(self, field.name)) for field in fields(self))
        return {
            field.name: value
            for field, value in field_values
            if field.name in required_keys or value != field.default
        }

    @property
    def has_standard_bands(self) -> bool:
        return self.channels in STANDARD_BAND_COUNTS

    def supports_channels(self, band_count: int) -> bool:
        return band_count == self.channels or {band_count, self.channels} == {*STANDARD_BAND_COUNTS}

    def get_fit_mode(self, aspect: float) -> str:
        """Return the fit mode for an image whose longer-to-shorter side ratio is `aspect`."""
        if self.stretch:
            return "stretch"
        if self.fit != "auto":
            return self.fit
        return "stretch" if aspect > MAX_AUTO_CROP_ASPECT else "crop"


def validate_image_size(height: int, width: int, *other_dimensions: int) -> None:
    if height * width > MAX_PIXELS or math.prod((height, width, *other_dimensions)) > MAX_VALUES:
        raise create_size_error()


def create_size_error() -> ImageDecodeError:
    return ImageDecodeError(
        f"it has more than {MAX_PIXELS:,} pixels or {MAX_VALUES:,} values; "
        "downscale it or split it into tiles"
    )
