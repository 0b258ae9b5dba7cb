"""A process pool whose workers divide one machine's threads and GPUs."""

import multiprocessing
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any

import torch

from warplab.core.errors import WarplabError
from warplab.core.process_setup import configure_allocator
from warplab.core.redaction import redact_output


def run_jobs[T](jobs: Sequence[Callable[[], T]], workers: int) -> list[T]:
    """Run the picklable `jobs` and return their results in order.

    With one worker or one job, they run in the calling process.
    """
    workers = min(workers, len(jobs))
    if workers <= 1:
        return [job() for job in jobs]
    context = multiprocessing.get_context("spawn")  # CUDA and OpenMP are not fork-safe
    rank_queue = context.SimpleQueue()
    for rank in range(workers):
        rank_queue.put(rank)
    thread_count = max(1, torch.get_num_threads() // workers)
    existing_children = set(multiprocessing.active_children())
    with ProcessPoolExecutor(
        workers, context, _initialize_worker, (rank_queue, thread_count)
    ) as pool:
        try:
            return [future.result() for future in [pool.submit(job) for job in jobs]]
        except BrokenProcessPool:
            raise WarplabError(
                "A worker process was killed, probably for lack of memory; repeat the command with "
                "fewer --workers to resume."
            ) from None
        except BaseException:
            for worker in set(multiprocessing.active_children()) - existing_children:
                worker.terminate()  # a training job saves a checkpoint before it exits
            raise


def _initialize_worker(rank_queue: Any, thread_count: int) -> None:
    redact_output()
    rank = rank_queue.get()
    if gpu_count := torch.cuda.device_count():
        os.environ["LOCAL_RANK"] = str(rank % gpu_count)
    torch.set_num_threads(thread_count)
    configure_allocator()
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    """Exit when the parent does: an orphan's lock on its run directory would block resuming."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
