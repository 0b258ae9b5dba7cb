"""CPU-only tests of CUDA graph capture. `benchmarks/gpu.py check` covers the real driver."""

from contextlib import contextmanager, nullcontext, suppress
from copy import deepcopy
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from torch import nn

from warplab.classification.heads import HeadSpec, build_head
from warplab.classification.supervised_task import SupervisedTask
from warplab.core.config.schema import TrainingConfig
from warplab.experiments.jobs.factory import create_method
from warplab.training.cuda_graphs import HostAccessDetector
from warplab.training.task import Batch, Task
from warplab.training.train_step import EAGER_STEPS, TrainStep, report_eager_fallback

CPU, META = torch.device("cpu"), torch.device("meta")
COPY = "copies a tensor between the CPU and the GPU"
STEP_COUNT = EAGER_STEPS + 3


def detect_host_access(task):
    """Inspect the second forward and backward pass, with the meta device in place of a GPU."""
    task.to(META).train()
    images = torch.empty(4, 16, 16, 3, dtype=torch.uint8, device=META)
    labels = torch.zeros(4, dtype=torch.long, device=META)
    batch = Batch(images, labels, labels, torch.zeros((), device=META))
    task(batch)
    with HostAccessDetector() as detector:
        task(batch)[0].backward()
        with torch.no_grad():
            task.on_step_end()
    return detector.host_access


@pytest.mark.parametrize(
    ("backbone", "expected"),
    [
        ("timm/vit_tiny_patch16_dinov3_qkvb", COPY),
        ("timm/edgenext_xx_small", COPY),
        ("timm/test_vit", None),
        ("wrn-10-1", None),
    ],
)
def test_host_copies_are_detected_in_real_architectures(shapes, make_config, backbone, expected):
    config = make_config({"pretrain.backbone": backbone})
    method = create_method(config, shapes)
    head = build_head(HeadSpec("finetune", "block2"), method.encoder, shapes, config.probes, 0)
    classifiers = SupervisedTask(method.encoder.to(META), {"finetune": head}, shift=4, flip=True)
    assert detect_host_access(method) == expected
    assert detect_host_access(classifiers) == expected


@pytest.mark.parametrize("method", ["rotnet", "decoupling", "simclr", "warp"])
def test_pretraining_methods_remain_capturable(shapes, make_config, method):
    assert (
        detect_host_access(create_method(make_config({"pretrain.method": method}), shapes)) is None
    )


@pytest.mark.parametrize(
    ("operation", "expected"),
    [
        (lambda x: torch.ones(3).to(x.device), COPY),
        (lambda x: x.copy_(torch.ones(3)), COPY),
        (lambda x: x.cpu(), COPY),
        (lambda x: x.sum().item(), "synchronizes"),
        (lambda x: x.nonzero(), "synchronizes"),
        (lambda x: x[x > 0], "synchronizes"),
        (lambda x: x[torch.arange(2)], "synchronizes"),
        (lambda x: x[x.long()].double() * torch.tensor(2.0), None),
        (lambda x: x * torch.ones(3).double().sum().item(), None),
    ],
)
def test_operators_are_classified_by_host_access(operation, expected):
    # The meta device has no values, so it raises for the operators that read them.
    with HostAccessDetector() as detector, suppress(RuntimeError) if expected else nullcontext():
        operation(torch.ones(3, device=META))
    assert detector.host_access.startswith(expected) if expected else not detector.host_access


def test_detection_neither_bypasses_nor_repeats_compilation():
    events = []

    def compile_graph(graph, _):
        events.append("compile")
        return lambda *inputs: events.append("run") or graph(*inputs)

    compiled = torch.compile(lambda x: x + torch.ones(3).to(x.device), backend=compile_graph)
    x = torch.ones(3, device=META)
    compiled(x)
    with HostAccessDetector() as detector:
        compiled(x)
    compiled(x)
    assert events == ["compile", "run", "run", "run"]
    assert detector.host_access == COPY


class DropoutTask(Task):
    """A task with weights, buffers and dropout that copies to META in `copying_steps`."""

    def __init__(self, copying_steps=()):
        super().__init__()
        torch.manual_seed(0)
        self.network = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout())
        self.copying_steps = copying_steps

    def forward(self, batch):
        if int(batch.index[0]) in self.copying_steps:
            torch.ones(1).to(META)
        return nn.functional.cross_entropy(self.network(batch.images), batch.labels), {}


