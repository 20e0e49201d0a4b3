"""The label encoder, for table columns and for Python values.

A table's fields are parsed first, so NA is missing and a equals A. Python values are compared
exactly, and only None and NaN are missing.

>>> column = encode_values("region", ["NA", None, "EU", "eu"])
>>> column.categories, column.codes.tolist()
(['EU', 'eu', 'NA'], [2, -1, 0, 1])
"""

import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any, Self

import numpy as np

from ..console import format_truncated_list
from ..torchless import Array, metrics
from .array_likes import (
    OrderedValues,
    check_length,
    is_missing,
    to_builtin,
    to_list,
    to_single_column,
)
from .table import Table, record_warning
from .values import (
    BINARY_CATEGORIES,
    MISSING,
    MISSING_TOKENS,
    Value,
    get_sort_key,
    normalize_token,
    parse_value,
)

MAX_CATEGORY_COUNT = 1000
MAX_GROUP_COUNT = 100
MAX_CELL_COUNT = metrics.MAX_CELLS  # Classes times groups.
MAX_TRAINING_CELL_COUNT = 200  # The cost of fitting a method grows with the cells.
MAX_SPELLING_COUNT = 5000  # A column with more distinct fields is rejected without parsing them.
MAX_UNSEEN_CLASS_COUNT = 10  # Classes that are predicted, but are the target of no row.
BINARY_ENCODINGS: list[dict[Any, int]] = [{0: 0, 1: 1}, {-1: 0, 1: 1}, {"no": 0, "yes": 1}]


@dataclass(frozen=True)
class EncodedColumn:
    """A categorical column: the classes of a task, or the groups of a protected attribute.

    Attributes:
        name: The column's name, or the column expression.
        categories: The name of each class or group.
        codes: For each row, an int64 index into `categories`, or `MISSING`.
        positive_index: The index of the positive class, or None if no class is positive.
    """

    name: str
    categories: list[str]
    codes: Array
    positive_index: int | None = None

    def take(self, rows: Array) -> Self:
        """Return the `rows` given as indices or as a mask, with the same categories."""
        return replace(self, codes=self.codes[rows])


def make_column(name: str, categories: list[str], codes: Array) -> EncodedColumn:
    """Build a column, whose positive class is yes if the `categories` are no and yes."""
    positive_index = 1 if categories == BINARY_CATEGORIES else None
    return EncodedColumn(name, list(categories), codes, positive_index)


def check_cell_count(class_count: int, group_count: int, limit: int = MAX_CELL_COUNT) -> None:
    """Raise ValueError if there are too many groups, or over `limit` (class, group) cells."""
    hint = "Merge some. A column of numbers can be binned, as in age:40,60 or with pandas.cut."
    if group_count > MAX_GROUP_COUNT:
        raise ValueError(f"{group_count} groups exceed the limit of {MAX_GROUP_COUNT}. {hint}")
    if class_count * group_count > limit:
        counts = f"{class_count} classes in {group_count} groups"
        raise ValueError(f"{counts} exceed the limit of {limit:,} cells. {hint}")


def find_binary_encoding(values: Collection[Any]) -> dict[Any, int]:
    """Return the first of `BINARY_ENCODINGS` that covers `values`, or an empty dictionary."""
    return next((dict(codes) for codes in BINARY_ENCODINGS if codes.keys() >= set(values)), {})


def assign_codes(
    label_by_value: Mapping[Any, str], order: Sequence[Any] = ()
) -> tuple[list[str], dict[Any, int]]:
    """Return the category names, sorted or in the `order` of their values, and each one's code."""
    binary_encoding = find_binary_encoding(label_by_value)
    if binary_encoding:
        return list(BINARY_CATEGORIES), binary_encoding
    values = sorted(label_by_value, key=lambda v: (get_sort_key(label_by_value[v]), repr(v)))
    if order:
        values.sort(key=order.index)
    categories = [label_by_value[value] for value in values]
    if len(set(categories)) < len(categories):  # Such as 1 and "1".
        categories = list(map(repr, values))
    return categories, {value: code for code, value in enumerate(values)}


