import numpy as np
import pytest
from scipy.stats import binomtest

from warplab.core.confidence_intervals import MetricEstimate, PairedDifference

NOT_SIGNIFICANT = "not statistically significant"


def create_estimate(outcomes, group_ids=None):
    outcomes = np.asarray(outcomes, float)
    return MetricEstimate(100 * outcomes.mean(), len(outcomes), outcomes, group_ids)


@pytest.mark.parametrize(
    ("correct_count", "image_count"), [(2, 2), (0, 9), (41, 60), (9_712, 10_000)]
)
def test_interval_matches_scipy_wilson_interval(correct_count, image_count):
    expected = binomtest(correct_count, image_count).proportion_ci(method="wilson")
    assert MetricEstimate(100 * correct_count / image_count, image_count).interval == pytest.approx(
        100 * np.array(expected)
    )


def test_displayed_precision_depends_on_sample_size():
    assert str(MetricEstimate(100, 2)) == "100 (34–100)"
    assert str(MetricEstimate(83.33, 12)) == "83 (55–95)"
    assert str(MetricEstimate(97.12, 10_000)) == "97.1 (96.8–97.4)"


@pytest.mark.parametrize(
    ("wins", "losses", "ties", "verdict"),
    [
        (1, 0, 11, NOT_SIGNIFICANT),
        (3, 0, 0, NOT_SIGNIFICANT),
        (12, 9, 500, NOT_SIGNIFICANT),
        (0, 0, 50, NOT_SIGNIFICANT),
        (12, 1, 500, "better"),  # unpaired intervals would overlap
        (1, 12, 500, "worse"),
    ],
)
def test_verdict_uses_paired_outcomes(wins, losses, ties, verdict):
    tied_outcomes = [n % 2 for n in range(ties)]
    outcomes = [1] * wins + [0] * losses + tied_outcomes
    baseline_outcomes = [0] * wins + [1] * losses + tied_outcomes
    assert (
        create_estimate(outcomes).compare_with(create_estimate(baseline_outcomes)).verdict
        == verdict
    )


def test_intervals_and_verdicts_are_calibrated_for_correlated_groups():
    rng, group_ids = np.random.default_rng(0), np.arange(400) // 40
    covered_count, naive_covered_count, false_positive_count = 0, 0, 0
    for _ in range(300):
        outcomes, other_outcomes = (
            rng.random(400) < rng.beta(1.4, 0.6, 10)[group_ids] for _ in range(2)
        )
        low, high = create_estimate(outcomes, group_ids).interval
        covered_count += low <= 70 <= high
        low, high = create_estimate(outcomes).interval
        naive_covered_count += low <= 70 <= high
        difference = create_estimate(outcomes, group_ids).compare_with(
            create_estimate(other_outcomes, group_ids)
        )
        false_positive_count += difference.is_significant
    assert naive_covered_count < 150 and covered_count >= 270 and false_positive_count <= 20


def test_selection_correction_returns_best_random_predictor_to_chance():
    rng, results = np.random.default_rng(0), []
    for _ in range(30):
        estimates = [create_estimate(rng.random(60) < 0.5) for _ in range(30)]
        best = max(estimates, key=lambda score: score.value)
        corrected_best = best.correct_for_selection(estimates)
        results.append((best.value, corrected_best.value, corrected_best.interval[0]))
    raw, corrected, low = np.transpose(results)
    assert raw.mean() > 60 and abs(corrected.mean() - 50) < 3 and (low < 50).all()


def test_selection_correction_preserves_score_of_clearly_best_model():
    rng = np.random.default_rng(0)
    estimates = [create_estimate(rng.random(200) < accuracy) for accuracy in (0.9, 0.5, 0.5)]
    assert estimates[0].correct_for_selection(estimates).value == pytest.approx(
        estimates[0].value, abs=0.5
    )


def test_high_seed_variance_makes_difference_insignificant():
    def create_seed_average(*accuracies):
        return MetricEstimate.average_seeds(
            [create_estimate(np.arange(2000) < 2000 * accuracy) for accuracy in accuracies]
        )

    baseline = create_seed_average(0.6, 0.6, 0.6)
    assert create_seed_average(0.62, 0.63, 0.64).compare_with(baseline).verdict == "better"
    assert create_seed_average(0.55, 0.63, 0.71).compare_with(baseline).verdict == NOT_SIGNIFICANT


def test_rounded_interval_agrees_with_verdict():
    assert str(PairedDifference(-3.6, -7, -0.2)) == "-4 points (-7 to -0), worse"
    assert str(PairedDifference(-0.2, -7, 6.6)) == f"+0 points (-7 to +7), {NOT_SIGNIFICANT}"
