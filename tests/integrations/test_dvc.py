"""The DVC pipelines, run end to end with git and MLflow in projects created by `init`."""

import json
import os
import re
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from ruamel.yaml import YAML
from s3 import KEY, SECRET, s3_server

import warplab
from warplab.core.config.loading import read_yaml
from warplab.core.manifest import FILE_MANIFEST
from warplab.core.runs import Run

pytestmark = pytest.mark.slow

SOURCE = "pipelines/inputs/dvc.yaml:source"
CHAMPION = "models:/warplab-shapes@champion"


def run_command(directory, *command, fails=False, **variables):
    environment = dict(os.environ)
    environment["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    for role in ("AUTHOR", "COMMITTER"):
        environment |= {f"GIT_{role}_NAME": "Test", f"GIT_{role}_EMAIL": "test@example.com"}
    result = subprocess.run(
        command,
        cwd=directory,
        env=environment | variables,
        stdin=subprocess.DEVNULL,
        capture_output=True,
    )
    output = (result.stdout + result.stderr).decode()
    assert bool(result.returncode) == fails, output
    return output


def run_dvc_repro(directory, *targets):
    """Run `dvc repro` and return the names of the executed stages."""
    return re.findall(r"Running stage '(.+)':", run_command(directory, "dvc", "repro", *targets))


def get_stale_stages(directory):
    return set(json.loads(run_command(directory, "dvc", "status", "--json", "dvc.yaml")))


def commit_all(directory):
    run_command(directory, "git", "add", "--all")
    run_command(directory, "git", "commit", "--message", "More")


def create_project(directory, source, **settings):
    warplab.init(directory)
    params = dict(read_yaml(directory / "params.yaml"))
    params["data"] |= {"source": source, "val_fraction": 0.1, "test_fraction": 0.2}
    params["pretrain"] |= {"method": "regression", "epochs": 2, "foundation": None}
    params["transfer"] |= {"mode": "finetune", "epochs": 1}
    YAML().dump(params | {"device": "cpu", **settings}, directory / "params.yaml")
    return directory


def list_tracked_runs(directory):
    with closing(sqlite3.connect(directory / "mlflow.db")) as database:
        return [name for (name,) in database.execute("select name from runs")]


def read_registry(project_directory):
    with closing(sqlite3.connect(project_directory / "mlflow.db")) as database:
        return {
            "versions": database.execute("select name, version from model_versions").fetchall(),
            "aliases": database.execute("select * from registered_model_aliases").fetchall(),
        }


@pytest.fixture(scope="module")
def project(tmp_path_factory, shapes_directory):
    """A project whose pipeline has run, and whose dvc.lock is committed."""
    directory = create_project(
        tmp_path_factory.mktemp("my project"), "shapes", compare=["regression"]
    )
    shutil.copytree(shapes_directory, directory / "shapes")
    run_command(directory, "dvc", "add", "shapes")
    commit_all(directory)
    assert run_dvc_repro(directory)[-2:] == ["register", "report"]
    assert run_command(directory, "git", "status", "--porcelain") == "?? dvc.lock\n"
    commit_all(directory)
    return directory


@pytest.fixture
def project_copy(project, tmp_path):
    """A copy of `project` that a test may modify."""
    return shutil.copytree(project, tmp_path / "copy", symlinks=True)


def assert_champion_is_the_projects_encoder(directory, output_directory):
    run_command(directory, "warplab", "pull", CHAMPION, "--out", str(output_directory))
    trained_weights = directory / "runs/pretrain/regression/encoder.safetensors"
    assert (output_directory / "encoder.safetensors").read_bytes() == trained_weights.read_bytes()


def test_pipeline_registers_its_encoder_as_champion(project, tmp_path):
    assert_champion_is_the_projects_encoder(project, tmp_path / "pulled")


def test_summary_names_the_champion_and_the_baselines(project):
    text = (project / "reports/summary.txt").read_text()
    assert all(word in text for word in ("regression", "untrained", "pixels", "scratch", CHAMPION))
    assert text.startswith("The champion classifier is finetune-regression")


def test_second_repro_runs_only_source_stage(project):
    assert not get_stale_stages(project)
    assert run_dvc_repro(project) == [SOURCE]
    assert not run_command(project, "git", "status", "--porcelain")


def test_dvc_metrics_shows_rounded_score_and_interval(project):
    run = Run.open(project / "runs/evaluate/regression")
    expected_score = run.metrics["test"]["knn"][run.details.layer]
    output = run_command(project, "dvc", "metrics", "diff", "--all", "--json")
    metrics = json.loads(output)["reports/metrics.json"]
    (key,) = (key for key in metrics if key.endswith(".regression.test.knn"))
    assert all(key.startswith("images-") for key in metrics)
    metric_diff = metrics[key]
    # A score on only 24 images has no decimals.
    assert metric_diff["old"] == metric_diff["new"] == round(expected_score)
    interval = metrics[f"{key}_interval"]
    assert interval["new"] == run.scores.get_headline().interval_text


def test_dvc_plots_shows_the_loss_curve(project, tmp_path):
    run_command(project, "dvc", "plots", "show", "--out", str(tmp_path))
    assert "reports/curves/regression.json" in (tmp_path / "index.html").read_text()


@pytest.fixture(scope="module")
def clone(project, tmp_path_factory):
    """A git clone of `project`, after `dvc pull` from S3."""
    tmp_path = tmp_path_factory.mktemp("team")
    clone = tmp_path / "clone"
    run_command(tmp_path, "git", "clone", str(project), str(clone))
    with s3_server(tmp_path / "s3") as endpoint:
        for directory, transfer in ((project, "push"), (clone, "pull")):
            (directory / ".dvc/config.local").write_text(
                f"['remote \"team\"']\nurl = s3://dvc\nendpointurl = {endpoint}\n"
                f"access_key_id = {KEY}\nsecret_access_key = {SECRET}\n"
            )
            run_command(directory, "dvc", transfer, "--remote", "team")
    return clone


def test_clone_populates_its_registry_without_training(clone, tmp_path):
    executed_stages = run_dvc_repro(clone)
    assert "register" in executed_stages
    assert not [
        name for name in executed_stages if name.startswith(("pretrain", "evaluate", "transfer"))
    ]
    assert_champion_is_the_projects_encoder(clone, tmp_path / "pulled")


def test_new_images_in_a_clone_keep_the_pulled_splits(clone, tmp_path):
    clone = shutil.copytree(clone, tmp_path / "copy", symlinks=True)

    def read_splits():
        files = (clone / "data/prepared").glob("*/paths.json")
        return {(path, file.parent.name) for file in files for path in json.loads(file.read_text())}

    before, rng = read_splits(), np.random.default_rng(0)
    for index in range(120):
        image = Image.fromarray(rng.integers(0, 256, (16, 16, 3), np.uint8))
        image.save(clone / f"shapes/box/new{index}.png")
    run_dvc_repro(clone, "prepare")
    assert before < read_splits()


@pytest.mark.parametrize(
    ("change", "stages"),
    [
        ({"data": {"flip": False}}, {"prepare"}),
        ({"methods": {"regression": {"shear": 9}}}, {"pretrain@regression"}),
        ({"methods": {"rotnet": {"gamma": 3}}, "pretrain": {"checkpoint_seconds": 5}}, set()),
        (
            {"pretrain": {"method": "rotnet"}, "evaluate": {"k": 3}},
            {"choose", "evaluate@regression"},
        ),
        (
            {"subset": {"merge_val": True}},
            {"pretrain@regression", "evaluate@regression", "transfer"},
        ),
    ],
)
def test_dvc_status_lists_stages_that_depend_on_changed_setting(project, change, stages):
    def merge_settings(old, new):
        if not isinstance(old, dict):
            return new
        return old | {key: merge_settings(old.get(key), value) for key, value in new.items()}

    YAML().dump(merge_settings(read_yaml(project / "params.yaml"), change), project / "params.yaml")
    try:
        assert get_stale_stages(project) == stages
    finally:
        run_command(project, "git", "checkout", "params.yaml")


def write_user_notes(directory):
    """Write a note in each output directory; return a function that lists the lost notes."""
    output_roots = [directory / root for root in ("data", "runs", "reports")]
    descendants = [
        path for root in output_roots for path in root.rglob("*") if "/." not in str(path)
    ]
    notes = [path / "notes.txt" for path in (*output_roots, *descendants) if path.is_dir()]
    for note in notes:
        note.write_text(str(note))
    return lambda: [note for note in notes if not note.exists() or note.read_text() != str(note)]


def test_no_dvc_command_deletes_a_users_files(project_copy):
    list_lost_notes = write_user_notes(project_copy)
    stages = ("prepare", "pretrain@regression", "transfer", "report")
    (project_copy / "runs/transfer/latest").symlink_to("nowhere")
    assert not get_stale_stages(project_copy)
    (project_copy / "reports/report.html").unlink()
    for command in (
        ("repro", "--single-item", "--force", *stages),
        ("exp", "run", "-S", "transfer.epochs=2"),
        ("checkout", "--force"),
    ):
        run_command(project_copy, "dvc", *command)
        assert not list_lost_notes()
    run_command(project_copy, "git", "reset", "--hard")
    shutil.rmtree(project_copy / ".dvc/cache")
    run_command(project_copy, "dvc", "checkout", "--force", fails=True)
    assert not list_lost_notes()


def test_repro_replaces_outputs_that_dvc_restored(project_copy):
    for manifest in project_copy.rglob(FILE_MANIFEST):  # as in a clone, or a project of 297502b
        manifest.unlink()
    (project_copy / "dvc.lock").unlink()  # so that only DVC's cache has the hashes
    assert run_dvc_repro(project_copy)[-2:] == ["register", "report"]


@pytest.mark.parametrize(
    ("source", "image_directory", "is_rejected"),
    [
        ("data", "data/prepared", True),
        ("runs", "runs/transfer", True),
        ("runs/inputs", "runs/inputs/box", False),
        ("list.csv", "data/prepared/train", False),
    ],
)
def test_source_images_in_output_directories_are_preserved(
    tmp_path, shapes_directory, source, image_directory, is_rejected
):
    directory = create_project(tmp_path / "project", source, compare=["regression"])
    images = sorted(
        Path(shutil.copytree(shapes_directory / "box", directory / image_directory)).iterdir()
    )
    (directory / "list.csv").write_text("\n".join(["path", *map(str, images)]))
    for command in (("repro",), ("repro", "--single-item"), ("exp", "run")):
        output = run_command(directory, "dvc", *command, "prepare", fails=is_rejected)
        assert all(image.exists() for image in images)
    assert ("move the input elsewhere" in output) == is_rejected


def test_user_file_at_output_path_fails_stage_and_is_preserved(tmp_path, shapes_directory):
    directory = create_project(tmp_path / "project", str(shapes_directory), compare=["regression"])
    (user_file := directory / "data/prepared/train/labels.npy").parent.mkdir(parents=True)
    user_file.write_text("mine")
    assert "labels.npy was not made by" in run_command(directory, "dvc", "repro", fails=True)
    assert user_file.read_text() == "mine"


def test_tuning_pipeline_checkpoints_are_versioned(project_copy, tmp_path):
    clone = tmp_path / "clone"
    params = read_yaml(project_copy / "params.yaml") | {"tune": {"trials": 2, "checks": 1}}
    YAML().dump(params, project_copy / "params.yaml")
    assert len(run_dvc_repro(project_copy, "pipelines/tuning/dvc.yaml")) == 6
    assert run_dvc_repro(project_copy, "pipelines/tuning/dvc.yaml") == [SOURCE]
    (project_copy / "runs/tuning/pretrain/encoder.safetensors").unlink()
    assert run_dvc_repro(project_copy, "pipelines/tuning/dvc.yaml:pretrain")[1:] == [
        "pipelines/tuning/dvc.yaml:pretrain"
    ]
    list_lost_notes = write_user_notes(project_copy)
    run_command(project_copy, "dvc", "checkout", "--force")
    assert not list_lost_notes()
    run_command(
        project_copy, "dvc", "remote", "add", "--default", "storage", str(tmp_path / "storage")
    )
    commit_all(project_copy)
    run_command(project_copy, "dvc", "push")
    run_command(tmp_path, "git", "clone", str(project_copy), str(clone))
    run_command(clone, "dvc", "pull")  # succeeds although two other pipelines have never run
    for model in ("pretrain", "study/trials/0000"):
        weights = f"runs/tuning/{model}/encoder.safetensors"
        assert (clone / weights).read_bytes() == (project_copy / weights).read_bytes()
    assert "is up to date" in run_command(clone, "dvc", "repro", "pipelines/tuning/dvc.yaml")


def test_temp_experiment_applies_ablation_pipeline_outputs(project_copy):
    one_cell = {"ablate": {"seeds": [0], "grid": {"evaluate.k": [1]}}}
    YAML().dump(read_yaml(project_copy / "params.yaml") | one_cell, project_copy / "params.yaml")
    commit_all(project_copy)
    run_command(
        project_copy, "dvc", "exp", "run", "--temp", "-n", "a", "pipelines/ablation/dvc.yaml"
    )
    run_command(project_copy, "dvc", "exp", "apply", "a")
    assert list(project_copy.glob("runs/ablation/cells/*/encoder.safetensors"))


def test_queued_experiment_logs_to_the_projects_database(project):
    before = list_tracked_runs(project)
    change = "pretrain.backbone=wrn-16-1"
    run_command(project, "dvc", "exp", "run", "--queue", "-S", change, "pretrain@regression")
    run_command(project, "dvc", "exp", "run", "--run-all")
    (new,) = set(list_tracked_runs(project)) - set(before)
    assert "wrn-16-1" in new


@pytest.mark.parametrize("mode", ["workspace", "temp", "queue"])
def test_experiment_logs_runs_and_registers_only_after_apply_and_repro(project_copy, mode):
    registry, run_names = read_registry(project_copy), list_tracked_runs(project_copy)
    options = {"workspace": [], "temp": ["--temp", "-n", "a"], "queue": ["--queue", "-n", "a"]}
    run_command(
        project_copy, "dvc", "exp", "run", *options[mode], "-S", "transfer.labels_per_class=3"
    )
    if mode == "queue":
        run_command(project_copy, "dvc", "exp", "run", "--run-all")
    if mode != "workspace":
        run_command(project_copy, "dvc", "exp", "apply", "a")
    assert read_registry(project_copy) == registry
    assert len(list_tracked_runs(project_copy)) == len(run_names) + 1
    summary = (project_copy / "reports/summary.txt").read_text()
    assert summary.startswith("The classifier finetune-regression") and "champion" not in summary
    assert "warplab predict runs/transfer IMAGES" in summary

    assert run_dvc_repro(project_copy)[-2:] == ["register", "report"]
    assert len(read_registry(project_copy)["versions"]) == len(registry["versions"]) + 1
    assert run_dvc_repro(project_copy) == [SOURCE]


def test_pipeline_completes_on_unlabeled_images_and_reruns_for_new_image(
    tmp_path, shapes_directory
):
    photos = tmp_path / "Ann's $(photos)"
    shutil.copytree(shapes_directory / "disc", photos)
    directory = create_project(
        tmp_path / "project", str(photos), compare=["rotnet"], tracking=False
    )
    assert run_dvc_repro(directory)[-1] == "report"
    assert json.loads((directory / "runs/chosen.json").read_text())["method"] == "rotnet"
    summary = (directory / "reports/summary.txt").read_text()
    assert "label-free" in summary and "warplab embed runs/pretrain/rotnet IMAGES" in summary
    assert not (directory / "mlflow.db").exists()
    assert run_dvc_repro(directory) == [SOURCE]
    YAML().dump(
        read_yaml(directory / "params.yaml") | {"tracking": True}, directory / "params.yaml"
    )
    assert run_dvc_repro(directory) == [SOURCE, "register", "report"]
    assert len(read_registry(directory)["versions"]) == 1
    run_command(directory, "dvc", "plots", "show")
    Image.new("RGB", (16, 16), "red").save(photos / "new.png")
    assert get_stale_stages(directory) == {"prepare"}
    assert run_dvc_repro(directory, "prepare") == [SOURCE, "prepare"]
    assert "pretrain@rotnet" in get_stale_stages(directory)


def test_pipeline_runs_without_and_then_with_foundation_model(
    tmp_path, shapes_directory, foundation, offline_hub
):
    files = sorted(shapes_directory.glob("*/*"), key=lambda file: int(file.stem))
    rows = [f"{file},{file.parent.name if index < 15 else ''}" for index, file in enumerate(files)]
    Path("shapes.csv").write_text("\n".join(["path,label", *rows]))
    directory = warplab.init(tmp_path / "project", source="shapes.csv")
    params = read_yaml(directory / "params.yaml") | {"tracking": False}
    params["pretrain"] |= {"epochs": 2, "size": 32}
    YAML().dump(params, directory / "params.yaml")
    run_command(directory, "dvc", "repro", HF_HUB_OFFLINE="1", HF_HUB_CACHE=str(tmp_path / "empty"))
    text = (directory / "reports/summary.txt").read_text()
    assert text.startswith("The classifier warp")
    assert (
        "adapt was not run. Cannot download" in text and "foundation model is unavailable" in text
    )

    params["pretrain"]["foundation"] = foundation
    YAML().dump(params, directory / "params.yaml")
    output = run_command(directory, "dvc", "repro")
    assert "The classifier is built on" in output
    text = (directory / "reports/summary.txt").read_text()
    assert "was not run" not in text and "\nfoundation " in text
    command = text.splitlines()[-1].replace("IMAGES", str(shapes_directory))
    assert "Wrote 120 images" in run_command(directory, *command.split())
    lineage = Run.open(directory / "runs/transfer").record.lineage
    assert {"candidate 3", "foundation"} < lineage.inputs.keys() and not get_stale_stages(directory)


def test_optional_pipelines_load_and_quote_their_options(tmp_path):
    directory = create_project(tmp_path / "project", "mnist-5k")
    (directory / "pipelines/paper/params.yaml").write_text("options: {recipe: 'a; b'}")
    output = run_command(
        directory, "dvc", "repro", "--all-pipelines", "--dry", "--allow-missing", "--force"
    )
    assert "warplab reproduce --recipe 'a; b'" in output
    assert "warplab ablate" in output
    assert "--params runs/tuning/study/best.yaml" in output
