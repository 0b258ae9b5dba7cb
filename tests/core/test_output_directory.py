"""Output directories, and the cached jobs that write them."""

import json
from pathlib import Path

import pytest

from warplab.core.atomic_io import read_json
from warplab.core.errors import WarplabError
from warplab.core.execution import JobRequest, run_cached_job
from warplab.core.output_directory import get_work_directory, open_output_directory
from warplab.core.run_record import DatasetLineage
from warplab.core.runs import find_runs

OUTPUT_DIRECTORY = Path("out")


def write_result(text, key="a"):
    with open_output_directory(OUTPUT_DIRECTORY, "pretrain", key) as workspace:
        (workspace.directory / "result").write_text(text)


def test_failure_preserves_previous_output_and_resume_state_for_same_key():
    write_result("old")
    with (
        pytest.raises(KeyboardInterrupt),
        open_output_directory(OUTPUT_DIRECTORY, "pretrain", "b") as workspace,
    ):
        (workspace.directory / "result").write_text("half")
        (workspace.state_directory / "checkpoint").touch()
        raise KeyboardInterrupt
    assert (OUTPUT_DIRECTORY / "result").read_text() == "old"
    with (
        pytest.raises(KeyboardInterrupt),
        open_output_directory(OUTPUT_DIRECTORY, "pretrain", "other") as workspace,
    ):
        assert not any(workspace.state_directory.iterdir())
        raise KeyboardInterrupt
    with open_output_directory(OUTPUT_DIRECTORY, "pretrain", "b") as workspace:
        assert (workspace.state_directory / "checkpoint").exists()
    assert not get_work_directory(OUTPUT_DIRECTORY).exists()


def test_user_files_are_preserved_when_output_is_replaced():
    write_result("old")
    (OUTPUT_DIRECTORY / "notes").mkdir()
    (OUTPUT_DIRECTORY / "notes" / "result").write_text("mine")
    write_result("new")
    assert [(OUTPUT_DIRECTORY / name).read_text() for name in ("result", "notes/result")] == [
        "new",
        "mine",
    ]


def test_directory_of_user_files_is_rejected():
    OUTPUT_DIRECTORY.mkdir()
    (OUTPUT_DIRECTORY / "photo.jpg").touch()
    with pytest.raises(WarplabError, match="did not make"):
        write_result("x")


def test_output_of_another_command_is_rejected():
    write_result("x")
    with (
        pytest.raises(WarplabError, match="output of `pretrain`"),
        open_output_directory(OUTPUT_DIRECTORY, "evaluate"),
    ):
        pass


def test_concurrent_writer_is_rejected():
    with (
        open_output_directory(OUTPUT_DIRECTORY, "pretrain"),
        pytest.raises(WarplabError, match="Another warplab command"),
    ):
        write_result("x")


@pytest.mark.parametrize(
    ("text", "message"), [(json.dumps({"format_version": 99}), "upgrade"), ('{"a"', "damaged")]
)
def test_read_json_rejects_newer_format_and_corrupt_file(text, message):
    Path("run.json").write_text(text)
    with pytest.raises(WarplabError, match=message):
        read_json(Path("run.json"))


def test_cached_job_reruns_only_if_request_or_output_changed():
    calls = []

    def write_metrics(run):
        calls.append(run.record.id)
        run.write("metrics.json", {"score": 1})

    def run_and_count_calls(config, data="x"):
        run_cached_job(
            JobRequest("pretrain", "name", config, {"data": DatasetLineage(hash=data)}),
            OUTPUT_DIRECTORY,
            write_metrics,
        )
        return len(calls)

    assert (
        run_and_count_calls({"lr": 1})
        == run_and_count_calls({"lr": 1, "checkpoint_seconds": 5})
        == 1
    )
    assert run_and_count_calls({"lr": 2}) == 2
    assert run_and_count_calls({"lr": 2}, "y") == 3
    (OUTPUT_DIRECTORY / "metrics.json").write_text("{")
    assert run_and_count_calls({"lr": 2}, "y") == 4


def test_find_runs_includes_failed_and_nested_runs():
    def raise_error(run):
        raise WarplabError("no")

    def run_grid(run):
        with pytest.raises(WarplabError):
            run_cached_job(
                JobRequest("pretrain", "cell", {}), run.folder / "cells" / "a", raise_error
            )

    run_cached_job(JobRequest("ablate", "grid", {}), OUTPUT_DIRECTORY, run_grid, in_place=True)
    statuses = [
        (run.record.status, parent and parent.record.name)
        for run, parent in find_runs(OUTPUT_DIRECTORY)
    ]
    assert statuses == [("finished", None), ("failed", "grid")]
