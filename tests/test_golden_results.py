"""A job's results change only together with its version, in core/config/job_specs.py.

After raising a version, `python tests/test_golden_results.py` adds its values to results.json.
The values of a version that is already recorded are never overwritten.

No case reads another job's default or trained weights, so a failure names the job that changed.
"""

import argparse
import json
import os
import subprocess
import sys
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pytest
import timm
import torch
from model_fixtures import FROM_SCRATCH
from PIL import Image
from safetensors.torch import save_file
from torch.utils._python_dispatch import TorchDispatchMode

import warplab
from warplab.classification.feature_set import FeatureGroup, FeatureSet
from warplab.classification.heads import HeadSpec
from warplab.classification.model_selection import fit_head
from warplab.core.config import job_specs
from warplab.experiments.jobs.train_probes import train_probes
from warplab.models.factory import build_encoder_spec, create_random_encoder
from warplab.models.resolver import ModelResolver

RESULTS_PATH = Path(__file__).with_name("results.json")
JOBS = job_specs.JOBS | {"probes": job_specs.PROBES}
RELATIVE_TOLERANCE = 1e-7
VIT, WRN = "test_vit.safetensors", "wrn"  # seeded random weights
BASELINE_KERNELS = {
    "ATEN_CPU_CAPABILITY": "default",
    "ONEDNN_MAX_CPU_ISA": "SSE41",
    "MKL_CBWR": "COMPATIBLE",
}


class Float64Mode(TorchDispatchMode):
    """Run every float32 operation in float64.

    In float32, another CPU's rounding flips the sign of a few ReLU inputs, AdamW normalizes the
    changed gradients to full-size updates, and three steps later the losses differ by 0.1%.
    """

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        def promote_argument(value):
            if isinstance(value, list):
                return list(map(promote_argument, value))
            if isinstance(value, torch.Tensor) and value.dtype == torch.float32:  # from NumPy
                assert not operator._schema.is_mutable, f"{operator} would write to a copy"
                return value.double()
            return torch.float64 if value is torch.float32 else value

        kwargs = {name: promote_argument(value) for name, value in (kwargs or {}).items()}
        return operator(*map(promote_argument, args), **kwargs)


def build_config(overrides=None):
    training = {"epochs": 3, "precision": "float32"}
    sections = {"pretrain": training, "transfer": training, "probes": training | {"conv_units": 1}}
    pinned = {
        "tracking": False,
        "device": "cpu",
        "pretrain.foundation": None,
        "transfer.mode": "finetune",
    }
    return warplab.load_config(sections | pinned | (overrides or {}))


def generate_images(height, width):
    """Return 90 noise images and their labels. Each of 3 classes has a brighter channel."""
    images = np.random.default_rng(0).integers(0, 160, (90, height, width, 3), np.uint8)
    for index, image in enumerate(images):
        image[:, :, index % 3] += np.uint8(index % 7)
    return images, np.arange(90) % 3


def prepare_arrays(name, **arrays):
    """Prepare a dataset that does not depend on the defaults for resizing, splits or duplicates."""
    np.savez(f"{name}.npz", **arrays)
    pinned = {"size": 16, "fit": "crop", "flip": True, "near_duplicates": False}
    fractions = {"val_fraction": 0, "test_fraction": 0}
    return warplab.prepare(f"{name}.npz", name, build_config({"data": pinned | fractions}))


def get_losses(run):
    return [value for row in run.history for key, value in row.items() if key.endswith("loss")]


