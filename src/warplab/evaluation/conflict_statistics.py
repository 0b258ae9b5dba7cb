"""Detect new labels that contradict the earlier ones in bulk, as two swapped classes do."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.stats import betabinom, fisher_exact

from warplab.core.confidence_intervals import ALPHA

# Actively selected images are often hard, so a significant rise of the error rate is not enough.
# Each pair is a minimum disagreement rate and a maximum p-value. The pair with the lower rate
# detects a mislabeled batch that is mixed with a correct batch.
THRESHOLDS = ((0.7, 0.003), (0.4, 0.0001))
MIN_RELABELED_RATE, MIN_RELABELED_COUNT = 1 / 3, 5

Counts = NDArray[np.int64]
Confusion = Counter[tuple[str, str]]  # image counts by the current label and the expected class


class LabelConflict(NamedTuple):
    """Images whose current label is `label`, although the earlier labels imply `expected`."""

    label: str
    expected: str
    image_count: int


def find_prediction_conflicts(earlier: Confusion, new: Confusion) -> list[LabelConflict]:
    """Return the confusions that a classifier makes far more often on new labels than it should.

    Args:
        earlier: Its out-of-fold predictions for the labels that it was trained on.
        new: Its predictions for the images that were labeled since.

    The disagreement rate of a set of confusions is errors / (errors + correct predictions for the
    same labels). The set is a conflict if that rate and its beta-binomial p-value, given the
    earlier counts, meet one of THRESHOLDS. benchmarks/label_conflicts.py measures the test.
    """
    conflicting_pairs: set[tuple[str, str]] = set()
    for labels, pairs in _list_hypotheses(earlier, new):
        errors, sizes = _count_errors(new, labels, pairs)
        if (rate := errors.sum() / sizes.sum()) < min(THRESHOLDS)[0]:
            continue
        alpha, beta = _estimate_error_rate(*_count_errors(earlier, labels, pairs), sizes)
        p_value = betabinom.sf(errors.sum() - 1, sizes.sum(), alpha, beta)
        if any(rate >= min_rate and p_value <= max_p for min_rate, max_p in THRESHOLDS):
            conflicting_pairs.update(pairs)
    return _sort_conflicts({pair: new[pair] for pair in conflicting_pairs if new[pair]})


def find_relabeling_conflicts(changes: Confusion, sizes: Mapping[str, int]) -> list[LabelConflict]:
    """Return the `changes` of those classes that lose MIN_RELABELED_RATE of their labels.

    The result is empty if fewer than MIN_RELABELED_COUNT labels are affected.

    Args:
        changes: The relabeled images, by their current and their earlier label.
        sizes: The number of earlier labels of each class.
    """
    lost_counts = Counter[str]()
    for (_, earlier), count in changes.items():
        lost_counts[earlier] += count
    bulk_changes = {
        (label, earlier): count
        for (label, earlier), count in changes.items()
        if lost_counts[earlier] >= MIN_RELABELED_RATE * sizes[earlier]
    }
    return (
        _sort_conflicts(bulk_changes) if sum(bulk_changes.values()) >= MIN_RELABELED_COUNT else []
    )


def is_more_consistent(after: Confusion, before: Confusion, classes: Collection[str]) -> bool:
    """Return whether the out-of-fold accuracy on `classes` is significantly higher `after`."""
    table = []
    for confusion in (after, before):
        correct_count = sum(confusion[name, name] for name in classes)
        total = sum(count for (label, _), count in confusion.items() if label in classes)
        table.append([correct_count, total - correct_count])
    return bool(fisher_exact(table, alternative="greater").pvalue <= ALPHA)


def _list_hypotheses(
    earlier: Confusion, new: Confusion
) -> Iterator[tuple[list[str], Collection[tuple[str, str]]]]:
    """Yield the classes and confusions of: a mislabeled class, a swap, and any permutation."""
    errors = [(label, expected) for label, expected in new if label != expected]
    for label, expected in errors:
        yield [label], [(label, expected)]
        yield [label, expected], [(label, expected), (expected, label)]
    if errors:
        all_errors = [(label, expected) for label, expected in earlier + new if label != expected]
        yield sorted({label for label, _ in new}), all_errors


def _count_errors(
    confusion: Confusion, labels: Sequence[str], pairs: Collection[tuple[str, str]]
) -> tuple[Counts, Counts]:
    """Return each label's error count in `pairs`, and its total: errors + correct predictions."""
    errors = Counter[str]()
    for pair in pairs:
        errors[pair[0]] += confusion[pair]
    error_counts = np.array([errors[label] for label in labels], np.int64)
    return error_counts, error_counts + [confusion[label, label] for label in labels]


def _estimate_error_rate(errors: Counts, sizes: Counts, new_sizes: Counts) -> tuple[float, float]:
    """Return the Beta posterior of the error rate, with the classes weighted as in `new_sizes`.

    Unweighted, a round of labels for one hard class would be compared with the easy classes.
    """
    weights, known_sizes = new_sizes / new_sizes.sum(), sizes.clip(min=1)
    rate = float(weights @ np.where(sizes > 0, errors / known_sizes, 0.5))
    effective_size = float(1 / (weights**2 / known_sizes).sum())
    return 1 + rate * effective_size, 1 + (1 - rate) * effective_size


def _sort_conflicts(counts: Mapping[tuple[str, str], int]) -> list[LabelConflict]:
    conflicts = [LabelConflict(*pair, count) for pair, count in counts.items()]
    return sorted(conflicts, key=lambda conflict: (-conflict.image_count, conflict))
