"""The `reproduce` job: train the cells of the papers' tables as one grid, and store the tables."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from warplab.classification.heads import HeadSpec
from warplab.core.confidence_intervals import MetricEstimate
from warplab.core.config.job_specs import (
    DECOUPLING_TABLE,
    REGRESSION_TABLES,
    REPRODUCE,
)
from warplab.core.config.schema import Config
from warplab.core.errors import WarplabError
from warplab.core.execution import JobRequest, run_cached_job
from warplab.core.migrations import drop_added_defaults
from warplab.core.runs import METRICS, Row, Run
from warplab.data.dataset import Dataset
from warplab.experiments import aggregation
from warplab.experiments import feature_decoupling_ablation as decoupling
from warplab.experiments.ablation import run_variants
from warplab.experiments.grid import Cell, run_grid
from warplab.experiments.jobs.transfer_inputs import Schedule
from warplab.experiments.paper_tables import (
    SCRATCH,
    TITLES,
    CellResult,
    PaperCell,
    build_metrics,
    build_regression_config,
    build_tables,
    list_paper_cells,
    list_paper_differences,
)
from warplab.models.resolver import ModelResolver

# A serialized config and a schedule. Heads with equal keys train together, and share one forward
# pass of the frozen encoder.
GroupKey = tuple[str, Schedule]


def reproduce(
    config: Config,
    data: Path,
    out: Path,
    tables: Sequence[str],
    workers: int,
    force: bool = False,
    resolver: ModelResolver | None = None,
) -> Run:
    """Reproduce `tables`, or if it is empty, all those of Transformation Regression."""
    selected = {table.upper() for table in tables} or set(TITLES)
    if unknown := selected - {*TITLES, decoupling.NAME.upper()}:
        names = ", ".join([*TITLES, decoupling.NAME])
        raise WarplabError(f"There is no table {min(unknown)}; choose from {names}.")
    paper_cells = [
        cell for table in TITLES if table in selected for cell in list_paper_cells(config, table)
    ]
    include_decoupling = decoupling.NAME.upper() in selected
    return run_paper_cells(
        paper_cells, config, data, out, workers, force, resolver, include_decoupling
    )


def run_paper_cells(
    paper_cells: list[PaperCell],
    config: Config,
    data: Path,
    out: Path,
    workers: int,
    force: bool = False,
    resolver: ModelResolver | None = None,
    include_decoupling: bool = False,
) -> Run:
    """Train `paper_cells`, and write their tables and the curves of Figure 2 to `out`."""
    dataset, resolver = Dataset.open(data, config.subset), resolver or ModelResolver()
    if not (len(dataset.train) and len(dataset.test)):
        raise WarplabError(
            f"{data} needs labelled train and test splits for the paper's tables; with few labels, "
            "prepare it with data.test_fraction=0.2."
        )
    base_config = build_regression_config(config)
    cells = _group_into_grid_cells(paper_cells, base_config)

    def execute_job(run: Run) -> None:
        (run.folder / METRICS).unlink(missing_ok=True)
        cell_runs = run_grid(list(cells.values()), data, run.folder, workers, resolver)
        runs = dict(zip(cells, cell_runs, strict=True))
        results = [_get_cell_result(cell, base_config, runs) for cell in paper_cells]
        tables, metrics = build_tables(results, base_config, dataset), build_metrics(results)
        run.write("history.json", _get_figure_2_curves(base_config, runs))
        if include_decoupling:
            variant_runs = run_variants(
                config, decoupling.VARIANTS, data, run.folder, workers, resolver
            )
            tables.append(decoupling.build_ablation_table(variant_runs, config, dataset).to_dict())
            metrics[decoupling.NAME] = aggregation.aggregate_metrics(variant_runs)
        run.write("tables.json", tables)
        run.write(METRICS, metrics)

    request = _build_request(paper_cells, include_decoupling, base_config, dataset, resolver)
    return run_cached_job(request, out, execute_job, in_place=True, force=force)


def _build_request(
    paper_cells: Sequence[PaperCell],
    include_decoupling: bool,
    config: Config,
    dataset: Dataset,
    resolver: ModelResolver,
) -> JobRequest:
    name = f"reproduce-{dataset.info.name}"
    if paper_cells and list_paper_differences(config):
        name += "-reduced"
    keys = ["seed", *REGRESSION_TABLES]
    cell_names = [f"{cell.table} {cell.protocol} {cell.setting}" for cell in paper_cells]
    if include_decoupling:
        keys += DECOUPLING_TABLE
        cell_names.append(decoupling.NAME)
    settings = drop_added_defaults(config.select_keys(*keys)) | {"cells": cell_names}
    models = [resolver(init).path] if (init := config.pretrain.init) else []
    inputs = {"data": dataset.lineage}
    return JobRequest("reproduce", name, settings, inputs, REPRODUCE.version_tag, models)


def _group_into_grid_cells(
    paper_cells: Sequence[PaperCell], base_config: Config
) -> dict[GroupKey, Cell]:
    """Return one grid cell for each group of heads, including the baselines' heads."""
    configs: dict[GroupKey, Config] = {}
    head_specs: dict[GroupKey, set[HeadSpec]] = defaultdict(set)
    for cell in paper_cells:
        for config, head_spec in (
            (cell.config, cell.head_spec),
            (base_config, cell.baseline_head_spec),
        ):
            if head_spec:
                key = _get_group_key(config, head_spec)
                configs[key] = config
                head_specs[key].add(head_spec)
    return {key: Cell(configs[key], key[1], tuple(sorted(head_specs[key]))) for key in configs}


def _get_group_key(config: Config, head_spec: HeadSpec) -> GroupKey:
    probes, transfer = config.probes.model_dump(), config.transfer.model_dump()
    same_schedule = all(probes[key] == transfer[key] for key in probes.keys() & transfer.keys())
    uses_probe_schedule = head_spec.kind in ("mlp", "conv") or (
        same_schedule and not config.transfer.labels_per_class
    )
    return config.model_dump_json(), "probes" if uses_probe_schedule else "transfer"


def _get_cell_result(
    cell: PaperCell, base_config: Config, runs: Mapping[GroupKey, Run | None]
) -> CellResult:
    def get_accuracy(config: Config, head_spec: HeadSpec) -> MetricEstimate | None:
        run = runs[_get_group_key(config, head_spec)]
        return run.scores.get("test", "accuracy", head_spec.name) if run else None

    baseline_score = (
        get_accuracy(base_config, cell.baseline_head_spec) if cell.baseline_head_spec else None
    )
    return CellResult(cell, get_accuracy(cell.config, cell.head_spec), baseline_score)


def _get_figure_2_curves(base_config: Config, runs: Mapping[GroupKey, Run | None]) -> list[Row]:
    """Return the learning curves of training from scratch and of fine-tuning, if they were run."""
    if not (run := runs.get(_get_group_key(base_config, SCRATCH))):
        return []
    prefixes = ("step", "epoch", "scratch", "finetune-block3")
    return [
        {key: value for key, value in row.items() if key.partition("/")[0] in prefixes}
        for row in run.history
    ]
