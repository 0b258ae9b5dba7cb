"""The next steps that a summary recommends. Their commands do not need a DVC project."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from warplab.core.confidence_intervals import PairedDifference
from warplab.core.config.extra_encoder import EXTRA_ENCODER_ROLE
from warplab.core.results import CV, DEPLOYABLE_BASELINES
from warplab.core.runs import Run
from warplab.reporting.run_groups import SeedRuns, get_model_kind
from warplab.reporting.score_text import (
    average_over_seeds,
    estimate_after_selection,
)
from warplab.reporting.table import round_to_two_digits

TARGET_MARGIN = 5  # interval half-width in points; wider ones prompt advice to label more


class NextStep(NamedTuple):
    text: str
    command: str = ""
    topic: str = ""  # a summary shows only the first step of each non-empty topic


def deduplicate_steps(steps: Sequence[NextStep]) -> list[NextStep]:
    first_steps: dict[object, NextStep] = {}
    for step in steps:
        first_steps.setdefault(step.topic or step, step)
    return list(first_steps.values())


def suggest_inference(model_reference: str, kind: str) -> NextStep:
    """Return the step that applies a model of `kind`, "classifier" or "encoder", to images."""
    model = shlex.quote(model_reference)
    if kind == "classifier":
        return NextStep("Classify images", f"warplab predict {model} IMAGES --out classes.csv")
    return NextStep("Embed images", f"warplab embed {model} IMAGES --out embeddings.parquet")


def suggest_improvements(seeds: SeedRuns, candidates: Sequence[SeedRuns]) -> Iterator[NextStep]:
    """Yield steps that may improve the model of `seeds`, which was selected from `candidates`."""
    seed_results = [run.scores for run in seeds]
    candidate_results = [[run.scores for run in model_runs] for model_runs in candidates]
    results, estimate = seed_results[0], estimate_after_selection(seed_results, candidate_results)
    if results.details.collapsed:
        yield NextStep("To avoid the collapse, pretrain again with a lower pretrain.lr.")
    if not (estimate and estimate.image_count and estimate.interval):
        yield _suggest_labeling(seeds[0], "To measure accuracy, label some images")
        return
    differences = {}
    for name in results.baselines:
        baseline = average_over_seeds(seed_results, results.split, results.probe, name)
        if baseline and (difference := estimate.compare_with(baseline)):
            differences[name] = difference
    margin = (estimate.interval[1] - estimate.interval[0]) / 2
    yield from _suggest_training_changes(seeds[0], differences, margin)
    if margin > 1.2 * TARGET_MARGIN:
        required_count = round_to_two_digits(estimate.image_count * (margin / TARGET_MARGIN) ** 2)
        yield _suggest_labeling(
            seeds[0],
            f"Label more images. ±{TARGET_MARGIN} points instead of ±{margin:.0f} needs about "
            f"{required_count:,.0f} evaluation images instead of {estimate.image_count:,}",
        )


def _suggest_training_changes(
    run: Run, differences: Mapping[str, PairedDifference], margin: float
) -> Iterator[NextStep]:
    """Yield steps from the model's `differences` to its baselines and its interval half-width."""
    results, kind = run.scores, get_model_kind(run)
    better_baselines = {name for name, difference in differences.items() if difference.high < 0}
    # With a very wide interval, a gain that is not statistically significant may still be real.
    unbeaten_baselines = better_baselines
    if margin <= 3 * TARGET_MARGIN:
        unbeaten_baselines = {name for name, gain in differences.items() if gain.low <= 0}
    if "teacher" in better_baselines and results.split != CV:  # cross-validation inflates this gap
        yield NextStep(
            "The teacher is more accurate. A larger student or more epochs may close the gap."
        )
    elif "foundation" in better_baselines:
        yield NextStep(
            "The frozen foundation model is more accurate. Try the methods frozen and adapt, which "
            "start from it."
        )
    elif "baseline" in better_baselines:
        yield NextStep(
            "The model in evaluate.baseline is more accurate. Use it instead, or start from it "
            "with pretrain.init."
        )
    elif unbeaten_baselines - set(DEPLOYABLE_BASELINES):
        yield NextStep(
            f"The {kind} is not significantly better than every baseline. Longer pretraining may "
            "help.",
            topic="pretraining",
        )
    if kind == "encoder" and set(results.baselines).isdisjoint(DEPLOYABLE_BASELINES):
        yield NextStep(
            "A pretrained foundation model may be more accurate. Try the methods frozen and adapt."
        )


def _suggest_labeling(run: Run, text: str) -> NextStep:
    lineage = run.record.lineage
    data = lineage.get_data()
    model = lineage.teacher or lineage.get_model()  # a teacher has the better features
    # An ensemble has the features of all its encoders, and may know classes that have no label.
    is_ensemble = EXTRA_ENCODER_ROLE in lineage.inputs
    model_reference = str(run.folder) if is_ensemble else model.path or model.source
    if not (data.counts.get("unlabeled") and model_reference and data.path):
        return NextStep(f"{text}.", topic="labeling")
    table_path = f"labels/after-{data.counts.get('train', 0)}.csv"
    command = ["warplab", "suggest", model_reference, "--data", data.path, "--out", table_path]
    return NextStep(text, shlex.join(command), topic="labeling")


def suggest_registration(group: Sequence[SeedRuns]) -> Iterator[NextStep]:
    runs = [run for seeds in group for run in seeds]
    kind = get_model_kind(runs[0])
    if kind == "classifier":
        references = [str(run.folder) for run in runs]
    else:
        models = [run.record.lineage.get_model() for run in runs]
        references = [model.path or model.source or "" for model in models]
    if all(references) and (data_path := runs[0].record.lineage.get_data().path):
        command = ["warplab", "register", *dict.fromkeys(references), "--data", data_path]
        text = f"Add the {kind} to the MLflow model registry"
        if len(runs) > 1:
            text = f"Add the best {kind} to the MLflow model registry"
        yield NextStep(text, shlex.join(command))


def suggest_evaluation(pretraining_run: Run) -> NextStep:
    directory = str(pretraining_run.folder)
    data_path = pretraining_run.record.lineage.get_data().path or "DATA"
    command = ["warplab", "evaluate", directory, "--data", data_path, "--out", "DIR"]
    return NextStep("Compare the encoder with its baselines", shlex.join(command))
