"""Fit one linear head that sums a supervised head, a propagated head and a text prior."""

from dataclasses import dataclass, replace
from functools import cached_property
from statistics import median_low
from typing import NamedTuple

import torch
from torch import Tensor

from warplab.classification.calibration import fit_logit_weights
from warplab.classification.feature_set import FeatureSet, NormalizedFeatures
from warplab.classification.feature_weighting import FeatureWeighting, fit_feature_weighting
from warplab.classification.label_propagation import ProjectedFeatures, propagate_labels
from warplab.classification.label_shift import compute_logit_shift, estimate_pool_shares
from warplab.classification.neighbor_graph import NEIGHBOR_COUNT
from warplab.classification.supervised_head import fit_supervised_head
from warplab.classification.text_prior import compute_name_agreement
from warplab.evaluation.ridge import Ridge
from warplab.models.task_type import MULTICLASS

# The mean and standard deviation of the prior of each head's weight, which the labels then update.
RIDGE_SCALE_PRIOR, TEXT_WEIGHT_PRIOR = (8.0, 4.0), (0.75, 0.5)
# The fraction of each name's mean zero-shot logit that is subtracted. That mean is partly the
# model's bias towards the name, and partly the name's true similarity to the other classes.
TEXT_CENTERING = 0.4
# A class without a label gets its most confident zero-shot images as labels, if the names work.
MIN_ZERO_SHOT_LABELS, MIN_TEXT_WEIGHT = 4, 0.1
UNKNOWN_CLASS_LOGIT = -30.0
SHIFT_SHARPNESS = 2.0  # matches the shares of the predicted classes rather than of probabilities


class Linear(NamedTuple):
    """Maps normalized features to logits."""

    weights: Tensor  # D×K
    bias: Tensor

    def __call__(self, x: Tensor) -> Tensor:
        return torch.addmm(self.bias, x, self.weights)

    def add_scaled(self, other: "Linear | None", factor: float) -> "Linear":
        if other is None:
            return self
        return Linear(self.weights + factor * other.weights, self.bias + factor * other.bias)


class HeadMixture(NamedTuple):
    propagation_weight: float  # the supervised head has the rest of 1
    text_factor: float = 1.0  # multiplies the fitted weight of the text prior


@dataclass(frozen=True)
class FittedHeads:
    """The heads that were fitted to one set of labels."""

    features: NormalizedFeatures
    group_weights: Tensor
    text_prior: Linear | None
    text_weight: float
    supervised: Linear
    propagated: Linear | None = None  # None without unlabeled images, as are the shares
    class_shares: Tensor | None = None

    def combine_heads(self, mixture: HeadMixture) -> Linear:
        """Return the weighted sum of the heads, shifted to predict the estimated class shares."""
        head = self.supervised.add_scaled(self.text_prior, mixture.text_factor * self.text_weight)
        if self.propagated is None or self.class_shares is None:
            return head
        head = head.add_scaled(
            self.propagated.add_scaled(self.supervised, -1), mixture.propagation_weight
        )
        shift = compute_logit_shift(SHIFT_SHARPNESS * head(self.features.x), self.class_shares)
        return Linear(head.weights, head.bias + shift / SHIFT_SHARPNESS)


