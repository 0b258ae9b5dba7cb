"""The single-label datasets of the few-label benchmark, as tables with fixed test splits.

DATA is a directory with `real/NAME.zip` (each has `images/` and a `labels.csv` with the columns
path, label and split), `eurosat/eurosat-3000.zip`, and CIFAR-10's Parquet shards in `cifar10/`.
"""

import csv
import json
import shutil
from pathlib import Path

import pyarrow.parquet as pq

SET_NAMES = ("pets", "textures", "trash", "brain-mri", "magnetic-tiles", "eurosat", "cifar10")
CIFAR_IMAGE_COUNTS = {"train": 1200, "test": 400}  # the first rows of each split


def extract_set(data_directory, name, output_directory):
    """Return the path of the table of the set `name`. Extract it into `output_directory` once."""
    table = output_directory / name / "labels.csv"
    if table.exists():
        return table
    if name == "cifar10":
        _write_table(table, list(_extract_cifar(data_directory / name, table.parent)))
    elif name == "eurosat":
        shutil.unpack_archive(data_directory / name / "eurosat-3000.zip", output_directory)
        _write_table(table, list(_list_tiles(table.parent)))
    else:
        shutil.unpack_archive(data_directory / "real" / f"{name}.zip", table.parent)
    return table


def _list_tiles(directory):
    """Yield a row for each tile. Those whose number is a multiple of 5 are the test split."""
    for path in sorted(directory.glob("*/*.jpg")):
        split = "train" if int(path.stem.rpartition("_")[2]) % 5 else "test"
        yield path.relative_to(directory).as_posix(), path.parent.name, split


def _extract_cifar(shard_directory, directory):
    (directory / "images").mkdir(parents=True, exist_ok=True)
    for split, image_count in CIFAR_IMAGE_COUNTS.items():
        shard = pq.read_table(min(shard_directory.glob(f"{split}-*.parquet")))
        metadata = json.loads(shard.schema.metadata[b"huggingface"])
        class_names = metadata["info"]["features"]["label"]["names"]
        for index, row in enumerate(shard.slice(0, image_count).to_pylist()):
            path = f"images/{split}{index}.webp"
            (directory / path).write_bytes(row["img"]["bytes"])
            yield path, class_names[row["label"]], split


def _write_table(path: Path, rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([("path", "label", "split"), *rows])
