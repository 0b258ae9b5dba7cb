"""The paths and identifiers of the images in a prepared split."""

from functools import cached_property
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from warplab.core.atomic_io import read_json
from warplab.core.errors import WarplabError
from warplab.data.decode_worker import hash_content
from warplab.data.duplicates import IDENTITY, ImageIdentifiers, compute_fingerprints

IDENTITIES_FILE = "identities.npy"
BLOCK_BYTES = 4 * 2**20


class SplitMetadata:
    """Lazily loaded metadata of a split. What `directory` lacks is derived from `pixels`."""

    def __init__(self, pixels: NDArray[np.uint8], directory: Path | None = None) -> None:
        self.pixels, self.directory = pixels, directory

    @cached_property
    def paths(self) -> list[str]:
        if not (self.directory and len(self.pixels)):
            return [""] * len(self.pixels)
        return list(read_json(self.directory / "paths.json"))

    @cached_property
    def identities(self) -> ImageIdentifiers:
        count = len(self.pixels)
        if count and self.directory and (self.directory / IDENTITIES_FILE).exists():
            return read_array(self.directory / IDENTITIES_FILE, (count,))
        identities = np.zeros(count, IDENTITY)
        block_size = max(1, BLOCK_BYTES // prod(self.pixels.shape[1:]))
        for start in range(0, count, block_size):
            block = np.asarray(self.pixels[start : start + block_size])
            block_identities = identities[start : start + block_size]
            block_identities["content"] = block_identities["unit"] = [
                hash_content(image) for image in block
            ]
            block_identities["fingerprint"] = compute_fingerprints(block)
        return identities


def read_array(path: Path, shape: tuple[int, ...]) -> NDArray[Any]:
    try:
        array: NDArray[Any] = np.load(path, mmap_mode="r")
    except (FileNotFoundError, ValueError, EOFError) as error:
        problem = str(error)
    else:
        if array.shape == shape:
            return array
        problem = f"its shape is {array.shape}, not {shape}"
    raise WarplabError(f"{path} is damaged ({problem}); run `warplab prepare` or `dvc pull` again.")
