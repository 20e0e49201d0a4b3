"""Finds columns and file-name prefixes whose content resembles a person identifier.

A person's rows share one protected group, so an identifier's repeated values seldom mix groups.
"""

import re
import shlex
from collections.abc import Collection, Iterator, Sequence

import numpy as np
import polars as pl

from ..torchless import Array
from .encoding import EncodedColumn
from .table import Table, factorize_series
from .values import KEY_COLUMN_PATTERN, MISSING_TOKENS, is_file_column_name, is_image_name

MIN_PERSON_COUNT = 30
MAX_MIXED_FRACTION = 0.1
MAX_SAMPLE_SIZE = 30_000
# For 009055_1M54.jpg or sub-01_T1.png; a3f9_left.jpg; Ann_Lee_0001.jpg; and n000002/0001.jpg.
PREFIX_PATTERNS = (r"^(\D*\d+)[-_ ]", r"^([^_]+)_", r"^(\D+)[-_ ]\d", r"([^/]+)/[^/]+$")
AGE_NAME_PATTERN = r"(?i)(^|[\W_])(age|years?|birth\w*|dob)($|[\W_])"


class PersonCandidateError(ValueError):
    """The person is ambiguous. `candidates` are the values of --person that would settle it."""

    candidates: Sequence[str] = ()


def list_path_columns(table: Table) -> list[int]:
    """Return the `file_column` or, failing that, the columns named like image_id."""
    if table.file_column is not None:
        return [table.file_column]
    return [column for column, name in enumerate(table.column_names) if is_file_column_name(name)]


def extract_pattern(paths: pl.Series, pattern: str) -> pl.Series:
    """Return the first group of `pattern` in each base name, or in the path if it contains /."""
    paths = paths.str.replace_all("\\", "/", literal=True)
    names = paths if "/" in pattern else paths.str.split("/").list.last()
    return names.str.extract(pattern, min(1, re.compile(pattern).groups)).fill_null("")


def count_mixed_values(codes: Array, attribute: EncodedColumn) -> tuple[int, int, float]:
    """Count the `codes` that repeat, those that mix groups, and those expected to by chance."""
    is_known = (codes >= 0) & (attribute.codes >= 0)
    codes, groups = codes[is_known], attribute.codes[is_known]
    sizes = np.bincount(codes)
    last_groups = np.zeros(len(sizes), np.int64)
    last_groups[codes] = groups
    mixed_count = len(np.unique(codes[groups != last_groups[codes]]))
    sizes = sizes[sizes > 1]
    fractions = np.bincount(groups) / max(1, len(groups))
    unmixed_probabilities = np.power(fractions, sizes[:, None]).sum(axis=1)
    return len(sizes), mixed_count, float(np.sum(1 - unmixed_probabilities))


def _is_binned_by(name: str, values: pl.Series, attribute: EncodedColumn) -> bool:
    """Return whether the groups are intervals of `values`, as age bands are of age."""
    # Identifiers may also be numbered group by group, so the names must indicate intervals too.
    has_ranges = any(re.search(r"\D\d|\d\D", text) for text in attribute.categories)
    is_age = re.search(AGE_NAME_PATTERN, f"{name} {attribute.name}")
    has_related_name = is_age or name.lower() in attribute.name.lower()
    if re.search(KEY_COLUMN_PATTERN, name) or not (has_ranges or has_related_name):
        return False
    numbers = values.cast(pl.Float64, strict=False)
    rows = pl.DataFrame({"number": numbers, "text": values, "group": attribute.codes})
    rows = rows.filter(pl.col("group") >= 0).unique("text", keep="first")
    groups = rows.sort("number", "text")["group"].to_numpy()
    return int(np.count_nonzero(np.diff(groups))) < 2 * len(attribute.categories)


def _is_candidate(name: str, values: pl.Series, attributes: Sequence[EncodedColumn]) -> bool:
    """Return whether enough `values` repeat, and mix the groups far less than by chance."""
    if not MIN_PERSON_COUNT <= values.n_unique() <= len(values) - MIN_PERSON_COUNT:
        return False
    distinct, indices = factorize_series(values)
    is_missing = distinct.str.to_lowercase().is_in(MISSING_TOKENS).to_numpy()
    codes = np.where(is_missing[indices], -1, indices.astype(np.int64))
    if not attributes:  # With no groups, the name is the only evidence.
        repeated_count = int(np.count_nonzero(np.bincount(codes[codes >= 0]) > 1))
        return repeated_count >= MIN_PERSON_COUNT and bool(re.search(KEY_COLUMN_PATTERN, name))
    for attribute in attributes:
        repeated_count, mixed_count, expected_count = count_mixed_values(codes, attribute)
        # A Poisson z-score of 3, and at most a quarter of the expected count.
        limit = min(expected_count - 3 * np.sqrt(max(expected_count, 1)), expected_count / 4)
        is_unmixed = mixed_count <= min(limit, MAX_MIXED_FRACTION * repeated_count)
        has_enough_values = repeated_count >= MIN_PERSON_COUNT
        if has_enough_values and is_unmixed and not _is_binned_by(name, values, attribute):
            return True
    return False


def _iterate_identifiers(
    table: Table, reserved_columns: Collection[int], rows: Array
) -> Iterator[tuple[str, pl.Series]]:
    """Yield each unused column or prefix pattern, as --person names it, with its `rows`."""
    for column, name in enumerate(table.column_names):
        if column in reserved_columns or column == table.file_column or not name:
            continue
        first_values = table.get_series(column).gather(rows[:100])
        is_fractional = (first_values.cast(pl.Float64, strict=False).fill_nan(0) % 1 != 0).any()
        if not is_fractional and not any(map(is_image_name, first_values)):
            yield name, table.get_series(column).gather(rows)
    for column in list_path_columns(table):
        paths = table.get_series(column).gather(rows)
        for pattern in PREFIX_PATTERNS:
            yield pattern, extract_pattern(paths, pattern)


def check_no_person_candidates(
    table: Table, reserved_columns: Collection[int], attributes: Sequence[EncodedColumn]
) -> None:
    """Raise `PersonCandidateError` if an unused column or a file-name prefix may identify people.

    Args:
        table: The rows, of which a random sample is examined if there are many.
        reserved_columns: Columns that have another role.
        attributes: The protected groups of each row. A row with no known group is ignored.
    """
    rows = np.arange(len(table))
    if attributes:
        rows = np.flatnonzero(np.any([attribute.codes >= 0 for attribute in attributes], axis=0))
    if len(rows) > MAX_SAMPLE_SIZE:
        rows = np.sort(np.random.default_rng(0).choice(rows, MAX_SAMPLE_SIZE, replace=False))
    attributes = [attribute.take(rows) for attribute in attributes]
    flag_by_candidate = {
        name: f"--person {shlex.quote(name)} (such as {values.max()!r})"
        for name, values in _iterate_identifiers(table, reserved_columns, rows)
        if _is_candidate(name, values, attributes)
    }
    if flag_by_candidate:
        flags = " or ".join(list(flag_by_candidate.values())[:3])
        error = PersonCandidateError(
            f"{table.source}: a column or a file-name prefix repeats as a person's identifier "
            f"does. Pass {flags}, or --person none if each row is a different person."
        )
        error.candidates = list(flag_by_candidate)
        raise error
