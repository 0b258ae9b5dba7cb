"""A change to a setting or a stored field invalidates the cache of every job that reads it."""

import json
import shutil
from functools import reduce
from pathlib import Path

import numpy as np
import pytest
from processes import build_command, run_to_completion
from pydantic import BaseModel

import warplab
from warplab.core.config import job_specs
from warplab.core.config.base import Section
from warplab.core.config.loading import list_config_keys
from warplab.core.config.method_specs import METHOD_ARTIFACTS
from warplab.core.config.schema import Config
from warplab.data.dataset import NON_KEY_FIELDS, Dataset
from warplab.experiments.jobs.evaluate import build_evaluate_request
from warplab.experiments.jobs.pretrain import build_pretrain_request
from warplab.experiments.jobs.transfer_inputs import build_transfer_request
from warplab.models.resolver import ModelResolver
from warplab.pretraining import METHODS

# These keys select where and how a job runs, or which jobs run, and do not affect a result.
NON_SEMANTIC_KEYS = ("device", "tracking", "precision", "compare", "choose", "checkpoint_seconds")


def get_value(config, key):
    return reduce(getattr, key.split("."), config)


def copy_with_changed_value(section, key):
    """Return a copy of `section` with a different, possibly invalid, value at `key`."""
    name, _, rest = key.partition(".")
    new_value = copy_with_changed_value(getattr(section, name), rest) if rest else "other"
    return section.model_copy(update={name: new_value})


def list_leaf_keys(config):
    return [
        key for key in list_config_keys(config) if not isinstance(get_value(config, key), BaseModel)
    ]


def record_accessed_keys(monkeypatch, config, job):
    """Run `job` and return the leaf keys that it reads from the section objects of `config`."""
    sections = {id(config): ""} | {
        id(get_value(config, key)): f"{key}." for key in list_config_keys(config)
    }
    accessed_keys = set()

    def record_access(self, name):
        if id(self) in sections:
            accessed_keys.add(sections[id(self)] + name)
        return object.__getattribute__(self, name)

    with monkeypatch.context() as patch:
        patch.setattr(Section, "__getattribute__", record_access, raising=False)
        job()
    dumped_prefixes = {
        key.removesuffix("model_dump") for key in accessed_keys if key.endswith(".model_dump")
    }
    return {
        key
        for key in list_leaf_keys(config)
        if (key in accessed_keys or key.startswith(tuple(dumped_prefixes)))
        and not key.endswith(NON_SEMANTIC_KEYS)
    }


@pytest.mark.filterwarnings("ignore:Pydantic serializer")
@pytest.mark.parametrize("name", [*METHODS, "evaluate", "transfer"])
def test_every_setting_that_a_job_reads_is_in_its_cache_key(
    name, make_config, shapes, pretrained, foundation, monkeypatch
):
    if name in METHODS:
        overrides = {"method": name, "foundation": foundation}
        config, job, model_arguments = make_config({"pretrain": overrides}), job_specs.PRETRAIN, ()
    else:
        config, job, model_arguments = (
            make_config({"evaluate.probes": ["mlp"]}),
            job_specs.JOBS[name],
            [pretrained.folder],
        )
    run_job = warplab.pretrain if name in METHODS else getattr(warplab, name)
    accessed_keys = record_accessed_keys(
        monkeypatch, config, lambda: run_job(*model_arguments, shapes.folder, "out", config)
    )
    assert {"seed", "subset.images"} < accessed_keys
    unused_key = "pretrain.backbone" if name in ("frozen", "adapt") else "pretrain.foundation"
    exempt_keys = {"pretrain.method", unused_key} if name in METHODS else {"pretrain.method"}
    for key in accessed_keys - exempt_keys:
        before, after = (
            job_specs.drop_non_semantic_keys(job.select_settings(variant))
            for variant in (config, copy_with_changed_value(config, key))
        )
        assert before != after, key
    written_names = {file.name for file in Path("out").glob("[!.]*")}
    assert set(job.output_files) - set(METHOD_ARTIFACTS) <= written_names <= set(job.output_files)


def test_every_setting_belongs_to_a_job():
    job_keys = tuple(key for job in job_specs.JOBS.values() for key in job.config_keys)
    assert [
        key
        for key in list_leaf_keys(Config())
        if not key.startswith((*job_keys, *NON_SEMANTIC_KEYS))
    ] == []


