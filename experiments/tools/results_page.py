"""Rebuilding the marked tables and plots of a Markdown page from its commands' runs."""

import re
import statistics
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import tadet

from ..analysis.activation_maps import CellMaps, compute_cell_maps
from ..analysis.run_data import load_run_dataset
from ..compare import tables
from ..compare.plan import CONTROL_METHODS
from ..compare.results import MethodResult, SettingResult
from ..console import format_flag, format_percent, track_progress
from ..output_files import TRADE_OFF_PLOT, Output, check_outputs, write_output
from ..reports.page import load_report_context
from ..verdicts import (
    BALANCED_ACCURACY,
    EQUALIZED_ODDS,
    NAMED_CONSTRAINTS,
    RATE_CONSTRAINTS,
    WORST_GROUP_ACCURACY,
    Budget,
)

type TableRow = dict[str, str]  # The cells, by their headings.
TABLE_PATTERN = re.compile(r"^<!-- table: (.*) -->\n((?:\|.*\n)*)", re.MULTILINE)
PLOT_PATTERN = re.compile(r"^<!-- picture: (\S+) -->\n!\[.*\]\((.*)\)", re.MULTILINE)
HEADING_PATTERN = re.compile(r"^#+ (.*)", re.MULTILINE)
SHELL_BLOCK_PATTERN = re.compile(r"^```sh\n(.*?)^```", re.MULTILINE | re.DOTALL)
WEIGHT_SYMBOLS = {"alpha": "α", "beta": "β"}
TEXT_COLUMNS = (*tables.TEXT_COLUMNS, "Setting", "Of", "Budget", "Verdict")
MAP_STATISTICS = {
    "Distance": CellMaps.compute_distance,
    "Spread": CellMaps.compute_spread,
    "Relative": CellMaps.compute_relative_distance,
}


@dataclass
class CommandOutputs:
    """The results of one shell block. A comparison writes its plots to `report_directory`."""

    report_directory: Path
    settings: list[SettingResult] = field(default_factory=list)
    debias_directories: list[Path] = field(default_factory=list)

    def list_methods(self) -> list[tuple[TableRow, MethodResult]]:
        """Return each compared method, after the cells that identify it."""
        methods = []
        for setting in self.settings:
            for method in setting.methods:
                runs = method.runs
                suffix = f" ({runs.diverged_count} diverged)" if runs.diverged_count else ""
                weights = [f"{WEIGHT_SYMBOLS[name]} = {x:g}" for name, x in runs.weights.items()]
                cells = {
                    "Setting": f"{setting.names.task} / {setting.names.protected}",
                    "Method": f"`{method.label}`{suffix}",
                    "Weights": ", ".join(weights),
                }
                methods.append((cells, method))
        return methods


# ---- Layouts ----
def _format_means(method: MethodResult, metrics: Sequence[str]) -> TableRow:
    """Return the cells of the test `metrics`."""
    return {tables.METRIC_HEADINGS[key]: tables.format_mean(method.runs, key) for key in metrics}


def _format_changes(method: MethodResult) -> TableRow:
    """Return the cells of the changes from the control."""
    headings = tables.CHANGE_HEADINGS
    return {headings[metric]: tables.format_change(method, metric) for metric in headings}


def _build_change_rows(outputs: CommandOutputs) -> list[TableRow]:
    """Return the weights, EO, ΔBA and BA of every method, and their changes."""
    return [
        cells | _format_means(method, list(tables.CHANGE_HEADINGS)) | _format_changes(method)
        for cells, method in outputs.list_methods()
    ]


def _build_metric_rows(outputs: CommandOutputs) -> list[TableRow]:
    """Return the paper's four metrics of every method, and its changes."""
    return [
        cells | _format_means(method, list(tadet.metrics.HEADINGS)) | _format_changes(method)
        for cells, method in outputs.list_methods()
    ]


