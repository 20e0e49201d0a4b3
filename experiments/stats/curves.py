"""ROC and calibration curves of one class against the rest, with a bounded number of points."""

import numpy as np

from ..torchless import Array

ROC_STEP_COUNT = 200


def compute_roc_curve(is_positive: Array, scores: Array, weights: Array) -> Array:
    """Return the (FPR, TPR) points (n, 2) of the ROC curve, to within 2 / `ROC_STEP_COUNT`.

    The result is empty unless both the positive and the negative rows have weight.
    """
    _, ranks = np.unique(-scores, return_inverse=True)
    masks = (~is_positive, is_positive)
    sums = np.stack([np.bincount(ranks + 1, weights * mask, 1).cumsum() for mask in masks], axis=1)
    if not (sums[-1] > 0).all():
        return np.zeros((0, 2))
    points = sums / sums[-1]
    # Keeping both ends of each sampled segment preserves the long segments of tied scores.
    ends = np.searchsorted(points.sum(axis=1), np.linspace(0, 2, ROC_STEP_COUNT + 1)[1:])
    return points[np.unique([0, *(ends - 1), *ends])]


def compute_calibration_curve(
    is_positive: Array, probabilities: Array, weights: Array, bin_count: int
) -> Array:
    """Return the mean probability and the positive proportion (n, 2) of each quantile bin.

    Tied probabilities share a bin, so there may be fewer than `bin_count` points.
    """
    if not weights.sum() > 0:
        return np.zeros((0, 2))
    levels = np.arange(1, bin_count) / bin_count
    edges = np.quantile(probabilities, levels, weights=weights, method="inverted_cdf")
    bins = np.searchsorted(edges, probabilities)
    totals = np.bincount(bins, weights)
    sums = np.stack([np.bincount(bins, weights * v) for v in (probabilities, is_positive)], axis=1)
    return sums[totals > 0] / totals[totals > 0, None]
