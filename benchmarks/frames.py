"""Measure data leakage between ungrouped video frames, and the cost of near-duplicate merging.

    python benchmarks/frames.py ARCHIVE... [--kinds video augmented unchanged] [--draws 20]

An ARCHIVE is a zip of JPEGs, in class directories or with a labels.csv. Each of 150 images becomes
a clip of 6 frames. A draw labels 40 clips, and compares the cross-validated accuracy of a ridge
head with its accuracy on the other clips. `unchanged` scores 600 images as they are.
"""

import argparse
import csv
import io
import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from warplab.core.confidence_intervals import MetricEstimate
from warplab.data.decode import Preprocessing
from warplab.data.duplicates import find_near_duplicates
from warplab.data.prepare.units import find_connected_components
from warplab.data.samples import Samples
from warplab.evaluation.cross_validation import assign_folds, get_scorable_mask
from warplab.evaluation.descriptors import compute_descriptors
from warplab.evaluation.feature_extraction import extract_features
from warplab.evaluation.layer_probing import predict_out_of_fold
from warplab.evaluation.near_duplicates import join_features
from warplab.evaluation.ridge import Ridge
from warplab.evaluation.similarity import cluster_near_duplicates
from warplab.models.encoder import Encoder
from warplab.models.resolver import ModelResolver

MODEL, IMAGE_SIZE = "timm/vit_small_patch14_dinov2.lvd142m", 112
FRAME_COUNT, CLIP_COUNT, LABELED_CLIP_COUNT, UNCHANGED_COUNT = 6, 150, 40, 600
PENALTY = 0.3


def read_archive(path, count):
    """Return `count` random images and their labels, from labels.csv or class directories."""
    with zipfile.ZipFile(path) as archive:
        names = sorted(name for name in archive.namelist() if name.endswith(".jpg"))
        labels = {name: name.split("/")[-2] for name in names}
        if "labels.csv" in archive.namelist():
            rows = csv.DictReader(io.StringIO(archive.read("labels.csv").decode()))
            labels = {row["path"]: row["label"] for row in rows}
        names = np.random.default_rng(0).permutation(names)[:count].tolist()
        images = [Image.open(io.BytesIO(archive.read(name))).convert("RGB") for name in names]
    return images, np.unique([labels[name] for name in names], return_inverse=True)[1]


def render_frame(image, center, zoom, gain, rng):
    """Crop the fraction `zoom` of each side around `center`; apply `gain` and sensor noise."""
    center = np.clip(center, zoom / 2, 1 - zoom / 2)
    box = np.concatenate([center - zoom / 2, center + zoom / 2]).clip(0, 1) * np.tile(image.size, 2)
    pixels = np.asarray(image.resize((IMAGE_SIZE, IMAGE_SIZE), Image.BICUBIC, tuple(box)))
    return (gain * pixels + rng.normal(0, 2, pixels.shape)).clip(0, 255).astype(np.uint8)


def simulate_video(image, rng):
    """Return frames of a camera that pans by 4% per frame, while zoom and exposure drift."""
    angle = rng.uniform(0, 2 * np.pi)
    offsets = (np.arange(FRAME_COUNT) - (FRAME_COUNT - 1) / 2)[:, None]
    centers = 0.5 + 0.04 * offsets * [np.cos(angle), np.sin(angle)]
    zooms = 0.75 + rng.normal(0, 0.015, FRAME_COUNT).cumsum()
    gains = 1 + rng.normal(0, 0.04, FRAME_COUNT).cumsum()
    return [render_frame(image, *frame, rng) for frame in zip(centers, zooms, gains, strict=True)]


def simulate_augmentation(image, rng):
    """Return independent random crops, with horizontal flips and brightness changes."""
    frames = [
        render_frame(
            image, rng.uniform(0.4, 0.6, 2), rng.uniform(0.7, 1), rng.uniform(0.8, 1.2), rng
        )
        for _ in range(FRAME_COUNT)
    ]
    return [frame[:, ::-1] if rng.random() < 0.5 else frame for frame in frames]


def load_samples(path, kind):
    rng = np.random.default_rng(0)
    if kind == "unchanged":
        images, labels = read_archive(path, UNCHANGED_COUNT)
        pixels = np.stack([image.resize((IMAGE_SIZE,) * 2, Image.BICUBIC) for image in images])
    else:
        images, labels = read_archive(path, CLIP_COUNT)
        simulate = simulate_video if kind == "video" else simulate_augmentation
        pixels = np.concatenate([simulate(image, rng) for image in images])
        labels = labels.repeat(FRAME_COUNT)
    return Samples((pixels,), np.arange(len(pixels)), labels)


