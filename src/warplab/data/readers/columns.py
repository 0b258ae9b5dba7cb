"""Recognize the names of table columns and npz arrays, and parse their values."""

import re
from collections.abc import Sequence

from warplab.core.errors import WarplabError
from warplab.data.source import SPLIT_NAMES, normalize_label

# The normalized column names of each role, in order of preference.
COLUMN_NAMES_BY_ROLE = {
    "image": (
        *("path", "filepath", "imagepath", "imgpath", "filename", "file", "imagefile"),
        *("imagename", "image", "img", "paths", "files", "images"),
    ),
    "label": ("label", "finelabel", "labels", "class", "classname", "category", "target"),
    "split": ("split", "subset", "set"),
    "image_changed": ("imagechanged",),
}


def normalize_column_name(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def find_columns(names: Sequence[str]) -> dict[str, int]:
    """Return the column index of each role in `names`, ignoring case and punctuation."""
    normalized = [normalize_column_name(name) for name in names]
    matches = {
        role: [normalized.index(name) for name in COLUMN_NAMES_BY_ROLE[role] if name in normalized]
        for role in COLUMN_NAMES_BY_ROLE
    }
    return {role: indices[0] for role, indices in matches.items() if indices}


def parse_split_name(value: object, location: str) -> str | None:
    text = normalize_label(value)
    if text is not None and text.lower() not in SPLIT_NAMES:
        raise WarplabError(
            f"{location} has the split {text!r}; use train, val, test or unlabeled, or leave it "
            "empty."
        )
    return SPLIT_NAMES[text.lower()] if text else None


def parse_boolean(value: object) -> bool:
    return (normalize_label(value) or "").lower() in ("yes", "y", "true", "1", "1.0", "x")


def infer_split_from_filename(name: str) -> str | None:
    """Return the split in a name such as `data/train-00000-of-00002.parquet` or `x_test.npy`."""
    words = reversed(re.findall(r"[a-z]+", name.lower()))
    return next((SPLIT_NAMES[word] for word in words if word in SPLIT_NAMES), None)
