"""Retrain a study's best trial and the current settings at full length, to select one of them.

A short trial can favor settings that only converge faster, and the best score of many trials is
biased upward by its seed.
"""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

from warplab.core.confidence_intervals import MetricEstimate, PairedDifference
from warplab.core.config.loading import apply_overrides
from warplab.core.config.schema import Config, EvaluateConfig
from warplab.core.errors import TrainingError
from warplab.core.results import CV, describe_split
from warplab.data.dataset import Dataset
from warplab.evaluation.layer_probing import score_layers
from warplab.evaluation.leakage import EvaluationSplits
from warplab.evaluation.near_duplicates import merge_without_test
from warplab.evaluation.unsupervised_metrics import compute_unsupervised_scores
from warplab.experiments.jobs.pretrain import pretrain
from warplab.experiments.workers import run_jobs
from warplab.models.factory import resize_dataset_for_encoder
from warplab.models.resolver import ModelResolver
from warplab.models.training_provenance import TrainingProvenance
from warplab.reporting.table import Table
from warplab.training.device import choose_device

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrialVerification:
    trial_number: int  # of the best trial
    seeds: Sequence[int]
    best_scores: Sequence[MetricEstimate | None]  # one score per seed; None if training failed
    current_scores: Sequence[MetricEstimate | None]
    candidate_count: int  # the number of trials compared on the same evaluation images

    @classmethod
    def run(
        cls,
        config: Config,
        number: int,
        trial_overrides: Mapping[str, Any],
        candidate_count: int,
        data: Path,
        output_directory: Path,
        workers: int,
        resolver: ModelResolver,
    ) -> Self:
        """Train both configs on `tune.checks` new seeds, reusing runs in `output_directory`."""
        seeds = [(config.seed + offset + 1) % 2**32 for offset in range(config.tune.checks)]
        logger.info(f"Verifying trial {number} with {2 * len(seeds)} full-length training runs.")
        jobs = [
            partial(
                _pretrain_and_score,
                apply_overrides(config, overrides, {"seed": seed}),
                data,
                output_directory / f"{trial_number:04}-seed{seed}",
                resolver,
            )
            for trial_number, overrides in ((number, trial_overrides), (0, {}))
            for seed in seeds
        ]
        scores = run_jobs(jobs, workers)
        return cls(number, seeds, scores[: len(seeds)], scores[len(seeds) :], candidate_count)

    @property
    def win_count(self) -> int:
        """The number of seeds on which the best trial outscores the current settings."""
        pairs = zip(self.best_scores, self.current_scores, strict=True)
        return sum(
            bool(winner and (not current or winner.value > current.value))
            for winner, current in pairs
        )

    @property
    def is_confirmed(self) -> bool:
        """Whether the best trial wins on every seed."""
        return self.win_count == len(self.seeds)

    @property
    def gain(self) -> PairedDifference | None:
        winner, current = _average_scores(self.best_scores), _average_scores(self.current_scores)
        return (
            replace(winner, candidate_count=self.candidate_count).compare_with(current)
            if winner and current
            else None
        )

    def build_metrics(self) -> dict[str, Any]:
        means = {
            "winner": _average_scores(self.best_scores),
            "current": _average_scores(self.current_scores),
        }
        values = {name: score.value for name, score in means.items() if score}
        if gain := self.gain:
            values |= {"gain": gain.value, "low": gain.low, "high": gain.high}
        return {name: round(value, 2) for name, value in values.items()} | {"leads": self.win_count}

    def describe_outcome(self) -> list[str]:
        result = (
            f"At full length it scores higher on {self.win_count} of {len(self.seeds)} new seeds."
        )
        if gain := self.gain:
            result += f" Its gain over the current settings is {gain}."
        if self.is_confirmed:
            return [result, "best.yaml therefore has this trial's settings."]
        return [result, "best.yaml keeps the current settings, as a trial must win on every seed."]

    def build_table(self) -> Table:
        scores_by_name = {
            f"trial {self.trial_number}": self.best_scores,
            "current settings": self.current_scores,
        }
        metric_label = "label-free score"
        first_score = next(filter(None, [*self.best_scores, *self.current_scores]), None)
        if first_score and first_score.image_count:
            split = CV if first_score.cross_validated else "val"
            metric_label = f"kNN accuracy in % {describe_split(split, first_score.image_count)}"
        return Table(
            f"At full length: {metric_label}",
            "The search did not use these seeds.",
            ["", "mean", *(f"seed {seed}" for seed in self.seeds)],
            [
                [
                    name,
                    _average_scores(scores),
                    *(f"{score.value:.1f}" if score else "failed" for score in scores),
                ]
                for name, scores in scores_by_name.items()
            ],
        )


def _average_scores(scores: Sequence[MetricEstimate | None]) -> MetricEstimate | None:
    return MetricEstimate.average_seeds([*filter(None, scores)]) if all(scores) else None


def _pretrain_and_score(
    config: Config, data_directory: Path, output_directory: Path, resolver: ModelResolver
) -> MetricEstimate | None:
    """Pretrain with `config` and return its score, or None if it failed or collapsed.

    The score is the kNN accuracy on the validation split, else the cross-validated kNN accuracy on
    the training split, else an unsupervised metric.
    """
    data = Dataset.open(data_directory, config.subset)
    try:
        run = pretrain(config, data, output_directory, resolver=resolver)
    except TrainingError as error:
        logger.warning(f"{output_directory} failed. {error}")
        return None
    if run.pretraining_metrics.collapsed:
        return None
    if score := run.scores.get("val", "knn"):
        return score
    model = resolver(output_directory)
    encoder = model.load().to(choose_device(config.device))
    layer = encoder.spec.layer
    data = resize_dataset_for_encoder(encoder, merge_without_test(data))
    splits = EvaluationSplits.from_dataset(data, TrainingProvenance.from_model(model, data))
    if CV in splits.evaluation_sets:
        accumulator = score_layers(encoder, splits, [layer], EvaluateConfig(), config.seed)
        return accumulator.build_results(layer).get(CV, "knn")
    return MetricEstimate(compute_unsupervised_scores(encoder, data, [layer])[layer])
