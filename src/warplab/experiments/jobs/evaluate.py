"""Evaluate every layer of an encoder, and the baselines."""

import logging
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from warplab.core.config.job_specs import EVALUATE
from warplab.core.config.schema import Config, EvaluateConfig
from warplab.core.execution import JobRequest
from warplab.core.run_details import RunDetails
from warplab.core.run_record import InputLineage
from warplab.core.runs import DETAILS, METRICS, Run
from warplab.data.dataset import Dataset
from warplab.evaluation.embedding_projection import compute_embedding_views
from warplab.evaluation.feature_extraction import is_large
from warplab.evaluation.layer_probing import list_feasible_shots
from warplab.evaluation.leakage import EvaluationSplits
from warplab.evaluation.unsupervised_metrics import is_collapsed
from warplab.experiments.baselines import (
    FoundationBaseline,
    create_untrained_baseline,
    measure_inference_costs,
)
from warplab.experiments.encoder_scoring import (
    compute_probe_accuracies,
    compute_rankme_scores,
    select_output_layer,
)
from warplab.experiments.jobs.launch import launch_job
from warplab.models.encoder import Encoder
from warplab.models.factory import (
    configure_if_pretrained,
    describe_resolution_mismatch,
    resize_dataset_for_encoder,
)
from warplab.models.resolver import ModelReference, ModelResolver
from warplab.models.training_provenance import TrainingProvenance
from warplab.training.loop import TrainingContext

logger = logging.getLogger(__name__)

# The fields of `PretrainingMetrics` that details.json repeats, under the same stored keys.
PRETRAINING_FIELDS = {"seconds", "view_count", "shortcut", "rotation_probe"}


def build_evaluate_request(
    config: Config, model: ModelReference, data: Dataset, resolver: ModelResolver | None = None
) -> JobRequest:
    resolver, settings = resolver or ModelResolver(), EVALUATE.select_settings(config)
    inputs: dict[str, InputLineage] = {"data": data.lineage, "model": model.lineage}
    inputs |= FoundationBaseline.from_config(config, model, data, resolver).inputs
    if baseline := _resolve_baseline(config, resolver):
        inputs["baseline"], settings["evaluate"]["baseline"] = baseline.lineage, baseline.name
    del settings["pretrain"]  # the foundation model is identified by its weights
    return JobRequest("evaluate", f"evaluate-{model.name}", settings, inputs, EVALUATE.version_tag)


def evaluate(
    config: Config,
    model: ModelReference,
    data: Dataset,
    out: Path,
    force: bool = False,
    resolver: ModelResolver | None = None,
) -> Run:
    """Score `model` on `data` into the run directory `out`, unless that is up to date."""
    resolver = resolver or ModelResolver()
    baseline_model = _resolve_baseline(config, resolver)
    foundation = FoundationBaseline.from_config(config, model, data, resolver)
    execute_job = partial(_execute_job, config, model, data, foundation, baseline_model)
    request = build_evaluate_request(config, model, data, resolver)
    return launch_job(request, config, out, execute_job, force)


def _resolve_baseline(config: Config, resolver: ModelResolver) -> ModelReference | None:
    return resolver(config.evaluate.baseline) if config.evaluate.baseline else None


def _execute_job(
    config: Config,
    model: ModelReference,
    data: Dataset,
    foundation: FoundationBaseline,
    baseline_model: ModelReference | None,
    run: Run,
    context: TrainingContext,
) -> None:
    encoder = model.load()
    needs_output_layer = encoder.spec.unfitted
    encoder = configure_if_pretrained(encoder, data).to(context.device)
    baselines = _create_baselines(encoder, data, foundation, baseline_model, config.seed)
    splits = _build_splits(data, model, foundation, baseline_model, context.device)
    for baseline in baselines.values():
        select_output_layer(baseline, splits.data)
    if needs_output_layer:
        select_output_layer(encoder, splits.data)

    details = _build_details(encoder, baselines, model, splits, config.evaluate)
    details.caveats += foundation.caveats
    if splits.evaluation_sets:
        accumulator = compute_probe_accuracies(encoder, baselines, splits, config, context)
        scores = accumulator.values
        outcomes = accumulator.build_details(set(encoder.main_layers) - {encoder.spec.layer})
        details = RunDetails.model_validate(details.to_stored() | outcomes.to_stored())
        details.image_counts |= {"train": min(len(data.train), config.evaluate.max_images)}
    else:
        logger.info("No labels are available for evaluation; reporting label-free RankMe instead.")
        scores = compute_rankme_scores(encoder, baselines, data)
    run.write(DETAILS, details)
    run.write(METRICS, scores)
    resized_data = resize_dataset_for_encoder(encoder, data)
    views: dict[str, Any] = compute_embedding_views(encoder, resized_data)
    np.savez(run.folder / "views.npz", **views)


