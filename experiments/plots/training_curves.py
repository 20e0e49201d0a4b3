"""A run's loss terms and validation metrics by epoch."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from .rendering import BLUE, ORANGE, SMALL_FONT_SIZE, create_figure, use_plot_style, wrap_label

if TYPE_CHECKING:
    from matplotlib.figure import Figure

ROW_COUNT = 3


@use_plot_style(SMALL_FONT_SIZE)
def plot_training_curves(
    scalars: Mapping[str, Sequence[float]], selected_epoch: int, subtitle: str
) -> Figure:
    """Plot one panel for each of the `scalars`.

    Args:
        scalars: The values from epoch 1, by tag. Those not tagged "loss/" are shown in percent.
        selected_epoch: The epoch that a dashed line marks.
        subtitle: The description of the run.
    """
    subtitle = f"{subtitle}. The dashed line is the selected epoch, {selected_epoch}."
    figure = create_figure("Training curves", subtitle)
    column_count = math.ceil(len(scalars) / ROW_COUNT)
    for index, (tag, values) in enumerate(scalars.items(), start=1):
        axes = figure.add_subplot(ROW_COUNT, column_count, index, xlabel="Epoch")
        scale, unit = (1, "") if tag.startswith("loss/") else (100, " (%)")
        epochs = range(1, len(values) + 1)
        axes.plot(epochs, scale * np.array(values), color=BLUE, marker=".")
        axes.axvline(selected_epoch, color=ORANGE, linestyle="--")
        axes.locator_params(axis="x", integer=True, min_n_ticks=1, nbins=6)
        title = tag.replace("/", ": ").replace("_", " ") + unit
        axes.set_title(wrap_label(title, 150 // column_count), loc="left", size="medium")
    return figure
