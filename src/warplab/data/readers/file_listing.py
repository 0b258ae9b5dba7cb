"""List files recursively, excluding hidden files, system files and warplab's outputs."""

import os
from pathlib import Path

from warplab.core.errors import WarplabError
from warplab.core.manifest import MANIFEST

IGNORED_NAMES = {
    "__macosx",
    "__pycache__",
    "thumbs.db",
    "ehthumbs.db",
    "desktop.ini",
    "dicomdir",
    "icon\r",
    "@eadir",
    "$recycle.bin",
    "#recycle",
    "system volume information",
    "lost+found",
}


def is_ignored_name(name: str) -> bool:
    return name.startswith((".", "~$")) or name.lower() in IGNORED_NAMES


def list_files(root: Path) -> list[str]:
    """Return sorted relative paths with forward slashes, following symlinks except in cycles."""
    names: list[str] = []
    _collect_files(str(root), "", frozenset(), names)
    return sorted(names)


def _collect_files(
    directory: str, prefix: str, ancestors: frozenset[str], names: list[str]
) -> None:
    real_path = os.path.realpath(directory)
    # Skip symlink cycles and warplab's output directories.
    if real_path in ancestors or (prefix and Path(directory, MANIFEST).exists()):
        return
    try:
        with os.scandir(directory) as entries:
            for entry in entries:
                if is_ignored_name(name := entry.name):
                    continue
                if entry.is_dir():
                    _collect_files(entry.path, f"{prefix}{name}/", ancestors | {real_path}, names)
                elif entry.is_file() or entry.is_symlink():  # list broken links to report them
                    names.append(prefix + name)
    except OSError as error:
        raise WarplabError(
            f"{error.filename} cannot be listed ({error.strerror}); fix its permissions, or move "
            "it out of the source."
        ) from None
