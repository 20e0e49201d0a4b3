"""The options that select a data set and assign roles to its columns."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, kw_only=True)
class DataConfig:
    """The data flags that every command shares.

    Attributes:
        paths: --data: the main table or directory, followed by any tables to join to it.
        task: --task: the column expression for the classes, or "" for the default column.
        protected: --protected: one column expression for each protected attribute.
        person: --person or --split-by: a column name, a file-name pattern, "none", or None.
        key: --id: the column to join on, or None to infer it.
        weight: --weight: the column of an audit's sampling weights, or None.
        filters: --where: binary column expressions, all of which a row must satisfy.
        split_file: --splits: a file that assigns each row to a split.
        image_root: --images: a directory or zip archive, if the images are not with the table.
        missing_values: --missing-values: comma-separated tokens or "none". None is the default set.
        is_replay: Whether a stored run recorded these flags, so that ambiguity is not an error.
    """

    paths: Sequence[str | Path] = ()
    task: str = ""
    protected: Sequence[str] = ()
    person: str | None = None
    key: str | None = None
    weight: str | None = None
    filters: Sequence[str] = ()
    split_file: str | Path | None = None
    image_root: str | Path | None = None
    missing_values: Sequence[str] | None = None
    is_replay: bool = False
