"""A verdict and its metrics as text for a terminal."""

from collections.abc import Sequence

import numpy as np

from .. import stats
from ..console import format_percent, format_table, wrap_sentences
from ..verdicts import Budget, Evaluation, Verdict
from .rates import ClassRates, RowKind
from .sentences import label_balanced_accuracy, list_verdict_sentences

RATES_PER_TABLE = 4  # More would not fit the width of a terminal.
MAIN_RATES = ("recall", "specificity", "precision", "auc")  # For a table of several tasks.


def format_verdict(verdict: Verdict) -> str:
    """Return the headline, and the result of each constraint."""
    return wrap_sentences(list_verdict_sentences(verdict))


def format_metrics(
    evaluation: Evaluation,
    definitions: bool = False,
    with_scores: bool = True,
    attribute_count: int = 1,
) -> str:
    """Return `stats.report` for `evaluation`. Without `with_scores`, omit the weighted AP."""
    return stats.format_report(
        evaluation.models,
        unit=evaluation.unit,
        definitions=definitions,
        hint="",
        with_scores=with_scores,
        ba_heading=label_balanced_accuracy("BA", evaluation, attribute_count),
    )


def format_rate_table(sections: Sequence[ClassRates]) -> str:
    """Return a table of the `sections`, which have the same rates, in blocks of a few columns."""
    rows = []
    is_any_small = False
    for section in sections:
        class_name = stats.format_class_name(section.names, section.class_index)
        rows.append([class_name, *(f"{rate.title} " for rate in section.rates)])
        for row in section.list_rows():
            prefix = f"{section.names.protected}: " if row.kind is RowKind.GROUP else ""
            pairs = zip(row.estimates, row.is_small_sample, strict=True)
            fields = [e.format_percent(row.sign) + ("*" if small else " ") for e, small in pairs]
            rows.append([f"  {prefix}{row.label}", *fields])
            is_any_small |= any(row.is_small_sample)
    starts = range(1, len(rows[0]), RATES_PER_TABLE)
    blocks = [format_table([[r[0], *r[i : i + RATES_PER_TABLE]] for r in rows]) for i in starts]
    unit = stats.describe_sample_unit(sections[0].model)
    footnote = f"\n* Fewer than {stats.MIN_CELL_PEOPLE} {unit}." if is_any_small else ""
    return "\n\n".join(blocks) + footnote


def format_score_metrics(model: stats.ModelEvaluation) -> str:
    """Return each group's AUC and calibration error over all classes, and the overall ones."""
    rows = [["", "AUC", "Calibration error"]]
    labels = [stats.format_group_name(model.names, g) for g in range(len(model.names.groups))]
    for part, part_labels in [(model, labels), (model.overall, model.overall.names.groups)]:
        for g, label in enumerate(part_labels):
            values = [part.summary["auc"][g], part.summary["calibration_error"][g]]
            rows.append([label, *map(format_percent, values)])
    return format_table(rows)


def list_tabulated_classes(evaluation: Evaluation, budget: Budget) -> list[int]:
    """Return the classes in `budget` and the positive class. With a reference, default to all."""
    indices = [c.find_class_index(evaluation.names.classes) for c in budget.constraints if c.rate]
    has_reference = evaluation.reference_index is not None and not indices
    if evaluation.positive_index is not None or has_reference:
        indices += evaluation.displayed_classes
    return list(dict.fromkeys(indices))


def format_rate_tables(evaluation: Evaluation, budget: Budget) -> list[str]:
    """Return the last model's rates, or with no class to show, the metrics of any scores."""
    model = evaluation.last
    indices = list_tabulated_classes(evaluation, budget)
    if not indices and model.predictions.score is not None:
        return [format_score_metrics(model)]
    return [format_rate_table([ClassRates(model, k)]) for k in indices]


def format_task_table(verdict: Verdict) -> str:
    """Return one table of the main and the constrained rates, for every task and attribute."""
    names = [*MAIN_RATES, *(c.metric for c in verdict.budget.constraints if c.rate)]
    rates = [stats.RATES[name] for name in dict.fromkeys(names)]
    rates = [r for r in rates if any(e.last.has_scores_for(r) for e in verdict.evaluations)]
    sections = []
    for evaluation in verdict.evaluations:
        indices = list_tabulated_classes(evaluation, verdict.budget) or evaluation.displayed_classes
        sections += [ClassRates(evaluation.last, k, rates) for k in indices]
    return format_rate_table(sections)


def measure_amplification(model: stats.ModelEvaluation) -> dict[str, float]:
    """Return the values of the leakage table. Leakage itself needs two classes."""
    values = {}
    if len(model.names.classes) == 2:
        p = stats.grouped(model.predictions)
        weights = model.row_weights[model.predictions.a >= 0]
        values = stats.compute_leakage(p.y, p.prediction, p.a, p.score, weights)._asdict()
    p = model.predictions
    counts = stats.count_amplification(p.y, p.prediction, p.a, names=model.names, weights=p.weight)
    return values | {"count_amplification": counts}


def format_leakage(evaluation: Evaluation) -> str:
    """Return each model's amplification of counts and, with two classes, its leakage."""
    is_binary = len(evaluation.names.classes) == 2
    headings = ["Dataset leakage", "Model leakage", "Amplification"] if is_binary else []
    rows = [["", *headings, "Amplification of counts"]]
    for title, model in evaluation.models.items():
        values = measure_amplification(model).items()
        fields = [format_percent(v, "+" if "amplification" in key else "") for key, v in values]
        rows.append([title, *fields])
    notes = []
    if is_binary:
        group_count = max(2, int(np.count_nonzero(evaluation.last.sizes.any(axis=0))))
        notes.append(
            "Leakage is the accuracy of predicting the group from the label, or from the model. "
            f"Chance is {100 / group_count:.0f}."
        )
    notes.append("Counts are amplified when a class's predictions overrepresent its main groups.")
    return f"{format_table(rows)}\n\n{wrap_sentences(notes)}"
