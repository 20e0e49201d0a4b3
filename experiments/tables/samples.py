"""Builds a `SampleTable` from a `DataConfig`: each row's class, groups, person and given split."""

import functools
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl

from ..console import format_truncated_list
from ..images import ImageFile
from ..tabular import joins
from ..tabular.column_roles import choose_file_column, get_row_ids, read_split_column
from ..tabular.concatenation import concatenate_tables, group_by_columns, prefix_file_names
from ..tabular.data_config import DataConfig
from ..tabular.encoding import MAX_TRAINING_CELL_COUNT, EncodedColumn, check_cell_count
from ..tabular.expressions import (
    describe_selections,
    encode_target_and_attribute,
    evaluate_filters,
    get_expression_columns,
    get_referenced_names,
)
from ..tabular.grouping import factorize, merge_groupings
from ..tabular.inferences import log_inferences
from ..tabular.label_sheets import prepare_label_sheets
from ..tabular.path_matching import find_unique_image_rows, match_paths, normalize_path
from ..tabular.readers import read_table
from ..tabular.sample_table import SampleTable
from ..tabular.table import Table
from ..tabular.values import CLASS_COLUMN, MISSING, MISSING_TOKENS, normalize_name
from ..torchless import Array
from .celeba import find_dataset_person_ids, find_table, get_table_root, is_celeba_table
from .class_directories import read_class_directories
from .image_index import ImageIndex
from .splits import apply_predefined_split


# ---- The table ----
def _fill_values(values: list[str], other: Table, column: int, rows: Array) -> None:
    """Copy the known values of a column of `other` to `values`, at the matching `rows`."""
    parse = functools.cache(other.parse_field)
    for other_row, (row, text) in enumerate(zip(rows, other.get_values(column), strict=True)):
        if row < 0 or parse(text) in MISSING_TOKENS:
            continue
        if parse(values[row]) not in (*MISSING_TOKENS, parse(text)):
            hint = f"That image already has {values[row]!r}. Keep one."
            raise other.make_value_error(other_row, column, hint)
        values[row] = text


def _match_by_file_name(table: Table, other: Table) -> tuple[Table, int | None, Array]:
    """Return `other`, its key column, and the row of `table` for each of its rows, or −1."""
    root, other_root = get_table_root(table), get_table_root(other)
    if other_root.is_relative_to(root):
        other = prefix_file_names(other, other_root.relative_to(root).as_posix())
    file_names = table.get_file_names()
    key_column = choose_file_column(other, file_names)
    other_names = [] if key_column is None else other.get_values(key_column)
    rows = match_paths(other_names, file_names)
    if (rows < 0).all():
        raise other.make_error(f"it names none of the images of {table.source}.")
    if (rows < 0).any():
        message = f"{np.sum(rows < 0):,} rows of {other.source} name no image of {table.source}"
        table.warn(f"{message}, and are ignored.")
    return other, key_column, rows


def _match_by_key(table: Table, other: Table) -> tuple[Table, int | None, Array]:
    """Return the matched rows of `other`, its key column, and each one's row in `table`."""
    left, right = (joins.JoinSide(side, np.arange(len(side))) for side in (table, other))
    for side in (left, right):
        columns = range(len(side.table.column_names))
        side.counter_columns = {i for i in columns if joins.is_row_counter(side.table, i)}
    join = joins.join_tables(left, right, many_to_one=True)
    if join is None:
        raise other.make_error(f"it shares no key column with {table.source}. Add one to both.")
    rows = np.flatnonzero(join.right_indices >= 0)
    return other.take(join.right_indices[rows]), join.right_key.column, rows


def _join_annotations(table: Table, other: Table) -> Table:
    """Left-join the columns of `other`. Columns in both tables are coalesced."""
    match_rows = _match_by_key if table.file_column is None else _match_by_file_name
    other, key_column, rows = match_rows(table, other)
    for column, name in enumerate(other.column_names):
        if column == key_column or not name:
            continue
        if normalize_name(name) in map(normalize_name, table.column_names):
            index = table.find_column(name)
            values = table.get_values(index)
        else:
            index = len(table.column_names)
            values = [""] * len(table)
            table = replace(table, column_names=[*table.column_names, name])
        _fill_values(values, other, column, rows)
        table = replace(table, frame=table.frame.with_columns(pl.Series(str(index), values)))
    return table


