"""Measure the gain from tuning, the time saved by pruning, and how metrics rank unlabeled trials.

    python benchmarks/tuning.py DATA --out FILE.json [--trials N] [--part PART] [--set KEY=VALUE]

tuned:  a pruned TPE study. Its verification encoders (the best trial and the initial settings,
        each on three new seeds) are then scored on test data.
random: an unpruned random search of the same size; then unsupervised metrics of its trials.
Processes that run different parts can share one FILE.json.
"""

import argparse
import json
from pathlib import Path
from statistics import fmean, stdev
from tempfile import TemporaryDirectory

import optuna
import torch
from filelock import FileLock
from torch.nn import functional as F

import warplab
from warplab.api.tuning import tune
from warplab.core.atomic_io import write_json
from warplab.core.config.loading import apply_overrides, load_config
from warplab.core.process_setup import configure_allocator
from warplab.data.dataset import Dataset
from warplab.evaluation.layer_probing import compute_validation_accuracies
from warplab.evaluation.probes import predict_knn
from warplab.evaluation.unsupervised_metrics import (
    MAX_IMAGE_COUNT,
    LayerFeatures,
    compute_lidar,
    compute_rankme,
)
from warplab.pretraining import METHODS
from warplab.training.device import choose_device, describe_device


def compute_cosine_similarities(queries, keys):
    """Return Q×K cosine similarities after centering on the mean of `keys`, as kNN does."""
    center = keys.mean(0)
    return F.normalize(queries - center) @ F.normalize(keys - center).T


