"""The output of every reader: a stream of images that are not yet decoded."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple

from numpy.typing import NDArray

from warplab.core.class_names import find_case_conflict, normalize_text
from warplab.core.errors import WarplabError
from warplab.data.decode.types import Raster

EncodedImage = str | bytes | NDArray[Any] | Raster  # a file's path, a file's content, or pixels
GroupKeys = tuple[tuple[str, str], ...]  # (column, identifier) pairs, such as ("patient_id", "7")

GROUP_COLUMN = "group"

SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
    **dict.fromkeys(("unlabeled", "unlabelled"), "unlabeled"),
}


class SourceImage(NamedTuple):
    path: str  # shown to the user; relative to the source
    image: EncodedImage
    label: str | None = None
    split: str | None = None  # None lets `prepare` assign it
    group_keys: GroupKeys = ()
    is_actively_selected: bool = False  # actively selected for labeling, so not a random sample
    label_row: str | None = None  # the table row that links `label` to a path, to be verified


@dataclass(frozen=True)
class ImageSource:
    items: Callable[[], Iterator[SourceImage]]  # yields the same sequence on every call
    count: int
    classes: tuple[str, ...] = ()  # set if the source defines the class order
    benchmark: str | None = None  # the benchmark's name, if the source is one
    test_fraction: float | None = None  # set if a benchmark protocol fixes it
    pretrain_on_unlabeled: bool = False
    side: int | None = None  # side length of the originals, if these images are downscaled
    get_item: Callable[[int], SourceImage] | None = None  # set if skipping through `items` is slow
    has_declared_classes: bool = False  # whether `classes` apply even if no image has a label
    class_descriptions: Mapping[str, str] = field(default_factory=dict)

    def slice_items(
        self, start: int, stop: int | None = None, step: int = 1
    ) -> Iterator[SourceImage]:
        if self.get_item is None:
            return islice(self.items(), start, stop, step)
        return map(self.get_item, range(self.count)[start:stop:step])


def count_bytes(image: bytes | NDArray[Any] | Raster) -> int:
    if isinstance(image, Raster):
        return image.values.nbytes
    return len(image) if isinstance(image, bytes) else image.nbytes


def escape_surrogates(name: str) -> str:
    """Return the file name `name` with its non-UTF-8 bytes as backslash escapes."""
    if name.isascii():
        return name
    return name.encode("utf-8", "surrogateescape").decode("utf-8", "backslashreplace")


def normalize_label(value: object, is_index: bool = True) -> str | None:
    """Return a label or group as canonical text, or None if it is missing.

    3 and 3.0 are equal, as are all Unicode normalization forms and kinds of whitespace. If `value`
    may be a class index (`is_index`), -1 marks an unlabeled image, by convention.
    """
    if value is None or value != value:  # NaN marks a missing value in numeric columns
        return None
    if isinstance(value, bytes):
        value = value.decode("utf-8", "surrogateescape")
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    text = normalize_text(escape_surrogates(str(value)))
    return None if not text or (is_index and text == "-1") else text


def validate_label_case(labels: Iterable[str | None]) -> None:
    """Raise WarplabError if two labels differ only by case, such as `Cat` and `cat`."""
    if conflict := find_case_conflict(labels):
        raise WarplabError(
            f"The labels {conflict[0]!r} and {conflict[1]!r} differ only by case; use one "
            "spelling, or rename one class."
        )
