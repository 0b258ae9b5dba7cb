"""Compatibility with files stored by warplab 0.1.0, which is run from the git history."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from releases import extract_release
from ruamel.yaml import YAML

import warplab
from warplab.core.runs import Run, find_runs

pytestmark = pytest.mark.slow

RELEASE = "d07779d"
SETTINGS = {
    "device": "cpu",
    "tracking": False,
    "pretrain.epochs": 2,
    "transfer.epochs": 1,
    "tune.prune": False,
}


@pytest.fixture(scope="module")
def stored_directory(tmp_path_factory, shapes_directory):
    environment = extract_release(RELEASE, tmp_path_factory.mktemp("release"))
    directory = tmp_path_factory.mktemp("stored")
    program = Path(__file__).with_name("programs") / "store_format_1.py"
    command = [sys.executable, program, shapes_directory, json.dumps(SETTINGS)]
    subprocess.run(command, cwd=directory, env=environment, check=True)
    return directory


@pytest.fixture
def config(stored_directory, monkeypatch):
    monkeypatch.chdir(shutil.copytree(stored_directory, "copy"))
    return warplab.load_config(SETTINGS | {"pretrain.foundation": None})


def test_embeddings_of_runs_and_registered_versions_are_unchanged(config):
    images = np.load("data/val/images.npy")
    uri_suffixes = {"encoder": "/1", "imagenet": "/2", "classifier": "-classifier@champion"}
    for name, version in uri_suffixes.items():
        for model in map(warplab.load, (name, f"models:/warplab-shapes{version}")):
            np.testing.assert_allclose(model.embed(images), np.load(f"{name}.npy"), atol=1e-5)
            assert bool(model.spec.pretrained) == (name == "imagenet")


def test_sanitize_removes_the_preview_and_keeps_each_version_loadable(config):
    assert "preview.png" in warplab.sanitize()["models:/warplab-shapes/1"]
    model, images = warplab.load("models:/warplab-shapes/1"), np.load("data/val/images.npy")
    np.testing.assert_allclose(model.embed(images), np.load("encoder.npy"), atol=1e-5)
    assert warplab.pull("models:/warplab-shapes/1", "pulled").record.command == "pretrain"


def test_finished_pretraining_is_up_to_date(config, capsys):
    warplab.pretrain("data", "encoder", config)
    assert "is up to date" in capsys.readouterr().err


def test_interrupted_pretraining_resumes(config, capsys):
    ((interrupted, _),) = find_runs(Path("interrupted"))
    assert warplab.pretrain("data", "interrupted", config).record.id == interrupted.record.id
    assert "from step 1" in capsys.readouterr().err


def test_study_resumes(config, capsys):
    assert warplab.tune("data", "study", config, trials=3).metrics["trials"] == {"complete": 3}
    assert "2 of 3 trials" in capsys.readouterr().err


def test_runs_can_be_synced(config):
    assert warplab.sync() > 0


def test_runs_can_be_reported(config):
    assert len(warplab.report(".", "report.html")) == 5
    html = Path("report.html").read_text()
    assert "Confusion matrix" in html and "The champion classifier is finetune" in html


def test_champion_is_compared_only_on_its_own_dataset(config, shapes):
    # 0.1.0 scored every test image, so near-duplicate detection is disabled.
    info_file = Path("data/dataset.json")
    info_file.write_text(json.dumps(json.loads(info_file.read_text()) | {"near_duplicates": False}))
    stored_scores = Run.open(Path("scores")).metrics["test"]["knn"]
    assert (
        warplab.evaluate("encoder", "data", "scores", config).metrics["test"]["knn"]
        == stored_scores
    )
    warplab.transfer("encoder", "data", "new", config)
    assert "Against version" in warplab.register("new", "data")[0].reason
    (entry,) = warplab.register("classifier", shapes.folder)
    assert entry.score is None and "no record" in entry.shown


def test_replacing_a_dataset_keeps_user_files(config, shapes_directory):
    Path("data/train/notes.txt").write_text("mine")
    warplab.prepare(shapes_directory, "data", config)
    assert Path("data/train/notes.txt").exists()


def test_old_project_fails_early_and_runs_after_upgrade(config, shapes_directory):
    def run_in_project(*command):
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        options = {"cwd": "project", "env": os.environ | {"PATH": path}, "text": True}
        return subprocess.run(command, capture_output=True, **options)

    params = YAML().load(file := Path("project/params.yaml"))
    params["data"]["source"], params["compare"] = str(shapes_directory), ["warp"]
    params["pretrain"]["epochs"] = params["transfer"]["epochs"] = 1
    YAML().dump(params, file)
    before = warplab.load_config(params=file)
    assert "`warplab init --upgrade`" in run_in_project("dvc", "repro").stderr
    assert not Path("project/data").exists()
    assert run_in_project("warplab", "init", "--upgrade").returncode == 0
    assert warplab.load_config(params=file) == before and "# degrees" in file.read_text()
    assert (result := run_in_project("dvc", "repro", "pretrain")).returncode == 0, result.stderr
