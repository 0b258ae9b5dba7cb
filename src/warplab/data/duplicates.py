"""Identify images by content hash, or by perceptual fingerprint if resized or re-encoded."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

GRID_SIZE = 8
IDENTITY = np.dtype(
    [
        ("content", "<u8"),
        ("unit", "<u8"),  # shared by duplicates of an image, and by the images of a group
        ("group", "<u8"),  # hash of the group name and the label; 0 if either is missing
        ("chosen", "?"),  # actively selected for labeling: used for training, never evaluation
        ("fingerprint", "<f2", (GRID_SIZE**2 + 2,)),
    ]
)
ImageIdentifiers = NDArray[np.void]
IndexPairs = NDArray[np.int64]  # P×2 image indices

# Two images are near-duplicates if they are much closer to each other than to the other images.
# No fixed threshold works: two X-rays, or two parts from one production line, can be closer than
# two JPEGs of one photo.
DUPLICATE_DISTANCE_RATIO = 0.22
REFERENCE_COUNT, REFERENCE_RANK = 256, 12  # the reference distance is the 5% quantile of a sample
MEDIAN_DISTANCE_RATIO = 0.04  # of the median distance, for images whose duplicates exceed those 5%
MAX_DUPLICATE_DISTANCE = 12  # root mean square, in gray levels
CONTRAST_RATIO = 0.85  # of the image's contrast; keeps uniform images (open sea) from all matching
TREE_COUNT, LEAF_SIZE = 6, 128
BATCH_SIZE = 4096
RESERVED_MODULUS = 4
# These bits of `group` are cleared if the group was inferred, as from Roboflow's file names.
EXPLICIT_GROUP_MASK = 2**24 - 1


def has_explicit_group(images: ImageIdentifiers) -> NDArray[np.bool_]:
    """Return a mask of the labeled images whose group is from a column or a DICOM header."""
    return np.asarray(images["group"] & EXPLICIT_GROUP_MASK != 0)


def is_reserved(content: Any) -> Any:
    """Return whether the content hash is reserved for the random evaluation sample.

    `suggest` draws such an image only at random, so its label can be used for evaluation.
    """
    return content % RESERVED_MODULUS == 0


def compute_fingerprints(images: NDArray[np.uint8]) -> NDArray[np.float16]:
    """Return N×66 fingerprints of N×S×S×C `images`: 8×8 mean luminances and 2 chroma values."""
    count, side, _, channels = images.shape
    fingerprints = np.zeros((count, GRID_SIZE**2 + 2), np.float16)
    if not count:
        return fingerprints
    # Area weight of each pixel in each cell, which makes the cells independent of image size.
    cell_weights = (
        np.eye(side, dtype=np.float32).repeat(GRID_SIZE, 0).reshape(GRID_SIZE, side, side).mean(1)
    )
    rows = images.reshape(count * side, side, channels)
    if channels == 3:
        gray = np.asarray(Image.fromarray(rows).convert("L"))
    else:
        gray = rows @ np.full(channels, 1 / channels, np.float32) if channels > 1 else rows[..., 0]
    cells = (cell_weights @ (gray @ cell_weights.T).reshape(count, side, GRID_SIZE)).reshape(
        count, -1
    )
    fingerprints[:, :-2] = cells
    if channels == 3:
        mean_color = images.sum(1, np.uint32).sum(1) / side**2
        fingerprints[:, -2:] = GRID_SIZE / 4 * (mean_color[:, ::2] - cells.mean(1, keepdims=True))
    return fingerprints


def find_near_duplicates(images: ImageIdentifiers) -> IndexPairs:
    """Return the index pairs of near-duplicate `images`.

    Only images in the same leaf of a random-projection tree are compared, which takes O(N log N).
    """
    if len(images) < 3:
        return np.empty((0, 2), np.int64)
    order = np.argsort(images["content"])  # makes the result independent of file order
    points = images["fingerprint"][order].astype(np.float32)
    contrast = np.minimum(CONTRAST_RATIO * points[:, :-2].std(1), MAX_DUPLICATE_DISTANCE)
    points -= points.mean(0)
    squared_radii = np.minimum(_compute_squared_radii(points), (GRID_SIZE * contrast) ** 2)
    pair_batches = [np.empty((0, 2), np.int64)]
    for leaves in _iter_leaf_batches(points):
        leaf_points = points[leaves]
        is_close = (
            _compute_squared_distances(leaf_points, leaf_points) < squared_radii[leaves][:, :, None]
        )
        leaf, first, second = np.unravel_index(np.flatnonzero(is_close), is_close.shape)
        pairs = np.stack([leaves[leaf, first], leaves[leaf, second]], 1)
        pair_batches.append(pairs[is_close[leaf, second, first] & (pairs[:, 0] < pairs[:, 1])])
    return order[np.unique(np.concatenate(pair_batches), axis=0)]


def match_images(known: ImageIdentifiers, images: ImageIdentifiers) -> IndexPairs:
    """Return (index in `known`, index in `images`) pairs.

    Each known image is paired with one image of equal content hash, or else with all of its
    near-duplicates.
    """
    order = np.argsort(images["content"])
    is_present = np.isin(known["content"], images["content"])
    indices = order[np.searchsorted(images["content"], known["content"][is_present], sorter=order)]
    exact_pairs = np.stack([np.flatnonzero(is_present), indices], 1)
    absent_indices = np.flatnonzero(~is_present & known["fingerprint"].any(1))  # exports have none
    if not len(absent_indices):
        return exact_pairs
    first, second = np.sort(
        find_near_duplicates(np.concatenate([known[absent_indices], images])), 1
    ).T
    is_cross_pair = (first < len(absent_indices)) & (second >= len(absent_indices))
    near_pairs = np.stack(
        [absent_indices[first[is_cross_pair]], second[is_cross_pair] - len(absent_indices)], 1
    )
    return np.concatenate([exact_pairs, near_pairs])


def _compute_squared_distances(a: NDArray[Any], b: NDArray[Any]) -> NDArray[np.float32]:
    distances: NDArray[np.float32] = (-2 * a) @ b.swapaxes(-1, -2)
    distances += np.einsum("...i,...i", a, a)[..., :, None]
    distances += np.einsum("...i,...i", b, b)[..., None, :]
    return np.maximum(distances, 0, out=distances)


def _compute_squared_radii(points: NDArray[np.float32]) -> NDArray[np.float32]:
    """Return, for each point, the squared distance below which another is a near-duplicate."""
    references, radii = points[:: math.ceil(len(points) / REFERENCE_COUNT)], []
    median_rank = max(2, len(references) // 2)
    for batch in np.array_split(points, math.ceil(len(points) / BATCH_SIZE)):
        sorted_distances = np.sort(_compute_squared_distances(batch, references))
        low_quantile = sorted_distances[:, min(REFERENCE_RANK, median_rank)]
        median = sorted_distances[:, median_rank]
        radii.append(
            np.maximum(
                DUPLICATE_DISTANCE_RATIO**2 * low_quantile, MEDIAN_DISTANCE_RATIO**2 * median
            )
        )
    return np.concatenate(radii)


def _iter_leaf_batches(points: NDArray[np.float32]) -> Iterator[NDArray[np.int64]]:
    """Yield batches of random-projection tree leaves, as one row of point indices per leaf.

    A few indices are repeated to pad the leaves to equal size.
    """
    depth, rng = max(0, math.ceil(math.log2(len(points) / LEAF_SIZE))), np.random.default_rng(0)
    for _ in range(TREE_COUNT if depth else 1):
        rows = np.resize(np.arange(len(points)), (1, math.ceil(len(points) / 2**depth) * 2**depth))
        for projections in rng.standard_normal((depth, points.shape[1]), np.float32) @ points.T:
            half = rows.shape[1] // 2
            rows = np.take_along_axis(rows, projections[rows].argpartition(half), 1).reshape(
                -1, half
            )
        yield from np.array_split(rows, math.ceil(rows.size / BATCH_SIZE))
