"""Extract a zip or tar archive into a temporary directory, with size and path checks."""

import gzip
import lzma
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath
from typing import IO

from warplab.core.errors import WarplabError
from warplab.data.readers.file_listing import is_ignored_name

ZIP_SUFFIXES = (".zip", ".npz")
TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tbz2", ".tar.xz", ".txz")
ARCHIVE_SUFFIXES = ZIP_SUFFIXES + TAR_SUFFIXES
MAX_EXPANSION_RATIO = 200  # sparse uncompressed images, such as digits in BMP files, reach about 50
ALWAYS_ALLOWED_BYTES = 2**30
ENTRY_OVERHEAD_BYTES = 4096  # disk usage of an empty file
CORRUPTION_ERRORS = (
    zipfile.BadZipFile,
    tarfile.TarError,
    zlib.error,
    lzma.LZMAError,
    gzip.BadGzipFile,
)


def _validate_expanded_size(archive: Path, expanded_bytes: int) -> None:
    if expanded_bytes > max(ALWAYS_ALLOWED_BYTES, MAX_EXPANSION_RATIO * archive.stat().st_size):
        raise WarplabError(
            f"{archive} expands to over {MAX_EXPANSION_RATIO} times its size and over 1 GiB; "
            "if you trust it, extract it yourself and pass the directory."
        )


def unpack_archive(archive: Path, temp_directory: Path) -> Path:
    """Extract `archive` and return its directory, reusing an earlier complete extraction."""
    output_directory, partial_directory = temp_directory / "unpacked", temp_directory / "unpacking"
    if output_directory.exists():
        return output_directory
    shutil.rmtree(partial_directory, ignore_errors=True)
    partial_directory.mkdir(parents=True)
    tar_members = ((member.name, content) for member, content in iter_tar_members(archive))
    is_zip = archive.suffix.lower() in ZIP_SUFFIXES
    with translate_archive_errors(archive):
        for name, content in _iter_zip_members(archive) if is_zip else tar_members:
            path = PureWindowsPath(name)  # splits at both forward slashes and backslashes
            if path.root or ".." in path.parts:
                raise WarplabError(
                    f"{archive} contains the path {name!r}, which points outside it; recreate the "
                    "archive with relative paths."
                )
            parts = name.replace("\\", "/").split("/")
            if parts[-1] and not any(map(is_ignored_name, path.parts)):
                _write_member(content, partial_directory, parts)
    return partial_directory.rename(output_directory)


@contextmanager
def translate_archive_errors(archive: Path) -> Iterator[None]:
    """Convert errors from reading a corrupt or unsupported archive to `WarplabError`."""
    try:
        yield
    except (
        *CORRUPTION_ERRORS,
        EOFError,
        KeyError,
        NotImplementedError,
        FileExistsError,
        IsADirectoryError,
    ) as error:
        raise WarplabError(
            f"{archive} cannot be extracted ({str(error).splitlines()[0]}); "
            "copy it again, or extract it yourself and pass the directory."
        ) from None


def _write_member(content: IO[bytes], directory: Path, parts: list[str]) -> None:
    path = directory.joinpath(*parts)
    if not path.is_relative_to(directory):  # a drive letter, on Windows
        raise zipfile.BadZipFile(f"{path} is outside it")
    path.parent.mkdir(parents=True, exist_ok=True)
    with content, path.open("wb") as file:
        shutil.copyfileobj(content, file)


def _iter_zip_members(archive: Path) -> Iterator[tuple[str, IO[bytes]]]:
    with zipfile.ZipFile(archive) as zip_file:
        entries = [entry for entry in zip_file.infolist() if not entry.is_dir()]
        # zipfile never reads more than the size that an entry declares.
        _validate_expanded_size(
            archive, sum(entry.file_size + ENTRY_OVERHEAD_BYTES for entry in entries)
        )
        for entry in entries:
            if entry.flag_bits & 1:
                raise NotImplementedError("it is password-protected")
            yield entry.filename, zip_file.open(entry)


def iter_tar_members(archive: Path) -> Iterator[tuple[tarfile.TarInfo, IO[bytes]]]:
    """Yield each file's header and content. A link yields its target, so no link is extracted."""
    expanded_bytes = 0
    with tarfile.open(archive) as tar:
        for member in tar:
            content = None if member.isdir() else tar.extractfile(member)
            size = member.size
            if content and not member.isfile():
                size = content.seek(0, 2)
                content.seek(0)
            expanded_bytes += size + ENTRY_OVERHEAD_BYTES
            _validate_expanded_size(archive, expanded_bytes)
            if content:
                yield member, content
        # tarfile does not detect truncation between two members, so check the end marker.
        tar.fileobj.seek(tar.offset)
        if tar.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise EOFError("it is truncated")
