"""A dumbbell plot of words' bias, before and after debiasing."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from ..torchless import Array
from .rendering import BLUE, GRAY, ORANGE, create_figure, use_plot_style, wrap_label

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@use_plot_style()
def plot_word_changes(
    title: str, words: Sequence[str], panels: Mapping[str, Sequence[Array]]
) -> Figure:
    """Plot one line for each word, from its value before to its value after.

    Args:
        title: The figure's title.
        words: The labels of the rows, from top to bottom. If empty, the figure says so.
        panels: For each axis label, the words' values before and their values after.
    """
    if not words:
        return create_figure(title, "There are too few words to plot.")
    figure = create_figure(title)
    all_axes = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    positions = range(len(words))
    for axes, (label, (before, after)) in zip(all_axes, panels.items(), strict=True):
        axes.axvline(0, color=GRAY, linewidth=0.8)
        axes.hlines(positions, before, after, color=GRAY)
        axes.plot(before, positions, "s", color=BLUE, markersize=9, label="before")
        axes.plot(after, positions, "^", color=ORANGE, markersize=9, label="after")
        axes.set_xlabel(wrap_label(label, 55, max_lines=2))
        axes.grid(False, axis="y")
    all_axes[0].set_yticks(positions, [wrap_label(word, 20, max_lines=1) for word in words])
    all_axes[0].invert_yaxis()
    all_axes[-1].legend(loc="upper left", bbox_to_anchor=(1, 1))
    return figure
