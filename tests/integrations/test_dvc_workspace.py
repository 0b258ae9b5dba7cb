"""Experiments in DVC's temporary copy of a project prepare the same data as its workspace."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from ruamel.yaml import YAML

import warplab
from warplab.api import stages
from warplab.api.stages.dependency_hashes import LAYOUT
from warplab.core.config.loading import read_yaml

IMAGE_COUNT = 30


def run_command(*command):
    result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def write_table(path, indices, label, prefix=""):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    rows = [f"{prefix}{index}.png,{label}" for index in indices]
    Path(path).write_text("\n".join(["path,label", *rows]) + "\n")


def read_prepared_labels():
    """Return {file name: class name, or None} for every prepared image."""
    classes, labels = json.loads(Path("data/prepared/dataset.json").read_text())["classes"], {}
    for file in Path("data/prepared").glob("*/paths.json"):
        if paths := json.loads(file.read_text()):
            for path, index in zip(paths, np.load(file.with_name("labels.npy")), strict=True):
                labels[Path(path).name] = classes[index] if index >= 0 else None
    return labels


def build_expected_labels(**indices_by_label):
    labels = {f"{index}.png": None for index in range(IMAGE_COUNT)}
    for label, indices in indices_by_label.items():
        labels |= {f"{index}.png": label for index in indices}
    return labels


def read_label_files():
    assert not any(path.is_symlink() for path in Path("labels").rglob("*"))
    return {path: path.read_bytes() for path in Path("labels").rglob("*") if path.is_file()}


@pytest.fixture
def workspace(tmp_path, shapes_directory, monkeypatch):
    """A directory whose `images/` has IMAGE_COUNT unlabeled images."""
    (images := tmp_path / "project/images").mkdir(parents=True)
    for index in range(IMAGE_COUNT):
        shutil.copy(next(shapes_directory.glob(f"*/{index}.png")), images)
    monkeypatch.chdir(images.parent)
    return images.parent


@pytest.fixture
def project(workspace, monkeypatch, offline_hub):
    """`workspace` as a project with committed, modified, deleted, staged and new tables."""
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    for role in ("AUTHOR", "COMMITTER"):
        monkeypatch.setenv(f"GIT_{role}_NAME", "Test")
        monkeypatch.setenv(f"GIT_{role}_EMAIL", "test@example.com")
    warplab.init(".", source="images")
    params = read_yaml(Path("params.yaml")) | {"compare": ["warp"], "tracking": False}
    params["pretrain"] |= {"method": "warp", "foundation": None}
    YAML().dump(params, Path("params.yaml"))
    prepare_stage = read_yaml(Path("dvc.yaml"))["stages"]["prepare"]
    YAML().dump({"stages": {"prepare": prepare_stage}}, Path("dvc.yaml"))  # nothing is trained
    write_table("labels/committed.csv", [0, 1], "a")
    write_table("labels/modified.csv", [2, 3], "a")
    write_table("labels/deleted.csv", [4, 5], "a")
    run_command("git", "add", "dvc.yaml", "params.yaml", "labels", "images/0.png", "images/1.png")
    run_command("git", "commit", "--message", "Add labels")
    write_table("labels/modified.csv", [2, 3], "b")
    Path("labels/deleted.csv").unlink()
    write_table("labels/staged.csv", [6, 7], "b")
    run_command("git", "add", "labels/staged.csv")
    write_table("labels/round 2/untracked.csv", [8, 9], "c")
    Path("labels/notes.txt").write_text("not a table")


@pytest.mark.slow
def test_temp_experiment_reads_the_workspace_labels_and_apply_keeps_them(project, workspace):
    write_table("labels/absolute.csv", [10, 11], "c", prefix=f"{workspace}/images/")
    label_files = read_label_files()
    run_command("dvc", "exp", "run", "--temp", "--name", "a")
    assert not Path("data").exists()
    run_command("dvc", "exp", "apply", "a")
    expected = build_expected_labels(a=[0, 1], b=[2, 3, 6, 7], c=[8, 9, 10, 11])
    assert read_prepared_labels() == expected
    assert read_label_files() == label_files


@pytest.mark.slow
def test_queued_experiment_keeps_its_version_of_tracked_tables(project):
    label_files = read_label_files()
    run_command("dvc", "exp", "run", "--queue", "--name", "a")
    write_table("labels/modified.csv", [2, 3], "c")
    write_table("labels/deleted.csv", [4, 5], "c")  # in the copy's git index, and linked there
    label_files[Path("labels/deleted.csv")] = Path("labels/deleted.csv").read_bytes()
    run_command("dvc", "exp", "run", "--run-all")
    run_command("dvc", "exp", "apply", "a")
    assert read_prepared_labels() == build_expected_labels(a=[0, 1], b=[2, 3, 6, 7], c=[4, 5, 8, 9])
    assert read_label_files() == label_files


@pytest.fixture
def enter_copy(workspace, monkeypatch):
    """Return a function that enters an experiment's copy with the given tracked files."""

    def enter_experiment_copy(*tracked_files):
        (copy := workspace / ".dvc/tmp/exps/copy").mkdir(parents=True)
        for name in tracked_files:
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(workspace / name, copy / name)
        monkeypatch.chdir(copy)
        monkeypatch.setenv("DVC_ROOT", str(workspace))
        run_command("git", "init")

    return enter_experiment_copy


def prepare_labels(config):
    stages.source(config, LAYOUT)
    stages.prepare(config)
    return read_prepared_labels()


@pytest.mark.parametrize("is_edited_after_queueing", [False, True])
def test_copy_finds_untracked_images_of_a_tracked_table(
    workspace, enter_copy, make_config, is_edited_after_queueing
):
    write_table("tables/source.csv", range(IMAGE_COUNT), "", prefix="../images/")
    enter_copy("tables/source.csv")
    if is_edited_after_queueing:
        write_table(workspace / "tables/source.csv", range(IMAGE_COUNT), "a", prefix="../images/")
    assert (
        prepare_labels(make_config({"data.source": "tables/source.csv"})) == build_expected_labels()
    )


def test_copy_resolves_relative_paths_outside_the_project(enter_copy, make_config, pretrained):
    Path("images").rename("../images")
    Path("../labels.csv").write_text("path,label\n0.png,a\n1.png,b\n")
    shutil.copytree(pretrained.folder, "../model")
    enter_copy()
    paths = {"data.source": "../images", "data.labels": "../labels.csv"}
    config = make_config(paths | {"pretrain.init": "../model"})
    assert prepare_labels(config) == build_expected_labels(a=[0], b=[1])
    stages.pretrain(config, "regression")
    assert Path("runs/pretrain/regression/encoder.safetensors").stat().st_size


@pytest.mark.parametrize("is_edited_after_queueing", [False, True])
def test_copy_writes_no_output_into_a_workspace_source_directory(
    workspace, enter_copy, make_config, is_edited_after_queueing
):
    Path("images").rename("data")
    Path("labels.csv").write_text("path,label\n0.png,a\n1.png,b\n")
    enter_copy("labels.csv")
    if is_edited_after_queueing:
        write_table(workspace / "labels.csv", [0, 1], "b")
    config = make_config({"data.source": "data", "data.labels": "labels.csv"})
    assert prepare_labels(config) == build_expected_labels(a=[0], b=[1])
    assert not (workspace / "data/prepared").exists()
