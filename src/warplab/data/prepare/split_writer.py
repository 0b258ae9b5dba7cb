"""Write decoded images into the split directories of a prepared dataset."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.format import write_array_header_1_0
from numpy.typing import NDArray
from PIL import Image

from warplab.core.atomic_io import write_json
from warplab.core.config.data import SPLITS
from warplab.core.hashing import hash_json
from warplab.data.duplicates import ImageIdentifiers
from warplab.data.prepare.decode_buffer import DecodeBuffer
from warplab.data.samples import NO_LABEL, Pixels
from warplab.data.split_metadata import IDENTITIES_FILE


def write_splits(
    directory: Path,
    decode_buffer: DecodeBuffer,
    identities: ImageIdentifiers,
    splits: Sequence[str],
    classes: list[str],
    pretraining_splits: set[str],
    flip: bool,
) -> dict[str, Any]:
    """Write each split's files, and return the `hash`, `counts`, `mean` and `std` of dataset.json.

    The per-channel mean and standard deviation are computed over `pretraining_splits`.
    """
    split_indices = np.array(
        [SPLITS.index(split) if split in SPLITS else -1 for split in splits], np.int8
    )
    masks = {name: split_indices == i for i, name in enumerate(SPLITS)}
    counts = {name: int(mask.sum()) for name, mask in masks.items()}
    class_indices: dict[str | None, int] = {name: i for i, name in enumerate(classes)}
    hashes, files = {}, {}
    histogram = np.zeros((decode_buffer.preprocessing.channels, 256), np.int64)
    with ExitStack() as stack:
        for name, mask in masks.items():
            records = [decode_buffer.records[i] for i in np.flatnonzero(mask).tolist()]
            labels = [class_indices.get(record.label, NO_LABEL) for record in records]
            write_json(directory / name / "paths.json", [record.path for record in records])
            np.save(directory / name / "labels.npy", np.array(labels, "<i8"))
            np.save(directory / name / IDENTITIES_FILE, identities[mask])
            grouping_fields = [
                identities[field][mask].tolist() for field in ("unit", "group", "chosen")
            ]
            hashes[name] = hash_json(
                [labels, [record.pixel_hash for record in records], grouping_fields]
            )
            files[name] = stack.enter_context((directory / name / "images.npy").open("wb"))
            shape = (len(records), *decode_buffer.image_shape)
            header = {"descr": "|u1", "fortran_order": False, "shape": shape}
            write_array_header_1_0(files[name], header)
        start = 0
        for block in decode_buffer.iter_blocks():
            for name, mask in masks.items():
                images = block[mask[start : start + len(block)]]
                files[name].write(images.data)
                if name in pretraining_splits and len(images):
                    histogram += _compute_histogram(images)
            start += len(block)
    levels, frequencies = np.arange(256), histogram / histogram.sum(axis=1, keepdims=True)
    mean = frequencies @ levels
    std = np.sqrt((frequencies * (levels - mean[:, None]) ** 2).sum(axis=1))
    return {
        "hash": hash_json(
            [
                hashes,
                classes,
                decode_buffer.preprocessing.to_dict(),
                sorted(pretraining_splits),
                flip,
            ]
        ),
        "counts": counts,
        "mean": mean.round(4).tolist(),
        "std": std.clip(min=1).round(4).tolist(),  # a divisor; constant channels would give 0
    }


def _compute_histogram(images: Pixels) -> NDArray[np.int64]:
    """Return C×256 counts, using Pillow, which is several times faster than NumPy for uint8."""
    rows = images.reshape(len(images), -1, images.shape[3])
    planes = [rows] if rows.shape[2] == 3 else rows.transpose(2, 0, 1)
    counts = [Image.fromarray(np.ascontiguousarray(plane)).histogram() for plane in planes]
    return np.array(counts, np.int64).reshape(-1, 256)
