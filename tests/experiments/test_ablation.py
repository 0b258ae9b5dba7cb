"""`ablate`: variants, the grid's cache and the aggregated table."""

from pathlib import Path
from statistics import fmean, stdev

import pytest

from warplab.core.errors import WarplabError
from warplab.core.runs import find_runs
from warplab.experiments import ablation
from warplab.reporting.result_tables import build_run_tables

OUTPUT_DIRECTORY = Path("out")


def find_cell_runs(command):
    return [run for run, _ in find_runs(OUTPUT_DIRECTORY) if run.record.command == command]


def test_grid_reports_mean_and_std_and_reuses_cached_cells(shapes, make_config):
    def run_ablation(seeds):
        grid = {"grid": {"evaluate.k": [1, 5]}, "seeds": seeds}
        return ablation.ablate(make_config({"ablate": grid}), shapes.folder, OUTPUT_DIRECTORY, 1)

    run_ablation([0, 1])
    first_run_ids = {
        run.record.id for run in find_cell_runs("pretrain") + find_cell_runs("evaluate")
    }
    entry = run_ablation([0, 1, 2]).metrics["test"]["knn"]["evaluate.k=5"]
    assert (len(find_cell_runs("pretrain")), len(find_cell_runs("evaluate"))) == (3, 6)
    assert first_run_ids < {
        run.record.id for run in find_cell_runs("pretrain") + find_cell_runs("evaluate")
    }
    scores = [
        run.metrics["test"]["knn"][run.details.layer]
        for run in find_cell_runs("evaluate")
        if run.record.config["evaluate"]["k"] == 5
    ]
    assert (entry["mean"], entry["std"]) == pytest.approx((fmean(scores), stdev(scores)), abs=0.01)


def test_diverged_cell_does_not_fail_other_cells(shapes, make_config):
    grid = {"grid": {"pretrain.lr": [1e30, 0.01]}, "seeds": [0]}
    run = ablation.ablate(
        make_config({"ablate": grid, "pretrain.epochs": 5}), shapes.folder, OUTPUT_DIRECTORY, 1
    )
    assert [row[-1] for row in build_run_tables(run)[0].rows[:2]] == ["0 of 1", "1 of 1"]


def test_table_has_training_time_and_a_row_for_each_baseline(shapes, make_config):
    grid = {"grid": {"pretrain.backbone": ["wrn-10-1", "wrn-10-2"]}, "seeds": [0, 1]}
    ablation_run = ablation.ablate(
        make_config({"ablate": grid}), shapes.folder, OUTPUT_DIRECTORY, 1
    )
    table = build_run_tables(ablation_run)[1]
    rows = {name: dict(zip(table.columns[1:], row, strict=True)) for name, *row in table.rows}
    assert list(rows)[-table.baseline_count :] == [
        "untrained, for pretrain.backbone=wrn-10-1",
        "untrained, for pretrain.backbone=wrn-10-2",
        "pixels",
    ]
    wide_runs = [run for run in find_cell_runs("evaluate") if run.details.backbone == "wrn-10-2"]
    seconds = fmean(run.details.pretraining_seconds for run in wide_runs)
    assert rows["pretrain.backbone=wrn-10-2"]["pretraining"] == f"{seconds:.0f} s"
    for name, row in (("untrained", list(rows)[-2]), ("pixels", "pixels")):
        scores = [run.metrics["test"]["knn"][name] for run in wide_runs]
        assert rows[row]["knn"].startswith(f"{fmean(scores):.0f} (")
        assert rows[row]["std"] == f"± {stdev(scores):.1f}"


def test_grid_over_transfer_scores_the_classifier(shapes, make_config):
    grid = {"grid": {"transfer.mode": ["freeze", "finetune"]}, "seeds": [0]}
    scores = ablation.ablate(
        make_config({"ablate": grid}), shapes.folder, OUTPUT_DIRECTORY, 1
    ).metrics["test"]
    assert set(scores["accuracy"]["transfer.mode=freeze"]) == {"mean", "scratch"}


def test_presets_expand_to_expected_variants(make_config):
    transforms = ablation.build_variants(make_config())
    assert len(transforms) == 7
    assert transforms["rotation+scale"] == {
        "pretrain.method": "regression",
        "methods.regression.translation": 0,
    }
    terms = ablation.build_variants(make_config({"ablate.preset": "decoupling"}))
    assert terms["Lc+Lr"] == {"pretrain.method": "decoupling", "methods.decoupling.lambda_n": 0}


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("data.size", "cannot vary"),
        ("pretrain.lrr", "did you mean"),
        ("methods.decoupling.tau", "pretrain.method="),
    ],
)
def test_grid_key_without_effect_is_rejected(shapes, make_config, key, message):
    with pytest.raises(WarplabError, match=message):
        ablation.ablate(
            make_config({"ablate.grid": {key: [16, 32]}}), shapes.folder, OUTPUT_DIRECTORY, 1
        )
