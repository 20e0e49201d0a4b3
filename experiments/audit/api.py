"""`tadet.audit`, which takes Python columns.

>>> y_true = ["cat", "dog", "cat", "dog"]
>>> result = audit(y_true, ["cat", "dog", "cat", "cat"], sensitive_features=list("uuvv"))
>>> result.to_dict()["models"][0]["equalized_odds"]
0.5
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .. import stats
from ..reports.audit_report import AuditProvenance
from ..reports.context import ModelSource
from ..tabular import array_likes
from ..tabular.column_roles import PersonIds, encode_person_values
from ..tabular.encoding import (
    ClassEncoder,
    EncodedColumn,
    check_cell_count,
    encode_values,
    format_label,
)
from ..tabular.sample_table import SampleTable
from ..tabular.values import BINARY_CATEGORIES, MISSING
from ..torchless import Array
from ..verdicts import Budget
from .measuring import Audit, TaskData, run_audit
from .operating_point import Threshold, list_people, read_number_column
from .scores import NO_CLASS, ModelOutputs, Scores, are_ranks, combine_class_scores, infer_scale


def audit(
    y_true: Any,
    y_pred: Any = None,
    *,
    sensitive_features: Any,
    score: Any = None,
    threshold: float | Sequence[float] | Mapping[str, float] | None = None,
    person: Any = None,
    sample_weight: Any = None,
    reference: Any = None,
    before: Any = None,
    pos_label: Any = None,
    max_eo: float | None = None,
    min_recall: float | None = None,
    min_group_recall: float | None = None,
    min_ba: float | None = None,
    max_eo_rise: float | None = None,
    max_ba_drop: float | None = None,
    at_least: Mapping[str, float] | None = None,
    at_most: Mapping[str, float] | None = None,
    max_gap: Mapping[str, float] | None = None,
    strict: bool = False,
) -> Audit:
    """Evaluate the predictions `y_pred` by each column of `sensitive_features`.

    Columns are lists, arrays, tensors, or pandas or polars columns, and their rows pair by
    position. Budgets are fractions.

    Args:
        y_true: The true class of each row, or a column for each task of a multi-label model.
            Then `y_pred`, `score` and `before` have a column for each task too.
        y_pred: The predicted class of each row, or None to derive it from `score`.
        sensitive_features: One or more protected attributes, each evaluated separately.
        score: The score of the positive class, or a column for each class. Without `y_pred`
            and `threshold`, the class of the largest column is the prediction.
        threshold: Instead of `y_pred`, predict the positive class where `score` exceeds this.
            `select_threshold` returns one. Several tasks take a list or a dict, or one for all.
        person: The person of each row, if a person can have several rows.
        sample_weight: The sampling weight of each row, for a stratified or survey sample.
        reference: The group from which the other groups' differences are reported, or a dict of
            such groups by attribute.
        before: The predictions of an earlier model, for a paired comparison.
        pos_label: The positive class, or a list of classes that count as positive.
        max_eo: The maximum equalized odds gap.
        min_recall: The minimum recall of the positive class.
        min_group_recall: The minimum recall of the positive class in every group.
        min_ba: The minimum balanced accuracy.
        max_eo_rise: The maximum increase in the equalized odds gap from `before`.
        max_ba_drop: The maximum decrease in balanced accuracy from `before`.
        at_least: The minimum of any rate in every group, as in `{"specificity": 0.6}`.
        at_most: The maximum of an error rate in every group, as in `{"fpr": 0.2}`.
        max_gap: The maximum gap between groups in any rate, as in `{"selection": 0.05}`.
        strict: Whether a verdict of "cannot tell" fails.

    Returns:
        The `Audit`, which is falsy if a budget is not met.

    Raises:
        ValueError: An argument is invalid, or the columns differ in length or pandas index.
    """
    budget = Budget(
        max_eo=max_eo,
        min_recall=min_recall,
        min_group_recall=min_group_recall,
        min_ba=min_ba,
        max_eo_rise=max_eo_rise,
        max_ba_drop=max_ba_drop,
        strict=strict,
        at_least=at_least,
        at_most=at_most,
        max_gap=max_gap,
    )
    if before is None and (max_eo_rise is not None or max_ba_drop is not None):
        raise ValueError("max_eo_rise and max_ba_drop require before, an earlier model's y_pred.")
    required = {"y_true": y_true, "y_pred": y_pred, "sensitive_features": sensitive_features}
    optional = {"score": score, "person": person, "before": before, "sample_weight": sample_weight}
    array_likes.check_same_index(required | optional)

    true_columns = array_likes.to_named_columns("y_true", y_true, "class")
    row_count = len(next(iter(true_columns.values())))
    people = PersonIds("", np.arange(row_count))
    if person is not None:
        people = encode_person_values(person, "y_true", row_count)
    weights = None
    if sample_weight is not None:
        weights = read_number_column("sample_weight", sample_weight, row_count)
    attributes = _encode_attributes(sensitive_features, list(true_columns), row_count)
    arguments = ["y_pred"] if before is None else ["before", "y_pred"]
    provenance = AuditProvenance(
        data_name="the columns given to tadet.audit",
        sources=[ModelSource(argument, argument) for argument in arguments],
        weight_column="" if weights is None else "sample_weight",
    )
    outputs = {"y_pred": y_pred, "score": score, "threshold": threshold, "before": before}
    tasks = []
    for task, true_values in true_columns.items():
        array_likes.check_length(f"y_true[{task!r}]", true_values, "y_true", row_count)
        encoder = ClassEncoder(task, true_values, pos_label)
        if budget.needs_positive_class:
            _check_positive_class(encoder, "A constraint on a rate")
        for attribute in attributes:
            check_cell_count(len(encoder.column.categories), len(attribute.categories))
        task_outputs = [_select_task(*item, task, list(true_columns)) for item in outputs.items()]
        models = _encode_models(encoder, *task_outputs, person=person)
        samples = SampleTable(
            target=encoder.column,
            attributes=attributes,
            person_ids=people.codes,
            person_column=people.column,
        )
        if weights is not None:
            is_labeled = encoder.column.codes >= 0
            samples.weights = stats.normalize_weights("sample_weight", weights, is_labeled)
        provenance.warnings += encoder.warnings
        tasks.append(TaskData(samples, models))
    return run_audit(tasks, provenance, budget, _list_references(reference))


def _list_references(reference: Any) -> list[str]:
    """Return `reference` as the values of --reference."""
    if isinstance(reference, Mapping):
        return [f"{attribute}={format_label(group)}" for attribute, group in reference.items()]
    return [] if reference is None else [format_label(reference)]


def _select_task(argument: str, value: Any, task: str, tasks: list[str]) -> Any:
    """Return the part of `value` for `task`: by name if it has the `tasks`, or by position."""
    if argument == "threshold" and isinstance(value, Mapping):
        if set(map(str, value)) != set(tasks):
            raise ValueError(f"threshold has the keys {list(value)}, but the tasks are {tasks}.")
        return next(number for name, number in value.items() if str(name) == task)
    if value is None or len(tasks) == 1 or (argument == "threshold" and np.isscalar(value)):
        return value
    if argument == "threshold":
        parts: dict[Any, Any] = dict(enumerate(value))
    else:
        parts = array_likes.to_named_columns(argument, value, argument)
    if len(parts) != len(tasks):
        counts = f"y_true has {len(tasks)} columns, but {argument} has {len(parts)}"
        raise ValueError(f"{counts}. Pass one for each task, or one class per row in y_true.")
    return parts[task] if parts.keys() == set(tasks) else list(parts.values())[tasks.index(task)]


def _encode_models(
    encoder: ClassEncoder, y_pred: Any, score: Any, threshold: Any, before: Any, *, person: Any
) -> list[ModelOutputs]:
    """Return the outputs of any earlier model, and those of the audited model."""
    models = [] if before is None else [ModelOutputs(encoder.encode_predictions("before", before))]
    outputs = _encode_outputs(encoder, y_pred, score, threshold)
    if isinstance(threshold, Threshold) and outputs.scores:
        threshold.check_held_out(
            outputs.scores.values[encoder.column.codes >= 0], list_people(person)
        )
    return [*models, outputs]


def _check_positive_class(encoder: ClassEncoder, subject: str) -> None:
    """Raise ValueError if the target has no positive class, which `subject` requires."""
    if encoder.column.positive_index is None:
        raise ValueError(f"{subject} requires one positive class. Specify it with pos_label.")


def _encode_attributes(features: Any, tasks: list[str], row_count: int) -> list[EncodedColumn]:
    """Encode each column of the sensitive `features`. `tasks` are the columns of y_true."""
    attributes = []
    columns = array_likes.to_named_columns("sensitive_features", features, "group")
    for name, values in columns.items():
        if name in tasks:
            raise ValueError(f"y_true and sensitive_features both have a column named {name!r}.")
        array_likes.check_length("sensitive_features", values, "y_true", row_count)
        attributes.append(encode_values(name, values))
    return attributes


def _encode_outputs(
    encoder: ClassEncoder, y_pred: Any, score: Any, threshold: float | None
) -> ModelOutputs:
    """Return the outputs given by `y_pred` and any `score`, or by `score` and `threshold`."""
    if y_pred is not None and threshold is None:
        prediction = encoder.encode_predictions("y_pred", y_pred)
        return ModelOutputs(prediction, None if score is None else _encode_scores(encoder, score))
    if y_pred is not None or score is None:
        raise ValueError("Pass either y_pred, or both score and threshold.")
    if threshold is None:
        return ModelOutputs(_predict_by_argmax(encoder, score), _encode_scores(encoder, score))
    _check_positive_class(encoder, "threshold")
    if isinstance(threshold, str | Sequence) or not np.isfinite(threshold):
        raise ValueError(f"threshold={threshold!r} must be finite, or from tadet.select_threshold.")
    return ModelOutputs.from_threshold(_encode_scores(encoder, score), threshold)


def _read_score_columns(encoder: ClassEncoder, score: Any) -> dict[str, Array]:
    """Return the columns of `score` as floats."""
    columns = {}
    for name, values in array_likes.to_named_columns("score", score, "score").items():
        array_likes.check_length("score", values, "y_true", len(encoder.column.codes))
        columns[name] = array_likes.to_float_array("score", values)
    return columns


def _predict_by_argmax(encoder: ClassEncoder, score: Any) -> Array:
    """Return the class of the largest column of `score` in each row."""
    columns = _read_score_columns(encoder, score)
    if len(columns) == 1:
        raise ValueError("Pass either y_pred, or both score and threshold.")
    codes_by_name = _match_columns_by_name(encoder, list(columns))
    if not codes_by_name and are_ranks(list(columns.values())):
        raise ValueError("score is sorted within every row, so it may contain ranks. Pass y_pred.")
    codes = codes_by_name or _match_columns_by_position(encoder, list(columns))
    matrix = np.stack(list(columns.values()), axis=1)  # (rows, model classes)
    best_indices = np.where(np.isnan(matrix).any(axis=1), len(columns), matrix.argmax(axis=1))
    prediction = np.array([*codes.values(), MISSING])[best_indices]
    if (prediction != NO_CLASS).all():
        return prediction
    labels = [*(columns if codes_by_name else range(len(columns))), None]
    return encoder.encode_predictions("score", [labels[index] for index in best_indices])


def _encode_scores(encoder: ClassEncoder, score: Any) -> Scores:
    """Convert `score`, whose columns are named for the classes or in scikit-learn's order."""
    columns = _read_score_columns(encoder, score)
    if len(columns) == 1:
        _check_positive_class(encoder, "A single column of scores")
        (column,) = columns.values()
        return Scores(column, "score", infer_scale(column))
    codes_by_name = _match_columns_by_name(encoder, list(columns))
    codes = codes_by_name or _match_columns_by_position(encoder, list(columns))
    combined = combine_class_scores(columns, codes, len(encoder.column.categories))
    if combined is None:
        raise ValueError("score must contain each class's probability, or be a single column.")
    return Scores(combined, "score", infer_scale(combined), is_trusted=bool(codes_by_name))


