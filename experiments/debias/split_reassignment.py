"""The split of the people with a known group, when they are few.

The usual fifth of two hundred labeled people is too few to test on, and is needed for training.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..console import log
from ..stats import MIN_CELL_PEOPLE
from ..tables.splits import split_by_cluster
from ..tabular.encoding import EncodedColumn
from ..tabular.sample_table import TEST, TRAIN, UNASSIGNED, SampleTable
from ..torchless import Array
from .group_imputation import is_mostly_unknown

TRAIN_TEST_FRACTIONS = (0.5, 0.5)
LABELED_PER_TESTED = 2.2  # Half of the labeled people are tested, with a margin of 10%.


class Reassignment(NamedTuple):
    """The outcome of `reassign_labeled_people`."""

    is_applied: bool
    notes: list[str]  # If no labeled person is tested, how many more labels a verdict needs.


def reassign_labeled_people(samples: SampleTable) -> Reassignment:
    """Change `samples.split` if a mostly unknown attribute has too few people in some cell.

    Up to half of the labeled people are then tested if that is enough for a verdict. Otherwise
    all of them are used for training.

    Raises:
        ValueError: If that leaves no test rows.
    """
    is_used = (samples.target.codes >= 0) & (samples.split != UNASSIGNED)
    in_test = is_used & (samples.split == TEST)
    in_training = is_used & ~in_test
    sparse = [column for column in samples.attributes if is_mostly_unknown(column.codes[is_used])]
    if not sparse or all(
        _count_smallest_cell(samples, sparse, mask) >= MIN_CELL_PEOPLE
        for mask in (in_training, in_test)
    ):
        return Reassignment(is_applied=False, notes=[])

    is_labeled = is_used & np.any([column.codes >= 0 for column in sparse], axis=0)
    of_labeled_person = is_used & np.isin(samples.person_ids, samples.person_ids[is_labeled])
    label_rows = np.stack([samples.target.codes, *(column.codes for column in sparse)], axis=1)
    _, cells = np.unique(label_rows, axis=0, return_inverse=True)
    cells = np.where(is_labeled, cells.ravel(), -1)
    must_train = in_training & samples.is_split_predefined
    halves = split_by_cluster(
        samples.row_ids, cells, TRAIN_TEST_FRACTIONS, samples.person_ids, must_train
    )
    is_tested = of_labeled_person & (halves == 1) & ~must_train
    allows_verdict = _count_smallest_cell(samples, sparse, is_tested) >= MIN_CELL_PEOPLE
    samples.split[of_labeled_person] = TRAIN
    if allows_verdict:
        samples.split[is_tested] = TEST

    hint = _format_labeling_hint(samples, sparse, is_labeled)
    if TEST not in samples.split[is_used]:
        raise ValueError(f"No rows are left to test on. {hint}")
    fraction = "up to half" if allows_verdict else "none"
    note = f"Few people have a known {sparse[0].name}, so {fraction} of them are in the test split."
    log.info(note)
    samples.split_note += f" {note}"
    return Reassignment(is_applied=True, notes=[] if allows_verdict else [hint])


def _count_smallest_cell(
    samples: SampleTable, attributes: Sequence[EncodedColumn], row_mask: Array
) -> int:
    """Return the fewest people in `row_mask`, over the cells that have a row in `samples`."""
    y = samples.target.codes
    person_counts = []
    for attribute in attributes:
        is_known = (y >= 0) & (attribute.codes >= 0)
        cells = np.where(is_known, y * len(attribute.categories) + attribute.codes, -1)
        for cell in np.unique(cells[is_known]):
            person_counts.append(len(np.unique(samples.person_ids[row_mask & (cells == cell)])))
    return min(person_counts)


def _format_labeling_hint(
    samples: SampleTable, attributes: Sequence[EncodedColumn], is_labeled: Array
) -> str:
    """Return how many more people need a label, extrapolated from the smallest cell."""
    person_count = len(np.unique(samples.person_ids[is_labeled]))
    smallest_cell = max(1, _count_smallest_cell(samples, attributes, is_labeled))
    required_count = LABELED_PER_TESTED * MIN_CELL_PEOPLE * person_count / smallest_cell
    if samples.is_split_predefined:
        request = f"about {_round_up(required_count / 2):,} new people of the test split"
    else:
        request = f"about {_round_up(max(1, required_count - person_count)):,} more"
    return (
        f"Only {person_count:,} people have a known {attributes[0].name}, too few to test on, so "
        f"all of them are used for training and no gap is measured. For a verdict, label "
        f"{request}: it needs {MIN_CELL_PEOPLE} test people in each class and group."
    )


def _round_up(count: float) -> int:
    """Return the least multiple of 50 that is at least `count`."""
    return 50 * math.ceil(count / 50)
