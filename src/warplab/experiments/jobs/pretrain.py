"""Pretrain an encoder and select its output layer."""

import logging
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from warplab.core.atomic_io import write_atomically
from warplab.core.config.job_specs import PRETRAIN, get_backbone_unused_reason
from warplab.core.config.method_specs import get_initial_model_key, get_method_spec
from warplab.core.config.schema import TIMM, Config
from warplab.core.execution import JobRequest
from warplab.core.run_details import PretrainingMetrics
from warplab.core.run_record import InputLineage
from warplab.core.runs import DETAILS, METRICS, Run, is_run
from warplab.data.dataset import Dataset
from warplab.evaluation.feature_extraction import update_batch_norm_stats
from warplab.evaluation.layer_probing import (
    evaluate_validation_knn,
    get_knn_accuracies,
    select_best_layer,
)
from warplab.evaluation.unsupervised_metrics import is_collapsed
from warplab.experiments.jobs.factory import (
    build_data_and_provenance,
    create_method,
    resolve_initial_model,
    resolve_teacher_model,
)
from warplab.experiments.jobs.launch import launch_job
from warplab.experiments.jobs.preview import draw_preview
from warplab.models.resolver import ModelResolver
from warplab.models.training_provenance import TrainingProvenance
from warplab.models.transforms import to_float
from warplab.pretraining.base import Method
from warplab.training.loop import TrainingContext, TrainState, fit, resolve_auto_settings

logger = logging.getLogger(__name__)


DIAGNOSTIC_PIXELS = 512 * 32 * 32
MIN_TRAINING_FRACTION = 1 / 3  # of the time budget, however long the preparation took
MAX_NEW_IMAGE_FRACTION = 0.1  # relative to the images of the run that is kept


def build_pretrain_request(
    config: Config, data: Dataset, resolver: ModelResolver | None = None, *, name: str | None = None
) -> JobRequest:
    """Return the job's request. Models are recorded by name, so paths do not affect its key."""
    resolver, settings = resolver or ModelResolver(), PRETRAIN.select_settings(config)
    method_name = config.pretrain.method
    inputs: dict[str, InputLineage] = {"data": data.lineage}
    source_name = config.pretrain.backbone.removeprefix(TIMM)
    if initial_model := resolve_initial_model(config, resolver):
        key = get_initial_model_key(config)
        inputs["init"] = initial_model.lineage
        settings["pretrain"][key] = initial_model.name
        source_name = (
            f"from-{initial_model.name}" if key == "init" else initial_model.name.partition(".")[0]
        )
    if teacher := resolve_teacher_model(config, resolver):
        inputs["teacher"] = teacher.lineage
        settings["methods"][method_name]["teacher"] = teacher.name
    name = name or f"{method_name}-{source_name}-{data.info.name}"
    return JobRequest("pretrain", name, settings, inputs, PRETRAIN.version_tag, ignores_labels=True)


def find_reusable_run(
    config: Config, data: Dataset, out: Path, resolver: ModelResolver
) -> Run | None:
    """Return the run in `out` if it is up to date, or if the only change is a few new images.

    The latter applies to the methods that start from a foundation model, which depend little on
    any one image. Removing an image that the run used requires a new run, so that none retains it.
    """
    request = build_pretrain_request(config, data, resolver)
    if (run := request.find_finished_run(out)) or not is_run(out):
        return run
    previous_data = Run.open(out).record.lineage.get_data()
    run = replace(request, inputs={**request.inputs, "data": previous_data}).find_finished_run(out)
    previous, current = previous_data.image_hashes, data.info.image_hashes
    has_same_settings = previous and current and previous.settings == (current.settings or "")
    if not (run and has_same_settings and get_method_spec(config).starts_from_foundation):
        return None
    # `resolver` must not cache this model, which a new run may replace.
    provenance = TrainingProvenance.from_model(resolver.copy()(out), data)
    previous_total, total = sum(previous_data.counts.values()), sum(data.lineage.counts.values())
    has_only_additions = (
        np.isin(provenance.unlabeled_hashes, data.pretraining.get_identifiers()["content"]).all()
        and np.isin(provenance.images["content"], data.val.get_identifiers()["content"]).all()
        and previous_total < total <= (1 + MAX_NEW_IMAGE_FRACTION) * previous_total
    )
    return run if has_only_additions else None


