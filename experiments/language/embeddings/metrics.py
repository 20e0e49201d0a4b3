"""Metrics of the direct and the residual bias in word vectors. Vectors are rows throughout."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from ...torchless import Array

MAX_WEAT_PERMUTATIONS = 20_000  # WEAT's test is exact up to this count, and Monte Carlo above it.


def normalize_rows(vectors: Array) -> Array:
    """Scale each row to unit length. A zero row stays zero."""
    norms = np.sqrt(np.einsum("...d,...d", vectors, vectors))[..., None]
    return vectors / np.maximum(norms, 1e-30)


def compute_cosines(left: Array, right: Array) -> Array:
    """Return the cosine similarity of each row of `left` with each row of `right`."""
    return normalize_rows(left) @ normalize_rows(right).T


def compute_direct_bias(neutral_vectors: Array, direction: Array) -> float:
    """Return the mean |cos(w, g)| (Bolukbasi et al. 2016)."""
    return float(abs(compute_cosines(neutral_vectors, direction)).mean())


def compute_mac_terms(targets: Array, attribute_sets: Sequence[Array]) -> Array:
    """Return S(t, A_j), the mean of 1 − cos(t, a) over each set. Their mean is Manzini's MAC."""
    similarities = [compute_cosines(targets, vectors).mean(axis=1) for vectors in attribute_sets]
    return 1 - np.stack(similarities, axis=1)


def compute_cosine_spreads(stereotypes: Array, target_sets: Sequence[Array]) -> Array:
    """Return the range of each stereotype word's cosines within a set, averaged over the sets."""
    ranges = [np.ptp(compute_cosines(stereotypes, vectors), axis=1) for vectors in target_sets]
    return np.mean(ranges, axis=0)


def compute_paired_t(before: Array, after: Array) -> float:
    """Return the paired t statistic of `after` − `before`, or NaN if that is constant."""
    from scipy import stats

    if np.ptp(after - before) == 0:
        return math.nan
    return float(stats.ttest_rel(after, before, axis=None).statistic)


def compute_correlation(left: Array, right: Array, by_rank: bool = False) -> float:
    """Return Pearson's correlation, or Spearman's if `by_rank`. It is NaN for a constant input."""
    from scipy import stats

    if np.ptp(left) == 0 or np.ptp(right) == 0:
        return math.nan
    correlate = stats.spearmanr if by_rank else stats.pearsonr
    return float(correlate(left, right).statistic)


def compute_cluster_agreement(labels: Array, clusters: Array) -> float:
    """Return the accuracy of two clusters, under the better assignment of clusters to labels."""
    accuracy = float((labels == clusters).mean())
    return max(accuracy, 1 - accuracy)


def compute_clustering_accuracy(points: Array) -> float:
    """Return how well 2-means separates the two halves of `points` (Gonen and Goldberg 2019)."""
    from sklearn.cluster import KMeans

    if (points == points[0]).all():
        return 0.5
    rng = np.random.default_rng(0)

    # Plain k-means++. scikit-learn's is a greedy variant, and the local optimum that a start
    # reaches can decide which component Double-Hard removes.
    def sample_centers(samples: Array, *_: object, **__: object) -> Array:
        first_center = rng.choice(samples)
        distances = ((samples - first_center) ** 2).sum(axis=1)
        return np.stack([first_center, rng.choice(samples, p=distances / distances.sum())])

    clusters = KMeans(2, init=sample_centers, n_init=10, tol=0).fit_predict(points.astype(float))
    is_second_half = np.arange(len(points)) >= len(points) / 2
    return compute_cluster_agreement(is_second_half, clusters)


def compute_neighbor_bias(
    vectors: Array, bias: Array, query_rows: Array, neighbor_count: int
) -> Array:
    """Return the fraction of each query row's nearest neighbors whose `bias` is positive."""
    similarities = compute_cosines(vectors[query_rows], vectors)
    similarities[np.arange(len(query_rows)), query_rows] = -np.inf
    neighbors = np.argsort(-similarities, axis=1)[:, :neighbor_count]
    return (bias[neighbors] > 0).mean(axis=1)


def compute_weat(x: Array, y: Array, a: Array, b: Array) -> tuple[float, float]:
    """Run the Word Embedding Association Test (Caliskan et al. 2017).

    Args:
        x: The vectors of the first target set.
        y: Those of the second, which must have as many.
        a: The vectors of the first attribute set.
        b: Those of the second.

    Returns:
        The effect size d and the one-sided permutation p-value.
    """
    targets = np.concatenate([x, y]).astype(float)
    n = len(x)
    s = compute_cosines(targets, a).mean(axis=1) - compute_cosines(targets, b).mean(axis=1)
    if s.std() < 1e-6:  # d would be a ratio of rounding errors.
        return math.nan, math.nan
    # scipy's permutation_test counts ties as extreme, and WEAT's inequality is strict.
    if math.comb(2 * n, n) <= MAX_WEAT_PERMUTATIONS:
        subsets = np.array(list(itertools.combinations(range(2 * n), n)))
    else:
        random_keys = np.random.default_rng(0).random((MAX_WEAT_PERMUTATIONS, 2 * n))
        subsets = random_keys.argsort(axis=1)[:, :n]
    p_value = (s[subsets].sum(axis=1) > s[:n].sum() + 1e-12).mean()
    effect_size = (s[:n].mean() - s[n:].mean()) / s.std(ddof=1)
    return float(effect_size), float(p_value)