def _read_tables(path: Path, config: DataConfig, expressions: Sequence[str]) -> list[Table]:
    """Read the table at or in `path`, its subdirectories' metadata, or its class directories."""
    paths = [find_table(path.expanduser())]
    if paths[0].is_dir():
        directory = paths[0]
        patterns = ("*/metadata.csv", "*/metadata.jsonl", "*/metadata.parquet")
        paths = sorted(path for pattern in patterns for path in directory.glob(pattern))
        if not paths or CLASS_COLUMN in get_referenced_names(config.task):
            return [read_class_directories(directory, config.is_replay)]
    return [read_table(path, expressions, config.missing_values) for path in paths]


def read_data_table(config: DataConfig, expected_columns: Sequence[str] = ()) -> Table:
    """Concatenate the `config.paths` with the first's columns, and left-join the others.

    Args:
        config: The first path is a table, a directory with a table, or a root of class directories.
        expected_columns: Names that identify the header, in addition to those in `config`.
    """
    expressions = [config.task, *config.protected[:1], *config.filters, *expected_columns]
    expressions = [expression for expression in expressions if expression]
    main_path, *other_paths = map(Path, config.paths)
    tables = _read_tables(main_path, config, expressions)
    for path in other_paths:
        tables += _read_tables(path, config, ["file", *expressions])
    main_tables, *other_groups = group_by_columns(tables)
    table = concatenate_tables(main_tables)
    table = replace(table, missing_values=config.missing_values, is_replay=config.is_replay)
    # Joined tables may list only some rows, so their paths give no split.
    others = [concatenate_tables(group, infer_split=False) for group in other_groups]
    return functools.reduce(_join_annotations, prepare_label_sheets([table, *others]))


# ---- The samples ----
class LabeledRows(NamedTuple):
    """The rows that satisfy the filters, before they are deduplicated and sorted."""

    table: Table
    source_indices: Array  # Each row's index in the unfiltered table.
    source_row_count: int
    target: EncodedColumn
    attributes: list[EncodedColumn]
    split: Array | None  # From the table's split column.
    reserved_columns: set[int]
    selections: list[str]


def _label_rows(
    source: Table, config: DataConfig, reserved_columns: Collection[int]
) -> LabeledRows:
    """Filter the rows of `source`, and encode their labels."""
    indices = np.flatnonzero(evaluate_filters(source, config.filters))
    table = source.take(indices) if config.filters else source
    pairs = [encode_target_and_attribute(table, config.task, name) for name in config.protected]
    for target, attribute in pairs:
        check_cell_count(len(target.categories), len(attribute.categories), MAX_TRAINING_CELL_COUNT)
    label_columns = get_expression_columns(table, [config.task, *config.protected])
    reserved_columns = {*reserved_columns, *label_columns}
    return LabeledRows(
        table=table,
        source_indices=indices,
        source_row_count=len(source),
        target=pairs[0][0],
        attributes=[attribute for _, attribute in pairs],
        split=None if config.split_file else read_split_column(table, reserved_columns),
        reserved_columns=reserved_columns,
        selections=describe_selections(table, [config.task, *config.protected, *config.filters]),
    )


def _select_rows(rows: LabeledRows, row_ids: list[str], keys: list[str]) -> list[int]:
    """Return the first row with each of `keys`, sorted so that the table's order is irrelevant."""
    labels = [column.codes for column in (rows.target, *rows.attributes)]
    if rows.split is not None:
        labels.append(rows.split)
    first_rows = find_unique_image_rows(rows.table, np.column_stack(labels), keys)
    return sorted(first_rows, key=row_ids.__getitem__)


def _record_unknown_labels(samples: SampleTable, unknown_class_count: int) -> None:
    """Count and report the rows with no class, and those with no group."""
    attribute = samples.attributes[0]
    unknown_group_count = int(np.sum((samples.target.codes >= 0) & (attribute.codes < 0)))
    samples.excluded_counts["unknown_class"] = unknown_class_count
    samples.excluded_counts["unknown_group"] = unknown_group_count
    if unknown_class_count:
        reason = f"their {samples.target.name} is unknown"
        samples.warn(f"{unknown_class_count} rows are excluded, as {reason}.")
    if unknown_group_count:
        message = f"{attribute.name} is unknown in {unknown_group_count:,} of the rows"
        samples.warn(f"{message}. They count in no gap.")


