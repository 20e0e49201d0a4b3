"""Infers which columns of a table identify the person, the split, the row and the image file.

A parameter called `reserved_columns` lists columns that have another role, and are never inferred.

>>> table = Table.from_columns("visits", {"patient_id": ["P7", "P2", "?", "P7", "?"]})
>>> find_person_ids(table)
PersonIds(column='patient_id', codes=array([0, 1, 2, 0, 3]))
"""

import re
import shlex
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from ..torchless import Array
from .array_likes import check_length, to_single_column
from .encoding import EncodedColumn, get_observed_values, look_up_codes
from .grouping import is_nested_in, merge_groupings
from .path_matching import get_stem, normalize_path, strip_query
from .person_candidates import (
    MAX_MIXED_FRACTION,
    MIN_PERSON_COUNT,
    check_no_person_candidates,
    count_mixed_values,
    extract_pattern,
    list_path_columns,
)
from .table import Table, factorize_series
from .values import (
    KEY_COLUMN_PATTERN,
    MISSING,
    MISSING_TOKENS,
    SPLIT_CODES,
    SPLIT_COLUMN_NAMES,
    Value,
    is_file_column_name,
    is_image_name,
    normalize_name,
    normalize_text,
    normalize_token,
    parse_value,
    parse_values,
)

DEFAULT_COLUMN_NAMES = {
    "task": ("y", "y_true", "label"),
    "protected": ("a", "group"),
    "prediction": ("prediction", "y_pred", "pred"),
    "score": ("score",),
    "person": ("person", "patient", "person_id", "patient_id", "subject_id", "lesion_id"),
}

# Patterns for a column name, after `normalize_name`.
HUMAN_PATTERN = r"(patient|subject|identity|person|participant)"
PERSON_PATTERN = rf"({HUMAN_PATTERN}|lesion)"
ID_PATTERN = r"(u{0,2}id|idx|index|identifier|code|key|hash)"
QUALIFIER_PATTERN = (
    r"(anon[a-z]*|deid[a-z]*|pseudo[a-z]*|hashed|unique|original|source|study|trial|client)"
)
NOT_PREDICTED_PATTERN = r"(?!pred|guess|estimated|detected|matched|nearest|top).*"
PERSON_ID_PATTERNS = (
    rf"{NOT_PREDICTED_PATTERN}{HUMAN_PATTERN}\W?({ID_PATTERN}|no|nr|nbr|num|number|name|#)\W?",
    rf"{NOT_PREDICTED_PATTERN}lesion\W?(u{{0,2}}id|identifier)\W?",
    rf"({ID_PATTERN}|name)\W?{PERSON_PATTERN}",
    r"rowindex|\.row",  # Resampled predictions from caret and tidymodels.
)

PERSON_DIRECTORY_PATTERN = rf"(?i)(?:^|[/\\])((?:{HUMAN_PATTERN}|sub)[-_ ]?\d+)[/\\]"
PERSON_DIRECTORY_COLUMN = "folder"  # Stored as the person column if each person has a directory.
ROW_LABEL_PATTERN = re.compile(r"row \d+")
# Lower-case identifiers that `parse_value` leaves unchanged: integers over 9, and the likes of p07.
CANONICAL_ID_PATTERN = r"^([1-9][0-9]+|[a-z][a-z_-]*[0-9][a-z0-9_-]*)$"
INVALID_SPLIT_HINT = "Expected a split: 0/1/2 or train/val/test."


# ---- Person ----
class PersonIds(NamedTuple):
    """Each row's person, numbered from 0 in order of first appearance."""

    column: str  # "" if every row is a separate person.
    codes: Array


def encode_identifiers(table: Table, column: int) -> Array:
    """Return codes that are equal for equal parsed values of `column`, and −1 if it is missing."""
    distinct, indices = table.factorize(column)
    if column == table.file_column:
        return indices.astype(np.int64)

    # There may be a million identifiers, so only those with other spellings are parsed in Python.
    keys = distinct.str.to_lowercase()
    is_canonical = keys.str.contains(CANONICAL_ID_PATTERN)
    other_texts = distinct.filter(~is_canonical).to_list()
    # One canonical identifier tells `parse_values` that the column is not boolean.
    value_by_text = parse_values(other_texts + distinct.filter(is_canonical).head(1).to_list())
    other_keys = [_format_identifier(value_by_text[text]) for text in other_texts]
    keys.scatter((~is_canonical).arg_true(), pl.Series(other_keys, dtype=pl.String))

    has_equal_keys = keys.n_unique() < len(keys)
    key_codes = factorize_series(keys)[1] if has_equal_keys else np.arange(len(keys))
    is_missing = keys.is_in(MISSING_TOKENS).to_numpy()
    return np.where(is_missing, MISSING, key_codes.astype(np.int64))[indices]


