"""The inference loop: batching, device transfer, precision and gradient mode."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from enum import Enum, auto
from itertools import batched

import numpy as np
import torch
from torch import Tensor

from warplab.data.samples import Pixels, Samples
from warplab.models.matmul import use_float32_inference

Images = Samples | Pixels | Iterable[Pixels]  # uint8: N×H×W×C, or an iterable of H×W×C


class Precision(Enum):
    STRICT_FLOAT32 = auto()  # without TF32, so that results agree across devices
    FLOAT32 = auto()  # with torch's current backend settings, which may allow TF32
    BFLOAT16 = auto()  # mixed precision, by autocast


def run_inference[Output](
    forward: Callable[[Tensor], Output],
    images: Images,
    *,
    batch_size: int,
    device: torch.device,
    precision: Precision = Precision.STRICT_FLOAT32,
) -> Iterator[Output]:
    """Yield the output of `forward` for each batch of `images`, computed without gradients.

    `forward` receives uint8 B×H×W×C tensors on `device`, with B <= `batch_size`. The precision and
    the gradient mode apply only while it runs, and not to the caller's code between batches.
    """
    for batch in iter_image_batches(images, batch_size, device):
        with _use_precision(precision, device):
            output = forward(batch)
        yield output


def iter_image_batches(images: Images, batch_size: int, device: torch.device) -> Iterator[Tensor]:
    """Yield uint8 tensors of up to `batch_size` images on `device`, reading `images` lazily."""
    arrays: Iterable[Pixels]
    if isinstance(images, Samples | np.ndarray):
        get_rows = images.get_images if isinstance(images, Samples) else images.__getitem__
        starts = range(0, len(images), batch_size)
        arrays = (get_rows(slice(start, start + batch_size)) for start in starts)
    else:
        arrays = map(np.stack, batched(images, batch_size))
    for array in arrays:
        yield torch.from_numpy(array).to(device)


@contextmanager
def _use_precision(precision: Precision, device: torch.device) -> Iterator[None]:
    if precision is Precision.STRICT_FLOAT32:
        with use_float32_inference(device):
            yield
    elif precision is Precision.BFLOAT16:
        with torch.no_grad(), torch.autocast(device.type, torch.bfloat16):
            yield
    else:
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            yield
