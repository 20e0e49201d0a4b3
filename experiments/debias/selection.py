"""Model selection: the candidate decision rule that a budget takes."""

from collections.abc import Sequence
from typing import Any

from ..console import format_percent
from ..reports.debias_notes import SelectionCosts
from ..verdicts import Budget
from .candidates import Candidate

ACCURACY_TOLERANCE = 0.01  # In balanced accuracy.
SHORTFALL_TOLERANCE = 0.005  # Shortfalls that differ by less are tied.


def select_candidate(
    candidates: Sequence[Candidate], budget: Budget, class_count: int
) -> Candidate:
    """Return the feasible candidate with the best balanced accuracy.

    If the budget constrains no gap, return the one with the least EO that is about as accurate. If
    no candidate is feasible, return the nearest that does not lower the worst-group accuracy.

    Args:
        candidates: The unconstrained classifier, and then the rules by increasing gap penalty.
        budget: The constraints.
        class_count: The number of classes, which gives the accuracy of guessing.
    """
    reference = candidates[1]
    informative = _filter_informative(candidates, reference, class_count)
    feasible = _filter_feasible(informative)
    if not feasible:
        return _select_nearest(_filter_by_worst_group_accuracy(informative, reference))
    most_accurate = max(feasible, key=_get_accuracy)
    if budget.gap_constraints:
        return most_accurate
    comparable = _filter_by_accuracy_tolerance(feasible)
    comparable = _filter_by_worst_group_accuracy(comparable, most_accurate)
    return min(comparable, key=lambda c: (c.metrics.equalized_odds, -_get_accuracy(c)))


def select_replacement(
    candidates: Sequence[Candidate], budget: Budget, class_count: int
) -> Candidate:
    """Like `select_candidate`, where the first candidate is a model that is already in use.

    That model is not replaced by one that violates the budget and is further from satisfying it.
    """
    selected = select_candidate(candidates, budget, class_count)
    is_further = _get_shortfall(selected) > _get_shortfall(candidates[0])
    return candidates[0] if is_further and not selected.metrics.meets_limits else selected


def _select_nearest(infeasible: Sequence[Candidate]) -> Candidate:
    """Return the candidate with the least shortfall. Only meeting the limits may cost accuracy."""
    within_limits = [candidate for candidate in infeasible if candidate.metrics.meets_limits]
    eligible = within_limits or _filter_by_accuracy_tolerance(infeasible)
    max_shortfall = min(map(_get_shortfall, eligible)) + SHORTFALL_TOLERANCE
    tied = [candidate for candidate in eligible if _get_shortfall(candidate) <= max_shortfall]
    return max(tied, key=_get_accuracy)


def compute_selection_costs(
    candidates: Sequence[Candidate], selected: Candidate, class_count: int
) -> SelectionCosts:
    """Return the alternatives to `selected` that show what the budget costs in accuracy."""
    most_accurate = max(candidates, key=_get_accuracy)
    feasible = _filter_feasible(candidates)
    uninformative = None
    if feasible and not _filter_informative(feasible, most_accurate, class_count):
        uninformative = max(feasible, key=_get_accuracy)
    nearest = min(candidates, key=_get_shortfall)
    is_nearer = _get_shortfall(nearest) < _get_shortfall(selected) - SHORTFALL_TOLERANCE
    return SelectionCosts(
        selected=selected.to_dict(),
        max_balanced_accuracy=_get_accuracy(most_accurate),
        has_feasible=bool(feasible),
        uninformative=uninformative.to_dict() if uninformative else None,
        nearer=nearest.to_dict() if is_nearer and not feasible else None,
    )


def serialize_frontier(
    candidates: Sequence[Candidate], selected: Candidate
) -> list[dict[str, Any]]:
    """Return the records of results.json: one of each set of rules that are equal when rounded.

    The unconstrained classifier, which is first, and `selected` are always included.
    """
    unconstrained, *rules = candidates
    name_by_rounded_metrics: dict[tuple[str, ...], str] = {}
    for candidate in [selected, *rules]:
        metrics = candidate.metrics
        values = [metrics.equalized_odds, metrics.balanced_accuracy, metrics.worst_group_accuracy]
        values += metrics.gaps.values()
        name_by_rounded_metrics.setdefault(tuple(map(format_percent, values)), candidate.name)
    names = {unconstrained.name, *name_by_rounded_metrics.values()}
    return [
        candidate.to_dict() | {"chosen": candidate is selected}
        for candidate in candidates
        if candidate.name in names
    ]


def _get_accuracy(candidate: Candidate) -> float:
    """Return the out-of-fold balanced accuracy."""
    return candidate.metrics.balanced_accuracy


def _get_shortfall(candidate: Candidate) -> float:
    """Return the out-of-fold shortfall, which is 0 if the candidate is feasible."""
    return candidate.metrics.shortfall


def _filter_feasible(candidates: Sequence[Candidate]) -> list[Candidate]:
    """Return the `candidates` that satisfy every constraint by its margin."""
    return [candidate for candidate in candidates if not _get_shortfall(candidate)]


def _filter_informative(
    candidates: Sequence[Candidate], reference: Candidate, class_count: int
) -> list[Candidate]:
    """Return the `candidates` that keep half of the advantage of `reference` over guessing."""
    # A constant classifier has no gaps, so it would satisfy any constraint on them.
    reference_accuracy = _get_accuracy(reference)
    minimum = min(reference_accuracy, (reference_accuracy + 1 / class_count) / 2)
    return [candidate for candidate in candidates if _get_accuracy(candidate) >= minimum]


def _filter_by_accuracy_tolerance(candidates: Sequence[Candidate]) -> list[Candidate]:
    """Return the `candidates` within `ACCURACY_TOLERANCE` of the best balanced accuracy."""
    minimum = max(map(_get_accuracy, candidates)) - ACCURACY_TOLERANCE - 1e-12
    return [candidate for candidate in candidates if _get_accuracy(candidate) >= minimum]


def _filter_by_worst_group_accuracy(
    candidates: Sequence[Candidate], reference: Candidate
) -> list[Candidate]:
    """Return the `candidates` that do not level down the worst group of `reference`."""
    minimum = reference.metrics.worst_group_accuracy
    return [c for c in candidates if c.metrics.worst_group_accuracy >= minimum]