def _get_default_code(encoder: ClassEncoder) -> int:
    """Return the code of a model class that y_true lacks: negative if there is a positive class."""
    return NO_CLASS if encoder.column.positive_index is None else 0


def _match_columns_by_name(encoder: ClassEncoder, names: list[str]) -> dict[str, int] | None:
    """Return the class of each score column by its name, or None if a class has no column."""
    if "0" in names and all(map(str.isdecimal, names)):  # The default column names of pandas.
        return None
    code_by_name = {format_label(value): code for value, code in encoder.code_by_value.items()}
    matched_codes = {code_by_name[name] for name in names if name in code_by_name}
    has_positive_class = encoder.column.positive_index is not None
    if has_positive_class and not matched_codes and set(names) == set(BINARY_CATEGORIES):
        return {name: BINARY_CATEGORIES.index(name) for name in names}
    if len(matched_codes) < len(encoder.column.categories):
        return None
    return {name: code_by_name.get(name, _get_default_code(encoder)) for name in names}


def _match_columns_by_position(encoder: ClassEncoder, names: list[str]) -> dict[str, int]:
    """Return the class of each score column, in sorted order or else by integer class."""
    code_by_value = encoder.code_by_value
    for values in (encoder.observed_values, list(code_by_value)):
        if len(values) == len(names):
            ordered = sorted(values, key=lambda value: (isinstance(value, str), value))
            return {name: code_by_value[value] for name, value in zip(names, ordered, strict=True)}
    if set(encoder.observed_values) <= set(range(len(names))):
        default_code = _get_default_code(encoder)
        return {name: code_by_value.get(index, default_code) for index, name in enumerate(names)}
    counts = f"score has {len(names)} columns, but y_true {len(encoder.observed_values)} classes"
    raise ValueError(f"{counts}. Pass a data frame or a dict with the class names as keys.")
