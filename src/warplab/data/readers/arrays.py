"""Read images and labels from npy and npz arrays."""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from warplab.core.errors import WarplabError
from warplab.data.decode import ImageDecodeError, Preprocessing
from warplab.data.decode.arrays import (
    MAX_UNAMBIGUOUS_BANDS,
    MIN_TYPICAL_SIDE,
    infer_band_axis,
    is_channels_last,
    is_one_image,
)
from warplab.data.readers.columns import COLUMN_NAMES_BY_ROLE, infer_split_from_filename
from warplab.data.readers.groups import get_group_kind, parse_group_keys
from warplab.data.source import (
    GROUP_COLUMN,
    SPLIT_NAMES,
    ImageSource,
    SourceImage,
    escape_surrogates,
    normalize_label,
)

BLOCK_BYTES = 4 * 2**20
MAX_SAMPLED_FILES = 32
MIN_IMAGE_FRACTION = 0.8
LABEL_WORDS = {*COLUMN_NAMES_BY_ROLE["label"], "y", "targets", "arr_1"}


class ImageStack(NamedTuple):
    """Images of one split, with a label and group identifiers for each."""

    name: str
    length: int
    images: Callable[[], Iterable[NDArray[Any]]]
    labels: Sequence[str | None] | None = None
    split: str | None = None
    groups: Sequence[tuple[str, Sequence[str | None]]] = ()  # (column, one value per image)


def create_stacked_source(stacks: Sequence[ImageStack], **fields: Any) -> ImageSource:
    for stack in stacks:
        for values in (stack.labels, *(values for _, values in stack.groups)):
            if values is not None and len(values) != stack.length:
                raise WarplabError(
                    f"{stack.name} has {stack.length:,} images but {len(values):,} labels or "
                    "groups; provide one for each image."
                )

    def iter_images() -> Iterator[SourceImage]:
        for name, _, images, labels, split, groups in stacks:
            for i, image in enumerate(images()):
                group_keys = parse_group_keys((column, values[i]) for column, values in groups)
                yield SourceImage(
                    f"{name}#{i}", image, labels[i] if labels else None, split, group_keys
                )

    return ImageSource(iter_images, sum(stack.length for stack in stacks), **fields)


