"""Pooling stays within what Apple's MPS supports."""

from pathlib import Path

import pytest
import torch
from model_fixtures import FROM_SCRATCH
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import warplab
from warplab.experiments.jobs.evaluate import evaluate
from warplab.models.backbones.pooling import pool_to_grid
from warplab.models.resolver import ModelResolver


class MPSPoolingCheck(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        if function is torch.ops.aten._adaptive_avg_pool2d.default:
            feature_maps, grid = arguments
            assert feature_maps.shape[-1] % grid[-1] == 0, (
                f"MPS cannot pool {feature_maps.shape[-1]} to {grid}"
            )
        return function(*arguments, **options or {})


@pytest.mark.parametrize("size", [19, 28])
def test_pooling_grid_always_divides_feature_map_size(
    shapes_directory, make_config, size, monkeypatch
):
    monkeypatch.setattr("warplab.classification.heads.MAX_MLP_INPUTS", 500)
    settings = {"data.size": size, "evaluate.probes": ["mlp"], "subset.images": 8}
    data = warplab.prepare(shapes_directory, "data", make_config(settings))
    with MPSPoolingCheck():
        for method in FROM_SCRATCH:
            warplab.pretrain("data", "run", make_config(settings | {"pretrain.method": method}))
        evaluate(make_config(settings), ModelResolver()(Path("run")), data, Path("scores"))


@pytest.mark.parametrize("grid", [1, 2, 3, 4, 26])
def test_pool_to_grid_matches_adaptive_avg_pool2d(grid):
    for side in range(1, 33):
        feature_maps = torch.randn(2, 3, side, side)
        torch.testing.assert_close(
            pool_to_grid(feature_maps, grid), F.adaptive_avg_pool2d(feature_maps, grid)
        )
