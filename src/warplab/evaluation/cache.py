"""A disk cache of features and baseline scores, shared by all commands.

An entry is `KEY-CHECKSUM.npz`. One that is missing, corrupt or cannot be written is recomputed.
"""

import hashlib
import io
import json
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from filelock import FileLock
from numpy.typing import NDArray

from warplab.core.atomic_io import write_atomically
from warplab.core.hashing import hash_json
from warplab.core.project import get_cache_directory
from warplab.data.samples import Indices, Pixels
from warplab.evaluation.accumulator import PredictionAccumulator
from warplab.models.encoder import Encoder
from warplab.models.patch_pooling import PATCH_LAYERS

VERSION = 2  # increment when the same weights and pixels produce different features
MAX_CACHE_BYTES = 4 * 2**30  # the size limit; least recently used entries are evicted first
IMAGES, VALUES = "images", "values"
# Entries are indexed by layer and by preprocessed pixels, and exclude the classifier's head.
UNKEYED_SPEC_FIELDS = ("layer", "classes", "preprocessing", "patch_block")
LOCK_TIMEOUT_SECONDS = 10

Keys = NDArray[np.uint64]
Arrays = dict[str, NDArray[Any]]

_tensor_hashes: dict[int, str] = {}


def hash_images(images: Pixels) -> Keys:
    return np.array(
        [int.from_bytes(hashlib.sha256(x.data).digest()[:8]) for x in images], np.uint64
    )


def hash_network(encoder: Encoder, precision: torch.dtype, with_weights: bool = True) -> str:
    """Return a hash that is equal for encoders that compute equal features."""
    weights_hash = hash_tensors(encoder.backbone.state_dict().values() if with_weights else ())
    spec = {k: v for k, v in encoder.spec.to_dict().items() if k not in UNKEYED_SPEC_FIELDS}
    libraries = [timm.__version__, torch.__version__, version("torchvision")]
    runtime = [str(precision), encoder.device.type, libraries]
    return hash_json([VERSION, weights_hash, spec, runtime])


def hash_tensors(tensors: Iterable[torch.Tensor]) -> str:
    """Return the SHA-256 of `tensors`. It is recomputed if an address or a checksum differs."""
    tensors = list(tensors)
    arrays = [tensor.cpu().contiguous().numpy() for tensor in tensors]
    key = hash((*(tensor.data_ptr() for tensor in tensors), *map(_compute_checksum, arrays)))
    if key not in _tensor_hashes:
        digest = hashlib.sha256()
        for array in arrays:
            digest.update(array.data)
        _tensor_hashes[key] = digest.hexdigest()
    return _tensor_hashes[key]


def _compute_checksum(array: NDArray[Any]) -> int:
    """Return the sum of the words of `array`, which is several times as fast as SHA-256."""
    word_type = np.dtype(f"u{array.itemsize}")
    return int(array.view(word_type).sum(dtype=word_type))


class FeatureCache:
    """The cached features of one encoder, keyed by image hash."""

    def __init__(self, encoder: Encoder, precision: torch.dtype) -> None:
        self.name = hash_network(encoder, precision)
        # The arrays' names in an entry. Only the patch layers depend on the pooling's parameters,
        # so the other layers are shared with the same network without patch pooling.
        self.array_names = {layer: layer for layer in encoder.layers}
        if encoder.patch_pooling:
            pooling_hash = hash_tensors(encoder.patch_pooling.buffers())
            self.array_names |= {
                layer: f"{layer}-{encoder.spec.patch_block}-{pooling_hash}"
                for layer in PATCH_LAYERS
            }

    def read(self, keys: Keys, layers: Collection[str]) -> Iterator[tuple[Indices, Arrays]]:
        """Yield the indices into `keys` that each entry covers, with their features by layer."""

        names = {layer: self.array_names[layer] for layer in layers}

        def is_relevant(entry: Mapping[str, Any]) -> bool:
            return bool(np.isin(keys, entry[IMAGES]).any())

        for entry in _read_entries(self.name, is_relevant):
            if set(names.values()) <= entry.keys():  # skip entries that lack any of `layers`
                rows = {key: row for row, key in enumerate(entry[IMAGES].tolist())}
                indices = np.flatnonzero(np.isin(keys, entry[IMAGES]))
                entry_rows = [rows[key] for key in keys[indices].tolist()]
                yield indices, {layer: entry[name][entry_rows] for layer, name in names.items()}

    def write(self, keys: Keys, features: Mapping[str, Any]) -> None:
        arrays = {self.array_names[layer]: values for layer, values in features.items()}
        _write_entry(self.name, {IMAGES: keys, **arrays})


