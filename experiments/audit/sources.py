"""One input table of an audit: its default column names, filters and duplicate rows."""

import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import polars as pl

from ..tabular.column_roles import DEFAULT_COLUMN_NAMES, find_split_columns, is_person_column
from ..tabular.concatenation import concatenate_tables, get_path_split, prefix_file_names
from ..tabular.data_config import DataConfig
from ..tabular.expressions import evaluate_filters, get_referenced_columns
from ..tabular.joins import (
    JoinSide,
    is_file_name_column,
    is_row_counter,
    is_unique,
    read_key_values,
)
from ..tabular.label_sheets import is_label_sheet
from ..tabular.path_matching import get_stem, normalize_path, normalize_paths
from ..tabular.readers import read_table
from ..tabular.table import Table
from ..tabular.values import DIRECTORY_SPLIT_CODES, MISSING, MISSING_TOKENS, normalize_name
from ..torchless import Array
from .operating_point import ThresholdRule

MODEL_COLUMN_PATTERN = (
    r"(model|classifier|algorithm|checkpoint)\W?(id|name|no|number|version|type)?"
)


class PredictionColumns(NamedTuple):
    """The values of --prediction, --score and --threshold. None selects the default."""

    prediction: str | None = None
    score: str | None = None
    threshold: float | ThresholdRule | None = None

    @property
    def requires_scores(self) -> bool:
        """Whether scores were requested, so that unreadable scores are an error."""
        return bool(self.score) or self.threshold is not None


def list_measured_expressions(
    config: DataConfig, columns_by_task: Mapping[str, PredictionColumns]
) -> list[str]:
    """Return the expressions for the labels, weights and outputs, or else their default names."""
    expressions = list(config.protected or DEFAULT_COLUMN_NAMES["protected"])
    expressions += [config.weight] if config.weight else []
    for task, columns in columns_by_task.items():
        by_role = {"task": task, "prediction": columns.prediction, "score": columns.score}
        for role, expression in by_role.items():
            expressions += [expression] if expression else DEFAULT_COLUMN_NAMES[role]
    return expressions


def find_default_column(table: Table, role: str) -> str | None:
    """Return the name of the column that has a default name for the flag `role`, if any."""
    default_names = set(map(normalize_name, DEFAULT_COLUMN_NAMES[role]))
    names = [name for name in table.column_names if normalize_name(name) in default_names]
    if len(names) > 1:
        candidates = " and ".join(names)
        raise table.make_error(f"columns {candidates} are ambiguous. Choose one with --{role}.")
    return names[0] if names else None


def read_input_table(path: Path, config: DataConfig, measured: Sequence[str]) -> Table:
    """Read a file or a data directory, whose header contains the `measured` columns."""
    right_key = (config.key or "").partition("=")[2]
    identifiers = [name for name in (config.key, right_key, config.person) if name]
    expected_columns = [*measured, *config.filters, *identifiers]
    if not path.is_dir():
        return read_table(path, expected_columns, config.missing_values)
    from ..tables.samples import read_data_table  # It imports torch.

    return read_data_table(replace(config, paths=[path]), expected_columns)


def _qualify_file_names(table: Table, models: Sequence[Table], has_key: bool) -> Table:
    """Prefix the file names of a label `table` with its split, if the `models` name splits too.

    A table in train/ describes the files of that directory. One that is only named like train.csv
    may be divided later, so its split applies only to plain numbers, which restart in each split.
    """
    paths = [t.get_value(0, t.file_column) for t in (table, *models) if t.file_column is not None]
    splits = [get_path_split(Path(normalize_path(path)).parent) for path in paths]
    if table.file_column is None or splits[0] or not any(splits) or is_label_sheet(table):
        return table
    path = Path(table.source)
    directory = (path if path.is_dir() else path.parent).absolute().name
    if normalize_name(directory) in DIRECTORY_SPLIT_CODES:
        return prefix_file_names(table, directory)
    if get_stem(paths[0]).isdecimal() and not has_key:
        return prefix_file_names(table, get_path_split(Path(*path.parts[-2:])) or ".")
    return table


def combine_label_files(tables: Sequence[Table], models: Sequence[Table], has_key: bool) -> Table:
    """Concatenate label `tables` with the same columns, under file names that show their split."""
    # Concatenation already prefixes the names in tables of different directories.
    if len({Path(table.source).parent for table in tables}) == 1:
        tables = [_qualify_file_names(table, models, has_key) for table in tables]
    return concatenate_tables(tables)


def _get_table_split(table: Table) -> str:
    """Return the split that the name of `table`, or exactly that of its directory, gives; or ""."""
    path = Path(table.source)
    is_in_split = normalize_name(path.parent.name) in DIRECTORY_SPLIT_CODES
    return get_path_split(Path(*path.parts[-2 if is_in_split else -1 :]))


