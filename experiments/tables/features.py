"""Another model's embeddings or scores, from a .npy file or from the columns of a table."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..tabular.data_config import DataConfig
from ..tabular.expressions import get_expression_columns
from ..tabular.sample_table import TRAIN, VALIDATION, SampleTable
from ..tabular.table import Table
from ..torchless import Array
from .duplicates import find_duplicate_rows
from .samples import build_sample_table, read_data_table
from .splits import assign_splits


class FeatureSamples(NamedTuple):
    """A table's samples with their features."""

    samples: SampleTable
    features: Array  # (samples, width), with zeros for a sample of unknown class.
    columns: list[str]  # The columns that hold the features. Empty for a .npy file.


def load_feature_samples(config: DataConfig, source: str) -> FeatureSamples:
    """Read the samples of `config` and their features, and assign the splits.

    Args:
        config: The table and its columns.
        source: The value of --features: a .npy file with a row for each row of the table, or
            comma-separated column names.

    Raises:
        ValueError: If the features are not finite numbers, do not match the table's rows, or
            include a column of the task.
    """
    if not config.paths:
        raise ValueError("--features needs --data, the table whose rows the features describe.")
    table = read_data_table(config)
    if is_npy_path(source) and Path(table.source).is_dir():
        raise ValueError(
            f"--features {source} needs a table, since class folders have no row order. "
            "Pass --data with a table of the images' names and classes."
        )
    columns = [] if is_npy_path(source) else parse_feature_columns(table, source)
    samples = build_sample_table(table, config, set(map(table.find_column, columns)))

    has_class = samples.target.codes >= 0  # The features of the other rows may be invalid.
    if is_npy_path(source):
        array = open_npy(source)
        check_row_count(source, len(array), table.source, samples.source_row_count)
        values = read_npy_rows(array, samples.row_indices[has_class], source)
    else:
        _check_feature_columns(samples, table, columns, config)
        values = read_feature_columns(samples.get_table().take(has_class), columns)
    features = np.zeros((len(samples), values.shape[1]), values.dtype)
    features[has_class] = values

    if TRAIN not in samples.split:  # The table may omit the other model's training rows.
        samples.split[samples.split == VALIDATION] = TRAIN
    assign_splits(samples, find_duplicate_rows(features))
    return FeatureSamples(samples, features, columns)


def _check_feature_columns(
    samples: SampleTable, table: Table, columns: Sequence[str], config: DataConfig
) -> None:
    """Reject a feature that is a column of the task, and warn of a protected one."""
    task_columns = get_expression_columns(table, [samples.target.name])
    protected_columns = get_expression_columns(table, config.protected)
    for name in columns:
        if table.find_column(name) in task_columns:
            raise ValueError(f"--features cannot include {name}, which is a column of --task.")
        if table.find_column(name) in protected_columns:
            samples.warn(f"{name} is a feature, so this model needs that protected attribute.")


def is_npy_path(path: str | Path) -> bool:
    """Return whether `path` has the suffix .npy."""
    return Path(path).suffix.lower() == ".npy"


def open_npy(path: str | Path) -> Array:
    """Return the memory-mapped array in `path` as (rows, width). A vector is one column.

    Raises:
        ValueError: If the file is not a non-empty numeric array of one or two dimensions.
    """
    try:
        array = np.lib.format.open_memmap(Path(path).expanduser(), mode="r")
    except ValueError, EOFError:
        raise ValueError(f"{path} is not a complete numeric array from numpy.save.") from None
    if array.dtype.kind not in "biuf":
        raise ValueError(f"{path} has dtype {array.dtype}, but features must be numeric.")
    if array.ndim not in (1, 2) or not array.size:
        raise ValueError(f"{path} has the shape {array.shape}, but it must be (rows, features).")
    return array.reshape(len(array), -1)


def to_lossless_floats(array: Array) -> Array:
    """Return a copy of `array` in float32, or in float64 if float32 would round its dtype."""
    return array.astype(np.float32 if np.can_cast(array.dtype, np.float32) else np.float64)


def read_npy_rows(array: Array, row_indices: Array, path: str | Path) -> Array:
    """Return the rows of `array` at `row_indices`, as C-contiguous floats.

    Raises:
        ValueError: If one of those rows is not finite. The message names `path` and the row.
    """
    features = np.ascontiguousarray(to_lossless_floats(array[row_indices]))
    invalid_rows = row_indices[~np.isfinite(features).all(axis=1)]
    if invalid_rows.size:
        raise ValueError(
            f"{path} has NaN or an infinity in {invalid_rows.size:,} of its rows. "
            f"The first is row {invalid_rows.min()}, counting from 0."
        )
    return features


def check_row_count(
    npy_path: str | Path, row_count: int, table_path: str | Path, table_row_count: int
) -> None:
    """Raise ValueError unless a .npy file has as many rows as the table that it describes."""
    if row_count != table_row_count:
        raise ValueError(
            f"{npy_path} has {row_count:,} rows, but {table_path} has {table_row_count:,}. "
            "It needs one for each row of the table, in the same order."
        )


def parse_feature_columns(table: Table, source: str) -> list[str]:
    """Return the columns that the comma-separated `source` names, as `table` spells them.

    Raises:
        ValueError: If `source` is a file, or names an unknown column or one column twice.
    """
    if Path(source).is_file():
        raise ValueError(f"--features takes a .npy file or column names. Save {source} as a .npy.")
    names = [table.column_names[table.find_column(name.strip())] for name in source.split(",")]
    if len(set(names)) < len(names):
        raise ValueError(f"--features {source} names a column twice.")
    return names


def read_feature_columns(table: Table, columns: Sequence[str]) -> Array:
    """Return `columns` of `table` as float64, (rows, columns).

    Raises:
        ValueError: If a value is not a finite number. The message names its line.
    """
    features = np.empty((len(table), len(columns)))
    for index, name in enumerate(columns):
        features[:, index] = table.parse_numbers(name)
        invalid_rows = np.flatnonzero(~np.isfinite(features[:, index]))
        if invalid_rows.size:
            first_row = int(invalid_rows[table.line_numbers[invalid_rows].argmin()])
            hint = "A feature must be a finite number."
            raise table.make_value_error(first_row, table.find_column(name), hint)
    return features
