"""Duplicate detection. Splits, folds and intervals treat duplicates as one person.

Duplicate images have the same bytes, or nearly the same thumbnail of the whole image or of its
central square. Duplicate feature rows are equal, and unlikely to be equal by chance. A model file
must not reveal its training images, so their duplicates are found by perceptual hashes instead.
"""

import hashlib
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import IO

import numpy as np
import torch

import tadet
from tadet import data

from ..console import track_progress
from ..images import PixelRange, decode_uncropped
from ..tabular.grouping import find_connected_components, merge_groupings
from ..tabular.values import MISSING
from ..torchless import Array
from .image_index import compute_short_checksum

# Limits on the difference between the thumbnails of duplicates, in levels from 0 to 255.
MAX_RMS_DIFFERENCE = 3.0
MAX_PIXEL_DIFFERENCE = 12.0
MAX_CONTRAST_FRACTION = 0.12  # Without this limit, all low-contrast images would be duplicates.
MIN_CONTRAST = 2.0  # A blank image duplicates nothing.
TREE_COUNT = 6  # Each tree separates a pair of duplicates with a probability of about 0.05.
MAX_LEAF_SIZE = 256
MAX_EXPECTED_COLLISIONS = 1e-3
MAX_HAMMING_DISTANCE = 32  # Of 256 bits: an RMS difference of about 2 levels between thumbnails.


# ---- Images ----
def _compute_descriptors(thumbnails: Array) -> tuple[Array, Array]:
    """Return the luma and coarse chroma of thumbnails (n, 16, 16, 3), and their contrast (n,)."""
    rgb = thumbnails.astype(np.float32)
    luma = rgb @ np.array([0.299, 0.587, 0.114], np.float32) - 128
    chroma = rgb[..., ::2] - 128 - luma[..., None]
    chroma = chroma.reshape(-1, 4, 4, 4, 4, 2).mean(axis=(2, 4))  # Pooled, as JPEG blurs chroma.
    contrast = np.sqrt(luma.var(axis=(1, 2)) + chroma.var(axis=(1, 2)).sum(axis=1))
    return np.hstack([luma.reshape(-1, 256), chroma.reshape(-1, 32)]), contrast


def _partition_by_random_projection(
    vectors: Array, rows: Array, generator: np.random.Generator
) -> Iterator[Array]:
    """Yield the leaves of a random projection tree over `rows`."""
    if len(rows) <= MAX_LEAF_SIZE:
        yield rows
        return
    first, second = vectors[generator.choice(rows, 2, replace=False)]
    sorted_rows = rows[np.argsort(vectors[rows] @ (first - second), kind="stable")]
    for half in np.array_split(sorted_rows, 2):
        yield from _partition_by_random_projection(vectors, half, generator)


def _find_similar_pairs(vectors: Array, contrast: Array) -> Array:
    """Return the indices (pairs, 2) of the descriptors that are duplicates."""
    squared_norms = np.square(vectors).sum(axis=1)
    squared_distances = np.abs(squared_norms[:, None] + squared_norms - 2 * vectors @ vectors.T)
    rms_differences = np.sqrt(squared_distances / 256)
    limits = np.minimum(MAX_RMS_DIFFERENCE, MAX_CONTRAST_FRACTION * contrast)
    limits *= contrast > MIN_CONTRAST
    pairs = np.argwhere(np.triu(rms_differences < np.minimum.outer(limits, limits), 1))
    # The annotations keep mypy from spending minutes on numpy's nested overloads.
    first_vectors: Array = vectors[pairs[:, 0]]
    second_vectors: Array = vectors[pairs[:, 1]]
    differences: Array = first_vectors - second_vectors
    max_differences: Array = np.abs(differences).max(axis=1)
    return pairs[max_differences <= MAX_PIXEL_DIFFERENCE]


def _search_forest(thumbnails: Array, indices: Array) -> Array:
    """Return the duplicates (pairs, 2) among `thumbnails[indices]`, as indices into `indices`."""
    batches = [_compute_descriptors(thumbnails[rows]) for rows in np.array_split(indices, 64)]
    vectors, contrast = map(np.concatenate, zip(*batches, strict=True))
    generator = np.random.default_rng(0)
    pairs = []
    for _ in track_progress(range(TREE_COUNT), "Finding duplicate images", unit="trees"):
        for rows in _partition_by_random_projection(vectors, np.arange(len(vectors)), generator):
            pairs.append(rows[_find_similar_pairs(vectors[rows], contrast[rows])])
    return np.concatenate(pairs)


def find_duplicate_images(checksums: Array, thumbnails: Array) -> Array:
    """Return a cluster for each image, shared only by duplicates, in O(n log n) time.

    The clusters are the connected components of the similar pairs in a random projection forest
    for each view in `thumbnails` (n, views, 16, 16, 3).
    """
    _, first_rows, file_indices = np.unique(checksums, return_index=True, return_inverse=True)
    pairs = [_search_forest(view, first_rows) for view in thumbnails.swapaxes(0, 1)]
    components = find_connected_components(np.concatenate(pairs), len(first_rows))
    return merge_groupings(components[file_indices])


