"""A lazily resized view of stored images, such as for a network with a smaller input size."""

from math import prod

import numpy as np
from numpy.typing import NDArray

from warplab.data.decode import Preprocessing, resize_to_square

MAX_CACHE_BYTES = 2 * 2**30  # cache capacity; images beyond it are resized on every read


class ResizedArray:
    """An N×H×W×C array-like that resizes each image on first access and caches it."""

    def __init__(self, stored: NDArray[np.uint8], preprocessing: Preprocessing) -> None:
        self.stored, self.preprocessing = stored, preprocessing
        self.shape = (len(stored), preprocessing.size, preprocessing.size, preprocessing.channels)
        capacity = min(len(stored), MAX_CACHE_BYTES // prod(self.shape[1:]))
        self.cache = np.empty((capacity, *self.shape[1:]), np.uint8)  # allocated lazily
        self.is_cached = np.zeros(len(stored), bool)

    def __len__(self) -> int:
        return len(self.stored)

    def __getitem__(self, rows: NDArray[np.int64]) -> NDArray[np.uint8]:
        images, is_hit = np.empty((len(rows), *self.shape[1:]), np.uint8), self.is_cached[rows]
        images[is_hit] = self.cache[rows[is_hit]]
        for index in np.flatnonzero(~is_hit):
            row = rows[index]
            images[index] = resize_to_square(self.stored[row], self.preprocessing, from_file=True)
            if row < len(self.cache):
                self.cache[row], self.is_cached[row] = images[index], True
        return images
