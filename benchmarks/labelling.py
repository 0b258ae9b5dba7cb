"""Measure the detection rates of `audit`, and the time of the labeling commands.

    python benchmarks/labelling.py labels DATA [--model MODEL] [--draws 5]
    python benchmarks/labelling.py copies DATA
    python benchmarks/labelling.py scale --images 100000

DATA is a prepared dataset. --images is the number of its training images to use.
"""

import argparse
import io
import os
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from PIL import Image

import warplab
from warplab.data.dataset import Dataset
from warplab.evaluation.cross_validation import assign_folds
from warplab.labeling.gallery import FeatureExtractor
from warplab.labeling.label_quality import compute_label_error_scores
from warplab.models.resolver import ModelResolver

DUPLICATE_EDITS = [
    (1, 90),
    (1, 50),
    (0.75, None),
    (0.5, None),
    (2, 75),
    (0.75, 75),
]  # scale, JPEG quality


def benchmark_label_errors(args):
    """Compare label error rankings. cleanlab gets its best of 3 penalties and 3 score methods."""
    from cleanlab.rank import get_label_quality_scores
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import cross_val_predict
    from sklearn.preprocessing import normalize

    model, data = ModelResolver()(args.model), Dataset.open(args.data)
    extractor, precisions = FeatureExtractor(model, data, torch.device("cpu")), {}
    pool, class_count = extractor.data.train.take_by_hash(args.images), len(data.classes)
    features = extractor.extract_features(pool)
    normalized = normalize((features - features.mean(0)).numpy())
    for seed in range(args.draws or 5):
        rng, noisy_labels = np.random.default_rng(seed), pool.labels.copy()
        error_indices = rng.choice(len(noisy_labels), len(noisy_labels) // 20, replace=False)
        noisy_labels[error_indices] = (
            noisy_labels[error_indices] + rng.integers(1, class_count, len(error_indices))
        ) % class_count
        quality_scores = {
            "warplab": -compute_label_error_scores(
                features, noisy_labels, assign_folds(noisy_labels, pool.get_units())
            )[0]
        }
        for alpha in (0.1, 1, 10):
            model = LogisticRegression(alpha=alpha, max_iter=500)
            probabilities = cross_val_predict(
                model, normalized, noisy_labels, method="predict_proba"
            )
            for method in ("self_confidence", "normalized_margin", "confidence_weighted_entropy"):
                quality = get_label_quality_scores(noisy_labels, probabilities, method=method)
                quality_scores[f"{method}, alpha={alpha}"] = quality
        for name, scores in quality_scores.items():
            flagged = np.argsort(np.asarray(scores), kind="stable")[: len(error_indices)]
            precisions.setdefault(name, []).append(100 * np.isin(flagged, error_indices).mean())
    precision = np.mean(precisions.pop("warplab"))
    best_baseline = max(precisions, key=lambda name: np.mean(precisions[name]))
    baseline_precision = np.mean(precisions[best_baseline])
    print(f"warplab {precision:.1f}%; cleanlab {baseline_precision:.1f}% ({best_baseline})")


def benchmark_duplicates(args):
    """Measure the duplicate recall of `prepare` and `audit`, with 100 copies per kind of edit."""
    images = Dataset.open(args.data).train.take_by_hash(args.images).get_images()
    with TemporaryDirectory() as temporary_directory:
        (directory := Path(temporary_directory, "images")).mkdir()
        for index, pixels in enumerate(images):
            (image := Image.fromarray(pixels)).save(directory / f"{index}.png")
            if index < 100 * len(DUPLICATE_EDITS):
                scale, quality = DUPLICATE_EDITS[index % len(DUPLICATE_EDITS)]
                copy = image.resize([round(scale * side) for side in image.size])
                copy.save(file := io.BytesIO(), "JPEG" if quality else "PNG", quality=quality)
                (directory / f"{index}.copy.jpg").write_bytes(file.getvalue())
        data = warplab.prepare(directory, Path(temporary_directory, "data"))
        duplicates = warplab.audit(
            args.model, data.folder, Path(temporary_directory, "audit")
        ).duplicates
    cluster_by_path = {row.path: row.cluster for row in duplicates}
    copied_indices = range(100 * len(DUPLICATE_EDITS))
    is_detected = [
        cluster_by_path.get(f"{index}.png", -1) == cluster_by_path.get(f"{index}.copy.jpg")
        for index in copied_indices
    ]
    for edit, recall in zip(
        DUPLICATE_EDITS, np.reshape(is_detected, (100, -1)).mean(0), strict=True
    ):
        print("Scale {}, JPEG quality {}:".format(*edit), f"{recall:.0%}")
    false_positive_rate = np.mean(
        [f"{index}.png" in cluster_by_path for index in range(len(copied_indices), len(images))]
    )
    print(f"Found: {np.mean(is_detected):.1%}. Other images flagged: {false_positive_rate:.2%}.")


def benchmark_scalability(args):
    """Time the commands on a cache prefilled with clustered random features of DINOv2's width."""
    from warplab.evaluation.cache import FeatureCache, hash_images
    from warplab.training.device import choose_precision

    rng, count = np.random.default_rng(0), args.images
    classes = rng.integers(0, 100, count)
    features = rng.normal(size=(100, 384))[classes] + 2 * rng.normal(size=(count, 384))
    pixels = rng.integers(0, 256, (count, 32, 32, 3), np.uint8)
    with TemporaryDirectory() as temporary_directory:
        os.environ["WARPLAB_CACHE"] = temporary_directory
        for name, label_count in (("few", 200), ("all", count)):
            labels = np.where(np.arange(count) < label_count, classes, -1)
            np.savez(file := Path(temporary_directory, "images.npz"), images=pixels, labels=labels)
            data = warplab.prepare(file, Path(temporary_directory, name))
        encoder = FeatureExtractor(ModelResolver()(args.model), data, torch.device("cpu")).encoder
        cache = FeatureCache(encoder, choose_precision(encoder.device))
        for rows in np.array_split(np.arange(count), count // 512):
            cache.write(hash_images(pixels[rows]), {"embedding": features[rows].astype(np.float32)})
        for command in (
            f"suggest {args.model} --data few --count 100 --out a.csv",
            f"suggest {args.model} --data few --count 100 --out a.csv --among {count}",
            f"audit {args.model} --data all --out audit",
            f"similar {args.model} images#0 --data all --count 1",
        ):
            start_time = time.perf_counter()
            child = subprocess.Popen(
                [sys.executable, "-m", "warplab", *command.split()], cwd=temporary_directory
            )
            peak_gb = os.wait4(child.pid, 0)[2].ru_maxrss / 2**20
            print(
                f"{command}: {time.perf_counter() - start_time:.0f} s, {peak_gb:.1f} GB", flush=True
            )


BENCHMARKS = {
    "labels": benchmark_label_errors,
    "copies": benchmark_duplicates,
    "scale": benchmark_scalability,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=list(BENCHMARKS))
    parser.add_argument("data", type=Path, nargs="?")
    parser.add_argument("--model", default=warplab.load_config().pretrain.foundation)
    parser.add_argument("--images", type=int, default=10_000)
    parser.add_argument("--draws", type=int)
    args = parser.parse_args()
    BENCHMARKS[args.what](args)


if __name__ == "__main__":
    main()
