"""The symmetric k-nearest-neighbor graph of a set of images, and diffusion over it."""

from collections.abc import Sequence

import numpy as np
import torch
from scipy.sparse import csr_array, diags_array
from torch import Tensor

from warplab.evaluation.nearest_neighbors import find_nearest_neighbors

NEIGHBOR_COUNT, COSINE_EXPONENT = 10, 3  # an edge's weight is its cosine to this power
CANDIDATE_COUNT, ROWS_PER_BLOCK = 40, 128


class NeighborGraph:
    def __init__(self, cosines: Tensor, indices: Tensor) -> None:
        """Connect each of M images to the images in its row of the M×k `indices`."""
        count = len(indices)
        rows = np.repeat(np.arange(count), indices.shape[1])
        weights = cosines.numpy().clip(min=0).ravel() ** COSINE_EXPONENT
        graph = csr_array((weights, (rows, indices.numpy().ravel())), (count, count))
        graph = graph + graph.T
        inverse_sqrt_degree = diags_array(graph.sum(1).clip(min=1e-9) ** -0.5)
        self.adjacency = (inverse_sqrt_degree @ graph @ inverse_sqrt_degree).tocsr()

    def propagate_scores(self, seeds: Tensor, alpha: float, step_count: int) -> Tensor:
        """Diffuse the M×K `seeds` (Zhou et al., 2004). Each step keeps the fraction `alpha`."""
        scores = initial_scores = seeds.numpy()
        for _ in range(step_count):
            scores = alpha * (self.adjacency @ scores) + initial_scores
        return torch.from_numpy(scores)


class NeighborCandidates:
    """One neighbor search, whose results are reranked for the group weights of each fold."""

    def __init__(self, groups: Sequence[Tensor], default_weights: Sequence[float]) -> None:
        """Search the centered M×D features in `groups`, weighted by `default_weights`."""
        weighted = [x * weight**0.5 for x, weight in zip(groups, default_weights, strict=True)]
        count = CANDIDATE_COUNT if len(groups) > 1 else NEIGHBOR_COUNT
        self.indices = find_nearest_neighbors(torch.cat(weighted, 1), count)[1]
        self.squared_norms = torch.stack([x.square().sum(1) for x in groups])
        self.dot_products = torch.empty(len(groups), *self.indices.shape)
        for x, dot_products in zip(groups, self.dot_products, strict=True):
            for rows in torch.arange(len(x)).split(ROWS_PER_BLOCK):
                dot_products[rows] = (x[self.indices[rows]] @ x[rows, :, None])[:, :, 0]

    def build_graph(self, group_weights: Tensor) -> NeighborGraph:
        norms = (group_weights @ self.squared_norms).sqrt().clamp(min=1e-9)
        dot_products = torch.tensordot(group_weights, self.dot_products, 1)
        cosines, ranks = (dot_products / norms[:, None] / norms[self.indices]).topk(NEIGHBOR_COUNT)
        return NeighborGraph(cosines, self.indices.gather(1, ranks))
