"""The training loop, shared by pretraining, probes and transfer learning."""

import logging
import math
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path

import torch

from warplab.core.config.schema import TrainingConfig
from warplab.core.errors import TrainingError, WarplabError
from warplab.core.out_of_memory import translate_oom_errors
from warplab.core.progress import Progress
from warplab.core.runs import Row
from warplab.core.signals import suppress_signals_until_exit
from warplab.data.samples import Samples
from warplab.training import compilation, distributed
from warplab.training.checkpoints import load_checkpoint, save_checkpoint
from warplab.training.data_loader import iter_batches
from warplab.training.device import choose_precision, enable_cudnn_benchmark, pad_single_pixel_maps
from warplab.training.optimizers import OPTIMIZER_DEFAULTS
from warplab.training.task import Task
from warplab.training.train_step import WARMUP_STEPS, TrainStep

logger = logging.getLogger(__name__)


LOG_ROW_COUNT = 50  # per run; a long run has more, by LOG_INTERVAL_SECONDS
LOG_INTERVAL_SECONDS = 30
REPORT_INTERVAL_SECONDS = 5
STATE_KEY = "course"  # the TrainState's key in a checkpoint, since format 1


@dataclass(frozen=True)
class TrainingContext:
    """The seed, device, checkpoint directory and callbacks of a training run."""

    section: str  # the config section, for messages
    seed: int
    device: torch.device
    checkpoint_directory: Path | None = None  # the checkpoint directory
    on_history: Callable[[list[Row]], None] | None = None  # called with the history so far
    monitor: Callable[[float], Row] | None = None  # maps progress to extra metrics to log
    monitor_count: int = 0  # the number of evenly spaced `monitor` calls, the last at the end
    label: str = ""  # shown on the progress bar instead of `section`


@dataclass
class TrainState:
    """The progress of a training run, as stored in checkpoints."""

    step: int = 0
    progress: float = 0.0
    seconds: float = 0.0
    history: list[Row] = field(default_factory=list)


