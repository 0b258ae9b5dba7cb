"""Active learning by greedy facility location on cosine similarity.

Each step selects the image that best covers the images that no labeled image covers yet. With
labels of two or more classes, images are weighted by the classifier's margin uncertainty. A
classifier that needs no labels, such as one from class names, can supply its predictions too.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from warplab.classification.feature_set import FeatureSet
from warplab.classification.label_propagation import LOGIT_SCALE
from warplab.classification.model_selection import fit_head
from warplab.classification.neighbor_graph import NEIGHBOR_COUNT
from warplab.data.samples import Indices
from warplab.evaluation.nearest_neighbors import (
    center_and_normalize,
    find_nearest_neighbors,
    project_principal_components,
)
from warplab.models.backbones.base import EMBEDDING
from warplab.models.matmul import compute_dot_products

MIN_UNCERTAINTY = 0.02  # above 0, as images of a class without labels can get confident predictions
BATCH_SIZE = 64  # rows per similarity matrix, and so candidates per update of the gains


def select_missing_classes(
    probabilities: Tensor, covered_classes: Indices, candidates: Indices, count: int
) -> Indices:
    """Return the likeliest of `candidates` for each class that is not in `covered_classes`.

    `probabilities` is N×K, and `candidates` are row indices. If more than `count` classes are
    missing, those with the largest total probability are taken.
    """
    classes = probabilities.sum(0).argsort(descending=True, stable=True).numpy()
    missing_classes = classes[~np.isin(classes, covered_classes)][:count]
    best_indices = probabilities[candidates][:, missing_classes].argmax(0).tolist()
    return candidates[list(dict.fromkeys(best_indices))]


def select_by_facility_location(
    features: Tensor,
    labels: Indices,
    pending: Indices,
    candidates: Indices,
    count: int,
    probabilities: Tensor | None = None,
) -> Indices:
    """Return `count` of the row indices in `candidates`, in the order of selection.

    `features` is N×D, and `labels` are the classes of its first `len(labels)` rows. The rows in
    `pending` will be labeled anyway, so they count as covered. The N×K `probabilities` of another
    classifier supply half of the uncertainty, which limits the harm if they are wrong.
    """
    features, labeled_count = project_principal_components(features), len(labels)
    graph, uncertainty = find_nearest_neighbors(features, NEIGHBOR_COUNT), torch.ones(len(features))
    classes, class_indices = np.unique(labels, return_inverse=True)
    if len(classes) > 1:
        feature_set = FeatureSet(
            EMBEDDING, features[:labeled_count], features[labeled_count:], is_pretrained=True
        )
        one_fold, is_scored = np.zeros_like(labels), np.zeros(labeled_count, bool)
        head = fit_head([feature_set], class_indices, len(classes), one_fold, is_scored)
        logits = torch.addmm(head.bias, features, head.weight.T)
        uncertainty = _compute_margin_uncertainty(logits / LOGIT_SCALE)
    if probabilities is not None:
        uncertainty = (uncertainty + _compute_margin_uncertainty(probabilities)) / 2
    # Averaging over the kNN neighborhood reduces the noise of individual images.
    points = center_and_normalize(features)
    points = F.normalize(points + F.embedding_bag(graph[1], points, mode="sum"))
    coverage = torch.zeros(len(points))
    for batch in torch.from_numpy(np.append(np.arange(labeled_count), pending)).split(BATCH_SIZE):
        if len(batch):
            coverage = torch.maximum(coverage, compute_dot_products(points[batch], points).amax(0))
    return candidates[_select_lazy_greedy(points[candidates], points, uncertainty, coverage, count)]


def _compute_margin_uncertainty(scores: Tensor) -> Tensor:
    top_score, second_score = scores.topk(2).values.T
    return torch.clamp(1 - top_score + second_score, MIN_UNCERTAINTY, 1)


def _select_lazy_greedy(
    candidates: Tensor, points: Tensor, uncertainty: Tensor, coverage: Tensor, count: int
) -> list[int]:
    """Return `count` row indices of `candidates` that greedily maximize the weighted coverage.

    Marginal gains never increase, so only the candidates with the highest cached gains are
    recomputed.
    """
    gains, selected = torch.full((len(candidates),), torch.inf), list[int]()
    while len(selected) < count:
        batch = gains.topk(min(BATCH_SIZE, len(candidates) - len(selected))).indices
        coverage_increase = (
            compute_dot_products(candidates[batch], points).sub_(coverage).clamp_(min=0)
        )
        gains[batch] = batch_gains = coverage_increase @ uncertainty
        if batch_gains.max() >= gains.max():
            best = batch_gains.argmax()
            selected.append(int(batch[best]))
            coverage = coverage + coverage_increase[best]
            gains[selected[-1]] = -1
    return selected
