"""Fine-tune a classifier beside a from-scratch baseline, with cross-validation if it is needed."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from warplab.classification.estimator import ClassifierEstimator, FitRequest
from warplab.classification.fit_result import ClassifierFitResult, record_out_of_fold
from warplab.classification.heads import Head, HeadSpec, build_head
from warplab.classification.supervised_task import SupervisedTask, train_classifiers
from warplab.core.config.data import is_few_shot
from warplab.evaluation.accumulator import PredictionAccumulator
from warplab.evaluation.leakage import EvaluationSplits
from warplab.models.factory import resize_dataset_for_encoder

logger = logging.getLogger(__name__)

MAX_FOLDS = 5  # each fold is a full training run


@dataclass(frozen=True)
class FinetuningEstimator(ClassifierEstimator):
    """Trains one network for each of `head_specs`: the classifier, then its baselines."""

    head_specs: Sequence[HeadSpec]

    def fit(self, request: FitRequest) -> ClassifierFitResult:
        splits = EvaluationSplits.from_dataset(request.data, request.provenance, MAX_FOLDS)
        data, device = (
            resize_dataset_for_encoder(request.encoder, splits.data),
            request.context.device,
        )
        request, head_spec = replace(request, data=data), self.head_specs[0]
        accumulator = PredictionAccumulator(replace(splits, data=data).evaluation_sets)
        task, head = _train_heads(self.head_specs, request)
        task.record_scores(accumulator, data.held_out, device)
        out_of_fold_logits = {}
        if _needs_cross_validation(splits):
            # With a held-out split, the folds are only used for calibration.
            fold_specs = self.head_specs[:1] if data.held_out else self.head_specs
            out_of_fold_logits = _cross_validate(fold_specs, request, splits)
            for name, logits in out_of_fold_logits.items():
                record_out_of_fold(accumulator, splits, name, logits)
        assert head.classifier is not None
        return ClassifierFitResult(
            name=head_spec.name,
            classifier=head.classifier.to(device).eval(),
            splits=splits,
            accumulator=accumulator,
            resolved_settings=task.resolved_settings | head_spec.settings | {"unlabelled": 0},
            out_of_fold_logits=out_of_fold_logits.get(head_spec.name),
        )


def _train_heads(
    head_specs: Sequence[HeadSpec], request: FitRequest
) -> tuple[SupervisedTask, Head]:
    """Return the trained task and its first head."""
    encoder, data, config = request.encoder, request.data, request.config
    heads = {
        spec.name: build_head(spec, encoder, data, config.probes, config.seed)
        for spec in head_specs
    }
    task = train_classifiers(
        encoder, heads, data, config.transfer, request.context, as_published=False
    )
    return task, heads[head_specs[0].name]


def _cross_validate(
    head_specs: Sequence[HeadSpec], request: FitRequest, splits: EvaluationSplits
) -> dict[str, Tensor]:
    """Return each head's N×K out-of-fold logits, from one training run for each fold."""
    data, context, folds = request.data, request.context, splits.folds
    fold_count = len(np.unique(folds))
    logger.info(f"There is no validation split, so {fold_count}-fold cross-validation follows.")
    logits = {spec.name: torch.zeros(len(folds), len(data.classes)) for spec in head_specs}
    for fold in range(fold_count):
        is_held_out = folds == fold
        fold_data = replace(data, train=data.train.select(~is_held_out))
        state_directory = (
            context.checkpoint_directory and context.checkpoint_directory / f"fold{fold}"
        )
        fold_context = replace(
            context, checkpoint_directory=state_directory, on_history=None, label=f"fold {fold + 1}"
        )
        task, _ = _train_heads(head_specs, replace(request, data=fold_data, context=fold_context))
        fold_logits = task.compute_logits(data.train.select(is_held_out), context.device)
        for name, head_logits in fold_logits.items():
            logits[name][torch.from_numpy(is_held_out)] = head_logits.cpu()
    return logits


def _needs_cross_validation(splits: EvaluationSplits) -> bool:
    """Return whether folds are needed to score the classifier, or to calibrate it at low cost."""
    data = splits.data
    is_cheap = is_few_shot(len(data.train), len(data.labeled_classes))
    return bool(splits.is_scored.any()) and not len(data.val) and (is_cheap or not len(data.test))
