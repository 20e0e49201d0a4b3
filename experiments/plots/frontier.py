"""The report's scatter plot of balanced accuracy against the equalized odds gap."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ..torchless import metrics
from .rendering import (
    BLUE,
    GRAY,
    INK,
    LIGHT_GRAY,
    SMALL_FONT_SIZE,
    create_blank_figure,
    use_plot_style,
)

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class FrontierPoint(NamedTuple):
    """A model or a candidate, in fractions. `is_filled` marks a new or selected model."""

    gap: metrics.Estimate
    accuracy: metrics.Estimate
    is_filled: bool
    label: str = ""


@use_plot_style(SMALL_FONT_SIZE)
def plot_frontier(points: Sequence[FrontierPoint], max_gap: float | None = None) -> Figure:
    """Plot each point with its intervals in percent, and a dashed line at `max_gap`, if given."""
    figure = create_blank_figure("Balanced accuracy against the gap", (3.9, 2.9))
    axes = figure.subplots()
    axes.set_xlabel("Gap, points (lower is better)")
    axes.set_ylabel("Balanced accuracy, %\n(higher is better)")
    axes.margins(0.1)
    for rank, point in enumerate(sorted(points, key=lambda point: -point.accuracy.value)):
        x, *x_bounds = 100 * np.array(point.gap)
        y, *y_bounds = 100 * np.array(point.accuracy)
        axes.plot(x_bounds, [y, y], [x, x], y_bounds, color=GRAY, linewidth=0.8)
        size = 9 if point.label or point.is_filled else 4.5
        face, edge = (BLUE, BLUE) if point.is_filled else ("white", GRAY)
        axes.plot(x, y, "o", ms=size, mfc=face, mec=edge, zorder=3 + point.is_filled, clip_on=False)
        # Labels alternate above and below their points, so that neighbors do not overlap.
        offset = (6, -14 if rank % 2 else 6)
        axes.annotate(point.label, (x, y), offset, textcoords="offset points", weight="bold")
    if max_gap is not None:
        axes.axvline(100 * max_gap, color=INK, linestyle="--", linewidth=1.2)
    axes.axvline(0, color=LIGHT_GRAY, zorder=0)  # Extends the axis to a gap of 0.
    return figure
