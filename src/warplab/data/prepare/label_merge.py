"""Merge the source's labels with the tables of `data.labels`, which take precedence."""

import logging
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from warplab.core.errors import WarplabError
from warplab.data.decode import Preprocessing
from warplab.data.duplicates import ImageIdentifiers, is_reserved
from warplab.data.prepare.decode_buffer import DecodeBuffer, ImageRecord
from warplab.data.prepare.history import (
    DatasetHistory,
    LabelRow,
    SelectionHistory,
    find_random_rows,
)
from warplab.data.prepare.previous import PreviousDataset
from warplab.data.prepare.redecode import (
    find_missing_entries,
    restore_contents,
    restore_fingerprints,
)
from warplab.data.prepare.stale_labels import check_label_rows
from warplab.data.readers.labels import LabelTableRow, normalize_path
from warplab.data.selection import Selection, find_selection_files
from warplab.data.source import ImageSource, validate_label_case

logger = logging.getLogger(__name__)


MAX_LISTED_ITEMS = 10  # the maximum number of classes or images listed in one message


class Labeling(NamedTuple):
    records: list[ImageRecord]
    resaved_random: list[int]  # see RESAVED_RANDOM_FIELD


def merge_labels(
    source: ImageSource,
    decode_buffer: DecodeBuffer,
    label_rows: Sequence[LabelTableRow],
    images: ImageIdentifiers,
    name: str,
    state_directory: Path,
    class_names: Collection[str] = (),
) -> Labeling:
    """Apply `label_rows` to the records of `decode_buffer`, whose identifiers are `images`.

    `class_names` are the declared classes, which keep their labels even if no other class has any.

    Raises:
        WarplabError: Rows contradict each other, or name an image that is missing or has changed.
    """
    source_records = _drop_single_class(
        decode_buffer.records,
        class_names,
        table_labels={row.label for row in label_rows if row.label},
    )
    if not label_rows and not any(record.label_row for record in source_records):
        return Labeling(source_records, [])
    paths = [normalize_path(record.path) for record in source_records]
    joined_rows = _join_rows(label_rows, paths, [image.path for image in decode_buffer.skipped])
    previous = PreviousDataset.load(state_directory)
    files = find_selection_files([row.table for _, row in joined_rows if row.label])
    selections = list(map(Selection.read, files))
    histories = _load_histories(source, decode_buffer, images, paths, name, previous, selections)
    is_related = name == previous.name or bool(histories[1].matches)
    random_indices = _check_history(
        source_records, joined_rows, images, paths, is_related, *histories
    )
    if not label_rows:
        return Labeling(source_records, [])
    records = list(source_records)
    for index, row in joined_rows:
        records[index] = _apply_row(records[index], row, index in random_indices)
    _validate_label_spelling({record.label for record in records})
    _log_label_changes(source_records, records, class_names)
    contents = {
        source_records[index].content for index in random_indices if not source_records[index].label
    }
    return Labeling(
        _drop_single_class(records, class_names),
        sorted(content for content in contents if not is_reserved(content)),
    )


def find_conflicts(records: Sequence[ImageRecord]) -> list[dict[str, str]]:
    """Return a {label: path} mapping for each set of identical images with conflicting labels."""
    paths = defaultdict[int, dict[str, str]](dict)
    hash_counts = Counter(record.pixel_hash for record in records)
    for record in records:
        if record.label is not None and hash_counts[record.pixel_hash] > 1:
            paths[record.pixel_hash].setdefault(record.label, record.path)
    return [paths_by_label for paths_by_label in paths.values() if len(paths_by_label) > 1]


def _drop_single_class(
    records: list[ImageRecord], class_names: Collection[str], table_labels: Collection[str] = ()
) -> list[ImageRecord]:
    """Remove the labels if there is only one class, such as `images` from `train/images/`.

    The class is kept if it is in `class_names` or `table_labels`.
    """
    labels = {record.label for record in records} - {None}
    if len(labels) != 1 or (label := labels.pop()) in table_labels or label in class_names:
        return records
    condition = " until a table in data.labels uses that name" if table_labels else ""
    logger.info(f"The only class is {label!r}, so its images are treated as unlabelled{condition}.")
    return [record._replace(label=None, is_actively_selected=False) for record in records]


def _join_rows(
    label_rows: Sequence[LabelTableRow], paths: Sequence[str], unreadable_paths: Collection[str]
) -> list[tuple[int, LabelTableRow]]:
    """Pair each row with the indices of the images at its path; conflicting rows are an error."""
    joined, indices = [], defaultdict[str, list[int]](list)
    for index, path in enumerate(paths if label_rows else ()):
        indices[path].append(index)
    indices |= {normalize_path(path): [] for path in unreadable_paths}
    first_rows: dict[str, LabelTableRow] = {}
    unmatched_rows = []
    for row in label_rows:
        matched_path = next((candidate for candidate in row.paths if candidate in indices), None)
        if matched_path is None:
            if row.label is None:
                unmatched_rows.append(row)
                continue
            raise WarplabError(
                f"{row.location} names {row.paths[0]!r}, which is not in the source; delete the "
                f"row, or write its path like {paths[0]!r}."
            )
        if row.label and (first_row := first_rows.setdefault(matched_path, row)).label != row.label:
            raise WarplabError(
                f"{row.location} gives {matched_path!r} the label {row.label!r}, and "
                f"l{first_row.location[1:]} gives it {first_row.label!r}; keep one."
            )
        joined += [(index, row) for index in indices[matched_path]]
    if unmatched_rows:
        logger.info(
            f"Rows of data.labels with a group and no matching image: {len(unmatched_rows):,}. "
            f"{unmatched_rows[0].location} names {unmatched_rows[0].paths[0]!r}; paths look like "
            f"{paths[0]!r}."
        )
    return joined


