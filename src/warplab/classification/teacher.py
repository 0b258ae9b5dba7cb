"""A classifier that pseudo-labels images for a student."""

from dataclasses import dataclass, replace

import numpy as np

from warplab.classification.fit_result import (
    predict_classes,
)
from warplab.core.config.base import Auto
from warplab.core.errors import WarplabError
from warplab.data.dataset import Dataset
from warplab.data.samples import NO_LABEL, Indices, Samples
from warplab.evaluation.feature_extraction import get_max_unlabeled_count
from warplab.evaluation.leakage import EvaluationSplits, get_pseudo_label_mask
from warplab.models.encoder import Encoder
from warplab.models.training_provenance import TrainingProvenance

ROTATION_TEST_IMAGES, MIN_ROTATION_AGREEMENT = 64, 0.9


@dataclass(frozen=True)
class TeacherClassifier:
    classifier: Encoder
    provenance: TrainingProvenance
    data: Dataset  # at its stored resolution
    max_pool_size: int | Auto = "auto"  # the maximum number of unlabeled images to pseudo-label

    def __post_init__(self) -> None:
        if not (classes := self.classifier.spec.classes):
            raise WarplabError("transfer.teacher is not a classifier; make one with `transfer`.")
        if mismatched_classes := sorted({*classes} ^ {*self.data.classes}):
            raise WarplabError(
                f"Only one of transfer.teacher and {self.data.folder} has the class "
                f"{mismatched_classes[0]}; train the teacher on these labels."
            )

    def select_pool(self, data: Dataset) -> Samples:
        """Return the images to pseudo-label from `data`, which is `self.data` at any resolution."""
        limit = self.max_pool_size
        count = get_max_unlabeled_count(self.classifier) if limit == "auto" else limit
        is_eligible = get_pseudo_label_mask(data.unlabeled, self.data)
        return data.unlabeled.select(is_eligible).take_by_hash(count)

    def get_out_of_fold_predictions(self) -> Indices:
        """Return the teacher's out-of-fold class for each training image, or NO_LABEL."""
        out_of_fold = np.where(self.provenance.folds >= 0, self.provenance.predictions, "")
        names = replace(self.provenance, predictions=out_of_fold).get_out_of_fold_predictions(
            self.data.train, self.data
        )
        return np.array(
            [self.data.classes.index(name) if name else NO_LABEL for name in names], np.int64
        )

    def build_student_splits(self, student_provenance: TrainingProvenance) -> EvaluationSplits:
        """Return the student's splits. `student_provenance` covers it and the baselines."""
        student_provenance += TrainingProvenance(
            pseudo_labeled_hashes=self.select_pool(self.data).get_identifiers()["content"]
        )
        has_prediction = self.get_out_of_fold_predictions() != NO_LABEL
        is_unseen = student_provenance.get_unseen_mask(self.data.train, self.data)
        return EvaluationSplits.from_dataset(
            self.data,
            student_provenance + self.provenance,
            has_out_of_fold=has_prediction & is_unseen,
        )

    def predict_labels(self, samples: Samples) -> Indices:
        """Return predictions as class indices of the dataset rather than of the teacher."""
        class_indices = np.array(
            [*map(self.data.classes.index, self.classifier.spec.classes or ())]
        )
        if not samples:
            return class_indices[:0]
        return np.asarray(class_indices[predict_classes(self.classifier, samples).numpy()])

    def is_rotation_invariant(self, samples: Samples) -> bool:
        """Return whether a 90° rotation preserves the predictions, as on tiles and cells.

        If it does, the student also trains on rotated views.
        """
        subset = samples.select(slice(ROTATION_TEST_IMAGES))
        rotated = Samples(
            (np.rot90(subset.get_images(), axes=(1, 2)),), np.arange(len(subset)), subset.labels
        )
        agreement = (self.predict_labels(rotated) == self.predict_labels(subset)).mean()
        return bool(agreement >= MIN_ROTATION_AGREEMENT)
