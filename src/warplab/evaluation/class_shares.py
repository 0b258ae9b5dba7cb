"""Estimate the class shares of the unlabeled images, at which accuracy is reported.

Under label shift, a classifier's confusion matrix is the same for labeled and unlabeled images, so
the frequencies of its predictions determine the shares (Lipton et al., 2018).
benchmarks/intervals.py measures the coverage that results from the constants.
"""

import numpy as np
from numpy.typing import NDArray
from scipy.special import chdtrc

from warplab.data.samples import Indices
from warplab.evaluation.cross_validation import is_class_stratified

MIN_POOL_SIZE = 50  # fewer unlabeled images say too little about the shares
# A held-out split has enough images for a stricter test.
CV_SIGNIFICANCE_LEVEL, HELD_OUT_SIGNIFICANCE_LEVEL = 0.05, 0.01
CONFUSION_PSEUDO_COUNT = 6  # per class
EM_STEPS = 10  # stopping early shrinks the shares toward those of the labels


def estimate_class_shares(
    labels: Indices,
    predictions: Indices,
    pool_predictions: Indices,
    class_count: int,
    cross_validated: bool,
) -> NDArray[np.float64] | None:
    """Return the K class shares of the unlabeled pool, or None if `labels` represent the pool.

    Unweighted accuracy is unbiased for a random sample, where weights would only add noise.

    Args:
        labels: The N classes of the evaluation images.
        predictions: Their N held-out or out-of-fold predictions.
        pool_predictions: The same classifier's predictions for a random sample of unlabeled images.
        class_count: K.
        cross_validated: Whether `predictions` are out-of-fold.
    """
    if len(pool_predictions) < MIN_POOL_SIZE:
        return None
    pool_counts = np.bincount(pool_predictions, minlength=class_count)
    p_value = _compute_shift_p_value(np.bincount(predictions, minlength=class_count), pool_counts)
    if p_value < (CV_SIGNIFICANCE_LEVEL if cross_validated else HELD_OUT_SIGNIFICANCE_LEVEL):
        return _fit_shares(labels, predictions, pool_counts)
    # The test has little power with few labels, and equal counts are rarely due to chance.
    if cross_validated and is_class_stratified(labels):
        label_shares = np.bincount(labels, minlength=class_count) / len(labels)
        return (_fit_shares(labels, predictions, pool_counts) + label_shares) / 2
    return None


def _compute_shift_p_value(counts: Indices, pool_counts: Indices) -> float:
    """Return the chi-squared p-value for both class counts having one distribution."""
    pooled_counts = counts + pool_counts
    is_predicted = pooled_counts > 0
    if is_predicted.sum() < 2:
        return 1.0
    differences = counts / counts.sum() - pool_counts / pool_counts.sum()
    variances = pooled_counts / (counts.sum() * pool_counts.sum())
    statistic = np.sum(differences[is_predicted] ** 2 / variances[is_predicted])
    return float(chdtrc(is_predicted.sum() - 1, statistic))


def _fit_shares(labels: Indices, predictions: Indices, pool_counts: Indices) -> NDArray[np.float64]:
    """Return the shares that explain `pool_counts`, by expectation maximization.

    The confusion matrix stays implicit, as it would have K×K entries. Each row is smoothed toward a
    classifier that is correct with probability kappa, and otherwise ignores the image. For a
    classifier at chance level, the result is therefore close to the shares of `labels`.
    """
    class_count = len(pool_counts)
    label_counts = np.bincount(labels, minlength=class_count)
    is_error = predictions != labels
    chance = label_counts @ np.bincount(predictions, minlength=class_count) / len(labels) ** 2
    kappa = float(np.clip(1 - is_error.mean() / max(1 - chance, 1e-9), 0, 1))
    error_counts = np.bincount(predictions[is_error], minlength=class_count) + 0.5
    diagonal_prior = CONFUSION_PSEUDO_COUNT * kappa
    error_prior = CONFUSION_PSEUDO_COUNT * (1 - kappa) * error_counts / error_counts.sum()
    row_totals = label_counts + CONFUSION_PSEUDO_COUNT

    observed = (pool_counts + 0.5) / (pool_counts + 0.5).sum()
    shares: NDArray[np.float64] = (label_counts + 1) / (len(labels) + class_count)
    for _ in range(EM_STEPS):
        row_weights = shares / row_totals
        expected = np.bincount(predictions, row_weights[labels], class_count)
        expected += diagonal_prior * row_weights + error_prior * row_weights.sum()
        ratios = observed / expected
        row_ratios = np.bincount(labels, ratios[predictions], class_count)
        shares = row_weights * (row_ratios + diagonal_prior * ratios + error_prior @ ratios)
    return shares
