"""Accuracy at the estimated class shares of the unlabeled images, and balanced accuracy."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from warplab.core.confidence_intervals import MetricEstimate, compute_class_weights
from warplab.core.results import EvaluationResults
from warplab.data.samples import Samples
from warplab.evaluation.accumulator import PredictionAccumulator
from warplab.evaluation.class_shares import estimate_class_shares
from warplab.evaluation.cross_validation import assign_folds, get_scorable_mask
from warplab.reporting.comparison import ComparisonRow, build_comparison_table
from warplab.reporting.score_text import describe_scores

SHARES, RECALLS = np.array([0.85, 0.1, 0.03, 0.02]), np.array([0.95, 0.7, 0.5, 0.5])


def simulate_predictions(labels, rng):
    """Return predictions with the recalls RECALLS, and uniformly distributed errors."""
    wrong_classes = (labels + rng.integers(1, 4, len(labels))) % 4
    return np.where(rng.random(len(labels)) < RECALLS[labels], labels, wrong_classes)


def simulate_results(labels, rng, split="cv", pool_size=1000):
    pixels = np.arange(len(labels), dtype=np.uint16).view(np.uint8).reshape(-1, 1, 1, 2)
    accumulator = PredictionAccumulator({split: Samples((pixels,), np.arange(len(labels)), labels)})
    predictions = torch.from_numpy(simulate_predictions(labels, rng))
    accumulator.add_predictions(split, "accuracy", "linear", predictions, balanced="balanced")
    pool_predictions = simulate_predictions(rng.choice(4, pool_size, p=SHARES), rng)
    accumulator.weight_by_class_shares("linear", torch.from_numpy(pool_predictions), 4)
    accumulator.add_predictions(split, "accuracy", "pixels", 0 * predictions, balanced="balanced")
    results = accumulator.build_results("linear")
    results.details.classes, results.details.head_name = list("abcd"), "linear"
    return EvaluationResults.from_stored(results.values, results.details.to_stored())


def test_intervals_cover_accuracy_and_balanced_accuracy_of_stratified_labels():
    rng, is_covered = np.random.default_rng(0), []
    for _ in range(60):
        results = simulate_results(np.arange(64) % 4, rng)
        accuracy, balanced = results.get_headline(), results.get("cv", "balanced")
        is_covered.append(
            [
                score.interval[0] <= 100 * expected <= score.interval[1]
                for score, expected in (
                    (accuracy, SHARES @ RECALLS),
                    (balanced, RECALLS.mean()),
                    (balanced, SHARES @ RECALLS),
                )
            ]
        )
    accuracy_coverage, balanced_coverage, unweighted_coverage = np.mean(is_covered, 0)
    assert min(accuracy_coverage, balanced_coverage) >= 0.9 and unweighted_coverage < 0.3


def test_random_sample_is_rarely_weighted():
    rng = np.random.default_rng(0)
    draws = [simulate_results(rng.choice(4, 200, p=SHARES), rng) for _ in range(40)]
    assert sum(bool(results.details.class_shares) for results in draws) <= 4


def test_small_pool_gives_no_weights():
    results = simulate_results(np.arange(64) % 4, np.random.default_rng(0), pool_size=49)
    assert results.get_headline().weights is None


def test_constant_classifier_does_not_inflate_the_share_of_its_class():
    labels = np.arange(16) % 4
    shares = estimate_class_shares(labels, 0 * labels, np.zeros(1000, np.int64), 4, True)
    assert shares == pytest.approx([0.25] * 4)


def test_baseline_and_summary_use_the_same_class_shares():
    results = simulate_results(np.arange(400) % 4, np.random.default_rng(0), "test")
    assert results.details.class_shares["test"] == pytest.approx(SHARES, abs=0.06)
    majority_share = results.get_majority_baseline("test")
    assert results.get_headline("pixels").value == pytest.approx(majority_share, abs=0.02)
    assert results.get("test", "balanced", "pixels").value == 25
    text = " ".join(describe_scores([results]))
    assert "on 400 test images, at the estimated class shares" in text
    assert f"about {majority_share:.0f}%" in text and "Unweighted, the accuracy is 6" in text
    assert f"is {results.get('test', 'balanced').percent_text}" in text
    table = build_comparison_table("data", [ComparisonRow("model", [results])])
    assert "balanced" in table.columns and "estimated class shares" in table.note


def test_run_without_class_indices_has_unweighted_intervals():
    results = simulate_results(np.repeat([0, 1], [90, 10]), np.random.default_rng(0), pool_size=0)
    weighted = results.get("cv", "balanced")
    results.details.class_indices = {}
    unweighted = MetricEstimate(weighted.value, 100, cross_validated=True)
    assert results.get("cv", "balanced").interval == unweighted.interval
    # Kish's effective sample size is 1 / (0.5² / 90 + 0.5² / 10).
    assert weighted.interval == pytest.approx(replace(unweighted, image_count=36).interval)


def test_weighted_paired_interval_covers_the_true_difference():
    rng, labels, covered_count = np.random.default_rng(0), np.arange(64) % 4, 0
    weights, baseline_recalls = compute_class_weights(labels, SHARES), RECALLS[::-1]
    for _ in range(300):
        model, baseline = (
            MetricEstimate(100 * (weights * outcomes).mean(), 64, outcomes, weights=weights)
            for recalls in (RECALLS, baseline_recalls)
            for outcomes in [(rng.random(64) < recalls[labels]).astype(float)]
        )
        difference = model.compare_with(baseline)
        expected = 100 * SHARES @ (RECALLS - baseline_recalls)
        covered_count += difference.low <= expected <= difference.high
    assert 270 <= covered_count < 300


@pytest.mark.parametrize(("counts", "is_scored"), [([4, 4, 4, 1], False), ([9, 5, 3, 1], True)])
def test_only_label_of_a_class_is_scored_in_a_random_sample(counts, is_scored):
    labels = np.repeat(np.arange(4), counts)
    mask = get_scorable_mask(labels, assign_folds(labels, np.arange(len(labels))))
    assert mask[:-1].all() and mask[-1] == is_scored
