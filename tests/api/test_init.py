"""Creating and upgrading a project."""

import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from warplab.api.project import init
from warplab.core.config.loading import load_config, read_yaml
from warplab.core.environment import PACKAGE
from warplab.core.errors import WarplabError

ROOT = Path(__file__).parents[2]
USER_EDITED_FILES = (
    *(".dvc/.gitignore", ".dvc/config", ".dvcignore", ".gitignore", "params.yaml"),
    *(f"pipelines/{name}/params.yaml" for name in ("ablation", "paper", "tuning")),
)


def run_git(*arguments):
    return subprocess.check_output(["git", *arguments], text=True).splitlines()


def test_new_project_is_committed_without_a_git_identity(monkeypatch, tmp_path):
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(tmp_path / "none"))
    monkeypatch.chdir(init("new/project"))
    assert {"dvc.yaml", "params.yaml", "pipelines/paper/dvc.yaml"} < set(run_git("ls-files"))
    assert not run_git("status", "--porcelain")
    assert "analytics = false" in Path(".dvc/config").read_text()


def test_user_files_are_neither_changed_nor_committed(capsys):
    Path("params.yaml").write_text("seed: 7\n")
    Path("secret.txt").touch()
    init()
    init()
    assert Path("params.yaml").read_text() == "seed: 7\n"
    assert "Kept your params.yaml" in capsys.readouterr().err
    assert run_git("status", "--porcelain") == ["?? params.yaml", "?? secret.txt"]


def test_existing_repository_gets_no_commit():
    run_git("init")
    init()
    assert not run_git("rev-list", "--all")
    assert Path("dvc.yaml").exists()


def test_recipe_is_written_into_the_commented_params(monkeypatch):
    expected = load_config(recipe="paper-quick")
    monkeypatch.chdir(init("project", recipe="paper-quick"))
    assert load_config() == expected
    assert "# degrees" in Path("params.yaml").read_text()


@pytest.mark.parametrize("source", ["project/my: photos #1", "2024"])
def test_source_argument_configures_the_project(source, monkeypatch, offline_hub):
    Path(source).mkdir(parents=True)
    images = Path(source).resolve()
    monkeypatch.chdir(init("project", source=source))
    config = load_config()
    assert Path(config.data.source).resolve() == images
    assert Path(config.data.source).is_absolute() == (source == "2024")
    assert (config.compare, config.choose) == (["frozen", "adapt", "warp"], "best")


def test_project_with_a_foundation_model_trains_nothing_from_scratch(monkeypatch):
    Path("images").mkdir()
    monkeypatch.setattr("warplab.models.resolver._hash_cached_weights", lambda _: "hash")
    monkeypatch.chdir(init("project", source="images"))
    assert load_config().compare == ["frozen", "adapt"]


@pytest.mark.parametrize(
    ("directory", "options", "message"),
    [
        ("project", {"recipe": "papre"}, "no recipe"),
        ("project", {"source": "absent"}, "'absent'"),
        ("images/project", {"source": "images"}, "inside its source"),
        (".", {"recipe": "paper"}, "move it away"),
        ("params.yaml", {}, "is a file"),
        ("project", {"classes": "cat"}, "at least 2"),
        (".", {"classes": "cat,dog"}, "set data.class_names in it"),
    ],
)
def test_invalid_arguments_are_rejected_before_any_write(directory, options, message, offline_hub):
    Path("params.yaml").touch()
    Path("images").mkdir()
    with pytest.raises(WarplabError, match=message):
        init(directory, **options)
    assert sorted(path.name for path in Path().rglob("*")) == ["images", "params.yaml"]


def test_init_copies_no_file_from_an_edited_checkout(tmp_path):
    checkout = tmp_path / "checkout"
    shutil.copytree(PACKAGE, checkout / "src/warplab")
    for name in USER_EDITED_FILES:
        (checkout / name).parent.mkdir(parents=True, exist_ok=True)
        (checkout / name).write_text("seed: 7  # private edit\n")
    environment = os.environ | {"PYTHONPATH": str(checkout / "src")}
    for arguments in (["../plain"], ["../recipe", "--recipe", "gpu"]):
        command = [sys.executable, "-m", "warplab", "init", *arguments]
        subprocess.run(command, cwd=checkout, env=environment, check=True)
    for project in ("plain", "recipe"):
        for name in USER_EDITED_FILES:
            assert "private edit" not in Path(project, name).read_text()
        assert load_config(params=Path(project, "params.yaml")).seed == 0


def test_distributions_include_no_user_edited_file():
    pyproject = tomllib.loads((ROOT / "pyproject.toml").read_text())
    targets = pyproject["tool"]["hatch"]["build"]["targets"]
    wheel_files = set(targets["wheel"]["force-include"])
    assert not wheel_files & set(USER_EDITED_FILES)
    # Hatch adds the metadata files to an sdist by itself.
    metadata_files = {"LICENSE", "README.md", "pyproject.toml"}
    assert set(targets["sdist"]["only-include"]) == (wheel_files - metadata_files) | {"src/warplab"}


def test_upgrade_of_current_project_changes_nothing(monkeypatch, capsys):
    monkeypatch.chdir(init("project"))
    init(upgrade=True)
    assert capsys.readouterr().err == ""
    assert not run_git("status", "--porcelain")


def test_upgrade_replaces_a_pipeline_and_keeps_every_backup():
    expected = (init() / "dvc.yaml").read_text()
    for text in ("# first", "# second"):
        Path("dvc.yaml").write_text(text)
        init(upgrade=True)
    assert Path("dvc.yaml").read_text() == expected
    assert Path("dvc.yaml.old").read_text() == "# first"
    assert Path("dvc.yaml.old1").read_text() == "# second"


def test_upgrade_adds_the_keys_that_the_pipelines_depend_on():
    Path("params.yaml").write_text("seed: 7  # comment\n")
    init(upgrade=True)
    params = read_yaml(Path("params.yaml"))
    assert params["pretrain"]["size"] == "auto" and "warp" in params["methods"]
    assert "seed: 7  # comment" in Path("params.yaml").read_text()


@pytest.mark.parametrize(
    "classes",
    [
        ["no", "07", "null", "a, b", "c: d #e", 'f"\\', "猫", "${seed}"],
        {"no": "yes", "07": None, "[a]": "a tile: #1, " * 30 + "${seed}"},
    ],
)
def test_classes_are_written_as_strings_that_dvc_reads(classes, monkeypatch):
    from dvc.repo import Repo

    monkeypatch.chdir(init("project", classes=classes))
    assert load_config().data.class_names == classes
    assert "null: from the labels" in Path("params.yaml").read_text("utf-8")
    with Repo() as repo:
        (params,) = repo.stage.get_target("prepare").params
        assert params.read_params()["data"]["class_names"] == classes


def test_classes_option_takes_comma_separated_names():
    Path("images").mkdir()
    arguments = ["init", "project", "--source", "images", "--classes", "cat, great dane"]
    subprocess.run([sys.executable, "-m", "warplab", *arguments], check=True)
    assert load_config(params="project/params.yaml").data.class_names == ["cat", "great dane"]
