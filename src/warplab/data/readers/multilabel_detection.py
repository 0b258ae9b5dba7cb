"""Detect table cells that contain several labels."""

import re
from collections import Counter
from collections.abc import Collection

from warplab.core.errors import WarplabError

LIST_PATTERN = re.compile(r"\[.*[, ].*\]|\d+( \d+)+")


def validate_single_label(labels: Collection[str], location: str, column: str = "label") -> None:
    if column != "class" and (
        multilabel_cells := _find_delimited_labels(labels)
        or _find_space_separated_labels(labels, column)
    ):
        hint = " If each cell is one class, name the column `class`."
        raise create_multilabel_error(f"{location}, with {min(multilabel_cells)!r},", hint)


def create_multilabel_error(location: str, hint: str = "") -> WarplabError:
    return WarplabError(
        f"{location} gives an image several labels, but multi-label classification is not "
        f"supported; keep one.{hint}"
    )


def _find_delimited_labels(labels: Collection[str]) -> list[str]:
    """Return the labels that are list literals or whose delimited parts occur in other labels.

    A label that contains ", " may be one class name, so it needs two such parts.
    """
    parts_by_label = {
        label: {part.strip() for part in re.split("[,;|]", label)} for label in labels
    }
    part_counts = Counter(part for label_parts in parts_by_label.values() for part in label_parts)
    multilabel_cells = []
    for label, label_parts in parts_by_label.items():
        shared_count = sum(part_counts[part] > 1 for part in label_parts)
        min_shared_count = 2 if ", " in label else 1
        if LIST_PATTERN.fullmatch(label) or (
            len(label_parts) > 1 and shared_count >= min_shared_count
        ):
            multilabel_cells.append(label)
    return multilabel_cells


def _find_space_separated_labels(labels: Collection[str], column: str) -> list[str]:
    """Return the labels that are space-separated combinations of other labels.

    A single match, such as `tiger cat` next to `tiger` and `cat`, is ignored.
    """
    labels_by_words = {frozenset(label.split()): label for label in labels}
    multilabel_cells = [
        label
        for words, label in labels_by_words.items()
        if len(words) > 1
        and (
            all(frozenset([word]) in labels_by_words for word in words)
            or (column == "labels" and any(words - {word} in labels_by_words for word in words))
        )
    ]
    return multilabel_cells if len(multilabel_cells) > 1 else []
