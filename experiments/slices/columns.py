"""Candidate slices from the tables' unused columns: each category, or each quartile."""

from contextlib import suppress

import numpy as np

from ..audit.alignment import AlignedTables
from ..audit.run_files import is_run_file
from ..audit.sources import SourceTable
from ..tabular.column_roles import is_person_column
from ..tabular.encoding import EncodedColumn
from ..tabular.expressions import BinningTerm, evaluate_term, get_referenced_columns
from ..tabular.joins import is_file_name_column
from ..tabular.table import Table
from ..tabular.values import BINARY_CATEGORIES, MISSING, MISSING_TOKENS, TRAINED_ON_COLUMN
from ..torchless import Array
from .finding import SliceInputs
from .model_outputs import ColumnValues, find_model_outputs

MAX_CATEGORIES = 30  # A text column with more distinct values holds identifiers or free text.
MAX_UNBINNED_VALUES = 8  # A numeric column with more distinct values is cut into quartiles.


def find_column_candidates(
    tables: AlignedTables, aligned_rows: Array, inputs: SliceInputs, scores: Array | None
) -> dict[str, Array]:
    """Return a row mask for each value of each unused column, by its description.

    A model's own outputs are omitted, since they would only rediscover its errors.

    Args:
        tables: The input tables.
        aligned_rows: The index among the aligned rows of `tables` of each row of `inputs`.
        inputs: The classes and the predictions.
        scores: The model's scores for those rows, if any were read.
    """
    columns = []
    column_masks = []
    for source in tables.all_tables:
        indices = source.aligned_indices[aligned_rows]  # Index -1 is an absent row.
        for column in _list_unused_columns(tables, source):
            encoded, numbers = _discretize_column(source.table, column)
            if encoded is None:
                continue
            codes = np.append(encoded.codes, MISSING)[indices]
            values = codes if numbers is None else numbers[indices]
            values = np.where((codes >= 0) & np.isfinite(values), values, np.nan)
            if np.isnan(values).all():
                continue
            name = source.table.column_names[column]
            is_in_model_table = source in tables.model_tables
            columns.append(ColumnValues(name, values, numbers is not None, is_in_model_table))
            categories = enumerate(encoded.categories)
            column_masks.append({f"{name}: {text}": codes == code for code, text in categories})

    outputs = find_model_outputs(columns, inputs, scores)
    masks: dict[str, Array] = {}
    for index, candidates in enumerate(column_masks):
        if index not in outputs:
            masks |= {text: mask for text, mask in candidates.items() if text not in masks}
    return masks


def _list_unused_columns(tables: AlignedTables, source: SourceTable) -> list[int]:
    """Return the named columns of `source` that are not labels, predictions or identifiers."""
    table = source.table
    if source in tables.model_tables and is_run_file(table):
        return []
    outputs = [tables.columns.prediction, tables.columns.score]
    expressions = [tables.task, *tables.person, source.key_name, TRAINED_ON_COLUMN, *outputs]
    used_columns = get_referenced_columns(table, expressions) | source.counter_columns
    columns = [i for i, name in enumerate(table.column_names) if name and i not in used_columns]
    return [i for i in columns if not (is_file_name_column(table, i) or is_person_column(table, i))]


def _discretize_column(table: Table, column: int) -> tuple[EncodedColumn | None, Array | None]:
    """Return `column` as quartiles with its numbers, or as categories if it has few enough."""
    distinct_count = table.count_distinct(column)
    with suppress(ValueError):  # The column is not numeric.
        numbers = table.parse_numbers(column)
        finite = numbers[np.isfinite(numbers)]
        if distinct_count > MAX_UNBINNED_VALUES and finite.size:
            quartiles = np.quantile(finite, (0.25, 0.5, 0.75), method="higher")
            cuts = tuple(f"{quartile:.12g}" for quartile in quartiles)
            return evaluate_term(table, BinningTerm(column, cuts)), numbers
    if distinct_count > MAX_CATEGORIES:
        return None, None

    # The categories are in order of appearance, which breaks ties between candidates.
    value_by_text = table.parse_distinct_values(column)
    text_by_value = {
        value: text for text, value in value_by_text.items() if value not in MISSING_TOKENS
    }
    code_by_value = {value: code for code, value in enumerate(text_by_value)}
    codes = table.map_values(column, lambda text: code_by_value.get(value_by_text[text], MISSING))
    categories = list(text_by_value.values())
    if set(text_by_value) <= {0, 1}:
        categories = [BINARY_CATEGORIES[value == 1] for value in text_by_value]
    return EncodedColumn(table.column_names[column], categories, codes), None
