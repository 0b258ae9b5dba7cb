"""Verification of the best trial by retraining it at full length."""

from pathlib import Path

import numpy as np
import pytest

import warplab
from warplab.core.confidence_intervals import MetricEstimate
from warplab.core.runs import Run
from warplab.experiments import verification
from warplab.experiments.verification import TrialVerification
from warplab.integrations.optuna import results
from warplab.reporting.text_report import format_summary

STUDY = {
    "pretrain.method": "warp",
    "pretrain.epochs": 2,
    "pretrain.batch_size": 32,
    "pretrain.lr": 1e-9,
    "tune": {"checks": 2, "prune": False, "space": {"pretrain.lr": [0.01]}},
}


@pytest.fixture(autouse=True)
def _rank_last_trial_best(monkeypatch):
    monkeypatch.setattr(results, "_get_rank_key", lambda trial: trial.number)


def make_estimate(correct_count, image_count=400):
    return MetricEstimate(
        100 * correct_count / image_count, image_count, np.arange(image_count) < correct_count
    )


@pytest.mark.parametrize(
    ("best_counts", "current_counts", "is_confirmed", "expected_text"),
    [
        ((300, 302), (200, 204), True, "better"),
        ((202, 205), (200, 204), True, "not statistically significant"),
        ((300, 203), (200, 204), False, "1 of 2"),
        ((200, 204), (200, 204), False, "0 of 2"),
        ((300, None), (200, 204), False, "1 of 2"),
        ((200, 200), (None, None), True, "2 of 2"),
    ],
)
def test_best_trial_is_confirmed_only_if_better_on_every_seed(
    best_counts, current_counts, is_confirmed, expected_text
):
    best_scores = [make_estimate(count) if count else None for count in best_counts]
    current_scores = [make_estimate(count) if count else None for count in current_counts]
    result = TrialVerification(7, [1, 2], best_scores, current_scores, 10)
    assert result.is_confirmed == is_confirmed
    assert expected_text in result.describe_outcome()[0]
    assert len(result.build_table().cells[0]) == 4


def test_verification_trains_new_seeds_at_full_length_once(shapes, make_config):
    run = warplab.tune(shapes.folder, "out", make_config(STUDY), trials=2)
    checks = {directory.name: Run.open(directory) for directory in Path("out/checks").glob("0*")}
    assert sorted(checks) == ["0000-seed1", "0000-seed2", "0001-seed1", "0001-seed2"]
    assert {check_run.record.resolved_settings["epochs"] for check_run in checks.values()} == {2}
    best_scores, current_scores = (
        [checks[f"000{n}-seed{seed}"].scores.get("val", "knn").value for seed in (1, 2)]
        for n in (1, 0)
    )
    assert run.metrics["check"]["gain"] == pytest.approx(
        np.mean(best_scores) - np.mean(current_scores), abs=0.01
    )
    assert run.metrics["check"]["leads"] == np.greater(best_scores, current_scores).sum()
    assert "At full length" in format_summary([run])

    assert warplab.tune(shapes.folder, "out", make_config(STUDY), trials=2).metrics == run.metrics
    assert all(
        Run.open(check_run.folder).record == check_run.record for check_run in checks.values()
    )


@pytest.mark.parametrize(("better_lr", "kept_trial"), [(0.01, 1), (1e-9, 0)])
def test_best_yaml_has_settings_that_score_higher_at_full_length(
    better_lr, kept_trial, shapes, make_config, monkeypatch
):
    def score_at_full_length(config, *_):
        # best.yaml keeps the current settings until verification finishes.
        assert warplab.load_config(params="out/best.yaml").pretrain.lr == 1e-9
        return make_estimate(300 if config.pretrain.lr == better_lr else 200)

    monkeypatch.setattr(verification, "_pretrain_and_score", score_at_full_length)
    run = warplab.tune(shapes.folder, "out", make_config(STUDY), trials=2)
    assert (run.metrics["best_trial"], run.metrics["kept_trial"]) == (1, kept_trial)
    assert warplab.load_config(params="out/best.yaml").pretrain.lr == better_lr


def test_verification_uses_cross_validation_with_few_labels(shapes_directory, make_config):
    config = make_config(STUDY | {"data.val_fraction": 0})
    data = warplab.prepare(shapes_directory, "data", config)
    run = warplab.tune("data", "out", config, trials=2)
    assert f"on {len(data.train)} images, by cross-validation" in format_summary([run])
