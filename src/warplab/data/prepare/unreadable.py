"""Stop `prepare` when skipping unreadable images would remove a class or too many images."""

from collections import defaultdict
from collections.abc import Sequence

from warplab.core.errors import WarplabError
from warplab.data.prepare.decode_buffer import DecodeBuffer, ImageRecord, SkippedImage
from warplab.data.prepare.label_merge import MAX_LISTED_ITEMS
from warplab.data.prepare.splits import HELD_OUT
from warplab.data.readers.labels import LabelTableRow, normalize_path


def check_unreadable_classes(
    decode_buffer: DecodeBuffer, label_rows: Sequence[LabelTableRow]
) -> None:
    """Raise if all labeled images of a class, or all of its training images, are unreadable."""
    if not (decode_buffer.skipped and decode_buffer.records):
        return
    images: list[ImageRecord | SkippedImage] = [*decode_buffer.records, *decode_buffer.skipped]
    paths = {normalize_path(image.path) for image in images}
    rows = {
        next((path for path in row.paths if path in paths), None): row
        for row in label_rows
        if row.label
    }
    source_labels = {image.label for image in images} - {None}
    # A single directory such as `images/` is not a class, unless a table uses its name.
    ignored_labels = (
        source_labels - {row.label for row in label_rows} if len(source_labels) == 1 else ()
    )
    readable, unreadable = set(), defaultdict[tuple[str, bool], list[SkippedImage]](list)
    for image in images:
        row = rows.get(normalize_path(image.path))
        label, split = (row.label, row.split or image.split) if row else (image.label, image.split)
        if label is None or label in ignored_labels:
            continue
        if isinstance(image, ImageRecord):
            readable |= {(label, split in HELD_OUT), (label, True)}
        else:
            unreadable[label, split in HELD_OUT].append(image)
    lost = {key[0]: skipped[0] for key, skipped in unreadable.items() if key not in readable}
    if lost:
        examples = "; ".join(
            f"{label!r}, such as {lost[label].path} ({lost[label].reason})"
            for label in sorted(lost)[:MAX_LISTED_ITEMS]
        )
        raise WarplabError(
            f"Classes with unreadable images and no readable training image: {len(lost):,}: "
            f"{examples}. Repair the files, or remove them and their rows to drop the class."
        )


def check_unreadable_fraction(decode_buffer: DecodeBuffer, max_fraction: float) -> None:
    """Raise if over `max_fraction` of the images are unreadable; one is allowed unless it is 0."""
    max_count = max(max_fraction * decode_buffer.processed_count, 1 if max_fraction else 0)
    if not decode_buffer.records or len(decode_buffer.skipped) > max_count:
        first = decode_buffer.skipped[0]
        raise WarplabError(
            f"{len(decode_buffer.skipped):,} of {decode_buffer.processed_count:,} images "
            f"cannot be read, such as {first.path} ({first.reason}); repair or remove them"
            + (", or raise data.max_unreadable." if decode_buffer.records else ".")
        )
