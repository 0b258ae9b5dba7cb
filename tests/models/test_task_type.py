"""The multiclass task type: target encoding, decoding, loss and metrics."""

import math

import numpy as np
import pytest
import torch
from sklearn.metrics import balanced_accuracy_score, confusion_matrix

from warplab.core.confidence_intervals import compute_balanced_weights
from warplab.models.task_type import MULTICLASS


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_targets_are_one_hot_and_decode_to_their_labels(dtype):
    labels = torch.tensor([2, 0, 2])
    targets = MULTICLASS.encode_targets(labels, 4, dtype)
    assert targets.dtype == dtype
    assert targets.tolist() == [[0, 0, 1, 0], [1, 0, 0, 0], [0, 0, 1, 0]]
    assert torch.equal(MULTICLASS.decode_scores(targets), labels)


def test_loss_is_the_negative_log_probability_of_the_label():
    logits = torch.tensor([[0.0, math.log(3)]])
    assert MULTICLASS.compute_probabilities(logits)[0].tolist() == pytest.approx([0.25, 0.75])
    assert float(MULTICLASS.compute_loss(logits, torch.tensor([0]))) == pytest.approx(math.log(4))


def test_batch_accuracy_is_a_percentage():
    assert MULTICLASS.compute_batch_accuracy(torch.eye(4), torch.tensor([0, 1, 2, 0])) == 75


@pytest.mark.filterwarnings("error")
def test_balanced_accuracy_averages_only_classes_with_labels():
    labels, predictions = np.array([0, 0, 0, 0, 3]), np.array([0, 0, 0, 1, 2])
    assert MULTICLASS.compute_accuracy(labels, predictions) == 3 / 5
    weights = compute_balanced_weights(labels, cross_validated=False)
    assert MULTICLASS.compute_accuracy(labels, predictions, weights) == (3 / 4 + 0) / 2


def test_metrics_equal_the_dense_ones_of_scikit_learn():
    labels, predictions = np.random.default_rng(0).integers(7, size=(2, 60))
    entries, matrix = MULTICLASS.compute_confusion(labels, predictions), np.zeros((7, 7), int)
    matrix[entries.true, entries.predicted] = entries.counts
    assert np.array_equal(matrix, confusion_matrix(labels, predictions))
    expected = balanced_accuracy_score(labels, predictions)
    weights = compute_balanced_weights(labels, cross_validated=False)
    assert MULTICLASS.compute_accuracy(labels, predictions, weights) == pytest.approx(expected)
