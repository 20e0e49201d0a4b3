"""The sentences on how `tadet debias` and `FairClassifier` selected their decision rule."""

from typing import Any, NamedTuple

from ..console import format_percent
from ..verdicts import BALANCED_ACCURACY, EQUALIZED_ODDS, WORST_GROUP_ACCURACY, Verdict
from .sentences import list_blocking_reasons, list_conflict_notes

IMPUTED_GROUPS_NOTE = (
    "Most rows have no group, so theirs was inferred from the rows that do. The frontier uses "
    "those inferred groups: it guides the selection, and is not evidence of fairness."
)


class SelectionCosts(NamedTuple):
    """The selected candidate and its alternatives, as the records of a frontier."""

    selected: dict[str, Any]
    max_balanced_accuracy: float
    has_feasible: bool  # Whether any candidate satisfies the budget by its margin.
    uninformative: dict[str, Any] | None  # The best feasible one, if all are near guessing.
    nearer: dict[str, Any] | None  # One with a smaller shortfall, if none is feasible.


def describe_frontier_rows(
    row_count: int, unit: str, has_imputed_groups: bool, splits: str = "training and validation"
) -> str:
    """Return the sentence on which rows the frontier was measured on."""
    qualifier = ", by groups that are mostly inferred" if has_imputed_groups else ""
    return f"Measured out of fold, on the {row_count:,} {splits} {unit}{qualifier}."


def list_out_of_fold_notes(verdict: Verdict) -> list[str]:
    """Return the reasons for which the out-of-fold `verdict` cannot be met."""
    reasons = []
    conflicts = []
    for evaluation, results in zip(verdict.evaluations, verdict.results, strict=True):
        for result in results:
            reasons += list_blocking_reasons(result)
        conflicts += list_conflict_notes(evaluation, results)
    return [f"Out of fold: {reason}" for reason in dict.fromkeys(reasons)] + conflicts


def list_cost_notes(costs: SelectionCosts, margin: float) -> list[str]:
    """Return what it would cost to satisfy the constraint by `margin` standard errors."""
    notes = []
    if costs.uninformative:
        notes.append(
            "Only near-useless candidates meet the constraint. The best of them has "
            f"{_describe_metrics(costs.uninformative)}, where a BA of "
            f"{format_percent(costs.max_balanced_accuracy)} is possible."
        )
    if costs.selected["shortfall"]:
        subject = "no candidate satisfies"
        if costs.has_feasible:
            subject = "the selected candidate does not satisfy"
        notes.append(
            f"Out of fold, {subject} the constraint by {margin:g} standard errors. "
            f"The selected one is {format_percent(costs.selected['shortfall'])} points short."
        )
    if costs.nearer:
        notes.append(
            f"A smaller shortfall has a cost: {costs.nearer['name']} has "
            f"{_describe_metrics(costs.nearer)}, and is still "
            f"{format_percent(costs.nearer['shortfall'])} short. "
            f"The selected one has {_describe_metrics(costs.selected)}."
        )
    return notes


def _describe_metrics(candidate: dict[str, Any]) -> str:
    """Return a noun phrase with the three main metrics of `candidate`."""
    return (
        f"an EO of {format_percent(candidate[EQUALIZED_ODDS])}, "
        f"a BA of {format_percent(candidate[BALANCED_ACCURACY])} and "
        f"a worst cell of {format_percent(candidate[WORST_GROUP_ACCURACY])}"
    )