def iter_mapped_rows(open_memmap: Callable[[], NDArray[Any]]) -> Iterator[NDArray[Any]]:
    """Yield the rows of a memory map, reopening it for each block so that its pages are freed."""
    array = open_memmap()
    rows_per_block = max(1, BLOCK_BYTES * len(array) // max(array.nbytes, 1))
    for start in range(0, len(array), rows_per_block):
        yield from np.array(open_memmap()[start : start + rows_per_block], order="C")


def read_arrays(root: Path, names: list[str], labeled: bool) -> ImageSource:
    """Read 3-D and 4-D arrays as images, and arrays such as `y_train` or `labels` as metadata."""
    shapes = {name: _open_memmap(root / name).shape for name in names}
    image_names = [name for name in names if len(shapes[name]) in (3, 4)]
    if not image_names:
        shape_summary = ", ".join(f"{Path(name).stem} is {shapes[name]}" for name in names[:5])
        raise WarplabError(f"No array is N×H×W or N×H×W×C ({shape_summary}); reshape the images.")
    if labeled and len({infer_split_from_filename(name) for name in image_names}) < len(
        image_names
    ):
        raise WarplabError(
            f"Several arrays could be the images ({', '.join(image_names[:5])}); "
            "keep one, or name them by split, as in x_train and x_test. If each is one image, "
            "set data.channels to its number of bands."
        )
    for name in image_names:
        if len(shapes[name]) == 3 and is_channels_last(shapes[name]):
            raise WarplabError(
                f"{name} is {shapes[name]}, like a single image; stack the images as N×H×W×C."
            )

    def find_metadata_arrays(image_name: str) -> list[str]:
        split = infer_split_from_filename(image_name)
        return [
            name
            for name in names
            if labeled and infer_split_from_filename(name) == split and name not in image_names
        ]

    def read_label_array(image_name: str) -> list[str | None] | None:
        if infer_split_from_filename(image_name) == "unlabeled":
            return None
        for name in find_metadata_arrays(image_name):
            if (words := _get_name_words(name)) & LABEL_WORDS and "names" not in words:
                return _convert_to_labels(_open_memmap(root / name), name)
        return None

    def read_group_arrays(image_name: str) -> list[tuple[str, list[str | None]]]:
        return [
            (column, _convert_to_labels(_open_memmap(root / name), name))
            for name in find_metadata_arrays(image_name)
            if (column := _get_group_column(name))
            # `subject_names` may list each subject once.
            and ("names" not in _get_name_words(name) or shapes[name][:1] == shapes[image_name][:1])
        ]

    return create_stacked_source(
        [
            ImageStack(
                escape_surrogates(name.removesuffix(".npy")),
                shapes[name][0],
                partial(iter_mapped_rows, partial(_open_memmap, root / name)),
                read_label_array(name),
                infer_split_from_filename(name),
                read_group_arrays(name),
            )
            for name in image_names
        ]
    )


def _open_memmap(path: Path) -> NDArray[Any]:
    try:
        array: NDArray[Any] = np.lib.format.open_memmap(path, mode="r")
    except (ValueError, EOFError) as error:
        raise WarplabError(
            f"{path.name} is truncated, or is not an array of numbers or strings ({error}); "
            "save it again with np.save, without Python objects."
        ) from None
    return array


def has_one_image_per_file(
    root: Path, names: list[str], preprocessing: Preprocessing | None
) -> bool:
    """Return whether the npy files are single images rather than image stacks or labels."""
    shapes = [
        _open_memmap(root / name).shape
        for name in names[:: math.ceil(len(names) / MAX_SAMPLED_FILES)]
    ]
    shapes = [shape[1:] if len(shape) == 4 and shape[0] == 1 else shape for shape in shapes]
    sampled_count = len(shapes)
    shapes = [shape for shape in shapes if len(shape) in (2, 3)]
    if len(shapes) < MIN_IMAGE_FRACTION * sampled_count:
        return False
    splits = {infer_split_from_filename(name) for name in names}
    if len(splits) == len(names):  # one file per split, such as x_train and x_test
        try:
            return len(shapes[0]) == 3 and all(
                is_one_image(shape, preprocessing) for shape in shapes
            )
        except ImageDecodeError as error:
            raise WarplabError(f"{names[0]} cannot be read: {error}.") from None
    if any(_get_name_words(name) & LABEL_WORDS for name in names if not re.search(r"\d", name)):
        return False
    min_stack_length = MIN_TYPICAL_SIDE if len(names) > 2 else MAX_UNAMBIGUOUS_BANDS + 1
    return all(
        len(shape) == 2
        or shape[0] < min_stack_length
        or infer_band_axis(shape) == 2
        or is_one_image(shape, preprocessing)
        for shape in shapes
    )


def _get_name_words(name: str) -> set[str]:
    stem = Path(name).stem.lower()
    return {stem, *re.findall(r"[a-z]+", stem)}


def _get_group_column(name: str) -> str | None:
    """Return the group column of an array, such as `patient_id` for `patient_id_train.npy`."""
    if (words := _get_name_words(name)) & {"group", "groups"} and "names" not in words:
        return GROUP_COLUMN
    parts = re.split(r"[\W_]+", Path(name).stem)
    column = "_".join(part for part in parts if part.lower() not in SPLIT_NAMES)
    return column if get_group_kind(column) else None


def _convert_to_labels(values: NDArray[Any], name: str) -> list[str | None]:
    if values.ndim == 2 and values.shape[1] > 1:
        if not (np.isin(values, (0, 1)).all() and (values.sum(axis=1) == 1).all()):
            raise WarplabError(f"{name} has several values for each image; keep one.")
        values = values.argmax(axis=1)  # one-hot
    return [normalize_label(value) for value in values.ravel().tolist()]
