"""Save and load the split assignments of the dataset being replaced, which its images keep."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np

from warplab.core.atomic_io import write_atomically
from warplab.core.config.data import AUTO_FRACTIONS, SPLITS, DataConfig, is_few_shot
from warplab.core.errors import WarplabError
from warplab.data.dataset import Dataset
from warplab.data.duplicates import ImageIdentifiers, match_images
from warplab.data.prepare.previous import save_previous_dataset

logger = logging.getLogger(__name__)


PREVIOUS_SPLITS_FILE = "pins.npz"


def save_previous_splits(output_directory: Path, config: DataConfig, state_directory: Path) -> None:
    """Copy the split assignments in `output_directory` to `state_directory`.

    They would otherwise be lost if the process is killed while replacing the dataset. The paths and
    labels, against which label tables are verified, are copied too.
    """
    if (state_directory / PREVIOUS_SPLITS_FILE).exists():
        return
    try:
        previous = Dataset.open(output_directory)
        if previous.info.fractions is None:  # they cannot be compared with `config`
            return
        with suppress(WarplabError, FileNotFoundError):  # the splits need no paths.json
            save_previous_dataset(previous, state_directory)
        previous_fractions = _resolve_fractions(previous.info.fractions, previous)
        if previous_fractions != _resolve_fractions(config.fractions, previous):
            logger.warning(
                "data.val_fraction or data.test_fraction has changed, so the splits are reassigned."
            )
            return
        identifiers = {split: getattr(previous, split).get_identifiers() for split in SPLITS}
    except WarplabError:  # no previous dataset, or a corrupt one that this command replaces
        return
    with (
        write_atomically(state_directory / PREVIOUS_SPLITS_FILE) as temp_path,
        temp_path.open("wb") as file,
    ):
        np.savez(file, **identifiers)


def _resolve_fractions(fractions: Mapping[str, float | str], dataset: Dataset) -> list[float | str]:
    """Return the values of `fractions`, with `auto` replaced by its value for `dataset`."""
    label_count = len(dataset.train) + len(dataset.val) + len(dataset.test)
    class_count = len(dataset.labeled_classes)  # as in `assign_splits`
    has_auto_splits = bool(dataset.held_out) and not is_few_shot(label_count, class_count)
    return [
        (default if has_auto_splits else 0.0) if fractions[name] == "auto" else fractions[name]
        for name, default in AUTO_FRACTIONS.items()
    ]


def load_previous_splits(images: ImageIdentifiers, state_directory: Path) -> list[str | None]:
    """Return each image's split in the previous dataset, or None if it is new."""
    previous_splits: list[str | None] = [None] * len(images)
    if (state_directory / PREVIOUS_SPLITS_FILE).exists():
        with np.load(state_directory / PREVIOUS_SPLITS_FILE) as file:
            identifiers = [file[split] for split in SPLITS]
        splits = np.repeat(SPLITS, [len(array) for array in identifiers]).tolist()
        for known_index, image_index in match_images(np.concatenate(identifiers), images).tolist():
            previous_splits[image_index] = previous_splits[image_index] or splits[known_index]
    return previous_splits
