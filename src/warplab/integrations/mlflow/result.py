"""The result of `register`, formatted for the terminal or as JSON. Does not import MLflow."""

import shlex
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from warplab.core.atomic_io import FORMAT_VERSION, serialize_json
from warplab.core.output_file import OutputFile
from warplab.core.results import describe_split
from warplab.reporting.text_report import wrap_text


@dataclass(frozen=True)
class Registration:
    """The result of registering one run."""

    run: str
    name: str
    version: int
    measure: str
    score: float | None  # in %; None if there is no score on held-out data
    collapsed: bool
    champion: int | None  # the version that has the champion alias now
    held_back: bool  # beats the champion, but was not promoted because that was set manually
    split: str  # the evaluation split: val or cv
    images: int | None
    interval: list[float] | None
    shown: str  # the formatted score, or the reason that there is none
    reason: str  # why the champion was selected
    warning: str  # how the champion's labels are out of date, and why it was not replaced

    @property
    def uri(self) -> str:
        return f"models:/{self.name}/{self.version}"


def format_registrations(results: Sequence[Registration], data: Path) -> str:
    """Return text that states each champion and why it was selected, then each version's score."""
    lines = []
    for name, result in {result.name: result for result in results}.items():
        champion = f"version {result.champion}" if result.champion else "not set"
        lines.append(f"models:/{name}@champion is {champion}.")
        lines += wrap_text(result.reason, rest="  ") + wrap_text(result.warning, rest="  ")
    lines += [*_describe_held_back(results, data), ""]
    for result in results:
        score = f"{result.measure} {result.shown} {describe_split(result.split, result.images)}"
        lines.append(
            f"{result.uri}  {result.run}  {score if result.images else f'no score: {result.shown}'}"
        )
    if any(result.images for result in results):
        lines.append("The intervals are corrected for all model selection on these images.")
    return "\n".join(lines)


def format_registration_warnings(results: Sequence[Registration], data: Path) -> str:
    """Return the part of `format_registrations` that calls for the user's action."""
    lines = []
    for name, warning in {result.name: result.warning for result in results}.items():
        lines += wrap_text(f"models:/{name}@champion: {warning}", "", "  ") if warning else []
    return "\n".join([*lines, *_describe_held_back(results, data)])


def _describe_held_back(results: Sequence[Registration], data: Path) -> Iterator[str]:
    for result in results:
        if result.held_back:
            command = ["warplab", "register", result.uri, "--data", str(data), "--promote"]
            yield f"{result.uri} scores higher. To promote it: {shlex.join(command)}"


def serialize_registrations(results: Sequence[Registration]) -> bytes:
    return serialize_json({"format_version": FORMAT_VERSION, "models": list(map(asdict, results))})


def open_registration_file(path: Path, force: bool, inputs: Iterable[Path] = ()) -> OutputFile:
    """Return the output file for the results. Raise WarplabError if it may not be overwritten."""
    output = OutputFile(path, "register", force)
    output.check(inputs)
    return output
