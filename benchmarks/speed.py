"""Compare training throughput and peak memory with the baselines, each in a separate process.

python benchmarks/speed.py DATA [CASE ...]     with DATA a prepared RGB dataset, on an idle machine
"""

import argparse
import json
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

BENCHMARK_DIRECTORY = Path(__file__).parent
BATCH_SIZE = 256


def measure_script(*arguments):
    """Run a script; return the throughput that it prints, and the peak RSS of its main process."""
    with subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.PIPE) as child:
        stdout = child.stdout.read()
        _, status, usage = os.wait4(child.pid, 0)
    if status:
        raise SystemExit(f"{arguments[0]} failed.")
    value = json.loads(stdout)
    rate = value["rate"] if isinstance(value, dict) else value
    return {"rate": round(rate, 1), "peak_mb": usage.ru_maxrss // 1024}


def measure_warplab(data, seconds, *settings):
    return measure_script(__file__, data, "--seconds", seconds, "--time", *settings)


def benchmark_regression(backbone, data, seconds):
    """Measure images per second, in a run configured to be as long as the paper's."""
    settings = [
        "pretrain.method=regression",
        f"pretrain.backbone={backbone}",
        "pretrain.epochs=200",
    ]
    warplab = measure_warplab(data, seconds, *settings, f"pretrain.batch_size={BATCH_SIZE}")
    _, depth, width = backbone.split("-")
    steps = max(5, round(seconds * warplab["rate"] / 3 / BATCH_SIZE))
    sizes = ["--depth", depth, "--width", width, "--batch-size", BATCH_SIZE, "--steps", steps]
    return warplab, measure_script(
        BENCHMARK_DIRECTORY / "plain_pytorch.py", data / "train" / "images.npy", *sizes
    )


def benchmark_simclr(data, seconds):
    """Measure views per second on WRN-10-1."""
    settings = ["pretrain.method=simclr", "pretrain.backbone=wrn-10-1", "pretrain.batch_size=128"]
    lightly = measure_script(
        BENCHMARK_DIRECTORY / "lightly_simclr.py", data, "--minutes", seconds / 60
    )
    return measure_warplab(data, seconds, *settings), lightly


def benchmark_adapt(patch_keep_rate, data, seconds):
    """Measure views per second through DINOv2, with its last four blocks trainable."""
    warplab = measure_warplab(
        data, seconds, "pretrain.method=adapt", f"methods.adapt.patches={patch_keep_rate}"
    )
    os.environ["HF_HUB_OFFLINE"] = "1"  # the weights are cached, so timm needs no Hub request
    return warplab, measure_script(
        BENCHMARK_DIRECTORY / "plain_timm.py", "adapt", "--seconds", seconds
    )


def benchmark_probes(data, seconds):
    """Measure images per second through the 8 probes of Tables III and IV, jointly and singly."""
    return [
        measure_script(__file__, data, "--seconds", seconds, "--probes", probe_mode)
        for probe_mode in ("all", "each")
    ]


CASES = {name: partial(benchmark_regression, name) for name in ("wrn-40-2", "wrn-16-1", "wrn-10-1")}
CASES |= {"simclr": benchmark_simclr, "probes": benchmark_probes}
CASES |= {
    "adapt": partial(benchmark_adapt, 1),
    "adapt-on-fewer-patches": partial(benchmark_adapt, 0.6),
}


def compare_with_baselines(data, cases, seconds):
    results = {}
    for name in cases:
        warplab, baseline = CASES[name](data, seconds)
        ratio = round(warplab["rate"] / baseline["rate"], 2)
        results[name] = {"warplab": warplab, "baseline": baseline, "ratio": ratio}
        print(name, json.dumps(results[name]), flush=True)
    return results


def measure_throughput(data, seconds, settings, probe_mode):
    import torch
    from torch.utils.flop_counter import FlopCounterMode

    from warplab.classification.heads import HeadSpec, build_head
    from warplab.classification.supervised_task import SupervisedTask
    from warplab.core.config.loading import load_config
    from warplab.core.process_setup import configure_allocator
    from warplab.data.dataset import Dataset
    from warplab.experiments.jobs.factory import create_method
    from warplab.training.device import choose_device
    from warplab.training.loop import resolve_auto_settings
    from warplab.training.time_estimate import measure_step_seconds

    configure_allocator()  # as the command line does
    config = load_config(settings or ["probes.compile=false"], "paper" if probe_mode else None)
    data, device = Dataset.open(data), choose_device()
    method = create_method(config, data)
    if not probe_mode:
        step_seconds = measure_step_seconds(method, data.train, config.pretrain, device, seconds)
        resolved = resolve_auto_settings(config.pretrain, method, data.train, device)
        return method.views_per_image * resolved.batch_size / step_seconds
    encoder = method.encoder.to(device)
    head_specs = [
        HeadSpec(kind, layer) for kind in ("mlp", "conv") for layer in [*encoder.shapes][:4]
    ]
    groups = [head_specs] if probe_mode == "all" else [[spec] for spec in head_specs]
    total_seconds = flops = 0
    for group in groups:
        heads = {spec.name: build_head(spec, encoder, data, config.probes, 0) for spec in group}
        task = SupervisedTask(encoder, heads, config.probes.shift, flip=True)
        total_seconds += measure_step_seconds(
            task, data.train, config.probes, device, seconds / len(groups)
        )
        with FlopCounterMode(display=False) as counter:
            images = torch.rand(2, *encoder.shapes["pixels"], device=device)
            sum(logits.sum() for logits in task.logits(images).values()).backward()
        flops += counter.get_total_flops() / len(images)
    print(f"{probe_mode}: {flops / 1e9:.2f} GFLOP per image", file=sys.stderr)
    return config.probes.batch_size / total_seconds


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("cases", nargs="*", help=f"some of {', '.join(CASES)}; default: all")
    parser.add_argument("--seconds", type=float, default=10, help="for each timing")
    parser.add_argument("--time", nargs="+", metavar="KEY=VALUE", help="time only these settings")
    parser.add_argument("--probes", choices=["all", "each"], help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.time or options.probes:
        print(measure_throughput(options.data, options.seconds, options.time, options.probes))
    else:
        compare_with_baselines(options.data, options.cases or CASES, options.seconds)
