"""Compare each loss with a term-by-term implementation of its equation."""

from itertools import product

import pytest
import torch

from warplab.models.transforms.geometry import build_crop_matrix, resample_images
from warplab.pretraining.feature_decoupling import compute_irrelevance_loss
from warplab.pretraining.memory_bank import (
    MemoryBank,
    compute_instance_loss,
    compute_sampled_instance_loss,
)
from warplab.pretraining.positive_unlabeled import compute_pu_weights
from warplab.pretraining.rotnet import compute_rotation_loss
from warplab.pretraining.simclr import compute_nt_xent_loss
from warplab.pretraining.transformation_regression import compute_regression_loss
from warplab.pretraining.warp import SHIFT_SCALE, ZOOM_SCALE, compute_relative_transform

N, K = 5, 4


@pytest.fixture(autouse=True)
def _set_seed():
    torch.manual_seed(0)


def sample_normal(*shape):
    return torch.randn(*shape, dtype=torch.float64, requires_grad=True)


def l2_normalize(x):
    return x / x.norm(dim=-1, keepdim=True)


def assert_same_loss_and_gradient(actual, expected, x):
    torch.testing.assert_close(actual, expected)
    gradients = (torch.autograd.grad(loss, x, retain_graph=True) for loss in (actual, expected))
    torch.testing.assert_close(*gradients)


def test_regression_loss_matches_equation():
    predicted, targets, weights = (
        sample_normal(N, 4),
        sample_normal(N, 4),
        torch.tensor([1, 2, 2, 0.5]),
    )
    terms = [
        weights[j] * (predicted[i, j] - targets[i, j]) ** 2 for i in range(N) for j in range(4)
    ]
    assert_same_loss_and_gradient(
        compute_regression_loss(predicted, targets, weights), sum(terms) / (4 * N), predicted
    )


def test_rotation_loss_matches_equation():
    logits, w = sample_normal(K, N, K), torch.rand(K, N)
    terms = [
        w[y, i] * -(logits[y, i, y].exp() / logits[y, i].exp().sum()).log()
        for i in range(N)
        for y in range(K)
    ]
    assert_same_loss_and_gradient(
        compute_rotation_loss(logits.flatten(0, 1), w.flatten()), sum(terms) / (N * K), logits
    )


@pytest.mark.parametrize("distance", ["euclidean", "mse"])
def test_irrelevance_loss_matches_equation(distance):
    f2, terms = sample_normal(K, N, 6), []
    for i in range(N):
        mean = sum(f2[y, i] for y in range(K)) / K
        for y in range(K):
            squares = sum((f2[y, i, d] - mean[d]) ** 2 for d in range(6))
            terms.append(squares.sqrt() if distance == "euclidean" else squares / 6)
    assert_same_loss_and_gradient(compute_irrelevance_loss(f2, distance), sum(terms) / (N * K), f2)


def test_instance_losses_match_equations():
    f, bank, index, tau = (
        sample_normal(3, 8),
        l2_normalize(sample_normal(9, 8)),
        torch.tensor([7, 0, 4]),
        0.5,
    )

    def compute_expected_loss(compute_denominator):
        positives = [(bank[i] @ f[row] / tau).exp() for row, i in enumerate(index)]
        return (
            -sum(
                (positives[row] / compute_denominator(row, i)).log() for row, i in enumerate(index)
            )
            / 3
        )

    exact = compute_expected_loss(
        lambda row, _: sum((bank[j] @ f[row] / tau).exp() for j in range(9))
    )
    assert_same_loss_and_gradient(compute_instance_loss(f, index, bank, tau), exact, f)
    assert_same_loss_and_gradient(
        compute_sampled_instance_loss(f, index, bank, tau, torch.arange(9)), exact, f
    )
    negative_indices = [1, 4, 4]
    sampled = compute_expected_loss(
        lambda row, i: (
            (bank[i] @ f[row] / tau).exp()
            + 9 / 3 * sum((bank[j] @ f[row] / tau).exp() for j in negative_indices if j != i)
        )
    )
    assert_same_loss_and_gradient(
        compute_sampled_instance_loss(f, index, bank, tau, torch.tensor(negative_indices)),
        sampled,
        f,
    )


def test_memory_bank_updates_only_indexed_rows():
    bank, features = MemoryBank(4, 8, momentum=0.75), l2_normalize(torch.randn(1, 8))
    expected = bank.vectors.clone()
    expected[2] = l2_normalize(0.75 * expected[2] + 0.25 * features[0])
    bank.update(features, torch.tensor([2]))
    torch.testing.assert_close(bank.vectors, expected)


def test_pu_weights_match_equation():
    upright = torch.tensor([[0.9, 0.0, 0.4, 0.9], [0.7, 0.2, 0.8, 0.08]])  # c = 0.8
    expected = torch.tensor([[1, 1, 0.75, 0], [1, 0.9375, 0, 0.99]])
    torch.testing.assert_close(compute_pu_weights(upright, gamma=2), expected)


def test_nt_xent_matches_equation():
    z, tau = sample_normal(2 * N, 8), 0.3

    def compute_affinity(i, j):
        return (l2_normalize(z[i]) @ l2_normalize(z[j]) / tau).exp()

    terms = [
        -(
            compute_affinity(i, (i + N) % (2 * N))
            / sum(compute_affinity(i, k) for k in range(2 * N) if k != i)
        ).log()
        for i in range(2 * N)
    ]
    assert_same_loss_and_gradient(compute_nt_xent_loss(z, tau), sum(terms) / (2 * N), z)


def test_nt_xent_matches_equation_with_three_views():
    z, tau, terms = sample_normal(3, N, 8), 0.3, []
    for i, a, b in product(range(N), range(3), range(3)):
        affinities = (l2_normalize(z) @ l2_normalize(z[a, i]) / tau).exp()
        negative_sum = affinities.sum() - affinities[:, i].sum()
        if a != b:
            terms.append(-(affinities[b, i] / (affinities[b, i] + negative_sum)).log())
    assert_same_loss_and_gradient(
        compute_nt_xent_loss(z.flatten(0, 1), tau, 3), sum(terms) / len(terms), z
    )


def test_warp_target_maps_first_crop_to_second():
    ramps = torch.stack(torch.meshgrid(*[torch.linspace(0, 1, 32)] * 2, indexing="ij"))[None]
    first = torch.tensor([[[-0.8, 0, 0.1], [0, 0.7, -0.1]]])
    second = torch.tensor([[[0.3, 0, -0.2], [0, 0.4, 0.1]]])
    shift, zoom, mirror = compute_relative_transform(first, second).split(2, dim=1)
    sides = (zoom / ZOOM_SCALE).exp() * torch.tensor([mirror.item(), 1])
    composed = resample_images(
        resample_images(ramps, first), build_crop_matrix(sides, shift / SHIFT_SCALE, flip=False)
    )
    torch.testing.assert_close(composed, resample_images(ramps, second))


def test_nt_xent_matches_lightly():
    lightly = pytest.importorskip("lightly.loss")
    z = sample_normal(2 * N, 8)
    assert_same_loss_and_gradient(
        compute_nt_xent_loss(z, 0.3), lightly.NTXentLoss(temperature=0.3)(z[:N], z[N:]), z
    )
