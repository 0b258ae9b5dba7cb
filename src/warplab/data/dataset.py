"""A prepared dataset, read from memory-mapped arrays."""

import hashlib
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from warplab.core.atomic_io import has_fields, read_json
from warplab.core.config.data import SPLITS
from warplab.core.config.schema import SubsetConfig
from warplab.core.errors import WarplabError
from warplab.core.hashing import hash_json
from warplab.core.manifest import MANIFEST
from warplab.core.migrations import get_stored_dataset_key, migrate_dataset_info
from warplab.core.run_record import DatasetLineage
from warplab.data.dataset_info import DatasetInfo
from warplab.data.decode import Preprocessing
from warplab.data.duplicates import ImageIdentifiers
from warplab.data.resized_array import ResizedArray
from warplab.data.samples import NO_LABEL, Pixels, Samples
from warplab.data.split_metadata import SplitMetadata, read_array

# Keys of dataset.json that are not in the cache key. A change to any other invalidates results.
NON_KEY_FIELDS = (
    *("format_version", "name", "source", "source_size", "source_channels", "fractions"),
    *("source_aspect", "images", "conflicts", "copies", "overlap", "withheld", "skipped"),
    "source_aspects",
)


@dataclass(frozen=True)
class Dataset:
    """The splits of a prepared dataset.

    Attributes:
        folder: The dataset's directory.
        info: The content of dataset.json, such as the name, the classes and the split sizes.
        key: The cache key, which covers everything that jobs read from the dataset.
        train, val, test: The labeled splits. A split that the dataset lacks is empty.
        unlabeled: The images without a label.
    """

    folder: Path
    info: DatasetInfo
    key: str
    train: Samples
    val: Samples
    test: Samples
    unlabeled: Samples
    # Cache keyed by (id of the stored array, preprocessing), so that each image is resized once.
    resized: dict[tuple[int, Preprocessing], ResizedArray] = field(
        default_factory=dict, repr=False, kw_only=True
    )
    # Notes on how this view differs from the stored dataset, to show beside its scores.
    caveats: tuple[str, ...] = field(default=(), kw_only=True)

    @classmethod
    def open(cls, folder: Path, subset: SubsetConfig | None = None) -> Self:
        if not is_dataset(folder):
            raise WarplabError(f"{folder} is not a prepared dataset; run `warplab prepare` first.")
        stored = read_json(info_file := folder / "dataset.json")
        info = DatasetInfo.from_stored(migrate_dataset_info(stored), info_file)
        splits = [_read_split(folder / split, info) for split in SPLITS]
        key = get_stored_dataset_key(stored) or _compute_cache_key(stored, splits)
        dataset = cls(folder, info, key, *splits)
        return dataset.apply_subset(subset) if subset else dataset

    def apply_subset(self, subset: SubsetConfig) -> Self:
        """Return the view that `subset` selects, sharing this dataset's open files."""
        dataset = self
        if subset.merge_val:
            dataset = replace(
                dataset, train=dataset.train + dataset.val, val=dataset.val.select(slice(0))
            )
        train, unlabeled = (
            samples.subsample_to(subset.images) for samples in (dataset.train, dataset.unlabeled)
        )
        return replace(dataset, train=train, unlabeled=unlabeled)

    def limit_size(self, size: int) -> Self:
        """Return a view whose images have at most `size` pixels per side.

        `decode_image` computes the same pixels from the source files with the result's
        `preprocessing`.
        """
        current = self.preprocessing
        if size >= current.size:
            return self
        return self.with_preprocessing(
            replace(current, size=size, stored_size=current.stored_size or current.size)
        )

    def with_preprocessing(self, preprocessing: Preprocessing) -> Self:
        """Return a view that applies `preprocessing` to the stored pixels as to image files."""

        def get_resized_view(array: Pixels | ResizedArray) -> ResizedArray:
            stored = array.stored if isinstance(array, ResizedArray) else array
            if (key := (id(stored), preprocessing)) not in self.resized:
                self.resized[key] = ResizedArray(stored, preprocessing)
            return self.resized[key]

        splits: dict[str, Any] = {name: getattr(self, name) for name in SPLITS}
        splits = {
            name: replace(samples, arrays=tuple(map(get_resized_view, samples.arrays)))
            for name, samples in splits.items()
        }
        info = self.info.model_copy(update={"preprocessing": preprocessing.to_dict()})
        return replace(self, info=info, **splits)

    @property
    def small_size(self) -> int:
        """The input size for networks without pretrained weights, in pixels."""
        return min(self.preprocessing.size, self.info.small_size)

    @property
    def classes(self) -> list[str]:
        """The class names, by label index. A class may have no labeled image."""
        return list(self.info.classes)

    @property
    def class_descriptions(self) -> dict[str, str]:
        """The descriptions in `data.class_names` by class name, for the classes that have one."""
        return dict(self.info.class_descriptions)

    @property
    def labeled_classes(self) -> list[str]:
        """The classes that have an image in `train`, `val` or `test`."""
        labels = np.unique((self.train + self.val + self.test).labels)
        return [self.info.classes[label] for label in labels.tolist()]

    @property
    def preprocessing(self) -> Preprocessing:
        return Preprocessing(**self.info.preprocessing)

    @property
    def pretraining(self) -> Samples:
        """The images available for pretraining, which exclude `val` and `test`."""
        return self.unlabeled if self.info.pretrain_on_unlabeled else self.train + self.unlabeled

    @property
    def all_samples(self) -> Samples:
        """The images of all four splits."""
        return self.train + self.val + self.test + self.unlabeled

    @property
    def held_out(self) -> dict[str, Samples]:
        """`val` and `test` by name, omitting an empty one."""
        return {
            name: samples
            for name, samples in (("val", self.val), ("test", self.test))
            if len(samples)
        }

    def can_train_classifier(self, uses_class_names: bool = False) -> bool:
        """Return whether there are labels of 2 classes, or else 2 names if those can be used."""
        return len(self.classes) >= 2 and (uses_class_names or len(self.train) > 0)

    def get_identifiers(self) -> ImageIdentifiers:
        """Return the identifiers of all stored images, including those that a subset excludes."""
        split_metadata = dict.fromkeys(
            metadata for split in SPLITS for metadata in getattr(self, split).split_metadata
        )
        return np.concatenate([metadata.identities for metadata in split_metadata])

    @property
    def lineage(self) -> DatasetLineage:
        """The dataset's entry in the lineage of a run that uses it."""
        return DatasetLineage(
            name=self.info.name,
            hash=self.info.hash,
            counts=self.info.counts,
            image_hashes=self.info.image_hashes,
            cache_key=self.key,
            path=str(self.folder),
        )


