"""Resolve the labels and models that a `transfer` job reads, and the request that identifies it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

import numpy as np

from warplab.core.config.extra_encoder import (
    EXTRA_ENCODER_ROLE,
    IMAGE_TEXT_MODEL,
    fits_linear_head,
    may_use_class_names,
)
from warplab.core.config.job_specs import TRANSFER
from warplab.core.config.schema import Config
from warplab.core.errors import WarplabError
from warplab.core.execution import JobRequest
from warplab.core.run_record import InputLineage
from warplab.data.dataset import Dataset
from warplab.experiments.baselines import (
    derives_from_foundation,
)
from warplab.experiments.encoder_selection import (
    has_text_prior,
    resolve_foundation_baseline,
)
from warplab.models.resolver import ModelReference, ModelResolver

Schedule = Literal["probes", "transfer"]  # the config section with the training settings


def select_labeled_subset(config: Config, section: Schedule, data: Dataset) -> Dataset:
    """Return `data` with the labels beyond `transfer.labels_per_class` removed from `train`.

    Their images become unlabeled.
    """
    uses_names = section == "transfer" and may_use_class_names(config)
    if not data.can_train_classifier(uses_names):
        raise WarplabError(
            f"{data.folder} needs labelled images of 2 classes to train a classifier."
        )
    if section == "transfer" and (shots := config.transfer.labels_per_class):
        is_labeled = np.isin(
            np.arange(len(data.train)), data.train.sample_per_class(shots, config.seed)
        )
        unlabeled = data.train.select(~is_labeled).drop_labels()
        return replace(
            data, train=data.train.select(is_labeled), unlabeled=unlabeled + data.unlabeled
        )
    return data


def build_transfer_request(
    config: Config,
    model: ModelReference,
    data: Dataset,
    resolver: ModelResolver | None = None,
    candidates: Sequence[ModelReference] = (),
) -> JobRequest:
    resolver, settings = resolver or ModelResolver(), TRANSFER.select_settings(config)
    inputs: dict[str, InputLineage] = {"data": data.lineage, "model": model.lineage}
    if teacher := resolve_teacher(config, resolver):
        inputs["teacher"], settings["transfer"]["teacher"] = teacher.lineage, teacher.name
    if extra_model := resolve_extra_model(config, data, resolver):
        inputs[EXTRA_ENCODER_ROLE] = extra_model.lineage
        settings["transfer"]["extra_encoder"] = extra_model.name
    inputs |= {
        f"candidate {index + 1}": candidate.lineage for index, candidate in enumerate(candidates)
    }
    inputs |= resolve_foundation_baseline(config, model, data, resolver).inputs
    del settings["pretrain"]  # the foundation model is identified by its weights
    kind = "classifier" if config.transfer.mode == "auto" else config.transfer.mode
    is_ensemble = extra_model and (derives_from_foundation(model) or not candidates)
    name = f"ensemble-{data.info.name}" if is_ensemble else model.name
    return JobRequest("transfer", f"{kind}-{name}", settings, inputs, TRANSFER.version_tag)


def resolve_extra_model(
    config: Config, data: Dataset, resolver: ModelResolver
) -> ModelReference | None:
    """Return `transfer.extra_encoder`. Outside the pipeline, auto only applies without labels."""
    reference, needs_names = config.transfer.extra_encoder, not data.can_train_classifier()
    if reference == "auto":
        reference = IMAGE_TEXT_MODEL if needs_names else None
    if reference and not fits_linear_head(config):
        raise WarplabError(
            "transfer.extra_encoder needs a linear head; set it to null, or set transfer.mode=auto "
            "and no transfer.teacher."
        )
    model = resolver(reference) if reference else None
    if needs_names and not has_text_prior(config, model):
        raise WarplabError(
            f"{data.folder} has too few labels, and {reference} cannot use the class names; set "
            f"transfer.extra_encoder={IMAGE_TEXT_MODEL}, or label images of 2 classes."
        )
    return model


def resolve_teacher(config: Config, resolver: ModelResolver) -> ModelReference | None:
    if config.transfer.teacher and config.transfer.mode == "linear":
        raise WarplabError("transfer.teacher trains the network; set transfer.mode=auto.")
    return resolver(config.transfer.teacher) if config.transfer.teacher else None
