"""The cache of features and scores: its key, corrupt entries and killed writers."""

import io
import threading
from dataclasses import replace

import numpy as np
import pytest
import timm
import torch

from warplab.core import atomic_io
from warplab.evaluation import cache
from warplab.evaluation.accumulator import PredictionAccumulator
from warplab.models.encoder import Encoder
from warplab.models.factory import build_encoder_spec, create_random_encoder

KEYS = np.arange(3, dtype=np.uint64)
# Larger than zipfile's read-ahead, so that a partial read skips the CRC.
FEATURES = np.random.default_rng(0).normal(size=(3, 900)).astype(np.float32)


@pytest.fixture(autouse=True)
def cache_directory(monkeypatch, tmp_path):
    monkeypatch.setenv("WARPLAB_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache/features"


@pytest.fixture
def encoder(shapes):
    return create_random_encoder(build_encoder_spec(shapes, "timm/test_vit", 32), seed=0)


@pytest.fixture
def feature_cache(encoder):
    return cache.FeatureCache(encoder, torch.float32)


def generate_corruptions(content):
    """Yield truncations, a valid archive of wrong shapes, and bit flips in headers and data."""
    yield from (content[:length] for length in (0, 3, len(content) // 2, len(content) - 1))
    arrays = np.load(io.BytesIO(content))
    resized = {name: array[..., :2] if array.ndim > 1 else array for name, array in arrays.items()}
    np.savez(buffer := io.BytesIO(), **resized)
    yield buffer.getvalue()
    for index in [*range(450), *range(450, len(content), 499), *range(-150, 0)]:
        corrupt = bytearray(content)
        corrupt[index] ^= 1 << index % 8
        yield bytes(corrupt)


@pytest.mark.parametrize("library", [timm, torch], ids=["timm", "torch"])
def test_key_depends_on_library_version(encoder, library, monkeypatch):
    original_key = cache.hash_network(encoder, torch.float32)
    monkeypatch.setattr(library, "__version__", "99.0")
    assert cache.hash_network(encoder, torch.float32) != original_key


def test_key_depends_on_spec_except_for_head_layer_and_preprocessing(encoder):
    def compute_key(**changes):
        variant = Encoder(replace(encoder.spec, **changes), encoder.backbone)
        return cache.hash_network(variant, torch.float32)

    preprocessing = replace(encoder.spec.preprocessing, size=20)
    key = compute_key()
    assert compute_key(layer="block1", classes=["a", "b"], preprocessing=preprocessing) == key
    assert compute_key(small_stem=not encoder.spec.small_stem) != key
    assert compute_key(mean=[1.0, 2.0, 3.0]) != key


def test_corrupt_features_are_deleted_and_never_returned(feature_cache, cache_directory):
    feature_cache.write(KEYS, {"embedding": FEATURES})
    (path,) = cache_directory.iterdir()
    ((_, arrays),) = feature_cache.read(KEYS, ["embedding"])
    np.testing.assert_array_equal(arrays["embedding"], FEATURES)
    content = path.read_bytes()
    for corrupt in [content.replace(b"(3, 900)", b"(3, 100)"), *generate_corruptions(content)]:
        path.write_bytes(corrupt)
        assert list(feature_cache.read(KEYS, ["embedding"])) == []
        assert not path.exists()


def test_corrupt_scores_are_recomputed(cache_directory):
    calls = []

    def compute_scores():
        calls.append(1)
        accumulator = PredictionAccumulator({})
        accumulator.values = {"val": {"knn": {"embedding": 50.0}}}
        accumulator.predictions["val", "knn", "embedding"] = [np.arange(900)]
        return accumulator

    cache.get_cached_scores("key", compute_scores)
    (path,) = cache_directory.iterdir()
    corruptions = list(generate_corruptions(path.read_bytes()))
    for corrupt in corruptions[:5] + corruptions[5::7]:
        calls.clear()
        path.write_bytes(corrupt)
        for _ in range(2):
            accumulator = cache.get_cached_scores("key", compute_scores)
            np.testing.assert_array_equal(
                accumulator.predictions["val", "knn", "embedding"], [range(900)]
            )
        assert len(calls) == 1
        (path,) = cache_directory.iterdir()


def test_entry_without_requested_layer_is_kept(feature_cache):
    feature_cache.write(KEYS, {"embedding": FEATURES})
    assert list(feature_cache.read(KEYS, ["block1"])) == []
    assert len(list(feature_cache.read(KEYS, ["embedding"]))) == 1


def test_write_removes_temporary_file_of_killed_writer(feature_cache, cache_directory):
    cache_directory.mkdir(parents=True)
    (orphan := cache_directory / ".0123-4567.npz.tmp").write_bytes(b"PK")
    feature_cache.write(KEYS, {"embedding": FEATURES})
    assert not orphan.exists()


def test_write_keeps_temporary_file_of_live_writer(feature_cache, monkeypatch):
    paused, resumed = threading.Event(), threading.Event()

    def pause_first_writer(path):
        if not paused.is_set():
            paused.set()
            resumed.wait(30)

    monkeypatch.setattr(atomic_io, "sync_file", pause_first_writer)
    monkeypatch.setattr(cache, "LOCK_TIMEOUT_SECONDS", 0.1)
    writer = threading.Thread(target=feature_cache.write, args=(KEYS, {"embedding": FEATURES}))
    writer.start()
    assert paused.wait(30)
    feature_cache.write(KEYS + 10, {"embedding": FEATURES})
    resumed.set()
    writer.join()
    assert len(list(feature_cache.read(KEYS, ["embedding"]))) == 1


def test_entry_larger_than_the_cache_evicts_no_other_entry(cache_directory, monkeypatch):
    monkeypatch.setattr(cache, "MAX_CACHE_BYTES", 2 * FEATURES.nbytes)
    cache._write_entry("small", {"features": FEATURES})
    cache._write_entry("large", {"features": np.tile(FEATURES, 3)})
    assert [path.name.split("-")[0] for path in cache_directory.iterdir()] == ["small"]
