"""Converts the Python values of `FairClassifier.fit` and `refit_head` to the engine's labels."""

from typing import Any

import numpy as np
import torch

from tadet import metrics

from ..tables.duplicates import find_duplicate_rows
from ..tabular.array_likes import check_length, to_named_columns
from ..tabular.column_roles import encode_person_values
from ..tabular.encoding import EncodedColumn, encode_values
from ..tabular.grouping import merge_groupings
from ..torchless import Array
from ..verdicts import Budget
from .labels import LabelTensors

CLASSES_WITH_DEFAULT_POSITIVE = ([0, 1], [-1, 1], ["no", "yes"])  # The second is positive.


def order_classes(classes: list[Any], pos_label: Any, budget: Budget) -> Array:
    """Return the engine's index of each of `classes`, in which the positive class is 1.

    The permutation is the identity or a swap of two, and so is its own inverse.

    Raises:
        ValueError: If `pos_label` is invalid, or is absent although `budget` needs it.
    """
    if len(classes) < 2:
        raise ValueError(f"y has only one class, {classes[0]!r}, but at least two are needed.")
    if pos_label is not None:
        if len(classes) != 2 or pos_label not in classes:
            raise ValueError(
                f"pos_label={pos_label!r} must be one of exactly two classes, "
                f"but y has the classes {classes}."
            )
        return np.array([int(label == pos_label) for label in classes])
    if budget.needs_positive_class and classes not in CLASSES_WITH_DEFAULT_POSITIVE:
        raise ValueError(
            f"A limit on a rate needs a positive class, but y has the classes {classes}. "
            "With two classes, set pos_label. Otherwise name the class, as in recall:CLASS."
        )
    return np.arange(len(classes))


def encode_labels(
    target: EncodedColumn, sensitive_features: Any, person: Any, features: Array
) -> LabelTensors:
    """Return the labels of the rows of `features`, in which duplicate rows count as one person.

    Args:
        target: The classes.
        sensitive_features: One or more columns of groups.
        person: The person of each row, or None.
        features: The features, (rows, features).
    """
    attributes = []
    for name, values in to_named_columns("sensitive_features", sensitive_features, "group").items():
        check_length("sensitive_features", values, "X", len(features))
        attributes.append(encode_values(name, values))
    person_ids = np.arange(len(features))
    if person is not None:
        person_ids = encode_person_values(person, "X", len(features)).codes
    return LabelTensors(
        y=torch.tensor(target.codes),
        a=torch.tensor(np.stack([attribute.codes for attribute in attributes])),
        person_ids=merge_groupings(person_ids, find_duplicate_rows(features)),
        names=tuple(
            metrics.Names(target.name, attribute.name, target.categories, attribute.categories)
            for attribute in attributes
        ),
    )
