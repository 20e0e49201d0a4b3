"""`tadet.slices`: slice discovery on Python arrays."""

import warnings
from typing import Any

import numpy as np

from ..tables.duplicates import find_duplicate_rows
from ..tabular.array_likes import check_same_index, to_single_column
from ..tabular.column_roles import encode_person_values
from ..tabular.encoding import ClassEncoder
from ..tabular.grouping import merge_groupings
from ..torchless import Array
from .finding import Slice, SliceInputs, find_slices


def slices(y_true: Any, y_pred: Any, features: Any, person: Any = None) -> list[Slice]:
    """Find sets of similar rows that the model gets wrong more often than the rest of their class.

    An empty list does not show that the model is fair. A class with fewer than 50 people is
    skipped, with a warning.

    Args:
        y_true: The class of each row.
        y_pred: The predicted class of each row.
        features: An embedding of each row, (rows, width).
        person: The person of each row. Required whenever a person has several rows.

    Returns:
        The slices that a holdout half of the people confirms, the largest recall gap first.

    Raises:
        ValueError: If the arguments have different rows, a feature is not a finite number, or
            every class is too small.
    """
    check_same_index(dict(y_true=y_true, y_pred=y_pred, features=features, person=person))
    name, values = to_single_column("y_true", y_true, "class")
    encoder = ClassEncoder(name, values)
    predicted_codes = encoder.encode_predictions("y_pred", y_pred)
    matrix = _validate_features(features, len(values))
    person_ids = find_duplicate_rows(matrix)
    if person is not None:
        explicit_ids = encode_person_values(person, "y_true", len(values)).codes
        person_ids = merge_groupings(person_ids, explicit_ids)
    label_by_code = {encoder.code_by_value[value]: value for value in encoder.observed_values}
    inputs = SliceInputs(
        y_true=encoder.column.codes,
        y_pred=predicted_codes,
        person_ids=person_ids,
        get_features=matrix.__getitem__,
        classes=[label_by_code.get(code) for code in range(len(encoder.column.categories))],
    )
    result = find_slices(inputs)
    if result.skipped_classes:
        message = f"These classes are too small to search: {result.skipped_classes}"
        warnings.warn(message, stacklevel=2)
    return result.slices


def _validate_features(features: Any, row_count: int) -> Array:
    """Return the array-like or tensor `features` as finite floats, (row_count, width)."""
    if hasattr(features, "detach"):
        features = features.detach().cpu().double()
    array = np.asarray(features)
    if array.dtype.kind in "SU":
        raise ValueError(f"features must be numbers, but has dtype {array.dtype}.")
    if array.ndim not in (1, 2) or len(array) != row_count or not array.size:
        raise ValueError(
            f"features must have the shape ({row_count}, width), with one row for each value of "
            f"y_true, but has the shape {array.shape}."
        )
    matrix = array.reshape(row_count, -1)
    matrix = matrix.astype(np.float32 if np.can_cast(matrix.dtype, np.float32) else np.float64)
    if not np.isfinite(matrix).all():
        raise ValueError("features must be finite, but contains NaN or an infinity.")
    return matrix
