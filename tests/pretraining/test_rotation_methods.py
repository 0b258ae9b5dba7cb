"""`rotnet`, `decoupling` and their positive-unlabeled (PU) weights."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from method_fixtures import get_first_batch

from warplab.api.data import prepare
from warplab.data.dataset import Dataset
from warplab.data.samples import Samples
from warplab.experiments.jobs.factory import create_method
from warplab.experiments.jobs.pretrain import pretrain, train
from warplab.models.transforms import to_float
from warplab.training.loop import TrainingContext

CPU = torch.device("cpu")


def create_decoupling_method(make_config, data, **settings):
    config = make_config({"pretrain.method": "decoupling", "methods.decoupling": settings})
    return create_method(config, data)


def test_decoupling_loss_is_weighted_sum_of_its_terms(shapes, make_config):
    task = create_decoupling_method(
        make_config, shapes, lambda_c=2, lambda_r=3, lambda_n=0.5, bank_warmup=0
    )
    _, metrics = task(get_first_batch(shapes))
    expected = 2 * metrics["loss_c"] + 3 * metrics["loss_r"] + metrics["loss_n"] / 2
    assert metrics["loss"].item() == pytest.approx(expected.item())


def test_pu_weights_apply_only_from_pu_start(shapes, make_config):
    task = create_decoupling_method(make_config, shapes)
    task.pu_weights.fill_(0.5)

    def compute_rotation_loss(progress):
        torch.manual_seed(0)
        return task(get_first_batch(shapes, progress=progress))[1]["loss_c"].item()

    assert compute_rotation_loss(0.9) == pytest.approx(compute_rotation_loss(0.8) / 2)


def test_instance_loss_weight_ramps_up_during_bank_warmup(shapes, make_config):
    settings = {"lambda_c": 0, "lambda_r": 0, "bank_warmup": 2}
    task = create_method(
        make_config({"pretrain.method": "decoupling", "methods.decoupling": settings}), shapes
    )
    loss_weights = []
    for _ in range(4):
        metrics = task(get_first_batch(shapes, len(shapes.train)))[1]
        task.on_step_end()
        loss_weights.append((metrics["loss"] / metrics["loss_n"]).item())
    assert loss_weights == pytest.approx([0, 0.25, 1, 1])


def test_f2_collapses_without_the_instance_loss(shapes, make_config):
    def train_and_get_f2_spread(lambda_n):
        settings = {"lambda_n": lambda_n, "pu": False}
        config = make_config(
            {"pretrain": {"method": "decoupling", "epochs": 60}, "methods.decoupling": settings}
        )
        state = train(create_method(config, shapes), config, TrainingContext("pretrain", 0, CPU))
        return state.history[-1]["f2_spread"]

    assert train_and_get_f2_spread(0) < train_and_get_f2_spread(1) / 5


def test_decoupling_crops_rotated_views_independently(shapes, make_config):
    task = create_method(
        make_config({"pretrain.method": "decoupling", "methods.decoupling.min_area": 0.5}), shapes
    )
    ramps = torch.linspace(0, 1, 16)[:, None].expand(
        8, 3, 16, 16
    )  # darker at the top of every crop
    views = task.build_rotated_views(ramps).unflatten(0, (4, -1))
    upright = torch.stack([views[turns].rot90(-turns, (2, 3)) for turns in range(4)])
    assert (upright[..., 0, :] < upright[..., -1, :] - 0.3).all()
    assert not torch.allclose(upright[0], upright[1], atol=0.01)


def test_rotation_probe_distinguishes_f1_from_f2(shapes, make_config, monkeypatch):
    task = create_method(make_config({"pretrain.method": "decoupling"}), shapes)
    images = torch.rand(200, 3, 16, 16)
    images[:, :, 0] += 1

    def extract_edges_and_noise(x):
        edges = torch.stack([x.rot90(turns, (2, 3))[:, :, 0].mean((1, 2)) for turns in range(4)], 1)
        return torch.cat([edges, x[:, 0, 8, 6:10]], 1)

    monkeypatch.setattr(task, "extract_features", extract_edges_and_noise)
    accuracies = task.compute_diagnostics(images)["rotation_probe"]
    assert accuracies["f1"] == 100 and accuracies["f2"] < 35


def test_rotnet_labels_match_view_rotations(shapes, make_config):
    task = create_method(make_config({"pretrain.method": "rotnet"}), shapes)
    views = task.build_rotated_views(to_float(get_first_batch(shapes).images)).unflatten(0, (4, -1))
    for turns in range(4):
        torch.testing.assert_close(views[turns], views[0].rot90(turns, (2, 3)))


def test_edge_artifact_does_not_raise_pu_weights(shapes, make_config):
    noise = np.random.default_rng(0).integers(0, 128, (200, 16, 16, 3), np.uint8)
    noise[:, 0] = 255
    data = replace(shapes, train=Samples((noise,), np.arange(200), np.arange(200) % 3))
    config = make_config(
        {"pretrain.method": "rotnet", "methods.rotnet": {"pu": True, "pu_effort": 10}}
    )
    assert pretrain(config, data, Path("run")).pretraining_metrics.pu_weight < 0.4


def test_pu_weights_are_lower_for_rotation_invariant_images(public_data, make_config):
    config = make_config(
        {
            "pretrain": {"method": "rotnet", "epochs": 1},
            "methods.rotnet": {"pu": True, "pu_effort": 2},
            "data.size": 16,
            "subset.images": 1500,
        }
    )

    def compute_pu_weight(source):
        prepare(public_data / source, Path("data"), config)
        return pretrain(
            config, Dataset.open(Path("data"), config.subset), Path("run")
        ).pretraining_metrics.pu_weight

    assert compute_pu_weight("eurosat/eurosat-3000.zip") + 0.2 < compute_pu_weight(
        "cifar10/train-00000-of-00005.parquet"
    )