def mark_training_tables(tables: Sequence[Table], filters: Sequence[str]) -> list[Table]:
    """Give a table such as train.csv the column split, unless another table shows the splits.

    Raises:
        ValueError: There is such a table, and none of the `filters` selects by that column.
    """
    splits = [_get_table_split(table) for table in tables]
    paths = [t.get_value(0, t.file_column) for t in tables if t.file_column is not None]
    path_splits = [get_path_split(Path(normalize_path(path)).parent) for path in paths]
    has_held_out_rows = not {"val", "test"}.isdisjoint([*splits, *path_splits])
    if "train" not in splits or has_held_out_rows or any(map(find_split_columns, tables)):
        return list(tables)
    index = splits.index("train")
    table = tables[index]
    frame = table.frame.with_columns(pl.lit("train").alias(str(table.frame.width)))
    table = replace(table, frame=frame, column_names=[*table.column_names, "split"])
    if table.frame.width - 1 not in get_referenced_columns(table, filters):
        raise table.make_error(
            "its path names the training split, on which a model's metrics are optimistic. Pass "
            "held-out rows. If these rows are held out, as in cross-validation, or to evaluate "
            "them anyway, pass --where split=train."
        )
    return [*tables[:index], table, *tables[index + 1 :]]


def resolve_key_names(key: str | None, tables: Sequence[Table], left_count: int) -> list[str]:
    """Return the column that --id `key` names in each table, or "" if it names none.

    For LEFT=RIGHT, in either order, the first `left_count` tables prefer one name, and the
    others prefer the other. A column that is literally named `key` takes precedence. A label
    sheet need not have the column.
    """
    if not key:
        return [""] * len(tables)
    headers = [set(map(normalize_name, table.column_names)) for table in tables]
    if all(normalize_name(key) in header for header in headers):
        return [key] * len(tables)
    if normalize_name(key) == "position":
        return [""] * len(tables)
    left, _, right = key.partition("=")
    names = [left, right or left]
    has_right = any(normalize_name(names[1]) in header for header in headers[left_count:])
    if normalize_name(left) not in headers[0] or not has_right:
        names.reverse()
    key_names = []
    for index, (table, header) in enumerate(zip(tables, headers, strict=True)):
        preferred, other = names if index < left_count else reversed(names)
        name = preferred if normalize_name(preferred) in header else other
        is_inferred = normalize_name(name) not in header and index > 0 and is_label_sheet(table)
        key_names.append("" if is_inferred else table.column_names[table.find_column(name)])
    return key_names


def _find_first_occurrences(table: Table, column: int) -> Array:
    """Return the first row with the same value in `column`. A missing value equals no other."""
    paths = normalize_paths(read_key_values(table, column).fill_null(""))
    if is_unique(paths):
        return np.arange(len(paths))
    row = pl.col("index")
    first_row = pl.when(pl.col("path") == "").then(row).otherwise(row.first().over("path"))
    frame = paths.to_frame("path").with_row_index()
    return frame.select(first_row.cast(pl.Int64)).to_series().to_numpy()


