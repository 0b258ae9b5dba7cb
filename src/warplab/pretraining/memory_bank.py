"""Instance discrimination with a memory bank of all images (Wu et al., 2018)."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from warplab.training import distributed


def compute_instance_loss(features: Tensor, index: Tensor, bank: Tensor, tau: float) -> Tensor:
    """Return Ln with the exact softmax over all N instances, averaged over the batch."""
    return F.cross_entropy(features / tau @ bank.T, index)


def compute_sampled_instance_loss(
    features: Tensor, index: Tensor, bank: Tensor, tau: float, negatives: Tensor
) -> Tensor:
    """Return Ln with the softmax denominator estimated from uniformly sampled `negatives`."""
    positive_logits = (features * bank[index]).sum(1, keepdim=True) / tau
    negative_logits = features / tau @ bank[negatives].T + math.log(len(bank) / len(negatives))
    negative_logits = negative_logits.masked_fill(index[:, None] == negatives, -math.inf)
    return -torch.cat([positive_logits, negative_logits], 1).log_softmax(1)[:, 0].mean()


class MemoryBank(nn.Module):
    """One unit vector for each image. It is a buffer, so checkpoints include it."""

    vectors: Tensor
    passes: Tensor  # epochs so far, including fractions

    def __init__(self, count: int, width: int, momentum: float) -> None:
        super().__init__()
        self.momentum = momentum
        vectors = torch.randn(count, width)
        self.register_buffer("vectors", vectors.div_(vectors.norm(dim=1, keepdim=True)))
        self.register_buffer("passes", torch.zeros(()))

    def update(self, features: Tensor, index: Tensor) -> None:
        features, index = distributed.gather_rows(features), distributed.gather_rows(index)
        self.vectors[index] = F.normalize(features.lerp(self.vectors[index], self.momentum))
        self.passes += len(index) / len(self.vectors)
