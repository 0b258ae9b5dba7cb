"""End-to-end studies, run in process with SQLite storage."""

import logging
from pathlib import Path
from types import SimpleNamespace

import optuna
import pytest

from warplab.api.data import prepare
from warplab.api.tuning import tune
from warplab.core.config.loading import apply_overrides, load_config
from warplab.core.errors import WarplabError
from warplab.core.runs import find_runs
from warplab.integrations.optuna.study import MAX_KILLS
from warplab.reporting.text_report import format_summary

SETTINGS = {"pretrain.epochs": 8, "pretrain.batch_size": 32}


def load_optuna_study(run, storage="sqlite:///optuna.db"):
    return optuna.load_study(study_name=run.record.study_name, storage=storage)


@pytest.fixture(scope="module")
def extended_study(shapes, make_config, tmp_path_factory):
    """Return a study that was run for 3 trials and then extended to 9. Do not modify it."""
    directory = tmp_path_factory.mktemp("study")
    # The kNN objective would give every trial 100% on this dataset.
    config = make_config(SETTINGS | {"tune.objective": "label-free"})
    storage = f"sqlite:///{directory}/optuna.db"
    first_run = tune(shapes.folder, directory / "out", config, trials=3, storage=storage)
    first_trials = first_run.read("study.json")["trials"]
    run = tune(shapes.folder, directory / "out", config, trials=9, storage=storage)
    return SimpleNamespace(
        config=config,
        storage=storage,
        first_run=first_run,
        first_trials=first_trials,
        run=run,
        **run.read("study.json"),
    )


def test_extended_study_keeps_its_run_and_earlier_trials(extended_study):
    assert extended_study.run.record.id == extended_study.first_run.record.id
    assert extended_study.trials[:3] == extended_study.first_trials


def test_trials_start_at_current_settings_and_are_distinct(extended_study):
    config, trials = extended_study.config, extended_study.trials
    assert apply_overrides(config, trials[0]["params"]) == config
    assert len({str(trial["params"]) for trial in trials}) == len(trials) == 9


def test_some_trials_are_pruned(extended_study):
    assert {trial["state"] for trial in extended_study.trials} == {"complete", "pruned"}


def test_importances_cover_the_search_space_and_sum_to_one(extended_study):
    assert extended_study.importance.keys() == extended_study.trials[0]["params"].keys()
    assert sum(extended_study.importance.values()) == pytest.approx(1, abs=0.01)


def test_best_trial_matches_optuna_and_best_yaml(extended_study):
    run, best = extended_study.run, extended_study.trials[extended_study.best]
    optuna_study = load_optuna_study(run, extended_study.storage)
    assert best["value"] == run.metrics["best"] == optuna_study.best_value
    best_config = load_config({"device": "cpu", "tracking": False}, params=run.folder / "best.yaml")
    assert best_config == apply_overrides(extended_study.config, best["params"])


def test_summary_shows_current_settings_and_baselines(extended_study):
    summary = format_summary([extended_study.run])
    assert all(name in summary for name in ("current settings", "untrained", "pixels"))


def test_each_trial_has_a_child_run_with_its_state_and_score(extended_study):
    children = [child for child, parent in find_runs(extended_study.run.folder) if parent]
    assert [(child.record.pruned, child.trial_metrics.score) for child in children] == [
        (trial["state"] == "pruned", trial["value"]) for trial in extended_study.trials
    ]


def test_trials_hold_out_validation_split_that_best_config_merges(shapes, make_config):
    run = tune(shapes.folder, "out", make_config({"subset.merge_val": True}), trials=1)
    assert "validation" in run.read("study.json")["objective"]
    assert load_config(params="out/best.yaml").subset.merge_val


def test_diverged_trial_does_not_fail_study_and_exhausted_space_stops_early(
    shapes, make_config, capsys
):
    config = make_config(
        SETTINGS | {"tune.space": {"pretrain.lr": [1e30, 0.001]}, "tune.prune": False}
    )
    trials = tune(shapes.folder, "out", config, trials=9).read("study.json")["trials"]
    states = {trial["params"]["pretrain.lr"]: trial["state"] for trial in trials}
    assert states == {"auto": "complete", 0.001: "complete", 1e30: "failed"}
    assert "exhausted after 3 distinct trials" in capsys.readouterr().err


def test_study_without_complete_trial_writes_no_best_config(shapes, make_config):
    with pytest.raises(WarplabError, match="Every trial failed"):
        tune(shapes.folder, "out", make_config(SETTINGS | {"pretrain.lr": 1e30}), trials=1)
    assert not Path("out/best.yaml").exists()


def test_trial_fails_after_max_kills(shapes, make_config):
    study = load_optuna_study(tune(shapes.folder, "out", make_config(), trials=1))
    abandoned = {"settings": {}, "kills": [None] * (MAX_KILLS - 1)}
    study.enqueue_trial({}, abandoned)
    study.ask()  # running, and no process holds its lock
    run = tune(shapes.folder, "out", make_config(), trials=2)
    assert run.metrics["trials"] == {"complete": 1, "failed": 1}


def test_study_does_not_resume_with_different_data_objective_or_settings(
    shapes, shapes_directory, make_config
):
    other_dataset = prepare(shapes_directory, Path("other"), make_config({"data.size": 20}))
    tune(shapes.folder, "out", make_config(), trials=1, study="mine")
    before = Path("out/run.json").read_bytes()
    for data, overrides, cause in [
        (other_dataset, {}, "other data"),
        (shapes, {"tune.objective": "label-free"}, "another objective"),
        (shapes, {"pretrain.epochs": 2}, "other settings"),
    ]:
        with pytest.raises(WarplabError, match=f"{cause}.*another --out"):
            tune(data.folder, "out", make_config(overrides), trials=2)
        with pytest.raises(WarplabError, match=f"{cause}.*another --study"):
            tune(data.folder, "elsewhere", make_config(overrides), trials=2, study="mine")
    assert Path("out/run.json").read_bytes() == before
    assert not Path("elsewhere").exists()


@pytest.mark.parametrize(
    "url",
    [
        "mysql://me:hunter2@127.0.0.1/studies",
        "postgresql://me:x@hunter2@127.0.0.1/studies",
        "postgresql://me:hunter2/studies",
        "me:hunter2",
        "sqlite://",
    ],
)
def test_invalid_storage_url_is_rejected_without_leaking_password(url, shapes, make_config):
    with pytest.raises(WarplabError, match="--storage must be") as error:
        tune(shapes.folder, "out", make_config(), storage=url)
    assert "hunter2" not in str(error.value)


def test_corrupt_sqlite_file_is_rejected(shapes, make_config):
    Path("optuna.db").write_text("not a database\n" * 100)
    with pytest.raises(WarplabError, match="file is not a database"):
        tune(shapes.folder, "out", make_config())


def test_tune_hides_optuna_info_messages_and_restores_its_verbosity(shapes, make_config, caplog):
    optuna_logger = logging.getLogger("optuna")
    optuna_logger.addHandler(caplog.handler)
    try:
        with caplog.at_level(logging.INFO, "optuna"):
            tune(shapes.folder, "out", make_config(), trials=1)
            assert optuna.logging.get_verbosity() == logging.INFO
    finally:
        optuna_logger.removeHandler(caplog.handler)
    assert not [record for record in caplog.records if record.name.startswith("optuna")]
