"""Stratified group k-fold assignment, and the bias correction for cross-validated accuracy."""

import numpy as np
from numpy.typing import NDArray

from warplab.data.samples import Indices, Mask

# Pairs of a maximum label count and its fold count. More labels get 3 folds.
FOLD_COUNT_LIMITS = ((300, 10), (1000, 5))


def assign_folds(labels: Indices, units: NDArray[np.uint64], max_folds: int = 10) -> Indices:
    """Return each image's fold, stratified by `labels`. Images with equal `units` share a fold.

    With few labels, a fold holds one image of each class. Leave-one-out would be more biased,
    because the held-out image's class would always be the smallest in the training set.
    """
    unique_units, first_rows, unit_indices = np.unique(
        units, return_index=True, return_inverse=True
    )
    units_per_class = np.bincount(np.unique(np.stack([labels, unit_indices]), axis=1)[0])
    median_units = (
        int(np.median(units_per_class[units_per_class > 1])) if (units_per_class > 1).any() else 2
    )
    size_limit = next((count for limit, count in FOLD_COUNT_LIMITS if len(labels) <= limit), 3)
    fold_count = min(median_units, max_folds, size_limit)
    folds = np.empty(len(unique_units), np.int64)
    folds[np.argsort(labels[first_rows], kind="stable")] = np.arange(len(unique_units)) % fold_count
    return folds[unit_indices]


def get_scorable_mask(labels: Indices, folds: Indices) -> Mask:
    """Return which images can be scored: those whose class occurs in another fold too.

    In a random sample, the only label of a class is scored as well. The frequency of such labels
    estimates that of the classes without any label (Good, 1953), whose errors would go uncounted.
    """
    is_in_several_folds = np.bincount(np.unique(np.stack([labels, folds]), axis=1)[0]) > 1
    if is_in_several_folds.sum() < 2:  # the prediction would be trivially correct
        return np.zeros(len(labels), bool)
    is_scorable: Mask = is_in_several_folds[labels]
    if not is_class_stratified(labels):
        is_scorable |= np.bincount(labels)[labels] == 1
    return is_scorable


def is_class_stratified(labels: Indices) -> bool:
    """Return whether most classes have the same label count, which is rare in a random sample."""
    _, label_counts = np.unique(labels, return_counts=True)
    return bool(2 * np.bincount(label_counts).max() > len(label_counts))


def compute_bias_correction(
    one_out_accuracy: float, two_out_accuracy: float, fold_count: int
) -> float:
    """Return the estimated accuracy gain from training on all folds instead of all but one.

    The arguments are the accuracies with one and with two folds held out. Like the jackknife, it
    assumes that the error falls as a + b / label count.
    """
    return (one_out_accuracy - two_out_accuracy) * (fold_count - 2) / fold_count
