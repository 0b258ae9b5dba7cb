"""Properties of every pretraining method: finite gradients, and no host synchronization."""

from dataclasses import astuple, replace

import numpy as np
import pytest
import torch
from method_fixtures import ALL_TARGET_SETTINGS, get_first_batch
from model_fixtures import FAMILIES, FROM_SCRATCH

from warplab.data.dataset import Dataset
from warplab.data.samples import Samples
from warplab.experiments.jobs.factory import create_method
from warplab.training.loop import TrainingContext, resolve_auto_settings
from warplab.training.optimizers import Muon
from warplab.training.train_step import TrainStep

CPU = torch.device("cpu")


def make_random_dataset(data: Dataset, size, channels):
    """Return `data` with a training split of four random (size, size, channels) images."""
    images = np.random.default_rng(0).integers(0, 256, (4, size, size, channels), np.uint8)
    info = data.info.model_copy(
        update={
            "preprocessing": {"size": size, "channels": channels},
            "small_size": size,
            "mean": [128] * channels,
            "std": [64] * channels,
        }
    )
    return replace(data, info=info, train=Samples((images,), np.arange(4), np.zeros(4, np.int64)))


@pytest.mark.parametrize("method", FROM_SCRATCH)
@pytest.mark.parametrize(
    ("backbone", "size", "channels"),
    [
        *(("wrn-10-1", 17, 1), ("nin", 16, 3), ("resnet18", 96, 1), ("resnet50", 16, 3)),
        *((name, 40, 1) for name in FAMILIES),
    ],
)
def test_all_weights_receive_finite_gradients(
    shapes, make_config, method, backbone, size, channels
):
    data = make_random_dataset(shapes, size, channels)
    task = create_method(
        make_config({"pretrain.method": method, "pretrain.backbone": backbone}), data
    )
    task.train()(get_first_batch(data, 2))[0].backward()
    for name, weight in task.named_parameters():
        assert weight.grad is not None and weight.grad.isfinite().all(), name
    assert next(task.encoder.parameters()).grad.any()


@pytest.mark.parametrize(
    "overrides",
    [
        *({"pretrain.method": method} for method in FROM_SCRATCH),
        *(
            {"pretrain.method": method, "pretrain.backbone": name}
            for method in FROM_SCRATCH
            for name in FAMILIES
        ),
        {"pretrain.method": "adapt"},
        {"pretrain.method": "regression", "methods.regression": ALL_TARGET_SETTINGS},
        {"pretrain.method": "decoupling", "methods.decoupling.exact_up_to": 1},
        {"pretrain.method": "decoupling", "methods.decoupling": {"hidden": 8, "colour": 0.5}},
    ],
    ids=str,
)
def test_train_step_has_no_host_sync_or_cpu_tensor(
    shapes, make_config, overrides, foundation, monkeypatch
):
    """Tensors on the meta device have no values to read, and do not mix with CPU tensors."""
    meta, data = torch.device("meta"), make_random_dataset(shapes, 224, 3)
    config = make_config(overrides | {"pretrain.foundation": foundation})
    task = create_method(config, data)
    if config.pretrain.method == "adapt":
        task.prepare_for_training(config.pretrain, TrainingContext("pretrain", 0, CPU))
    task.to(meta).train()
    settings = resolve_auto_settings(config.pretrain, task, data.train, meta)

    def build_muon_only(weights, matrices, settings, lr, dtype):
        """torch's fused optimizers do not support the meta device."""
        muon_weights = [weight for weight in weights if weight in matrices]
        return [Muon(muon_weights, lr, 0.1, dtype)] if muon_weights else []

    monkeypatch.setattr("warplab.training.train_step.build_optimizers", build_muon_only)
    train_step = TrainStep(task, settings, 0, meta)
    train_step(tuple(tensor.to(meta) for tensor in astuple(get_first_batch(task.data))[:3]), 0, 0.0)
    assert train_step.metric_sums.device == meta
