"""Compare CUDA with the CPU for every task and command, and CUDA graphs with eager steps."""

from functools import partial
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import timm
import torch
from safetensors.torch import save_file
from torch.nn.utils import parameters_to_vector
from torch.overrides import TorchFunctionMode

import warplab
from warplab.classification.heads import HeadSpec, build_head
from warplab.classification.supervised_task import SupervisedTask
from warplab.core.config.loading import apply_overrides
from warplab.core.config.schema import Config
from warplab.experiments.jobs.factory import create_method
from warplab.pretraining import METHODS
from warplab.training.data_loader import iter_batches
from warplab.training.loop import TrainingContext, prepare_task, resolve_auto_settings
from warplab.training.train_step import TrainStep

CPU, CUDA = torch.device("cpu"), torch.device("cuda", 0)
STEP_COUNT = 8
TOLERANCE = 0.02  # relative to the norm of the reference, such as the weight change
HEAD_SPECS = [HeadSpec("mlp", "block2"), HeadSpec("conv"), HeadSpec("freeze", "block1")]
# timm's architectures, with random weights, and whether their step should be captured.
ARCHITECTURES = {
    "vit_small_patch14_dinov2": True,
    "vit_base_patch16_siglip_224": True,
    "vit_small_patch16_dinov3": False,
    "edgenext_xx_small": False,
}


class CpuRandomness(TorchFunctionMode):
    """Generates random numbers on the CPU, so that both devices get the same augmented views."""

    def __init__(self):
        super().__init__()
        self.generator = torch.Generator().manual_seed(0)

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if function is torch.randint_like:
            like, high = args
            return torch.randint(high, like.shape, generator=self.generator).to(like.device)
        if function not in (torch.rand, torch.randn, torch.randint):
            return function(*args, **kwargs)
        device = kwargs.pop("device", None)
        return function(*args, **kwargs, generator=self.generator).to(device)


def build_supervised_task(config, head_specs, data, device):
    encoder = create_method(config, data).encoder
    heads = {spec.name: build_head(spec, encoder, data, config.probes, 0) for spec in head_specs}
    return SupervisedTask(encoder.to(device), heads, shift=4, flip=True)


def build_pretraining_task(config, data, _):
    task = create_method(config, data)
    settings = resolve_auto_settings(config.pretrain, task, task.samples, CPU)
    # Prepare on the CPU, so that both devices start from the same state.
    task.prepare_for_training(settings, TrainingContext("pretrain", 0, CPU))
    return task


def raise_capture_error():
    raise RuntimeError("injected error")


def synchronize_stream():
    """Invalidate the capture with a CUDA call that is not dispatched as an operator."""
    torch.cuda.current_stream().synchronize()


def build_failing_task(build, inject_failure, device):
    """Return a task whose capture fails in the backward pass, after some gradients exist."""

    def fail_during_capture(_):
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            inject_failure()

    task = build(device)
    next(weight for weight in task.parameters() if weight.requires_grad).register_hook(
        fail_during_capture
    )
    return task


def compute_weight_change(build, config, data, device, graph=False):
    """Return the weight change over STEP_COUNT steps, and whether a CUDA graph was replayed."""
    task = build(device)
    samples = getattr(task, "samples", data.train)
    settings = resolve_auto_settings(config.pretrain, task, samples, device)
    with prepare_task(task, settings, device):

        def flatten_weights():
            return (
                parameters_to_vector(weight.contiguous() for weight in task.parameters())
                .detach()
                .cpu()
            )

        initial_weights = flatten_weights()
        train_step = TrainStep(task, settings, 0, device, graph)
        batches = iter_batches(samples, settings.batch_size, 0, 0, device)
        for step in range(STEP_COUNT):
            train_step(next(batches), step, step / STEP_COUNT)
        return flatten_weights() - initial_weights, train_step.graph is not None


def compute_relative_error(actual, reference):
    return float(np.linalg.norm(actual - reference) / np.linalg.norm(reference))


def check_graph(run_steps, expects_graph):
    weight_change, used_graph = run_steps(CUDA, graph=True)
    return {
        "graph_vs_eager": compute_relative_error(weight_change, run_steps(CUDA)[0]),
        # Without this, a fallback to eager steps would pass the check.
        "capture_mismatch": float(used_graph != expects_graph),
    }


