"""Real runs on a dataset with special characters in its class names."""

import shutil
from pathlib import Path

import pytest

from warplab.api.data import prepare
from warplab.core.runs import Run
from warplab.experiments.jobs.evaluate import evaluate
from warplab.experiments.jobs.pretrain import pretrain
from warplab.experiments.jobs.transfer import transfer
from warplab.models.resolver import ModelResolver

CLASS_NAMES = {"box": "<script>alert(1)", "disc": "$\\frac{$ & 猫", "roof": "_roof"}


@pytest.fixture(scope="session")
def runs(tmp_path_factory, shapes_directory, make_config):
    """Return a directory with two encoders, their evaluations and a classifier. Do not modify."""
    directory = tmp_path_factory.mktemp("report")
    for name, special_name in CLASS_NAMES.items():
        shutil.copytree(shapes_directory / name, directory / "shapes" / special_name)
    data = prepare(directory / "shapes", directory / "data", make_config())
    runs = directory / "runs"
    for method in ("regression", "decoupling"):
        pretrain(make_config({"pretrain.method": method}), data, runs / method)
        evaluate(make_config(), ModelResolver()(runs / method), data, runs / f"{method}-scores")
    transfer(make_config(), ModelResolver()(runs / "regression"), data, runs / "transfer")
    return runs


@pytest.fixture
def copy_run(runs):
    """Return a function that copies the run of a given name in `runs` to copy/, and opens it."""
    return lambda name: Run.open(Path(shutil.copytree(runs / name, "copy")))
