"""Fit a linear head on precomputed features, and cross-validate the whole procedure.

Every choice that uses labels is repeated without each fold, so that the out-of-fold scores include
the effect of model selection.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from warplab.classification.feature_set import FeatureSet
from warplab.classification.head_fitting import FittedHeads, HeadFitter, HeadMixture
from warplab.data.samples import Indices, Mask
from warplab.evaluation.cross_validation import compute_bias_correction
from warplab.models.task_type import MULTICLASS

MAX_SELECTION_LABELS = 300  # for the feature set and the group weights
MAX_FOLDS_FOR_ALL_PAIRS = 5
# With more, a held-out fold costs less accuracy than the noise that a correction would add.
MAX_LABELS_PER_CLASS_FOR_BIAS = 7
# What cross-validation chooses from, the default first.
MIXTURES = (
    *(HeadMixture(0.8), HeadMixture(0.4), HeadMixture(0.0)),
    *(HeadMixture(0.8, 0.3), HeadMixture(0.8, 0.0), HeadMixture(0.0, 0.0)),
)
MARGIN_TEMPERATURE = 0.25  # relative to the RMS margin
# Few labels cannot choose well, so a candidate must lead the default by this many standard errors.
REQUIRED_LEAD = 1.0
REQUIRED_LEAD_OVER_PRETRAINED = 3.0  # for a network that was trained from scratch


@dataclass(frozen=True)
class LinearHead:
    feature_set: FeatureSet
    weight: Tensor  # K×D
    bias: Tensor
    heads: FittedHeads  # the parts that it is the sum of
    mixture: HeadMixture
    out_of_fold_scores: Tensor  # N×K out-of-fold scores of the training images
    bias_correction: float  # the estimated accuracy gain from training on the held-out fold too

    def predict_classes(self, features: Tensor) -> Tensor:
        return MULTICLASS.decode_scores(torch.addmm(self.bias, features.cpu(), self.weight.T))


def fit_head(
    feature_sets: Sequence[FeatureSet],
    labels: Indices,
    class_count: int,
    folds: Indices,
    is_scored: Mask,
    *,
    units: NDArray[np.uint64] | None = None,
    corrects_bias: bool = True,
) -> LinearHead:
    """Fit a head on the best of `feature_sets`, of which the first is the default.

    Args:
        feature_sets: The candidate inputs.
        labels: The N class indices. There may be none if a feature set has a text prior.
        class_count: K.
        folds: Each image's cross-validation fold.
        is_scored: The images whose out-of-fold predictions estimate the accuracy.
        units: An ID per image, shared by dependent images. By default all are independent.
        corrects_bias: Whether to estimate `bias_correction`, which takes further fits.
    """
    search = _HeadSearch(feature_sets, labels, class_count, folds, units)
    fold_count = len(np.unique(folds))
    scores = torch.zeros(len(MIXTURES), len(labels), class_count)  # [mixture, image, class]
    for fold in range(fold_count if fold_count > 1 else 0):
        scores[:, torch.from_numpy(folds == fold)] = search.score_held_out((fold,), MIXTURES)
    targets = torch.from_numpy(labels)
    correctness = torch.stack([_compute_soft_correctness(part, targets) for part in scores])

    def select_mixture_index(mask: Mask) -> int:
        return _select_with_margin(correctness[:, torch.from_numpy(mask)], REQUIRED_LEAD)

    out_of_fold_scores = torch.zeros(len(labels), class_count)
    for fold in range(fold_count):
        is_in_fold = torch.from_numpy(folds == fold)
        out_of_fold_scores[is_in_fold] = scores[select_mixture_index(folds != fold), is_in_fold]
    best = select_mixture_index(np.ones(len(labels), bool))
    bias_correction = 0.0
    has_few_labels = len(labels) <= MAX_LABELS_PER_CLASS_FOR_BIAS * class_count
    if corrects_bias and has_few_labels and fold_count > 2 and is_scored.any():
        bias_correction = _estimate_bias_correction(search, best, correctness[best], is_scored)
    heads = search.fit(())
    head, features = heads.combine_heads(MIXTURES[best]), heads.features
    weight = head.weights.T / features.scale
    return LinearHead(
        features.feature_set,
        weight,
        head.bias - weight @ features.center,
        heads,
        MIXTURES[best],
        out_of_fold_scores,
        bias_correction,
    )


def _estimate_bias_correction(
    search: "_HeadSearch", mixture_index: int, one_out_correctness: Tensor, is_scored: Mask
) -> float:
    """Extrapolate from heads that were fitted without two folds. Every fold is in as many pairs."""
    folds, fold_count = search.folds, len(np.unique(search.folds))
    pairs = list(combinations(range(fold_count), 2))
    if fold_count > MAX_FOLDS_FOR_ALL_PAIRS:
        pairs = [(fold, (fold + 1) % fold_count) for fold in range(fold_count)]
    two_out_correctness = []
    for pair in pairs:
        rows = np.isin(folds, pair)
        (scores,) = search.score_held_out(pair, [MIXTURES[mixture_index]])
        correctness = _compute_soft_correctness(scores, search.labels[torch.from_numpy(rows)])
        two_out_correctness.append(correctness[torch.from_numpy(is_scored[rows])])
    return compute_bias_correction(
        float(one_out_correctness[torch.from_numpy(is_scored)].mean()),
        float(torch.cat(two_out_correctness).mean()),
        fold_count,
    )


def _compute_soft_correctness(scores: Tensor, targets: Tensor) -> Tensor:
    """Return each image's correctness in [0, 1], in which a near miss counts in part.

    With 0/1 correctness, the difference between two fits would be mostly noise.
    """
    target_scores = scores.gather(1, targets[:, None])[:, 0]
    margins = target_scores - scores.scatter(1, targets[:, None], -torch.inf).amax(1)
    temperature = MARGIN_TEMPERATURE * margins.square().mean().sqrt() + 1e-12
    return (margins / temperature).sigmoid()


def _select_with_margin(qualities: Tensor, required_leads: Tensor | float) -> int:
    """Return the best row of the C×N per-image `qualities`.

    That is row 0, unless another leads it by `required_leads` standard errors of the difference.
    """
    if (count := qualities.shape[1]) < 2:
        return 0
    differences = qualities - qualities[0]
    leads = differences.mean(1) - required_leads * differences.std(1) / math.sqrt(count)
    return int(leads.argmax())


class _HeadSearch:
    def __init__(
        self,
        feature_sets: Sequence[FeatureSet],
        labels: Indices,
        class_count: int,
        folds: Indices,
        units: NDArray[np.uint64] | None,
    ) -> None:
        self.labels, self.class_count, self.folds = torch.from_numpy(labels), class_count, folds
        self.fitters = [HeadFitter(features, self.labels, class_count) for features in feature_sets]
        self.required_leads = torch.tensor(
            [
                REQUIRED_LEAD_OVER_PRETRAINED
                if feature_sets[0].is_pretrained and not features.is_pretrained
                else REQUIRED_LEAD
                for features in feature_sets
            ]
        )
        # One image of each unit and class, because leave-one-out errors need independent images.
        order = np.random.default_rng(0).permutation(len(labels))
        unit_indices = order if units is None else np.unique(units, return_inverse=True)[1][order]
        first_indices = np.unique(unit_indices * class_count + labels[order], return_index=True)[1]
        self.independent_rows = order[np.sort(first_indices)]

    def fit(self, excluded_folds: tuple[int, ...]) -> FittedHeads:
        """Select a feature set by its leave-one-out error, and fit the heads on it."""
        is_included = ~np.isin(self.folds, excluded_folds)
        independent_rows = torch.from_numpy(
            self.independent_rows[is_included[self.independent_rows]]
        )
        sample_rows = independent_rows[:MAX_SELECTION_LABELS]
        weightings = [fitter.fit_weighting(sample_rows) for fitter in self.fitters]
        targets = MULTICLASS.encode_targets(self.labels[sample_rows], self.class_count)
        scores = torch.stack([weighting.leave_one_out_scores for weighting in weightings])
        errors = (scores + 1 / self.class_count - targets).square().sum(2)
        best = _select_with_margin(-errors, self.required_leads)
        rows = torch.from_numpy(np.flatnonzero(is_included))
        return self.fitters[best].fit(rows, independent_rows, weightings[best])

    def score_held_out(self, folds: tuple[int, ...], mixtures: Sequence[HeadMixture]) -> Tensor:
        """Return the logits of the images in `folds`, for each of `mixtures`."""
        heads = self.fit(folds)
        x = heads.features.x[torch.from_numpy(np.flatnonzero(np.isin(self.folds, folds)))]
        return torch.stack([heads.combine_heads(mixture)(x) for mixture in mixtures])
