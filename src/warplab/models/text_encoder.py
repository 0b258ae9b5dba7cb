"""Embed texts with the text tower of a SigLIP or SigLIP 2 model, with a disk cache."""

import hashlib
import json
import string
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from torch.nn import functional as F

from warplab.core.atomic_io import write_atomically
from warplab.core.config.schema import TIMM
from warplab.core.errors import WarplabError
from warplab.core.hashing import hash_json
from warplab.core.project import get_cache_directory
from warplab.models.backbones.open_clip_config import TextTowerConfig, read_open_clip_config
from warplab.models.image_text_files import CONFIG_FILENAME, TOKENIZER_FILENAME
from warplab.models.resolver import ModelReference

CACHE_VERSION = 1  # increment when the same model and canonical text produce another embedding
CHECKSUM_BYTES = hashlib.sha256().digest_size
KEY_PREFIX = "text."
TOKEN_EMBEDDING_KEY = "text.token_embedding.weight"
# From the names of torch's TransformerEncoderLayer to those in open_clip's checkpoints.
KEY_REPLACEMENTS = {
    "layers.": "transformer.resblocks.",
    "self_attn": "attn",
    "linear1": "mlp.c_fc",
    "linear2": "mlp.c_proj",
    "norm1": "ln_1",
    "norm2": "ln_2",
}
FULLWIDTH_TO_ASCII = {code + 0xFEE0: code for code in range(0x21, 0x7F)}
PUNCTUATION_DELETIONS = str.maketrans("", "", string.punctuation + "‘’‚‛“”„‟ʼ")


def embed_texts(model: ModelReference, texts: Sequence[str]) -> Tensor:
    """Embed `texts` in the space of `model`'s image embedding.

    Returns:
        A float32 N×D tensor on the CPU, with rows of unit length, in the order of `texts`.

    Raises:
        WarplabError: If `model` has no text encoder, or if one of its files is damaged.
    """
    if isinstance(texts, str):
        raise TypeError("texts must be a sequence of strings, not a string")
    if not model.has_text_encoder:
        raise WarplabError(
            f"{model.reference} has no text encoder; give an image-text model, such as "
            f"{TIMM}ViT-B-16-SigLIP2."
        )
    if not texts:  # an empty result still has the embedding's width
        return embed_texts(model, [""])[:0]
    canonical_texts = [canonicalize_text(text) for text in texts]
    cache_paths = {text: _get_cache_path(model, text) for text in canonical_texts}
    embeddings = {
        text: embedding
        for text, path in cache_paths.items()
        if (embedding := _read_cache_entry(path)) is not None
    }
    if missing_texts := [text for text in cache_paths if text not in embeddings]:
        computed = _compute_embeddings(model.weights, missing_texts)
        for text, embedding in zip(missing_texts, computed, strict=True):
            embeddings[text] = embedding
            _write_cache_entry(cache_paths[text], embedding)
    return torch.stack([embeddings[text] for text in canonical_texts])


def canonicalize_text(text: str) -> str:
    """Return `text` in lower case, without punctuation, and with single spaces between words."""
    text = text.encode(errors="ignore").decode()  # an undecodable file name has lone surrogates
    text = unicodedata.normalize("NFC", text).translate(FULLWIDTH_TO_ASCII)
    return " ".join(text.replace("_", " ").translate(PUNCTUATION_DELETIONS).lower().split())


def tokenize_texts(tokenizer_path: Path, texts: Sequence[str], length: int) -> list[list[int]]:
    """Return `length` token IDs for each text: its first tokens, end-of-sequence, and padding."""
    from tokenizers import Tokenizer  # a cache hit does not need the library

    try:
        definition = json.loads(tokenizer_path.read_bytes()) | {"padding": None, "truncation": None}
        tokenizer: Any = Tokenizer.from_str(json.dumps(definition))
    except Exception as error:  # tokenizers 0.x raises no narrower type
        raise WarplabError(f"{tokenizer_path} is damaged ({error}); download it again.") from None
    if hasattr(tokenizer, "compile"):  # from 1.0, which transformers does not allow yet
        tokenizer = tokenizer.compile()
    end_id = tokenizer.encode("").ids[-1]
    # SigLIP 2 was trained with the padding token 0, and SigLIP with its end-of-sequence token.
    padding_id = 0 if tokenizer.id_to_token(end_id) == "<eos>" else end_id
    sequences = [[*tokenizer.encode(text).ids[:-1][: length - 1], end_id] for text in texts]
    return [token_ids + [padding_id] * (length - len(token_ids)) for token_ids in sequences]


