"""Paths of the pipelines' inputs and outputs, relative to the project root."""

from pathlib import PurePath, PurePosixPath

DATA, RUNS, REPORTS = (
    PurePosixPath("data/prepared"),
    PurePosixPath("runs"),
    PurePosixPath("reports"),
)
PRETRAIN, EVALUATE, TRANSFER = RUNS / "pretrain", RUNS / "evaluate", RUNS / "transfer"
CHOSEN = RUNS / "chosen.json"
REPORT, SUMMARY = REPORTS / "report.html", REPORTS / "summary.txt"
METRICS, CURVES = REPORTS / "metrics.json", REPORTS / "curves"
REGISTRATION, TUNING_REGISTRATION = REPORTS / "registry.json", REPORTS / "tuning-registry.json"
# The output files that a public command writes. `warplab stage` writes the others itself.
COMMAND_BY_FILE: dict[PurePath, str] = {
    REGISTRATION: "register",
    TUNING_REGISTRATION: "register",
    REPORT: "report",
    **{REPORTS / f"{pipeline}.html": "report" for pipeline in ("ablation", "paper", "tuning")},
}

INPUTS = RUNS / ".inputs"
CHECKED, IMAGES = INPUTS / "checked", INPUTS / "images"
IMAGE_SET = INPUTS / "image-set.json"  # changes with the prepared images, but not their labels
# One marker file per method, which changes with its run. A stage can depend on a directory of
# markers, but not on the run directories, which can also contain user files.
PRETRAINED, EVALUATED = INPUTS / "pretrained", INPUTS / "evaluated"

# The output directories of the optional pipelines, by "pipeline/stage".
RESULTS = {
    "ablation/ablate": RUNS / "ablation",
    "paper/reproduce": RUNS / "paper",
    "tuning/tune": RUNS / "tuning/study",
    "tuning/pretrain": RUNS / "tuning/pretrain",
    "tuning/evaluate": RUNS / "tuning/evaluate",
}


def get_inputs_path(stage: str) -> PurePosixPath:
    """Return the file that changes with the inputs of `stage` that DVC cannot track directly."""
    return INPUTS / f"{stage}.json"


def get_marker_path(result: str) -> PurePosixPath:
    """Return the marker file that changes with `result`, a key of RESULTS."""
    return INPUTS / f"{result.replace('/', '-')}.json"
