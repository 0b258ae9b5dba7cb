"""Group scored runs into comparable models and their seeds, and name those models."""

from collections.abc import Sequence

from warplab.core.hashing import hash_json
from warplab.core.runs import Run

SCORING_COMMANDS = ("evaluate", "transfer")

SeedRuns = list[Run]  # runs that differ only in their seed


def group_comparable_runs(runs: Sequence[Run]) -> list[list[SeedRuns]]:
    """Return the evaluate and transfer runs, indexed as [group][model][seed].

    The runs of a group share the dataset, the evaluation protocol and the evaluation images.
    """
    groups: dict[str, dict[str, dict[object, Run]]] = {}
    for run in runs:
        record, scores = run.record, run.scores
        if record.command not in SCORING_COMMANDS or not scores.values:
            continue
        lineage = record.lineage
        settings = {key: value for key, value in record.config.items() if key != "seed"}
        protocol = settings if record.command == "evaluate" else None
        group_key = hash_json([lineage.get_data().hash, protocol, scores.evaluation_set_id])
        input_hashes = [model and model.hash for model in (lineage.teacher, lineage.foundation)]
        model_key = hash_json([settings, scores.details.recipe or record.id, input_hashes])
        seed_key = lineage.get_model().hash, record.config["seed"]
        groups.setdefault(group_key, {}).setdefault(model_key, {})[seed_key] = run
    return [[list(seeds.values()) for seeds in group.values()] for group in groups.values()]


def get_model_kind(run: Run) -> str:
    return "classifier" if run.record.command == "transfer" else "encoder"


def get_model_name(run: Run) -> str:
    """Return the name of the run that trained the model of `run`, without the dataset's name."""
    lineage = run.record.lineage
    name = run.record.name
    if run.record.command == "evaluate":
        name = lineage.get_model().name
    elif run.record.command == "transfer":
        name = name.removeprefix("classifier-")
    return name.removesuffix(f"-{lineage.get_data().name}")


def get_unique_model_name(run: Run, group: Sequence[SeedRuns]) -> str:
    """Return the model name of `run`, with its directory if another model in `group` shares it."""
    name = get_model_name(run)
    is_shared = sum(get_model_name(seeds[0]) == name for seeds in group) > 1
    return f"{name} ({run.folder})" if is_shared else name


def get_foundation_name(run: Run) -> str:
    """Return the name of the foundation model that is a baseline of `run`, or an empty string."""
    foundation = run.record.lineage.foundation
    return shorten_architecture_name(foundation.name) if foundation else ""


def shorten_architecture_name(name: str) -> str:
    """Strip timm's prefix and pretrained tag, which would make a table too wide."""
    return name.rpartition("/")[2].partition(".")[0]
