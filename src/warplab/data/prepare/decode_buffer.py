"""Decode a whole source into a temporary file, resumably after an interruption."""

import json
import logging
import math
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from warplab.core.hashing import hash_json
from warplab.core.progress import Progress
from warplab.data.decode import Preprocessing
from warplab.data.parallel_decode import decode_items
from warplab.data.samples import Pixels
from warplab.data.source import GroupKeys, ImageSource

logger = logging.getLogger(__name__)


BLOCK_BYTES = 4 * 2**20


class ImageRecord(NamedTuple):
    """The metadata of a readable image."""

    path: str
    label: str | None
    split: str | None
    group: str | None  # set by `assign_groups`
    content: int  # content hash; independent of the settings, so that the split is too
    pixel_hash: int  # pixel hash; equal for images with equal stored pixels
    is_color: bool = False
    band_ranges_hex: str | None = None  # `compute_channel_ranges` of a 16-bit or float image
    patient_hash: int | None = None  # the patient ID must not be stored in the dataset
    is_actively_selected: bool = False
    group_keys: GroupKeys = ()
    label_row: str | None = None


class SkippedImage(NamedTuple):
    """An unreadable image."""

    path: str
    reason: str
    label: str | None
    split: str | None


@dataclass
class DecodeBuffer:
    file: Path  # the concatenated pixels of `records`
    preprocessing: Preprocessing
    records: list[ImageRecord] = field(default_factory=list)
    skipped: list[SkippedImage] = field(default_factory=list)

    @property
    def image_shape(self) -> tuple[int, int, int]:
        return self.preprocessing.size, self.preprocessing.size, self.preprocessing.channels

    @property
    def processed_count(self) -> int:
        return len(self.records) + len(self.skipped)

    def iter_blocks(self) -> Iterator[Pixels]:
        """Yield the pixels in order, using reads instead of a memory map to bound memory use."""
        image_bytes = math.prod(self.image_shape)
        with self.file.open("rb") as file:
            while block := file.read(max(1, BLOCK_BYTES // image_bytes) * image_bytes):
                yield np.frombuffer(block, np.uint8).reshape(-1, *self.image_shape)

    def read_strided(self, step: int) -> Pixels:
        """Return the pixels of every `step`-th image."""
        image_bytes, rows = math.prod(self.image_shape), range(0, len(self.records), step)
        images = [
            np.fromfile(self.file, np.uint8, image_bytes, offset=row * image_bytes) for row in rows
        ]
        return np.reshape(images, (-1, *self.image_shape))

    def add_records(self, records: list[Any], skipped: list[Any]) -> None:
        self.records += map(ImageRecord._make, records)
        self.skipped += map(SkippedImage._make, skipped)


def decode_source(
    source: ImageSource, preprocessing: Preprocessing, state_directory: Path
) -> DecodeBuffer:
    """Decode `source` into a buffer in `state_directory`, resuming any interrupted run.

    Each chunk's pixels are appended first, and then committed by a line in a journal.
    """
    decode_buffer = DecodeBuffer(
        state_directory / f"{hash_json([vars(preprocessing), ImageRecord._fields])}.pixels",
        preprocessing,
    )
    journal_file = decode_buffer.file.with_suffix(".jsonl")
    with decode_buffer.file.open("ab") as pixel_file, journal_file.open("ab") as journal:
        journal.truncate(_replay_journal(journal_file, decode_buffer))
        pixel_file.truncate(len(decode_buffer.records) * math.prod(decode_buffer.image_shape))
        start = decode_buffer.processed_count
        if start:
            logger.info(f"Resuming after {start:,} of {source.count:,} images.")
        remaining_items = source.slice_items(start)
        with (
            Progress("decode", start=start / source.count) as progress,
            closing(
                decode_items(remaining_items, source.count - start, preprocessing, True)
            ) as chunks,
        ):
            for items, (images, results) in chunks:
                records, skipped = [], []
                for item, result in zip(items, results, strict=True):
                    if isinstance(result, str):
                        skipped.append((item.path, result, item.label, item.split))
                    else:
                        source_fields = item.path, item.label, item.split, None
                        metadata = item.is_actively_selected, item.group_keys, item.label_row
                        records.append((*source_fields, *(result or ()), *metadata))
                pixel_file.write(images.data)
                pixel_file.flush()
                journal.write(json.dumps([records, skipped]).encode() + b"\n")
                journal.flush()
                decode_buffer.add_records(records, skipped)
                progress.update(
                    decode_buffer.processed_count / source.count,
                    decode_buffer.processed_count - start,
                )
    return decode_buffer


def _replay_journal(journal_file: Path, decode_buffer: DecodeBuffer) -> int:
    """Load the complete journal lines whose pixels are on disk; return their length in bytes."""
    stored_count = decode_buffer.file.stat().st_size // math.prod(decode_buffer.image_shape)
    valid_bytes = 0
    with journal_file.open("rb") as journal:
        for line in journal:
            try:
                records, skipped = json.loads(line)
            except ValueError:
                break
            if not line.endswith(b"\n") or len(decode_buffer.records) + len(records) > stored_count:
                break
            decode_buffer.add_records(records, skipped)
            valid_bytes += len(line)
    return valid_bytes
