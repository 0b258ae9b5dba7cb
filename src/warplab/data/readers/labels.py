"""Read the label tables in `data.labels`, which add labels to any source."""

import logging
import re
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from warplab.core.errors import WarplabError
from warplab.data.readers.file_listing import list_files
from warplab.data.readers.table import (
    TABLE_SUFFIXES,
    get_relative_path,
    read_rows,
    resolve_table_path,
)
from warplab.data.source import GroupKeys

logger = logging.getLogger(__name__)


SPREADSHEET_SUFFIXES = (".xlsx", ".xls", ".xlsm", ".ods", ".numbers")
ESCAPED_FORMULA_PATTERN = re.compile(r"'(?=\s*[=+@-])")  # the prefix added by `escape_formula`


class LabelTableRow(NamedTuple):
    location: str  # the file and line, for messages
    paths: tuple[str, str]  # as written, and resolved from the table relative to the source
    label: str | None
    split: str | None
    group_keys: GroupKeys
    table: Path
    image_changed: bool


def normalize_path(path: str) -> str:
    """Normalize the Unicode form, separators and surrounding whitespace of `path`."""
    return unicodedata.normalize("NFC", path).replace("\\", "/").strip()


def list_label_files(label_paths: Sequence[str]) -> list[Path]:
    """Return the files in `label_paths`, expanding each directory to the tables in it."""
    files = []
    for path in (Path(label_path).expanduser() for label_path in label_paths):
        if not path.exists():
            raise WarplabError(
                f"{path} does not exist; set data.labels to a CSV file or a directory of them."
            )
        names = list_files(path) if path.is_dir() else []
        tables = [
            path / name
            for name in names
            if name.lower().endswith(TABLE_SUFFIXES + SPREADSHEET_SUFFIXES)
        ]
        files += tables if path.is_dir() else [path]
    return files


def read_labels(label_paths: Sequence[str], source: str | Path) -> list[LabelTableRow]:
    """Return the rows that have a label or a group. `source` must already be resolved."""
    root = Path(source) if Path(source).is_dir() else Path(source).parent
    files, all_rows = list_label_files(label_paths), []
    tables = [file for file in files if file.suffix.lower() not in SPREADSHEET_SUFFIXES]
    labeled_stems = set()
    for file in tables:
        rows = list(_iter_label_rows(file, root))
        if any(row.label for row in rows):
            labeled_stems.add(file.with_suffix(""))
        else:
            logger.info(f"{file} has no labels yet.")
        all_rows += rows
    for file in files:
        if file not in tables and file.with_suffix("") not in labeled_stems:
            raise WarplabError(
                f"{file} is a spreadsheet, which cannot be read; save it as “CSV UTF-8”, under the "
                f"name {file.with_suffix('.csv').name}."
            )
    return all_rows


def _iter_label_rows(file: Path, root: Path) -> Iterator[LabelTableRow]:
    for row in read_rows(file, needs_labels=True):
        if row.label is not None or row.group_keys:
            display_path, full_path = resolve_table_path(
                row.path, file.absolute().parent, row.location
            )
            paths = normalize_path(display_path), normalize_path(get_relative_path(full_path, root))
            label = row.label
            if label and ESCAPED_FORMULA_PATTERN.match(label):
                label = label[1:]
            yield LabelTableRow(
                row.location, paths, label, row.split, row.group_keys, file, row.image_changed
            )
