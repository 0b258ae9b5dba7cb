"""Detect the format of a source and dispatch to its reader."""

import logging
import re
from dataclasses import replace
from pathlib import Path

from warplab.core.errors import WarplabError
from warplab.data.dataset import is_dataset
from warplab.data.decode import Preprocessing
from warplab.data.readers.archive import ARCHIVE_SUFFIXES, unpack_archive
from warplab.data.readers.arrays import has_one_image_per_file, read_arrays
from warplab.data.readers.benchmark_formats import read_benchmark_files
from warplab.data.readers.benchmarks import find_benchmark
from warplab.data.readers.download import download_benchmark
from warplab.data.readers.file_listing import list_files
from warplab.data.readers.image_directory import is_image, read_image_directory
from warplab.data.readers.mnist_5k import read_mnist_5k
from warplab.data.readers.prepared import read_prepared
from warplab.data.readers.sidecars import is_sidecar
from warplab.data.readers.source_resolution import locate_source
from warplab.data.readers.table import TABLE_SUFFIXES, read_table
from warplab.data.readers.webdataset import is_shard, is_tar, read_shards
from warplab.data.source import ImageSource, escape_surrogates

logger = logging.getLogger(__name__)


HUB_SHARD_PATTERN = re.compile(r"-\d{5}-of-\d{5}[^/]*\.parquet$")
MAX_README_IMAGES = 3  # images next to shards or arrays that are assumed to illustrate a README


def open_source(
    source: str | Path,
    temp_directory: Path,
    labeled: bool = True,
    preprocessing: Preprocessing | None = None,
) -> ImageSource:
    """Open a benchmark name or a path as an `ImageSource`.

    Archives are extracted into `temp_directory`. If `labeled` is false, labels and splits are not
    validated. `preprocessing`, if known, determines whether a 3-D array is one image or a stack.
    """
    source = locate_source(source)
    if source == "mnist-5k":
        return read_mnist_5k()
    if isinstance(source, str):
        image_source = _open_path(
            download_benchmark(source), source, temp_directory, labeled, preprocessing
        )
    else:
        image_source = _open_path(
            source, _infer_benchmark_from_path(source), temp_directory, labeled, preprocessing
        )
    if not image_source.count:
        raise WarplabError(
            f"{source} contains no images; pass an image file, a directory, zip or tar of images, "
            "a CSV of paths, Parquet, or npy or npz arrays."
        )
    return image_source


def _infer_benchmark_from_path(path: Path) -> str | None:
    """Match the name of `path`, or of its parent if the Hub or torchvision added a level."""
    path = path.absolute()
    is_nested = path.name in ("raw", "data", "plain_text", "cropped_digits", "stl10_binary")
    return find_benchmark(path.parent.name if is_nested else path.name.partition(".")[0])


def _open_path(
    path: Path,
    benchmark: str | None,
    temp_directory: Path,
    labeled: bool,
    preprocessing: Preprocessing | None,
) -> ImageSource:
    if path.is_file():
        if path.suffix.lower() in TABLE_SUFFIXES:
            return read_table(path, labeled)
        if not path.name.lower().endswith(ARCHIVE_SUFFIXES) or is_shard(path):
            return _open_files(path.parent, [path.name], None, labeled, preprocessing)
        path = unpack_archive(path, temp_directory)
    if is_dataset(path):
        return read_prepared(path)
    return _open_files(path, list_files(path), benchmark, labeled, preprocessing)


def _open_files(
    root: Path,
    names: list[str],
    benchmark: str | None,
    labeled: bool,
    preprocessing: Preprocessing | None,
) -> ImageSource:
    if names and (
        benchmark_source := read_benchmark_files(
            root, names, benchmark or _infer_benchmark_from_parents(names[0])
        )
    ):
        return benchmark_source
    parquet_files = [name for name in names if name.endswith(".parquet")]
    shards = list(filter(HUB_SHARD_PATTERN.search, parquet_files))
    # A Hub repository may contain a README image, and an image directory may contain embeddings.
    images = [] if shards else [name for name in names if is_image(root, name)]
    if parquet_files and not images:
        from warplab.data.readers.parquet import read_parquet

        if benchmark == "svhn":  # its repository also has the `extra` and `full_numbers` subsets
            shards = [name for name in shards if not re.search("extra-|full_numbers/", name)]
        return replace(read_parquet(root, shards or parquet_files, labeled), benchmark=benchmark)
    arrays = [name for name in names if name.endswith(".npy")]
    if arrays and (not images or len(images) <= MAX_README_IMAGES < len(arrays)):
        if has_one_image_per_file(root, arrays, preprocessing):
            images = arrays
        elif not images:
            return read_arrays(root, arrays, labeled)
    tars = list(filter(is_tar, names))
    if tars and (not images or _has_only_readme_images(images, tars, root)):
        return read_shards(root, tars, labeled)
    sidecars = list(filter(is_sidecar, names))
    if labeled and images and (skipped_files := sorted(set(names) - {*images, *sidecars})):
        table = next(
            (name for name in skipped_files if name.lower().endswith(TABLE_SUFFIXES)), None
        )
        hint = "; to use its labels, pass it as the source or in data.labels" if table else ""
        example = escape_surrogates(table or skipped_files[0])
        logger.warning(
            f"Skipping files that are not images ({len(skipped_files):,}), such as {example}{hint}."
        )
    return read_image_directory(root, images, labeled, sidecars)


def _has_only_readme_images(images: list[str], tars: list[str], root: Path) -> bool:
    return len(images) <= MAX_README_IMAGES and is_shard(root / tars[0])


def _infer_benchmark_from_parents(name: str) -> str | None:
    return next(filter(None, map(find_benchmark, name.split("/")[:-1])), None)
