"""The constraints that a model must satisfy. Their values are fractions.

>>> constraint = Budget(max_eo=0.05, at_least={"PPV": 0.6}).constraints[1]
>>> constraint.metric, constraint.type.name, constraint.allowed_range
('precision', 'GROUP_MINIMUM', (0.6, 1))
"""

import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from typing import Any, NamedTuple

from .. import console, stats

EQUALIZED_ODDS = "equalized_odds"
BALANCED_ACCURACY = "balanced_accuracy"
WORST_GROUP_ACCURACY = "worst_group_accuracy"


class ConstraintType(Enum):
    """What a constraint bounds, and from which side."""

    MAXIMUM = auto()  # Of EO.
    MINIMUM = auto()  # Of BA.
    GROUP_GAP = auto()  # The maximum gap in a rate between groups.
    GROUP_MINIMUM = auto()  # The minimum of a rate in every group.
    GROUP_MAXIMUM = auto()  # The maximum of an error rate in every group.
    POOLED_MINIMUM = auto()  # The minimum of a rate over all rows.
    MAX_INCREASE = auto()  # From the first model to the last.
    MAX_DECREASE = auto()

    @property
    def is_minimum(self) -> bool:
        """Whether it is a lower bound on one model's metric."""
        return self in (
            ConstraintType.MINIMUM,
            ConstraintType.GROUP_MINIMUM,
            ConstraintType.POOLED_MINIMUM,
        )

    @property
    def is_gap(self) -> bool:
        """Whether it is an upper bound on one model's gap between groups."""
        return self in (ConstraintType.MAXIMUM, ConstraintType.GROUP_GAP)

    @property
    def is_change(self) -> bool:
        """Whether it bounds the difference between two models."""
        return self in (ConstraintType.MAX_INCREASE, ConstraintType.MAX_DECREASE)

    @property
    def is_upper_bound(self) -> bool:
        """Whether lower values satisfy it."""
        return self.is_gap or self in (ConstraintType.GROUP_MAXIMUM, ConstraintType.MAX_INCREASE)


# The fields of `Budget` that hold one number.
NAMED_CONSTRAINTS = {
    "max_eo": (EQUALIZED_ODDS, ConstraintType.MAXIMUM),
    "min_recall": ("recall", ConstraintType.POOLED_MINIMUM),
    "min_group_recall": ("recall", ConstraintType.GROUP_MINIMUM),
    "min_ba": (BALANCED_ACCURACY, ConstraintType.MINIMUM),
    "max_eo_rise": (EQUALIZED_ODDS, ConstraintType.MAX_INCREASE),
    "max_ba_drop": (BALANCED_ACCURACY, ConstraintType.MAX_DECREASE),
}
# The fields that map rates to numbers.
RATE_CONSTRAINTS = {
    "at_least": ConstraintType.GROUP_MINIMUM,
    "at_most": ConstraintType.GROUP_MAXIMUM,
    "max_gap": ConstraintType.GROUP_GAP,
}


class Constraint(NamedTuple):
    """One bound on one metric."""

    metric: str  # A key of `stats.RATES`, EQUALIZED_ODDS or BALANCED_ACCURACY.
    type: ConstraintType
    value: float
    class_name: str | None = None  # The class of a rate, if it is not the positive class.

    @property
    def rate(self) -> stats.Rate | None:
        """The rate that it bounds, or None for EO and BA."""
        return stats.RATES.get(self.metric)

    @property
    def limit(self) -> float:
        """The bound, which is negative for a decrease."""
        if self.type is ConstraintType.MAX_DECREASE:
            return 0 - self.value  # Unlike -value, this never gives -0.0.
        return self.value

    @property
    def allowed_range(self) -> tuple[float, float]:
        """The minimum and the maximum value that satisfy it."""
        if self.type.is_upper_bound:
            return (-1 if self.type.is_change else 0), self.limit
        return self.limit, 1

    def find_class_index(self, classes: Sequence[str]) -> int:
        """Return the index in `classes` of the rate's class. An exact match of case has priority.

        Raises:
            ValueError: If `class_name` matches no single class, or is absent with more than two.
        """
        if self.class_name is None and len(classes) == 2:
            return 1
        for normalize in (str, str.casefold):
            expected = normalize(self.class_name or "")
            indices = [k for k, name in enumerate(classes) if normalize(name) == expected]
            if len(indices) == 1:
                return indices[0]
        choices = console.format_truncated_list(classes)
        raise ValueError(
            f"{self.metric} needs two classes, or the name of one class ({choices}), "
            f"as in {self.metric}:{classes[-1]}."
        )


