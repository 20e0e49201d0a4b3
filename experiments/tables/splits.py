"""Assigns samples to training, validation and test: by a predefined split, or a stratified one.

A *cell* is a (class, group) pair. A *cluster* is a person's rows together with their duplicates,
and is never divided between splits.
"""

import math
import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tadet import data

from ..console import format_truncated_list, log, track_progress
from ..tabular.column_roles import INVALID_SPLIT_HINT, choose_file_column, read_split_column
from ..tabular.encoding import EncodedColumn
from ..tabular.grouping import has_repeats, merge_groupings
from ..tabular.path_matching import strip_extension
from ..tabular.readers import read_table
from ..tabular.sample_table import TEST, TRAIN, UNASSIGNED, VALIDATION, SampleTable
from ..tabular.values import MISSING, SPLIT_CODES, SPLIT_COLUMN_NAMES
from ..torchless import Array
from .celeba import IDENTITY_STEM, PARTITION_STEM, find_annotation_file, look_up_annotations
from .dataset import count_cells

SPLIT_TITLES = ("training", "validation", "test")
CELEBA_SPLIT_ENDS = (162_770, 182_637, 202_599)  # The number of the last image in each split.
FRACTIONS = (0.7, 0.1, 0.2)
FRACTIONS_WITHOUT_TEST = (0.875, 0.125)  # The same ratio of training to validation.


# ---- Predefined splits ----
def read_split_file(path: Path, row_ids: list[str]) -> Array:
    """Return the split that the file `path` gives each of `row_ids`, or `UNASSIGNED`."""
    table = read_table(path, SPLIT_COLUMN_NAMES)
    file_column = choose_file_column(table, row_ids)
    other_columns = [column for column in range(len(table.column_names)) if column != file_column]
    if file_column is None or not other_columns:
        raise table.make_error("a split file needs a column of file names and a column of splits.")
    split = read_split_column(table, [file_column])
    if split is None:
        split = table.decode_tokens(other_columns[-1], SPLIT_CODES, INVALID_SPLIT_HINT)
    return look_up_annotations(table, file_column, split, row_ids)


def _get_official_split(row_ids: list[str]) -> Array | None:
    """Return the split by CelebA's official ranges, if `row_ids` are all of its images."""
    if len(row_ids) != CELEBA_SPLIT_ENDS[-1]:
        return None
    keys = get_image_keys(row_ids)
    if not all(key.isdecimal() for key in keys):
        return None
    return np.searchsorted(CELEBA_SPLIT_ENDS, [int(key) for key in keys])


def _find_partition_file(samples: SampleTable) -> Path | None:
    """Return CelebA's partition file, unless it belongs to an unrelated ./celeba directory."""
    path = find_annotation_file(samples.root, PARTITION_STEM)
    if path is None or path.relative_to(samples.root).parts[0].lower() != "celeba":
        return path
    return path if (read_split_file(path, samples.row_ids) != UNASSIGNED).any() else None


def _uses_celeba_identities(samples: SampleTable) -> bool:
    """Return whether the people come from CelebA's identity file."""
    return samples.is_celeba and samples.person_column.startswith(f"{IDENTITY_STEM}.")


def _check_no_person_leakage(samples: SampleTable) -> None:
    """Raise ValueError if a person has labeled rows in more than one split."""
    rows = np.flatnonzero((samples.split != UNASSIGNED) & (samples.target.codes >= 0))
    person_ids = samples.person_ids[rows]
    is_in_split = np.zeros((len(samples), len(SPLIT_TITLES)), bool)  # (people, splits)
    is_in_split[person_ids, samples.split[rows]] = True
    is_leaked = is_in_split.sum(axis=1) > 1
    if is_leaked.any():
        example = samples.row_ids[rows[is_leaked[person_ids]][0]]
        raise ValueError(
            f"The predefined split has {is_leaked.sum()} of the people in {samples.person_column} "
            f"in more than one split, such as the one in {example}, which would inflate the test "
            "metrics. Remove that split to have one generated, pass another column as --person, "
            "or keep it with --person none."
        )


