"""The cluster bootstrap of metrics.py, extended to rows of unknown group and to several seeds.

A row of unknown group has a = -1. It is in no gap, but counts wherever the groups are pooled. In
BA, each cell's recall is mixed with that of its class's rows of unknown group, by their proportion
of the class. So a few such rows change little, and errors on many of them cannot go unnoticed.
"""

import math
from collections.abc import Sequence
from enum import StrEnum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ..torchless import Array, metrics

POOLED_METRICS = ("balanced_accuracy", "accuracy")


# ---- Rows of unknown group ----
class PooledBootstrapSamples(NamedTuple):
    """The same replicates, for the metrics that compare groups and for those that pool them."""

    cells: metrics.BootstrapSamples
    pooled: metrics.BootstrapSamples

    def get_samples(self, metric: str) -> metrics.BootstrapSamples:
        """Return the replicates from which `metric` is computed."""
        return self.pooled if metric in POOLED_METRICS else self.cells

    def compute_standard_error(self, metric: str) -> float:
        """Return the standard error of one model's `metric`."""
        return float(metrics.compute_replicate_metrics(self.get_samples(metric))[metric].std())

    def compute_estimates(self) -> dict[str, metrics.Estimate]:
        """Return one model's metrics with their intervals."""
        pooled = metrics.compute_estimates(self.pooled)
        by_cell = pooled if self.pooled is self.cells else metrics.compute_estimates(self.cells)
        return by_cell | {name: pooled[name] for name in POOLED_METRICS}

    def compute_changes(self) -> dict[str, metrics.Estimate]:
        """Return the change in each metric from the first half of the models to the second."""
        pooled = metrics.compute_change_estimates(self.pooled)
        if self.pooled is self.cells:
            return pooled
        by_cell = metrics.compute_change_estimates(self.cells)
        return by_cell | {name: pooled[name] for name in POOLED_METRICS}


def append_unknown_group(a: Array, names: metrics.Names) -> tuple[Array, metrics.Names]:
    """Return the groups and names in which the rows of unknown group form a last group."""
    added_count = max(1, 3 - len(names.groups))  # The core pads a single group to two.
    groups = [*names.groups, *["unknown"] * added_count]
    if len(names.classes) * len(groups) > metrics.MAX_CELLS:
        raise ValueError(
            f"{len(names.classes):,} classes in {len(names.groups)} groups and an unknown group "
            f"exceed the limit of {metrics.MAX_CELLS:,} cells. Merge some classes or groups."
        )
    return np.where(a < 0, len(groups) - 1, a), names._replace(groups=groups)


@np.errstate(invalid="ignore")
def distribute_unknown_group(recall: Array, sizes: Array) -> tuple[Array, Array]:
    """Distribute the last group of `recall` and `sizes` (..., K, G + 1) over each class's cells."""
    known_sizes = sizes[..., :-1]
    unknown_sizes = sizes[..., -1:]
    weights = np.where(known_sizes.any(axis=-1, keepdims=True), known_sizes, 1)
    total_sizes = known_sizes + unknown_sizes * weights / weights.sum(axis=-1, keepdims=True)
    correct_counts = np.nan_to_num(recall[..., :-1]) * known_sizes
    correct_counts += np.nan_to_num(recall[..., -1:]) * (total_sizes - known_sizes)
    return correct_counts / total_sizes, total_sizes


def compute_pooled_metrics(p: metrics.Predictions, names: metrics.Names) -> dict[str, float]:
    """Return BA and accuracy, including the rows of unknown group."""
    a, extended_names = append_unknown_group(np.asarray(p.a), names)
    recall, sizes = metrics.compute_cell_recalls(p.y, p.prediction, a, extended_names, p.weight)
    values = metrics.compute_metrics(*distribute_unknown_group(recall, sizes))
    return {name: float(values[name]) for name in POOLED_METRICS}


def sample_pooled_bootstrap(
    models: Sequence[metrics.Predictions],
    names: metrics.Names | None,
    draws: int = 2000,
    seed: int = 0,
) -> PooledBootstrapSamples:
    """Call `metrics.sample_bootstrap`. With `names`, a group of -1 is accepted as unknown."""
    if names is None or np.min(models[-1].a, initial=0) >= 0:
        samples = metrics.sample_bootstrap(models, names, draws, seed)
        return PooledBootstrapSamples(cells=samples, pooled=samples)
    a, extended_names = append_unknown_group(np.asarray(models[-1].a), names)
    extended_models = [p._replace(a=a) for p in models]
    samples = metrics.sample_bootstrap(extended_models, extended_names, draws, seed)
    cells = samples._replace(
        observed=samples.observed[..., :-1],
        recall=samples.recall[..., :-1],
        sizes=samples.sizes[:, :-1],
        weight_scales=samples.weight_scales[:, :-1],
    )
    observed, sizes = distribute_unknown_group(samples.observed, samples.sizes)
    # Each replicate has its own proportions.
    recall, _ = distribute_unknown_group(samples.recall, samples.cell_weights)
    pooled = cells._replace(observed=observed, recall=recall, sizes=sizes)
    return PooledBootstrapSamples(cells, pooled)


