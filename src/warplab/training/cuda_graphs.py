"""CUDA graph capture: detect a step that cannot be captured, and recover from a failed capture."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten


class CaptureError(RuntimeError):
    """A capture failed. None of its kernels ran, and the device can run eager steps again."""


class HostAccessDetector(TorchDispatchMode):
    """Record the first host-device copy or synchronization, which a CUDA graph cannot contain.

    It sees operators, not the CUDA calls inside them, so `capture_graph` can still fail.
    """

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.host_access: str | None = None

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Keep running compiled modules as compiled."""
        return True

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        self.host_access = self.host_access or _describe_host_access(operator, args, kwargs)
        return operator(*args, **kwargs)


def _describe_host_access(operator: Any, args: Any, kwargs: dict[str, Any]) -> str | None:
    if not args or not isinstance(tensor := args[0], Tensor):
        return None
    if operator is aten._to_copy.default:
        copies = tensor.is_cpu != ((kwargs.get("device") or tensor.device).type == "cpu")
    elif operator is aten.copy_.default:
        copies = tensor.is_cpu != args[1].is_cpu
    else:  # torch.tensor(values, device=...) copies before it dispatches lift_fresh
        copies = operator is aten.lift_fresh.default and tensor.is_cuda
    if copies:
        return "copies a tensor between the CPU and the GPU"
    if tensor.is_cpu:
        return None
    if operator is aten.index.Tensor:  # tagged dynamic_output_shape, which holds only for masks
        indices = [index for index in args[1] if index is not None]
        synchronizes = any(index.is_cpu or index.dtype == torch.bool for index in indices)
    else:
        tags = torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape
        synchronizes = any(tag in operator.tags for tag in tags)
    return f"synchronizes with the CPU in {operator}" if synchronizes else None


def capture_graph(run_step: Callable[[], None], stream: torch.cuda.Stream) -> torch.cuda.CUDAGraph:
    """Capture `run_step` on `stream` without executing its kernels, or raise CaptureError."""
    graph, pool = torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle()
    try:
        # The outer context restores the current stream if ending the capture raises.
        with (
            torch.cuda.stream(stream),
            torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"),
        ):
            run_step()
    except RuntimeError as error:
        graph.reset()
        _reset_capture_state(stream.device.index, pool)
        # After an invalid CUDA call, ending the capture raises a second, generic error.
        raise CaptureError(str(error.__context__ or error).partition("\n")[0]) from error
    return graph


def _reset_capture_state(device_index: int, pool: tuple[int, int]) -> None:
    """Older releases of torch skip this cleanup when cudaStreamEndCapture returns an error."""
    with suppress(RuntimeError):  # raised if the allocator has already stopped using `pool`
        torch._C._cuda_endAllocateToPool(device_index, pool)
        torch._C._cuda_releasePool(device_index, pool)
    # A generator state that is still flagged as capturing rejects eager draws. A clone has no flag.
    generator = torch.cuda.default_generators[device_index]
    generator.graphsafe_set_state(generator.clone_state())
