"""A dataset with the default pipeline's features, on which a draw of labels takes seconds."""

import argparse
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np
from real_sets import SET_NAMES, extract_set

import warplab
from warplab.classification.fit_result import record_out_of_fold
from warplab.classification.head_inputs import extract_feature_sets
from warplab.classification.model_selection import fit_head
from warplab.core.config.extra_encoder import IMAGE_TEXT_MODEL
from warplab.evaluation.accumulator import PredictionAccumulator
from warplab.evaluation.feature_extraction import extract_features
from warplab.evaluation.leakage import EvaluationSplits
from warplab.experiments.baselines import FoundationBaseline
from warplab.experiments.encoder_selection import list_candidates, merge_training_duplicates
from warplab.experiments.jobs.pretrain import pretrain
from warplab.models.resolver import ModelResolver
from warplab.models.training_provenance import TrainingProvenance
from warplab.pipeline.default_encoders import select_default_encoders
from warplab.pipeline.steps import build_encoder_configs

RANDOM = "100 at random"
MIN_CLASS_SIZE = 5


class FewLabelTask:
    def __init__(self, data_directory, name, output_directory):
        self.name, self.directory = name, output_directory / name
        self.table = extract_set(data_directory, name, output_directory / "images")
        settings = {"tracking": False, "data.val_fraction": 0, "transfer.control": False}
        settings["transfer.extra_encoder"] = IMAGE_TEXT_MODEL
        self.resolver = ModelResolver()
        self.config = select_default_encoders(warplab.load_config(settings), self.resolver)
        self.data = warplab.prepare(self.table, self.directory / "data", self.config)
        configs = build_encoder_configs(self.config)
        self.models = [
            self.resolver(pretrain(configs[method], self.data, self.directory / method).folder)
            for method in configs
        ]
        extra_model = self.resolver(IMAGE_TEXT_MODEL)
        self.head_input = list_candidates(self.config, self.models, extra_model, self.data)[
            0
        ].head_input

    def merge_duplicates(self, data):
        """Group the near-duplicates among the labeled images of `data`, as the job does."""
        encoder = self.head_input.encoder
        return merge_training_duplicates(self.config, data, encoder, FoundationBaseline())

    @cached_property
    def grouped_data(self):
        """`data` with its near-duplicates grouped once, for simulations with many draws."""
        return self.merge_duplicates(replace(self.data, test=self.data.test.select(slice(0))))

    @cached_property
    def features(self):
        """The feature set of all training images."""
        return extract_feature_sets(self.head_input, 0, self.data, 0)[0]

    @cached_property
    def test_features(self):
        return extract_features(self.head_input.encoder, self.data.test, ["embedding"])["embedding"]


def parse_arguments(description, default_draw_count):
    """Return an iterator over the tasks that the command line names, and the number of draws."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--sets", nargs="+", choices=SET_NAMES, default=SET_NAMES)
    parser.add_argument("--draws", type=int, default=default_draw_count)
    args = parser.parse_args()
    return (FewLabelTask(args.data, name, args.out) for name in args.sets), args.draws


def print_row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_header(*columns):
    print_row(*columns)
    print("|---" * len(columns) + "|")


def split_for_validation(samples, imbalance, seed):
    """Return the pool's rows, the validation rows, and the weight of each validation image.

    A quarter of the groups are held out. `imbalance` is the ratio of the pool's extreme shares.
    """
    labels, rng = samples.labels, np.random.default_rng(seed // 4)
    units, unit_indices = np.unique(samples.get_units(), return_inverse=True)
    is_validation = rng.permutation(len(units))[unit_indices] % 4 == seed % 4
    pool, validation = (
        rng.permutation(np.flatnonzero(~is_validation)),
        np.flatnonzero(is_validation),
    )
    if imbalance == 1:
        return pool, validation, np.ones(len(validation))
    # The classes are in about the order of their sizes, so that the images suffice.
    jitter = np.random.default_rng(seed).uniform(0.7, 1.3, labels.max() + 1)
    classes = np.argsort(-jitter * np.bincount(labels))
    sizes = np.sum(labels[pool] == classes[0]) * np.geomspace(1, 1 / imbalance, len(classes))
    pool = np.concatenate(
        [
            pool[labels[pool] == label][: max(MIN_CLASS_SIZE, round(size))]
            for label, size in zip(classes, sizes, strict=True)
        ]
    )
    validation_labels = labels[validation]
    weights = np.bincount(labels[pool])[validation_labels]
    return pool, validation, weights / np.bincount(validation_labels)[validation_labels]


def draw_labels(samples, budget, seed):
    """Return the indices of `budget` images per class, or of a random sample for RANDOM."""
    if budget == RANDOM:
        return np.sort(np.random.default_rng(seed).permutation(len(samples))[:100])
    return samples.sample_per_class(budget, seed)


def hide_labels(data, labeled_rows, pool_rows):
    """Return `data` with those rows of `train` as its labeled and unlabeled images, and no test."""
    unlabeled, no_images = data.train.select(pool_rows).drop_labels(), data.test.select(slice(0))
    return replace(data, train=data.train.select(labeled_rows), unlabeled=unlabeled, test=no_images)


def fit_on_draw(data, features, labeled_rows, pool_rows, estimates_accuracy=True):
    """Fit the pipeline's head. Return it, and the accuracy estimate that the pipeline reports.

    `data` is the result of `hide_labels` for the same rows.
    Without `estimates_accuracy`, there are no folds, and label propagation has its default weight.
    """
    splits = EvaluationSplits.from_dataset(data, TrainingProvenance())
    pool_features = features.labeled[pool_rows] if len(pool_rows) >= len(labeled_rows) else None
    head = fit_head(
        [replace(features, labeled=features.labeled[labeled_rows], unlabeled=pool_features)],
        data.train.labels,
        len(data.classes),
        splits.folds * estimates_accuracy,
        splits.is_scored,
        units=data.train.get_units(),
        corrects_bias=estimates_accuracy,
    )
    if not (estimates_accuracy and splits.evaluation_sets):
        return head, None
    accumulator = PredictionAccumulator(splits.evaluation_sets)
    record_out_of_fold(accumulator, splits, "head", head.out_of_fold_scores, head.bias_correction)
    if pool_features is not None:
        pool_predictions = head.predict_classes(pool_features)
        accumulator.weight_by_class_shares("head", pool_predictions, len(data.classes))
    return head, accumulator.build_results("head").get_headline()
