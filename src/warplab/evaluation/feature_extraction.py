"""Extract pooled features of whole splits."""

from collections.abc import Callable, Collection, Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from warplab.core.hashing import hash_json
from warplab.core.progress import Progress
from warplab.data.samples import Indices, Samples
from warplab.evaluation.cache import (
    Arrays,
    FeatureCache,
    get_cached_arrays,
    hash_images,
    hash_network,
)
from warplab.models.backbones.base import EMBEDDING, PIXELS
from warplab.models.encoder import Encoder
from warplab.models.ensemble import EnsembleBackbone
from warplab.models.inference import Precision, iter_image_batches, run_inference
from warplab.models.patch_pooling import normalize_patches
from warplab.models.transforms import to_float
from warplab.training.device import choose_precision

BATCH_NORM_IMAGES, PATCH_POOLING_IMAGES = 2048, 64
LARGE_WEIGHTS, IMAGES_PER_FILE = 5_000_000, 512
MAX_UNLABELED_COUNT, MAX_UNLABELED_PIXELS = 10_000, 4000 * 224**2
Features = dict[str, Tensor]  # layer: N×D


def count_weights(encoder: Encoder) -> int:
    return sum(weight.numel() for weight in encoder.parameters())


def is_large(encoder: Encoder) -> bool:
    """Return whether `encoder` has enough parameters for its features to be cached on disk."""
    return count_weights(encoder) > LARGE_WEIGHTS