# ---- One model ----
def estimate_by_percentiles(observed: Array, replicates: Array) -> list[metrics.Estimate]:
    """Return the percentile interval of each of the values (n,), from `replicates` (draws, n)."""
    bounds = np.quantile(replicates, metrics.INTERVAL_QUANTILES, axis=0)  # (2, n)
    return [metrics.make_estimate(value, bounds[:, index]) for index, value in enumerate(observed)]


def estimate_cell_recalls(samples: metrics.BootstrapSamples) -> list[list[metrics.Estimate]]:
    """Return one model's recall in each cell, indexed by class and then by group."""
    return [
        estimate_by_percentiles(recall, samples.recall[:, 0, k])
        for k, recall in enumerate(samples.observed[0])
    ]


def compute_noise_floor(samples: metrics.BootstrapSamples) -> float:
    """Return the 95th percentile of the EO of one model's bootstrap noise."""
    noise = metrics.compute_noise(samples)
    return float(np.quantile(metrics.compute_metrics(noise, samples.sizes)["equalized_odds"], 0.95))


def make_predictions(
    y_true: ArrayLike, y_pred: ArrayLike, group: ArrayLike, person: Any
) -> metrics.Predictions:
    """Return a caller's arrays as `Predictions`, with validated classes."""
    y, prediction = metrics.validate_labels(y_true=y_true, y_pred=y_pred)
    return metrics.Predictions(y, np.asarray(group), prediction, person=person)


def recall_intervals(
    y_true: ArrayLike,
    y_pred: ArrayLike,
    group: ArrayLike,
    draws: int = 2000,
    seed: int = 0,
    names: metrics.Names | None = None,
    person: ArrayLike | None = None,
) -> list[list[metrics.Estimate]]:
    """Return each cell's recall with its Jeffreys interval, indexed by class and then by group.

    The arguments are as in `metrics.intervals`.
    """
    p = make_predictions(y_true, y_pred, group, person)
    return estimate_cell_recalls(sample_pooled_bootstrap([p], names, draws, seed).cells)


def noise_floor(
    y_true: ArrayLike,
    y_pred: ArrayLike,
    group: ArrayLike,
    draws: int = 2000,
    seed: int = 0,
    names: metrics.Names | None = None,
    person: ArrayLike | None = None,
) -> float:
    """Return the 95th percentile of a perfectly fair model's EO, on cells of these sizes.

    The arguments are as in `metrics.intervals`.
    """
    p = make_predictions(y_true, y_pred, group, person)
    return compute_noise_floor(sample_pooled_bootstrap([p], names, draws, seed).cells)


# ---- Changes ----
class Direction(StrEnum):
    """Where the interval of a change lies relative to 0."""

    HIGHER = "higher"
    LOWER = "lower"
    NOT_SIGNIFICANT = "not significant"
    UNDEFINED = "undefined"


def classify_change(change: metrics.Estimate) -> Direction:
    """Return the direction of `change`, if its interval excludes 0."""
    if math.isnan(change.value):
        return Direction.UNDEFINED
    if change.low > 0:
        return Direction.HIGHER
    return Direction.LOWER if change.high < 0 else Direction.NOT_SIGNIFICANT


def compute_t_margin(values: Array) -> float:
    """Return the half-width of the 95% Student t interval of the mean, or 0 for one value."""
    if len(values) == 1:
        return 0.0
    from scipy.special import stdtrit  # The quantile function of t. scipy.stats imports slower.

    standard_error = values.std(ddof=1) / math.sqrt(len(values))
    return float(stdtrit(len(values) - 1, 0.975) * standard_error)


def change_over_seeds(
    y_true: ArrayLike,
    befores: Sequence[ArrayLike],
    afters: Sequence[ArrayLike],
    group: ArrayLike,
    draws: int = 2000,
    seed: int = 0,
    names: metrics.Names | None = None,
    person: ArrayLike | None = None,
) -> dict[str, metrics.Estimate]:
    """Estimate the mean `paired_difference` over training seeds, including their variance.

    Args:
        y_true, group, draws, seed, names, person: As in `metrics.intervals`.
        befores, afters: For each training seed, the predictions (n,) before and after the change.

    Returns:
        The change in each metric of `metrics.intervals`.

    Raises:
        ValueError: If `befores` is empty, or differs in length from `afters`.
    """
    seed_count = len(befores)
    if seed_count == 0 or len(afters) != seed_count:
        lengths = f"befores has {seed_count} arrays and afters has {len(afters)}"
        raise ValueError(f"{lengths}. Pass one of each for every seed.")
    models = [make_predictions(y_true, y_pred, group, person) for y_pred in [*befores, *afters]]
    bootstrap = sample_pooled_bootstrap(models, names, draws, seed)
    changes = {}
    for name, (value, low, high) in bootstrap.compute_changes().items():
        samples = bootstrap.get_samples(name)
        observed = metrics.compute_metrics(samples.observed, samples.sizes)[name]  # (models,)
        margin = compute_t_margin(observed[seed_count:] - observed[:seed_count])
        bounds = [value - math.hypot(value - low, margin), value + math.hypot(high - value, margin)]
        changes[name] = metrics.make_estimate(value, bounds, minimum=-1)
    return changes
