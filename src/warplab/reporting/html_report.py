"""The report as one self-contained HTML page without scripts."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from warplab.core import VERSION
from warplab.core.runs import Run
from warplab.reporting.components import Panel, render_template
from warplab.reporting.panels import build_panels
from warplab.reporting.recommendations import Champion, RegistryStatus, build_recommendations
from warplab.reporting.result_tables import build_headline_tables, build_run_tables
from warplab.reporting.run_groups import SCORING_COMMANDS, get_model_name
from warplab.reporting.table import Table, format_duration

COMPARED_COMMANDS = (*SCORING_COMMANDS, "pretrain")  # the commands covered by the headline tables
MAX_SECTIONS = 8  # limit on their sections, each of which takes 0.5 s to render


@dataclass(frozen=True)
class ReportSection:
    name: str  # shown in the navigation bar
    title: str
    parts: list[Panel | Table]
    lineages: list[dict[str, Any]]


def render_report(runs: Sequence[Run], registry: RegistryStatus | None) -> bytes:
    """Return the HTML report of `runs`, which must all be finished."""
    groups_by_id = {run.record.id: [run] for run in runs}
    for run in runs:  # group each evaluation with the run that produced its model
        model_id = run.record.lineage.model_run_id
        if run.record.command == "evaluate" and model_id in groups_by_id:
            groups_by_id[model_id] += groups_by_id.pop(run.record.id)
    compared_runs = [run for run in runs if run.record.command in COMPARED_COMMANDS]
    # Classifiers come first: their errors matter more than an encoder's training curves.
    groups = sorted(groups_by_id.values(), key=lambda group: group[0].record.command != "transfer")
    shown_groups = _select_shown_groups(groups, registry.champions if registry else ())
    return render_template(
        "page.html",
        title=", ".join(dict.fromkeys(run.record.lineage.get_data().name for run in runs)),
        recommendations=build_recommendations(runs, registry),
        headline_tables=build_headline_tables(compared_runs),
        sections=[_build_section(group) for group in shown_groups],
        omitted_count=len(groups) - len(shown_groups),
        run_count=len(runs),
        ended=_format_timestamp(_get_latest_end_time(runs)),
        version=VERSION,
    )


def _select_shown_groups(groups: list[list[Run]], champions: Sequence[Champion]) -> list[list[Run]]:
    """Return the run groups that get a section, in their original order.

    Champions take priority, then the newest runs. Scores do not affect the selection.
    """
    champion_hashes = {champion.weights_hash for champion in champions}

    def get_priority(index: int) -> tuple[bool, float]:
        runs = groups[index]
        return runs[0].weights_hash in champion_hashes, _get_latest_end_time(runs)

    compared_indices = [
        index for index, runs in enumerate(groups) if runs[0].record.command in COMPARED_COMMANDS
    ]
    dropped_indices = set(sorted(compared_indices, key=get_priority)[:-MAX_SECTIONS])
    return [runs for index, runs in enumerate(groups) if index not in dropped_indices]


def _build_section(runs: Sequence[Run]) -> ReportSection:
    record = runs[0].record
    name = {"transfer": "classifier"}.get(record.command, record.command)
    if name == "pretrain":
        name = get_model_name(runs[0])
    elif name in ("ablate", "reproduce", "tune"):
        name = runs[0].folder.name
    tables = [table for run in runs for table in build_run_tables(run)]
    panels = [part for run in runs for part in build_panels(run)]
    return ReportSection(
        name, record.name, [*tables, *panels], [_describe_lineage(run) for run in runs]
    )


def _get_latest_end_time(runs: Sequence[Run]) -> float:
    return max(run.record.end_time or run.record.start_time for run in runs)


def _format_timestamp(timestamp: float) -> str:
    return f"{datetime.fromtimestamp(timestamp, UTC):%Y-%m-%d %H:%M} UTC"


def _describe_lineage(run: Run) -> dict[str, Any]:
    record, lineage = run.record, run.record.lineage
    commit = lineage.git.commit
    if commit and lineage.git.dirty:
        commit += ", with uncommitted changes"
    counts = lineage.get_data().counts
    entries = {
        "directory": str(run.folder),
        "run id": record.id,
        "started": _format_timestamp(record.start_time),
        "duration": format_duration(_get_latest_end_time([run]) - record.start_time),
        **{role: f"{source.name}, hash {source.hash}" for role, source in lineage.inputs.items()},
        "images": ", ".join(f"{count:,} {split}" for split, count in counts.items() if count),
        "git commit": commit,
        "code hash": lineage.code_hash,
        "container": lineage.container,
        "device": record.device,
        "versions": ", ".join(f"{name} {version}" for name, version in lineage.versions.items()),
        "settings": json.dumps(record.config, ensure_ascii=False),
        "resolved settings": record.resolved_settings and json.dumps(record.resolved_settings),
    }
    return {
        "command": record.command,
        "entries": {name: value for name, value in entries.items() if value},
    }
