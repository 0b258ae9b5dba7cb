"""Read a table of image paths and labels: CSV, TSV or JSON Lines."""

import logging
import os
import re
from collections import Counter
from collections.abc import Iterator
from itertools import zip_longest
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

from warplab.core.errors import WarplabError
from warplab.data.readers.columns import (
    COLUMN_NAMES_BY_ROLE,
    find_columns,
    normalize_column_name,
    parse_boolean,
    parse_split_name,
)
from warplab.data.readers.groups import get_group_kind, parse_group_keys
from warplab.data.readers.multilabel_detection import create_multilabel_error, validate_single_label
from warplab.data.readers.table_parser import NumberedRow, parse_table
from warplab.data.source import (
    GROUP_COLUMN,
    GroupKeys,
    ImageSource,
    SourceImage,
    normalize_label,
    validate_label_case,
)

logger = logging.getLogger(__name__)


TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl")
ONE_HOT_FILE_NAME = "_classes.csv"
UNLABELED_COLUMNS = ("unlabeled", "unlabelled")
ONE_HOT_VALUE_PATTERN = re.compile(r"(?i)[01]([.,]0+)?|true|false")
# pandas writes an integer column with missing values as floats.
INTEGER_FLOAT_PATTERN = re.compile(r"(-?\d+)[.,]0+")
# Missing values from R, pandas, databases and spreadsheet lookups. "NA" might also be a class.
MISSING_VALUE_MARKERS = ("NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "\\N")


class TableRow(NamedTuple):
    location: str  # the file and line, for messages
    path: str
    label: str | None
    split: str | None
    group_keys: GroupKeys
    image_changed: bool = False

    def to_source_image(self, path: str, file: str) -> SourceImage:
        label_row = self.location if self.label and not self.image_changed else None
        return SourceImage(path, file, self.label, self.split, self.group_keys, label_row=label_row)


def read_table(file: Path, labeled: bool) -> ImageSource:
    directory = file.absolute().parent
    items = [
        row.to_source_image(*resolve_table_path(row.path, directory, row.location))
        for row in read_rows(file, labeled)
    ]
    if items and not any(Path(str(item.image)).exists() for item in items):
        raise WarplabError(
            f"No path in {file} names a file, such as {items[0].image!s}; use paths that are "
            "absolute or relative to the table's directory. A table from `suggest` belongs in "
            "data.labels."
        )
    validate_label_case(item.label for item in items)
    return ImageSource(lambda: iter(items), len(items))


def read_rows(
    path: Path, labeled: bool = True, needs_labels: bool = False, display_name: str | None = None
) -> Iterator[TableRow]:
    """Yield the validated rows of a table.

    `display_name` replaces `path` in messages. It is set for a sidecar table, whose images may also
    get labels from their directories.
    """
    table_name = display_name or str(path)
    header, rows = parse_table(path, table_name)
    if path.name.lower() == ONE_HOT_FILE_NAME and labeled:
        header, rows = _convert_one_hot_table(header, rows, table_name)
    columns = find_columns(header)
    normalized_header = [normalize_column_name(name) for name in header]
    for column_index in columns.values():
        if normalized_header.count(normalized_header[column_index]) > 1:
            raise WarplabError(
                f"{table_name} has two columns named {header[column_index]!r}; rename one."
            )
    group_indices = [i for i, name in enumerate(header) if labeled and get_group_kind(name)]
    used_indices = {*columns.values(), *group_indices}
    unused_columns = ", ".join(
        name for i, name in enumerate(header) if name and i not in used_indices
    )
    if not labeled:
        columns = {"image": columns["image"]}
    elif needs_labels and "label" not in columns:
        raise WarplabError(
            f"{table_name} has no `label` column; rename the column that has the labels."
        )
    elif unused_columns and "label" not in columns:
        consequence = "it provides no labels" if display_name else "its images are unlabelled"
        logger.info(f"{table_name} has no `label` column (only {unused_columns}): {consequence}.")
    elif unused_columns and {GROUP_COLUMN, "patient"}.isdisjoint(map(get_group_kind, header)):
        logger.warning(
            f"Ignoring the columns {unused_columns} of {table_name}. If one identifies a patient, "
            "a scene or a site, name it `group` to keep each in one split."
        )
    labels = set()
    for line_number, cells in rows:
        location = f"Line {line_number} of {table_name}"
        if any(cells[len(header) :]):
            raise WarplabError(
                f"{location} has more cells than the header; quote values that contain the "
                "separator."
            )
        if cells == header:  # a repeated header, from concatenated files
            continue
        row = {role: cells[i] if i < len(cells) else "" for role, i in columns.items()}
        group_cells = [(header[i], cells[i]) for i in group_indices if i < len(cells)]
        values = [*row.values(), *(cell for _, cell in group_cells)]
        if not row["image"]:
            if any(values):
                raise WarplabError(f"{location} has no path; fill it in or delete the row.")
            continue
        if "\n" in "".join(values):
            raise WarplabError(f"{location} has a line break in a value; look for a stray quote.")
        split = parse_split_name(row.get("split"), location)
        label = None if split == "unlabeled" else _parse_cell(row.get("label", ""), location)
        group_keys = _parse_group_cells(group_cells, location)
        image_changed = parse_boolean(row.get("image_changed"))
        yield TableRow(location, row["image"], label, split, group_keys, image_changed)
        labels.add(label)
    if "label" in columns:
        validate_single_label(
            set(filter(None, labels)), table_name, normalize_column_name(header[columns["label"]])
        )


def resolve_table_path(path: str, directory: Path, location: str) -> tuple[str, str]:
    """Return the display path and the file path for `path` in a table stored in `directory`.

    Raises:
        WarplabError: The row at `location` has an absolute Windows path, and this is not Windows.
    """
    original_path, path = path, path.replace("\\", "/")
    has_drive = (path[1:3] == ":/" or path.startswith("//")) and PureWindowsPath(path).is_absolute()
    file = os.path.normpath(path) if os.path.isabs(path) else f"{directory}/{path}"  # noqa: PTH117
    if has_drive and not os.path.splitdrive(file)[0] and not Path(file).exists():
        raise WarplabError(
            f"{location} has the absolute Windows path {original_path}, which does not exist on "
            "this system; write the paths relative to the table's directory."
        )
    if os.path.isabs(path):  # noqa: PTH117 (a Path for each row is slow)
        return get_relative_path(file, directory), file
    return path.removeprefix("./"), file


def get_relative_path(file: str, directory: Path) -> str:
    """Return `file` relative to `directory`, or absolute if it is on another Windows drive."""
    try:
        return os.path.relpath(file, directory).replace(os.sep, "/")
    except ValueError:
        return file.replace(os.sep, "/")


def validate_same_label(earlier: TableRow | None, row: TableRow) -> None:
    if earlier and earlier.label and row.label and earlier.label != row.label:
        raise create_multilabel_error(f"{row.location}, with l{earlier.location[1:]},")


def _convert_one_hot_table(
    header: list[str], rows: list[NumberedRow], table_name: str
) -> tuple[list[str], list[NumberedRow]]:
    """Convert Roboflow's table, which has one column per class, to one with a `class` column."""
    path_index, converted_rows = find_columns(header)["image"], []
    if duplicates := [name for name, count in Counter(header).items() if name and count > 1]:
        raise WarplabError(f"{table_name} has two columns named {duplicates[0]!r}; rename one.")
    rows = [(line_number, cells) for line_number, cells in rows if cells != header]
    other_indices = [  # a binary column is a class, even if it is named `lesion`
        i
        for i, name in enumerate(header)
        if normalize_column_name(name) in COLUMN_NAMES_BY_ROLE["image_changed"]
        or (
            get_group_kind(name)
            and any(
                cell and not ONE_HOT_VALUE_PATTERN.fullmatch(cell)
                for _, row in rows
                for cell in row[i : i + 1]
            )
        )
    ]
    for line_number, cells in rows:
        location = f"Line {line_number} of {table_name}"
        class_cells = {
            column: cell
            for i, (column, cell) in enumerate(zip_longest(header, cells, fillvalue=""))
            if (i > path_index or (column and i < path_index)) and i not in other_indices
        }
        if invalid_cells := [
            (column, cell)
            for column, cell in class_cells.items()
            if cell and not (column and ONE_HOT_VALUE_PATTERN.fullmatch(cell))
        ]:
            raise WarplabError(
                f"{location} has {invalid_cells[0][1]!r} under {invalid_cells[0][0]!r}; write 1 or "
                "0, or delete the column if it is not a class."
            )
        names = [
            column for column, cell in class_cells.items() if cell.lower().startswith(("1", "t"))
        ]
        if len(names := [name for name in names if name.lower() not in UNLABELED_COLUMNS]) > 1:
            raise create_multilabel_error(location)
        kept_cells = [cells[i] if i < len(cells) else "" for i in (path_index, *other_indices)]
        converted_rows.append((line_number, [*kept_cells, *names]))
    return ["path", *(header[i] for i in other_indices), "class"], converted_rows


def _parse_group_cells(cells: list[tuple[str, str]], location: str) -> GroupKeys:
    """A placeholder such as `NA` is an error in `group`, and a missing value in other columns."""
    return parse_group_keys(
        (column, _parse_cell(cell, location))
        for column, cell in cells
        if cell not in MISSING_VALUE_MARKERS or get_group_kind(column) == GROUP_COLUMN
    )


def _parse_cell(cell: str, location: str) -> str | None:
    if cell in MISSING_VALUE_MARKERS:
        raise WarplabError(
            f"{location} has {cell!r}, which may be a name or a missing value; empty the cell, or "
            "use another name."
        )
    integer_match = INTEGER_FLOAT_PATTERN.fullmatch(cell)
    return normalize_label(integer_match[1] if integer_match else cell)