def compute_neighbor_agreement(views):
    """Return the overlap in % between the 20 nearest other images of an image's two crops."""
    count = min(20, len(views.uncropped) // 2)
    first, second = (
        compute_cosine_similarities(crops, views.uncropped).fill_diagonal_(-2).topk(count).indices
        for crops in views.crops
    )
    return 100 * float((first[:, :, None] == second[:, None]).any(2).float().mean())


def compute_retrieval_score(views):
    """Return the mean reciprocal rank in % of the other crop of the same image."""
    similarity = compute_cosine_similarities(*views.crops)
    return 100 * float((1 / (similarity >= similarity.diagonal()[:, None]).sum(1)).mean())


def _assign_clusters(features, cluster_count):
    normalized = F.normalize(features - features.mean(0))
    centers = normalized[:: max(1, len(normalized) // cluster_count)][:cluster_count]
    for _ in range(15):
        nearest = (normalized @ centers.T).argmax(1)
        centers = F.normalize(torch.zeros_like(centers).index_add_(0, nearest, normalized))
    return nearest


def compute_cluster_learnability(views):
    """Return the kNN accuracy in % on half of the images, with k-means clusters as labels."""
    labels = _assign_clusters(views.uncropped, round(len(views.uncropped) ** 0.5))
    predictions = predict_knn(views.uncropped[::2], labels[::2], views.uncropped[1::2], 1)
    return 100 * float((predictions == labels[1::2]).float().mean())


def estimate_intrinsic_dimension(views):
    """Return TwoNN (Facco et al., 2017), from each image's two nearest-neighbor distances."""
    nearest = (
        compute_cosine_similarities(views.uncropped, views.uncropped)
        .fill_diagonal_(-2)
        .topk(2)
        .values
    )
    distances = (2 - 2 * nearest).clamp(min=1e-6).sqrt()
    return float(1 / (distances[:, 1] / distances[:, 0]).log().mean())


def compute_mutual_neighbor_rate(views):
    """Return the percentage of each image's 20 nearest neighbors that are mutual."""
    similarity = compute_cosine_similarities(views.uncropped, views.uncropped).fill_diagonal_(-2)
    is_neighbor = similarity >= similarity.topk(min(20, len(similarity) // 2)).values[:, -1:]
    return 100 * float((is_neighbor & is_neighbor.T).sum() / is_neighbor.sum())


UNSUPERVISED_METRICS = {
    "rankme": lambda views: compute_rankme(views.uncropped),
    "centred_rankme": lambda views: compute_rankme(
        F.normalize(views.uncropped - views.uncropped.mean(0))
    ),
    "rankme_times_retrieval": lambda views: (
        compute_rankme(views.uncropped) * compute_retrieval_score(views)
    ),
    "lidar": compute_lidar,
    "retrieval": compute_retrieval_score,
    "neighbour_agreement": compute_neighbor_agreement,
    "mutual_neighbours": compute_mutual_neighbor_rate,
    "cluster_learnability": compute_cluster_learnability,
    "intrinsic_dimension": estimate_intrinsic_dimension,
}


def run_study(config, args, output_directory):
    """Run a study, and time its trials by the timestamps in Optuna's database."""
    storage = f"sqlite:///{output_directory}.db"
    run = tune(
        args.data,
        output_directory,
        config,
        trials=args.trials,
        workers=args.workers,
        storage=storage,
    )
    trials = optuna.load_study(study_name=run.record.study_name, storage=storage).trials
    rows, training_count = run.read("study.json")["trials"], 0.0
    for trial in sorted(trials, key=lambda trial: trial.datetime_complete):
        training_count += trial.user_attrs.get("metrics", {}).get("progress", 0)
        end_seconds = (trial.datetime_complete - trials[0].datetime_start).total_seconds()
        rows[trial.number] |= {"ended": end_seconds, "trainings": training_count}
    seconds = max(row["ended"] for row in rows)
    overhead_seconds = seconds * args.workers - sum(row["seconds"] for row in rows)
    return {
        "settings": config.select_keys("seed", "subset", "pretrain", "tune"),
        "device": describe_device(choose_device(config.device)),
        "metrics": run.metrics,
        "importance": run.read("study.json")["importance"],
        "seconds": seconds,
        "trainings": training_count,
        "bookkeeping_seconds": round(overhead_seconds / len(rows), 3),
        "trials": rows,
    }


def evaluate_on_test(config, best_trial, args, work_directory):
    """Return {probe: {model: test accuracy for each seed}}."""
    scores, config_without_foundation = {}, apply_overrides(config, {"pretrain.foundation": None})
    for name, trial_number in (("start", 0), ("winner", best_trial)):
        for model in sorted(work_directory.glob(f"tuned/checks/{trial_number:04}-*")):
            results = warplab.evaluate(
                model, args.data, work_directory / "scores" / model.name, config_without_foundation
            ).scores
            for probe in ("knn", "linear"):
                scores.setdefault(probe, {}).setdefault(name, []).append(
                    results.get("test", probe).value
                )
    return scores


def evaluate_unsupervised_metrics(config, rows, args, output_directory):
    """Return each metric's rank correlation with kNN accuracy, at the default output layer."""
    data, device = Dataset.open(args.data, config.subset), choose_device(config.device)
    layer, values = f"block{METHODS[config.pretrain.method].default_block}", {}
    for row in (row for row in rows if row["state"] == "complete"):
        encoder = warplab.load(output_directory / "trials" / f"{row['number']:04}").to(device)
        views = LayerFeatures(encoder, data.pretraining.subsample_to(MAX_IMAGE_COUNT), layer)
        scores = {
            "objective": row["value"],
            "knn": compute_validation_accuracies(encoder, data, [layer])[layer],
        }
        for name, score in (
            scores
            | {
                metric_name: compute_metric(views)
                for metric_name, compute_metric in UNSUPERVISED_METRICS.items()
            }
        ).items():
            values.setdefault(name, []).append(score)
    knn = values["knn"]
    correlations = {
        name: {
            "spearman": compute_spearman(values[name], knn),
            "spearman_with_best_layer": compute_spearman(values[name], values["objective"]),
            "knn_of_its_choice": knn[values[name].index(max(values[name]))],
        }
        for name in UNSUPERVISED_METRICS
    }
    return {"layer": layer, "measures": correlations, "values": values}


def compute_spearman(*series):
    values = torch.tensor(series)[:, :, None]
    ranks = (values > values.mT).sum(2) + (values == values.mT).sum(2) / 2  # ties share a rank
    return round(float(ranks.corrcoef()[0, 1].nan_to_num()), 3)


def compute_time_to_target(tuned_study, random_study):
    """Return the pruned study's cost to match the random search's best, relative to its cost."""
    target = random_study["metrics"]["best"]
    successful_trials = [
        row
        for row in tuned_study["trials"]
        if row["state"] == "complete" and row["value"] >= target
    ]
    first_trial = min(successful_trials, key=lambda row: row["ended"], default=None)
    return {
        "target": target,
        "trial": first_trial and first_trial["number"],
        "share_of_time": first_trial and round(first_trial["ended"] / random_study["seconds"], 3),
        "share_of_training": first_trial
        and round(first_trial["trainings"] / random_study["trainings"], 3),
    }


def save_results(path, **parts):
    with FileLock(path.with_suffix(".lock")):
        results = (json.loads(path.read_text()) if path.exists() else {}) | parts
        if "tuned" in results and "random" in results:
            results["race"] = compute_time_to_target(results["tuned"], results["random"])
        write_json(path, results)
    return results


def print_summary(results):
    for name in (name for name in ("tuned", "random") if name in results):
        study = results[name]
        print(f"{name}: {study['metrics']} in {study['seconds']:.0f} s on {study['device']};")
        print(f"  bookkeeping {study['bookkeeping_seconds']} s per trial")
    for probe, models in results.get("test", {}).items():
        cells = (
            f"{name} {fmean(accuracies):.2f} ± {stdev(accuracies):.2f}"
            for name, accuracies in models.items()
        )
        print(f"test {probe}: {', '.join(cells)}")
    if "race" in results:
        print(f"race: {results['race']}")
    if "label_free" in results:
        knn = results["label_free"]["values"]["knn"]
        print(f"kNN of the random trials: mean {fmean(knn):.2f}, best {max(knn):.2f}")
        for name, correlations in results["label_free"]["measures"].items():
            print(f"  {name}: {correlations}")


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--trials", type=int)
    parser.add_argument(
        "--workers", type=int, default=1, help="above 1, waiting counts as overhead"
    )
    parser.add_argument("--part", choices=["tuned", "random"], help="default: both")
    parser.add_argument("--work", type=Path, help="keep the runs here; default: delete them")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    args = parser.parse_args()
    configure_allocator()
    config = load_config(["tracking=false", "pretrain.method=regression", *args.set])
    with TemporaryDirectory() as temporary_directory:
        work_directory = args.work or Path(temporary_directory)
        if args.part != "random":
            study = run_study(config, args, work_directory / "tuned")
            save_results(args.out, tuned=study)
            results = save_results(
                args.out,
                test=evaluate_on_test(config, study["metrics"]["best_trial"], args, work_directory),
            )
        if args.part != "tuned":
            config = apply_overrides(config, {"tune.sampler": "random", "tune.prune": False})
            study = run_study(config, args, work_directory / "random")
            save_results(args.out, random=study)
            metric_results = evaluate_unsupervised_metrics(
                config, study["trials"], args, work_directory / "random"
            )
            results = save_results(args.out, label_free=metric_results)
    print_summary(results)


if __name__ == "__main__":
    main()
