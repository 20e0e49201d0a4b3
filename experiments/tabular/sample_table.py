"""The encoded samples of a data set, which training and evaluation both consume."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from ..torchless import Array
from .encoding import EncodedColumn
from .table import Table, record_warning

UNASSIGNED = -1
TRAIN = 0
VALIDATION = 1
TEST = 2


@dataclass(kw_only=True)
class SampleTable:
    """One entry for each sample, in every array and encoded column.

    Attributes:
        target: The classes.
        attributes: The groups of each protected attribute.
        person_ids: Each sample's cluster, numbered from 0.
        person_column: The column or file that `person_ids` come from, or "".
        weights: Each sample's sampling weight, in a weighted audit.
        row_ids: Each sample's file name, key, or label such as "row 7".
        id_column: The column of `row_ids`, or "" if they are file names or labels.
        split: `TRAIN`, `VALIDATION`, `TEST` or, by default, `UNASSIGNED`.
        split_note: A description of how the split was obtained.
        table: The samples' source rows, with their file and line numbers.
        row_indices: Each sample's index in the unfiltered source table.
        source_row_count: The length of the unfiltered source table.
        root: The data set's directory.
        is_celeba: Whether the source is CelebA's attribute file.
        is_person_explicit: Whether the user named the person column.
        is_split_predefined: Whether the split was read, and not generated.
        is_split_published: Whether the split is CelebA's official one.
        has_duplicates: Whether duplicate detection merged any clusters.
        excluded_counts: The number of excluded rows for each reason.
        warnings: Messages to store with the results.
    """

    target: EncodedColumn
    attributes: list[EncodedColumn]
    person_ids: Array
    person_column: str = ""
    weights: Array | None = None
    row_ids: list[str] = field(default_factory=list)
    id_column: str = ""
    split: Array = field(default_factory=lambda: np.empty(0, np.int64))
    split_note: str = ""
    table: Table | None = None
    row_indices: Array = field(default_factory=lambda: np.empty(0, np.int64))
    source_row_count: int = 0
    root: Path = Path()
    is_celeba: bool = False
    is_person_explicit: bool = False
    is_split_predefined: bool = False
    is_split_published: bool = False
    has_duplicates: bool = False
    excluded_counts: dict[str, int] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        if not len(self.split):
            self.split = np.full(len(self), UNASSIGNED)
        if not len(self.row_indices):
            self.row_indices = np.arange(len(self))

    def __len__(self) -> int:
        return len(self.target.codes)

    def get_table(self) -> Table:
        """Return `table`, which is set whenever the samples were read from a file."""
        assert self.table is not None
        return self.table

    def warn(self, message: str, detail: str = "") -> None:
        """Log and store a warning. See `record_warning`."""
        record_warning(self.warnings, message, detail)
