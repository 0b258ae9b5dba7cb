"""Tables III–VII of Transformation Regression: their cells, and their layout for the report."""

import csv
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from warplab.classification.heads import HeadSpec
from warplab.core.confidence_intervals import MetricEstimate
from warplab.core.config.job_specs import REGRESSION_TABLES
from warplab.core.config.loading import apply_overrides, load_recipe_layers
from warplab.core.config.schema import Config
from warplab.data.dataset import Dataset
from warplab.experiments.ablation import build_transform_variants

TITLES = {
    "III": "MLP probe on each block",
    "IV": "convolutional probe on each block",
    "V": "freezing and finetuning",
    "VI": "comparison with other methods",
    "VII": "subsets of the transforms, convolutional probe on block 1",
}
BLOCKS = ("block1", "block2", "block3")
SCRATCH, CONV_ON_PIXELS = HeadSpec("scratch"), HeadSpec("conv")
SPEED_SETTINGS = ("compile", "checkpoint_seconds", "precision", "views")


class PaperCell(NamedTuple):
    """One row of a table in the paper."""

    table: str
    protocol: str  # with `setting`, its key in published.csv
    setting: str
    config: Config
    head_spec: HeadSpec
    baseline_head_spec: HeadSpec | None  # the baseline without pretraining


class CellResult(NamedTuple):
    cell: PaperCell
    score: MetricEstimate | None  # test accuracy; None if training failed
    baseline_score: MetricEstimate | None


def build_regression_config(config: Config) -> Config:
    return apply_overrides(config, {"pretrain.method": "regression"})


def list_paper_cells(config: Config, table: str) -> list[PaperCell]:
    """Return the rows of `table`, which is a key of TITLES."""
    config, block1_probe = build_regression_config(config), HeadSpec("conv", "block1")
    if table in ("III", "IV"):
        pixel_probe = HeadSpec("mlp" if table == "III" else "conv")
        kind = pixel_probe.kind
        return [PaperCell(table, kind, "input", config, pixel_probe, None)] + [
            PaperCell(table, kind, block, config, HeadSpec(kind, block), pixel_probe)
            for block in BLOCKS
        ]
    if table == "V":
        return [PaperCell(table, "supervised", "", config, SCRATCH, None)] + [
            PaperCell(table, kind, f"first{number}", config, HeadSpec(kind, block), SCRATCH)
            for kind in ("freeze", "finetune")
            for number, block in enumerate(BLOCKS, 1)
        ]
    if table == "VI":
        return [
            PaperCell(table, "comparison", "regression", config, block1_probe, CONV_ON_PIXELS),
            PaperCell(table, "comparison", "supervised", config, SCRATCH, None),
        ]
    return [
        PaperCell(
            table,
            "conv-block1",
            name,
            apply_overrides(config, overrides),
            block1_probe,
            CONV_ON_PIXELS,
        )
        for name, overrides in build_transform_variants(config).items()
    ]


def list_paper_differences(config: Config) -> list[str]:
    """Return "key=value" for each setting that differs from the paper's, except speed settings."""
    paper_config = apply_overrides(Config(), *load_recipe_layers("paper"))
    return _list_differences(
        config.select_keys(*REGRESSION_TABLES), paper_config.select_keys(*REGRESSION_TABLES)
    )


def _list_differences(
    actual: dict[str, Any], expected: dict[str, Any], prefix: str = ""
) -> list[str]:
    differences = []
    for name, value in actual.items():
        if isinstance(value, dict):
            differences += _list_differences(value, expected[name], f"{prefix}{name}.")
        elif value != expected[name] and not name.endswith(SPEED_SETTINGS):
            differences.append(f"{prefix}{name}={value}".removesuffix(".0"))
    return differences


def build_metrics(results: Sequence[CellResult]) -> dict[str, dict[str, Any]]:
    """Return {table: {row label: test accuracy}} for the cells that succeeded."""
    metrics: dict[str, dict[str, Any]] = defaultdict(dict)
    for cell, score, _ in results:
        if score is not None:
            metrics[cell.table][_format_row_label(cell.protocol, cell.setting)] = score.value
    return metrics


def build_tables(
    results: Sequence[CellResult], config: Config, data: Dataset
) -> list[dict[str, Any]]:
    """Return the measured and the published accuracies, in the format of tables.json."""
    note = (
        f"Accuracy in % on {len(data.test):,} test images, with its 95% confidence interval; one "
        "seed. The baseline is the same probe on the pixels, or training from scratch. Published "
        "figures: Guo et al., ICPR 2020."
    )
    title_suffix = ""
    if differences := list_paper_differences(config):
        title_suffix = " (reduced)"
        note += f" They are not comparable, as these settings differ: {', '.join(differences)}."
    return [
        {
            "title": f"Table {table}{title_suffix}, {data.info.name}: {TITLES[table]}",
            "note": note,
            "columns": ["setting", "measured", "over baseline", "published"],
            "rows": rows,
        }
        for table, rows in _build_rows(results, data).items()
    ]


def _build_rows(results: Sequence[CellResult], data: Dataset) -> dict[str, list[list[str]]]:
    """Return each table's rows: those of `results`, then the published ones that were not run."""
    published = _read_published_accuracies(data)
    rows = defaultdict(list)
    for cell, score, baseline in results:
        gain = ""
        if score and baseline:
            gain = str(score.compare_with(baseline) or f"{score.value - baseline.value:+.1f}")
        accuracy = published.pop((cell.table, cell.protocol, cell.setting), "")
        label = _format_row_label(cell.protocol, cell.setting)
        rows[cell.table].append([label, str(score or "failed"), gain, accuracy])
    for (table, protocol, setting), accuracy in published.items():
        if table in rows:
            rows[table].append([_format_row_label(protocol, setting), "not run", "", accuracy])
    return rows


def _read_published_accuracies(data: Dataset) -> dict[tuple[str, str, str], str]:
    """Return the paper's accuracies on `data`, keyed by table, protocol and setting."""
    with Path(__file__).with_name("published.csv").open(encoding="utf-8") as file:
        return {
            (row["table"], row["protocol"], row["setting"]): row["accuracy"]
            for row in csv.DictReader(file)
            if row["dataset"] == data.info.benchmark
        }


def _format_row_label(protocol: str, setting: str) -> str:
    if protocol in ("freeze", "finetune", "supervised"):
        return f"{protocol} {setting}".strip()
    return setting
