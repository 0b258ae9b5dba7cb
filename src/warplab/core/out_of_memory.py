"""Translate out-of-memory errors into one-line messages that name the setting to reduce."""

from collections.abc import Iterator
from contextlib import contextmanager

import psutil

from warplab.core.errors import TrainingError

DEFAULT_MEMORY_HINT = "free some memory, or use a smaller backbone or smaller images"
BYTES_PER_PARAMETER = 12  # float32 weight, gradient and at least one optimizer state


def validate_memory_requirement(parameter_count: int, description: str, hint: str) -> None:
    """Raise TrainingError if training `parameter_count` parameters would exceed the total RAM.

    Call this before allocating them: initialization is more likely to get the process killed than
    to raise an exception.
    """
    required_bytes = parameter_count * BYTES_PER_PARAMETER
    total_bytes = psutil.virtual_memory().total
    if required_bytes > total_bytes:
        raise TrainingError(
            f"Out of memory: {description} needs {required_bytes / 1e9:,.0f} GB to train, "
            f"and this machine has {total_bytes / 1e9:,.0f} GB; {hint}."
        )


@contextmanager
def translate_oom_errors(hint: str) -> Iterator[None]:
    """Convert an out-of-memory error in the block into a TrainingError that ends with `hint`."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        message = str(error)  # the CPU and MPS allocators raise plain RuntimeErrors
        if (
            isinstance(error, MemoryError)
            or "out of memory" in message
            or "allocate memory" in message
        ):
            raise TrainingError(f"Out of memory; {hint}.") from None
        raise