class HeadFitter:
    """Fits heads to subsets of the labels of one feature set, and shares the label-free work."""

    def __init__(self, feature_set: FeatureSet, labels: Tensor, class_count: int) -> None:
        self.feature_set, self.labels, self.class_count = feature_set, labels, class_count
        self.features = NormalizedFeatures(feature_set)

    def fit_weighting(self, rows: Tensor) -> FeatureWeighting:
        """Weight the feature groups by the labels of `rows`, a few hundred independent images."""
        x = self.features.normalize(self.feature_set.labeled[rows])
        return fit_feature_weighting(
            x.split(self.features.widths, 1),
            MULTICLASS.encode_targets(self.labels[rows], self.class_count),
            [group.default_weight for group in self.feature_set.list_groups()],
        )

    def fit(
        self, rows: Tensor, independent_rows: Tensor, weighting: FeatureWeighting
    ) -> FittedHeads:
        """Fit to the labels of `rows`.

        `independent_rows` is a subset of independent images, and `weighting` was fitted to its
        first rows.
        """
        x, text_prior = self.features.x, self._build_text_prior(rows)
        is_graph_usable = len(x) > max(NEIGHBOR_COUNT, 2 * self.class_count)
        has_pool = self.feature_set.unlabeled is not None and is_graph_usable
        column_scales = self.features.expand_to_columns(weighting.weights.sqrt())
        ridge_scale, text_weight = self._fit_head_weights(independent_rows, weighting, text_prior)
        # With fewer labels than features, generalized cross-validation is unreliable.
        penalty = weighting.noise if len(rows) <= x.shape[1] else None
        is_held_out = torch.arange(len(x)) < len(self.labels)
        is_held_out[rows] = False
        labels = self.labels[rows]
        if has_pool and text_prior and text_weight >= MIN_TEXT_WEIGHT:
            rows, labels = self._add_zero_shot_labels(rows, labels, text_prior)

        weights, bias = fit_supervised_head(
            x[rows] * column_scales, labels, self.class_count, ridge_scale, penalty
        )
        # Without a label or a usable name, nothing is known about a class.
        is_known_class = torch.bincount(labels, minlength=self.class_count) > 0
        is_known_class |= text_weight >= MIN_TEXT_WEIGHT or not len(labels)
        bias[~is_known_class] = UNKNOWN_CLASS_LOGIT
        supervised = Linear(column_scales[:, None] * weights, bias)
        heads = FittedHeads(self.features, weighting.weights, text_prior, text_weight, supervised)
        if not has_pool:
            return heads
        known_targets = torch.zeros(len(x), self.class_count)
        known_targets[rows] = MULTICLASS.encode_targets(labels, self.class_count)
        label_counts = known_targets.sum(0) + torch.where(is_known_class, 1, 1e-6)
        logits = supervised.add_scaled(text_prior, text_weight)(x)
        propagated, shares = self._fit_propagated_head(
            logits, known_targets, label_counts, is_held_out, weighting.weights
        )
        return replace(heads, propagated=propagated, class_shares=shares)

    def _fit_head_weights(
        self, rows: Tensor, weighting: FeatureWeighting, text_prior: Linear | None
    ) -> tuple[float, float]:
        """Return the weights of the ridge scores and the zero-shot logits that fit the labels."""
        labels, x, scores = self.labels[rows], self.features.x[rows], weighting.leave_one_out_scores
        if text_prior and len(rows) > len(scores):  # a weaker ridge head would favor the names
            weighted = (x - x.mean(0)) * self.features.expand_to_columns(weighting.weights.sqrt())
            targets = MULTICLASS.encode_targets(labels, self.class_count)
            ridge = Ridge(weighted, labels, self.class_count)
            scores = ridge.compute_leave_one_out_scores(weighted, targets, weighting.noise)
        labels, logit_sets, priors = labels[: len(scores)], [scores], [RIDGE_SCALE_PRIOR]
        if text_prior:
            logit_sets.append(text_prior(x))
            agreement = max(compute_name_agreement(logit_sets[-1], labels), 1e-3)
            priors.append((agreement * TEXT_WEIGHT_PRIOR[0], agreement * TEXT_WEIGHT_PRIOR[1]))
        means, stds = zip(*priors, strict=True)
        ridge_scale, *text_weights = fit_logit_weights(logit_sets, labels, means, stds)
        return max(ridge_scale, 1.0), sum(text_weights)

    def _fit_propagated_head(
        self,
        logits: Tensor,
        known_targets: Tensor,
        label_counts: Tensor,
        is_held_out: Tensor,
        group_weights: Tensor,
    ) -> tuple[Linear, Tensor]:
        """Return the head and the estimated class shares. Held-out images are only graph nodes."""
        graph = self._projected.neighbors.build_graph(group_weights)
        shares = estimate_pool_shares(logits, graph, label_counts / label_counts.sum())
        pseudo_labels = propagate_labels(graph, known_targets, logits, shares)
        weights, bias = self._projected.fit_by_self_training(
            pseudo_labels, known_targets, shares, is_held_out, group_weights
        )
        return Linear(weights, bias), shares

    def _add_zero_shot_labels(
        self, rows: Tensor, labels: Tensor, text_prior: Linear
    ) -> tuple[Tensor, Tensor]:
        """Append the most confident unlabeled images of each class that `labels` lack.

        It gets as many as a typical labeled class has, so that the heads do not neglect it.
        """
        pool_start = len(self.labels)
        probabilities = text_prior(self.features.x[pool_start:]).softmax(1)
        confidences, predictions = probabilities.max(1)
        label_counts = labels.unique(return_counts=True)[1].tolist()
        count = max(MIN_ZERO_SHOT_LABELS, median_low(label_counts or [0]))
        for class_index in sorted(set(range(self.class_count)) - set(labels.tolist())):
            candidates = (predictions == class_index).nonzero()[:, 0]
            best = candidates[confidences[candidates].argsort(descending=True, stable=True)]
            best = best[:count]
            rows = torch.cat([rows, pool_start + best])
            labels = torch.cat([labels, predictions[best]])
        return rows, labels

    def _build_text_prior(self, rows: Tensor) -> Linear | None:
        """Return the zero-shot head, without the model's bias towards some names.

        The bias is measured on the labels of `rows` if they cover all classes, else on all images.
        """
        if (raw_weights := self.feature_set.zero_shot_weights) is None:
            return None
        x, weights = self.features.x, self.features.scale[:, None] * raw_weights
        mean_logits = self.features.center @ raw_weights
        label_counts = torch.bincount(self.labels[rows], minlength=self.class_count)
        if label_counts.all():
            row_weights = 1 / (self.class_count * label_counts[self.labels[rows]])
            name_bias = mean_logits + row_weights @ x[rows] @ weights
        else:  # the mean of very few images would be their own logits
            name_bias = mean_logits * (len(x) >= 2 * self.class_count)
        return Linear(weights, mean_logits - TEXT_CENTERING * name_bias)

    @cached_property
    def _projected(self) -> ProjectedFeatures:
        return ProjectedFeatures(self.features, self.class_count)
