"""The interface between the training loop and a training objective."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

Metrics = dict[str, Tensor]  # scalars, which stay on the device


@dataclass(frozen=True)
class Batch:
    images: Tensor  # uint8 N×H×W×C
    labels: Tensor
    index: Tensor  # each image's index in the training samples
    progress: Tensor  # the completed fraction of the run, in [0, 1]


class Task(nn.Module):
    """Computes a loss and metrics from a batch.

    A step may be captured once and replayed as a CUDA graph. So `forward` must use static shapes,
    create its tensors on the batch's device and never read a tensor's value in Python.
    """

    views_per_image: float = 1  # full-size forward passes per image
    views_per_step = 128  # views per step, for `batch_size: auto`
    epoch_multiplier = 1.0  # multiplies the `views` setting, for `epochs: auto`
    min_steps = 200  # the minimum step count, for `epochs: auto`
    precision = torch.float32  # set by the training loop

    def forward(self, batch: Batch) -> tuple[Tensor, Metrics]:
        raise NotImplementedError

    def get_lr_multipliers(self) -> dict[nn.Parameter, float]:
        """Return the learning rate multiplier of each parameter whose multiplier is not 1."""
        return {}

    def get_memory_hint(self, section: str) -> str:
        """Return the hint for an out-of-memory error. `section` is the run's config section."""
        return f"lower {section}.batch_size, or use a smaller backbone or smaller images"

    def on_step_end(self) -> None:
        """Update state that must stay unchanged until after the backward pass."""

    def autocast(self, like: Tensor) -> torch.autocast:
        """Return the autocast context for the networks. Augmentation and losses stay in float32."""
        is_mixed_precision = self.precision != torch.float32
        device_type = like.device.type if is_mixed_precision else "cpu"
        return torch.autocast(
            device_type, torch.bfloat16, enabled=is_mixed_precision, cache_enabled=False
        )


def compute_accuracy(logits: Tensor, targets: Tensor) -> Tensor:
    """Return the top-1 accuracy in percent."""
    return 100 * (logits.argmax(1) == targets).float().mean()
