"""The statistic that each type of constraint bounds, as a function of its cells' rates."""

from abc import ABC, abstractmethod
from dataclasses import replace

import numpy as np

from .. import stats
from ..torchless import Array, metrics
from .constraints import EQUALIZED_ODDS, Constraint, ConstraintType
from .evaluation import Evaluation


def minimize_gaps(rates: Array, is_small: Array) -> Array:
    """Return `rates` (..., G) in which each small cell copies a large one, so it adds no gap."""
    first_large = is_small.argmin(axis=-1, keepdims=True)
    indices = np.broadcast_to(first_large, (*rates.shape[:-1], 1))
    return np.where(is_small, np.nan_to_num(np.take_along_axis(rates, indices, axis=-1)), rates)


def maximize_gaps(rates: Array, is_small: Array) -> Array:
    """Return `rates` (..., G) with the 0 or 1 in each small cell that gives the largest gap."""
    large_rates = minimize_gaps(rates, is_small)
    is_one_farther = large_rates.min(axis=-1) + large_rates.max(axis=-1) < 1
    extremes = (is_one_farther[..., None] + is_small.cumsum(axis=-1) - 1) % 2  # They alternate.
    return np.where(is_small, extremes, rates)


class Statistic(ABC):
    """A function of the rates in some cells, which are indexed (K, G) or (G,).

    Attributes:
        observed: The observed rates. The last axes index the cells.
        replicates: Their bootstrap replicates, along an additional first axis.
        person_counts: The number of people in each cell.
        effective_counts: Their effective number under any sampling weights.
        cell_mask: The cells on which the statistic depends, including any that are empty.
    """

    observed: Array
    replicates: Array
    person_counts: Array
    effective_counts: Array
    cell_mask: Array

    @abstractmethod
    def compute(self, rates: Array) -> Array:
        """Return the statistic of `rates`, which are shaped as `observed` or as `replicates`."""

    @abstractmethod
    def estimate(self, observed: Array, replicates: Array) -> metrics.Estimate:
        """Return the statistic and its interval, for these real or simulated rates."""

    @abstractmethod
    def estimate_best_case(self, is_small: Array) -> metrics.Estimate:
        """Return the estimate if the cells `is_small` had the rates that most favor a pass."""

    @abstractmethod
    def compute_cell_uncertainty(self, limit: float) -> Array:
        """Return how much each cell's noise hinders comparing the statistic with `limit`."""

    @property
    def value(self) -> float:
        """The observed statistic."""
        return float(self.compute(self.observed))

    @property
    def standard_error(self) -> float:
        """The standard deviation of the statistic's replicates."""
        return float(self.compute(self.replicates).std())


class MetricStatistic(Statistic):
    """EO or BA of the last model, or its paired change from the first."""

    def __init__(self, constraint: Constraint, evaluation: Evaluation) -> None:
        self.metric = constraint.metric
        self.is_change = constraint.type.is_change
        model = evaluation.last
        if self.is_change and len(evaluation.models) < 2:
            raise ValueError("max_eo_rise and max_ba_drop compare two models, but there is one.")
        bootstrap = (
            model.get_paired_bootstrap(evaluation.first) if self.is_change else model.bootstrap
        )
        self.model = model
        self.cell_samples = bootstrap.cells
        self.samples = bootstrap.get_samples(self.metric)
        self.observed = self.samples.observed  # (models, K, G)
        self.replicates = self.samples.recall
        self.person_counts = model.person_counts
        self.effective_counts = model.effective_counts
        self.cell_mask = np.zeros(self.person_counts.shape, bool)
        self.cell_mask[evaluation.observed_classes, : len(evaluation.names.groups)] = True

    def compute(self, rates: Array) -> Array:
        values = metrics.compute_metrics(rates, self.samples.sizes)[self.metric]  # (..., models)
        return values[..., -1] - values[..., 0] if self.is_change else values[..., -1]

    def estimate(self, observed: Array, replicates: Array) -> metrics.Estimate:
        return self._estimate_samples(self.samples._replace(observed=observed, recall=replicates))

    def estimate_best_case(self, is_small: Array) -> metrics.Estimate:
        sizes = self.samples.sizes
        samples = self.samples._replace(
            observed=self._fill_small_cells(self.observed, self.cell_samples.observed, is_small),
            recall=self._fill_small_cells(self.replicates, self.cell_samples.recall, is_small),
            sizes=np.where(is_small, sizes.max(), sizes),  # They count as large, even if empty.
        )
        return self._estimate_samples(samples)

    def _fill_small_cells(self, rates: Array, cell_rates: Array, is_small: Array) -> Array:
        """Return `rates` (..., models, K, G) at their best in the last model, and worst before."""
        is_last = np.arange(len(self.observed))[:, None, None] == len(self.observed) - 1
        if self.metric == EQUALIZED_ODDS:
            return np.where(is_last, minimize_gaps(rates, is_small), maximize_gaps(rates, is_small))
        # In BA, a cell is mixed with its class's rows of unknown group, which may be many.
        known_fractions = np.nan_to_num(1 / self.model.class_weights[:, None])
        mixed = rates + known_fractions * (is_last - cell_rates)
        is_unknown_large = self.model.unknown_person_counts[:, None] >= stats.MIN_CELL_PEOPLE
        best_rates = np.where(is_unknown_large & ~np.isnan(mixed), mixed, is_last)
        return np.where(is_small, best_rates, rates)

    def _estimate_samples(self, samples: metrics.BootstrapSamples) -> metrics.Estimate:
        """Return the metric of `samples`, or its change, with its interval."""
        if self.is_change:
            return metrics.compute_change_estimates(samples)[self.metric]
        return metrics.compute_estimates(samples)[self.metric]

    def compute_cell_uncertainty(self, limit: float) -> Array:
        return self.replicates.std(axis=0).mean(axis=0)


