"""The recommendations and the result tables as plain text."""

import textwrap
from collections.abc import Sequence

from warplab.core.runs import Run
from warplab.reporting.recommendations import Recommendation, RegistryStatus, build_recommendations
from warplab.reporting.result_tables import build_headline_tables, build_run_tables
from warplab.reporting.run_groups import SCORING_COMMANDS
from warplab.reporting.score_text import BASELINE_NAMES
from warplab.reporting.table import Table

LINE_WIDTH = 100
BRIEF_STEP_COUNT = 2


def format_summary(runs: Sequence[Run], registry: RegistryStatus | None = None) -> str:
    """Return the full tables of one run, or the comparison of several."""
    tables = build_headline_tables(runs)
    if len(runs) == 1 and runs[0].record.command in SCORING_COMMANDS:
        tables += build_run_tables(runs[0])
    recommendations = build_recommendations(runs, registry)
    # If there are only next steps and no summary, they follow the tables.
    leading, trailing = (
        (recommendations, [])
        if any(recommendation.lines for recommendation in recommendations)
        else ([], recommendations)
    )
    return "\n\n".join(
        [
            *map(_format_recommendation, leading),
            *map(_format_table, tables),
            *map(_format_recommendation, trailing),
        ]
    )


def format_brief_summary(runs: Sequence[Run], registry: RegistryStatus | None = None) -> str:
    """Return the result and the first next steps: those of the classifier, if `runs` has one."""
    if classifier_runs := [run for run in runs if run.record.command == "transfer"]:
        runs = classifier_runs
        if registry:
            champions = [champion for champion in registry.champions if champion.is_classifier]
            registry = registry._replace(champions=champions)
    brief_recommendations = [
        Recommendation(
            recommendation.title,
            [text for text in recommendation.lines if BASELINE_NAMES["pixels"] not in text],
            recommendation.steps[:BRIEF_STEP_COUNT],
        )
        for recommendation in build_recommendations(runs, registry)
    ]
    return "\n".join(map(_format_recommendation, brief_recommendations))


def wrap_text(text: str, first: str = "  ", rest: str = "    ") -> list[str]:
    """Wrap `text` without splitting URLs or config keys. `first` and `rest` are indents."""
    return textwrap.wrap(
        text,
        LINE_WIDTH,
        initial_indent=first,
        subsequent_indent=rest,
        break_long_words=False,
        break_on_hyphens=False,
    )


def _format_recommendation(recommendation: Recommendation) -> str:
    lines = [
        recommendation.title,
        *(line for text in recommendation.lines for line in wrap_text(text)),
    ]
    for step in recommendation.steps:
        if step.command:
            lines += [*wrap_text(f"{step.text}:", rest="  "), f"    {step.command}"]
        else:
            lines += wrap_text(step.text)
    return "\n".join(lines)


def _format_table(table: Table) -> str:
    grid = [list(table.columns), *table.cells]
    widths = [max(map(len, column)) for column in zip(*grid, strict=True)]
    header, *rows = (
        "  ".join(
            cell.ljust(width) if index < table.name_column_count else cell.rjust(width)
            for index, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in grid
    )
    separator = "-" * (sum(widths) + 2 * len(widths) - 2)
    if table.baseline_count:
        rows.insert(table.first_baseline_index, separator)
    body = [header, separator, *rows] if rows else []
    warnings = [line for warning in table.warnings for line in wrap_text(warning, "(!) ")]
    return "\n".join([table.title, *body, *warnings, *wrap_text(table.note, "", "")])
