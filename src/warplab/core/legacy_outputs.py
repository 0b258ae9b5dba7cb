"""Recognize the output files of warplab 0.2.0.dev0 and earlier, which are in no manifest.

This is consulted only for a file name that has no manifest entry. The formats are frozen: a new
command or format needs nothing here.
"""

import csv
import io
import mmap
from pathlib import Path

import numpy as np

from warplab.core.atomic_io import has_fields


def is_legacy_output(path: Path, command: str) -> bool:
    """Return whether `path` is an output of `command`, and holds no labels that a user entered."""
    try:
        match command, path.suffix.lower():
            case "predict", _:
                return _is_unedited_predictions(path)
            case "suggest", ".csv":
                return _is_empty_label_table(path)
            case "suggest", ".json":
                return has_fields(path, "format_version", "dataset", "images")
            case "embed", ".npy" | ".json":
                return _is_embedding_pair(path)
            case "register", _:
                return has_fields(path, "format_version", "models")
            case "report", _:
                return _contains_marker(path, ". Report by warplab ")
            case _:
                return _contains_marker(path, f"Written by warplab {command}")
    except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError, csv.Error):
        return False  # it does not parse as that format


def _contains_marker(path: Path, marker: str) -> bool:
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as view:
        return view.rfind(marker.encode()) >= 0


def _is_unedited_predictions(path: Path) -> bool:
    """Return whether the `class` of every row is the one with the highest probability."""
    with path.open(encoding="utf-8", newline="") as file:
        rows = csv.reader(file, quoting=csv.QUOTE_NONNUMERIC)
        header = next(rows, [])
        # A class name that looks like a formula has the prefix ' in a row, but not in the header.
        classes = [column[2:-1].lstrip("'") for column in header[3:] if column.startswith("p(")]
        return header[:3] == ["path", "class", "probability"] and all(
            dict(zip(classes, probabilities, strict=True))[name.lstrip("'")]
            == probability
            == max(probabilities)
            for _, name, probability, *probabilities in rows
        )


def _is_empty_label_table(path: Path) -> bool:
    header, *rows = csv.reader(io.StringIO(path.read_text("utf-8-sig")))
    return header == ["path", "label"] and all(row[1:] == [""] for row in rows)


def _is_embedding_pair(path: Path) -> bool:
    """Return whether `path` belongs to a NAME.npy and NAME.paths.json with equally many rows."""
    array_file = path.with_name(path.name.replace(".paths.json", ".npy"))
    embeddings = np.lib.format.open_memmap(array_file, "r")
    paths_text = array_file.with_suffix(".paths.json").read_bytes()
    row_count = paths_text.count(b'",\n"') + 1
    return (
        paths_text.startswith(b'[\n"')
        and embeddings.dtype == np.float32
        and embeddings.shape[:-1] == (row_count,)
    )