def _assemble_samples(
    rows: LabeledRows, config: DataConfig, row_ids: list[str], keys: list[str], selected: list[int]
) -> SampleTable:
    """Build the samples for the `selected` rows. Rows with equal `keys` are one sample."""
    table = rows.table
    indices = np.array(selected, np.int64)
    is_selected = np.isin(np.arange(len(table)), indices)  # A repeated row is not a person's.
    attributes = [
        replace(attribute, codes=np.where(is_selected, attribute.codes, MISSING))
        for attribute in rows.attributes
    ]
    person_column, person_ids = find_dataset_person_ids(
        table, row_ids, config.person, rows.reserved_columns, attributes
    )
    if person_column and len(indices) < len(table):  # One image may be listed for two people.
        person_ids = merge_groupings(person_ids, factorize(np.array(keys)))
    samples = SampleTable(
        target=rows.target.take(indices),
        attributes=[attribute.take(indices) for attribute in rows.attributes],
        person_ids=factorize(person_ids[indices]),
        person_column=person_column,
        row_ids=[row_ids[row] for row in selected],
        table=table.take(indices),
        row_indices=rows.source_indices[indices],
        source_row_count=rows.source_row_count,
        root=get_table_root(table),
        is_celeba=is_celeba_table(table),
        is_person_explicit=bool(config.person and person_column),
        warnings=table.warnings,
    )
    _record_unknown_labels(samples, int(np.sum(rows.target.codes < 0)))
    column_split = None if rows.split is None else rows.split[indices]
    split_file = Path(config.split_file).expanduser() if config.split_file else None
    apply_predefined_split(samples, column_split, split_file)
    return samples


def build_sample_table(
    table: Table, config: DataConfig, reserved_columns: Collection[int] = ()
) -> SampleTable:
    """Return the distinct rows of `table` that satisfy the filters, sorted by identifier.

    Any predefined split is applied. `splits.assign_splits` generates the rest.

    Args:
        table: The unfiltered table.
        config: The filters, and the roles of the columns.
        reserved_columns: Columns such as features, which are never the person, split or key.
    """
    rows = _label_rows(table, config, reserved_columns)
    id_column, source_row_ids = get_row_ids(table, rows.reserved_columns)
    row_ids = [source_row_ids[index] for index in rows.source_indices.tolist()]
    keys = [normalize_path(row_id) for row_id in row_ids]
    samples = _assemble_samples(rows, config, row_ids, keys, _select_rows(rows, row_ids, keys))
    samples.id_column = id_column
    key = id_column or ("row number" if table.file_column is None else "file name")
    inputs = format_truncated_list([table.column_names[column] for column in reserved_columns])
    log_inferences(samples, {"inputs": inputs, "key": key}, rows.selections)
    return samples


def build_image_samples(
    table: Table, config: DataConfig, image_index: ImageIndex
) -> tuple[SampleTable, list[ImageFile]]:
    """Like `build_sample_table`, but with one sample for each image, which is also returned.

    Raises:
        FileNotFoundError: If a row has a class but no image.
    """
    rows = _label_rows(table, config, ())
    file_column = image_index.find_file_column(rows.table)
    names = rows.table.get_values(file_column)
    files = image_index.find_files(names)
    labeled = np.flatnonzero(rows.target.codes >= 0).tolist()
    image_index.check_files_exist([names[row] for row in labeled], [files[row] for row in labeled])

    # Images with no class are kept too, so that tasks on other columns can share the cache.
    file_by_row = {row: file for row, file in enumerate(files) if file}
    keys = [file.path if file else f"row {row}" for row, file in enumerate(files)]
    selected = [row for row in _select_rows(rows, names, keys) if row in file_by_row]
    samples = _assemble_samples(rows, config, names, keys, selected)
    key = table.column_names[file_column] or "file name"
    log_inferences(samples, {"key": key}, rows.selections)
    return samples, [file_by_row[row] for row in selected]
