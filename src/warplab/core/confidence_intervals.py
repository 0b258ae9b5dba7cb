"""Metric estimates with confidence intervals, and paired comparisons between them."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from statistics import NormalDist, fmean, variance
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

ALPHA = 0.05
# Cross-validation folds share training images, so their errors are correlated, which multiplies
# the variance by this factor. benchmarks/intervals.py measures the resulting coverage.
FOLD_VARIANCE_INFLATION = 1.7
BOOTSTRAP_SAMPLE_COUNT = 300
MIN_BALANCED_LABEL_COUNT = 3


@dataclass(frozen=True)
class PairedDifference:
    """A paired difference in percentage points, with its 95% confidence interval."""

    value: float
    low: float
    high: float

    @property
    def is_significant(self) -> bool:
        """Whether the interval excludes 0."""
        return self.low > 0 or self.high < 0

    @property
    def verdict(self) -> str:
        if not self.is_significant:
            return "not statistically significant"
        return "better" if self.low > 0 else "worse"

    def __str__(self) -> str:
        digits = _get_decimal_count(self.low, self.high)
        # A significantly negative interval ends at -0, not +0.
        sign = "+" if self.high < 0 else "+z"
        value, low, high = (f"{x:{sign}.{digits}f}" for x in (self.value, self.low, self.high))
        return f"{value} points ({low} to {high}), {self.verdict}"


@dataclass(frozen=True)
class MetricEstimate:
    value: float  # accuracy in %, or an unsupervised metric
    image_count: int | None = None  # number of evaluated images, if recorded
    outcomes: NDArray[Any] | None = field(default=None, compare=False)  # per image: 1 if correct
    group_ids: NDArray[Any] | None = field(default=None, compare=False)  # per image: its group ID
    cross_validated: bool = False
    candidate_count: int = 1  # models compared on these images; sets the Bonferroni correction
    seed_values: tuple[float, ...] = ()  # per-seed values, if `value` is their mean
    max_decimal_count: int = 1  # maximum number of decimal places to display
    weights: NDArray[Any] | None = field(default=None, compare=False)  # per image, with mean 1
    has_estimated_weights: bool = False  # whether `weights` come from estimated class shares

    @classmethod
    def average_seeds(cls, seeds: Sequence[Self]) -> Self:
        """Return the mean of per-seed estimates, which must come from the same images."""
        if len(seeds) == 1:
            return seeds[0]
        values = tuple(seed.value for seed in seeds)
        seed_outcomes = [
            seed.outcomes
            for seed in seeds
            if seed.outcomes is not None and len(seed.outcomes) == seeds[0].image_count
        ]
        outcomes = np.mean(seed_outcomes, axis=0) if len(seed_outcomes) == len(seeds) else None
        return replace(seeds[0], value=fmean(values), outcomes=outcomes, seed_values=values)

    def correct_for_selection(self, candidates: Sequence[Self]) -> Self:
        """Return this estimate, the best of `candidates`, corrected for selection bias.

        The selection is repeated on bootstrap samples of the groups and evaluated on the out-of-bag
        images (Tsamardinos et al., 2018).
        """
        comparable = [candidate for candidate in candidates if candidate.outcomes is not None]
        if len(comparable) < 2:
            return self
        group_sizes = self._sum_by_group(np.ones(self.image_count or 0))
        if len(group_sizes) < 2:
            return self
        # The bias correction for the folds' smaller training sets is shared evenly by the images.
        group_sums = np.array(
            [self._sum_by_group(candidate._adjusted_outcomes) for candidate in comparable]
        )
        rng, group_count = np.random.default_rng(0), len(group_sizes)
        correct_count, total_count = 0.0, 0.0
        for _ in range(BOOTSTRAP_SAMPLE_COUNT):
            draw_counts = np.bincount(
                rng.integers(group_count, size=group_count), minlength=group_count
            )
            correct_count += group_sums[np.argmax(group_sums @ draw_counts), draw_counts == 0].sum()
            total_count += group_sizes[draw_counts == 0].sum()
        value = min(self.value, max(0.0, round(100 * correct_count / total_count, 2)))
        return replace(
            self, value=value, candidate_count=max(self.candidate_count, len(comparable))
        )

    @cached_property
    def interval(self) -> tuple[float, float] | None:
        """The 95% Wilson score interval in %. It covers image sampling, but not seed variance."""
        if not self.image_count:
            return None
        z = NormalDist().inv_cdf(1 - ALPHA / 2 / self.candidate_count)
        proportion, adjustment = self.value / 100, z**2 / self._effective_sample_size
        center = proportion + adjustment / 2
        half_width = math.sqrt(adjustment * proportion * (1 - proportion) + adjustment**2 / 4)
        low, high = (100 * (center + sign * half_width) / (1 + adjustment) for sign in (-1, 1))
        # At 0% and 100%, rounding errors could leave the value outside its interval.
        low, high = min(low, self.value), max(high, self.value)
        return max(0.0, float(low)), min(100.0, float(high))

    def compare_with(self, baseline: Self) -> PairedDifference | None:
        """Return the difference from `baseline`, paired by image. Both need the same `weights`.

        Return None if the image counts differ or either has no outcomes.
        """
        if (
            self.outcomes is None
            or baseline.outcomes is None
            or self.image_count != baseline.image_count
        ):
            return None
        image_count, difference = len(self.outcomes), (self.value - baseline.value) / 100
        image_differences = self.outcomes - baseline.outcomes
        mean_difference = np.average(image_differences, weights=self.weights)
        group_sums = self._sum_by_group(image_differences - mean_difference)
        effective_group_count = len(group_sums) / self._design_effect
        # A pseudo-count of one discordant pair keeps the interval wide when a small sample has
        # no disagreements (Agresti and Min, 2005).
        pseudo_count = image_count / effective_group_count
        sum_of_squares = np.square(group_sums).sum() + pseudo_count**2
        total_variance = sum_of_squares / image_count**2 * self._variance_inflation
        if len(self.seed_values) == len(baseline.seed_values) > 1:
            seed_differences = np.subtract(self.seed_values, baseline.seed_values) / 100
            total_variance += variance(seed_differences.tolist()) / len(seed_differences)
        center = difference * image_count / (image_count + 2 * pseudo_count)
        t_critical = _compute_t_critical_value(effective_group_count, self.candidate_count)
        half_width = t_critical * math.sqrt(total_variance)
        return PairedDifference(
            100 * difference, 100 * max(-1, center - half_width), 100 * min(1, center + half_width)
        )

    @property
    def bias_correction(self) -> float:
        """The percentage points by which `value` exceeds the weighted mean of `outcomes`."""
        if self.outcomes is None:
            return 0.0
        return self.value - 100 * float(np.average(self.outcomes, weights=self.weights))

    @property
    def decimal_count(self) -> int:
        return min(
            self.max_decimal_count, _get_decimal_count(*self.interval) if self.interval else 1
        )

    def match_precision(self, others: Iterable[Self | None]) -> Self:
        """Return a copy with no more decimal places than any of `others`, to align a column."""
        return replace(
            self,
            max_decimal_count=min((other.decimal_count for other in others if other), default=1),
        )

    @property
    def value_text(self) -> str:
        return f"{self.value:.{self.decimal_count}f}"

    @property
    def interval_text(self) -> str:
        return "–".join(f"{end:.{self.decimal_count}f}" for end in self.interval or ())

    @property
    def percent_text(self) -> str:
        """The value and its interval, formatted for use in a sentence."""
        if self.interval:
            return f"{self.value_text}% (95% interval {self.interval_text})"
        return f"{self.value_text}%"

    def __str__(self) -> str:
        return f"{self.value_text} ({self.interval_text})" if self.interval else self.value_text

    @property
    def _adjusted_outcomes(self) -> NDArray[Any]:
        """The per-image outcomes, shifted so that their weighted mean is `value` / 100."""
        assert self.outcomes is not None
        return np.asarray(self.outcomes + self.bias_correction / 100)

    @property
    def _variance_inflation(self) -> float:
        inflation = FOLD_VARIANCE_INFLATION if self.cross_validated else 1.0
        if self.has_estimated_weights:
            # The classes of the misclassified unlabeled images are unknown. With a uniform
            # Dirichlet prior on them, the expected sum of squared shares grows by about this.
            inflation *= 1 + (1 - self.value / 100) ** 2
            # An empirical factor: the shares are less reliable the more they differ from those of
            # the labels.
            inflation *= math.sqrt(self._design_effect)
        return inflation

    @property
    def _design_effect(self) -> float:
        """The factor by which unequal `weights` multiply the variance (Kish, 1965)."""
        return 1.0 if self.weights is None else float(np.square(self.weights).mean())

    @property
    def _effective_sample_size(self) -> float:
        """The effective sample size, given weights and groups (Korn and Graubard, 1998)."""
        image_count = self.image_count or 0
        sample_size = image_count / self._design_effect
        if self.group_ids is not None and self.outcomes is not None:
            accuracy = np.average(self.outcomes, weights=self.weights)
            group_sizes = self._sum_by_group(np.ones(len(self.group_ids)))
            group_residuals = self._sum_by_group(self.outcomes - accuracy)
            cluster_variance = np.square(group_residuals).sum() / image_count**2
            cluster_variance *= len(group_sizes) / max(1, len(group_sizes) - 1)
            # The lower bound, reached if the images of each group are perfectly correlated.
            min_size = image_count**2 / np.square(group_sizes).sum()
            estimated_size = (
                min(sample_size, accuracy * (1 - accuracy) / cluster_variance)
                if cluster_variance > 1e-12
                else min_size
            )
            t_images = _compute_t_critical_value(image_count)
            t_groups = _compute_t_critical_value(len(group_sizes))
            sample_size = max(min_size, estimated_size * (t_images / t_groups) ** 2)
        return sample_size / self._variance_inflation

    def _sum_by_group(self, values: NDArray[Any]) -> NDArray[Any]:
        """Return the weighted sum of the per-image `values` within each group."""
        if self.weights is not None:
            values = values * self.weights
        if self.group_ids is None:
            return values
        return np.bincount(np.unique(self.group_ids, return_inverse=True)[1], values)


def compute_class_weights(labels: NDArray[Any], class_shares: ArrayLike) -> NDArray[np.float64]:
    """Return a weight for each of `labels`, with mean 1, that gives each class its share."""
    weights = np.asarray(class_shares)[labels] / np.bincount(labels)[labels]
    return np.asarray(weights / weights.mean())


def compute_balanced_weights(labels: NDArray[Any], cross_validated: bool) -> NDArray[np.float64]:
    """Return the weights for which the weighted accuracy is the balanced accuracy.

    Under cross-validation, a class with fewer than MIN_BALANCED_LABEL_COUNT labels has weight 0,
    because holding one out lowers its recall too much. The two largest classes always count.
    """
    label_counts = np.bincount(labels)
    min_count = min(MIN_BALANCED_LABEL_COUNT, *np.sort(label_counts)[-2:]) if cross_validated else 1
    return compute_class_weights(labels, label_counts >= min_count)


def _compute_t_critical_value(sample_size: float, candidate_count: int = 1) -> float:
    """Return the two-sided Student's t critical value, with a Bonferroni correction."""
    from scipy.special import stdtrit  # imported lazily: it takes 0.1 s

    return float(stdtrit(max(1, sample_size - 1), 1 - ALPHA / 2 / candidate_count))


def _get_decimal_count(low: float, high: float) -> int:
    """Return the number of decimal places to show: 0 once the margin reaches 2 points, else 1."""
    return int(high - low < 4)
