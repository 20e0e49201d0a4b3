"""Find the rows that an audit excludes: training rows, and rows of splits without predictions."""

from collections.abc import Iterator

import numpy as np

from ..tabular.column_roles import find_split_columns
from ..tabular.expressions import get_referenced_columns
from ..tabular.sample_table import TRAIN, VALIDATION
from ..tabular.values import (
    BOOLEAN_CODES,
    MISSING,
    MISSING_TOKENS,
    SPLIT_CODES,
    TRAINED_ON_COLUMN,
    normalize_token,
)
from ..torchless import Array
from .alignment import AlignedTables
from .sources import SourceTable

# Keys of `left_out` in the JSON file.
OTHER_SPLIT = "a label in another split"
TRAINING_PERSON = "a person whom the model learnt from"
THRESHOLD_SELECTION = "a role in threshold selection"
NO_LABEL_ROW = "no row in the table of labels"


def _decode_aligned(source: SourceTable, column: int, code_by_token: dict[str, int]) -> Array:
    """Return the codes of `column` in the aligned row order. Of duplicate rows, use the first."""
    codes = source.table.decode_tokens(column, code_by_token)
    return np.where(source.aligned_indices >= 0, codes[source.aligned_indices], MISSING)


def iterate_split_columns(tables: AlignedTables) -> Iterator[tuple[str, Array, bool]]:
    """Yield the name and codes of each split column, and whether --where references it."""
    for source in tables.all_tables:
        table = source.table
        filtered_columns = get_referenced_columns(table, tables.config.filters)
        for column in find_split_columns(table, source.measured_columns):
            if column == table.file_column:
                continue
            tokens = set(map(normalize_token, table.get_distinct_values(column)))
            if tokens <= {*SPLIT_CODES, *MISSING_TOKENS}:  # Otherwise it may be folds or sites.
                splits = _decode_aligned(source, column, SPLIT_CODES)
                yield table.column_names[column], splits, column in filtered_columns


def find_validation_rows(tables: AlignedTables) -> Array:
    """Return a mask of the aligned rows that a split column calls validation rows."""
    masks = [splits == VALIDATION for _, splits, _ in iterate_split_columns(tables)]
    return np.any([np.zeros_like(tables.filter_mask), *masks], axis=0)


def _find_marked_training_rows(tables: AlignedTables) -> Array:
    """Return a mask of the rows with trained_on=yes, unless --where references that column."""
    mask = np.zeros(len(tables.filter_mask), bool)
    for source in tables.model_tables:
        columns = get_referenced_columns(source.table, [TRAINED_ON_COLUMN])
        for column in columns - get_referenced_columns(source.table, tables.config.filters):
            mask |= _decode_aligned(source, column, BOOLEAN_CODES) == 1
    return mask


def find_excluded_rows(
    tables: AlignedTables, is_predicted: Array, person_ids: Array, is_validation: Array | None
) -> dict[str, Array]:
    """Return disjoint masks of the rows that pass the filters but are excluded, by reason.

    `is_validation` marks the rows on which a threshold is selected, if one is.

    Raises:
        ValueError: Every predicted row is a training row or a validation row.
    """
    is_predicted = is_predicted & tables.filter_mask
    in_other_split = np.zeros(len(is_predicted), bool)
    for run, source in zip(tables.runs, tables.model_tables, strict=True):
        if run is not None:  # A run's file contains its entire split.
            in_other_split |= source.aligned_indices < 0
    split_columns = list(iterate_split_columns(tables))
    for _, splits, _ in split_columns:
        in_other_split |= (splits >= 0) & ~np.isin(splits, np.unique(splits[is_predicted]))

    training_masks = {(TRAINED_ON_COLUMN, "yes"): _find_marked_training_rows(tables)}
    if not any(is_filtered for _, _, is_filtered in split_columns):
        training_masks |= {(name, "train"): splits == TRAIN for name, splits, _ in split_columns}
    masks = {} if is_validation is None else {THRESHOLD_SELECTION: is_validation}
    masks[OTHER_SPLIT] = in_other_split
    masks |= {f"{name}={value}": mask for (name, value), mask in training_masks.items()}
    is_training = np.any(list(training_masks.values()), axis=0)
    masks[TRAINING_PERSON] = np.isin(person_ids, person_ids[is_training])

    remaining = tables.filter_mask.copy()
    excluded = {}
    for reason, mask in masks.items():
        if (mask & remaining).any():
            excluded[reason] = mask & remaining
            remaining &= ~mask
    if is_predicted.any() and not (is_predicted & remaining).any():
        if THRESHOLD_SELECTION in excluded:
            raise ValueError(
                "No rows to evaluate: the validation rows select the --threshold, and there is no "
                "other held-out prediction. Pass test predictions too."
            )
        name, value = max(training_masks, key=lambda key: training_masks[key].sum())
        if not is_training[is_predicted].any():
            raise ValueError(
                f"No rows to evaluate: every predicted person also has a row with {name}={value}. "
                f"Pass predictions for other people, or select the rows with --where {name}=VALUE."
            )
        raise ValueError(
            f"No rows to evaluate: all {is_predicted.sum():,} predictions are of training data, by "
            f"column {name}. Pass held-out predictions, or --where {name}={value}."
        )
    return excluded