def _apply_split_file(samples: SampleTable, path: Path) -> None:
    """Set the split from the file `path`, which must cover every labeled row."""
    samples.split = read_split_file(path, samples.row_ids)
    samples.split_note = f"The split is that of {path.name}."
    rows = np.flatnonzero((samples.split == UNASSIGNED) & (samples.target.codes >= 0))
    if rows.size:
        examples = format_truncated_list([samples.row_ids[row] for row in rows], 3)
        hint = "Add them, or exclude them with --where."
        raise ValueError(f"{path}: there is no split for {rows.size} images: {examples}. {hint}")


def apply_predefined_split(
    samples: SampleTable, column_split: Array | None, split_file: Path | None
) -> None:
    """Set the split from a column, a split file, or CelebA's partition file or ranges, if any.

    Raises:
        ValueError: If the split omits a labeled row, or divides a person.
    """
    partition_file = _find_partition_file(samples)
    official_split = _get_official_split(samples.row_ids)
    if column_split is not None:
        samples.split = column_split.astype(np.int64)
        samples.split_note = "The split is the table's own."
    elif path := split_file or partition_file:
        _apply_split_file(samples, path)
    elif official_split is not None and not samples.is_person_explicit:
        samples.split = official_split
        samples.split_note = "No split was found, so CelebA's official ranges are used."
        log.warning(samples.split_note)

    samples.is_split_predefined = bool((samples.split != UNASSIGNED).any())
    if samples.is_celeba:
        if partition_file:
            official_split = read_split_file(partition_file, samples.row_ids)
        if official_split is not None:
            samples.is_split_published = np.array_equal(official_split, samples.split)
    if not (samples.is_split_published and _uses_celeba_identities(samples)):
        _check_no_person_leakage(samples)


# ---- Stratified splits ----
def get_image_keys(names: list[str]) -> list[str]:
    """Return machine-independent keys: `names` with no extension or common absolute prefix."""
    paths = [unicodedata.normalize("NFC", name).replace("\\", "/") for name in names]
    if paths and re.match(r"/|\w:", paths[0]):
        paths = [path.lstrip("/") for path in paths]
        common_prefix = posixpath.commonpath([posixpath.dirname(path) for path in paths])
        paths = [path.removeprefix(common_prefix + "/") for path in paths]
    return [strip_extension(path.removeprefix("./")) for path in paths]


def get_hash_order(row_ids: list[str]) -> Array:
    """Return a pseudorandom permutation of the rows that depends only on `row_ids`."""
    return np.argsort([data.hash_json(key) for key in get_image_keys(row_ids)], kind="stable")


def split_by_row(row_ids: list[str], cells: Array, fractions: Sequence[float]) -> Array:
    """Return a split that divides each cell by `fractions`. Rows in cell −1 go to training."""
    order = get_hash_order(row_ids)
    split = np.full(len(row_ids), TRAIN)
    for cell in np.unique(cells[cells >= 0]):
        rows = order[cells[order] == cell]
        start = 0
        for split_code in reversed(range(1, len(fractions))):
            end = start + math.ceil(fractions[split_code] * len(rows))
            end = min(end, len(rows) - 1)  # Training keeps at least one row.
            split[rows[start:end]] = split_code
            start = end
    return split


