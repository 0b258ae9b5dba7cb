"""Image-text models in open_clip's format: resolution, the image tower and the text tower."""

import hashlib
import json
import shutil
import subprocess
import sys
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import timm
import torch
from huggingface_hub import constants
from image_text_fixtures import (
    ARCHITECTURE,
    IMAGE_SIZE,
    MODEL_ARGS,
    TOKENS,
    WIDTH,
    create_tokenizer_json,
    write_tiny_image_text_model,
)
from model_fixtures import download_pretrained  # noqa: F401
from PIL import Image, ImageDraw
from safetensors.torch import load_file, save_file
from torch.nn import functional as F

import warplab
from warplab.core.errors import WarplabError, WeightsUnavailableError
from warplab.core.hashing import hash_file
from warplab.core.huggingface import hash_hub_file
from warplab.experiments.jobs.pretrain import pretrain
from warplab.models import text_encoder
from warplab.models.image_text_files import (
    CONFIG_FILENAME,
    FILENAMES,
    HUB_NAMES,
    TOKENIZER_FILENAME,
    WEIGHTS_FILENAME,
    is_open_clip_name,
)
from warplab.models.resolver import ModelResolver
from warplab.models.text_encoder import canonicalize_text, embed_texts, tokenize_texts

SIGLIP2 = "timm/ViT-B-16-SigLIP2"


@pytest.fixture(autouse=True)
def _use_empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("WARPLAB_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def directory(tmp_path):
    return write_tiny_image_text_model(tmp_path / "model")


@pytest.fixture
def model(directory):
    return ModelResolver()(directory)


@pytest.fixture
def hub_snapshot(directory, tmp_path, monkeypatch):
    """Put the tiny model in an offline Hub cache as `SIGLIP2`, and return its snapshot."""
    repository, commit = tmp_path / "hub" / f"models--{SIGLIP2.replace('/', '--')}", 40 * "a"
    snapshot = repository / "snapshots" / commit
    for path in (snapshot, repository / "blobs", repository / "refs"):
        path.mkdir(parents=True)
    (repository / "refs" / "main").write_text(commit)
    for filename in FILENAMES:
        digest = hashlib.sha256((directory / filename).read_bytes()).hexdigest()
        shutil.copy(directory / filename, repository / "blobs" / digest)
        (snapshot / filename).symlink_to(f"../../blobs/{digest}")
    monkeypatch.setenv("HF_HUB_CACHE", str(repository.parent))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(repository.parent))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    return snapshot


def set_config_field(directory, section, key, value):
    config = json.loads((directory / CONFIG_FILENAME).read_text())
    config["model_cfg"][section][key] = value
    (directory / CONFIG_FILENAME).write_text(json.dumps(config))


def test_image_tower_matches_timm_on_a_stretched_image(directory, model):
    weights = load_file(directory / WEIGHTS_FILENAME)
    trunk = timm.create_model(ARCHITECTURE, img_size=IMAGE_SIZE, **MODEL_ARGS).eval()
    trunk.load_state_dict({key: weights[f"visual.trunk.{key}"] for key in trunk.state_dict()})
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (40, 70, 3), np.uint8))
    pixels = np.array(image.resize((IMAGE_SIZE, IMAGE_SIZE), Image.Resampling.BICUBIC))
    expected = trunk(torch.tensor(pixels).permute(2, 0, 1)[None] / 127.5 - 1).detach()
    rng_state = torch.get_rng_state()
    encoder = model.load()
    np.testing.assert_allclose(encoder.embed(image), expected, atol=1e-4)
    assert torch.equal(torch.get_rng_state(), rng_state)
    assert encoder.spec.timm_config["model_args"] == MODEL_ARGS


def test_image_text_model_is_a_foundation(directory, shapes, make_config, tmp_path):
    config = make_config({"pretrain.method": "frozen", "pretrain.foundation": str(directory)})
    run = pretrain(config, shapes, tmp_path / "run")
    expected_weights = warplab.load(directory).backbone.state_dict()
    shutil.rmtree(directory)
    derived_model = ModelResolver()(run.folder)
    torch.testing.assert_close(derived_model.load().backbone.state_dict(), expected_weights)
    assert not derived_model.has_text_encoder


