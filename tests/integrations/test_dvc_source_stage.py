"""The first stage, which validates the settings and hashes what DVC cannot track."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest

import warplab
from warplab.api import stages
from warplab.api.stages.dependency_hashes import LAYOUT
from warplab.core.errors import WarplabError


def test_new_weights_at_the_same_path_rerun_pretraining(pretrained, make_config):
    config, input_hashes = make_config({"pretrain.init": "start"}), []
    shutil.copytree(pretrained.folder, "start")
    for layer in ("block1", "block2"):
        encoder = warplab.load("start")
        encoder.spec = replace(encoder.spec, layer=layer)
        encoder.save(Path("start"))
        stages.source(config, LAYOUT)
        input_hashes.append(
            {file.stem: file.read_text() for file in Path("runs/.inputs").glob("*.json")}
        )
    changed = {name for name in input_hashes[0] if input_hashes[0][name] != input_hashes[1][name]}
    assert changed == {"pretrain", "ablate", "reproduce", "tune"}


def test_experiment_copy_finds_untracked_images(shapes_directory, make_config, monkeypatch):
    monkeypatch.setenv("DVC_ROOT", str(shapes_directory.parent))
    stages.source(make_config({"data.source": shapes_directory.name}), LAYOUT)
    assert Path(shapes_directory.name).samefile(shapes_directory)


def test_registry_file_is_deleted_when_database_is_missing(make_config):
    registry_file = Path("reports/registry.json")
    registry_file.parent.mkdir()
    registry_file.write_text('{"format_version": 1, "models": [{"name": "warplab-shapes"}]}')
    stages.source(make_config({"tracking": True}), LAYOUT)
    assert not registry_file.exists()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"pretrain.init": "runs/pretrain/regression"}, "the pipeline writes"),
        ({"compare": []}, "compare is empty"),
    ],
)
def test_unsupported_pipeline_settings_are_rejected(make_config, settings, message):
    with pytest.raises(WarplabError, match=message):
        stages.source(make_config(settings), LAYOUT)
