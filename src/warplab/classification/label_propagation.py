"""A linear head from few labels, by label propagation and self-training.

Labels propagate over the kNN graph of labeled and unlabeled images. A ridge head is fitted to the
resulting pseudo-labels, and then refitted to its own predictions. Every set of pseudo-labels is
matched to the estimated class shares, so that no class absorbs the others.
"""

import torch
from torch import Tensor

from warplab.classification.feature_set import NormalizedFeatures
from warplab.classification.label_shift import match_class_shares
from warplab.classification.neighbor_graph import NeighborCandidates, NeighborGraph
from warplab.evaluation.nearest_neighbors import compute_principal_axes

COMPONENT_COUNT = 512  # principal components, over all groups
PROPAGATION_ALPHA, PROPAGATION_STEPS = 0.9, 15
SCORE_EXPONENT = 4.0  # sharpens the propagated scores into probabilities
RIDGE_PENALTY = 0.5  # for features of unit norm
LOGIT_SCALE = 10.0  # converts the ridge outputs to logits
SELF_TRAINING_ROUNDS, SELF_TRAINING_SHARPNESS = 2, 2.0


def propagate_labels(
    graph: NeighborGraph, known_targets: Tensor, logits: Tensor, shares: Tensor
) -> Tensor:
    """Return M×K soft pseudo-labels for the nodes of `graph`.

    Args:
        graph: The graph of M images.
        known_targets: M×K one-hot labels, with a row of zeros for an image without a label.
        logits: The M×K logits of a supervised head.
        shares: The K class shares of the images.
    """
    is_known = known_targets.any(1, keepdim=True)
    seed_sets = [torch.where(is_known, known_targets, match_class_shares(logits, shares))]
    if known_targets.any(0).all():  # propagate the labels alone too, because their errors differ
        seed_sets.append(known_targets)
    pseudo_labels = torch.zeros_like(logits)
    for seeds in seed_sets:
        scores = graph.propagate_scores(seeds, PROPAGATION_ALPHA, PROPAGATION_STEPS)
        log_scores = (scores / scores.sum(0).clamp(min=1e-9) + 1e-9).log()
        pseudo_labels += match_class_shares(SCORE_EXPONENT * log_scores, shares)
    return pseudo_labels / len(seed_sets)


class ProjectedFeatures:
    """The principal components of each feature group, and what all folds compute from them."""

    def __init__(self, features: NormalizedFeatures, class_count: int) -> None:
        groups = features.x.split(features.widths, 1)
        component_count = max(COMPONENT_COUNT // len(groups), 2 * class_count)
        self.bases = [compute_principal_axes(group, component_count) for group in groups]
        coordinates = [group @ basis for group, basis in zip(groups, self.bases, strict=True)]
        default_weights = [group.default_weight for group in features.feature_set.list_groups()]
        self.neighbors = NeighborCandidates(coordinates, default_weights)
        self.x = torch.cat(coordinates, 1)
        self.gram = (self.x.T @ self.x).double()

    def fit_by_self_training(
        self,
        pseudo_labels: Tensor,
        known_targets: Tensor,
        shares: Tensor,
        is_held_out: Tensor,
        group_weights: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """Return the D×K weights and the K biases of logits for the normalized features.

        The images in the mask `is_held_out` are not fitted. A head that was fitted to their
        pseudo-labels would be more accurate on them than on new images.
        """
        widths = [basis.shape[1] for basis in self.bases]
        penalties = RIDGE_PENALTY / group_weights.repeat_interleave(torch.tensor(widths))
        gram = self.gram - self.x[is_held_out].T @ self.x[is_held_out] + penalties.diag()
        cholesky_factor = torch.linalg.cholesky(gram)
        x, pseudo_labels, known_targets = (
            values[~is_held_out] for values in (self.x, pseudo_labels, known_targets)
        )
        is_known = known_targets.any(1, keepdim=True)
        for round_index in range(1 + SELF_TRAINING_ROUNDS):
            targets = LOGIT_SCALE * torch.where(is_known, known_targets, pseudo_labels)
            weights = torch.cholesky_solve((targets.T @ x).T.double(), cholesky_factor).float()
            bias = targets.mean(0)
            if round_index < SELF_TRAINING_ROUNDS:
                logits = SELF_TRAINING_SHARPNESS * torch.addmm(bias, x, weights)
                pseudo_labels = match_class_shares(logits, shares)
        parts = zip(self.bases, weights.split(widths), strict=True)
        return torch.cat([basis @ part for basis, part in parts]), bias
