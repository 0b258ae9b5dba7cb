"""The provenance of labeled images, from selection files and the previous dataset."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from warplab.data.duplicates import IDENTITY, ImageIdentifiers, is_reserved
from warplab.data.prepare.matching import ImageMatches
from warplab.data.prepare.previous import PreviousDataset
from warplab.data.readers.labels import normalize_path
from warplab.data.selection import Selection, get_selection_file


class LabelRow(NamedTuple):
    """A table's row, joined to the image that its path names now."""

    location: str
    table: Path | None  # None for the source's own tables
    image_index: int
    label: str
    image_changed: bool = False  # the user states that the label is for the current image


class SelectionHistory:
    """The entries of all selection files, matched to the current images."""

    def __init__(
        self, selections: Sequence[Selection], images: ImageIdentifiers, paths: list[str], name: str
    ) -> None:
        self._entries_by_file: dict[Path, dict[str, int]] = {}
        self._contents_by_path = defaultdict[str, set[int]](set)
        recorded = np.concatenate(
            [np.empty(0, IDENTITY), *(selection.identities for selection in selections)]
        )
        recorded_paths = [
            normalize_path(path) for selection in selections for path in selection.paths
        ]
        self.matches = ImageMatches(recorded, recorded_paths, images, paths)
        self.positions = {content: i for i, content in enumerate(recorded["content"].tolist())}
        self.active_contents = set(recorded["content"][recorded["chosen"]].tolist())
        self.has_missing_active_image = False
        for selection in selections:
            contents = selection.identities["content"].tolist()
            entries = list(zip(map(normalize_path, selection.paths), contents, strict=True))
            self._entries_by_file[selection.file] = dict(entries)
            missing = {
                content for content in contents if self.matches.get_current_index(content) is None
            }
            # A directory may also hold the selection files of unrelated datasets.
            if selection.dataset_name == name or missing != set(contents):
                self.has_missing_active_image |= not missing.isdisjoint(self.active_contents)
                for path, content in entries:
                    self._contents_by_path[path].add(content)

    def has_selection_file(self, table: Path) -> bool:
        return get_selection_file(table) in self._entries_by_file

    def get_suggested_contents(self, table: Path, path: str) -> set[int]:
        """Return the images that were suggested as `path`; the table's own entry has priority."""
        entries = self._entries_by_file.get(get_selection_file(table), {})
        return {entries[path]} if path in entries else self._contents_by_path.get(path, set())


class DatasetHistory:
    """The previous dataset's entries, matched to the current images."""

    def __init__(
        self, previous: PreviousDataset, images: ImageIdentifiers, paths: list[str]
    ) -> None:
        previous_paths = list(map(normalize_path, previous.paths))
        contents = previous.identities["content"].tolist()
        self.matches = ImageMatches(previous.identities, previous_paths, images, paths)
        self.labeled_entries: dict[str, tuple[int, str]] = {}  # path -> content hash and label
        self._labels = defaultdict[int, set[str]](set)
        self._resaved_random = set(previous.resaved_random)
        self._active_contents: set[int] = set()
        self.missing_active_labels: set[str] = set()
        flags = previous.identities["chosen"].tolist()
        for path, content, label, is_active in zip(
            previous_paths, contents, previous.labels, flags, strict=True
        ):
            if label is not None:
                self.labeled_entries[path] = content, label
                self._labels[content].add(label)
                if is_active:
                    self._active_contents.add(content)
                if is_active and self.matches and self.matches.get_current_index(content) is None:
                    self.missing_active_labels.add(label)

    def get_labels(self, index: int) -> set[str]:
        """Return the labels that the current image `index` had, under any path."""
        originals = self.matches.get_originals(index)
        return {label for content in originals for label in self._labels.get(content, ())}

    def was_random(self, index: int) -> bool:
        """Return whether image `index` was in the random sample, or eligible if unlabeled."""
        originals = self.matches.get_originals(index)
        return originals.isdisjoint(self._active_contents) and all(
            is_reserved(content) or content in self._resaved_random for content in originals
        )


def find_random_rows(
    rows: Sequence[LabelRow],
    images: ImageIdentifiers,
    selections: SelectionHistory,
    previous: DatasetHistory,
) -> set[int]:
    """Return the image indices of those `rows` of one table that are in the random sample.

    The earliest record of an image takes precedence, because re-encoding changes its content hash.
    An image without a record may be an unrecognizable version of a missing, actively selected
    image.
    """
    table = rows[0].table
    has_suggested_rows = (
        (table is not None and selections.has_selection_file(table))
        or not selections.matches
        or any(selections.matches.get_originals(row.image_index) for row in rows)
    )
    may_hide_active_image = has_suggested_rows and selections.has_missing_active_image

    def is_random(row: LabelRow) -> bool:
        index = row.image_index
        if suggested := selections.matches.get_originals(index):
            return suggested.isdisjoint(selections.active_contents)
        if previous.get_labels(index):
            return previous.was_random(index)
        if row.image_changed or may_hide_active_image:
            return False
        if previous.matches.get_originals(index):
            return previous.was_random(index)
        is_eligible = bool(is_reserved(int(images["content"][index])))
        return is_eligible and row.label not in previous.missing_active_labels

    return {row.image_index for row in rows if is_random(row)}
