"""A tiny image-text model in open_clip's format, a substitute for SigLIP 2 in fast tests."""

import json
import string
from pathlib import Path

import timm
import torch
from safetensors.torch import save_file

ARCHITECTURE = "vit_base_patch16_siglip_224"
IMAGE_SIZE = 32
WIDTH = 16  # of both towers and of the embedding
CONTEXT_LENGTH = 64
MODEL_ARGS = {"patch_size": 8, "embed_dim": WIDTH, "depth": 2, "num_heads": 2}
TOKENS = ["<pad>", "<eos>", "<unk>", *string.ascii_lowercase, *string.digits, " "]


def write_tiny_image_text_model(directory: Path, seed: int = 0) -> Path:
    """Write a model with random weights and a token per character, and return `directory`.

    The directory is a MODEL. Its text embeddings are unrelated to its image embeddings.
    """
    directory.mkdir(parents=True, exist_ok=True)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        save_file(_create_weights(), directory / "open_clip_model.safetensors")
    (directory / "open_clip_config.json").write_text(json.dumps(_create_config()))
    (directory / "tokenizer.json").write_text(json.dumps(create_tokenizer_json()))
    return directory


def create_tokenizer_json(end_token: str = "<eos>") -> dict:
    tokens = [end_token if token == "<eos>" else token for token in TOKENS]
    template = [
        {"Sequence": {"id": "A", "type_id": 0}},
        {"SpecialToken": {"id": end_token, "type_id": 0}},
    ]
    return {
        "version": "1.0",
        "added_tokens": [],
        "model": {
            "type": "BPE",
            "unk_token": "<unk>",
            "vocab": {token: index for index, token in enumerate(tokens)},
            "merges": [],
        },
        "post_processor": {
            "type": "TemplateProcessing",
            "single": template,
            "pair": [*template, {"Sequence": {"id": "B", "type_id": 1}}],
            "special_tokens": {end_token: {"id": end_token, "ids": [1], "tokens": [end_token]}},
        },
    }


def _create_config() -> dict:
    return {
        "model_cfg": {
            "embed_dim": WIDTH,
            "vision_cfg": {
                "image_size": IMAGE_SIZE,
                "timm_model_name": ARCHITECTURE,
                "timm_model_kwargs": MODEL_ARGS,
                "timm_pool": "map",
                "timm_proj": "none",
            },
            "text_cfg": {
                "context_length": CONTEXT_LENGTH,
                "vocab_size": len(TOKENS),
                "tokenizer_kwargs": {"clean": "canonicalize"},
                "width": WIDTH,
                "heads": 2,
                "layers": 1,
                "no_causal_mask": True,
                "proj_bias": True,
                "pool_type": "last",
                "norm_kwargs": {"eps": 1e-6},
                "act_kwargs": {"approximate": "tanh"},
            },
        },
        "preprocess_cfg": {
            "mean": [0.5] * 3,
            "std": [0.5] * 3,
            "interpolation": "bicubic",
            "resize_mode": "squash",
        },
    }


def _create_weights() -> dict[str, torch.Tensor]:
    trunk = timm.create_model(ARCHITECTURE, img_size=IMAGE_SIZE, **MODEL_ARGS)
    weights = {f"visual.trunk.{key}": value for key, value in trunk.state_dict().items()}
    block = "transformer.resblocks.0"
    modules = {
        f"{block}.ln_1": torch.nn.LayerNorm(WIDTH),
        f"{block}.attn": torch.nn.MultiheadAttention(WIDTH, 2),
        f"{block}.ln_2": torch.nn.LayerNorm(WIDTH),
        f"{block}.mlp.c_fc": torch.nn.Linear(WIDTH, 4 * WIDTH),
        f"{block}.mlp.c_proj": torch.nn.Linear(4 * WIDTH, WIDTH),
        "ln_final": torch.nn.LayerNorm(WIDTH),
        "text_projection": torch.nn.Linear(WIDTH, WIDTH),
        "token_embedding": torch.nn.Embedding(len(TOKENS), WIDTH),
    }
    for name, module in modules.items():
        weights |= {f"text.{name}.{key}": value for key, value in module.state_dict().items()}
    weights["text.positional_embedding"] = 0.1 * torch.randn(CONTEXT_LENGTH, WIDTH)
    return weights
