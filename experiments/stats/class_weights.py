"""Row weights, and the bootstrap from which every rate's replicates are computed.

A row's weight is its sampling weight times its class weight. A label sheet samples each class at
its own rate, so the rows of known group lack the true class prevalence. Weighting them by the
inverse of that rate restores it (post-stratification by class).
"""

from functools import lru_cache

import numpy as np

from ..torchless import Array, metrics
from .predictions import sum_person_weights


@np.errstate(invalid="ignore", divide="ignore")
def compute_class_weights(
    y: Array, a: Array, class_count: int, weights: Array | None = None
) -> Array:
    """Return each class's size over that of its rows of known group (K,), or NaN if it has none."""
    if np.min(a, initial=0) >= 0:
        return np.ones(class_count)
    sizes = np.bincount(y, weights, class_count)
    known_sizes = np.bincount(y, (np.asarray(a) >= 0) * get_weights(weights), class_count)
    return np.select([sizes == 0, known_sizes == 0], [1, np.nan], sizes / known_sizes)


def normalize_weights(name: str, weights: Array, is_used: Array) -> Array:
    """Return `weights` with a maximum of 1, and with 0 outside `is_used`.

    Raises:
        ValueError: If a used weight is negative or not finite, or all of them are 0.
    """
    weights = np.where(is_used, weights, 0)
    invalid = weights[~np.isfinite(weights) | (weights < 0)]
    if invalid.size:
        example = "missing" if np.isnan(invalid[0]) else f"{invalid[0]:g}"
        details = f"{invalid.size:,} rows have other values. The first is {example}"
        raise ValueError(f"{name} must be finite and nonnegative, but {details}.")
    if not weights.any():
        raise ValueError(f"{name} is 0 in every labeled row.")
    return weights / weights.max()


def get_weights(weights: Array | None) -> Array | float:
    """Return sampling `weights` as a factor, which is 1 if there are none."""
    return 1.0 if weights is None else weights


def compute_row_weights(class_weights: Array, p: metrics.Predictions) -> Array:
    """Return the weight of each row of `p`. All are NaN if any class has no weight."""
    weights = class_weights[np.asarray(p.y, int)] * get_weights(p.weight)
    return weights * np.nan if np.isnan(class_weights).any() else weights


@lru_cache(maxsize=1)  # Sampling them takes longer than a small model's rates.
def sample_bucket_weights(draws: int) -> Array:
    """Return Exp(1) weights (buckets, draws). The caller must not modify the result."""
    shape = (metrics.MAX_WEIGHT_BUCKETS, draws)
    return np.random.default_rng(1).standard_exponential(shape, np.float32)


class WeightedBootstrap:
    """The Bayesian cluster bootstrap, which re-estimates the class weights in each replicate.

    Args:
        p: The model's predictions. A group of -1 is unknown.
        class_weights: The result of `compute_class_weights`.
        group_count: The number of groups.
        draws: Number of bootstrap replicates.
    """

    def __init__(
        self, p: metrics.Predictions, class_weights: Array, group_count: int, draws: int
    ) -> None:
        rng = np.random.default_rng(0)
        self.predictions = p
        self.draws = draws
        self.sampling_weights = np.ones(len(p.y)) if p.weight is None else p.weight
        self.row_weights = class_weights[p.y] * self.sampling_weights
        class_keys, prediction_keys = rng.random((2, len(class_weights)))
        row_keys = (class_keys[p.y] + prediction_keys[p.prediction]) * np.sqrt(p.a + 2)
        people = metrics.encode_people(p.person, len(p.y))
        # Rounding keeps the row order from changing any rank.
        person_keys = np.bincount(people, 1e6 * row_keys * self.sampling_weights).round()
        if p.score is not None:  # Scores only break ties, so they change no rate of counts.
            scores = p.score if p.score.ndim == 1 else p.score[np.arange(len(p.y)), p.y]
            person_keys += np.arctan(np.bincount(people, np.nan_to_num(scores)).round(9)) / 4
        self.buckets = metrics.assign_weight_buckets(person_keys, rng)[people]
        self.bucket_weights = sample_bucket_weights(draws)[: len(person_keys)]

        self.class_weights = None  # (K, draws), unless every row's group is known.
        if p.a.min() < 0:
            rows = np.arange(len(p.y))
            sizes, known_sizes = (
                self._sum_buckets(rows, p.y, values, len(class_weights))
                for values in (np.ones(len(rows)), p.a >= 0)
            )
            self.class_weights = sizes / np.where(known_sizes > 0, known_sizes, np.nan)

        # The cells' sums (2, K, G) of each person's weight, and of its square.
        shape = (len(class_weights), group_count + 1)  # The last group is the unknown one.
        cells = p.y * shape[1] + p.a % shape[1]
        sums = sum_person_weights(cells, p.person, shape[0] * shape[1], self.row_weights)
        self.cell_sums = np.nan_to_num(np.reshape(sums, (2, *shape))[..., :-1])

    @np.errstate(invalid="ignore")
    def compute_design_effects(self, k: int, g: int) -> Array:
        """Return the weight of one person (2,) of group `g`: outside class `k`, and in it."""
        is_positive = np.arange(self.cell_sums.shape[1]) == k
        sums, squared_sums = (np.bincount(is_positive, s[:, g]) for s in self.cell_sums)
        return np.where(sums > 0, squared_sums / sums, squared_sums.sum() / sums.sum())

    def _sum_buckets(self, rows: Array, bins: Array, values: Array, bin_count: int) -> Array:
        """Return the sums (bins, draws) of `values`, without the class weights."""
        bucket_count = len(self.bucket_weights)
        indices = bins * bucket_count + self.buckets[rows]
        sums = np.bincount(indices, values * self.sampling_weights[rows], bin_count * bucket_count)
        matrix = sums.astype(np.float32).reshape(bin_count, bucket_count)
        used = np.unique(self.buckets[rows]) if len(rows) < bucket_count / 2 else slice(None)
        return (matrix[:, used] @ self.bucket_weights[used]).astype(float)

    def sample_sums(self, rows: Array, bins: Array, values: Array, bin_count: int) -> Array:
        """Return the weighted sums (draws, bins) of the `values` of `rows`, by their `bins`."""
        if self.class_weights is None:
            return self._sum_buckets(rows, bins, values, bin_count).T
        sums = np.zeros((bin_count, self.draws))
        y = self.predictions.y[rows]
        for k in np.unique(y):
            class_sums = self._sum_buckets(rows[y == k], bins[y == k], values[y == k], bin_count)
            sums += class_sums * self.class_weights[k]
        return sums.T
