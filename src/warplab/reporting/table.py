"""A result table, rendered by both the text report and the HTML report."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from warplab.core.results import MISSING


@dataclass(frozen=True)
class Table:
    title: str
    note: str
    columns: Sequence[str]
    rows: Sequence[Sequence[Any]]
    name_column_count: int = 1  # leading columns that contain names instead of numbers
    baseline_count: int = 0  # number of trailing rows that are baselines
    warnings: Sequence[str] = ()
    conclusion: Sequence[str] = ()  # the conclusion of a grid or a study: a heading, then sentences

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        """Return the table for an entry of tables.json."""
        return cls(
            stored["title"],
            stored.get("note", ""),
            stored["columns"],
            stored["rows"],
            name_column_count=stored.get("labels", 1),
            baseline_count=stored.get("controls", 0),
            warnings=stored.get("flags", ()),
            conclusion=stored.get("answer", ()),
        )

    def to_dict(self) -> dict[str, Any]:
        """Return the table as an entry of tables.json."""
        return {
            "title": self.title,
            "note": self.note,
            "columns": self.columns,
            "rows": self.cells,
            "labels": self.name_column_count,
            "controls": self.baseline_count,
            "flags": self.warnings,
            "answer": self.conclusion,
        }

    @property
    def cells(self) -> list[list[str]]:
        return [[MISSING if cell is None else str(cell) for cell in row] for row in self.rows]

    @property
    def first_baseline_index(self) -> int:
        """The index of the first baseline row, or the number of rows if there is none."""
        return len(self.rows) - self.baseline_count


def format_duration(seconds: float | None) -> str:
    if seconds is None:
        return MISSING
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def round_to_two_digits(value: float) -> float:
    """Round `value` to two significant digits."""
    return float(f"{value:.2g}")