def check_training_steps(base_config, data):
    """Yield each task's name and relative errors. Small SGD steps limit rounding error growth."""
    sgd_settings = {"optimizer": "sgd", "lr": 1e-3, "precision": "float32", "batch_size": 32}
    sgd_settings["epochs"] = 0.1  # affects only decoupling's PU estimator, which trains on the CPU
    base_config = apply_overrides(
        base_config, {"pretrain": sgd_settings, "probes.conv_units": 1, "methods.adapt.images": 512}
    )
    builders = {"classifiers": partial(build_supervised_task, base_config, HEAD_SPECS, data)}
    for name in (name for name in METHODS if METHODS[name].trains):
        builders[name] = partial(
            build_pretraining_task, apply_overrides(base_config, {"pretrain.method": name}), data
        )
    vit_config = apply_overrides(base_config, {"pretrain.init": base_config.pretrain.foundation})
    builders["warp on a ViT"] = partial(build_pretraining_task, vit_config, data)
    builders["finetuning a ViT"] = partial(
        build_supervised_task, vit_config, [HeadSpec("finetune", "block2")], data
    )
    cases = {}  # name: (build, whether a graph is expected)
    # These come first, so that the other cases show that capture works after a failed one.
    for inject_failure in (raise_capture_error, synchronize_stream):
        for name in ("warp", "classifiers"):  # on one stream, and on several
            build = partial(build_failing_task, builders[name], inject_failure)
            cases[f"{name} after {inject_failure.__name__}"] = build, False
    cases |= {name: (build, True) for name, build in builders.items()}
    for name, expects_graph in ARCHITECTURES.items():
        config = apply_overrides(base_config, {"pretrain.backbone": f"timm/{name}"})
        build = partial(build_supervised_task, config, [HeadSpec("finetune", "block2")], data)
        cases[f"finetuning {name}"] = build, expects_graph
    for name, (build, expects_graph) in cases.items():
        run_steps, weight_changes = partial(compute_weight_change, build, base_config, data), []
        for device in (CUDA, CPU):
            with CpuRandomness():
                weight_changes.append(run_steps(device)[0])
        yield (
            name,
            {"cuda_vs_cpu": compute_relative_error(*weight_changes)}
            | check_graph(run_steps, expects_graph),
        )
    compiled_config = apply_overrides(base_config, {"pretrain.compile": True})
    yield (
        "warp, compiled",
        check_graph(partial(compute_weight_change, builders["warp"], compiled_config, data), True),
    )


def check_commands(base_config, data, directory):
    """Run the few-label pipeline with GPU defaults; yield CUDA-CPU prediction differences."""
    config = apply_overrides(
        base_config, {"device": str(CUDA), "tracking": False, "transfer.epochs": 3}
    )
    samples = data.train.take_by_hash(600)
    is_labeled = np.isin(np.arange(len(samples)), samples.sample_per_class(6, 0))
    labels = np.where(is_labeled, samples.labels, -1)
    np.savez(images := directory / "images.npz", images=samples.get_images(), labels=labels)
    data_directory = warplab.prepare(images, directory / "data", config).folder
    cases = ("frozen", "auto"), ("adapt", "auto"), ("adapt", "finetune"), ("distil", "auto")
    for name, mode in cases:
        case_config = apply_overrides(config, {"pretrain.method": name, "transfer.mode": mode})
        if name == "distil":
            case_config = apply_overrides(
                case_config, {"transfer.teacher": str(directory / "adapt-auto" / "classifier")}
            )
        model = warplab.pretrain(data_directory, directory / name, case_config).folder
        output_directory = directory / f"{name}-{mode}"
        warplab.evaluate(model, data_directory, output_directory / "scores", case_config)
        warplab.suggest(
            model, data_directory, 20, output_directory / "next.csv", config=case_config
        )
        warplab.audit(model, data_directory, output_directory / "audit", config=case_config)
        warplab.similar(model, "images#0", data_directory, config=case_config)
        classifier = warplab.transfer(
            model, data_directory, output_directory / "classifier", case_config
        ).folder
        probabilities = []
        for device in (CUDA, CPU):
            device_config = apply_overrides(case_config, {"device": str(device)})
            csv_path = warplab.predict(
                classifier, images, output_directory / "classes.csv", device_config
            ).out
            probabilities.append(
                np.loadtxt(csv_path, delimiter=",", skiprows=1, usecols=2, comments=None)
            )
        yield f"predict: {name}, {mode}", {"cuda_vs_cpu": compute_relative_error(*probabilities)}


def run_checks(data):
    """Return relative errors by case. A tiny ViT is the foundation model, to avoid downloads."""
    results = {}
    with TemporaryDirectory() as temporary_directory:
        torch.manual_seed(0)
        foundation = str(Path(temporary_directory, "test_vit.safetensors"))
        save_file(timm.create_model("test_vit").state_dict(), foundation)
        base_config = apply_overrides(Config(), {"pretrain.foundation": foundation})
        for name, result in chain(
            check_training_steps(base_config, data),
            check_commands(base_config, data, Path(temporary_directory)),
        ):
            results[name] = result
            print(name, result, flush=True)
    if not all(value < TOLERANCE for result in results.values() for value in result.values()):
        raise SystemExit(f"A difference is above {TOLERANCE}, or capture_mismatch is 1.")
    return results
