"""Tags that set a run's color and description in the MLflow UI."""

import re

from mlflow import MlflowClient
from mlflow.entities import Run as MlflowRun

from warplab.core.hashing import hash_json
from warplab.integrations.mlflow.snapshot import Snapshot
from warplab.reporting.score_text import describe_scores

COLOR_TAG, NOTE_TAG, NOTE_DIGEST_TAG = "mlflow.runColor", "mlflow.note.content", "warplab.note"
RUN_COLORS = (
    *("#2563eb", "#ea580c", "#059669", "#db2777", "#7c3aed", "#ca8a04"),
    *("#0891b2", "#92400e", "#65a30d", "#1e293b", "#f87171", "#94a3b8"),
)


def choose_run_color(
    client: MlflowClient, experiment_id: str, pretrain_run: MlflowRun | None
) -> str:
    """Return the color of `pretrain_run`, or else the experiment's least recently used color."""
    if pretrain_run and COLOR_TAG in pretrain_run.data.tags:
        return str(pretrain_run.data.tags[COLOR_TAG])
    recent_runs = client.search_runs([experiment_id], max_results=2 * len(RUN_COLORS))
    newest_first = [run.data.tags.get(COLOR_TAG) for run in recent_runs]
    unused_colors = [color for color in RUN_COLORS if color not in newest_first]
    return unused_colors[0] if unused_colors else max(RUN_COLORS, key=newest_first.index)


def build_note_tags(
    snapshot: Snapshot, run: MlflowRun, link_text: str, linked_run: MlflowRun | None
) -> dict[str, str]:
    """Return the tags that describe `snapshot`'s scores on `run`, or {} to keep a user's note."""
    tags = run.data.tags
    if NOTE_TAG in tags and hash_json(tags[NOTE_TAG]) != tags.get(NOTE_DIGEST_TAG):
        return {}
    lines = [_escape_markdown(line) for line in describe_scores([snapshot.scores])]
    if linked_run:
        info = linked_run.info
        lines.append(f"[{link_text}](#/experiments/{info.experiment_id}/runs/{info.run_id})")
    text = "\n".join(f"- {line}" for line in lines)
    return {NOTE_TAG: text, NOTE_DIGEST_TAG: hash_json(text)}


def _escape_markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]])", r"\\\1", text).replace("<", "&lt;")
