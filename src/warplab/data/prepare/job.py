"""The `prepare` job: open a source and build a dataset in an output directory."""

import errno
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from warplab.core.atomic_io import FORMAT_VERSION
from warplab.core.config.job_specs import PREPARE
from warplab.core.config.schema import Config
from warplab.core.errors import WarplabError
from warplab.core.hashing import hash_json
from warplab.core.output_directory import discard_path, open_output_directory
from warplab.data.dataset import Dataset
from warplab.data.decode.types import STANDARD_BAND_COUNTS, Preprocessing
from warplab.data.prepare.build import build_dataset
from warplab.data.prepare.previous_splits import save_previous_splits
from warplab.data.prepare.summary import log_dataset_summary
from warplab.data.process_settings import reduce_gc_frequency
from warplab.data.readers.detect import open_source
from warplab.data.readers.in_memory import InMemoryImages, InMemoryLabels, open_in_memory
from warplab.data.readers.in_memory_containers import unpack_source
from warplab.data.readers.labels import LabelTableRow, read_labels
from warplab.data.readers.source_resolution import (
    contains_source_files,
    hash_label_tables,
    hash_source,
    locate_source,
    make_dataset_name,
)
from warplab.data.source import ImageSource

Source = str | Path | InMemoryImages | tuple[InMemoryImages, InMemoryLabels | None]


class _ResolvedSource(NamedTuple):
    hash: str
    label_rows: list[LabelTableRow]
    name: str  # the dataset's name; a benchmark's name overrides it
    open_images: Callable[[Path], ImageSource]  # takes a directory for temporary files


def prepare_dataset(
    source: Source | None, out: str | Path, config: Config, *, force: bool = False
) -> Dataset:
    """Decode `source` into the dataset directory `out`, and log its summary.

    `warplab.prepare` documents the arguments. Label tables come from `config.data.labels`.
    """
    if not isinstance(out, str | os.PathLike):
        raise WarplabError(
            f"`out` has the type {type(out).__name__}; pass the output directory, as in "
            'prepare((images, labels), "data").'
        )
    out = Path(out)
    images, labels = unpack_source(source)
    if labels is None and (images is None or isinstance(images, str | os.PathLike)):
        location = config.data.source if images is None else os.fspath(images)
        resolved = _resolve_stored_source(location, out, config)
    else:
        resolved = _resolve_in_memory_source(images, labels, out, config)
    try:
        _write_dataset(resolved, out, config, force)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise WarplabError(
            f"Not enough disk space for {out} ({error.strerror}); free some and run the command "
            "again to resume, or lower data.size."
        ) from None
    dataset = Dataset.open(out)
    log_dataset_summary(dataset, config.data)
    return dataset


def _resolve_stored_source(location: str, out: Path, config: Config) -> _ResolvedSource:
    source, label_tables = locate_source(location), config.data.label_tables
    if contains_source_files(source, out):
        raise _create_overlap_error(out, f"the source {source}")
    label_rows = read_labels(label_tables, source)
    return _ResolvedSource(
        hash_source(source, label_tables),
        label_rows,
        make_dataset_name(Path(source)),
        partial(open_source, source, preprocessing=_get_preprocessing_hint(config)),
    )


def _resolve_in_memory_source(
    images: InMemoryImages, labels: InMemoryLabels | None, out: Path, config: Config
) -> _ResolvedSource:
    source = open_in_memory(
        images,
        labels,
        preprocessing=_get_preprocessing_hint(config),
        allow_normalized=config.data.range != "auto",
        class_names=tuple(config.data.class_names or ()),
    )
    if source.has_files_in(out):
        raise _create_overlap_error(out, "the source")
    label_tables = config.data.label_tables
    return _ResolvedSource(
        source.hash + hash_label_tables(label_tables),
        source.read_labels(label_tables),
        source.name,
        lambda _: source.images,
    )


def _create_overlap_error(out: Path, source_description: str) -> WarplabError:
    return WarplabError(
        f"{out} contains images of {source_description}, so it cannot be the output; move them, "
        "or choose another --out."
    )


def _write_dataset(source: _ResolvedSource, out: Path, config: Config, force: bool) -> None:
    settings = PREPARE.select_settings(config)["data"] | {"source": source.hash}
    cache_key = hash_json([FORMAT_VERSION, PREPARE.version_tag, settings])
    with (
        open_output_directory(out, "prepare", cache_key, force=force) as workspace,
        reduce_gc_frequency(),
    ):
        try:
            save_previous_splits(out, config.data, workspace.state_directory)
            image_source = source.open_images(workspace.state_directory)
            name = image_source.benchmark or source.name
            build_dataset(image_source, source.label_rows, name, config.data, workspace)
        except WarplabError:
            # Fixing the error changes `cache_key`, so this state would never be resumed.
            discard_path(workspace.state_directory.parent, out)
            raise


def _get_preprocessing_hint(config: Config) -> Preprocessing | None:
    """Return a `Preprocessing` with `data.channels` if that is an unusual band count, else `None`.

    Readers need it to distinguish one multispectral image from a stack of grayscale images.
    """
    channels = config.data.channels
    if channels == "auto" or channels in STANDARD_BAND_COUNTS:
        return None
    return Preprocessing(size=1, channels=channels)  # readers ignore the size
