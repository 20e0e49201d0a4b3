"""The tutorial's two plots. They use pillow, so that the tutorial needs no further package."""

import numpy as np
from PIL import Image, ImageDraw
from torch import Tensor

from tadet import metrics

CLASS_NAMES = ("not smiling", "smiling")
RATE_NAMES = ("TNR", "TPR")
GROUP_COLORS = ("#0072b2", "#b85000")
PANEL_SIZE = 160


def plot_recalls(models: dict[str, metrics.Predictions]) -> Image.Image:
    """Return a bar chart of the recall in each subgroup, with a panel for each named model."""
    image = Image.new("RGB", (380 * len(models), 350), "white")
    draw = ImageDraw.Draw(image)
    for index, (title, predictions) in enumerate(models.items()):
        draw_recall_panel(draw, 20 + 380 * index, title, predictions)
    return image


def draw_recall_panel(
    draw: ImageDraw.ImageDraw, left: int, title: str, predictions: metrics.Predictions
) -> None:
    """Draw one model's four recalls, and the gap between the groups within each class."""
    recalls, _ = metrics.compute_cell_recalls(predictions.y, predictions.prediction, predictions.a)
    draw.text((left + 170, 24), title, "black", anchor="mm", font_size=20)
    for y, percentages in enumerate(100 * recalls):
        center = left + 90 + 160 * y
        for a, percentage in enumerate(percentages):
            x = center - 30 + 60 * a
            top = 290 - 2.2 * percentage
            draw.rectangle([x - 28, top, x + 28, 290], GROUP_COLORS[a])
            draw.text((x, top - 12), f"{percentage:.1f}%", "black", anchor="mm", font_size=15)
            draw.text((x, 275), f"a = {a}", "white", anchor="mm", font_size=15)
        label = f"{CLASS_NAMES[y]} ({RATE_NAMES[y]})"
        draw.text((center, 308), label, "black", anchor="mm", font_size=16)
        draw.text(
            (center, 330), f"gap {np.ptp(percentages):.1f}", "black", anchor="mm", font_size=16
        )


def plot_query_maps(mean_faces: Tensor, before: Tensor, after: Tensor) -> Image.Image:
    """Return a row for each class, with each group's mean face and two query maps.

    Args:
        mean_faces: Images (y, a, 3, size, size) with values in [-1, 1].
        before, after: Distances (y, rows, columns), which share one color scale.
    """
    image = Image.new("RGB", (810, 390), "white")
    draw = ImageDraw.Draw(image)
    titles = ["Mean face, a = 0", "Mean face, a = 1", "Query gap before", "Query gap after"]
    for column, title in enumerate(titles):
        draw.text((190 + 175 * column, 20), title, "black", anchor="mm", font_size=16)
    max_distance = max(before.max().item(), after.max().item())
    for y, class_name in enumerate(CLASS_NAMES):
        top = 40 + 175 * y
        draw.text((55, top + PANEL_SIZE / 2), class_name, "black", anchor="mm", font_size=16)
        panels = [render_face(face) for face in mean_faces[y]]
        panels += [render_heatmap(distances[y], max_distance) for distances in (before, after)]
        for column, panel in enumerate(panels):
            image.paste(panel, (110 + 175 * column, top))
    return image


def render_face(face: Tensor) -> Image.Image:
    """Convert `face` (3, size, size), with values in [-1, 1], to an enlarged image."""
    pixels = 127.5 * (face.permute(1, 2, 0) + 1)
    image = Image.fromarray(pixels.byte().numpy())
    return image.resize((PANEL_SIZE, PANEL_SIZE), Image.Resampling.NEAREST)


def render_heatmap(distances: Tensor, max_distance: float) -> Image.Image:
    """Return a labeled square for each of `distances` (rows, columns), from white to red."""
    image = Image.new("RGB", (PANEL_SIZE, PANEL_SIZE))
    draw = ImageDraw.Draw(image)
    side = PANEL_SIZE // len(distances)
    for (row, column), distance in np.ndenumerate(distances.numpy()):
        lightness = int(255 - 200 * distance / max_distance)
        left = side * column
        top = side * row
        bounds = [left, top, left + side - 1, top + side - 1]
        draw.rectangle(bounds, (255, lightness, lightness), outline="lightgray")
        center = (left + side / 2, top + side / 2)
        draw.text(center, f"{distance:.1f}", "black", anchor="mm", font_size=14)
    return image
