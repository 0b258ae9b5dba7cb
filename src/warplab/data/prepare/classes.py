"""Determine a dataset's classes from its labels, its source and `data.class_names`."""

import re
from collections.abc import Collection, Iterable, Sequence
from difflib import get_close_matches

from warplab.core.config.data import DataConfig
from warplab.core.errors import WarplabError
from warplab.data.prepare.decode_buffer import ImageRecord
from warplab.data.readers.labels import LabelTableRow
from warplab.data.source import ImageSource, validate_label_case


def resolve_classes(
    source: ImageSource, records: Sequence[ImageRecord], config: DataConfig
) -> list[str]:
    """Return the class names: those that `source` defines in its order, and then the rest sorted.

    Raises:
        WarplabError: A label is not in `config.class_names`, or two differ only by case.
    """
    paths_by_label = {
        record.label: record.path for record in reversed(records) if record.label is not None
    }
    if config.class_names:
        names = set(config.class_names)
        if unknown_labels := _sort_naturally(paths_by_label.keys() - names):
            path, hint = paths_by_label[unknown_labels[0]], ""
            if unknown_labels[0] in path.split("/")[:-1]:
                hint = " Directories that are not classes belong under unlabeled/."
            raise _create_unknown_label_error(unknown_labels, path, names, hint)
    elif paths_by_label or source.has_declared_classes:
        names = {*source.classes, *paths_by_label}
        if not source.classes:  # streaming readers cannot validate labels in advance
            validate_label_case(names)
    else:
        return []
    source_classes = [name for name in source.classes if name in names]
    return [*source_classes, *_sort_naturally(names - {*source_classes})]


def resolve_class_descriptions(source: ImageSource, config: DataConfig) -> dict[str, str]:
    """Return the descriptions in `config.class_names`, or the source's if that is not set."""
    if config.class_names is None:
        return dict(source.class_descriptions)
    if isinstance(config.class_names, list):
        return {}
    return {name: text for name, text in sorted(config.class_names.items()) if text}


def validate_table_labels(label_rows: Sequence[LabelTableRow], config: DataConfig) -> None:
    """Raise WarplabError if a row's label is not in `config.class_names`, if that is set."""
    if not (names := set(config.class_names or ())):
        return
    locations_by_label = {row.label: row.location for row in reversed(label_rows) if row.label}
    if unknown_labels := _sort_naturally(locations_by_label.keys() - names):
        location = locations_by_label[unknown_labels[0]]
        raise _create_unknown_label_error(unknown_labels, location, names)


def _create_unknown_label_error(
    labels: Sequence[str], location: str, class_names: Collection[str], hint: str = ""
) -> WarplabError:
    """Return the error for the unknown `labels`, of which the first occurs at `location`."""
    label = labels[0]
    spellings = {name.casefold(): name for name in sorted(class_names)}
    closest_name = spellings[get_close_matches(label.casefold(), spellings, 1, cutoff=0)[0]]
    if label.isdecimal() and not any(name.isdecimal() for name in class_names):
        hint += " To name numbered classes, use descriptions, such as {0: cat, 1: dog}."
    count_note = f" Unknown labels in all: {len(labels):,}." if len(labels) > 1 else ""
    return WarplabError(
        f"{location} has the label {label!r}, which is not in data.class_names (the closest is "
        f"{closest_name!r}); correct the label, or add it to data.class_names.{count_note}{hint}"
    )


def _sort_naturally(names: Iterable[str]) -> list[str]:
    """Return `names` in natural order, in which class 2 precedes class 10."""

    def get_sort_key(name: str) -> tuple[list[str | int], str]:
        parts = re.split(r"(\d{1,18})", name)
        return [int(part) if i % 2 else part for i, part in enumerate(parts)], name

    return sorted(names, key=get_sort_key)
