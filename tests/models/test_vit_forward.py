"""The optimized forward pass of Vision Transformers."""

import pytest
import timm
import torch

from warplab.models.backbones.vit import compute_embedding
from warplab.models.matmul import use_float32_inference

CPU = torch.device("cpu")


@pytest.mark.parametrize("options", [{}, {"reg_tokens": 2, "init_values": 0.5}])
def test_optimized_vit_forward_matches_timm_embedding(options):
    model, x = (
        timm.create_model("test_vit", num_classes=0, **options).eval(),
        torch.rand(2, 3, 160, 160),
    )
    with use_float32_inference(CPU):
        embedding = compute_embedding(model, x)
    torch.testing.assert_close(embedding, model(x), atol=1e-5, rtol=0)
