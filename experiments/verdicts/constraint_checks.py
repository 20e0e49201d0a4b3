"""`ConstraintResult`: one constraint, checked for one protected attribute."""

import math
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import cached_property

import numpy as np

from .. import stats
from ..torchless import Array, metrics
from .constraints import Constraint
from .diagnostics import Defect, apply_bonferroni_correction, find_defect
from .evaluation import Evaluation
from .sample_size import estimate_additional_people
from .statistic import Statistic, build_statistic

TOLERANCE = 1e-12  # For rounding errors in a value that equals its limit.


class Outcome(StrEnum):
    """Where an interval lies relative to a limit. The values are those of the JSON."""

    FAIL = "beyond"
    INCONCLUSIVE = "cannot tell"
    PASS = "within"


@dataclass(frozen=True, eq=False, kw_only=True)
class ConstraintResult:
    """The evidence on one constraint for one attribute, and what follows from it.

    Attributes:
        attribute_count: The number of (task, attribute) pairs on which the constraint can fail.
        worst_case: The result if missing predictions were errors, where that prevents a pass.
    """

    constraint: Constraint
    evaluation: Evaluation
    statistic: Statistic
    estimate: metrics.Estimate
    defect: Defect | None
    strict: bool
    attribute_count: int
    worst_case: ConstraintResult | None = None

    def _allows(self, value: float) -> bool:
        """Return whether `value` satisfies the constraint."""
        minimum, maximum = self.constraint.allowed_range
        return minimum - TOLERANCE <= value <= maximum + TOLERANCE

    @property
    def is_value_allowed(self) -> bool:
        """Whether the observed value satisfies the constraint."""
        return self._allows(self.estimate.value)

    @property
    def is_interval_allowed(self) -> bool:
        """Whether the whole interval satisfies the constraint."""
        return self._allows(self.estimate.low) and self._allows(self.estimate.high)

    @property
    def is_satisfied(self) -> bool:
        """Whether the estimate satisfies the constraint, whether or not `is_blocked`."""
        return self.is_interval_allowed if self.strict else self.is_value_allowed

    @property
    def person_deficits(self) -> Array:
        """The number of people by which each cell is short of `stats.MIN_CELL_PEOPLE`."""
        statistic = self.statistic
        deficits = np.maximum(0, stats.MIN_CELL_PEOPLE - statistic.effective_counts)
        # With sampling weights, it takes several people to add one to the effective sample size.
        ratios = np.maximum(1, statistic.person_counts) / np.maximum(1, statistic.effective_counts)
        return np.ceil(deficits * ratios).astype(int) * statistic.cell_mask

    @property
    def has_small_cells(self) -> bool:
        """Whether the statistic depends on a cell with too few people."""
        return bool(self.person_deficits.any())

    @property
    def is_blocked(self) -> bool:
        """Whether the constraint cannot be met, wherever the estimate lies."""
        is_undefined = math.isnan(self.estimate.value)
        return bool(self.defect or is_undefined or self.has_small_cells or self.worst_case)

    @property
    def met(self) -> bool:
        """Whether the constraint is met, which decides the exit status."""
        return self.is_satisfied and not self.is_blocked

    @cached_property
    def best_case(self) -> metrics.Estimate:
        """The estimate on which a failure rests: with the most favorable rates in small cells."""
        estimate = self.estimate
        if self.has_small_cells:
            estimate = self.statistic.estimate_best_case(self.person_deficits > 0)
        # A failure on any one attribute fails the model, so it needs a Bonferroni correction.
        return apply_bonferroni_correction(estimate, self.attribute_count)

    @property
    def outcome(self) -> Outcome:
        """What the interval shows."""
        _, low, high = self.best_case
        minimum, maximum = self.constraint.allowed_range
        if high < minimum - TOLERANCE or low > maximum + TOLERANCE:
            return Outcome.FAIL
        if self.is_interval_allowed and not self.is_blocked:
            return Outcome.PASS
        return Outcome.INCONCLUSIVE

    @cached_property
    def additional_people(self) -> Array | None:
        """How many people to add to each cell to decide the outcome, or None if no number would.

        If any cell is too small, it is the number that brings every cell to the minimum size.
        """
        if self.outcome is not Outcome.INCONCLUSIVE:
            return np.zeros_like(self.person_deficits)
        if self.has_small_cells:
            return self.person_deficits
        if self.is_blocked:
            return None
        return estimate_additional_people(self.statistic, self.constraint.limit)


def check_constraint(
    evaluation: Evaluation, constraint: Constraint, strict: bool, attribute_count: int = 1
) -> ConstraintResult:
    """Check the last model of `evaluation` against `constraint`.

    Args:
        evaluation: The models, by one protected attribute.
        constraint: The bound to check.
        strict: Whether the whole interval must satisfy it, and not only the observed value.
        attribute_count: The number of distinct checks of it, for the Bonferroni correction.
    """
    statistic = build_statistic(constraint, evaluation)
    result = ConstraintResult(
        constraint=constraint,
        evaluation=evaluation,
        statistic=statistic,
        estimate=statistic.estimate(statistic.observed, statistic.replicates),
        defect=find_defect(evaluation.last),
        strict=strict,
        attribute_count=attribute_count,
    )
    if result.is_satisfied and evaluation.missing_prediction_counts.any():
        worst_case = check_constraint(evaluation.worst_case, constraint, strict)
        # Enough errors close every gap, so the model must also remain useful.
        if not worst_case.is_satisfied or (worst_case.defect and not result.defect):
            return replace(result, worst_case=worst_case)
    return result
