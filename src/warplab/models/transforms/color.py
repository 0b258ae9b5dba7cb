"""Color transforms, composed into one matrix per image."""

import math
from functools import cache

import torch
from torch import Tensor

from warplab.models.transforms import sample_uniform

LUMA = (0.299, 0.587, 0.114)  # ITU-R 601, as in Pillow


@cache  # a CUDA graph cannot contain a host-to-device copy
def _build_color_basis(device: torch.device) -> Tensor:
    """Return three 3×3 matrices: the gray and chroma projections, and a 90° hue rotation."""
    gray = torch.tensor([LUMA] * 3, device="cpu")
    chroma = torch.eye(3, device="cpu") - gray
    cross = torch.tensor([[0, -1, 1], [1, 0, -1], [-1, 1, 0]], device="cpu") / math.sqrt(3)
    return torch.stack([gray, chroma, chroma @ cross]).to(device)


def adjust_color(
    images: Tensor, brightness: Tensor, contrast: Tensor, saturation: Tensor, hue: Tensor
) -> Tensor:
    """Adjust the colors of N images, given N values for each parameter.

    `brightness`, `contrast` and `saturation` are factors, where 1 is the identity. `hue` is a
    fraction of a full rotation, from red toward green.
    """
    flat = images.flatten(2)  # N×C×HW
    gain = (brightness * contrast)[:, None, None]
    mean = flat.mean(2, keepdim=True)
    if images.shape[1] == 3:
        gray, chroma, hue_rotation = _build_color_basis(images.device)
        angle = 2 * math.pi * hue[:, None, None]
        gain = gain * (
            gray + saturation[:, None, None] * (angle.cos() * chroma + angle.sin() * hue_rotation)
        )
        mean = gray @ mean
    else:  # the same gain for all bands preserves their ratios
        gain = gain * torch.eye(images.shape[1], device=images.device)
    offset = mean * (brightness * (1 - contrast))[:, None, None]
    return torch.baddbmm(offset, gain, flat).clamp_(0, 1).view(images.shape)


def apply_color_jitter(images: Tensor, strength: float, gray_probability: float) -> Tensor:
    """Apply SimCLR's color jitter with probability 0.8, and grayscale with `gray_probability`."""
    jitter = sample_uniform(images, 4) * strength * (sample_uniform(images, 1) < 0.6)
    brightness, contrast, saturation = (1 + 0.8 * jitter[:, :3]).unbind(1)
    saturation = saturation * (sample_uniform(images) >= 2 * gray_probability - 1)
    return adjust_color(images, brightness, contrast, saturation, 0.2 * jitter[:, 3])
