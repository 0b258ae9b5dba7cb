"""A backbone that concatenates the features of several encoders."""

from collections.abc import Collection, Sequence
from copy import deepcopy
from dataclasses import replace
from typing import NoReturn, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from warplab.core.errors import WarplabError
from warplab.models.backbones.base import EMBEDDING, PIXELS, Backbone
from warplab.models.encoder import Encoder
from warplab.models.spec import ENSEMBLE, EncoderSpec


class EnsembleBackbone(Backbone):
    """Maps N×C×H×W images in [0, 1] to the members' features. Each member resizes the images.

    The features of each of a member's `output_layers` are scaled to unit norm. Their concatenation
    is then shifted and scaled, so that distances reflect each layer's weight in the classifier.
    """

    center: Tensor
    scale: Tensor

    def __init__(self, members: Sequence[Encoder]) -> None:
        super().__init__()
        self.encoders = nn.ModuleList(members)
        width = sum(member.count_features(layer) for member, layer in self.member_layers)
        self.register_buffer("center", torch.zeros(width))
        self.register_buffer("scale", torch.ones(width))

    @property
    def members(self) -> list[Encoder]:
        return [member for member in self.encoders if isinstance(member, Encoder)]

    @property
    def member_layers(self) -> list[tuple[Encoder, str]]:
        """The concatenated layers, in order, each with its member."""
        return [(member, layer) for member in self.members for layer in member.output_layers]

    @property
    def blocks(self) -> list[str]:
        return []

    def append_affine_map(self, center: Tensor, scale: Tensor) -> None:
        """Replace each embedding `x` by `(x - center) * scale`."""
        self.center += center / self.scale
        self.scale *= scale

    def concatenate_features(self, features_by_member: Sequence[dict[str, Tensor]]) -> Tensor:
        """Return the N×D embedding, given each member's features by layer."""
        parts = [
            F.normalize(features[layer].float())
            for member, features in zip(self.members, features_by_member, strict=True)
            for layer in member.output_layers
        ]
        return (torch.cat(parts, 1) - self.center) * self.scale

    def compute_feature_maps(self, x: Tensor, layers: Collection[str]) -> dict[str, Tensor]:
        outputs = {PIXELS: x} if PIXELS in layers else {}
        if EMBEDDING in layers:
            outputs[EMBEDDING] = self.concatenate_features(
                [member.extract_float_features(x, member.output_layers) for member in self.members]
            )
        return outputs

    def compute_shapes(self, x: Tensor) -> dict[str, tuple[int, ...]]:
        return {PIXELS: tuple(x.shape[1:]), EMBEDDING: tuple(self.center.shape)}

    def copy_for_inference(self, size: int, last_layer: str = EMBEDDING) -> Self:
        copies = {id(member): member.copy_for_inference() for member in self.members}
        return deepcopy(self, copies).eval().requires_grad_(False)

    def get_library_key_map(self, head: nn.Linear | None) -> None:
        return None

    def _refuse_training(self, *_: object, **__: object) -> NoReturn:
        raise WarplabError("An ensemble of encoders cannot be trained; give one of its encoders.")

    compute_embedding_and_map = copy_up_to = freeze_up_to = _refuse_training


def build_ensemble(members: Sequence[Encoder]) -> Encoder:
    """Return an encoder that shares the weights of `members`, which are set up for one dataset."""
    preprocessing = max((member.spec.preprocessing for member in members), key=lambda p: p.size)
    origins = [member.spec.pretrained for member in members if member.spec.pretrained]
    origin = {
        key: " + ".join(dict.fromkeys(origin[key] for origin in origins))
        for key in ("name", "hash", "licence")
    }
    spec = EncoderSpec(
        ENSEMBLE,
        preprocessing,
        preprocessing.size,
        mean=[0.0] * preprocessing.channels,
        std=[255.0] * preprocessing.channels,
        pretrained=origin if origins else None,
        members=[member.spec for member in members],
    )
    return Encoder(spec, EnsembleBackbone(members))


def get_trainable_encoder(encoder: Encoder) -> Encoder:
    """Return `encoder`, or the first member of an ensemble without its patch pooling."""
    if not isinstance(encoder.backbone, EnsembleBackbone):
        return encoder
    member = encoder.backbone.members[0]
    return Encoder(replace(member.spec, patch_block=None), member.backbone)
