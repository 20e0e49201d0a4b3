"""The tables of the HTML report, in percent."""

from collections.abc import Sequence

import numpy as np

from .. import console, stats
from ..run_storage import Record
from ..verdicts import BALANCED_ACCURACY, EQUALIZED_ODDS, WORST_GROUP_ACCURACY, Evaluation
from . import candidates, sentences
from .context import ReportContext
from .rate_tables import build_rate_tables, format_estimate_cell
from .rates import ClassRates
from .tables import ReportTable, StackedCell

HEADINGS = {
    EQUALIZED_ODDS: "Gap (EO)",
    BALANCED_ACCURACY: "Balanced accuracy",
    WORST_GROUP_ACCURACY: "Lowest rate",
}


def build_metrics_table(evaluation: Evaluation, context: ReportContext) -> ReportTable:
    """Return each model's overall metrics, and each later model's change from the first."""
    rows = []
    for index, model in enumerate(evaluation.models.values()):
        label = StackedCell(context.model_labels[index], [context.sources[index].name])
        rows.append([label, *(format_estimate_cell(model.estimates[key]) for key in HEADINGS)])
        if index:
            changes = [evaluation.changes[index - 1][key] for key in HEADINGS]
            cells = [format_estimate_cell(c, "+", [stats.classify_change(c)]) for c in changes]
            rows.append([StackedCell("Change", ["from Before"]), *cells])
    count = len(context.verdict.evaluations)
    heading = sentences.label_balanced_accuracy(HEADINGS[BALANCED_ACCURACY], evaluation, count)
    headings = HEADINGS | {BALANCED_ACCURACY: heading}
    return ReportTable(["", *headings.values()], rows)


def build_model_rate_tables(class_rates: ClassRates, label: str, unit: str) -> list[ReportTable]:
    """Return the rates for one class of the model that has this `label`."""
    names = sentences.strip_bin_edges(class_rates.names)
    class_name = stats.format_class_name(names, class_rates.class_index)
    title = f"{sentences.format_model_title(label)}, for {sentences.quote(class_name)}."
    if stats.RATES["selection"] in class_rates.rates:
        ratio = console.format_percent(class_rates.compute_selection_ratio())
        title += f" The lowest selection rate over the highest, in percent: {ratio}."
    return build_rate_tables(class_rates, title, unit, max_rates=6)


def build_candidate_table(measured: Sequence[Record]) -> ReportTable:
    """Return the selected candidate and the Pareto front of the `measured` candidates."""
    pareto_front = candidates.find_pareto_front(measured)
    rows = []
    for candidate in candidates.sort_by_gap(measured):
        label = candidate["name"]
        if candidate["chosen"]:
            label = StackedCell(f"{label} (selected)", is_emphasized=True)
        if candidate["chosen"] or candidate in pareto_front:
            rows.append([label, *candidates.format_candidate_metrics(candidate)])
    constraint_names = candidates.get_constrained_metrics(measured[0])
    return ReportTable(["Candidate", *HEADINGS.values(), *constraint_names], rows)


def build_split_table(context: ReportContext) -> ReportTable:
    """Return the size of each cell in each split, and each split's total."""
    counts = np.array(list(context.split_counts.values()))  # (splits, classes, groups)
    names = sentences.strip_bin_edges(context.verdict.evaluations[0].names)
    rows: list[list[str | StackedCell]] = []
    for class_index, group_index in np.ndindex(counts.shape[1:]):
        label = stats.format_cell_name(names, class_index, group_index)
        rows.append([label, *(f"{count:,}" for count in counts[:, class_index, group_index])])
    totals = [f"{count:,}" for count in counts.sum(axis=(1, 2))]
    rows.append([StackedCell("All", is_emphasized=True), *totals])
    return ReportTable([name.capitalize() for name in [context.unit, *context.split_counts]], rows)
