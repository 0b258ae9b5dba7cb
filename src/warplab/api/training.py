"""Train a classifier from images in one call."""

import os
import shutil
import weakref
from collections.abc import Sequence
from pathlib import Path
from tempfile import mkdtemp

from warplab.api.data import set_label_tables
from warplab.api.run_context import PathLike, open_resolver, open_run_context
from warplab.core.class_names import ClassNamesLike
from warplab.core.config.data import CLASS_NAMES_KEY
from warplab.core.config.loading import apply_overrides, load_config
from warplab.core.config.schema import Config
from warplab.core.errors import WarplabError
from warplab.data.prepare.job import Source
from warplab.data.readers.in_memory import InMemoryLabels
from warplab.pipeline.result import TrainingResult
from warplab.pipeline.run import run_pipeline


def train_classifier(
    images: Source,
    labels: InMemoryLabels | PathLike | Sequence[PathLike] | None = None,
    out: PathLike | None = None,
    *,
    classes: ClassNamesLike | None = None,
    config: Config | None = None,
    force: bool = False,
) -> TrainingResult:
    """Train the best classifier that the images and labels allow, and estimate its accuracy.

    This runs the default pipeline in one process, without DVC: it prepares the images, pretrains
    and evaluates each encoder, fits a classifier on their ensemble, and writes a report.

    Args:
        images: Any source that `prepare` takes: the path of a directory, archive or table; an array
            or tensor of images; a sequence of paths, PIL images or arrays; or a torch Dataset.
        labels: For images in memory, one class name or integer for each image, with None or -1 for
            an unlabeled image. Otherwise, the paths of label tables, which replace
            `config.data.labels`. Not needed if the source has labels, as class directories do.
        out: The directory to write. A repeated call resumes, and reuses every step that is still up
            to date: after new labels, no encoder is pretrained again. It is mirrored to MLflow if
            `config.tracking` is true. By default, a temporary directory is used, which is deleted
            when the result is garbage-collected.
        classes: The class names, or a mapping from each name to a description or None. It replaces
            `config.data.class_names`, and a class needs no label. For images in memory, the integer
            label `i` means the name at index `i`, unless all names are numbers or the Dataset has
            its own `classes`.
        config: The settings. Defaults to `load_config()`. Unless `compare` or `pretrain.method`
            differs from its default, the encoders are those of the recipe "own-images".
        force: Write `out` even if it holds something other than an earlier result of this function.

    Returns:
        The classifier, with its held-out accuracy and the report.

    Raises:
        WarplabError: If the images, labels or classes are invalid, there are fewer than 2 classes,
            `out` may not be overwritten, or training diverges or runs out of memory.
    """
    if not isinstance(out, str | os.PathLike | None):
        raise WarplabError(f"`out` has the type {type(out).__name__}; pass a directory, or None.")
    source, config = _attach_labels(images, labels, config or load_config())
    if classes is not None:
        config = apply_overrides(config, {CLASS_NAMES_KEY: classes})
    if out is not None:
        with open_run_context(config, out) as (_, resolver):
            return run_pipeline(source, Path(out), config, resolver, force=force)
    temporary_directory = Path(mkdtemp(prefix="warplab-"))
    try:
        with open_resolver() as resolver:
            result = run_pipeline(source, temporary_directory / "result", config, resolver)
    except BaseException:
        shutil.rmtree(temporary_directory, ignore_errors=True)
        raise
    weakref.finalize(result, shutil.rmtree, temporary_directory, ignore_errors=True)
    return result


def _attach_labels(
    images: Source, labels: InMemoryLabels | PathLike | Sequence[PathLike] | None, config: Config
) -> tuple[Source, Config]:
    """Put label tables into the config, and per-image labels into the source."""
    if labels is None:
        return images, config
    if isinstance(images, str | os.PathLike) or isinstance(labels, str | os.PathLike):
        return images, set_label_tables(config, labels)
    return (images, labels), config
