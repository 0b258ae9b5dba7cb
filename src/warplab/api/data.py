"""Prepare a dataset."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from warplab.core.config.loading import apply_overrides, load_config
from warplab.core.config.schema import Config
from warplab.core.errors import WarplabError
from warplab.core.redaction import redact_logs
from warplab.data.dataset import Dataset
from warplab.data.prepare.job import Source, prepare_dataset


@redact_logs()
def prepare(
    source: Source | None,
    out: str | Path,
    config: Config | None = None,
    *,
    force: bool = False,
    labels: str | Path | Sequence[str | Path] | None = None,
) -> Dataset:
    """Decode a source of images into a dataset of arrays and splits, and log its summary.

    A repeated call resumes an interrupted one.

    Args:
        source: A dataset name such as "cifar10"; the path of a directory, archive, array file or
            table; or `images` or `(images, labels)` in memory. `images` is an N×H×W, N×H×W×C or
            N×C×H×W array or tensor, a sequence of paths, PIL images, arrays or tensors, or a
            map-style torch `Dataset`. Its `labels` are N strings or integers, where `None`, NaN,
            "" and -1 mark an unlabelled image. `None` means `config.data.source`.
        out: The dataset directory to write.
        config: The settings. Defaults to `load_config()`.
        force: Write `out` even if it holds something other than an earlier result of this function.
        labels: One or more label tables, or directories of them, that add to or override the
            source's labels. Replaces `config.data.labels`.

    Returns:
        The prepared dataset.

    Raises:
        WarplabError: If the source or a label table is missing or invalid, a label is not in
            `config.data.class_names`, `out` contains the source's images or may not be
            overwritten, or the disk is full.
    """
    config = config or load_config()
    if labels is not None:
        config = set_label_tables(config, labels)
    return prepare_dataset(source, out, config, force=force)


def set_label_tables(config: Config, labels: object) -> Config:
    """Return `config` with `data.labels` set to the path or paths in `labels`."""
    paths = (
        list(labels) if isinstance(labels, Iterable) and not isinstance(labels, str) else [labels]
    )
    # Class names, unlike table paths, repeat and do not exist as files.
    is_paths = all(isinstance(path, str | Path) for path in paths)
    names = list(map(str, paths))
    if not is_paths or (len(set(names)) < len(names) and not Path(names[0]).expanduser().exists()):
        raise WarplabError(
            "`labels=` takes the paths of label tables here. One label for each image needs "
            "images in memory, as in prepare((images, labels), out)."
        )
    return apply_overrides(config, {"data.labels": names})
