"""Panels that compare groups: ROC curves, calibration curves and confusion matrices."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ..console import format_percent
from ..torchless import Array
from .rendering import (
    GRAY,
    INK,
    LINE_HEIGHT,
    SERIES_COLORS,
    SMALL_FONT_SIZE,
    create_captioned_figure,
    get_series_style,
    use_plot_style,
    wrap_label,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

MAX_FIGURE_WIDTH = 16  # Inches.
CURVE_WIDTH = 4  # Inches.
LINE_STYLES = ("-", "--", "-.")


class Curve(NamedTuple):
    """A group's `points` (n, 2) and `marked_points` (m, 2), in fractions."""

    label: str
    value: str  # It precedes the label in the legend.
    points: Array
    marked_points: Array


class CurvePanel(NamedTuple):
    """The curve of all rows, followed by that of each group."""

    title: str
    x_label: str
    y_label: str
    legend_title: str
    curves: Sequence[Curve]

    @property
    def labels(self) -> list[str]:
        """The entries of the legend."""
        return [wrap_label(f"{curve.value}  {curve.label}", 38) for curve in self.curves]

    @property
    def size(self) -> tuple[float, float]:
        """The width and the height in inches, at which the axes are about square."""
        line_count = sum(label.count("\n") + 1.1 for label in self.labels)
        return CURVE_WIDTH, CURVE_WIDTH + 0.3 + LINE_HEIGHT * line_count

    def draw(self, axes: Axes) -> None:
        """Draw the curves in percent, above their legend."""
        axes.axline((0, 0), slope=1, color=GRAY, linestyle=":", linewidth=0.8)
        handles = []
        for index, curve in enumerate(self.curves):
            style = get_series_style(index)
            style["linestyle"] = LINE_STYLES[index // len(SERIES_COLORS) % len(LINE_STYLES)]
            style |= {"linewidth": 1.1 if index else 2, "markersize": 5, "clip_on": False}
            handles += axes.plot(*100 * curve.points.T, markevery=[], **style)
            style["linestyle"] = ""
            axes.plot(*100 * curve.marked_points.T, zorder=3, **style)
        # The probabilities of a rare class fill only a corner of the unit square.
        limit = min(100, 1.1 * max(1, 100 * max(c.points.max(initial=0) for c in self.curves)))
        axes.set(xlim=(0, limit), ylim=(0, limit), xlabel=self.x_label, ylabel=self.y_label)
        below: dict[str, Any] = dict(loc="upper center", bbox_to_anchor=(0.5, 0), borderaxespad=3.6)
        axes.legend(handles, self.labels, title=self.legend_title, labelspacing=0.3, **below)


class ConfusionPanel(NamedTuple):
    """One group's confusion matrix, by true class and then by predicted class."""

    title: str
    true_labels: Sequence[str]
    predicted_labels: Sequence[str]
    counts: Array
    proportions: Array  # Of each true class, or NaN if the group has no row of it.

    @property
    def size(self) -> tuple[float, float]:
        """The width and the height in inches."""
        side = max(3.2, 1.6 + 0.45 * len(self.predicted_labels))
        return side, 0.9 * side

    def draw(self, axes: Axes) -> None:
        """Draw the matrix, with the percentage and the count of each nonempty entry."""
        axes.imshow(self.proportions, cmap="Blues", vmin=0, vmax=1, aspect="auto")
        is_binary = len(self.predicted_labels) == 2
        for row, column in np.argwhere((self.counts > 0) | is_binary).tolist():
            proportion = self.proportions[row, column]
            text = f"{format_percent(proportion)}\n({self.counts[row, column]:,})"
            style = {"color": "white" if proportion > 0.6 else INK, "ha": "center", "va": "center"}
            axes.text(column, row, text, style, size="medium" if is_binary else "x-small")
        x_labels = [wrap_label(label, 14, max_lines=2) for label in self.predicted_labels]
        y_labels = [wrap_label(label, 14, max_lines=2) for label in self.true_labels]
        axes.set_xticks(range(len(x_labels)), x_labels, rotation=0 if is_binary else 90)
        axes.set_yticks(range(len(y_labels)), y_labels)
        axes.set(xlabel="Predicted class", ylabel="True class")
        axes.grid(False)


type Panel = CurvePanel | ConfusionPanel


@use_plot_style(SMALL_FONT_SIZE)
def plot_panels(panels: Sequence[Panel], title: str = "", caption: str = "") -> Figure:
    """Plot `panels` in a grid, whose rows are as equal in length as possible.

    Args:
        panels: The panels, in reading order. Each has one `Axes` of the figure.
        title: The heading above the grid.
        caption: The explanation below the grid.
    """
    width = max(panel.size[0] for panel in panels)
    row_count = int(np.ceil(len(panels) / max(1, MAX_FIGURE_WIDTH // width)))
    column_count = int(np.ceil(len(panels) / row_count))
    rows = [panels[start : start + column_count] for start in range(0, len(panels), column_count)]
    height = sum(max(panel.size[1] for panel in row) for row in rows)
    figure = create_captioned_figure(title, caption, (width * column_count, height))
    figure.set_label(title or panels[0].title)
    grid = figure.add_gridspec(row_count, column_count)
    for index, panel in enumerate(panels):
        axes = figure.add_subplot(grid[index])
        panel_title = wrap_label(panel.title, int(8 * width), max_lines=4)
        axes.set_title(panel_title, loc="left", size="medium", weight="bold")
        panel.draw(axes)
    return figure
