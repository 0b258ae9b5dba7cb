"""The backbone class of the built-in networks, whose blocks run sequentially."""

from collections.abc import Collection, Mapping
from copy import deepcopy
from itertools import pairwise
from typing import Self

import torch
from torch import Tensor, nn

from warplab.models.backbones.base import EMBEDDING, PIXELS, Backbone


class SequentialBackbone(Backbone):
    def __init__(self, layers: Mapping[str, nn.Module], from_torchvision: bool = False) -> None:
        super().__init__()
        self.from_torchvision = from_torchvision
        for name, layer in layers.items():
            self.add_module(name, layer)

    @property
    def blocks(self) -> list[str]:
        return [name for name, _ in self.named_children() if name != EMBEDDING]

    def compute_feature_maps(self, x: Tensor, layers: Collection[str]) -> dict[str, Tensor]:
        maps = {PIXELS: x} if PIXELS in layers else {}
        for name, layer in self.named_children():
            if len(maps) == len(set(layers)):
                break
            x = layer(x)
            if name in layers:
                maps[name] = x
        return maps

    def compute_embedding_and_map(self, x: Tensor) -> tuple[Tensor, Tensor]:
        *blocks, embedding = self.children()
        *final_activation, _pool = embedding.children()
        for layer in (*blocks, *final_activation):
            x = layer(x)
        return x.mean((2, 3), dtype=torch.float32), x

    def copy_up_to(self, block: str, source: Self) -> list[nn.Parameter]:
        copied = nn.ModuleDict(self._get_layers_up_to(block))
        copied.load_state_dict(nn.ModuleDict(source._get_layers_up_to(block)).state_dict())
        return list(copied.parameters())

    def freeze_up_to(self, block: str) -> tuple[str, list[nn.Module]]:
        return block, list(self.children())[len(self._get_layers_up_to(block)) :]

    def copy_for_inference(self, size: int, last_layer: str = EMBEDDING) -> Self:
        copy = type(self)(deepcopy(self._get_layers_up_to(last_layer))).eval()
        for parent in list(copy.modules()):
            # Fuse adjacent Conv2d and BatchNorm2d children. In these networks, though not in
            # general, registration order is execution order.
            for (conv_name, conv), (norm_name, norm) in pairwise(list(parent.named_children())):
                if isinstance(conv, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
                    parent.add_module(conv_name, nn.utils.fuse_conv_bn_eval(conv, norm))
                    parent.add_module(norm_name, nn.Identity())
        return copy.requires_grad_(False).to(memory_format=torch.channels_last)

    def get_library_key_map(
        self, head: nn.Linear | None
    ) -> dict[str, tuple[str, tuple[int, ...]]] | None:
        if not self.from_torchvision:
            return None
        key_map = {
            key.partition(".")[2]: (f"backbone.{key}", value.shape)
            for key, value in self.state_dict().items()
        }
        head_state = head.state_dict() if head else {}
        return {
            **key_map,
            **{f"fc.{key}": (f"head.{key}", value.shape) for key, value in head_state.items()},
        }

    def _get_layers_up_to(self, last_layer: str) -> dict[str, nn.Module]:
        layers = list(self.named_children())
        return dict(layers[: [PIXELS, *dict(layers)].index(last_layer)])


def apply_he_initialization(network: nn.Module) -> None:
    for module in network.modules():
        if isinstance(module, nn.Conv2d):
            nn.init.kaiming_normal_(module.weight, mode="fan_out", nonlinearity="relu")
