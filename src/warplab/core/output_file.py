"""Output files that replace only the same command's unchanged output, and never an input.

Each directory that receives an output file gets one hidden manifest, with a line for every version
that warplab wrote: its name, its command and its hash. A line is appended before the file is
replaced, and is never removed. Concurrent commands therefore need no shared lock, a killed process
leaves no unrecorded file, and a version that git or DVC restores is still recognized.
"""

import hashlib
import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO

from warplab.core.atomic_io import sync_file, write_atomically
from warplab.core.errors import WarplabError
from warplab.core.hashing import hash_file
from warplab.core.legacy_outputs import is_legacy_output
from warplab.core.manifest import FILE_MANIFEST, MANIFEST, Manifest
from warplab.core.output_directory import lock_output

TEXT_SUFFIXES = (".csv", ".json", ".html", ".htm", ".txt")


def format_signature(command: str) -> str:
    """Return the text that names `command` in the metadata of its output."""
    return f"Written by warplab {command}"


@dataclass(frozen=True)
class OutputFile:
    path: Path
    command: str  # the command that writes it, such as "predict"
    force: bool = False
    hint: str = "choose another --out, or add --force"

    def check(self, inputs: Iterable[Path] = ()) -> None:
        """Raise WarplabError if `path` may not be overwritten. Call this before the computation.

        `inputs` are the files and directories that the command reads.
        """
        path = self.path
        if path.exists() and not path.is_file():
            raise WarplabError(f"{path} is not a regular file; give --out a file name.")
        # An empty file, such as one from mktemp, is safe to overwrite.
        if not os.path.lexists(path) or (path.is_file() and not path.stat().st_size):
            return
        is_own_output = self.is_unchanged_output()
        if any(_is_input(path, source, is_own_output) for source in inputs):
            raise WarplabError(f"{path} is among this command's inputs; choose another --out.")
        if not (is_own_output or self.force):
            raise WarplabError(
                f"{path} was edited, or is not an earlier result of this command; {self.hint}."
            )

    def is_unchanged_output(self) -> bool:
        """Return whether `command` wrote the file at `path`, and it has not changed since."""
        if not self.path.is_file():
            return False
        if entries := self._read_entries():
            return self._build_entry(self.path) in entries
        return is_legacy_output(self.path, self.command)

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """Yield a binary file whose content atomically replaces `path` on success."""
        # The OS frees the unnamed temporary file even if the process is killed.
        with lock_output(self.path) as work_directory, TemporaryFile(dir=work_directory) as buffer:
            yield buffer
            buffer.seek(0)
            staged_path = work_directory / "staged"
            try:
                with staged_path.open("wb") as file:
                    shutil.copyfileobj(buffer, file)
                sync_file(staged_path)
                self.record_version(staged_path)
                staged_path.replace(self.path)
            finally:
                staged_path.unlink(missing_ok=True)

    def write(self, content: bytes) -> None:
        with self.open() as file:
            file.write(content)

    def record_version(self, content_path: Path) -> None:
        """Add the content of `content_path` to the manifest as a version of this output."""
        if (entry := self._build_entry(content_path)) in self._read_entries():
            return
        manifest_path = self.path.with_name(FILE_MANIFEST)
        # The leading newline ends a line that a full disk truncated.
        line = f"\n{json.dumps(entry)}".encode()
        try:
            with manifest_path.open("ab") as manifest:
                manifest.write(line)
            sync_file(manifest_path)
        except PermissionError:  # in a shared directory, another user's file can only be replaced
            with suppress(PermissionError), write_atomically(manifest_path) as temporary_path:
                temporary_path.write_bytes(manifest_path.read_bytes() + line)

    def _build_entry(self, content_path: Path) -> dict[str, object]:
        is_text = self.path.suffix.lower() in TEXT_SUFFIXES
        content_hash = _hash_text_file(content_path) if is_text else hash_file(content_path)
        return {"name": self.path.name, "command": self.command, "hash": content_hash}

    def _read_entries(self) -> list[dict[str, object]]:
        """Return the manifest's entries for the name of `path`, whichever command wrote them."""
        entries = []
        with suppress(FileNotFoundError, PermissionError):
            for line in self.path.with_name(FILE_MANIFEST).read_bytes().splitlines():
                with suppress(ValueError):  # a partial line, or a merge conflict marker
                    entries.append(json.loads(line))
        return [entry for entry in entries if entry["name"] == self.path.name]


def _hash_text_file(path: Path) -> str:
    """Return a hash that ignores carriage returns, which git can add or remove on checkout."""
    hasher = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(2**20):
            hasher.update(block.replace(b"\r", b""))
    return hasher.hexdigest()[:16]


def _is_input(path: Path, source: Path, is_own_output: bool) -> bool:
    if not source.is_dir():
        return path.exists() and source.exists() and path.samefile(source)
    # Check both a symlink and its target, because DVC may link outputs to its cache.
    for location in (path.parent.resolve() / path.name, path.resolve()):
        if location.is_relative_to(source.resolve()):
            name = location.relative_to(source.resolve()).as_posix()
            manifest = Manifest.read(source)
            is_input = name in (MANIFEST, *manifest.files) if manifest else not is_own_output
            if is_input:
                return True
    return False
