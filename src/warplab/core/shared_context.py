"""A decorator for context managers that change process-wide state for the duration of a call."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from threading import Lock
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from contextlib import _GeneratorContextManager


def shared_contextmanager(
    generator: Callable[[], Iterator[None]],
) -> "Callable[[], _GeneratorContextManager[None]]":
    """Like `contextmanager`, but nested and concurrent blocks share one run of `generator`.

    The first block to start runs its set-up, and the last block to end runs its teardown. One
    thread therefore cannot restore a setting that another still depends on.
    """
    lock, stack, block_count = Lock(), ExitStack(), 0

    @contextmanager
    def enter_block() -> Iterator[None]:
        nonlocal block_count
        with lock:
            if block_count == 0:
                stack.enter_context(contextmanager(generator)())
            block_count += 1
        try:
            yield
        finally:
            with lock:
                block_count -= 1
                if block_count == 0:
                    stack.close()

    return enter_block
