"""Every --out overwrites only the same command's previous output, and never an input."""

import json
import resource
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from processes import build_command, run_to_completion, start_process, wait_until
from typer.testing import CliRunner

import warplab
from warplab.cli import app
from warplab.core.manifest import FILE_MANIFEST


@pytest.fixture(scope="module")
def project_template(tmp_path_factory, shapes_directory, shapes, pretrained, make_config):
    directory = tmp_path_factory.mktemp("template")
    for name, source in (("photos", shapes_directory), ("data", shapes.folder)):
        shutil.copytree(source, directory / name)
    for name in ("m", "other"):
        shutil.copytree(pretrained.folder, directory / name)
    warplab.transfer(directory / "m", directory / "data", directory / "c", make_config())
    warplab.embed(directory / "m", directory / "photos", directory / "embeddings.parquet")
    table = pq.read_table(directory / "embeddings.parquet")
    pq.write_table(table.append_column("mine", pa.nulls(120)), directory / "mine.parquet")
    warplab.predict(directory / "c", directory / "photos", directory / "corrected.csv")
    text = (directory / "corrected.csv").read_text()
    (directory / "corrected.csv").write_text(text.replace('.png","', '.png","not ', 1))
    (directory / "labels.csv").write_text("path,label\nphotos/box/0.png,box\n")
    (directory / "page.html").write_text("<p>Mine</p>")
    (directory / "notes.json").write_text("{}")
    (directory / "mine.paths.json").write_text("[]")
    (directory / "params.yaml").write_text(
        "tracking: false\npretrain: {epochs: 1, method: regression}\ntransfer: {epochs: 1}\n"
        "ablate: {seeds: [0], grid: {evaluate.k: [1]}}\ntune: {trials: 1}\n"
    )
    return directory


@pytest.fixture
def project(project_template, monkeypatch):
    monkeypatch.chdir(shutil.copytree(project_template, "project"))


def read_all_files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def get_error_message(line):
    """Run the command `line`, assert that it fails and changes no file, and return its error."""
    before, error = read_all_files(), CliRunner().invoke(app, line.split()).exception
    assert isinstance(error, warplab.WarplabError), error
    assert read_all_files() == before
    return str(error)


def assert_succeeds(line):
    assert (result := CliRunner().invoke(app, line.split())).exit_code == 0, result.exception


@pytest.mark.parametrize(
    "line",
    [
        "export m --out other/encoder.safetensors",
        "predict c photos --out labels.csv",
        "predict c photos --out corrected.csv",
        "preview --data data --out photos/box/0.png",
        "preview --data data --out m/preview.png",
        "embed m photos --out data/train/images.npy",
        "embed m photos --out mine.parquet",
        "embed m photos --out mine.npy",
        "report m --out page.html",
        "register m --data data --out notes.json",
        "prepare photos --out other",
        "pretrain --data data --out c",
        "evaluate m --data data --out photos",
        "transfer m --data data --out other",
        "ablate --data data --out other",
        "tune --data data --out photos",
    ],
)
def test_force_is_required_unless_out_is_the_commands_previous_output(project, line):
    assert "--force" in get_error_message(line)
    assert_succeeds(f"{line} --force")
    assert_succeeds(line)
    assert len(list(Path("photos").glob("*/*.png"))) == 120


@pytest.mark.parametrize(
    "line",
    [
        "pretrain --data data --out m --set pretrain.init=m",
        "pretrain --data data --out m --set pretrain.init=m/encoder.safetensors",
        "pretrain --data data --out data",
        "transfer c --data data --out c",
        "evaluate m --data data --out other --set evaluate.baseline=other",
        "ablate --data data --out m --set pretrain.init=m",
        "reproduce --data data --out m --set pretrain.init=m",
        "prepare data --out data",
        "prepare photos --out photos/box",
        "predict c labels.csv --out labels.csv",
        "embed m data --out data/train/images.npy",
        "export m --out m/encoder.safetensors",
        "register m --data data --out data/train/paths.json",
        "register m --data data --out mlflow.db",
        "register m --data data --out params.yaml",
        "register m --data data --params notes.json --out notes.json",
    ],
)
def test_force_never_overwrites_an_input(project, line):
    assert "choose another --out" in get_error_message(f"{line} --force")


def test_prepare_keeps_user_files_in_split_directories(project):
    Path("data/train/mine.npy").write_text("mine")
    assert_succeeds("prepare photos --out data --set data.size=20")
    assert Path("data/train/mine.npy").read_text() == "mine"
    assert np.load("data/train/images.npy").shape[1] == 20


@pytest.fixture
def foreign_runs(project):
    """Add directories with the run.json files of other tools."""
    texts = ['{"status": "ok"}', "[1]", "not JSON", '{"format_version": 7}', ""]
    for index, text in enumerate(texts):
        Path(f"foreign{index}").mkdir()
        Path(f"foreign{index}/run.json").write_text(text)


def test_report_skips_runs_of_other_tools(foreign_runs):
    assert len(warplab.report(".", "report.html")) == 2


def test_directory_of_another_tool_is_neither_dataset_nor_output(foreign_runs):
    Path("foreign0/dataset.json").write_text(json.dumps({"name": "foreign"}))
    assert "not a prepared dataset" in get_error_message("pretrain --data foreign0 --out new")
    assert "did not make" in get_error_message("pretrain --data data --out foreign0")


@pytest.mark.parametrize("name", ["model.pt2", "model.safetensors"])
def test_export_to_full_disk_prints_one_error_line(pretrained, name):
    result = subprocess.run(
        [sys.executable, "-m", "warplab", "export", pretrained.folder, "--out", name],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000)),
        capture_output=True,
        text=True,
    )
    assert (result.returncode, result.stderr[:6], result.stderr.count("\n")) == (1, "error:", 1)
    assert not list(Path().iterdir())


def test_killed_embed_leaves_no_partial_output(pretrained):
    np.save("many.npy", np.zeros((20_000, 16, 16, 3), np.uint8))
    Path("out").mkdir()
    arguments = build_command("embed", pretrained.folder, "many.npy", "--out=out/all.parquet")
    with start_process(arguments) as process:
        descriptors = Path(f"/proc/{process.pid}/fd")

        def is_writing():
            with suppress(FileNotFoundError):  # a descriptor was closed concurrently
                files = [fd for fd in descriptors.iterdir() if "/out/" in str(fd.readlink())]
                return any(fd.stat().st_size > 1000 for fd in files)

        wait_until(is_writing, process)
        process.kill()
    assert sum(path.stat().st_size for path in Path("out").rglob("*") if path.is_file()) < 100
    run_to_completion(arguments)
    assert {path.name for path in Path("out").iterdir()} == {FILE_MANIFEST, "all.parquet"}
