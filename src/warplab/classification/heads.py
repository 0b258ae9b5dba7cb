"""Heads for an encoder: the paper's probes and its transfer learning settings."""

from collections.abc import Mapping
from dataclasses import replace
from math import isqrt, prod
from typing import Literal, NamedTuple

import torch
from torch import nn

from warplab.core.config.schema import ProbesConfig
from warplab.core.errors import WarplabError
from warplab.core.out_of_memory import validate_memory_requirement
from warplab.data.dataset import Dataset
from warplab.models.backbones.base import PIXELS
from warplab.models.backbones.pooling import GridPool
from warplab.models.backbones.sequential import apply_he_initialization
from warplab.models.backbones.wrn import build_activation, build_residual_block
from warplab.models.encoder import Encoder

MAX_MLP_INPUTS = 2**16  # twice WRN-40-2's first block at 32 px; larger maps are pooled


class HeadSpec(NamedTuple):
    """A probe on `layer`, or the backbone with its blocks up to `layer` copied."""

    kind: Literal["mlp", "conv", "scratch", "freeze", "finetune"]
    layer: str = PIXELS

    @property
    def name(self) -> str:
        return self.kind if self.kind == "scratch" else f"{self.kind}-{self.layer}"

    @property
    def settings(self) -> dict[str, str | int | None]:
        """The `transfer.mode` and `transfer.blocks` that describe this head."""
        block_count = None if self.kind == "scratch" else int(self.layer.removeprefix("block"))
        return {"mode": self.kind, "blocks": block_count}


class Head(NamedTuple):
    input_layer: str  # the frozen layer whose output is the input of `network`
    network: nn.Module  # the trainable part
    classifier: Encoder | None = None  # the whole model, which shares `network`'s weights
    lr_multipliers: Mapping[nn.Parameter, float] = {}  # by parameter


def build_head(
    head_spec: HeadSpec, source: Encoder, data: Dataset, probe_config: ProbesConfig, seed: int
) -> Head:
    if head_spec.layer not in source.shapes:
        raise WarplabError(
            f"{source.spec.backbone} has no {head_spec.layer}; lower transfer.blocks."
        )
    torch.manual_seed(seed)  # makes the initialization independent of the other heads
    shape, class_count = source.shapes[head_spec.layer], len(data.classes)
    if head_spec.kind == "mlp":
        return Head(head_spec.layer, _build_mlp(shape, probe_config.mlp_width, class_count))
    if head_spec.kind == "conv":
        width, hint = probe_config.conv_width, "lower probes.conv_width or probes.conv_units"
        validate_memory_requirement(18 * probe_config.conv_units * width**2, "the conv probe", hint)
        # BatchNorm and ReLU before the first convolution would zero half of the pixel range.
        block = build_residual_block(
            shape[0], width, probe_config.conv_units, 2, head_spec.layer != PIXELS
        )
        output_layers = build_activation(width), GridPool(), nn.Linear(width, class_count)
        apply_he_initialization(probe := nn.Sequential(block, *output_layers))
        return Head(head_spec.layer, probe)

    return _build_classifier_head(head_spec, source, data)


def _build_classifier_head(head_spec: HeadSpec, source: Encoder, data: Dataset) -> Head:
    spec = replace(source.spec, preprocessing=data.preprocessing, layer="embedding")
    pretrained = None if head_spec.kind == "scratch" else spec.pretrained
    classifier = Encoder(replace(spec, classes=data.classes, pretrained=pretrained))
    assert classifier.head is not None
    backbone = classifier.backbone
    lr_multipliers = dict.fromkeys(backbone.parameters(), backbone.lr_multipliers.random_init)
    if head_spec.kind != "scratch":
        copied_parameters = backbone.copy_up_to(head_spec.layer, source.backbone)
        if pretrained:  # warplab's own weights were trained at rates like `rates.new`
            lr_multipliers |= dict.fromkeys(copied_parameters, backbone.lr_multipliers.pretrained)
    input_layer, trainable_blocks = backbone.freeze_up_to(
        head_spec.layer if head_spec.kind == "freeze" else PIXELS
    )
    return Head(
        input_layer, nn.Sequential(*trainable_blocks, classifier.head), classifier, lr_multipliers
    )


def _build_mlp(shape: tuple[int, ...], width: int, class_count: int) -> nn.Sequential:
    network = nn.Sequential()
    if prod(shape) > MAX_MLP_INPUTS:
        side = isqrt(MAX_MLP_INPUTS // shape[0])
        network.append(GridPool(side))
        shape = (shape[0], side, side)
    validate_memory_requirement(
        (prod(shape) + width) * width, "the MLP probe", "lower probes.mlp_width"
    )
    network.append(nn.Flatten())
    for input_width in (prod(shape), width):
        network.extend(
            [nn.Linear(input_width, width, bias=False), nn.BatchNorm1d(width), nn.ReLU()]
        )
    return network.append(nn.Linear(width, class_count))
