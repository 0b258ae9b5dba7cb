"""Estimate the duration of a training run from a few timed steps."""

import time

import torch

from warplab.core.config.schema import TrainingConfig
from warplab.data.samples import Samples
from warplab.training.data_loader import iter_batches
from warplab.training.loop import count_steps, prepare_task, resolve_auto_settings
from warplab.training.task import Task
from warplab.training.train_step import WARMUP_STEPS, TrainStep

TIMED_SECONDS = 0.5


def measure_step_seconds(
    task: Task,
    samples: Samples,
    settings: TrainingConfig,
    device: torch.device,
    min_seconds: float = TIMED_SECONDS,
) -> float:
    """Return the mean seconds per step after warm-up. This modifies the weights of `task`."""
    settings = resolve_auto_settings(settings, task, samples, device)
    with prepare_task(task, settings, device):
        train_step = TrainStep(task, settings, 0, device)
        batches = iter_batches(samples, int(settings.batch_size), 0, 0, device)

        def time_steps(step_count: int) -> float:
            start_time = time.perf_counter()
            for _ in range(step_count):
                train_step(next(batches), train_step.step_count, 0.0)
            train_step.pop_mean_metrics()
            return time.perf_counter() - start_time

        time_steps(WARMUP_STEPS)
        step_count = 1 + int(min_seconds / time_steps(1))
        return time_steps(step_count) / step_count


def estimate_seconds(
    task: Task, samples: Samples, settings: TrainingConfig, device: torch.device
) -> float:
    """Return the estimated training time without compilation. A compiled run is faster."""
    if settings.minutes:
        return 60 * settings.minutes
    settings = resolve_auto_settings(settings, task, samples, device).model_copy(
        update={"compile": False}
    )
    return count_steps(settings, samples) * measure_step_seconds(task, samples, settings, device)
