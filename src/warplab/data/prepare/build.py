"""Build the files of a prepared dataset from an image source."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from warplab.core.atomic_io import FORMAT_VERSION, write_json
from warplab.core.config.data import DataConfig
from warplab.core.errors import WarplabError
from warplab.core.hashing import hash_json
from warplab.core.out_of_memory import translate_oom_errors
from warplab.core.output_directory import Workspace
from warplab.core.run_record import ImageHashes
from warplab.data.dataset_info import DatasetInfo, SkippedImage
from warplab.data.decode import Preprocessing
from warplab.data.duplicates import (
    IDENTITY,
    ImageIdentifiers,
    compute_fingerprints,
    find_near_duplicates,
)
from warplab.data.parallel_decode import MEMORY_HINT
from warplab.data.prepare.classes import (
    resolve_class_descriptions,
    resolve_classes,
    validate_table_labels,
)
from warplab.data.prepare.decode_buffer import DecodeBuffer, ImageRecord, decode_source
from warplab.data.prepare.groups import assign_groups, hash_group
from warplab.data.prepare.infer_preprocessing import (
    SourceStats,
    get_from_scratch_input_size,
    infer_preprocessing,
)
from warplab.data.prepare.intensity import refit_value_ranges, validate_contrast
from warplab.data.prepare.label_merge import find_conflicts, merge_labels
from warplab.data.prepare.previous_splits import load_previous_splits
from warplab.data.prepare.split_writer import write_splits
from warplab.data.prepare.splits import HELD_OUT, WITHHELD, assign_splits, find_overlap
from warplab.data.prepare.units import find_units, merge_duplicate_hashes
from warplab.data.prepare.unreadable import check_unreadable_classes, check_unreadable_fraction
from warplab.data.readers.benchmarks import BENCHMARKS
from warplab.data.readers.labels import LabelTableRow
from warplab.data.source import ImageSource

GLYPH_NAME_PATTERN = re.compile(
    r"mnist|svhn|omniglot|(\b|_)(digit|letter|character|glyph|ocr)s?(\b|_)"
)


def build_dataset(
    source: ImageSource,
    label_rows: Sequence[LabelTableRow],
    name: str,
    config: DataConfig,
    workspace: Workspace,
) -> None:
    """Decode `source`, apply `label_rows`, assign splits and write them to `workspace`."""
    validate_table_labels(label_rows, config)  # before the slow decoding
    with translate_oom_errors(MEMORY_HINT):
        stats = infer_preprocessing(source, config)
    decode_buffer = _decode_and_validate(
        source, label_rows, stats, config, workspace.state_directory
    )
    identities = _compute_identities(decode_buffer)
    class_names = config.class_names or (source.classes if source.has_declared_classes else ())
    labeling = merge_labels(
        source, decode_buffer, label_rows, identities, name, workspace.state_directory, class_names
    )
    classes = resolve_classes(source, labeling.records, config)
    decode_buffer.records = assign_groups(labeling.records)
    identities["chosen"] = [record.is_actively_selected for record in decode_buffer.records]
    records = _join_near_duplicates(decode_buffer, identities, source, config)
    fractions = config.fractions | ({"test": source.test_fraction} if source.test_fraction else {})
    splits = assign_splits(
        records, fractions, load_previous_splits(identities, workspace.state_directory)
    )
    _assign_unit_ids(identities, records)
    pretraining_splits = {"unlabeled"} if source.pretrain_on_unlabeled else {"train", "unlabeled"}
    if pretraining_splits.isdisjoint(splits):
        raise WarplabError(
            "Every image belongs to val or test, which leaves none to pretrain on; "
            "add a train or an unlabeled split."
        )
    flip = _is_flip_invariant(source, name, classes, config)
    preprocessing = decode_buffer.preprocessing
    small_size = get_from_scratch_input_size(preprocessing.size, config)
    min_channels = 3 if any(record.is_color for record in records) else 0
    image_hashes = _compute_image_hashes(
        decode_buffer, splits, small_size, _is_flip_invariant(source, name, [], config), fractions
    )
    info = DatasetInfo(
        format_version=FORMAT_VERSION,
        name=name,
        benchmark=source.benchmark,
        classes=classes,
        **write_splits(
            workspace.directory,
            decode_buffer,
            identities,
            splits,
            classes,
            pretraining_splits,
            flip,
        ),
        preprocessing=preprocessing.to_dict(),
        small_size=small_size,
        source_size=source.side or stats.side,
        source_aspect=stats.aspect,
        source_aspects=stats.aspects,
        source_channels=preprocessing.source_bands or max(preprocessing.channels, min_channels),
        fractions=config.fractions,
        flip=flip,
        image_hashes=image_hashes,
        label_conflicts=find_conflicts(decode_buffer.records),
        duplicate_count=len(records) - len({record.pixel_hash for record in records}),
        overlap=find_overlap(records, splits),
        withheld_count=splits.count(WITHHELD),
        skipped=[
            SkippedImage(path=image.path, reason=image.reason) for image in decode_buffer.skipped
        ],
    )
    # These are part of the dataset's cache key, and are stored only if they are not the default.
    if config.near_duplicates != "auto":
        info.near_duplicates = config.near_duplicates
    if class_descriptions := resolve_class_descriptions(source, config):
        info.class_descriptions = class_descriptions
    if source.pretrain_on_unlabeled:
        info.pretrain_on_unlabeled = True
    if labeling.resaved_random:
        info.resaved_random = labeling.resaved_random
    write_json(workspace.directory / "dataset.json", info)


def _decode_and_validate(
    source: ImageSource,
    label_rows: Sequence[LabelTableRow],
    stats: SourceStats,
    config: DataConfig,
    state_directory: Path,
) -> DecodeBuffer:
    """Decode `source`, and again if the sampled `stats` missed color or the value range."""

    def decode_with(preprocessing: Preprocessing) -> DecodeBuffer:
        decode_buffer = decode_source(source, preprocessing, state_directory)
        check_unreadable_classes(decode_buffer, label_rows)
        check_unreadable_fraction(decode_buffer, config.max_unreadable)
        return decode_buffer

    decode_buffer = decode_with(preprocessing := stats.preprocessing)
    is_auto_grayscale = preprocessing.channels == 1 and config.channels == "auto"
    if is_auto_grayscale and any(record.is_color for record in decode_buffer.records):
        decode_buffer = decode_with(preprocessing := replace(preprocessing, channels=3))
    if config.range == "auto" and (
        refitted_ranges := refit_value_ranges(decode_buffer, stats.value_count)
    ):
        decode_buffer = decode_with(replace(preprocessing, intensity=refitted_ranges))
    validate_contrast(decode_buffer)
    return decode_buffer


def _compute_identities(decode_buffer: DecodeBuffer) -> ImageIdentifiers:
    """Return identifiers with only the fields that are independent of labels and groups."""
    identities = np.zeros(len(decode_buffer.records), IDENTITY)
    identities["content"] = [record.content for record in decode_buffer.records]
    identities["fingerprint"] = np.concatenate(
        [compute_fingerprints(block) for block in decode_buffer.iter_blocks()]
    )
    return identities


def _join_near_duplicates(
    decode_buffer: DecodeBuffer,
    identities: ImageIdentifiers,
    source: ImageSource,
    config: DataConfig,
) -> list[ImageRecord]:
    """Return records in which near-duplicates share one pixel hash (`look`)."""
    # Scores on a benchmark are comparable with published ones only if all of its images are used.
    is_enabled = (
        not source.benchmark if config.near_duplicates == "auto" else config.near_duplicates
    )
    if not (is_enabled and any(record.label is not None for record in decode_buffer.records)):
        return decode_buffer.records
    return merge_duplicate_hashes(decode_buffer.records, find_near_duplicates(identities))


def _assign_unit_ids(identities: ImageIdentifiers, records: list[ImageRecord]) -> None:
    """Set the `group` and `unit` fields of `identities`; a unit's ID is its lowest content hash."""
    identities["group"] = list(map(hash_group, records))
    unit_ids = [record.content for record in records]
    for unit in find_units(records):
        if len(unit) > 1:
            min_hash = min(unit_ids[i] for i in unit)
            for i in unit:
                unit_ids[i] = min_hash
    identities["unit"] = unit_ids