def measure_prepare():
    for index, (image, label) in enumerate(zip(*generate_images(20, 26), strict=True)):
        Path(f"images/{label}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(f"images/{label}/{index}.png")
    settings = {"size": 16, "val_fraction": 0.1, "test_fraction": 0.2}
    data = warplab.prepare("images", "resized", build_config({"data": settings}))
    splits = (data.train, data.val, data.test)
    return {
        "pixels": [float(split.get_images()[-1].mean()) for split in splits],
        "statistics": data.info.mean + data.info.std,
    }


def measure_pretrain():
    def measure_losses(patches=1.0, **settings):
        overrides = {f"pretrain.{key}": value for key, value in settings.items()}
        overrides |= {"pretrain.layer": "block3", "methods.adapt.patches": patches}
        return get_losses(warplab.pretrain("data", "run", build_config(overrides)))

    return {
        "vit": measure_losses(backbone="timm/test_vit", method="regression"),
        "public": measure_losses(init=VIT, method="regression"),
        "adapt": measure_losses(foundation=VIT, method="adapt"),
        "distil": measure_losses(foundation=VIT, method="distil"),
        "adapt on some patches": measure_losses(0.6, foundation=VIT, method="adapt"),
    } | {method: measure_losses(method=method) for method in FROM_SCRATCH}


def measure_transfer(data):
    def run_transfer(model, dataset, output_directory="classifier", **settings):
        overrides = {f"transfer.{key}": value for key, value in settings.items()}
        return warplab.transfer(model, dataset, output_directory, build_config(overrides))

    results = {
        "finetune": get_losses(run_transfer(WRN, "data")),
        "freeze": get_losses(run_transfer(WRN, "data", mode="freeze")),
        "public": get_losses(run_transfer(VIT, "data")),
    }
    linear = run_transfer(WRN, "unsplit", "teacher", mode="auto")
    confidence = warplab.load("teacher").predict(data.test.get_images()).max(1).mean()
    results["linear"] = [linear.scores.get_headline("pixels").value, float(confidence)]
    student = run_transfer(WRN, "unsplit", labels_per_class=4, teacher="teacher")
    results["taught"] = get_losses(student)
    labels = np.arange(90) % 3
    points = torch.from_numpy(np.random.default_rng(0).normal(size=(90, 4)) + np.eye(4)[labels])
    groups, names = [FeatureGroup("a", 2), FeatureGroup("b", 2, 0.5)], torch.eye(4, 3)
    features = FeatureSet("", points[:9], points[9:], groups=groups, zero_shot_weights=names)
    head = fit_head([features], labels[:9], 3, np.arange(9) // 3, np.ones(9, bool))
    results["combined head"] = [*head.weight.norm(dim=1).tolist(), head.bias_correction]
    return results


def measure_probes(data):
    head_specs = [HeadSpec("mlp", "block2"), HeadSpec("conv", "block1")]
    run = train_probes(
        build_config(), "probes", head_specs, ModelResolver()(WRN), data, Path("probes")
    )
    return {"both": get_losses(run)}


def measure_evaluate():
    scores = warplab.evaluate(WRN, "data", "scores", build_config()).scores.values["test"]
    results = {probe: [layers["pixels"]] for probe, layers in scores.items()}
    results["models"] = [
        scores[probe][name] for probe in ("knn", "linear") for name in ("block3", "untrained")
    ]
    for model in (WRN, VIT):  # the effective rank depends on every feature
        scores = warplab.evaluate(model, "unlabeled", "scores", build_config()).scores.values
        results[f"rank of {model}"] = list(scores["unlabeled"]["rankme"].values())
    return results


def measure_jobs():
    images, labels = generate_images(16, 16)
    arrays = {}
    for split, rows in {"train": slice(63), "val": slice(63, 72), "test": slice(72, 90)}.items():
        arrays |= {f"x_{split}": images[rows], f"y_{split}": labels[rows]}
    data = prepare_arrays("data", **arrays)
    prepare_arrays("unsplit", images=images, labels=labels)
    prepare_arrays("unlabeled", images=images[:30])
    torch.manual_seed(0)
    save_file(timm.create_model("test_vit").state_dict(), VIT)
    Path(WRN).mkdir()
    # The untrained baseline has seed 0.
    encoder = create_random_encoder(build_encoder_spec(data, "wrn-10-1"), seed=1)
    encoder.save(Path(WRN))
    return {
        "prepare": measure_prepare(),
        "pretrain": measure_pretrain(),
        "transfer": measure_transfer(data),
        "probes": measure_probes(data),
        "evaluate": measure_evaluate(),
    }


def measure_in_float64():
    """Return the values by job and case. It leaves the process in float64, cached tensors too."""
    torch.cpu._is_avx512_bf16_supported = lambda: False
    torch.set_default_dtype(torch.float64)
    with TemporaryDirectory() as directory, chdir(directory), Float64Mode():
        os.environ["WARPLAB_CACHE"] = str(Path(directory, "cache"))
        return measure_jobs()


def record_new_cases(results):
    recorded = json.loads(RESULTS_PATH.read_text())
    for job, cases in results.items():
        recorded_cases = recorded.setdefault(job, {}).setdefault(str(JOBS[job].version), {})
        for case, values in cases.items():
            recorded_cases.setdefault(case, [float(f"{value:.12g}") for value in values])
    RESULTS_PATH.write_text(json.dumps(recorded, indent=1) + "\n")


@pytest.mark.parametrize(
    "kernel_environment",
    [
        pytest.param({}, id="native kernels"),
        pytest.param(BASELINE_KERNELS, id="baseline kernels", marks=pytest.mark.slow),
    ],
)
def test_results_match_recorded_values_for_each_job_version(kernel_environment, tmp_path):
    output_path = tmp_path / "results.json"
    command = [sys.executable, __file__, "--output", output_path]
    subprocess.run(command, env=os.environ | kernel_environment, check=True)
    recorded = json.loads(RESULTS_PATH.read_text())
    differences = []
    for job, cases in json.loads(output_path.read_text()).items():
        for case, values in cases.items():
            expected = recorded[job][str(JOBS[job].version)][case]
            if values != pytest.approx(expected, rel=RELATIVE_TOLERANCE):
                differences.append(f"{job} ({case}): expected {expected}, got {values}")
    assert not differences, "\n".join(["Raise the version of each changed job.", *differences])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, help="write the values here, and record nothing")
    if output_path := parser.parse_args().output:
        output_path.write_text(json.dumps(measure_in_float64()))
    else:
        record_new_cases(measure_in_float64())
