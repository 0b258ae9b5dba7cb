"""Detect stale label rows, whose path now refers to a different image than the one labeled."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from warplab.core.errors import WarplabError
from warplab.data.prepare.history import DatasetHistory, LabelRow, SelectionHistory

logger = logging.getLogger(__name__)


# In a table that was updated with the files, some rows keep their path and label by chance. They
# are accepted if at least this fraction of the affected rows shows the update.
MIN_UPDATED_FRACTION = 0.25
MIN_ORDERED_ROWS = 8  # a shuffled table has the recorded order with a probability of 1/8!
MAX_ROWS_IN_ERROR, MAX_ROWS_PRINTED = 3, 5000

StaleRows = dict[LabelRow, int | None]  # row -> current index of the image that it was given for


@dataclass
class _Evidence:
    stale: StaleRows = field(default_factory=dict)
    ambiguous: StaleRows = field(default_factory=dict)
    updated_count: int = 0

    def get_stale_rows(self) -> StaleRows:
        affected_count = self.updated_count + len(self.ambiguous)
        is_updated = self.updated_count >= MIN_UPDATED_FRACTION * affected_count
        return self.stale if is_updated and not self.stale else self.stale | self.ambiguous


def check_label_rows(
    tables: Mapping[Path | None, Sequence[LabelRow]],
    paths: Sequence[str],
    selections: SelectionHistory,
    previous: DatasetHistory,
) -> None:
    """Raise WarplabError if a row of `tables` keeps a label that was given for another image."""
    rows = [row for table_rows in tables.values() for row in table_rows]
    labels = {row.image_index: row.label for row in rows}
    renamed = _find_renamed_classes(rows, paths, previous)
    stale: StaleRows = {}
    for table, table_rows in tables.items():
        evidence, verified = _compare_with_dataset(table_rows, paths, previous, labels, renamed)
        stale_in_table = evidence.get_stale_rows()
        if table is not None:
            evidence = _compare_with_selections(table, table_rows, paths, selections, verified)
            stale_in_table = stale_in_table | evidence.get_stale_rows()
        stale |= {row: stale_in_table[row] for row in table_rows if row in stale_in_table}
    if not stale:
        return
    lines = [
        f"{row.location}: {paths[row.image_index]!r} was "
        + ("replaced" if index is None else f"renamed to {paths[index]!r}")
        for row, index in stale.items()
    ]
    if len(lines) > MAX_ROWS_IN_ERROR:
        logger.info("\n".join(lines[:MAX_ROWS_PRINTED]))
    raise WarplabError(
        "Rows whose path now refers to a different image than the one that was labelled: "
        f"{len(lines):,} ({'; '.join(lines[:MAX_ROWS_IN_ERROR])}). Restore the files, or correct "
        "or delete these rows. If a label is correct for the current image, write yes in a column "
        "`image_changed`."
    )


def _find_renamed_classes(
    rows: Sequence[LabelRow], paths: Sequence[str], previous: DatasetHistory
) -> dict[str, str]:
    """Map old class names to new ones. Renaming a class edits rows without updating them."""
    new_labels = defaultdict[str, list[str]](list)
    for row in rows:
        if entry := previous.labeled_entries.get(paths[row.image_index]):
            new_labels[entry[1]].append(row.label)
    current = {row.label for row in rows}
    return {
        old: new[0]
        for old, new in new_labels.items()
        if old not in current and len(new) > 1 and len(set(new)) == 1
    }


def _compare_with_dataset(
    rows: Sequence[LabelRow],
    paths: Sequence[str],
    previous: DatasetHistory,
    labels: Mapping[int, str],
    renamed: Mapping[str, str],
) -> tuple[_Evidence, set[int]]:
    """Return the evidence of stale `rows` in the previous dataset, and the verified indices.

    An image is verified if it keeps its label, or if its row was relabeled.
    """
    evidence, verified = _Evidence(), set()
    for row in rows:
        index = row.image_index
        image_labels = {renamed.get(label, label) for label in previous.get_labels(index)}
        content, label = previous.labeled_entries.get(paths[index], (0, ""))
        is_unedited = renamed.get(label, label) == row.label
        if content in previous.matches.get_originals(index):
            verified.add(index)
        elif row.label in image_labels or (label and not is_unedited):
            verified.add(index)
            evidence.updated_count += not is_unedited
        elif is_unedited and not row.image_changed:
            new_index = previous.matches.get_current_index(content)
            has_lost_label = new_index is not None and labels.get(new_index) != row.label
            suspect_rows = evidence.stale if image_labels or has_lost_label else evidence.ambiguous
            suspect_rows[row] = new_index
    return evidence, verified


def _compare_with_selections(
    table: Path,
    rows: Sequence[LabelRow],
    paths: Sequence[str],
    selections: SelectionHistory,
    verified: set[int],
) -> _Evidence:
    evidence, matches = _Evidence(), selections.matches
    indices = {row.image_index for row in rows}
    image_positions, path_positions = list[int](), list[int]()
    for row in rows:
        originals = matches.get_originals(row.image_index)
        suggested = selections.get_suggested_contents(table, paths[row.image_index])
        for positions, contents in ((image_positions, originals), (path_positions, suggested)):
            if contents:
                positions.append(max(selections.positions[content] for content in contents))
        if not suggested:
            evidence.updated_count += bool(originals)
        elif suggested - originals and not (row.image_changed or row.image_index in verified):
            new_index = matches.get_current_index(min(suggested - originals))
            suspect_rows = (
                evidence.ambiguous if originals or new_index in indices else evidence.stale
            )
            suspect_rows[row] = new_index
    # If all paths were exchanged among suggested images, only the row order shows an update.
    if (
        len(image_positions) >= MIN_ORDERED_ROWS
        and image_positions == sorted(image_positions)
        and path_positions != sorted(path_positions)
    ):
        evidence.updated_count = len(rows)
    return evidence