def split_by_cluster(
    row_ids: list[str],
    cells: Array,
    fractions: Sequence[float],
    cluster_ids: Array,
    must_train: Array,
) -> Array:
    """Return a grouped stratified split, assigning each cluster greedily to the emptiest split.

    Args:
        row_ids: Determine the order of clusters of equal size.
        cells: Each row's stratum, or −1 if it does not count.
        fractions: The target size of each split.
        cluster_ids: Each row's cluster.
        must_train: A mask of whole clusters that are fixed in the training split.
    """
    cells_by_cluster: dict[int, list[int]] = defaultdict(list)
    for row in get_hash_order(row_ids):
        if cells[row] >= 0 and not must_train[row]:
            cells_by_cluster[cluster_ids[row]].append(cells[row])
    cell_sizes = np.bincount(cells[cells >= 0])
    target_counts = np.outer(fractions, cell_sizes)  # (splits, cells)
    counts = np.zeros_like(target_counts)
    np.add.at(counts[TRAIN], cells[must_train & (cells >= 0)], 1)
    split_by_cluster_id = np.full(cluster_ids.max() + 1, TRAIN)
    # Large clusters go first, so that the small ones can correct the imbalance.
    clusters = sorted(cells_by_cluster.items(), key=lambda item: -len(item[1]))
    for cluster_id, row_cells in track_progress(clusters, "Splitting", unit="clusters"):
        fill_ratios = counts[:, row_cells] / target_counts[:, row_cells]  # (splits, rows)
        split_code = np.argmin(fill_ratios @ (1 / cell_sizes[row_cells]))  # Rare cells weigh more.
        np.add.at(counts[split_code], row_cells, 1)
        split_by_cluster_id[cluster_id] = split_code
    return split_by_cluster_id[cluster_ids]


def _generate_split(
    samples: SampleTable, cells: Array, fractions: Sequence[float], is_seen: Array
) -> Array:
    """Return a split by `fractions` that holds out no person with a row in `is_seen`."""
    row_ids, person_ids = samples.row_ids, samples.person_ids
    if samples.is_person_explicit or has_repeats(person_ids):
        split = split_by_cluster(row_ids, cells, fractions, person_ids, np.zeros_like(is_seen))
    else:
        split = split_by_row(row_ids, cells, fractions)
    must_train = np.isin(person_ids, person_ids[is_seen])
    if (split[must_train] == TRAIN).all():  # A model trained on this split keeps its test set.
        return split
    return split_by_cluster(row_ids, cells, fractions, person_ids, must_train)


def _hold_out_unknown_groups(samples: SampleTable, cells: Array, is_seen: Array) -> None:
    """Move a fifth of the people of unknown group to test, as they count in the pooled metrics."""
    has_group = np.isin(samples.person_ids, samples.person_ids[cells >= 0])
    classes = np.where(has_group, MISSING, samples.target.codes)
    if (classes >= 0).any():
        fractions = (1 - FRACTIONS[TEST], FRACTIONS[TEST])
        is_held_out = _generate_split(samples, classes, fractions, is_seen) != TRAIN
        samples.split[is_held_out & ~has_group] = TEST


def create_missing_splits(samples: SampleTable, is_seen: Array) -> None:
    """Generate the whole split or, if it is predefined, its validation rows.

    Args:
        samples: The samples to modify.
        is_seen: A mask of the rows in the training set of the --init model.
    """
    y, attribute = samples.target.codes, samples.attributes[0]
    is_labeled = (y >= 0) & (attribute.codes >= 0)
    cells = np.where(is_labeled, y * len(attribute.categories) + attribute.codes, MISSING)
    if (samples.split != UNASSIGNED).any():
        is_training = samples.split == TRAIN
        cells[~is_training] = MISSING
        split = _generate_split(samples, cells, FRACTIONS_WITHOUT_TEST, is_seen)
        samples.split = np.where(is_training, split, samples.split)
        note = "The given split has no validation rows, so an eighth of its training rows are used"
    else:
        samples.split = _generate_split(samples, cells, FRACTIONS, is_seen)
        _hold_out_unknown_groups(samples, cells, is_seen)
        note = "No split was found, so each (class, group) cell is split about 70/10/20"
    if samples.person_column:
        cluster_name = "person" if _uses_celeba_identities(samples) else samples.person_column
        note += f", with each {cluster_name} in one split"
    samples.split_note = f"{note}."
    if samples.has_duplicates:
        samples.split_note += " Duplicates share a split."
    if is_seen.any():
        samples.split_note += " No person in the --init model's training set is held out."
    log.warning(samples.split_note)


# ---- Leakage ----
def _exclude_rows(samples: SampleTable, mask: Array, key: str, reason: str) -> None:
    """Unassign the held-out rows in `mask`, and count them under `key`."""
    count = int(mask.sum())
    if count:
        samples.split[mask] = UNASSIGNED
        samples.excluded_counts[key] = count
        note = f"{count} rows are excluded from validation and test, as {reason}."
        log.warning(note)
        samples.split_note += f" {note}"


