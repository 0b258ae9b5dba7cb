"""Select evaluation images free of data leakage: held-out splits, or else folds of `train`."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from warplab.core.results import CV
from warplab.data.dataset import Dataset
from warplab.data.duplicates import is_reserved
from warplab.data.samples import Indices, Mask, Samples
from warplab.evaluation.cross_validation import assign_folds, get_scorable_mask
from warplab.models.training_provenance import SELECTION_ONLY, TrainingProvenance

MAX_RESERVED_UNITS = 100


@dataclass(frozen=True)
class EvaluationSplits:
    data: Dataset  # without the leaked `val` and `test` images
    folds: Indices  # of each training image
    is_scored: Mask  # the training images whose out-of-fold predictions are scored
    caveats: list[str]

    @classmethod
    def from_dataset(
        cls,
        data: Dataset,
        provenance: TrainingProvenance,
        max_folds: int = 10,
        has_out_of_fold: Mask | bool = False,
    ) -> Self:
        """Return the splits for a classifier that is fitted to `data.train` on top of a model.

        Args:
            data: The dataset, from which leaked `val` and `test` images are removed.
            provenance: What the model was trained on.
            max_folds: The maximum number of cross-validation folds.
            has_out_of_fold: The training images with a recorded out-of-fold prediction, which can
                be scored although the model was trained on them.
        """
        if not len(data.train):
            return cls(data, np.empty(0, np.int64), np.empty(0, bool), [])
        caveats = [*data.caveats, *_list_provenance_caveats(provenance, data)]
        seen_provenance = provenance + TrainingProvenance.from_labels(data.train, data)
        val = data.val.select(seen_provenance.get_unseen_mask(data.val, data, for_selection=True))
        seen_provenance += TrainingProvenance.from_labels(val, data, SELECTION_ONLY)
        test = data.test.select(seen_provenance.get_unseen_mask(data.test, data))
        for split, before, after in (("val", data.val, val), ("test", data.test, test)):
            caveats += _list_leakage_caveats(
                len(before) - len(after), len(before), split, provenance
            )
        folds = assign_folds(data.train.labels, data.train.get_units(), max_folds)
        # With a held-out split, the folds are only for model selection, which needs all images.
        if len(val) or len(test):
            provenance = replace(
                provenance, pseudo_labeled_hashes=provenance.pseudo_labeled_hashes[:0]
            )
        is_unseen = provenance.get_unseen_mask(data.train, data) | has_out_of_fold
        is_scorable = get_scorable_mask(data.train.labels, folds)
        is_random = ~data.train.get_actively_selected_mask()
        if not (len(val) or len(test)):
            caveats += _list_leakage_caveats(
                int((is_random & ~is_unseen).sum()), len(is_unseen), "labelled", provenance
            )
            caveats += _list_unscored_caveats(
                selected_count=int((~is_random).sum()),
                unscorable_count=int((is_unseen & is_random & ~is_scorable).sum()),
            )
        return cls(
            replace(data, val=val, test=test), folds, is_unseen & is_random & is_scorable, caveats
        )

    @property
    def evaluation_sets(self) -> dict[str, Samples]:
        """The evaluation images by split. Empty if there are none."""
        if not len(self.data.train):
            return {}
        cv = {CV: self.data.train.select(self.is_scored)} if self.is_scored.any() else {}
        return self.data.held_out or cv


def get_pseudo_label_mask(samples: Samples, data: Dataset) -> Mask:
    """Return which of `samples`, which are from `data`, may be pseudo-labeled for a student.

    Those can never evaluate the student. So without a held-out split, the mask excludes the
    randomly sampled labeled images and the next ones that `suggest` will sample at random, unless
    fewer than half of `samples` would remain.
    """
    identifiers = data.unlabeled.take_by_hash(len(data.unlabeled)).get_identifiers()
    upcoming_count = min(MAX_RESERVED_UNITS, len(identifiers) // 20)
    upcoming_units = identifiers["unit"][is_reserved(identifiers["content"])][:upcoming_count]
    labeled_units = data.train.get_units()[~data.train.get_actively_selected_mask()]
    if not data.held_out:
        for reserved_units in (np.append(labeled_units, upcoming_units), labeled_units):
            is_eligible = ~np.isin(samples.get_units(), reserved_units)
            if 2 * is_eligible.sum() >= len(samples):
                return is_eligible
    return np.ones(len(samples), bool)


def _list_provenance_caveats(provenance: TrainingProvenance, data: Dataset) -> list[str]:
    caveats = []
    if set(provenance.unrecorded_classes) & set(data.classes):
        caveats.append(
            "The model was trained on these classes, but has no record of its training images, "
            "so data leakage cannot be ruled out."
        )
    elif provenance.is_incomplete or len(provenance.unrecorded_classes):
        caveats.append(
            "The model has no record of some of its training images; they are assumed to be "
            "unrelated to this dataset."
        )
    held_out_hashes = [part.get_identifiers()["content"] for part in data.held_out.values()]
    if seen_count := sum(
        int(np.isin(hashes, provenance.unlabeled_hashes).sum()) for hashes in held_out_hashes
    ):
        caveats.append(
            f"The model was trained on {seen_count:,} of the held-out images, without their labels."
        )
    if data.info.has_unrecorded_group_overlap:
        caveats.append("The source's own splits share groups, which can inflate the scores.")
    return caveats


def _list_leakage_caveats(
    count: int, total: int, kind: str, provenance: TrainingProvenance
) -> list[str]:
    if not count:
        return []
    supervision = "label or pseudo-label" if len(provenance.pseudo_labeled_hashes) else "label"
    return [
        f"Not scored, to prevent data leakage: {count:,} of {total:,} {kind} images. The model has "
        f"seen their {supervision}, or that of a duplicate or of another image in their group."
    ]


def _list_unscored_caveats(selected_count: int, unscorable_count: int) -> list[str]:
    caveats = []
    if selected_count:
        caveats.append(
            f"{selected_count:,} actively selected labels were used for training and excluded from "
            "evaluation."
        )
    if unscorable_count:
        caveats.append(
            f"{unscorable_count:,} labels were excluded from cross-validation, because their "
            "class, or every other class, occurs in only one fold."
        )
    return caveats
