"""Train a deployable classifier from an encoder."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from warplab.classification.estimator import FitRequest, fit_best_classifier
from warplab.classification.estimator_selection import list_estimators
from warplab.classification.head_fitting import MIN_TEXT_WEIGHT
from warplab.classification.linear_head import (
    LinearHeadEstimator,
    add_baseline_scores,
)
from warplab.classification.misclassified import sample_misclassified
from warplab.classification.pseudo_labeling import TEACHER
from warplab.classification.teacher import TeacherClassifier
from warplab.core.config.schema import Config
from warplab.core.run_details import RunDetails
from warplab.core.runs import DETAILS, METRICS, Run
from warplab.data.dataset import Dataset
from warplab.evaluation.accumulator import PredictionAccumulator
from warplab.experiments.baselines import (
    SINGLE_ENCODER,
    create_untrained_baseline,
    measure_inference_costs,
)
from warplab.experiments.encoder_selection import (
    resolve_foundation_baseline,
    select_encoder,
)
from warplab.experiments.jobs.launch import launch_job
from warplab.experiments.jobs.transfer_inputs import (
    build_transfer_request,
    resolve_extra_model,
    resolve_teacher,
    select_labeled_subset,
)
from warplab.models.backbones.base import PIXELS
from warplab.models.ensemble import get_trainable_encoder
from warplab.models.resolver import ModelReference, ModelResolver
from warplab.models.training_provenance import TrainingProvenance
from warplab.training.loop import TrainingContext

logger = logging.getLogger(__name__)

UNCALIBRATED_CAVEAT = (
    "Its probabilities are not calibrated, as no label could be held out for that."
)


def transfer(
    config: Config,
    models: ModelReference | Sequence[ModelReference],
    data: Dataset,
    out: Path,
    force: bool = False,
    resolver: ModelResolver | None = None,
    caveat: str = "",
) -> Run:
    """Train the classifier that `config.transfer` describes, and save it as a model.

    Given several `models`, it is built on the best of them, or on an ensemble. `caveat` is shown
    beside its score.
    """
    models = [models] if isinstance(models, ModelReference) else models
    data, resolver = select_labeled_subset(config, "transfer", data), resolver or ModelResolver()
    candidates = models if len(models) > 1 else ()
    requests = [
        build_transfer_request(config, model, data, resolver, candidates) for model in models
    ]
    # The cache key depends on the selected model, but a finished run needs no new selection.
    extra_model = resolve_extra_model(config, data, resolver)
    get_selection = cache(partial(select_encoder, config, models, extra_model, data, resolver))
    finished_requests = [request for request in requests if request.find_finished_run(out)]
    if finished_requests or not candidates:
        request = (finished_requests or requests)[0]
    else:
        request = requests[get_selection().indices[0]]

    def execute_job(run: Run, context: TrainingContext) -> None:
        selection = get_selection()
        selected_models = [models[index] for index in selection.indices]
        selected_models += [selection.extra_model] if selection.extra_model else []
        if candidates:
            names = ", ".join(model.name for model in selected_models)
            logger.info(f"The classifier is built on {names}.")
        encoder, caveats = get_trainable_encoder(selection.encoder), selection.data.caveats
        fit_data = replace(selection.data, caveats=(*caveats, caveat) if caveat else caveats)
        fit_request = FitRequest(encoder, fit_data, selection.provenance, config, context)
        linear_estimator = LinearHeadEstimator(selection.encoder, selection.head)
        _fit_and_save(run, selected_models, data, fit_request, linear_estimator, resolver)

    return launch_job(request, config, out, execute_job, force)


def _fit_and_save(
    run: Run,
    models: Sequence[ModelReference],
    data: Dataset,
    request: FitRequest,
    linear_estimator: LinearHeadEstimator,
    resolver: ModelResolver,
) -> None:
    """Fit a classifier on `models`, score it beside its baselines, and write `run`'s files.

    `request.encoder` is the first of `models`, and the others are members of its ensemble.
    `data` has the splits as prepared, and `request.data` those after grouping near-duplicates.
    """
    config, encoder, model = request.config, request.encoder, models[0]
    foundation = resolve_foundation_baseline(config, model, data, resolver)
    baselines = foundation.create_baselines(encoder, data)
    teacher = _load_teacher(request, resolver)
    estimators = list_estimators(request, linear_estimator, teacher)
    if config.transfer.control and estimators[0] is linear_estimator:
        if not foundation.supersedes_untrained(encoder):
            baselines["untrained"] = create_untrained_baseline(encoder, data, config.seed)
        baselines[PIXELS] = encoder
    run.write("history.json", [])
    result = fit_best_classifier(estimators, request)
    result.weight_by_class_shares()
    if config.transfer.control and len(models) > 1 and result.classifier.spec.members:
        baselines[SINGLE_ENCODER] = encoder
    for name, baseline in baselines.items() if result.accumulator.evaluation_sets else ():
        pool_size = len(result.pseudo_labeled_samples) if name == SINGLE_ENCODER else 0
        add_baseline_scores(result.accumulator, name, baseline, result.splits, pool_size)
    extra_encoder = run.record.config["transfer"].get("extra_encoder")  # absent if it is auto
    run.update(resolved_settings=result.resolved_settings | {"extra_encoder": extra_encoder})
    caveats = list(result.splits.caveats)
    if 0 < len(data.labeled_classes) < len(data.classes):
        caveats.append(_describe_unlabeled_classes(data, result.resolved_settings))
    if not result.calibrate_logits():
        caveats.append(UNCALIBRATED_CAVEAT)

    result.classifier.save(run.folder)
    inherited_provenance = TrainingProvenance()
    for parent_model in () if config.transfer.mode == "scratch" else models:
        inherited_provenance += TrainingProvenance.from_model(parent_model, data).as_inherited()
    (inherited_provenance + result.build_provenance()).save(run.folder)
    misclassified: dict[str, Any] = sample_misclassified(result.accumulator, result.name)
    np.savez(run.folder / "mistakes.npz", **misclassified)
    if teacher:
        baselines[TEACHER] = teacher.classifier
    student_provenance = result.student_provenance
    details = RunDetails(
        layer=result.classifier.spec.layer,
        caveats=caveats + foundation.caveats,
        recipe=model.recipe_hash,
        label_count=student_provenance.label_count if student_provenance else len(data.train),
        has_teacher=teacher is not None,
        costs=measure_inference_costs(result.classifier, baselines),
        unlabeled_count=len(result.pseudo_labeled_samples),
        pretraining_seconds=model.run.pretraining_metrics.seconds if model.run else None,
    )
    write_scores(run, result.accumulator, result.name, data, details)


def _describe_unlabeled_classes(data: Dataset, resolved_settings: dict[str, Any]) -> str:
    labeled_classes = set(data.labeled_classes)
    first, *others = (name for name in data.classes if name not in labeled_classes)
    classes = f"{first} and {len(others):,} other classes have" if others else f"{first} has"
    if resolved_settings.get("text_weight", 0) >= MIN_TEXT_WEIGHT:
        return f"{classes} no label. Only the name identifies such a class, and no score covers it."
    return f"{classes} no label, so the classifier cannot recognise such a class."


def _load_teacher(request: FitRequest, resolver: ModelResolver) -> TeacherClassifier | None:
    if not (model := resolve_teacher(request.config, resolver)):
        return None
    return TeacherClassifier(
        model.load().to(request.context.device),
        TrainingProvenance.from_model(model, request.data),
        request.data,
        request.config.transfer.unlabelled,
    )


def write_scores(
    run: Run,
    accumulator: PredictionAccumulator,
    head_name: str,
    data: Dataset,
    extra_details: RunDetails,
) -> None:
    """Write metrics.json and details.json. The fields set in `extra_details` take precedence."""
    details = accumulator.build_details()
    details.head_name, details.classes = head_name, data.classes
    details.label_count = len(data.train)
    details.confusion = {
        split: {head_name: accumulator.compute_confusion(split, head_name)}
        for split in accumulator.evaluation_sets
    }
    extra_fields = {name: getattr(extra_details, name) for name in extra_details.model_fields_set}
    run.write(DETAILS, details.model_copy(update=extra_fields))
    run.write(METRICS, accumulator.values)
