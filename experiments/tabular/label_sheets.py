"""Prepares label sheets, which have a key column and the column `group`, for the ordinary join.

The sheet of a table with no key lists row numbers. The name of its key column contains a checksum
of that table, so that the numbers are never applied to other rows.
"""

import re
import zlib
from collections.abc import Sequence
from dataclasses import replace

import polars as pl

from .column_roles import KEY_COLUMN_PATTERN, is_person_column, make_row_labels
from .joins import is_file_name_column
from .table import Table
from .values import GROUP_COLUMN

ROW_KEY_PATTERN = r"row_[0-9a-f]{8}_id"


def is_label_sheet(table: Table) -> bool:
    """Return whether `table` has exactly the two columns of a label sheet."""
    if table.column_names[1:] != [GROUP_COLUMN] or not len(table):
        return False
    has_key_name = re.search(KEY_COLUMN_PATTERN, table.column_names[0]) is not None
    return has_key_name or is_file_name_column(table, 0) or is_person_column(table, 0)


def compute_row_key_name(column: pl.Series) -> str:
    """Return the name of the row-number key of any table that has `column`, in this order."""
    checksum = zlib.crc32(column.str.join("\n").item().encode())
    return f"row_{checksum:08x}_id"


def _drop_superseded_rows(sheet: Table) -> Table:
    """Drop each row with a blank group whose key is in an earlier row, or in one with a group."""
    keys, groups = sheet.frame
    is_blank = groups == ""
    if not is_blank.any():
        return sheet
    has_group = keys.is_in(keys.filter(~is_blank).implode())
    is_superseded = is_blank & (has_group | ~keys.is_first_distinct())
    return sheet.take(~is_superseded.to_numpy())


def _add_row_key(table: Table, name: str) -> Table:
    """Append the key column `name` to `table`, if that key was computed from this table."""
    if name in table.column_names or name not in map(compute_row_key_name, table.frame):
        return table
    labels = pl.Series(str(table.frame.width), make_row_labels(len(table)))
    frame = table.frame.with_columns(labels)
    return replace(table, frame=frame, column_names=[*table.column_names, name])


def prepare_label_sheets(tables: Sequence[Table]) -> list[Table]:
    """Return the unfiltered `tables`, with a common key for each label sheet among them.

    Raises:
        ValueError: If a sheet lists the row numbers of none of the `tables`.
    """
    prepared = list(tables)
    for index, sheet in enumerate(tables):
        if not is_label_sheet(sheet):
            continue
        prepared[index] = _drop_superseded_rows(sheet)
        name = sheet.column_names[0]
        if re.fullmatch(ROW_KEY_PATTERN, name):
            prepared = [_add_row_key(table, name) for table in prepared]
            if sum(name in table.column_names for table in prepared) < 2:
                raise sheet.make_error(
                    f"column {name} numbers the rows of another table, or of another row order. "
                    "Pass the table that `tadet slices` read, unchanged."
                )
    return prepared
