"""The MLflow store's contents after `sync`; background sync uploads the same data."""

import json
import re
import shutil
from pathlib import Path

import pytest
import requests
from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

import warplab
from warplab.api.reports import write_report
from warplab.core.execution import JobRequest, run_cached_job
from warplab.core.runs import Run


def get_metric_history(client, run, name="train/loss"):
    return sorted((m.step, m.value) for m in client.get_metric_history(run.info.run_id, name))


def test_pretraining_run_is_synced_completely_and_once(store, get_runs, pretrained, shapes):
    shutil.copytree(pretrained.folder, "runs/one")
    Path("runs/run.json").write_text('{"by": "another tool"}')
    assert (warplab.sync(), warplab.sync()) == (1, 0)

    run = get_runs(store.client)[pretrained.record.id]
    params, metrics, tags = run.data.params, run.data.metrics, run.data.tags
    assert run.info.status == "FINISHED"
    assert run.info.end_time == int(1000 * pretrained.record.end_time)
    assert params["pretrain.lr"] == str(pretrained.record.resolved_settings["lr"])
    assert params["about.served"] == pretrained.metrics["layer"]
    assert metrics["headline/val_knn"] == pretrained.metrics["val"]["knn"][params["about.served"]]
    assert get_metric_history(store.client, run) == [
        (row["step"], row["loss"]) for row in pretrained.history
    ]
    assert (tags["warplab.command"], tags["warplab.data.hash"]) == ("pretrain", shapes.info.hash)
    assert [item.dataset.digest for item in run.inputs.dataset_inputs] == [shapes.info.hash]
    files = {item.path for item in store.client.list_artifacts(run.info.run_id)}
    assert files == {"details.json", "history.json", "metrics.json", "preview.png", "run.json"}


def test_evaluation_and_transfer_runs_link_to_pretraining_and_log_headline_metrics(
    store, get_runs, pretrained, shapes, make_config
):
    shutil.copytree(pretrained.folder, "z-sorts-last")
    evaluation = warplab.evaluate("z-sorts-last", shapes.folder, "evaluation", make_config())
    transfer = warplab.transfer("z-sorts-last", shapes.folder, "transfer", make_config())
    warplab.sync()

    runs = get_runs(store.client)
    source, evaluation_run, transfer_run = (
        runs[run.record.id] for run in (pretrained, evaluation, transfer)
    )
    assert len({run.info.run_name for run in runs.values()}) == 3
    for run in (evaluation_run, transfer_run):
        assert run.data.tags["warplab.model.run"] == source.info.run_id
        for key in ("about.method", "pretrain.backbone", "methods.regression.rotation"):
            assert run.data.params[key] == source.data.params[key]
    knn, accuracy = evaluation.metrics["test"]["knn"], transfer.metrics["val"]["accuracy"]
    assert evaluation_run.data.metrics["headline/test_knn"] == knn[pretrained.metrics["layer"]]
    assert evaluation_run.data.metrics["headline/test_knn.untrained"] == knn["untrained"]
    assert evaluation_run.data.metrics["test/knn/block2"] == knn["block2"]
    assert transfer_run.data.metrics["headline/val_accuracy"] == accuracy["finetune-block3"]
    assert transfer_run.data.metrics["headline/val_accuracy.scratch"] == accuracy["scratch"]


def test_resumed_run_keeps_its_id_and_logs_no_duplicate_steps(store, get_runs):
    request = JobRequest("pretrain", "long", {"pretrain": {"lr": "auto"}})
    rows = [{"step": step, "loss": 1 / step} for step in range(1, 1500)]

    def stop_early(run):
        warplab.sync()  # before `auto` is resolved
        run.update(resolved_settings={"lr": 0.5})
        run.write("history.json", rows[:700])
        raise KeyboardInterrupt

    def finish_job(run):
        run.write("history.json", rows[:600])  # the checkpoint was older than the logged history
        warplab.sync()
        assert [r.info.status for r in get_runs(store.client).values()] == ["RUNNING"]
        run.write("history.json", rows)

    with pytest.raises(KeyboardInterrupt):
        run_cached_job(request, Path("run"), stop_early)
    warplab.sync()
    assert [run.info.status for run in get_runs(store.client).values()] == ["KILLED"]
    run_cached_job(request, Path("run"), finish_job)
    warplab.sync()

    (run,) = get_runs(store.client).values()
    assert (run.info.status, run.data.params) == ("FINISHED", {"pretrain.lr": "0.5"})
    assert get_metric_history(store.client, run) == [(row["step"], row["loss"]) for row in rows]


