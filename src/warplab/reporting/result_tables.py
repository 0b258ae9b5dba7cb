"""Result tables of runs. Rows are never sorted by score."""

from collections.abc import Sequence
from statistics import fmean

from warplab.core.confidence_intervals import MetricEstimate
from warplab.core.results import AT_CLASS_SHARES, MISSING, describe_split
from warplab.core.runs import Run
from warplab.reporting.comparison import ComparisonRow, build_comparison_table
from warplab.reporting.legends import (
    RANKME_NOTE,
    SELECTION_BIAS_NOTE,
    describe_probes,
)
from warplab.reporting.run_groups import (
    SCORING_COMMANDS,
    SeedRuns,
    get_model_kind,
    get_model_name,
    get_unique_model_name,
    group_comparable_runs,
    shorten_architecture_name,
)
from warplab.reporting.score_text import list_model_warnings
from warplab.reporting.table import Table, format_duration


def build_headline_tables(runs: Sequence[Run]) -> list[Table]:
    """Return the summary tables of the finished `runs`.

    A pretraining run is omitted if its evaluation is among `runs`.
    """
    runs = [run for run in runs if run.record.status == "finished"]
    scoring_runs = [run for run in runs if run.record.command in SCORING_COMMANDS]
    evaluated_ids = {
        run.record.lineage.model_run_id for run in scoring_runs if run.record.command == "evaluate"
    }
    other_runs = [
        run for run in runs if run not in scoring_runs and run.record.id not in evaluated_ids
    ]
    return [
        *map(_build_group_table, group_comparable_runs(scoring_runs)),
        *(table for run in other_runs for table in build_run_tables(run)),
    ]


def format_training_time(runs: Sequence[Run]) -> str:
    """Return the mean pretraining time of the models that `runs` scored."""
    durations = [run.details.pretraining_seconds for run in runs]
    seconds = [duration for duration in durations if duration is not None]
    return format_duration(fmean(seconds) if seconds and len(seconds) == len(runs) else None)


def build_run_tables(run: Run) -> list[Table]:
    """Return the detailed result tables of one run."""
    builders = {
        "pretrain": _build_pretraining_tables,
        "evaluate": _build_layer_tables,
        "transfer": _build_classifier_tables,
    }
    if run.record.command in builders:
        return builders[run.record.command](run) if run.metrics else []
    return [Table.from_dict(table) for table in run.read("tables.json", [])]


def _build_group_table(group: Sequence[SeedRuns]) -> Table:
    first_run = group[0][0]
    kind, shows_backbone = get_model_kind(first_run), _needs_backbone_column(group)
    rows = []
    for seeds in group:
        run, scores = seeds[0], [run.scores for run in seeds]
        extra_columns = {}
        if shows_backbone:
            extra_columns["backbone"] = _get_backbone_name(run)
        if kind == "encoder":
            layers = dict.fromkeys(str(results.output_name) for results in scores)
            extra_columns["output layer"] = "/".join(layers)
            extra_columns["pretraining"] = format_training_time(seeds)
        else:
            extra_columns["labels"] = f"{run.details.label_count:,}"
        if any(len(model_runs) > 1 for model_runs in group):
            extra_columns["seeds"] = str(len(seeds))
        foundation_hash = foundation.hash if (foundation := run.record.lineage.foundation) else ""
        name = get_unique_model_name(run, group)
        rows.append(ComparisonRow(name, scores, extra_columns, foundation_hash))
    return build_comparison_table(f"{first_run.record.lineage.get_data().name}, {kind}s", rows)


def _get_backbone_name(run: Run) -> str:
    return shorten_architecture_name(run.details.backbone or "")


def _needs_backbone_column(group: Sequence[SeedRuns]) -> bool:
    """Return whether the backbones differ, and a model's name does not include its backbone."""
    runs = [seeds[0] for seeds in group]
    return len({_get_backbone_name(run) for run in runs}) > 1 and any(
        _get_backbone_name(run) not in get_model_name(run) for run in runs
    )


def _format_scores(rows: list[list[MetricEstimate | None]]) -> list[list[str]]:
    """Format all scores with the number of decimal places of the least precise one."""
    digits = min((score.decimal_count for row in rows for score in row if score), default=0)
    return [[f"{score.value:.{digits}f}" if score else MISSING for score in row] for row in rows]


