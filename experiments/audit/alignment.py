"""Join the input tables of an audit to the main table, which contains the target.

The main table defines the rows, so a labeled row without a prediction is still counted.
"""

import copy
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self, SupportsIndex

import numpy as np
import polars as pl

from ..reports.audit_report import JoinSummary
from ..tabular import joins
from ..tabular.column_roles import encode_identifiers, is_person_column, is_person_pattern
from ..tabular.concatenation import group_by_columns
from ..tabular.data_config import DataConfig
from ..tabular.expressions import (
    get_expression_columns,
    get_referenced_columns,
    get_referenced_names,
)
from ..tabular.label_sheets import is_label_sheet, prepare_label_sheets
from ..tabular.path_matching import get_stem, normalize_path
from ..tabular.table import Table
from ..tabular.values import (
    CLASS_COLUMN,
    MISSING,
    MISSING_TOKENS,
    NO_GROUPS_MESSAGE,
    SPLIT_COLUMN_NAMES,
    Value,
    normalize_name,
    suggest_names,
)
from ..torchless import Array
from .run_files import find_run
from .sources import (
    MODEL_COLUMN_PATTERN,
    PredictionColumns,
    SourceTable,
    combine_label_files,
    find_default_column,
    list_measured_expressions,
    mark_training_tables,
    read_input_table,
    resolve_key_names,
)


@dataclass
class JoinedTable(Table):
    """Columns of several tables. `origins` has the source table and column index of each."""

    origins: list[tuple[SourceTable, int]] = field(default_factory=list)

    def make_value_error(self, row: SupportsIndex, column: int, hint: str) -> ValueError:
        """Return an error that names the file and line from which the value was read."""
        source, source_column = self.origins[column]
        return source.table.make_value_error(source.aligned_indices[row], source_column, hint)

    def reads_from(self, source: SourceTable, expression: str) -> bool:
        """Return whether `expression` uses a column of `source`."""
        columns = get_expression_columns(self, [expression])
        return any(self.origins[column][0] is source for column in columns)


# ---- Resolving flags ----
def _check_columns_exist(tables: Sequence[Table], expression: str, flag: str) -> None:
    """Raise ValueError if a term of `expression` names no column of any of the `tables`."""
    names = [name for table in tables for name in table.column_names if name]
    normalized_names = set(map(normalize_name, names))
    for start in [0, *(plus.end() for plus in re.finditer(r"\+(?=.)", expression))]:
        remainder = normalize_name(expression[start:])
        if remainder in normalized_names or re.search("[=:]", expression[:start]):
            return  # The rest is one column name, or may be a value that contains a plus sign.
        prefixes = {remainder[: sign.start()] for sign in re.finditer("[=:+]", remainder)}
        if prefixes.isdisjoint(normalized_names):
            name = re.split("[=:+]", expression[start:])[0]
            sources = " or ".join(str(table.source) for table in tables)
            hint = suggest_names(name, names)
            raise ValueError(f"{flag}: {sources} has no column {name!r}. {hint}")


def _resolve_expression(tables: Sequence[Table], role: str, expression: str) -> str:
    """Return `expression`, or if it is empty the first column with a default name for `role`."""
    if expression:
        _check_columns_exist(tables, expression, f"--{role}")
        return expression
    for table in tables:
        if name := find_default_column(table, role):
            return name
    if role == "protected":
        raise ValueError(NO_GROUPS_MESSAGE)
    hint = f"Specify it with --{role}, and its table with --data if it is in another file."
    raise tables[-1].make_error(f"there is no column with a default name for the {role}. {hint}")


def _select_filters(
    table: Table, filters: Sequence[str], overriding_tables: Sequence[Table] = ()
) -> list[str]:
    """Return the `filters` that apply to `table`.

    A model's `race` may be a prediction, so a label table with that column overrides it. A split
    or model column has the same meaning in every table.
    """
    selected = []
    for expression in filters:
        columns = get_referenced_columns(table, [expression])
        names = [normalize_name(table.column_names[column]) for column in columns]
        applies_everywhere = any(
            name in SPLIT_COLUMN_NAMES or re.fullmatch(MODEL_COLUMN_PATTERN, name) for name in names
        )
        is_overridden = any(get_referenced_columns(t, [expression]) for t in overriding_tables)
        if names and (applies_everywhere or not is_overridden):
            selected.append(expression)
    return selected


# ---- Joining ----
def _find_filtered_matches(join: joins.JoinResult, model: SourceTable) -> Array:
    """Return a mask of the left rows whose match in `model` was removed by --where.

    A filter that selects among the rows of each file, such as `model=2`, removes no match: a
    file that only another model has is a missing prediction.
    """
    mask = np.zeros(len(join.right_indices), bool)
    if model.filtered_out is None:
        return mask
    removed_keys = joins.read_key_values(model.filtered_out, join.right_key.column).drop_nulls()
    is_unmatched = join.right_indices[join.left_key.row_indices] < 0
    if not is_unmatched.any() or removed_keys.is_in(join.right_key.values.implode()).any():
        return mask
    removed_stems = {get_stem(normalize_path(key)) for key in removed_keys}
    unmatched_keys = join.left_key.values.filter(is_unmatched)
    unmatched_rows = join.left_key.row_indices[is_unmatched]
    mask[unmatched_rows] = [get_stem(normalize_path(k)) in removed_stems for k in unmatched_keys]
    return mask


