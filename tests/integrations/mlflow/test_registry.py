"""`register`, `pull` and `load`, on the embedded store."""

import json
import shutil
import subprocess
import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from mlflow.exceptions import MlflowException

import warplab
from warplab.core.runs import WEIGHTS
from warplab.integrations.mlflow.registry import RegisteredModel
from warplab.integrations.mlflow.store import open_store

NAME = "warplab-shapes"
CHAMPION = f"models:/{NAME}@champion"


@pytest.fixture
def register(project, models, shapes):
    """Return a function that registers models by name and returns the champion's run name."""

    def register_models(*names, data=shapes.folder, **options):
        result = warplab.register([models[name] for name in names], data, **options)
        return result[0].champion and warplab.pull(CHAMPION, "champion").record.name

    return register_models


def copy_with_val_labels(shapes, directory, labels):
    """Copy `shapes` to `directory`, with `labels` as its validation labels."""
    shutil.copytree(shapes.folder, directory)
    counts = shapes.info.counts | {"val": len(labels)}
    info = shapes.info.to_stored() | {"hash": Path(directory).name, "counts": counts}
    Path(directory, "dataset.json").write_text(json.dumps(info))
    np.save(Path(directory, "val", "labels.npy"), labels)
    return directory


def test_champion_changes_only_for_higher_score_or_manual_promotion(register, store):
    assert register("middle") == "middle"
    assert register("worst") == "middle"
    assert register("worst", "best", "middle") == "best"
    assert register("worst", promote=True) == "worst"
    assert len(RegisteredModel(store, NAME).list_versions()) == 3


def test_rollback_persists_until_next_promotion(project, models, shapes):
    def run_register(*arguments):
        command = [sys.executable, "-m", "warplab", "register", *arguments, "--data", shapes.folder]
        return subprocess.check_output(command, text=True)

    run_register(models["worst"], "--name=mine")
    assert "is version 2" in run_register(models["best"], "--name=mine")
    assert "models:/mine@champion is version 1" in run_register("models:/mine/1", "--promote")
    output = run_register("models:/mine/2")
    assert "is version 1" in output and "models:/mine/2 scores higher" in output
    assert "is version 2" in run_register("models:/mine/2", "--promote")


def test_alias_set_in_mlflow_persists_until_deleted(register, store):
    assert (register("worst"), register("middle")) == ("worst", "middle")
    store.client.set_registered_model_alias(NAME, "champion", "1")
    assert register("best") == "worst"
    assert register("best", promote=True) == "best"
    store.client.set_registered_model_alias(NAME, "champion", "2")  # previously promoted by score
    assert register("best") == "middle"
    store.client.delete_registered_model_alias(NAME, "champion")
    assert (register("middle"), register("best")) == ("middle", "best")


def test_version_survives_deletion_of_its_run_and_experiment(register, store, get_runs):
    register("best")
    (run,) = get_runs(store.client).values()
    uri = store.client.tracking_uri
    store.client.delete_run(run.info.run_id)
    for _ in range(2):
        gc_command = [sys.executable, "-m", "mlflow", "gc", f"--backend-store-uri={uri}"]
        subprocess.run([*gc_command, f"--tracking-uri={uri}"], check=True)
        assert not store.client.search_runs([run.info.experiment_id], run_view_type=3)
        assert warplab.pull(CHAMPION, "pulled").record.name == "best"
        with suppress(MlflowException):
            store.client.delete_experiment(run.info.experiment_id)


def test_logged_model_is_tagged_with_its_version(register, store):
    register("best")
    (version,) = RegisteredModel(store, NAME).list_versions()
    (logged,) = store.client.search_logged_models(
        [store.client.get_run(version.run_id).info.experiment_id]
    )
    assert json.loads(logged.tags["mlflow.modelVersions"]) == [{"name": NAME, "version": "1"}]


def test_the_incumbent_is_scored_on_the_current_labels(register, models, shapes, store):
    from warplab.evaluation.feature_extraction import extract_features
    from warplab.evaluation.layer_probing import get_label_tensor
    from warplab.evaluation.probes import predict_knn

    worst = warplab.load(models["worst"])
    layer = worst.spec.layer
    train_features, val_features = (
        extract_features(worst, split, [layer])[layer] for split in (shapes.train, shapes.val)
    )
    predictions = predict_knn(
        train_features, get_label_tensor(shapes.train, worst.device), val_features, 20
    ).numpy()

    assert register("best") == "best"
    assert register("worst", data=copy_with_val_labels(shapes, "relabeled", predictions)) == "worst"
    incumbent_score, challenger_score = (
        float(v.tags["val_knn.relabeled"]) for v in RegisteredModel(store, NAME).list_versions()
    )
    assert incumbent_score < challenger_score == 100


def test_only_first_model_is_promoted_automatically_without_labels(register, shapes, make_config):
    np.save(Path("shapes.npy"), shapes.train.get_images())
    data = warplab.prepare("shapes.npy", "unlabelled", make_config()).folder
    assert register("worst", data=data) == "worst"
    assert register("best", data=data) == "worst"
    assert register("best", data=data, promote=True) == "best"


def test_a_collapsed_or_diverged_model_never_becomes_champion(register):
    assert register("collapsed", "diverged") is None
    with pytest.raises(warplab.WarplabError, match="collapsed or diverged"):
        register("diverged", promote=True)
    assert register("collapsed", "worst") == "worst"