def test_repeating_a_partly_failed_upload_logs_each_point_once(store, get_runs, monkeypatch):
    rows = [{"step": step, "loss": 1 / step, "lr": 0.1} for step in range(1, 700)]
    run_cached_job(
        JobRequest("test", "run", {}), Path("run"), lambda r: r.write("history.json", rows)
    )
    log_batch = SqlAlchemyStore.log_batch

    def time_out_after_storing_points(self, run_id, metrics, params, tags):
        log_batch(self, run_id, metrics, params, tags)
        if metrics:
            raise requests.Timeout

    with monkeypatch.context() as patch, pytest.raises(warplab.WarplabError):
        patch.setattr(SqlAlchemyStore, "log_batch", time_out_after_storing_points)
        warplab.sync()
    (run,) = get_runs(store.client).values()
    assert 0 < len(get_metric_history(store.client, run)) < len(rows)

    assert warplab.sync() == 1
    assert get_metric_history(store.client, run) == [(row["step"], row["loss"]) for row in rows]


def test_child_runs_are_nested_with_separate_statuses(store, get_runs):
    def run_trials(run):
        run_cached_job(
            JobRequest("trial", "pruned", {}), run.folder / "a", lambda r: r.update(pruned=True)
        )
        with pytest.raises(ZeroDivisionError):
            run_cached_job(JobRequest("trial", "failed", {}), run.folder / "b", lambda _: 1 / 0)
        run.write("metrics.json", {"val": {"scale=[0, 0.5] @ 100%": {"..": 1.0}, "a//b/": 2.0}})

    study = run_cached_job(
        JobRequest("tune", "study", {}), Path("study"), run_trials, in_place=True
    )
    warplab.sync("study")

    runs = get_runs(store.client)
    parent = runs.pop(study.record.id)
    assert sorted(parent.data.metrics.values()) == [1, 2]
    assert {run.data.tags["mlflow.parentRunId"] for run in runs.values()} == {parent.info.run_id}
    states = {(run.info.status, run.data.tags.get("warplab.pruned")) for run in runs.values()}
    assert states == {("FINISHED", "true"), ("FAILED", None)}


def test_passwords_are_redacted_in_store(project, store, get_runs):
    config = {"storage": "postgresql://me:hunter2@127.0.0.1/optuna"}
    run_cached_job(JobRequest("tune", "study", config), Path("study"), lambda _: None)
    warplab.sync()
    (run,) = get_runs(store.client).values()
    assert run.data.params["storage"] == "postgresql://***@127.0.0.1/optuna"
    (record,) = project.glob("mlruns/**/run.json")
    assert json.loads(record.read_text())["config"] == run.data.params
    assert b"hunter2" not in (project / "mlflow.db").read_bytes()


def test_sync_does_not_recreate_deleted_runs_or_experiments(store, get_runs, pretrained, models):
    warplab.sync(pretrained.folder)
    (run,) = get_runs(store.client).values()
    store.client.delete_run(run.info.run_id)
    assert (warplab.sync(pretrained.folder), get_runs(store.client)) == (0, {})
    store.client.delete_experiment(run.info.experiment_id)
    with pytest.raises(warplab.WarplabError, match="was deleted; restore it"):
        warplab.sync(models["best"])


def test_sync_rejects_directory_without_runs(project):
    with pytest.raises(warplab.WarplabError, match="no runs in nowhere"):
        warplab.sync("nowhere")


def test_sync_error_names_corrupt_database(project):
    (project / "mlflow.db").write_text("not a database" * 100)
    with pytest.raises(warplab.WarplabError, match=r"mlflow\.db failed \(file is not a database"):
        warplab.sync()


