"""Write a study's result files: best.yaml, study.json, tables.json and metrics.json."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import optuna
from optuna.importance import PedAnovaImportanceEvaluator, get_param_importances
from optuna.trial import FrozenTrial, TrialState
from ruamel.yaml import YAML

from warplab.core.atomic_io import write_atomically, write_json
from warplab.core.confidence_intervals import MetricEstimate
from warplab.core.config.loading import apply_overrides
from warplab.core.config.schema import Config
from warplab.core.results import BASELINES, EvaluationResults, describe_split
from warplab.core.run_details import TrialMetrics
from warplab.core.runs import METRICS
from warplab.experiments.verification import TrialVerification
from warplab.integrations.optuna.space import SWITCH_SUFFIX
from warplab.integrations.optuna.verbosity import suppress_optuna_info
from warplab.reporting.score_text import BASELINE_NAMES
from warplab.reporting.table import Table

STATE_NAMES = {
    TrialState.COMPLETE: "complete",
    TrialState.PRUNED: "pruned",
    TrialState.FAIL: "failed",
}
OBJECTIVE_LABELS = {"knn": "validation kNN accuracy, %", "label-free": "label-free score"}
LEADERBOARD_SIZE = 5
MIN_TRIALS_FOR_IMPORTANCE = 8
TARGET_QUANTILE = 0.25  # importance compares this top fraction of trials with the rest


def rank_trials(trials: Sequence[FrozenTrial]) -> list[FrozenTrial]:
    complete = [trial for trial in trials if trial.state == TrialState.COMPLETE]
    return sorted(complete, key=_get_rank_key, reverse=True)


def write_results(
    output_directory: Path,
    config: Config,
    objective: str,
    trials: Sequence[FrozenTrial],
    verification: TrialVerification | None = None,
) -> None:
    """Write the result files to `output_directory`, unless no trial is complete.

    best.yaml is the user's `config` with the overrides of the best trial, if `verification`
    confirms it or `tune.checks` is 0, and otherwise with those of trial 0.
    """
    if not (ranked := rank_trials(trials)):
        return
    best, importance = ranked[0], _compute_importance(trials)
    is_accepted = not config.tune.checks or (verification and verification.is_confirmed)
    selected = best if is_accepted else trials[0]
    metrics = _build_metrics(trials, best, selected)
    leaderboard = _build_leaderboard(ranked, metrics, objective)
    conclusion = _describe_conclusion(best, selected, verification)
    tables = [replace(leaderboard, conclusion=[*leaderboard.conclusion, *conclusion])]
    if verification:
        metrics["check"] = verification.build_metrics()
        tables.append(verification.build_table())
    tables.append(_build_settings_table(trials[0], best, importance))
    study = {
        "objective": OBJECTIVE_LABELS[objective],
        "trials": [_describe_trial(trial) for trial in trials],
        "importance": importance,
        "best": best.number,
    }
    _write_config(output_directory / "best.yaml", config, selected)
    write_json(output_directory / "study.json", study)
    write_json(output_directory / "tables.json", [table.to_dict() for table in tables])
    write_json(output_directory / METRICS, metrics)


def _get_trial_metrics(trial: FrozenTrial) -> TrialMetrics:
    """Return the metrics of a complete or pruned trial."""
    return TrialMetrics.from_stored(trial.user_attrs["metrics"], f"trial {trial.number}")


def _get_state_name(trial: FrozenTrial) -> str:
    return STATE_NAMES.get(trial.state, "running")


def _describe_trial(trial: FrozenTrial) -> dict[str, Any]:
    """Return the entry of `trial` in study.json."""
    return {
        "number": trial.number,
        "state": _get_state_name(trial),
        "value": trial.value,
        "params": trial.user_attrs["settings"],
        "seconds": _get_trial_metrics(trial).seconds if trial.value is not None else 0.0,
    }


def _build_metrics(
    trials: Sequence[FrozenTrial], best: FrozenTrial, selected: FrozenTrial
) -> dict[str, Any]:
    current = trials[0]
    baseline_scores = {} if current.value is None else _get_trial_metrics(current).baseline_scores
    metrics: dict[str, Any] = {
        "best": best.value,
        "best_trial": best.number,
        "kept_trial": selected.number,
        "current": current.value,
        **baseline_scores,
        "trials": Counter(map(_get_state_name, trials)),
    }
    score = _get_trial_score(best, len(trials))
    if score.interval:
        low, high = (round(bound, 2) for bound in score.interval)
        metrics["interval"] = {"images": score.image_count, "low": low, "high": high}
    return metrics


def _describe_conclusion(
    best: FrozenTrial, selected: FrozenTrial, verification: TrialVerification | None
) -> list[str]:
    if verification:
        lines = verification.describe_outcome()
    elif selected is not best:
        lines = ["It is not yet verified at full length; repeat the command to verify it."]
    elif best.number:
        lines = ["It was not verified at full length."]
    else:
        lines = ["No trial improved on the current settings."]
    if selected.number:
        lines.append("Next, pretrain with --params best.yaml, and evaluate the result.")
    return lines


def _get_rank_key(trial: FrozenTrial) -> tuple[float, float, int]:
    """Return the sort key of `trial`: more progress, then a higher score, then a lower number."""
    return _get_trial_metrics(trial).progress, trial.values[0], -trial.number


def _compute_importance(trials: Sequence[FrozenTrial]) -> dict[str, float]:
    """Return PED-ANOVA importances, computed on ranks so that pruned trials (most) count too."""
    scored = sorted((trial for trial in trials if trial.value is not None), key=_get_rank_key)
    if len(scored) < MIN_TRIALS_FOR_IMPORTANCE:
        return {}
    with suppress_optuna_info():
        study = optuna.create_study(direction="maximize")
    study.add_trials(
        optuna.create_trial(params=trial.params, distributions=trial.distributions, value=rank)
        for rank, trial in enumerate(scored)
    )
    evaluator = PedAnovaImportanceEvaluator(target_quantile=TARGET_QUANTILE)
    importances = dict.fromkeys(trials[0].user_attrs["settings"], 0.0)
    for name, importance in get_param_importances(study, evaluator=evaluator).items():
        importances[name.removesuffix(SWITCH_SUFFIX)] += float(importance)
    return {
        key: round(importances[key], 4)
        for key in sorted(importances, key=lambda key: -importances[key])
    }


def _write_config(path: Path, config: Config, trial: FrozenTrial) -> None:
    """Write the full config with the overrides of `trial`, so that it can replace params.yaml."""
    tuned_config = apply_overrides(config, trial.user_attrs["settings"])
    # `device` and `tracking` are machine-specific.
    values = tuned_config.model_dump(mode="json", exclude={"device", "tracking"})
    with (
        write_atomically(path) as temporary_path,
        temporary_path.open("w", encoding="utf-8") as file,
    ):
        file.write(f"# The settings of trial {trial.number}, at full length.\n")
        YAML().dump(values, file)


def _build_leaderboard(ranked: list[FrozenTrial], metrics: dict[str, Any], objective: str) -> Table:
    trial_count, shown_trials = sum(metrics["trials"].values()), [*ranked[:LEADERBOARD_SIZE]]
    shown_trials += [trial for trial in ranked[LEADERBOARD_SIZE:] if not trial.number]
    rows = [
        [_format_trial_name(trial), _get_trial_score(trial, trial_count)] for trial in shown_trials
    ]
    current = next((trial for trial in ranked if not trial.number), None)
    baselines = {
        name: _get_trial_score(current, 1, name)
        for name in BASELINES
        if current and name in metrics
    }
    counts = ", ".join(f"{count} {state}" for state, count in metrics["trials"].items())
    note = f"Trials: {counts}."
    if _get_trial_score(ranked[0], trial_count).interval:
        note += " In brackets: 95% confidence intervals, corrected for selection among the trials."
    return Table(
        "Best trials",
        note,
        ["", OBJECTIVE_LABELS[objective]],
        rows + [[name, score] for name, score in baselines.items()],
        baseline_count=len(baselines),
        conclusion=_summarize_best_trial(ranked, trial_count, baselines),
    )


def _format_trial_name(trial: FrozenTrial) -> str:
    return f"trial {trial.number}" if trial.number else "trial 0 (current settings)"


def _get_trial_score(
    trial: FrozenTrial, trial_count: int, baseline: str | None = None
) -> MetricEstimate:
    attributes = trial.user_attrs
    results = EvaluationResults.from_stored(attributes["metrics"], attributes.get("details", {}))
    if estimate := results.get("val", "knn", baseline):
        return replace(estimate, candidate_count=estimate.candidate_count * trial_count)
    metrics = _get_trial_metrics(trial)
    return MetricEstimate(metrics.baseline_scores[baseline] if baseline else metrics.score)


def _summarize_best_trial(
    ranked: list[FrozenTrial], trial_count: int, baselines: dict[str, MetricEstimate]
) -> list[str]:
    scores = {trial.number: _get_trial_score(trial, trial_count) for trial in ranked}
    best = scores[ranked[0].number].correct_for_selection(list(scores.values()))
    lines = [f"The best of {trial_count} trials is {_format_trial_name(ranked[0])}"]
    if best.interval:
        lines.append(
            f"After correction for selection bias, its kNN accuracy is {best.percent_text} "
            f"{describe_split('val', best.image_count)}."
        )
        references = {BASELINE_NAMES[name]: score for name, score in baselines.items()}
        if ranked[0].number and 0 in scores:
            references = {"the current settings": scores[0]} | references
        lines += [
            f"Compared with {name} ({other.value_text}%): {gain}."
            for name, other in references.items()
            if (gain := best.compare_with(other))
        ]
    else:
        lines.append("A higher label-free score does not imply a higher accuracy.")
    return lines


def _build_settings_table(
    current: FrozenTrial, best: FrozenTrial, importance: dict[str, float]
) -> Table:
    def format_value(value: object) -> str:
        return value if isinstance(value, str) else json.dumps(value).removesuffix(".0")

    return Table(
        f"Settings of trial {best.number}",
        "Importance (PED-ANOVA) measures how much a setting distinguishes the best quarter of the "
        f"trials. It needs {MIN_TRIALS_FOR_IMPORTANCE} trials, and is noisy with few.",
        ["setting", "current", "best", "importance"],
        [
            [
                key,
                *(format_value(trial.user_attrs["settings"][key]) for trial in (current, best)),
                f"{importance[key]:.2f}" if importance else None,
            ]
            for key in importance or best.user_attrs["settings"]
        ],
    )
