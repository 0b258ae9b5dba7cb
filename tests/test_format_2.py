"""Compatibility with files stored by commit 297502b, which is run from the git history."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import mlflow
import numpy as np
import pytest
from patient_images import find_traces, write_patient_table
from releases import extract_release

import warplab
from warplab.core.runs import find_runs
from warplab.data.dataset import Dataset
from warplab.integrations.mlflow.store import open_store

pytestmark = pytest.mark.slow

CHAMPION = "models:/warplab-scans-classifier@champion"
SETTINGS = {
    "device": "cpu",
    "tracking": False,
    "pretrain.foundation": None,
    "pretrain.epochs": 1,
    "pretrain.batch_size": 16,
    "tune.checks": 0,
}


@pytest.fixture(scope="module")
def stored_directory(tmp_path_factory):
    environment = extract_release("297502b", tmp_path_factory.mktemp("release"))
    directory = tmp_path_factory.mktemp("stored")
    table = write_patient_table(tmp_path_factory.mktemp("source") / "scans")
    program = Path(__file__).with_name("programs") / "store_format_2.py"
    command = [sys.executable, program, table, json.dumps(SETTINGS)]
    subprocess.run(command, cwd=directory, env=environment, check=True)
    return directory


@pytest.fixture
def data(stored_directory, monkeypatch):
    """Change to a copy of the stored files and return the dataset in it."""
    monkeypatch.chdir(shutil.copytree(stored_directory, "copy"))
    return Dataset.open(Path("data"))


def download_champion(directory):
    with open_store() as store:
        uri = store.client.tracking_uri
    return mlflow.artifacts.download_artifacts(CHAMPION, dst_path=directory, tracking_uri=uri)


def assert_predicts_as_before(model):
    with np.load("expected.npz") as expected:
        probabilities = model.predict([Path(path) for path in expected["images"]])
        np.testing.assert_allclose(probabilities, expected["probabilities"], atol=1e-4)


@pytest.mark.parametrize("model", ["classifier", "classifier.safetensors", CHAMPION])
def test_a_stored_classifier_predicts_as_before(data, model):
    assert_predicts_as_before(warplab.load(model))


def test_finished_pretraining_is_up_to_date(data, capsys):
    warplab.pretrain("data", "encoder", warplab.load_config(SETTINGS))
    assert "is up to date" in capsys.readouterr().err


def test_interrupted_pretraining_resumes(data, capsys):
    ((interrupted, _),) = find_runs(Path("interrupted"))
    run = warplab.pretrain("data", "interrupted", warplab.load_config(SETTINGS))
    assert run.record.id == interrupted.record.id
    assert "from step 1" in capsys.readouterr().err


def test_study_resumes(data, capsys):
    study = warplab.tune("data", "study", warplab.load_config(SETTINGS), trials=2)
    assert sum(study.metrics["trials"].values()) == 2
    assert "1 of 2 trials" in capsys.readouterr().err


def test_sanitize_removes_training_data_and_keeps_the_version_loadable(data):
    assert sorted(find_traces(download_champion("before"), data)) == ["learnt.npz", "mistakes.npz"]
    (before,) = warplab.register(CHAMPION, "data")

    output = subprocess.check_output([sys.executable, "-m", "warplab", "sanitize"], text=True)

    assert "mistakes.npz" in output and "preview.png" in output
    assert find_traces(download_champion("after"), data) == []
    assert_predicts_as_before(mlflow.pyfunc.load_model("after"))
    assert warplab.register(CHAMPION, "data") == [before] and before.images == 40
    assert warplab.sanitize() == {}


def test_exporting_an_export_again_removes_its_hashes(data):
    assert find_traces("classifier.safetensors", data)
    warplab.export("classifier.safetensors", "clean.safetensors")
    assert find_traces("clean.safetensors", data) == []
    assert_predicts_as_before(warplab.load("clean.safetensors"))
