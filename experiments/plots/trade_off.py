"""A comparison's plot of EO against BA, over the curve that moving a threshold traces."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ..torchless import Array, metrics
from .rendering import GRAY, create_figure, get_series_style, use_plot_style, wrap_label

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

type Point = tuple[float, float]  # (BA, EO), as fractions.


class TradeOffSeries(NamedTuple):
    """A method's BA and EO at its selected weights, and each candidate's weights and point."""

    label: str
    ba: metrics.Estimate
    eo: metrics.Estimate
    candidates: Sequence[tuple[Mapping[str, float], Point]] = ()


def sort_by_swept_weight(weights: Sequence[Mapping[str, float]]) -> list[int]:
    """Return the indices that sort the candidates, or none unless exactly one weight varies."""
    columns = np.transpose([list(candidate.values()) for candidate in weights])
    swept_columns = [column for column in columns if np.ptp(column) > 0]
    return np.argsort(swept_columns[0]).tolist() if len(swept_columns) == 1 else []


@use_plot_style()
def plot_trade_off(subtitle: str, series: Sequence[TradeOffSeries], curve: Array) -> Figure:
    """Plot each method's test EO against its test BA, with their intervals as error bars.

    Args:
        subtitle: The description of the data.
        series: The methods. Their selected points must be finite.
        curve: (points, 2) BA and EO of the first method as its threshold moves. It may be empty.
    """
    figure = create_figure("Fairness against accuracy: lower right is better", subtitle)
    if not series:
        return figure
    axes = figure.subplots()
    curve = 100 * curve
    # Only the selected points set the limits, since one collapsed candidate would dominate them.
    ba = 100 * np.array([method.ba for method in series])  # (methods, 3): value, low and high
    eo = 100 * np.array([method.eo for method in series])
    min_ba = min(ba[:, 0].min() - 3, ba.min() - 0.5)
    axes.set_xlim(min_ba, min(100, max([ba.max(), *curve[:, 0]]) + 0.5))
    axes.set_ylim(0, max([eo.max(), *curve[curve[:, 0] >= min_ba, 1]]) + 1)
    axes.set(xlabel="Balanced accuracy (%)", ylabel="EO gap (%)")

    handles = []
    labels = [method.label for method in series]
    hidden_count = 0
    for index, method in enumerate(series):
        style: dict[str, Any] = get_series_style(index) | {"markersize": 10, "linestyle": ""}
        zorder = 3 + len(series) - index  # The baseline is on top.
        x, *x_bounds = ba[index]
        y, *y_bounds = eo[index]
        axes.plot(x_bounds, [y, y], [x, x], y_bounds, color=style["color"], alpha=0.4)
        handles += axes.plot(x, y, zorder=zorder, clip_on=False, **style)
        if len(method.candidates) > 1:
            hidden_count += _plot_candidates(axes, method, style)
    if len(curve):
        handles += axes.plot(*curve.T, color=GRAY, zorder=1)
        labels.append(f"{series[0].label}, threshold moved")

    notes = ["Bars: 95% intervals."]
    if any(len(method.candidates) > 1 for method in series):
        notes.append("Filled: selected on validation data. Hollow: each candidate.")
    if hidden_count:
        notes.append(f"Candidates outside the axes: {hidden_count}.")
    axes.set_title(" ".join(notes), loc="right", size="small", color=GRAY)
    is_crowded = len(labels) > 12
    labels = [wrap_label(label, 36, max_lines=1 if is_crowded else 2) for label in labels]
    font_size = min(12, 280 / len(labels))
    axes.legend(handles, labels, loc="upper left", bbox_to_anchor=(1, 1), fontsize=font_size)
    return figure


def _plot_candidates(axes: Axes, method: TradeOffSeries, style: dict[str, Any]) -> int:
    """Draw hollow markers, joined in order of weight. Return how many are outside the axes."""
    weights, fractions = zip(*method.candidates, strict=True)
    points = 100 * np.array(fractions)
    axes.plot(*points[sort_by_swept_weight(weights)].T, color=style["color"], linewidth=1)
    axes.plot(*points.T, markerfacecolor="white", **style)
    return sum(not axes.viewLim.contains(*point) for point in points)
