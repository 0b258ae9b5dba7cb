"""Cluster near-identical images by their features, with a threshold that is relative to the data.

The distance of two images is divided by their median distance to the rest of their class. So a
low-variance class, such as tiles of open sea, is not a cluster, while the frames of one video are.
"""

import math
from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.cluster.hierarchy import DisjointSet
from scipy.sparse import coo_array, csr_array
from scipy.sparse.csgraph import connected_components, minimum_spanning_tree
from torch import Tensor

from warplab.data.samples import NO_LABEL, Indices, Mask

MAX_RELATIVE_DISTANCE = 0.65  # benchmarks/frames.py measures the leakage and the false links
# In dense data, single linkage can chain a whole class into one cluster. So each cluster uses the
# largest threshold, in steps of THRESHOLD_FACTOR, at which its parent cluster (that at the next
# higher threshold) has at most MAX_CLASS_FRACTION of its class.
THRESHOLD_FACTOR, THRESHOLD_COUNT, MAX_CLASS_FRACTION = 0.85, 12, 0.5
MIN_CLIP_SIZE, MIN_CLIP_FRACTION = 3, 1 / 3  # a number of images, and a fraction of all images
REFERENCE_COUNT = 256  # images per class that estimate the median distance
MAX_IMPUTATION_ROWS, IMPUTATION_BATCH_SIZE = 10_000, 256
LEAF_SIZE, TREE_COUNT = 2048, 6
MIN_DISTANCE = 1e-3  # of the features' RMS norm; smaller distances are rounding errors


def cluster_near_duplicates(
    features: Tensor, labels: Indices, units: NDArray[np.integer]
) -> Indices:
    """Return a cluster index for each row of the N×D `features`, by single linkage.

    At least one of `labels` is not NO_LABEL. `units` has one ID for each row. Rows with the same ID
    are already known to belong together, as duplicates or group members, and share a cluster.
    """
    features, units = normalize_features(features), np.unique(units, return_inverse=True)[1]
    labels = _impute_labels(features, labels)
    scales, class_sizes = _compute_class_distances(features, labels), np.bincount(labels)[labels]
    levels = _find_components(features, scales, units)
    is_small = [
        (np.bincount(level) ** 2 <= MAX_CLASS_FRACTION * np.bincount(level, class_sizes))[level]
        for level in levels[:-1]
    ]
    clusters = _select_coarsest(levels[1:], is_small, units)

    # A video that fills most of its class looks like a low-variance class, and is missed above.
    # If at least MIN_CLIP_FRACTION of the rows are in video clips, cluster a second time, with
    # `scales` raised to at least those rows' median, and accept every well-separated component.
    clip_sizes = _count_members(_select_isolated(levels, units))
    is_in_clip = clip_sizes >= _count_members(units) + MIN_CLIP_SIZE - 1
    is_in_clip &= clip_sizes <= _count_members(clusters)
    if is_in_clip.mean() < MIN_CLIP_FRACTION:
        return clusters
    scales = scales.clamp(min=scales[torch.from_numpy(is_in_clip)].median())
    return _select_isolated(_find_components(features, scales, clusters), clusters)


def separate_groups(
    features: Tensor, clusters: Indices, units: NDArray[np.integer], is_grouped: Mask
) -> Indices:
    """Split `clusters` until none has two `units` with `is_grouped` rows, by single linkage."""
    units = np.unique(units, return_inverse=True)[1]
    is_grouped, separated = np.isin(units, units[is_grouped]), clusters.copy()
    pairs = np.unique(np.stack([clusters, units])[:, is_grouped], axis=1)
    order = np.argsort(clusters, kind="stable")
    members = np.split(order, np.cumsum(np.bincount(clusters)))
    for cluster in np.flatnonzero(np.bincount(pairs[0]) > 1):
        rows = members[cluster]
        roots = _attach_to_groups(features[torch.from_numpy(rows)], units[rows], is_grouped[rows])
        separated[rows] = len(members) + roots
    return np.unique(separated, return_inverse=True)[1]


def _attach_to_groups(features: Tensor, units: Indices, is_grouped: Mask) -> Indices:
    """Return each row's root unit from Kruskal's algorithm, which here never links two groups."""
    if is_grouped.all():
        return units
    edges, distances = _find_edges(features, torch.ones(len(units)), math.inf)
    forest, grouped_roots = DisjointSet(units.tolist()), set(units[is_grouped].tolist())
    for first, second in units[edges[:, np.argsort(distances, kind="stable")]].T.tolist():
        grouped_count = len({forest[first], forest[second]} & grouped_roots)
        if grouped_count < 2 and forest.merge(first, second) and grouped_count:
            grouped_roots.add(forest[first])
    return np.array([forest[unit] for unit in units.tolist()])


def normalize_features(features: Tensor) -> Tensor:
    """Return `features` on the CPU, finite, centered and with an RMS norm of 1."""
    features = features.cpu().nan_to_num(0, 0, 0)
    features -= features.mean(0)
    return features.div_(features.square().sum(1).mean().sqrt().clamp(min=1e-12))


