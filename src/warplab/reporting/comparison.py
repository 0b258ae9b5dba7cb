"""Model comparison tables: one row per model, averaged over seeds, followed by the baselines."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import stdev

from warplab.core.confidence_intervals import MetricEstimate
from warplab.core.results import (
    BALANCED,
    BASELINES,
    MISSING,
    MODEL_COST_KEY,
    EvaluationResults,
    describe_split,
)
from warplab.reporting.legends import (
    CLASS_SHARES_NOTE,
    LATENCY_NOTE,
    RANKME_NOTE,
    SELECTION_BIAS_NOTE,
    describe_baselines,
    describe_probes,
)
from warplab.reporting.score_text import average_over_seeds, list_model_warnings
from warplab.reporting.table import Table, round_to_two_digits

STD_COLUMN = "std"
DIFFERENCE_COLUMN = "vs best baseline"
COST_COLUMNS = ("size", "latency")


@dataclass(frozen=True)
class ComparisonRow:
    name: str
    seed_results: Sequence[EvaluationResults]  # one per seed; empty if every run failed
    extra_columns: Mapping[str, str] = field(default_factory=dict)
    foundation_hash: str = ""  # of the weights of its `foundation` baseline

    def get_score(
        self, split: str, probe: str, baseline: str | None = None
    ) -> MetricEstimate | None:
        return average_over_seeds(self.seed_results, split, probe, baseline)


class _ScoreColumns:
    """Formats the scores of models and baselines, with equal precision within each column."""

    def __init__(self, models: Sequence[ComparisonRow], split: str, is_accuracy: bool) -> None:
        all_results = [results for model in models for results in model.seed_results]
        probes = (probe for results in all_results for probe in results.list_main_probes(split))
        self.split, self.probes = split, list(dict.fromkeys(probes))
        if any(
            results.get_labels(split) is not None and results.get(split, BALANCED)
            for results in all_results
        ):
            self.probes.append(BALANCED)
        self.has_std = any(len(model.seed_results) > 1 for model in models)
        self.has_difference = is_accuracy and any(results.baselines for results in all_results)
        self.column_scores = {
            probe: [
                model.get_score(split, probe, baseline)
                for model in models
                for baseline in (None, *BASELINES)
            ]
            for probe in self.probes
        }

    def format_cells(self, model: ComparisonRow, baseline: str | None = None) -> dict[str, str]:
        """Return the cells of `model`, or those of its `baseline`, by column title."""
        main_probe, *other_probes = self.probes
        main_score = self._get_score(model, main_probe, baseline)
        cells = {main_probe: str(main_score or MISSING)}
        if self.has_std:
            seed_values = main_score.seed_values if main_score else ()
            cells[STD_COLUMN] = f"± {stdev(seed_values):.1f}" if seed_values else ""
        if self.has_difference:
            cells[DIFFERENCE_COLUMN] = "" if baseline else self._format_difference(model)
        for probe in other_probes:
            cells[probe] = str(self._get_score(model, probe, baseline) or MISSING)
        return cells

    def _get_score(
        self, model: ComparisonRow, probe: str, baseline: str | None = None
    ) -> MetricEstimate | None:
        score = model.get_score(self.split, probe, baseline)
        return score.match_precision(self.column_scores[probe]) if score else None

    def _format_difference(self, model: ComparisonRow) -> str:
        """Return the difference from the best baseline in points, and its significance."""
        score = self._get_score(model, self.probes[0])
        baseline_scores = (model.get_score(self.split, self.probes[0], name) for name in BASELINES)
        best = max(filter(None, baseline_scores), key=lambda score: score.value, default=None)
        if not (score and best):
            return MISSING
        text = f"{score.value - best.value:+z.{score.decimal_count}f}"
        if not (difference := score.compare_with(best)):
            return text
        return f"{text}, significant" if difference.is_significant else f"{text}, not significant"


def build_comparison_table(title: str, models: Sequence[ComparisonRow], split: str = "") -> Table:
    """Return a table of `models` and their baselines on `split` (default: the headline split).

    The name and the main score are the first columns, so that a narrow screen shows both.
    """
    all_results = [results for model in models for results in model.seed_results]
    reference = max(all_results, key=lambda results: split in results.values)
    split = split or reference.split
    score_columns = _ScoreColumns(models, split, is_accuracy=reference.has_labels)
    has_costs = any(results.details.costs for results in all_results)
    cost_columns = COST_COLUMNS if has_costs else ()
    extra_columns = list(dict.fromkeys(name for model in models for name in model.extra_columns))

    rows, warnings = [], []
    for model in models:
        model_warnings = dict.fromkeys(
            warning for results in model.seed_results for warning in list_model_warnings(results)
        )
        warnings += [f"{model.name}: {warning}" for warning in model_warnings]
        rows.append(
            [
                f"{model.name} (!)" if model_warnings else model.name,
                *score_columns.format_cells(model).values(),
                *(_format_costs([model], MODEL_COST_KEY) or [MISSING] * len(cost_columns)),
                *map(model.extra_columns.get, extra_columns),
            ]
        )
    columns = ["model", *score_columns.format_cells(models[0]), *cost_columns, *extra_columns]
    baseline_rows = [
        [*row, *[""] * (len(columns) - len(row))]
        for baseline in BASELINES
        for row in _build_baseline_rows(models, baseline, score_columns)
    ]

    if reference.has_labels:
        image_counts = {results.details.image_counts.get(split) for results in all_results}
        split_text = describe_split(split, image_counts.pop() if len(image_counts) == 1 else None)
        title = f"{title}: accuracy in % {split_text}"
        notes = _describe_score_columns(columns, score_columns.probes)
        if any(split in results.details.class_shares for results in all_results):
            notes.append(CLASS_SHARES_NOTE)
        if split != "test" and len(models) > 1:
            notes.append(SELECTION_BIAS_NOTE)
    else:
        title, notes = f"{title}: RankMe", [RANKME_NOTE]
    notes += describe_baselines({name for results in all_results for name in results.baselines})
    if has_costs:
        notes.append(LATENCY_NOTE)
    notes.extend(dict.fromkeys(caveat for results in all_results for caveat in results.caveats))
    return Table(
        title,
        " ".join(notes),
        columns,
        rows + baseline_rows,
        baseline_count=len(baseline_rows),
        warnings=warnings,
    )


def _build_baseline_rows(
    models: Sequence[ComparisonRow], baseline: str, score_columns: _ScoreColumns
) -> list[list[str]]:
    """Return the name, score and cost cells of `baseline`, in one row per distinct result."""
    models_by_result: dict[tuple[str, ...], list[ComparisonRow]] = {}
    for model in models:
        if any(baseline in results.baselines for results in model.seed_results):
            weights_hash = model.foundation_hash if baseline == "foundation" else ""
            key = (weights_hash, *score_columns.format_cells(model, baseline).values())
            models_by_result.setdefault(key, []).append(model)
    rows = []
    for (_, *score_cells), group in models_by_result.items():
        name = baseline
        if len(models_by_result) > 1:
            name += f", for {group[0].name}"
            if len(group) > 1:
                name += " and others"
        rows.append([name, *score_cells, *_format_costs(group, baseline)])
    return rows


def _format_costs(models: Sequence[ComparisonRow], name: str) -> list[str]:
    """Return the size and lowest latency of `name`, or [] if they were not measured.

    `name` is `MODEL_COST_KEY` or a baseline.
    """
    seed_costs = (results.details.costs for model in models for results in model.seed_results)
    measurements = [costs[name] for costs in seed_costs if name in costs]
    if not measurements:
        return []
    megabytes = round_to_two_digits(measurements[0].size_bytes / 1e6)
    milliseconds = round_to_two_digits(min(cost.latency_ms for cost in measurements))
    return [f"{megabytes:,g} MB", f"{milliseconds:,g} ms"]


def _describe_score_columns(columns: Collection[str], probes: Collection[str]) -> list[str]:
    notes = ["Brackets: 95% confidence interval."]
    if STD_COLUMN in columns:
        notes.append(f"{STD_COLUMN}: standard deviation over seeds.")
    if DIFFERENCE_COLUMN in columns:
        notes.append(f"{DIFFERENCE_COLUMN}: paired difference in percentage points.")
    return notes + describe_probes(probes)
