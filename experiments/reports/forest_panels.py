"""The panels and the caption of a verdict's forest plot."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

from .. import stats
from ..plots.forest import ForestPanel, ForestRow
from ..torchless import metrics
from ..verdicts import Constraint, ConstraintType, Evaluation, Verdict
from .group_panels import describe_small_samples
from .rates import ClassRates, RowKind
from .sentences import quote, strip_bin_edges
from .text import MAIN_RATES

TITLE_PREFIXES = {
    ConstraintType.GROUP_GAP: "Gap in ",
    ConstraintType.POOLED_MINIMUM: "Pooled ",
    ConstraintType.MAX_INCREASE: "Change in ",
    ConstraintType.MAX_DECREASE: "Change in ",
}
GROUP_LIMIT_TYPES = (ConstraintType.GROUP_MINIMUM, ConstraintType.GROUP_MAXIMUM)
type Sections = list[list[ForestPanel]]  # The panels of one list have the same row labels.


class PanelKey(NamedTuple):
    """The rate and the class of a panel, with its title and its limits."""

    rate: stats.Rate
    class_index: int
    title: str
    limits: tuple[tuple[float, str], ...]


def build_sections(verdict: Verdict, max_rates: int | None = None) -> Sections:
    """Return the panels of the groups' rates, of any differences, and of the other constraints.

    Args:
        verdict: The evaluations and the constraints.
        max_rates: How many rates of a positive class to show, besides the constrained ones; None
            for all. Without a positive class, the recall of each class is shown.
    """
    evaluations_by_keys = defaultdict(list)  # Tasks may differ in their classes and their scores.
    for evaluation in verdict.evaluations:
        evaluations_by_keys[_list_panel_keys(evaluation, verdict, max_rates)].append(evaluation)
    sections = []
    for keys, evaluations in evaluations_by_keys.items():
        rate_panels = []
        difference_panels = []
        for key in keys:
            rows = _list_rows(evaluations, key, (RowKind.GROUP, RowKind.OVERALL))
            rate_panels.append(ForestPanel(key.title, rows, key.limits))
            if rows := _list_rows(evaluations, key, (RowKind.DIFFERENCE,)):
                difference_panels.append(ForestPanel(f"Difference in {key.title}", rows, [(0, "")]))
        sections += [rate_panels, difference_panels]
    return [*sections, _build_constraint_panels(verdict)]


def format_heading(evaluation: Evaluation) -> str:
    """Return "sex", or with several tasks "Edema by sex"."""
    names = strip_bin_edges(evaluation.names)
    return f"{names.task} by {names.protected}" if evaluation.is_multitask else names.protected


def _format_limit(constraint: Constraint) -> tuple[float, str]:
    """Return the value and the label of the line of `constraint`."""
    bound = "at most" if constraint.type.is_upper_bound else "at least"
    return constraint.limit, f"{bound} {100 * constraint.limit:g}"


def _build_constraint_panels(verdict: Verdict) -> list[ForestPanel]:
    """Return a panel for each constraint, except the group limits, which rate panels show."""
    panels = []
    for results in zip(*verdict.results, strict=True):
        constraint = results[0].constraint
        if constraint.type in GROUP_LIMIT_TYPES:
            continue
        title = constraint.rate.title if constraint.rate else metrics.HEADINGS[constraint.metric]
        if constraint.class_name:
            title += f": {constraint.class_name}"
        rows = []
        for evaluation, result in zip(verdict.evaluations, results, strict=True):
            label = ("" if evaluation.is_multitask else "by ") + format_heading(evaluation)
            rows.append(ForestRow(label, [result.estimate], result.has_small_cells))
        title = TITLE_PREFIXES.get(constraint.type, "") + title
        panels.append(ForestPanel(title, rows, [_format_limit(constraint)]))
    return panels


def format_caption(verdict: Verdict, sections: Sections) -> str:
    """Return the explanation of the symbols that `sections` use."""
    model = verdict.evaluations[0].last
    caption = "Percent, with 95% intervals."
    *earlier, last = map(quote, verdict.evaluations[0].models)
    if earlier:
        caption += f" Hollow dots are the model {', '.join(earlier)}, and filled ones {last}."
    if verdict.budget.constraints:
        caption += " A dashed line is a limit."
    if any(row.is_small_sample for panels in sections for panel in panels for row in panel.rows):
        caption += f" {describe_small_samples(model)}"
    return " ".join([caption, *stats.list_class_limit_notes(model)])


def _list_panel_keys(
    evaluation: Evaluation, verdict: Verdict, max_rates: int | None
) -> tuple[PanelKey, ...]:
    """Return the default rates of `evaluation`, and then the constrained ones."""
    classes = evaluation.names.classes
    rates = [rate for rate in evaluation.last.list_rates() if not rate.complement]
    if evaluation.positive_index is None:
        rates = [stats.RATES["recall"]]
    elif evaluation.is_multitask:
        rates = [rate for rate in rates if rate.name in MAIN_RATES]
    limits: dict[tuple[stats.Rate, int], list[tuple[float, str]]] = {
        (rate, index): [] for rate in rates[:max_rates] for index in evaluation.displayed_classes
    }
    for constraint in verdict.budget.constraints:
        if constraint.rate:
            lines = limits.setdefault((constraint.rate, constraint.find_class_index(classes)), [])
            if constraint.type in GROUP_LIMIT_TYPES:
                lines.append(_format_limit(constraint))
    keys = []
    for (rate, index), lines in limits.items():
        suffix = "" if index == evaluation.positive_index else f": {classes[index]}"
        keys.append(PanelKey(rate, index, rate.title + suffix, tuple(lines)))
    return tuple(keys)


def _list_rows(
    evaluations: Sequence[Evaluation], key: PanelKey, kinds: Collection[RowKind]
) -> list[ForestRow]:
    """Return the rate table's rows of `kinds`, below a heading for each evaluation that has any."""
    rows = []
    for evaluation in evaluations:
        models = [model for model in evaluation.models.values() if model.has_scores_for(key.rate)]
        tables = [ClassRates(model, key.class_index, [key.rate]).list_rows() for model in models]
        heading = format_heading(evaluation)
        if RowKind.DIFFERENCE in kinds:
            if evaluation.last.reference_index is None:
                continue
            heading += f", minus {evaluation.names.groups[evaluation.last.reference_index]}"
        rows.append(ForestRow(heading))
        for *earlier, row in zip(*tables, strict=True):
            if row.kind in kinds:
                estimates = [model_row.estimates[0] for model_row in [*earlier, row]]
                marker = "D" if row.kind is RowKind.OVERALL else "o"
                rows.append(ForestRow(row.group or "", estimates, row.is_small_sample[0], marker))
    return rows
