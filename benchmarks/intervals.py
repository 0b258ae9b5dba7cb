"""Measure the bias, interval coverage and calibration of the default classifier with few labels.

    python benchmarks/intervals.py DATA --out DIR [--sets NAME...] [--draws 12]

DATA and DIR are as for few_labels.py. Each draw holds out a quarter of the training images, which
give the true accuracy, and compares that with the estimate that the pipeline reports. No test image
is read. At "50:1", the other images are subsampled so that the class shares fall geometrically.

The true accuracy has a sampling error too. "Coverage" ignores it, and so is too low where the
interval is narrow. "Adjusted" adds its variance to that of the estimate.
"""

from itertools import product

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

from warplab.classification.calibration import fit_logit_scale

BUDGETS, IMBALANCES = (4, 16, RANDOM), (1, 50)
CALIBRATION_BIN_COUNT = 10
COLUMNS = ("Accuracy", "Bias", "Width", "Coverage", "Adjusted", "Overconfidence", "Calibration")


def evaluate_draw(data, features, budget, imbalance, seed):
    """Return the values of COLUMNS, in %, for one draw of the labels."""
    labels = data.train.labels
    pool, validation, weights = split_for_validation(data.train, imbalance, seed)
    labeled_rows = pool[draw_labels(data.train.select(pool), budget, seed)]
    pool_rows = np.setdiff1d(pool, labeled_rows)
    draw_data = hide_labels(data, labeled_rows, pool_rows)
    head, estimate = fit_on_draw(draw_data, features, labeled_rows, pool_rows)
    scale = fit_logit_scale(
        head.out_of_fold_scores, torch.from_numpy(labels[labeled_rows]), head.bias_correction
    )
    logits = scale * torch.addmm(head.bias, features.labeled[validation], head.weight.T)
    confidences, predictions = (values.numpy() for values in logits.softmax(1).max(1))
    is_correct, weights = predictions == labels[validation], 100 * weights / weights.sum()
    accuracy, (low, high) = weights @ is_correct, estimate.interval
    accuracy_variance = np.sum((weights * (is_correct - accuracy / 100)) ** 2)
    margin = (estimate.value - low) if accuracy < estimate.value else (high - estimate.value)
    bins = np.minimum(CALIBRATION_BIN_COUNT * confidences, CALIBRATION_BIN_COUNT - 1).astype(int)
    overconfidence_by_bin = np.bincount(bins, weights * (confidences - is_correct))
    return (
        accuracy,
        estimate.value - accuracy,
        high - low,
        100 * (low <= accuracy <= high),
        100 * ((estimate.value - accuracy) ** 2 <= margin**2 + 1.96**2 * accuracy_variance),
        overconfidence_by_bin.sum(),
        np.abs(overconfidence_by_bin).sum(),
    )


def main():
    tasks, draw_count = parse_arguments(__doc__, default_draw_count=12)
    print_header("Set", "Shares", "Labels", *COLUMNS)
    cases, means = list(product(IMBALANCES, BUDGETS)), []
    for task in tasks:
        data, features = task.grouped_data, task.features
        for imbalance, budget in cases:
            draws = [
                evaluate_draw(data, features, budget, imbalance, seed) for seed in range(draw_count)
            ]
            means.append(np.mean(draws, 0))
            print_row(task.name, describe_shares(imbalance), budget, *means[-1].round(1))
        print_row(task.name, "all", "all", *np.mean(means[-len(cases) :], 0).round(1))
    for index, (imbalance, budget) in enumerate(cases):
        case_means = np.mean(means[index :: len(cases)], 0)
        print_row("Mean", describe_shares(imbalance), budget, *case_means.round(1))


def describe_shares(imbalance):
    return "own" if imbalance == 1 else f"{imbalance}:1"


if __name__ == "__main__":
    main()
