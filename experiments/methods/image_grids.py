"""The grid of example images that a method may write into its run directory."""

from collections.abc import Mapping
from pathlib import Path

from torch import Tensor

from ..output_files import PlotKind
from ..plots.image_grid import plot_image_grid
from ..plots.rendering import save_figure


def save_image_grid(path: Path, title: str, subtitle: str, rows: Mapping[str, Tensor]) -> None:
    """Plot `rows`, each a label and its images (N, 3, H, W) in [-1, 1], into the file `path`."""
    arrays = {label: images.detach().float().cpu().numpy() for label, images in rows.items()}
    save_figure(plot_image_grid(title, subtitle, arrays), PlotKind.IMAGE_GRID, path)