def _count_members(clusters: Indices) -> Indices:
    """Return the size of each row's cluster."""
    return np.bincount(clusters)[clusters]


def _find_components(features: Tensor, scales: Tensor, units: Indices) -> list[Indices]:
    """Return each row's connected component at each threshold, in descending order of threshold.

    The first threshold is one step above MAX_RELATIVE_DISTANCE.
    """
    thresholds = MAX_RELATIVE_DISTANCE * THRESHOLD_FACTOR ** np.arange(-1, THRESHOLD_COUNT)
    (edges, distances), levels = _find_edges(features, scales, thresholds[0]), []
    for threshold in thresholds:
        first, second = units[edges[:, distances < threshold]]
        graph = coo_array((np.ones(len(first)), (first, second)), (units.max() + 1,) * 2)
        levels.append(connected_components(graph, directed=False)[1][units])
    return levels


def _select_coarsest(levels: list[Indices], accepted: list[Mask], units: Indices) -> Indices:
    """Return a cluster index for each row: its coarsest accepted component, or else its unit."""
    depths = np.argmax([*accepted, np.ones(len(units), bool)], axis=0)
    components = np.stack([*levels, units])[depths, np.arange(len(units))]
    return np.asarray(np.unique(depths * len(units) + components, return_inverse=True)[1])


def _select_isolated(levels: list[Indices], units: Indices) -> Indices:
    """Select the components that gain no row over the next two higher thresholds."""
    sizes = [_count_members(level) for level in levels]
    is_isolated = [
        (size == coarser_size) & (size <= len(units) / 2)
        for size, coarser_size in zip(sizes[2:], sizes, strict=False)
    ]
    return _select_coarsest(levels[2:], is_isolated, units)


def _impute_labels(features: Tensor, labels: Indices) -> Indices:
    """Give each unlabeled row the label of its nearest row in a sample of the labeled ones."""
    labeled, imputed = np.flatnonzero(labels != NO_LABEL), labels.copy()
    labeled = labeled[:: math.ceil(len(labeled) / MAX_IMPUTATION_ROWS)]
    references, rows = features[torch.from_numpy(labeled)], np.flatnonzero(labels == NO_LABEL)
    for start in range(0, len(rows), IMPUTATION_BATCH_SIZE):
        block = rows[start : start + IMPUTATION_BATCH_SIZE]
        nearest = torch.cdist(features[torch.from_numpy(block)], references).argmin(1)
        imputed[block] = labels[labeled[nearest.numpy()]]
    return imputed


def _compute_class_distances(features: Tensor, labels: Indices) -> Tensor:
    """Return each row's median distance to the other rows of its class."""
    medians, rng = torch.empty(len(features)), np.random.default_rng(0)
    for label in np.unique(labels):
        rows = np.flatnonzero(labels == label)
        candidates = rows if len(rows) > 1 else np.arange(len(labels))
        references = features[torch.from_numpy(rng.permutation(candidates)[:REFERENCE_COUNT])]
        for block in torch.from_numpy(rows).split(LEAF_SIZE):
            distances = torch.cdist(features[block], references)
            medians[block] = distances.kthvalue(len(references) // 2 + 1).values
    return medians.clamp(min=MIN_DISTANCE)


def _find_edges(
    features: Tensor, scales: Tensor, threshold: float
) -> tuple[Indices, NDArray[np.float32]]:
    """Return 2×E row indices and their relative distances, all of which are under `threshold`.

    They are each leaf's minimum spanning forest, so memory is linear even for one long video.
    """
    edges, lengths, rng = [], [], np.random.default_rng(0)
    for _ in range(TREE_COUNT if len(features) > LEAF_SIZE else 1):
        for rows in _partition_rows(features, torch.arange(len(features)), rng):
            distances = torch.cdist(features[rows], features[rows]).clamp_(min=MIN_DISTANCE)
            distances /= torch.minimum(scales[rows, None], scales[rows])
            graph = csr_array(distances.masked_fill_(distances >= threshold, 0).triu_(1).numpy())
            forest = minimum_spanning_tree(graph).tocoo()
            edges.append(rows.numpy()[np.stack(forest.coords)])
            lengths.append(forest.data)
    return np.concatenate(edges, axis=1), np.concatenate(lengths)


def _partition_rows(features: Tensor, rows: Tensor, rng: np.random.Generator) -> Iterator[Tensor]:
    """Yield the leaves of a random-projection tree, which makes the search O(N log N)."""
    if len(rows) <= LEAF_SIZE:
        yield rows
        return
    first, second = rows[rng.choice(len(rows), 2, replace=False).tolist()]
    order = (features[rows] @ (features[first] - features[second])).argsort(stable=True)
    for half in rows[order].chunk(2):
        yield from _partition_rows(features, half, rng)