# ---- A model's training images ----
def record_training_images(model: tadet.Model, checksums: Array, perceptual_hashes: Array) -> None:
    """Store the distinct `checksums` (n,) and their `perceptual_hashes` (n, 2, 32) in `model`."""
    distinct_checksums, rows = np.unique(checksums, return_index=True)
    model.trained_on = distinct_checksums.tolist()
    model.trained_on_hashes = torch.from_numpy(perceptual_hashes[rows])


class TrainingImageIndex:
    """Finds a model's training images and their duplicates, by multi-index hashing.

    A perceptual hash is compared only with those that share one of its sixteen 16-bit substrings.

    Args:
        checksums: The model's `trained_on`.
        perceptual_hashes: Any rows of its `trained_on_hashes`, or None if it has none.
    """

    def __init__(self, checksums: Iterable[int], perceptual_hashes: torch.Tensor | None) -> None:
        self.checksums = set(checksums)
        hashes = np.empty(0, np.uint8) if perceptual_hashes is None else perceptual_hashes.numpy()
        substrings = hashes.reshape(-1, data.HASH_SIZE).view(np.uint16)  # (hashes, 16)
        self._hashes = substrings[substrings.any(axis=1)]  # A hash of 0 matches nothing.
        keys = self._compute_keys(self._hashes)
        order = np.argsort(keys)
        self._sorted_keys = keys[order]
        self._sorted_rows = order // 16

    @staticmethod
    def _compute_keys(substrings: Array) -> Array:
        """Return a key for each of `substrings` (hashes, 16) that includes its position."""
        return (substrings + (np.arange(16, dtype=np.int32) << 16)).ravel()

    def contains_image(self, checksum: int, perceptual_hashes: Array) -> bool:
        """Return whether the image with `checksum` and `perceptual_hashes` (2, 32) matches."""
        if checksum in self.checksums or not self._hashes.size:
            return checksum in self.checksums
        substrings = perceptual_hashes.view(np.uint16)  # (2, 16)
        keys = self._compute_keys(substrings)
        bounds = np.searchsorted(self._sorted_keys, [keys, keys + 1]).T.tolist()
        rows = np.concatenate([self._sorted_rows[start:end] for start, end in bounds])
        distances = np.bitwise_count(self._hashes[rows, None] ^ substrings).sum(axis=2)
        return bool((distances <= MAX_HAMMING_DISTANCE).any())

    def contains_file(
        self, opener: Callable[[], IO[bytes]], side: int, pixel_range: PixelRange | None
    ) -> bool:
        """Return whether the file that `opener` opens matches. See `images.decode_uncropped`."""
        checksum = compute_short_checksum(opener)
        if checksum in self.checksums or not self._hashes.size:
            return checksum in self.checksums
        with opener() as file:
            image = decode_uncropped(file, side, pixel_range)
        return self.contains_image(checksum, data.compute_perceptual_hashes(image))


# ---- Features ----
def compute_row_checksums(x: Array, names: Iterable[str] = ()) -> Array:
    """Return an int64 checksum of each row of `x`, which covers its entry in `names`, if any."""
    checksums = []
    for row, name in itertools.zip_longest(x, names, fillvalue=""):
        content = (np.asarray(row, np.float64) + 0.0).tobytes()  # Adding 0 turns −0 into 0.
        checksums.append(hashlib.sha256(name.encode() + content).digest()[:8])
    return np.frombuffer(b"".join(checksums), "<i8")


def is_collision_unlikely(x: Array, checksums: Array) -> Array:
    """Return a mask of the rows of `x` that no unrelated row is likely to equal.

    Rows of a few coarse features, such as an age and a score, are often equal by chance, and so are
    constant rows. A row's probability is the product of its values' frequencies in distinct rows.
    """
    _, first_rows, row_indices = np.unique(checksums, return_index=True, return_inverse=True)
    log_limit = math.log(MAX_EXPECTED_COLLISIONS)
    log_collisions = np.full(len(first_rows), math.log(len(x)))
    for column in x.T:
        _, values, counts = np.unique(column[first_rows], return_inverse=True, return_counts=True)
        log_collisions += np.log((counts[values] - 0.5) / (len(first_rows) - 0.5))
        if log_collisions.max() < log_limit:
            break
    return (log_collisions < log_limit)[row_indices] & (x.min(axis=1) < x.max(axis=1))


def find_duplicate_rows(x: Array) -> Array:
    """Return a cluster for each row of the features `x`, shared only by duplicates."""
    checksums = compute_row_checksums(x)
    _, codes = np.unique(checksums, return_inverse=True)
    return merge_groupings(np.where(is_collision_unlikely(x, checksums), codes, MISSING))
