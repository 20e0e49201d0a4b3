"""Labeled rows of images, which show what a method has learned."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from ..torchless import Array
from .rendering import SLIDE_SIZE, create_figure, use_plot_style, wrap_label

if TYPE_CHECKING:
    from matplotlib.figure import Figure

COLUMN_COUNT = 8


@use_plot_style()
def plot_image_grid(title: str, subtitle: str, rows: Mapping[str, Array]) -> Figure:
    """Plot the first eight images of each row.

    Args:
        title: The figure's title.
        subtitle: The line below the title.
        rows: For each label, images (N, 3, H, W) with values in [-1, 1].
    """
    figure = create_figure(title, subtitle, (SLIDE_SIZE[0], 1.2 + 1.96 * len(rows)))
    grid = figure.subplots(len(rows), COLUMN_COUNT, squeeze=False)
    for row_axes, (label, images) in zip(grid, rows.items(), strict=True):
        row_axes[0].set_title(" ")  # Reserves the label's height, and not its width.
        label = wrap_label(label, 100, max_lines=1)
        row_axes[0].annotate(label, (0, 1.06), xycoords="axes fraction", in_layout=False)
        pixels = np.clip((images.transpose(0, 2, 3, 1) + 1) / 2, 0, 1)
        for axes, image in zip(row_axes, pixels, strict=False):
            axes.imshow(image, interpolation="nearest")
            axes.set(xticks=[], yticks=[])
        for axes in row_axes[len(pixels) :]:
            axes.set_axis_off()
    return figure
