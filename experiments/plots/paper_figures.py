"""The paper's figures of one run: activation maps, the gap by each attribute, and cell counts."""

import itertools
import math
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ..console import format_percent
from ..torchless import Array, metrics
from .rendering import BLUE, GRAY, INK, ORANGE, create_figure, use_plot_style, wrap_label

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_ATTRIBUTES = 60
LIGHT_BLUE = "#8fc1e3"


class ChannelMaps(NamedTuple):
    """One channel of the queries or keys of one model, for two classes and two groups."""

    means: Array  # (classes, groups, patches)
    distance: Array  # (classes,)
    relative_distance: Array  # (classes,)


@use_plot_style()
def plot_activation_maps(
    maps: Mapping[str, Mapping[str, ChannelMaps]], names: metrics.Names, title: str, subtitle: str
) -> Figure:
    """Plot the paper's Figures 1, 4 and 8.

    Args:
        maps: The maps of each stage, under "Query" and under "Key". Each stage has its own color
            scale, since debiasing can shrink the activations by orders of magnitude.
        names: The task, its two classes and the two groups.
        title: The figure's title.
        subtitle: The line below the title.
    """
    figure = create_figure(title, subtitle)
    note = "Distance: L2 between the two groups' maps. Relative: divided by the within-cell spread."
    figure.text(0.02, 0.012, note, color=GRAY, size="small")
    grid = figure.subplots(len(maps), 2 * len(maps["Query"]), gridspec_kw={"wspace": 0.08})
    group_labels = [wrap_label(group, 11, max_lines=2) for group in names.groups]
    for row_axes, (kind, stages) in zip(grid, maps.items(), strict=True):
        row_axes[0].set_ylabel(kind, size="large")
        for axes, (stage, y) in zip(row_axes, itertools.product(stages, (0, 1)), strict=True):
            channel = stages[stage]
            style = {"cmap": "PuOr_r", "vmin": channel.means.min(), "vmax": channel.means.max()}
            for a, patches in enumerate(channel.means[y]):
                patch_grid = patches.reshape(math.isqrt(len(patches)), -1)
                image = axes.imshow(patch_grid, extent=(a - 0.46, a + 0.46, 0, 0.92), **style)
            class_label = wrap_label(f"{names.task}: {names.classes[y]}", 22, max_lines=2)
            axes.set_title(f"{wrap_label(stage, 26, max_lines=1)}\n{class_label}", size="medium")
            axes.set(xlim=(-0.5, 1.5), yticks=[], frame_on=False)
            axes.set_xticks([0, 1], group_labels, size="small")
            axes.grid(False)
            distance, relative = channel.distance[y], channel.relative_distance[y]
            axes.set_xlabel(f"distance {distance:.2f}\nrelative {relative:.2f}\n")
            if y == 1:
                figure.colorbar(image, cax=axes.inset_axes((1.03, 0, 0.05, 1)))
    return figure


@use_plot_style()
def plot_attribute_gaps(
    gaps: Mapping[str, metrics.Estimate], protected: Collection[str], subtitle: str
) -> Figure:
    """Plot the paper's Figure 3: a bar for the equalized odds gap by each attribute.

    Args:
        gaps: Each attribute's gap, in the order of the bars. At most `MAX_ATTRIBUTES` are drawn.
        protected: The attributes that are highlighted, and never omitted.
        subtitle: The line below the title.
    """
    figure = create_figure("Equalized odds gap against every other attribute", subtitle)
    selected = sorted(gaps, key=lambda name: name not in protected)[:MAX_ATTRIBUTES]
    attributes = [name for name in gaps if name in selected]
    column_count = 1 if len(attributes) <= 20 else 2
    row_count = math.ceil(len(attributes) / column_count)
    font_size, label_width = (12, 60) if column_count == 1 else (10, 36)
    (columns,) = figure.subplots(1, column_count, sharex=True, squeeze=False)
    batches = itertools.batched(attributes, row_count, strict=False)
    for axes, batch in zip(columns, batches, strict=True):
        labels = []
        for y, name in enumerate(batch):
            label = wrap_label(name.replace("_", " "), label_width, max_lines=1)
            labels.append(f"{label} (protected)" if name in protected else label)
            style = {"va": "center", "size": font_size, "transform": axes.get_yaxis_transform()}
            if math.isnan(gaps[name].value):
                axes.text(0.01, y, "undefined: a cell is empty", color=GRAY, **style)
                continue
            value, low, high = 100 * np.array(gaps[name])
            axes.barh(y, value, 0.7, color=ORANGE if name in protected else LIGHT_BLUE)
            axes.plot([low, high], [y, y], color=INK)
            axes.text(1.01, y, format_percent(gaps[name].value), **style)
        axes.set_yticks(range(len(batch)), labels, size=font_size)
        axes.set_ylim(max(row_count, 6) - 0.5, -0.5)
        axes.grid(False, axis="y")
    columns[0].set_xlim(left=0)
    return figure


@use_plot_style()
def plot_cell_counts(counts: Array, names: metrics.Names, subtitle: str) -> Figure:
    """Plot the paper's Figures 5 to 7: a bar for each cell of `counts` (classes, groups)."""
    figure = create_figure("Images in each cell", subtitle)
    axes = figure.subplots()
    class_count, group_count = counts.shape
    font_size = max(1, min(13, 160 / class_count, 90 / group_count))
    y, a = np.indices(counts.shape).reshape(2, -1)
    axes.barh(y, 0.92 * counts.ravel() / counts.max(), 0.4, left=a, color=BLUE)
    for (row, column), count in np.ndenumerate(counts):
        label = f"{count:,} ({count / counts.sum():.1%})"
        axes.text(column, row + 0.25, label, size=font_size, va="top")
    class_labels = [wrap_label(f"{names.task}: {name}", 28, max_lines=2) for name in names.classes]
    width = int(1100 / (group_count * font_size))  # Characters in a column.
    group_labels = [wrap_label(f"{names.protected}: {name}", width, 6) for name in names.groups]
    axes.xaxis.tick_top()
    axes.set_xticks(range(group_count), group_labels, size=font_size, ha="left")
    axes.set_yticks(range(class_count), class_labels, size=font_size)
    axes.set(xlim=(-0.03, group_count), ylim=(max(class_count, 3) - 0.3, -0.35), frame_on=False)
    axes.grid(False)
    return figure