def _build_layer_tables(run: Run) -> list[Table]:
    scores, tables = run.scores, []
    annotations = {scores.output_name or "": "output layer", **scores.details.baseline_layers}
    if baseline := run.record.config["evaluate"]["baseline"]:
        annotations["baseline"] = f"{baseline}, {annotations['baseline']}"
    for split, probes in scores.values.items():
        scored_names, baselines = list(next(iter(probes.values()))), scores.baselines
        layers = [*(name for name in scored_names if name not in baselines), *baselines]
        cells = _format_scores(
            [[scores.get(split, probe, name) for probe in probes] for name in layers]
        )
        rows = [
            [f"{layer} ({annotations[layer]})" if layer in annotations else layer, *row]
            for layer, row in zip(layers, cells, strict=True)
        ]
        title, notes = "RankMe by layer", [RANKME_NOTE]
        if scores.has_labels:
            split_text = describe_split(split, scores.details.image_counts[split])
            title, notes = f"Accuracy in % by layer {split_text}", describe_probes(probes)
            if split == "val":
                notes.append(SELECTION_BIAS_NOTE)
        columns = ["layer", *probes]
        tables.append(Table(title, " ".join(notes), columns, rows, baseline_count=len(baselines)))
    return tables


def _build_pretraining_tables(run: Run) -> list[Table]:
    metrics, scores = run.pretraining_metrics, run.scores
    note = "The weights are those of the foundation model, without further training."
    if last_row := metrics.last_history_row:
        epochs = round(last_row["epoch"], 2)
        plural = "" if epochs == 1 else "s"
        note = (
            f"Trained for {epochs:g} epoch{plural} in {format_duration(metrics.seconds)} "
            f"({metrics.images_per_second:,.0f} images/s), to a final loss of "
            f"{last_row['loss']:.3g}."
        )
    note += f" The encoder's output layer is '{metrics.layer}'"
    if output_score := scores.get("val", "knn"):
        note += (
            f", which has the best kNN accuracy {describe_split('val', output_score.image_count)}"
        )
        if output_score.interval:
            note += ". Brackets: 95% confidence interval, corrected for that selection"
    layer_scores = {
        layer: scores.get("val", "knn", layer)
        for layer in scores.values.get("val", {}).get("knn", ())
    }
    rows = [
        [layer, score.match_precision(layer_scores.values())]
        for layer, score in layer_scores.items()
        if score
    ]
    title, columns = f"{run.record.name}: pretraining", ["layer", "val kNN accuracy, %"]
    return [Table(title, f"{note}.", columns, rows, warnings=list_model_warnings(scores))]


def _build_classifier_tables(run: Run) -> list[Table]:
    scores = run.scores
    keys = [(split, metric) for split, metrics in scores.values.items() for metric in metrics]
    candidates = [
        name for name in scores.values[scores.split][scores.probe] if name not in scores.baselines
    ]
    heads = [*sorted(candidates, key=lambda name: name != scores.output_name), *scores.baselines]
    cells = _format_scores([[scores.get(*key, head) for key in keys] for head in heads])
    rows = [[head, *row] for head, row in zip(heads, cells, strict=True)]
    note = (
        f"Trained on {scores.details.label_count:,} labelled images of "
        f"{len(scores.details.classes):,} classes"
    )
    if unlabeled_count := scores.details.unlabeled_count:
        source = "the teacher" if scores.details.has_teacher else "label propagation"
        note += f", and on {unlabeled_count:,} unlabelled images with pseudo-labels from {source}"
    notes = [f"{note}."]
    if len(candidates) > 1:
        notes.append("The first row was selected by validation accuracy.")
    notes += describe_probes([metric for _, metric in keys])
    notes += [f"{split} accuracy: {AT_CLASS_SHARES}." for split in scores.details.class_shares]
    columns = ["classifier", *(f"{split} {metric}" for split, metric in keys)]
    title = "Accuracy in % by split"
    return [Table(title, " ".join(notes), columns, rows, baseline_count=len(scores.baselines))]
