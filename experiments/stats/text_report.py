"""The text report of `stats.report`, and the warnings that qualify a model's metrics.

This is the only module of `stats` that composes sentences. It is here because `report` is released
under this package's name.
"""

import math
from collections.abc import Mapping

import numpy as np

from ..console import format_percent, format_table, format_truncated_list, wrap_sentences
from ..torchless import metrics
from .bootstrap import classify_change
from .class_weights import compute_row_weights, get_weights
from .model_evaluation import ModelEvaluation
from .predictions import (
    align_predictions,
    format_cell_name,
    format_class_name,
    format_group_name,
    grouped,
    infer_names,
)
from .rates import MIN_CELL_PEOPLE, RATES

TRAINING_HINT = "Train for longer, or with --balance equal-cell."
DEFINITIONS = [
    "Recall is the proportion of correct predictions in a cell, which is one class in one group.",
    "EO is the mean gap in recall between groups (0 is fair); BA is the cells' mean recall.",
    "ΔBA is the gap in BA between groups.",
    "The intervals cover the sampling of test data, but not the variation between seeds.",
]


def describe_sample_unit(model: ModelEvaluation, unit: str = "people") -> str:
    """Return what the minimum cell size counts: `unit`, or with weights their effective number."""
    return unit if model.predictions.weight is None else f"effective {unit}"


def format_correct_counts(model: ModelEvaluation, cells: int | tuple[int, int]) -> str:
    """Return "45 of 60", for the correct rows of one class or of one (class, group) cell."""
    counts = f"{model.correct_counts[cells].sum():,} of {model.sizes[cells].sum():,}"
    return counts if model.predictions.weight is None else f"an unweighted {counts}"


# ---- Warnings ----
def list_cell_warnings(
    model: ModelEvaluation, unit: str = "images", names: metrics.Names | None = None
) -> list[str]:
    """Return warnings about empty or small cells, under `names` or else the model's own."""
    names = names or model.names
    empty_cells = []
    small_cells = []
    for k, g in np.ndindex(len(names.classes), len(names.groups)):
        if model.person_counts[k, g] == 0:
            empty_cells.append(format_cell_name(names, k, g))
        elif model.effective_counts[k, g] < MIN_CELL_PEOPLE:
            small_cells.append(format_cell_name(names, k, g))
    warnings = []
    if empty_cells:
        subject = "A cell is" if len(empty_cells) == 1 else f"{len(empty_cells)} cells are"
        cells = format_truncated_list(empty_cells)
        warnings.append(f"{subject} empty, so no metric covers: {cells}.")
    if math.isnan(metrics.compute_metrics(model.recall, model.sizes)["equalized_odds"]):
        warnings.append(
            "EO is undefined: it needs two classes, and each class in two groups or more."
        )
    if small_cells:
        subject = "A cell has" if len(small_cells) == 1 else f"{len(small_cells)} cells have"
        sample_unit = unit if model.predictions.person is None else "people"
        size = f"{MIN_CELL_PEOPLE} {describe_sample_unit(model, sample_unit)}"
        warnings.append(
            f"{subject} fewer than {size}: "
            f"{format_truncated_list(small_cells)}. Test on more {sample_unit}, or merge groups."
        )
    return warnings


def list_model_warnings(
    model: ModelEvaluation,
    title: str = "The model",
    hint: str = TRAINING_HINT,
    names: metrics.Names | None = None,
) -> list[str]:
    """Return a warning that ends in `hint`, if `model` has collapsed on a class."""
    names = names or model.names
    classes = []
    for k in model.collapsed_classes:
        classes.append(f"{format_class_name(names, k)} ({format_correct_counts(model, k)} correct)")
    if not classes:
        return []
    predicted_counts = model.confusion_counts.sum(axis=(0, 1))
    if np.count_nonzero(predicted_counts) == 1:
        warning = f"{title} always predicts one class, so its EO of 0 means nothing."
    else:
        listing = format_truncated_list(classes)
        warning = f"{title} almost never predicts {listing}. So a low EO says little."
    return [f"{warning} {hint}".strip()]


def list_warnings(
    model: ModelEvaluation, unit: str = "images", hint: str = TRAINING_HINT
) -> list[str]:
    """Return the warnings about `model`, and then those about its cells."""
    return list_model_warnings(model, hint=hint) + list_cell_warnings(model, unit)


def list_unknown_group_notes(model: ModelEvaluation, unit: str) -> list[str]:
    """Return a note on the rows of unknown group, if there are any."""
    p = model.predictions
    is_unknown = np.asarray(p.a) < 0
    if not is_unknown.any():
        return []
    weights = is_unknown * get_weights(p.weight)
    accuracy = format_percent(float(np.average(np.equal(p.y, p.prediction), weights=weights)))
    return [
        f"{model.names.protected} is unknown in {is_unknown.sum():,} of the {unit}, whose accuracy "
        f"is {accuracy}%. They count in BA, accuracy and Overall, and in no gap. "
        "For rates that depend on prevalence, such as PPV, the other rows are weighted by class."
    ]


def list_class_limit_notes(model: ModelEvaluation) -> list[str]:
    """Return a note if tables and figures omit some of the classes of `model`."""
    displayed_count = len(model.displayed_classes)
    class_count = len(model.names.classes)
    note = (
        f"Of the {class_count:,} classes, the {displayed_count} with the largest gaps in recall "
        "are shown. Every metric covers all classes, and --table lists them."
    )
    return [note] if displayed_count < class_count else []


# ---- The report ----
def format_estimates(estimates: Mapping[str, metrics.Estimate], sign: str = "") -> list[str]:
    """Return the fields of one row of the table of metrics."""
    return [estimates[name].format_percent(sign) for name in metrics.HEADINGS]