def get_cached_arrays(key: str, compute_arrays: Callable[[], Arrays]) -> Arrays:
    """Return the cached result of `compute_arrays`. `key` must cover all of its inputs."""
    for entry in _read_entries(f"arrays-{key}"):
        return entry
    _write_entry(f"arrays-{key}", arrays := compute_arrays())
    return arrays


def get_cached_scores(
    key: str, compute_scores: Callable[[], PredictionAccumulator]
) -> PredictionAccumulator:
    """Return the cached values and predictions of `compute_scores`, calling it on a cache miss.

    `key` must cover all of their inputs.
    """
    for entry in _read_entries(f"scores-{key}"):
        accumulator = PredictionAccumulator({})
        accumulator.values = json.loads(str(entry.pop(VALUES)))
        for name, predictions_per_repeat in entry.items():
            split, probe, layer = name.split()
            accumulator.predictions[split, probe, layer] = list(predictions_per_repeat)
        return accumulator
    accumulator = compute_scores()
    predictions = {" ".join(name): values for name, values in accumulator.predictions.items()}
    _write_entry(f"scores-{key}", {VALUES: json.dumps(accumulator.values), **predictions})
    return accumulator


def _get_directory() -> Path:
    return get_cache_directory() / "features"


def _compute_entry_name(key: str, content: bytes) -> str:
    """Return the file name, which includes a SHA-256 checksum of `key` and `content`.

    Zip's CRC is not enough: NumPy never reaches it if a corrupt header shrinks an array.
    """
    checksum = hashlib.sha256(key.encode())
    checksum.update(content)
    return f"{key}-{checksum.hexdigest()[:32]}.npz"


def _read_entries(
    key: str, is_relevant: Callable[[Mapping[str, Any]], bool] = lambda entry: True
) -> Iterator[Arrays]:
    """Yield the valid entries of `key` that satisfy `is_relevant`, and delete corrupt ones.

    `is_relevant` receives the unverified entry, loaded lazily, so that the others cost little I/O.
    """
    for path in _get_directory().glob(f"{key}-*.npz"):
        try:
            with path.open("rb") as file, np.load(file) as unverified:
                if not is_relevant(unverified):
                    continue
            content = path.read_bytes()
            is_valid = path.name == _compute_entry_name(key, content)
        except MemoryError:
            raise
        except Exception:  # zipfile and NumPy's header parser raise many types on corrupt input
            is_valid = False
        with suppress(OSError):  # the cache may be read-only
            if is_valid:
                os.utime(path)
            else:
                path.unlink()
        if is_valid:
            yield dict(np.load(io.BytesIO(content)))


def _write_entry(key: str, arrays: Mapping[str, Any]) -> None:
    np.savez(buffer := io.BytesIO(), **arrays)
    directory, content = _get_directory(), buffer.getvalue()
    with suppress(OSError):  # includes the lock's timeout
        directory.mkdir(parents=True, exist_ok=True)
        with FileLock(directory.with_suffix(".lock"), timeout=LOCK_TIMEOUT_SECONDS):
            # Every live writer holds the lock, so these files were left by killed processes.
            for orphan in directory.glob(".*.tmp"):
                orphan.unlink()
            with write_atomically(directory / _compute_entry_name(key, content)) as temporary:
                temporary.write_bytes(content)
            _evict_entries(directory)


def _evict_entries(directory: Path) -> None:
    file_stats, total_bytes = {path: path.stat() for path in directory.glob("*-*.npz")}, 0
    for path in sorted(file_stats, key=lambda path: -file_stats[path].st_mtime):
        size = file_stats[path].st_size
        if size <= MAX_CACHE_BYTES:  # an entry that can never fit must not evict the others
            total_bytes += size
        if max(size, total_bytes) > MAX_CACHE_BYTES:
            path.unlink(missing_ok=True)
