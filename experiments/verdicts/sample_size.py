"""Power analysis: how many more people, in which cells, would decide an inconclusive result.

The observed rates are taken as true. With s times its people, a cell's noise shrinks by √s. The
noisiest cells grow first, until the interval excludes the limit in 80% of simulated test sets.
"""

import math

import numpy as np

from ..torchless import Array
from .statistic import Statistic

POWER = 0.8
MAX_NOISE_REDUCTION = 1000.0  # It takes a million times the people.
SIMULATION_COUNT = 1000
AVERAGED_SIMULATION_COUNT = 3  # Their mean bound varies less than one simulation's.
BISECTION_STEP_COUNT = 9


def interval_excludes_limit(statistic: Statistic, size_factors: Array, limit: float) -> bool:
    """Return whether multiplying the cell sizes by `size_factors` decides it with `POWER`."""
    noise = statistic.replicates[:SIMULATION_COUNT] - statistic.replicates.mean(axis=0)
    noise /= np.sqrt(size_factors)
    simulations = statistic.observed + noise
    is_below = statistic.value < limit
    sign = 1 if is_below else -1
    farthest_first = np.argsort(sign * statistic.compute(simulations))
    start = int(POWER * SIMULATION_COUNT)
    bounds = []
    for rates in simulations[farthest_first[start : start + AVERAGED_SIMULATION_COUNT]]:
        estimate = statistic.estimate(rates, rates + noise)
        bounds.append(estimate.high if is_below else estimate.low)
    return bool(sign * np.mean(bounds) < sign * limit)


def round_up_count(count: float) -> int:
    """Round `count` up to two significant digits, which is the precision of the analysis."""
    step = 10 ** max(0, len(str(int(count))) - 2)
    return step * math.ceil(count / step)


def estimate_additional_people(statistic: Statistic, limit: float) -> Array | None:
    """Return how many people to add to each cell, or None if `statistic` is too near `limit`."""
    uncertainty = np.where(statistic.cell_mask, statistic.compute_cell_uncertainty(limit), 0)

    def compute_size_factors(noise_reduction: float) -> Array:
        return np.maximum(1, noise_reduction * uncertainty / uncertainty.max()) ** 2

    insufficient = 1.0
    sufficient = MAX_NOISE_REDUCTION
    if not interval_excludes_limit(statistic, compute_size_factors(sufficient), limit):
        return None
    for _ in range(BISECTION_STEP_COUNT):
        midpoint = math.sqrt(insufficient * sufficient)
        if interval_excludes_limit(statistic, compute_size_factors(midpoint), limit):
            sufficient = midpoint
        else:
            insufficient = midpoint
    additional_counts = statistic.person_counts * (compute_size_factors(sufficient) - 1)
    return np.vectorize(round_up_count)(additional_counts)
