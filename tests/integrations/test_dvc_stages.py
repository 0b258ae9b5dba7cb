"""The main pipeline's stage functions, called in one process without DVC."""

import hashlib
import json
import shutil
import subprocess
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from threading import Thread

import pytest
from dvc.repo import Repo
from dvc.utils.diff import diff
from dvc.utils.flatten import flatten
from ruamel.yaml import YAML

import warplab
from warplab.api import stages
from warplab.api.project import TEMPLATES
from warplab.api.stages.dependency_hashes import LAYOUT
from warplab.api.stages.outputs import check_output_file
from warplab.core.errors import WarplabError
from warplab.core.output_file import OutputFile
from warplab.core.runs import Run

ROOT = Path(__file__).parents[2]
METRICS = Path("reports/metrics.json")


def run_pipeline(config):
    """Run every stage in the working directory, and return what the report stage prints."""
    stages.source(config, LAYOUT)
    stages.prepare(config)
    for method in config.compare:
        stages.pretrain(config, method)
        stages.evaluate(config, method)
    stages.choose(config)
    stages.transfer(config)
    stages.register(config)
    return stages.report(config)


def read_metrics():
    return json.loads(METRICS.read_text())


def diff_metrics(old, new):
    """Return the rows of `dvc metrics diff --all` that have a value in the Change column."""
    rows = diff({"file": {"data": old}}, {"file": {"data": new}}, with_unchanged=True)["file"]
    return {key for key, row in rows.items() if "diff" in row}


@pytest.fixture(scope="module")
def config(make_config, shapes_directory):
    settings = {"compare": ["regression"], "transfer.mode": "linear"}
    return make_config(settings | {"data.source": str(shapes_directory)})


@pytest.fixture(scope="module")
def finished_project(config, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory := tmp_path_factory.mktemp("project"))
        run_pipeline(config)
    return directory


@pytest.fixture
def project(finished_project, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(finished_project, tmp_path / "project", symlinks=True))


