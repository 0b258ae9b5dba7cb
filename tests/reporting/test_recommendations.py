"""The summary's model names and next steps, outside a DVC project and without MLflow."""

import shlex
import shutil
from pathlib import Path

import pytest
import timm
import torch
from safetensors.torch import save_file
from typer.testing import CliRunner

import warplab
from warplab.cli import app
from warplab.core.runs import Run
from warplab.reporting.recommendations import build_recommendations
from warplab.reporting.report_file import write_report
from warplab.reporting.result_tables import build_headline_tables


def get_next_steps(run):
    return build_recommendations([run])[-1].steps


def test_classifier_without_labels_is_reported_as_unmeasured(copy_run):
    run = copy_run("transfer")
    run.write("details.json", run.details.model_copy(update={"label_count": 0}))
    run.write("metrics.json", {})
    run.record.lineage.get_data().counts["unlabeled"] = 100
    summary, next_steps = build_recommendations([run])
    assert summary.lines[0].startswith("Its accuracy is unmeasured")
    assert [step.command.split()[1] for step in next_steps.steps] == ["predict", "suggest"]


def test_report_without_registry_does_not_mention_its_state(runs):
    report = write_report([runs], Path("report.html"))
    assert len(report.runs) == 5
    assert report.summary.startswith("The classifier finetune-regression-wrn-10-1")
    assert "is registered" not in report.summary and "dvc " not in report.summary
    assert {path.name for path in Path().glob("[!.]*")} == {"report.html"}


def test_recommended_predict_command_runs_outside_a_dvc_project(runs, shapes_directory):
    command = get_next_steps(Run.open(runs / "transfer"))[0].command
    arguments = shlex.split(command.replace("IMAGES", str(shapes_directory / "box")))
    assert arguments[:2] == ["warplab", "predict"]
    assert CliRunner().invoke(app, arguments[1:]).exit_code == 0
    assert len(Path("classes.csv").read_text("utf-8").splitlines()) == 1 + 40


def test_wide_interval_recommends_a_number_of_evaluation_images(runs):
    run = Run.open(runs / "transfer")
    estimate = run.scores.get_headline()
    half_width = (estimate.interval[1] - estimate.interval[0]) / 2
    (text,) = (step.text for step in get_next_steps(run) if step.topic == "labeling")
    required_count = int(text.partition("needs about ")[2].split()[0].replace(",", ""))
    assert required_count == pytest.approx(estimate.image_count * (half_width / 5) ** 2, rel=0.05)
    assert text.endswith(f"instead of {estimate.image_count}.")


def test_one_method_on_two_foundation_models_gives_distinct_rows(
    foundation, shapes_directory, make_config
):
    """Both weight files have the same name, so the two runs do too."""
    # Near-duplicate clusters depend on the foundation model, and would change the evaluation set.
    warplab.prepare(shapes_directory, "data", make_config({"data.near_duplicates": False}))
    shutil.copytree(Path(foundation).parent, "a")
    Path("b").mkdir()
    torch.manual_seed(1)
    save_file(timm.create_model("test_vit").state_dict(), "b/test_vit.safetensors")
    evaluations = []
    for name in "ab":
        config = make_config(
            {
                "pretrain.method": "frozen",
                "pretrain.foundation": f"{name}/test_vit.safetensors",
                "pretrain.size": 32,
            }
        )
        encoder = warplab.pretrain("data", f"pretrain-{name}", config)
        evaluations.append(warplab.evaluate(encoder.folder, "data", f"scores-{name}", config))
    (table,) = build_headline_tables(evaluations)
    names = [f"frozen-test_vit (scores-{name})" for name in "ab"]
    assert [row[0] for row in table.rows[:4]] == [
        *names,
        *(f"foundation, for {name}" for name in names),
    ]
    summary = build_recommendations(evaluations)[0]
    assert summary.title.endswith(tuple(names))
    assert "the frozen foundation model (test_vit, " in summary.lines[1]
