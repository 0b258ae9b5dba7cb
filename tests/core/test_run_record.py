"""The typed contents of a run directory, and the choice of its headline metric."""

from pathlib import Path

import pytest

from warplab.core.atomic_io import read_json, write_json
from warplab.core.errors import WarplabError
from warplab.core.execution import JobRequest, run_cached_job
from warplab.core.results import EvaluationResults
from warplab.core.run_details import RunDetails
from warplab.core.run_record import DatasetLineage, ModelLineage
from warplab.core.runs import Run

RECORD_FILE = Path("run/run.json")


@pytest.fixture
def run():
    inputs = {
        "data": DatasetLineage(hash="data hash", cache_key="data key"),
        "model": ModelLineage(hash="model hash", run_id="model run"),
        "candidate 1": ModelLineage(hash="candidate hash"),
    }
    return run_cached_job(JobRequest("test", "name", {}, inputs), Path("run"), lambda _: None)


def test_record_is_written_with_stored_keys_and_without_unset_fields(run):
    stored = read_json(RECORD_FILE)
    assert list(stored) == [
        *("format_version", "id", "key", "command", "name", "started", "config", "lineage"),
        *("status", "ended"),
    ]
    assert stored["lineage"]["model"] == {"hash": "model hash", "id": "model run"}


def test_unknown_keys_survive_an_update(run):
    stored = read_json(RECORD_FILE) | {"note": [1]}
    stored["lineage"]["data"]["owner"] = "someone"
    write_json(RECORD_FILE, stored)
    Run.open(run.folder).update(world_size=2)
    assert read_json(RECORD_FILE) == stored | {"ranks": 2}


def test_update_rejects_unknown_attribute(run):
    with pytest.raises(AttributeError, match="wrld_size"):
        run.update(wrld_size=2)


def test_lineage_inputs_include_numbered_roles(run):
    assert {role: source.hash for role, source in run.record.lineage.inputs.items()} == {
        "data": "data hash",
        "model": "model hash",
        "candidate 1": "candidate hash",
    }


def test_invalid_record_error_names_file_and_key(run):
    write_json(RECORD_FILE, read_json(RECORD_FILE) | {"started": "yesterday"})
    with pytest.raises(WarplabError, match=r"run\.json is damaged \(started: "):
        Run.open(run.folder)


@pytest.mark.parametrize(
    ("splits", "probes", "expected"),
    [
        (["val", "cv", "test"], ["knn", "linear", "knn-balanced"], ("test", "knn")),
        (["val", "cv"], ["accuracy", "balanced"], ("cv", "accuracy")),
        (["unlabeled"], ["rankme"], ("unlabeled", "rankme")),
        ([], [], ("", "")),
    ],
)
@pytest.mark.parametrize("step", [1, -1])
def test_headline_is_independent_of_dictionary_order(splits, probes, expected, step):
    values = {
        split: {probe: {"model": 1.0} for probe in probes[::step]} for split in splits[::step]
    }
    results = EvaluationResults(values, "model", RunDetails())
    assert (results.split, results.probe) == expected
