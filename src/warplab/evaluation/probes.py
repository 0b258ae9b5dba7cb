"""The kNN and linear probes, which need no training loop."""

import torch
from torch import Tensor

from warplab.evaluation.nearest_neighbors import MAX_BLOCK_ELEMENTS, find_nearest_neighbors
from warplab.evaluation.ridge import Ridge, compute_standardization
from warplab.models.task_type import MULTICLASS, TaskType

KNN_TEMPERATURE = 0.07
PENALTIES = [10 ** (exponent / 2) for exponent in range(-8, 3)]  # per training image


def predict_knn(
    train: Tensor, labels: Tensor, queries: Tensor, k: int, task_type: TaskType = MULTICLASS
) -> Tensor:
    """Return each query's class by a vote of its `k` nearest neighbors in `train`.

    Features are centered on the mean of `train`. A vote has weight exp(cosine / KNN_TEMPERATURE).
    """
    cosines, indices = find_nearest_neighbors(train, k, queries)
    class_count = int(labels.max()) + 1
    predictions = indices.new_empty(len(queries))
    for rows in torch.arange(len(queries)).split(max(1, MAX_BLOCK_ELEMENTS // class_count)):
        votes = queries.new_zeros(len(rows), class_count)
        votes.scatter_add_(1, labels[indices[rows]], (cosines[rows] / KNN_TEMPERATURE).exp())
        predictions[rows] = task_type.decode_scores(votes)
    return predictions


def predict_linear(
    train: Tensor, labels: Tensor, queries: Tensor, task_type: TaskType = MULTICLASS
) -> Tensor:
    """Return each query's class by ridge regression from standardized features to one-hot labels.

    Generalized cross-validation on `train` selects the penalty, so no other split is needed.
    """
    center, scale = compute_standardization(train)
    ridge = Ridge((train - center).div_(scale), labels, int(labels.max()) + 1, task_type)
    penalties = [len(train) * penalty for penalty in PENALTIES]
    # With fewer images than features every fit is exact, and the criterion cannot tell them apart.
    penalty = (
        len(train) if ridge.is_underdetermined else min(penalties, key=ridge.compute_gcv_error)
    )
    weights = ridge.compute_weights(penalty) / scale[:, None]
    return task_type.decode_scores(torch.addmm(ridge.prior, queries - center, weights))
