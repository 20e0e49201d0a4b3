"""The panels and the captions of a verdict's ROC, calibration and confusion plots."""

from collections.abc import Iterator

import numpy as np

from .. import stats
from ..console import format_percent
from ..output_files import PlotKind
from ..plots.group_plots import ConfusionPanel, Curve, CurvePanel, Panel
from ..stats import ModelEvaluation
from ..stats.curves import compute_calibration_curve, compute_roc_curve
from ..stats.score_rates import get_class_scores
from ..verdicts import Evaluation, Verdict
from .sentences import strip_bin_edges

MAX_CALIBRATION_BINS = 10
CURVE_RATES = {PlotKind.ROC: stats.RATES["auc"], PlotKind.CALIBRATION: stats.RATES["calibration"]}
AXIS_LABELS = {
    PlotKind.ROC: ("False positive rate (%)", "Sensitivity (%)"),
    PlotKind.CALIBRATION: ("Mean predicted probability (%)", "Observed frequency (%)"),
}
CAPTIONS = {
    PlotKind.ROC: "A marker is the operating point of the predictions. The diagonal is chance.",
    PlotKind.CALIBRATION: "A marker is a quantile bin. The diagonal is perfect calibration.",
    PlotKind.CONFUSION: "Percent of each true class, above the number of rows.",
}


def build_panels(
    kind: PlotKind, evaluation: Evaluation, model: ModelEvaluation, prefix: str = ""
) -> list[Panel]:
    """Return the panels of one `model` of `evaluation`, or none if it lacks the scores for `kind`.

    `prefix` begins each title.
    """
    if kind is PlotKind.CONFUSION:
        groups = [(model.overall, 0), *((model, g) for g in range(len(model.names.groups)))]
        return [_build_confusion_panel(*group, model, prefix) for group in groups]
    rate = CURVE_RATES[kind]
    names = strip_bin_edges(evaluation.names)
    panels: list[Panel] = []
    for k in evaluation.displayed_classes if model.has_scores_for(rate) else ():
        subject = (
            names.task if k == evaluation.positive_index else stats.format_class_name(names, k)
        )
        curves = [*_iterate_curves(kind, model.overall, k), *_iterate_curves(kind, model, k)]
        title = f"{prefix}{subject}, by {names.protected}"
        panels.append(CurvePanel(title, *AXIS_LABELS[kind], f"{rate.title} (%)", curves))
    return panels


def format_caption(kind: PlotKind, verdict: Verdict) -> str:
    """Return the explanation of the symbols in the panels of `kind`."""
    model = verdict.evaluations[0].last
    notes = [CAPTIONS[kind], *stats.list_class_limit_notes(model)]
    if any(e.last.effective_counts.min() < stats.MIN_CELL_PEOPLE for e in verdict.evaluations):
        notes.append(describe_small_samples(model))
    if model.predictions.weight is not None:
        notes.append("Percentages use the sample weights.")
    return " ".join(notes)


def describe_small_samples(model: ModelEvaluation) -> str:
    """Return the footnote for an asterisk."""
    unit = stats.describe_sample_unit(model)
    return f"* Fewer than {stats.MIN_CELL_PEOPLE} {unit}, too few to trust."


def _iterate_curves(kind: PlotKind, model: ModelEvaluation, k: int) -> Iterator[Curve]:
    """Yield each group's curve for the class `k` against the rest."""
    p = model.predictions
    rates = model.get_rates(CURVE_RATES[kind], k)
    scores = get_class_scores(p, k, model.scale, rates.rate.needs_probabilities)
    assert scores is not None
    weights = model.row_weights
    for index, group in enumerate(model.names.groups):
        rows = np.flatnonzero(p.a == index)
        arrays = (p.y[rows] == k, scores[rows], weights[rows])
        if kind is PlotKind.ROC:
            points = compute_roc_curve(*arrays)
            fpr, tpr = (model.get_rates(stats.RATES[name], k) for name in ("fpr", "recall"))
            marked_points = np.array([[fpr.observed[index], tpr.observed[index]]])
        else:
            bin_count = rates.effective_counts[index] // stats.MIN_CELL_PEOPLE
            bin_count = int(np.clip(bin_count, 1, MAX_CALIBRATION_BINS))
            points = marked_points = compute_calibration_curve(*arrays, bin_count)
        value = format_percent(rates.observed[index]) + ("*" if rates.is_small[index] else "")
        yield Curve(group, value, points, marked_points)


@np.errstate(invalid="ignore")
def _build_confusion_panel(
    source: ModelEvaluation, group_index: int, model: ModelEvaluation, prefix: str
) -> ConfusionPanel:
    """Return the matrix of one group of `source`, which is `model` or its overall evaluation."""
    names = strip_bin_edges(source.names)
    classes = model.displayed_classes
    labels = [names.classes[k] for k in classes]
    is_small = source.effective_counts[classes, group_index] < stats.MIN_CELL_PEOPLE
    true_labels = [label + "*" * int(small) for label, small in zip(labels, is_small, strict=True)]
    matrices = np.stack([source.confusion_counts, source.confusion_weights])[
        :, classes, group_index
    ]
    displayed = matrices[..., classes]
    if len(classes) < len(names.classes):
        labels.append("(other)")
        displayed = np.dstack([displayed, np.delete(matrices, classes, axis=-1).sum(axis=-1)])
    counts, weights = displayed
    group = stats.format_group_name(names, group_index) if source is model else names.groups[0]
    proportions = weights / weights.sum(axis=1, keepdims=True)
    title = f"{prefix}{names.task}, {group}"
    return ConfusionPanel(title, true_labels, labels, counts.astype(int), proportions)