def _load_histories(
    source: ImageSource,
    decode_buffer: DecodeBuffer,
    images: ImageIdentifiers,
    paths: list[str],
    name: str,
    previous: PreviousDataset,
    selections: Sequence[Selection],
) -> tuple[SelectionHistory, DatasetHistory]:
    """Match each history to `images` as they were identified under its `data.*` settings."""
    preprocessing = decode_buffer.preprocessing
    previous_preprocessing = (
        Preprocessing(**previous.preprocessing) if previous.preprocessing else preprocessing
    )

    def restore_identities(*histories: Selection | PreviousDataset) -> ImageIdentifiers:
        def find_missing(present: ImageIdentifiers) -> list[tuple[str, int]]:
            entries = (
                find_missing_entries(history.paths, history.identities, present)
                for history in histories
            )
            return list(chain.from_iterable(entries))

        restored = restore_contents(source, preprocessing, images, paths, find_missing(images))
        if previous_preprocessing == preprocessing:
            return restored
        return restore_fingerprints(
            source, previous_preprocessing, restored, paths, find_missing(restored)
        )

    return (
        SelectionHistory(selections, restore_identities(*selections), paths, name),
        DatasetHistory(previous, restore_identities(previous), paths),
    )


def _check_history(
    records: Sequence[ImageRecord],
    joined: Sequence[tuple[int, LabelTableRow]],
    images: ImageIdentifiers,
    paths: list[str],
    is_related: bool,
    selections: SelectionHistory,
    history: DatasetHistory,
) -> set[int]:
    """Verify the labels of all tables, and return the indices of the random sample."""
    tables = defaultdict[Path | None, list[LabelRow]](list)
    for index, row in joined:
        if row.label:
            tables[row.table].append(
                LabelRow(row.location, row.table, index, row.label, row.image_changed)
            )
    random_indices = {
        index
        for rows in tables.values()
        for index in find_random_rows(rows, images, selections, history)
    }
    if is_related:  # otherwise the previous dataset is of another source
        overridden = {row.image_index for rows in tables.values() for row in rows}
        tables[None] = [
            LabelRow(record.label_row, None, index, record.label)
            for index, record in enumerate(records)
            if record.label_row and record.label and index not in overridden
        ]
    check_label_rows(tables, paths, selections, history)
    return random_indices


def _apply_row(record: ImageRecord, row: LabelTableRow, is_random: bool) -> ImageRecord:
    """Override `record` with `row`. A new label counts as actively selected unless `is_random`."""
    record = record._replace(group_keys=(*record.group_keys, *row.group_keys))
    if row.label is None:
        return record
    split = row.split or (None if record.split == "unlabeled" else record.split)
    is_active = record.is_actively_selected if record.label else not is_random
    return record._replace(
        label=row.label,
        split=split,
        is_actively_selected=is_active and not row.split and split in (None, "train"),
    )


def _validate_label_spelling(labels: Collection[str | None]) -> None:
    """Raise WarplabError if two labels differ only by case or by leading zeros."""
    validate_label_case(labels)
    spellings: dict[str, str] = {}
    for label in sorted(label for label in labels if label and label.isdecimal()):
        if (other := spellings.setdefault(label.lstrip("0"), label)) != label:
            raise WarplabError(
                f"The labels {other!r} and {label!r} differ only by leading zeros, which "
                "spreadsheets drop; use one spelling."
            )


def _log_label_changes(
    before: Sequence[ImageRecord], after: Sequence[ImageRecord], class_names: Collection[str]
) -> None:
    changed = [(old, new) for old, new in zip(before, after, strict=True) if old.label != new.label]
    replaced_count = sum(old.label is not None for old, _ in changed)
    message = f"Labels from data.labels: {len(changed) - replaced_count:,} added"
    if replaced_count:
        message += f", and {replaced_count:,} that override the source's"
    logger.info(message + ".")
    class_sizes = Counter(record.label for record in after)
    singletons = sorted(
        repr(new.label)
        for _, new in changed
        if class_sizes[new.label] == 1 and new.label not in class_names
    )
    if singletons:
        names = ", ".join(singletons[:MAX_LISTED_ITEMS])
        logger.warning(
            f"Classes with only one labelled image, which may be typos: {len(singletons):,} "
            f"({names})."
        )
