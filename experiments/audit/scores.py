"""A model's outputs, and the checks that keep other numbers from being used as class scores."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from ..reports.audit_report import ScoreDefect
from ..stats import ScoreScale
from ..tabular.values import MISSING
from ..torchless import Array

NO_CLASS = -2  # The code of a predicted value that is neither missing nor a class.
ROUNDING_TOLERANCE = 0.006  # For each probability, which may be written with two decimals.


@dataclass(frozen=True)
class Scores:
    """A model's scores.

    Attributes:
        values: Shape (rows,) for two classes, and (rows, classes) for more.
        origin: The columns or the argument from which they were read.
        scale: Whether they are logits, probabilities or unknown.
        is_trusted: Whether they are known to be class scores, as by their column names.
    """

    values: Array
    origin: str
    scale: ScoreScale = "unknown"
    is_trusted: bool = False


@dataclass(frozen=True)
class ModelOutputs:
    """A model's class index for each row (`MISSING` for none), and its scores if it has any.

    `score_error` is the error that reading the scores raised, if they were not requested.
    `threshold` is the one that gave the predictions, if any.
    """

    prediction: Array
    scores: Scores | None = None
    score_error: str = ""
    threshold: float | None = None

    @property
    def score(self) -> Array | None:
        """The values of `scores`, or None."""
        return None if self.scores is None else self.scores.values

    @classmethod
    def from_threshold(cls, scores: Scores, threshold: float) -> Self:
        """Predict the positive class where `scores` exceed `threshold`."""
        prediction = np.where(np.isnan(scores.values), MISSING, scores.values > threshold)
        return cls(prediction, replace(scores, is_trusted=True), threshold=threshold)

    def take(self, rows: Array) -> Self:
        """Return the outputs for `rows`."""
        scores = self.scores and replace(self.scores, values=self.scores.values[rows])
        return replace(self, prediction=self.prediction[rows], scores=scores)


def infer_scale(score: Array) -> ScoreScale:
    """Return "probability" if every score is from 0 to 1, and otherwise "unknown"."""
    return "unknown" if ((score < 0) | (score > 1)).any() else "probability"


def is_probability_distribution(columns: Sequence[Array]) -> bool:
    """Return whether `columns` are probabilities that sum to 1 in every row without NaN."""
    is_in_range = all(infer_scale(column) == "probability" for column in columns)
    sum_error = np.abs(np.sum(columns, axis=0) - 1)
    return is_in_range and not (sum_error > ROUNDING_TOLERANCE * len(columns)).any()


def are_ranks(columns: Sequence[Array]) -> bool:
    """Return whether `columns` are sorted within every row, as the scores of a top-k list are."""
    steps = np.diff(columns, axis=0)  # A comparison with NaN is False.
    return bool((steps > 0).any() != (steps < 0).any())


def combine_class_scores(
    columns: Mapping[str, Array], codes: Mapping[str, int], class_count: int
) -> Array | None:
    """Sum the score `columns` of a model's classes into the target classes given by `codes`.

    Returns:
        The scores as in `Scores.values`, or None for a binary target if the columns are not
        probabilities, since logits cannot be summed.
    """
    arrays = list(columns.values())
    if class_count == 2 and not is_probability_distribution(arrays):
        return None
    score = np.zeros((len(arrays[0]), class_count))
    for name, code in codes.items():
        if code != NO_CLASS:
            score[:, code] += columns[name]
    return np.minimum(score[:, 1], 1) if class_count == 2 else score


def are_hard_decisions(score: Array) -> bool:
    """Return whether `score` has at most two distinct values, and they are integers."""
    is_two_valued = ((score == score.min()) | (score == score.max())).all()
    return bool(is_two_valued and (score == np.round(score)).all())


def _is_separable(prediction: Array, score: Array) -> bool:
    """Return whether one threshold on `score` reproduces the binary `prediction`."""
    max_negative = score[prediction == 0].max(initial=-np.inf)
    return bool(max_negative <= score[prediction == 1].min(initial=np.inf))


def _reproduces_predictions(prediction: Array, score: Array, groupings: Sequence[Array]) -> bool:
    """Return whether the argmax, one threshold or one threshold per group gives `prediction`."""
    if score.ndim == 2:
        predicted_score = score[np.arange(len(score)), prediction]
        return bool((predicted_score == score.max(axis=1)).all())
    if not prediction.any():  # A confidence in the negative class would be at least 0.5.
        return bool(infer_scale(score) == "unknown" or score.min() < 0.5)
    if _is_separable(prediction, score):
        return True
    for groups in groupings:
        masks = [groups == group for group in range(groups.max() + 1)]
        has_mixed_group = any(0 < prediction[mask].sum() < mask.sum() for mask in masks)
        if has_mixed_group and all(_is_separable(prediction[mask], score[mask]) for mask in masks):
            return True
    return False


def find_score_defect(
    prediction: Array, scores: Scores, class_count: int, groupings: Sequence[Array]
) -> ScoreDefect | None:
    """Return why `scores` would give a wrong AUC on the rows with a `prediction`, or None."""
    is_predicted = prediction >= 0
    if not is_predicted.any():
        return None
    score = scores.values[is_predicted]
    if (2 if score.ndim == 1 else score.shape[1]) != class_count:
        return ScoreDefect.MISSING_CLASS
    if not np.isfinite(score).all():
        return ScoreDefect.NOT_FINITE
    if are_hard_decisions(score):
        return ScoreDefect.HARD_DECISIONS
    groupings = [groups[is_predicted] for groups in groupings]
    if scores.is_trusted or _reproduces_predictions(prediction[is_predicted], score, groupings):
        return None
    return ScoreDefect.INCONSISTENT
