"""Calibrate logits on labels that they were not fitted to."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.optimize import minimize
from torch import Tensor
from torch.nn import functional as F

from warplab.models.task_type import MULTICLASS

LOG_SCALE_RANGE = (-7.0, 7.0)
BISECTION_STEPS = 24


def fit_logit_scale(logits: Tensor, labels: Tensor, bias_correction: float = 0.0) -> float:
    """Return the factor for the N×K held-out `logits` at which mean confidence equals accuracy.

    That is the rule of Clarté et al. (2023), and it changes no predicted class.
    The accuracy includes `bias_correction`. Laplace smoothing adds one correct and one incorrect
    prediction, so that a few images never justify a confidence of 1.
    """
    logits, count = logits.cpu().float(), len(labels)
    correct_count = (
        float((MULTICLASS.decode_scores(logits) == labels.cpu()).sum()) + bias_correction * count
    )
    target_confidence = (min(correct_count, count) + 1) / (count + 2)
    low, high = LOG_SCALE_RANGE
    for _ in range(BISECTION_STEPS):
        middle = (low + high) / 2
        confidence = MULTICLASS.compute_probabilities(logits * torch.e**middle).amax(1).mean()
        low, high = (middle, high) if confidence < target_confidence else (low, middle)
    return float(torch.e**low)


def fit_logit_weights(
    logit_sets: Sequence[Tensor],
    labels: Tensor,
    prior_means: Sequence[float],
    prior_stds: Sequence[float],
) -> list[float]:
    """Return the non-negative weights at which the sum of `logit_sets` best predicts `labels`.

    Each set is N×K and was not fitted to `labels`. Each weight has a Gaussian prior.
    """
    stacked, means, stds = torch.stack([*logit_sets]).double(), prior_means, np.array(prior_stds)

    def compute_loss(weights: NDArray[np.float64]) -> tuple[float, NDArray[np.float64]]:
        logits = torch.tensordot(torch.from_numpy(weights), stacked, 1)
        loss = float(F.cross_entropy(logits, labels, reduction="sum"))
        residuals = logits.softmax(1) - MULTICLASS.encode_targets(labels, logits.shape[1])
        deviation = (weights - means) / stds
        gradient = (stacked * residuals).sum((1, 2)).numpy() + deviation / stds
        return loss + deviation @ deviation / 2, gradient

    solution = minimize(compute_loss, means, jac=True, bounds=[(0, None)] * len(means))
    return [float(weight) for weight in solution.x]
