"""Write CSV files that are safe to open and edit in a spreadsheet."""

import csv
import io
import re
from collections.abc import Iterable, Sequence

FORMULA_PREFIXES = ("=", "+", "-", "@")
FILE_NAME_PATTERN = re.compile(r"\w.*[.#]\w*[^\W\d]\w*(#\d+)?", re.DOTALL)  # a.png, or a.npy#7
LABEL_TEMPLATE_HEADER = ["path", "label"]


def escape_formula(text: str) -> str:
    """Prefix `'` to text such as `=1+1`, which a spreadsheet would evaluate even if quoted."""
    return f"'{text}" if text.lstrip().startswith(FORMULA_PREFIXES) else text


def escape_path_cell(path: str) -> str:
    """Return an equivalent path that a spreadsheet cannot parse as a formula, number or date."""
    return (
        path if FILE_NAME_PATTERN.fullmatch(path) or path.startswith(("../", "/")) else f"./{path}"
    )


def serialize_csv(header: Sequence[str], rows: Iterable[Sequence[object]]) -> bytes:
    writer = csv.writer(file := io.StringIO())
    writer.writerow(header)
    writer.writerows(
        [escape_formula(cell) if isinstance(cell, str) else cell for cell in row] for row in rows
    )
    text = file.getvalue()
    return text.encode("ascii" if text.isascii() else "utf-8-sig")  # Excel needs the BOM