def _create_baselines(
    encoder: Encoder,
    data: Dataset,
    foundation: FoundationBaseline,
    baseline_model: ModelReference | None,
    seed: int,
) -> dict[str, Encoder]:
    baselines = {}
    # Without labels, the RankMe of a large untrained encoder is costly and uninformative.
    is_informative = len(data.train) or not is_large(encoder)
    if is_informative and not foundation.supersedes_untrained(encoder):
        baselines["untrained"] = create_untrained_baseline(encoder, data, seed)
    baselines |= foundation.create_baselines(encoder, data)
    if baseline_model:
        baseline = configure_if_pretrained(baseline_model.load(), data)
        baselines["baseline"] = baseline.to(encoder.device)
    return baselines


def _build_splits(
    data: Dataset,
    model: ModelReference,
    foundation: FoundationBaseline,
    baseline_model: ModelReference | None,
    device: torch.device,
) -> EvaluationSplits:
    """Return the evaluation images that are held out from `model` and from every baseline."""
    provenance = TrainingProvenance.from_model(model, data)
    provenance += TrainingProvenance.from_model(foundation.model, data)
    if baseline_model:
        provenance += TrainingProvenance.from_model(baseline_model, data)
    return EvaluationSplits.from_dataset(foundation.merge_near_duplicates(data, device), provenance)


def _build_details(
    encoder: Encoder,
    baselines: dict[str, Encoder],
    model: ModelReference,
    splits: EvaluationSplits,
    settings: EvaluateConfig,
) -> RunDetails:
    method, pretraining_metrics = None, {}
    if model.run:
        method = model.run.record.config.get("pretrain", {}).get("method")
        pretraining_metrics = model.run.pretraining_metrics.model_dump(
            include=PRETRAINING_FIELDS, by_alias=True, exclude_unset=True
        )
    return RunDetails(
        layer=encoder.spec.layer,
        baseline_layers={name: baseline.spec.layer for name, baseline in baselines.items()},
        backbone=encoder.spec.backbone,
        method=method,
        recipe=model.recipe_hash,
        costs=measure_inference_costs(encoder, baselines),
        has_labels=bool(splits.evaluation_sets),
        classes=splits.data.classes,
        caveats=splits.caveats + _list_caveats(encoder, splits, settings),
        collapsed=is_collapsed(encoder, resize_dataset_for_encoder(encoder, splits.data)),
        **pretraining_metrics,
    )


def _list_caveats(
    encoder: Encoder, splits: EvaluationSplits, settings: EvaluateConfig
) -> list[str]:
    data, caveats = splits.data, []
    if mismatch := describe_resolution_mismatch(encoder, data):
        caveats.append(f"The scores may understate the model's accuracy: {mismatch}.")
    if not splits.evaluation_sets:
        return caveats
    if max(map(len, (data.train, *splits.evaluation_sets.values()))) > settings.max_images:
        caveats.append(
            f"The probes use at most {settings.max_images:,} images per split "
            "(evaluate.max_images)."
        )
    if data.held_out:
        if infeasible_shots := set(settings.shots) - set(list_feasible_shots(splits, settings)):
            caveats.append(
                f"Few-shot scores with {min(infeasible_shots)} labels per class are omitted, "
                "because a class has fewer."
            )
    elif settings.probes:
        caveats.append("The trained probes need a held-out split; set data.test_fraction.")
    return caveats
