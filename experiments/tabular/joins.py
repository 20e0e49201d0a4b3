"""Join tables. A join gives exactly one pairing of rows, or raises an error.

The key rules, in order, are those of docs/input-formats.md:

1. The column or the pair of columns that `--id` names.
2. A column that both tables have under one name, and whose values are unique.
3. File names, matched by their longest common path suffix.
4. The person column, if the right table has one row per person.

Rule 5, row position, depends on the filters, and is in `audit.sources`.
"""

import itertools
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import polars as pl

from ..torchless import Array
from .column_roles import ROW_LABEL_PATTERN, is_person_column
from .path_matching import are_in_different_splits, match_paths, normalize_paths
from .table import Table
from .values import (
    MISSING,
    MISSING_TOKENS,
    NUMBER_PATTERN,
    is_file_column_name,
    is_image_name,
    normalize_name,
)

INTEGER_PATTERN = r"(-?)0*(\d+)(\.0*)?"
NUMBERED_FILE_PATTERN = r"^(.*[/\\])?(\d+)\.[a-zA-Z]\w*$"
# Patterns for a normalized column name.
COUNTER_NAME_PATTERN = r"|index|idx|level\d|unnamed:?\d*|(row|line)\W?(id|no|nr|num|number|name)?|#"
FILE_WORD_PATTERN = r"file|image|img|photo|pic|jpg|png|path|url"
NUMBER_SUFFIX_PATTERN = r"(number|num|no|nr|idx|#)\W?$"
KEY_HINT = "Pass --id COLUMN, --id LEFT=RIGHT for two names, or --id position for the row order."


@dataclass(eq=False)
class JoinSide:
    """One table of a join.

    Attributes:
        table: The table.
        row_indices: The rows that take part in the join.
        measured_columns: Columns of labels or predictions, which are never inferred as keys.
        counter_columns: Columns that only number the rows, which are never inferred as keys.
        key_name: The column that --id names in this table, or "" to infer the key.
    """

    table: Table
    row_indices: Array
    measured_columns: set[int] = field(default_factory=set)
    counter_columns: set[int] = field(default_factory=set)
    key_name: str = ""


class KeyColumn(NamedTuple):
    """The non-missing `values` of one column of `side`, and the table rows that contain them."""

    side: JoinSide
    column: int
    row_indices: Array
    values: pl.Series

    @property
    def name(self) -> str:
        """The header name, or the column number if the name is blank."""
        return self.side.table.column_names[self.column] or f"column {self.column + 1}"


class JoinResult(NamedTuple):
    """A pairing of rows by two key columns.

    Attributes:
        left_key: The key of the left table.
        right_key: The key of the right table.
        right_indices: For each row of the left table, its row in the right table, or `MISSING`.
    """

    left_key: KeyColumn
    right_key: KeyColumn
    right_indices: Array

    @property
    def match_count(self) -> int:
        """The number of left rows that have a right row."""
        return int(np.count_nonzero(self.right_indices >= 0))


# ---- Key columns ----
def is_file_name_column(table: Table, column: int) -> bool:
    """Return whether `column` contains names such as a.jpg, or is named like `image_id`."""
    name = normalize_name(table.column_names[column])
    if is_image_name(table.get_value(0, column)):
        return True
    if not re.search(FILE_WORD_PATTERN, name):
        return False
    if is_file_column_name(name):
        return True
    # If `image_number` repeats, it counts the images of each person, and names no file.
    is_numbered = is_file_column_name(re.sub(NUMBER_SUFFIX_PATTERN, "", name))
    return is_numbered and is_unique(table.get_series(column))


def is_row_counter(table: Table, column: int) -> bool:
    """Return whether `column` only numbers the rows, by its name or by counting from 0 or 1."""
    first_value = table.get_value(0, column)
    if is_file_name_column(table, column):
        return ROW_LABEL_PATTERN.fullmatch(first_value) is not None
    if re.fullmatch(COUNTER_NAME_PATTERN, normalize_name(table.column_names[column])):
        return re.fullmatch(NUMBER_PATTERN, first_value) is not None
    if first_value not in ("0", "1") or not _is_sequence(table.get_series(column), first_value):
        return False
    return not is_person_column(table, column)


def _is_sequence(values: pl.Series, first_value: str) -> bool:
    """Return whether `values` are the consecutive integers from `first_value`."""
    start = int(first_value)
    stop = start + len(values)
    if values[-1] != str(stop - 1):
        return False
    return values.equals(pl.int_range(start, stop, eager=True).cast(pl.String))


