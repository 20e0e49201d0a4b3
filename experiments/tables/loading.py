"""Loads a table, class directories or CelebA, together with the images."""

import os
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from tadet import data

from ..console import track_progress
from ..filesystem import acquire_lock
from ..images import ImageCache, ImageFile, PixelRange, map_in_threads, open_image_cache
from ..tabular.column_roles import find_person_ids
from ..tabular.data_config import DataConfig
from ..tabular.expressions import get_expression_columns
from ..tabular.grouping import merge_groupings
from ..tabular.person_candidates import PersonCandidateError
from ..tabular.sample_table import TEST, UNASSIGNED, VALIDATION, SampleTable
from ..tabular.table import Table
from ..torchless import Array
from . import celeba, splits
from .dataset import Dataset, build_dataset
from .duplicates import TrainingImageIndex, find_duplicate_images
from .image_index import ImageIndex
from .samples import build_image_samples, read_data_table


@dataclass(frozen=True, kw_only=True)
class LoadOptions:
    """The arguments of `load_dataset` that describe the model, and not the data."""

    size: int
    cache: str | Path | None = None
    test_only: bool = False
    trained_on: Sequence[int] | None = ()
    trained_on_hashes: torch.Tensor | None = None
    pixel_range: PixelRange | None = None
    stored_split: Path | None = None


def _find_seen_images(images: ImageCache, options: LoadOptions) -> tuple[Array, TrainingImageIndex]:
    """Return a mask of the `images` that the model of `options` was trained on, and its index.

    The index omits the perceptual hashes of training files that are among `images`. The split
    already accounts for their duplicates, and a model must keep its test set on its own data.
    """
    checksums = () if options.trained_on is None else options.trained_on
    hashes = options.trained_on_hashes
    if hashes is not None:
        hashes = hashes[torch.from_numpy(~np.isin(checksums, images.checksums))]
    training_images = TrainingImageIndex(checksums, hashes)
    image_hashes = zip(images.checksums.tolist(), images.perceptual_hashes, strict=True)
    is_seen = [training_images.contains_image(*pair) for pair in image_hashes]
    return np.array(is_seen, bool), training_images


def _find_seen_through_filtered_rows(
    table: Table,
    samples: SampleTable,
    config: DataConfig,
    index: ImageIndex,
    is_training_file: Callable[[ImageFile], bool],
) -> Array:
    """Return a mask of the samples whose person has a training image that --where excluded."""
    names = table.get_values(index.find_file_column(samples.get_table()))
    label_columns = get_expression_columns(table, [samples.target.name, samples.attributes[0].name])
    person_ids = celeba.find_dataset_person_ids(table, names, config.person, label_columns).codes
    sample_person_ids = person_ids[samples.row_indices]
    is_candidate = np.isin(person_ids, sample_person_ids)
    is_candidate[samples.row_indices] = False
    rows = np.flatnonzero(is_candidate).tolist()
    files = index.find_files([names[row] for row in rows])
    row_by_file = {file: row for row, file in zip(rows, files, strict=True) if file}
    results = map_in_threads(row_by_file, is_training_file)
    matches = track_progress(results, "Hashing images", len(row_by_file), "images")
    seen_rows = [row_by_file[file] for file, match in matches if match is True]  # Or an exception.
    return np.isin(sample_person_ids, person_ids[seen_rows])


def _decode_samples(
    table: Table, config: DataConfig, index: ImageIndex, options: LoadOptions
) -> tuple[SampleTable, ImageCache]:
    """Return the samples, in which duplicates are one person, and their decoded images."""
    try:
        samples, files = build_image_samples(table, config, index)
    except PersonCandidateError as error:
        # A candidate changes nothing if it groups only duplicates, as with 7_raw and 7_resized.
        samples, images = _decode_samples(table, replace(config, person="none"), index, options)
        groupings = [find_person_ids(samples.get_table(), name).codes for name in error.candidates]
        if merge_groupings(samples.person_ids, *groupings).max() < samples.person_ids.max():
            raise
        return samples, images
    side = data.get_cache_image_size(options.size)
    cache_directory = data.get_cache_directory(options.cache)
    images = open_image_cache(files, side, cache_directory, options.pixel_range)
    splits.merge_duplicates(samples, find_duplicate_images(images.checksums, images.thumbnails))
    return samples, images