def find_units(samples, features):
    """Return the units by fingerprints, then with descriptors, then with embeddings too."""
    roots = find_connected_components(find_near_duplicates(samples.get_identifiers()).tolist())
    units = np.array([roots.get(row, row) for row in range(len(samples))])
    descriptors = compute_descriptors(samples)
    variants = join_features(descriptors), join_features(descriptors, features)
    return units, *(cluster_near_duplicates(variant, samples.labels, units) for variant in variants)


def predict_classes(features, labels, queries):
    center = features.mean(0)
    norm = (features - center).square().sum(1).mean().sqrt()
    ridge = Ridge((features - center) / norm, labels, int(labels.max()) + 1)
    return ridge.compute_scores((queries - center) / norm, [PENALTY])[0].argmax(1)


def cross_validate(features, labels, units, rng):
    units = rng.permutation(units.max() + 1)[units]
    folds = assign_folds(labels, units)
    predictions = predict_out_of_fold(
        predict_classes, features, torch.from_numpy(labels), folds
    ).numpy()
    is_scored = get_scorable_mask(labels, folds)
    outcomes = (predictions == labels)[is_scored].astype(float)
    return MetricEstimate(100 * outcomes.mean(), len(outcomes), outcomes, units[is_scored], True)


def measure_clips(samples, features, draw_count):
    """Return the true accuracy, then the estimate and its coverage for each kind of unit."""
    rng, clips = np.random.default_rng(0), np.arange(len(samples)) // FRAME_COUNT
    labels, accuracies, results = torch.from_numpy(samples.labels), [], []
    for _ in range(draw_count):
        is_labeled = np.isin(clips, rng.permutation(CLIP_COUNT)[:LABELED_CLIP_COUNT])
        labeled, labeled_features = samples.select(is_labeled), features[is_labeled]
        predictions = predict_classes(labeled_features, labels[is_labeled], features[~is_labeled])
        # A class with one labeled clip cannot be scored, so the true accuracy excludes it too.
        is_scored = np.bincount(labeled.labels, minlength=int(labels.max()) + 1) > FRAME_COUNT
        is_correct = (predictions == labels[~is_labeled])[is_scored[samples.labels[~is_labeled]]]
        accuracies.append(true_accuracy := 100 * float(is_correct.float().mean()))
        variants = (*find_units(labeled, labeled_features), clips[is_labeled])
        scores = [
            cross_validate(labeled_features, labeled.labels, units, rng) for units in variants
        ]
        results.append(
            [
                (score.value, score.interval[0] <= true_accuracy <= score.interval[1])
                for score in scores
            ]
        )
    cells = [f"{value:.1f}, {coverage:.0%}" for value, coverage in np.mean(results, 0)]
    return [f"{np.mean(accuracies):.1f}", *cells]


def measure_unchanged(samples, features, draw_count):
    """Return the estimate and the fraction of merged images, for each kind of unit."""
    rng, cells = np.random.default_rng(0), []
    for units in find_units(samples, features):
        scores = [cross_validate(features, samples.labels, units, rng) for _ in range(draw_count)]
        merged_fraction = (np.bincount(units)[units] > 1).mean()
        cells.append(f"{np.mean([score.value for score in scores]):.1f}, {merged_fraction:.0%}")
    return ["", *cells, ""]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("archives", type=Path, nargs="+")
    kinds = ["video", "augmented", "unchanged"]
    parser.add_argument("--kinds", nargs="+", choices=kinds, default=kinds)
    parser.add_argument("--draws", type=int, default=20)
    args = parser.parse_args()
    pretrained = ModelResolver()(MODEL).load()
    spec = replace(pretrained.spec, size=IMAGE_SIZE, preprocessing=Preprocessing(IMAGE_SIZE, 3))
    encoder = Encoder(spec, pretrained.backbone)
    print("| Data | True accuracy | Duplicate detection only | With descriptors ", end="")
    print("| With embeddings too | True groups |")
    print("|---" * 6 + "|")
    for kind in args.kinds:
        measure_samples = measure_unchanged if kind == "unchanged" else measure_clips
        for path in args.archives:
            samples = load_samples(path, kind)
            (features,) = extract_features(encoder, samples, ["embedding"]).values()
            cells = measure_samples(samples, features, args.draws)
            print(f"| {path.stem}, {kind} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
