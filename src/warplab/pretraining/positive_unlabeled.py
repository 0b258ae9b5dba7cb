"""Positive-unlabeled (PU) weights (Feng et al., 2019): downweight rotations that look upright.

Two small rotation classifiers each train on half of the images and predict the other half, so no
image is scored by a network that could have memorized it.
"""

import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from warplab.core.config.method_specs import PU_EXAMPLES, PU_WEIGHTS
from warplab.core.config.methods import RotNetConfig
from warplab.core.config.schema import TrainingConfig
from warplab.core.progress import Progress
from warplab.data.samples import Samples
from warplab.models.factory import create_random_encoder
from warplab.models.spec import EncoderSpec
from warplab.models.transforms import sample_uniform, to_float
from warplab.models.transforms.geometry import (
    build_crop_matrix,
    make_rotation_labels,
    resample_images,
    rotate_by_quarter_turns,
)
from warplab.training import distributed
from warplab.training.loop import TrainingContext, fit
from warplab.training.task import Batch, Metrics, Task, compute_accuracy

BACKBONE, MAX_SIZE = "wrn-10-1", 32
CROP_SIDE, CROP_JITTER = 0.75, 0.125  # fractions of the image side
FOLD_COUNT = 2
MAX_EPOCHS = 20  # the small network has converged by then
EXAMPLE_COUNT = 12  # of the most ambiguous images, and of the least


def compute_pu_weights(upright_probabilities: Tensor, gamma: float) -> Tensor:
    """Return N×4 weights from N×4 out-of-fold probabilities s of being upright.

    Column 0 is the unrotated image. Elkan and Noto (2008) convert s to p = s / c, where c is the
    mean s of upright images. Without that, images with no canonical orientation would have s = 1/4
    and keep nearly all their weight.
    """
    weights = 1 - (upright_probabilities / upright_probabilities[:, 0].mean()).clamp(max=1) ** gamma
    weights[:, 0] = 1
    return weights


class RotationEstimator(Task):
    views_per_image = 4

    def __init__(self, spec: EncoderSpec, seed: int) -> None:
        super().__init__()
        self.encoder = create_random_encoder(
            replace(spec, backbone=BACKBONE, size=min(spec.size, MAX_SIZE)), seed
        )
        self.head = nn.Linear(self.encoder.width, 4)

    def get_memory_hint(self, section: str) -> str:
        return "free some memory, as no setting makes the PU estimator smaller"

    def compute_logits(self, images: Tensor) -> Tensor:
        # Crop the border: an artifact along one edge, as in EuroSAT's tiles, would reveal the
        # orientation.
        center = sample_uniform(images, 2) * (CROP_JITTER if self.training else 0)
        crop_matrix = build_crop_matrix(torch.full_like(center, CROP_SIDE), center, flip=False)
        x = self.encoder.resize_and_normalize(
            rotate_by_quarter_turns(resample_images(to_float(images), crop_matrix))
        )
        with self.autocast(x):
            logits: Tensor = self.head(self.encoder.backbone(x))
        return logits.float()

    def forward(self, batch: Batch) -> tuple[Tensor, Metrics]:
        logits = self.compute_logits(batch.images)
        rotation_labels = make_rotation_labels(logits)
        loss = F.cross_entropy(logits, rotation_labels)
        return loss, {"rotation_accuracy": compute_accuracy(logits, rotation_labels)}

    @torch.no_grad()
    def predict_upright(self, samples: Samples) -> Tensor:
        """Return N×4 probabilities that each rotation of each image is upright."""
        probabilities = torch.empty(len(samples), 4)
        with Progress("PU weights") as progress:
            for start in range(0, len(samples), self.encoder.batch_size // 4):
                rows = slice(start, start + self.encoder.batch_size // 4)
                logits = self.compute_logits(
                    torch.from_numpy(samples.get_images(rows)).to(self.encoder.device)
                )
                probabilities[rows] = logits.softmax(1)[:, 0].view(4, -1).T
                progress.update(min(1, rows.stop / len(samples)), rows.stop)
        return probabilities


def estimate_pu_weights(
    spec: EncoderSpec,
    samples: Samples,
    settings: RotNetConfig,
    pretraining: TrainingConfig,
    context: TrainingContext,
) -> tuple[Tensor, float]:
    """Return the N×4 weights, and the time that their estimation took in seconds."""
    if len(samples) < 2 * FOLD_COUNT:
        return torch.ones(len(samples), 4), 0.0
    minutes, effort = pretraining.minutes, settings.pu_effort
    training = TrainingConfig(
        epochs=min(MAX_EPOCHS, effort * float(pretraining.epochs)),
        minutes=minutes and minutes * effort / (1 + effort) / FOLD_COUNT,
        precision=pretraining.precision,
        compile=False,
        checkpoint_seconds=pretraining.checkpoint_seconds,
    )
    folds = np.random.default_rng(context.seed).permutation(len(samples)) % FOLD_COUNT
    upright_probabilities, seconds = torch.empty(len(samples), 4), 0.0
    for fold in range(FOLD_COUNT):
        estimator = RotationEstimator(spec, context.seed + fold)
        state_directory = (
            context.checkpoint_directory and context.checkpoint_directory / f"pu{fold}"
        )
        fold_context = TrainingContext(
            context.section, context.seed, context.device, state_directory, label="PU estimator"
        )
        train_samples = samples.select(np.flatnonzero(folds != fold))
        seconds += fit(estimator, train_samples, training, fold_context).seconds
        held_out_rows = np.flatnonzero(folds == fold)
        start_time = time.monotonic()
        upright_probabilities[torch.from_numpy(held_out_rows)] = estimator.predict_upright(
            samples.select(held_out_rows)
        )
        seconds += time.monotonic() - start_time
    return distributed.broadcast_from_rank_zero(
        (compute_pu_weights(upright_probabilities, settings.gamma), seconds)
    )


def save_pu_weights(weights: Tensor, samples: Samples, directory: Path) -> None:
    """Save the N×4 `weights`, and the most and least rotation-ambiguous images for the report."""
    np.save(directory / PU_WEIGHTS, weights.numpy())
    rotated_weights = weights[:, 1:].mean(1).numpy()
    order = np.argsort(rotated_weights, kind="stable")
    extreme_indices = np.stack([order[:EXAMPLE_COUNT], order[::-1][:EXAMPLE_COUNT]])
    images = np.stack([samples.get_images(indices) for indices in extreme_indices])
    np.savez(directory / PU_EXAMPLES, images=images, weights=rotated_weights[extreme_indices])
