"""The style that all plots share, and their deterministic rendering to PNG, SVG and PDF."""

import functools
import io
import textwrap
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..console import escape_control_characters
from ..output_files import PLOT_KIND_KEY, PlotKind, write_output

if TYPE_CHECKING:
    from matplotlib.figure import Figure

INK = "#1b1f24"
GRAY = "#666666"
LIGHT_GRAY = "#dde1e6"
# Okabe and Ito's palette. Series also differ in marker, so that none depends on color alone.
SERIES_COLORS = ("#000000", "#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00")
SERIES_MARKERS = ("o", "s", "^", "D", "v")
BLUE, ORANGE = SERIES_COLORS[1:3]
DPI = 125
SLIDE_SIZE = (12.8, 7.2)  # Inches: 1600 by 900 pixels.
LINE_HEIGHT = 0.16  # Inches, for a line of `SMALL_FONT_SIZE`.
SMALL_FONT_SIZE = 9  # Points: 12 CSS pixels, for the plots of a page or a paper.
STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # A $ in a user's label is text.
    "text.color": INK,
    "font.size": 12,
    "font.sans-serif": ["DejaVu Sans", "Helvetica", "Arial"],
    "svg.fonttype": "none",  # SVG text stays selectable, and the viewer supplies missing glyphs.
    "pdf.fonttype": 42,  # TrueType, since many publishers reject Type 3 fonts.
    "figure.dpi": DPI,
    "figure.constrained_layout.use": True,
    "axes.formatter.useoffset": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.edgecolor": LIGHT_GRAY,
    "grid.color": LIGHT_GRAY,
    "xtick.major.size": 0,
    "ytick.major.size": 0,
    "legend.frameon": False,
}


@contextmanager
def use_plot_style(font_size: float = 12) -> Iterator[None]:
    """Replace the user's rcParams with `STYLE`, as a context manager or a decorator.

    Artists read rcParams when they are created, so every function that builds a figure needs this.
    """
    import matplotlib.style

    with matplotlib.style.context(["default", STYLE | {"font.size": font_size}]):
        yield


def get_series_style(index: int) -> dict[str, Any]:
    """Return the color and the marker of a series. The first 35 pairs are distinct."""
    color = SERIES_COLORS[index % len(SERIES_COLORS)]
    return {"color": color, "marker": SERIES_MARKERS[index % len(SERIES_MARKERS)]}


def wrap_label(text: str, width: int, max_lines: int = 3) -> str:
    """Return a user's `text` in at most `max_lines` lines of `width` printable characters."""
    printable = escape_control_characters(text).encode("utf-8", "backslashreplace").decode()
    breakable = printable.replace("_", "_\t")  # The tab marks where a column name may break.
    wrapped = textwrap.wrap(breakable, max(width, 1), expand_tabs=False, replace_whitespace=False)
    lines = [line.replace("\t", "") for line in wrapped]
    return "\n".join(lines[:max_lines]) + ("…" if len(lines) > max_lines else "")


def create_blank_figure(label: str, size: tuple[float, float]) -> Figure:
    """Return an empty figure of `size` inches, whose accessible name is `label`."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=size)
    figure.set_label(label)
    # Otherwise a notebook displays a figure only after it has imported pyplot.
    vars(figure)["_repr_png_"] = functools.partial(render_figure, figure, PlotKind.PREVIEW)
    return figure


def create_captioned_figure(title: str, caption: str, size: tuple[float, float]) -> Figure:
    """Return a figure with `size` inches for its axes, between any `title` and `caption`."""
    width, height = size
    heading = wrap_label(title, int(9 * width))
    caption = wrap_label(caption, int(14 * width), max_lines=12)
    line_count = len(heading.splitlines()) + len(caption.splitlines())
    figure = create_blank_figure(title, (width, height + 0.2 * line_count))
    figure.set_layout_engine("constrained", w_pad=0.08, h_pad=0.06)
    figure.suptitle(heading, x=0.01, ha="left", weight="bold")
    figure.supxlabel(caption, x=0.01, ha="left", size="medium", color=GRAY)
    return figure


@use_plot_style()
def create_figure(title: str, subtitle: str = "", size: tuple[float, float] = SLIDE_SIZE) -> Figure:
    """Return a figure of `size` inches with a title block, and a constrained layout below it."""
    figure = create_blank_figure(title, size)
    width, height = size
    title = wrap_label(title, int(6.5 * width), max_lines=1)
    subtitle = wrap_label(subtitle, int(10 * width), max_lines=2)
    figure.text(0.02, 1 - 0.2 / height, title, size=18, va="top")
    figure.text(0.02, 1 - 0.6 / height, subtitle, color=GRAY, va="top")
    header_height = 0.75 + 0.22 * len(subtitle.splitlines())
    rectangle = (0.015, 0.1 / height, 0.97, 1 - (header_height + 0.1) / height)
    figure.set_layout_engine("constrained", rect=rectangle)
    return figure


@use_plot_style()
def render_figure(
    figure: Figure, kind: PlotKind, file_format: str = "png", id_salt: str = "tadet"
) -> bytes:
    """Render a figure to bytes that depend only on its content.

    Args:
        figure: The plot. Its label becomes the accessible name.
        kind: Stored in the metadata, by which `output_files` recognizes an earlier output.
        file_format: "png", "pdf" or "svg". The SVG has no XML prolog, so a page can embed it.
        id_salt: Determines an SVG's element ids. It must differ among the SVGs of one page.

    Returns:
        The content of the file.
    """
    label = wrap_label(str(figure.get_label()), 1000, max_lines=1)
    if file_format == "svg":
        attributes = {f"data-{PLOT_KIND_KEY}": kind.value, "role": "img", "aria-label": label}
        return _render_svg(figure, attributes, id_salt).encode()
    metadata: dict[str, Any] = {PLOT_KIND_KEY: kind.value}
    if file_format == "pdf":  # It allows only standard keys.
        metadata = {"Keywords": f"{PLOT_KIND_KEY}={kind}", "CreationDate": None}
    buffer = io.BytesIO()
    figure.savefig(buffer, format=file_format, metadata=metadata | {"Title": label})
    return buffer.getvalue()


def save_figure(figure: Figure, kind: PlotKind, path: Path) -> None:
    """Write `figure` atomically to `path`, in the format of its suffix."""
    file_format = path.suffix.lower().removeprefix(".")
    write_output(path, render_figure(figure, kind, file_format))


def _render_svg(figure: Figure, attributes: dict[str, str], id_salt: str) -> str:
    """Return the <svg> element of `figure`, with `attributes` and only salted ids."""
    from xml.dom import minidom

    import matplotlib

    buffer = io.BytesIO()
    no_metadata = dict.fromkeys(["Creator", "Date", "Format", "Type"])
    with matplotlib.rc_context({"svg.hashsalt": id_salt}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"Glyph \d+ .*missing from font")
        figure.savefig(buffer, format="svg", metadata=no_metadata)
    root = minidom.parseString(buffer.getvalue()).documentElement
    assert root is not None
    for name, value in attributes.items():
        root.setAttribute(name, value)
    # Group ids are counters such as axes_1. Nothing references them, and they repeat in a page.
    for group in root.getElementsByTagName("g"):
        if group.hasAttribute("id"):
            group.removeAttribute("id")
    return root.toxml() + "\n"
