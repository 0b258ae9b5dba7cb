"""Sentences that describe a model's scores."""

from collections.abc import Sequence

import numpy as np

from warplab.core.confidence_intervals import MetricEstimate
from warplab.core.results import AT_CLASS_SHARES, BALANCED, EvaluationResults, describe_split

METRIC_NAMES = {"knn": "kNN accuracy", "accuracy": "Accuracy"}
BASELINE_NAMES = {
    "teacher": "the teacher model",
    "baseline": "the model in evaluate.baseline",
    "single_encoder": "a classifier on its first encoder alone",
    "foundation": "the frozen foundation model",
    "scratch": "training from scratch",
    "untrained": "the untrained network",
    "pixels": "raw pixels as features",
}
SHORTCUT_R2_THRESHOLD = 0.5
MIN_UNSCORED_SHARE = 0.02  # a smaller share of unscored classes is not mentioned
COLLAPSE_WARNING = "The representation has collapsed: all images get nearly the same embedding."
UNMEASURED_WARNING = "Its accuracy is unmeasured: it was built from the class names, with no label."


def uses_no_labels(results: EvaluationResults) -> bool:
    """Return whether `results` are those of a classifier that was built from class names alone."""
    details = results.details
    return bool(details.head_name) and not (details.label_count or details.has_teacher)


def average_over_seeds(
    seeds: Sequence[EvaluationResults], split: str, probe: str, name: str | None = None
) -> MetricEstimate | None:
    scores = [score for results in seeds if (score := results.get(split, probe, name))]
    return MetricEstimate.average_seeds(scores) if scores else None


def estimate_after_selection(
    seeds: Sequence[EvaluationResults], candidates: Sequence[Sequence[EvaluationResults]] = ()
) -> MetricEstimate | None:
    """Return the headline score, averaged over `seeds`.

    If its images also selected the model among `candidates`, correct for the selection bias.
    """
    first = seeds[0]
    estimate = average_over_seeds(seeds, first.split, first.probe)
    candidate_scores = [
        average_over_seeds(candidate, first.split, first.probe)
        for candidate in candidates
        if candidate[0].evaluation_set_id == first.evaluation_set_id
    ]
    if estimate and first.split != "test":
        return estimate.correct_for_selection([score for score in candidate_scores if score])
    return estimate


def describe_scores(
    seeds: Sequence[EvaluationResults],
    candidates: Sequence[Sequence[EvaluationResults]] = (),
    foundation_name: str = "",
) -> list[str]:
    """Return sentences on the headline score, its difference from each baseline, and warnings."""
    first = seeds[0]
    warnings = dict.fromkeys(
        text for results in seeds for text in (*list_model_warnings(results), *results.caveats)
    )
    if uses_no_labels(first) and not first.values:
        return [UNMEASURED_WARNING, *warnings]
    if not (estimate := estimate_after_selection(seeds, candidates)):
        return ["It has no score, because there are no held-out labels to evaluate on.", *warnings]
    if not first.has_labels:
        return ["Its accuracy is unknown, because there are no labels to evaluate on.", *warnings]
    split_text = describe_split(first.split, estimate.image_count)
    headline = f"{METRIC_NAMES[first.probe]} {estimate.percent_text} {split_text}"
    if estimate.has_estimated_weights:
        headline += f", {AT_CLASS_SHARES}"
    if len(seeds) > 1:
        headline += f", averaged over {len(seeds)} seeds"
    if estimate.candidate_count > 1:
        headline += f", corrected for selecting the best of {estimate.candidate_count} candidates"
    lines = [f"{headline}."]
    for name in first.baselines:
        if baseline := average_over_seeds(seeds, first.split, first.probe, name):
            lines.append(_describe_baseline_comparison(estimate, baseline, name, foundation_name))
    lines += _describe_majority_baseline(first, estimate)
    return [*lines, *_describe_class_balance(seeds, estimate), *warnings]


def _describe_baseline_comparison(
    estimate: MetricEstimate, baseline: MetricEstimate, name: str, foundation_name: str
) -> str:
    details = f"{baseline.value_text}%"
    if name == "foundation" and foundation_name:
        details = f"{foundation_name}, {details}"
    difference = (
        estimate.compare_with(baseline)
        or f"{estimate.value - baseline.value:+.{estimate.decimal_count}f} points"
    )
    return f"Compared with {BASELINE_NAMES[name]} ({details}): {difference}."


def _describe_majority_baseline(results: EvaluationResults, estimate: MetricEstimate) -> list[str]:
    """Return the majority-class baseline, as a warning unless `estimate` is significantly above."""
    baseline = results.get_majority_baseline(results.split)
    if not (baseline and estimate.interval):
        return []
    baseline_text = (
        f"about {baseline:.0f}%" if estimate.has_estimated_weights else f"{baseline:.0f}%"
    )
    if estimate.interval[0] <= baseline:
        return [
            f"That may be no better than always predicting the majority class ({baseline_text})."
        ]
    if results.probe != "accuracy":
        return []
    return [f"Always predicting the majority class would give {baseline_text}."]


def _describe_class_balance(
    seeds: Sequence[EvaluationResults], estimate: MetricEstimate
) -> list[str]:
    """Return a classifier's balanced accuracy, and what the weights of `estimate` leave out."""
    first = seeds[0]
    labels = first.get_labels(first.split)
    balanced = average_over_seeds(seeds, first.split, BALANCED)
    if labels is None or not balanced or balanced.weights is None:
        return []
    class_count, averaged_count = len(first.details.classes), len(set(labels[balanced.weights > 0]))
    classes_text = "the classes"
    if averaged_count < class_count:
        classes_text = f"the {averaged_count:,} of {class_count:,} classes with enough labels"
    lines = [f"Balanced accuracy, the mean over {classes_text}, is {balanced.percent_text}."]
    if not (class_shares := first.details.class_shares.get(first.split)):
        return lines
    if (unscored_share := np.delete(class_shares, labels).sum()) >= MIN_UNSCORED_SHARE:
        lines.append(
            f"Neither score covers about {unscored_share:.0%} of the unlabelled images, whose "
            "classes have no evaluation image."
        )
    if not estimate.cross_validated and estimate.outcomes is not None:
        unweighted = 100 * estimate.outcomes.mean()
        lines.append(f"Unweighted, the accuracy is {unweighted:.{estimate.decimal_count}f}%.")
    return lines


def list_model_warnings(scores: EvaluationResults) -> list[str]:
    """Return warnings about the model itself: representation collapse and shortcut learning."""
    warnings = [COLLAPSE_WARNING] if scores.details.collapsed else []
    r2 = scores.details.shortcut
    shortcut_targets = [
        target
        for target in r2.get("flat", ())
        if max(r2["flat"][target], r2["noise"][target]) >= SHORTCUT_R2_THRESHOLD
    ]
    if shortcut_targets:
        warnings.append(
            f"It fails the shortcut check: it predicts {' and '.join(shortcut_targets)} even when "
            "the image is replaced by a flat colour or noise."
        )
    return warnings
