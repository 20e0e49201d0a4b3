"""Read a model's predictions and scores from the columns that flags or default names select."""

import re
from collections.abc import Collection
from dataclasses import replace

import numpy as np
import polars as pl

from ..console import format_truncated_list
from ..tabular.expressions import get_referenced_columns
from ..tabular.table import Table
from ..tabular.values import NUMBER_PATTERN
from ..torchless import Array
from .operating_point import ThresholdRule
from .prediction_decoding import PredictionDecoder, parse_class_names
from .scores import (
    ModelOutputs,
    Scores,
    are_hard_decisions,
    are_ranks,
    combine_class_scores,
    infer_scale,
    is_probability_distribution,
)
from .sources import PredictionColumns, find_default_column

FRACTION_PATTERN = r"[+-]?(\d*[.,]\d*[1-9]\d*(e.*)?|\de-\d+)"
PREFIX_PATTERN = re.compile(r"(?i)(prob[a-z]*|p|scores?|logits?|pred[a-z]*|conf[a-z]*)[_ .:-]")


# ---- One column per class ----
def _find_prefixed_columns(table: Table, prefix: str) -> dict[str, int]:
    """Return the columns whose names start with `prefix`, by the rest of the name."""
    names = enumerate(table.column_names)
    return {name[len(prefix) :]: i for i, name in names if name.casefold().startswith(prefix)}


def _has_value_like(table: Table, column: int, pattern: str) -> bool:
    """Return whether one of the first 1,000 values of `column` matches `pattern`."""
    return any(re.fullmatch(pattern, text.lower()) for text in table.get_series(column).head(1000))


def _select_class_columns(
    table: Table, columns: dict[str, int], decoder: PredictionDecoder
) -> dict[str, int]:
    """Return the `columns` that contain the scores of all the model's classes, or none.

    A column that is not named for a target class may be a class that no row has, or a maximum or
    a total. Whether the probabilities sum to 1 distinguishes these.
    """
    value_by_name = parse_class_names(columns)
    by_name = decoder.match_class_names(value_by_name)
    by_value = decoder.match_column_values(value_by_name)
    matched = {
        name: column
        for name, column in columns.items()
        if max(by_name[name], by_value[name]) >= 0
        and _has_value_like(table, column, NUMBER_PATTERN)
    }
    if not matched:
        return {}
    extended = {
        name: column
        for name, column in columns.items()
        if name in matched or _has_value_like(table, column, FRACTION_PATTERN)
    }
    for candidate in (matched, extended):
        if len(candidate) > 1 and decoder.match_model_classes(candidate):
            scores = [table.parse_numbers(column) for column in candidate.values()]
            if matched == extended or is_probability_distribution(scores):
                return candidate
    return {}


def _has_run_layout(table: Table) -> bool:
    """Return whether `table` starts with the columns of a run's predictions."""
    return table.column_names[:3] == ["file", "y", "a"]


def _are_rank_columns(table: Table, columns: dict[str, int]) -> bool:
    """Return whether the numbered `columns` of scores are sorted within every row."""
    numbered = [columns[name] for name in sorted(filter(str.isdecimal, columns), key=int)]
    if len(numbered) < 2 or not _has_value_like(table, numbered[0], FRACTION_PATTERN):
        return False
    samples = (table.take(np.arange(min(len(table), 1000))), table)  # The first is usually enough.
    return all(are_ranks([sample.parse_numbers(i) for i in numbered]) for sample in samples)


def find_class_columns(
    table: Table,
    decoder: PredictionDecoder,
    reserved_columns: Collection[int],
    has_score_flag: bool,
) -> tuple[str, dict[str, int]]:
    """Return a name prefix, which may be empty, and the score column of each model class."""
    matches = map(PREFIX_PATTERN.match, table.column_names)
    prefixes = {match[0].casefold() for match in matches if match}
    if not decoder.is_categorical and "score_0" in table.column_names:
        prefixes.remove("score_")  # With grade=2, score_2 may be named for a value or an index.
    columns_by_prefix = {}
    for prefix in [*sorted(prefixes, key=lambda prefix: (prefix != "probability_", prefix)), ""]:
        prefixed = _find_prefixed_columns(table, prefix)
        unused = {name: i for name, i in prefixed.items() if i not in reserved_columns}
        columns_by_prefix[prefix] = unused
        # Beside ranked scores, columns such as pred_0 are not classes either.
        if prefix and not _has_run_layout(table) and _are_rank_columns(table, unused):
            if has_score_flag:
                return "", {}
            raise table.make_error(
                f"the columns {prefix}* are sorted within every row, so they are ranks, not "
                "classes. Pass --prediction COLUMN, or --score COLUMN with --threshold."
            )
    for prefix, unused in columns_by_prefix.items():
        if class_columns := _select_class_columns(table, unused, decoder):
            return prefix, class_columns
    return "", {}


def _predict_by_argmax(
    table: Table, decoder: PredictionDecoder, class_scores: dict[str, Array]
) -> Array:
    """Return the class with the highest of the `class_scores` in each row."""
    names = list(class_scores)
    listed_names = format_truncated_list(names)
    model_classes = set(parse_class_names(names).values())
    if any(len(model_classes & label_set) > 1 for label_set in decoder.label_sets):
        message = f"a row can have several of {listed_names}, so the argmax is not a prediction"
        raise table.make_error(f"{message}. Pass one finding's --score COLUMN, with --threshold.")
    score = np.stack(list(class_scores.values()), axis=1)  # (rows, model classes)
    are_logits = infer_scale(score) == "unknown" and (score % 1 > 0).any()
    are_exclusive = decoder.is_categorical and not any(map(str.isdecimal, names))
    if not (are_logits or are_exclusive or is_probability_distribution(list(score.T))):
        message = f"the scores of {listed_names} do not sum to 1, so the argmax is not a prediction"
        raise table.make_error(f"{message}. Pass --prediction, or --score COLUMN with --threshold.")
    best_indices = np.where(np.isnan(score).any(axis=1), len(names), score.argmax(axis=1))
    best_names = pl.Series([*names, ""]).str.strip_chars().gather(best_indices)
    predicted = Table.from_series(table.source, ["argmax"], [best_names], table.line_numbers)
    predicted = replace(predicted, warnings=table.warnings, missing_values=table.missing_values)
    return decoder.decode_column(predicted, 0, names)


