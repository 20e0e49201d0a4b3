"""Concatenates tables that have the same columns, such as one metadata.csv for each split.

>>> get_path_split(Path("val/metadata.csv")), get_path_split(Path("labels_train.csv"))
('val', 'train')
"""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl

from ..torchless import Array
from .column_roles import find_split_columns
from .label_sheets import is_label_sheet
from .table import Table
from .values import SPLIT_CODES, normalize_name

ABSOLUTE_PATH_PATTERN = r"^([/\\]|\w+:[/\\])"  # Also a drive letter or a URL.


def get_path_split(path: Path) -> str:
    """Return train, val or test, by the innermost component of `path` that names one, or ""."""
    for component in reversed(path.parts):
        words = re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", component)
        codes = {SPLIT_CODES[word] for word in map(str.lower, words) if word in SPLIT_CODES}
        if len(codes) == 1:
            return ("train", "val", "test")[codes.pop()]
    return ""


def prefix_file_names(table: Table, directory: str) -> Table:
    """Return `table` with `directory` before each relative name in its `file_column`."""
    if table.file_column is None or directory == ".":
        return table
    names = pl.nth(table.file_column)
    is_relative = (names != "") & ~names.str.contains(ABSOLUTE_PATH_PATTERN)
    paths = pl.when(~is_relative).then(names).otherwise(f"{directory}/" + names)
    return replace(table, frame=table.frame.with_columns(paths))


def group_by_columns(tables: Sequence[Table]) -> list[list[Table]]:
    """Group the `tables` that have the same column names, in any order."""
    groups: dict[tuple[str, ...], list[Table]] = {}
    for table in tables:
        names = sorted(map(normalize_name, table.column_names))
        groups.setdefault(tuple(names), []).append(table)
    return list(groups.values())


def _argsort_columns(table: Table) -> Array:
    """Return the column indices in the order of their normalized names."""
    return np.argsort([normalize_name(name) for name in table.column_names], stable=True)


def concatenate_tables(tables: Sequence[Table], infer_split: bool = True) -> Table:
    """Concatenate `tables` that have the same column names, in the column order of the first.

    File names become relative to the common directory, which is the result's `root`. With
    `infer_split`, paths below `root` give a missing split column. An only held-out split is test.
    """
    first = tables[0]
    if len(tables) == 1:
        return first
    paths = [Path(os.path.abspath(table.source)) for table in tables]
    directories = [path if path.is_dir() else path.parent for path in paths]
    root = Path(os.path.commonpath(directories))
    column_ranks = np.argsort(_argsort_columns(first))
    frames = []
    for table, directory in zip(tables, directories, strict=True):
        table = prefix_file_names(table, directory.relative_to(root).as_posix())
        columns = [table.get_series(i) for i in _argsort_columns(table)[column_ranks].tolist()]
        frames.append(pl.DataFrame(dict(zip(first.frame.columns, columns, strict=True))))
    result = replace(
        first,
        frame=pl.concat(frames, rechunk=True),
        source=" + ".join(str(table.source) for table in tables),
        line_numbers=np.concatenate([table.line_numbers for table in tables]),
        warnings=[warning for table in tables for warning in table.warnings],
        root=root,
    )
    splits = [get_path_split(path.relative_to(root)) for path in paths]
    needs_split = infer_split and not find_split_columns(result) and not is_label_sheet(result)
    if not needs_split or len(set(splits)) == 1:
        return result
    if "test" not in splits:
        splits = ["test" if split == "val" else split for split in splits]
    table_indices = np.repeat(np.arange(len(tables)), [len(table) for table in tables])
    split_column = pl.Series(str(result.frame.width), splits).gather(table_indices)
    frame = result.frame.with_columns(split_column)
    return replace(result, frame=frame, column_names=[*first.column_names, "split"])
