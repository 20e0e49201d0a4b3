"""Draw docs/images/method.png, the diagram of TADeT in the README.

python scripts/draw_diagram.py
"""

from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import FancyBboxPatch, Rectangle

OUTPUT_PATH = Path(__file__).parent.parent / "docs/images/method.png"
TEXT_COLOR = "#1f2328"
# All lengths are in inches.
FIGURE_WIDTH = 10.6
FIGURE_HEIGHT = 3.3
BOX_WIDTH = 1.5
BOX_HEIGHT = 0.74
COLUMN_CENTERS = (4.15, 5.95, 7.75, 9.6)


class Palette(NamedTuple):
    """The colors of a box."""

    outline: str
    fill: str


class Branch(NamedTuple):
    """The path from the encoder to one term of Eq. 5, with a label for each box."""

    y: float
    palette: Palette
    steps: tuple[str, str, str]
    loss: str


GRAY = Palette("#57606a", "#eef1f4")
ORANGE = Palette("#b85000", "#fdeadb")
BLUE = Palette("#0072b2", "#dfeffa")
BRANCHES = (
    Branch(
        y=2.7,
        palette=GRAY,
        steps=("Features of the\nclass token", "Classifier $h$", "Predicted\nclass"),
        loss="$L_{CE}$\npredicts $y$",
    ),
    Branch(
        y=1.65,
        palette=ORANGE,
        steps=(
            "Query of the\nclass token",
            "Gradient\nreversal, $-\\alpha$",
            "Adversary $g_y$\nfor each class",
        ),
        loss="$L_{adv}$\nhides $a$",
    ),
    Branch(
        y=0.6,
        palette=BLUE,
        steps=(
            "Queries of\nthe patches",
            "Mean of each\n$(y, a)$ subgroup",
            "Distance of the\ngroups' means",
        ),
        loss="$L_q$\naligns queries",
    ),
)


def draw_box(
    axes: Axes,
    center: tuple[float, float],
    label: str,
    palette: Palette,
    height: float = BOX_HEIGHT,
    text_color: str = TEXT_COLOR,
) -> None:
    """Draw a rounded box that contains `label`."""
    x, y = center
    box = FancyBboxPatch(
        (x - BOX_WIDTH / 2, y - height / 2),
        BOX_WIDTH,
        height,
        boxstyle="round,pad=0,rounding_size=0.08",
        edgecolor=palette.outline,
        facecolor=palette.fill,
        linewidth=1.4,
    )
    axes.add_patch(box)
    axes.text(x, y, label, color=text_color, size=11.5, ha="center", va="center", linespacing=1.4)


def draw_arrow(axes: Axes, start_x: float, end_x: float, y: float, color: str) -> None:
    """Draw a horizontal arrow."""
    style = dict(arrowstyle="-|>", color=color, linewidth=1.4, shrinkA=0, shrinkB=0)
    axes.annotate("", (end_x, y), (start_x, y), arrowprops=style)


def draw_patch_grid(axes: Axes, left: float, center_y: float, side: float) -> None:
    """Draw the input image as 4 × 4 patches."""
    patch_side = side / 4
    bottom = center_y - side / 2
    for index in range(16):
        row, column = divmod(index, 4)
        corner = (left + column * patch_side, bottom + row * patch_side)
        axes.add_patch(Rectangle(corner, patch_side, patch_side, ec=GRAY.outline, fc=GRAY.fill))
    style = dict(color=TEXT_COLOR, size=11.5, ha="center", va="top", linespacing=1.4)
    axes.text(left + side / 2, bottom - 0.1, "Image of\nclass $y$ and\ngroup $a$", style)


def draw_diagram() -> Figure:
    """Return the diagram. Its background is opaque, so that it is legible on a dark page too."""
    figure = Figure((FIGURE_WIDTH, FIGURE_HEIGHT), facecolor="white")
    axes = figure.add_axes((0, 0, 1, 1), xlim=(0, FIGURE_WIDTH), ylim=(0, FIGURE_HEIGHT))
    axes.set_axis_off()

    center_y = FIGURE_HEIGHT / 2
    encoder_x = 2.3
    draw_patch_grid(axes, left=0.3, center_y=center_y, side=0.9)
    draw_arrow(axes, 1.2, encoder_x - BOX_WIDTH / 2, center_y, GRAY.outline)
    encoder_label = "Transformer\nencoder $f$\n\nAll three\nbranches start\nat its last layer"
    draw_box(axes, (encoder_x, center_y), encoder_label, GRAY, height=2.84)

    *step_centers, loss_x = COLUMN_CENTERS
    for y, palette, steps, loss in BRANCHES:
        for x, step in zip(step_centers, steps, strict=True):
            draw_box(axes, (x, y), step, palette)
        draw_box(
            axes, (loss_x, y), loss, palette._replace(fill=palette.outline), text_color="white"
        )
        for start_x, end_x in pairwise([encoder_x, *COLUMN_CENTERS]):
            draw_arrow(axes, start_x + BOX_WIDTH / 2, end_x - BOX_WIDTH / 2, y, palette.outline)
    return figure


if __name__ == "__main__":
    draw_diagram().savefig(OUTPUT_PATH, dpi=150)
