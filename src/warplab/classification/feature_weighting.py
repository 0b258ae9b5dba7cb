"""Weight groups of features by the marginal likelihood of the labels (multiple kernel learning).

The one-hot labels are modeled by a Gaussian process whose kernel is a weighted sum of the groups'
linear kernels, plus noise. With few labels, its likelihood tells groups apart far better than their
accuracies do, and a log-normal prior keeps the weights near their defaults until it does.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.optimize import minimize
from torch import Tensor

DEFAULT_NOISE = 0.15  # the noise variance, relative to the kernel of features of unit norm
PRIOR_STD = 1.0  # of the logarithm of each weight and of the noise
# The K outputs are not independent, so they count as K to this power in the likelihood.
OUTPUT_COUNT_EXPONENT = 0.5
MAX_ITERATIONS = 12

Array = NDArray[np.float64]


@dataclass(frozen=True)
class FeatureWeighting:
    weights: Tensor  # of each group's kernel; they sum to 1
    noise: float  # equal to the ridge penalty for the weighted features
    leave_one_out_scores: Tensor  # N×K ridge predictions of the centered one-hot labels


def fit_feature_weighting(
    groups: Sequence[Tensor], targets: Tensor, default_weights: Sequence[float]
) -> FeatureWeighting:
    """Fit to the N×K one-hot `targets`. Each of `groups` is N×D, with rows of unit RMS norm."""
    count, class_count = targets.shape
    defaults = np.array(default_weights) / sum(default_weights)
    if len(targets.unique(dim=0)) < 2:
        return FeatureWeighting(torch.tensor(defaults).float(), DEFAULT_NOISE, targets * 0)
    kernels = np.stack([(x @ x.T).double().numpy() for x in groups] + [np.eye(count)])
    centered = (targets - targets.mean(0)).double().numpy()
    prior_mean = np.log(np.append(defaults, DEFAULT_NOISE))
    output_count = (class_count - 1) ** OUTPUT_COUNT_EXPONENT

    def compute_loss(log_weights: Array) -> tuple[float, Array]:
        """Return the negative log posterior and its gradient, with the signal scale profiled."""
        covariance = _combine_kernels(kernels, np.exp(log_weights))
        precision = np.linalg.inv(covariance)
        coefficients = precision @ centered
        fit = (coefficients * centered).sum()
        loss = output_count * (count * np.log(fit) + np.linalg.slogdet(covariance)[1])
        derivative = output_count * (precision - count / fit * coefficients @ coefficients.T)
        deviation = (log_weights - prior_mean) / PRIOR_STD
        gradient = np.exp(log_weights) * np.tensordot(kernels, derivative)
        return (loss + deviation @ deviation) / 2, gradient / 2 + deviation / PRIOR_STD

    bounds = [(mean - 5 * PRIOR_STD, mean + 5 * PRIOR_STD) for mean in prior_mean]
    solution = minimize(
        compute_loss, prior_mean, jac=True, bounds=bounds, options={"maxiter": MAX_ITERATIONS}
    )
    weights = np.exp(solution.x) / np.exp(solution.x[:-1]).sum()
    precision = np.linalg.inv(_combine_kernels(kernels, weights))
    centered = targets.double().numpy() - 1 / class_count
    scores = centered - precision @ centered / precision.diagonal()[:, None]
    return FeatureWeighting(
        torch.tensor(weights[:-1]).float(), float(weights[-1]), torch.tensor(scores).float()
    )


def _combine_kernels(kernels: Array, weights: Array) -> Array:
    """Return the weighted sum of `kernels`, plus a constant kernel for the bias."""
    return np.tensordot(weights, kernels, 1) + 1
