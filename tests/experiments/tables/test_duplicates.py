"""Duplicate images and feature rows are detected, and merely similar ones are not."""

import numpy as np
import pytest
from PIL import Image

from experiments.images import ImageFile, open_image_cache
from experiments.tables.duplicates import find_duplicate_images, find_duplicate_rows

RNG = np.random.default_rng(0)


def find_clusters(paths, tmp_path):
    images = open_image_cache([ImageFile(str(path)) for path in paths], 37, tmp_path / "cache")
    return find_duplicate_images(images.checksums, images.thumbnails)


def test_resized_or_reencoded_image_matches_only_its_original(faces, tmp_path):
    originals = sorted(faces.glob("*/*.jpg"))[:300]
    encodings = [(2, "jpg", 60), (1, "webp", 80), (0.7, "png", 100), (1, "jpg", 50)]
    duplicates = []
    for i, path in enumerate(originals[:100]):
        scale, suffix, quality = encodings[i % 4]
        duplicates.append(tmp_path / f"{i}.{suffix}")
        image = Image.open(path)
        image.resize([round(scale * side) for side in image.size]).save(
            duplicates[-1], quality=quality
        )
    assert find_clusters(originals + duplicates, tmp_path).tolist() == [*range(300), *range(100)]


@pytest.mark.parametrize("noise", [0, 3, 12])
def test_blank_or_noisy_images_of_equal_brightness_are_distinct(tmp_path, noise):
    for i in range(60):
        pixels = 100 + i % 3 + RNG.normal(0, noise, (32 + i, 32 + i, 3))
        Image.fromarray(pixels.astype(np.uint8)).save(tmp_path / f"{i}.png")
    assert find_clusters(tmp_path.glob("*.png"), tmp_path).max() == 59


def test_duplicates_are_transitive_among_thousands_of_images():
    thumbnails = RNG.integers(0, 240, (3000, 4, 4, 3)).repeat(4, axis=1).repeat(4, axis=2)
    chain = [
        thumbnails,
        thumbnails + 2,
        thumbnails + 4,
    ]  # The ends are too far apart by themselves.
    codes = find_duplicate_images(np.arange(9000), np.concatenate(chain).astype(np.uint8)[:, None])
    assert np.mean(codes == np.tile(np.arange(3000), 3)) > 0.999


@pytest.mark.parametrize(
    "rows",
    [RNG.integers(0, 2, (150, 256)), RNG.normal(size=(150, 4)), RNG.integers(-8, 8, (150, 12))],
    ids=["bits", "four floats", "small codes"],
)
def test_equal_feature_rows_are_duplicates(rows):
    assert find_duplicate_rows(np.tile(rows, (5, 1))).tolist() == [*range(150)] * 5


@pytest.mark.parametrize(
    "rows",
    [
        np.stack([RNG.integers(20, 80, 2000), RNG.integers(0, 20, 2000) / 20], axis=1),
        np.hstack([np.eye(30)[RNG.integers(0, 30, 2000)], np.eye(8)[RNG.integers(0, 8, 2000)]]),
        np.vstack([RNG.normal(size=(1900, 32)), np.zeros((100, 32))]),
    ],
    ids=["age and score", "one-hot", "zeros"],
)
def test_rows_equal_by_chance_are_distinct(rows):
    assert find_duplicate_rows(rows).max() == 1999
