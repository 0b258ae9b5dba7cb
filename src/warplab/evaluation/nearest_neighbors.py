"""Nearest-neighbor search by the cosine similarity of mean-centered features."""

import torch
from torch import Tensor

from warplab.models.matmul import compute_dot_products

MAX_BLOCK_ELEMENTS = 2**24
MAX_COMPONENTS, MAX_PCA_ROWS = 256, 8192

Graph = tuple[Tensor, Tensor]  # N×count cosines and indices, nearest first


def center_and_normalize(features: Tensor, reference: Tensor | None = None) -> Tensor:
    """Subtract the mean of `reference` (default: `features`), and scale each row to unit norm."""
    centered = features - (features if reference is None else reference).mean(0)
    return centered.div_(centered.norm(dim=1, keepdim=True).clamp(min=1e-12))


def find_nearest_neighbors(features: Tensor, count: int, queries: Tensor | None = None) -> Graph:
    """Return the cosines and indices of the `count` rows of `features` nearest to each query.

    Without `queries`, each row of `features` is a query and is excluded from its own neighbors.
    """
    keys = center_and_normalize(features)
    normalized_queries = keys if queries is None else center_and_normalize(queries, features)
    count = min(count, len(keys) - 1 if queries is None else len(keys))
    # Preallocate: small results between the freed blocks would keep malloc from reusing them.
    cosines = keys.new_empty(len(normalized_queries), count)
    indices = torch.empty_like(cosines, dtype=torch.long)
    for rows in torch.arange(len(normalized_queries)).split(
        max(1, MAX_BLOCK_ELEMENTS // len(keys))
    ):
        similarities = compute_dot_products(normalized_queries[rows], keys)
        if queries is None:
            similarities[torch.arange(len(rows)), rows] = -2
        cosines[rows], indices[rows] = similarities.topk(count)
        del similarities
    return cosines, indices


def project_principal_components(features: Tensor) -> Tensor:
    """Project onto at most MAX_COMPONENTS principal axes, which nearly preserves cosines.

    The neighbor search is faster on the result.
    """
    if features.shape[1] <= MAX_COMPONENTS:
        return features
    subset = center_and_normalize(features[:: len(features) // MAX_PCA_ROWS + 1])
    return features @ compute_principal_axes(subset, MAX_COMPONENTS)


def compute_principal_axes(centered: Tensor, count: int) -> Tensor:
    """Return the leading `count` principal axes of N×D `centered`, as orthonormal columns."""
    axes: Tensor = torch.linalg.eigh((centered.T @ centered).double())[1][:, -count:]
    return axes.float()
