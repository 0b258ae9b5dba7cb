"""Check a dataset's current labels against the earlier ones, which the champion was trained on."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from warplab.classification.fit_result import predict_classes
from warplab.evaluation.conflict_statistics import (
    Confusion,
    LabelConflict,
    find_prediction_conflicts,
    find_relabeling_conflicts,
    is_more_consistent,
)
from warplab.experiments.label_changes import count_trained_labels
from warplab.experiments.scored_model import ScoredModel
from warplab.models.factory import (
    describe_resolution_mismatch,
    resize_dataset_for_encoder,
    supports_bands,
)

MAX_CHECKED_IMAGES = 2000
MAX_NAMED_CONFLICTS = 6


def find_label_conflicts(
    champion: ScoredModel, challenger: ScoredModel, within: ScoredModel | None = None
) -> list[LabelConflict]:
    """Return the bulk contradictions between the current labels and those of `champion`.

    A class that was added, removed, renamed or merged is not a conflict, and nor is a
    relabeling after which `challenger` is more accurate than `champion` was on the earlier labels.
    With `within`, only the added labels that this classifier was trained on are checked.
    """
    changes, data, encoder = champion.label_changes, champion.comparison.data, champion.encoder
    if not changes or champion.collapsed:
        return []
    classes = np.array(encoder.spec.classes, str)
    shared_classes = set(classes.tolist()) & set(data.classes)
    relabeled = Counter(
        (label, earlier)
        for earlier, label in changes.relabeled.values()
        if {label, earlier} <= shared_classes
    )
    if conflicts := find_relabeling_conflicts(relabeled, count_trained_labels(changes)):
        affected = {name for conflict in conflicts for name in (conflict.label, conflict.expected)}
        before, after = (_count_out_of_fold(model) for model in (champion, challenger))
        if not is_more_consistent(after, before, affected):
            return conflicts
    if not supports_bands(encoder, data) or describe_resolution_mismatch(encoder, data):
        return []

    samples = resize_dataset_for_encoder(encoder, data).train
    is_new = ~changes.get_trained_mask(samples, data)
    is_new &= ~np.isin(
        samples.get_identifiers()["content"], np.fromiter(changes.relabeled, np.uint64)
    )
    is_new &= np.isin(data.classes, classes)[samples.labels]
    if within and within.label_changes:
        is_new &= within.label_changes.get_trained_mask(samples, data)
    if not len(samples := samples.select(is_new).subsample_to(MAX_CHECKED_IMAGES)):
        return []
    labels = np.array(data.classes)[samples.labels]
    predictions = classes[predict_classes(encoder, samples).numpy()]
    predicted = zip(labels.tolist(), predictions.tolist(), strict=True)
    return find_prediction_conflicts(
        earlier=_count_out_of_fold(champion),
        new=Counter(pair for pair in predicted if pair[1] in shared_classes),
    )


def _count_out_of_fold(model: ScoredModel) -> Confusion:
    provenance = model.provenance
    recorded = zip(provenance.labels.tolist(), provenance.predictions.tolist(), strict=True)
    return Counter((label, prediction) for label, prediction in recorded if prediction)


def describe_conflicts(conflicts: Sequence[LabelConflict]) -> str:
    """Return a clause that names the classes, the largest conflict first."""
    clauses = [
        f"{image_count:,} images labelled {label!r} would be {expected!r}"
        for label, expected, image_count in conflicts[:MAX_NAMED_CONFLICTS]
    ]
    if omitted := conflicts[MAX_NAMED_CONFLICTS:]:
        clauses.append(f"{sum(conflict.image_count for conflict in omitted):,} more differ")
    return f"according to the earlier labels, {'; '.join(clauses)}"
