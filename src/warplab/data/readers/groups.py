"""Recognize the columns and file names that identify a group of related images."""

import re
from collections.abc import Iterable
from functools import cache

from warplab.data.source import GROUP_COLUMN, GroupKeys, normalize_label

_GROUP_KINDS = "patient|subject|participant|lesion|case|video"
_ID_SUFFIXES = "id|uid|uuid|identifier|no|nr|num|number|name|code|key|idx|index|path|file|filename"
# Matched against a column's name in snake case.
GROUP_COLUMN_PATTERNS = (
    re.compile(r"(group)(?:s|_?ids?)?"),
    re.compile(rf"(?:id_?)?({_GROUP_KINDS})s?(?:_?(?:{_ID_SUFFIXES})s?)?"),
    re.compile(rf"\w+_({_GROUP_KINDS})_?ids?"),
    re.compile(r"(study|series)_?instance_?uid"),
)
MISSING_IDENTIFIERS = frozenset(
    (
        *("na", "n/a", "#n/a", "<na>", "nan", "null", "\\n", "none", "-", "--", "?", "-1"),
        *("unknown", "missing", "anonymous", "anonymized", "anonymised", "anon"),
    )
)
ROBOFLOW_COLUMN = "Roboflow file name"
COPIES_COLUMN = "copies in the source dataset"
INFERRED_COLUMNS = (ROBOFLOW_COLUMN, COPIES_COLUMN)  # not declared by the user
ROBOFLOW_FILE_NAME = re.compile(r"(.+)\.rf\.[0-9A-Za-z]+\.\w+")


@cache
def get_group_kind(column: str) -> str | None:
    """Return what a column identifies, such as "patient" for `Patient ID`, or None."""
    words = re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", column).lower())
    matches = (pattern.fullmatch("_".join(words)) for pattern in GROUP_COLUMN_PATTERNS)
    return next((match[1] for match in matches if match), None)


def parse_group_keys(cells: Iterable[tuple[str, object]]) -> GroupKeys:
    """Return the (column, value) pairs of group columns that hold an identifier."""
    keys = []
    for column, cell in cells:
        kind = get_group_kind(column)
        value = normalize_label(cell) if kind else None
        if value and (kind == GROUP_COLUMN or value.casefold() not in MISSING_IDENTIFIERS):
            keys.append((column, value))
    return tuple(keys)


def parse_roboflow_stem(path: str) -> str | None:
    """Return `STEM_jpg` for `STEM_jpg.rf.HASH.jpg`, which all augmented copies share."""
    match = ROBOFLOW_FILE_NAME.fullmatch(path.rpartition("/")[2]) if ".rf." in path else None
    return match[1] if match else None
