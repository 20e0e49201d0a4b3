"""Read the prediction files of a training run, whose classes and groups are indices."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from ..run_storage import RunRecord
from ..tabular.encoding import EncodedColumn
from ..tabular.table import Table
from ..tabular.values import BINARY_CATEGORIES, MISSING, TRAINED_ON_COLUMN
from ..torchless import Array
from .scores import NO_CLASS, ModelOutputs, Scores

SPLIT_BY_FILE_NAME = {"predictions.csv": "test", "validation.csv": "validation"}


def is_run_file(table: Table) -> bool:
    """Return whether `table` starts with a run's columns: file, y, a, scores and prediction."""
    if not re.match(r"file,y,a,(score(_\d+)?,)*prediction(,|$)", ",".join(table.column_names)):
        return False
    classes = table.get_distinct_values(1)
    groups = filter(None, table.get_distinct_values(2))  # A blank group is missing.
    predictions = table.get_distinct_values(table.find_column("prediction"))
    return all(re.fullmatch(r"[0-9]{1,3}", text) for text in [*classes, *groups, *predictions])


def _count_cells(table: Table, run: RunRecord) -> list[int]:
    """Return the row count of each (y, a) cell, or [] if a group index is out of range."""
    groups = table.parse_numbers("a")
    y = table.parse_numbers("y")[groups >= 0].astype(int)
    a = groups[groups >= 0].astype(int)
    group_count = len(run.names.groups)
    if a.max(initial=0) >= group_count:
        return []
    return np.bincount(y * group_count + a, minlength=len(run.names.classes) * group_count).tolist()


def find_run(path: Path, table: Table) -> RunRecord | None:
    """Return the run whose complete test or validation split is `table`, read from `path`.

    Raises:
        ValueError: The counts differ from the run's, or the run was trained on these rows.
    """
    split = SPLIT_BY_FILE_NAME.get(path.name)
    run = RunRecord.find_adjacent(path) if split and is_run_file(table) else None
    if run is None or split is None:
        return None
    if _count_cells(table, run) != run.split_metrics[split]["cell_counts"]:
        message = "its cell counts differ from the adjacent results.json, so it may be truncated"
        raise table.make_error(f"{message}. If the change is intended, rename the file.")
    is_fitted_on_validation = run.method == "debias" and run.includes_plain_model
    is_unmarked = TRAINED_ON_COLUMN not in table.column_names
    if split == "validation" and is_fitted_on_validation and is_unmarked:
        raise table.make_error("the model was trained on these rows. Audit its predictions.csv.")
    return run


def rename_categories(
    column: EncodedColumn, name: str, categories: Sequence[str], positive_index: int | None
) -> EncodedColumn:
    """Return `column`, whose values are indices, with the `categories` to which they refer."""
    is_binary = column.categories == BINARY_CATEGORIES
    indices = [0, 1] if is_binary else [int(text) for text in column.categories]
    codes = np.array([*indices, MISSING])[column.codes]
    return EncodedColumn(name, list(categories), codes, positive_index)


def add_unobserved_classes(target: EncodedColumn, table: Table) -> EncodedColumn:
    """Return `target` with a class for each column score_K of `table`, if it contains indices."""
    count = sum(re.fullmatch(r"score_\d+", name) is not None for name in table.column_names)
    categories = [str(index) for index in range(count)]
    has_indices = target.categories == BINARY_CATEGORIES or set(target.categories) <= {*categories}
    if count <= 2 or not has_indices:
        return target
    return rename_categories(target, target.name, categories, positive_index=None)


def use_calibrated_risk(outputs: ModelOutputs, table: Table, run: RunRecord | None) -> ModelOutputs:
    """Replace the decision scores of a `debias` model with its calibrated risk columns."""
    scores = outputs.scores
    if scores is None:
        return outputs
    names = [name for name in table.column_names if re.fullmatch(r"risk(_\d+)?", name)]
    if names and is_run_file(table):
        risk = _read_score_matrix(table, names)
        if risk.shape == scores.values.shape:
            return replace(outputs, scores=Scores(risk, "risk", "probability", is_trusted=True))
    if run is not None and run.includes_plain_model:
        return replace(outputs, scores=replace(scores, scale="unknown"))
    return outputs


def _read_score_matrix(table: Table, names: Sequence[str]) -> Array:
    """Return the columns `names` with shape (rows, columns), or (rows,) for one column."""
    columns = [table.parse_numbers(name) for name in names]
    return columns[0] if len(columns) == 1 else np.stack(columns, axis=1)


def read_run_outputs(table: Table, target: EncodedColumn, aligned_indices: Array) -> ModelOutputs:
    """Return a run's outputs as classes of a `target` from another table.

    The run's column y shows which class of `target` each index means. `aligned_indices` has the
    row of `table` for each row of `target`.
    """
    true_codes = np.full(len(table), MISSING)
    is_matched = aligned_indices >= 0
    true_codes[aligned_indices[is_matched]] = target.codes[is_matched]
    is_labeled = true_codes >= 0
    y = table.parse_numbers("y").astype(int)
    predicted_indices = table.parse_numbers("prediction").astype(int)
    code_by_index = np.full(1 + max(y.max(), predicted_indices.max()), NO_CLASS)
    code_by_index[y[is_labeled]] = true_codes[is_labeled]
    conflicts = np.flatnonzero(is_labeled & (code_by_index[y] != true_codes))
    if conflicts.size:
        hint = f"It maps to several classes of {target.name}. Pass the run's own --task."
        raise table.make_value_error(conflicts[0], table.find_column("y"), hint)
    prediction = code_by_index[predicted_indices]
    unmapped = np.flatnonzero(is_labeled & (prediction == NO_CLASS))
    if unmapped.size:
        hint = "No row has that y, so its class is unknown. Audit the output of `tadet predict`."
        raise table.make_value_error(unmapped[0], table.find_column("prediction"), hint)
    prediction[prediction == NO_CLASS] = MISSING

    classes = list(range(len(target.categories)))
    names = ["score"] if len(classes) == 2 else [f"score_{index}" for index in classes]
    if code_by_index.tolist() != classes or not set(names) <= set(table.column_names):
        return ModelOutputs(prediction)
    return ModelOutputs(prediction, Scores(_read_score_matrix(table, names), "score"))
