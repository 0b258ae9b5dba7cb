"""Resolve, name and hash a source without decoding its images."""

import hashlib
import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path

from warplab.core.errors import WarplabError
from warplab.core.hashing import hash_file
from warplab.core.manifest import MANIFEST, Manifest
from warplab.data.readers.benchmarks import BENCHMARKS, find_benchmark
from warplab.data.readers.file_listing import list_files
from warplab.data.readers.image_directory import is_image
from warplab.data.readers.labels import list_label_files
from warplab.data.readers.table import TABLE_SUFFIXES, read_table
from warplab.data.selection import find_selection_files

GENERIC_NAMES = ("labels", "metadata", "annotations", "index", "images", "data", "dataset", "train")


def locate_source(source: str | Path) -> str | Path:
    """Return a benchmark name or an existing path. A user's path takes precedence over a name."""
    path, benchmark = Path(source).expanduser(), find_benchmark(str(source))
    # A manifest marks warplab's output, for example from `--out cifar10`.
    if benchmark and (not path.exists() or (path / MANIFEST).exists()):
        return benchmark
    if not source or not path.exists():
        raise WarplabError(
            f"There is no file or directory {str(source)!r}; pass a path, "
            f"or one of {', '.join(BENCHMARKS)}."
        )
    return path


def make_dataset_name(path: Path) -> str:
    """Return a slug of `path` that is valid in the name of a registered model."""
    path = Path(os.path.normpath(path.absolute()))
    name = path.name if path.is_dir() else path.stem.removesuffix(".tar")
    if path.is_file() and name.lower() in GENERIC_NAMES:
        name = path.parent.name
    return slugify_name(name)


def slugify_name(name: str) -> str:
    ascii_name = unicodedata.normalize("NFKD", name).encode("ascii", "ignore").decode().lower()
    return re.sub(r"[^a-z0-9]+", "-", ascii_name)[:40].strip("-") or "images"


def hash_source(source: str | Path, labels: Sequence[str] = ()) -> str:
    """Hash a resolved source's name, its file names, sizes and mtimes, and its label tables."""
    hasher = hashlib.sha256(
        (source if isinstance(source, str) else make_dataset_name(source)).encode()
    )
    hasher.update(hash_label_tables(labels).encode())
    for name, file in () if isinstance(source, str) else _iter_source_files(source):
        hasher.update(os.fsencode(f"{name}\0{format_file_stat(file)}\n"))
    return hasher.hexdigest()[:16]


def hash_label_tables(label_paths: Sequence[str]) -> str:
    """Return the concatenated hashes of the label tables and their selection files."""
    tables = list_label_files(label_paths)
    return "".join(map(hash_file, (*tables, *find_selection_files(tables))))


def format_file_stat(file: str) -> str:
    """Return the size and modification time of `file`, which stand in for its content."""
    try:
        file_stat = os.stat(file)  # noqa: PTH116 (a Path for each file would triple the time)
    except (OSError, ValueError):
        return "missing"
    return f"{file_stat.st_size}\0{file_stat.st_mtime_ns}"


def contains_source_files(source: str | Path, directory: Path) -> bool:
    """Return whether `directory` contains the resolved `source` or some of its images."""
    if isinstance(source, str):
        return False
    source, directory = source.resolve(), directory.resolve()
    if directory.is_relative_to(source) and directory.is_dir():
        generated_files = getattr(Manifest.read(directory), "files", {})
        if any(
            is_image(directory, name)
            for name in list_files(directory)
            if name not in generated_files
        ):
            return True
    return source.is_relative_to(directory)


def _iter_source_files(source: Path) -> Iterator[tuple[str, str]]:
    root, names = (
        (source, list_files(source)) if source.is_dir() else (source.parent, [source.name])
    )
    prefix = f"{root}/"
    for name in names:
        yield name, prefix + name
        if name.endswith(".parquet"):
            from warplab.data.readers.parquet import list_referenced_images

            yield from list_referenced_images(root, name)
    if source.is_file() and source.suffix.lower() in TABLE_SUFFIXES:
        for item in read_table(source, labeled=False).items():
            yield item.path, str(item.image)
