"""Distill a teacher classifier into a smaller student, which trains on its pseudo-labels.

Without a held-out split, the student is scored on the labeled images, which it never trains on. The
teacher did train on them, so to prevent data leakage a prediction only counts as correct if the
teacher's out-of-fold prediction is correct too.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from warplab.classification.estimator import ClassifierEstimator, FitRequest
from warplab.classification.fit_result import (
    ClassifierFitResult,
    record_out_of_fold,
)
from warplab.classification.heads import HeadSpec, build_head
from warplab.classification.supervised_task import SupervisedTask, train_classifiers
from warplab.classification.teacher import TeacherClassifier
from warplab.core.errors import WarplabError
from warplab.core.results import CV
from warplab.data.dataset import Dataset
from warplab.data.samples import NO_LABEL, Samples
from warplab.evaluation.accumulator import PredictionAccumulator
from warplab.evaluation.leakage import EvaluationSplits
from warplab.models.encoder import Encoder
from warplab.models.factory import describe_resolution_mismatch, resize_dataset_for_encoder
from warplab.models.training_provenance import SELECTION_ONLY, TrainingProvenance

TEACHER = "teacher"
MIN_VIEW_COUNT, BATCH_SIZE = 128_000, 64  # for settings that are `auto`
CONSERVATIVE_SCORE_CAVEAT = (
    "A prediction counts as correct only if the teacher's out-of-fold prediction is correct too, "
    "so the accuracy is slightly underestimated, and the gap to the teacher overestimated."
)
NEW_LABELS_CAVEAT = (
    "{:,} labels are newer than the teacher, and were used only for evaluation; retrain the "
    "teacher to use them for training."
)


@dataclass(frozen=True)
class StudentEstimator(ClassifierEstimator):
    """Trains the network that `head_spec` describes on the pseudo-labels of `teacher`."""

    head_spec: HeadSpec
    teacher: TeacherClassifier

    def fit(self, request: FitRequest) -> ClassifierFitResult:
        teacher, name, device = self.teacher, self.head_spec.name, request.context.device
        splits = teacher.build_student_splits(request.provenance)
        data = resize_dataset_for_encoder(request.encoder, splits.data)
        teacher_data = resize_dataset_for_encoder(teacher.classifier, splits.data)
        if not len(teacher_pool := teacher.select_pool(teacher_data)):
            raise WarplabError("transfer.teacher has no unlabelled images to label; add some.")
        pool = replace(teacher.select_pool(data), labels=teacher.predict_labels(teacher_pool))
        is_scored, units = splits.is_scored & (CV in splits.evaluation_sets), data.train.get_units()
        labeled = data.train.select(~np.isin(units, units[is_scored]))
        use_rotations = teacher.is_rotation_invariant(teacher_pool)
        task, classifier = self._train_student(request, data, labeled + pool, use_rotations)

        accumulator = PredictionAccumulator(replace(splits, data=data).evaluation_sets)
        task.record_scores(accumulator, data.held_out, device)
        for split, samples in teacher_data.held_out.items():
            teacher_labels = torch.from_numpy(teacher.predict_labels(samples))
            accumulator.add_predictions(
                split, "accuracy", TEACHER, teacher_labels, balanced="balanced"
            )
        caveats = [*splits.caveats]
        if mismatch := describe_resolution_mismatch(teacher.classifier, teacher.data):
            caveats.append(f"The teacher's pseudo-labels may be poor: {mismatch}.")
        logits, predictions = None, np.full(len(data.train), NO_LABEL)
        if is_scored.any():
            logits = task.compute_logits(data.train, device)[name].cpu()
            logits, scoring_caveats = self._score_on_labeled_images(
                logits, teacher_data, splits, accumulator
            )
            predictions = classifier.task_type.decode_scores(logits).numpy()
            caveats += scoring_caveats

        scored_provenance = TrainingProvenance.from_labels(
            data.train.select(is_scored), data, SELECTION_ONLY, predictions[is_scored]
        )
        pool_hashes = pool.get_identifiers()["content"]
        provenance = (
            teacher.provenance.with_student_predictions(scored_provenance)
            + TrainingProvenance.from_labels(labeled, data)
            + TrainingProvenance(unlabeled_hashes=pool_hashes, pseudo_labeled_hashes=pool_hashes)
        )
        student_settings = {"turns": use_rotations, "unlabelled": len(pool)}
        return ClassifierFitResult(
            name=name,
            classifier=classifier,
            splits=replace(splits, caveats=caveats),
            accumulator=accumulator,
            resolved_settings=task.resolved_settings | self.head_spec.settings | student_settings,
            out_of_fold_logits=logits,
            student_provenance=provenance,
        )

    def _train_student(
        self, request: FitRequest, data: Dataset, samples: Samples, use_rotations: bool
    ) -> tuple[SupervisedTask, Encoder]:
        config, settings = request.config, request.config.transfer
        if settings.epochs == "auto":
            epochs = max(settings.views, MIN_VIEW_COUNT / len(samples))
            settings = settings.model_copy(update={"epochs": epochs})
        if settings.batch_size == "auto":
            settings = settings.model_copy(update={"batch_size": BATCH_SIZE})
        head = build_head(self.head_spec, request.encoder, data, config.probes, config.seed)
        task = train_classifiers(
            request.encoder,
            {self.head_spec.name: head},
            replace(data, train=samples),
            settings,
            request.context,
            as_published=False,
            use_rotations=use_rotations,
        )
        assert head.classifier is not None
        return task, head.classifier.to(request.context.device).eval()

    def _score_on_labeled_images(
        self,
        logits: Tensor,
        teacher_data: Dataset,
        splits: EvaluationSplits,
        accumulator: PredictionAccumulator,
    ) -> tuple[Tensor, list[str]]:
        """Add the scores of the student and the teacher on the training images to `accumulator`.

        Return the student's N×K `logits` with the teacher's out-of-fold errors copied into them,
        and the caveats of the score.
        """
        train, is_scored = teacher_data.train, splits.is_scored
        teacher_predictions = self.teacher.get_out_of_fold_predictions()
        is_new = is_scored & (teacher_predictions == NO_LABEL)
        teacher_predictions[is_new] = self.teacher.predict_labels(train.select(is_new))
        is_teacher_error = is_scored & ~is_new & (teacher_predictions != train.labels)
        student_predictions = accumulator.task_type.decode_scores(logits)
        predictions = np.where(is_teacher_error, teacher_predictions, student_predictions)
        logits = _set_top_classes(logits, torch.from_numpy(predictions))
        record_out_of_fold(accumulator, splits, self.head_spec.name, logits)
        scored_teacher_predictions = torch.from_numpy(teacher_predictions[is_scored])
        accumulator.add_predictions(
            CV, "accuracy", TEACHER, scored_teacher_predictions, balanced="balanced"
        )
        caveats = [CONSERVATIVE_SCORE_CAVEAT] if (is_scored & ~is_new).any() else []
        if is_new.any():
            caveats.append(NEW_LABELS_CAVEAT.format(is_new.sum()))
        return logits, caveats


def _set_top_classes(scores: Tensor, classes: Tensor) -> Tensor:
    """Return the N×K `scores`, with each row's maximum swapped into the column in `classes`."""
    top_scores, top_indices = scores.max(1, keepdim=True)
    swapped = scores.scatter(1, top_indices, scores.gather(1, classes[:, None]))
    return swapped.scatter(1, classes[:, None], top_scores + 1e-6)
