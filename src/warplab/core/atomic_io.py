"""Atomic file writes, JSON I/O, and the format version of stored files."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from operator import methodcaller
from pathlib import Path
from typing import Any

from warplab.core.errors import WarplabError

FORMAT_VERSION = 3


def sync_file(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` if the block exits without an exception.

    The temporary name is fixed, so the next write removes a file left by a killed process.
    Concurrent writers are not supported.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{path.name}.tmp")
    try:
        yield temporary_path
        sync_file(temporary_path)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_json(path: Path, value: object) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(serialize_json(value))


def serialize_json(value: object) -> bytes:
    """Serialize `value`, which may be or contain a `StoredModel`."""
    text = json.dumps(value, indent=1, allow_nan=False, default=methodcaller("to_stored"))
    return f"{text}\n".encode()


def read_json(path: Path) -> Any:
    try:
        value = json.loads(path.read_bytes())
    except ValueError as error:
        raise WarplabError(f"{path} is damaged ({error}); restore or recreate it.") from None
    if isinstance(value, dict):
        check_version(value.get("format_version"), path)
    return value


def has_content(path: Path) -> bool:
    """Return whether `path` is a non-empty file. Empty files are placeholders for DVC outputs."""
    return path.is_file() and path.stat().st_size > 0


def has_fields(path: Path, *field_names: str) -> bool:
    """Return whether `path` holds a JSON object with all of `field_names`.

    This distinguishes warplab's files from other tools' files of the same name.
    """
    try:
        value = json.loads(path.read_bytes())
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError, ValueError):
        return False
    return isinstance(value, dict) and set(field_names) <= value.keys()


def check_version(version: object, path: Path) -> None:
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise WarplabError(
            f"{path} has format_version {version}, and this warplab reads up to {FORMAT_VERSION}; "
            "upgrade warplab."
        )