def get_max_unlabeled_count(encoder: Encoder) -> int:
    """Return the default limit on unlabeled training images. More cost time and gain little."""
    return min(MAX_UNLABELED_COUNT, MAX_UNLABELED_PIXELS // encoder.spec.pixel_count)


def extract_features(encoder: Encoder, samples: Samples, layers: Collection[str]) -> Features:
    """Return N×D features by layer, on the encoder's device and in its fastest precision.

    It takes at most one forward pass, and caches the features of a large encoder on disk.
    """
    network_layers = [layer for layer in layers if layer != PIXELS]
    if not (
        network_layers and is_large(encoder) and set(network_layers) <= set(encoder.main_layers)
    ):
        return compute_features(encoder.copy_for_inference(), samples, layers)
    pixels = extract_features(encoder, samples, [PIXELS]) if PIXELS in layers else {}
    if isinstance(backbone := encoder.backbone, EnsembleBackbone) and len(samples):
        features_by_member = [
            extract_features(member, samples, member.output_layers) for member in backbone.members
        ]
        return pixels | {EMBEDDING: backbone.concatenate_features(features_by_member)}
    return pixels | _extract_cached_features(
        encoder, samples, [layer for layer in encoder.layers if layer in network_layers]
    )


def compute_features(
    encoder: Encoder,
    samples: Samples,
    layers: Collection[str],
    after_batch: Callable[[int], None] = lambda done_count: None,
) -> Features:
    """Return uncached features by layer. `encoder` comes from `copy_for_inference`."""
    features: Features = {}
    start = 0
    for batch in _iter_feature_batches(encoder, samples, layers, encoder.batch_size):
        end = min(start + encoder.batch_size, len(samples))
        for layer, values in batch.items():
            if layer not in features:
                features[layer] = torch.empty(len(samples), values.shape[1], device=values.device)
            features[layer][start:end] = values
        after_batch(end)
        start = end
    return {layer: features[layer] for layer in (PIXELS, *encoder.layers) if layer in features}


def _iter_feature_batches(
    encoder: Encoder, samples: Samples, layers: Collection[str], batch_size: int
) -> Iterator[Features]:
    """Yield each batch's features, computed in the fastest precision of the encoder's device."""
    has_bfloat16 = choose_precision(encoder.device) == torch.bfloat16
    return run_inference(
        partial(encoder.extract_features, layers=layers),
        samples,
        batch_size=batch_size,
        device=encoder.device,
        precision=Precision.BFLOAT16 if has_bfloat16 else Precision.FLOAT32,
    )


def _extract_cached_features(encoder: Encoder, samples: Samples, layers: list[str]) -> Features:
    if not len(samples):
        return {}
    cache, features = FeatureCache(encoder, choose_precision(encoder.device)), Features()
    chunks = iter_image_batches(samples, IMAGES_PER_FILE, torch.device("cpu"))
    keys = np.concatenate([hash_images(chunk.numpy()) for chunk in chunks])
    is_missing = np.ones(len(keys), bool)

    def store_features(rows: Indices, arrays: Arrays) -> None:
        for layer in layers:
            if layer not in features:
                features[layer] = torch.empty(len(keys), arrays[layer].shape[1])
            features[layer][rows] = torch.from_numpy(arrays[layer])
        is_missing[rows] = False

    for cached_rows, cached_arrays in cache.read(keys, layers):
        store_features(cached_rows, cached_arrays)
    if len(missing_rows := np.flatnonzero(is_missing)):
        inference_encoder = encoder.copy_for_inference()
        with Progress("features") as progress:

            def report_progress(chunk_done_count: int) -> None:
                done_count = len(missing_rows) - int(is_missing.sum()) + chunk_done_count
                progress.update(done_count / len(missing_rows), done_count)

            for rows in np.split(
                missing_rows, range(IMAGES_PER_FILE, len(missing_rows), IMAGES_PER_FILE)
            ):
                computed = compute_features(
                    inference_encoder, samples.select(rows), encoder.main_layers, report_progress
                )
                arrays = {layer: values.cpu().numpy() for layer, values in computed.items()}
                cache.write(keys[rows], arrays)
                store_features(rows, arrays)
    return {layer: values.to(encoder.device) for layer, values in features.items()}


def fit_patch_pooling(encoder: Encoder, samples: Samples) -> None:
    """Fit `encoder`'s patch pooling, if it has one, to a few of `samples`. The result is cached."""
    if not (pooling := encoder.patch_pooling) or not (block := encoder.spec.patch_block):
        return
    images = samples.take_by_hash(PATCH_POOLING_IMAGES).get_images()

    def compute_state() -> Arrays:
        model = encoder.copy_for_inference()

        def extract_patches(batch: Tensor) -> Tensor:
            x = model.resize_and_normalize(to_float(batch))
            return normalize_patches(model.backbone.compute_feature_maps(x, [block])[block])

        batches = run_inference(
            extract_patches, images, batch_size=model.batch_size, device=model.device
        )
        pooling.fit(torch.cat(list(batches)).flatten(0, 1))
        return {name: value.cpu().numpy() for name, value in pooling.state_dict().items()}

    key = hash_json([hash_network(encoder, torch.float32), block, hash_images(images).tolist()])
    state = get_cached_arrays(key, compute_state)
    pooling.load_state_dict({name: torch.from_numpy(value) for name, value in state.items()})


def enable_batch_statistics(network: nn.Module) -> list[_BatchNorm]:
    """Put BatchNorm in training mode, without dropout or stochastic depth. Return those layers."""
    for module in network.train().modules():
        module.training = module.training and isinstance(module, _BatchNorm)
    return [
        module for module in network.modules() if isinstance(module, _BatchNorm) and module.training
    ]


def update_batch_norm_stats(encoder: Encoder, samples: Samples) -> None:
    """Recompute the BatchNorm statistics on unaugmented images, which is what inference sees."""
    subset = samples.select(np.random.default_rng(0).permutation(len(samples))[:BATCH_NORM_IMAGES])
    if not (batch_norms := enable_batch_statistics(encoder)):
        encoder.eval()
        return
    momenta = [batch_norm.momentum for batch_norm in batch_norms]
    for batch_norm in batch_norms:
        batch_norm.reset_running_stats()
        batch_norm.momentum = None  # a cumulative average over the batches
    batch_size = min(encoder.batch_size, len(subset))
    full_batches = subset.select(slice(len(subset) // batch_size * batch_size))
    for _ in _iter_feature_batches(encoder, full_batches, [EMBEDDING], batch_size):
        pass  # each forward pass updates the statistics
    encoder.eval()
    for batch_norm, momentum in zip(batch_norms, momenta, strict=True):
        batch_norm.momentum = momentum
