"""A subset of a prepared dataset's images, with their labels."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from warplab.data.duplicates import IDENTITY, ImageIdentifiers
from warplab.data.resized_array import ResizedArray
from warplab.data.split_metadata import SplitMetadata

NO_LABEL = -1
Pixels = NDArray[np.uint8]  # N×H×W×C
Indices = NDArray[np.int64]
Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class Samples:
    """A view of rows of one or more splits. Selection and concatenation copy no pixels."""

    arrays: tuple[Pixels | ResizedArray, ...]
    rows: Indices  # into the concatenation of `arrays`
    labels: Indices
    split_metadata: tuple[SplitMetadata, ...] = ()  # one per array

    def __post_init__(self) -> None:
        if not self.split_metadata:
            stored = (
                array.stored if isinstance(array, ResizedArray) else array for array in self.arrays
            )
            object.__setattr__(self, "split_metadata", tuple(map(SplitMetadata, stored)))

    def __len__(self) -> int:
        return len(self.rows)

    def __add__(self, other: "Samples") -> "Samples":
        rows = np.concatenate([self.rows, other.rows + sum(map(len, self.arrays))])
        labels = np.append(self.labels, other.labels)
        return Samples(
            self.arrays + other.arrays, rows, labels, self.split_metadata + other.split_metadata
        )

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self), *self.arrays[0].shape[1:])

    def select(self, index: Indices | Mask | slice) -> "Samples":
        return replace(self, rows=self.rows[index], labels=self.labels[index])

    def get_images(self, index: Indices | slice = slice(None)) -> Pixels:
        rows = self.rows[index]
        return _gather_rows(self.arrays, rows, np.empty((len(rows), *self.shape[1:]), np.uint8))

    def get_identifiers(self) -> ImageIdentifiers:
        stored = [metadata.identities for metadata in self.split_metadata]
        return _gather_rows(stored, self.rows, np.empty(len(self), IDENTITY))

    def get_paths(self) -> list[str]:
        all_paths = [path for metadata in self.split_metadata for path in metadata.paths]
        return [all_paths[row] for row in self.rows]

    def get_units(self) -> NDArray[np.uint64]:
        """Return an ID per image, shared by dependent images: duplicates and group members."""
        return self.get_identifiers()["unit"]

    def get_actively_selected_mask(self) -> Mask:
        """Return a mask of the images actively selected for labeling, a biased sample."""
        return self.get_identifiers()["chosen"]

    def subsample_to(self, count: int | None, seed: int = 0) -> "Samples":
        if count is None or count >= len(self):
            return self
        return self.select(self.sample_indices(count, seed))

    def take_by_hash(self, count: int) -> "Samples":
        """Return the `count` images with the lowest content hashes.

        The selection is independent of the labels. A smaller `count` gives a subset of a larger
        one, so cached features are reused.
        """
        return self.select(np.argsort(self.get_identifiers()["content"], kind="stable")[:count])

    def drop_labels(self) -> "Samples":
        return replace(self, labels=np.full(len(self), NO_LABEL))

    def sample_indices(self, count: int, seed: int = 0) -> Indices:
        """Return `count` sorted random indices, stratified with at least one image per class."""
        rank, class_size = self._compute_class_ranks(seed)
        return np.sort(np.argsort(rank / class_size, kind="stable")[:count])

    def sample_per_class(self, count: int, seed: int) -> Indices:
        """Return the indices of `count` random images per class, or all of a smaller class."""
        return np.flatnonzero(self._compute_class_ranks(seed)[0] < count)

    def _compute_class_ranks(self, seed: int) -> tuple[Indices, Indices]:
        """Return each image's rank in a random permutation of its class, and the class size."""
        order = np.lexsort((np.random.default_rng(seed).random(len(self)), self.labels))
        _, starts, sizes = np.unique(self.labels[order], return_index=True, return_counts=True)
        inverse_order = np.argsort(order)
        rank = np.arange(len(self)) - np.repeat(starts, sizes)
        return rank[inverse_order], np.repeat(sizes, sizes)[inverse_order]


def _gather_rows[T: np.generic](
    arrays: Sequence[Any], rows: Indices, output: NDArray[T]
) -> NDArray[T]:
    """Fill `output` with `rows` of the concatenation of `arrays`, and return it."""
    for array in arrays:
        in_bounds = (rows >= 0) & (rows < len(array))
        output[in_bounds] = array[rows[in_bounds]]
        rows = rows - len(array)
    return output
