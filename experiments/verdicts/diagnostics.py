"""What holds whatever the constraints: whether a model is useful, and its gap significant."""

from enum import Enum, auto
from statistics import NormalDist

import numpy as np

from .. import stats
from ..torchless import Array, metrics
from .constraints import BALANCED_ACCURACY, EQUALIZED_ODDS
from .evaluation import Evaluation

CLASS_GAP_ALPHA = 0.01  # The family-wise error rate of the classes' gaps, in addition to EO's.


class Defect(Enum):
    """Why a model cannot be called fair, however small its gap."""

    DIVERGED = auto()
    COLLAPSED_CLASS = auto()
    SINGLE_CLASS = auto()  # In the test data.
    CHANCE_LEVEL = auto()


class GapStatus(Enum):
    """What the intervals show about a model's gap. A test can bound a gap, but not prove it 0."""

    DEFECTIVE_MODEL = auto()
    SIGNIFICANT = auto()
    NO_GROUPS = auto()
    EMPTY_CELL = auto()
    SMALL_CELLS = auto()  # The interval excludes 0, but rests on too few people.
    NOT_SIGNIFICANT = auto()


def compute_bonferroni_factor(test_count: int, tail: float = 0.025) -> float:
    """Return how many times wider a normal interval must be for `test_count` to hold jointly."""
    return NormalDist().inv_cdf(tail / test_count) / NormalDist().inv_cdf(tail)


def apply_bonferroni_correction(estimate: metrics.Estimate, test_count: int) -> metrics.Estimate:
    """Return `estimate` with its interval widened for `test_count` simultaneous tests."""
    value, low, high = estimate
    factor = compute_bonferroni_factor(test_count)
    return metrics.Estimate(value, value - factor * (value - low), value + factor * (high - value))


def find_defect(model: stats.ModelEvaluation) -> Defect | None:
    """Return the first reason why `model` is not shown to be useful, if there is any."""
    if model.is_diverged:
        return Defect.DIVERGED
    if model.collapsed_classes:
        return Defect.COLLAPSED_CLASS
    class_sizes = model.sizes.sum(axis=1) if model.sizes.any() else np.bincount(model.predictions.y)
    class_count = np.count_nonzero(class_sizes)
    if class_count < 2:
        return Defect.SINGLE_CLASS
    lower_bound = model.estimates[BALANCED_ACCURACY].low
    if np.isnan(lower_bound):  # One of four cells is empty, so average the other three.
        replicates = metrics.nanmean(model.bootstrap.pooled.recall, axis=(1, 2, 3))
        lower_bound = np.quantile(replicates, 0.025)
    return Defect.CHANCE_LEVEL if lower_bound <= 1 / class_count else None


def has_significant_gap(model: stats.ModelEvaluation, attribute_count: int) -> bool:
    """Return whether EO is significantly above 0, with `attribute_count` attributes tested."""
    if not model.has_small_cells:
        return apply_bonferroni_correction(model.estimates[EQUALIZED_ODDS], attribute_count).low > 0
    recall = model.reliable_recall  # The large cells' gaps are a lower bound on those of all cells.
    noise = np.where(np.isnan(recall), np.nan, metrics.compute_noise(model.bootstrap.cells))
    noise_gaps = np.nansum(metrics.compute_gap(noise), axis=-1)
    threshold = compute_bonferroni_factor(attribute_count) * np.quantile(noise_gaps, 0.95)
    return bool(np.nansum(metrics.compute_gap(recall)) > threshold)


def find_disparate_classes(model: stats.ModelEvaluation, attribute_count: int) -> list[int]:
    """Return the classes whose own gap is significant. In EO, the others' noise can hide it."""
    recall = model.reliable_recall
    gaps = metrics.compute_gap(recall)  # (K,)

    def compute_noise_quantiles(bootstrap: stats.PooledBootstrapSamples, level: float) -> Array:
        noise_gaps = metrics.compute_gap(bootstrap.cells.recall[:, 0] - recall)
        return np.quantile(noise_gaps, level, axis=0)

    # A gap under the 90th percentile is far from the threshold, which needs another bootstrap.
    if not (gaps > compute_noise_quantiles(model.bootstrap, 0.9)).any():
        return []
    alpha = CLASS_GAP_ALPHA / len(recall)
    factor = compute_bonferroni_factor(attribute_count, tail=alpha / 2)
    thresholds = factor * compute_noise_quantiles(model.tail_bootstrap, 1 - alpha)
    return np.flatnonzero(gaps > thresholds).tolist()


def classify_gap(evaluation: Evaluation, attribute_count: int) -> GapStatus:
    """Return the first status that applies to the last model of `evaluation`."""
    model = evaluation.last
    if find_defect(model):
        return GapStatus.DEFECTIVE_MODEL
    if not evaluation.has_groups:
        return GapStatus.NO_GROUPS
    if has_significant_gap(model, attribute_count):
        return GapStatus.SIGNIFICANT
    if find_disparate_classes(model, attribute_count):
        return GapStatus.SIGNIFICANT
    if not model.sizes[evaluation.observed_classes].all():
        return GapStatus.EMPTY_CELL
    if model.has_small_cells and model.estimates[EQUALIZED_ODDS].low > 0:
        return GapStatus.SMALL_CELLS
    return GapStatus.NOT_SIGNIFICANT
