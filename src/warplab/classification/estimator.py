"""The interface that every way of fitting a classifier implements."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from warplab.classification.fit_result import ClassifierFitResult
from warplab.core.config.schema import Config
from warplab.core.model_selection import select_by_score
from warplab.data.dataset import Dataset
from warplab.evaluation.leakage import EvaluationSplits
from warplab.models.encoder import Encoder
from warplab.models.training_provenance import TrainingProvenance
from warplab.training.loop import TrainingContext


@dataclass(frozen=True)
class FitRequest:
    encoder: Encoder  # the trainable starting point, which `fit` does not modify
    data: Dataset  # at its stored resolution, with near-duplicates grouped
    # What `encoder` and the baselines were trained on. Those images are excluded from evaluation.
    provenance: TrainingProvenance
    config: Config
    context: TrainingContext

    @cached_property
    def splits(self) -> EvaluationSplits:
        return EvaluationSplits.from_dataset(self.data, self.provenance)


class ClassifierEstimator(ABC):
    """A way of fitting a classifier: a linear head, fine-tuning, or distillation from a teacher."""

    @abstractmethod
    def fit(self, request: FitRequest) -> ClassifierFitResult:
        """Fit a classifier to `request.data`, and evaluate it without data leakage."""


def fit_best_classifier(
    estimators: Sequence[ClassifierEstimator], request: FitRequest
) -> ClassifierFitResult:
    """Fit each estimator. Return the result with the best validation accuracy, the first on a tie.

    Its accumulator receives the scores of the others, to account for the selection bias.
    """
    results = [estimator.fit(request) for estimator in estimators]
    if len(results) == 1:
        return results[0]
    best = select_by_score(
        results,
        ["val"],
        lambda result, split: result.accumulator.values[split]["accuracy"][result.name],
    )
    for result in results:
        for name in list(result.accumulator.values["val"]["accuracy"]):
            best.accumulator.copy_scores(result.accumulator, name, name)
    return best
