"""Plots put each value at its coordinate, and render deterministically with text as text."""

import io
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pytest
from PIL import Image

from experiments.output_files import PLOT_KIND_KEY, PlotKind
from experiments.plots import paper_figures
from experiments.plots.forest import ForestPanel, ForestRow, plot_forest_panel
from experiments.plots.frontier import FrontierPoint, plot_frontier
from experiments.plots.image_grid import plot_image_grid
from experiments.plots.rendering import render_figure, wrap_label
from metrics import Estimate, Names

MARKUP = "<b>$x^2$ & =1"
NAMES = Names("task", "site", ["no", "yes"], [MARKUP, "west"])
PANEL = ForestPanel(
    "Recall",
    [ForestRow(MARKUP, [Estimate(0.5, 0.25, 0.75), Estimate(0.75, 0.5, 1)], is_small_sample=True)],
    [(0.625, "at least 62.5")],
)


def get_markers(axes):
    """Return the position of each dot, and whether it is filled."""
    dots = [line for line in axes.lines if line.get_marker() == "o"]
    return [(*dot.get_xydata()[0], dot.get_markerfacecolor() != "white") for dot in dots]


def get_dashed_positions(axes):
    return [line.get_xdata()[0] for line in axes.lines if line.get_linestyle() == "--"]


@pytest.mark.parametrize("file_format", ["png", "svg"])
def test_rendering_is_deterministic_and_ignores_user_style(file_format):
    expected = render_figure(plot_forest_panel(PANEL), PlotKind.FOREST, file_format)
    with matplotlib.rc_context({"font.size": 30, "savefig.dpi": 10, "text.usetex": True}):
        assert render_figure(plot_forest_panel(PANEL), PlotKind.FOREST, file_format) == expected


def test_svg_has_accessible_name_and_literal_text():
    root = ElementTree.fromstring(render_figure(plot_forest_panel(PANEL), PlotKind.FOREST, "svg"))
    assert (root.get("role"), root.get("aria-label")) == ("img", "Recall")
    assert {MARKUP, "50.0*", "75.0*"} <= set(root.itertext())


def test_png_has_slide_size_and_plot_kind():
    figure = paper_figures.plot_cell_counts(np.array([[1, 2], [3, 4]]), NAMES, r"$\invalid{$")
    image = Image.open(io.BytesIO(render_figure(figure, PlotKind.CELLS)))
    assert image.size == (1600, 900)
    assert image.info[PLOT_KIND_KEY] == "cells"


def test_label_is_printable_wrapped_and_truncated():
    assert wrap_label("a\x1b \udcff", 20) == r"a\x1b \udcff"
    assert wrap_label("one two three", 5, max_lines=2) == "one\ntwo…"


def test_forest_has_estimates_and_limit_on_one_scale():
    (axes,) = plot_forest_panel(PANEL).axes
    assert [(x, is_filled) for x, _, is_filled in get_markers(axes)] == [(50, False), (75, True)]
    assert [25, 75] in [list(line.get_xdata()) for line in axes.lines]
    assert get_dashed_positions(axes) == [62.5]


def test_frontier_has_fairer_and_more_accurate_point_at_top_left():
    best = FrontierPoint(Estimate(*[0.125] * 3), Estimate(*[0.75] * 3), is_filled=True)
    worst = FrontierPoint(Estimate(*[0.5] * 3), Estimate(*[0.625] * 3), is_filled=False)
    (axes,) = plot_frontier([worst, best], max_gap=0.25).axes
    assert get_markers(axes) == [(12.5, 75, True), (50, 62.5, False)]
    assert not axes.xaxis_inverted() and not axes.yaxis_inverted()
    assert get_dashed_positions(axes) == [25]


def test_each_stage_has_its_own_color_scale():
    means = np.arange(16.0).reshape(2, 2, 4)
    stages = {
        stage: paper_figures.ChannelMaps(scale * means, np.ones(2), np.ones(2))
        for stage, scale in [("before", 1), ("after", 1e-4)]
    }
    figure = paper_figures.plot_activation_maps({"Query": stages, "Key": stages}, NAMES, "", "")
    images = [image for axes in figure.axes for image in axes.images]
    assert [image.get_clim() for image in images] == ([(0, 15)] * 4 + [(0, 15e-4)] * 4) * 2
    assert images[1].get_array().tolist() == [[4, 5], [6, 7]]


def test_protected_attribute_is_never_omitted():
    gaps = {f"column {index}": Estimate(0.5, 0.25, 0.75) for index in range(70)}
    figure = paper_figures.plot_attribute_gaps(gaps, ["column 69"], "")
    labels = [label.get_text() for axes in figure.axes for label in axes.get_yticklabels()]
    assert len(labels) == paper_figures.MAX_ATTRIBUTES
    assert labels[-1] == "column 69 (protected)"


def test_image_grid_maps_model_inputs_to_pixels():
    images = np.linspace(-1, 1, 9).reshape(9, 1, 1, 1) * np.ones((3, 2, 2))
    figure = plot_image_grid("Title", "", {"nine": images, "one": images[:1]})
    pixels = [image.get_array()[0, 0, 0] for axes in figure.axes for image in axes.images]
    assert pixels == [index / 8 for index in range(8)] + [0]