def is_dataset(directory: Path) -> bool:
    """Return whether `directory` holds a warplab dataset, even a corrupt one.

    The file name alone is insufficient, because other tools also write a dataset.json.
    """
    info_file = directory / "dataset.json"
    return has_fields(info_file, "format_version", "hash", "preprocessing") or (
        (directory / MANIFEST).exists() and info_file.is_file()
    )


def _compute_cache_key(stored_info: dict[str, Any], splits: list[Samples]) -> str:
    key_fields = {name: value for name, value in stored_info.items() if name not in NON_KEY_FIELDS}
    label_hashes = [hashlib.sha256(split.labels.tobytes()).hexdigest() for split in splits]
    return hash_json([key_fields, label_hashes])


def _read_split(directory: Path, info: DatasetInfo) -> Samples:
    count = info.counts.get(directory.name, 0)
    size, channels = info.preprocessing["size"], info.preprocessing["channels"]
    shape = (count, size, size, channels)
    images, labels = np.empty((0, *shape[1:]), np.uint8), np.full(count, NO_LABEL, np.int64)
    if count:
        images = read_array(directory / "images.npy", shape)
        if directory.name != "unlabeled":
            labels = read_array(directory / "labels.npy", (count,)).astype(np.int64)
    return Samples(
        (images,), np.arange(count), np.asarray(labels), (SplitMetadata(images, directory),)
    )