def _build_effect_rows(outputs: CommandOutputs) -> list[TableRow]:
    """Return the mean EO and BA of each method that is not a control, and its changes."""
    rows = []
    for cells, method in outputs.list_methods():
        records = method.runs.records
        if method.control_runs and not any(run.method in CONTROL_METHODS for run in records):
            means = map(method.runs.get_mean, (EQUALIZED_ODDS, BALANCED_ACCURACY))
            cells["EO / BA"] = " / ".join(map(format_percent, means))
            rows.append(cells | _format_changes(method))
    return rows


def _build_worst_group_rows(outputs: CommandOutputs) -> list[TableRow]:
    """Return the change rows with worst-group accuracy, for methods at their default weights."""
    metrics = [*tables.CHANGE_HEADINGS, WORST_GROUP_ACCURACY]
    return [
        cells | {"Weights": ""} | _format_means(method, metrics) | _format_changes(method)
        for cells, method in outputs.list_methods()
    ]


def _build_query_rows(outputs: CommandOutputs) -> list[TableRow]:
    """Return the distances between the groups' queries and between their keys, over the seeds."""
    rows = []
    for cells, method in track_progress(outputs.list_methods(), "Measuring activations"):
        maps_by_seed = []
        for run in method.runs.records:
            model = tadet.load(run.directory)
            maps_by_seed.append(compute_cell_maps(model, load_run_dataset(run, model).test))
        for kind in ("Query", "Key"):
            row = cells | {"Weights": "", "Of": kind.lower()}
            for heading, compute in MAP_STATISTICS.items():
                values = [compute(maps[kind]).mean().item() for maps in maps_by_seed]
                suffix = f" ± {statistics.stdev(values):.2f}" if len(values) > 1 else ""
                row[heading] = f"{statistics.mean(values):.2f}{suffix}"
            rows.append(row)
    return rows


def _format_budget_flags(budget: Budget) -> str:
    """Return the flags that specify the constraints of `budget`."""
    flags = []
    for name in NAMED_CONSTRAINTS:
        if (limit := getattr(budget, name)) is not None:
            flags.append(f"{format_flag(name)} {100 * limit:g}")
    for name in RATE_CONSTRAINTS:
        limits = getattr(budget, name) or {}
        flags += [f"{format_flag(name)} {rate}={100 * limit:g}" for rate, limit in limits.items()]
    return " ".join(flags)


def _build_debias_rows(outputs: CommandOutputs) -> list[TableRow]:
    """Return the unconstrained and the selected model of each `tadet debias`, by attribute."""
    metrics = (EQUALIZED_ODDS, BALANCED_ACCURACY, WORST_GROUP_ACCURACY)
    rows = []
    for directory in outputs.debias_directories:
        verdict = load_report_context([directory]).verdict
        budget_flags = _format_budget_flags(verdict.budget)
        for evaluation, results in zip(verdict.evaluations, verdict.results, strict=True):
            row = {"Setting": f"`{evaluation.names.task}` / `{evaluation.names.protected}`"}
            row["Constraint"] = f"`{budget_flags}`" if budget_flags else "none"
            models = {"Unconstrained": evaluation.first, "Selected": evaluation.last}
            for heading, model in models.items():
                values = [model.estimates[metric].value for metric in metrics]
                row[heading] = " / ".join(map(format_percent, values))
            row["Its EO"] = evaluation.last.estimates[EQUALIZED_ODDS].format_percent()
            row["Verdict"] = "; ".join(result.outcome for result in results)
            rows.append(row)
    return rows


# The keys are the names in a page's markers.
LAYOUTS = {
    "changes": _build_change_rows,
    "metrics": _build_metric_rows,
    "effects": _build_effect_rows,
    "worst": _build_worst_group_rows,
    "queries": _build_query_rows,
    "debiased": _build_debias_rows,
}


