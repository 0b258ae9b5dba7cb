"""Measure how often `register` blocks a promotion, for correct and for corrupted labels.

    python benchmarks/label_conflicts.py DATA --out DIR [--sets NAME...] [--draws 10]

DATA and DIR are as for few_labels.py. In each draw, the training images get three rounds of labels
as `suggest` selects them. Rounds 2 and 3 are checked against the head fitted to earlier ones.
"""

from collections import Counter

import numpy as np
from few_label_tasks import parse_arguments, print_header, print_row
from suggestions import LabelingSimulation

from warplab.evaluation.conflict_statistics import find_prediction_conflicts
from warplab.evaluation.cross_validation import assign_folds, get_scorable_mask

ROUND_SIZES = (50, 60, 100)
CASES = ("correct", "two classes swapped", "one class as another", "rows shifted")


def corrupt_labels(labels, case, rng):
    first, second = rng.choice(np.unique(labels), 2, replace=False)
    merged = np.where(labels == first, second, labels)
    return {
        "correct": labels,
        "two classes swapped": np.where(labels == second, first, merged),
        "one class as another": merged,
        "rows shifted": np.roll(labels, 1),
    }[case]


def simulate_rounds(task, seed):
    """Yield each case of each checked round, and whether it blocks the promotion."""
    rng, labels = np.random.default_rng(seed), task.data.train.labels
    simulation = LabelingSimulation(task, np.arange(len(labels)), seed)
    simulation.add_labels(ROUND_SIZES[0])
    for count in ROUND_SIZES[1:]:
        head, train = simulation.fit_head()[0], simulation.data.train
        is_recorded = get_scorable_mask(train.labels, assign_folds(train.labels, train.get_units()))
        out_of_fold = head.out_of_fold_scores.argmax(1).numpy()
        earlier_confusion = Counter(
            zip(train.labels[is_recorded], out_of_fold[is_recorded], strict=True)
        )
        new_rows = simulation.add_labels(count)
        predictions = head.predict_classes(task.features.labeled[new_rows]).numpy()
        for case in CASES:
            new_labels = corrupt_labels(labels[new_rows], case, rng)
            is_checked = np.isin(new_labels, train.labels)
            new_confusion = Counter(
                zip(new_labels[is_checked], predictions[is_checked], strict=True)
            )
            yield case, bool(find_prediction_conflicts(earlier_confusion, new_confusion))


def main():
    tasks, draw_count = parse_arguments(__doc__, default_draw_count=10)
    print_header("Set", *CASES)
    for task in tasks:
        checks = [check for seed in range(draw_count) for check in simulate_rounds(task, seed)]
        blocked_counts = Counter(case for case, is_blocked in checks if is_blocked)
        check_count = len(checks) // len(CASES)
        print_row(task.name, *(f"{blocked_counts[case]} of {check_count}" for case in CASES))


if __name__ == "__main__":
    main()
