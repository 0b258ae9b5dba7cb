"""Aggregate an ablation: each variant's mean and standard deviation over seeds, with baselines."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import stdev
from typing import Any

from warplab.core.results import BASELINES, CV
from warplab.core.runs import Run
from warplab.reporting.comparison import ComparisonRow, build_comparison_table
from warplab.reporting.result_tables import format_training_time
from warplab.reporting.score_text import describe_scores

RunsByVariant = Mapping[str, Sequence[Run]]  # the evaluation run of each seed that succeeded
NO_BEST_VARIANT = "The variants cannot be ranked"


def aggregate_metrics(runs_by_variant: RunsByVariant) -> dict[str, Any]:
    """Return {split: {probe: {variant: {"mean": ..., "std": ..., baseline name: mean}}}}."""
    metrics: dict[str, Any] = {}
    for row in _build_rows(runs_by_variant, 0):
        metric_keys = dict.fromkeys(
            (split, probe)
            for results in row.seed_results
            for split, probe, *_ in results.iter_headlines()
        )
        for split, probe in metric_keys:
            scores = {
                name or "mean": row.get_score(split, probe, name) for name in (None, *BASELINES)
            }
            entry = {name: score.value for name, score in scores.items() if score}
            if (variant_score := scores["mean"]) and variant_score.seed_values:
                entry["std"] = stdev(variant_score.seed_values)
            rounded = {key: round(value, 2) for key, value in entry.items()}
            metrics.setdefault(split, {}).setdefault(probe, {})[row.name] = rounded
    return metrics


def build_ablation_tables(runs_by_variant: RunsByVariant, seed_count: int) -> list[dict[str, Any]]:
    """Return one table per split, in the format of tables.json."""
    rows = _build_rows(runs_by_variant, seed_count)
    scored_rows = [row for row in rows if row.seed_results and row.seed_results[0].values]
    splits = dict.fromkeys(split for row in scored_rows for split in row.seed_results[0].values)
    tables = [build_comparison_table("Ablation", rows, split) for split in splits]
    if tables:
        tables[0] = replace(tables[0], conclusion=_summarize_ablation(scored_rows))
    return [table.to_dict() for table in tables]


def _build_rows(runs_by_variant: RunsByVariant, seed_count: int) -> list[ComparisonRow]:
    return [
        ComparisonRow(
            name,
            [run.scores for run in runs],
            {"pretraining": format_training_time(runs), "seeds": f"{len(runs)} of {seed_count}"},
        )
        for name, runs in runs_by_variant.items()
    ]


def _summarize_ablation(rows: Sequence[ComparisonRow]) -> list[str]:
    """Return a headline that names the best variant, followed by supporting sentences."""
    first_results = rows[0].seed_results[0]
    if not (split := next((name for name in ("val", CV) if name in first_results.values), "")):
        return [NO_BEST_VARIANT, "There are no validation labels to select one with."]
    if len({row.seed_results[0].details.split_hashes.get(split) for row in rows}) > 1:
        return [NO_BEST_VARIANT, "The variants were evaluated on different images."]
    best, *other_rows = sorted(
        rows, key=lambda row: -getattr(row.get_score(split, first_results.probe), "value", 0)
    )
    criterion = "validation" if split == "val" else "cross-validation"
    lines = describe_scores(best.seed_results, [row.seed_results for row in rows])
    best_score, split = (
        best.get_score(best.seed_results[0].split, first_results.probe),
        best.seed_results[0].split,
    )
    if other_rows:
        runner_up = other_rows[0]
        runner_up_score = runner_up.get_score(split, first_results.probe)
        if (
            best_score
            and runner_up_score
            and runner_up.seed_results[0].evaluation_set_id
            == best.seed_results[0].evaluation_set_id
        ):
            candidate_count = 1 if split == "test" else len(rows)
            difference = replace(best_score, candidate_count=candidate_count).compare_with(
                runner_up_score
            )
            lines.append(f"Compared with the runner-up, {runner_up.name}: {difference}.")
    return [f"The best of {len(rows)} variants by {criterion} is {best.name}", *lines]
