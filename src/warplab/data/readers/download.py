"""Download benchmark datasets into the cache directory and verify their checksums."""

import hashlib
from pathlib import Path

from filelock import FileLock

from warplab.core.errors import WarplabError
from warplab.core.huggingface import set_up_hub
from warplab.core.project import get_cache_directory
from warplab.data.readers.benchmarks import BENCHMARKS
from warplab.data.readers.file_listing import list_files

STL10_URL = "http://ai.stanford.edu/~acoates/stl10/stl10_binary.tar.gz"  # both as in torchvision
STL10_MD5 = "91f7769df0f17e558f3565bffb0c7dfb"
TIMEOUT_SECONDS = 60


def download_benchmark(name: str) -> Path:
    """Return the benchmark's Parquet directory or archive, downloading it unless it is cached."""
    is_on_hub = BENCHMARKS[name].repository is not None
    directory = get_cache_directory() / (name if is_on_hub else "stl10")
    directory.mkdir(parents=True, exist_ok=True)
    with FileLock(directory / ".lock"):
        marker_file = directory / ".complete"
        if not (
            marker_file.exists() and marker_file.read_text() == _format_file_listing(directory)
        ):
            _download_files(name, directory)
            marker_file.write_text(_format_file_listing(directory))
    return directory if is_on_hub else directory / STL10_URL.rpartition("/")[2]


def _format_file_listing(directory: Path) -> str:
    return "".join(
        f"{name} {(directory / name).stat().st_size}\n" for name in list_files(directory)
    )


def _download_files(name: str, directory: Path) -> None:
    try:
        if repository := BENCHMARKS[name].repository:
            _download_from_hub(repository, BENCHMARKS[name].directory, directory)
        else:
            _download_from_url(STL10_URL, STL10_MD5, directory)
    except WarplabError:
        raise
    except Exception as error:  # the HTTP library, and so the error type, varies by release
        cause = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise WarplabError(
            f"{name} could not be downloaded ({cause}); run the command again to resume, or pass "
            "the path of a local copy."
        ) from None


def _download_from_hub(repository: str, subdirectory: str, directory: Path) -> None:
    """Download the train and test files, skipping those whose checksum already matches."""
    set_up_hub()
    from huggingface_hub import HfApi, RepoFile

    api = HfApi(token=False)
    checksums = {
        file.path: file.lfs.sha256
        for file in api.list_repo_tree(repository, subdirectory, repo_type="dataset")
        if isinstance(file, RepoFile) and file.lfs
        if file.path.rpartition("/")[2].startswith(("train-", "test-"))
    }
    if not checksums:
        raise FileNotFoundError(f"{repository} has no Parquet files in {subdirectory}")
    for path, checksum in checksums.items():
        if not _has_checksum(file := directory / path.rpartition("/")[2], "sha256", checksum):
            downloaded_file = api.hf_hub_download(
                repository, path, repo_type="dataset", local_dir=directory
            )
            _verify_and_move(Path(downloaded_file), file, "sha256", checksum)


def _download_from_url(url: str, md5: str, directory: Path) -> None:
    """Download `url`, resuming a partial file, since it is gigabytes from a slow server."""
    import requests

    file = directory / url.rpartition("/")[2]
    if _has_checksum(file, "md5", md5):
        return
    partial_file = file.with_name(f".{file.name}.partial")
    with partial_file.open("ab") as stream:
        headers = {"Range": f"bytes={stream.tell()}-"}
        with requests.get(url, headers=headers, stream=True, timeout=TIMEOUT_SECONDS) as response:
            # HTTP 416 means that the partial file is already complete.
            if response.status_code != requests.codes.range_not_satisfiable:
                response.raise_for_status()
                if response.status_code != requests.codes.partial_content:
                    stream.truncate(0)
                stream.writelines(response.iter_content(2**20))
    _verify_and_move(partial_file, file, "md5", md5)


def _has_checksum(file: Path, algorithm: str, checksum: str) -> bool:
    if not file.exists():
        return False
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, algorithm).hexdigest() == checksum


def _verify_and_move(downloaded_file: Path, file: Path, algorithm: str, checksum: str) -> None:
    if not _has_checksum(downloaded_file, algorithm, checksum):
        downloaded_file.unlink()
        raise WarplabError(
            f"{file.name} has the wrong checksum and was deleted; run the command again, or pass "
            "the path of a local copy."
        )
    downloaded_file.replace(file)
