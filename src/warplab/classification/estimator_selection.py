"""Decide how to fit a classifier: by a linear head, by fine-tuning, or by distillation."""

from warplab.classification.estimator import ClassifierEstimator, FitRequest
from warplab.classification.finetuning import FinetuningEstimator
from warplab.classification.heads import HeadSpec
from warplab.classification.linear_head import (
    LinearHeadEstimator,
)
from warplab.classification.pseudo_labeling import StudentEstimator
from warplab.classification.teacher import TeacherClassifier
from warplab.core.config.data import is_few_shot
from warplab.core.config.schema import TransferConfig
from warplab.data.dataset import Dataset
from warplab.evaluation.feature_extraction import is_large
from warplab.models.encoder import Encoder

# With more labels, fitting a linear head in addition to finetuning only costs time.
MAX_LABELS_FOR_LINEAR_HEAD = 10_000


def list_estimators(
    request: FitRequest, linear_estimator: LinearHeadEstimator, teacher: TeacherClassifier | None
) -> list[ClassifierEstimator]:
    """Return the ways of fitting that `transfer.mode` asks for, the preferred one first."""
    settings, data = request.config.transfer, request.splits.data
    head_specs = list_transfer_heads(settings, request.encoder, data)
    if teacher:
        return [StudentEstimator(head_specs[0], teacher)]
    if not head_specs:
        return [linear_estimator]
    is_linear_cheap = linear_estimator.selected or len(data.train) <= MAX_LABELS_FOR_LINEAR_HEAD
    if settings.mode == "auto" and is_linear_cheap:
        return [linear_estimator, FinetuningEstimator(head_specs)]
    return [FinetuningEstimator(head_specs)]


def list_transfer_heads(
    settings: TransferConfig, encoder: Encoder, data: Dataset
) -> list[HeadSpec]:
    """Return the heads for the training loop: the classifier, then its from-scratch baseline.

    `data` is the result of `select_labeled_subset`.
    """
    mode = "finetune" if settings.teacher and settings.mode == "auto" else settings.mode
    if mode == "scratch":
        return [HeadSpec("scratch")]
    if mode == "linear" or (mode == "auto" and not _should_finetune(encoder, data)):
        return []
    depth = len(encoder.layers) - 1 if settings.blocks == "all" else settings.blocks
    head_spec = HeadSpec("freeze" if mode == "freeze" else "finetune", f"block{depth}")
    if settings.control and not settings.teacher:
        return [head_spec, HeadSpec("scratch")]
    return [head_spec]


def _should_finetune(encoder: Encoder, data: Dataset) -> bool:
    """Return whether mode "auto" tries finetuning.

    That needs a validation split and more than few-shot labels. A large pretrained encoder is not
    finetuned on a CPU, where it would take many times as long as the rest of the pipeline.
    """
    is_slow = encoder.spec.pretrained and is_large(encoder) and encoder.device.type == "cpu"
    return bool(len(data.val)) and not (
        is_slow or is_few_shot(len(data.train), len(data.labeled_classes))
    )
