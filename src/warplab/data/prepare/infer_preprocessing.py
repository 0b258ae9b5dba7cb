"""Resolve the `auto` preprocessing settings from a sample of the images."""

import io
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from statistics import median_low
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from warplab.core.config.data import MIN_SIZE, DataConfig
from warplab.core.errors import WarplabError
from warplab.data.decode import ImageDecodeError, Preprocessing
from warplab.data.decode.formats import (
    GRAYSCALE_MODES,
    HEADER_BYTES,
    is_scientific,
    load_raster,
    open_image,
    read_file,
)
from warplab.data.decode.intensity import compute_band_ranges, has_alpha_band
from warplab.data.decode.types import STANDARD_BAND_COUNTS, Raster
from warplab.data.prepare.intensity import can_set_range, compute_value_ranges
from warplab.data.process_settings import ignore_warnings
from warplab.data.source import EncodedImage, ImageSource, count_bytes

SMALL_SIZE = 64  # the largest input size at which training from scratch is practical on a CPU
AUTO_SIZES = (224, 112)  # for pretrained weights; the first that fits in AUTO_BYTES is used
AUTO_BYTES = 8 * 2**30
AUTO_FIT = "stretch"  # keeps the whole image; see benchmarks/fit_modes.py
ASPECT_QUANTILES = np.linspace(0.05, 0.95, 19)
SAMPLE_SIZE = 200
MAX_SCANNED_IMAGES = 20_000  # sample only the first images, as skipping through a stream is slow
LARGE_FILE_BYTES = 2**16  # larger files are slow to decode, so fewer of them are sampled
LARGE_FILE_SAMPLE_INTERVAL, MIN_LARGE_FILE_SAMPLES = 32, 8


class ImageStats(NamedTuple):
    sides: tuple[int, ...]
    bands: int  # excluding alpha
    stored_bands: int  # including alpha
    band_ranges: NDArray[np.float64] | None = None  # C×2, for 16-bit or float images
    has_alpha_mask: bool | None = None  # whether a non-constant extra band appears to be alpha

    @property
    def aspect(self) -> float:
        return max(self.sides) / min(self.sides)


class SourceStats(NamedTuple):
    """Statistics of a sample. Decoding detects any color or bit depth that the sample misses."""

    preprocessing: Preprocessing
    side: int  # median side length: the shorter side if images are cropped, else the longer
    aspect: float  # median aspect ratio
    value_count: int  # approximate number of pixel values in the source
    aspects: list[float]  # the distinct aspect ratios at ASPECT_QUANTILES


def infer_preprocessing(source: ImageSource, config: DataConfig) -> SourceStats:
    fit = AUTO_FIT if config.fit == "auto" else config.fit
    preprocessing = Preprocessing(SMALL_SIZE, 1, fit=fit, pages=config.pages)
    with ignore_warnings():
        sample = list(_sample_image_stats(source, preprocessing))
    min_bands = max(config.bands or [1])
    # If no sampled image is readable, use a placeholder; decoding reports the errors.
    sample = sample or [ImageStats((SMALL_SIZE, SMALL_SIZE), min_bands, min_bands)]
    preprocessing = _resolve_bands(preprocessing, sample, config)
    side = median_low((min if fit == "crop" else max)(stats.sides) for stats in sample)
    sizes = (min(max(side, MIN_SIZE), size) for size in (*AUTO_SIZES, SMALL_SIZE))
    plane_count = source.count * preprocessing.channels
    auto_size = next(
        size for size in sizes if size <= SMALL_SIZE or plane_count * size**2 <= AUTO_BYTES
    )
    preprocessing = replace(preprocessing, size=auto_size if config.size == "auto" else config.size)
    band_indices = (
        np.subtract(preprocessing.bands, 1)
        if preprocessing.bands
        else np.arange(preprocessing.channels)
    )
    band_ranges = [
        stats.band_ranges[band_indices]
        for stats in sample
        if stats.band_ranges is not None and len(stats.band_ranges) > band_indices.max()
    ]
    if config.range != "auto":
        preprocessing = replace(preprocessing, intensity=(config.range[0], config.range[1]))
    elif band_ranges:
        preprocessing = replace(
            preprocessing, intensity=compute_value_ranges(np.array(band_ranges))
        )
    aspects = [round(stats.aspect, 2) for stats in sample]
    quantiles = np.unique(np.quantile(aspects, ASPECT_QUANTILES, method="nearest")).tolist()
    return SourceStats(preprocessing, side, median_low(aspects), plane_count * side**2, quantiles)


