"""Batched augmentation of float N×C×H×W images in [0, 1], on their own device."""

import torch
from torch import Tensor


def to_float(images: Tensor) -> Tensor:
    """Convert uint8 N×H×W×C images to float N×C×H×W in [0, 1]."""
    return images.permute(0, 3, 1, 2) / 255


def sample_uniform(like: Tensor, *shape: int) -> Tensor:
    """Return uniform samples from [-1, 1) of shape `(len(like), *shape)`, on `like`'s device."""
    return torch.rand(len(like), *shape, device=like.device) * 2 - 1
