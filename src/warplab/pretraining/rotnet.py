"""RotNet (Gidaris et al., 2018): predict by which multiple of 90° an image was rotated."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from warplab.core.config import methods as schema
from warplab.core.config.schema import TrainingConfig
from warplab.data.dataset import Dataset
from warplab.models.encoder import Encoder
from warplab.models.transforms import to_float
from warplab.models.transforms.geometry import (
    apply_shift_and_flip,
    make_rotation_labels,
    rotate_by_quarter_turns,
)
from warplab.pretraining.base import Method
from warplab.pretraining.positive_unlabeled import estimate_pu_weights, save_pu_weights
from warplab.training.loop import TrainingContext
from warplab.training.task import Batch, Metrics, compute_accuracy

MAX_SHIFT = 4


def compute_rotation_loss(logits: Tensor, weights: Tensor) -> Tensor:
    """Return Lc over 4N views in `rotate_by_quarter_turns` order, divided by 4N and not by Σw."""
    losses = F.cross_entropy(logits, make_rotation_labels(logits), reduction="none")
    return (weights * losses).mean()


class RotNet[S: schema.RotNetConfig](Method[S]):
    views_per_image = 4
    pu_weights: Tensor  # N×4

    def __init__(self, encoder: Encoder, settings: S, data: Dataset, head_width: int = 0) -> None:
        super().__init__(encoder, settings, data)
        self.head = nn.Linear(head_width or encoder.width, 4)
        self.register_buffer("pu_weights", torch.ones(len(data.pretraining), 4))

    def forward(self, batch: Batch) -> tuple[Tensor, Metrics]:
        views = self.build_rotated_views(to_float(batch.images))
        return self.classify_rotations(self.extract_features(views), batch)

    def build_rotated_views(self, images: Tensor) -> Tensor:
        return rotate_by_quarter_turns(apply_shift_and_flip(images, MAX_SHIFT, self.flip))

    def classify_rotations(self, features: Tensor, batch: Batch) -> tuple[Tensor, Metrics]:
        """Return Lc and the rotation accuracy. PU weights apply from `pu_start` on."""
        logits = self.head(features)
        weights = self.pu_weights[batch.index].T.flatten()
        weights = torch.where(batch.progress >= self.settings.pu_start, weights, 1.0)
        metrics = {"rotation_accuracy": compute_accuracy(logits, make_rotation_labels(logits))}
        return compute_rotation_loss(logits, weights), metrics

    def build_preview(self, images: Tensor) -> tuple[Tensor, list[str]]:
        captions = [f"{angle}°" for angle in range(0, 360, 90) for _ in images]
        return self.build_rotated_views(images), captions

    def prepare_for_training(self, training: TrainingConfig, context: TrainingContext) -> None:
        if self.settings.pu:
            weights, self.preparation_seconds = estimate_pu_weights(
                self.encoder.spec, self.samples, self.settings, training, context
            )
            self.pu_weights.copy_(weights)

    def save_artifacts(self, run_directory: Path) -> dict[str, Any]:
        if not self.settings.pu:
            return {}
        weights = self.pu_weights.cpu()
        save_pu_weights(weights, self.samples, run_directory)
        return {"pu_weight": round(float(weights[:, 1:].mean()), 4)}
