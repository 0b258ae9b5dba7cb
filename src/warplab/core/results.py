"""A run's evaluation results, as read by the CLI, the report, MLflow, DVC and ablations."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from warplab.core.confidence_intervals import (
    MetricEstimate,
    compute_balanced_weights,
    compute_class_weights,
)
from warplab.core.migrations import migrate_details
from warplab.core.run_details import RunDetails

DEPLOYABLE_BASELINES = (
    "teacher",
    "baseline",
    "single_encoder",
    "foundation",
)  # usable as models themselves
BASELINES = (*DEPLOYABLE_BASELINES, "scratch", "untrained", "pixels")  # in display order
MODEL_COST_KEY = "own"  # key of the run's model in the inference costs
CV = "cv"  # pseudo-split: out-of-fold predictions on the training images
SCORED_SPLITS = ("val", CV, "test", "unlabeled")  # in display order
# A run's headline metric is on the first of these splits, and from the first of these probes, that
# it has scores for.
SPLIT_PRIORITY = ("test", CV, "val", "unlabeled")
PROBE_PRIORITY = ("accuracy", "knn", "rankme")
BALANCED = "balanced"  # a classifier's balanced accuracy; a probe's has the key "PROBE-balanced"
AT_CLASS_SHARES = "at the estimated class shares of the unlabelled images"
MISSING = "–"

ScoreTable = dict[str, dict[str, dict[str, float]]]  # [split][probe][layer, classifier or baseline]


class Headline(NamedTuple):
    split: str
    probe: str
    baseline: str | None  # the baseline's name, or None for the run's model
    score: MetricEstimate


@dataclass(frozen=True)
class EvaluationResults:
    values: ScoreTable
    output_name: str | None  # the output layer or selected classifier, which gives the run's scores
    details: RunDetails

    @classmethod
    def from_stored(cls, metrics: Mapping[str, Any], details: Mapping[str, Any]) -> Self:
        """Build the results from the parsed JSON of a run's metrics.json and details.json."""
        typed_details = RunDetails.from_stored(migrate_details(details), "details.json")
        return cls.from_metrics(metrics, typed_details)

    @classmethod
    def from_metrics(cls, metrics: Mapping[str, Any], details: RunDetails) -> Self:
        """Build the results from a run's metrics.json and its details.

        The diagnostics that `pretrain` writes to metrics.json are copied to `details`.
        """
        output_name = details.head_name or details.layer or metrics.get("layer")
        values = {
            split: metrics[split] for split in SCORED_SPLITS if output_name and split in metrics
        }
        diagnostics = {key: metrics[key] for key in ("collapsed", "shortcut") if key in metrics}
        return cls(values, output_name, details.model_copy(update=diagnostics))

    @property
    def split(self) -> str:
        """The split of the headline metric, or an empty string if there are no scores."""
        return next((split for split in SPLIT_PRIORITY if split in self.values), "")

    @property
    def probe(self) -> str:
        """The probe of the headline metric, or an empty string if there are no scores."""
        probes = self.values.get(self.split, {})
        return next((probe for probe in PROBE_PRIORITY if probe in probes), "")

    @property
    def has_labels(self) -> bool:
        return self.split not in ("", "unlabeled")

    @property
    def baselines(self) -> list[str]:
        scored = {
            name for probes in self.values.values() for scores in probes.values() for name in scores
        }
        return [name for name in BASELINES if name in scored and name != self.output_name]

    @property
    def caveats(self) -> list[str]:
        return list(self.details.caveats)

    @property
    def evaluation_set_id(self) -> object:
        """An identifier of the headline's evaluation set, equal for runs on the same images."""
        identifiers = self.details.split_hashes or self.details.image_counts
        return self.split, identifiers.get(self.split)

    def get(self, split: str, probe: str, name: str | None = None) -> MetricEstimate | None:
        """Return the estimate for the layer, classifier or baseline `name` (default: `served`)."""
        name = name or self.output_name or ""
        scores = self.values.get(split, {}).get(probe, {})
        if name not in scores:
            return None
        labels, class_shares = self.get_labels(split), self.details.class_shares.get(split)
        weights = None
        if labels is not None and BALANCED in probe:
            probe = "accuracy" if probe == BALANCED else probe.removesuffix(f"-{BALANCED}")
            weights, class_shares = compute_balanced_weights(labels, split == CV), None
        elif labels is not None and class_shares:
            weights = compute_class_weights(labels, class_shares)
        draws = self.details.outcomes.get(split, {}).get(probe, {}).get(name)
        outcomes = [np.frombuffer(draw.encode(), np.uint8) == ord("1") for draw in draws or ()]
        group_ids = self.details.group_indices.get(split)
        layers = [layer for layer in scores if layer not in BASELINES]
        return MetricEstimate(
            scores[name],
            self.details.image_counts.get(split),
            np.mean(outcomes, axis=0) if outcomes else None,
            np.array(group_ids.split(), np.int64) if group_ids else None,
            cross_validated=split == CV,
            candidate_count=max(1, len(layers)) if split == "val" else 1,
            weights=weights,
            has_estimated_weights=bool(class_shares),
        )

    def get_labels(self, split: str) -> NDArray[np.int64] | None:
        """Return the class index of each evaluation image, or None if the run recorded none."""
        class_indices = self.details.class_indices.get(split)
        return np.array(class_indices.split(), np.int64) if class_indices else None

    def get_majority_baseline(self, split: str) -> float | None:
        """Return the accuracy in % of always predicting the largest class, if it is recorded."""
        if class_shares := self.details.class_shares.get(split):
            return 100 * max(class_shares)
        majority_count = self.details.majority_class_counts.get(split)
        return 100 * majority_count / self.details.image_counts[split] if majority_count else None

    def get_headline(self, baseline: str | None = None) -> MetricEstimate | None:
        return self.get(self.split, self.probe, baseline)

    def list_main_probes(self, split: str) -> list[str]:
        return [probe for probe in self.values.get(split, ()) if BALANCED not in probe]

    def iter_headlines(self) -> Iterator[Headline]:
        """Yield the scores of the run's model and each baseline, by split and main probe."""
        for split in self.values:
            for probe in self.list_main_probes(split):
                for baseline in (None, *self.baselines):
                    if score := self.get(split, probe, baseline):
                        yield Headline(split, probe, baseline, score)


def describe_split(split: str, image_count: int | None) -> str:
    """Return a phrase such as "on 600 test images" for `split`."""
    count = f"{image_count:,} " if image_count else "the "
    plural = "" if image_count == 1 else "s"
    if split == CV:
        return f"on {count}image{plural}, by cross-validation"
    return f"on {count}{'validation' if split == 'val' else split} image{plural}"
