"""The champion/challenger comparison: select one of several scored models, and explain why."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from warplab.classification.fit_result import predict_classes
from warplab.core.model_selection import select_best
from warplab.core.results import describe_split
from warplab.experiments.scored_model import ScoredModel
from warplab.models.factory import resize_dataset_for_encoder, supports_bands

MIN_SHARED_IMAGES = 20  # or half of the labels; with fewer, a gain must be significant
MAX_COMPARED_IMAGES = 1000  # unlabeled images on which two classifiers' predictions are compared


def select_best_model(
    challengers: Sequence[ScoredModel], champion: ScoredModel | None = None
) -> ScoredModel | None:
    """Compare each challenger in turn with the best model so far, and return the last best.

    Without scores, that is `champion`, or else the first challenger that has not collapsed.
    """
    candidates = [candidate for candidate in challengers if not candidate.collapsed]
    scored_candidates = [candidate for candidate in candidates if candidate.is_held_out.any()]
    incumbent = champion or next(iter(scored_candidates or candidates), None)
    if incumbent is None:
        return None
    return select_best([incumbent, *candidates], _should_replace)


def _should_replace(challenger: ScoredModel, incumbent: ScoredModel) -> bool:
    """Return whether to prefer `challenger` to `incumbent`: by label staleness, then by score."""
    if challenger.collapsed or incumbent.collapsed:
        return not challenger.collapsed
    if _uses_only_names(challenger) and not _uses_only_names(incumbent):
        return False  # after the labels are lost, an unmeasured classifier must not take over
    if _uses_only_names(challenger) and not challenger.is_held_out.any():
        return challenger.is_fitted_on_data  # it has the current names and descriptions
    if (has_better_labels := _compare_labels(challenger, incumbent)) is not None:
        return has_better_labels
    if not (difference := challenger.compare_with(incumbent)):
        return False
    min_image_count = min(MIN_SHARED_IMAGES, len(challenger.is_held_out) / 2)
    if challenger.count_shared_images(incumbent) >= min_image_count:
        return difference.value > 0
    return difference.verdict == "better"


def _uses_only_names(model: ScoredModel) -> bool:
    provenance = model.provenance
    has_labels = provenance.is_incomplete or len(provenance.labels)
    return bool(model.encoder.spec.classes) and not has_labels


def _compare_labels(challenger: ScoredModel, incumbent: ScoredModel) -> bool | None:
    """Return whether their training labels favor `challenger`, or None if they favor neither."""
    changes, incumbent_changes = challenger.label_changes, incumbent.label_changes
    if not (changes and incumbent_changes):
        return None
    if changes.has_other_classes != incumbent_changes.has_other_classes:
        return incumbent_changes.has_other_classes
    # On a dataset that neither was trained on, label counts say nothing about either.
    if not (challenger.has_current_labels or incumbent.has_current_labels):
        return None
    if changes.staleness != incumbent_changes.staleness:
        return changes.staleness < incumbent_changes.staleness
    if changes.added_count < incumbent_changes.added_count:
        return not _is_better_with_fewer_labels(incumbent, challenger)
    if changes.added_count > incumbent_changes.added_count:
        return _is_better_with_fewer_labels(challenger, incumbent)
    return None


def _is_better_with_fewer_labels(model: ScoredModel, other: ScoredModel) -> bool:
    """Return whether `model` is significantly better, although its settings omit current labels.

    An example of such a setting is `transfer.labels_per_class`.
    """
    difference = model.compare_with(other)
    return model.is_fitted_on_data and difference is not None and difference.verdict == "better"


def describe_comparison(model: ScoredModel, other: ScoredModel, name: str) -> str:
    """Return a sentence that compares `model` with `other`, which is called `name`."""
    if difference := model.compare_with(other):
        split_text = describe_split(model.comparison.split, model.count_shared_images(other))
        if model.class_shares:
            split_text += f", in accuracy{model.weighting_text}"
        return f"Against {name}, {split_text}: {difference}."
    if not model.is_held_out.any():
        return f"It cannot be compared with {name}, as {model.exclusion_reason}."
    cause = "no image is held out for both" if other.is_held_out.any() else other.exclusion_reason
    return f"{name[0].upper()}{name[1:]} cannot be compared with it, as {cause}."


def describe_label_changes(model: ScoredModel, other: ScoredModel, name: str) -> str:
    """Describe how the labels of `other`, called `name`, are outdated, unless as for `model`."""
    if not other.label_changes or other.label_changes == model.label_changes:
        return ""
    if not (changes := other.label_changes.format_summary()):
        return ""
    text = f"{name.capitalize()} {changes}."
    if all(supports_bands(scored.encoder, model.comparison.data) for scored in (model, other)):
        is_different = _classify_unlabeled(model) != _classify_unlabeled(other)
        if len(is_different):
            text += (
                f" Their predictions differ on {is_different.sum():,} of {len(is_different):,} "
                "unlabelled images."
            )
    return text


def _classify_unlabeled(model: ScoredModel) -> NDArray[np.str_]:
    """Return the predicted class names of up to MAX_COMPARED_IMAGES unlabeled images."""
    resized_data = resize_dataset_for_encoder(model.encoder, model.comparison.data)
    images = resized_data.unlabeled.take_by_hash(MAX_COMPARED_IMAGES)
    predictions = predict_classes(model.encoder, images).tolist() if len(images) else []
    return np.array(model.encoder.spec.classes or [], str)[predictions]


def describe_corrected_estimate(best: ScoredModel, candidates: Sequence[ScoredModel]) -> str:
    """Describe the score of `best`, corrected for its selection among `candidates`."""
    comparable_scores = [
        candidate.estimate_accuracy()
        for candidate in candidates
        if np.array_equal(candidate.is_held_out, best.is_held_out)
    ]
    best_score = best.estimate_accuracy(
        sum(bool(candidate.is_held_out.any()) for candidate in candidates)
    )
    if not best_score or len(comparable_scores) < 2:
        return ""
    corrected = best_score.correct_for_selection([score for score in comparable_scores if score])
    score_text = corrected.percent_text + best.weighting_text
    return f"Corrected for selection bias, its accuracy is {score_text}."
