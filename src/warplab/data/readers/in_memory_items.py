"""Convert one element of an in-memory source: an image, a label, or a dataset item with both.

Tensors are recognized by their attributes, as this package does not import torch.
"""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from warplab.core.errors import WarplabError
from warplab.data.decode import ImageDecodeError
from warplab.data.decode.formats import ImageLike, resolve_image
from warplab.data.readers.columns import COLUMN_NAMES_BY_ROLE, normalize_column_name
from warplab.data.source import EncodedImage, normalize_label

# Normalized dict keys, in order of preference. Unlike in a table, pixels come before paths.
IMAGE_KEYS = ("image", "img", "pixelvalues", "x", *COLUMN_NAMES_BY_ROLE["image"])
LABEL_KEYS = (*COLUMN_NAMES_BY_ROLE["label"], "y")


class DatasetItem(NamedTuple):
    image: object
    label: object = None
    columns: Mapping[str, object] = {}  # the other entries of a dict, such as a group or a split


def is_tensor(value: object) -> bool:
    return hasattr(value, "detach") and hasattr(value, "cpu")


def to_image_like(image: Any) -> ImageLike:
    """Return `image` as a type that `decode_image` accepts; a tensor becomes a NumPy array.

    Raises:
        ImageDecodeError: `image` is not a path, bytes, a PIL image, an array or a dense tensor.
    """
    if isinstance(image, str | os.PathLike | bytes | Image.Image | np.ndarray):
        return image
    if is_tensor(image):
        tensor = image.detach().cpu()
        if tensor.is_floating_point() and tensor.element_size() < 4:  # NumPy has no bfloat16
            tensor = tensor.float()
        try:
            return np.asarray(tensor.numpy())
        except TypeError as error:  # a sparse or quantized tensor
            raise ImageDecodeError(str(error).rstrip(".")) from None
    if hasattr(image, "__array__"):
        return np.asarray(image)
    raise ImageDecodeError(
        f"its type is {type(image).__name__}; pass a path, a PIL image, an array or a tensor"
    )


def to_encoded_image(image: object, index: int) -> EncodedImage:
    """Return the element `index` of `images` in the form that the decode workers receive."""
    if isinstance(image, Mapping):  # Hugging Face's `Image(decode=False)`
        image = image.get("bytes") or image.get("path") or image
    try:
        return resolve_image(to_image_like(image))
    except ImageDecodeError as error:
        raise WarplabError(f"Cannot read images[{index}]: {error}.") from None


def unpack_item(item: object, index: int) -> DatasetItem:
    """Unpack an image, an `(image,)` or `(image, label)` tuple, or a dict."""
    if isinstance(item, Mapping):
        image_key, label_key = find_key(item, IMAGE_KEYS), find_key(item, LABEL_KEYS)
        if image_key is None:
            raise WarplabError(
                f"images[{index}] has the keys {', '.join(map(str, item))}; name the image's key "
                "`image`, and the label's `label`."
            )
        if image_key == "path" and item.get("bytes"):
            image_key = "bytes"
        columns = {str(key): item[key] for key in item if key not in (image_key, label_key)}
        return DatasetItem(item[image_key], item[label_key] if label_key else None, columns)
    if isinstance(item, tuple | list):
        if len(item) not in (1, 2):
            raise WarplabError(
                f"images[{index}] is a {type(item).__name__} of {len(item)} values; make each item "
                "an image or (image, label), and convert nested lists with np.array."
            )
        return DatasetItem(*item)
    return DatasetItem(item)


def find_key(mapping: Mapping[Any, object], candidates: Sequence[str]) -> str | None:
    """Return the key that matches the earliest of `candidates`, ignoring case and punctuation."""
    keys = {normalize_column_name(key): key for key in mapping if isinstance(key, str)}
    return next((keys[name] for name in candidates if name in keys), None)


def to_python_scalar(value: Any) -> object:
    """Unwrap a tensor, array or list with one element, and convert pandas's NA to None."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    while isinstance(value, list | tuple) and len(value) == 1:
        value = to_python_scalar(value[0])
    return None if type(value).__name__ == "NAType" else value


def parse_label(value: object, index: int, class_names: Sequence[str]) -> str | None:
    """Return the class name of image `index`, or None if it is unlabeled.

    A number is an index into `class_names`, unless that is empty.
    """
    value = to_python_scalar(value)
    if isinstance(value, list | tuple):
        raise WarplabError(
            f"The label of image {index} has {len(value)} values; pass one class for each image, "
            "such as labels.argmax(1) for one-hot labels."
        )
    if not (value is None or isinstance(value, str | bytes | int | float)):
        raise WarplabError(
            f"The label of image {index} has the type {type(value).__name__}; pass strings or "
            "integers."
        )
    label = normalize_label(value)
    if label is None or not isinstance(value, int | float):
        return label
    if isinstance(value, float) and not value.is_integer():
        raise WarplabError(
            f"The label of image {index} is {value:g}, which is not a class; pass strings or "
            "integers, as regression targets and soft labels are not supported."
        )
    if not class_names:
        return label
    if not 0 <= value < len(class_names):
        raise WarplabError(
            f"The label of image {index} is {label}, but there are {len(class_names)} class "
            f"names; pass 0 to {len(class_names) - 1}, -1 for an unlabelled image, or strings."
        )
    return class_names[int(value)]


def find_class_names(dataset: Any) -> tuple[str, ...]:
    """Return the names that the integer labels of `dataset` refer to, or () if it has none."""
    if getattr(dataset, "target_transform", None):  # its labels no longer index `classes`
        return ()
    if hasattr(dataset, "classes"):
        return _normalize_class_names(dataset.classes)
    if isinstance(features := getattr(dataset, "features", None), Mapping):  # Hugging Face
        label_feature = features.get(find_key(features, LABEL_KEYS))
        return _normalize_class_names(getattr(label_feature, "names", None))
    name_lists = set(map(find_class_names, get_wrapped_datasets(dataset))) - {()}
    if len(name_lists) > 1:
        raise WarplabError(
            "The concatenated datasets have different `classes`, so one index names several "
            "classes; return class names as the labels, or set `classes` on the ConcatDataset."
        )
    return name_lists.pop() if name_lists else ()


def get_wrapped_datasets(dataset: Any) -> Sequence[Any]:
    """Return the dataset inside a torch `Subset`, or those inside a `ConcatDataset`."""
    if hasattr(dataset, "indices") and hasattr(dataset, "dataset"):
        return [dataset.dataset]
    return list(dataset.datasets) if hasattr(dataset, "cumulative_sizes") else []


def _normalize_class_names(classes: Any) -> tuple[str, ...]:
    classes = classes.tolist() if hasattr(classes, "tolist") else classes
    if not isinstance(classes, list | tuple):  # such as a class count, or a dict
        return ()
    # torchvision's ImageNet has a tuple of synonyms for each class, and two classes named "crane".
    values = (", ".join(map(str, name)) if isinstance(name, tuple) else name for name in classes)
    names = [
        normalize_label(value, is_index=False) or str(index) for index, value in enumerate(values)
    ]
    counts = Counter(names)
    return tuple(
        name if counts[name] == 1 else f"{name} ({index})" for index, name in enumerate(names)
    )