def resolve_auto_settings[T: TrainingConfig](
    settings: T, task: Task, samples: Samples, device: torch.device
) -> T:
    """Return `settings` with each `auto` resolved and a batch size valid for the data and ranks."""
    if len(samples) < 2:
        raise WarplabError(f"Training needs at least 2 images, and there are {len(samples)}.")
    values = settings.model_dump()

    def resolve_setting(name: str, auto_value: float) -> float:
        values[name] = auto_value if values[name] == "auto" else values[name]
        return float(values[name])

    world_size = distributed.get_world_size()
    auto_batch_size = max(2, round(task.views_per_step / task.views_per_image))
    batch_size = min(int(resolve_setting("batch_size", auto_batch_size)), len(samples))
    batch_size = values["batch_size"] = max(2, batch_size // world_size) * world_size
    min_epochs = task.min_steps / max(1, len(samples) // batch_size)
    epochs = resolve_setting(
        "epochs", max(task.epoch_multiplier * settings.views / task.views_per_image, min_epochs)
    )
    lr, weight_decay = OPTIMIZER_DEFAULTS[settings.optimizer]
    resolve_setting("lr", lr)
    resolve_setting("weight_decay", weight_decay)
    pixel_count = epochs * len(samples) * task.views_per_image * samples.shape[1] ** 2
    precision = choose_precision(device, settings.precision)
    resolve_setting(
        "compile", compilation.should_compile(task, pixel_count, settings.minutes, device)
    )
    values["precision"] = str(precision).removeprefix("torch.")
    return settings.model_copy(update=values)


def count_steps(resolved: TrainingConfig, samples: Samples) -> int:
    steps_per_epoch = max(1, len(samples) // int(resolved.batch_size))
    return max(1, round(float(resolved.epochs) * steps_per_epoch))


@contextmanager
def prepare_task(task: Task, resolved: TrainingConfig, device: torch.device) -> Iterator[None]:
    """Move `task` to `device`. Within the context, enable training mode and speed optimizations."""
    with ExitStack() as stack:
        task.precision = choose_precision(device, resolved.precision)
        task.to(device).train()
        stack.callback(task.eval)
        stack.enter_context(enable_cudnn_benchmark(device, exact=task.precision == torch.float32))
        if device.type == "cpu" and task.precision == torch.bfloat16:
            stack.enter_context(pad_single_pixel_maps(task))
        if resolved.compile and compilation.is_compiler_available(device):
            stack.enter_context(compilation.compile_repeated_units(task))
        yield


def fit(
    task: Task, samples: Samples, settings: TrainingConfig, context: TrainingContext
) -> TrainState:
    """Train `task` in place, resuming from the last checkpoint in `context.state`, if any."""
    settings = resolve_auto_settings(settings, task, samples, context.device)
    with (
        translate_oom_errors(task.get_memory_hint(context.section)),
        prepare_task(task, settings, context.device),
    ):
        return _TrainingLoop(task, samples, settings, context).run()


class _TrainingLoop:
    def __init__(
        self, task: Task, samples: Samples, settings: TrainingConfig, context: TrainingContext
    ) -> None:
        self.task, self.samples, self.settings, self.context = task, samples, settings, context
        self.batch_size = int(settings.batch_size)
        self.steps_per_epoch = max(1, len(samples) // self.batch_size)
        self.total_steps = count_steps(settings, samples)
        self.train_step = TrainStep(task, settings, context.seed, context.device)
        self.checkpoint_directory = (
            context.checkpoint_directory if distributed.get_rank() == 0 else None
        )
        self.state = TrainState()
        if checkpoint := distributed.broadcast_from_rank_zero(
            load_checkpoint(self.checkpoint_directory) if self.checkpoint_directory else None
        ):
            self.train_step.load_state_dict(checkpoint)
            self.state = TrainState(**checkpoint[STATE_KEY])
            logger.info(
                f"{context.label or context.section}: continuing from step {self.state.step:,}."
            )
        self.last_log_time = self.last_save_time = self.last_report_time = self.state.seconds

    def run(self) -> TrainState:
        state, context = self.state, self.context
        batches = iter_batches(
            self.samples, self.batch_size, context.seed, state.step, context.device
        )
        start_time = time.monotonic() - state.seconds
        signal_count = 0.0
        progress_bar = Progress(context.label or context.section, start=state.progress)
        with suppress_signals_until_exit() as signals, progress_bar:
            while state.progress < 1 and not signal_count:
                previous_progress = state.progress
                self.train_step(next(batches), state.step, previous_progress)
                elapsed, signal_count = distributed.reduce_max(
                    time.monotonic() - start_time, len(signals)
                )
                self._update_progress(elapsed)
                is_last_step = state.progress >= 1 or signal_count > 0
                self._run_periodic_actions(previous_progress, is_last_step)
                self._update_progress_bar(progress_bar)
        if signal_count:  # the signal went to another rank, or its handler does not raise
            raise KeyboardInterrupt
        if context.on_history:
            context.on_history(state.history)
        return state

    def _run_periodic_actions(self, previous_progress: float, is_last_step: bool) -> None:
        """Log the metrics, save a checkpoint and report the history, each if it is due."""
        state, context, now = self.state, self.context, self.state.seconds
        should_save = is_last_step or now - self.last_save_time >= self.settings.checkpoint_seconds
        should_monitor = _has_crossed_interval(
            previous_progress, state.progress, context.monitor_count
        )
        should_log = (
            _has_crossed_interval(previous_progress, state.progress, LOG_ROW_COUNT)
            or now - self.last_log_time >= LOG_INTERVAL_SECONDS
        )
        if should_save or should_monitor or should_log:
            self._log_metrics(should_monitor, should_save)
            self.last_log_time = now
        if should_save:
            self.last_save_time = now
            if self.checkpoint_directory:
                checkpoint = self.train_step.state_dict() | {STATE_KEY: asdict(state)}
                save_checkpoint(self.checkpoint_directory, checkpoint)
        if context.on_history and now - self.last_report_time >= REPORT_INTERVAL_SECONDS:
            context.on_history(state.history)
            self.last_report_time = now

    def _update_progress_bar(self, progress_bar: Progress) -> None:
        state, timed_steps = self.state, self.train_step.step_count - WARMUP_STEPS
        if timed_steps <= 0:  # warm-up steps would distort the throughput and the remaining time
            progress_bar.restart(state.progress)
            return
        loss_text = f"loss {state.history[-1]['loss']:.4g}" if state.history else ""
        progress_bar.update(state.progress, timed_steps * self.batch_size, loss_text)

    def _update_progress(self, elapsed: float) -> None:
        state, budget_seconds = self.state, 60 * (self.settings.minutes or 0)
        state.step += 1
        if not budget_seconds:
            state.progress = state.step / self.total_steps
        elif elapsed >= budget_seconds:
            state.progress = 1.0
        elif self.train_step.step_count > WARMUP_STEPS:
            # Fit the schedule to the time that remains after compilation.
            state.progress += (
                (1 - state.progress) * (elapsed - state.seconds) / (budget_seconds - state.seconds)
            )
        state.seconds = elapsed

    def _log_metrics(self, should_monitor: bool, should_save: bool) -> None:
        state, section = self.state, self.context.section
        row = self.train_step.pop_mean_metrics()
        is_finite = all(map(math.isfinite, row.values()))
        if should_save:  # the logged loss does not reflect the last weight update
            is_finite = is_finite and all(
                weight.isfinite().all() for weight in self.task.parameters()
            )
        if is_finite and should_monitor and self.context.monitor:
            self.task.eval()
            with torch.no_grad(), torch.compiler.set_stance("force_eager"):
                row |= self.context.monitor(state.progress)
            self.task.train()
        if not (is_finite and all(map(math.isfinite, row.values()))):
            raise TrainingError(
                f"Training diverged by step {state.step} (non-finite loss or weights), probably "
                "because the learning rate or a loss weight is too high; lower "
                f"{section}.lr from {self.settings.lr}."
            )
        epoch = state.step / self.steps_per_epoch
        state.history.append({"step": state.step, "epoch": epoch, **row})


def _has_crossed_interval(before: float, after: float, interval_count: int) -> bool:
    """Return whether progress crossed a multiple of 1 / `interval_count`."""
    return int(before * interval_count) != int(after * interval_count)