class RateStatistic(Statistic):
    """A rate of one class: its gap, its value in the worst group, or its pooled value."""

    def __init__(self, constraint: Constraint, evaluation: Evaluation) -> None:
        rate = constraint.rate
        assert rate
        is_pooled = constraint.type is ConstraintType.POOLED_MINIMUM
        model = evaluation.last.overall if is_pooled else evaluation.last
        if not model.has_scores_for(rate):
            required = "probabilities" if rate.needs_probabilities else "scores"
            raise ValueError(
                f"A constraint on {rate.name} needs {required}, and the model has none."
            )
        self.is_gap = constraint.type.is_gap
        self.sign = -1 if rate.is_error else 1
        self.class_index = constraint.find_class_index(evaluation.names.classes)
        self.rates = model.get_rates(rate, self.class_index)
        self.observed = self.rates.observed  # (G,)
        self.replicates = self.rates.replicates
        self.person_counts = self.rates.person_counts
        self.effective_counts = self.rates.effective_counts
        self.cell_mask = np.ones(self.person_counts.shape, bool)

    @property
    def worst_group(self) -> int:
        """The first group whose rate is undefined, or else the group with the worst rate."""
        return int(np.nan_to_num(self.sign * self.observed, nan=-2).argmin())

    def compute(self, rates: Array) -> Array:
        return (
            np.ptp(rates, axis=-1) if self.is_gap else self.sign * (self.sign * rates).min(axis=-1)
        )

    def estimate(self, observed: Array, replicates: Array) -> metrics.Estimate:
        if np.isnan(observed).any():  # The other groups are no evidence about that one.
            return metrics.Estimate(np.nan, np.nan, np.nan)
        rates = replace(self.rates, observed=observed, replicates=replicates)
        return rates.estimate_gap() if self.is_gap else rates.estimate_worst()

    def estimate_best_case(self, is_small: Array) -> metrics.Estimate:
        arrays = (self.observed, self.replicates)
        if self.is_gap:
            return self.estimate(*(minimize_gaps(rates, is_small) for rates in arrays))
        best_rate = 0 if self.rates.rate.is_error else 1
        return self.estimate(*(np.where(is_small, best_rate, rates) for rates in arrays))

    def compute_cell_uncertainty(self, limit: float) -> Array:
        standard_errors = self.replicates.std(axis=0)
        if self.is_gap:
            return standard_errors
        # A group that is far from the worst one matters little.
        distances = abs(self.observed - self.value) + abs(self.value - limit)
        return standard_errors / np.maximum(distances, 1e-9)


def build_statistic(constraint: Constraint, evaluation: Evaluation) -> Statistic:
    """Return the statistic of `evaluation` that `constraint` bounds.

    Raises:
        ValueError: If the constraint needs scores or a second model that `evaluation` lacks.
    """
    if constraint.rate:
        return RateStatistic(constraint, evaluation)
    return MetricStatistic(constraint, evaluation)
