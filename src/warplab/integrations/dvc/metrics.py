"""Build the metrics file that `dvc metrics` shows."""

from collections.abc import Sequence
from typing import Any

from warplab.core.hashing import hash_json
from warplab.core.results import EvaluationResults
from warplab.core.runs import Run

EVALUATION_SET_ID_LENGTH = 8


def build_metrics(runs: Sequence[Run]) -> dict[str, Any]:
    """Return the content of reports/metrics.json.

    DVC subtracts any two numbers with the same key, so every key starts with the ID of the
    evaluation set. Scores are rounded, so that a diff shows no false digits.

    Returns:
        Nested dictionaries with the keys `images-ID.MODEL.SPLIT.PROBE` for a model, beside its
        image count and interval, and `images-ID.MODEL.BASELINE.SPLIT.PROBE` for its baselines.
    """
    metrics: dict[str, Any] = {}
    for run in runs:
        if run.record.command == "pretrain":
            continue
        scores = run.scores
        for split, probe, baseline, score in scores.iter_headlines():
            set_id = _get_evaluation_set_id(run, scores, split)
            set_metrics = metrics.setdefault(f"images-{set_id}", {})
            model_metrics = set_metrics.setdefault(run.folder.name, {})
            if baseline:
                model_metrics = model_metrics.setdefault(baseline, {})
            split_metrics = model_metrics.setdefault(split, {})
            split_metrics[probe] = float(score.value_text)
            if not baseline and score.interval:
                split_metrics |= {
                    "images": score.image_count,
                    f"{probe}_interval": score.interval_text,
                }
    return metrics


def _get_evaluation_set_id(run: Run, scores: EvaluationResults, split: str) -> str:
    """Return a short hash of the images and labels on which `run` was scored in `split`."""
    set_hash = scores.details.split_hashes.get(split)
    if not set_hash:  # unsupervised metrics record no hash; use the dataset and its subset
        set_hash = hash_json([run.record.lineage.get_data().hash, run.record.config.get("subset")])
    return set_hash[:EVALUATION_SET_ID_LENGTH]