# ---- The page ----
def rebuild_page(
    page: Path, sections: Sequence[str], run_line: Callable[[str, CommandOutputs], None]
) -> None:
    """Replace each marked table and plot with the results of the last shell block above it.

    Args:
        page: The Markdown file, which is rewritten.
        sections: The headings under which to rebuild. If empty, the entire page is rebuilt.
        run_line: Runs one command, and adds its results to the outputs.

    Raises:
        ValueError: If a heading, a layout or a shell block is missing, or a command is invalid.
    """
    text = page.read_text("utf-8")
    _validate_page(page, text, sections)
    table_markers = _find_markers(TABLE_PATTERN, text, sections)
    plot_markers = _find_markers(PLOT_PATTERN, text, sections)
    plot_paths = [page.parent / marker[2] for marker in plot_markers]
    check_outputs([Output("A picture marker", path, TRADE_OFF_PLOT) for path in plot_paths], [page])
    outputs_by_block: dict[str, CommandOutputs] = {}

    def run_preceding_block(marker: re.Match[str]) -> CommandOutputs:
        blocks = SHELL_BLOCK_PATTERN.findall(marker.string[: marker.start()])
        if not blocks:
            raise ValueError(f"{page} has a marker with no ```sh block above it.")
        if blocks[-1] not in outputs_by_block:
            outputs = CommandOutputs(Path(temporary_directory, str(len(outputs_by_block))))
            for line in blocks[-1].replace("\\\n", " ").splitlines():
                run_line(line, outputs)
            outputs_by_block[blocks[-1]] = outputs
        return outputs_by_block[blocks[-1]]

    with tempfile.TemporaryDirectory() as temporary_directory:
        for marker in reversed(table_markers):  # In reverse, the remaining offsets stay valid.
            layout, old_table = marker.groups()
            table = _format_table(LAYOUTS[layout](run_preceding_block(marker)), old_table)
            text = text[: marker.start(2)] + table + text[marker.end(2) :]
            write_output(page, text)  # A table can take hours, so each is saved immediately.
        for marker, path in zip(plot_markers, plot_paths, strict=True):
            source_path = run_preceding_block(marker).report_directory / f"{marker[1]}.png"
            write_output(path, source_path.read_bytes())


def _validate_page(page: Path, text: str, sections: Sequence[str]) -> None:
    """Raise if `text` lacks one of `sections`, or names an unknown layout."""
    for section in sections:
        if section not in HEADING_PATTERN.findall(text):
            raise ValueError(f"{page} has no heading {section}.")
    for layout, _ in TABLE_PATTERN.findall(text):
        if layout not in LAYOUTS:
            raise ValueError(f"There is no layout {layout}. Use one of {', '.join(LAYOUTS)}.")


def _find_markers(
    pattern: re.Pattern[str], text: str, sections: Sequence[str]
) -> list[re.Match[str]]:
    """Return the matches whose nearest heading is in `sections`, or all if that is empty."""
    markers = []
    for marker in pattern.finditer(text):
        headings = HEADING_PATTERN.findall(text[: marker.start()])
        if not sections or (headings and headings[-1] in sections):
            markers.append(marker)
    return markers


def _format_table(rows: list[TableRow], old_table: str) -> str:
    """Return Markdown with the paper's column of `old_table`, and without any blank column."""
    last_column = [line.split("|")[-2].strip() for line in old_table.splitlines()]
    if last_column and last_column[0].startswith("Paper"):
        heading, _, *cells = last_column
        if len(cells) != len(rows):
            raise ValueError(f"{heading} has {len(cells)} cells, but the table {len(rows)} rows.")
        rows = [row | {heading: cell} for row, cell in zip(rows, cells, strict=True)]
    headings = [heading for heading in rows[0] if any(row[heading] for row in rows)]
    if len({row["Setting"] for row in rows}) == 1:
        headings.remove("Setting")

    # `ReportTable` would escape the cells' code spans.
    lines = [headings, ["---" if heading in TEXT_COLUMNS else "---:" for heading in headings]]
    previous_setting = None
    for row in rows:
        overrides: TableRow = {"Setting": ""} if row["Setting"] == previous_setting else {}
        lines.append([(row | overrides)[heading] for heading in headings])
        previous_setting = row["Setting"]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)
