"""Device selection with mocked `torch.cuda` queries; no GPU is used."""

import pytest
import torch

from warplab.core.errors import WarplabError
from warplab.training.device import choose_device

PYPI = "sm_75 sm_80 sm_86 sm_90 sm_100 sm_120"
CU126 = "sm_50 sm_60 sm_70 sm_75 sm_80 sm_86 sm_90"


@pytest.fixture
def mock_gpu(monkeypatch):
    def patch_cuda(capability, architectures=PYPI):
        def get_capability(_):
            if isinstance(capability, str):
                raise RuntimeError(capability)
            return capability

        for name, function in {
            "is_available": lambda: not isinstance(capability, str),
            "device_count": lambda: 1,
            "get_device_capability": get_capability,
            "get_device_name": lambda _: "GPU",
            "get_arch_list": architectures.split,
            "set_device": lambda _: None,
        }.items():
            monkeypatch.setattr(torch.cuda, name, function)

    return patch_cuda


@pytest.mark.parametrize(
    ("capability", "architectures", "hint"),
    [
        ((7, 0), PYPI, "+cu126 --index-url https://download.pytorch.org/whl/cu126"),
        ((6, 0), PYPI, "whl/cu126"),
        ((6, 1), PYPI, "whl/cu126"),
        ((3, 7), PYPI, "a newer GPU"),
        ((12, 0), CU126, "whl/cu130"),
        ("The NVIDIA driver on your system is too old (found version 12040).", PYPI, "cu126"),
        ("The NVIDIA driver on your system is too old (found version 11080).", PYPI, "driver."),
        ("CUDA unknown error. More\nlines", PYPI, "nvidia-smi"),
    ],
)
def test_unusable_gpu_falls_back_to_cpu_with_one_line_hint(
    mock_gpu, capsys, capability, architectures, hint
):
    mock_gpu(capability, architectures)
    assert choose_device().type == choose_device().type == "cpu"
    [line] = capsys.readouterr().err.splitlines()
    assert hint in line
    with pytest.raises(WarplabError) as error_info:
        choose_device("cuda")
    assert line == f"Using the CPU. {error_info.value}"


@pytest.mark.parametrize(
    ("capability", "architectures"),
    [
        ((7, 5), PYPI),
        ((8, 9), PYPI),
        ((12, 1), PYPI),
        ((6, 1), CU126),
        ((12, 0), "sm_90a compute_90"),
        ((9, 4), "gfx90a gfx942"),
    ],
)
def test_usable_gpu_is_selected_without_warning(mock_gpu, capsys, capability, architectures):
    mock_gpu(capability, architectures)
    assert choose_device() == torch.device("cuda", 0)
    assert not capsys.readouterr().err
