"""The pipeline templates agree with the job specifications, the stage code and the checkout."""

import hashlib
import re
from pathlib import Path

import pytest

from warplab.api import stages
from warplab.api.project import PIPELINE_TEMPLATES, TEMPLATES
from warplab.api.stages.dependency_hashes import LAYOUT
from warplab.core.config.job_specs import JOBS, NON_SEMANTIC_KEYS
from warplab.core.config.loading import apply_overrides, read_yaml
from warplab.core.config.schema import Config, PretrainConfig
from warplab.core.manifest import MANIFEST
from warplab.integrations.dvc import paths

ROOT = Path(__file__).parents[2]
METHOD = "${item.method}"


def read_stages(pipeline):
    name = "dvc.yaml" if pipeline == "main" else f"pipelines/{pipeline}/dvc.yaml"
    return read_yaml(TEMPLATES[name])["stages"]


def list_outputs(stage):
    """Return {path: flags} for the outputs, metrics and plots of `stage`."""
    entries = [entry for key in ("outs", "metrics", "plots") for entry in stage.get(key, ())]
    return {path: flags for entry in entries for path, flags in entry.items()}


STAGES = {
    f"{pipeline}/{name}": stage
    for pipeline in ("main", "ablation", "paper", "tuning")
    for name, stage in read_stages(pipeline).items()
}


@pytest.mark.parametrize("name", PIPELINE_TEMPLATES)
def test_checkout_has_the_current_pipeline_file(name):
    """If this fails, run `warplab init --upgrade` in the checkout."""
    assert (ROOT / name).read_text() == TEMPLATES[name].read_text()


@pytest.mark.parametrize(
    "name",
    [
        *("main/prepare", "main/evaluate", "main/transfer"),
        *("ablation/ablate", "paper/reproduce", "tuning/tune", "tuning/evaluate"),
    ],
)
def test_stage_params_are_the_keys_that_its_job_reads(name):
    assert STAGES[name]["params"] == list(JOBS[name.partition("/")[2]].config_keys)


def test_pretrain_params_omit_only_the_method_and_non_semantic_keys():
    fields = PretrainConfig.model_fields.keys() - {"method", *NON_SEMANTIC_KEYS}
    expected = {key.format(method=METHOD) for key in JOBS["pretrain"].config_keys} - {"pretrain"}
    expected |= {f"pretrain.{field}" for field in fields}
    assert set(STAGES["main/pretrain"]["params"]) == expected


@pytest.mark.parametrize(
    ("job", "directory"),
    [
        ("prepare", paths.DATA),
        ("pretrain", paths.PRETRAIN / METHOD),
        ("evaluate", paths.EVALUATE / METHOD),
        ("transfer", paths.TRANSFER),
    ],
)
def test_stage_outputs_are_the_files_that_its_job_writes(job, directory):
    outputs = list_outputs(STAGES[f"main/{job}"])
    actual = {path for path in outputs if path.startswith(f"{directory}/")}
    assert actual == {str(directory / name) for name in (MANIFEST, *JOBS[job].output_files)}


@pytest.mark.parametrize("result", paths.RESULTS)
def test_optional_stage_versions_its_output_directory(result):
    command, version_command = STAGES[result]["cmd"]
    assert command.endswith(f"--data {paths.DATA} --out {paths.RESULTS[result]}")
    assert version_command == f"warplab stage version --result {result}"
    assert list(list_outputs(STAGES[result])) == [str(paths.get_marker_path(result))]


def test_every_output_persists():
    for stage in STAGES.values():
        assert all(flags["persist"] for flags in list_outputs(stage).values())


def test_every_stage_depends_on_the_source_stage():
    for name, stage in STAGES.items():
        assert str(paths.CHECKED) in stage["deps"]
        if name != "main/choose":
            assert str(paths.get_inputs_path(name.partition("/")[2])) in stage["deps"]


def test_lock_file_of_source_stage_matches_its_command_and_output(make_config):
    stages.source(make_config(), LAYOUT)
    locked = read_yaml(TEMPLATES["pipelines/inputs/dvc.lock"])["stages"]["source"]
    expected_command = f"warplab stage source --layout {LAYOUT}"
    assert locked["cmd"] == read_stages("inputs")["source"]["cmd"] == expected_command
    (out,) = locked["outs"]
    assert out["md5"] == hashlib.md5(Path(out["path"]).read_bytes()).hexdigest()


def test_no_command_needs_a_posix_shell():
    for stage in (*STAGES.values(), *read_stages("inputs").values()):
        commands = " ".join([stage["cmd"]] if isinstance(stage["cmd"], str) else stage["cmd"])
        assert re.fullmatch(r"[\w ./-]+", re.sub(r"\$\{(item|options)\}", "", commands))


def test_params_yaml_has_the_default_settings():
    assert apply_overrides(Config(), read_yaml(TEMPLATES["params.yaml"])) == Config()


def test_params_yaml_has_a_section_for_each_method():
    params = read_yaml(TEMPLATES["params.yaml"])
    assert params["methods"].keys() == Config().methods.model_dump().keys()
