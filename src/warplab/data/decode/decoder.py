"""Decode an image into a network input."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from .formats import ImageLike, load_raster
from .intensity import convert_to_uint8, select_bands, validate_value_range
from .resize import resize_to_square
from .types import Preprocessing, Raster


def decode_image(image: ImageLike | Raster, preprocessing: Preprocessing) -> NDArray[np.uint8]:
    """Return a size×size×channels array, with orientation applied and alpha composited on white.

    With `preprocessing.stored_size`, both resizes of a dataset image are reproduced: that of
    `prepare` and that of `Dataset.limit_size`. A size×size array is treated as a network input
    and is not resized.
    """
    stored_preprocessing = (
        replace(preprocessing, size=preprocessing.stored_size)
        if preprocessing.stored_size
        else preprocessing
    )
    raster, opacity = select_bands(load_raster(image, stored_preprocessing), preprocessing)
    validate_value_range(raster, preprocessing.intensity)
    values = convert_to_uint8(raster, opacity, preprocessing.intensity)
    size = preprocessing.size
    is_network_input = isinstance(image, np.ndarray) and values.shape[:2] == (size, size)
    if preprocessing.stored_size and not is_network_input:
        values = resize_to_square(values, stored_preprocessing)
    return resize_to_square(values, preprocessing, from_file=not raster.is_array)
