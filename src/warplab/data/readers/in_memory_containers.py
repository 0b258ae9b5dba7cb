"""Validate the containers of an in-memory source, before any element is read."""

import os
from collections.abc import Mapping, Sequence, Sized
from typing import Any

import numpy as np
from PIL import Image

from warplab.core.errors import WarplabError
from warplab.data.decode import Preprocessing
from warplab.data.decode.arrays import format_shape, is_one_image
from warplab.data.decode.types import STANDARD_BAND_COUNTS

SINGLE_IMAGE_TYPES = (str, os.PathLike, bytes, Image.Image)


def unpack_source(source: Any) -> tuple[Any, Any]:
    """Return (images, labels). A tuple of two is such a pair, unless it holds two image files."""
    if not (isinstance(source, tuple) and len(source) == 2):
        return source, None
    if all(isinstance(element, SINGLE_IMAGE_TYPES) for element in source):
        return source, None
    images, labels = source
    if isinstance(images, str | os.PathLike) and labels is not None:
        raise WarplabError(
            f"A sequence of labels cannot be matched with the images in {images}; pass a list of "
            "image paths with it, or set data.labels to a CSV with `path` and `label` columns."
        )
    return images, labels


def to_image_sequence(images: Any, preprocessing: Preprocessing | None) -> Any:
    """Return `images` as a non-empty container that is indexed by position."""
    if reason := _explain_unsupported_container(images):
        raise WarplabError(f"`images` is {reason}.")
    if isinstance(shape := getattr(images, "shape", None), tuple) and hasattr(images, "dtype"):
        if len(shape) == 1 and getattr(images.dtype, "kind", None) in ("O", "U", "T"):
            images = images.tolist()  # a Series is indexed by key, not by position
        else:
            _validate_batch_shape(shape, preprocessing)
    if not len(images):
        raise WarplabError("`images` is empty; pass at least one image.")
    return images


def to_label_list(labels: Any, image_count: int) -> Sequence[object]:
    """Return one unvalidated label for each of `image_count` images."""
    if isinstance(labels, str | bytes | os.PathLike):
        raise WarplabError(
            f"`labels` is the single value {labels!r}; pass one label for each image, or set "
            "data.labels to the path of a table."
        )
    if hasattr(labels, "tolist"):
        values = labels.tolist()
    elif hasattr(labels, "__array__"):  # such as a DataFrame with one column
        values = np.asarray(labels).tolist()
    else:
        values = labels
    if isinstance(values, Mapping) or not _is_indexable(values):
        raise WarplabError(
            f"`labels` has the type {type(labels).__name__}; pass a list, array, tensor or Series "
            "with one label for each image."
        )
    if len(values) != image_count:
        raise WarplabError(
            f"There are {image_count:,} images but {len(values):,} labels; pass one for each "
            "image, with None for an unlabelled one."
        )
    return [values[index] for index in range(image_count)]


def _is_indexable(container: object) -> bool:
    return isinstance(container, Sized) and hasattr(container, "__getitem__")


def _explain_unsupported_container(images: object) -> str | None:
    """Return what `images` is and the fix, or None if it can be indexed by position."""
    type_names = {base.__name__ for base in type(images).__mro__}
    if isinstance(images, SINGLE_IMAGE_TYPES):
        return "a single image; pass a list of images"
    if "DataLoader" in type_names:
        return "a DataLoader; pass its dataset, `loader.dataset`"
    if "IterableDataset" in type_names:
        return "an IterableDataset, which cannot be indexed; pass `list(images)`"
    if "DataFrame" in type_names:
        return 'a DataFrame; pass its columns, such as (frame["path"], frame["label"])'
    if isinstance(images, Mapping):
        return "a dict; pass one of its values, such as the training split"
    if not _is_indexable(images):
        return (
            f"of type {type(images).__name__}, which has no len() or no indexing; pass an array, a "
            "tensor, a list of paths or images, or a map-style Dataset"
        )
    return None


def _validate_batch_shape(shape: tuple[int, ...], preprocessing: Preprocessing | None) -> None:
    if len(shape) not in (3, 4):
        raise WarplabError(
            f"`images` has the shape {tuple(shape)}; pass a batch, N×H×W, N×H×W×C or N×C×H×W."
        )
    if len(shape) == 3 and (shape[0] in STANDARD_BAND_COUNTS or is_one_image(shape, preprocessing)):
        raise WarplabError(
            f"`images` is {format_shape(shape)}, like a single image; pass a batch with four axes, "
            "N×H×W×C or N×C×H×W."
        )