def test_delayed_promotion_does_not_replace_better_champion(register, store, shapes):
    """In this interleaving, a plain read-then-write would promote the lower-scoring version."""
    model = RegisteredModel(store, NAME)
    register("middle")
    store.client.delete_registered_model_alias(NAME, "champion")
    register("worst")
    # "middle" has outscored "worst", but its promotion is delayed.
    win_tokens, delayed_version = model.get_win_tokens(), model.list_versions()[0]
    register("best")
    model.promote_best(delayed_version, f"val_knn.{shapes.info.hash}", win_tokens)
    assert warplab.pull(CHAMPION, "champion").record.name == "best"


def test_register_is_idempotent(project, pretrained, shapes, store, get_runs):
    shutil.copytree(pretrained.folder, "run")
    (first,) = warplab.register("run", shapes.folder, out="first.json")
    assert warplab.register("run", shapes.folder, out="second.json") == [first]
    assert Path("first.json").read_text() == Path("second.json").read_text()
    assert json.loads(Path("first.json").read_text())["models"][0]["version"] == 1
    assert first.score == pretrained.metrics["val"]["knn"][pretrained.metrics["layer"]]
    (version,) = RegisteredModel(store, NAME).list_versions()
    assert version.run_id == get_runs(store.client)[pretrained.record.id].info.run_id


def test_pulled_run_has_no_images_or_user_files_and_keeps_its_version(project, pretrained, shapes):
    shutil.copytree(pretrained.folder, "run")
    Path("run/private.txt").write_text("notes")
    (first,) = warplab.register("run", shapes.folder)
    pulled = warplab.pull(first.uri, "pulled")
    assert {p.name for p in pulled.folder.iterdir()} == {
        p.name for p in pretrained.folder.iterdir()
    } - {"preview.png", "ambiguity.npz"}
    assert (pulled.folder / WEIGHTS).read_bytes() == (pretrained.folder / WEIGHTS).read_bytes()
    assert warplab.register("pulled", shapes.folder) == [replace(first, run="pulled")]


def test_classifiers_use_separate_model_name_and_metric(project, pretrained, shapes, make_config):
    settings = {"transfer.precision": "float32", "transfer.control": False}
    run = warplab.transfer(pretrained.folder, shapes.folder, "a", make_config(settings))
    warplab.transfer(pretrained.folder, shapes.folder, "b", make_config({"subset.merge_val": True}))
    encoder, held_out, leaky = warplab.register([pretrained.folder, "a", "b"], shapes.folder)
    assert (encoder.name, held_out.name) == (NAME, f"{NAME}-classifier")
    assert held_out.score == run.metrics["val"]["accuracy"]["finetune-block3"]
    assert (leaky.score, leaky.champion) == (None, held_out.version)
    with pytest.raises(warplab.WarplabError, match="another kind of model"):
        warplab.register("a", shapes.folder, name=NAME)


@pytest.mark.parametrize("relocate", [shutil.move, shutil.copytree])
def test_moved_or_copied_project_uses_only_new_directory(
    register, project, get_runs, monkeypatch, relocate
):
    register("worst")
    before = sorted(project.rglob("*")) if relocate is shutil.copytree else []
    monkeypatch.chdir(relocate(project, project.with_name("elsewhere")))

    assert register("best") == "best"
    assert warplab.pull(f"models:/{NAME}/1", "old").record.name == "worst"
    assert sorted(project.rglob("*")) == before
    with open_store() as store:
        runs = get_runs(store.client).values()
        assert [Path.cwd().as_uri() in run.info.artifact_uri for run in runs] == [True, True]


def test_register_rejects_directory_without_model(project, models, shapes):
    with pytest.raises(warplab.WarplabError, match="has no encoder"):
        warplab.register([models["best"], shapes.folder], shapes.folder)


def test_register_rejects_invalid_name(register):
    with pytest.raises(warplab.WarplabError, match="not a valid model name"):
        register("best", name="a/b")


def test_register_does_not_overwrite_its_input(register, models):
    with pytest.raises(warplab.WarplabError, match="among this command's inputs"):
        register("best", out=models["best"] / "run.json")


def test_error_for_empty_registry_suggests_register(project):
    with pytest.raises(warplab.WarplabError, match="run `warplab register` first"):
        warplab.load(CHAMPION)


def test_errors_for_unknown_uris_list_the_alternatives(register):
    register("worst")
    for uri, message in {
        "models:/typo@champion": f"use one of {NAME}",
        f"models:/{NAME}/2": "has @champion, /1",
        f"models:/{NAME}@other": "has @champion, /1",
        f"models:/{NAME}": "has no version or alias",
    }.items():
        with pytest.raises(warplab.WarplabError, match=message):
            warplab.load(uri)


def test_pull_does_not_overwrite_trained_run(project, models):
    with pytest.raises(warplab.WarplabError, match="the output of `pretrain`"):
        warplab.pull(CHAMPION, models["best"])


def test_load_reports_missing_artifacts(register):
    register("worst")
    shutil.rmtree("mlruns")
    with pytest.raises(warplab.WarplabError, match="are missing from"):
        warplab.load(f"models:/{NAME}/latest")


def test_load_outside_a_project_creates_no_database():
    with pytest.raises(warplab.WarplabError, match="no registry at"):
        warplab.load(CHAMPION)
    assert not Path("mlflow.db").exists()
