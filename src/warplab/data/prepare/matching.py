"""Find previously recorded images in the source, after they were renamed or re-saved."""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from warplab.data.duplicates import (
    DUPLICATE_DISTANCE_RATIO,
    GRID_SIZE,
    MAX_DUPLICATE_DISTANCE,
    ImageIdentifiers,
    match_images,
)

# For two fingerprints at one path. Distances are root mean squares in gray levels.
ROUNDING_DISTANCE = 1.0
NEAREST_NEIGHBOR_RATIO = 0.5
REFERENCE_COUNT, BATCH_SIZE = 1024, 1024


class ImageMatches:
    """A mapping between current images and the content hashes of their recorded versions."""

    def __init__(
        self,
        recorded: ImageIdentifiers,
        recorded_paths: Sequence[str],
        current: ImageIdentifiers,
        current_paths: Sequence[str],
    ) -> None:
        self._contents: list[int] = current["content"].tolist()
        self._recorded_contents = set(contents := recorded["content"].tolist())
        self._originals = defaultdict[int, set[int]](set)  # of images whose hash is not recorded
        unmatched_indices = {
            path: index
            for index, path in enumerate(current_paths)
            if self._contents[index] not in self._recorded_contents
        }
        if unmatched_indices and len(recorded):
            entries = set(zip(recorded_paths, contents, strict=True))
            present = zip(current_paths, self._contents, strict=True)
            moved_contents = {entry[1] for entry in present if entry not in entries}
            pairs = [
                (i, unmatched_indices[p])
                for i, p in enumerate(recorded_paths)
                if p in unmatched_indices
            ]
            # An image that is found unchanged at another path was not re-saved at this one.
            self._match_same_path(recorded, current, pairs, moved_contents)
            self._match_other_paths(recorded, current)
        self._indices = {c: i for i in range(len(current)) for c in self.get_originals(i)}

    def get_originals(self, index: int) -> set[int]:
        """Return the recorded content hashes of the current image `index`."""
        content = self._contents[index]
        return (
            {content} if content in self._recorded_contents else self._originals.get(index, set())
        )

    def get_current_index(self, content: int) -> int | None:
        """Return the index of a current version of the recorded image `content`, if any."""
        return self._indices.get(content)

    def __len__(self) -> int:
        """Return the number of recorded images that have a current version."""
        return len(self._indices)

    def _match_same_path(
        self,
        recorded: ImageIdentifiers,
        current: ImageIdentifiers,
        pairs: list[tuple[int, int]],
        moved_contents: set[int],
    ) -> None:
        for start in range(0, len(pairs), BATCH_SIZE):
            recorded_indices, current_indices = np.array(pairs[start : start + BATCH_SIZE]).T
            distances = _compute_distances(
                recorded["fingerprint"][recorded_indices], current["fingerprint"][current_indices]
            )
            is_close = distances <= _compute_tolerances(current["fingerprint"], current_indices)
            contents = recorded["content"][recorded_indices].tolist()
            for i in np.flatnonzero(is_close).tolist():
                if contents[i] not in moved_contents or not distances[i]:
                    self._originals[int(current_indices[i])].add(contents[i])

    def _match_other_paths(self, recorded: ImageIdentifiers, current: ImageIdentifiers) -> None:
        matched_contents = {
            *self._contents,
            *(content for originals in self._originals.values() for content in originals),
        }
        missing = recorded[
            [content not in matched_contents for content in recorded["content"].tolist()]
        ]
        if not len(missing):
            return
        pairs = match_images(missing, current).tolist()
        # `match_images` skips low-contrast images, so also match equal fingerprints, which a
        # metadata edit preserves.
        rows = {
            fingerprint.tobytes(): row for row, fingerprint in enumerate(missing["fingerprint"])
        }
        keys = (fingerprint.tobytes() for fingerprint in current["fingerprint"])
        pairs += [(rows[key], index) for index, key in enumerate(keys) if key in rows]
        for row, index in pairs:
            self._originals[index].add(int(missing["content"][row]))


def _compute_distances(old: NDArray[np.float16], new: NDArray[np.float16]) -> NDArray[np.float32]:
    """Return the RMS distance of each fingerprint pair, minimized over the 8 EXIF orientations."""
    first, second = old.astype(np.float32), new.astype(np.float32)
    grids = [
        fingerprints[:, :-2].reshape(-1, GRID_SIZE, GRID_SIZE) for fingerprints in (first, second)
    ]
    errors = [
        np.square(np.rot90(grid, turns, (1, 2)) - grids[1]).sum((1, 2))
        for grid in (grids[0], grids[0][:, ::-1])
        for turns in range(4)
    ]
    chroma_errors = np.square(first[:, -2:] - second[:, -2:]).sum(1)
    return np.asarray(np.sqrt(np.min(errors, 0) + chroma_errors) / GRID_SIZE)


def _compute_tolerances(
    fingerprints: NDArray[np.float16], indices: NDArray[np.int64]
) -> NDArray[np.float32]:
    """Return the maximum distance from each image of `indices` to its original.

    It is a fraction of the distance to other images. The 5% quantile covers images that have
    near-duplicates, and hence a close nearest neighbor.
    """
    references = np.arange(0, len(fingerprints), math.ceil(len(fingerprints) / REFERENCE_COUNT))
    points, reference_points = (
        fingerprints[rows].astype(np.float64) for rows in (indices, references)
    )
    squared_distances = (
        np.square(points).sum(1)[:, None]
        + np.square(reference_points).sum(1)
        - 2 * points @ reference_points.T
    )
    squared_distances[indices[:, None] == references] = np.inf
    sorted_distances = np.sqrt(np.sort(squared_distances.clip(min=0))) / GRID_SIZE
    relative = np.maximum(
        NEAREST_NEIGHBOR_RATIO * sorted_distances[:, 0],
        DUPLICATE_DISTANCE_RATIO * sorted_distances[:, len(references) // 20],
    )
    return np.asarray(relative.clip(ROUNDING_DISTANCE, MAX_DUPLICATE_DISTANCE), np.float32)
