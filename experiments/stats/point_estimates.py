"""One model's metrics without intervals: those of confusion counts, and those that need scores."""

import math
from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import ArrayLike

from ..torchless import Array, metrics
from .bootstrap import compute_pooled_metrics
from .class_weights import compute_class_weights, compute_row_weights
from .predictions import count_labels, grouped, infer_names

ScoreScale = Literal["logit", "probability", "unknown"]


# ---- Metrics of confusion counts ----
def compute_confusion_counts(
    y_true: ArrayLike,
    y_pred: ArrayLike,
    group: ArrayLike,
    names: metrics.Names | None = None,
    weights: Array | None = None,
) -> Array:
    """Return counts (K, G, K) by class, group and prediction. With `names`, skip a group of -1."""
    if names and np.asarray(group).min(initial=0) < 0:
        has_group = np.asarray(group) >= 0
        y_true, y_pred, group = (np.asarray(array)[has_group] for array in (y_true, y_pred, group))
        weights = None if weights is None else weights[has_group]
    y, prediction, a = metrics.validate_labels(y_true=y_true, y_pred=y_pred, group=group)
    names = names or infer_names(metrics.Predictions(y, a, prediction))
    _, sizes = metrics.compute_cell_recalls(y, prediction, a, names)
    shape = (*sizes.shape, len(sizes))
    flat_indices = np.ravel_multi_index((y, a, prediction), shape)
    return np.bincount(flat_indices, weights, math.prod(shape)).reshape(shape)


def count_correct(confusion_counts: Array) -> Array:
    """Return the number of correct predictions in each cell (K, G)."""
    return np.einsum("kgk->kg", confusion_counts)


@np.errstate(invalid="ignore")
def compute_count_metrics(confusion_counts: Array, class_weights: Array) -> dict[str, Array]:
    """Compute every metric that needs no scores. Demographic parity uses `class_weights` (K,)."""
    correct_counts = count_correct(confusion_counts)
    sizes = confusion_counts.sum(axis=-1)
    recall = correct_counts / sizes
    values = metrics.compute_metrics(recall, sizes)
    largest_gap = np.fmax.reduce(metrics.compute_gap(recall))
    values["equalized_odds_max"] = np.where(np.isnan(values["equalized_odds"]), np.nan, largest_gap)
    values["recall"] = recall
    values["accuracy"] = correct_counts.sum() / sizes.sum()  # Without the recalls' rounding errors.
    predicted_counts = np.einsum("k,kgp->pg", class_weights, confusion_counts)  # (K, G)
    selection = predicted_counts / predicted_counts.sum(axis=0)  # P(prediction | group)
    values["demographic_parity_difference"] = metrics.compute_gap(selection).max()
    if len(confusion_counts) == 2:
        ratio = np.fmin.reduce(selection[1]) / np.fmax.reduce(selection[1])
        is_undefined = np.isnan(metrics.compute_gap(selection[1]))
        values["demographic_parity_ratio"] = np.where(is_undefined, np.nan, ratio)
        values["equal_opportunity_difference"] = metrics.compute_gap(recall[1])
        values["true_positive_rate"] = recall[1]
        values["false_positive_rate"] = confusion_counts[0, :, 1] / sizes[0]
    return values


# ---- Metrics of scores ----
def validate_scores(score: ArrayLike, row_count: int) -> Array:
    """Return `score` as finite floats, (n,) for two classes or (n, K) for more."""
    scores = np.asarray(score, dtype=float)
    has_valid_rank = scores.ndim == 1 or (scores.ndim == 2 and scores.shape[1] > 2)
    if not has_valid_rank or len(scores) != row_count:
        expected = f"({row_count},), or ({row_count}, K) for K > 2 classes"
        raise ValueError(f"score has the shape {scores.shape}, but must be {expected}.")
    if not np.isfinite(scores).all():
        raise ValueError("score must be finite, but holds NaN or an infinity.")
    return scores


def split_one_versus_rest(y: Array, scores: Array) -> list[tuple[Array, Array]]:
    """Return the mask of rows and the scores of each class that has a score."""
    class_count = 2 if scores.ndim == 1 else scores.shape[1]
    if count_labels(y) > class_count:
        raise ValueError(f"score needs a column for each of the {count_labels(y)} classes.")
    if class_count == 2:
        return [(y == 1, scores)]
    return [(y == k, scores[:, k]) for k in range(class_count)]


def sort_scores(scores: Array, weights: Array | None, mask: Array) -> tuple[Array, Array]:
    """Return the `scores` of the rows in `mask` in ascending order, and their weights."""
    if weights is None:  # np.sort is several times faster than np.argsort.
        return np.sort(scores[mask]), np.ones(np.count_nonzero(mask))
    order = scores[mask].argsort()
    return scores[mask][order], weights[mask][order]


