"""Select images to label: actively for training, and at random for evaluation."""

import logging
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from warplab.classification.fit_result import predict_logits
from warplab.core.errors import WarplabError
from warplab.data.dataset import Dataset
from warplab.data.duplicates import is_reserved
from warplab.data.samples import Indices, Mask, Samples
from warplab.data.selection import get_selection_file
from warplab.evaluation.feature_extraction import get_max_unlabeled_count
from warplab.labeling.active_learning import select_by_facility_location, select_missing_classes
from warplab.labeling.gallery import FeatureExtractor, build_gallery_examples, render_gallery
from warplab.reporting.components import Panel

logger = logging.getLogger(__name__)


MAX_SUGGESTIONS = 5000
CANDIDATE_COUNT = 4096
CANDIDATES_PER_SUGGESTION = 8  # the minimum; it can raise the total above CANDIDATE_COUNT
# By default, this fraction of all labels is used for evaluation. The actively selected rest gives
# most of the gain of active learning, as it fills the gaps that the random sample leaves.
EVALUATION_FRACTION = 0.7
MIN_ACTIVE_COUNT = 15  # of all labels; the first ones must find the classes
MIN_RANDOM_FRACTION = 0.25  # of each round


@dataclass(frozen=True)
class Suggestions:
    out: Path
    page: Path
    paths: list[str]
    random: list[bool]  # whether each image was sampled at random, and so is used for evaluation

    def __str__(self) -> str:
        return (
            f"Wrote {len(self.paths):,} images to label to {self.out}; {self.page} shows them.\n"
            f"{self.random.count(False):,} are actively selected, and only used for training. "
            f"{sum(self.random):,} are a random sample, and also used for evaluation.\n"
            f"{get_selection_file(self.out)} records which are which; keep it beside the table."
        )


def select_suggestions(
    extractor: FeatureExtractor,
    count: int,
    random_fraction: float | None = None,
    pool_size: int | None = None,
) -> tuple[Indices, Mask]:
    """Return indices into `extractor.data.unlabeled`, and a mask of those sampled at random.

    Actively selected and random images are interleaved, so any prefix is a useful set to label.
    `pool_size` is the number of unlabeled images to select from.
    """
    if not 1 <= count <= MAX_SUGGESTIONS:
        raise WarplabError(f"--count must be from 1 to {MAX_SUGGESTIONS:,}, not {count}.")
    if not 0 <= (random_fraction or 0) <= 1:
        raise WarplabError(f"--random must be a fraction from 0 to 1, not {random_fraction}.")
    data = extractor.data
    content_hashes, indices = np.unique(
        data.unlabeled.get_identifiers()["content"], return_index=True
    )
    is_new = ~np.isin(content_hashes, data.train.get_identifiers()["content"])
    if not (available_count := int(is_new.sum())):
        raise WarplabError(
            f"Every image in {data.folder} has a label, so there is none to suggest."
        )
    if available_count < count:
        logger.info(
            f"There are only {available_count:,} distinct unlabelled images, so all are suggested."
        )
        count = available_count
    pool_size = max(
        pool_size or get_max_unlabeled_count(extractor.encoder), CANDIDATES_PER_SUGGESTION * count
    )
    if pool_size < available_count:
        logger.info(
            f"Selecting from {pool_size:,} of the {available_count:,} unlabelled images; "
            "raise --among to include more."
        )
    reserved_mask = is_reserved(content_hashes[is_new][:pool_size])
    indices = indices[is_new][:pool_size]
    requested_count = (
        _get_default_random_count(data, count)
        if random_fraction is None
        else round(random_fraction * count)
    )
    random_count = max(requested_count, count - int((~reserved_mask).sum()))
    # The pool is sorted by content hash, so any prefix of it is a random sample.
    random_indices = np.flatnonzero(reserved_mask)[:random_count]
    if len(random_indices) < requested_count:
        logger.info(
            f"Only {len(random_indices):,} of the unlabelled images are reserved for evaluation, "
            f"so the random sample has that many instead of {requested_count:,}."
        )
    active_indices = np.empty(0, np.int64)
    if active_count := count - len(random_indices):
        candidate_count = max(CANDIDATE_COUNT, CANDIDATES_PER_SUGGESTION * active_count)
        active_indices = _select_actively(
            extractor,
            data.train.take_by_hash(pool_size),
            data.unlabeled.select(indices),
            pending=random_indices,
            candidates=np.flatnonzero(~reserved_mask)[:candidate_count],
            count=active_count,
        )
    order = _merge_interleaved(active_indices, random_indices)
    return indices[order], reserved_mask[order]


def _get_default_random_count(data: Dataset, count: int) -> int:
    """Return how many of `count` new labels to sample at random, given the existing labels."""
    if data.held_out:
        return 0
    label_count = len(data.train) + count
    target_count = min(round(EVALUATION_FRACTION * label_count), label_count - MIN_ACTIVE_COUNT)
    missing_count = target_count - int((~data.train.get_actively_selected_mask()).sum())
    return min(count, max(missing_count, round(MIN_RANDOM_FRACTION * count)))


def _select_actively(
    extractor: FeatureExtractor,
    train: Samples,
    pool: Samples,
    pending: Indices,
    candidates: Indices,
    count: int,
) -> Indices:
    """Return `count` of `candidates`. They and `pending`, the random sample, index `pool`."""
    samples, selected = train + pool, np.empty(0, np.int64)
    pending, candidates = pending + len(train), candidates + len(train)
    encoder, dataset_classes = extractor.encoder, extractor.data.classes
    classes, probabilities = encoder.spec.classes or [], None
    # A classifier for other classes is only a feature extractor.
    if classes and set(classes) <= set(dataset_classes or classes):
        logits = torch.cat(list(predict_logits(encoder, samples))).nan_to_num()
        probabilities = encoder.task_type.compute_probabilities(logits)
        labeled_names = [dataset_classes[label] for label in np.unique(extractor.data.train.labels)]
        covered_classes = np.union1d(
            np.flatnonzero(np.isin(classes, labeled_names)),
            encoder.task_type.decode_scores(probabilities[pending]).numpy(),
        )
        selected = select_missing_classes(probabilities, covered_classes, candidates, count)
    remaining = select_by_facility_location(
        extractor.extract_features(samples),
        train.labels,
        np.append(pending, selected),
        candidates[~np.isin(candidates, selected)],
        count - len(selected),
        probabilities,
    )
    return np.append(selected, remaining) - len(train)


def render_suggestions_page(samples: Samples, data: Dataset, table: Path) -> bytes:
    """Render the gallery of `samples`. It omits predictions, which would bias the labels."""
    lines = [f"Type each image's class into the label column of {table.name}, and save it as CSV."]
    if data.classes:
        lines.append(f"Existing classes: {', '.join(data.classes)}.")
    lines.append("Rows that you leave empty are ignored.")
    captions = ([f"Row {index + 2}"] for index in range(len(samples)))  # row 1 is the header
    examples = build_gallery_examples(samples, captions)
    title = f"{len(samples):,} images of {data.info.name} to label"
    return render_gallery(
        "suggest",
        title,
        lines,
        [Panel("Images, in the order of the table's rows", "", examples=examples)],
    )


def _merge_interleaved(*parts: Indices) -> Indices:
    """Merge `parts` so that each keeps its order and is evenly spaced in the result."""
    positions = np.concatenate([(np.arange(len(part)) + 0.5) / max(1, len(part)) for part in parts])
    return np.concatenate(parts)[np.argsort(positions, kind="stable")]