def _check_columns_agree(first: tuple[SourceTable, int], second: tuple[SourceTable, int]) -> None:
    """Raise ValueError if two columns give one row different non-missing values."""
    code_by_value: dict[Value, int] = dict.fromkeys(MISSING_TOKENS, MISSING)
    aligned_codes = []
    for source, column in (first, second):
        if column == source.table.file_column:  # One file may have a different path in each table.
            return
        code_by_text = {
            text: code_by_value.setdefault(value, len(code_by_value))
            for text, value in source.table.parse_distinct_values(column).items()
        }
        codes = source.table.map_values(column, code_by_text.__getitem__)
        aligned_codes.append(source.align_values(codes, MISSING))
    first_codes, second_codes = aligned_codes
    is_known = (first_codes >= 0) & (second_codes >= 0)
    conflicts = np.flatnonzero(is_known & (first_codes != second_codes))
    if conflicts.size:
        (first_source, _), (second_source, column) = first, second
        line = first_source.table.line_numbers[first_source.aligned_indices[conflicts[0]]]
        hint = f"It differs from the paired row, line {line} of {first_source.path}."
        row = second_source.aligned_indices[conflicts[0]]
        raise second_source.table.make_value_error(row, column, hint)


class AlignedTables:
    """The label tables and model tables of an audit, joined to the main table.

    Attributes:
        columns_by_task: The prediction columns of each task, by its resolved expression.
        task, columns: The first item of `columns_by_task`. See `iterate_tasks`.
        protected: The resolved expression for each protected attribute.
        person: The column that --person names, as a list of zero or one expressions.
        main: The first table that contains the target.
        main_path: The file or directory of `main`, or the first if it is a concatenation.
        runs: For each model table, the training run that wrote it, or None.
        joins: A summary of the join of each other table to `main`.
        filter_mask: For each aligned row, whether it passes the filters on the other tables.
    """

    def __init__(
        self,
        prediction_paths: Sequence[Path],
        config: DataConfig,
        columns_by_task: Mapping[str, PredictionColumns],
        require_attributes: bool = True,
    ) -> None:
        self.config = config
        self.prediction_paths = prediction_paths
        self.columns_by_task = columns_by_task
        measured = list_measured_expressions(config, columns_by_task)
        models = [read_input_table(path, config, measured) for path in prediction_paths]
        label_files = [read_input_table(Path(path), config, measured) for path in config.paths]
        label_groups = group_by_columns(label_files)
        labels = [combine_label_files(group, models, bool(config.key)) for group in label_groups]
        self.runs = [find_run(*pair) for pair in zip(prediction_paths, models, strict=True)]
        tables = mark_training_tables(prepare_label_sheets([*labels, *models]), config.filters)
        labels, models = tables[: len(labels)], tables[len(labels) :]
        self._resolve_flags(tables, require_attributes)

        key_names = resolve_key_names(config.key, [*models, *labels], len(models) if labels else 1)
        self.label_tables = [
            SourceTable(table, config, _select_filters(table, config.filters), measured, key)
            for table, key in zip(labels, key_names[len(models) :], strict=True)
        ]
        self.model_tables = [
            SourceTable(
                table, config, _select_filters(table, config.filters, labels), measured, key
            )
            for table, key in zip(models, key_names, strict=False)
        ]
        self.all_tables = [*self.label_tables, *self.model_tables]
        for source, run in zip(self.model_tables, self.runs, strict=True):
            source.check_single_model()
            if run and run.unit == "rows" and source.table.file_column is None:
                source.counter_columns.add(0)  # A run on features writes its key in another column.

        has_task = [bool(get_referenced_columns(t, [self.task])) for t in tables]
        main_index = has_task.index(True)
        self.main = self.all_tables[main_index]
        first_files = [*(group[0] for group in label_groups), *models]
        self.main_path = Path(first_files[main_index].source)
        self.joins: dict[SourceTable, JoinSummary] = {}
        self.filter_mask = np.ones(len(self.main.row_indices), bool)
        for source in self.all_tables:
            if source is not self.main:
                self._join_to_main(source)

    def _resolve_flags(self, tables: Sequence[Table], require_attributes: bool) -> None:
        """Set `task`, `protected` and `person`, and check that every flag names a column."""
        config = self.config
        has_class_directories = any(Path(table.source).is_dir() for table in tables)
        default_task = CLASS_COLUMN if has_class_directories else ""
        self.columns_by_task = {
            _resolve_expression(tables, "task", task or default_task): columns
            for task, columns in self.columns_by_task.items()
        }
        self.task, self.columns = next(iter(self.columns_by_task.items()))
        protected = dict.fromkeys(config.protected or [""]) if require_attributes else {}
        self.protected = [_resolve_expression(tables, "protected", text) for text in protected]
        self.person = []
        person = config.person or "none"
        is_column = any(get_referenced_columns(table, [person]) for table in tables)
        if normalize_name(person) != "none" and (is_column or not is_person_pattern(person)):
            _check_columns_exist(tables, person, "--person")
            self.person = [person]
        for expression in config.filters:
            _check_columns_exist(tables, expression, "--where")
        if config.weight:
            _check_columns_exist(tables, config.weight, "--weight")

    @property
    def label_expressions(self) -> list[str]:
        """The expressions of every task and attribute."""
        return [*self.columns_by_task, *self.protected]

    def iterate_tasks(self) -> Iterator[Self]:
        """Yield a shallow copy for each task, with that task's `task` and `columns`."""
        for item in self.columns_by_task.items():
            view = copy.copy(self)
            view.task, view.columns = item
            yield view

    def list_class_directories(self) -> list[str]:
        """Return the sorted class directories from which the target is read, before --where."""
        if not self.main_path.is_dir() or CLASS_COLUMN not in get_referenced_names(self.task):
            return []
        return sorted(set(self.main.unfiltered_table.get_values(CLASS_COLUMN)) - {""})

    def _can_join_by_position(self, source: SourceTable) -> bool:
        """Return whether `main` and `source` are model tables that both contain the labels."""
        return all(
            table in self.model_tables and get_referenced_columns(table.table, [expression])
            for table in (self.main, source)
            for expression in self.label_expressions
        )

    def _join_to_main(self, source: SourceTable) -> None:
        """Set the aligned indices of `source`, and record the join."""
        main = self.main
        is_label_table = source in self.label_tables
        is_positional = bool(self.config.key) and not any(t.key_name for t in self.all_tables)
        join = None
        if not is_positional or is_label_sheet(source.table):
            join = joins.join_tables(main, source, many_to_one=is_label_table)
        key_names = []
        if join is not None:
            key_names = [join.right_key.name, join.left_key.name]
            source.aligned_indices = join.right_indices[main.row_indices]
            if not is_label_table:
                self.filter_mask &= ~_find_filtered_matches(join, source)[main.row_indices]
            elif source.filtered_out is not None:
                self.filter_mask &= source.aligned_indices >= 0
        elif is_positional or self._can_join_by_position(source):
            source.align_by_position(main)
            self.filter_mask &= source.aligned_indices >= 0
        else:
            raise joins.make_no_key_error(main, source)
        matches = source.aligned_indices[source.aligned_indices >= 0]
        self.joins[source] = JoinSummary(
            table=str(source.path),
            main_table=str(main.path),
            key_names=key_names,
            match_count=len(matches),
            unmatched_count=len(source.row_indices) - int(np.count_nonzero(np.bincount(matches))),
            main_unmatched_count=len(main.row_indices) - len(matches),
        )

    def _find_shared_key(self, source: SourceTable) -> set[int]:
        """Return the key column of `source` if `main`, which has every row, has it by that name."""
        key_names = self.joins[source].key_names if source in self.joins else []
        is_shared = len(set(map(normalize_name, key_names))) == 1
        return get_referenced_columns(source.table, key_names) if is_shared else set()

    def _select_origins(
        self, sources: Sequence[SourceTable], ignored_names: Collection[str] = ()
    ) -> dict[str, tuple[SourceTable, int]]:
        """Return the first of `sources` with each label or person column, by normalized name."""
        origins: dict[str, tuple[SourceTable, int]] = {}
        for source in sources:
            table = source.table
            expressions = [*self.label_expressions, *self.person, self.config.weight]
            requested = get_referenced_columns(table, expressions)
            columns = range(len(table.column_names))
            people = {i for i in columns if is_person_column(table, i, min_count=2)}
            if source in self.model_tables:  # A predicted identity is not the person.
                people -= source.measured_columns
            # Each table may number its people differently, unless only position pairs the rows.
            is_positional = source in self.joins and not self.joins[source].key_names
            for column in sorted((requested | people) - self._find_shared_key(source)):
                name = normalize_name(table.column_names[column])
                if column in requested:
                    table.find_column(name)  # It rejects duplicate column names.
                if name in ignored_names:
                    continue
                if name not in origins:
                    origins[name] = (source, column)
                elif column in requested or is_positional:
                    _check_columns_agree(origins[name], (source, column))
        return origins

    def build_label_table(self) -> JoinedTable:
        """Return the task, attribute, person and weight columns, in the aligned row order.

        A column is read from a label table if one has it, and otherwise from a model table.
        """
        origins = self._select_origins(self.label_tables)
        origins |= self._select_origins(self.model_tables, ignored_names=set(origins))
        columns = []
        for source, column in origins.values():
            if source.duplicate_count:
                source.check_duplicates_agree(encode_identifiers(source.table, column))
            indices = pl.Series(source.aligned_indices).replace(MISSING, None)
            columns.append(source.table.get_series(column).gather(indices))
        names = [source.table.column_names[column] for source, column in origins.values()]
        paths = dict.fromkeys(str(source.path) for source, _ in origins.values())
        table = JoinedTable.from_series(" and ".join(paths), names, columns)
        table.origins = list(origins.values())
        table.missing_values = self.config.missing_values
        table.is_replay = self.config.is_replay
        return table