def _compute_image_hashes(
    decode_buffer: DecodeBuffer, splits: Sequence[str], *settings: object
) -> ImageHashes:
    """Hash all that an encoder depends on in a dataset, independent of labels and file order."""
    pixel_hashes = np.array([record.pixel_hash for record in decode_buffer.records], np.uint64)
    held_out_hashes = np.sort(pixel_hashes[np.isin(splits, (*HELD_OUT, WITHHELD))]).tolist()
    setting_fields = [decode_buffer.preprocessing.to_dict(), settings]
    return ImageHashes(
        all=hash_json([np.sort(pixel_hashes).tolist(), *setting_fields]),
        held_out=hash_json(held_out_hashes) if held_out_hashes else None,
        settings=hash_json(setting_fields),
    )


def _is_flip_invariant(
    source: ImageSource, name: str, classes: list[str], config: DataConfig
) -> bool:
    """Return whether a horizontal flip preserves the class, unlike for digits and letters."""
    if config.flip != "auto":
        return config.flip
    if source.benchmark:
        return BENCHMARKS[source.benchmark].flip
    has_glyph_name = GLYPH_NAME_PATTERN.search(name) and "fashion" not in name
    return not (
        has_glyph_name or (len(classes) >= 10 and all(len(label) == 1 for label in classes))
    )
