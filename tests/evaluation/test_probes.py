import numpy as np
import pytest
import torch
from sklearn.linear_model import RidgeCV
from sklearn.neighbors import KNeighborsClassifier

from warplab.data.samples import Samples
from warplab.evaluation import probes
from warplab.evaluation.accumulator import PredictionAccumulator


def generate_features(train_count, width=30):
    generator = torch.Generator().manual_seed(0)
    labels = torch.arange(train_count + 300) % 4
    x = (
        torch.randn(train_count + 300, width, generator=generator)
        + 0.4 * torch.randn(4, width, generator=generator)[labels]
        + 3
    )
    return x[:train_count], labels[:train_count], x[train_count:]


def test_knn_matches_scikit_learn(monkeypatch):
    monkeypatch.setattr(probes, "MAX_BLOCK_ELEMENTS", 7000)
    train, labels, queries = generate_features(200)
    reference = KNeighborsClassifier(7, metric="cosine", weights=lambda d: np.exp((1 - d) / 0.07))
    expected = reference.fit(train - train.mean(0), labels).predict(queries - train.mean(0))
    assert probes.predict_knn(train, labels, queries, 7).tolist() == expected.tolist()


@pytest.mark.parametrize(("train_count", "penalties"), [(20, [1.0]), (400, probes.PENALTIES)])
def test_linear_probe_matches_scikit_learn_ridge(train_count, penalties):
    train, labels, queries = generate_features(train_count)
    std = train.std(0, correction=0)
    std = std + 0.1 * std.mean()
    ridge = RidgeCV([train_count * penalty for penalty in penalties]).fit(
        train / std, np.eye(4)[labels]
    )
    expected = ridge.predict(queries / std).argmax(1)
    assert (probes.predict_linear(train, labels, queries).numpy() == expected).mean() > 0.99


def test_probes_predict_majority_class_for_few_constant_features():
    train, labels = torch.ones(3, 2), torch.tensor([0, 1, 1])
    assert probes.predict_knn(train, labels, train, 20).tolist() == [1, 1, 1]
    assert probes.predict_linear(train, labels, train).tolist() == [1, 1, 1]


def test_balanced_accuracy_weights_present_classes_equally():
    labels = torch.tensor([0] * 9 + [2])
    samples = Samples((np.zeros((10, 1, 1, 1), np.uint8),), np.arange(10), labels.numpy())
    (accumulator := PredictionAccumulator({"test": samples})).add_predictions(
        "test", "all", "x", 0 * labels, balanced="balanced"
    )
    assert accumulator.values["test"] == {"all": {"x": 90}, "balanced": {"x": 50}}