def _format_identifier(value: Value) -> str:
    """Return a string that is equal only for equal values. Parsed text is never upper-case."""
    if isinstance(value, str):
        return value
    numerator, denominator = value.as_integer_ratio()
    return str(numerator) if denominator == 1 else f"{numerator} OVER {denominator}"


def is_person_column(table: Table, column: int, min_count: int = 3) -> bool:
    """Return whether `column` is named like patient_id or subject, and not like patient_age."""
    name = normalize_name(table.column_names[column])
    if any(re.fullmatch(pattern, name) for pattern in PERSON_ID_PATTERNS):
        return True
    has_person_name = re.fullmatch(rf"({QUALIFIER_PATTERN}\W?)?{PERSON_PATTERN}", name)
    if not has_person_name or column == table.file_column:
        return False
    distinct, _ = table.factorize(column)
    words = distinct.filter(~distinct.str.contains(r"\d")).to_list()
    missing_count = sum(parse_value(word) in MISSING_TOKENS for word in words)
    if "lesion" in name and missing_count < len(words):
        return False  # A lesion's identifier contains a digit, and its diagnosis does not.
    is_boolean = all(parse_value(text) in (-1, 0, 1, *MISSING_TOKENS) for text in distinct)
    return len(distinct) - missing_count >= min_count and not is_boolean


def find_person_ids_in_paths(paths: Sequence[str] | pl.Series) -> PersonIds:
    """Identify people by directories such as patient00012 or sub-03, if every path has one."""
    if len(paths) and re.search(PERSON_DIRECTORY_PATTERN, paths[0]):
        directories = pl.Series(paths).str.extract(PERSON_DIRECTORY_PATTERN).str.to_lowercase()
        if not directories.has_nulls():
            _, codes = factorize_series(directories)
            return PersonIds(PERSON_DIRECTORY_COLUMN, codes.astype(np.int64))
    return PersonIds("", np.arange(len(paths)))


def is_person_pattern(person: str) -> bool:
    """Return whether the value of --person has the syntax of a regular expression."""
    return re.search(r"[\\^(\[]", person) is not None


def _read_person_ids(table: Table, person: str) -> PersonIds:
    """Identify people by the column `person`, or by that pattern in the file names."""
    if normalize_name(person) == "none":
        return PersonIds("", np.arange(len(table)))
    is_column = normalize_name(person) in map(normalize_name, table.column_names)
    if is_column or not is_person_pattern(person):
        column = table.find_column(person)
        codes = encode_identifiers(table, column)
        return PersonIds(table.column_names[column], merge_groupings(codes))
    for column in list_path_columns(table):
        try:
            matches = extract_pattern(table.get_series(column), person)
        except (re.PatternError, pl.exceptions.ComputeError) as error:
            raise ValueError(f"--person {person} is an invalid pattern: {error}") from None
        codes = encode_identifiers(Table.from_columns(table.source, {person: matches}), 0)
        if (codes >= 0).any():
            return PersonIds(person, merge_groupings(codes))
    raise table.make_error(f"--person {person} is not a column, and matches no file name.")


def _find_named_person_ids(table: Table, columns: Sequence[int]) -> PersonIds:
    """Identify people by the coarsest of `columns`, or else by the directories of the files."""
    groupings = {column: encode_identifiers(table, column) for column in columns}
    groupings = {column: codes for column, codes in groupings.items() if (codes >= 0).any()}
    if not groupings:
        if table.file_column is None:
            return PersonIds("", np.arange(len(table)))
        return find_person_ids_in_paths(table.get_series(table.file_column))
    for column, coarse in groupings.items():
        others = [codes for codes in groupings.values() if codes is not coarse]
        if all(is_nested_in(fine, coarse) for fine in others):
            # Where the patient is missing, the rows of one lesion still form a cluster.
            return PersonIds(table.column_names[column], merge_groupings(coarse, *others))
    names = " and ".join(table.column_names[column] for column in groupings)
    hint = "Pass --person COLUMN, or --person none."
    raise table.make_error(f"{names} may each identify the person, but they disagree. {hint}")


