"""One optimizer step, replayed as a CUDA graph on a GPU if the step can be captured."""

import logging
from collections import defaultdict
from contextlib import nullcontext
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from warplab.core.config.schema import TrainingConfig
from warplab.training import distributed
from warplab.training.cuda_graphs import CaptureError, HostAccessDetector, capture_graph
from warplab.training.data_loader import BatchTensors
from warplab.training.optimizers import build_optimizers, find_hidden_matrices, get_lr_factor
from warplab.training.task import Batch, Task

logger = logging.getLogger(__name__)


EAGER_STEPS = 3  # compilation, cuDNN autotuning and optimizer state setup precede the capture
WARMUP_STEPS = EAGER_STEPS + 1


class TrainStep:
    """A callable that updates the weights of `task` on one batch and accumulates its metrics."""

    def __init__(
        self,
        task: Task,
        settings: TrainingConfig,
        seed: int,
        device: torch.device,
        graph: bool = True,
    ) -> None:
        self.task, self.settings, self.seed, self.device = task, settings, seed, device
        self.progress = torch.zeros((), device=device)
        multipliers = task.get_lr_multipliers()
        groups = defaultdict[float, list[Tensor]](list)
        for weight in filter(lambda weight: weight.requires_grad, task.parameters()):
            groups[multipliers.get(weight, 1.0)].append(weight)
        self.learning_rates = {multiplier: torch.zeros((), device=device) for multiplier in groups}
        matrices = find_hidden_matrices(task)
        self.optimizers = [
            optimizer
            for multiplier, weights in groups.items()
            for optimizer in build_optimizers(
                weights, matrices, settings, self.learning_rates[multiplier], task.precision
            )
        ]
        is_single_process = distributed.get_world_size() == 1
        # Tasks synchronize their own buffers, and BatchNorm's do not affect training.
        self.model = (
            task
            if is_single_process
            else nn.parallel.DistributedDataParallel(task, broadcast_buffers=False)
        )
        self.stream = (
            torch.cuda.Stream() if graph and is_single_process and device.type == "cuda" else None
        )
        self.graph: torch.cuda.CUDAGraph | None = None
        self.static_inputs: tuple[Tensor, ...] = ()  # the tensors that the graph reads
        self.metric_names: list[str] = []
        self.metric_sums: Tensor | None = None
        self.step_count = self.accumulated_steps = 0

    def __call__(self, batch: BatchTensors, step: int, progress: float) -> None:
        if self.stream is not None and self.step_count == EAGER_STEPS:
            self._capture_step(batch, self.stream)
        # Seed after the capture, which may have drawn from the CPU generator.
        self._seed_generators(step)
        schedule_factor = get_lr_factor(self.settings.schedule, progress)
        for multiplier, lr in self.learning_rates.items():
            lr.fill_(multiplier * float(self.settings.lr) * schedule_factor)
        self.progress.fill_(progress)
        if self.graph is not None:
            for static_input, new_input in zip(self.static_inputs, batch, strict=True):
                static_input.copy_(new_input)
            self.graph.replay()
        elif self.stream is not None:
            self._run_warmup_step(batch, self.stream)
        else:
            self._run_step(batch)
        self.step_count += 1
        self.accumulated_steps += 1

    def pop_mean_metrics(self) -> dict[str, float]:
        """Return each metric's mean since the last call. This synchronizes with the device."""
        if self.metric_sums is None or not self.accumulated_steps:
            return {}
        means = distributed.gather_rows(self.metric_sums[None]).mean(0) / self.accumulated_steps
        self.metric_sums.zero_()
        self.accumulated_steps = 0
        return dict(zip(self.metric_names, means.tolist(), strict=True))

    def state_dict(self) -> dict[str, Any]:
        optimizers = [optimizer.state_dict() for optimizer in self.optimizers]
        return {"task": self.task.state_dict(), "optimizers": optimizers}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.task.load_state_dict(state["task"])
        for optimizer, saved_state in zip(self.optimizers, state["optimizers"], strict=True):
            # Keep the current param groups: they hold the lr tensor and device-dependent flags.
            optimizer.load_state_dict(optimizer.state_dict() | {"state": saved_state["state"]})
            for group in optimizer.param_groups:
                group["lr"] = optimizer.defaults["lr"]

    def _seed_generators(self, step: int) -> None:
        """Seed the RNGs from the seed, `step` and the rank, so checkpoints need no RNG state."""
        seed_sequence = np.random.SeedSequence([self.seed, step, distributed.get_rank()])
        seed = int(seed_sequence.generate_state(1)[0])
        torch.default_generator.manual_seed(seed)  # a GPU task may also use the CPU generator
        if self.device.type == "cuda":
            torch.cuda.manual_seed(seed)
        elif self.device.type == "mps":
            torch.mps.manual_seed(seed)

    def _run_warmup_step(self, batch: BatchTensors, stream: torch.cuda.Stream) -> None:
        # Inspect only the last warm-up step: the first may copy constants that are then cached.
        detector, is_last = HostAccessDetector(), self.step_count == EAGER_STEPS - 1
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream), detector if is_last else nullcontext():
            self._run_step(batch)
        torch.cuda.synchronize()
        if detector.host_access:
            self._disable_graph(f"each step {detector.host_access}")

    def _capture_step(self, batch: BatchTensors, stream: torch.cuda.Stream) -> None:
        inputs = batch[0].clone(), batch[1].clone(), batch[2].clone()
        try:
            self.graph, self.static_inputs = (
                capture_graph(partial(self._run_step, inputs), stream),
                inputs,
            )
        except CaptureError as error:
            # No kernel ran, so weights, buffers and optimizer state are unchanged, and any
            # gradient that the capture allocated is uninitialized memory.
            self.task.zero_grad()
            self._disable_graph(f"the capture failed ({error})")

    def _disable_graph(self, reason: str) -> None:
        self.stream = None
        report_eager_fallback(reason)

    def _run_step(self, batch: BatchTensors) -> None:
        loss, metrics = self.model(Batch(*batch, self.progress))
        loss.backward()
        for optimizer in self.optimizers:
            optimizer.step()
            optimizer.zero_grad()
        with torch.no_grad():
            self.task.on_step_end()
            metrics = {"loss": loss} | metrics
            values = torch.stack([value.float() for value in metrics.values()])
            if self.metric_sums is None:
                self.metric_names, self.metric_sums = list(metrics), torch.zeros_like(values)
            self.metric_sums += values


@cache  # once for all the folds, baselines and trials of a command
def report_eager_fallback(reason: str) -> None:
    logger.warning(f"Training without a CUDA graph, which can be slower: {reason}.")
