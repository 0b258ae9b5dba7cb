"""Build and copy large networks without computing or copying their weights."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

# timm's truncated normal distribution is `uniform_` followed by `erfinv_`.
INITIALIZER_NAMES = ("uniform_", "normal_", "kaiming_uniform_", "erfinv_")


class _ZeroInitializationMode(TorchFunctionMode):
    def __torch_function__(
        self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function.__name__ in INITIALIZER_NAMES:
            (tensor := args[0] if args else kwargs["tensor"]).detach().zero_()
            return tensor
        return function(*args, **kwargs or {})


@contextmanager
def skip_random_initialization() -> Iterator[None]:
    """Build modules whose weights will all be loaded. The caller's RNG state is preserved."""
    with torch.random.fork_rng(devices=[]), _ZeroInitializationMode():
        yield


def copy_with_shared_weights[T: nn.Module](module: T) -> T:
    """Return a deep copy whose parameters share their memory with those of `module`.

    Replacing, freezing or moving a parameter affects one module only, but training affects both.
    """
    aliases = {
        id(weight): nn.Parameter(weight.data, weight.requires_grad)
        for weight in module.parameters()
    }
    return deepcopy(module, aliases)
