"""Training provenance: the images and labels that a model and all its ancestors were trained on."""

import json
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Self
from zipfile import BadZipFile

import numpy as np
from numpy.typing import NDArray

from warplab.core.atomic_io import write_atomically
from warplab.core.errors import WarplabError
from warplab.core.migrations import extract_export_hashes, has_classifier_parent, infer_label_use
from warplab.core.project import get_cache_directory
from warplab.data.dataset import Dataset
from warplab.data.duplicates import IDENTITY, ImageIdentifiers, match_images
from warplab.data.samples import Indices, Mask, Samples
from warplab.models.resolver import ModelReference, read_metadata

PROVENANCE_FILE, METADATA_KEY = "learnt.npz", "learnt"
# Sentinel fold indices: the label was trained on in every fold, or used only for model selection.
TRAINED, SELECTION_ONLY = -1, -2

StringArray = NDArray[np.str_]


def _make_empty_factory(dtype: Any) -> Any:
    return partial(np.empty, 0, dtype)


def get_export_record_path(export_hash: str) -> Path:
    """Return the file in which this machine keeps the provenance of a safetensors export."""
    return get_cache_directory() / "provenance" / f"{export_hash}.npz"


@dataclass(frozen=True)
class TrainingProvenance:
    """What a model was trained on, recorded to prevent data leakage in evaluation.

    `images`, `labels`, `folds` and `predictions` have one row per labeled image.
    """

    images: ImageIdentifiers = field(default_factory=_make_empty_factory(IDENTITY))
    labels: StringArray = field(default_factory=_make_empty_factory(str))
    # The fold in which each label was held out, or TRAINED or SELECTION_ONLY.
    folds: Indices = field(default_factory=_make_empty_factory(np.int64))
    # The out-of-fold prediction, or "" if the label was never held out.
    predictions: StringArray = field(default_factory=_make_empty_factory(str))
    # The content hashes of the unlabeled training images.
    unlabeled_hashes: NDArray[np.uint64] = field(default_factory=_make_empty_factory(np.uint64))
    # Those of images with a teacher's pseudo-label or features as target. They are never evaluated.
    pseudo_labeled_hashes: NDArray[np.uint64] = field(
        default_factory=_make_empty_factory(np.uint64)
    )
    # The classes whose training images are unknown.
    unrecorded_classes: StringArray = field(default_factory=_make_empty_factory(str))
    is_incomplete: bool = False  # the model has no provenance file, or only an export's metadata

    @classmethod
    def from_labels(
        cls,
        samples: Samples,
        data: Dataset,
        folds: Indices | int = TRAINED,
        predictions: Indices | None = None,
    ) -> Self:
        class_names = np.array([*data.classes, ""])
        class_indices = np.full(len(samples), -1) if predictions is None else predictions
        predicted_names = class_names[class_indices]
        fold_indices = np.zeros(len(samples), np.int64) + folds
        return cls(
            samples.get_identifiers(), class_names[samples.labels], fold_indices, predicted_names
        )

    @classmethod
    def from_model(cls, model: ModelReference | None, data: Dataset) -> "TrainingProvenance":
        """Return `model`'s provenance, which is assumed to be empty for third-party weights."""
        if model is None or model.is_third_party:
            return cls()
        return cls.load_stored(model) or cls._infer_from_run(model, data)

    @classmethod
    def load_stored(cls, model: ModelReference) -> "TrainingProvenance | None":
        """Return the provenance from `model`'s file or export metadata, or None if it has none."""
        path = (
            model.run.folder / PROVENANCE_FILE if model.run else get_export_record_path(model.hash)
        )
        if path.exists():
            return cls._read_file(path)
        if metadata := read_metadata(model.weights, METADATA_KEY):
            return cls._from_export_metadata(metadata)
        return None

    @classmethod
    def _read_file(cls, path: Path) -> Self:
        try:
            with np.load(path) as arrays:
                return cls(
                    images=arrays["images"],
                    labels=arrays["labels"],
                    folds=arrays["folds"],
                    predictions=arrays["guesses"],
                    unlabeled_hashes=arrays["unlabelled"],
                    pseudo_labeled_hashes=arrays["taught"],
                    unrecorded_classes=arrays["unrecorded"],
                    is_incomplete=bool(arrays["missing"]),
                )
        except (ValueError, KeyError, EOFError, BadZipFile) as error:
            raise WarplabError(f"{path} is damaged ({error}); restore it.") from None

    @classmethod
    def _from_export_metadata(cls, metadata: dict[str, Any]) -> Self:
        content_hashes, group_hashes, pseudo_labeled_hashes = extract_export_hashes(metadata)
        count = len(content_hashes)
        images = np.zeros(count, IDENTITY)
        images["content"], images["group"] = content_hashes, group_hashes
        return cls(
            images=images,
            labels=np.full(count, ""),
            folds=np.full(count, TRAINED),
            predictions=np.full(count, ""),
            pseudo_labeled_hashes=np.array(pseudo_labeled_hashes, np.uint64),
            unrecorded_classes=np.array(metadata["classes"], str),
            is_incomplete=True,
        )

    @property
    def label_count(self) -> int:
        """The number of distinct labeled images trained on, excluding selection-only ones."""
        return len(np.unique(self.images["content"][self.folds != SELECTION_ONLY]))

    def to_export_metadata(self) -> dict[str, str]:
        """Return an export's metadata: the names of the trained classes, and nothing per image."""
        classes = {
            *self.labels[self.folds != SELECTION_ONLY].tolist(),
            *self.unrecorded_classes.tolist(),
        }
        return {METADATA_KEY: json.dumps({"classes": sorted(classes)})}

    @classmethod
    def _infer_from_run(cls, model: ModelReference, data: Dataset) -> "TrainingProvenance":
        """Infer the provenance of a model that stores none, if its run trained on `data`."""
        classes, label_use = model.classes, None
        if model.run:
            record = model.run.record.to_stored()
            if has_classifier_parent(record):
                return cls(
                    unrecorded_classes=np.array([*classes, *data.classes], str), is_incomplete=True
                )
            label_use = infer_label_use(record, data.info.hash, is_classifier=bool(classes))
        if label_use is None:
            return cls(unrecorded_classes=np.array(classes, str), is_incomplete=True)
        full_dataset, provenance = Dataset.open(data.folder), TrainingProvenance()
        for split, use in label_use.items():
            fold = TRAINED if use == "training" else SELECTION_ONLY
            provenance += cls.from_labels(getattr(full_dataset, split), data, fold)
        return provenance

    def __add__(self, other: "TrainingProvenance") -> "TrainingProvenance":
        return TrainingProvenance(
            images=np.concatenate([self.images, other.images]),
            labels=np.concatenate([self.labels, other.labels]),
            folds=np.concatenate([self.folds, other.folds]),
            predictions=np.concatenate([self.predictions, other.predictions]),
            unlabeled_hashes=np.union1d(self.unlabeled_hashes, other.unlabeled_hashes),
            pseudo_labeled_hashes=np.union1d(
                self.pseudo_labeled_hashes, other.pseudo_labeled_hashes
            ),
            unrecorded_classes=np.concatenate([self.unrecorded_classes, other.unrecorded_classes]),
            is_incomplete=self.is_incomplete or other.is_incomplete,
        )

    def as_inherited(self) -> "TrainingProvenance":
        """Return the provenance that a derived model inherits: no label is held out in any fold."""
        folds = np.minimum(self.folds, TRAINED)
        # An empty class name records that the ancestor was trained on unknown classes.
        unknown_classes = (
            np.append(self.unrecorded_classes, "")
            if self.is_incomplete
            else self.unrecorded_classes
        )
        predictions = np.full(len(folds), "")
        return replace(
            self,
            folds=folds,
            predictions=predictions,
            unrecorded_classes=unknown_classes,
            is_incomplete=False,
        )

    def with_student_predictions(self, held_out: "TrainingProvenance") -> "TrainingProvenance":
        """Return a student's provenance: `held_out` plus this, its teacher's provenance.

        The student's out-of-fold predictions in `held_out` replace the teacher's.
        """
        student_predictions = dict(
            zip(held_out.images["content"].tolist(), held_out.predictions.tolist(), strict=True)
        )
        rows = zip(self.images["content"].tolist(), self.predictions, strict=True)
        predictions = np.array(
            [
                student_predictions.get(content, "") if teacher_prediction else ""
                for content, teacher_prediction in rows
            ],
            str,
        )
        return held_out + replace(self, predictions=predictions)

    def save(self, directory: Path) -> None:
        self.write_file(directory / PROVENANCE_FILE)

    def write_file(self, path: Path) -> None:
        with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
            arrays: dict[str, Any] = {
                "missing": self.is_incomplete,
                "images": self.images,
                "labels": self.labels,
                "folds": self.folds,
                "guesses": self.predictions,
                "unlabelled": self.unlabeled_hashes,
                "taught": self.pseudo_labeled_hashes,
                "unrecorded": self.unrecorded_classes,
            }
            np.savez_compressed(file, **arrays)

    def get_unseen_mask(self, samples: Samples, data: Dataset, for_selection: bool = False) -> Mask:
        """Return a mask of the `samples` that are free of data leakage.

        A sample is excluded if the model had a label or a teacher's target for it, for a duplicate
        of it or for another image of its group. With `for_selection`, the mask is for model
        selection, which may reuse selection-only labels. A test set never includes them.
        """
        if set(self.unrecorded_classes) & set(data.classes):
            return np.zeros(len(samples), bool)
        labeled_images = self.images[self.folds != SELECTION_ONLY] if for_selection else self.images
        if not ((len(labeled_images) or len(self.pseudo_labeled_hashes)) and len(samples)):
            return np.ones(len(samples), bool)
        identifiers = data.get_identifiers()
        groups = identifiers["group"]
        is_leaked = np.isin(groups, labeled_images["group"]) & (groups != 0)
        is_leaked[match_images(labeled_images, identifiers)[:, 1]] = True
        is_leaked |= np.isin(identifiers["content"], self.pseudo_labeled_hashes)
        return ~np.isin(samples.get_units(), identifiers["unit"][is_leaked])

    def get_out_of_fold_predictions(self, samples: Samples, data: Dataset) -> StringArray:
        """Return each sample's out-of-fold class name, or "" if it has no valid one.

        A prediction is valid if its fold also held out all of the sample's current duplicates and
        group members that were trained on.
        """
        predictions = np.full(len(samples), "", self.predictions.dtype)
        if not (self.predictions != "").any() or set(self.unrecorded_classes) & set(data.classes):
            return predictions
        identifiers = data.get_identifiers()
        rows, dataset_indices = match_images(self.images, identifiers).T
        folds_by_unit: dict[int, set[int]] = {}
        row_by_content: dict[int, int] = {}
        matched_keys = identifiers[dataset_indices][["content", "unit"]].tolist()
        for row, (content, unit) in zip(rows.tolist(), matched_keys, strict=True):
            if self.folds[row] != SELECTION_ONLY:
                folds_by_unit.setdefault(unit, set()).add(int(self.folds[row]))
            if self.predictions[row]:
                row_by_content[content] = row
        sample_keys = samples.get_identifiers()[["content", "unit"]].tolist()
        for index, (content, unit) in enumerate(sample_keys):
            if content not in row_by_content:
                continue
            row = row_by_content[content]
            if folds_by_unit.get(unit, set()) <= {self.folds[row]}:
                predictions[index] = self.predictions[row]
        return predictions
