"""Expose stage inputs that DVC cannot track directly as files that it can."""

import os
from contextlib import suppress
from pathlib import Path

from warplab.core.manifest import MANIFEST
from warplab.integrations.dvc.paths import DATA, IMAGES

# Limits on a tracked source: DVC hashes every byte once, and stats every file in each command.
MAX_TRACKED_FILES, MAX_TRACKED_BYTES = 20_000, 2 * 2**30


def link_source_images(source: str | Path) -> None:
    """Symlink IMAGES to the resolved `source`, so that `dvc status` detects new images.

    dvc.yaml cannot list `source` as a dependency: it may not be a path, or may contain the
    pipeline's outputs.
    """
    link = Path(IMAGES)
    link.unlink(missing_ok=True)
    if isinstance(source, Path) and _is_trackable(source.resolve()):
        with suppress(OSError):  # symlinks need privileges on Windows
            return link.symlink_to(source.resolve(), source.is_dir())
    link.touch()


def _is_trackable(source: Path) -> bool:
    if any(Path(output).resolve().is_relative_to(source) for output in (DATA, IMAGES.parent)):
        return False
    file_count = total_bytes = 0
    listing = os.walk(source) if source.is_dir() else [(str(source.parent), [], [source.name])]
    for directory, _, names in listing:
        for name in names:
            path = f"{directory}/{name}"
            # Unlike warplab, DVC fails on an unreadable file or an unprintable name.
            is_readable = os.path.isfile(path) and os.access(path, os.R_OK)  # noqa: PTH113
            if not (is_readable and path.isprintable()) or name in (".dvcignore", MANIFEST):
                return False
            file_count += 1
            total_bytes += os.path.getsize(path)  # noqa: PTH202 (Path is slow)
            if file_count > MAX_TRACKED_FILES or total_bytes > MAX_TRACKED_BYTES:
                return False
    return True