def test_champion_run_has_loss_curve_metrics_baselines_and_dataset(
    store, pretrained, shapes, make_config
):
    shutil.copytree(pretrained.folder, "encoder")
    scores = warplab.evaluate("encoder", shapes.folder, "scores", make_config()).scores
    warplab.sync()
    (registration,) = warplab.register("encoder", shapes.folder)
    run = store.client.get_run(store.client.get_model_version(registration.name, "1").run_id)
    metrics, headline = run.data.metrics, scores.get_headline()
    assert (
        get_metric_history(store.client, run)
        and run.inputs.dataset_inputs
        and run.data.params["pretrain.lr"]
    )
    assert metrics["headline/test_knn"] == headline.value
    assert metrics["headline/test_knn.pixels"] == scores.get_headline("pixels").value
    assert metrics["interval/test_knn.low"] == round(headline.interval[0], 2)
    evaluation = store.client.get_run(run.data.tags["warplab.evaluation.run"])
    assert evaluation.data.tags["mlflow.parentRunId"] == run.info.run_id
    note = run.data.tags["mlflow.note.content"]
    assert headline.percent_text in note and f"/runs/{evaluation.info.run_id})" in note


def test_evaluation_keeps_user_description_of_run(store, get_runs, pretrained, shapes, make_config):
    shutil.copytree(pretrained.folder, "encoder")
    warplab.sync()
    (run,) = get_runs(store.client).values()
    assert "mlflow.note.content" in run.data.tags
    store.client.set_tag(run.info.run_id, "mlflow.note.content", "Mine.")
    warplab.evaluate("encoder", shapes.folder, "scores", make_config({"evaluate.k": 3}))
    warplab.sync()
    assert store.client.get_run(run.info.run_id).data.tags["mlflow.note.content"] == "Mine."


def test_classifier_run_logs_its_loss_one_test_accuracy_and_resolved_params(
    store, get_runs, pretrained, shapes, make_config
):
    transfer_run = warplab.transfer(
        pretrained.folder, shapes.folder, "one", make_config({"transfer.mode": "freeze"})
    )
    warplab.transfer(
        pretrained.folder, shapes.folder, "two", make_config({"transfer.mode": "auto"})
    )
    warplab.sync()
    runs = get_runs(store.client)
    assert not [run for run in runs.values() if "auto" in run.data.params.values()]
    run = runs[transfer_run.record.id]
    assert get_metric_history(store.client, run) == get_metric_history(
        store.client, run, "train/freeze-block3/train_loss"
    )
    assert not [key for key in run.data.metrics if key.startswith("train/") and "test" in key]


def test_ten_most_recent_runs_have_distinct_colors(store, get_runs):
    for index in range(14):
        run_cached_job(JobRequest("pretrain", str(index), {}), Path(str(index)), lambda _: None)
    warplab.sync()
    runs = sorted(get_runs(store.client).values(), key=lambda run: run.info.start_time)
    assert len({run.data.tags["mlflow.runColor"] for run in runs[-10:]}) == 10


def test_report_starts_with_champion_and_links_to_mlflow_runs(store, models, shapes, make_config):
    for name in ("worst", "best"):
        warplab.evaluate(models[name], shapes.folder, f"runs/{name}", make_config())
    assert "No encoder of these runs is registered" in write_report("runs", "report.html")[1]
    warplab.register([models["worst"], models["best"]], shapes.folder)
    warplab.sync()
    text = " ".join(write_report("runs", "report.html")[1].split())
    headline = Run.open(Path("runs/best")).scores.get_headline()
    assert text.startswith("The champion encoder is best ")
    assert f"kNN accuracy {headline.percent_text}" in text
    assert re.search(r"It is version 2 of warplab-shapes. Against version 1, on \d+ validat", text)
    assert "#/experiments/1/runs?workflowType=machine_learning" in text
    assert "start <code>mlflow ui</code> and open" in Path("report.html").read_text("utf-8")

    other_dataset = warplab.prepare(shapes.folder, "other", make_config({"data.size": 20}))
    warplab.register(models["best"], other_dataset.folder, name="elsewhere")
    assert "elsewhere" not in write_report("runs", "report.html")[1]
