"""Run the GPU checks and benchmarks on a host without MLflow, DVC, Optuna or network access.

    python benchmarks/gpu.py check|speed|recipe|adapt|paper DATA --out DIR

DATA is a prepared CIFAR-10. Each part writes a run directory in DIR that `warplab report` reads.
`paper` stops after --minutes; run it again to continue. Without a network, give `adapt` a file of
DINOv2's weights: --set pretrain.foundation=FILE.
"""

import argparse
import signal
from dataclasses import replace
from pathlib import Path
from statistics import mean

import cuda_check
import speed
import torch

import warplab
from warplab.core.config.loading import apply_overrides, load_config
from warplab.core.execution import JobRequest, run_cached_job
from warplab.data.dataset import Dataset
from warplab.experiments import reproduction as tables
from warplab.experiments.jobs.transfer import transfer
from warplab.models.resolver import ModelResolver
from warplab.reporting.text_report import format_summary

DRAW_COUNT = 5


def check_cuda(options):
    results = cuda_check.run_checks(Dataset.open(options.data))
    columns = {"cuda_vs_cpu": "CUDA against CPU", "graph_vs_eager": "graph against eager"}
    rows = [
        [name, *(f"{result[key]:.1e}" if key in result else "" for key in columns)]
        for name, result in results.items()
    ]
    return results, ["task", *columns.values()], rows


def measure_speed(options):
    results = speed.compare_with_baselines(options.data, ["wrn-40-2"], seconds=2)
    rows = [
        [
            name,
            *(str(result[side]["rate"]) for side in ("warplab", "baseline")),
            str(result["ratio"]),
        ]
        for name, result in results.items()
    ]
    return results, ["case", "warplab, images/s", "baseline, images/s", "ratio"], rows


def measure_adapt_accuracy(options):
    """Measure test accuracy with all labels, and with 4 per class and no validation labels."""
    overrides = {"tracking": False, "transfer.control": False, "transfer.labels_per_class": 4}
    base_config = apply_overrides(load_config(options.set), overrides)
    data, results = Dataset.open(options.data), {}
    data_without_val = replace(data, val=data.val.select(slice(0)))
    for name, method, image_count in (
        ("frozen", "frozen", "auto"),
        ("adapt", "adapt", "auto"),
        ("adapt-all", "adapt", len(data.pretraining)),
    ):
        config = apply_overrides(
            base_config, {"pretrain.method": method, "methods.adapt.images": image_count}
        )
        output_directory = options.out / "encoders" / name
        run = warplab.pretrain(options.data, output_directory / "pretrain", config)
        scores = warplab.evaluate(
            run.folder, options.data, output_directory / "evaluate", config
        ).scores
        accuracies = {probe: scores.get("test", probe).value for probe in ("knn", "linear")}
        draw_configs = (apply_overrides(config, {"seed": seed}) for seed in range(DRAW_COUNT))
        accuracies["4 labels per class"] = mean(
            transfer(
                draw_config,
                ModelResolver()(run.folder),
                data_without_val,
                output_directory / "transfer",
            )
            .scores.get_headline()
            .value
            for draw_config in draw_configs
        )
        results[name] = accuracies | {"seconds": run.pretraining_metrics.seconds}
        print(name, results[name], flush=True)
    rows = [
        [name, *(f"{value:.1f}" for value in result.values())] for name, result in results.items()
    ]
    return results, ["encoder", *results["frozen"]], rows


def run_gpu_recipe(options):
    config = load_config(["tracking=false", "pretrain.foundation=null", *options.set], "gpu")
    run = warplab.pretrain(options.data, options.out / "recipe" / "pretrain", config)
    return warplab.evaluate(run.folder, options.data, options.out / "recipe" / "evaluate", config)


def reproduce_paper(options):
    config = load_config(options.set, "paper")
    cells = [cell for table in tables.TITLES for cell in tables.list_paper_cells(config, table)]
    requested_prefixes = tuple(f"{prefix} " for prefix in options.cells or tables.TITLES)
    cells = [cell for cell in cells if f"{' '.join(cell[:3])} ".startswith(requested_prefixes)]
    selected_heads = {cell.head_spec for cell in cells}
    cells = [
        cell
        if cell.baseline_head_spec in selected_heads
        else cell._replace(baseline_head_spec=None)
        for cell in cells
    ]
    signal.signal(signal.SIGALRM, lambda *_: signal.raise_signal(signal.SIGINT))
    signal.alarm(round(60 * options.minutes))
    try:
        return tables.run_paper_cells(cells, config, options.data, options.out / "paper", workers=1)
    except KeyboardInterrupt:
        raise SystemExit(
            "Stopped with its state saved. Run the same command to continue."
        ) from None


def run_measurement(options):
    def write_results(run):
        results, columns, rows = MEASUREMENTS[options.part](options)
        title = f"GPU {options.part} on {torch.cuda.get_device_name()}"
        run.write("tables.json", [{"title": title, "note": "", "columns": columns, "rows": rows}])
        run.write("metrics.json", results)

    request = JobRequest("benchmark", f"gpu-{options.part}", {})
    return run_cached_job(request, options.out / options.part, write_results, in_place=True)


MEASUREMENTS = {"check": check_cuda, "speed": measure_speed, "adapt": measure_adapt_accuracy}
EXPERIMENTS = {"recipe": run_gpu_recipe, "paper": reproduce_paper}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=[*MEASUREMENTS, *EXPERIMENTS])
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--minutes", type=float, default=8.5)
    parser.add_argument(
        "--cells", nargs="+", help="such as III, or 'V freeze first2'; default: all"
    )
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    options = parser.parse_args()
    print(format_summary([EXPERIMENTS.get(options.part, run_measurement)(options)]))
