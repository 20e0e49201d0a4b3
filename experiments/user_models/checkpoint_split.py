"""The validation and test rows for a classifier that was trained elsewhere.

A checkpoint does not record its training rows, so no split is generated unless the user says which
rows are new to it.
"""

from collections.abc import Sequence

import numpy as np

from ..console import log
from ..tables.splits import split_by_cluster
from ..tabular.expressions import evaluate_filters
from ..tabular.sample_table import TEST, TRAIN, UNASSIGNED, VALIDATION, SampleTable
from ..torchless import Array

ALL_ROWS = "all"
VALIDATION_TEST_FRACTIONS = (0.5, 0.5)


def assign_held_out_splits(samples: SampleTable, unseen: Sequence[str]) -> None:
    """Check the predefined split of `samples`, or replace it with one of the unseen rows.

    Args:
        samples: The samples to modify.
        unseen: The values of --unseen: conditions that a row must all satisfy, or "all".

    Raises:
        ValueError: If it is unknown which rows the classifier was trained on, or no row is unseen.
    """
    if not unseen:
        _check_predefined_split(samples)
        return
    is_seen = ~_find_unseen_rows(samples, unseen)
    of_seen_person = np.isin(samples.person_ids, samples.person_ids[is_seen])
    y, attribute = samples.target.codes, samples.attributes[0]
    is_held_out = (y >= 0) & ~of_seen_person
    if not is_held_out.any():
        raise ValueError(
            f"Every labeled row of --unseen {' '.join(unseen)} has a person or a duplicate in "
            "another row, which the classifier may have been trained on."
        )
    cells = y * (len(attribute.categories) + 1) + attribute.codes + 1  # Unknown is a stratum too.
    halves = split_by_cluster(
        samples.row_ids,
        np.where(is_held_out, cells, -1),
        VALIDATION_TEST_FRACTIONS,
        samples.person_ids,
        must_train=np.zeros_like(is_seen),
    )
    held_out_split = np.where(halves == 0, VALIDATION, TEST)
    samples.split = np.select([is_held_out, is_seen], [held_out_split, TRAIN], UNASSIGNED)

    samples.excluded_counts.pop("copies", None)  # It counted rows of the replaced split.
    samples.split_note = (
        "The rows of --unseen are split evenly between validation and test, with each person and "
        "their duplicates in one split."
    )
    if excluded_count := int(np.sum((y >= 0) & of_seen_person & ~is_seen)):
        samples.excluded_counts["trained_on"] = excluded_count
        samples.split_note += (
            f" {excluded_count:,} of them are excluded, as they have a person or a duplicate among "
            "the other rows."
        )
    log.warning(samples.split_note)


def _check_predefined_split(samples: SampleTable) -> None:
    """Raise ValueError, which asks for --unseen, unless there are validation and test rows."""
    if not samples.is_split_predefined:
        problem, example = "has no split", "COLUMN=VALUE"
    elif VALIDATION not in samples.split:
        problem, example = "has no validation split", "split=test"
    elif TEST not in samples.split:
        problem, example = "has no test split", "split=val"
    else:
        return
    raise ValueError(
        f"--data {problem}, and --classifier must be refitted and tested on rows that it was not "
        f"trained on. Which rows are those? Pass a condition such as --unseen {example}, or "
        f"--unseen {ALL_ROWS}, and they are split in half."
    )


def _find_unseen_rows(samples: SampleTable, unseen: Sequence[str]) -> Array:
    """Return a mask of the samples that satisfy every condition in `unseen`."""
    conditions = [condition for condition in unseen if condition != ALL_ROWS]
    try:
        return evaluate_filters(samples.get_table(), conditions)
    except ValueError as error:
        raise ValueError(str(error).replace("--where", "--unseen")) from None