def train(method: Method[Any], config: Config, context: TrainingContext) -> TrainState:
    """Run the method's precomputation and its training, within one time budget."""
    if not method.trains:
        method.to(context.device)
        return TrainState()
    settings = resolve_auto_settings(config.pretrain, method, method.samples, context.device)
    method.prepare_for_training(settings, context)
    if budget_minutes := settings.minutes:
        remaining_minutes = max(
            budget_minutes - method.preparation_seconds / 60,
            MIN_TRAINING_FRACTION * budget_minutes,
        )
        settings = settings.model_copy(update={"minutes": remaining_minutes})
    return fit(method, method.samples, settings, context)


def pretrain(
    config: Config,
    data: Dataset,
    out: Path,
    force: bool = False,
    resolver: ModelResolver | None = None,
    *,
    name: str | None = None,
) -> Run:
    """Run the pretraining job on `data`, to which `config.subset` must already be applied.

    `name` becomes the name of the run and of its encoder, and defaults to METHOD-BACKBONE-DATASET.
    It is not part of the cache key, so a run that is already up to date keeps its name.
    """
    resolver = resolver or ModelResolver()
    request = build_pretrain_request(config, data, resolver, name=name)
    return launch_job(request, config, out, partial(_execute_job, config, data, resolver), force)


def _execute_job(
    config: Config, data: Dataset, resolver: ModelResolver, run: Run, context: TrainingContext
) -> None:
    method = create_method(config, data, resolver)
    samples, spec = method.samples, method.encoder.spec
    _warn_if_backbone_is_unused(config, spec.backbone)
    settings = resolve_auto_settings(config.pretrain, method, samples, context.device)
    resolved = settings.model_dump(mode="json", exclude={"init", "foundation"})
    run.update(resolved_settings=resolved | {"backbone": spec.backbone, "size": spec.size})
    with write_atomically(run.folder / "preview.png") as temporary_path:
        temporary_path.write_bytes(draw_preview(method, samples, config.seed))
    state = train(method, config, context)

    image_count = state.step * int(settings.batch_size)
    metrics = PretrainingMetrics(
        seconds=round(method.preparation_seconds + state.seconds, 1),
        view_count=round(image_count * method.views_per_image),
        **_compute_diagnostics(method, config.seed),
        **method.save_artifacts(run.folder),
    )
    if method.trains:
        metrics.last_history_row = state.history[-1]
        metrics.images_per_second = round(image_count / state.seconds, 1)
    else:
        run.write("history.json", [])
    selection_data, provenance = build_data_and_provenance(config, method, resolver)
    if method.trains:
        update_batch_norm_stats(method.encoder, selection_data.pretraining)
    score_table = _select_output_layer(method, selection_data, config.pretrain.layer, run)
    metrics.layer = method.encoder.spec.layer
    metrics.collapsed = is_collapsed(method.encoder, selection_data)
    if metrics.collapsed:
        logger.warning("The encoder has collapsed: all images have nearly the same embedding.")
    method.encoder.save(run.folder)
    provenance.save(run.folder)
    run.write(METRICS, metrics.to_stored() | score_table)


def _warn_if_backbone_is_unused(config: Config, actual_backbone: str) -> None:
    requested_backbone = config.pretrain.backbone
    is_default = requested_backbone == Config().pretrain.backbone
    if is_default or actual_backbone.startswith(requested_backbone):
        return
    if reason := get_backbone_unused_reason(config):
        logger.warning(f"pretrain.backbone={requested_backbone} is not used: {reason}.")


@torch.no_grad()
def _compute_diagnostics(method: Method[Any], seed: int) -> dict[str, Any]:
    data = method.data
    samples = data.val if len(data.val) else data.pretraining
    image_count = max(
        128, DIAGNOSTIC_PIXELS // max(data.preprocessing.size, method.encoder.spec.size) ** 2
    )
    images = samples.subsample_to(image_count).get_images(
        np.arange(image_count) % min(image_count, len(samples))
    )
    torch.manual_seed(seed)
    return method.compute_diagnostics(to_float(torch.from_numpy(images).to(method.encoder.device)))


def _select_output_layer(
    method: Method[Any], data: Dataset, requested_layer: str, run: Run
) -> dict[str, Any]:
    """Set the encoder's output layer, write details.json, and return the layers' score table."""
    encoder, is_auto = method.encoder, requested_layer == "auto"
    layers = encoder.main_layers if is_auto else [requested_layer]
    accumulator = evaluate_validation_knn(encoder, data, layers)
    scores = get_knn_accuracies(accumulator)
    layer = select_best_layer(scores, method.default_layer if is_auto else requested_layer)
    encoder.spec = replace(encoder.spec, layer=layer)
    run.write(DETAILS, accumulator.build_details(excluded_layers=set(scores) - {layer}))
    return {"val": {"knn": scores}} if scores else {}
