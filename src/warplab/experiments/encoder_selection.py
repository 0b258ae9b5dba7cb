"""Select the encoder that a classifier is built on, or combine several."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from warplab.classification.head_inputs import HeadInput, combine_encoders, count_propagation_images
from warplab.classification.linear_head import SelectedHead, select_linear_head
from warplab.core.config.extra_encoder import fits_linear_head
from warplab.core.config.schema import Config
from warplab.core.errors import WarplabError
from warplab.data.dataset import Dataset
from warplab.data.samples import Mask
from warplab.evaluation.leakage import EvaluationSplits
from warplab.evaluation.near_duplicates import merge_near_duplicates
from warplab.experiments.baselines import FoundationBaseline, derives_from_foundation
from warplab.models.encoder import Encoder
from warplab.models.ensemble import EnsembleBackbone, get_trainable_encoder
from warplab.models.factory import configure_for_dataset, configure_if_pretrained
from warplab.models.resolver import ModelReference, ModelResolver
from warplab.models.training_provenance import TrainingProvenance
from warplab.training.device import choose_device


class Candidate(NamedTuple):
    indices: list[int]  # of its models: one, or the members of an ensemble, the primary one first
    encoder: Encoder  # the first of those, on the device. Only this one can be fine-tuned.
    head_input: HeadInput


@dataclass(frozen=True)
class EncoderSelection:
    indices: list[int]  # this and `encoder` are those of the selected `Candidate`
    encoder: Encoder
    data: Dataset  # with near-duplicates grouped, so that no fold separates them
    provenance: TrainingProvenance  # of all candidates and their foundation baseline
    # The head that won the selection. Its cross-validated score accounts for the selection bias.
    head: SelectedHead | None
    extra_model: ModelReference | None = None  # if the ensemble includes `transfer.extra_encoder`


def select_encoder(
    config: Config,
    models: Sequence[ModelReference],
    extra_model: ModelReference | None,
    data: Dataset,
    resolver: ModelResolver,
) -> EncoderSelection:
    """Select the input of the classifier by the error of a linear head.

    A single model is selected without fitting a head.
    """
    candidates = list_candidates(config, models, extra_model, data)
    baselines = [resolve_foundation_baseline(config, model, data, resolver) for model in models]
    foundation = next((baseline for baseline in baselines if baseline.model), FoundationBaseline())
    data = merge_training_duplicates(config, data, candidates[0].head_input.encoder, foundation)
    # A network that is trained from scratch takes only its architecture from the model.
    used_models = [] if config.transfer.mode == "scratch" else [*models, extra_model]
    provenance = TrainingProvenance()
    for model in (*used_models, *(baseline.model for baseline in baselines)):
        provenance += TrainingProvenance.from_model(model, data)
    head, selected_index = None, 0
    if extra_model or len(models) > 1:
        splits = EvaluationSplits.from_dataset(data, provenance)
        head = select_linear_head(
            [candidate.head_input for candidate in candidates], splits, config
        )
        selected_index = head.head.feature_set.encoder_index
    indices, encoder, _ = candidates[selected_index]
    return EncoderSelection(
        indices,
        encoder,
        data,
        provenance,
        head,
        None if selected_index else extra_model,
    )


def list_candidates(
    config: Config,
    models: Sequence[ModelReference],
    extra_model: ModelReference | None,
    data: Dataset,
) -> list[Candidate]:
    """Load the candidate inputs of the classifier, the default one first.

    The models that derive from the foundation model form one ensemble with `extra_model`.
    """
    device = choose_device(config.device)
    encoders = [configure_if_pretrained(model.load(), data).to(device) for model in models]
    candidates = [
        Candidate([index], encoder, HeadInput(encoder)) for index, encoder in enumerate(encoders)
    ]
    member_indices = _list_member_indices(config, models)
    if not extra_model and len(member_indices) == 1:
        return candidates
    members = [get_trainable_encoder(encoders[index]) for index in member_indices]
    extra_encoder = load_extra_encoder(extra_model, data).to(device) if extra_model else None
    text_model = extra_model if has_text_prior(config, extra_model) else None
    pooling_mask = get_pooling_mask(models[member_indices[0]], data)
    ensemble = combine_encoders(members, extra_encoder, text_model, data, pooling_mask)
    others = [candidate for candidate in candidates if candidate.indices[0] not in member_indices]
    return [Candidate(member_indices, members[0], ensemble), *others]


def get_pooling_mask(model: ModelReference | None, data: Dataset) -> Mask:
    """Select the images that `model`'s run had, so that new ones keep its cached features valid."""
    known_hashes = TrainingProvenance.from_model(model, data).unlabeled_hashes
    is_known = np.isin(data.pretraining.get_identifiers()["content"], known_hashes)
    return is_known if 2 * is_known.sum() > len(is_known) else np.ones_like(is_known)


def has_text_prior(config: Config, extra_model: ModelReference | None) -> bool:
    return bool(config.transfer.text_prior and extra_model and extra_model.has_text_encoder)


def _list_member_indices(config: Config, models: Sequence[ModelReference]) -> list[int]:
    """Return the indices of the models to combine. An untrained one is first, as the primary."""
    indices = [index for index, model in enumerate(models) if derives_from_foundation(model)]
    if not (indices and fits_linear_head(config)):
        return [0]

    def is_trained(index: int) -> bool:
        run = models[index].run
        return bool(run and run.pretraining_metrics.view_count)

    return sorted(indices, key=is_trained)


def load_extra_encoder(model: ModelReference, data: Dataset) -> Encoder:
    encoder = get_trainable_encoder(model.load())
    if not model.has_text_encoder:
        return configure_if_pretrained(encoder, data)
    if not data.preprocessing.has_standard_bands:
        raise WarplabError(
            f"{model.name} needs greyscale or RGB images, but {data.folder} has "
            f"{data.preprocessing.channels} bands; set data.bands, or transfer.extra_encoder=null."
        )
    # Image and text embeddings match poorly at any size but the one that they were trained at.
    return configure_for_dataset(encoder, data, encoder.backbone.native_size)


def resolve_foundation_baseline(
    config: Config, model: ModelReference, data: Dataset, resolver: ModelResolver
) -> FoundationBaseline:
    if not config.transfer.control:
        return FoundationBaseline()
    return FoundationBaseline.from_config(config, model, data, resolver)


def merge_training_duplicates(
    config: Config, data: Dataset, encoder: Encoder, foundation: FoundationBaseline
) -> Dataset:
    """Group near-duplicates as `evaluate` does, then via the unlabeled images used in training."""
    settings, propagation_count = config.transfer, count_propagation_images(encoder, data, config)
    if isinstance(encoder.backbone, EnsembleBackbone):
        encoder = encoder.backbone.members[0]  # its pass also caches the features of its patches
    pretrained_encoder = encoder if encoder.spec.pretrained else None
    if foundation.model:
        data = foundation.merge_near_duplicates(data, encoder.device)
    else:
        data = merge_near_duplicates(data, pretrained_encoder)
    if settings.teacher:  # the student must not train on near-duplicates of evaluation images
        return merge_near_duplicates(data, None, len(data.unlabeled), merge_unlabeled=True)
    if not (propagation_count and fits_linear_head(config)):
        return data
    return merge_near_duplicates(data, pretrained_encoder, propagation_count)
