"""The manifest of an output directory. warplab modifies only the files that it lists."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from warplab.core.atomic_io import FORMAT_VERSION, read_json, write_json
from warplab.core.migrations import migrate_manifest_files

MANIFEST = ".warplab.json"  # its presence marks a directory as warplab's output
FILE_MANIFEST = ".warplab-outputs.jsonl"  # lists single output files in any directory


@dataclass(frozen=True)
class Manifest:
    kind: str  # the command that wrote the directory
    files: dict[str, int]  # path relative to the directory -> size in bytes

    @classmethod
    def read(cls, directory: Path) -> Self | None:
        if not (directory / MANIFEST).is_file():
            return None
        stored = read_json(directory / MANIFEST)
        files = migrate_manifest_files(stored, directory)
        # Ignore absolute paths and `..`, which could point outside the directory.
        contained_files = {
            name: size for name, size in files.items() if not {"", ".."} & set(name.split("/"))
        }
        return cls(stored["kind"], contained_files)

    @classmethod
    def from_directory(cls, directory: Path, kind: str) -> Self:
        """Return a manifest of all non-hidden files under `directory`."""
        names = (path.relative_to(directory).as_posix() for path in directory.rglob("[!.]*"))
        return cls(kind, _get_file_sizes(directory, *sorted(names)))

    def write(self, directory: Path) -> None:
        fields = {"format_version": FORMAT_VERSION, "kind": self.kind, "files": self.files}
        write_json(directory / MANIFEST, fields)


def is_intact(directory: Path) -> bool:
    """Return whether every file in the manifest of `directory` exists with its recorded size."""
    manifest = Manifest.read(directory)
    return manifest is not None and manifest.files == _get_file_sizes(directory, *manifest.files)


def _get_file_sizes(directory: Path, *names: str) -> dict[str, int]:
    return {
        name: (directory / name).stat().st_size for name in names if (directory / name).is_file()
    }