def _check_is_not_category(table: Table, column: int, attributes: Sequence[EncodedColumn]) -> None:
    """Raise ValueError if `column` has few values that mix the groups, as school subjects do."""
    if len(table.factorize(column)[0]) >= MIN_PERSON_COUNT:
        return
    codes = encode_identifiers(table, column)
    counts = [count_mixed_values(codes, attribute) for attribute in attributes]
    is_mixed = all(mixed > MAX_MIXED_FRACTION * repeated for repeated, mixed, _ in counts)
    # With no groups, only words such as math are evidence of a category.
    if is_mixed and (attributes or not table.get_series(column).str.contains(r"\d").any()):
        name = table.column_names[column]
        raise table.make_error(
            f"column {name} has only {len(np.unique(codes[codes >= 0]))} values, such as "
            f"{table.get_value(codes.argmax(), column)!r}, which may be categories and not people. "
            f"Pass --person {shlex.quote(name)} if they are people, or else --person none."
        )


def find_person_ids(
    table: Table,
    person: str | None = None,
    reserved_columns: Collection[int] = (),
    attributes: Sequence[EncodedColumn] | None = None,
) -> PersonIds:
    """Identify each row's person. A row with a missing identifier is a separate person.

    Args:
        table: The rows.
        person: A column name, a regular expression for the file name, or "none". By default the
            coarsest person column is used, and failing that the directories in the file names.
        reserved_columns: Columns that are not inferred.
        attributes: The protected groups, against which the default is checked. None skips that.

    Raises:
        ValueError: If `person` is invalid, or is None and the person is ambiguous.
    """
    if person:
        return _read_person_ids(table, person)
    free_columns = _get_free_columns(table, reserved_columns)
    columns = [column for column in free_columns if is_person_column(table, column)]
    if attributes is None or table.is_replay:
        return _find_named_person_ids(table, columns)
    for column in columns or [c for c in free_columns if is_person_column(table, c, min_count=2)]:
        _check_is_not_category(table, column, attributes)
    people = _find_named_person_ids(table, columns)
    if not people.column:
        check_no_person_candidates(table, reserved_columns, attributes)
    return people


def encode_person_values(person: Any, reference_argument: str, length: int) -> PersonIds:
    """Encode the array-like `person`, which must have the `length` of `reference_argument`."""
    name, values = to_single_column("person", person, "person")
    check_length("person", values, reference_argument, length)
    code_by_value = {value: code for code, value in enumerate(get_observed_values(values))}
    return PersonIds(name, merge_groupings(look_up_codes(values, code_by_value)))


def _get_free_columns(table: Table, reserved_columns: Collection[int]) -> list[int]:
    """Return the columns of `table` that are not reserved."""
    return [column for column in range(len(table.column_names)) if column not in reserved_columns]


# ---- Split ----
def _has_split_name(table: Table, column: int) -> bool:
    """Return whether `column` is named split or partition."""
    return normalize_name(table.column_names[column]) in SPLIT_COLUMN_NAMES


def _has_split_words(table: Table, column: int) -> bool:
    """Return whether every known value of `column` is a word such as train, and not a digit."""
    words = {token for token in SPLIT_CODES if not token.isdecimal()}
    first_token = normalize_token(table.get_value(0, column))
    if first_token not in {*words, *MISSING_TOKENS} or table.count_distinct(column) > 1000:
        return False
    tokens = set(map(normalize_token, table.get_distinct_values(column))) - set(MISSING_TOKENS)
    return bool(tokens) and tokens <= words


def find_split_columns(table: Table, reserved_columns: Collection[int] = ()) -> list[int]:
    """Return the columns named split or partition or, failing that, those with split words."""
    columns = _get_free_columns(table, reserved_columns)
    named_columns = [column for column in columns if _has_split_name(table, column)]
    return named_columns or [column for column in columns if _has_split_words(table, column)]


