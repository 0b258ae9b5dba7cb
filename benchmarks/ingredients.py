"""Ablate the components of `adapt` and of the linear head, with 4 labels per class.

    python benchmarks/ingredients.py DATA [--images 2000] [--size 112] [--only NAME...]

Each variant is trained once on that many of DATA's training images, without their labels. Heads are
then fitted to 20 draws of the labels, and scored on `val`. The papers' two losses are not part of
`adapt`; the subclasses here add them, so that this ablation can be repeated.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

import warplab
from warplab.classification.feature_set import FeatureSet
from warplab.classification.model_selection import fit_head
from warplab.core.config.loading import apply_overrides
from warplab.data.dataset import Dataset
from warplab.evaluation.cross_validation import assign_folds
from warplab.evaluation.feature_extraction import extract_features
from warplab.experiments.jobs.factory import create_method
from warplab.experiments.jobs.pretrain import train
from warplab.models.backbones.pooling import pool_to_grid
from warplab.models.transforms import to_float
from warplab.models.transforms.geometry import make_rotation_labels, rotate_by_quarter_turns
from warplab.pretraining import METHODS
from warplab.pretraining.adapt import Adapt
from warplab.pretraining.base import GRID_SIZE, build_projector
from warplab.pretraining.simclr import crop_views
from warplab.pretraining.warp import compute_relative_transform
from warplab.training.device import choose_device
from warplab.training.loop import TrainingContext

DRAW_COUNT, LABELS_PER_CLASS, VAL_IMAGE_COUNT = 20, 4, 1000


class AdaptWithRegression(Adapt):
    """Adds `warp`'s transformation regression loss Lt, on pairs from a quarter of the batch."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.regression_head = build_projector(2 * GRID_SIZE**2 * self.encoder.width, 5)

    def forward(self, batch):
        images, settings = to_float(batch.images[::4]), self.settings
        repeated_images, areas = images.repeat(2, 1, 1, 1), (settings.min_area, settings.max_area)
        views, crops = crop_views(
            repeated_images,
            areas,
            min(self.view_size, repeated_images.shape[-1]),
            self.flip,
            settings,
        )
        with self.autocast(views):
            feature_maps = self.encoder.backbone.compute_embedding_and_map(
                self.preprocess_views(views)
            )[1]
        grid_features = pool_to_grid(feature_maps, GRID_SIZE).float().flatten(1)
        predicted = self.regression_head(
            torch.cat([grid_features, grid_features.roll(len(images), 0)], 1)
        )
        regression_loss = F.smooth_l1_loss(
            predicted, compute_relative_transform(crops, crops.roll(len(images), 0))
        )
        return super().forward(batch)[0] + regression_loss, {}


class AdaptWithRotation(Adapt):
    """Adds RotNet's rotation loss Lc, on the four rotations of an eighth of the batch."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.rotation_head = nn.Linear(self.encoder.width, 4)

    def forward(self, batch):
        views = rotate_by_quarter_turns(self._sample_views(to_float(batch.images[::8]), large=True))
        logits = self.rotation_head(self.extract_features(views))
        return super().forward(batch)[0] + F.cross_entropy(logits, make_rotation_labels(logits)), {}


VARIANTS = {
    "frozen": ({"pretrain.method": "frozen"}, Adapt),
    "two blocks": ({}, Adapt),
    "four blocks": ({"methods.adapt.blocks": 4}, Adapt),
    "crops only": ({"methods.adapt.lambda_crops": 1}, Adapt),
    "neighbours only": ({"methods.adapt.lambda_crops": 0}, Adapt),
    "with regression": ({}, AdaptWithRegression),
    "with rotation": ({}, AdaptWithRotation),
}


def compute_accuracies(encoder, pool, val, class_count):
    """Return the head's mean accuracy in %, without and with optional label propagation."""
    pool_features, val_features = (
        extract_features(encoder, samples, ["embedding"])["embedding"] for samples in (pool, val)
    )
    accuracies = []
    for seed in range(DRAW_COUNT):
        is_labeled = np.isin(np.arange(len(pool)), pool.sample_per_class(LABELS_PER_CLASS, seed))
        labels = pool.labels[is_labeled]
        folds = assign_folds(labels, pool.get_units()[is_labeled])
        is_scored = np.ones(len(labels), bool)
        for unlabeled_features in (None, pool_features[~is_labeled]):
            head = fit_head(
                [FeatureSet("", pool_features[is_labeled], unlabeled_features)],
                labels,
                class_count,
                folds,
                is_scored,
            )
            accuracies.append(
                100 * (head.predict_classes(val_features).numpy() == val.labels).mean()
            )
    return np.reshape(accuracies, (DRAW_COUNT, 2)).mean(0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--images", type=int, default=2000)
    parser.add_argument("--size", type=int, default=112)
    parser.add_argument("--only", nargs="+", default=list(VARIANTS), choices=list(VARIANTS))
    args = parser.parse_args()
    # Views of 70 px at the default size: smaller ones give a transformer too few patches.
    pretrain_settings = {"method": "adapt", "size": args.size}
    common_overrides = {
        "pretrain": pretrain_settings,
        "subset.images": args.images,
        "methods.adapt.resolution": 0.625,
    }
    base_config = warplab.load_config({"methods.adapt.blocks": 2})  # half the default, to save time
    data = Dataset.open(args.data, apply_overrides(base_config, common_overrides).subset)
    print("| Variant | Linear head | With label propagation |\n|---|---|---|")
    for name in args.only:
        overrides, METHODS["adapt"] = VARIANTS[name]
        method = create_method(
            config := apply_overrides(base_config, common_overrides, overrides), data
        )
        train(method, config, TrainingContext("pretrain", 0, choose_device(config.device)))
        resized_data, class_count = method.data, len(data.classes)
        supervised_accuracy, propagation_accuracy = compute_accuracies(
            method.encoder,
            resized_data.train,
            resized_data.val.subsample_to(VAL_IMAGE_COUNT),
            class_count,
        )
        print(f"| {name} | {supervised_accuracy:.1f} | {propagation_accuracy:.1f} |", flush=True)


if __name__ == "__main__":
    main()