# ---- Table columns ----
def encode_table_column(table: Table, column: int) -> EncodedColumn:
    """Encode a column with one category for each distinct parsed value.

    Raises:
        ValueError: If there are too many categories, or the column mixes −1, 0 and 1.
    """
    name = table.column_names[column]
    first_values = map(parse_value, table.get_series(column).head(100))
    hint = f"Select values, as in {name}=VALUE."
    if all(isinstance(v, Decimal) or v in MISSING_TOKENS for v in first_values):
        hint = f"Bin it, as in {name}:40,60. {hint}"
    limit = f"the limit of {MAX_CATEGORY_COUNT:,} values"
    limit_error = table.make_error(f"column {name} exceeds {limit}. {hint}")
    if table.count_distinct(column) > MAX_SPELLING_COUNT:
        raise limit_error
    value_by_text = table.parse_distinct_values(column)
    if {"-1", "0", "1"} <= set(map(normalize_token, value_by_text)):
        hint = f"Use two values, or write {name}=1."
        raise table.make_error(f"column {name} mixes -1, 0 and 1. {hint}")

    label_by_value: dict[Value, str] = {}
    for text in sorted(value_by_text):
        if value_by_text[text] not in MISSING_TOKENS:
            label_by_value.setdefault(value_by_text[text], text)
    if len(label_by_value) > MAX_CATEGORY_COUNT:
        raise limit_error
    categories, code_by_value = assign_codes(label_by_value)
    codes = table.map_values(column, lambda text: code_by_value.get(value_by_text[text], MISSING))
    if len(categories) > 2:
        _warn_of_singleton_category(table, column, codes)
    return make_column(name, categories, codes)


def _warn_of_singleton_category(table: Table, column: int, codes: Array) -> None:
    """Warn of a category with one row, which is probably a typo or a row of totals."""
    counts = np.bincount(codes[codes >= 0])
    if counts.min() == 1 and counts.max() >= 20:
        row = np.flatnonzero(codes == counts.argmin())[0]
        error = table.make_value_error(row, column, "If it is a typo, correct it or use --where.")
        table.warn(f"One value of {table.column_names[column]} is in a single row.", str(error))


# ---- Python values ----
def format_label(value: Any) -> str:
    """Return the category name for a Python `value`."""
    if isinstance(value, float) and value.is_integer():  # One NaN makes pandas' integers floats.
        return str(int(value))
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)


def get_observed_values(values: list[Any]) -> list[Any]:
    """Return the distinct `values` that are not missing, in order of first appearance."""
    return [value for value in dict.fromkeys(values) if not is_missing(value)]


def look_up_codes(values: list[Any], code_by_value: Mapping[Any, int]) -> Array:
    """Return the code of each of `values`, or `MISSING` if it has none."""
    codes = map(code_by_value.get, values, itertools.repeat(MISSING))
    return np.fromiter(codes, np.int64, len(values))


def _assign_value_codes(name: str, values: list[Any]) -> tuple[list[str], dict[Any, int]]:
    """Validate the number of distinct `values`, and apply `assign_codes` to them."""
    observed_values = get_observed_values(values)
    if not observed_values:
        raise ValueError(f"{name} is missing in every row.")
    if len(observed_values) > MAX_CATEGORY_COUNT:
        is_text = isinstance(observed_values[0], str)
        hint = "Merge some of them." if is_text else "Bin it, for example with pandas.cut."
        raise ValueError(f"{name} exceeds the limit of {MAX_CATEGORY_COUNT:,} values. {hint}")
    order = values.categories if isinstance(values, OrderedValues) else []
    categories, code_by_value = assign_codes({v: format_label(v) for v in observed_values}, order)
    if len(categories) == 1:
        raise ValueError(f"{name} is always {observed_values[0]!r}, but must have two values.")
    return categories, code_by_value


def encode_values(name: str, values: list[Any]) -> EncodedColumn:
    """Encode Python `values` with one category for each distinct value.

    Raises:
        ValueError: If there are fewer than two categories, or too many.
    """
    categories, code_by_value = _assign_value_codes(name, values)
    return make_column(name, categories, look_up_codes(values, code_by_value))


def _are_booleans(values: Collection[Any]) -> bool:
    """Return whether all `values` have the type bool."""
    return all(isinstance(value, bool) for value in values)


def _format_values(values: list[Any]) -> str:
    """Format the first few `values` for a message."""
    return format_truncated_list(list(map(repr, values)))


