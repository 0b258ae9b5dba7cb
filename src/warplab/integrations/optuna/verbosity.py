"""Hide Optuna's informational messages while warplab uses it."""

from collections.abc import Iterator
from contextlib import contextmanager

import optuna


@contextmanager
def suppress_optuna_info() -> Iterator[None]:
    """Show only Optuna's warnings within the context. warplab logs its own line per trial."""
    previous_level = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        yield
    finally:
        optuna.logging.set_verbosity(previous_level)
