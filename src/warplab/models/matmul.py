"""Matrix multiplication through oneDNN. torch's default (MKL) does not use AVX-512 on AMD CPUs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from warplab.models.tf32 import set_tf32_for_device

MIN_ROW_COUNT = 64  # with fewer rows, reordering the weights costs more than oneDNN saves


def compute_dot_products(queries: Tensor, keys: Tensor) -> Tensor:
    """Return `queries @ keys.T`: Q×K, for Q×D queries and K×D keys."""
    return _multiply_with_conv2d(queries, keys) if keys.is_cpu else queries @ keys.T


def _multiply_with_conv2d(queries: Tensor, keys: Tensor, bias: Tensor | None = None) -> Tensor:
    image = keys[None, :, None].permute(0, 3, 1, 2)  # channels-last, with a pixel for each key
    return F.conv2d(image, queries[:, :, None, None], bias)[0, :, :, 0]


class _LinearAsConvMode(TorchFunctionMode):
    """Runs `F.linear` as a 1×1 convolution, which torch dispatches to oneDNN."""

    def __torch_function__(
        self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is F.linear and not kwargs and args[0].shape[:-1].numel() >= MIN_ROW_COUNT:
            x, weight, *bias = args
            return _multiply_with_conv2d(weight, x.flatten(0, -2), *bias).T.unflatten(
                0, x.shape[:-1]
            )
        return function(*args, **kwargs or {})


@contextmanager
def use_float32_inference(device: torch.device) -> Iterator[None]:
    """Disable gradients and TF32, so that results agree across devices. Use oneDNN on a CPU."""
    linear_mode = _LinearAsConvMode() if device.type == "cpu" else nullcontext()
    with torch.no_grad(), set_tf32_for_device(device, allowed=False), linear_mode:
        yield
