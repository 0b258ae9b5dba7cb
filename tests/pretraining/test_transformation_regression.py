"""`regression`: its targets, its errors and the shortcut diagnostic."""

from pathlib import Path

import pytest
import torch
from method_fixtures import ALL_TARGET_SETTINGS

from warplab.experiments.jobs.factory import create_method
from warplab.experiments.jobs.pretrain import pretrain


def create_regression_method(make_config, data, **settings):
    return create_method(
        make_config({"pretrain.method": "regression", "methods.regression": settings}), data
    )


def test_regression_targets_span_their_ranges(shapes, make_config):
    task = create_regression_method(make_config, shapes, rotation=30, translation=0, scale=0.2)
    _, values = task.sample_views(torch.zeros(2000, 3, 16, 16))
    assert [*map(float, values["rotation"].aminmax())] == pytest.approx([-30, 30], abs=0.5)
    assert [*map(float, values["scale"].aminmax())] == pytest.approx([0.8, 1.2], abs=0.01)
    assert task._encode_targets(values).abs().amax(0).tolist() == pytest.approx([1, 1], abs=0.01)


def test_regression_has_no_output_for_a_zero_range(shapes, make_config):
    assert create_regression_method(make_config, shapes, translation=0).head.out_features == 2


@pytest.mark.parametrize(
    "settings", [{"angle": "linear"}, {"units": "raw"}, ALL_TARGET_SETTINGS], ids=str
)
def test_regression_errors_use_transform_units(shapes, make_config, settings):
    task = create_regression_method(make_config, shapes, **settings)
    _, values = task.sample_views(torch.zeros(8, 3, 16, 16))
    offsets = {"rotation": 350, "translation": 4, "scale": 0.1}
    predictions = task._encode_targets(
        {name: value + offsets.get(name, 0) for name, value in values.items()}
    )
    errors = {
        name: float(error) for name, error in task._compute_errors(predictions, values, 16).items()
    }
    expected = dict.fromkeys(values, 0) | {"rotation": 10, "translation": 2, "scale": 0.1}
    assert errors == pytest.approx(expected, abs=1e-3)


def test_edge_free_warps_of_constant_image_are_identical(shapes, make_config):
    def compute_max_deviation(edges):
        task = create_regression_method(make_config, shapes, edges=edges)
        views, _ = task.sample_views(torch.full((16, 3, 16, 16), 0.5))
        return views.std(0).max()

    assert compute_max_deviation("free") < 1e-6
    assert compute_max_deviation("black") > 0.1


@pytest.mark.parametrize("edges", ["black", "free"])
def test_shortcut_diagnostic_detects_black_border(shapes, make_config, edges):
    settings = {"pretrain.method": "regression", "methods.regression.edges": edges}
    run = pretrain(make_config(settings | {"pretrain.epochs": 120}), shapes, Path("run"))
    flat = run.pretraining_metrics.shortcut["flat"]
    assert flat["translation"] > 0.3 if edges == "black" else max(flat.values()) < 0.03
