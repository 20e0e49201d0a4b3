"""Detects the columns that are derived from a model's score, and would only restate its errors.

A column is a model output if it reproduces the predictions exactly, or if it is a function of a
column that does. A correlation with the errors or with the class, however useful, is not enough.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..audit.scores import ROUNDING_TOLERANCE, is_probability_distribution
from ..tabular.values import normalize_name
from ..torchless import Array
from .finding import SliceInputs

MIN_DEPENDENCE = 0.85  # Chatterjee's xi. Two Gaussians reach it at a correlation of about 0.99.
MAX_XI_ROWS = 10_000  # Chatterjee's xi is computed on a sample of this size.
MAX_UNEXPLAINED_VARIANCE = 1e-3  # In a rounded sum of probabilities.
MAX_CHANCE = 1e-6  # That rows have one prediction although only their classes affect it.
RANGE_TOLERANCE = 0.08  # As a fraction of the range of a confidence or an entropy.
# With no score beside it, the content of such a column may equal that of a genuine measurement.
UNCERTAINTY_PATTERN = r"(pred[a-z]*|model)?(conf(idence)?|entropy|uncertainty|margin|logit|loss)"


class ColumnValues(NamedTuple):
    """A column's numbers, or else its category codes, with NaN for a missing value."""

    name: str
    values: Array
    is_continuous: bool
    is_in_model_table: bool


def find_model_outputs(
    columns: Sequence[ColumnValues], inputs: SliceInputs, scores: Array | None
) -> set[int]:
    """Return the indices of the `columns` that are derived from the model's score.

    Args:
        columns: The unused columns, in the order of their tables.
        inputs: The classes and the predictions.
        scores: The model's scores, (rows,) or (rows, classes), if any were read.
    """
    outputs = {i for i, column in enumerate(columns) if _is_model_output(column, inputs)}
    references = [columns[i].values for i in outputs if columns[i].is_continuous]
    if scores is not None:
        references += _list_score_summaries(scores, inputs.y_true, columns)
    for window, is_distribution in _list_windows(columns, len(inputs.classes)):
        matrix = np.column_stack([columns[i].values for i in window])
        is_tied = (matrix == matrix.max(axis=1, keepdims=True)).sum(axis=1) != 1
        argmax = np.where(is_tied, np.nan, matrix.argmax(axis=1))
        has_output = is_distribution and not outputs.isdisjoint(window)
        if has_output or _separates_labels(argmax, inputs.y_pred, inputs, is_nominal=True):
            outputs.update(window)
            references += _list_score_summaries(matrix, inputs.y_true, columns)
    return outputs | _find_functions(columns, references, inputs.y_true)


def _list_windows(columns: Sequence[ColumnValues], class_count: int) -> list[tuple[range, bool]]:
    """Return the adjacent columns that may have one score a class, and whether they sum to 1."""
    windows = []
    means = np.array([np.nanmean(c.values) if c.is_continuous else np.nan for c in columns])
    for start in range(len(columns)):
        totals = means[start:].cumsum()  # NaN from the first column that is not continuous.
        if np.isfinite(totals).sum() >= class_count:
            windows.append((range(start, start + class_count), False))
        # The model may have more classes than the task.
        stops = start + 2 + np.flatnonzero(np.abs(totals[1:] - 1) < ROUNDING_TOLERANCE)
        for stop in stops.tolist():
            if is_probability_distribution([column.values for column in columns[start:stop]]):
                windows.append((range(start, stop), True))
    return windows


def _is_model_output(column: ColumnValues, inputs: SliceInputs) -> bool:
    """Return whether `column` alone gives the predictions or errors, or has a score's range."""
    is_nominal = not column.is_continuous
    if _separates_labels(column.values, inputs.y_pred, inputs, is_nominal):
        return True
    if column.is_continuous and _is_class_probability(column.values, inputs):
        return True
    if not column.is_in_model_table:
        return False
    if _separates_labels(column.values, inputs.y_pred != inputs.y_true, inputs, is_nominal):
        return True
    return column.is_continuous and _is_uncertainty(column, len(inputs.classes))


def _separates_labels(values: Array, labels: Array, inputs: SliceInputs, is_nominal: bool) -> bool:
    """Return whether thresholds on `values` give `labels`, apart from ties at the thresholds."""
    is_known = np.isfinite(values)
    is_error = (inputs.y_pred != inputs.y_true)[is_known]
    values = values[is_known]
    distinct_labels, labels = np.unique(labels[is_known], return_inverse=True)
    if is_nominal:  # Order the categories by their mean label.
        _, codes = np.unique(values, return_inverse=True)
        mean_labels = np.bincount(codes, labels) / np.bincount(codes)
        values = mean_labels.argsort().argsort()[codes]
    lows = np.full(len(distinct_labels), np.inf)
    highs = -lows
    np.minimum.at(lows, labels, values)
    np.maximum.at(highs, labels, values)
    order = np.lexsort((highs, lows))
    gaps = lows[order][1:] - highs[order][:-1]
    is_decided = ~np.isin(values, lows[order][1:][gaps == 0])
    # A column that is merely nested in the class gives only predictions that are correct.
    has_evidence = is_error[is_decided].any() and np.ptp(labels[is_decided]) > 0
    return bool(has_evidence and (gaps >= 0).all())


