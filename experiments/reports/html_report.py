"""The HTML report: the values that templates/report.html.j2 lays out."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from .. import console
from ..output_files import PlotKind
from ..plots.forest import plot_forest_panel
from ..plots.frontier import FrontierPoint, plot_frontier
from ..plots.group_plots import plot_panels
from ..plots.rendering import render_figure
from ..run_storage import Record
from ..torchless import metrics, read_version
from ..verdicts import BALANCED_ACCURACY, EQUALIZED_ODDS, Evaluation, Verdict
from . import candidates, forest_panels, html_tables, rates, sentences
from .context import ReportContext
from .group_panels import CURVE_RATES, build_panels, format_caption
from .rate_tables import describe_rate_tables
from .redaction import redact_warning
from .tables import ReportTable
from .templating import render_template


class AttributeSection(NamedTuple):
    """What the page shows for one task and one protected attribute."""

    heading: str
    evaluation: Evaluation
    metrics_table: ReportTable
    rate_tables: list[ReportTable]
    frontier_svg: str


def render_report(context: ReportContext) -> str:
    """Return the report as one HTML page, with no script and no external resource."""
    evaluations = context.verdict.evaluations
    names = [sentences.strip_bin_edges(evaluation.names) for evaluation in evaluations]
    sections = []
    for index, evaluation in enumerate(evaluations):
        if evaluation.has_groups:
            sections.append(_build_attribute_section(context, index))
    forest_svgs, forest_caption = _render_forest(context.verdict) if sections else ([], "")
    tasks = dict.fromkeys(name.task for name in names)
    attributes = dict.fromkeys(sentences.quote(name.protected) for name in names)
    reported_rates = [rate for section in sections for rate in section.evaluation.last.list_rates()]
    measured = candidates.filter_measured(
        context.frontier["candidates"] if context.frontier else []
    )
    return render_template(
        "reports/templates/report.html.j2",
        context=context,
        sentences=sentences,
        tasks=list(tasks),
        protected=" and ".join(attributes),
        sections=sections,
        forest_svgs=forest_svgs,
        forest_caption=forest_caption,
        rates=list(dict.fromkeys(reported_rates)),
        rates_note=describe_rate_tables(evaluations[0].last),
        curve_plots={kind: _render_curves(kind, context, sections) for kind in CURVE_RATES},
        candidate_count=len(measured),
        candidate_svg=_render_candidates(measured, context.verdict) if measured else "",
        candidate_table=html_tables.build_candidate_table(measured) if measured else None,
        warnings=_list_warnings(context),
        split_table=html_tables.build_split_table(context) if context.split_counts else None,
        version=read_version(),
    )


def _build_attribute_section(context: ReportContext, index: int) -> AttributeSection:
    """Return the tables and the frontier plot of the evaluation at `index`."""
    evaluation = context.verdict.evaluations[index]
    rate_tables = []
    points: list[FrontierPoint] = []
    for label, model in zip(context.model_labels, evaluation.models.values(), strict=True):
        for class_index in evaluation.displayed_classes:
            class_rates = rates.ClassRates(model, class_index)
            rate_tables += html_tables.build_model_rate_tables(class_rates, label, context.unit)
        gap, accuracy = model.estimates[EQUALIZED_ODDS], model.estimates[BALANCED_ACCURACY]
        points.append(FrontierPoint(gap, accuracy, is_filled=bool(points), label=label))

    frontier_svg = ""
    # The plot of a debias run's candidates already contains its two models.
    min_model_count = 3 if context.frontier else 2
    if len(points) >= min_model_count and not math.isnan(points[-1].gap.value):
        figure = plot_frontier(points)
        frontier_svg = render_figure(figure, PlotKind.FRONTIER, "svg", f"models-{index}").decode()
    names = sentences.strip_bin_edges(evaluation.names)
    prefix = f"{sentences.quote(names.task)} by" if evaluation.is_multitask else "By"
    heading = f"{prefix} {sentences.quote(names.protected)}"
    metrics_table = html_tables.build_metrics_table(evaluation, context)
    return AttributeSection(heading, evaluation, metrics_table, rate_tables, frontier_svg)


def _render_forest(verdict: Verdict) -> tuple[list[str], str]:
    """Return one SVG for each panel, so that a phone can stack them, and their caption."""
    sections = forest_panels.build_sections(verdict, max_rates=2)
    panels = [panel for section in sections for panel in section]
    svgs = _render_panels(PlotKind.FOREST, panels, plot_forest_panel)
    return svgs, forest_panels.format_caption(verdict, sections)


def _render_curves(
    kind: PlotKind, context: ReportContext, sections: Sequence[AttributeSection]
) -> tuple[list[str], str]:
    """Return an SVG for each of the last model's panels of `kind`, and their caption."""
    prefix = f"{context.model_labels[-1]}: " if len(context.sources) > 1 else ""
    panels = []
    for section in sections:
        panels += build_panels(kind, section.evaluation, section.evaluation.last, prefix)
    svgs = _render_panels(kind, panels, lambda panel: plot_panels([panel]))
    return svgs, format_caption(kind, context.verdict)


def _render_panels[T](kind: PlotKind, panels: Sequence[T], plot: Callable[[T], Any]) -> list[str]:
    """Return the SVG of each of the `panels`, whose figure `plot` returns."""
    svgs = []
    for index, panel in enumerate(console.track_progress(panels, "Plotting", unit="panel")):
        svgs.append(render_figure(plot(panel), kind, "svg", f"{kind}-{index}").decode())
    return svgs


def _render_candidates(measured: list[Record], verdict: Verdict) -> str:
    """Return the SVG of the `measured` candidates, which have no intervals."""
    points = []
    for candidate in measured:
        gap = metrics.Estimate(*[candidate[EQUALIZED_ODDS]] * 3)
        accuracy = metrics.Estimate(*[candidate[BALANCED_ACCURACY]] * 3)
        points.append(FrontierPoint(gap, accuracy, is_filled=candidate["chosen"]))
    figure = plot_frontier(points, verdict.budget.max_eo)
    return render_figure(figure, PlotKind.FRONTIER, "svg", "candidates").decode()


def _list_warnings(context: ReportContext) -> list[str]:
    """Return the distinct warnings on the models, the cells, the selection and the data."""
    labels = context.model_labels
    warnings = []
    for evaluation in context.verdict.evaluations:
        warnings += sentences.list_evaluation_warnings(evaluation, labels, context.training_hint)
    for label, source in zip(labels, context.sources, strict=True):
        if source.divergence:
            warnings.append(f"{sentences.format_model_title(label)}: {source.divergence}")
    if context.frontier:
        warnings += context.frontier["notes"]
    warnings += map(redact_warning, context.warnings)
    return list(dict.fromkeys(warnings))