def read_key_values(table: Table, column: int) -> pl.Series:
    """Return a column with null for missing values, and without spreadsheet formula escapes."""
    values = table.get_series(column)
    tokens = [token for token in MISSING_TOKENS if table.parse_field(token) == token]
    is_missing = values.str.to_lowercase().is_in(tokens)
    if is_missing.any():
        values = values.set(is_missing, None)
    if values.str.starts_with("'").any():
        values = values.str.replace(r"^'([=+@-])", "${1}")
    return values


def _read_key(side: JoinSide, column: int) -> KeyColumn:
    """Return the non-missing values of `column` in the rows of `side`."""
    values = read_key_values(side.table, column)
    row_indices = side.row_indices[values.is_not_null().to_numpy()[side.row_indices]]
    if len(row_indices) < len(values):
        values = values.gather(row_indices)
    return KeyColumn(side, column, row_indices, values)


def is_unique(values: pl.Series) -> bool:
    """Return whether no value repeats."""
    # Distinct hashes prove it, and are several times faster to count than strings.
    return values.hash().n_unique() == len(values) or values.n_unique() == len(values)


def _is_identifier(key: KeyColumn) -> bool:
    """Return whether `key` is meant to identify rows, as opposed to being unique by chance."""
    table = key.side.table
    if is_file_name_column(table, key.column) or is_person_column(table, key.column):
        return True
    return normalize_name(key.name).endswith("id")


# ---- Matching two key columns ----
def _match_equal_values(left: pl.Series, right: pl.Series) -> Array:
    """Return the index of each `left` value among the unique `right` values, or `MISSING`."""
    lookup = right.to_frame("key").with_row_index()
    joined = left.to_frame("key").join(lookup, on="key", how="left", maintain_order="left")
    return joined["index"].cast(pl.Int64).fill_null(MISSING).to_numpy()


def _match_integers(left: pl.Series, right: pl.Series) -> Array | None:
    """Match 7, 007, 7.0 and 007.png. Return None for other values, or if two would be merged."""
    is_integer = [_are_integers(values) for values in (left, right)]
    if not any(is_integer):
        return None
    integers = []
    for values, is_parsed in zip((left, right), is_integer, strict=True):
        stems = values if is_parsed else values.str.replace(NUMBERED_FILE_PATTERN, "${2}")
        if not _are_integers(stems):
            return None
        integers.append(stems.str.replace(f"^{INTEGER_PATTERN}$", "${1}${2}"))
    left_integers, right_integers = integers
    if not is_unique(right_integers) or left_integers.n_unique() < left.n_unique():
        return None
    return _match_equal_values(left_integers, right_integers)


def _are_integers(values: pl.Series) -> bool:
    """Return whether the first 100 `values` are integers."""
    return bool(values.head(100).str.contains(f"^{INTEGER_PATTERN}$").all())


def _match_path_suffixes(left: KeyColumn, right: KeyColumn) -> Array:
    """Return the index of the `right` path that names the same file as each `left` path."""
    left_paths = left.values.to_list()
    right_paths = right.values.to_list()
    try:
        left_indices = match_paths(right_paths, left_paths)
        if (left_indices < 0).any():  # Two right paths may be tied for one left path.
            match_paths(left_paths, right_paths)
    except ValueError as error:
        sources = f"{right.side.table.source} and {left.side.table.source}"
        raise ValueError(f"Cannot join {sources}: {error} Select one with --where.") from None
    matched = np.flatnonzero(left_indices >= 0)
    right_indices = np.full(len(left_paths), MISSING)
    right_indices[left_indices[matched]] = matched
    overwritten = matched[right_indices[left_indices[matched]] != matched]
    if overwritten.size:
        first = overwritten[0]
        paths = f"{right_paths[first]} and {right_paths[right_indices[left_indices[first]]]}"
        raise left.side.table.make_error(f"one row matches both {paths}. Remove one of them.")
    return right_indices


def _match_keys(left: KeyColumn, right: KeyColumn) -> JoinResult:
    """Pair the rows by equal values, or failing that as integers or as file names."""
    keys = (left, right)
    matches = _match_equal_values(left.values, right.values)
    if np.count_nonzero(matches >= 0) < min(len(left.values), len(right.values)):
        integer_matches = _match_integers(left.values, right.values)
        if integer_matches is not None:
            matches = integer_matches
        elif any(is_file_name_column(key.side.table, key.column) for key in keys):
            matches = _match_path_suffixes(left, right)
    right_indices = np.full(len(left.side.table), MISSING)
    right_indices[left.row_indices] = np.append(right.row_indices, MISSING)[matches]
    return JoinResult(left, right, right_indices)


def _match_unique_columns(
    left: JoinSide, right: JoinSide, column_pairs: Sequence[tuple[int, int]]
) -> list[JoinResult]:
    """Return the pairing by each pair of columns in which no value repeats."""
    candidates = []
    for left_column, right_column in column_pairs:
        keys = (_read_key(left, left_column), _read_key(right, right_column))
        if all(len(key.values) and is_unique(key.values) for key in keys):
            candidates.append(_match_keys(*keys))
    return candidates