def compute_cache_keys(directory, config, model):
    data, model = Dataset.open(Path(directory)), ModelResolver()(model)
    requests = (
        build_evaluate_request(config, model, data),
        build_transfer_request(config, model, data),
    )
    return [request.key for request in (build_pretrain_request(config, data), *requests)]


@pytest.mark.parametrize("setting", list_leaf_keys(Config().data))
def test_data_setting_that_changes_the_dataset_invalidates_cache(
    setting, shapes_directory, make_config, pretrained
):
    two_class_source = shutil.copytree(
        shapes_directory, "fewer", ignore=shutil.ignore_patterns("roof")
    )
    changed_values = {
        "source": two_class_source,
        "size": 20,
        "channels": 1,
        "flip": False,
        "near_duplicates": False,
    }
    changed_values |= {"val_fraction": 0.3, "test_fraction": 0.3, "max_unreadable": 0.5}
    Path("more.csv").write_text("path,label\nbox/0.png,disc")
    changed_values |= {
        "labels": "more.csv",
        "fit": "pad",
        "bands": [3, 1],
        "pages": "max",
        "range": [0, 9],
        "class_names": {"box": "a square", "disc": None, "roof": None},
    }
    cache_keys = []
    for overrides in ({}, {setting: changed_values[setting]}):
        config = make_config({"data": {"source": str(shapes_directory)} | overrides})
        cache_keys.append(
            compute_cache_keys(
                warplab.prepare(None, "data", config).folder, config, pretrained.folder
            )
        )
    assert [a != b for a, b in zip(*cache_keys, strict=True)] == [setting != "max_unreadable"] * 3


def test_every_semantic_dataset_field_invalidates_cache(shapes, make_config, pretrained):
    shutil.copytree(shapes.folder, "data")
    before = compute_cache_keys("data", make_config(), pretrained.folder)
    stored = shapes.info.to_stored()
    edits = {
        **dict.fromkeys(("name", "source", "hash"), "other"),
        **dict.fromkeys(("mean", "std", "source_aspects"), [2.0] * 3),
        **dict.fromkeys(("small_size", "source_size", "source_aspect", "source_channels"), 7),
        **dict.fromkeys(("format_version", "copies", "withheld"), 2),
        "classes": shapes.classes[::-1],
        "counts": stored["counts"] | {"test": 0},
        "preprocessing": stored["preprocessing"] | {"intensity": [0, 9]},
        "fractions": {"val": 0.3, "test": 0.3},
        "flip": not stored["flip"],
        "pretrain_on_unlabeled": True,
        "images": {"all": "other", "held_out": None},
        "conflicts": [{"a": "a.png", "b": "b.png"}],
        "overlap": {"train/test": {"images": 1, "groups": 0}},
        "skipped": [{"path": "a.png", "reason": "truncated"}],
    }
    non_key_fields = set()
    for field in (*stored, "pretrain_on_unlabeled"):
        Path("data/dataset.json").write_text(json.dumps(stored | {field: edits[field]}))
        if set(before) & set(compute_cache_keys("data", make_config(), pretrained.folder)):
            non_key_fields.add(field)
    assert non_key_fields == set(NON_KEY_FIELDS)


def test_changed_labels_invalidate_cache(shapes, make_config, pretrained):
    shutil.copytree(shapes.folder, "data")
    before = compute_cache_keys("data", make_config(), pretrained.folder)
    np.save("data/val/labels.npy", shapes.val.labels[::-1])
    assert not set(before) & set(compute_cache_keys("data", make_config(), pretrained.folder))


def test_pretraining_runs_again_after_flip_changes(shapes_directory):
    stderr_outputs = []
    for flip in ("true", "true", "false"):
        warplab.prepare(shapes_directory, "data", warplab.load_config([f"data.flip={flip}"]))
        stderr_outputs.append(
            run_to_completion(
                build_command("pretrain", "--data=data", "--out=out", pretrain__epochs=1)
            )
        )
    assert ["up to date" in text for text in stderr_outputs] == [False, True, False]


def test_evaluation_lineage_follows_new_run_with_equal_weights(shapes, make_config):
    for directory in ("first", "second"):
        model = warplab.pretrain(shapes.folder, directory, make_config())
        evaluation = warplab.evaluate(directory, shapes.folder, "scores", make_config())
        assert evaluation.record.lineage.model_run_id == model.record.id
