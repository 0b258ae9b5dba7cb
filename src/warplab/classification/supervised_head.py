"""A linear head from the labels alone: the mean of a ridge and a logistic regression's logits."""

import warnings

import numpy as np
import torch
from torch import Tensor

from warplab.evaluation.ridge import Ridge

RIDGE_PENALTIES = (0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0)  # for features of unit norm
LOGISTIC_PENALTY_RATIO = 0.2  # relative to the ridge penalty
LOGISTIC_WEIGHT = 0.5
MAX_LOGISTIC_ITERATIONS = 100
# Labels × classes. Beyond it, the logistic regression is slow and adds little to the ridge head.
MAX_LOGISTIC_TARGETS = 200_000


def fit_supervised_head(
    x: Tensor, labels: Tensor, class_count: int, ridge_scale: float, ridge_penalty: float | None
) -> tuple[Tensor, Tensor]:
    """Return the D×K weights and the K biases of logits for the N×D features `x`.

    A class without a label gets a constant logit, the mean of the other classes' logits.

    Args:
        x: The features, with rows of about unit norm.
        labels: The N class indices.
        class_count: K.
        ridge_scale: The factor that converts the ridge outputs to calibrated logits.
        ridge_penalty: None selects it by generalized cross-validation, which needs many labels.
    """
    weights, bias = torch.zeros(x.shape[1], class_count), torch.zeros(class_count)
    classes, class_indices = labels.unique(return_inverse=True)
    if len(classes) < 2:
        return weights, bias
    center = x.mean(0)
    ridge = Ridge(x := x - center, class_indices, len(classes))
    penalty = ridge_penalty or min(RIDGE_PENALTIES, key=ridge.compute_gcv_error)
    class_weights = ridge_scale * ridge.compute_weights(penalty)
    class_bias = ridge_scale * (ridge.prior - 1 / len(classes))
    basis = ridge.eigenvectors.float()  # spans the rows of `x`, so no information is lost
    if basis.shape[1] and len(x) * len(classes) <= MAX_LOGISTIC_TARGETS:
        logistic_weights, logistic_bias = _fit_logistic_regression(
            x @ basis, class_indices, LOGISTIC_PENALTY_RATIO * penalty
        )
        class_weights = class_weights.lerp(basis @ logistic_weights, LOGISTIC_WEIGHT)
        class_bias = class_bias.lerp(logistic_bias, LOGISTIC_WEIGHT)
    weights[:, classes], bias[classes] = class_weights, class_bias - center @ class_weights
    return weights, bias


def _fit_logistic_regression(x: Tensor, labels: Tensor, penalty: float) -> tuple[Tensor, Tensor]:
    from sklearn.linear_model import LogisticRegression  # imported lazily: it takes a second

    model = LogisticRegression(alpha=penalty, max_iter=MAX_LOGISTIC_ITERATIONS)
    # It warns at the iteration limit, and if most classes have one label. Both are harmless.
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        model.fit(x.numpy(), labels.numpy())
    parameters = np.vstack([model.coef_.T, model.intercept_])
    if parameters.shape[1] == 1:  # with two classes, it is the difference of their logits
        parameters = np.hstack([-parameters, parameters]) / 2
    logit_parameters = torch.from_numpy(parameters).float()
    return logit_parameters[:-1], logit_parameters[-1]