class ClassEncoder:
    """Encodes the Python values of `y_true`, and predictions with the same codes.

    Args:
        name: The target's name.
        values: The value of `y_true` in each row.
        pos_label: One or more values that form the positive class. Others are then negative.

    Attributes:
        column: The encoded target.
        observed_values: The distinct `values` that are not missing.
        code_by_value: The class of each value.
        warnings: Messages to store with the results.
    """

    def __init__(self, name: str, values: list[Any], pos_label: Any = None) -> None:
        self.observed_values = get_observed_values(values)
        categories, self.code_by_value = _assign_value_codes(name, values)
        if pos_label is not None:
            positives = self._validate_pos_label(name, pos_label)
            name += "=" + ",".join(map(format_label, positives))
            categories = BINARY_CATEGORIES
            self.code_by_value = {value: int(value in positives) for value in self.code_by_value}
        self.column = make_column(name, categories, look_up_codes(values, self.code_by_value))
        self.warnings: list[str] = []

    def encode_predictions(self, argument: str, predictions: Any) -> Array:
        """Return the class of each of `predictions`, which the caller received as `argument`.

        Predictions are either values of `y_true` or, if there is a positive class, booleans.

        Raises:
            ValueError: If neither interpretation covers them, or both do and they disagree.
        """
        _, values = to_single_column(argument, predictions, argument)
        check_length(argument, values, "y_true", len(self.column.codes))
        predicted_values = get_observed_values(values)
        self._add_unseen_classes(predicted_values)
        encodings = self._find_encodings(predicted_values)
        description = f"{argument} contains {_format_values(predicted_values[:6])}"
        if not encodings:
            raise ValueError(
                f"{description}, but y_true contains {_format_values(self.observed_values)}. "
                "Pass the same values as in y_true. For scores, pass `score > threshold`."
            )
        if encodings[0] != encodings[-1]:
            raise ValueError(
                f"{description}, which may be values of y_true or booleans for "
                f"{self.column.name}. Pass both as True and False, with no pos_label."
            )
        return look_up_codes(values, encodings[0])

    def _validate_pos_label(self, name: str, pos_label: Any) -> list[Any]:
        """Return `pos_label` as a list of values of the target."""
        is_collection = isinstance(to_builtin(pos_label), list | tuple | set | frozenset)
        positives = to_list("pos_label", list(pos_label) if is_collection else [pos_label])
        for value in positives:
            if not self._are_target_values([value]):
                observed = _format_values(self.observed_values)
                raise ValueError(f"pos_label: {name} is never {value!r}. Its values: {observed}.")
        return positives

    def _are_target_values(self, values: list[Any]) -> bool:
        """Return whether all `values` have a code. True is not class 1 of a multiclass target."""
        if _are_booleans(values) and not set(self.observed_values) <= {0, 1}:
            return False
        return self.code_by_value.keys() >= set(values)

    def _find_encodings(self, predicted_values: list[Any]) -> list[dict[Any, int]]:
        """Return each encoding that covers `predicted_values`: the target's, then a binary one."""
        encodings = [self.code_by_value] if self._are_target_values(predicted_values) else []
        binary_encoding = find_binary_encoding(predicted_values)
        has_target_type = _are_booleans(predicted_values) == _are_booleans(self.observed_values)
        shared_encoding = find_binary_encoding([*self.observed_values, *predicted_values])
        has_target_spelling = has_target_type and bool(shared_encoding)
        if binary_encoding and self.column.positive_index is not None and not has_target_spelling:
            encodings.append(binary_encoding)
        return [{value: codes[value] for value in predicted_values} for codes in encodings]

    def _add_unseen_classes(self, predicted_values: list[Any]) -> None:
        """Add a few classes that no row has, if a multiclass model predicts all the others."""
        categories = self.column.categories
        unseen_values = [value for value in predicted_values if value not in self.code_by_value]
        if len(categories) <= 2 or not 0 < len(unseen_values) <= MAX_UNSEEN_CLASS_COUNT:
            return
        if not set(predicted_values) >= set(self.observed_values):
            return
        for value in unseen_values:
            self.code_by_value[value] = len(categories)
            categories.append(format_label(value))
        message = f"No row's {self.column.name} is {_format_values(unseen_values)}"
        record_warning(self.warnings, f"{message}. Predicting it counts as an error.")