def merge_duplicates(samples: SampleTable, duplicate_codes: Array) -> None:
    """Treat duplicates as one person, and keep each person only in their earliest split."""
    person_ids = merge_groupings(samples.person_ids, duplicate_codes)
    samples.has_duplicates = bool(person_ids.max() < samples.person_ids.max())
    samples.person_ids = person_ids
    if samples.is_split_published:  # Results must stay comparable with other work.
        return
    is_used = (samples.target.codes >= 0) & (samples.split != UNASSIGNED)
    earliest_splits = np.full(len(samples), TEST)
    np.minimum.at(earliest_splits, person_ids[is_used], samples.split[is_used])
    is_leaked = is_used & (samples.split > earliest_splits[person_ids])
    reason = "they, or their people, have duplicates in an earlier split"
    _exclude_rows(samples, is_leaked, "copies", reason)


def exclude_seen_people(samples: SampleTable, is_seen: Array) -> None:
    """Exclude from validation and test every person with a row in the mask `is_seen`."""
    is_leaked = np.isin(samples.person_ids, samples.person_ids[is_seen]) & (samples.split > TRAIN)
    reason = "the --init model was trained on them or on their people"
    _exclude_rows(samples, is_leaked, "trained_on", reason)


def assign_splits(samples: SampleTable, duplicate_codes: Array | None = None) -> None:
    """Merge any duplicates, and generate whichever splits are not predefined."""
    if duplicate_codes is not None:
        merge_duplicates(samples, duplicate_codes)
    if not (samples.split == VALIDATION).any():
        create_missing_splits(samples, is_seen=np.zeros(len(samples), bool))


# ---- Validation ----
def _check_split_cells(samples: SampleTable, attribute: EncodedColumn, split_code: int) -> None:
    """Check that fairness by `attribute` is defined on one split, and warn of its empty cells."""
    classes, groups = samples.target.categories, attribute.categories
    rows = samples.split == split_code
    counts = count_cells(
        samples.target.codes[rows], attribute.codes[rows], (len(classes), len(groups))
    )
    subject = f"The {SPLIT_TITLES[split_code]} split"
    if counts.shape == (2, 2) and not counts.all():
        raise ValueError(
            f"{subject} has an empty (y, a) cell for --protected {attribute.name}: 00, 01, 10, 11 "
            f"have {counts.ravel().tolist()} rows, and fairness needs all. {samples.split_note}"
        )
    if not counts.any():
        message = f"{subject} has no rows of known class and group for --protected {attribute.name}"
        raise ValueError(f"{message}. {samples.split_note}")
    for name, group_counts in zip(classes, counts, strict=True):
        if split_code == TRAIN and np.count_nonzero(group_counts) < 2:
            raise ValueError(
                f"In training, class {name!r} of {samples.target.name} is in fewer than two groups "
                f"of --protected {attribute.name}: {group_counts.tolist()}. "
                "Exclude it with --where, or merge it: COLUMN=VALUE,VALUE."
            )
    empty_cells = [f"{classes[y]} / {groups[a]}" for y, a in np.argwhere(counts == 0)]
    if empty_cells:
        samples.warn(f"{subject} has no examples of: {'; '.join(empty_cells)}.")


def check_cell_counts(samples: SampleTable, test_only: bool = False) -> None:
    """Raise ValueError if fairness is undefined for an attribute, in any split or just in test."""
    for index, attribute in enumerate(samples.attributes):
        for split_code in [TEST] if test_only else [TRAIN, VALIDATION, TEST]:
            _check_split_cells(samples, attribute, split_code)
        unknown_count = np.count_nonzero((samples.target.codes >= 0) & (attribute.codes < 0))
        if index and unknown_count:  # The first attribute's are in `excluded_counts`.
            message = f"{attribute.name} is unknown in {unknown_count:,} of the rows"
            samples.warn(f"{message}. They count in none of its gaps.")
