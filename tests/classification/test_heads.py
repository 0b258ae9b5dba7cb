"""Fold assignment, nested cross-validation and calibration, on synthetic features."""

import numpy as np
import pytest
import torch

from warplab.classification.calibration import fit_logit_scale
from warplab.classification.feature_set import FeatureSet
from warplab.classification.model_selection import fit_head
from warplab.core.confidence_intervals import MetricEstimate
from warplab.evaluation.cross_validation import assign_folds, get_scorable_mask


def fit_supervised_head(features, labels, units=None):
    folds = assign_folds(labels, np.arange(len(labels)) if units is None else units)
    feature_sets = [FeatureSet(name, torch.from_numpy(x).float()) for name, x in features.items()]
    return fit_head(feature_sets, labels, labels.max() + 1, folds, get_scorable_mask(labels, folds))


def test_folds_are_stratified_and_keep_groups_together():
    labels = np.arange(40) % 10
    folds = assign_folds(labels, np.random.default_rng(0).permutation(40))
    assert [sorted(labels[folds == fold]) for fold in range(4)] == [list(range(10))] * 4
    groups = np.arange(40) // 5
    folds = assign_folds(labels % 2, groups)
    assert len(set(zip(groups, folds, strict=True))) == 8 == len(set(folds))


def test_singleton_class_is_not_scorable():
    labels = np.array([0, 0, 1, 1, 2])
    assert get_scorable_mask(labels, assign_folds(labels, np.arange(5))).tolist() == [1, 1, 1, 1, 0]


def test_nested_estimate_is_unbiased_with_interval_coverage_and_calibration():
    rng, trial_results = np.random.default_rng(0), []
    labels, means = np.arange(2025) % 5, 0.4 * rng.normal(size=(5, 40))
    for _ in range(100):
        x = means[labels] + rng.normal(size=(len(labels), 40))
        head = fit_supervised_head({"x": x[:25]}, train_labels := labels[:25])
        estimate = (
            head.out_of_fold_scores.argmax(1).numpy() == train_labels
        ).mean() + head.bias_correction
        scale = fit_logit_scale(
            head.out_of_fold_scores, torch.from_numpy(train_labels), head.bias_correction
        )
        logits = torch.from_numpy(x[25:]).float() @ head.weight.T + head.bias
        confidence, predictions = (scale * logits).softmax(1).max(1)
        test_accuracy = (predictions.numpy() == labels[25:]).mean()
        low, high = MetricEstimate(100 * estimate, 25, cross_validated=True).interval
        trial_results.append(
            (
                estimate - test_accuracy,
                low <= 100 * test_accuracy <= high,
                confidence.mean() - test_accuracy,
            )
        )
    bias, coverage, overconfidence = np.mean(trial_results, axis=0)  # standard error of bias: 0.012
    assert abs(bias) < 0.035 and coverage >= 0.9 and abs(overconfidence) < 0.04


def test_layer_selection_on_noise_scores_at_chance():
    rng, labels, estimates = np.random.default_rng(0), np.arange(12) % 2, []
    for _ in range(25):
        head = fit_supervised_head({str(n): rng.normal(size=(12, 3)) for n in range(12)}, labels)
        estimates.append(
            (head.out_of_fold_scores.argmax(1).numpy() == labels).mean() + head.bias_correction
        )
    assert np.mean(estimates) < 0.56  # the best layer's non-nested score is near 0.8


def test_discriminative_layer_is_selected():
    rng, labels = np.random.default_rng(0), np.arange(24) % 3
    features = {"noise": rng.normal(size=(24, 9)), "useful": rng.normal(size=(24, 9))}
    features["useful"] += 3 * np.eye(9)[labels]
    assert fit_supervised_head(features, labels).feature_set.layer == "useful"


def test_grouped_folds_prevent_data_leakage():
    rng, groups = np.random.default_rng(0), np.arange(200) // 5
    x = {"x": rng.normal(size=(40, 30))[groups] + 0.1 * rng.normal(size=(200, 30))}
    labels = groups % 4
    grouped, ungrouped = (
        fit_supervised_head(x, labels, units).out_of_fold_scores.argmax(1).numpy()
        for units in (groups, None)
    )
    assert (grouped == labels).mean() < 0.45 and (ungrouped == labels).mean() > 0.9


def test_calibration_caps_confidence_for_eight_correct_predictions():
    logits, labels = 50 * torch.eye(2).repeat(4, 1), torch.arange(8) % 2
    assert (logits * fit_logit_scale(logits, labels)).softmax(1).max() == pytest.approx(
        0.9, abs=1e-3
    )


def fit_semi_supervised_head(x, labels, label_count):
    train_labels, x = labels[:label_count], torch.from_numpy(x).float()
    folds = assign_folds(train_labels, np.arange(label_count))
    feature_sets = [FeatureSet("x", x[:label_count], x[label_count:])]
    return fit_head(feature_sets, train_labels, labels.max() + 1, folds, np.ones(label_count, bool))


def compute_accuracy(head, x, labels):
    return (head.predict_classes(torch.from_numpy(x).float()).numpy() == labels).mean()


def test_label_propagation_halves_error_for_clustered_classes():
    rng, labels = np.random.default_rng(0), np.arange(2000) % 5
    x = 0.6 * rng.normal(size=(5, 40))[labels] + rng.normal(size=(2000, 40))
    heads = (
        fit_supervised_head({"x": x[:15]}, labels[:15]),
        fit_semi_supervised_head(x[:1000], labels, 15),
    )
    supervised_error, propagation_error = (
        1 - compute_accuracy(head, x[1000:], labels[1000:]) for head in heads
    )
    assert propagation_error < supervised_error / 2


def test_label_propagation_does_no_harm_when_clusters_differ_from_classes():
    rng, labels = np.random.default_rng(0), np.arange(2000) % 2
    x = 5 * rng.normal(size=(30, 20))[rng.integers(30, size=2000)]
    x = np.column_stack([x, 0.1 * labels + 0.01 * rng.normal(size=2000)])
    head = fit_semi_supervised_head(x[:1000], labels, 80)
    assert compute_accuracy(head, x[1000:], labels[1000:]) > 0.95


def test_encoder_and_head_selection_on_noise_scores_at_chance():
    labels, estimates = np.arange(16) % 2, []
    folds, is_scorable = assign_folds(labels, np.arange(16)), np.ones(16, bool)
    torch.manual_seed(0)
    for _ in range(25):
        feature_sets = [
            FeatureSet("x", torch.randn(16, 4), torch.randn(60, 4), n) for n in range(3)
        ]
        head = fit_head(feature_sets, labels, 2, folds, is_scorable)
        estimates.append(
            (head.out_of_fold_scores.argmax(1).numpy() == labels).mean() + head.bias_correction
        )
    assert np.mean(estimates) < 0.56
