"""The paths, labels and identities of the dataset that `prepare` is about to replace."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from warplab.core.atomic_io import serialize_json, write_atomically
from warplab.data.dataset import Dataset
from warplab.data.duplicates import IDENTITY, ImageIdentifiers

PREVIOUS_FILE = "previous.npz"


@dataclass(frozen=True)
class PreviousDataset:
    name: str
    paths: list[str]
    labels: list[str | None]
    resaved_random: list[int]  # as in `DatasetInfo`
    identities: ImageIdentifiers
    preprocessing: dict[str, Any] | None = None

    @classmethod
    def load(cls, state_directory: Path) -> Self:
        """Load the saved record, or return an empty one if there was no previous dataset."""
        if not (state_directory / PREVIOUS_FILE).exists():
            return cls("", [], [], [], np.empty(0, IDENTITY))
        with np.load(state_directory / PREVIOUS_FILE) as file:
            return cls(**json.loads(file["fields"].tobytes()), identities=file["identities"])


def save_previous_dataset(dataset: Dataset, state_directory: Path) -> None:
    """Save the `PreviousDataset` fields, in case the process dies while replacing `dataset`."""
    samples, classes = dataset.all_samples, dict(enumerate(dataset.classes))
    fields = {
        "name": dataset.info.name,
        "paths": samples.get_paths(),
        "labels": [classes.get(label) for label in samples.labels.tolist()],
        "resaved_random": dataset.info.resaved_random,
        "preprocessing": dataset.info.preprocessing,
    }
    encoded = np.frombuffer(serialize_json(fields), np.uint8)
    with (
        write_atomically(state_directory / PREVIOUS_FILE) as temp_path,
        temp_path.open("wb") as file,
    ):
        np.savez(file, fields=encoded, identities=samples.get_identifiers())
