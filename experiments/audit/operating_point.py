"""`tadet.select_threshold`, and the checks that keep its rows apart from the evaluated ones.

>>> select_threshold([0, 0, 1, 0, 1, 1], [0.1, 0.2, 0.3, 0.4, 0.5, 0.6], sensitivity=0.6)
0.4
"""

from collections.abc import Set
from typing import Any, NamedTuple

import numpy as np

from .. import stats
from ..tabular import array_likes
from ..tabular.encoding import ClassEncoder, get_observed_values
from ..torchless import Array
from ..verdicts.constraints import validate_fraction

TOLERANCE = 1e-9  # For rounding errors in a sum of weights.
MAX_COINCIDENCES = 10  # Scores that two samples may share by chance, if neither has any ties.
MAX_OUT_OF_RANGE = 0.2  # With more scores outside [0, 1], a sample is not on the other's scale.


class ThresholdRule(NamedTuple):
    """How to select a threshold: "sensitivity" or "specificity" with its `target`, or "youden"."""

    name: str
    target: float | None = None


class Threshold(float):
    """A threshold that remembers its validation data, so that an audit can reject those data."""

    selection: dict[str, Any]  # The rule, and the validation rows' counts and rates.
    scores: Array  # Of the validation rows, sorted.
    people: Set[Any] = frozenset()

    def check_held_out(self, score: Array, people: Set[Any]) -> None:
        """Raise ValueError unless `score` and `people` are new, and on the validation scale."""
        if shared_people := self.people & people:
            raise ValueError(
                f"{len(shared_people):,} people or files are in both the validation rows and the "
                "evaluated rows, so the metrics would be optimistic. Split the data by person."
            )
        score = np.sort(score[~np.isnan(score)])
        distinct, selected = np.unique(score), np.unique(self.scores)
        # Two independent samples share about as many values as they repeat within themselves.
        tie_count = len(score) - len(distinct) + len(self.scores) - len(selected)
        shared_count = len(np.intersect1d(distinct, selected, assume_unique=True))
        if np.array_equal(score, self.scores) or shared_count > 2 * tie_count + MAX_COINCIDENCES:
            raise ValueError(
                f"The threshold was selected on the evaluated rows: {shared_count:,} distinct "
                "scores are in both. Select it on separate validation rows."
            )
        fractions = [np.mean((values < 0) | (values > 1)) for values in (score, self.scores)]
        if min(fractions) == 0 and max(fractions) > MAX_OUT_OF_RANGE:
            raise ValueError(
                f"The validation scores range from {selected[0]:g} to {selected[-1]:g}, but the "
                f"evaluated ones from {score[0]:g} to {score[-1]:g}. Use logits for both, or "
                "probabilities for both."
            )


def fit_threshold(
    rule: ThresholdRule, y: Array, score: Array, weights: Array | None = None
) -> Threshold:
    """Apply `rule` to the rows that have a class `y`, a `score` and a weight other than 0."""
    weights = np.ones(len(y)) if weights is None else weights
    is_used = (y >= 0) & ~np.isnan(score) & (weights != 0)
    y, score, weights = y[is_used], score[is_used], weights[is_used]
    positive_count = int(y.sum())
    if not 0 < positive_count < len(y):
        counts = f"{positive_count:,} of the {len(y):,} validation rows are positive"
        raise ValueError(f"Selecting a threshold requires both classes, but {counts}.")

    # Each distinct score is a candidate, so tied rows stay on one side of the threshold.
    candidates, ranks = np.unique(score, return_inverse=True)
    negatives, positives = (np.bincount(ranks, weights * (y == k)).cumsum() for k in (0, 1))
    # The largest score is omitted, as no row exceeds it.
    specificity = negatives[:-1] / negatives[-1]
    sensitivity = 1 - positives[:-1] / positives[-1]
    youden = sensitivity + specificity - 1
    rates = {"sensitivity": sensitivity, "specificity": specificity, "youden": youden}[rule.name]
    target = rule.target or max(rates.max(initial=0), 2 * TOLERANCE)
    indices = np.flatnonzero(rates >= target - TOLERANCE)
    if not indices.size:
        goal = f"{rule.name} {rule.target:.1%}" if rule.target else "a positive Youden index"
        raise ValueError(
            f"No threshold that predicts both classes reaches {goal} on the validation rows. The "
            f"best is {rates.max(initial=0):.1%}. Higher scores must indicate the positive class."
        )
    index = indices[0] if rule.name == "specificity" else indices[-1]
    threshold = Threshold(candidates[index])
    threshold.scores = np.sort(score)
    threshold.selection = {
        "rule": rule.name,
        "target": rule.target,
        "rows": len(y),
        "positives": positive_count,
        "sensitivity": float(sensitivity[index]),
        "specificity": float(specificity[index]),
    }
    return threshold


