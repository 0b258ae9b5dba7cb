"""Ridge regression to one-hot labels, for any number of penalties from one decomposition."""

import torch
from torch import Tensor

from warplab.models.task_type import MULTICLASS, TaskType


class Ridge:
    """A ridge classifier on centered N×D features `x`.

    Class scores are `x @ compute_weights(penalty) + prior`.
    """

    def __init__(
        self, x: Tensor, labels: Tensor, class_count: int, task_type: TaskType = MULTICLASS
    ) -> None:
        targets = task_type.encode_targets(labels, class_count, x.dtype)
        self.prior = targets.mean(0)
        targets -= self.prior
        # x = U·√eigenvalues·Vᵀ, from whichever Gram matrix is smaller.
        self.is_underdetermined = len(x) < x.shape[1]
        eigenvalues, eigenvectors = torch.linalg.eigh(
            _to_float64(x @ x.T if self.is_underdetermined else x.T @ x)
        )
        is_nonzero = eigenvalues > 1e-6 * eigenvalues[-1]
        self.eigenvalues, self.eigenvectors = eigenvalues[is_nonzero], eigenvectors[:, is_nonzero]
        if self.is_underdetermined:
            self.eigenvectors = _to_float64(x.T) @ self.eigenvectors / self.eigenvalues.sqrt()
        self.moments = self.eigenvectors.T @ _to_float64(x.T @ targets)
        self.row_count, self.total_sum_of_squares = len(x), float(targets.square().sum())

    def compute_weights(self, penalty: float) -> Tensor:
        """Return the D×K weights for `penalty`."""
        weights: Tensor = self.eigenvectors @ self._compute_coefficients(penalty)
        return weights.float().to(self.prior.device)

    def compute_scores(self, queries: Tensor, penalties: list[float]) -> list[Tensor]:
        """Return the M×K class scores of the M×D `queries` for each of `penalties`."""
        projected = _to_float64(queries) @ self.eigenvectors
        return [
            (projected @ self._compute_coefficients(penalty)).float().to(queries.device)
            + self.prior
            for penalty in penalties
        ]

    def compute_leave_one_out_scores(self, x: Tensor, targets: Tensor, penalty: float) -> Tensor:
        """Return the N×K scores of the training features `x`, each without its own row."""
        projected = _to_float64(x) @ self.eigenvectors
        leverages = (projected.square() / (self.eigenvalues + penalty)).sum(1) + 1 / len(x)
        residuals = targets - self.compute_scores(x, [penalty])[0]
        return targets - residuals / torch.clamp(1 - leverages, min=1e-6).float()[:, None]

    def compute_gcv_error(self, penalty: float) -> float:
        """Return the generalized cross-validation error for `penalty`."""
        shrinkage = self.eigenvalues / (self.eigenvalues + penalty)
        explained = self.moments.square().sum(1) / self.eigenvalues
        residual = self.total_sum_of_squares - float(
            (explained * (2 * shrinkage - shrinkage.square())).sum()
        )
        return residual / max(self.row_count - 1 - float(shrinkage.sum()), 1e-6) ** 2

    def _compute_coefficients(self, penalty: float) -> Tensor:
        coefficients: Tensor = self.moments / (self.eigenvalues + penalty)[:, None]
        return coefficients


def compute_standardization(features: Tensor) -> tuple[Tensor, Tensor]:
    """Return each feature's mean and scale. The scale is padded to damp near-constant features."""
    std = features.std(0, correction=0)
    return features.mean(0), std + 0.1 * std.mean() + 1e-12


def _to_float64(matrix: Tensor) -> Tensor:
    return (matrix if matrix.is_cuda else matrix.cpu()).double()  # MPS has no float64