def get_from_scratch_input_size(stored_size: int, config: DataConfig) -> int:
    """Return the input size of networks that are trained from scratch.

    It is `stored_size` if `data.size` is set to at most 224, and otherwise at most SMALL_SIZE.
    """
    if config.size != "auto" and stored_size <= 224:
        return stored_size
    return min(stored_size, SMALL_SIZE)


def _resolve_bands(
    preprocessing: Preprocessing, sample: list[ImageStats], config: DataConfig
) -> Preprocessing:
    band_counts = [stats.bands for stats in sample]
    standard_band_count = 3 if max(band_counts) >= 3 else 1
    frequencies = Counter(
        standard_band_count if n in STANDARD_BAND_COUNTS else n for n in band_counts
    )
    band_count = frequencies.most_common(1)[0][0]
    alpha_votes = [stats.has_alpha_mask for stats in sample if stats.has_alpha_mask is not None]
    if alpha_votes:
        preprocessing = replace(
            preprocessing, blends=not config.bands and 2 * sum(alpha_votes) > len(alpha_votes)
        )
    if not config.bands:
        return replace(
            preprocessing, channels=band_count if config.channels == "auto" else config.channels
        )
    if max(config.bands) > band_count:  # the requested band may be the presumed alpha band
        band_count = median_low(stats.stored_bands for stats in sample)
    if max(config.bands) > band_count:
        raise WarplabError(
            f"data.bands includes band {max(config.bands)}, but the images have {band_count}; use "
            f"band numbers from 1 to {band_count}."
        )
    bands = tuple(config.bands)
    return replace(preprocessing, channels=len(bands), bands=bands, source_bands=band_count)


def _sample_image_stats(source: ImageSource, preprocessing: Preprocessing) -> Iterator[ImageStats]:
    """Yield the statistics of a sample of `source`.

    Only one in `stride` large files is decoded, and its statistics are repeated `stride` times.
    """
    step = max(1, min(source.count, MAX_SCANNED_IMAGES) // SAMPLE_SIZE)
    large_sample_size = max(MIN_LARGE_FILE_SAMPLES, source.count // LARGE_FILE_SAMPLE_INTERVAL)
    stride = max(1, min(source.count, SAMPLE_SIZE) // large_sample_size)
    large_count = 0
    for item in source.slice_items(0, MAX_SCANNED_IMAGES, step):
        with suppress(ImageDecodeError, OSError):
            if stats := _read_header_stats(item.image):
                yield stats
                continue
            is_small = _get_byte_count(item.image) < LARGE_FILE_BYTES
            if not is_small:
                large_count += 1
            if is_small or large_count % stride == 0:
                stats = _compute_pixel_stats(item.image, preprocessing)
                stats = stats if can_set_range(item.split) else stats._replace(band_ranges=None)
                yield from [stats] * (1 if is_small else stride)


def _get_byte_count(image: EncodedImage) -> int:
    if isinstance(image, str):
        return os.path.getsize(image)  # noqa: PTH202
    return count_bytes(image)


def _read_header_stats(image: EncodedImage) -> ImageStats | None:
    """Return statistics from the file header, or None if they require decoding the pixels."""
    if isinstance(image, Raster) and image.values.dtype == np.uint8 and not image.alpha:
        height, width, band_count = image.values.shape
        return ImageStats((width, height), band_count, band_count)
    if not isinstance(image, str | bytes):
        return None
    header = image if isinstance(image, bytes) else read_file(image, HEADER_BYTES)
    if is_scientific(header):
        return None
    with open_image(io.BytesIO(image) if isinstance(image, bytes) else image, header) as opened:
        bands = 1 if opened.mode in GRAYSCALE_MODES else 3
        return None if opened.mode == "RGBA" else ImageStats(opened.size, bands, bands)


def _compute_pixel_stats(image: EncodedImage, preprocessing: Preprocessing) -> ImageStats:
    raster = load_raster(image, preprocessing)
    height, width, count = raster.values.shape
    band_ranges = None if raster.values.dtype == np.uint8 else compute_band_ranges(raster)
    if raster.alpha in (None, "certain"):
        return ImageStats((width, height), count - has_alpha_band(raster), count, band_ranges)
    if np.ptp(raster.values[..., -1]) == 0:
        return ImageStats((width, height), count - 1, count, band_ranges)
    has_alpha_mask = has_alpha_band(raster)
    # An array has no alpha metadata, and its mask band, such as a cloud mask, may be data.
    band_count = count - 1 if has_alpha_mask and not raster.is_array else count
    return ImageStats((width, height), band_count, count, band_ranges, has_alpha_mask)
