"""Control TF32 convolutions, which make GPU results differ from CPU results in the third digit."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch


def set_tf32_for_device(device: torch.device, allowed: bool) -> AbstractContextManager[None]:
    return set_tf32(allowed) if device.type == "cuda" else nullcontext()


@contextmanager
def set_tf32(allowed: bool) -> Iterator[None]:
    """Allow or disallow TF32 in cuDNN within the context.

    torch has a legacy flag (`allow_tf32`) and newer ones (`fp32_precision`), and reading the legacy
    flag raises if they disagree. The caller may have set either, and torch.export reads the legacy
    flag. So this sets both, and reads only the newer ones.
    """
    cudnn: Any = torch.backends.cudnn
    previous_precisions = cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision

    def set_precision(conv: str, rnn: str) -> None:
        cudnn.allow_tf32 = conv == "tf32"
        cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision = conv, rnn

    precision = "tf32" if allowed else "ieee"
    set_precision(precision, precision)
    try:
        yield
    finally:
        set_precision(*previous_precisions)