def validate_fraction(name: str, value: Any) -> None:
    """Raise a ValueError unless the `value` of the parameter `name` is a usable fraction."""
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not is_number or not 0 <= value <= 1:
        raise ValueError(f"{name} is a fraction from 0 to 1, not {value!r}: 5% is 0.05.")
    if name.startswith(("max_", "at_most")) and value == 1 and isinstance(value, int):
        raise ValueError(f"{name} is a fraction, so 1 bounds nothing: 1% is 0.01.")


def parse_rate_constraints(name: str, values: Mapping[str, float] | None) -> list[Constraint]:
    """Return the constraints in the field `name` of a `Budget`."""
    if not isinstance(values, Mapping | None):
        example = "{'recall': 0.8}"
        raise ValueError(f"{name} must be a dict of rates, such as {example}, not {values!r}.")
    constraint_type = RATE_CONSTRAINTS[name]
    constraints = []
    for key, value in (values or {}).items():
        validate_fraction(f"{name}[{key!r}]", value)
        rate_name, _, class_name = str(key).partition(":")
        rate = stats.find_rate(rate_name)
        if rate.is_error and constraint_type.is_minimum:
            hint = f" For {name}, use {rate.complement}." if rate.complement else ""
            raise ValueError(f"{rate.name} is an error rate, so it takes at_most or max_gap.{hint}")
        if not rate.is_error and constraint_type is ConstraintType.GROUP_MAXIMUM:
            raise ValueError(f"{rate.name} is not an error rate, so it takes at_least or max_gap.")
        constraints.append(Constraint(rate.name, constraint_type, value, class_name or None))
    return constraints


@dataclass(frozen=True)
class Budget:
    """A set of constraints. The fields are also flags, parameters and keys of results.json.

    The keys of `at_least`, `at_most` and `max_gap` are rates, or RATE:CLASS for one class against
    the rest. With `strict`, an inconclusive result does not meet its constraint.
    """

    max_eo: float | None = None
    min_recall: float | None = None
    min_group_recall: float | None = None
    min_ba: float | None = None
    max_eo_rise: float | None = None
    max_ba_drop: float | None = None
    strict: bool = False
    at_least: Mapping[str, float] | None = None
    max_gap: Mapping[str, float] | None = None
    at_most: Mapping[str, float] | None = None

    def __post_init__(self) -> None:
        visited = set()
        for metric, constraint_type, _, class_name in self.constraints:
            if (metric, constraint_type, class_name) in visited:
                raise ValueError(
                    f"{metric} has the same kind of constraint twice. Specify it once."
                )
            visited.add((metric, constraint_type, class_name))
        if self.strict and not self.constraints:
            raise ValueError("strict needs a constraint, such as max_eo.")

    @cached_property
    def constraints(self) -> list[Constraint]:
        """The constraints, in the order of the fields."""
        constraints = []
        for name, (metric, constraint_type) in NAMED_CONSTRAINTS.items():
            value = getattr(self, name)
            if value is not None:
                validate_fraction(name, value)
                constraints.append(Constraint(metric, constraint_type, value))
        for name in RATE_CONSTRAINTS:
            constraints += parse_rate_constraints(name, getattr(self, name))
        return constraints

    @property
    def gap_constraints(self) -> list[Constraint]:
        """The constraints on a gap between groups."""
        return [constraint for constraint in self.constraints if constraint.type.is_gap]

    @property
    def needs_positive_class(self) -> bool:
        """Whether it constrains a rate without naming the rate's class."""
        return any(c.rate and c.class_name is None for c in self.constraints)


def validate_constraint_classes(
    budget: Budget, task: str, classes: Sequence[str], positive_index: int | None
) -> None:
    """Raise a ValueError unless each rate in `budget` refers to exactly one of the `classes`."""
    if budget.needs_positive_class and positive_index is None:
        raise ValueError(
            "A constraint on a rate needs one positive class. "
            f"Name it, as in --task {task}=VALUE, or as in recall:{classes[-1]}."
        )
    for constraint in budget.constraints:
        if constraint.rate:
            constraint.find_class_index(classes)
