"""Normalize and validate class names, from labels and from `data.class_names`."""

import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

ClassNames = list[str] | dict[str, str | None]  # the names, or each name's optional description
# The forms that `parse_class_names` accepts. A string holds comma-separated names.
ClassNamesLike = str | Sequence[str | int] | Mapping[str, str | None] | Mapping[int, str | None]

_FORMS_HINT = "a list, such as [cat, dog], or a mapping, such as {free: no defect, crack: null}"


def normalize_text(text: str) -> str:
    """Return `text` in Unicode's NFC form, stripped, with single spaces for all whitespace."""
    return " ".join(unicodedata.normalize("NFC", text).split())


def find_case_conflict(names: Iterable[str | None]) -> tuple[str, str] | None:
    """Return two of `names` that differ only by case, such as `Cat` and `cat`, or None.

    Single characters are exempt, because `A` and `a` can be distinct classes.
    """
    spellings: dict[str, str] = {}
    for name in sorted({name for name in names if name and len(name) > 1}):
        if (other := spellings.setdefault(name.casefold(), name)) != name:
            return other, name
    return None


def parse_class_names(value: Any) -> ClassNames | None:
    """Return `value` with names that are normalized like labels, in the given order.

    Raises:
        ValueError: If `value` is invalid. The message continues the setting's name.
    """
    if value is None:
        return None
    if hasattr(value, "tolist"):  # an array, a tensor or a Series
        value = value.tolist()
    if isinstance(value, str):
        if value.lstrip().startswith(("[", "{")):
            raise ValueError(f"is the string {value!r}; write cat,dog without brackets")
        value = value.split(",")
    # A set has no order for integer labels to index.
    if isinstance(value, set | frozenset | bytes) or not isinstance(value, Iterable):
        raise ValueError(f"has the type {type(value).__name__}; use {_FORMS_HINT}")
    names = list(map(_parse_name, value))
    if repeated_names := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"has {repeated_names[0]!r} more than once; list each class once")
    if conflict := find_case_conflict(names):
        raise ValueError(
            f"has {conflict[0]!r} and {conflict[1]!r}, which differ only by case; keep one"
        )
    if len(names) < 2:
        found = f"only the class {names[0]!r}" if names else "no class"
        raise ValueError(f"has {found}; list at least 2, separated by commas")
    if not isinstance(value, Mapping):
        return names
    return dict(zip(names, map(_parse_description, names, value.values()), strict=True))


def _parse_name(value: Any) -> str:
    value = value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(value, str | int):
        raise ValueError(f"has {value!r}, which is not a string or an integer; use {_FORMS_HINT}")
    if not (name := normalize_text(str(value))):
        raise ValueError("has an empty name; remove it")
    return name


def _parse_description(name: str, value: object) -> str | None:
    if not isinstance(value, str | None):
        raise ValueError(
            f"gives {name!r} the description {value!r}; use a string, or null for none"
        )
    return normalize_text(value or "") or None
