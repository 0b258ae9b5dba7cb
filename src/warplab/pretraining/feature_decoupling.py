"""Rotation Feature Decoupling (Feng et al., 2019).

The first half of the feature, f1, predicts the rotation. The second, f2, is invariant to rotation
and discriminates instances.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from warplab.core.config import methods as schema
from warplab.data.dataset import Dataset
from warplab.evaluation.probes import predict_linear
from warplab.models.encoder import Encoder
from warplab.models.transforms import to_float
from warplab.models.transforms.geometry import make_rotation_labels, rotate_by_quarter_turns
from warplab.pretraining.memory_bank import (
    MemoryBank,
    compute_instance_loss,
    compute_sampled_instance_loss,
)
from warplab.pretraining.rotnet import RotNet
from warplab.pretraining.simclr import crop_views
from warplab.training.task import Batch, Metrics, compute_accuracy

BANK_WIDTH = 128


def compute_irrelevance_loss(f2: Tensor, distance: str) -> Tensor:
    """Return Lr for 4×N×D `f2`: the mean distance of each rotated copy from its image's mean."""
    offsets = f2 - f2.mean(0)
    return offsets.square().mean() if distance == "mse" else offsets.norm(dim=2).mean()


def build_hidden_layers(input_width: int, width: int) -> nn.Sequential:
    """Return two layers for training only, as AlexNet has before the paper's feature split."""
    layers = (
        layer
        for in_features in (input_width, width)
        for layer in (nn.Linear(in_features, width, bias=False), nn.BatchNorm1d(width), nn.ReLU())
    )
    return nn.Sequential(*layers) if width else nn.Sequential()


class Decoupling(RotNet[schema.DecouplingConfig]):
    def __init__(self, encoder: Encoder, settings: schema.DecouplingConfig, data: Dataset) -> None:
        width = settings.hidden or encoder.width
        f2_width = width // 2 if settings.split else width
        super().__init__(encoder, settings, data, head_width=width - f2_width or width)
        self.project = nn.Linear(f2_width, BANK_WIDTH)
        self.bank = MemoryBank(len(data.pretraining), BANK_WIDTH, settings.bank_momentum)
        # A probe for the rotation information in f2. No gradient flows from it into the encoder.
        # Its name is a key in stored checkpoints.
        self.spy = nn.Sequential(nn.BatchNorm1d(f2_width, affine=False), nn.Linear(f2_width, 4))
        self.neck = build_hidden_layers(encoder.width + self.grid_width, settings.hidden)

    def forward(self, batch: Batch) -> tuple[Tensor, Metrics]:
        settings = self.settings
        feature = self.extract_features(self.build_rotated_views(to_float(batch.images)))
        f1, f2 = feature.chunk(2, dim=1) if settings.split else (feature, feature)
        rotation_loss, f1_metrics = self.classify_rotations(f1, batch)
        copies = f2.unflatten(0, (4, -1))
        irrelevance_loss = compute_irrelevance_loss(copies, settings.distance)
        instances = F.normalize(self.project(copies.mean(0)))
        instance_loss = self._compute_instance_loss(instances, batch.index)
        loss = (
            settings.lambda_c * rotation_loss
            + settings.lambda_r * irrelevance_loss
            + self._get_instance_weight() * instance_loss
        )
        self.pending_bank_update = (instances.detach(), batch.index)

        probe_logits, rotation_labels = self.spy(f2.detach()), make_rotation_labels(f2)
        return loss + F.cross_entropy(probe_logits, rotation_labels), {
            "loss": loss,
            "loss_c": rotation_loss,
            "loss_r": irrelevance_loss,
            "loss_n": instance_loss,
            "f2_spread": copies.detach().mean(0).std(0).mean(),
            "rotation_accuracy_f1": f1_metrics["rotation_accuracy"],
            "rotation_accuracy_f2": compute_accuracy(probe_logits, rotation_labels),
        }

    def extract_features(self, views: Tensor) -> Tensor:
        if not self.settings.hidden:
            return super().extract_features(views)
        hidden_features: Tensor = self.neck(torch.cat(self.extract_features_and_grid(views), 1))
        return hidden_features

    def build_rotated_views(self, images: Tensor) -> Tensor:
        settings = self.settings
        if settings.min_area == 1 and not (settings.colour or settings.grey):
            return super().build_rotated_views(images)
        views, _ = crop_views(
            images.repeat(4, 1, 1, 1), (settings.min_area, 1.0), 0, self.flip, settings
        )
        return torch.cat([chunk.rot90(turns, (2, 3)) for turns, chunk in enumerate(views.chunk(4))])

    def compute_diagnostics(self, images: Tensor) -> dict[str, Any]:
        """Return the held-out accuracy of a linear rotation probe on f1 and on f2, in percent."""
        images = images.unique(dim=0)
        if len(images) < 2:
            return {}
        image_subsets = [rotate_by_quarter_turns(images[offset::2]) for offset in (0, 1)]
        batch_size = self.encoder.batch_size
        train_halves, test_halves = (
            torch.cat([*map(self.extract_features, views.split(batch_size))]).chunk(2, dim=1)
            for views in image_subsets
        )
        correct_masks = (
            predict_linear(train_half, make_rotation_labels(train_half), test_half)
            == make_rotation_labels(test_half)
            for train_half, test_half in zip(train_halves, test_halves, strict=True)
        )
        accuracies = (
            round(100 * float(is_correct.float().mean()), 1) for is_correct in correct_masks
        )
        return {"rotation_probe": dict(zip(("f1", "f2"), accuracies, strict=True))}

    def get_memory_hint(self, section: str) -> str:
        setting_name = (
            "exact_up_to" if len(self.bank.vectors) <= self.settings.exact_up_to else "negatives"
        )
        return f"{super().get_memory_hint(section)}, or lower methods.decoupling.{setting_name}"

    def on_step_end(self) -> None:
        self.bank.update(*self.pending_bank_update)

    def _get_instance_weight(self) -> Tensor | float:
        """Return lambda_n with warmup: the initially random bank would dominate the total loss."""
        if not (warmup := self.settings.bank_warmup):
            return self.settings.lambda_n
        return self.settings.lambda_n * (self.bank.passes / warmup).clamp(max=1).square()

    def _compute_instance_loss(self, instances: Tensor, index: Tensor) -> Tensor:
        bank, settings = self.bank.vectors, self.settings
        if len(bank) <= settings.exact_up_to:
            return compute_instance_loss(instances, index, bank, settings.tau)
        negatives = torch.randint(len(bank), (settings.negatives,), device=bank.device)
        return compute_sampled_instance_loss(instances, index, bank, settings.tau, negatives)
