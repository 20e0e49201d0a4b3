"""The rate tables of a page and of a LaTeX file, in percent."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

from .. import console, stats
from ..torchless import metrics
from ..verdicts import Evaluation
from .latex import LATEX_HEADER, escape_latex
from .rates import ClassRates, RateRow, RowKind, iterate_class_rates
from .sentences import format_interval, strip_bin_edges
from .tables import ReportTable, StackedCell

MAX_LATEX_RATES = 4  # More would not fit the text width of the article class.
MAX_LATEX_ROWS = 14  # A page cannot break within a tabular.


def build_rate_tables(
    class_rates: ClassRates, title: str, unit: str, max_rates: int
) -> list[ReportTable]:
    """Return the rows of `class_rates`, divided evenly into tables of at most `max_rates` rates."""
    header = [strip_bin_edges(class_rates.names).protected]
    header += [rate.title for rate in class_rates.rates]
    rows = []
    for row in class_rates.list_rows():
        cells = [_format_label(row, unit)]
        for estimate, is_small in zip(row.estimates, row.is_small_sample, strict=True):
            cells.append(format_estimate_cell(estimate, row.sign, ["too few"] if is_small else []))
        rows.append(cells)
    rate_count = len(class_rates.rates)
    width = math.ceil(rate_count / math.ceil(rate_count / max_rates))
    tables = []
    for start in range(1, len(header), width):
        block = [[row[0], *row[start : start + width]] for row in rows]
        tables.append(ReportTable([header[0], *header[start : start + width]], block, title))
    return tables


def describe_rate_tables(model: stats.ModelEvaluation) -> str:
    """Return the note that explains the tables of `model`."""
    weighted = "" if model.predictions.weight is None else " under the sample weights"
    return (
        f"Rates are in percent{weighted}, above their 95% intervals. A gap is the largest group's "
        f"rate minus the smallest. “Too few” means fewer than {stats.MIN_CELL_PEOPLE} "
        f"{stats.describe_sample_unit(model)}."
    )


def format_rates_as_latex(evaluations: Sequence[Evaluation]) -> str:
    """Return the tables of each evaluation, model and class. A page can break between them."""
    first = evaluations[0]
    blocks = [LATEX_HEADER + r"{\scriptsize\setlength{\tabcolsep}{5pt}\setlength{\parindent}{0pt}"]
    for model_title, class_rates in iterate_class_rates(evaluations):
        prefix = f"{model_title}: " if len(first.models) > 1 else ""
        title = prefix + stats.format_class_name(class_rates.names, class_rates.class_index)
        for table in build_rate_tables(class_rates, title, first.unit, MAX_LATEX_RATES):
            for rows in itertools.batched(table.rows, MAX_LATEX_ROWS, strict=False):
                blocks.append(replace(table, rows=rows).to_compact_latex() + r"\par\medskip")
    return "\n".join([*blocks, escape_latex(describe_rate_tables(first.last)) + "\\par}\n"])


def format_estimate_cell(
    estimate: metrics.Estimate, sign: str = "", notes: Sequence[str] = ()
) -> StackedCell:
    """Return a value above its interval and `notes`."""
    if math.isnan(estimate.value):
        return StackedCell("undefined")
    details = [format_interval(estimate, sign), *notes]
    return StackedCell(console.format_percent(estimate.value, sign), details, is_emphasized=True)


def _format_label(row: RateRow, unit: str) -> StackedCell:
    """Return the label of `row` above any counts, which are unweighted."""
    is_summary = row.kind in (RowKind.OVERALL, RowKind.GAP)
    if not row.counts:
        return StackedCell(row.label, is_emphasized=is_summary)
    size = f"{row.counts['rows']:,} {unit}"
    if row.counts["people"] != row.counts["rows"]:
        size += f" of {row.counts['people']:,} people"
    if "effective_people" in row.counts:
        size += f" (effective size {row.counts['effective_people']:,.0f})"
    return StackedCell(row.label, [f"{size}; {row.counts['positives']:,} in the class"], is_summary)
