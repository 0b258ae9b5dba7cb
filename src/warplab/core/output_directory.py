"""Locked, atomically published output directories.

A command replaces only its own previous result, and a partial result never appears complete. Only
files listed in a manifest are moved or deleted, so an interruption cannot lose a user's files.
"""

import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from warplab.core.atomic_io import sync_file
from warplab.core.errors import WarplabError
from warplab.core.manifest import FILE_MANIFEST, MANIFEST, Manifest
from warplab.core.signals import suppress_signals_until_exit

# A directory cannot be opened without its record file, so that is removed first and written last.
RECORD_FILES = ("run.json", "dataset.json")
LOCK_FILE, TRASH_DIRECTORY = "lock", ".trash"


def get_work_directory(out: Path) -> Path:
    """Return the hidden sibling of `out` for unfinished work, so that `out` holds only results."""
    out = out.parent.resolve() / out.name if out.is_file() else out.resolve()
    return out.with_name(f".{out.name}.warplab")


@dataclass(frozen=True)
class Workspace:
    directory: Path  # files written here become the output
    state_directory: Path  # checkpoints and scratch files, deleted on success


@contextmanager
def lock_output(out: Path) -> Iterator[Path]:
    """Lock `out` against other commands, and yield its work directory."""
    work_directory = get_work_directory(out)
    work_directory.mkdir(parents=True, exist_ok=True)
    lock = FileLock(work_directory / LOCK_FILE)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise WarplabError(
            f"Another warplab command is writing {out}; wait for it or choose another --out."
        ) from None
    try:
        (work_directory / ".gitignore").write_text("*\n")
        yield work_directory
    finally:
        try:
            shutil.rmtree(work_directory / TRASH_DIRECTORY, ignore_errors=True)
            if not _list_attempt_directories(work_directory):
                with suppress(OSError):
                    (work_directory / ".gitignore").unlink()
                    (work_directory / LOCK_FILE).unlink()
                    work_directory.rmdir()
        finally:
            lock.release()


@contextmanager
def open_output_directory(
    out: Path,
    kind: str,
    key: str = "",
    inputs: Iterable[Path] = (),
    force: bool = False,
    in_place: bool = False,
) -> Iterator[Workspace]:
    """Lock `out` and yield a workspace whose files are published to `out` on success.

    An interrupted workspace is kept for the next call with the same non-empty `key`. With
    `in_place`, the workspace directory is `out` itself, for incremental outputs such as grids and
    studies.
    """
    validate_output_directory(out, kind, inputs, force)
    with lock_output(out) as work_directory:
        # One directory per key, so a mistyped command cannot overwrite an interrupted run's state.
        attempt_directory = work_directory / (key or "scratch")
        if not key:
            discard_path(attempt_directory, out)
        workspace = Workspace(
            out.resolve() if in_place else attempt_directory / "folder", attempt_directory / "state"
        )
        workspace.directory.mkdir(parents=True, exist_ok=True)
        workspace.state_directory.mkdir(parents=True, exist_ok=True)
        if in_place and getattr(Manifest.read(out), "kind", None) != kind:
            _replace_files(attempt_directory, out, Manifest(kind, {}))
        try:
            yield workspace
        except BaseException:
            if not key:
                discard_path(attempt_directory, out)
            raise
        if not in_place:
            _publish_directory(workspace.directory, out, kind, force)
        for directory in _list_attempt_directories(work_directory):
            discard_path(directory, out)


def discard_path(path: Path, out: Path) -> None:
    """Atomically move `path`, in `out` or its work directory, to the trash.

    A partially deleted directory could be mistaken for a complete one.
    """
    if os.path.lexists(path):
        trash = get_work_directory(out) / TRASH_DIRECTORY
        trash.mkdir(exist_ok=True)
        path.rename(trash / uuid.uuid4().hex)


def clear_finished(out: Path, key: str) -> None:
    """Remove the workspace of `key` if a process was killed after publishing it to `out`."""
    work_directory = get_work_directory(out)
    if work_directory.exists():
        with suppress(WarplabError, OSError), lock_output(out):  # may be locked or read-only
            discard_path(work_directory / key, out)


def _list_attempt_directories(work_directory: Path) -> list[Path]:
    return [
        path for path in work_directory.iterdir() if path.is_dir() and path.name != TRASH_DIRECTORY
    ]


def validate_output_directory(out: Path, kind: str, inputs: Iterable[Path], force: bool) -> None:
    """Raise WarplabError if the command `kind` may not write to `out`."""
    if not out.exists():
        return
    if not out.is_dir():
        raise WarplabError(f"{out} is a file; give --out a directory.")
    for source in inputs:
        # Check both a symlink and its target, because DVC may link outputs to its cache.
        input_directories = (
            (source.parent, source.resolve().parent) if source.is_file() else (source,)
        )
        if any(out.samefile(directory) for directory in input_directories):
            raise WarplabError(f"{out} is among this command's inputs; choose another --out.")
    if out.samefile(".") or out.resolve().is_mount():
        raise WarplabError(
            f"{out} is the working directory or a mount point; give --out a subdirectory."
        )
    manifest, hint = Manifest.read(out), "choose another --out, or add --force"
    if not force and manifest and manifest.kind != kind:
        raise WarplabError(f"{out} holds the output of `{manifest.kind}`; {hint}.")
    if not force and not manifest and any(path.name != FILE_MANIFEST for path in out.iterdir()):
        raise WarplabError(f"{out} holds files that warplab did not make; {hint}.")


def validate_file_ownership(out: Path, kind: str, names: Iterable[str], hint: str) -> None:
    """Raise WarplabError if any of `names` exists in `out` and was not written by `kind`."""
    manifest = Manifest.read(out)
    owned_names = {MANIFEST, *manifest.files} if manifest and manifest.kind == kind else set()
    for name in names:
        if name not in owned_names and os.path.lexists(out / name):
            raise WarplabError(f"{out / name} was not made by `{kind}`, which writes it; {hint}.")


def _publish_directory(directory: Path, out: Path, kind: str, force: bool) -> None:
    manifest = Manifest.from_directory(directory, kind)
    if not force:  # the workspace survives this error, so a rerun has little left to do
        validate_file_ownership(out, kind, manifest.files, "move it away, or add --force")
    for name in manifest.files:
        sync_file(directory / name)
    with suppress_signals_until_exit():
        if out.exists():
            _replace_files(directory, out, manifest)
        else:
            for temporary_path in directory.rglob(".*.tmp"):
                temporary_path.unlink()
            manifest.write(directory)
            directory.rename(out.resolve())


def _replace_files(directory: Path, out: Path, new_manifest: Manifest) -> None:
    """Move the files of `new_manifest` into `out`, which never holds both old and new files."""
    new_manifest.write(directory)
    old_manifest = Manifest.read(out) or Manifest("", {})
    for name in sorted(
        old_manifest.files.keys() | new_manifest.files.keys(),
        key=lambda name: name not in RECORD_FILES,
    ):
        if not (out / name).is_dir():
            discard_path(out / name, out)
    for name in (MANIFEST, *sorted(new_manifest.files, key=lambda name: name in RECORD_FILES)):
        (out / name).parent.mkdir(exist_ok=True)
        (directory / name).replace(out / name)
