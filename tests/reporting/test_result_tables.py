"""The result tables of real runs, and their plain-text form."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from warplab.core.runs import Run
from warplab.data.dataset import Dataset
from warplab.experiments.jobs.evaluate import evaluate
from warplab.experiments.jobs.pretrain import pretrain
from warplab.models.resolver import ModelResolver
from warplab.reporting.result_tables import build_headline_tables
from warplab.reporting.text_report import format_summary

REGRESSION, DECOUPLING = "regression-wrn-10-1", "decoupling-wrn-10-1"
PROGRAMS = Path(__file__).parents[1] / "programs"


def test_comparison_shows_output_layer_even_if_another_has_higher_test_score(runs, copy_run):
    changed, other = copy_run("regression-scores"), Run.open(runs / "decoupling-scores")
    metrics, output_layer = changed.metrics, changed.details.layer
    for layer in ("block1", "block2", "block3", "embedding"):
        metrics["test"]["knn"][layer] = 1.0 if layer == output_layer else 99.0
    changed.write("metrics.json", metrics)
    (table,) = build_headline_tables([changed, other])
    rows = {row[0]: dict(zip(table.columns, row, strict=True)) for row in table.rows}
    assert [row[0] for row in table.rows] == [REGRESSION, DECOUPLING, "untrained", "pixels"]
    assert (rows[REGRESSION]["output layer"], rows[REGRESSION]["knn"]) == (output_layer, "1 (0–18)")
    assert rows["pixels"]["linear"].startswith(f"{metrics['test']['linear']['pixels']:.0f} (")


def test_runs_on_different_datasets_get_separate_tables(runs, copy_run):
    changed = copy_run("regression-scores")
    changed.record.lineage.get_data().hash = "other"
    assert len(build_headline_tables([changed, Run.open(runs / "decoupling-scores")])) == 2


def test_one_evaluation_prints_every_layer_and_probe(runs):
    run = Run.open(runs / "regression-scores")
    line = [line for line in format_summary([run]).splitlines() if line.startswith("embedding")][-1]
    scores = [f"{layers['embedding']:.0f}" for layers in run.metrics["test"].values()]
    assert line.split()[-len(scores) :] == scores


def test_text_report_imports_no_torch_matplotlib_or_jinja():
    command = [sys.executable, PROGRAMS / "list_text_report_imports.py"]
    loaded = subprocess.check_output(command, text=True).split()
    assert not {"torch", "matplotlib", "jinja2"} & set(loaded)


def test_seeds_share_a_row_with_mean_and_std(runs, make_config):
    data, config = Dataset.open(runs.with_name("data")), make_config({"seed": 1})
    pretrain(config, data, Path("again"))
    second_evaluation = evaluate(config, ModelResolver()("again"), data, Path("scores"))
    seed_runs = [Run.open(runs / "regression-scores"), second_evaluation]
    (table,) = build_headline_tables([*seed_runs, Run.open(runs / "decoupling-scores")])
    row = dict(zip(table.columns, table.rows[0], strict=True))
    values = [run.scores.get_headline().value for run in seed_runs]
    assert [row[0] for row in table.rows[:2]] == [REGRESSION, DECOUPLING]
    assert (row["seeds"], row["std"]) == ("2", f"± {np.std(values, ddof=1):.1f}")
    assert row["knn"].startswith(f"{np.mean(values):.0f} (")


def test_tables_show_model_size_and_latency(runs):
    encoders, classifiers = build_headline_tables(
        [Run.open(run_directory) for run_directory in sorted(runs.iterdir())]
    )[:2]
    stored = Run.open(runs / "transfer").scores.details.costs["own"]
    assert 77_000 * 4 < stored.size_bytes < 78_000 * 4  # the weights of a WRN-10-1
    row = dict(zip(classifiers.columns, classifiers.cells[0], strict=True))
    assert row["size"] == "0.31 MB"
    assert float(row["latency"].removesuffix(" ms")) == pytest.approx(stored.latency_ms, 0.06)
    assert {"size", "latency"} <= set(encoders.columns)
