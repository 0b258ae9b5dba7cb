"""How the current labels of a dataset differ from those that a classifier was trained on."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from warplab.data.dataset import Dataset
from warplab.data.duplicates import match_images
from warplab.data.samples import Mask, Samples
from warplab.models.training_provenance import SELECTION_ONLY, TrainingProvenance

LabeledImage = tuple[int, str]  # the content hash of an image of the dataset, and a class name


@dataclass(frozen=True)
class LabelChanges:
    """The changes to a dataset's classes and labels since a classifier was trained."""

    added_classes: list[str]
    removed_classes: list[str]
    has_provenance: bool  # if False, the fields below are empty, as the labels are unknown
    trained_labels: frozenset[LabeledImage]  # trained labels that the dataset still has
    relabeled: dict[int, tuple[str, str]]  # content hash: the trained and the current label
    withdrawn_count: int  # trained labels whose image is now unlabeled or absent
    added_count: int  # current training labels that the classifier was not trained on

    @property
    def outdated_count(self) -> int:
        return len(self.relabeled) + self.withdrawn_count

    @property
    def has_other_classes(self) -> bool:
        return bool(self.added_classes or self.removed_classes)

    @property
    def staleness(self) -> tuple[bool, bool, int]:
        """A sort key. It is all zero if the classifier has no outdated class or label."""
        return self.has_other_classes, not self.has_provenance, self.outdated_count

    def get_trained_mask(self, samples: Samples, data: Dataset) -> Mask:
        """Return which of `samples` the classifier was trained on, under their current label."""
        labeled_images = _list_labeled_images(samples, data)
        return np.array([image in self.trained_labels for image in labeled_images], bool)

    def format_summary(self) -> str:
        """Return a predicate such as "lacks the class 'dog'", or "" if nothing has changed."""
        parts = []
        if self.added_classes:
            parts.append(f"lacks the classes {format_classes(self.added_classes)}")
        if self.removed_classes:
            parts.append(f"predicts the removed classes {format_classes(self.removed_classes)}")
        if not self.has_provenance:
            parts.append("has no record of its training labels")
        if self.outdated_count:
            parts.append(f"was trained on {self.outdated_count:,} outdated labels")
        if self.added_count:
            parts.append(f"lacks {self.added_count:,} of the current training labels")
        return ", and ".join(parts)


def compute_label_changes(
    classes: Sequence[str],
    provenance: TrainingProvenance,
    data: Dataset,
    ignore_outdated: bool = False,
) -> LabelChanges:
    """Compare a classifier's `classes` and `provenance` with `data`.

    An image is matched by its content, or else as a near duplicate, so renaming or saving a file
    again changes nothing. With `ignore_outdated`, trained labels that `data` lacks are not counted.
    """
    added_classes = [name for name in data.classes if name not in classes]
    removed_classes = [name for name in classes if name not in data.classes]
    if provenance.is_incomplete:
        return LabelChanges(added_classes, removed_classes, False, frozenset(), {}, 0, 0)

    labeled = data.train + data.val + data.test
    current_labels = defaultdict[int, set[str]](set)
    for content, label in _list_labeled_images(labeled, data):
        current_labels[content].add(label)
    is_trained = provenance.folds != SELECTION_ONLY
    images, labels = provenance.images[is_trained], provenance.labels[is_trained].tolist()
    identities = labeled.get_identifiers()
    matched_contents = defaultdict[int, list[int]](list)
    for row, index in match_images(images, identities).tolist():
        matched_contents[row].append(int(identities["content"][index]))

    trained_labels, relabeled, withdrawn = set[LabeledImage](), {}, set[LabeledImage]()
    for row, label in enumerate(labels):
        contents = matched_contents[row]
        if unchanged := [content for content in contents if label in current_labels[content]]:
            trained_labels.update((content, label) for content in unchanged)
        elif ignore_outdated:
            continue
        elif contents:
            relabeled[contents[0]] = label, min(current_labels[contents[0]])
        else:
            withdrawn.add((int(images["content"][row]), label))
    added = set(_list_labeled_images(data.train, data)) - trained_labels
    return LabelChanges(
        added_classes,
        removed_classes,
        has_provenance=True,
        trained_labels=frozenset(trained_labels),
        relabeled=relabeled,
        withdrawn_count=len(withdrawn),
        added_count=sum(content not in relabeled for content, _ in added),
    )


def count_trained_labels(changes: LabelChanges) -> Counter[str]:
    """Return the number of trained labels of each class whose image still has a label."""
    unchanged = Counter(label for _, label in changes.trained_labels)
    return unchanged + Counter(earlier for earlier, _ in changes.relabeled.values())


def format_classes(classes: Sequence[str], limit: int = 10) -> str:
    names = ", ".join(map(repr, classes[:limit]))
    return names if len(classes) <= limit else f"{names} and {len(classes) - limit:,} more"


def _list_labeled_images(samples: Samples, data: Dataset) -> list[LabeledImage]:
    names = np.array(data.classes, str)[samples.labels].tolist()
    return list(zip(samples.get_identifiers()["content"].tolist(), names, strict=True))
