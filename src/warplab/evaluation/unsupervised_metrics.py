"""Feature quality metrics that need no labels."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from warplab.data.dataset import Dataset
from warplab.data.samples import Samples
from warplab.evaluation.feature_extraction import extract_features
from warplab.models.encoder import Encoder
from warplab.models.inference import iter_image_batches
from warplab.models.transforms import to_float
from warplab.models.transforms.geometry import resample_images, sample_crop_matrix

MAX_IMAGE_COUNT = 2048
COLLAPSE_THRESHOLD = 1e-3  # standard deviation across images, relative to the mean absolute feature
CROP_AREAS = (0.3, 0.8)


def compute_rankme(features: Tensor) -> float:
    """Return RankMe (Garrido et al., 2023), the effective rank of the N×D `features`."""
    return _compute_effective_rank(torch.linalg.svdvals(features.cpu()))


def _compute_effective_rank(spectrum: Tensor) -> float:
    probabilities = spectrum / spectrum.sum().clamp(min=1e-12)
    return round(float(torch.special.entr(probabilities).sum().exp()), 2)


def is_collapsed(encoder: Encoder, data: Dataset) -> bool:
    """Return whether the output embeddings are not finite, or nearly equal for all images."""
    layer = encoder.spec.layer
    features = extract_features(encoder, data.pretraining.take_by_hash(256), [layer])[layer]
    return not features.std(0, correction=0).mean() > COLLAPSE_THRESHOLD * features.abs().mean()


@dataclass(frozen=True)
class LayerFeatures:
    """The input of an unsupervised metric: a layer's N×D features, extracted lazily."""

    encoder: Encoder
    samples: Samples
    layer: str

    @cached_property
    def uncropped(self) -> Tensor:
        return self._extract_features(self.samples)

    @cached_property
    def crops(self) -> tuple[Tensor, Tensor]:
        """Features of two crops per image. Crops are fixed, so all encoders get the same task."""
        first, second = (_crop_samples(self.samples, self.encoder, seed) for seed in (0, 1))
        return self._extract_features(first), self._extract_features(second)

    def _extract_features(self, samples: Samples) -> Tensor:
        return extract_features(self.encoder, samples, [self.layer])[self.layer]


def compute_lidar(views: LayerFeatures) -> float:
    """Return LiDAR (Thilak et al., 2024), the effective rank of an LDA with one class per image.

    Of the metrics in benchmarks/tuning.py, it is the one that ranked trials on both datasets.
    """
    crops = torch.stack(views.crops).cpu().double()
    between_covariance = crops.mean(0).T.cov()
    within_covariance = (crops - crops.mean(0)).flatten(0, 1).T.cov()
    ridge = (1e-2 * within_covariance.diagonal().mean() + 1e-12) * torch.eye(len(within_covariance))
    whitening = torch.linalg.cholesky(within_covariance + ridge).inverse()
    return _compute_effective_rank(
        torch.linalg.eigvalsh(whitening @ between_covariance @ whitening.T).clamp(min=0)
    )


def compute_unsupervised_scores(
    encoder: Encoder, data: Dataset, layers: Collection[str]
) -> dict[str, float]:
    """Return each layer's LiDAR, which ranks trials when there are no labels."""
    samples = data.pretraining.subsample_to(MAX_IMAGE_COUNT)
    return {layer: compute_lidar(LayerFeatures(encoder, samples, layer)) for layer in layers}


def _crop_samples(samples: Samples, encoder: Encoder, seed: int) -> Samples:
    with torch.random.fork_rng(devices=[]):  # the CPU generator is reproducible across machines
        torch.default_generator.manual_seed(seed)
        crop_matrices = sample_crop_matrix(torch.empty(len(samples)), *CROP_AREAS, flip=False)
    batch_size, crops = encoder.batch_size, []
    for images, batch_matrices in zip(
        iter_image_batches(samples, batch_size, encoder.device),
        crop_matrices.split(batch_size),
        strict=True,
    ):
        views = resample_images(
            to_float(images), batch_matrices.to(encoder.device), padding="border"
        )
        crops.append((255 * views).round().byte().permute(0, 2, 3, 1).cpu())
    return Samples((torch.cat(crops).numpy(),), np.arange(len(samples)), samples.labels)