class SourceTable(JoinSide):
    """An input table after --where. The first row of each file represents its duplicates.

    Attributes:
        path: The name of the table in messages.
        unfiltered_table: The table before --where.
        total_row_count: The number of its rows.
        filtered_out: The rows that --where removes, or None if no filter applies to this table.
        original_indices: The index of each row of `table` before --where.
        identity_column: The column by which duplicate rows are detected, if any.
        first_occurrences: For each row of `table`, the row that represents it.
        aligned_indices: For each row of the audit, its row in `table`, or `MISSING`.
    """

    def __init__(
        self,
        table: Table,
        config: DataConfig,
        filters: Sequence[str],
        measured: Sequence[str],
        key_name: str = "",
    ) -> None:
        self.config = config
        self.key_name = key_name
        self.filters = filters
        self.path = table.source
        self.total_row_count = len(table)
        self.measured_columns = get_referenced_columns(table, measured)
        columns = range(len(table.column_names))
        self.counter_columns = {column for column in columns if is_row_counter(table, column)}

        self.table = self.unfiltered_table = table
        self.filtered_out: Table | None = None
        self.original_indices = np.arange(len(table))
        if filters:
            keep_mask = evaluate_filters(table, filters)
            self.table = table.take(keep_mask)
            self.filtered_out = table.take(~keep_mask)
            self.original_indices = np.flatnonzero(keep_mask)

        self.identity_column: int | None = None
        self.first_occurrences = self.row_indices = np.arange(len(self.table))
        self._deduplicate_rows()
        self.aligned_indices = self.row_indices

    @property
    def duplicate_count(self) -> int:
        """The number of rows that an earlier row represents."""
        return len(self.table) - len(self.row_indices)

    def _list_identity_candidates(self) -> list[int]:
        """Return the columns that may identify a sample. A person column must be unique."""
        table = self.table
        key_columns = get_referenced_columns(table, [self.key_name])
        person_keys = {column for column in key_columns if is_person_column(table, column)}
        reserved = self.measured_columns | get_referenced_columns(table, [self.config.person])
        unused = [i for i in range(len(table.column_names)) if i not in reserved | person_keys]
        candidates = [column for column in unused if column in key_columns]
        candidates += [i for i in person_keys if table.count_distinct(i) == len(table)]
        for column in unused:
            # With only two values, a column such as `image` is a yes/no attribute.
            if is_file_name_column(table, column) and (
                column == table.file_column or table.count_distinct(column) > 2
            ):
                candidates.append(column)
        named_id = [i for i in unused if normalize_name(table.column_names[i]) == "id"]
        return candidates or [column for column in named_id if column not in self.counter_columns]

    def _deduplicate_rows(self) -> None:
        """Keep the first row for each value of the candidate that distinguishes the most rows."""
        all_rows = np.arange(len(self.table))
        for column in self._list_identity_candidates():
            first_occurrences = _find_first_occurrences(self.table, column)
            distinct_rows = np.flatnonzero(first_occurrences == all_rows)
            if self.identity_column is None or len(distinct_rows) > len(self.row_indices):
                self.identity_column = column
                self.first_occurrences = first_occurrences
                self.row_indices = distinct_rows

    def check_duplicates_agree(self, values: Array) -> None:
        """Raise ValueError if duplicate rows of `table` have different `values`."""
        if self.identity_column is None or not self.duplicate_count:
            return
        expected = values[self.first_occurrences]
        is_equal = np.isclose(values, expected, rtol=0, atol=1e-12, equal_nan=True)
        conflicts = np.flatnonzero(~is_equal.reshape(len(values), -1).all(axis=1))
        if not conflicts.size:
            return
        first_line = self.table.line_numbers[self.first_occurrences[conflicts[0]]]
        key_hint = "" if self.key_name else ", or specify a unique key with --id"
        column_name = shlex.quote(self.table.column_names[self.identity_column])
        hint = (
            f"Line {first_line} has the same value, and the two rows disagree. Select one with "
            f"--where{key_hint}. If they are separate samples, pass --person {column_name}."
        )
        raise self.table.make_value_error(conflicts[0], self.identity_column, hint)

    def align_values(self, values: Array, fill_value: float) -> Array:
        """Reorder the per-row `values` as the audit's rows, with `fill_value` where unmatched."""
        self.check_duplicates_agree(values)
        aligned = values[self.aligned_indices]
        aligned[self.aligned_indices < 0] = fill_value
        return aligned

    def align_by_position(self, main: Self) -> None:
        """Pair the rows with those of `main` by row order, before or else after --where."""
        if self.total_row_count == main.total_row_count:
            indices = np.full(self.total_row_count, MISSING)
            indices[self.original_indices] = np.arange(len(self.table))
            self.aligned_indices = indices[main.original_indices[main.row_indices]]
        elif len(self.table) == len(main.table):
            self.aligned_indices = main.row_indices
        else:
            counts = f"{len(self.table):,} rows cannot pair by position with {len(main.table):,}"
            raise self.table.make_error(f"{counts} rows of {main.path}. Pass their key as --id.")

    def list_identifier_names(self) -> list[str]:
        """Return the names of the columns whose values identify a person or a file."""
        table = self.table
        explicit = get_referenced_columns(table, [self.key_name, self.config.person])
        return [
            name
            for column, name in enumerate(table.column_names)
            if column in (self.identity_column, *explicit)
            or is_file_name_column(table, column)
            or is_person_column(table, column)
        ]

    def check_single_model(self) -> None:
        """Reject a table that contains several models, since their gaps could cancel out.

        Models that share no file are cross-validation folds, and are accepted.
        """
        table = self.table
        identity = self.identity_column
        lists_files = identity is not None and is_file_name_column(table, identity)
        if lists_files and not self.duplicate_count:
            return
        reserved = self.measured_columns | get_referenced_columns(table, self.config.filters)
        for column, name in enumerate(table.column_names):
            is_reserved = column in reserved or column == table.file_column
            if is_reserved or not re.fullmatch(MODEL_COLUMN_PATTERN, normalize_name(name)):
                continue
            texts = {value: text for text, value in table.parse_distinct_values(column).items()}
            models = [text for value, text in texts.items() if value not in MISSING_TOKENS]
            if len(models) > 1:
                hint = f"Select one, as in --where {shlex.quote(f'{name}={models[0]}')}."
                raise table.make_error(f"column {name} contains {len(models)} models. {hint}")