def test_text_embeddings_are_unit_length_and_independent_of_other_texts(model, monkeypatch):
    embeddings = embed_texts(model, ["a cat", "a dog", "A_Cat!", "猫 \udcff", "long " * 500, ""])
    assert (embeddings.shape, embeddings.dtype) == ((6, WIDTH), torch.float32)
    torch.testing.assert_close(embeddings.norm(dim=1), torch.ones(6))
    assert torch.equal(embeddings[0], embeddings[2])
    assert len(embeddings.unique(dim=0)) == 5
    monkeypatch.setenv("WARPLAB_CACHE", "other-cache")
    with torch.autocast("cpu"):
        assert torch.equal(embed_texts(model, ["a dog"])[0], embeddings[1])
    assert embed_texts(model, []).shape == (0, WIDTH)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("  Great_Pyrenees,\ta DOG. ", "great pyrenees a dog"),
        ("Jack-o’-lantern", "jackolantern"),
        ("E\u0301clair", "éclair"),
        ("猫，ＡＢ", "猫ab"),
        ("<eos>", "eos"),
    ],
)
def test_text_is_canonicalized(text, expected):
    assert canonicalize_text(text) == expected


@pytest.mark.parametrize(("end_token", "padding_id"), [("<eos>", 0), ("</s>", 1)])
def test_tokens_are_terminated_and_padded_or_truncated(end_token, padding_id):
    (path := Path("tokenizer.json")).write_text(json.dumps(create_tokenizer_json(end_token)))
    a, b, c = map(TOKENS.index, "abc")
    expected = [[a, 1, padding_id, padding_id], [a, b, c, 1]]
    assert tokenize_texts(path, ["a", "abcdef"], 4) == expected


def test_cached_texts_need_no_tokenizer_and_no_tower(model, monkeypatch):
    expected = embed_texts(model, ["cat", "dog"])
    monkeypatch.delattr(text_encoder, "tokenize_texts")
    monkeypatch.delattr(text_encoder, "TextTower")
    assert torch.equal(embed_texts(model, ["Dog", "cat"]), expected.flip(0))


def test_corrupt_or_unwritable_cache_does_not_change_embeddings(model):
    expected = embed_texts(model, ["cat"])
    (entry,) = Path("cache/texts").iterdir()
    for content in (b"", entry.read_bytes()[:-4] + bytes(4)):
        entry.write_bytes(content)
        assert torch.equal(embed_texts(model, ["cat"]), expected)
    shutil.rmtree("cache")
    Path("cache").touch()
    assert torch.equal(embed_texts(model, ["cat"]), expected)


def test_cache_is_keyed_by_model(model, tmp_path):
    other_model = ModelResolver()(write_tiny_image_text_model(tmp_path / "other", seed=1))
    assert not torch.allclose(embed_texts(model, ["cat"]), embed_texts(other_model, ["cat"]))


@pytest.mark.parametrize("filename", FILENAMES)
def test_hash_covers_every_file(directory, model, filename):
    with (directory / filename).open("a") as file:
        file.write(" ")
    assert ModelResolver()(directory).hash != model.hash


def test_weights_file_resolves_like_its_directory(model):
    from_file = ModelResolver()(model.lineage.path)
    assert from_file.has_text_encoder
    assert from_file.hash == model.hash


def test_hub_name_resolves_with_license_and_the_hash_of_its_files(hub_snapshot, model):
    hub_model = ModelResolver()(SIGLIP2)
    assert hub_model.has_text_encoder
    assert hub_model.origin == {
        "name": "ViT-B-16-SigLIP2",
        "hash": model.hash,
        "licence": "apache-2.0",
    }


def test_hash_of_cached_hub_model_imports_no_torch(hub_snapshot, model):
    program = (
        "import sys; from warplab.models.resolver import ModelResolver;"
        f"print(ModelResolver().get_hash({SIGLIP2!r}), 'torch' in sys.modules)"
    )
    output = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert output.split() == [model.hash, "False"]


def test_hub_blob_is_hashed_by_name_and_other_links_by_content(hub_snapshot):
    link = hub_snapshot / WEIGHTS_FILENAME
    expected, blob = hash_file(link), link.resolve()
    Path("other-link").symlink_to(blob)
    blob.write_bytes(b"other content")
    assert hash_hub_file(link) == expected
    assert hash_hub_file(Path("other-link")) == hash_file(blob) != expected


