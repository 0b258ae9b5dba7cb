"""Parse a CSV file exported from a spreadsheet, or a JSON Lines file, into cells."""

import csv
import io
import json
from collections.abc import Iterator
from pathlib import Path

from warplab.core.errors import WarplabError
from warplab.data.process_settings import raise_csv_field_limit
from warplab.data.readers.columns import find_columns

SEPARATORS = ",;\t|"
HEADER_SEARCH_ROWS = 30  # a title and notes may precede the header

NumberedRow = tuple[int, list[str]]  # (line number, cells)


class MissingHeaderError(WarplabError):
    """The table has no column of image paths."""


def parse_table(file: Path, display_name: str) -> tuple[list[str], list[NumberedRow]]:
    is_json = file.suffix.lower() == ".jsonl"
    try:
        text = file.read_text("utf-8-sig")
    except UnicodeDecodeError:
        hint = "UTF-8" if is_json else "“CSV UTF-8”"
        raise WarplabError(f"{display_name} is not UTF-8 text; save it as {hint}.") from None
    return (
        _parse_json_lines(text, display_name) if is_json else _parse_delimited(text, display_name)
    )


def _parse_json_lines(text: str, display_name: str) -> tuple[list[str], list[NumberedRow]]:
    records = []
    for line_number, content in enumerate(text.split("\n"), 1):
        try:
            records.append((line_number, {**json.loads(content)} if content.strip() else {}))
        except (ValueError, TypeError, RecursionError):
            raise WarplabError(
                f"Line {line_number} of {display_name} is not one JSON object; write it as "
                '{"file_name": "a.jpg", "label": "cat"}.'
            ) from None
    keys = list(dict.fromkeys(key for _, record in records for key in record))
    if "image" not in find_columns(keys):
        raise MissingHeaderError(
            f"{display_name} has no key `file_name`; put each line's image path under that key."
        )
    return keys, [
        (line_number, [format_json_cell(record.get(key)) for key in keys])
        for line_number, record in records
        if record
    ]


def format_json_cell(value: object) -> str:
    while isinstance(value, list) and len(value) < 2:
        value = value[0] if value else None
    return "" if value is None or value != value else str(value).strip("\0").strip()


@raise_csv_field_limit()  # so that `read_rows`, not `csv`, reports an unmatched quote
def _parse_delimited(text: str, display_name: str) -> tuple[list[str], list[NumberedRow]]:
    # Select the separator whose header has the most recognized columns, then the most cells.
    candidates = []
    for separator in SEPARATORS:
        for _, (line_number, cells) in zip(
            range(HEADER_SEARCH_ROWS), _iter_rows(text, separator), strict=False
        ):
            if "image" in (columns := find_columns(cells)):
                candidates.append(
                    ((len(columns), len(cells), -line_number), separator, line_number, cells)
                )
    if not candidates:
        raise MissingHeaderError(
            f"{display_name} has no header with a `path` column; begin it with a row such as "
            "`path,label`."
        )
    _, separator, header_line, header = max(candidates, key=lambda candidate: candidate[0])
    return header, [row for row in _iter_rows(text, separator) if row[0] > header_line]


def _iter_rows(text: str, separator: str) -> Iterator[NumberedRow]:
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    line_number = 1
    for row in reader:
        cells = [cell.strip("\0").strip() for cell in row]  # fixed-width exports pad with NUL
        if any(cells):
            yield line_number, cells
        line_number = reader.line_num + 1
