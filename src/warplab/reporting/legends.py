"""The notes under result tables, which explain their rows and columns."""

from collections.abc import Collection

from warplab.core.results import AT_CLASS_SHARES

RANKME_NOTE = (
    "There are no labels to evaluate on, so these are label-free metrics, not accuracies. RankMe "
    "is the effective rank of the features: a low value indicates collapse, but a high value does "
    "not imply high accuracy."
)
LATENCY_NOTE = "latency: one image in float32, on the evaluation device."
SELECTION_BIAS_NOTE = "The highest score is optimistic, because it is selected on these images."
CLASS_SHARES_NOTE = f"accuracy: {AT_CLASS_SHARES}."
BASELINE_DESCRIPTIONS = {
    "teacher": "the teacher model",
    "baseline": "the model in evaluate.baseline",
    "single_encoder": "a classifier on the first encoder alone",
    "foundation": "the frozen foundation model",
    "scratch": "trained from scratch",
    "untrained": "random weights",
    "pixels": "raw pixels as features",
}


def describe_baselines(names: Collection[str]) -> list[str]:
    """Return a sentence that defines the baselines in `names`, or [] if there are none."""
    definitions = [
        f"{name} ({description})"
        for name, description in BASELINE_DESCRIPTIONS.items()
        if name in names
    ]
    return [f"Baselines: {', '.join(definitions)}."] if definitions else []


def describe_probes(probes: Collection[str]) -> list[str]:
    """Return a sentence for each kind of column in `probes`, such as "knn" and "knn-10shot"."""
    notes = []
    if "knn" in probes:
        names = [probe for probe in probes if probe in ("knn", "linear", "mlp", "conv")]
        notes.append(f"{', '.join(names)}: classifiers trained on the frozen features.")
    if any("shot" in probe for probe in probes):
        notes.append("Nshot: trained on N labels per class.")
    if any("balanced" in probe for probe in probes):
        notes.append("balanced: mean per-class accuracy.")
    return notes