def format_recall_fields(
    models: list[ModelEvaluation], cell: tuple[int, int], count_columns: int
) -> list[str]:
    """Return the first `count_columns` sizes of `cell`, and each model's recall in it."""
    k, g = cell
    counts = [models[-1].sizes[k, g], models[-1].effective_counts[k, g]]
    marker = "*" if counts[1] < MIN_CELL_PEOPLE else " "
    sizes = [f"{count:,}{marker}" for count in counts[:count_columns]]
    recalls = [model.get_rates(RATES["recall"], k).estimate_groups()[g] for model in models]
    return [*sizes, *(recall.format_percent() for recall in recalls)]


def format_recall_table(models: Mapping[str, ModelEvaluation], unit: str, with_scores: bool) -> str:
    """Return a table with a row for each cell and a column for each model."""
    *_, last = models.values()
    names = last.names
    sample_unit = unit if last.predictions.person is None else "people"
    sample_unit = describe_sample_unit(last, sample_unit)
    units = list(dict.fromkeys([unit, sample_unit]))
    rows = [["Recall", *(f"{heading} " for heading in units), *models]]
    overall_models = [model.overall for model in models.values()]
    for k in last.displayed_classes:
        rows.append([format_class_name(names, k), *[""] * (len(units) + len(models))])
        for g in range(len(names.groups)):
            fields = format_recall_fields(list(models.values()), (k, g), len(units))
            rows.append([f"  {format_group_name(names, g)}", *fields])
        fields = format_recall_fields(overall_models, (k, 0), len(units))
        rows.append([f"  {last.overall.names.groups[0]}", *fields])
    scores = [model.predictions.score for model in models.values()]
    has_binary_scores = all(score is not None and np.ndim(score) == 1 for score in scores)
    if with_scores and has_binary_scores:
        rows.append(["Weighted AP", *[""] * len(units)])
        for model in models.values():
            p = grouped(model.predictions)
            weights = compute_row_weights(model.class_weights, p)
            precision = metrics.weighted_average_precision(p.y, np.asarray(p.score), p.a, weights)
            rows[-1].append(format_percent(precision))
    is_small = last.effective_counts < MIN_CELL_PEOPLE
    footnote = f"\n* Fewer than {MIN_CELL_PEOPLE} {sample_unit}." if is_small.any() else ""
    return format_table(rows) + footnote


def list_legend(models: Mapping[str, ModelEvaluation]) -> list[str]:
    """Return the sentences on the report's units and on each model's noise floor."""
    *_, last = models.values()
    floors = []
    for title, model in models.items():
        floor = format_percent(model.noise_floor)
        floors.append(f"{floor} ({title})" if len(models) > 1 else floor)
    clustering = "" if last.predictions.person is None else " by person"
    return [
        f"Metrics are in percent, with 95% intervals{clustering}.",
        f"The noise floor, an EO that a fair model can show by chance, is {', '.join(floors)}.",
    ]


def format_report(
    models: Mapping[str, ModelEvaluation],
    *,
    unit: str,
    definitions: bool,
    hint: str,
    with_scores: bool = True,
    ba_heading: str = "BA",
) -> str:
    """Return `report` for `models` that have the same rows. `with_scores` adds the weighted AP."""
    *earlier_titles, last_title = models
    last = models[last_title]
    headings = metrics.HEADINGS | {"balanced_accuracy": ba_heading}
    rows = [["", *headings.values()]]
    notes = []
    warnings = []
    for title, model in models.items():
        rows.append([title, *format_estimates(model.estimates)])
        warnings += list_model_warnings(model, title, hint)
        if model.sizes.any():
            k, g = model.worst_cell
            notes.append(
                f"Worst cell of {title}: {format_cell_name(model.names, k, g)}, with a recall of "
                f"{format_percent(model.recall[k, g])} ({format_correct_counts(model, (k, g))})."
            )
    for title in earlier_titles:
        changes = last.get_paired_bootstrap(models[title]).compute_changes()
        rows.append([f"change from {title}", *format_estimates(changes, "+")])
        if np.array_equal(models[title].predictions.prediction, last.predictions.prediction):
            notes.append(f"{last_title} and {title} agree on every row.")
        else:
            eo = classify_change(changes["equalized_odds"])
            ba = classify_change(changes["balanced_accuracy"])
            notes.append(f"Change from {title}: EO {eo}, BA {ba}.")
    notes += list_class_limit_notes(last) + list_unknown_group_notes(last, unit)
    notes += [f"Warning: {warning}" for warning in warnings + list_cell_warnings(last, unit)]
    legend = [*(DEFINITIONS if definitions else []), *list_legend(models)]
    tables = [format_table(rows), format_recall_table(models, unit, with_scores)]
    return "\n\n".join([*tables, wrap_sentences(legend), wrap_sentences(notes)])


def report(
    models: Mapping[str, metrics.Predictions],
    names: metrics.Names | None = None,
    unit: str = "images",
    definitions: bool = True,
    advice: str = TRAINING_HINT,
) -> str:
    """Return each model's metrics and recalls, and the last one's change from each other one.

    Args:
        models: Each model's name and predictions. Rows are paired by file name, or by position.
        names: The names to print for the classes and groups.
        unit: What a row is, in the plural.
        definitions: Whether to define the metrics.
        advice: The remedy to suggest for a model that almost never predicts a class.

    Raises:
        ValueError: If the models' rows cannot be paired.
    """
    names = names or infer_names(*models.values())
    *earlier_models, reference = models.values()
    for p in earlier_models:  # Any of them may identify the people.
        reference = align_predictions(reference, p)
    evaluations = {
        title: ModelEvaluation(align_predictions(p, reference), names)
        for title, p in models.items()
    }
    return format_report(evaluations, unit=unit, definitions=definitions, hint=advice)
