"""The ablation of Rotation Feature Decoupling: its components added one by one, against RotNet."""

from collections.abc import Sequence
from statistics import fmean, stdev

from warplab.core.config.schema import Config
from warplab.core.results import EvaluationResults
from warplab.core.runs import Run
from warplab.data.dataset import Dataset
from warplab.experiments.ablation import Variants
from warplab.experiments.aggregation import RunsByVariant
from warplab.reporting.score_text import average_over_seeds
from warplab.reporting.table import Table

NAME, BASELINE = "decoupling", "rotnet"
JOINT_SETTINGS = {"split": False, "lambda_r": 0.0, "pu": False}
ABLATION_STEPS = {
    "rotation alone": JOINT_SETTINGS | {"lambda_n": 0.0},
    "instance alone": JOINT_SETTINGS | {"lambda_c": 0.0},
    "both": JOINT_SETTINGS,
    "with the split and Lr": {"split": True, "pu": False},
    "with PU weights": {"split": True, "pu": True},
}
VARIANTS: Variants = {BASELINE: {"pretrain.method": BASELINE}} | {
    name: {"pretrain.method": "decoupling", "methods.decoupling": overrides}
    for name, overrides in ABLATION_STEPS.items()
}


def build_ablation_table(runs_by_variant: RunsByVariant, config: Config, data: Dataset) -> Table:
    results_by_variant = {
        name: [run.scores for run in runs] for name, runs in runs_by_variant.items()
    }
    baseline, rows = average_over_seeds(results_by_variant[BASELINE], "test", "linear"), []
    for name, runs in runs_by_variant.items():
        score = average_over_seeds(results_by_variant[name], "test", "linear")
        gain = score.compare_with(baseline) if score and baseline and name != BASELINE else ""
        linear, knn = (
            _format_accuracy(results_by_variant[name], probe) for probe in ("linear", "knn")
        )
        rows.append(
            [
                name,
                linear,
                gain,
                knn,
                *(_format_rotation_accuracy(runs, half) for half in ("f1", "f2")),
            ]
        )
    first_results = next(results for results in results_by_variant.values() if results)
    for name in ("untrained", "pixels"):
        rows.append(
            [
                name,
                _format_accuracy(first_results, "linear", name),
                "",
                _format_accuracy(first_results, "knn", name),
                "",
                "",
            ]
        )
    seeds = list(config.ablate.seeds)
    deviation_note = f"± is the standard deviation over ablate.seeds, {seeds}"
    return Table(
        f"Rotation Feature Decoupling, {data.info.name}: accuracy in % on test images",
        f"Measured at the output layer. {deviation_note if len(seeds) > 1 else 'From one seed'}. "
        "Gains are paired, with their 95% confidence interval. The last two columns give the "
        "accuracy of a linear probe that predicts the rotation from one half of the feature; 25 is "
        "chance. The rows below rotnet share the views and hidden layers of methods.decoupling.",
        ["model", "linear", "over rotnet", "knn", "rotation from f1", "from f2"],
        rows,
        baseline_count=2,
    )


def _format_accuracy(
    seed_results: Sequence[EvaluationResults], probe: str, baseline: str | None = None
) -> str:
    if not (score := average_over_seeds(seed_results, "test", probe, baseline)):
        return "failed"
    if score.seed_values:
        return f"{score.value:.1f} ± {stdev(score.seed_values):.1f}"
    return f"{score.value:.1f}"


def _format_rotation_accuracy(runs: Sequence[Run], half: str) -> str:
    accuracies = [probe[half] for run in runs if (probe := run.details.rotation_probe)]
    return f"{fmean(accuracies):.0f}" if accuracies else ""