def auc(y_true: ArrayLike, score: ArrayLike, weights: Array | None = None) -> float:
    """Return the area under the ROC curve; with more than two classes, its one-versus-rest mean.

    Args:
        y_true: The true classes (n,), numbered from 0.
        score: The score of class 1 (n,), or of each class (n, K).
        weights: Each row's sampling weight (n,). The default is 1.

    Returns:
        The probability that a positive outscores a negative, or NaN if only one class occurs.
    """
    (y,) = metrics.validate_labels(y_true=y_true)
    areas = []
    for is_positive, scores in split_one_versus_rest(y, validate_scores(score, len(y))):
        negatives, negative_weights = sort_scores(scores, weights, ~is_positive)
        positives, positive_weights = sort_scores(scores, weights, is_positive)
        cumulative = np.append(0, negative_weights.cumsum())  # The weight below each rank.
        lower = cumulative[np.searchsorted(negatives, positives, side="left")]
        lower_or_tied = cumulative[np.searchsorted(negatives, positives, side="right")]
        pair_weight = positive_weights.sum() * cumulative[-1]
        if pair_weight:
            areas.append(positive_weights @ (lower + lower_or_tied) / (2 * pair_weight))
    return float(np.mean(areas)) if areas else math.nan


def calibration_error(
    y_true: ArrayLike, probability: ArrayLike, bins: int = 10, weights: Array | None = None
) -> float:
    """Return the expected calibration error: the mean gap between confidence and frequency.

    Args:
        y_true: The true classes (n,), numbered from 0.
        probability: P(y = 1) (n,). Or each class's probability (n, K), of which the largest counts.
        bins: Number of bins of equal width, which are weighted by their sizes.
        weights: Each row's sampling weight (n,). The default is 1.

    Raises:
        ValueError: If a probability is outside [0, 1].
    """
    (y,) = metrics.validate_labels(y_true=y_true)
    scores = validate_scores(probability, len(y))
    if ((scores < 0) | (scores > 1)).any():
        raise ValueError("score holds values outside 0 to 1, so they are not probabilities.")
    outcomes, confidences = split_one_versus_rest(y, scores)[0]
    if scores.ndim == 2:
        outcomes = y == scores.argmax(axis=1)
        confidences = scores.max(axis=1)
    bin_indices = np.minimum(confidences * bins, bins - 1).astype(int)
    weights = np.ones(len(y)) if weights is None else weights
    residuals = np.bincount(bin_indices, weights * (confidences - outcomes))
    return float(abs(residuals).sum() / weights.sum()) if len(y) else math.nan


def probabilities(logits: Array) -> Array:
    """Return the sigmoid of `logits` (n,), or the softmax of `logits` (n, K)."""
    if logits.ndim == 1:
        return np.exp(-np.logaddexp(0, -logits))
    odds = np.exp(logits - logits.max(axis=1, keepdims=True))
    return odds / odds.sum(axis=1, keepdims=True)


def compute_score_metrics(
    p: metrics.Predictions, group_count: int, scale: ScoreScale, class_weights: Array
) -> dict[str, Any]:
    """Compute the weighted AP, and each group's AUC and calibration error."""
    values: dict[str, Any] = {
        "weighted_average_precision": math.nan,
        "auc": [math.nan] * group_count,
        "calibration_error": [math.nan] * group_count,
    }
    if p.score is None or len(p.y) == 0:
        return values
    y, a = metrics.validate_labels(y_true=p.y, group=p.a)
    score = validate_scores(p.score, len(y))
    probability = probabilities(score) if scale == "logit" else score
    # A single logit ranks as its sigmoid does, but without rounding large values to ties.
    ranking = score if score.ndim == 1 else probability
    is_weighted = p.weight is not None or (score.ndim == 2 and (class_weights != 1).any())
    weights = compute_row_weights(class_weights, p)
    values["weighted_average_precision"] = metrics.weighted_average_precision(
        y, ranking, a, weights
    )
    for g in range(group_count):
        rows = np.flatnonzero(a == g)
        values["auc"][g] = auc(y[rows], ranking[rows], weights[rows] if is_weighted else None)
        if scale != "unknown":
            error = calibration_error(y[rows], probability[rows], weights=weights[rows])
            values["calibration_error"][g] = error
    return values


# ---- All metrics ----
def summarize(
    p: metrics.Predictions, names: metrics.Names | None = None, scale: ScoreScale = "logit"
) -> dict[str, Any]:
    """Compute every metric of one model.

    Args:
        p: The model's predictions. A group of -1 is unknown.
        names: The classes and groups, if some may be absent from the labels.
        scale: What the scores are: "logit", "probability" or "unknown".

    Returns:
        Numbers and lists, under the keys that docs/metrics.md defines. An undefined one is NaN.

    Raises:
        ValueError: If a label, a score or `scale` is invalid.
    """
    if scale not in get_args(ScoreScale):
        raise ValueError(f"scale must be logit, probability or unknown, not {scale!r}.")
    names = names or infer_names(p)
    confusion_counts = compute_confusion_counts(p.y, p.prediction, p.a, names)
    sizes = confusion_counts.sum(axis=-1)
    if p.weight is not None:
        confusion_counts = compute_confusion_counts(p.y, p.prediction, p.a, names, p.weight)
    class_weights = compute_class_weights(np.asarray(p.y, int), p.a, len(sizes), p.weight)
    count_metrics = compute_count_metrics(confusion_counts, class_weights)
    summary = {name: value.tolist() for name, value in count_metrics.items()}
    summary.update(compute_score_metrics(grouped(p), sizes.shape[1], scale, class_weights))
    summary["cell_counts"] = sizes.ravel().tolist()
    if sizes.sum() < len(p.y):
        summary.update(compute_pooled_metrics(p, names))
        summary["unknown_group"] = len(p.y) - int(sizes.sum())
    return summary
