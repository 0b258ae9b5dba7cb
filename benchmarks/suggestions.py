"""Compare fractions of random images among 100 labels from `suggest`.

    python benchmarks/suggestions.py DATA --out DIR [--sets NAME...] [--draws 8]

DATA and DIR are as for few_labels.py. Each draw holds out a quarter of the training images, which
give the true accuracy, and labels the others in two rounds of 50. No test image is read.
"""

from dataclasses import replace
from functools import cache

import numpy as np
import torch
from few_label_tasks import (
    fit_on_draw,
    hide_labels,
    parse_arguments,
    print_header,
    print_row,
    split_for_validation,
)

from warplab.classification.feature_set import NormalizedFeatures
from warplab.data.split_metadata import SplitMetadata
from warplab.evaluation.nearest_neighbors import project_principal_components
from warplab.labeling.suggest import select_suggestions

ROUND_SIZES = (50, 50)
RANDOM_FRACTIONS = {"Random": 1, "`--random 0.25`": 0.25, "Default": None}


@cache
def project_features(feature_set):
    """Return the ensemble's embedding, projected once instead of in every round of `suggest`."""
    normalized = NormalizedFeatures(feature_set)
    weights = torch.tensor([group.default_weight for group in feature_set.groups])
    return project_principal_components(normalized.x * normalized.expand_to_columns(weights.sqrt()))


class LabelingSimulation:
    """Labels the training images in `pool_rows`. It has the interface of a `FeatureExtractor`."""

    def __init__(self, task, pool_rows, seed):
        self.task, self.encoder = task, task.head_input.encoder
        self.labeled_rows, self.pool_rows = pool_rows[:0], pool_rows
        self.features = project_features(task.features)
        train = task.grouped_data.train
        metadata = SplitMetadata(train.split_metadata[0].pixels)
        self.identities = metadata.identities = np.array(train.split_metadata[0].identities)
        # New content hashes change the random sample and the reserved images.
        self.identities["content"] = np.random.default_rng(seed).integers(0, 2**63, len(train))
        self.full_data = replace(task.data, train=replace(train, split_metadata=(metadata,)))

    @property
    def data(self):
        return hide_labels(self.full_data, self.labeled_rows, self.pool_rows)

    def extract_features(self, samples):
        return self.features[samples.rows % len(self.features)]

    def add_labels(self, count, random_fraction=None):
        """Label the `count` images that `suggest` selects, and return their rows."""
        indices, is_random = select_suggestions(self, count, random_fraction)
        rows = self.pool_rows[indices]
        self.identities["chosen"][rows] = ~is_random
        self.labeled_rows = np.append(self.labeled_rows, rows)
        self.pool_rows = np.delete(self.pool_rows, indices)
        return rows

    def fit_head(self):
        return fit_on_draw(self.data, self.task.features, self.labeled_rows, self.pool_rows)


def simulate_draw(task, random_fraction, seed):
    """Return the true accuracy, and the bias, interval width and coverage of its estimate, in %."""
    labels = task.data.train.labels
    pool_rows, validation_rows, _ = split_for_validation(task.grouped_data.train, 1, seed)
    simulation = LabelingSimulation(task, pool_rows, seed)
    for count in ROUND_SIZES:
        simulation.add_labels(count, random_fraction)
    head, estimate = simulation.fit_head()
    predictions = head.predict_classes(task.features.labeled[validation_rows]).numpy()
    accuracy, (low, high) = 100 * np.mean(predictions == labels[validation_rows]), estimate.interval
    return accuracy, estimate.value - accuracy, high - low, 100 * (low <= accuracy <= high)


def main():
    tasks, draw_count = parse_arguments(__doc__, default_draw_count=8)
    print_header("Set", "Design", "Accuracy", "Bias", "Width", "Coverage")
    means = {design: [] for design in RANDOM_FRACTIONS}
    for task in tasks:
        for design, fraction in RANDOM_FRACTIONS.items():
            draws = [simulate_draw(task, fraction, seed) for seed in range(draw_count)]
            means[design].append(np.mean(draws, 0))
            print_row(task.name, design, *means[design][-1].round(1))
    for design, rows in means.items():
        print_row("Mean", design, *np.mean(rows, 0).round(1))


if __name__ == "__main__":
    main()
