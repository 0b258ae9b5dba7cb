"""Read images and labels from Python objects: arrays, tensors, sequences and torch datasets."""

import hashlib
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from warplab.core.errors import WarplabError
from warplab.core.progress import Progress
from warplab.data.decode import Preprocessing
from warplab.data.decode.intensity import MAX_CLIPPED_VALUE_FRACTION, MAX_STANDARDIZED_VALUE
from warplab.data.decode.types import STANDARD_BAND_COUNTS, Raster
from warplab.data.decode_worker import hash_content
from warplab.data.readers.columns import parse_split_name
from warplab.data.readers.groups import get_group_kind, parse_group_keys
from warplab.data.readers.in_memory_containers import to_image_sequence, to_label_list
from warplab.data.readers.in_memory_items import (
    find_class_names,
    get_wrapped_datasets,
    is_tensor,
    parse_label,
    to_encoded_image,
    to_python_scalar,
    unpack_item,
)
from warplab.data.readers.labels import LabelTableRow, normalize_path, read_labels
from warplab.data.readers.source_resolution import (
    format_file_stat,
    make_dataset_name,
    slugify_name,
)
from warplab.data.readers.table import get_relative_path
from warplab.data.source import EncodedImage, ImageSource, SourceImage, escape_surrogates

DEFAULT_NAME = "images"
NORMALIZATION_SAMPLE_SIZE = 32


class Indexable(Protocol):
    """A container with `len()` and integer indexing: a tensor, a Series or a map-style Dataset."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: Any, /) -> Any: ...


# N×H×W, N×H×W×C or N×C×H×W values; a sequence of paths, PIL images, arrays or tensors; or a
# dataset whose items are images, (image, label) tuples or dicts.
InMemoryImages = NDArray[Any] | Sequence[Any] | Indexable
# N strings or integers. None, NaN, "" and -1 mark an unlabeled image.
InMemoryLabels = NDArray[Any] | Sequence[str | int | float | None] | Indexable


@dataclass(frozen=True)
class InMemorySource:
    images: ImageSource
    name: str
    hash: str  # of the pixels and labels; a file counts by its size and modification time
    files: Mapping[str, str]  # image name -> absolute path, for the images given as paths

    def has_files_in(self, directory: Path) -> bool:
        parents = {file.rpartition(os.sep)[0] for file in self.files.values()}
        directory = directory.resolve()
        return any(Path(parent).resolve().is_relative_to(directory) for parent in parents)

    def read_labels(self, label_tables: Sequence[str]) -> list[LabelTableRow]:
        """Read `label_tables`, in which a path may name an image's file in any spelling."""
        root = Path.cwd()
        if not (rows := read_labels(label_tables, root)):
            return []
        names = {
            normalize_path(get_relative_path(file, root)): normalize_path(name)
            for name, file in self.files.items()
        }
        return [
            row._replace(paths=(row.paths[0], names.get(row.paths[1], row.paths[1])))
            for row in rows
        ]


def open_in_memory(
    images: InMemoryImages,
    labels: InMemoryLabels | None = None,
    *,
    preprocessing: Preprocessing | None = None,
    allow_normalized: bool = False,
    class_names: tuple[str, ...] = (),
) -> InMemorySource:
    """Validate and hash `images` and `labels` in one pass, holding one image at a time.

    `labels` replace those in the items of a dataset. `preprocessing`, if known, determines whether
    a 3-D array is one image or a batch. Integer labels index `class_names`, unless the dataset has
    its own, or these are all numbers.

    Raises:
        WarplabError: An input is invalid, or tensors are normalized and not `allow_normalized`.
    """
    reader = _ItemReader(to_image_sequence(images, preprocessing), labels, class_names)
    if not allow_normalized:
        _validate_not_normalized(reader)
    hasher, files = hashlib.sha256(repr(reader.ordered_classes).encode()), {}
    file_count = 0
    with Progress("read") as progress:
        for index, item in enumerate(reader):
            metadata = item.path, item.label, item.split, item.group_keys
            hasher.update(ascii((metadata, _describe_content(item.image))).encode())
            if isinstance(item.image, str):
                files[item.path] = item.image
                file_count += 1
            progress.update((index + 1) / len(reader), index + 1)
    if file_count == len(reader) and not any(map(os.path.isfile, files.values())):
        raise WarplabError(
            f"No path in `images` is a file, such as {next(iter(files.values()))}; pass image "
            "paths that are absolute or relative to the working directory."
        )
    source = ImageSource(
        reader.__iter__, len(reader), reader.ordered_classes, get_item=reader.__getitem__
    )
    return InMemorySource(source, _make_name(images, files), hasher.hexdigest()[:16], files)


