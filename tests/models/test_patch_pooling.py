"""Pooling of the mean patch and of the novel patches."""

import torch
from torch.nn import functional as F

from warplab.models.patch_pooling import NOVEL_PATCHES, PATCH_MEAN, PatchPooling, normalize_patches


def test_one_anomalous_patch_dominates_the_novel_features_but_not_the_mean():
    torch.manual_seed(0)
    common_patterns, anomaly = torch.randn(8, 64), torch.randn(64)
    maps = (torch.randn(20, 8, 8, 8) @ common_patterns).permute(0, 3, 1, 2).contiguous()
    maps += 0.1 * torch.randn_like(maps)
    maps[0, :, 3, 5] = anomaly
    pooling = PatchPooling(64)
    pooling.fit(normalize_patches(maps[1:]).flatten(0, 1))
    features = pooling(maps)
    assert F.cosine_similarity(features[NOVEL_PATCHES][0], anomaly, 0) > 0.95
    assert F.cosine_similarity(features[PATCH_MEAN][0], anomaly, 0) < 0.5


def test_constant_images_give_finite_features():
    maps, pooling = torch.ones(2, 8, 4, 4), PatchPooling(8)
    pooling.fit(normalize_patches(maps).flatten(0, 1))
    assert all(values.isfinite().all() for values in pooling(maps).values())
