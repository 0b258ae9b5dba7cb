"""Resize an image to a square by cropping, padding or stretching."""

import math

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from .pillow_limits import raise_pillow_limits
from .types import STANDARD_BAND_COUNTS, Preprocessing

MAX_ASPECT_RATIO = 32


def resize_to_square(
    values: NDArray[np.uint8], preprocessing: Preprocessing, from_file: bool = False
) -> NDArray[np.uint8]:
    """Resize H×W×C to size×size×channels.

    Unless `from_file` is set, an array of that size is a network input and is not cropped again.
    """
    size, channels = preprocessing.size, preprocessing.channels
    should_crop = bool(preprocessing.crop) and (from_file or values.shape[:2] != (size, size))
    if values.shape == (size, size, channels) and not should_crop:
        return values
    resize = _resize_and_crop if should_crop else _fit_to_square
    if channels not in STANDARD_BAND_COUNTS:  # Pillow would treat a second or fourth band as alpha
        planes = np.ascontiguousarray(values.transpose(2, 0, 1))
        return np.dstack(
            [np.asarray(resize(Image.fromarray(plane), preprocessing)) for plane in planes]
        )
    image = resize(to_pil_image(values), preprocessing)
    return np.array(image.convert("L" if channels == 1 else "RGB")).reshape(size, size, channels)


def to_pil_image(values: NDArray[np.uint8]) -> Image.Image:
    """Convert H×W×C using the first three bands. With two, the second is both green and blue."""
    band_count = values.shape[2]
    if band_count == 1:
        return Image.fromarray(values[..., 0])
    if band_count == 2:
        return Image.fromarray(values[..., [0, 1, 1]])
    return Image.fromarray(values[..., :3])


def _fit_to_square(image: Image.Image, preprocessing: Preprocessing) -> Image.Image:
    (width, height), side, size = image.size, min(image.size), preprocessing.size
    fit_mode, box, shape = preprocessing.get_fit_mode(max(image.size) / side), None, (size, size)
    if fit_mode == "crop":
        box = ((width - side) / 2, (height - side) / 2, (width + side) / 2, (height + side) / 2)
    elif fit_mode == "pad":
        scale = size / max(image.size)
        shape = max(1, round(scale * width)), max(1, round(scale * height))
    image = image.resize(shape, Image.Resampling.BICUBIC, box, reducing_gap=3.0)
    return image if shape == (size, size) else _crop_center(image, size, size)


def _resize_and_crop(image: Image.Image, preprocessing: Preprocessing) -> Image.Image:
    """Resize, then crop, like torchvision. One step rounds differently and affects a ResNet-50."""
    target_side = math.floor(preprocessing.size / (preprocessing.crop or 1))
    min_side = min(image.size)
    if preprocessing.stretch:
        width = height = target_side
    elif preprocessing.fit == "pad":
        width, height = (
            max(1, round(side / (max(image.size) / target_side))) for side in image.size
        )
    else:
        if max(image.size) > MAX_ASPECT_RATIO * min_side:  # upscaling it could exhaust memory
            with raise_pillow_limits():  # `crop` checks its output's size
                image = _crop_center(
                    image, *(min(side, MAX_ASPECT_RATIO * min_side) for side in image.size)
                )
        width, height = (int(target_side * side / min_side) for side in image.size)
    resized = image.resize((width, height), Image.Resampling[preprocessing.resampling.upper()])
    if preprocessing.border_color:
        resized = _pad_to_size(resized, preprocessing.size, preprocessing.border_color)
    return _crop_center(resized, preprocessing.size, preprocessing.size)


def _pad_to_size(image: Image.Image, size: int, color: tuple[int, ...]) -> Image.Image:
    padded = Image.new("RGB", (max(image.width, size), max(image.height, size)), color)
    padded.paste(image, ((padded.width - image.width) // 2, (padded.height - image.height) // 2))
    return padded


def _crop_center(image: Image.Image, width: int, height: int) -> Image.Image:
    """Return the center crop, padded with black where it extends beyond the image."""
    left, top = round((image.width - width) / 2), round((image.height - height) / 2)
    return image.crop((left, top, left + width, top + height))
