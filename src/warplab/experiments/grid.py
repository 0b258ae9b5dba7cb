"""Run a grid of configs, each once, resumably and in parallel.

A cell's directory is named after its job's cache key. Cells that need the same pretraining
therefore share it, and a finished cell is reused when the rest of the grid changes.
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

from tqdm import tqdm

from warplab.classification.estimator_selection import list_transfer_heads
from warplab.classification.heads import HeadSpec, build_head
from warplab.classification.supervised_task import SupervisedTask
from warplab.core.config.schema import Config
from warplab.core.errors import TrainingError
from warplab.core.execution import JobRequest
from warplab.core.hashing import hash_json
from warplab.core.runs import Run
from warplab.data.dataset import Dataset
from warplab.experiments.jobs import evaluate, pretrain, train_probes, transfer
from warplab.experiments.jobs.factory import create_method
from warplab.experiments.jobs.transfer_inputs import (
    Schedule,
    build_transfer_request,
    select_labeled_subset,
)
from warplab.experiments.time_estimate import estimate_pretraining_seconds
from warplab.experiments.workers import run_jobs
from warplab.models.backbones.base import PIXELS
from warplab.models.factory import resize_dataset_for_encoder
from warplab.models.resolver import ModelResolver
from warplab.training.device import choose_device
from warplab.training.time_estimate import estimate_seconds

logger = logging.getLogger(__name__)


ARCHITECTURE_KEYS = ("pretrain.backbone", "pretrain.init", "pretrain.size")
Job = Callable[..., Run]  # takes `data` and `out`


class CellJob(NamedTuple):
    config: Config
    request: JobRequest
    job: Job


@dataclass(frozen=True)
class Cell:
    """A pretraining job and the job that evaluates it.

    That is `evaluate` if `section` is None, else `train_probes` if there are `head_specs`, else
    `transfer`.
    """

    config: Config
    section: Schedule | None = None  # the config section with the training settings
    head_specs: tuple[HeadSpec, ...] = ()

    def build_pretraining_job(self, data: Dataset, resolver: ModelResolver) -> CellJob:
        request = pretrain.build_pretrain_request(self.config, data, resolver)
        return CellJob(
            self.config, request, partial(pretrain.pretrain, self.config, resolver=resolver)
        )

    def build_evaluation_job(
        self, pretrained: Run, data: Dataset, resolver: ModelResolver
    ) -> CellJob:
        job: Job
        model = resolver(pretrained.folder)
        if self.section and self.head_specs:
            arguments = (self.config, self.section, self.head_specs, model)
            request = train_probes.build_probes_request(*arguments, data)
            job = partial(train_probes.train_probes, *arguments)
        elif self.section:
            request = build_transfer_request(self.config, model, data, resolver)
            job = partial(transfer.transfer, self.config, model, resolver=resolver)
        else:
            request = evaluate.build_evaluate_request(self.config, model, data, resolver)
            job = partial(evaluate.evaluate, self.config, model, resolver=resolver)
        return CellJob(self.config, request, job)


def run_grid(
    cells: Sequence[Cell],
    data: Path,
    output_directory: Path,
    workers: int = 1,
    resolver: ModelResolver | None = None,
) -> list[Run | None]:
    """Return each cell's evaluation run, or None if its training diverged or ran out of memory."""
    resolver = resolver or ModelResolver()
    # Cached, as each opened dataset holds its own file handles and row indices.
    load_subset = cache(Dataset.open(data).apply_subset)
    datasets = [load_subset(cell.config.subset) for cell in cells]
    pretraining_jobs = [
        cell.build_pretraining_job(dataset, resolver)
        for cell, dataset in zip(cells, datasets, strict=True)
    ]
    requests = [job.request for job in pretraining_jobs]
    _log_time_estimate(cells, datasets, requests, output_directory, workers, resolver)
    pretraining_runs = _run_cell_jobs(pretraining_jobs, data, output_directory, workers)
    evaluation_jobs = {
        index: cells[index].build_evaluation_job(run, datasets[index], resolver)
        for index, run in enumerate(pretraining_runs)
        if run
    }
    runs = _run_cell_jobs(list(evaluation_jobs.values()), data, output_directory, workers)
    runs_by_index = dict(zip(evaluation_jobs, runs, strict=True))
    return [runs_by_index.get(index) for index in range(len(cells))]


