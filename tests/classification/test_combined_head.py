"""Group weights, class shares and the text prior, on synthetic features."""

import numpy as np
import pytest
import torch

from warplab.classification.feature_set import FeatureGroup, FeatureSet
from warplab.classification.model_selection import fit_head
from warplab.classification.text_prior import list_prompts

CLASS_COUNT, WIDTH = 4, 32


def sample_features(shares, separation, seed, count=1200):
    """Return features and labels that start with 4 images of each class, and the class means."""
    rng = np.random.default_rng(seed)
    labels = np.append(np.arange(16) % CLASS_COUNT, rng.choice(CLASS_COUNT, count, p=shares))
    means = separation * rng.normal(size=(CLASS_COUNT, WIDTH))
    features = means[labels] + rng.normal(size=(len(labels), WIDTH))
    return torch.tensor(features).float(), labels, torch.tensor(means).float()


def fit_and_score(features, labels, label_rows, **options):
    """Fit with 600 unlabeled images. Return the head and its accuracy on the remaining ones."""
    feature_set = FeatureSet("x", features[label_rows], features[16:616], **options)
    one_fold, is_scored = np.zeros(len(label_rows), np.int64), np.zeros(len(label_rows), bool)
    head = fit_head([feature_set], labels[label_rows], CLASS_COUNT, one_fold, is_scored)
    return head, (head.predict_classes(features[616:]).numpy() == labels[616:]).mean()


@pytest.mark.parametrize("shares", [[0.25] * 4, [0.75, 0.17, 0.065, 0.015]])
def test_class_shares_are_estimated_from_equal_label_counts(shares):
    errors, accuracies = [], []
    for seed in range(5):
        features, labels, _ = sample_features(shares, 0.7, seed)
        head, accuracy = fit_and_score(features, labels, np.arange(16))
        errors.append(np.abs(head.heads.class_shares.numpy() - shares).sum() / 2)
        accuracies.append(accuracy)
    assert np.mean(errors) < 0.1 and np.mean(accuracies) > 0.9


def test_informative_group_outweighs_noise_with_a_higher_default_weight():
    features, labels, _ = sample_features([0.25] * 4, 1.0, 0)
    noise = torch.randn(len(features), 8, generator=torch.Generator().manual_seed(0))
    groups = [FeatureGroup("noise", 8, 1.0), FeatureGroup("signal", WIDTH, 0.3)]
    head, accuracy = fit_and_score(
        torch.cat([noise, features], 1), labels, np.arange(16), groups=groups
    )
    assert head.heads.group_weights[1] > 0.7 and accuracy > 0.95


def test_correct_names_help_and_misleading_names_do_no_harm():
    accuracies = []
    for seed in range(5):
        features, labels, means = sample_features([0.25] * 4, 0.35, seed)
        priors = (None, means.T, means.roll(1, 0).T)
        accuracies.append(
            [
                fit_and_score(features, labels, np.arange(16), zero_shot_weights=weights)[1]
                for weights in priors
            ]
        )
    without_names, correct_names, misleading_names = np.mean(accuracies, 0)
    assert correct_names > without_names + 0.05
    assert misleading_names > without_names - 0.02


@pytest.mark.parametrize("labeled_class_count", [0, 1, 3])
def test_names_identify_the_classes_without_labels(labeled_class_count):
    features, labels, means = sample_features([0.25] * 4, 0.8, 0)
    label_rows = np.flatnonzero(labels[:16] < labeled_class_count)
    assert fit_and_score(features, labels, label_rows, zero_shot_weights=means.T)[1] > 0.93


def test_many_labels_of_one_class_do_not_disable_the_names():
    features, labels, means = sample_features([0.25] * 4, 0.35, 0)
    zero_shot_accuracy = ((features @ means.T).argmax(1).numpy() == labels).mean()
    label_rows = 616 + np.flatnonzero(labels[616:] == 0)[:60]
    accuracy = fit_and_score(features, labels, label_rows, zero_shot_weights=means.T)[1]
    assert accuracy > zero_shot_accuracy - 0.1


def test_weak_names_do_no_harm_with_many_labels():
    torch.manual_seed(0)
    labels, means = np.arange(3000) % 40, 0.55 * torch.randn(40, 96)
    features, accuracies = means[labels] + torch.randn(3000, 96), []
    for weights in (None, (means + torch.randn(40, 96)).T / 3):
        feature_set = FeatureSet("x", features[:640], features[640:1600], zero_shot_weights=weights)
        folds, is_scored = np.arange(640) // 40 % 3, np.zeros(640, bool)
        head = fit_head([feature_set], labels[:640], 40, folds, is_scored)
        accuracies.append((head.predict_classes(features[1600:]).numpy() == labels[1600:]).mean())
    assert accuracies[1] > accuracies[0] - 0.02


def test_class_without_a_label_or_a_name_is_never_predicted():
    features, labels, _ = sample_features([0.25] * 4, 0.8, 0)
    head, accuracy = fit_and_score(features, labels, np.flatnonzero(labels[:16] < 3))
    assert 3 not in head.predict_classes(features) and accuracy > 0.68


@pytest.mark.parametrize("name", ["SeaLake", "sea_lake", "sea-lake"])
def test_prompts_separate_the_words_of_a_name(name):
    assert all("sea lake" in prompt.lower() for prompt in list_prompts(name, None))


def test_description_replaces_the_name():
    assert list_prompts("free", "a tile without defects") == ["a tile without defects"]
