"""The label sheet: a CSV file of sampled rows, one a person, with an empty column for their group.

The sample does not depend on the model's errors, so an audit by the filled sheet is unbiased.
"""

from collections import deque
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..filesystem import escape_csv_formula, format_csv_row
from ..output_files import LABEL_SHEET, Output, check_outputs, write_output
from ..tables.splits import get_hash_order
from ..tabular.column_roles import get_row_ids, is_person_column, make_row_labels
from ..tabular.expressions import get_referenced_columns
from ..tabular.grouping import factorize, merge_groupings
from ..tabular.joins import is_unique, read_key_values
from ..tabular.label_sheets import compute_row_key_name
from ..tabular.values import GROUP_COLUMN, MISSING_TOKENS
from ..torchless import Array
from .loading import SliceData


class SheetKey(NamedTuple):
    """The first column of a sheet: its name, and its value for each row of the search."""

    name: str
    values: list[str]


def select_sheet_key(data: SliceData) -> SheetKey:
    """Return the file names or, failing that, a unique key, the person, or the row numbers."""
    main = data.tables.main
    table = main.unfiltered_table  # The sheet must also join without --where.
    if table.file_column is not None:
        return SheetKey("file", data.row_ids)
    rows = main.original_indices[data.get_source_indices(main)]
    columns = [i for i in range(table.frame.width) if i not in main.counter_columns]
    id_column, _ = get_row_ids(table, main.counter_columns | main.measured_columns)
    unique_keys = get_referenced_columns(table, [id_column, main.key_name])
    candidates = [i for i in columns if i in unique_keys and is_unique(table.get_series(i))]
    candidates += [i for i in columns if is_person_column(table, i)]
    for column in candidates:
        keys = read_key_values(table, column).gather(rows)
        if not keys.has_nulls():
            return SheetKey(table.column_names[column], keys.to_list())
    # The column that changes most often between adjacent rows best identifies their order.
    checked_column = max(map(table.get_series, columns), key=lambda values: values.rle().len())
    labels = make_row_labels(len(table))
    return SheetKey(compute_row_key_name(checked_column), [labels[row] for row in rows])


def sample_sheet_rows(data: SliceData, key: SheetKey, person_ids: Array, size: int) -> list[int]:
    """Return up to `size` rows of distinct, unlabeled people, round-robin over the classes."""
    order = get_hash_order(key.values)
    person_ids = merge_groupings(person_ids, factorize(np.array(key.values)))
    y_true = data.target.codes
    class_queues = deque(iter(order[y_true[order] == k].tolist()) for k in np.unique(y_true))
    excluded_people = set(person_ids[_find_labeled_rows(data)].tolist())
    rows: list[int] = []
    while class_queues and len(rows) < size:
        queue = class_queues.popleft()
        row = next((row for row in queue if person_ids[row] not in excluded_people), None)
        if row is not None:
            rows.append(row)
            excluded_people.add(person_ids[row])
            class_queues.append(queue)
    return rows


def _find_labeled_rows(data: SliceData) -> Array:
    """Return a mask of the rows that have a group in an earlier sheet."""
    is_labeled = np.zeros(len(data.row_ids), bool)
    for source in data.tables.label_tables:
        indices = data.get_source_indices(source)
        for column in get_referenced_columns(source.table, [GROUP_COLUMN]):
            values = source.table.parse_distinct_values(column)
            is_present = {text: value not in MISSING_TOKENS for text, value in values.items()}
            has_group = source.table.map_values(column, is_present.__getitem__, bool)
            is_labeled |= np.append(has_group, False)[indices]  # Index -1 is an absent row.
    return is_labeled


def write_label_sheet(path: Path, key: SheetKey, rows: Sequence[int]) -> None:
    """Write a sheet of `rows`, with the byte-order mark by which a spreadsheet detects UTF-8."""
    formula_prefix = "./" if key.name == "file" else "'"
    records = [[escape_csv_formula(key.name), GROUP_COLUMN]]
    records += [[escape_csv_formula(key.values[row], formula_prefix), ""] for row in rows]
    # The user may have filled in an earlier blank sheet while the search was running.
    check_outputs([Output("--label-sheet", path, LABEL_SHEET)])
    write_output(path, "".join(map(format_csv_row, records)).encode("utf-8-sig"))
