"""Optimizations for timm's standard Vision Transformers."""

from typing import Any

import torch
from timm.layers.patch_dropout import PatchDropout
from timm.models.vision_transformer import Block, VisionTransformer
from torch import Tensor


def compute_embedding(model: Any, x: Tensor) -> Tensor:
    """Return `model(x)`. With class token pooling, run the last MLP on that token only."""
    is_standard_vit = type(model) is VisionTransformer and type(model.blocks[-1]) is Block
    if not (is_standard_vit and model.global_pool == "token" and len(model.blocks) > 1):
        return torch.as_tensor(model(x))
    ((patches, prefix_tokens),) = model.forward_intermediates(
        x,
        indices=[len(model.blocks) - 2],
        return_prefix_tokens=True,
        stop_early=True,
        output_fmt="NLC",
        intermediates_only=True,
    )
    tokens, last_block = torch.cat([prefix_tokens, patches], 1), model.blocks[-1]
    class_token = tokens[:, :1] + last_block.drop_path1(
        last_block.ls1(last_block.attn(last_block.norm1(tokens))[:, :1])
    )
    class_token = class_token + last_block.drop_path2(
        last_block.ls2(last_block.mlp(last_block.norm2(class_token)))
    )
    embedding: Tensor = model.forward_head(model.norm(class_token))
    return embedding


def set_patch_keep_rate(model: Any, keep_rate: float) -> None:
    if type(model) is VisionTransformer and keep_rate < 1:
        model.patch_drop = PatchDropout(1 - keep_rate, model.num_prefix_tokens).train(
            model.training
        )