@pytest.fixture
def mock_cuda(monkeypatch):
    """Replace the parts of torch.cuda that a TrainStep calls."""
    fake = SimpleNamespace(
        CUDAGraph=Mock(),
        current_stream=Mock(),
        default_generators=[Mock()],
        graph=Mock(return_value=nullcontext()),
        graph_pool_handle=Mock(return_value=(0, 1)),
        stream=Mock(return_value=nullcontext()),
        synchronize=Mock(),
    )
    for name, value in vars(fake).items():
        monkeypatch.setattr(torch.cuda, name, value)
    for name in ("_cuda_endAllocateToPool", "_cuda_releasePool"):
        setattr(fake, name, Mock())
        monkeypatch.setattr(torch._C, name, getattr(fake, name), raising=False)
    report_eager_fallback.cache_clear()
    return fake


def build_train_step(task, use_graph=True):
    train_step = TrainStep(task, TrainingConfig(lr=0.1, weight_decay=0.01), 0, CPU)
    train_step.stream = Mock(device=torch.device("cuda", 0)) if use_graph else None
    return train_step


def run_steps(train_step):
    for step in range(STEP_COUNT):
        images = torch.randn(8, 4, generator=torch.Generator().manual_seed(step))
        train_step((images, torch.arange(8), torch.full((8,), step)), step, step / STEP_COUNT)


def assert_matches_eager_training(train_step):
    expected = build_train_step(DropoutTask(), use_graph=False)
    run_steps(expected)
    assert train_step.pop_mean_metrics() == expected.pop_mean_metrics()
    torch.testing.assert_close(
        (train_step.task.state_dict(), train_step.optimizers[0].state_dict()["state"]),
        (expected.task.state_dict(), expected.optimizers[0].state_dict()["state"]),
        rtol=0,
        atol=0,
    )


def test_step_with_host_copy_is_never_captured(mock_cuda, capsys):
    for _ in range(2):  # as two folds of one command
        run_steps(train_step := build_train_step(DropoutTask(copying_steps=range(STEP_COUNT))))
    mock_cuda.graph.assert_not_called()
    assert_matches_eager_training(train_step)
    assert capsys.readouterr().err.splitlines() == [
        f"Training without a CUDA graph, which can be slower: each step {COPY}."
    ]


def test_step_that_copies_only_once_is_captured_and_replayed(mock_cuda, capsys):
    run_steps(train_step := build_train_step(DropoutTask(copying_steps=[0])))
    mock_cuda.graph.assert_called_once()
    assert mock_cuda.CUDAGraph().replay.call_count == STEP_COUNT - EAGER_STEPS
    assert train_step.static_inputs[2][0] == STEP_COUNT - 1
    assert not capsys.readouterr().err


@pytest.mark.parametrize("allocator_is_recording", [True, False])
def test_failed_capture_continues_with_eager_results(mock_cuda, capsys, allocator_is_recording):
    train_step = build_train_step(task := DropoutTask())

    def raise_cuda_error(*_):
        raise RuntimeError("operation not permitted when stream is capturing\nCompile with DSA")

    @contextmanager
    def fail_after_backward(*_, **__):
        """As in a real capture, no buffer changes and the gradients are uninitialized."""
        state = deepcopy(task.state_dict())
        try:
            with train_step.optimizers[0].register_step_pre_hook(raise_cuda_error):
                yield
        finally:
            task.load_state_dict(state)
            for weight in task.parameters():
                weight.grad.fill_(torch.nan)
            raise RuntimeError("operation failed due to a previous error during capture")

    mock_cuda.graph.side_effect = fail_after_backward
    if not allocator_is_recording:
        mock_cuda._cuda_endAllocateToPool.side_effect = RuntimeError("not currently recording")
    run_steps(train_step)

    assert_matches_eager_training(train_step)
    assert capsys.readouterr().err.splitlines() == [
        "Training without a CUDA graph, which can be slower: "
        "the capture failed (operation not permitted when stream is capturing)."
    ]
    mock_cuda.graph.assert_called_once()
    mock_cuda.CUDAGraph().replay.assert_not_called()
    assert (
        mock_cuda._cuda_releasePool.call_count == allocator_is_recording
    )  # never a second release
    (generator,) = mock_cuda.default_generators
    generator.graphsafe_set_state.assert_called_once_with(generator.clone_state())


def test_cpu_draws_on_a_gpu_depend_only_on_the_step(monkeypatch):
    monkeypatch.setattr(torch.cuda, "manual_seed", Mock())
    train_step = build_train_step(DropoutTask(), use_graph=False)
    train_step.device = torch.device("cuda", 0)
    torch.manual_seed(123)
    run_steps(train_step)
    assert_matches_eager_training(train_step)
