"""Columns that are binary in every row, as CelebA's attributes are."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..tabular.data_config import DataConfig
from ..tabular.encoding import EncodedColumn
from ..tabular.expressions import CategoryTerm, evaluate_expression, parse_expression
from ..tabular.path_matching import find_unique_image_rows
from ..tabular.table import Table
from ..tabular.values import BOOLEAN_CODES, MISSING, SPLIT_COLUMN_NAMES, normalize_name
from ..torchless import Array
from .samples import read_data_table


class Attributes(NamedTuple):
    """The binary attributes of each image."""

    files: list[str]
    names: list[str]
    values: Array  # bool (files, names)


def _encode_attribute(table: Table, expression: str) -> EncodedColumn:
    """Evaluate an `expression` that must be binary, and never missing."""
    term, *other_terms = parse_expression(table, expression)
    if isinstance(term, CategoryTerm):
        name = table.column_names[term.column]
        hint = f"Use 0/1, -1/1, true/false or yes/no, or select a value: {name}=VALUE."
        table.decode_tokens(term.column, BOOLEAN_CODES, hint)
    column = evaluate_expression(table, expression)
    if other_terms or len(column.categories) > 2:
        raise table.make_error(f"{column.name} must be binary.")
    missing_rows = np.flatnonzero(column.codes == MISSING)
    if missing_rows.size:
        raise table.make_value_error(missing_rows[0], term.column, "It must not be missing.")
    return column


def encode_attributes(table: Table, expressions: Iterable[str]) -> Attributes:
    """Evaluate binary `expressions` for each distinct image of `table`."""
    columns = [_encode_attribute(table, expression) for expression in expressions]
    values = np.column_stack([column.codes == 1 for column in columns])
    rows = find_unique_image_rows(table, values)
    file_names = table.get_file_names()
    return Attributes([file_names[row] for row in rows], [c.name for c in columns], values[rows])


def find_binary_columns(table: Table, min_fraction: float) -> list[str]:
    """Return the names of the columns in which at least `min_fraction` of values are boolean."""
    names = []
    for column, name in enumerate(table.column_names):
        if not name or normalize_name(name) in SPLIT_COLUMN_NAMES or column == table.file_column:
            continue
        is_boolean = table.decode_tokens(column, BOOLEAN_CODES) != MISSING
        if is_boolean.mean() >= min_fraction:
            names.append(name)
    return names


def read_attributes(path: str | Path, columns: Sequence[str] | None = None) -> Attributes:
    """Read the binary attributes of each image.

    Args:
        path: A table in which every row names an image, or a directory that contains one.
        columns: Binary column expressions. The default is every binary column.

    Returns:
        The file names in the table's order, the attribute names, and a boolean matrix.

    Raises:
        ValueError: If a value is missing or not boolean.
    """
    table = read_data_table(DataConfig(paths=[path]))
    if columns is None:  # A typo must raise an error, and not hide its column.
        columns = find_binary_columns(table, min_fraction=0.5)
    if not columns:
        raise table.make_error("there is no named binary column.")
    return encode_attributes(table, columns)