class _ItemReader:
    """Converts the elements of `images` on access, so that a dataset is never materialized."""

    def __init__(
        self, images: Indexable, labels: InMemoryLabels | None, class_names: tuple[str, ...]
    ) -> None:
        self.images = images
        self.labels = None if labels is None else to_label_list(labels, len(images))
        # Labels that are names replace the dataset's classes. Integer labels index them.
        has_named_labels = any(isinstance(label, str) and label for label in self.labels or ())
        self.class_names = () if has_named_labels else find_class_names(images)
        self.ordered_classes = self.class_names  # empty if `prepare` should sort the classes
        # With the names (1, 2, 3), the label 1 is a name and not an index.
        has_numeric_names = all(name.removeprefix("-").isdecimal() for name in class_names)
        if not (has_named_labels or self.class_names or has_numeric_names):
            self.class_names = class_names
            self.ordered_classes = class_names if self._has_integer_labels() else ()

    def _has_integer_labels(self) -> bool:
        """Return whether any of `labels` is a number, or without those, the first item's label."""
        labels = self.labels or [unpack_item(self.get_element(0), 0).label]
        return any(isinstance(to_python_scalar(label), int | float) for label in labels)

    def __len__(self) -> int:
        return len(self.images)

    def __iter__(self) -> Iterator[SourceImage]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, index: int) -> SourceImage:
        element, label, columns = unpack_item(self.get_element(index), index)
        image, name = to_encoded_image(element, index), f"{DEFAULT_NAME}#{index}"
        if isinstance(image, str):
            if isinstance(element, str | os.PathLike):
                name = escape_surrogates(image)
            image = os.path.abspath(os.path.expanduser(image))  # noqa: PTH100, PTH111 (faster)
        split = parse_split_name(to_python_scalar(columns.get("split")), f"images[{index}]")
        label = label if self.labels is None else self.labels[index]
        class_name = None if split == "unlabeled" else parse_label(label, index, self.class_names)
        group_keys = parse_group_keys(
            (key, to_python_scalar(value)) for key, value in columns.items() if get_group_kind(key)
        )
        return SourceImage(name, image, class_name, split, group_keys)

    def get_element(self, index: int) -> object:
        try:
            return self.images[index]
        except MemoryError:
            raise
        except Exception as error:  # from the user's `__getitem__`, whose traceback is kept
            cause = " ".join(f"{type(error).__name__}: {error}".split())
            raise WarplabError(
                f"images[{index}] raised an exception ({cause}); every index from 0 to "
                f"{len(self) - 1} must return an image."
            ) from error


def _describe_content(image: EncodedImage) -> object:
    """Return a value whose `repr` changes when `image` does."""
    if isinstance(image, str):
        return image, format_file_stat(image)
    if isinstance(image, Raster):
        values = image.values
        return hash_content(values), values.shape, values.dtype.str, image.alpha, image.is_array
    return hash_content(image)


def _validate_not_normalized(reader: _ItemReader) -> None:
    """Raise WarplabError if a sample of the images looks like the output of `Normalize`.

    The model would then expect those statistics, and read image files with shifted colors. NumPy
    arrays that are passed directly are exempt: like .npy files, they may hold signed measurements.
    """
    is_dataset = not isinstance(reader.images, np.ndarray | Sequence)
    ranges, clipped_fractions = [], []
    for index in range(0, len(reader), max(1, len(reader) // NORMALIZATION_SAMPLE_SIZE)):
        element = unpack_item(reader.get_element(index), index).image
        if not (is_dataset or is_tensor(element)):
            continue
        raster = to_encoded_image(element, index)
        if not (isinstance(raster, Raster) and raster.values.dtype.kind == "f"):
            return
        values = raster.values[np.isfinite(raster.values)]
        if raster.values.shape[2] in STANDARD_BAND_COUNTS and values.size:
            ranges.append((values.min(), values.max()))
            clipped_fractions.append(np.mean(np.abs(values - 0.5) > 0.6))
    if not ranges or np.mean(clipped_fractions) < MAX_CLIPPED_VALUE_FRACTION:
        return
    low, high = np.min(ranges), np.max(ranges)
    if low < 0 and max(-low, high) < MAX_STANDARDIZED_VALUE:
        raise WarplabError(
            f"The images have values from {low:.3g} to {high:.3g}, as after `Normalize`; remove "
            "that transform, as warplab normalizes its inputs, or set data.range if the values are "
            "measurements."
        )


def _make_name(images: object, files: Mapping[str, str]) -> str:
    """Name a dataset after its class, such as `mnist`, and files after their common directory."""
    while wrapped_datasets := get_wrapped_datasets(images):
        images = wrapped_datasets[0]
    if not (isinstance(images, Sequence) or hasattr(images, "shape")):
        return slugify_name(type(images).__name__)
    try:
        return make_dataset_name(Path(os.path.commonpath(list(files.values()))))
    except ValueError:  # there are no files, or they are on several Windows drives
        return DEFAULT_NAME
