"""Large ablation grids, many classes and out-of-memory errors."""

import resource
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from processes import build_command

import warplab
from warplab.data.samples import Samples
from warplab.experiments.jobs.transfer import transfer
from warplab.models.resolver import ModelResolver


def run_with_rlimit(arguments, resource_id, limit):
    return subprocess.run(
        arguments,
        preexec_fn=lambda: resource.setrlimit(resource_id, (limit, limit)),
        capture_output=True,
        text=True,
    )


def test_open_file_count_does_not_grow_with_grid_size(shapes):
    # The cells differ in a setting that is unused without probes, so they share their two runs.
    grid = {"ablate__grid": f"{{probes.mlp_width: {list(range(1, 364))}}}", "ablate__seeds": [0]}
    arguments = build_command(
        "ablate", "--data", shapes.folder, "--out=out", pretrain__epochs=1, **grid
    )
    result = run_with_rlimit(arguments, resource.RLIMIT_NOFILE, 64)
    assert result.returncode == 0, result.stderr


def test_classifier_with_2000_classes_has_small_files(shapes, make_config, pretrained):
    images = np.random.default_rng(0).integers(0, 256, (2000, 16, 16, 3), np.uint8)
    samples = Samples((images,), np.arange(2000), np.arange(2000))
    info = shapes.info.model_copy(update={"classes": list(map(str, range(2000)))})
    data = replace(shapes, info=info, train=samples, test=samples)
    transfer(make_config(), ModelResolver()(pretrained.folder), data, Path("out"))
    warplab.report("out", "report.html")
    assert max(Path(name).stat().st_size for name in ("out/details.json", "report.html")) < 500_000
    assert "Most frequent errors" in Path("report.html").read_text()


@pytest.mark.parametrize(
    ("job", "settings", "key"),
    [
        ("pretrain", {"pretrain__backbone": "wrn-10-1000"}, "pretrain.backbone"),
        ("evaluate", {"evaluate__probes": "[mlp]", "probes__mlp_width": 10**7}, "probes.mlp_width"),
        (
            "evaluate",
            {"evaluate__probes": "[conv]", "probes__conv_width": 10**6},
            "probes.conv_width",
        ),
        (
            "pretrain",
            {
                "pretrain__method": "decoupling",
                "methods__decoupling": "{pu: false, exact_up_to: 1, negatives: 100000000000}",
            },
            "methods.decoupling.negatives",
        ),
    ],
)
def test_out_of_memory_error_is_one_line_and_names_the_setting(
    shapes, pretrained, job, settings, key
):
    model_arguments = [pretrained.folder] if job == "evaluate" else []
    arguments = build_command(
        job, *model_arguments, "--data", shapes.folder, "--out=out", **settings
    )
    result = run_with_rlimit(arguments, resource.RLIMIT_AS, 16 * 2**30)
    assert result.stderr.startswith("error: Out of memory") and result.stderr.count("\n") == 1
    assert key in result.stderr
