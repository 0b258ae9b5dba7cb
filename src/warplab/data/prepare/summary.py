"""Log the summary of a prepared dataset, and warnings about its content."""

import logging

import numpy as np

from warplab.core.config.data import DataConfig
from warplab.data.dataset import Dataset
from warplab.data.decode.types import NON_SQUARE_ASPECT
from warplab.data.prepare.label_merge import MAX_LISTED_ITEMS

logger = logging.getLogger(__name__)


def _log_preprocessing(dataset: Dataset, settings: DataConfig) -> None:
    preprocessing, aspect_ratio = dataset.preprocessing, dataset.info.source_aspect
    if preprocessing.intensity:
        low, high = np.min(preprocessing.intensity), np.max(preprocessing.intensity)
        is_per_band = np.ndim(preprocessing.intensity) > 1
        band_note = "; each band has its own part of that range" if is_per_band else ""
        logger.info(
            f"16-bit and float values from {low:g} to {high:g} are scaled to 0 to 255{band_note}."
        )
    if preprocessing.channels == 4 and not preprocessing.bands:
        logger.info("The fourth band is kept as data; if it is transparency, set data.channels=3.")
    elif preprocessing.blends and preprocessing.has_standard_bands:
        hint = f"data.channels={preprocessing.channels + 1}"
        logger.info(f"The last band is treated as transparency; if it is data, set {hint}.")
    if settings.fit == "auto" and aspect_ratio > NON_SQUARE_ASPECT:
        logger.info(
            f"The median aspect ratio is {aspect_ratio:.2g}:1, and images are stretched to a "
            "square. If the subject is always in the centre, data.fit=crop may be more accurate."
        )


def log_dataset_summary(dataset: Dataset, settings: DataConfig) -> None:
    info, preprocessing = dataset.info, dataset.preprocessing
    counts_text = ", ".join(f"{count:,} {split}" for split, count in info.counts.items() if count)
    labeled_classes = set(dataset.labeled_classes)
    classes_text = f"{len(dataset.classes):,} classes" if dataset.classes else "no labels"
    if dataset.classes and not labeled_classes:
        classes_text += ", no labels"
    logger.info(
        f"Prepared {info.name} in {dataset.folder}: {counts_text}; {classes_text}; "
        f"{preprocessing.size}×{preprocessing.size}×{preprocessing.channels}."
    )
    if unlabeled_classes := [name for name in dataset.classes if name not in labeled_classes]:
        names = ", ".join(map(repr, unlabeled_classes[:MAX_LISTED_ITEMS]))
        logger.info(f"Classes with no labelled image: {len(unlabeled_classes):,} ({names}).")
    if len(dataset.train) and not dataset.held_out:
        logger.info(
            "No labels are held out: all are used for training, and scores come from "
            "cross-validation."
        )
    if info.duplicate_count and labeled_classes:
        logger.info(
            f"Duplicates or near-duplicates of another image: {info.duplicate_count:,}. None is "
            "used to evaluate a model that was trained on its duplicate."
        )
    if selected_count := int(dataset.train.get_actively_selected_mask().sum()):
        logger.info(
            "Actively selected labels, used for training and excluded from evaluation: "
            f"{selected_count:,}."
        )
    if conflicts := info.label_conflicts:
        logger.warning(f"Sets of identical images with conflicting labels: {len(conflicts):,}.")
        for paths in conflicts[:MAX_LISTED_ITEMS]:
            logger.info("  " + "; ".join(f"{path} is {label!r}" for label, path in paths.items()))
    _log_preprocessing(dataset, settings)
    held_out_labels = {
        label for samples in dataset.held_out.values() for label in samples.labels.tolist()
    }
    if untrained_labels := sorted(held_out_labels - set(dataset.train.labels.tolist())):
        names = ", ".join(
            repr(dataset.classes[label]) for label in untrained_labels[:MAX_LISTED_ITEMS]
        )
        logger.warning(
            "Classes with no training image, which will score 0: "
            f"{len(untrained_labels):,} ({names})."
        )
    if info.withheld_count:
        logger.info(
            "Images withheld from training and evaluation, as they are linked to val or test but "
            f"are unlabelled or actively selected: {info.withheld_count:,}."
        )
    for split_pair, overlap_counts in info.overlap.items():
        overlap_text = ", ".join(
            f"{kind}: {count:,}" for kind, count in overlap_counts.items() if count
        )
        logger.warning(
            f"The source's own {split_pair} splits overlap ({overlap_text}); the overlapping "
            "images are excluded from evaluation."
        )
    if skipped := info.skipped:
        logger.warning(
            f"Unreadable images, all listed in {dataset.folder / 'dataset.json'}: {len(skipped):,}."
        )
        for entry in skipped[:MAX_LISTED_ITEMS]:
            logger.warning(f"  {entry.path}: {entry.reason}")