# ---- Candidate keys ----
def _list_eligible_columns(side: JoinSide) -> list[int]:
    """Return the columns that are not measured, not row counters and not fractional."""
    columns = []
    for column in range(len(side.table.column_names)):
        first_value = side.table.get_value(0, column)
        is_number = re.fullmatch(NUMBER_PATTERN, first_value)
        is_fractional = is_number and not re.fullmatch(INTEGER_PATTERN, first_value)
        if not is_fractional and column not in side.measured_columns | side.counter_columns:
            columns.append(column)
    return columns


def _list_shared_columns(left: JoinSide, right: JoinSide) -> list[tuple[int, int]]:
    """Return the pairs of eligible columns that have the same name."""
    left_columns, right_columns = (
        {normalize_name(side.table.column_names[i]): i for i in _list_eligible_columns(side)}
        for side in (left, right)
    )
    return [(i, right_columns[name]) for name, i in left_columns.items() if name in right_columns]


def _is_placeholder(table: Table, column: int) -> bool:
    """Return whether a `file` column counts from 0, or copies a key that has its own name."""
    if table.column_names[column] != "file":
        return False
    head = table.frame.head(1000)
    values = head.to_series(column)
    return _is_sequence(values, "0") or sum(map(values.equals, head.iter_columns())) > 1


def _are_file_columns(columns: Sequence[tuple[Table, int]]) -> bool:
    """Return whether two differently named `columns` may contain the names of the same files.

    Any two integer columns overlap by chance, so an integer column must be named for files.
    """
    has_file_names = [is_file_name_column(table, i) for table, i in columns]
    integer_columns = [
        (table, i) for table, i in columns if re.fullmatch(INTEGER_PATTERN, table.get_value(0, i))
    ]
    if any(_is_placeholder(table, i) for table, i in integer_columns):
        return False
    if len(integer_columns) == 2:
        return all(has_file_names)
    if integer_columns:
        ((table, column),) = integer_columns
        has_key_name = is_file_column_name(table.column_names[column])
        return all(has_file_names) or (any(has_file_names) and has_key_name)
    return any(has_file_names) or any(is_file_column_name(t.column_names[i]) for t, i in columns)


def _list_file_columns(left: JoinSide, right: JoinSide) -> list[tuple[int, int]]:
    """Return the pairs of differently named eligible columns that may name the same files."""
    all_pairs = itertools.product(_list_eligible_columns(left), _list_eligible_columns(right))
    pairs = sorted(set(all_pairs) - set(_list_shared_columns(left, right)))
    return [(i, j) for i, j in pairs if _are_file_columns([(left.table, i), (right.table, j)])]


def _match_person_columns(left: JoinSide, right: JoinSide) -> list[JoinResult]:
    """Return the many-to-one pairing by each shared person column that is unique in `right`."""
    candidates = []
    for left_column, right_column in _list_shared_columns(left, right):
        if is_person_column(left.table, left_column):
            right_key = _read_key(right, right_column)
            if is_unique(right_key.values):
                candidates.append(_match_keys(_read_key(left, left_column), right_key))
    return candidates


def _is_plausible(candidate: JoinResult) -> bool:
    """Return whether `candidate` is a key. A few values of any column may be equal by chance."""
    keys = (candidate.left_key, candidate.right_key)
    row_count = min(len(key.side.row_indices) for key in keys)
    return 2 * candidate.match_count > row_count or any(map(_is_identifier, keys))


def _match_file_names(left: JoinSide, right: JoinSide) -> list[JoinResult]:
    """Return each unambiguous pairing by two differently named columns of file names."""
    candidates = []
    for i, j in _list_file_columns(left, right):
        if is_file_name_column(left.table, i) and is_file_name_column(right.table, j):
            with suppress(ValueError):  # Names that are tied cannot contradict another key.
                candidates += _match_unique_columns(left, right, [(i, j)])
    return candidates


def _infer_candidates(left: JoinSide, right: JoinSide, many_to_one: bool) -> list[JoinResult]:
    """Return the pairings by the first of key rules 2 to 4 that matches a row."""
    shared = _match_unique_columns(left, right, _list_shared_columns(left, right))
    candidates = list(filter(_is_plausible, shared))
    key_columns = [candidate.left_key.column for candidate in candidates if candidate.match_count]
    if any(is_file_name_column(left.table, column) for column in key_columns):
        return candidates
    if key_columns:  # A key such as `id` must not contradict the file names.
        return candidates + _match_file_names(left, right)
    by_file_name = _match_unique_columns(left, right, _list_file_columns(left, right))
    candidates += filter(_is_plausible, by_file_name)
    if many_to_one and not any(candidate.match_count for candidate in candidates):
        candidates += _match_person_columns(left, right)
    return candidates


