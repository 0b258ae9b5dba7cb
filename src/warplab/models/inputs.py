"""Decode the Python API's inputs: one or many files, PIL images, arrays or tensors."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Image
from torch import Tensor

from warplab.core.errors import WarplabError
from warplab.data.decode import ImageDecodeError, Preprocessing, decode_image
from warplab.data.decode.arrays import is_one_image
from warplab.data.readers.in_memory_items import to_image_like

ImageInput = str | Path | bytes | Image | NDArray[Any] | Tensor
ImageInputs = ImageInput | Iterable[ImageInput]


def decode_inputs(images: ImageInputs, preprocessing: Preprocessing) -> Iterator[NDArray[np.uint8]]:
    name: object = "the images"
    try:
        is_single = _is_single_image(images, preprocessing)
        for index, image in enumerate([images] if is_single else images):  # type: ignore[arg-type]
            name = image if isinstance(image, str | Path) else f"image {index}"
            yield decode_image(to_image_like(image), preprocessing)
    except ImageDecodeError as error:
        raise WarplabError(f"Cannot read {name}: {error}.") from None


def _is_single_image(images: ImageInputs, preprocessing: Preprocessing) -> bool:
    if isinstance(images, np.ndarray | Tensor):
        return images.ndim > 1 and is_one_image(images.shape, preprocessing)
    return isinstance(images, str | Path | bytes | Image)