def load_image_samples(config: DataConfig, options: LoadOptions) -> tuple[SampleTable, ImageCache]:
    """Return the samples of any table, with a complete split, and their decoded images.

    Raises:
        ValueError: If the table is invalid, or the split cannot be kept free of leakage.
        OSError: If a file is missing.
    """
    table = read_data_table(config)
    image_root = config.image_root or celeba.get_table_root(table)
    index = ImageIndex(Path(image_root).expanduser())
    samples, images = _decode_samples(table, config, index, options)
    if options.stored_split:
        samples.split = splits.read_split_file(options.stored_split, samples.row_ids)
        return samples, images

    has_split = (samples.split != UNASSIGNED).any()
    if options.trained_on is None and not has_split:
        raise ValueError(
            "The --init model does not record its training images, so it might be tested on them. "
            "Mark the rows that are new to it as test, in a column named split or with --splits."
        )
    is_seen, training_images = _find_seen_images(images, options)

    def is_training_file(file: ImageFile) -> bool:
        side = data.get_cache_image_size(options.size)
        return training_images.contains_file(file.open, side, options.pixel_range)

    if training_images.checksums and config.filters and samples.person_column:
        is_seen |= _find_seen_through_filtered_rows(table, samples, config, index, is_training_file)
    if options.test_only and not has_split:
        samples.split[:] = TEST
        samples.split_note = "No split was found, so every row is scored."
    elif not options.test_only and not (samples.split == VALIDATION).any():
        splits.create_missing_splits(samples, is_seen)
    splits.exclude_seen_people(samples, is_seen)
    return samples, images


def _open_published_cache(samples: SampleTable, side: int, cache_directory: Path) -> ImageCache:
    """Return the images of `samples` from the core's cache, which is built if necessary."""
    is_read_only = cache_directory.exists() and not os.access(cache_directory, os.W_OK)
    lock_path = cache_directory / f"celeba-{side}px.lock"
    with nullcontext() if is_read_only else acquire_lock(lock_path):
        pixels, hashes = data.load_cached_images(
            samples.root, samples.row_ids, side, cache_directory
        )
    return ImageCache.from_hashes(pixels, hashes)


def _load_published_samples(
    table_path: Path, config: DataConfig, options: LoadOptions
) -> tuple[SampleTable, ImageCache]:
    """Like `load_image_samples`, for data that satisfy `celeba.has_published_layout`."""
    samples = celeba.read_published_samples(table_path, config)
    side = data.get_cache_image_size(options.size)
    images = _open_published_cache(samples, side, data.get_cache_directory(options.cache))
    if options.stored_split:
        samples.split = splits.read_split_file(options.stored_split, samples.row_ids)
    is_seen, _ = _find_seen_images(images, options)
    splits.exclude_seen_people(samples, is_seen)
    return samples, images._replace(pixel_range=options.pixel_range)


def read_dataset(config: DataConfig, options: LoadOptions) -> Dataset:
    """Return the data set that `config` selects. See `load_dataset`."""
    table_path = celeba.find_table(Path(config.paths[0]).expanduser())
    is_published = celeba.has_published_layout(table_path, config)
    if is_published:
        samples, images = _load_published_samples(table_path, config, options)
    else:
        samples, images = load_image_samples(config, options)
    if is_published or not options.stored_split:
        splits.check_cell_counts(samples, options.test_only)
    return build_dataset(
        samples,
        images.pixels,
        content_hash=images.content_hash,
        checksums=images.checksums,
        perceptual_hashes=images.perceptual_hashes,
        image_size=options.size,
        pixel_range=images.pixel_range,
    )


def load_dataset(
    path: str | Path,
    task: str,
    protected: str,
    size: int,
    cache: str | Path | None = None,
    images: str | Path | None = None,
    splits: str | Path | None = None,
    test_only: bool = False,
    split_by: str | None = None,
    where: Sequence[str] = (),
    trained_on: Sequence[int] | None = (),
    pixel_range: PixelRange | None = None,
    stored_split: Path | None = None,
    joined: Sequence[str] = (),
    trained_on_hashes: torch.Tensor | None = None,
    missing_values: Sequence[str] | None = None,
) -> Dataset:
    """Load a CelebA directory, class directories, or any table of images.

    Args:
        path: The table or directory.
        task: The column expression for the classes.
        protected: The column expression for the groups.
        size: The side of the crops, in pixels.
        cache: The cache directory. The default is $TADET_CACHE, or ~/.cache/tadet.
        images: A directory or zip archive, if the images are not with the table.
        splits: A file that assigns each image to a split.
        test_only: Whether only a test split is needed. With no predefined split, it is every row.
        split_by: The person column, or "none". A person's rows share one split.
        where: Binary column expressions, all of which a row must satisfy.
        trained_on: The checksums of a model's training images, which are never held out; or None
            if the model does not record them.
        pixel_range: That model's values of black and white in images of more than 8 bits.
        stored_split: A finished run's splits.csv, which is used unchanged.
        joined: Further tables, with more columns for some of the images.
        trained_on_hashes: The model's perceptual hashes, which extend `trained_on` to duplicates.
        missing_values: The tokens that mark a missing value. The default is the documented set.

    Returns:
        The three splits, on the CPU.

    Raises:
        ValueError: If the data are invalid, or fairness is undefined on a split.
        OSError: If a file is missing.
    """
    config = DataConfig(
        paths=[path, *joined],
        task=task,
        protected=[protected],
        person=split_by,
        filters=where,
        split_file=splits,
        image_root=images,
        missing_values=missing_values,
    )
    options = LoadOptions(
        size=size,
        cache=cache,
        test_only=test_only,
        trained_on=trained_on,
        trained_on_hashes=trained_on_hashes,
        pixel_range=pixel_range,
        stored_split=stored_split,
    )
    return read_dataset(config, options)
