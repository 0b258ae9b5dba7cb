"""Label error scores from a ridge classifier and a weighted kNN vote."""

import torch
from torch import Tensor

from warplab.data.samples import Indices
from warplab.evaluation.nearest_neighbors import (
    center_and_normalize,
    find_nearest_neighbors,
    project_principal_components,
)
from warplab.evaluation.ridge import Ridge
from warplab.models.task_type import MULTICLASS

NEIGHBOR_COUNT = 30
TEMPERATURE = 0.1
RIDGE_PENALTY = 0.3  # for L2-normalized features
RIDGE_WEIGHT = 4.0  # of the ridge outputs, relative to the log of the kNN votes
MIN_PROBABILITY = 0.01  # smooths the kNN votes; labels at or below it are rejected
BATCH_SIZE = 4096


def compute_label_error_scores(
    features: Tensor, labels: Indices, folds: Indices
) -> tuple[Tensor, Tensor]:
    """Return N label error scores in [0, 1] and N predicted classes, for N×D `features`.

    The prediction combines an out-of-fold ridge classifier with a leave-one-out kNN vote, so it
    does not use the image's own label. A second pass also excludes the labels that the first
    pass rejected.
    """
    features = project_principal_components(features)
    targets, class_count = torch.from_numpy(labels), int(labels.max()) + 1
    similarities, neighbors = find_nearest_neighbors(features, NEIGHBOR_COUNT)
    normalized, fold_ids = center_and_normalize(features), torch.from_numpy(folds)
    scores, predictions = torch.zeros(len(normalized)), targets.clone()
    for _ in range(2):
        is_trusted = scores < 1 - MIN_PROBABILITY
        for fold in fold_ids.unique():
            is_train = (fold_ids != fold) & is_trusted
            weights = torch.zeros(normalized.shape[1], class_count)
            mean = normalized[is_train].mean(0).nan_to_num()
            if is_train.sum() > 1:
                ridge = Ridge(normalized[is_train] - mean, targets[is_train], class_count)
                weights = ridge.compute_weights(RIDGE_PENALTY)
            for batch in (fold_ids == fold).nonzero()[:, 0].split(BATCH_SIZE):
                is_rejected = ~is_trusted[neighbors[batch]]
                vote_weights = (similarities[batch] / TEMPERATURE - 20 * is_rejected).softmax(1)
                votes = torch.zeros(len(batch), class_count)
                votes.scatter_add_(1, targets[neighbors[batch]], vote_weights)
                ridge_logits = RIDGE_WEIGHT * (normalized[batch] - mean) @ weights
                logits = ridge_logits + (votes + MIN_PROBABILITY).log()
                probabilities = MULTICLASS.compute_probabilities(logits)
                scores[batch] = 1 - probabilities.gather(1, targets[batch, None])[:, 0]
                predictions[batch] = MULTICLASS.decode_scores(logits)
    return scores, predictions
