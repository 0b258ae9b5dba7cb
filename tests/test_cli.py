import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image
from typer.testing import CliRunner

import warplab
from warplab.cli import app
from warplab.core.config.loading import RECIPES
from warplab.core.process_setup import apply_cpu_quota
from warplab.pretraining import METHODS


@pytest.mark.parametrize(
    ("arguments", "exit_code", "expected_text"),
    [
        (["--help"], 0, "pretrain"),
        (["pretrain", "--data=d", "--out=o", "--set=pretrain.epoch=1"], 1, "mean pretrain.epochs?"),
    ],
)
def test_help_and_usage_errors_need_no_heavy_import(arguments, exit_code, expected_text):
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "warplab", *arguments],
        capture_output=True,
        text=True,
    )
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.returncode == exit_code and expected_text in result.stdout + result.stderr
    assert "typer" in imported and not imported & {"torch", "numpy", "mlflow", "optuna"}
    assert "Traceback" not in result.stderr and not any(Path().iterdir())


def test_help_lists_every_recipe():
    words = re.findall(r"[\w-]+", CliRunner().invoke(app, ["pretrain", "--help"]).output)
    assert {file.stem for file in RECIPES.iterdir()} <= set(words)


@pytest.mark.parametrize("method", METHODS)
def test_preview_writes_an_image_for_every_method(shapes, method, foundation):
    arguments = [
        "preview",
        f"--data={shapes.folder}",
        "--out=p.png",
        f"--set=pretrain.method={method}",
        f"--set=pretrain.foundation={foundation}",
    ]
    assert CliRunner().invoke(app, arguments).exit_code == 0
    with Image.open("p.png") as image:
        assert image.width > 1000 and image.entropy() > 3


def test_every_public_name_resolves():
    assert all(getattr(warplab, name) for name in warplab.__all__)


@pytest.mark.parametrize(("limit", "threads"), [("50000 100000", "1"), ("max 100000", None)])
def test_thread_count_follows_cgroup_cpu_quota(monkeypatch, limit, threads):
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8), raising=False)
    Path("cpu.max").write_text(limit)
    apply_cpu_quota(Path("cpu.max"))
    assert os.environ.get("OMP_NUM_THREADS") == threads
