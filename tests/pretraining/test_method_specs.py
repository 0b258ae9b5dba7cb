"""The methods' declarations of the models that they read and the files that they write."""

from pathlib import Path
from typing import get_args

import pytest

from warplab.api.stages.outputs import check_output_directory, mark_finished
from warplab.core.config.method_specs import (
    METHOD_ARTIFACTS,
    METHOD_SPECS,
    get_initial_model_key,
    get_teacher_reference,
    reads_only_foundation,
)
from warplab.core.config.methods import MethodName, MethodsConfig
from warplab.core.manifest import is_intact
from warplab.experiments.jobs.pretrain import pretrain
from warplab.pretraining import METHODS


def test_every_method_has_a_name_a_schema_a_declaration_and_a_class():
    assert {*get_args(MethodName)} == {*MethodsConfig.model_fields} == {*METHOD_SPECS} == {*METHODS}


@pytest.mark.parametrize(
    ("method", "overrides", "initial_model_key", "teacher", "only_foundation"),
    [
        ("warp", {}, None, None, False),
        ("warp", {"pretrain.init": "start"}, "init", None, False),
        ("warp", {"methods.distil.teacher": "large"}, None, None, False),
        ("frozen", {}, "foundation", None, True),
        ("adapt", {"methods.distil.teacher": "large"}, "foundation", None, True),
        ("adapt", {"pretrain.init": "start"}, "init", None, False),
        ("distil", {}, None, "base", True),
        ("distil", {"methods.distil.teacher": "large"}, None, "large", False),
        ("distil", {"pretrain.init": "start"}, "init", "base", False),
    ],
)
def test_input_models_follow_the_declaration_and_the_settings(
    make_config, method, overrides, initial_model_key, teacher, only_foundation
):
    config = make_config({"pretrain.method": method, "pretrain.foundation": "base", **overrides})
    assert get_initial_model_key(config) == initial_model_key
    assert get_teacher_reference(config) == teacher
    assert reads_only_foundation(config) == only_foundation


@pytest.mark.parametrize(
    ("method", "overrides", "writes_artifacts"),
    [
        ("warp", {}, False),
        ("rotnet", {}, False),
        ("rotnet", {"methods.rotnet.pu": True}, True),
        ("decoupling", {}, True),
    ],
)
def test_only_runs_with_pu_weights_write_their_declared_artifacts(
    shapes, make_config, method, overrides, writes_artifacts
):
    run = pretrain(make_config({"pretrain.method": method, **overrides}), shapes, Path("run"))
    written = tuple(name for name in METHOD_ARTIFACTS if (run.folder / name).exists())
    assert written == (METHOD_SPECS[method].artifacts if writes_artifacts else ())
    assert (run.pretraining_metrics.pu_weight is not None) == writes_artifacts


def test_stage_placeholders_for_absent_artifacts_keep_the_run_cached(shapes, make_config):
    run = pretrain(make_config(), shapes, Path("run"))
    mark_finished(run, Path("marker"))
    assert [(run.folder / name).stat().st_size for name in METHOD_ARTIFACTS] == [0, 0]
    assert is_intact(run.folder)
    assert check_output_directory(run.folder, "pretrain") == run.folder
    assert pretrain(make_config(), shapes, run.folder).record.id == run.record.id
