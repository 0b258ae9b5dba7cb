"""Decode a stream of images in order on all cores, with a bounded number of chunks in memory."""

import os
import time
from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import BrokenExecutor, Future
from contextlib import contextmanager

from warplab.core.errors import WarplabError
from warplab.data.decode import Preprocessing
from warplab.data.decode_worker import (
    DecodedChunk,
    ImageMemoryError,
    decode_chunk,
    initialize_worker,
)
from warplab.data.source import SourceImage, count_bytes

CHUNK_SECONDS = 0.05
CHUNK_IMAGES = 512
CHUNK_BYTES = 4 * 2**20
MIN_PARALLEL_SECONDS = 1.0  # remaining work that justifies workers; startup takes a third of it
MAX_WORKERS = 32
MEMORY_HINT = "free memory, downscale the largest images, or set LOKY_MAX_CPU_COUNT=1"

ChunkIterator = Generator[tuple[list[SourceImage], DecodedChunk], None, None]


def decode_items(
    items: Iterator[SourceImage], count: int, preprocessing: Preprocessing, for_dataset: bool
) -> ChunkIterator:
    """Yield each chunk of `items` with its decoded pixels and metadata.

    Decoding starts in this process, and moves to worker processes once the measured throughput
    shows that the rest of the `count` images justifies their startup time.
    """
    chunk_size, decoded_count, elapsed = 1, 0, 0.0
    while chunk := _read_chunk(items, chunk_size, preprocessing):
        start_time = time.perf_counter()
        with _report_memory_error(chunk):
            decoded = decode_chunk([item.image for item in chunk], preprocessing, for_dataset)
        elapsed += time.perf_counter() - start_time
        decoded_count += len(chunk)
        yield chunk, decoded
        chunk_size = max(
            1, min(2 * chunk_size, CHUNK_IMAGES, int(CHUNK_SECONDS * decoded_count / elapsed))
        )
        if (
            elapsed > 2 * CHUNK_SECONDS
            and (count - decoded_count) * elapsed / decoded_count > MIN_PARALLEL_SECONDS
        ):
            yield from _decode_in_workers(items, chunk_size, preprocessing, for_dataset)


def _decode_in_workers(
    items: Iterator[SourceImage], chunk_size: int, preprocessing: Preprocessing, for_dataset: bool
) -> ChunkIterator:
    # Use processes, because decoding small images is mostly Python code. loky's workers inherit
    # neither the output directory's lock nor CUDA state, and do not rerun the user's script.
    import loky

    worker_count = min(loky.cpu_count(), MAX_WORKERS)
    pool = loky.ProcessPoolExecutor(
        worker_count,
        initializer=initialize_worker,
        initargs=(os.getpid(),),
        env={"OPENBLAS_NUM_THREADS": "1"},
    )
    pending: deque[tuple[list[SourceImage], Future[DecodedChunk]]] = deque()
    try:
        while True:
            while len(pending) < 3 * worker_count and (
                chunk := _read_chunk(items, chunk_size, preprocessing)
            ):
                images = [item.image for item in chunk]
                pending.append(
                    (chunk, pool.submit(decode_chunk, images, preprocessing, for_dataset))
                )
            if not pending:
                return
            with _report_memory_error(pending[0][0]):
                decoded = pending[0][1].result()
            yield pending[0][0], decoded
            pending.popleft()
    except BrokenExecutor:
        location = f" at or shortly after {pending[0][0][0].path}" if pending else ""
        raise WarplabError(
            f"A decoding process died{location}, most likely out of memory; downscale the largest "
            "images, or set LOKY_MAX_CPU_COUNT=1 to decode one at a time."
        ) from None
    finally:
        pool.shutdown()


@contextmanager
def _report_memory_error(chunk: list[SourceImage]) -> Iterator[None]:
    try:
        yield
    except ImageMemoryError as error:
        path = chunk[error.args[0]].path
        raise WarplabError(f"Out of memory while decoding {path}; {MEMORY_HINT}.") from None


def _read_chunk(
    items: Iterator[SourceImage], chunk_size: int, preprocessing: Preprocessing
) -> list[SourceImage]:
    """Return the next `chunk_size` items, or fewer once they reach CHUNK_BYTES."""
    chunk: list[SourceImage] = []
    byte_count = 0
    for item in items:
        chunk.append(item)
        byte_count += preprocessing.size**2 * preprocessing.channels
        byte_count += len(item.image) if isinstance(item.image, str) else count_bytes(item.image)
        if len(chunk) >= chunk_size or byte_count >= CHUNK_BYTES:
            break
    return chunk
