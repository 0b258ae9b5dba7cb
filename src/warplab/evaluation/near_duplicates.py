"""Merge the units of near-identical images: video frames, bursts and augmented copies.

A unit is a set of statistically dependent images. Cross-validation folds, the exclusion of leaked
`val` and `test` images, and confidence intervals all treat it as one sample.
"""

from copy import copy
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from warplab.core.config.data import SPLITS
from warplab.data.dataset import Dataset
from warplab.data.duplicates import has_explicit_group
from warplab.data.samples import NO_LABEL, Samples
from warplab.data.split_metadata import SplitMetadata
from warplab.evaluation.descriptors import compute_descriptors, half_whiten
from warplab.evaluation.feature_extraction import extract_features
from warplab.evaluation.similarity import (
    cluster_near_duplicates,
    normalize_features,
    separate_groups,
)
from warplab.models.backbones.base import EMBEDDING
from warplab.models.encoder import Encoder
from warplab.models.factory import resize_dataset_for_encoder

# If more of a held-out split leaks, the rest is small and mostly frames that were missed.
MAX_LEAKED_SHARE = 0.5

Units = NDArray[np.uint64]


def merge_near_duplicates(
    data: Dataset,
    encoder: Encoder | None = None,
    unlabeled_count: int = 0,
    merge_unlabeled: bool = False,
) -> Dataset:
    """Return `data` with one unit for each cluster, and without held-out splits that mostly leak.

    Images are compared by their descriptors, and by the embeddings of `encoder` if there is one.
    The first `unlabeled_count` unlabeled images can link labeled ones, and keep their own units.
    With `merge_unlabeled` they take their cluster's unit, and `train` and `val` keep theirs.
    Two units that each have an explicit group are never merged, not even through other images.
    A benchmark is returned as it is, unless `data.near_duplicates` is true.
    """
    is_enabled = data.info.near_duplicates
    if is_enabled is None:
        is_enabled = not data.info.benchmark
    if not is_enabled or len(data.train) < 2:
        return data
    samples = _select_compared_images(data, unlabeled_count)
    old_units, test_start = samples.get_units(), len(samples) - len(data.test)
    rows = np.arange(len(samples))
    is_included = merge_unlabeled | (samples.labels != NO_LABEL) | (rows >= test_start)
    is_grouped = has_explicit_group(samples.get_identifiers())
    if is_grouped[is_included].all():
        return data
    descriptors, embeddings = compute_descriptors(samples), list[Tensor]()
    if encoder:
        resized = _select_compared_images(
            resize_dataset_for_encoder(encoder, data), unlabeled_count
        )
        embeddings.append(extract_features(encoder, resized, [EMBEDDING])[EMBEDDING])

    # Test images must not change the folds or `val`, so they only join in a second pass.
    units = old_units.copy()
    for start, end in [(0, test_start), (test_start, len(samples))]:
        if start == end:
            continue
        features = join_features(descriptors[:end], *(embedding[:end] for embedding in embeddings))
        clusters = cluster_near_duplicates(features, samples.labels[:end], old_units[:end])
        clusters = separate_groups(features, clusters, units[:end], is_grouped[:end])
        # A cluster takes the unit of its first included row, which is from train if any is.
        included = np.flatnonzero(is_included[:end])
        _, first, inverse = np.unique(clusters[included], return_index=True, return_inverse=True)
        is_fixed = (rows < start) | (merge_unlabeled & (samples.labels != NO_LABEL))
        is_free = ~np.isin(units[included], units[is_fixed & is_included])
        targets = units[included[first[inverse]]]
        units = _map_units(units, units[included[is_free]], targets[is_free])
    if np.array_equal(units, old_units):
        return data
    return _drop_leaked_splits(_rename_units(data, old_units, units), data)


def merge_without_test(data: Dataset) -> Dataset:
    """Empty `test` and merge by descriptors, for pretraining and tuning, which never read it."""
    return merge_near_duplicates(replace(data, test=data.test.select(slice(0))))


def join_features(descriptors: Tensor, *embeddings: Tensor) -> Tensor:
    """Concatenate `descriptors` and `embeddings`, each scaled to the same total variance."""
    return torch.cat([normalize_features(x) for x in (half_whiten(descriptors), *embeddings)], 1)


def _select_compared_images(data: Dataset, unlabeled_count: int) -> Samples:
    """Return `train`, `val`, `unlabeled_count` unlabeled images, and `test` without its labels."""
    train, val, test = (part.take_by_hash(len(part)) for part in (data.train, data.val, data.test))
    return train + val + data.unlabeled.take_by_hash(unlabeled_count) + test.drop_labels()


def _map_units(units: Units, old_units: Units, new_units: Units) -> Units:
    mapped, order, is_mapped = units.copy(), np.argsort(old_units), np.isin(units, old_units)
    mapped[is_mapped] = new_units[order[np.searchsorted(old_units, units[is_mapped], sorter=order)]]
    return mapped


def _rename_units(data: Dataset, old_units: Units, new_units: Units) -> Dataset:
    renamed: dict[SplitMetadata, SplitMetadata] = {}
    parts: dict[str, Any] = {split: getattr(data, split) for split in SPLITS}
    for metadata in {metadata for part in parts.values() for metadata in part.split_metadata}:
        identifiers = np.array(metadata.identities)
        identifiers["unit"] = _map_units(identifiers["unit"], old_units, new_units)
        renamed[metadata] = copy(metadata)
        renamed[metadata].identities = identifiers
    for split, part in parts.items():
        parts[split] = replace(
            part, split_metadata=tuple(renamed[metadata] for metadata in part.split_metadata)
        )
    return replace(data, **parts)


def _drop_leaked_splits(merged: Dataset, original: Dataset) -> Dataset:
    """Empty each held-out split that mostly leaks, so that cross-validation replaces it."""
    caveats, emptied = list(original.caveats), dict[str, Any]()
    for split, part in merged.held_out.items():
        was_leaked = np.isin(original.held_out[split].get_units(), original.train.get_units())
        is_leaked = np.isin(part.get_units(), merged.train.get_units())
        if is_leaked.mean() > MAX_LEAKED_SHARE and (is_leaked & ~was_leaked).any():
            emptied[split] = part.select(slice(0))
            caveats.append(
                f"The {split} split is not used: {is_leaked.sum():,} of its {len(part):,} images "
                "have near-duplicates in train. If they are independent images, set "
                "data.near_duplicates=false; otherwise give each video or series a group."
            )
    return replace(merged, caveats=tuple(caveats), **emptied)
