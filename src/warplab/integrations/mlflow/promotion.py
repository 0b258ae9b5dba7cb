"""Register runs as model versions, and promote the best one if it beats the champion."""

import logging
import re
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import torch
from mlflow.entities.model_registry import ModelVersion

from warplab.core.errors import WarplabError
from warplab.core.manifest import is_intact
from warplab.data.dataset import Dataset
from warplab.experiments.baselines import FoundationBaseline
from warplab.experiments.model_scoring import score_model
from warplab.experiments.scored_model import ComparisonSet, ScoredModel
from warplab.integrations.mlflow.champion_selection import ChampionSelection
from warplab.integrations.mlflow.packaging import build_pyfunc_model
from warplab.integrations.mlflow.registry import MEASURE_TAG, WEIGHTS_TAG, RegisteredModel
from warplab.integrations.mlflow.result import Registration
from warplab.integrations.mlflow.snapshot import Snapshot
from warplab.integrations.mlflow.store import Store, open_store
from warplab.integrations.mlflow.uploader import RunUploader
from warplab.models.export import get_output_name
from warplab.models.resolver import ModelReference

logger = logging.getLogger(__name__)


class ModelEntry(NamedTuple):
    model_argument: str  # the model argument as the user typed it
    model: ModelReference  # always has a run directory
    name: str | None  # the registered model name, or None for the default


def register(
    entries: Sequence[ModelEntry],
    data: Dataset,
    foundation: FoundationBaseline,
    device: torch.device,
    *,
    promote: bool,
    accept_labels: bool,
) -> list[Registration]:
    """Register `entries` and update the champion alias of each registered model.

    All entries are validated first, so nothing is registered if one of them is incomplete.
    """
    comparison = ComparisonSet.from_dataset(data, foundation, device)
    comparison = comparison.add_class_shares([model for _, model, _ in entries])
    groups: dict[str, dict[ScoredModel, str]] = {}
    for model_argument, model, name in entries:
        candidate = score_model(comparison, model, device)
        if not is_intact(model.path):
            raise WarplabError(f"{model_argument} is incomplete; restore it or train again.")
        default_name = _get_default_name(data, is_classifier=bool(candidate.encoder.spec.classes))
        groups.setdefault(name or default_name, {})[candidate] = model_argument
    for group in groups.values():
        if len({candidate.metric_name for candidate in group}) > 1:
            raise WarplabError("Encoders and classifiers cannot share a name; remove --name.")
        if promote and all(candidate.collapsed for candidate in group):
            first_argument = next(iter(group.values()))
            raise WarplabError(f"{first_argument} has collapsed or diverged; promote another.")
    with open_store() as store:
        registrations = []
        for model_name, group in groups.items():
            registrations += _register_group(
                RegisteredModel(store, model_name), group, device, promote, accept_labels
            )
        if len(data.classes) < 2:
            _warn_of_orphaned_classifier(
                RegisteredModel(store, _get_default_name(data, is_classifier=True))
            )
        return registrations


def _get_default_name(data: Dataset, is_classifier: bool) -> str:
    dataset = re.sub(r"[^\w.-]+", "-", data.info.name)
    return f"warplab-{dataset}" + ("-classifier" if is_classifier else "")


def _register_group(
    model: RegisteredModel,
    group: dict[ScoredModel, str],
    device: torch.device,
    promote: bool,
    accept_labels: bool,
) -> list[Registration]:
    """Register the keys of `group` as versions of `model`. Its values are the model arguments."""
    selection = ChampionSelection(model, _create_versions(model, list(group)), device)
    decision = (
        selection.promote_manually() if promote else selection.promote_by_score(accept_labels)
    )
    champion_version = model.get_champion()
    champion = int(champion_version.version) if champion_version else None
    warning = decision.rejection or selection.describe_outdated_champion(champion)
    model.set_warning(warning)
    # Every version that was scored on these labels adds to the selection bias.
    scored_versions = [v for v in model.list_versions() if selection.score_tag in v.tags]
    registrations = []
    for candidate, model_argument in group.items():
        score = candidate.estimate_accuracy(max(1, len(scored_versions)))
        registrations.append(
            Registration(
                run=model_argument,
                name=model.name,
                version=int(selection.versions[candidate].version),
                measure=candidate.metric_name,
                score=score.value if score else None,
                collapsed=candidate.collapsed,
                champion=champion,
                held_back=candidate is decision.held_back,
                split=candidate.comparison.split,
                images=score.image_count if score else None,
                interval=[round(end, 2) for end in score.interval or ()] if score else None,
                shown=score.percent_text + candidate.weighting_text
                if score
                else candidate.exclusion_reason,
                reason=decision.reason,
                warning=warning,
            )
        )
    return registrations


def _warn_of_orphaned_classifier(model: RegisteredModel) -> None:
    """Warn if `model` has a champion that a dataset with fewer than 2 classes cannot replace."""
    if model.exists() and model.get_champion():
        warning = (
            f"models:/{model.name}@champion was trained on labels that the dataset no longer has, "
            "and a new classifier needs 2 classes. Restore the labels, or delete that alias."
        )
        model.set_warning(warning)
        logger.warning(warning)


def _create_versions(
    model: RegisteredModel, candidates: list[ScoredModel]
) -> dict[ScoredModel, ModelVersion]:
    model.create()
    measure = candidates[0].metric_name
    if any(v.tags.get(MEASURE_TAG, measure) != measure for v in model.list_versions()):
        raise WarplabError(f"{model.name} contains another kind of model; choose another --name.")
    return {candidate: _get_or_create_version(model, candidate) for candidate in candidates}


def _upload_source_run(store: Store, snapshot: Snapshot) -> str:
    """Upload `snapshot`, restoring its run if it was deleted, and return the MLflow run ID."""
    mlflow_run = store.find_run(snapshot.record.id)
    if mlflow_run and mlflow_run.info.lifecycle_stage != "active":
        store.client.restore_run(mlflow_run.info.run_id)
    uploader = RunUploader(store)
    uploader.upload_snapshot(snapshot)
    return uploader.run_ids[snapshot.record.id]


def _get_or_create_version(model: RegisteredModel, candidate: ScoredModel) -> ModelVersion:
    if existing_version := model.find_by_weights(candidate.model.hash):
        return existing_version
    spec, snapshot = candidate.encoder.spec, Snapshot.from_directory(candidate.model.path)
    run_id = _upload_source_run(model.store, snapshot)
    tags = {
        WEIGHTS_TAG: candidate.model.hash,
        MEASURE_TAG: candidate.metric_name,
    }
    if candidate.collapsed:
        tags["warplab.collapsed"] = "true"
    size, channels = spec.preprocessing.size, spec.preprocessing.channels
    description = (
        f"{snapshot.name}: uint8 N×{size}×{size}×{channels} or image files in, "
        f"{get_output_name(candidate.encoder)} out ({spec.backbone}, {spec.layer}). "
        "Its source run has its scores, baselines, settings and dataset."
    )
    with TemporaryDirectory() as temporary_directory:
        build_pyfunc_model(
            candidate.model.path, candidate.encoder, Path(temporary_directory, "model")
        )
        return model.add_version(
            Path(temporary_directory, "model"), candidate.model.path, run_id, tags, description
        )