class TextTower(nn.Module):
    """Maps N×L×W token embeddings to N×D. Attention is bidirectional and includes the padding."""

    def __init__(self, config: TextTowerConfig, output_width: int) -> None:
        super().__init__()
        self.positional_embedding = nn.Parameter(torch.empty(config.context_length, config.width))
        # Not nn.GELU, for which the layer's fused inference kernel ignores `approximate`.
        activation = partial(F.gelu, approximate=config.gelu_approximation)
        self.layers = nn.Sequential()
        for _ in range(config.layer_count):
            layer = nn.TransformerEncoderLayer(
                config.width,
                config.head_count,
                config.mlp_width,
                dropout=0.0,
                activation=activation,
                layer_norm_eps=config.norm_epsilon,
                batch_first=True,
                norm_first=True,
            )
            self.layers.append(layer)
        self.ln_final = nn.LayerNorm(config.width, config.norm_epsilon)
        self.text_projection = (
            nn.Linear(config.width, output_width) if config.has_projection else nn.Identity()
        )

    def forward(self, token_embeddings: Tensor) -> Tensor:
        hidden_states = self.layers(token_embeddings + self.positional_embedding)
        embeddings: Tensor = self.text_projection(self.ln_final(hidden_states[:, -1]))
        return embeddings


def _compute_embeddings(weights_path: Path, texts: Sequence[str]) -> Iterator[Tensor]:
    """Yield each text's embedding. Texts are not batched, so no result depends on the others."""
    config = read_open_clip_config(weights_path.with_name(CONFIG_FILENAME)).text_tower
    tokenizer_path = weights_path.with_name(TOKENIZER_FILENAME)
    sequences = tokenize_texts(tokenizer_path, texts, config.context_length)
    tower = _load_tower(weights_path, config)
    with safe_open(weights_path, "pt") as file:
        table = file.get_slice(TOKEN_EMBEDDING_KEY)  # 786 MB in SigLIP 2; only some rows are read
        if (largest_id := max(map(max, sequences))) >= table.get_shape()[0]:
            raise WarplabError(
                f"{tokenizer_path} does not match {weights_path.name}, which has no token "
                f"{largest_id}; take both from the same repository."
            )
        for token_ids in sequences:
            rows = torch.cat([table[token_id : token_id + 1] for token_id in token_ids]).float()
            with torch.no_grad(), torch.autocast("cpu", enabled=False):
                embedding = F.normalize(tower(rows[None]))[0]
            yield embedding


def _load_tower(weights_path: Path, config: TextTowerConfig) -> TextTower:
    try:
        with safe_open(weights_path, "pt") as file:
            (output_width,) = file.get_slice("visual.trunk.norm.weight").get_shape()
            with torch.device("meta"):  # no allocation and no random initialization
                tower = TextTower(config, output_width)
            state = {key: file.get_tensor(_get_checkpoint_key(key)) for key in tower.state_dict()}
            stored_count = sum(key.startswith(KEY_PREFIX) for key in file.keys())  # noqa: SIM118
        if stored_count != len(state) + 1:  # the token embedding is not in `state`
            raise RuntimeError(f"{stored_count} text tensors, expected {len(state) + 1}")
        tower.load_state_dict(state, assign=True)
    except (SafetensorError, RuntimeError, AssertionError) as error:
        reason = str(error).strip().splitlines()[-1].strip()
        raise WarplabError(
            f"{weights_path} is damaged or does not match text_cfg in {CONFIG_FILENAME} "
            f"({reason}); download both again."
        ) from None
    return tower.float().eval()


def _get_checkpoint_key(key: str) -> str:
    for torch_name, open_clip_name in KEY_REPLACEMENTS.items():
        key = key.replace(torch_name, open_clip_name)
    return KEY_PREFIX + key


def _get_cache_path(model: ModelReference, text: str) -> Path:
    return get_cache_directory() / "texts" / f"{model.hash}-{hash_json([CACHE_VERSION, text])}.bin"


def _read_cache_entry(path: Path) -> Tensor | None:
    """Return the embedding at `path`, or None if the file is missing or corrupt."""
    with suppress(OSError):
        content = path.read_bytes()
        checksum, values = content[:CHECKSUM_BYTES], content[CHECKSUM_BYTES:]
        if checksum == hashlib.sha256(values).digest():
            return torch.frombuffer(bytearray(values), dtype=torch.float32)
    return None


def _write_cache_entry(path: Path, embedding: Tensor) -> None:
    """Write a checksum and the values. With the checksum, concurrent writers need no lock."""
    values = embedding.numpy().tobytes()
    with suppress(OSError), write_atomically(path) as temporary_path:  # the cache may be read-only
        temporary_path.write_bytes(hashlib.sha256(values).digest() + values)