@pytest.fixture
def tracking_requests(monkeypatch):
    """The request lines that a loopback server at MLFLOW_TRACKING_URI has received."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.requestline)
            self.send_error(400)

        do_POST = do_GET

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{server.server_port}")
        yield requests
        server.shutdown()


def test_untracked_pipeline_creates_no_registry(project):
    assert not list(Path().glob("ml*"))


def test_untracked_summary_has_the_score_and_a_working_predict_command(project, shapes_directory):
    summary = Path("reports/summary.txt").read_text()
    assert Run.open(Path("runs/transfer")).scores.get_headline().percent_text in summary
    assert "warplab register" not in summary
    _, command, model, *_ = summary.splitlines()[-1].split()
    assert (command, model) == ("predict", "runs/transfer")
    warplab.predict(model, shapes_directory, "classes.csv")
    assert len(Path("classes.csv").read_text().splitlines()) == 121


def test_untracked_pipeline_sends_no_request(project, config, tracking_requests, monkeypatch):
    run_pipeline(config)
    Path("params.yaml").write_text("tracking: false\n")
    monkeypatch.setenv("DVC_STAGE", "report")
    warplab.report("runs", "optional.html")  # as the optional pipelines call it
    assert tracking_requests == []
    monkeypatch.delenv("DVC_STAGE")
    warplab.report("runs", "optional.html")
    assert tracking_requests


@pytest.mark.parametrize("is_experiment", [False, True])
def test_tuning_pipeline_skips_registration(project, tracking_requests, monkeypatch, is_experiment):
    shutil.copytree("runs/pretrain/regression", "runs/tuning/pretrain")
    Path("params.yaml").write_text(json.dumps({"tracking": is_experiment}))
    monkeypatch.setenv("DVC_STAGE", "register")
    if is_experiment:
        monkeypatch.setenv("DVC_EXP_BASELINE_REV", "0" * 40)
    tuning_stages = YAML().load(TEMPLATES["pipelines/tuning/dvc.yaml"])["stages"]
    for name in ("register", "report"):
        subprocess.run([sys.executable, "-m", *tuning_stages[name]["cmd"].split()], check=True)
    assert json.loads(Path("reports/tuning-registry.json").read_text())["models"] == []
    assert "No model was registered" in Path("reports/tuning.html").read_text()
    assert tracking_requests == []


def test_empty_registry_file_is_deleted_once_registration_is_enabled(project, config):
    Path("mlflow.db").touch()
    stages.source(config, LAYOUT)
    assert Path("reports/registry.json").exists()
    stages.source(config.model_copy(update={"tracking": True}), LAYOUT)
    assert not Path("reports/registry.json").exists()


def test_metrics_diff_subtracts_only_scores_on_the_same_images(
    project, config, shapes_directory, tmp_path
):
    original = read_metrics()
    run_pipeline(config.model_copy(update={"seed": 1}))
    assert diff_metrics(original, read_metrics()) == diff_metrics(original, original)
    assert any(key.endswith("regression.val.knn") for key in diff_metrics(original, original))

    source = shutil.copytree(shapes_directory, tmp_path / "shapes")
    for split in ("val", "test"):
        # Several images, because one that is a near duplicate of another may not be scored.
        for name in json.loads(Path(f"data/prepared/{split}/paths.json").read_text())[:4]:
            (source / name).unlink()
    data = config.data.model_copy(update={"source": str(source)})
    run_pipeline(config.model_copy(update={"data": data}))
    assert diff_metrics(original, read_metrics()) == set()


def test_baselines_are_reported_per_model(project, config):
    pretrain = config.pretrain.model_copy(update={"backbone": "wrn-10-2"})
    config = config.model_copy(update={"compare": ["regression", "rotnet"], "pretrain": pretrain})
    stages.pretrain(config, "rotnet")
    stages.evaluate(config, "rotnet")
    stages.report(config)
    actual = {key.partition(".")[2]: value for key, value in flatten(read_metrics()).items()}
    for method in config.compare:
        for split, probe, name, score in Run.open(
            Path("runs/evaluate", method)
        ).scores.iter_headlines():
            if name:
                assert actual.pop(f"{method}.{name}.{split}.{probe}") == float(score.value_text)
    assert not [key for key in actual if "untrained" in key and not key.startswith("transfer.")]


def write_lock_file(path, output):
    out = {"path": output.as_posix(), "md5": hashlib.md5(output.read_bytes()).hexdigest()}
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    YAML().dump({"schema": "2.0", "stages": {"report": {"outs": [out]}}}, Path(path))


def test_report_replaces_unrecorded_metrics_that_dvc_lock_lists(project, config):
    """297502b wrote these for pretrained weights and no labels."""
    scores = {"unlabeled": {"rankme": 12.0}}
    METRICS.write_text(json.dumps({"adapt": scores, "pixels": scores, "frozen": scores}))
    write_lock_file("dvc.lock", METRICS)
    stages.report(config)
    stages.report(config)
    assert "adapt" not in METRICS.read_text()


def test_output_from_another_commit_is_recognized_in_dvcs_cache():
    METRICS.parent.mkdir()
    METRICS.write_text('{"accuracy": 1}')
    with Repo.init(no_scm=True) as repository:
        with pytest.raises(WarplabError, match="move it away"):
            check_output_file(METRICS)
        repository.add(str(METRICS))
    check_output_file(METRICS)


def test_source_stage_records_restored_report_of_optional_pipeline(config):
    output = OutputFile(Path("reports/paper.html"), "report")
    output.write(b"<p>written here")
    output.path.write_text("<p>restored by git")
    stages.source(config, LAYOUT)
    assert not output.is_unchanged_output()
    write_lock_file("pipelines/paper/dvc.lock", output.path)
    stages.source(config, LAYOUT)
    assert output.is_unchanged_output()


@pytest.mark.parametrize(
    ("path", "content"),
    [
        ("reports/metrics.json", {"resnet": {"test": {"accuracy": 0.9}}}),
        ("reports/curves/transfer.json", [{"epoch": 1, "loss": 0.5, "accuracy": 0.9}]),
    ],
)
def test_user_file_with_similar_content_is_not_replaced(project, config, path, content):
    Path(path).write_text(json.dumps(content, indent=1))
    with pytest.raises(WarplabError, match="not an earlier result"):
        stages.transfer(config)
        stages.report(config)
    assert json.loads(Path(path).read_text()) == content


def test_summary_is_printed_under_a_user_makefile(project, config, monkeypatch):
    monkeypatch.setenv("MAKELEVEL", "1")
    lines = stages.report(config).splitlines()
    assert lines[:2] == Path("reports/summary.txt").read_text().splitlines()[:2]
    assert len(lines) <= 20 and "reports/summary.txt" in lines[-1]


@pytest.mark.skipif(not shutil.which("make"), reason="make is not installed")
def test_make_run_prints_the_summary_once(project, config):
    Path("params.yaml").write_text(config.model_dump_json())
    shutil.copy(ROOT / "Makefile", ".")
    Path(".venv/bin").mkdir(parents=True)
    Path(".venv/bin/dvc").write_text(
        f"#!/bin/sh\nexec '{sys.executable}' -m warplab stage report\n"
    )
    Path(".venv/bin/dvc").chmod(0o755)
    output = subprocess.check_output(["make", "run", "--old-file=.venv/.installed"], text=True)
    assert output.count("To classify images:") == 1
