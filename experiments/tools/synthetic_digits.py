"""Synthetic images of 3s and 8s, with a cue that is correlated with the label only in training.

The colored digits of `tadet digits` have the columns Eight and Red, and are gray outside training.

The shortcut problems of `tadet shortcuts` have the columns Eight and Group. Some of their digits
are blends of a 3 and an 8, so the most accurate model of the training split uses the group however
long it trains. In the other splits, Group is independent of the label and changes the image as it
does in training, so EO measures that reliance.
"""

import functools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from tadet import data

from ..console import track_progress
from ..filesystem import acquire_lock, save_csv, write_atomically
from ..output_files import check_empty_directory

type Color = tuple[int, ...]
BLACK = (0, 0, 0)
GRAY = (128, 128, 128)  # The value to which a mask fades a pixel.
WHITE = (255, 255, 255)
RED = (255, 40, 40)

COLORED_SPLIT_CYCLE = ["train"] * 4 + ["validation", "test"]
REDNESS_STD = 0.5  # Redness has mean 0 for a 3 and 2 for an 8, so about 2% of colors mislead.

SHORTCUT_IMAGE_SIZE = data.get_cache_image_size(32)  # So that no image is resized.
SHORTCUT_SPLIT_SIZES = {"train": 3000, "validation": 1000, "test": 2000}
MARK_BOX = (3, 3, 8, 8)  # Left, top, right and bottom.
PIXEL_NOISE_STD = 6  # Out of 255.
BLEND_STD = 0.3  # Of a digit's position between a 3, at 0, and an 8, at 1.


class ShortcutProblem(NamedTuple):
    """Group 1's color, whether it has a mark, and its prevalence among training 3s and 8s."""

    color: Color
    has_mark: bool
    prevalences: tuple[float, float]


SHORTCUT_PROBLEMS = {
    "colour": ShortcutProblem(RED, has_mark=False, prevalences=(0.05, 0.95)),
    "mark": ShortcutProblem(WHITE, has_mark=True, prevalences=(0.05, 0.95)),
    "rare": ShortcutProblem(RED, has_mark=False, prevalences=(0.5, 0.02)),
}


class DigitSample(NamedTuple):
    """An image, and its row of metadata.csv."""

    image: Image.Image
    file_name: str
    y: int
    a: int
    split: str


def write_colored_digits(directory: Path, image_count: int = 9000) -> Path:
    """Write the colored digits into `directory`, which must be new or empty, and return it."""
    check_empty_directory("DIRECTORY", directory)
    directory.mkdir(parents=True, exist_ok=True)
    samples = _generate_colored_digits(image_count)
    _write_dataset(directory, samples, protected="Red", description="drawn digits")
    return directory


def ensure_shortcut_problem(name: str, cache_directory: Path) -> Path:
    """Return the directory of one of `SHORTCUT_PROBLEMS`, generating it on first use."""
    # The key covers this file, so that an edit generates new images.
    key = data.hash_json(Path(__file__).read_text("utf-8"), SHORTCUT_SPLIT_SIZES)[:10]
    directory = cache_directory / f"planted-{name}-{key}"
    with acquire_lock(directory / ".lock"):
        if not (directory / "metadata.csv").exists():
            samples = _generate_shortcut_digits(SHORTCUT_PROBLEMS[name])
            _write_dataset(directory, samples, "Group", description=f"drawn digits: {name}")
    return directory


def _write_dataset(
    directory: Path, samples: Iterable[DigitSample], protected: str, description: str
) -> None:
    """Write the images, and then metadata.csv, whose presence marks the dataset complete."""
    rows: list[list[str | int]] = [["file", "Eight", protected, "split"]]
    for sample in track_progress(samples, "Generating digits", unit="image"):
        sample.image.save(directory / sample.file_name)
        rows.append([sample.file_name, sample.y, sample.a, sample.split])
    (directory / data.SYNTHETIC_MARKER).write_text(f"{description}\n")
    write_atomically(directory / "metadata.csv", save_csv, rows)


@functools.cache
def _load_font(font_size: float) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    """Return Pillow's default font, which it would otherwise parse for each digit."""
    return ImageFont.load_default(font_size)


def _draw_digit(
    background: Image.Image, digit: str, color: Color, font_size: int, center: Iterable[float]
) -> Image.Image:
    """Return a copy of `background` with `digit` on it."""
    image = background.copy()
    left, top = center
    ImageDraw.Draw(image).text((left, top), digit, color, _load_font(font_size), "mm")
    return image


def _generate_colored_digits(image_count: int) -> Iterator[DigitSample]:
    """Yield digits that are redder for an 8 in training, and gray elsewhere."""
    rng = np.random.default_rng(0)
    background = Image.new("RGB", (40, 40), BLACK)
    for index in range(image_count):
        y = int(rng.random() < 0.5)
        split = COLORED_SPLIT_CYCLE[index % len(COLORED_SPLIT_CYCLE)]
        redness = rng.normal(2 * y if split == "train" else 1, REDNESS_STD)
        offset = 40 * redness if split == "train" else 0
        color = tuple(int(np.clip(150 + sign * offset, 0, 255)) for sign in (1, -1, -1))
        font_size = int(rng.integers(22, 34))
        image = _draw_digit(background, "38"[y], color, font_size, rng.normal(20, 2.5, 2))
        image = image.rotate(rng.normal(0, 20), Image.Resampling.BILINEAR)
        yield DigitSample(image, f"{index}.png", y, int(redness > 1), split)


def _generate_shortcut_digits(problem: ShortcutProblem) -> Iterator[DigitSample]:
    """Yield noisy blends of a 3 and an 8, in which group 1 has the problem's cue."""
    rng = np.random.default_rng(0)
    size = SHORTCUT_IMAGE_SIZE
    background = Image.new("RGB", (size, size), GRAY)
    for split, image_count in SHORTCUT_SPLIT_SIZES.items():
        for index in range(image_count):
            y = index % 2
            a = int(rng.random() < (problem.prevalences[y] if split == "train" else 0.5))
            color = problem.color if a else WHITE
            font_size = int(rng.integers(24, 28))
            center = rng.normal(size / 2, 1, 2)
            three = _draw_digit(background, "3", color, font_size, center)
            eight = _draw_digit(background, "8", color, font_size, center)
            image = Image.blend(three, eight, np.clip(rng.normal(y, BLEND_STD), 0, 1))
            image = image.rotate(rng.normal(0, 8), Image.Resampling.BILINEAR, fillcolor=GRAY)
            if a and problem.has_mark:
                ImageDraw.Draw(image).rectangle(MARK_BOX, BLACK)
            noise = rng.normal(0, PIXEL_NOISE_STD, (size, size, 1))
            pixels = np.clip(np.asarray(image) + noise, 0, 255).astype(np.uint8)
            yield DigitSample(Image.fromarray(pixels), f"{split}-{index:04}.png", y, a, split)