def _match_named_key(left: JoinSide, right: JoinSide, many_to_one: bool) -> JoinResult:
    """Apply key rule 1: pair the rows by the column `key_name` of each side."""
    keys = [_read_key(side, side.table.find_column(side.key_name)) for side in (left, right)]
    for key in keys:
        if key.values.is_empty():
            raise key.side.table.make_error(f"--id column {key.name} is missing in every row.")
    for key in keys[1:] if many_to_one else keys:
        if not is_unique(key.values):
            row = key.row_indices[key.values.is_first_distinct().not_().arg_true()[0]]
            hint = "An earlier row has the same value. Specify a unique column with --id."
            raise key.side.table.make_value_error(row, key.column, hint)
    return _match_keys(*keys)


# ---- Selecting one pairing ----
def _is_conflicting(candidate: JoinResult, best: JoinResult) -> bool:
    """Return whether `candidate` gives a row of either table another partner than `best` does."""
    rows = np.flatnonzero(
        (candidate.right_indices >= 0) & (candidate.right_indices != best.right_indices)
    )
    is_left_matched = best.right_indices[rows] >= 0
    is_right_matched = np.isin(candidate.right_indices[rows], best.right_indices)
    return bool((is_left_matched | is_right_matched).any())


def _select_pairing(candidates: Sequence[JoinResult]) -> JoinResult:
    """Return the first candidate that matches the most rows, if no other contradicts it."""
    best = max(candidates, key=lambda candidate: candidate.match_count)
    if not best.match_count:
        examples = [
            f"{key.side.table.source} has {key.values.first()!r} in {key.name}"
            for key in (best.right_key, best.left_key)
        ]
        raise ValueError(f"The join matches no rows: {', and '.join(examples)}. {KEY_HINT}")
    conflicts = [other for other in candidates if _is_conflicting(other, best)]
    if conflicts:
        keys = "; ".join(f"{c.right_key.name} = {c.left_key.name}" for c in [best, *conflicts])
        message = f"these keys give different pairings with {best.left_key.side.table.source}"
        hint = KEY_HINT
        matched_rows = best.right_indices[best.right_indices >= 0]
        if not np.isin(conflicts[0].right_indices, matched_rows).any():  # No key covers both.
            hint = "Use one row per prediction, with one column that identifies it."
        raise best.right_key.side.table.make_error(f"{message}: {keys}. {hint}")
    return best


def _check_same_split(join: JoinResult) -> None:
    """Reject a key that restarts in each split, and so pairs val/7.jpg with train/7.jpg."""
    left, right = join.left_key.side.table, join.right_key.side.table
    if left.file_column is None or right.file_column is None:
        return
    if is_image_name(join.left_key.values[0]):
        return
    rows = np.flatnonzero(join.right_indices >= 0)
    left_paths = normalize_paths(left.get_series(left.file_column).gather(rows))
    right_paths = right.get_series(right.file_column).gather(join.right_indices[rows])
    pairs = pl.DataFrame({"left": left_paths, "right": normalize_paths(right_paths)})
    directories = pl.struct(pl.all().str.replace(r"[^/]*$", ""))
    for left_path, right_path in pairs.filter(directories.is_first_distinct()).iter_rows():
        if are_in_different_splits(left_path, right_path):
            pairing = f"key {join.left_key.name} pairs {left_path} with {right_path}"
            raise left.make_error(f"{pairing} of {right.source}, which is in another split.")


def join_tables(left: JoinSide, right: JoinSide, many_to_one: bool = False) -> JoinResult | None:
    """Left-join two tables by key rules 1 to 4, keeping the row order of `left`.

    Args:
        left: The table that defines the rows.
        right: The table in which each of those rows is looked up.
        many_to_one: Whether one right row may serve all the left rows of a person.

    Returns:
        The pairing, or None if no pair of columns can be a key.

    Raises:
        ValueError: The key matches no rows, is ambiguous, or pairs files of different splits.
    """
    if left.key_name and right.key_name:
        candidates = [_match_named_key(left, right, many_to_one)]
    else:
        candidates = _infer_candidates(left, right, many_to_one)
    if not candidates:
        return None
    join = _select_pairing(candidates)
    _check_same_split(join)
    return join


def make_no_key_error(left: JoinSide, right: JoinSide) -> ValueError:
    """Return the error for two tables to which no key rule applies."""
    sentences = [f"No column joins {right.table.source} and {left.table.source}."]
    for side in (right, left):
        for column in sorted(side.counter_columns):
            name = side.table.column_names[column] or column + 1
            sentences.append(f"Column {name} of {side.table.source} is a row counter, not a key.")
    return ValueError(" ".join([*sentences, KEY_HINT]))