@pytest.mark.parametrize("filename", FILENAMES)
def test_failed_download_is_weights_unavailable_error(hub_snapshot, filename):
    (hub_snapshot / filename).unlink()
    with pytest.raises(WeightsUnavailableError, match=f"Cannot download {SIGLIP2} .*a directory"):
        ModelResolver()(SIGLIP2)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("timm/vit-b-16-siglip2", f"did you mean {SIGLIP2}\\?"),
        ("timm/ViT-B16-SigLIP2", f"did you mean {SIGLIP2}\\?"),
        ("timm/ViT-B-16-SigLIP2-naflex", "not a supported image-text model"),
        ("timm/MobileCLIP2-S0-OpenCLIP", "not a supported image-text model"),
        ("timm/vit_base_patch16_siglip_225", "did you mean timm/vit_base_patch16_siglip_2"),
    ],
)
def test_unknown_name_is_rejected_without_a_request(name, message, monkeypatch):
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", None)
    with pytest.raises(WarplabError, match=message):
        ModelResolver()(name)


def test_open_clip_names_and_timm_names_are_disjoint():
    assert all(map(is_open_clip_name, HUB_NAMES))
    assert not any(map(is_open_clip_name, timm.list_models() + timm.list_models(include_tags=True)))


@pytest.mark.parametrize(
    ("section", "key", "value", "message"),
    [
        ("vision_cfg", "timm_model_name", None, "supports only fixed-size SigLIP"),
        ("vision_cfg", "timm_proj", "linear", "timm_proj is linear, not none"),
        ("text_cfg", "pool_type", "argmax", "pool_type is argmax, not last"),
        ("vision_cfg", "timm_model_kwargs", {"unknown": 1}, "check its image_size"),
        ("vision_cfg", "timm_model_kwargs", MODEL_ARGS | {"depth": 3}, "not match vision_cfg"),
        ("text_cfg", "layers", 0, "not match text_cfg"),
        ("text_cfg", "layers", 2, "not match text_cfg"),
        ("text_cfg", "width", 8, "not match text_cfg"),
    ],
)
def test_unsupported_or_mismatched_config_is_rejected(directory, section, key, value, message):
    set_config_field(directory, section, key, value)
    with pytest.raises(WarplabError, match=message) as error:
        (model := ModelResolver()(directory)).load()
        embed_texts(model, ["cat"])
    assert "\n" not in str(error.value)


@pytest.mark.parametrize("filename", FILENAMES)
def test_truncated_file_is_reported(directory, filename):
    (directory / filename).write_bytes((directory / filename).read_bytes()[:100])
    with pytest.raises(WarplabError, match=f"{filename} is damaged"):
        embed_texts(ModelResolver()(directory), ["cat"])


def test_missing_file_is_reported(directory):
    (directory / TOKENIZER_FILENAME).unlink()
    with pytest.raises(WarplabError, match=f"has no {TOKENIZER_FILENAME}"):
        warplab.load(directory)


def test_tokenizer_with_larger_vocabulary_is_rejected(directory):
    weights = {key: value.clone() for key, value in load_file(directory / WEIGHTS_FILENAME).items()}
    weights["text.token_embedding.weight"] = torch.zeros(4, WIDTH)
    save_file(weights, directory / WEIGHTS_FILENAME)
    with pytest.raises(WarplabError, match=f"has no token {TOKENS.index('t')}"):
        embed_texts(ModelResolver()(directory), ["cat"])


def test_model_without_text_encoder_is_rejected(foundation):
    with pytest.raises(WarplabError, match="has no text encoder"):
        embed_texts(ModelResolver()(foundation), ["cat"])


@pytest.mark.slow
def test_siglip2_matches_drawings_to_their_descriptions(download_pretrained):  # noqa: F811
    model = ModelResolver()(download_pretrained(SIGLIP2))
    images, texts = [], []
    for color, shape in [("red", "circle"), ("blue", "square"), ("red", "square")]:
        images.append(image := Image.new("RGB", (224, 224), "white"))
        draw = ImageDraw.Draw(image)
        (draw.ellipse if shape == "circle" else draw.rectangle)((40, 40, 184, 184), color)
        texts.append(f"A {color}_{shape}.")
    text_embeddings = embed_texts(model, texts)
    similarities = F.normalize(torch.tensor(model.load().embed(images))) @ text_embeddings.T
    assert similarities.argmax(0).tolist() == similarities.argmax(1).tolist() == [0, 1, 2]
    # The first values of open_clip 4.3's embedding of "a blue square".
    expected = torch.tensor([-0.014211, -0.048071, 0.007502, 0.01399])
    torch.testing.assert_close(text_embeddings[1, :4], expected, atol=1e-5, rtol=0)