def _run_cell_jobs(
    jobs: Sequence[CellJob], data: Path, output_directory: Path, workers: int
) -> list[Run | None]:
    """Return the run of each of `jobs`. Each distinct request runs once, unless it is finished."""
    runs: dict[str, Run | None] = {}
    pending_jobs = {}
    for config, request, job in jobs:
        runs[request.key] = _find_finished_run(request, output_directory)
        if not runs[request.key]:
            cell_directory = _get_cell_directory(output_directory, request)
            pending_jobs[request.key] = partial(_try_job, job, config, data, cell_directory)
    runs.update(zip(pending_jobs, run_jobs(list(pending_jobs.values()), workers), strict=True))
    return [runs[job.request.key] for job in jobs]


def _find_finished_run(request: JobRequest, output_directory: Path) -> Run | None:
    return request.find_finished_run(_get_cell_directory(output_directory, request))


def _get_cell_directory(output_directory: Path, request: JobRequest) -> Path:
    return output_directory / "cells" / f"{request.command}-{request.key}"


def _try_job(job: Job, config: Config, data: Path, output_directory: Path) -> Run | None:
    logger.info(f"Running {output_directory}")
    try:
        return job(data=Dataset.open(data, config.subset), out=output_directory)
    except TrainingError as error:
        logger.warning(f"{output_directory} failed. {error}")
        return None


def _log_time_estimate(
    cells: Sequence[Cell],
    datasets: list[Dataset],
    requests: list[JobRequest],
    output_directory: Path,
    workers: int,
    resolver: ModelResolver,
) -> None:
    """Log the remaining training time, timing each distinct training configuration once."""
    timings: dict[str, float] = {}
    remaining_seconds: dict[object, float] = {}
    for cell, data, request in zip(cells, datasets, requests, strict=True):
        config = cell.config
        pretraining_run = _find_finished_run(request, output_directory)
        if not pretraining_run:
            timing_key = hash_json(config.select_keys("subset", "pretrain"))
            seconds = timings.get(timing_key) or estimate_pretraining_seconds(
                config, data, resolver
            )
            timings[timing_key] = remaining_seconds[request.key] = seconds
        evaluation = pretraining_run and cell.build_evaluation_job(pretraining_run, data, resolver)
        if not (evaluation and _find_finished_run(evaluation.request, output_directory)):
            timing_settings = config.select_keys(
                "subset", *ARCHITECTURE_KEYS, "evaluate", "probes", "transfer"
            )
            timing_key = hash_json([timing_settings, cell.section, cell.head_specs])
            seconds = timings.get(timing_key) or _estimate_evaluation_seconds(cell, data, resolver)
            timings[timing_key] = remaining_seconds[request.key, timing_key] = seconds
    if remaining_seconds:
        total = tqdm.format_interval(sum(remaining_seconds.values()))
        parallel_note = f" with one worker; {workers} may be faster" if workers > 1 else ""
        logger.info(
            f"{len(remaining_seconds)} runs remain. "
            f"Estimated training time: {total} ([h:]min:s){parallel_note}."
        )


def _estimate_evaluation_seconds(cell: Cell, data: Dataset, resolver: ModelResolver) -> float:
    config, section = cell.config, cell.section or "probes"
    device = choose_device(config.device)
    encoder = create_method(config, data, resolver).encoder.to(device)
    head_specs, data = list(cell.head_specs), resize_dataset_for_encoder(encoder, data)
    if cell.section is None:
        head_specs = [
            HeadSpec(kind, layer)
            for kind in config.evaluate.probes
            for layer in [PIXELS, *encoder.backbone.main_blocks]
        ]
    elif not head_specs:
        head_specs = list_transfer_heads(
            config.transfer, encoder, select_labeled_subset(config, section, data)
        )
    if not head_specs:
        return 0.0
    data = select_labeled_subset(config, section, data)
    heads = {
        spec.name: build_head(spec, encoder, data, config.probes, config.seed)
        for spec in head_specs
    }
    task = SupervisedTask(encoder.to(device), heads, shift=0, flip=False)
    return estimate_seconds(task, data.train, getattr(config, section), device)
