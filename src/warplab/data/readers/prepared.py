"""Read a prepared dataset as an `ImageSource`."""

from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from warplab.core.atomic_io import read_json
from warplab.core.config.data import SPLITS
from warplab.data.dataset import Dataset
from warplab.data.duplicates import has_explicit_group
from warplab.data.readers.arrays import iter_mapped_rows
from warplab.data.readers.groups import COPIES_COLUMN
from warplab.data.source import GROUP_COLUMN, ImageSource, SourceImage


def read_prepared(directory: Path) -> ImageSource:
    dataset = Dataset.open(directory)
    splits = {split: samples for split in SPLITS if len(samples := getattr(dataset, split))}
    classes = dict(enumerate(dataset.classes))
    all_identities = dataset.get_identifiers()
    units = all_identities["unit"]
    group_columns = {
        unit: COPIES_COLUMN for unit, size in Counter(units.tolist()).items() if size > 1
    }
    group_columns |= dict.fromkeys(units[has_explicit_group(all_identities)].tolist(), GROUP_COLUMN)

    def iter_images() -> Iterator[SourceImage]:
        for split, samples in splits.items():
            paths = read_json(directory / split / "paths.json")
            images = iter_mapped_rows(
                partial(np.load, directory / split / "images.npy", mmap_mode="r")
            )
            identities = samples.get_identifiers()[["unit", "chosen"]].tolist()
            records = zip(paths, samples.labels.tolist(), identities, strict=True)
            for image, (path, label, (unit, actively_selected)) in zip(
                images, records, strict=True
            ):
                group_keys = (
                    ((group_columns[unit], f"unit {unit}"),) if unit in group_columns else ()
                )
                yield SourceImage(
                    path, image, classes.get(label), split, group_keys, actively_selected
                )

    return ImageSource(
        iter_images,
        sum(map(len, splits.values())),
        tuple(dataset.classes),
        dataset.info.benchmark,
        pretrain_on_unlabeled=dataset.info.pretrain_on_unlabeled,
        side=dataset.info.source_size,
        has_declared_classes=True,
        class_descriptions=dataset.class_descriptions,
    )
