"""No training image, path or hash is in an export or a served model; no user's file in MLflow."""

import json
import shutil
from pathlib import Path

import mlflow
import pytest
from patient_images import find_traces, write_patient_table

import warplab
from warplab.core.execution import JobRequest, run_cached_job
from warplab.data.dataset import Dataset
from warplab.integrations.mlflow.store import open_store

FEW_LABELS = {"data.val_fraction": "auto", "data.test_fraction": "auto", "transfer.mode": "auto"}
CLASSIFIER = "models:/warplab-scans-classifier@champion"


@pytest.fixture(scope="module")
def trained_directory(tmp_path_factory, make_config):
    """A directory with the dataset `data`, and the runs `encoder` and `classifier`."""
    root = tmp_path_factory.mktemp("trained")
    config = make_config(FEW_LABELS | {"pretrain.method": "rotnet", "methods.rotnet.pu": True})
    warplab.prepare(write_patient_table(root / "scans"), root / "data", config)
    warplab.pretrain(root / "data", root / "encoder", config)
    warplab.transfer(root / "encoder", root / "data", root / "classifier", config)
    return root


def register_encoder_and_classifier(trained_directory):
    return warplab.register(
        [trained_directory / "encoder", trained_directory / "classifier"],
        trained_directory / "data",
    )


def test_find_traces_detects_training_data_in_run_directories(trained_directory):
    data = Dataset.open(trained_directory / "data")
    assert sorted(find_traces(trained_directory / "classifier", data)) == [
        "learnt.npz",
        "mistakes.npz",
    ]
    assert {"preview.png", "ambiguity.npz"} <= set(find_traces(trained_directory / "encoder", data))


@pytest.mark.parametrize("suffix", ["safetensors", "pt2", "onnx"])
def test_export_contains_no_training_data(trained_directory, suffix):
    path = warplab.export(trained_directory / "classifier", f"model.{suffix}")
    assert find_traces(path, Dataset.open(trained_directory / "data")) == []


def test_an_export_keeps_its_leakage_check_where_it_was_written(trained_directory, project):
    warplab.export(trained_directory / "classifier", "model.safetensors")
    (export,) = warplab.register("model.safetensors", trained_directory / "data")
    (run,) = warplab.register(trained_directory / "classifier", trained_directory / "data")
    assert export.images == run.images == 40


def test_served_model_contains_no_training_data(trained_directory, store):
    for registration in register_encoder_and_classifier(trained_directory):
        directory = mlflow.artifacts.download_artifacts(
            registration.uri, dst_path=registration.name, tracking_uri=store.client.tracking_uri
        )
        assert (Path(directory) / "MLmodel").exists()
        assert find_traces(directory, Dataset.open(trained_directory / "data")) == []


def test_a_registered_version_is_not_scored_on_its_training_images(
    trained_directory, project, make_config
):
    _, registration = register_encoder_and_classifier(trained_directory)
    assert warplab.register(CLASSIFIER, trained_directory / "data")[0].score == registration.score
    warplab.prepare(trained_directory / "scans/labels.csv", "resplit", make_config())
    for model in (CLASSIFIER, warplab.pull(CLASSIFIER, "pulled").folder):
        scores = warplab.evaluate(model, "resplit", "scores", make_config()).scores
        assert not scores.has_labels and "Not scored" in " ".join(scores.caveats)


def test_a_pulled_encoder_has_a_report_without_its_image_files(trained_directory, project):
    encoder, _ = register_encoder_and_classifier(trained_directory)
    warplab.pull(encoder.uri, "pulled")
    assert len(warplab.report("pulled", "report.html")) == 1


@pytest.fixture(scope="module")
def artifacts(tmp_path_factory):
    return tmp_path_factory.mktemp("artifacts")


@pytest.fixture(scope="module")
def server(start_server, empty_database, artifacts, tmp_path_factory):
    database = shutil.copy(empty_database, tmp_path_factory.mktemp("server"))
    return start_server(
        "server",
        f"--backend-store-uri=sqlite:///{database}",
        f"--artifacts-destination={artifacts}",
    )


@pytest.fixture
def registration(server, trained_directory, monkeypatch):
    """The classifier's registration on `server`."""
    monkeypatch.setenv("MLFLOW_TRACKING_URI", server.url)
    return register_encoder_and_classifier(trained_directory)[1]


@pytest.mark.slow
def test_server_stores_provenance_and_no_images(
    registration, trained_directory, artifacts, monkeypatch
):
    assert set(find_traces(artifacts, Dataset.open(trained_directory / "data"))) == {"learnt.npz"}
    monkeypatch.setenv("WARPLAB_CACHE", "another-cache")
    assert warplab.register(CLASSIFIER, trained_directory / "data")[0].score == registration.score


@pytest.mark.slow
def test_sanitize_deletes_images_on_server_and_lists_user_files(
    registration, trained_directory, artifacts, capsys
):
    with open_store() as store:
        source = store.client.get_model_version_download_uri(registration.name, "1")
    model_directory = artifacts / source.removeprefix("mlflow-artifacts:/")
    shutil.copy(trained_directory / "classifier/mistakes.npz", model_directory / "artifacts/run")
    run_id = store.client.get_model_version(registration.name, "1").run_id
    store.client.log_artifact(run_id, str(trained_directory / "encoder/preview.png"))
    store.client.log_dict(run_id, {}, "patients.json")
    removed = warplab.sanitize()
    assert removed == {registration.uri: ["mistakes.npz"], f"runs:/{run_id}": ["preview.png"]}
    assert not list(artifacts.rglob("*.png")) and "patients.json" in capsys.readouterr().err
    assert find_traces(model_directory, Dataset.open(trained_directory / "data")) == []


def test_a_users_json_files_in_a_run_directory_are_not_uploaded(store, get_runs, trained_directory):
    shutil.copytree(trained_directory / "classifier", "run")
    study = run_cached_job(
        JobRequest("tune", "study", {}), Path("study"), lambda run: None, in_place=True
    )
    for path in ("run/patients.json", "run/tables.json", "run/preview.png", "study/details.json"):
        Path(path).write_text(json.dumps({"patient": "MRN1"}))
    warplab.sync()
    uploaded = {
        run_id: {file.path for file in store.client.list_artifacts(run.info.run_id)}
        for run_id, run in get_runs(store.client).items()
    }
    assert uploaded.pop(study.record.id) == {"run.json"}
    assert [*uploaded.values()] == [{"run.json", "metrics.json", "details.json", "history.json"}]