def read_number_column(argument: str, column: Any, length: int) -> Array:
    """Return the array-like `column` as floats. It must have the `length` of y_true."""
    _, values = array_likes.to_single_column(argument, column, argument)
    array_likes.check_length(argument, values, "y_true", length)
    return array_likes.to_float_array(argument, values)


def list_people(person: Any) -> Set[Any]:
    """Return the distinct known values of the array-like `person`, which may be None."""
    values = [] if person is None else array_likes.to_single_column("person", person, "person")[1]
    return frozenset(get_observed_values(values))


def select_threshold(
    y_true: Any,
    score: Any,
    *,
    sensitivity: float | None = None,
    specificity: float | None = None,
    youden: bool = False,
    pos_label: Any = None,
    sample_weight: Any = None,
    person: Any = None,
) -> float:
    """Select a decision threshold on validation rows, for `audit(threshold=...)` on test rows.

    A row is predicted positive if its score exceeds the threshold, which is one of the validation
    scores. Pass exactly one of `sensitivity`, `specificity` and `youden`.

    Args:
        y_true: The true class of each validation row.
        score: Each row's score for the positive class, on the same scale as the test scores.
        sensitivity: Select the highest threshold with at least this sensitivity, as a fraction.
        specificity: Select the lowest threshold with at least this specificity, as a fraction.
        youden: Select the threshold that maximizes sensitivity plus specificity.
        pos_label: The positive class, or a list of classes that count as positive.
        sample_weight: Each row's sampling weight.
        person: The person of each row, so that `audit` can reject test rows of the same people.

    Returns:
        The threshold. It keeps the validation scores and people, so that `audit` can reject them.
        To store only the number, convert it with `float`.

    Raises:
        ValueError: An argument is invalid, or no threshold reaches the target.
    """
    targets = {"sensitivity": sensitivity, "specificity": specificity}
    rules = [ThresholdRule(name, value) for name, value in targets.items() if value is not None]
    if len(rules) + bool(youden) != 1:
        raise ValueError("Pass exactly one of sensitivity, specificity and youden=True.")
    for name, value in rules:
        validate_fraction(name, value)
        if value == 0:
            raise ValueError(f"{name}=0 is reached by every threshold. Pass a positive fraction.")
    columns = {"y_true": y_true, "score": score, "sample_weight": sample_weight, "person": person}
    array_likes.check_same_index(columns)
    target = ClassEncoder(
        *array_likes.to_single_column("y_true", y_true, "class"), pos_label
    ).column
    if target.positive_index is None:
        raise ValueError("A threshold requires one positive class. Specify it with pos_label.")
    scores = read_number_column("score", score, len(target.codes))
    weights = None
    if sample_weight is not None:
        weights = read_number_column("sample_weight", sample_weight, len(scores))
        weights = stats.normalize_weights("sample_weight", weights, target.codes >= 0)
    rule = rules[0] if rules else ThresholdRule("youden")
    threshold = fit_threshold(rule, target.codes, scores, weights)
    threshold.people = list_people(person)
    return threshold
