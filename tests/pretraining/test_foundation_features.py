"""A foundation model's features: their cache, and the neighbor search that `adapt` uses."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import warplab
from warplab.evaluation import cache, feature_extraction
from warplab.evaluation.nearest_neighbors import find_nearest_neighbors
from warplab.experiments.jobs.factory import create_method
from warplab.models.encoder import Encoder


@pytest.fixture
def image_counts(monkeypatch, tmp_path):
    """Treat every network as large; return a list of the image count of each forward pass."""
    counts, original = [], Encoder.extract_features

    def record_image_count(self, images, layers):
        image_count = int(images.flatten(1).any(1).sum())  # latency is measured on a blank image
        counts.append(image_count if list(layers) != ["pixels"] else 0)
        return original(self, images, layers)

    monkeypatch.setattr(Encoder, "extract_features", record_image_count)
    monkeypatch.setattr(feature_extraction, "LARGE_WEIGHTS", 0)
    monkeypatch.setenv("WARPLAB_CACHE", str(tmp_path / "cache"))
    return counts


def test_nearest_neighbors_use_cosine_similarity_and_exclude_self(monkeypatch):
    monkeypatch.setattr("warplab.evaluation.nearest_neighbors.MAX_BLOCK_ELEMENTS", 100)
    x = np.random.default_rng(0).normal(5, 1, (30, 8))
    normalized = (x - x.mean(0)) / np.linalg.norm(x - x.mean(0), axis=1, keepdims=True)
    expected = np.argsort(-normalized @ normalized.T)[:, 1:4]
    np.testing.assert_array_equal(
        find_nearest_neighbors(torch.from_numpy(x).float(), 3)[1], expected
    )


def test_large_encoder_embeds_images_only_once(shapes, make_method_config, image_counts):
    config = make_method_config(
        "frozen", {"transfer": {"mode": "auto", "control": False, "labels_per_class": 4}}
    )
    warplab.pretrain(shapes.folder, "frozen", config)
    warplab.transfer("frozen", shapes.folder, "first", config)
    assert sum(image_counts) == 120
    warplab.transfer(
        "frozen",
        shapes.folder,
        "second",
        make_method_config("frozen", {"transfer": config.transfer.model_dump(), "seed": 1}),
    )
    assert sum(image_counts) == 120


def test_feature_cache_ignores_stale_and_corrupt_entries(
    shapes, make_method_config, image_counts, monkeypatch
):
    encoder, subset = (
        create_method(make_method_config("frozen"), shapes).encoder,
        shapes.train.select(slice(9)),
    )

    def embed_samples(samples):
        return feature_extraction.extract_features(encoder, samples, ["embedding"])["embedding"]

    first = embed_samples(subset)
    assert torch.equal(
        embed_samples(shapes.val + subset.select(slice(None, None, -1)))[-9:], first.flip(0)
    )
    for path in Path("cache/features").iterdir():
        path.write_bytes(path.read_bytes()[:999])
    assert torch.equal(embed_samples(subset), first)
    encoder.spec = replace(encoder.spec, size=48)
    assert not torch.equal(resized_features := embed_samples(subset), first)
    next(encoder.parameters()).data += torch.linspace(0, 1, encoder.width)
    monkeypatch.setattr(cache, "MAX_CACHE_BYTES", 0)
    assert not torch.equal(embed_samples(subset), resized_features) and not any(
        Path("cache/features").iterdir()
    )


def test_progress_updates_within_a_feature_cache_file(
    shapes, pretrained, image_counts, monkeypatch
):
    fractions = []
    monkeypatch.setattr(feature_extraction, "IMAGES_PER_FILE", 32)
    monkeypatch.setattr(Encoder, "batch_size", 16)
    monkeypatch.setattr(
        feature_extraction.Progress, "update", lambda _, fraction, count: fractions.append(fraction)
    )
    feature_extraction.extract_features(
        warplab.load(pretrained.folder), shapes.train.take_by_hash(64), ["embedding"]
    )
    assert fractions == [0.25, 0.5, 0.75, 1]
