"""Training batches. Step k's batch depends only on the seed and k, so resuming is exact."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from itertools import count
from math import prod

import numpy as np
import torch
from torch import Tensor

from warplab.data.samples import Indices, Samples
from warplab.training import distributed

MAX_MEMORY_FRACTION = 0.4  # of a GPU's free memory, for keeping the dataset on it
UPLOAD_CHUNK_BYTES = 2**26
BatchTensors = tuple[Tensor, Tensor, Tensor]  # images, labels, index


def iter_batches(
    samples: Samples, batch_size: int, seed: int, first_step: int, device: torch.device
) -> Iterator[BatchTensors]:
    """Yield this rank's shard of each shuffled batch indefinitely, dropping incomplete batches."""
    world_size = distributed.get_world_size()
    shard_size = batch_size // world_size
    steps_per_epoch = max(1, len(samples) // batch_size)
    fits_on_gpu = device.type == "cuda" and (
        prod(samples.shape) < MAX_MEMORY_FRACTION * torch.cuda.mem_get_info(device)[0]
    )

    @lru_cache(1)
    def get_epoch_indices(epoch: int) -> Tensor:
        permutation: Indices = np.random.default_rng([seed, epoch]).permutation(len(samples))
        batches = np.resize(permutation, (steps_per_epoch, world_size, shard_size))
        shards = batches[:, distributed.get_rank()]
        return torch.from_numpy(shards.copy()).to(device if fits_on_gpu else "cpu")

    def get_batch_indices(step: int) -> Tensor:
        return get_epoch_indices(step // steps_per_epoch)[step % steps_per_epoch]

    if fits_on_gpu:
        images = _copy_images_to_device(samples, device)
        labels = torch.from_numpy(samples.labels).to(device)
        return ((images[i], labels[i], i) for i in map(get_batch_indices, count(first_step)))
    return _prefetch_batches(samples, get_batch_indices, first_step, device)


def _copy_images_to_device(samples: Samples, device: torch.device) -> Tensor:
    images = torch.empty(samples.shape, dtype=torch.uint8, device=device)
    chunk_size = max(1, UPLOAD_CHUNK_BYTES // prod(samples.shape[1:]))
    for start in range(0, len(samples), chunk_size):
        chunk = slice(start, start + chunk_size)
        images[chunk] = torch.from_numpy(samples.get_images(chunk))
    return images


def _prefetch_batches(
    samples: Samples,
    get_batch_indices: Callable[[int], Tensor],
    first_step: int,
    device: torch.device,
) -> Iterator[BatchTensors]:
    is_cuda = device.type == "cuda"

    def read_batch(step: int) -> list[Tensor]:
        indices = get_batch_indices(step).numpy()
        return [
            torch.from_numpy(array)
            for array in (samples.get_images(indices), samples.labels[indices], indices)
        ]

    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(read_batch, first_step)
        for step in count(first_step + 1):
            batch, future = future.result(), executor.submit(read_batch, step)
            images, labels, indices = (
                (tensor.pin_memory() if is_cuda else tensor).to(device, non_blocking=is_cuda)
                for tensor in batch
            )
            yield images, labels, indices
