"""Resolve a MODEL argument to a weights file. torch is not imported until a model is loaded."""

import json
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError, safe_open

from warplab.core.atomic_io import has_content, has_fields
from warplab.core.config.job_specs import drop_non_semantic_keys
from warplab.core.config.schema import TIMM
from warplab.core.errors import WarplabError, WeightsUnavailableError
from warplab.core.hashing import hash_file, hash_json
from warplab.core.huggingface import hash_hub_file
from warplab.core.manifest import Manifest
from warplab.core.run_record import ModelLineage
from warplab.core.runs import CLASSIFIER_DIRECTORY, TRAIN_COMMAND, WEIGHTS, Run, is_run
from warplab.models import image_text_files

if TYPE_CHECKING:
    from warplab.models.encoder import Encoder

# In the order of timm's preference.
HUB_WEIGHTS_FILENAMES = ("model.safetensors", "pytorch_model.bin", "pytorch_model.pth", "model.pth")
ACCEPTED_REFERENCES = "a run directory, a models:/ URI, timm/NAME or a weights file"


@dataclass(frozen=True)
class ModelReference:
    reference: str  # the reference as the user wrote it
    name: str
    weights: Path
    hash: str  # of the weights file, and of the other files or settings that affect its output
    run: Run | None = None  # the run that produced the weights
    is_third_party: bool = False  # third-party weights, which have no warplab metadata
    architecture: str | None = None  # timm's name for third-party weights, if known
    license: str | None = None
    timm_config: dict[str, Any] | None = field(default=None, hash=False)  # as in `EncoderSpec`

    @property
    def path(self) -> Path:
        return self.run.folder if self.run else self.weights

    @property
    def has_text_encoder(self) -> bool:
        """Whether this is an image-text model, which `embed_texts` accepts."""
        return self.is_third_party and _is_image_text_weights(self.weights)

    @property
    def lineage(self) -> ModelLineage:
        """The model's entry in the lineage of a run that uses it."""
        entry = ModelLineage(name=self.name, hash=self.hash)
        if Path(self.reference).expanduser().exists():
            entry.path = str(self.path)
        else:  # the cache path of a download is not informative
            entry.source = self.reference
        if self.is_third_party:
            entry.license = self.origin["licence"]
            # The architecture decides the preprocessing.
            entry.cache_key = hash_json([self.hash, self.architecture])
            return entry
        if self.run:
            entry.run_id = self.run.record.id
        if origin := (read_metadata(self.weights) or {}).get("pretrained"):
            entry.pretrained = origin
        return entry

    @property
    def recipe_hash(self) -> str:
        """A hash of the training config and inputs, equal for models that differ only in seed."""
        if not self.run:
            return self.hash
        config, lineage = self.run.record.config, self.run.record.lineage
        inputs = (lineage.data, lineage.init, lineage.model)
        input_hashes = [source.hash if source else None for source in inputs]
        if lineage.teacher:
            input_hashes.append(lineage.teacher.hash)
        return hash_json([drop_non_semantic_keys(config) | {"seed": None}, input_hashes])

    @property
    def classes(self) -> list[str]:
        """The class names of a warplab classifier. Empty for any other model."""
        return (
            []
            if self.is_third_party
            else list((read_metadata(self.weights) or {}).get("classes") or ())
        )

    @property
    def origin(self) -> dict[str, str]:
        """The name, hash and license that models derived from these third-party weights record."""
        return {"name": self.name, "hash": self.hash, "licence": self.license or "unknown"}

    def load(self) -> "Encoder":
        """Load the encoder with its preprocessing, on the CPU and in eval mode."""
        from warplab.models.encoder import Encoder
        from warplab.models.pretrained import load_image_tower, load_pretrained

        if self.has_text_encoder:
            return load_image_tower(self.weights, self.origin)
        if self.is_third_party:
            return load_pretrained(self.weights, self.architecture, self.origin, self.timm_config)
        return Encoder.load(self.weights)


class ModelResolver:
    """Resolves each reference once, so that a registry alias is fixed for a whole command.

    `fetch` downloads a registered model version and returns its directory. A resolver can be
    pickled for a worker process.
    """

    def __init__(self, fetch: Callable[[str], Path] | None = None) -> None:
        self.fetch = fetch
        self._cache: dict[str, ModelReference | WeightsUnavailableError] = {}

    def __call__(self, reference: str | os.PathLike[str]) -> ModelReference:
        if (key := os.fspath(reference)) not in self._cache:
            try:
                self._cache[key] = self._resolve_reference(key)
            except WeightsUnavailableError as error:  # cached, to time out only once
                self._cache[key] = error
        if isinstance(result := self._cache[key], WeightsUnavailableError):
            raise result
        return result

    def copy(self) -> "ModelResolver":
        """Return a resolver that knows the references so far, and does not share later ones."""
        resolver = ModelResolver(self.fetch)
        resolver._cache = dict(self._cache)
        return resolver

    def get_hash(self, reference: str) -> str:
        """Return the model's hash. For cached Hub weights, this imports neither timm nor torch."""
        is_hub_name = reference.startswith(TIMM) and not Path(reference).exists()
        if is_hub_name and (cached_hash := _hash_cached_weights(reference)):
            return cached_hash
        return self(reference).hash

    def _resolve_reference(self, reference: str) -> ModelReference:
        if reference.startswith("models:/") and self.fetch:
            return _resolve_local_path(reference, self.fetch(reference))
        if (path := Path(reference).expanduser()).exists():
            return _resolve_local_path(reference, path)
        if reference.startswith(TIMM):
            return _resolve_hub_name(reference)
        hint = ""
        if reference.count("/") < 2 and not path.suffix:  # possibly a Hub ID or a bare timm name
            from warplab.models.backbones.timm_registry import find_closest_model_name

            if closest_name := find_closest_model_name(reference, pretrained=True):
                hint = f" Did you mean {TIMM}{closest_name}?"
        raise WarplabError(f"There is no model {reference}; give {ACCEPTED_REFERENCES}.{hint}")


