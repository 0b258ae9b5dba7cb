"""Data for the report's embedding figures: nearest neighbors of sample images, and a 2D plot."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional as F

from warplab.data.dataset import Dataset
from warplab.evaluation.feature_extraction import extract_features
from warplab.models.encoder import Encoder

PROJECTION_IMAGES, QUERY_COUNT, NEIGHBOR_COUNT = 1500, 8, 8


def compute_embedding_views(encoder: Encoder, data: Dataset) -> dict[str, NDArray[Any]]:
    """Return neighbor images and PCA coordinates, with labels, at the encoder's output layer."""
    labeled = data.train.subsample_to(
        max(PROJECTION_IMAGES // 2, PROJECTION_IMAGES - len(data.unlabeled))
    )
    samples = labeled + data.unlabeled.take_by_hash(PROJECTION_IMAGES - len(labeled))
    layer = encoder.spec.layer
    features = extract_features(encoder, samples, [layer])[layer].cpu().nan_to_num()
    normalized = F.normalize(features - features.mean(0))
    queries = torch.from_numpy(np.random.default_rng(0).permutation(len(samples))[:QUERY_COUNT])
    # A similarity above 1 ranks each query first among its neighbors.
    similarity = (normalized[queries] @ normalized.T).scatter_(1, queries[:, None], 2.0)
    rows = similarity.topk(min(1 + NEIGHBOR_COUNT, len(samples))).indices.numpy()
    torch.manual_seed(0)
    axes = torch.pca_lowrank(normalized, q=min(8, *normalized.shape), niter=4)[2][:, :2]
    return {
        "neighbours": np.stack([samples.get_images(row) for row in rows]),
        "neighbour_labels": samples.labels[rows],
        "points": (normalized @ axes).numpy(),
        "point_labels": samples.labels,
    }