def read_split_column(table: Table, reserved_columns: Collection[int] = ()) -> Array | None:
    """Return each row's split as 0, 1 or 2, or None if no column defines a split.

    Raises:
        ValueError: If a value is not a split, or two split columns disagree.
    """
    split_by_name = {}
    for column in find_split_columns(table, reserved_columns):
        split = table.decode_tokens(column, SPLIT_CODES, INVALID_SPLIT_HINT)
        if split.min() < split.max() or _has_split_name(table, column):
            split_by_name[table.column_names[column]] = split
    if not split_by_name:
        return None
    split, *other_splits = split_by_name.values()
    if not all(np.array_equal(split, other) for other in other_splits):
        hint = "Name the intended column, and no other, 'split'."
        raise table.make_error(f"{' and '.join(split_by_name)} define different splits. {hint}")
    return split


# ---- Row identifier ----
def make_row_labels(count: int) -> list[str]:
    """Return identifiers for unnamed rows. A bare number could be mistaken for a join key."""
    return [f"row {index}" for index in range(count)]


def _is_key_column(table: Table, column: int) -> bool:
    """Return whether `column` is named like a key, and is unique and never missing."""
    name = table.column_names[column]
    has_key_name = is_file_column_name(name) or re.search(KEY_COLUMN_PATTERN, name)
    if not has_key_name or normalize_name(name) in ("index", "name"):
        return False
    if is_person_column(table, column):  # Output files must not identify people.
        return False
    if table.count_distinct(column) < len(table):
        return False
    return not any(normalize_text(text) in MISSING_TOKENS for text in table.get_values(column))


def get_row_ids(table: Table, reserved_columns: Collection[int] = ()) -> tuple[str, list[str]]:
    """Return the key column's name, and each row's file name, key or label, in that preference.

    The name is "" unless the identifiers come from a key column.
    """
    labels = make_row_labels(len(table))
    if table.file_column is not None:
        pairs = zip(table.get_file_names(), labels, strict=True)
        return "", [file_name or label for file_name, label in pairs]
    for column in _get_free_columns(table, reserved_columns):
        if _is_key_column(table, column):
            return table.column_names[column], table.get_values(column)
    return "", labels


# ---- Image file ----
class FileColumnRank(NamedTuple):
    """The evidence that a column names the images, in decreasing order of weight."""

    mostly_matches: bool
    is_named_file: bool
    has_extensions: bool
    has_file_column_name: bool
    match_count: int  # Last, because row numbers also match numbered images.


def choose_file_column(table: Table, paths: Iterable[str]) -> int | None:
    """Return the column that best matches `paths`, or by default the table's `file_column`.

    Raises:
        ValueError: If two different columns match equally well.
    """
    path_stems = {get_stem(normalize_path(strip_query(path))) for path in paths}
    sample = table.take(np.arange(0, len(table), max(1, len(table) // 200)))
    ranks = {}
    stems = {}
    for column, name in enumerate(table.column_names):
        texts = [normalize_path(strip_query(text)) for text in sample.get_values(column)]
        stems[column] = [get_stem(text) for text in texts]
        match_count = sum(get_stem(text) in path_stems for text in set(texts))
        if match_count:
            ranks[column] = FileColumnRank(
                mostly_matches=match_count > len(sample) / 2,
                is_named_file=normalize_name(name) == "file",
                has_extensions=is_image_name(texts[0]),
                has_file_column_name=is_file_column_name(name),
                match_count=match_count,
            )
    if not ranks:
        return table.file_column
    best, *others = sorted(ranks, key=ranks.__getitem__, reverse=True)
    if not ranks[best].mostly_matches and table.file_column is not None:
        return table.file_column
    for other in others:
        has_better_name = ranks[other].has_file_column_name > ranks[best].has_file_column_name
        is_tied = ranks[other] == ranks[best] or (has_better_name and ranks[other].mostly_matches)
        if is_tied and stems[other] != stems[best]:
            names = f"{table.column_names[best]} and {table.column_names[other]}"
            hint = "Keep one, or name the intended one 'file'."
            raise table.make_error(f"columns {names} both name images. {hint}")
    return best
