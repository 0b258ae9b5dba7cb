"""Clusters of near-duplicates, on synthetic features."""

import numpy as np
import pytest
import torch

from warplab.data.samples import NO_LABEL
from warplab.evaluation import similarity

DIMENSION = 64


def generate_clips(sizes, rng):
    clips = np.repeat(np.arange(len(sizes)), sizes)
    centers = rng.normal(size=(len(sizes), DIMENSION))
    return centers[clips] + 0.2 * rng.normal(size=(len(clips), DIMENSION)), clips


def compute_clusters(features, labels, units=None):
    units = np.arange(len(labels)) if units is None else units
    return similarity.cluster_near_duplicates(torch.from_numpy(features).float(), labels, units)


def assert_same_partition(actual, expected):
    assert len(set(zip(actual, expected, strict=True))) == len(set(actual)) == len(set(expected))


@pytest.mark.parametrize(
    "sizes", [[5] * 20, [1, 1, 2, 2, 9, 9] * 5, [40, 30, 20, 35, 8, 30]], ids=str
)
@pytest.mark.parametrize("scale", [1e-3, 1e3])
def test_clips_are_clustered_at_any_feature_scale(sizes, scale):
    features, clips = generate_clips(sizes, np.random.default_rng(0))
    assert_same_partition(compute_clusters(scale * features, clips % 2), clips)


def test_clips_are_clustered_across_tree_leaves(monkeypatch):
    monkeypatch.setattr(similarity, "LEAF_SIZE", 64)
    features, clips = generate_clips([5] * 100, np.random.default_rng(0))
    assert_same_partition(compute_clusters(features, clips % 4), clips)


def test_tight_classes_with_wrong_labels_are_not_merged():
    features, labels = generate_clips([100, 100, 10], np.random.default_rng(0))
    labels[:3] = 1
    clusters = compute_clusters(features, labels)
    assert len(set(clusters[3:])) == len(labels) - 3


def test_links_do_not_chain_through_a_dense_class():
    rng, labels = np.random.default_rng(0), np.arange(1000) % 2
    features = rng.uniform(size=(1000, 3)) + 3 * labels[:, None]
    sizes = np.bincount(compute_clusters(features, labels))
    assert len(sizes) > 200 and sizes.max() < 100


def test_unlabeled_frames_link_distant_labeled_frames():
    rng = np.random.default_rng(0)
    starts, ends = rng.normal(size=(2, 12, 1, DIMENSION))
    frames = starts + np.linspace(0, 1, 10)[:, None] * (ends - starts)
    labels = np.full((12, 10), NO_LABEL)
    labels[:, [0, -1]] = np.arange(12)[:, None] % 2
    is_labeled = labels != NO_LABEL
    assert len(set(compute_clusters(frames[is_labeled], labels[is_labeled]))) == 24
    clusters = compute_clusters(frames.reshape(-1, DIMENSION), labels.ravel())
    assert_same_partition(clusters, np.arange(12).repeat(10))


@pytest.mark.parametrize("value", [0.0, np.nan])
def test_degenerate_features_keep_input_units(value):
    units = np.arange(20) // 2
    clusters = compute_clusters(np.full((20, DIMENSION), value), units % 2, units)
    assert_same_partition(clusters, units)


def test_ungrouped_rows_join_their_nearest_group_without_linking_groups():
    features = torch.tensor([0.0, 1, 2, 4, 5, 6, 20, 21])[:, None]
    clusters, is_grouped = np.array([0] * 6 + [1] * 2), np.isin(np.arange(8), [0, 5, 6])
    separated = similarity.separate_groups(features, clusters, np.arange(8), is_grouped)
    assert_same_partition(separated, [0, 0, 0, 1, 1, 1, 2, 2])
