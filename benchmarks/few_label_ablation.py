"""Remove each ingredient of the default classifier, or change a constant, and score the result.

    python benchmarks/few_label_ablation.py DATA --out DIR [--sets NAME...] [--draws 4]

DATA and DIR are as for few_labels.py, whose cached features this reuses. No test image is read:
each draw holds out a quarter of the training images for validation. In the column "50:1", the
other images are subsampled so that the class shares fall geometrically, and accuracy is at those
shares. A cell is the variant's error over the default's, as a geometric mean over the sets.

The last line checks the constants by leaving out one set in turn: the variant that is best on the
other sets is scored on that set.
"""

from contextlib import ExitStack
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import torch
from few_label_tasks import (
    RANDOM,
    draw_labels,
    fit_on_draw,
    hide_labels,
    parse_arguments,
    print_header,
    print_row,
    split_for_validation,
)

from warplab.classification.head_fitting import HeadMixture

CASES = ((4, 1), (16, 1), (RANDOM, 1), (4, 50))  # the label budget and the class imbalance


def drop_groups(*names):
    """Return a function that removes the groups whose names contain one of `names`."""

    def transform(features):
        is_kept = [not any(name in group.name for name in names) for group in features.groups]
        columns = torch.from_numpy(np.repeat(is_kept, [group.width for group in features.groups]))
        return replace(
            features,
            labeled=features.labeled[:, columns],
            groups=[group for group, kept in zip(features.groups, is_kept, strict=True) if kept],
            zero_shot_weights=features.zero_shot_weights[columns] if is_kept[-1] else None,
        )

    return transform


def swap_names(features):
    return replace(features, zero_shot_weights=features.zero_shot_weights.roll(1, 1))


# A variant is a function of the feature set, or constants of modules in warplab.classification.
INGREDIENTS = {
    "Without SigLIP 2 and the names": drop_groups("encoder3"),
    "Without the names": lambda features: replace(features, zero_shot_weights=None),
    "With every name wrong": swap_names,
    "Without `adapt`": drop_groups("encoder2"),
    "Without the patch mean": drop_groups("patch_mean"),
    "Without the novel patches": drop_groups("novel_patches"),
    "Frozen DINOv2's embedding alone": drop_groups("patch", "encoder2", "encoder3"),
    "Fixed group weights": {"feature_weighting.PRIOR_STD": 0.01},
    "Without the propagated head": {"model_selection.MIXTURES": [HeadMixture(0.0)]},
    "Without the logistic head": {"supervised_head.LOGISTIC_WEIGHT": 0.0},
    "Class shares taken from the labels": {"label_shift.NOISE_PER_ERROR": 1e9},
}
CONSTANTS = {
    "Prior of the group weights × ½": {"feature_weighting.PRIOR_STD": 0.5},
    "Prior of the group weights × 2": {"feature_weighting.PRIOR_STD": 2.0},
    "Shrinkage of the shares × ⅓": {"label_shift.NOISE_PER_ERROR": 0.1},
    "Shrinkage of the shares × 3": {"label_shift.NOISE_PER_ERROR": 0.9},
    "Propagation weight 0.5": {"model_selection.MIXTURES": [HeadMixture(0.5)]},
    "Propagation weight 1": {"model_selection.MIXTURES": [HeadMixture(1.0)]},
}


def compute_error(data, features, variant, case, draw_count):
    """Return the mean validation error in %."""
    (budget, imbalance), labels, errors = case, data.train.labels, []
    with ExitStack() as patches:
        if callable(variant):
            features = variant(features)
        else:
            for name, value in variant.items():
                patches.enter_context(patch(f"warplab.classification.{name}", value))
        for seed in range(draw_count):
            pool, validation, weights = split_for_validation(data.train, imbalance, seed)
            labeled_rows = pool[draw_labels(data.train.select(pool), budget, seed)]
            pool_rows = np.setdiff1d(pool, labeled_rows)
            draw_data = hide_labels(data, labeled_rows, pool_rows)
            head, _ = fit_on_draw(
                draw_data, features, labeled_rows, pool_rows, estimates_accuracy=False
            )
            is_wrong = (
                head.predict_classes(features.labeled[validation]).numpy() != labels[validation]
            )
            errors.append(100 * np.average(is_wrong, weights=weights))
    return np.mean(errors)


def main():
    tasks, draw_count = parse_arguments(__doc__, default_draw_count=4)
    inputs = {task.name: (task.grouped_data, task.features) for task in tasks}

    def compute_log_errors(variant):
        """Return an array indexed by [set, case]."""
        return np.log(
            [
                [compute_error(*pair, variant, case, draw_count) for case in CASES]
                for pair in inputs.values()
            ]
        )

    print_header("Variant", "4 labels per class", 16, RANDOM, "4, at 50:1", "Worst set at 4")
    default, log_ratios = compute_log_errors({}), {}
    for name, variant in (INGREDIENTS | CONSTANTS).items():
        log_ratios[name] = ratios = compute_log_errors(variant) - default
        worst = ratios[:, 0].argmax()
        cells = [f"{ratio:.2f}" for ratio in np.exp(ratios.mean(0))]
        cells.append(f"{list(inputs)[worst]}, {np.exp(ratios[worst, 0]):.2f}")
        print_row(name, *cells)
    by_set = np.array([default.mean(1) * 0, *(log_ratios[name].mean(1) for name in CONSTANTS)])
    selected = (by_set.sum(1, keepdims=True) - by_set).argmin(0)
    ratio = np.exp(by_set[selected, range(len(inputs))].mean())
    print(f"Constants selected on the other sets give {ratio:.2f} times the default's error.")


if __name__ == "__main__":
    main()
