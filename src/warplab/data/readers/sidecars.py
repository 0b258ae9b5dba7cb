"""Read the Hugging Face and Roboflow metadata tables that are stored next to images."""

import logging
import re
from collections.abc import Sequence
from pathlib import Path

from warplab.core.errors import WarplabError
from warplab.data.readers.columns import find_columns
from warplab.data.readers.groups import get_group_kind
from warplab.data.readers.labels import normalize_path
from warplab.data.readers.table import (
    ONE_HOT_FILE_NAME,
    TableRow,
    get_relative_path,
    read_rows,
    resolve_table_path,
    validate_same_label,
)
from warplab.data.readers.table_parser import MissingHeaderError
from warplab.data.source import escape_surrogates

logger = logging.getLogger(__name__)


SIDECAR_NAMES = ("metadata.csv", "metadata.jsonl", ONE_HOT_FILE_NAME)
HEADER_BYTES = 4096


def is_sidecar(name: str) -> bool:
    return name.rpartition("/")[2].lower() in SIDECAR_NAMES


def read_sidecars(
    root: Path, tables: Sequence[str], images: list[str], has_classes: bool
) -> dict[str, TableRow]:
    """Return the sidecar row of each image.

    A row's label is None if the directory's label applies, and "" if the image is unlabeled. If a
    table has labels, the images under its directory that it does not list are unlabeled.
    """
    root, rows_by_image = root.absolute(), dict[str, TableRow]()
    images_by_path = {normalize_path(escape_surrogates(name)): name for name in images}

    def match_rows(table: str, labeled: bool) -> list[tuple[str | None, TableRow]]:
        rows = read_rows(root / table, labeled, display_name=table)
        directory = (root / table).parent
        paths = (
            (get_relative_path(resolve_table_path(row.path, directory, row.location)[1], root), row)
            for row in rows
        )
        return [(images_by_path.get(normalize_path(path)), row) for path, row in paths]

    unmatched_rows: dict[str, TableRow] = {}  # the first such row for each label
    for table in tables:
        try:
            if not any(name for name, _ in match_rows(table, labeled=False)):
                raise MissingHeaderError(f"{table} names none of these images.")
        except WarplabError as error:
            is_optional = has_classes and not _has_label_or_group_column(root / table)
            if not (is_optional or isinstance(error, MissingHeaderError)):
                raise
            logger.warning(f"Ignoring a table: {error}")  # it may be unrelated to these images
            continue
        pairs = match_rows(table, labeled=True)
        matched = [(name, row) for name, row in pairs if name]
        if len(matched) < len(pairs):
            first_unmatched = next(row for name, row in pairs if not name)
            unmatched_count = len(pairs) - len(matched)
            logger.info(
                f"Rows of {table} without an image: {unmatched_count:,}, such as "
                f"{first_unmatched.path!r}."
            )
        unmatched_rows |= {
            row.label: row for name, row in reversed(pairs) if row.label and not name
        }
        has_labels = any(row.label for _, row in matched)
        directory = table[: table.rfind("/") + 1]
        for name in images if has_labels else ():
            if name.startswith(directory):
                rows_by_image.setdefault(name, TableRow(table, name, "", None, ()))
        for name, row in matched:
            validate_same_label(rows_by_image.get(name), row)
            group_keys = (
                (*rows_by_image[name].group_keys, *row.group_keys)
                if name in rows_by_image
                else row.group_keys
            )
            label = row.label or ("" if has_labels else None)
            rows_by_image[name] = row._replace(label=label, group_keys=group_keys)
    if missing_classes := sorted(
        unmatched_rows.keys() - {row.label for row in rows_by_image.values()}
    ):
        row = unmatched_rows[missing_classes[0]]
        raise WarplabError(
            f"Classes whose rows all name missing or unreadable files: {len(missing_classes):,} "
            f"({', '.join(map(repr, missing_classes[:10]))}). {row.location} names {row.path!r}; "
            "restore the files, or delete the rows to drop the class."
        )
    return rows_by_image


def _has_label_or_group_column(table: Path) -> bool:
    """Search the first bytes for a label or group column; `table` may be malformed or not UTF-8."""
    with table.open("rb") as file:
        text = file.read(HEADER_BYTES).decode("ascii", "ignore").replace("\0", "")
    names = re.split(r'[,;|:"\t\r\n]', text)
    return "label" in find_columns(names) or any(map(get_group_kind, names))
