"""The backbone interface."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import NamedTuple, Self

from torch import Tensor, nn

PIXELS = "pixels"  # the layer name of a backbone's input
EMBEDDING = "embedding"
MAX_MAIN_BLOCKS = 4


class LearningRateMultipliers(NamedTuple):
    """Learning rate multipliers for randomly initialized (`new`) and pretrained weights."""

    random_init: float = 1.0
    pretrained: float = 0.1  # the full learning rate would destroy the pretrained features


class Backbone(nn.Module, ABC):
    """Maps normalized N×C×H×W images through `block1`, `block2`… to an N×D `embedding`."""

    lr_multipliers = LearningRateMultipliers()
    native_size = 224  # the input size in pixels at which its pretrained weights were trained

    @property
    @abstractmethod
    def blocks(self) -> list[str]: ...

    @abstractmethod
    def compute_feature_maps(self, x: Tensor, layers: Collection[str]) -> dict[str, Tensor]:
        """Return the outputs of `layers`, N×C×H×W for a block. Deeper layers are not computed."""

    @abstractmethod
    def compute_embedding_and_map(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the N×D embedding and the last N×C×H×W feature map."""

    @abstractmethod
    def copy_up_to(self, block: str, source: Self) -> list[nn.Parameter]:
        """Copy `source`'s state up to and including `block`, and return the copied parameters."""

    @abstractmethod
    def freeze_up_to(self, block: str) -> tuple[str, list[nn.Module]]:
        """Freeze up to and including `block`, and return an input layer and the modules to train.

        The modules map that layer's output to the embedding. Training them changes no frozen state,
        including BatchNorm statistics. If `block` is `pixels`, nothing is frozen.
        """

    @abstractmethod
    def copy_for_inference(self, size: int, last_layer: str = EMBEDDING) -> Self:
        """Return a frozen copy optimized for `size`. It may omit layers after `last_layer`."""

    @abstractmethod
    def get_library_key_map(
        self, head: nn.Linear | None
    ) -> dict[str, tuple[str, tuple[int, ...]]] | None:
        """Map each timm or torchvision state dict key to warplab's key and the tensor's shape.

        Return None if neither library has this architecture. warplab's keys start with `backbone.`
        or `head.`.
        """

    def compute_shapes(self, x: Tensor) -> dict[str, tuple[int, ...]]:
        """Return the shape of the input `x` and of each layer's output, without the batch size."""
        with self.use_eval_mode():
            maps = self.compute_feature_maps(x, [PIXELS, *self.blocks, EMBEDDING])
        return {name: tuple(value.shape[1:]) for name, value in maps.items()}

    def set_patch_keep_rate(self, keep_rate: float) -> None:
        """Keep a random fraction of each image's patches in training mode, if there are patches."""

    def get_supported_size(self, size: int) -> int:
        """Return the supported input size that is closest to `size`."""
        return size

    def forward(self, x: Tensor) -> Tensor:
        return self.compute_feature_maps(x, [EMBEDDING])[EMBEDDING]

    @property
    def main_blocks(self) -> list[str]:
        """The blocks for evaluation and layer selection: evenly spaced, including the last."""
        block_count, main_count = len(self.blocks), min(len(self.blocks), MAX_MAIN_BLOCKS)
        return [
            self.blocks[block_count * (index + 1) // main_count - 1] for index in range(main_count)
        ]

    @contextmanager
    def use_eval_mode(self) -> Iterator[None]:
        modes = {module: module.training for module in self.modules()}
        self.eval()
        try:
            yield
        finally:
            for module, mode in modes.items():
                module.training = mode
