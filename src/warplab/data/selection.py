"""The sidecar file of a `suggest` table: each row's image identity and how it was sampled.

It is separate from the table, so that scripts and spreadsheets can rewrite, sort and join tables.
"""

from base64 import b64decode, b64encode
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from warplab.core.atomic_io import FORMAT_VERSION, read_json, serialize_json
from warplab.core.errors import WarplabError
from warplab.data.duplicates import IDENTITY, ImageIdentifiers

SELECTION_SUFFIX = ".selection.json"


@dataclass(frozen=True)
class Selection:
    """Suggested images in table order. `identities["chosen"]` is false for the random sample."""

    file: Path
    dataset_name: str
    paths: list[str]
    identities: ImageIdentifiers

    @classmethod
    def read(cls, file: Path) -> Self:
        stored = read_json(file)
        try:
            entries = stored["images"]
            identities = np.zeros(len(entries), IDENTITY)
            for identity, entry in zip(identities, entries, strict=True):
                identity["content"] = int(entry["content"], 16)
                identity["chosen"] = entry["random"] is not True
                identity["fingerprint"] = np.frombuffer(b64decode(entry["fingerprint"]), "<f2")
            return cls(
                file, stored["dataset"], [str(entry["path"]) for entry in entries], identities
            )
        except (KeyError, TypeError, ValueError, OverflowError) as error:
            raise WarplabError(f"{file} is corrupt ({error!r}); restore it.") from None

    def merge_earlier(self, earlier: "Selection") -> "Selection":
        """Keep the entries of an overwritten table, whose rows may have been copied to another."""
        keys = set(self._get_keys())
        kept_indices = [index for index, key in enumerate(earlier._get_keys()) if key not in keys]
        paths = [*(earlier.paths[index] for index in kept_indices), *self.paths]
        identities = np.concatenate([earlier.identities[kept_indices], self.identities])
        return Selection(self.file, self.dataset_name, paths, identities)

    def to_bytes(self) -> bytes:
        entries = [
            {
                "path": path,
                "random": not identity["chosen"],
                "content": f"{identity['content']:016x}",
                "fingerprint": b64encode(identity["fingerprint"].tobytes()).decode(),
            }
            for path, identity in zip(self.paths, self.identities, strict=True)
        ]
        return serialize_json(
            {"format_version": FORMAT_VERSION, "dataset": self.dataset_name, "images": entries}
        )

    def _get_keys(self) -> list[tuple[str, tuple[int, bool]]]:
        return list(zip(self.paths, self.identities[["content", "chosen"]].tolist(), strict=True))


def get_selection_file(table: Path) -> Path:
    return table.with_suffix(SELECTION_SUFFIX)


def find_selection_files(tables: Sequence[Path]) -> list[Path]:
    """Return all selection files in the directories of `tables`, which may have been renamed."""
    directories = dict.fromkeys(table.parent for table in tables)
    return [
        file
        for directory in directories
        for file in sorted(directory.glob(f"[!.]*{SELECTION_SUFFIX}"))
    ]
