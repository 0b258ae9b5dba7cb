"""`reproduce`: the tables of the two papers."""

import shutil
from pathlib import Path

from warplab.core.atomic_io import read_json, write_json
from warplab.core.config.loading import load_config
from warplab.core.runs import find_runs
from warplab.experiments import reproduction as tables
from warplab.experiments.paper_tables import list_paper_differences
from warplab.reporting.result_tables import build_run_tables

OUTPUT_DIRECTORY = Path("out")


def find_cell_runs(command):
    return [run for run, _ in find_runs(OUTPUT_DIRECTORY) if run.record.command == command]


def test_all_five_tables_include_the_published_results(shapes, make_config, capsys):
    data = Path(shutil.copytree(shapes.folder, "data"))
    write_json(data / "dataset.json", read_json(data / "dataset.json") | {"source": "cifar10"})
    run = tables.reproduce(make_config(), data, OUTPUT_DIRECTORY, [], 1)
    assert "Estimated training time" in capsys.readouterr().err
    assert (len(find_cell_runs("pretrain")), len(find_cell_runs("classify"))) == (7, 7)
    tables_by_name = dict(zip(tables.TITLES, run.read("tables.json"), strict=True))
    assert all("(reduced)" in table["title"] for table in tables_by_name.values())
    rows = {
        (name, row[0]): row[1:] for name, table in tables_by_name.items() for row in table["rows"]
    }
    mlp = run.metrics["III"]
    measured, difference, published = rows["III", "block2"]
    assert measured.startswith(f"{mlp['block2']:.0f} (") and published == "84.88"
    assert difference.startswith(f"{mlp['block2'] - mlp['input']:+.0f}")
    assert rows["V", "freeze first2"][2] == "90.76"
    assert rows["VI", "dcgan"] == ["not run", "", "82.80"]
    assert (
        rows["VII", "rotation+translation+scale"]
        == rows["IV", "block1"]
        == rows["VI", "regression"]
    )
    assert {"scratch/test_loss", "finetune-block3/train_accuracy"} <= set(run.history[-1])


def test_decoupling_table_adds_one_component_at_a_time(shapes, make_config):
    config = make_config(
        {"ablate.seeds": [0], "methods.decoupling": {"hidden": 8, "min_area": 0.5}}
    )
    run = tables.reproduce(config, shapes.folder, OUTPUT_DIRECTORY, ["decoupling"], 1)
    (table,) = build_run_tables(run)
    rows = {name: dict(zip(table.columns[1:], row, strict=True)) for name, *row in table.rows}
    runs_by_switches = {}
    for cell in find_cell_runs("pretrain"):
        if settings := cell.record.config["methods"].get("decoupling"):
            switches = [
                settings.get("split", True),
                *map(settings.get, ("lambda_c", "lambda_n", "lambda_r", "pu")),
            ]
            runs_by_switches["".join(str(int(value)) for value in switches)] = cell
    assert sorted(runs_by_switches) == ["00100", "01000", "01100", "11110", "11111"]
    probe_scores = runs_by_switches["11111"].pretraining_metrics.rotation_probe
    assert rows["with PU weights"]["from f2"] == f"{probe_scores['f2']:.0f}"
    linear = {
        name: value["mean"] for name, value in run.metrics["decoupling"]["test"]["linear"].items()
    }
    assert rows["both"]["linear"] == f"{linear['both']:.1f}"
    assert rows["both"]["over rotnet"].startswith(f"{linear['both'] - linear['rotnet']:+z.0f}")


def test_only_the_paper_recipe_counts_as_full_size():
    assert list_paper_differences(load_config(["pretrain.compile=false"], "paper")) == []
    assert "pretrain.backbone=wrn-10-1" in list_paper_differences(load_config(recipe="paper-quick"))