def _resolve_local_path(reference: str, path: Path) -> ModelReference:
    if (manifest := Manifest.read(path)) and manifest.kind == TRAIN_COMMAND:
        path = path / CLASSIFIER_DIRECTORY
    weights = path
    if path.is_dir():
        is_hub_directory = has_fields(path / "config.json", "architecture")
        if not is_hub_directory and (path / image_text_files.CONFIG_FILENAME).exists():
            return _resolve_image_text_model(reference, path)
        candidates = [
            path / name for name in (HUB_WEIGHTS_FILENAMES if is_hub_directory else [WEIGHTS])
        ]
        weights = next(filter(has_content, candidates), candidates[0])
        if not has_content(weights):
            raise WarplabError(
                f"{reference} has no {weights.name}; give the --out of `pretrain` or `transfer`."
            )
    directory = weights.parent
    if _is_image_text_weights(weights):
        return _resolve_image_text_model(reference, directory)
    run = Run.open(directory) if weights.name == WEIGHTS and is_run(directory) else None
    if run or read_metadata(weights):
        return ModelReference(
            reference, run.record.name if run else path.stem, weights, hash_file(weights), run
        )
    from warplab.models.backbones.hub_config import read_hub_config
    from warplab.models.backbones.timm_registry import infer_architecture

    model_hash = hash_hub_file(weights)
    if not (config := read_hub_config(weights)):
        return ModelReference(
            reference, weights.stem, weights, model_hash, None, True, infer_architecture(weights)
        )
    name, timm_config = config.architecture, config.timm_config
    if timm_config:  # the same weights give other features with it
        model_hash = hash_json([model_hash, timm_config])
    return ModelReference(
        reference, name, weights, model_hash, None, True, name, config.license, timm_config
    )


def _is_image_text_weights(weights: Path) -> bool:
    config_path = weights.with_name(image_text_files.CONFIG_FILENAME)
    return weights.name == image_text_files.WEIGHTS_FILENAME and config_path.exists()


def _resolve_image_text_model(
    reference: str, directory: Path, name: str | None = None, license_name: str | None = None
) -> ModelReference:
    from warplab.models.backbones.open_clip_config import read_open_clip_config

    config = read_open_clip_config(directory / image_text_files.CONFIG_FILENAME)
    if missing_files := image_text_files.list_missing_files(directory):
        raise WarplabError(
            f"{directory} has no {' or '.join(missing_files)}; an image-text model needs "
            f"{', '.join(image_text_files.FILENAMES)}."
        )
    return ModelReference(
        reference,
        name or config.architecture,
        directory / image_text_files.WEIGHTS_FILENAME,
        image_text_files.hash_image_text_model(directory),
        is_third_party=True,
        architecture=config.architecture,
        license=license_name,
        timm_config=config.timm_config,
    )


def _resolve_hub_name(reference: str) -> ModelReference:
    if image_text_files.is_open_clip_name(name := reference.removeprefix(TIMM)):
        directory = image_text_files.download_image_text_model(name)
        return _resolve_image_text_model(reference, directory, name, image_text_files.HUB_LICENSE)
    from warplab.models.backbones.timm_registry import download_weights

    name, weights, license_name = download_weights(name)
    return ModelReference(
        reference, name, weights, hash_hub_file(weights), None, True, name, license_name
    )


@cache
def _hash_cached_weights(name: str) -> str | None:
    from huggingface_hub import try_to_load_from_cache

    if name.removeprefix(TIMM) in image_text_files.HUB_NAMES:
        file = try_to_load_from_cache(name, image_text_files.WEIGHTS_FILENAME)
        if not isinstance(file, str) or image_text_files.list_missing_files(Path(file).parent):
            return None
        return image_text_files.hash_image_text_model(Path(file).parent)
    with suppress(ValueError):  # `name` is not a valid repository ID
        file = try_to_load_from_cache(name, "model.safetensors")
        return hash_hub_file(Path(file)) if isinstance(file, str) else None
    return None


def read_metadata(weights: Path, key: str = "warplab") -> dict[str, Any] | None:
    """Return the JSON object under `key` in a safetensors file's metadata, or None if absent."""
    try:
        with safe_open(weights, "numpy") as file:
            return dict(json.loads((file.metadata() or {})[key]))
    except (SafetensorError, KeyError):
        return None
