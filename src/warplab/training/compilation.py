"""Apply torch.compile to runs that are long enough to amortize the compilation time."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from warplab.models.backbones import list_repeated_units

logger = logging.getLogger(__name__)


# `compile: auto` depends on the workload, not on a timing, so that a seed gives one result. The
# workload is parameters × views × pixels. On a GPU, 13 s of compilation saves 10% of each step, and
# both thresholds are well above the break-even time of two minutes. On a CPU there may be no
# speedup.
MIN_WORKLOAD = 1e16
MIN_MINUTES = 4


def should_compile(
    task: nn.Module, pixel_count: float, minutes: float | None, device: torch.device
) -> bool:
    parameter_count = sum(
        parameter.numel() for unit in list_repeated_units(task) for parameter in unit.parameters()
    )
    if device.type != "cuda" or not parameter_count:
        return False
    return minutes >= MIN_MINUTES if minutes else parameter_count * pixel_count >= MIN_WORKLOAD


def is_compiler_available(device: torch.device) -> bool:
    try:
        torch.compile(lambda x: x.relu() + 1)(torch.ones(8, device=device))
    except RuntimeError:
        logger.warning("Training without torch.compile, which failed; it needs a C++ compiler.")
        return False
    return True


@contextmanager
def compile_repeated_units(task: nn.Module) -> Iterator[None]:
    """Compile the task's repeated units within the context."""
    units = list_repeated_units(task)
    for unit in units:
        unit.forward = torch.compile(unit.forward, dynamic=False)
    try:
        # Each distinct unit shape recompiles the same code.
        with torch._dynamo.config.patch(recompile_limit=256, accumulated_recompile_limit=4096):
            yield
    finally:
        for unit in units:
            del unit.forward
