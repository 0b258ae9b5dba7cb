"""Estimate the classes' shares of the unlabeled images, and shift a classifier's logits to them.

Labels are often collected class by class, so their counts say little about those shares.
"""

import torch
from torch import Tensor

from warplab.classification.neighbor_graph import NeighborGraph

EM_STEPS, EM_PRIOR_WEIGHT = 20, 0.02
MEAN_FIELD_STEPS, NEIGHBOR_WEIGHT, LOGIT_WEIGHT = 10, 6.0, 0.7
SMOOTHING_ALPHA, SMOOTHING_STEPS = 0.8, 3
# The estimate's error, as a chi-squared distance, per unit of the classifier's expected error rate.
NOISE_PER_ERROR = 0.3
MAX_SHIFT_STEP = 3.0
SHIFT_STEPS = 15


def estimate_pool_shares(logits: Tensor, graph: NeighborGraph, label_shares: Tensor) -> Tensor:
    """Return the K shares of the images in `graph`, whose calibrated `logits` are M×K.

    `label_shares` are those that the classifier was trained at. The estimate is shrunk towards them
    unless it differs by more than its own error (James and Stein, 1961).
    """
    estimate = (_estimate_by_em(logits, label_shares) + _estimate_by_mean_field(logits, graph)) / 2
    expected_error_rate = 1 - logits.softmax(1).amax(1).mean()
    distance = ((estimate - label_shares).square() / label_shares).sum()
    shrinkage = (NOISE_PER_ERROR * expected_error_rate / distance.clamp(min=1e-9)).clamp(max=1)
    return estimate.lerp(label_shares, shrinkage)


def compute_logit_shift(logits: Tensor, shares: Tensor) -> Tensor:
    """Return the K biases at which the mean softmax of `logits` is `shares` (Sinkhorn scaling)."""
    shift = torch.zeros_like(shares)
    for _ in range(SHIFT_STEPS):
        ratios = shares / (logits + shift).softmax(1).mean(0).clamp(min=1e-9)
        shift += ratios.log().clamp(-MAX_SHIFT_STEP, MAX_SHIFT_STEP)
    return shift


def match_class_shares(logits: Tensor, shares: Tensor) -> Tensor:
    """Return the M×K probabilities that are closest to `logits` and whose mean is `shares`."""
    return (logits + compute_logit_shift(logits, shares)).softmax(1)


def _estimate_by_em(logits: Tensor, label_shares: Tensor) -> Tensor:
    """Maximize the likelihood under label shift (Saerens et al., 2002), with a Dirichlet prior."""
    shares = label_shares
    for _ in range(EM_STEPS):
        mean_posterior = (logits + (shares / label_shares).log()).softmax(1).mean(0)
        shares = (mean_posterior + EM_PRIOR_WEIGHT * label_shares) / (1 + EM_PRIOR_WEIGHT)
    return shares


def _estimate_by_mean_field(logits: Tensor, graph: NeighborGraph) -> Tensor:
    """Infer the classes in a Potts model, which moves their boundaries to the gaps in `graph`."""
    probabilities = (LOGIT_WEIGHT * logits).softmax(1)
    for _ in range(MEAN_FIELD_STEPS):
        votes = graph.propagate_scores(probabilities, SMOOTHING_ALPHA, SMOOTHING_STEPS)
        votes /= votes.sum(1, keepdim=True)
        probabilities = (LOGIT_WEIGHT * logits + NEIGHBOR_WEIGHT * votes).softmax(1)
    return probabilities.mean(0)
