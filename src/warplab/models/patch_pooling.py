"""Pool a feature map's patches in two ways: by their mean, and by their novelty.

The mean describes texture and colour, which the final embedding partly discards. The novel patches
describe small anomalies, such as defects, which contribute little to a mean.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

PATCH_MEAN, NOVEL_PATCHES = "patch_mean", "novel_patches"  # layer names
PATCH_LAYERS = (PATCH_MEAN, NOVEL_PATCHES)
COMPONENT_COUNT = 16  # principal components that span the dataset's common patches
SHARPNESS = 1.5  # of the softmax over patches, per standard deviation of the novelty


def normalize_patches(maps: Tensor) -> Tensor:
    """Convert N×C×H×W `maps` to N×P×C patches, each with zero mean and unit norm."""
    patches = maps.float().flatten(2).transpose(1, 2)
    return F.normalize(patches - patches.mean(2, keepdim=True), dim=2)


class PatchPooling(nn.Module):
    """A patch's novelty is its squared distance from the principal subspace of all patches."""

    components: Tensor  # C×COMPONENT_COUNT
    logit_scale: Tensor

    def __init__(self, channel_count: int) -> None:
        super().__init__()
        component_count = min(COMPONENT_COUNT, channel_count // 2)
        self.register_buffer("components", torch.zeros(channel_count, component_count))
        self.register_buffer("logit_scale", torch.zeros(1))

    def fit(self, patches: Tensor) -> None:
        """Fit to the M×C result of `normalize_patches` for a sample of the images."""
        eigenvectors = torch.linalg.eigh((patches.T @ patches).cpu().double())[1]
        self.components.copy_(eigenvectors[:, -self.components.shape[1] :])
        novelty_std = self._compute_novelty(patches).std(correction=0)
        self.logit_scale.copy_(SHARPNESS / novelty_std.clamp(min=1e-3))

    def forward(self, maps: Tensor) -> dict[str, Tensor]:
        """Return the N×C features of each of PATCH_LAYERS."""
        patches = normalize_patches(maps)
        weights = (self.logit_scale * self._compute_novelty(patches)).softmax(1)
        return {PATCH_MEAN: patches.mean(1), NOVEL_PATCHES: (weights[..., None] * patches).sum(1)}

    def _compute_novelty(self, patches: Tensor) -> Tensor:
        return 1 - (patches @ self.components).float().square().sum(-1)
