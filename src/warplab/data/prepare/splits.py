"""Assign splits: keep explicit and previous assignments, and stratify the remaining images."""

import logging
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import NamedTuple

from warplab.core.config.data import AUTO_FRACTIONS, SPLITS, is_few_shot
from warplab.data.prepare.decode_buffer import ImageRecord
from warplab.data.prepare.units import Unit, find_units, hash_name

logger = logging.getLogger(__name__)


HELD_OUT = ("test", "val")
WITHHELD = "withheld"  # linked to val or test but unlabeled: not evaluated or trained on
MIN_UNITS = 50  # with fewer patients or scenes, a test split would hold only a handful
MAX_MOVED_FRACTION = 0.25  # of held-out images; if new links move more, resplit from scratch

PreviousSplits = Sequence[str | None]  # one per image; None for a new image


class LabeledUnit(NamedTuple):
    """A unit with labels eligible for evaluation, and no explicit val or test assignment."""

    key: int
    label_count: int
    indices: Unit
    label: str  # the most frequent one
    previous_split: str | None


def assign_splits(
    records: Sequence[ImageRecord],
    fractions: Mapping[str, float | str],
    previous_splits: PreviousSplits | None = None,
) -> list[str]:
    """Return the split of each record.

    `fractions` gives the size of each held-out split that the source does not define. Images keep
    their `previous_splits` where possible.
    """
    explicit_splits = {record.split for record in records if record.label is not None}
    previous_splits = [
        None if split in HELD_OUT and split in explicit_splits and record.split else split
        for record, split in zip(records, previous_splits or (), strict=False)
    ]
    unit_splits, labeled_units = ["train"] * len(records), []
    for unit in find_units(records):
        members = [records[i] for i in unit]
        held_out_splits = [member.split for member in members if member.split in HELD_OUT]
        labels = [member.label for member in members if member.label is not None]
        if held_out_splits:
            for i in unit:
                unit_splits[i] = min(held_out_splits)  # "test" before "val"
        elif labels:
            label = labels[0] if len(labels) == 1 else Counter(sorted(labels)).most_common(1)[0][0]
            # Prevent data leakage: training images never move to val or test, nor val to test.
            member_splits = (
                [previous for i in unit if (previous := previous_splits[i])]
                if previous_splits
                else []
            )
            previous_split = min(member_splits, key=SPLITS.index, default=None)
            if previous_split in HELD_OUT or not any(
                member.is_actively_selected for member in members
            ):
                key = _compute_unit_key(members)
                labeled_units.append(LabeledUnit(key, len(labels), unit, label, previous_split))
    if previous_splits and _has_too_many_moves(labeled_units, previous_splits):
        logger.warning(
            "Groups or duplicates now link the previous splits, so the splits are reassigned."
        )
        return assign_splits(records, fractions)
    target_fractions = {
        name: 0 if name in explicit_splits else fractions[name] for name in HELD_OUT
    }
    for labeled_unit, split in _select_held_out_units(labeled_units, target_fractions):
        for i in labeled_unit.indices:
            unit_splits[i] = split
    return [
        _get_record_split(record, split, is_generated=split not in explicit_splits)
        for record, split in zip(records, unit_splits, strict=True)
    ]


def find_overlap(
    records: Sequence[ImageRecord], splits: Sequence[str]
) -> dict[str, dict[str, int]]:
    """Return the number of distinct images and of groups that each pair of splits shares."""
    pixel_hashes: dict[str, set[object]] = defaultdict(set)
    groups: dict[str, set[object]] = defaultdict(set)
    for record, split in zip(records, splits, strict=True):
        pixel_hashes[split].add(record.pixel_hash)
        if record.group is not None:
            groups[split].add(record.group)
    overlap = {}
    for a, b in combinations(SPLITS, 2):
        shared = {
            "images": len(pixel_hashes[a] & pixel_hashes[b]),
            "groups": len(groups[a] & groups[b]),
        }
        if any(shared.values()) and (a in HELD_OUT or b in HELD_OUT):
            overlap[f"{a}/{b}"] = shared
    return overlap


def _has_too_many_moves(labeled_units: list[LabeledUnit], previous_splits: PreviousSplits) -> bool:
    moved = [
        previous_splits[i] != unit.previous_split
        for unit in labeled_units
        for i in unit.indices
        if previous_splits[i] in HELD_OUT
    ]
    return sum(moved) > MAX_MOVED_FRACTION * len(moved)


def _select_held_out_units(
    labeled_units: list[LabeledUnit], fractions: Mapping[str, float | str]
) -> list[tuple[LabeledUnit, str]]:
    """Return (unit, split) for each held-out unit, stratified by label."""
    held_out = [
        (unit, unit.previous_split) for unit in labeled_units if unit.previous_split in HELD_OUT
    ]
    # An image used in pretraining is held out only if there would otherwise be no test split.
    movable_splits = (None,) if held_out else (None, "unlabeled")
    movable_units = [unit for unit in labeled_units if unit.previous_split in movable_splits]
    has_too_few = not held_out and (
        len(movable_units) < MIN_UNITS
        or is_few_shot(
            sum(unit.label_count for unit in movable_units),
            len({unit.label for unit in labeled_units}),
        )
    )
    resolved_fractions = {
        name: (0 if has_too_few else AUTO_FRACTIONS[name])
        if isinstance(fraction, str)
        else fraction
        for name, fraction in fractions.items()
    }
    strata: dict[str, list[LabeledUnit]] = defaultdict(list)
    for unit in labeled_units:
        strata[unit.label].append(unit)
    for stratum in strata.values():
        label_count = sum(unit.label_count for unit in stratum)
        queue = sorted(unit for unit in stratum if unit.previous_split in movable_splits)
        has_training_unit = any(
            unit.previous_split not in (*movable_splits, *HELD_OUT) for unit in stratum
        )
        # Test is taken from one end of the hash order and val from the other, so that new images
        # shift only the two boundaries, even without previous assignments.
        for name in HELD_OUT:
            queue.reverse()
            target_count = resolved_fractions[name] * label_count
            held_out_count = sum(
                unit.label_count for unit in stratum if unit.previous_split == name
            )
            min_queue_length = 0 if has_training_unit else 1  # keep a training unit per class
            while target_count and len(queue) > min_queue_length:
                if held_out_count and held_out_count + queue[-1].label_count / 2 > target_count:
                    break
                held_out_count += queue[-1].label_count
                held_out.append((queue.pop(), name))
    return held_out


def _get_record_split(record: ImageRecord, unit_split: str, is_generated: bool) -> str:
    """Return the split of `record`; `is_generated` means that the source lacks `unit_split`."""
    if unit_split in HELD_OUT and (record.label is None or record.is_actively_selected):
        return WITHHELD
    if record.label is None:
        return "unlabeled"
    if record.split is None or (
        record.split == "train" and is_generated and unit_split in HELD_OUT
    ):
        return unit_split
    return record.split


def _compute_unit_key(members: list[ImageRecord]) -> int:
    """Return a unit's sort key. A group is keyed by name, which is stable when it gains images."""
    if len(members) == 1 and members[0].group is None:
        return members[0].content
    groups = [member.group for member in members if member.group is not None]
    if groups:
        return hash_name(min(groups))
    return min([member.content for member in members])
