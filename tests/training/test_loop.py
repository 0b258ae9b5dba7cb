"""The training loop: determinism, resuming, time budgets, errors and speed options."""

import time
from pathlib import Path

import pytest
import torch
from torch import nn

from warplab.core.config.schema import TrainingConfig
from warplab.core.errors import TrainingError
from warplab.experiments.jobs.factory import create_method
from warplab.experiments.jobs.pretrain import train
from warplab.models.backbones import build_backbone
from warplab.training.checkpoints import LATEST
from warplab.training.compilation import should_compile
from warplab.training.loop import TrainingContext, fit, prepare_task
from warplab.training.task import Task

CPU = torch.device("cpu")


def train_and_get_weights(config, data, **context_options):
    method = create_method(config, data)
    train(method, config, TrainingContext("pretrain", config.seed, CPU, **context_options))
    return method.state_dict()


def are_states_equal(first, second):
    return all(torch.equal(first[key], second[key]) for key in first)


def test_training_is_deterministic_for_a_seed(shapes, make_config):
    first, repeated, other = (
        train_and_get_weights(make_config({"seed": seed}), shapes) for seed in (1, 1, 2)
    )
    assert are_states_equal(first, repeated) and not are_states_equal(first, other)


@pytest.mark.parametrize("optimizer", ["adamw", "sgd", "muon"])
@pytest.mark.parametrize("is_corrupt", [False, True])
def test_resumed_training_matches_uninterrupted_training(
    shapes, make_config, optimizer, is_corrupt, capsys
):
    overrides = {
        "method": "decoupling",
        "epochs": 3,
        "optimizer": optimizer,
        "checkpoint_seconds": 0,
    }
    config, state_directory = make_config({"pretrain": overrides}), Path("state")

    def raise_interrupt(progress):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train_and_get_weights(
            config,
            shapes,
            checkpoint_directory=state_directory,
            monitor=raise_interrupt,
            monitor_count=1,
        )
    if is_corrupt:
        (state_directory / LATEST).write_bytes((state_directory / LATEST).read_bytes()[:5000])
    assert are_states_equal(
        train_and_get_weights(config, shapes, checkpoint_directory=state_directory),
        train_and_get_weights(config, shapes),
    )
    assert f"pretrain: continuing from step {4 if is_corrupt else 5}." in capsys.readouterr().err


class ToyTask(Task):
    def __init__(self, get_loss_factor=lambda: 1.0):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(1))
        self.get_loss_factor = get_loss_factor
        self.progress_log = []

    def forward(self, batch):
        self.progress_log.append(float(batch.progress))
        return self.weight.square().sum() * self.get_loss_factor(), {}


def test_time_budget_overrides_epochs_and_drives_schedule(shapes):
    task = ToyTask(lambda: time.sleep(0.002) or 1.0)
    state = fit(
        task,
        shapes.train,
        TrainingConfig(minutes=0.03, epochs=1),
        TrainingContext("pretrain", 0, CPU),
    )
    assert state.seconds >= 1.8 and state.step > 10
    assert task.progress_log == sorted(task.progress_log)
    assert task.progress_log[0] == 0 and 0.5 < task.progress_log[-1] < 1


@pytest.mark.parametrize(
    ("get_loss_factor", "message"),
    [
        (lambda: float("nan"), "lower pretrain.lr"),
        (lambda: torch.empty(2**50), "lower pretrain.batch_size"),
    ],
)
def test_training_error_names_config_key_and_saves_no_checkpoint(shapes, get_loss_factor, message):
    with pytest.raises(TrainingError, match=message):
        fit(
            ToyTask(get_loss_factor),
            shapes.train,
            TrainingConfig(checkpoint_seconds=0),
            TrainingContext("pretrain", 0, CPU, Path()),
        )
    assert not Path(LATEST).exists()


def test_lr_multiplier_scales_weight_update(shapes):
    class TwoParameterTask(Task):
        def __init__(self):
            super().__init__()
            self.old, self.new = nn.Parameter(torch.zeros(1)), nn.Parameter(torch.zeros(1))

        def get_lr_multipliers(self):
            return {self.old: 0.1}

        def forward(self, batch):
            return (self.old + self.new).sum(), {}

    task = TwoParameterTask()
    fit(
        task,
        shapes.train,
        TrainingConfig(epochs=3, weight_decay=0),
        TrainingContext("transfer", 0, CPU),
    )
    assert task.new.item() == pytest.approx(10 * task.old.item()) and task.new < 0


def test_non_finite_weights_after_last_step_raise_error(shapes):
    task = ToyTask()
    task.weight.register_hook(lambda gradient: gradient * float("nan"))
    with pytest.raises(TrainingError, match="finite"):
        fit(task, shapes.train, TrainingConfig(epochs=1), TrainingContext("pretrain", 0, CPU))


def test_strided_convolution_gradient_is_correct_for_one_pixel_input():
    task = Task()
    task.conv = nn.Conv2d(256, 512, 3, 2, 1, bias=False).to(memory_format=torch.channels_last)
    x = torch.ones(84, 256, 1, 1)
    expected = torch.zeros(512, 256, 3, 3)
    expected[:, :, 1, 1] = len(x)
    with (
        prepare_task(task, TrainingConfig(precision="bfloat16", compile=False), CPU),
        task.autocast(x),
    ):
        nan_buffers = [
            torch.full((2**power,), torch.nan) for power in range(12, 23) for _ in range(3)
        ]
        del nan_buffers  # memory that the kernel leaves uninitialized now holds NaN, not 0
        task.conv(x).sum().backward()
    assert torch.equal(task.conv.weight.grad, expected)


@pytest.mark.parametrize("overrides", [{"compile": True}, {"precision": "bfloat16"}], ids=str)
def test_compile_and_bfloat16_updates_match_eager_float32(shapes, make_config, overrides):
    eager_settings = {
        "method": "regression",
        "precision": "float32",
        "optimizer": "sgd",
        "lr": 0.01,
    }
    config = make_config({"pretrain": eager_settings | {"epochs": 2}})
    initial_state = create_method(config, shapes).state_dict()

    def compute_weight_update(config):
        final_state = train_and_get_weights(config, shapes)
        return torch.cat(
            [
                (final_state[k] - initial_state[k]).flatten()
                for k in initial_state
                if k.endswith("weight")
            ]
        )

    expected = compute_weight_update(config)
    fast_config = make_config({"pretrain": eager_settings | {"epochs": 2} | overrides})
    actual = compute_weight_update(fast_config)
    tolerance = 0.01 if "compile" in overrides else 0.15
    assert 0 < (actual - expected).norm() < tolerance * expected.norm()


def test_only_long_gpu_runs_compile_by_default():
    network, gpu = build_backbone("wrn-10-1", 3), torch.device("cuda")
    assert should_compile(network, 0, 10, gpu) and should_compile(network, 1e12, None, gpu)
    assert not should_compile(network, 1e12, 1, gpu) and not should_compile(network, 1e9, None, gpu)
    assert not should_compile(network, 1e15, 600, CPU)
