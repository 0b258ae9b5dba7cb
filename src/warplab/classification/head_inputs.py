"""Build the encoders that a linear head can be fitted on, and extract their feature sets."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from warplab.classification.feature_set import FeatureGroup, FeatureSet
from warplab.classification.text_prior import build_zero_shot_weights
from warplab.core.config.schema import Config
from warplab.data.dataset import Dataset
from warplab.data.samples import Mask
from warplab.evaluation.feature_extraction import (
    extract_features,
    fit_patch_pooling,
    get_max_unlabeled_count,
    is_large,
)
from warplab.models.backbones.base import EMBEDDING
from warplab.models.encoder import Encoder
from warplab.models.ensemble import EnsembleBackbone, build_ensemble
from warplab.models.factory import resize_dataset_for_encoder
from warplab.models.patch_pooling import NOVEL_PATCHES, PATCH_MEAN
from warplab.models.resolver import ModelReference

PATCH_BLOCK_DEPTH = 2 / 3  # later blocks describe objects rather than textures and small details
# The default weights of an ensemble's features, relative to the embedding of the first member.
PATCH_LAYER_WEIGHTS = {PATCH_MEAN: 0.3, NOVEL_PATCHES: 0.5}
ADAPTED_WEIGHT, EXTRA_ENCODER_WEIGHT = 0.5, 1.0


@dataclass(frozen=True)
class HeadInput:
    """An encoder, with what a head needs to know about the members of an ensemble."""

    encoder: Encoder
    member_weights: Sequence[float] = ()  # the default weight of each member's embedding
    text_model: ModelReference | None = None  # the image-text model of the last member


def list_head_layers(encoder: Encoder) -> list[str]:
    """Return the layers that a head can take as input, with the encoder's output layer first.

    A backbone that other libraries can load only offers the embedding, where they attach the head.
    """
    if encoder.backbone.get_library_key_map(None):
        return [EMBEDDING]
    return sorted(encoder.main_layers, key=lambda layer: layer != encoder.spec.layer)


def combine_encoders(
    encoders: Sequence[Encoder],
    extra_encoder: Encoder | None,
    text_model: ModelReference | None,
    data: Dataset,
    pooling_mask: Mask,
) -> HeadInput:
    """Return the ensemble of `encoders` and `extra_encoder`.

    The first one also pools patches, as fitted to the images `pooling_mask` of `data.pretraining`.
    """
    members = [_create_primary_member(encoders[0]), *map(_create_member, encoders[1:])]
    weights = [1.0] + [ADAPTED_WEIGHT] * len(encoders[1:])
    if extra_encoder:
        members.append(_create_member(extra_encoder))
        weights.append(EXTRA_ENCODER_WEIGHT)
    ensemble = build_ensemble(members)
    fit_patch_pooling(
        members[0], resize_dataset_for_encoder(ensemble, data).pretraining.select(pooling_mask)
    )
    return HeadInput(ensemble, weights, text_model)


def cache_primary_features(
    encoder: Encoder, data: Dataset, pooling_mask: Mask, config: Config
) -> None:
    """Extract what an ensemble reads from its first member, so that one pass serves every step."""
    if is_large(encoder):
        member, data = _create_primary_member(encoder), resize_dataset_for_encoder(encoder, data)
        fit_patch_pooling(member, data.pretraining.select(pooling_mask))
        pool = data.unlabeled.take_by_hash(count_propagation_images(encoder, data, config))
        extract_features(member, data.train + data.val + data.test + pool, member.output_layers)


def _create_primary_member(encoder: Encoder) -> Encoder:
    blocks = encoder.backbone.blocks
    if encoder.spec.pretrained and encoder.spec.pass_count == 1 and blocks:
        return _create_member(encoder, blocks[round(PATCH_BLOCK_DEPTH * len(blocks)) - 1])
    return _create_member(encoder)


def _create_member(encoder: Encoder, patch_block: str | None = None) -> Encoder:
    layer = list_head_layers(encoder)[0]
    spec = replace(encoder.spec, layer=layer, classes=None, patch_block=patch_block)
    return Encoder(spec, encoder.backbone)


def count_propagation_images(encoder: Encoder, data: Dataset, config: Config) -> int:
    """Return the number of unlabeled images for label propagation, or 0 if it is not used."""
    limit = config.transfer.unlabelled
    count = min(len(data.unlabeled), get_max_unlabeled_count(encoder) if limit == "auto" else limit)
    return count if count >= len(data.train) else 0  # fewer would add little to the labels


def extract_feature_sets(
    head_input: HeadInput, encoder_index: int, data: Dataset, pool_size: int
) -> list[FeatureSet]:
    """Return a feature set for each head layer, with `pool_size` unlabeled images."""
    encoder, label_count = head_input.encoder, len(data.train)
    data, layers = resize_dataset_for_encoder(encoder, data), list_head_layers(encoder)
    # Without labels and a pool, one image gives the features' width and scale.
    samples = data.train + data.unlabeled.take_by_hash(pool_size or int(not label_count))
    features = extract_features(encoder, samples, layers)
    return [
        FeatureSet(
            layer,
            features[layer][:label_count],
            features[layer][label_count:] if len(samples) > label_count else None,
            encoder_index,
            _list_groups(head_input, layer),
            _build_zero_shot_weights(head_input, features[layer].shape[1], data),
            is_pretrained=bool(encoder.spec.pretrained),
        )
        for layer in layers
    ]


def _list_groups(head_input: HeadInput, layer: str) -> list[FeatureGroup]:
    backbone = head_input.encoder.backbone
    if not (isinstance(backbone, EnsembleBackbone) and head_input.member_weights):
        return _list_layer_groups(head_input.encoder, layer, layer, 1.0)
    return [
        group
        for index, (member, weight) in enumerate(
            zip(backbone.members, head_input.member_weights, strict=True)
        )
        for member_layer in member.output_layers
        for group in _list_layer_groups(
            member,
            member_layer,
            f"encoder{index + 1}.{member_layer}",
            PATCH_LAYER_WEIGHTS.get(member_layer, weight),
        )
    ]


def _list_layer_groups(
    encoder: Encoder, layer: str, name: str, weight: float
) -> list[FeatureGroup]:
    """Return a group for each band triple, as few labels cannot teach a head to ignore bands."""
    width, pass_count = encoder.count_features(layer), encoder.spec.pass_count
    if pass_count == 1:
        return [FeatureGroup(name, width, weight)]
    return [
        FeatureGroup(f"{name}.triple{index + 1}", width // pass_count, weight / pass_count)
        for index in range(pass_count)
    ]


def _build_zero_shot_weights(head_input: HeadInput, width: int, data: Dataset) -> Tensor | None:
    """Return `width`×K weights, which are zero except for the last member's embedding."""
    if not (model := head_input.text_model):
        return None
    weights = build_zero_shot_weights(model, data.classes, data.class_descriptions)
    return torch.cat([weights.new_zeros(width - len(weights), weights.shape[1]), weights])
