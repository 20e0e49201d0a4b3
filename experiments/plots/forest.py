"""The forest plot: each estimate as a dot on its interval, and each limit as a dashed line."""

import itertools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ..console import format_percent
from ..torchless import Array, metrics
from .rendering import (
    BLUE,
    GRAY,
    LINE_HEIGHT,
    SMALL_FONT_SIZE,
    create_blank_figure,
    create_captioned_figure,
    use_plot_style,
    wrap_label,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

LIMIT_COLOR = "#b85000"
BAND_MARGIN = 0.7  # Inches, for the titles above a row of panels and the ticks below it.
PANEL_WIDTH = 2.6  # Inches.
PHONE_WIDTH = 3.55  # Inches.


class ForestRow(NamedTuple):
    """A label and one estimate for each model. A row with no estimates is a heading."""

    label: str
    estimates: Sequence[metrics.Estimate] = ()
    is_small_sample: bool = False
    marker: str = "o"


class ForestPanel(NamedTuple):
    """The rows of one metric, and the value and label of each limit on it. All are fractions.

    A limit with no label is a reference line.
    """

    title: str
    rows: Sequence[ForestRow]
    limits: Sequence[tuple[float, str]] = ()


@use_plot_style(SMALL_FONT_SIZE)
def plot_forest_panel(panel: ForestPanel) -> Figure:
    """Plot one panel at the width of a phone, so that a page can stack several."""
    labels = [wrap_label(row.label, 14, max_lines=4) for row in panel.rows]
    row_heights = _compute_row_heights([panel], labels)
    size = (PHONE_WIDTH, BAND_MARGIN + LINE_HEIGHT * row_heights.sum())
    figure = create_blank_figure(panel.title, size)
    title = wrap_label(panel.title, 25, max_lines=2)
    figure.suptitle(title, x=0.01, ha="left", size="medium", weight="bold")
    axes = figure.subplots()
    axes.set_title(" ", y=1, pad=3)  # Reserves a limit's label, so that adjacent panels align.
    _draw_band([axes], [panel], labels, row_heights)
    return figure


@use_plot_style(SMALL_FONT_SIZE)
def plot_forest(sections: Sequence[Sequence[ForestPanel]], title: str, caption: str) -> Figure:
    """Plot a grid of panels.

    Args:
        sections: Lists of panels with the same row labels. Each list starts a new band, which is
            one row of the grid.
        title: The heading above the grid.
        caption: The legend below the grid.
    """
    max_columns = 4 if len(sections[0]) in (4, 7, 8) else 3
    bands: list[Sequence[ForestPanel]] = []
    for section in sections:
        bands += itertools.batched(section, max_columns, strict=False)
    labels = [[wrap_label(row.label, 28, max_lines=4) for row in band[0].rows] for band in bands]
    row_heights = list(map(_compute_row_heights, bands, labels, strict=True))
    band_heights = [LINE_HEIGHT * heights.sum() for heights in row_heights]
    column_count = max(map(len, bands))
    size = (1.5 + PANEL_WIDTH * column_count, sum(band_heights) + BAND_MARGIN * len(bands))
    figure = create_captioned_figure(title, caption, size)
    grid = figure.add_gridspec(len(bands), column_count, height_ratios=band_heights)
    for index, band in enumerate(bands):
        band_axes = [figure.add_subplot(grid[index, column]) for column in range(len(band))]
        _draw_band(band_axes, band, labels[index], row_heights[index])
        for axes, panel in zip(band_axes, band, strict=True):
            panel_title = wrap_label(panel.title, 24, max_lines=2)
            axes.set_title(panel_title, loc="left", size="medium", weight="bold", y=1, pad=15)
    return figure


def _compute_row_heights(panels: Sequence[ForestPanel], labels: Sequence[str]) -> Array:
    """Return each row's height in lines, which fits its label and its estimates in every panel."""
    label_lines = [label.count("\n") + 1 for label in labels]
    estimate_counts = [[len(row.estimates) for row in panel.rows] for panel in panels]
    return np.max([label_lines, *estimate_counts], axis=0) + 0.6


def _draw_band(
    band_axes: Sequence[Axes], panels: Sequence[ForestPanel], labels: Sequence[str], heights: Array
) -> None:
    """Draw `panels` side by side, with the row `labels` to the left of the first."""
    centers = heights.cumsum() - heights / 2
    for axes, panel in zip(band_axes, panels, strict=True):
        axes.set(ylim=(heights.sum(), 0), yticks=[], frame_on=False)
        axes.grid(False, axis="y")
        axes.locator_params(axis="x", nbins=5, steps=[1, 2, 5, 10])
        for row, center in zip(panel.rows, centers, strict=True):
            _draw_row(axes, row, center)
        for limit, label in panel.limits:
            color, line_style = (LIMIT_COLOR, "--") if label else (GRAY, "-")
            axes.axvline(100 * limit, color=color, linestyle=line_style, linewidth=1.2)
            transform = axes.get_xaxis_transform()
            style = {"color": LIMIT_COLOR, "ha": "center", "va": "bottom"}
            axes.text(100 * limit, 1, label, style, transform=transform)
    band_axes[0].set_yticks(centers, labels)
    band_axes[0].tick_params(axis="y", pad=6)
    for tick_label, row in zip(band_axes[0].get_yticklabels(), panels[0].rows, strict=True):
        tick_label.set_fontweight("normal" if row.estimates else "bold")


def _draw_row(axes: Axes, row: ForestRow, center: float) -> None:
    """Draw each model's estimate on its own line around `center`. The last model's is filled."""
    transform = axes.get_yaxis_transform()
    for index, estimate in enumerate(row.estimates):
        y = center + index - (len(row.estimates) - 1) / 2
        if math.isnan(estimate.value):
            axes.text(0.02, y, "undefined", color=GRAY, va="center", transform=transform)
            continue
        is_last = index == len(row.estimates) - 1
        color = BLUE if is_last else GRAY
        value, low, high = 100 * np.array(estimate)
        axes.plot([low, high], [y, y], color=color, linewidth=1.5)
        face_color = color if is_last else "white"
        axes.plot(value, y, row.marker, color=color, mfc=face_color, clip_on=False)
        label = format_percent(estimate.value) + ("*" if row.is_small_sample else "")
        axes.text(1.05, y, label, color=color, va="center", transform=transform)
