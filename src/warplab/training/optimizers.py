"""Optimizers and learning rate schedules."""

import math
from collections import defaultdict

import torch
from torch import Tensor, nn

from warplab.core.config.schema import TrainingConfig
from warplab.models.backbones.base import Backbone

# Learning rate and weight decay, for `auto`.
OPTIMIZER_DEFAULTS = {"adamw": (6e-3, 0.01), "sgd": (0.1, 5e-4), "muon": (0.015, 0.1)}
WARMUP_FRACTION = 0.1
MILESTONES = (0.3, 0.6, 0.8)  # epochs 60, 120 and 160 of 200
MILESTONE_DECAY = 0.2


def get_lr_factor(schedule: str, progress: float) -> float:
    """Return the learning rate multiplier of `schedule` at `progress` in [0, 1]."""
    if schedule == "constant":
        return 1.0
    if schedule == "steps":
        return MILESTONE_DECAY ** sum(progress >= milestone for milestone in MILESTONES)
    if progress < WARMUP_FRACTION:
        return 0.04 + 0.96 * progress / WARMUP_FRACTION  # linear warm-up, then cosine decay
    return (1 + math.cos(math.pi * (progress - WARMUP_FRACTION) / (1 - WARMUP_FRACTION))) / 2


class Muon(torch.optim.Optimizer):
    """Orthogonalized Nesterov momentum (Jordan et al., 2024), extended to convolutions.

    torch.optim.Muon supports only matrices, and processes them one at a time. Updates are scaled to
    match AdamW's, as in Liu et al. (2025), so that both use the same learning rate.
    """

    MOMENTUM = 0.9
    NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)

    def __init__(
        self, weights: list[Tensor], lr: Tensor, weight_decay: float, dtype: torch.dtype
    ) -> None:
        weights_by_shape = defaultdict(list)
        for weight in weights:
            weights_by_shape[weight.shape].append(weight)
        groups = [{"params": group} for group in weights_by_shape.values()]
        super().__init__(groups, {"lr": lr, "weight_decay": weight_decay})
        self.dtype = dtype

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            weights, lr = group["params"], group["lr"]
            gradients = torch.stack([weight.grad.flatten(1) for weight in weights])
            state = self.state[weights[0]]
            if not state:
                state["momentum"] = torch.zeros_like(gradients)
            momentum = state["momentum"].lerp_(gradients, 1 - self.MOMENTUM)
            updates = self._orthogonalize_matrices(gradients.lerp_(momentum, self.MOMENTUM))
            updates *= lr * 0.2 * math.sqrt(max(updates.shape[1:]))
            torch._foreach_mul_(weights, 1 - lr * group["weight_decay"])
            torch._foreach_sub_(weights, updates.reshape(-1, *weights[0].shape).unbind())

    def _orthogonalize_matrices(self, x: Tensor) -> Tensor:
        if x.shape[1] > x.shape[2]:
            return self._orthogonalize_matrices(x.mT).mT
        a, b, c = self.NEWTON_SCHULZ_COEFFICIENTS
        x = (x / (x.norm(dim=(1, 2), keepdim=True) + 1e-12)).to(self.dtype)
        for _ in range(5):  # Newton–Schulz
            gram = x @ x.mT
            x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
        return x.float()


def find_hidden_matrices(network: nn.Module) -> set[Tensor]:
    """Return Muon's weights: non-depthwise convolutions, and the linear layers of backbones."""
    modules = list(network.modules())
    backbone_modules = (
        submodule
        for module in modules
        if isinstance(module, Backbone)
        for submodule in module.modules()
    )
    kernels = {
        module.weight
        for module in modules
        if isinstance(module, nn.Conv2d) and not _is_depthwise(module)
    }
    return kernels | {module.weight for module in backbone_modules if isinstance(module, nn.Linear)}


def _is_depthwise(conv: nn.Conv2d) -> bool:
    return 1 < conv.groups == conv.in_channels


def build_optimizers(
    weights: list[Tensor],
    matrices: set[Tensor],
    settings: TrainingConfig,
    lr: Tensor,
    dtype: torch.dtype,
) -> list[torch.optim.Optimizer]:
    """Return fused optimizers that share the tensor `lr`, so that a CUDA graph sees its updates."""
    weight_decay = float(settings.weight_decay)
    if settings.optimizer == "sgd":
        return [
            torch.optim.SGD(weights, lr, 0.9, weight_decay=weight_decay, nesterov=True, fused=True)
        ]
    optimizers: list[torch.optim.Optimizer] = []
    muon_weights = [weight for weight in weights if weight in matrices]
    if settings.optimizer == "muon" and muon_weights:
        optimizers.append(Muon(muon_weights, lr, weight_decay, dtype))
        weights = [weight for weight in weights if weight not in matrices]
    if weights:
        options = {"weight_decay": weight_decay, "fused": True, "capturable": lr.is_cuda}
        optimizers.append(torch.optim.AdamW(weights, lr, **options))  # type: ignore[arg-type]
    return optimizers
