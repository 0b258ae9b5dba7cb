import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torchvision
from torch import nn

from warplab.models.backbones import build_backbone

PROGRAMS = Path(__file__).parents[1] / "programs"


def test_wrn_40_2_parameter_count_matches_paper():
    # 2,243,546 is the usual count with a 10-class head, which has 1,290 of them.
    assert sum(p.numel() for p in build_backbone("wrn-40-2", 3).parameters()) == 2_243_546 - 1290


LAYER_SHAPES = {
    "wrn-16-2": [(32, 32, 32), (64, 16, 16), (128, 8, 8), (128,)],
    "nin": [(96, 16, 16), (192, 8, 8), (192, 8, 8), (192, 8, 8), (192,)],
    "resnet18": [(64, 32, 32), (128, 16, 16), (256, 8, 8), (512, 4, 4), (512,)],
    "resnet50": [(256, 32, 32), (512, 16, 16), (1024, 8, 8), (2048, 4, 4), (2048,)],
}


@pytest.fixture(scope="module", params=LAYER_SHAPES)
def forward_pass(request):
    """Return a backbone's name, the backbone, an input and its feature maps at every layer."""
    torch.manual_seed(0)
    backbone, x = build_backbone(request.param, 3), torch.randn(2, 3, 32, 32)
    with torch.no_grad():
        backbone(3 * x + 1)  # moves BatchNorm's statistics away from the identity
        maps = backbone.eval().compute_feature_maps(x, dict(backbone.named_children()))
    return request.param, backbone, x, maps


def test_layers_have_expected_shapes(forward_pass):
    name, _, _, maps = forward_pass
    assert [tuple(value.shape[1:]) for value in maps.values()] == LAYER_SHAPES[name]


@torch.no_grad()
def test_batch_norm_folding_preserves_outputs(forward_pass):
    _, backbone, x, maps = forward_pass
    inference_copy = backbone.copy_for_inference(32)
    torch.testing.assert_close(
        inference_copy.compute_feature_maps(x, list(maps)), maps, atol=1e-3, rtol=1e-3
    )
    batch_norm_counts = [
        sum(isinstance(module, nn.BatchNorm2d) for module in network.modules())
        for network in (inference_copy, backbone)
    ]
    assert batch_norm_counts[0] < batch_norm_counts[1]


def test_blocks_after_requested_layer_are_skipped():
    backbone = build_backbone("wrn-10-1", 1)
    backbone.block2.register_forward_pre_hook(lambda *_: pytest.fail("block2 ran"))
    assert list(backbone.compute_feature_maps(torch.zeros(2, 1, 16, 16), ["block1"])) == ["block1"]


@torch.no_grad()
def test_resnet_matches_torchvision():
    backbone, reference = (
        build_backbone("resnet18", 3, small_stem=False),
        torchvision.models.resnet18(),
    )
    reference.fc = nn.Identity()
    reference.load_state_dict(
        {
            key: backbone.state_dict()[backbone_key.removeprefix("backbone.")]
            for key, (backbone_key, _) in backbone.get_library_key_map(None).items()
        }
    )
    x = torch.randn(2, 3, 64, 64)
    torch.testing.assert_close(backbone.eval()(x), reference.eval()(x))


def test_residual_shortcut_gradient_is_correct_for_few_channels_without_avx512(monkeypatch):
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "AVX2")
    program = PROGRAMS / "check_shortcut_gradient.py"
    assert subprocess.run([sys.executable, program]).returncode == 0
