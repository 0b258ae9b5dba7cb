"""Select the device and the precision."""

import logging
import os
import re
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from importlib.metadata import version

import torch
from torch import Tensor, nn

from warplab.core.errors import WarplabError
from warplab.models.tf32 import set_tf32_for_device

logger = logging.getLogger(__name__)
_warn_once = cache(logger.warning)

TORCH_PACKAGES = ("torch", "torchvision")
TORCH_INDEX_URL = "https://download.pytorch.org/whl"


def choose_device(name: str = "auto") -> torch.device:
    """Return the device for the setting `name`. `auto` uses the CPU if the GPU is unusable."""
    is_auto = name == "auto"
    if is_auto:
        has_mps = torch.backends.mps.is_available()
        # The count comes from the driver, so it includes a GPU that torch cannot initialize.
        name = "cuda" if torch.cuda.device_count() else "mps" if has_mps else "cpu"
    device = torch.device(name)
    if device.type == "cuda":
        index = int(os.environ.get("LOCAL_RANK", 0)) if device.index is None else device.index
        if index >= torch.cuda.device_count():
            raise WarplabError(f"There is no CUDA device {index}; set device=auto or cpu.")
        if error_message := _diagnose_gpu(index):
            if not is_auto:
                raise WarplabError(error_message)
            _warn_once(f"Using the CPU. {error_message}")
            return torch.device("cpu")
        torch.cuda.set_device(index)
        return torch.device("cuda", index)
    if device.type == "mps" and not torch.backends.mps.is_available():
        raise WarplabError("There is no MPS device; set device=auto or cpu.")
    return device


def _diagnose_gpu(index: int) -> str | None:
    """Return a one-line error with a hint if this torch build cannot use GPU `index`, else None."""
    try:
        with warnings.catch_warnings(action="ignore"):  # torch's own warning is very long
            major, minor = torch.cuda.get_device_capability(index)
    except RuntimeError as error:
        if not (version_match := re.search(r"too old \(found version (\d+)", str(error))):
            reason = re.split(r"\.\s|\n", str(error))[0].rstrip(".")
            return f"CUDA failed to initialize ({reason}); check the driver with `nvidia-smi`."
        driver_major, driver_minor = divmod(int(version_match[1]) // 10, 100)  # 12040 is 12.4
        alternative = f", or {_format_install_hint('cu126')}" if driver_major == 12 else ""
        return (
            f"The NVIDIA driver supports CUDA {driver_major}.{driver_minor}, and this PyTorch "
            f"needs {torch.version.cuda}; update the driver{alternative}."
        )
    targets = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    # Machine code (sm) runs on later GPUs of its major version, PTX (compute) on all later GPUs.
    if not targets or any(  # empty on ROCm, whose names do not match
        (int(target_major), int(target_minor)) <= (major, minor)
        and (kind == "compute" or int(target_major) == major)
        for kind, target_major, target_minor in targets
    ):
        return None
    # From torch.cuda.PYTORCH_RELEASES_CODE_CC, which older releases lack.
    build = "cu126" if major < 10 else "cu130"
    hint = "use a newer GPU" if major < 5 else _format_install_hint(build)
    return (
        f"This PyTorch has no kernels for the {torch.cuda.get_device_name(index)} (compute "
        f"capability {major}.{minor}); {hint}."
    )


def _format_install_hint(build: str) -> str:
    # Include the build in the version, or pip treats the requirement as already satisfied.
    requirements = (f"{name}=={version(name).partition('+')[0]}+{build}" for name in TORCH_PACKAGES)
    return f"run `pip install {' '.join(requirements)} --index-url {TORCH_INDEX_URL}/{build}`"


def choose_precision(device: torch.device, setting: str = "auto") -> torch.dtype:
    """Return the dtype. `auto` avoids emulated bfloat16, which is far slower than float32."""
    if setting != "auto":
        return torch.bfloat16 if setting == "bfloat16" else torch.float32
    if device.type == "cuda":
        has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        has_bfloat16 = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if has_bfloat16 else torch.float32


@contextmanager
def enable_cudnn_benchmark(device: torch.device, exact: bool) -> Iterator[None]:
    """Enable cuDNN's kernel autotuning within the context. `exact` disables TF32."""
    was_enabled = torch.backends.cudnn.benchmark
    torch.backends.cudnn.benchmark = True
    try:
        with set_tf32_for_device(device, allowed=not exact):
            yield
    finally:
        torch.backends.cudnn.benchmark = was_enabled


@contextmanager
def pad_single_pixel_maps(network: nn.Module) -> Iterator[None]:
    """Pad 1×1 inputs of strided convolutions within the context. Outputs are unchanged.

    For that shape, oneDNN's bfloat16 kernel returns uninitialized memory as the weight gradient.
    """

    def pad_input(_: nn.Module, inputs: tuple[Tensor]) -> Tensor | None:
        return nn.functional.pad(inputs[0], (0, 1, 0, 1)) if inputs[0].shape[-1] == 1 else None

    with ExitStack() as hooks:
        for module in network.modules():
            if isinstance(module, nn.Conv2d) and module.stride == (2, 2):
                hooks.enter_context(module.register_forward_pre_hook(pad_input))
        yield


def describe_device(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"CPU, {torch.get_num_threads()} threads" if device.type == "cpu" else device.type
