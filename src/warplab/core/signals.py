"""Defer SIGINT and SIGTERM until a write is complete."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

SIGNALS = (signal.SIGINT, signal.SIGTERM)


@contextmanager
def suppress_signals_until_exit() -> Iterator[list[int]]:
    """Yield the list of signals received so far, and re-raise the first on exit.

    A second signal is not deferred.
    """
    received: list[int] = []
    if threading.current_thread() is not threading.main_thread():
        yield received
        return
    handlers = {signal_number: signal.getsignal(signal_number) for signal_number in SIGNALS}

    def restore_handlers() -> None:
        for signal_number, handler in handlers.items():
            signal.signal(signal_number, handler)

    def record_signal(signal_number: int, _: object) -> None:
        received.append(signal_number)
        restore_handlers()

    for signal_number, handler in handlers.items():
        if handler != signal.SIG_IGN:
            signal.signal(signal_number, record_signal)
    try:
        yield received
    finally:
        restore_handlers()
    if received:
        signal.raise_signal(received[0])
