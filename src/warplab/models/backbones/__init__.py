"""Backbones: the built-in NIN, ResNet and Wide ResNet, and any timm model."""

from typing import Any

from torch import nn

from warplab.core.config.schema import TIMM
from warplab.models.backbones.base import Backbone
from warplab.models.backbones.nin import ConvUnit, build_network_in_network
from warplab.models.backbones.pooling import GridPool
from warplab.models.backbones.resnet import build_resnet
from warplab.models.backbones.sequential import SequentialBackbone, apply_he_initialization
from warplab.models.backbones.wrn import Residual, build_wide_resnet


def build_backbone(
    name: str, channels: int, small_stem: bool = True, timm_config: dict[str, Any] | None = None
) -> Backbone:
    if name.startswith(TIMM):
        from warplab.models.backbones.timm import Timm  # lazy: the import takes about a second

        return Timm(name.removeprefix(TIMM), timm_config)
    final_activation = nn.Sequential()
    if name == "nin":
        blocks = build_network_in_network(channels)
    elif name.startswith("resnet"):
        blocks = build_resnet(name, channels, small_stem)
    else:
        _, depth, width = name.split("-")
        blocks, final_activation = build_wide_resnet(channels, int(depth), int(width))
    layers = {f"block{number}": block for number, block in enumerate(blocks, 1)}
    layers["embedding"] = nn.Sequential(*final_activation, GridPool())
    apply_he_initialization(
        backbone := SequentialBackbone(layers, from_torchvision=name.startswith("resnet"))
    )
    return backbone


def list_repeated_units(network: nn.Module) -> list[nn.Module]:
    """Return the repeated submodules. Compiled separately, identical ones share one compilation."""
    return [
        module
        for module in network.modules()
        if isinstance(module, Residual | ConvUnit)
        or type(module).__name__ in ("BasicBlock", "Bottleneck")
    ]
