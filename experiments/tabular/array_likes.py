"""Converts lists, arrays, tensors, and pandas or polars series and frames to lists.

The conversion is duck-typed, so none of those libraries is imported. A parameter called `argument`
is the name of the caller's parameter, for error messages.

>>> to_named_columns("groups", {"sex": ["f", None], "old": np.array([True, False])}, "group")
{'sex': ['f', None], 'old': [True, False]}
"""

import itertools
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from ..torchless import Array
from .values import normalize_name


class OrderedValues(list[Any]):
    """The values of an ordered categorical column, whose `categories` give their order."""

    categories: list[Any]


def _get_ordered_categories(column: Any) -> list[Any]:
    """Return the categories of an ordered pandas category or a polars Enum, and otherwise []."""
    dtype: Any = getattr(column, "dtype", None)
    is_ordered = getattr(dtype, "ordered", False) or type(dtype).__name__ == "Enum"
    return list(dtype.categories) if is_ordered else []


def check_same_index(arguments: Mapping[str, Any]) -> None:
    """Raise ValueError if pandas `arguments` have different indexes, as rows pair by position."""
    indexes = []
    for name, value in arguments.items():
        columns = value.values() if isinstance(value, Mapping) else [value]
        for column in columns:
            if hasattr(getattr(column, "index", None), "equals"):  # A list's `index` is a method.
                indexes.append((name, column.index))
    for (first_name, first_index), (second_name, second_index) in itertools.pairwise(indexes):
        if not first_index.equals(second_index):
            hint = "Align them with .loc, or pass .to_numpy() if their rows already correspond."
            raise ValueError(f"The indexes of {first_name} and {second_name} differ. {hint}")


def check_length(argument: str, values: Sequence[Any], reference: str, length: int) -> None:
    """Raise ValueError unless `values` has the `length` of the argument named `reference`."""
    if len(values) != length:
        raise ValueError(f"{argument} has {len(values):,} values, but {reference} has {length:,}.")


def is_missing(value: Any) -> bool:
    """Return whether `value` is None, NaN, or pandas' NA or NaT."""
    return value is None or type(value).__name__ == "NAType" or bool(value != value)


def to_builtin(value: Any) -> Any:
    """Convert an array or tensor to a list or, if it is 0-dimensional, to a scalar."""
    for method in ("to_list", "tolist"):
        if hasattr(value, method):
            return getattr(value, method)()
    return value


def to_list(argument: str, column: Any) -> list[Any]:
    """Convert a non-empty array-like to a list of built-in values."""
    values = to_builtin(column)
    if not isinstance(values, Sequence) or isinstance(values, str | bytes):
        type_name = type(column).__name__
        raise ValueError(f"{argument} must be a list, an array or a column, not a {type_name}.")
    if not values:
        raise ValueError(f"{argument} is empty.")
    if categories := _get_ordered_categories(column):
        ordered_values = OrderedValues(values)
        ordered_values.categories = categories
        return ordered_values
    element_types = set(map(type, values))
    if any(hasattr(element_type, "tolist") for element_type in element_types):
        return [to_builtin(value) for value in values]
    return list(values)


def to_float_array(argument: str, values: list[Any]) -> Array:
    """Convert `values` to float64, with NaN for missing values. Strings are never parsed."""
    if set(map(type, values)) == {float}:  # This avoids a Python call for each value.
        return np.array(values, float)
    numbers = np.array([np.nan if is_missing(value) else value for value in values])
    if numbers.dtype.kind not in "SU":
        with suppress(TypeError, ValueError):
            return numbers.astype(float)
    raise ValueError(f"{argument} must contain only numbers.")


def _split_frame(argument: str, frame: Any) -> dict[str, list[Any]]:
    """Return the columns of a data frame or a mapping."""
    names = list(frame if isinstance(frame, Mapping) else frame.columns)
    if not names:
        raise ValueError(f"{argument} has no columns.")
    if len(set(map(str, names))) < len(names):
        raise ValueError(f"{argument} has duplicate column names. Rename one.")
    return {str(name): to_list(argument, frame[name]) for name in names}


def _split_array(argument: str, array: Any, default_name: str) -> dict[str, list[Any]]:
    """Return the columns of a vector or a matrix."""
    values = to_list(argument, array)
    if not all(isinstance(row, list | tuple) for row in values):
        name = getattr(array, "name", None)
        return {default_name if name is None else str(name): values}
    if len(set(map(len, values))) > 1:
        raise ValueError(f"{argument} has rows of different lengths.")
    columns = [to_list(argument, column) for column in zip(*values, strict=True)]
    if len(columns) == 1:
        return {default_name: columns[0]}
    return {f"{default_name} {index}": column for index, column in enumerate(columns)}


def to_named_columns(argument: str, value: Any, default_name: str) -> dict[str, list[Any]]:
    """Convert a vector, matrix, frame or mapping to columns. Unnamed ones get `default_name`."""
    if isinstance(value, Mapping) or hasattr(value, "columns"):
        columns = _split_frame(argument, value)
    else:
        columns = _split_array(argument, value, default_name)
    element_types = set(map(type, itertools.chain.from_iterable(columns.values())))
    if not columns or element_types & {list, tuple, dict, set}:
        raise ValueError(f"Each element of {argument} must be a single string or number.")
    return {
        name if normalize_name(name) else default_name: values for name, values in columns.items()
    }


def to_single_column(argument: str, value: Any, default_name: str) -> tuple[str, list[Any]]:
    """Return the name and the values of an array-like that must have exactly one column."""
    columns = to_named_columns(argument, value, default_name)
    if len(columns) > 1:
        raise ValueError(f"{argument} has {len(columns)} columns, but must have one value per row.")
    return next(iter(columns.items()))
