"""Active learning, the audit of labels and duplicates, and similarity search."""

from collections.abc import Sequence
from pathlib import Path

import torch

from warplab.api.run_context import PathLike, open_resolver
from warplab.core.atomic_io import has_fields
from warplab.core.config.loading import load_config
from warplab.core.config.schema import Config
from warplab.core.errors import WarplabError
from warplab.core.output_directory import open_output_directory
from warplab.core.output_file import OutputFile
from warplab.data.dataset import Dataset
from warplab.data.selection import Selection, get_selection_file
from warplab.data.writers.csv_tables import LABEL_TEMPLATE_HEADER, escape_path_cell, serialize_csv
from warplab.labeling.audit import Audit, audit_dataset, validate_unedited
from warplab.labeling.gallery import FeatureExtractor
from warplab.labeling.similar import Neighbor, find_similar_images
from warplab.labeling.suggest import Suggestions, render_suggestions_page, select_suggestions
from warplab.training.device import choose_device


def suggest(
    model: PathLike,
    data: PathLike,
    count: int,
    out: PathLike,
    *,
    random: float | None = None,
    among: int | None = None,
    config: Config | None = None,
    force: bool = False,
) -> Suggestions:
    """Select unlabeled images to label next (active learning), and write them to a CSV file.

    For `out="NAME.csv"` it also writes `NAME.html`, which shows the images, and
    `NAME.selection.json`, which `prepare` reads and which must stay in the table's directory.
    Labels of actively selected images are used only for training; those of the random sample are
    also used for evaluation.

    Args:
        model: A run directory, a `models:/` URI, `timm/NAME` or a weights file. If it is a
            classifier for the classes of `data`, its predictions guide the selection.
        data: The directory of a dataset made by `prepare`.
        count: The number of images, from 1 to 5,000. Fewer are returned if `data` has fewer
            distinct unlabeled images.
        out: The file to write, ending in .csv. It has the column `path` and an empty column
            `label`.
        random: The fraction of `count` to sample at random, from 0 to 1. The default is 0 if
            `data` has a val or test split. Otherwise it is at least 0.25, and enough that 70% of
            all labels are used for evaluation once there are 50.
        among: The number of unlabeled images to select from, raised to 8 × `count` if it is lower.
            The default depends on the model's input size: about 4,000 at 224 px, and at most
            10,000.
        config: The settings, of which only `device` is used. Defaults to `load_config()`.
        force: Overwrite the three files even if they are not earlier results, or the table has been
            filled in.

    Returns:
        The paths of the table, the page and the images, and whether each image was sampled at
        random.

    Raises:
        WarplabError: If `count` or `random` is out of range, `out` does not end in .csv, an output
            file may not be overwritten, `model` cannot be loaded, or `data` is not a prepared
            dataset or has no unlabeled images.
    """
    out, dataset = Path(out), Dataset.open(Path(data))
    if out.suffix.lower() != ".csv":
        raise WarplabError(f"The suggestions are a CSV file, so {out} must end in .csv.")
    table_file = OutputFile(out, "suggest", force, "it may contain labels, so choose another --out")
    page_file = OutputFile(out.with_suffix(".html"), "suggest", force)
    selection_file = OutputFile(get_selection_file(out), "suggest", force)
    with open_resolver() as resolver:
        reference = resolver(model)
        for output in (table_file, page_file, selection_file):
            output.check([dataset.folder, reference.path])
        previous_selection = None
        if has_fields(selection_file.path, "images"):
            previous_selection = Selection.read(selection_file.path)
        indices, is_random = select_suggestions(
            FeatureExtractor(reference, dataset, _get_device(config)), count, random, among
        )
    samples = dataset.unlabeled.select(indices)
    identifiers = samples.get_identifiers()
    identifiers["chosen"] = ~is_random
    selection = Selection(selection_file.path, dataset.info.name, samples.get_paths(), identifiers)
    if previous_selection:
        selection = selection.merge_earlier(previous_selection)
    selection_file.write(selection.to_bytes())
    page_file.write(render_suggestions_page(samples, dataset, out))
    table_file.write(
        serialize_csv(
            LABEL_TEMPLATE_HEADER, ([escape_path_cell(path), ""] for path in samples.get_paths())
        )
    )
    return Suggestions(out, page_file.path, samples.get_paths(), is_random.tolist())


def audit(
    model: PathLike,
    data: PathLike,
    out: PathLike,
    config: Config | None = None,
    *,
    force: bool = False,
) -> Audit:
    """Find duplicate images and likely label errors in a dataset.

    Args:
        model: A run directory, a `models:/` URI, `timm/NAME` or a weights file. Use an encoder: a
            fine-tuned classifier has fitted the wrong labels too.
        data: The directory of a dataset made by `prepare`.
        out: The directory for `duplicates.csv`, `labels.csv`, `audit.html` and `audit.json`.
        config: The settings, of which only `device` is used. Defaults to `load_config()`.
        force: Write `out` even if it is not an earlier audit, or its tables have been edited.

    Returns:
        The rows of both tables and a summary. `duplicates` lists clusters with conflicting labels
        first. `labels` is sorted by descending label error score, the field `doubt`, in [0, 1].

    Raises:
        WarplabError: If `model` cannot be loaded, `data` is not a prepared dataset, or `out` may
            not be overwritten.
    """
    out, dataset = Path(out), Dataset.open(Path(data))
    with open_resolver() as resolver:
        reference = resolver(model)
        with open_output_directory(
            out, "audit", inputs=[dataset.folder, reference.path], force=force
        ) as workspace:
            if not force:
                validate_unedited(out)
            return audit_dataset(reference, dataset, _get_device(config), workspace.directory, out)


def similar(
    model: PathLike,
    images: PathLike | Sequence[PathLike],
    data: PathLike,
    *,
    count: int = 10,
    config: Config | None = None,
) -> list[Neighbor]:
    """Find the nearest neighbors of images among all splits of a dataset.

    Args:
        model: A run directory, a `models:/` URI, `timm/NAME` or a weights file.
        images: One or more query images. Each is an image file, or a path as stored in the dataset,
            such as "scans.npy#7".
        data: The directory of a dataset made by `prepare`.
        count: The number of neighbors per query, at least 1.
        config: The settings, of which only `device` is used. Defaults to `load_config()`.

    Returns:
        A flat list with up to `count` neighbors for each query in turn, the nearest first.
        `similarity` is the cosine similarity after subtracting the dataset's mean feature.

    Raises:
        WarplabError: If `images` is empty, `count` is below 1, a query is neither a readable image
            nor a path in the dataset, `model` cannot be loaded, or `data` is not a prepared
            dataset.
    """
    image_paths = [images] if isinstance(images, str | Path) else images
    queries = [str(path) for path in image_paths]
    with open_resolver() as resolver:
        dataset = Dataset.open(Path(data))
        return find_similar_images(resolver(model), queries, dataset, count, _get_device(config))


def _get_device(config: Config | None) -> torch.device:
    return choose_device((config or load_config()).device)