# ---- Scores ----
def _is_named_for_positive_class(name: str, decoder: PredictionDecoder) -> bool:
    """Return whether `name` is like probability_yes or risk_mel, as `tadet predict` writes."""
    prefix, _, class_name = name.casefold().partition("_")
    is_selected = decoder.code_by_value.get(parse_class_names([class_name])[class_name]) == 1
    is_positive = is_selected or class_name in ("yes", decoder.target.categories[1])
    return prefix in ("probability", "risk") and is_positive


def _read_scores(
    table: Table,
    decoder: PredictionDecoder,
    columns: PredictionColumns,
    prefix: str,
    class_columns: dict[str, int],
) -> Scores | None:
    """Return the scores in one score column, or else in the `class_columns` under `prefix`."""
    name = columns.score or (None if prefix else find_default_column(table, "score"))
    if name and decoder.has_positive_class:
        is_trusted = _is_named_for_positive_class(name, decoder)
        return Scores(table.parse_numbers(name), name, is_trusted=is_trusted)
    risk_columns = _find_prefixed_columns(table, "risk_")
    if risk_columns and risk_columns.keys() == class_columns.keys() and columns.threshold is None:
        # The risks of `tadet predict` are calibrated, and its probabilities are not.
        prefix, class_columns = "risk_", risk_columns
    codes = decoder.match_model_classes(class_columns)
    if codes is None:
        return None
    class_scores = {name: table.parse_numbers(i) for name, i in class_columns.items()}
    values = combine_class_scores(class_scores, codes, len(decoder.target.categories))
    if values is None:
        return None
    origin = f"{prefix}*" if prefix else ", ".join(class_columns)
    is_trusted = not all(map(str.isdecimal, class_columns))  # score_0 may be of any class.
    return Scores(values, origin, is_trusted=is_trusted)


def read_model_outputs(
    table: Table,
    decoder: PredictionDecoder,
    columns: PredictionColumns,
    target_columns: set[int],
    weight: str | None,
) -> ModelOutputs:
    """Return the prediction and the scores in each row of a model's `table`.

    Args:
        table: The model's table.
        decoder: The decoder for the target.
        columns: The columns that flags select.
        target_columns: The columns of `table` that contain the true classes.
        weight: The column of sampling weights, which is never a score.

    Raises:
        ValueError: No column gives a prediction, or a requested column is invalid.
    """
    if columns.requires_scores and not decoder.has_positive_class:
        hint = f"Specify it as in --task {decoder.target.name}=VALUE."
        raise ValueError(f"--score and --threshold require a task with one positive class. {hint}")
    if get_referenced_columns(table, [columns.prediction, columns.score]) & target_columns:
        hint = "Specify the labels with --task, or their table with --data."
        raise table.make_error(f"the model outputs and the labels are the same column. {hint}")
    expression = None
    if columns.threshold is None:
        expression = columns.prediction or find_default_column(table, "prediction")
    output_columns = get_referenced_columns(table, [expression, columns.score or "score", weight])
    reserved = target_columns | output_columns
    class_columns: dict[str, int] = {}
    scores, score_error = None, ""
    try:
        prefix, class_columns = find_class_columns(table, decoder, reserved, bool(columns.score))
        scores = _read_scores(table, decoder, columns, prefix, class_columns)
    except ValueError as error:
        if columns.requires_scores or not expression:
            raise
        score_error = str(error)

    if columns.threshold is not None and scores is not None:
        # A rule's threshold is selected later. Until then, every prediction is negative.
        threshold = np.inf if isinstance(columns.threshold, ThresholdRule) else columns.threshold
        return ModelOutputs.from_threshold(scores, threshold)
    if expression:
        prediction = decoder.decode_expression(table, expression, list(class_columns))
        return ModelOutputs(prediction, scores, score_error)
    if class_columns and not columns.requires_scores:
        class_scores = {name: table.parse_numbers(i) for name, i in class_columns.items()}
        # In the table of the labels, 0/1 columns may be a one-hot encoding of those labels.
        if not (target_columns and are_hard_decisions(np.array(list(class_scores.values())))):
            return ModelOutputs(_predict_by_argmax(table, decoder, class_scores), scores)
    raise table.make_error(
        "there is no prediction column. Pass --prediction COLUMN, or --score COLUMN with "
        "--threshold (0 for logits, 0.5 for probabilities)."
    )


def assign_score_scale(outputs: ModelOutputs, table: Table) -> ModelOutputs:
    """Mark scores in a run's column layout as logits, and others in [0, 1] as probabilities."""
    if outputs.scores is None:
        return outputs
    score = outputs.scores.values
    scale = infer_scale(score)
    if _has_run_layout(table):
        is_cut_at_zero = score.ndim == 1 and np.array_equal(outputs.prediction, score > 0)
        if is_cut_at_zero or scale == "unknown":
            scale = "logit"
    return replace(outputs, scores=replace(outputs.scores, scale=scale))