def _is_class_probability(values: Array, inputs: SliceInputs) -> bool:
    """Return whether `values` are from 0 to 1, and imply one prediction wherever above 0.5."""
    predictions = np.unique(inputs.y_pred[values > 0.5])
    if len(predictions) != 1 or ((values < 0) | (values > 1)).any():
        return False
    is_predicted = inputs.y_pred == predictions[0]
    rates = np.bincount(inputs.y_true, is_predicted) / np.bincount(inputs.y_true).clip(min=1)
    y_true = inputs.y_true[values > 0.5]
    return bool((y_true != predictions[0]).any() and rates[y_true].prod() < MAX_CHANCE)


def _is_uncertainty(column: ColumnValues, class_count: int) -> bool:
    """Return whether `column` ends at the confidence or the entropy of a tie between classes."""
    known = column.values[np.isfinite(column.values)]
    as_confidence = (1 - known) / (1 - 1 / class_count)
    as_entropy = known / np.log(class_count)
    for uncertainty in (as_confidence, as_entropy):  # From 0 if certain to 1 at a tie.
        if uncertainty.min() >= 0 and 1 - RANGE_TOLERANCE < uncertainty.max() < 1.005:
            return True
    return re.fullmatch(UNCERTAINTY_PATTERN, normalize_name(column.name)) is not None


def _list_score_summaries(
    scores: Array, y_true: Array, columns: Sequence[ColumnValues]
) -> list[Array]:
    """Return the scores, their entropy, confidence and margin, and the `columns` that sum them."""
    if scores.ndim == 1 or not np.isfinite(scores).all():
        return list(scores.reshape(len(scores), -1).T)
    matrices = [scores]
    if (scores < 0).any():  # Logits, which a softmax makes probabilities.
        matrices.append(np.exp(scores - np.logaddexp.reduce(scores, axis=1, keepdims=True)))
    probabilities = matrices[-1]
    summaries = [(probabilities * np.log(probabilities.clip(min=1e-12))).sum(axis=1)]
    class_totals = np.zeros((y_true.max() + 1, scores.shape[1]))
    np.add.at(class_totals, y_true, probabilities - probabilities.mean(axis=0))
    true_columns = class_totals.argmax(axis=1)[y_true]
    summaries.append(probabilities[np.arange(len(scores)), true_columns])  # It gives the loss.
    summaries.append(scores.argsort(axis=1)[:, -2])  # The second most probable class.
    for matrix in matrices:
        second_largest, largest = np.sort(matrix, axis=1)[:, -2:].T
        summaries += [*matrix.T, largest, largest - second_largest]
    basis, _ = np.linalg.qr(probabilities)
    for values in (column.values for column in columns if column.is_continuous):
        residuals = values - basis @ (basis.T @ values)
        if residuals.var() < MAX_UNEXPLAINED_VARIANCE * values.var():
            summaries.append(values)
    return summaries


def _find_functions(
    columns: Sequence[ColumnValues], references: Sequence[Array], y_true: Array
) -> set[int]:
    """Return the `columns` that are a function of a reference, by Chatterjee's xi coefficient.

    It compares the rank differences between rows that are adjacent in the reference with those
    between random rows. Rows are compared within a class, since the class explains no slice.
    """
    rows = np.random.default_rng(0).permutation(len(y_true))[:MAX_XI_ROWS]  # It breaks ties.
    orders = [rows, *(rows[np.argsort(values[rows], stable=True)] for values in references)]
    class_orders = [order[np.argsort(y_true[order], stable=True)] for order in orders]
    indices = set()
    for index, column in enumerate(columns):
        ranks = np.searchsorted(np.sort(column.values), column.values).astype(float)
        ranks[np.isnan(column.values)] = np.nan
        is_function = _compute_xi(ranks, class_orders, y_true) > MIN_DEPENDENCE
        if not column.is_continuous:  # A group on which the model fails is no band of its score.
            is_function &= _compute_xi(ranks, orders, 0 * y_true) > MIN_DEPENDENCE
        if is_function.any():
            indices.add(index)
    return indices


def _compute_xi(ranks: Array, orders: Sequence[Array], strata: Array) -> Array:
    """Return xi within `strata` for each of `orders` after the first, which is random."""
    totals = []
    for order in orders:
        known = order[~np.isnan(ranks[order])]
        totals.append(np.abs(np.diff(ranks[known])) @ (np.diff(strata[known]) == 0))
    return (totals[0] - np.array(totals[1:])) / max(totals[0], 1)
