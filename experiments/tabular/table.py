"""A polars frame of strings, with the file and the line that each row came from.

>>> table = Table.from_columns("people", {"age": ["31", "?", "31.0"]})
>>> table.parse_numbers("age").tolist()
[31.0, nan, 31.0]
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self, SupportsIndex

import numpy as np
import polars as pl

from ..console import log
from ..torchless import Array
from .values import (
    MISSING,
    MISSING_TOKENS,
    Value,
    has_decimal_commas,
    normalize_name,
    normalize_token,
    parse_missing_values,
    parse_number,
    parse_value,
    parse_values,
    suggest_names,
)


def record_warning(warnings: list[str], message: str, detail: str = "") -> None:
    """Log `message` and append it to `warnings`, unless it is there already.

    `detail` may identify a person, so it is logged but not stored.
    """
    if message not in warnings:
        log.warning(f"{message} {detail}".strip())
        warnings.append(message)


def factorize_series(series: pl.Series) -> tuple[pl.Series, Array]:
    """Return the distinct strings in order of first appearance, and each row's index among them."""
    distinct = series.unique(maintain_order=True)
    return distinct, series.cast(pl.Enum(distinct)).to_physical().to_numpy()


@dataclass
class Table:
    """A table of strings. Columns are addressed by index, as names may be blank or duplicated.

    Attributes:
        frame: Stripped, non-null strings, in columns named "0", "1" and so on. Never modified.
        column_names: The header.
        source: The file, as error messages name it.
        line_numbers: The line of the file on which each row ends.
        file_column: The first column of image file names, if there is one.
        warnings: Messages to store with the results.
        row_unit: What `line_numbers` count.
        root: The directory that file names are relative to, if there are several source files.
        missing_values: See `DataConfig`.
        is_replay: See `DataConfig`.
    """

    frame: pl.DataFrame
    column_names: list[str]
    source: Path | str
    line_numbers: Array
    file_column: int | None = None
    warnings: list[str] = field(default_factory=list)
    row_unit: str = "line"
    root: Path | None = None
    missing_values: Sequence[str] | None = None
    is_replay: bool = False

    def __post_init__(self) -> None:
        self._factorizations: dict[int, tuple[pl.Series, Array]] = {}
        self._parsed_values: dict[int, dict[str, Value]] = {}

    @classmethod
    def from_series(
        cls,
        source: Path | str,
        column_names: Sequence[str],
        columns: Sequence[pl.Series],
        line_numbers: Array | None = None,
    ) -> Self:
        """Build a table from stripped strings. Without `line_numbers`, rows count from 0."""
        frame = pl.DataFrame({str(i): column.fill_null("") for i, column in enumerate(columns)})
        if line_numbers is None:
            return cls(frame, list(column_names), source, np.arange(len(frame)), row_unit="row")
        return cls(frame, list(column_names), source, line_numbers)

    @classmethod
    def from_columns(
        cls, source: Path | str, columns: Mapping[str, Sequence[str] | pl.Series]
    ) -> Self:
        """Build a table from a mapping of column names to strings."""
        series = [pl.Series(values=values, dtype=pl.String) for values in columns.values()]
        return cls.from_series(source, list(columns), [s.str.strip_chars() for s in series])

    def __len__(self) -> int:
        return len(self.line_numbers)

    def take(self, rows: Array) -> Self:
        """Return the `rows` given as indices or as a mask. The result shares `warnings`."""
        indices = np.arange(len(self))[rows]
        return replace(self, frame=self.frame[indices], line_numbers=self.line_numbers[indices])

    # ---- Errors and warnings ----
    def make_error(self, message: str) -> ValueError:
        """Return an error that prefixes `message` with the source file."""
        return ValueError(f"{self.source}: {message}")

    def make_value_error(self, row: SupportsIndex, column: int, hint: str) -> ValueError:
        """Return an error that gives the file, line, column and value of an invalid field."""
        line_number = self.line_numbers[operator.index(row)]
        location = (
            f"{self.row_unit} {line_number}: column {self.column_names[column] or column + 1}"
        )
        return self.make_error(f"{location} contains {self.get_value(row, column)!r}. {hint}")

    def warn(self, message: str, detail: str = "") -> None:
        """Log and store a warning. See `record_warning`."""
        record_warning(self.warnings, message, detail)

    # ---- Strings ----
    def find_column(self, name: str) -> int:
        """Return the index of the column `name`, ignoring case, whitespace and underscores.

        Raises:
            ValueError: If there is no such column, or more than one.
        """
        normalized = normalize_name(name)
        names = enumerate(self.column_names)
        matches = [index for index, other in names if other and normalize_name(other) == normalized]
        if len(matches) > 1:
            raise self.make_error(f"there are {len(matches)} columns named {name!r}. Rename one.")
        if not matches:
            hint = suggest_names(name, self.column_names)
            raise self.make_error(f"there is no column {name!r}. {hint}")
        return matches[0]

    def get_series(self, column: int) -> pl.Series:
        """Return the column at index `column`."""
        return self.frame.to_series(column)

    def get_value(self, row: SupportsIndex, column: int) -> str:
        """Return one field."""
        return str(self.frame.item(operator.index(row), column))

    def get_values(self, column: int | str) -> list[str]:
        """Return the fields of `column`, given by index or by name."""
        index = self.find_column(column) if isinstance(column, str) else column
        return self.get_series(index).to_list()

    def get_file_names(self) -> list[str]:
        """Return the fields of `file_column`, or an empty list if there is none."""
        return [] if self.file_column is None else self.get_values(self.file_column)

    def factorize(self, column: int) -> tuple[pl.Series, Array]:
        """Return the cached result of `factorize_series` for `column`."""
        if column not in self._factorizations:
            self._factorizations[column] = factorize_series(self.get_series(column))
        return self._factorizations[column]

    def get_distinct_values(self, column: int) -> list[str]:
        """Return the distinct fields of `column`, in order of first appearance."""
        distinct, _ = self.factorize(column)
        return distinct.to_list()

    def count_distinct(self, column: int) -> int:
        """Return the number of distinct fields in `column`."""
        return self.get_series(column).n_unique()

    # ---- Parsed values ----
    def map_values(
        self, column: int, function: Callable[[str], Any], dtype: type = np.int64
    ) -> Array:
        """Return `function` of each field in `column`, calling it once per distinct field."""
        distinct, indices = self.factorize(column)
        results: Array = np.fromiter(map(function, distinct.to_list()), dtype, len(distinct))
        return results[indices]

    def parse_field(self, text: str) -> Value:
        """Apply `parse_value`. A default token that `missing_values` omits is an ordinary value."""
        value = parse_value(text)
        if self.missing_values is None or value not in MISSING_TOKENS:
            return value
        return value if value in parse_missing_values(self.missing_values) else f"VALUE {value}"

    def parse_distinct_values(self, column: int) -> dict[str, Value]:
        """Return the cached result of `parse_values` for the distinct fields of `column`."""
        if column not in self._parsed_values:
            values = parse_values(self.get_distinct_values(column))
            tokens = [text for text, value in values.items() if value in MISSING_TOKENS]
            # Among numbers or booleans, a token such as NA is always missing.
            if sum(isinstance(value, str) for value in values.values()) > len(tokens):
                values |= {text: self.parse_field(text) for text in tokens}
            self._parsed_values[column] = values
        return self._parsed_values[column]

    def decode_tokens(self, column: int, code_by_token: Mapping[str, int], hint: str = "") -> Array:
        """Return the code of each field in `column`, looked up after `normalize_token`.

        Raises:
            ValueError: If a field has no code and `hint` is given. Otherwise it is `MISSING`.
        """
        codes = self.map_values(
            column, lambda text: code_by_token.get(normalize_token(text), MISSING), np.int8
        )
        invalid_rows = np.flatnonzero(codes == MISSING)
        if hint and invalid_rows.size:
            raise self.make_value_error(invalid_rows[0], column, hint)
        return codes

    def parse_numbers(self, column: int | str) -> Array:
        """Return `column` as float64, with NaN for missing values.

        Raises:
            ValueError: If a field is not a number, or has an ambiguous comma.
        """
        index = self.find_column(column) if isinstance(column, str) else column
        series = self.get_series(index)
        parsed = series.cast(pl.Float64, strict=False)
        numbers = parsed.to_numpy(writable=True)

        # polars leaves missing-value tokens, decimal commas and full-width digits unparsed.
        rows = parsed.is_null().arg_true().to_numpy()
        distinct, indices = factorize_series(series.gather(rows))
        texts = distinct.to_list()
        decimal_commas = has_decimal_commas(texts)
        distinct_numbers = np.empty(len(texts))
        for text_index, text in enumerate(texts):
            try:
                distinct_numbers[text_index] = parse_number(text, decimal_commas)
            except ValueError as error:
                first_row = rows[np.argmax(indices == text_index)]
                raise self.make_value_error(first_row, index, str(error)) from None
        numbers[rows] = distinct_numbers[indices]
        return numbers
