"""Infer splits and classes from directory names."""

import logging
import re
from collections import defaultdict

from warplab.core.errors import WarplabError
from warplab.data.source import SPLIT_NAMES, escape_surrogates, normalize_label

logger = logging.getLogger(__name__)


LABELED_NAMES = ("labeled", "labelled")
# These can also be class names, for example next to `car` or `invalid`.
AMBIGUOUS_SPLIT_NAMES = ("train", "training", "valid", "dev")
AFFIXED_SPLIT_PATTERN = re.compile(
    rf"(?:.*[-_ ])?({'|'.join(SPLIT_NAMES)})[-_ ]?(?:set|data|images|\d+)?"
)
PREDICTION_PATTERN = re.compile(r"(.*[-_ ])?pred(ict|iction|ictions)?")

LabelAndSplit = tuple[str | None, str | None]
PathParts = tuple[str, ...]


def infer_directory_layout(directories: set[str]) -> dict[str, LabelAndSplit]:
    """Return the label and split of the images directly in each directory."""
    paths = {
        directory: tuple(directory.split("/")) if directory else () for directory in directories
    }
    while len(top_levels := {parts[:1] for parts in paths.values()}) == 1:
        if not (top_parts := top_levels.pop()) or top_parts[0].lower() in SPLIT_NAMES:
            break
        # Strip the common parent directory.
        paths = {directory: parts[1:] for directory, parts in paths.items()}
    splits = _find_split_directories(set(paths.values()))
    return _drop_wrapper_directory_labels(
        {directory: _infer_label_and_split(parts, splits) for directory, parts in paths.items()}
    )


def _drop_wrapper_directory_labels(layout: dict[str, LabelAndSplit]) -> dict[str, LabelAndSplit]:
    """Drop the label of the only subdirectory of `val` or `test` if it is not a training class."""
    classes = defaultdict[str | None, set[str | None]](set)
    for label, split in layout.values():
        classes[split].add(label and label.casefold())
    train_classes = (classes["train"] | classes[None]) - {None}
    for split in ("val", "test") if len(train_classes) > 1 else ():
        if len(split_classes := classes[split] - {None}) == 1 and not split_classes & train_classes:
            logger.info(
                f"The only subdirectory of {split}, {split_classes.pop()!r}, is not a training "
                "class, so its images are unlabelled."
            )
            layout = {
                directory: (None, image_split) if image_split == split else (label, image_split)
                for directory, (label, image_split) in layout.items()
            }
    return layout


def _find_split_directories(paths: set[PathParts]) -> dict[str, str | None]:
    """Return the split of each top-level directory that is not a class, or None if unsplit."""
    top_names = {parts[0] for parts in paths if parts}
    nested_names = {parts[0] for parts in paths if len(parts) > 1}
    affixed_splits = {
        top_name: SPLIT_NAMES[match[1]]
        for top_name in top_names
        if (match := AFFIXED_SPLIT_PATTERN.fullmatch(top_name.lower()))
    }
    prediction_splits = dict.fromkeys(
        (top_name for top_name in top_names if PREDICTION_PATTERN.fullmatch(top_name.lower())),
        "unlabeled",
    )
    # For example, seg_train, seg_test and seg_pred.
    if (
        len(affixed_splits | prediction_splits) == len(top_names)
        and len(set(affixed_splits.values())) > 1
    ):
        return {**affixed_splits, **prediction_splits}
    # FiftyOne exports `_unlabeled`.
    normalized_names = {top_name: top_name.lower().strip("_") for top_name in top_names}
    splits = {
        name: SPLIT_NAMES.get(normalized)
        for name, normalized in normalized_names.items()
        if normalized in (*SPLIT_NAMES, *LABELED_NAMES)
    }
    if other_names := sorted(top_names - splits.keys()):
        for top_name in sorted(splits):
            if top_name in nested_names and splits[top_name] in ("train", None):
                raise WarplabError(
                    f"The directory {escape_surrogates(other_names[0])!r} beside {top_name!r} is "
                    "neither a split nor one of its classes; move it away, or name it val, test "
                    "or unlabeled."
                )
            if top_name not in nested_names and top_name.lower() in AMBIGUOUS_SPLIT_NAMES:
                del splits[top_name]
    return splits


def _infer_label_and_split(parts: PathParts, splits: dict[str, str | None]) -> LabelAndSplit:
    split = None
    if parts and parts[0] in splits:
        is_repeated = (
            parts[1:2] == parts[:1] and len(parts) > 2
        )  # train/train/cats, after unzipping
        split, parts = splits[parts[0]], parts[2 if is_repeated else 1 :]
        if split is None and len(parts) > 1 and parts[0].lower() in SPLIT_NAMES:
            split, parts = SPLIT_NAMES[parts[0].lower()], parts[1:]  # labeled/test/cats
    elif len(parts) > 1:
        split = SPLIT_NAMES.get(parts[1].lower())  # cats/test
    if not parts or "unlabeled" in (split, SPLIT_NAMES.get(parts[0].lower().strip("_"))):
        return None, split
    return normalize_label(parts[0], is_index=False), split
