"""The CSV format of predictions, as in a run's predictions.csv."""

import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ..filesystem import escape_csv_formula, save_csv
from ..tabular.column_roles import DEFAULT_COLUMN_NAMES, encode_identifiers
from ..tabular.grouping import has_repeats, merge_groupings
from ..tabular.readers import read_table
from ..tabular.table import Table
from ..tabular.values import MISSING, normalize_name, parse_value
from ..torchless import Array, metrics
from .predictions import count_labels

# A role's first default name is the one that this format writes, and the others are its aliases.
COLUMN_ALIASES = {
    normalize_name(alias): name
    for name, *aliases in DEFAULT_COLUMN_NAMES.values()
    for alias in aliases
}


# ---- Writing ----
def make_numbered_columns(name: str, values: Array) -> dict[str, list[Any]]:
    """Return `values` (n,) as the column `name`, or `values` (n, K) as NAME_0, NAME_1 and so on."""
    if values.ndim == 1:
        return {name: values.tolist()}
    return {f"{name}_{k}": column.tolist() for k, column in enumerate(values.T)}


def save_predictions(
    p: metrics.Predictions, file: io.BytesIO, extra_columns: Mapping[str, list[Any]] | None = None
) -> None:
    """Write `p`, which must have file names and scores, and then any `extra_columns`."""
    assert p.files is not None and p.score is not None
    columns: dict[str, list[Any]] = {
        "file": [escape_csv_formula(name, "./") for name in p.files],
        "y": p.y.tolist(),
        "a": ["" if a < 0 else a for a in p.a.tolist()],
        **make_numbered_columns("score", p.score),
        "prediction": p.prediction.tolist(),
    }
    if p.person is not None:
        columns["person"] = p.person.tolist()
    columns.update(extra_columns or {})
    header = [escape_csv_formula(name) for name in columns]
    save_csv([header, *zip(*columns.values(), strict=True)], file)


# ---- Reading ----
def find_columns(table: Table) -> dict[str, int]:
    """Return each column's index by its normalized name, with aliases resolved."""
    columns: dict[str, int] = {}
    for index, name in enumerate(map(normalize_name, table.column_names)):
        role = COLUMN_ALIASES.get(name, name)
        if role and role in columns:
            raise table.make_error(f"two columns are named {role}, or an alias of it. Remove one.")
        columns[role] = index
    if not {"y", "a"} <= columns.keys():
        raise table.make_error("expected a header with the columns y and a.")
    return columns


def parse_score_column(table: Table, column: int) -> Array:
    """Return a column of finite numbers."""
    scores = table.parse_numbers(column)
    is_invalid = ~np.isfinite(scores)
    if is_invalid.any():
        row = int(is_invalid.argmax())
        raise table.make_value_error(row, column, "A score must be a finite number.")
    return scores


def parse_scores(table: Table, columns: Mapping[str, int], path: Path) -> Array | None:
    """Return the column `score` (n,), or else three or more columns score_K (n, K), if any."""
    class_scores: list[Array] = []
    while (name := f"score{len(class_scores)}") in columns:
        class_scores.append(parse_score_column(table, columns[name]))
    # Truncation inside the last field leaves a full row, in which class 12 has become class 1.
    if len(class_scores) > 10 and not path.read_bytes().endswith((b"\n", b"\r")):
        raise table.make_error("it does not end with a line break, so it may be truncated.")
    if "score" in columns:
        return parse_score_column(table, columns["score"])
    return np.stack(class_scores, axis=1) if len(class_scores) > 2 else None


def parse_labels(
    table: Table, column: int, label_count: int | None, allow_blank: bool = False
) -> Array:
    """Return a column of labels from 0. Without `label_count`, they end at the first unused one."""
    values = {text: parse_value(text) for text in table.get_distinct_values(column)}
    if label_count is None:
        unused_labels = set(range(len(values) + 1)) - set(values.values())
        label_count = max(2, min(unused_labels))
    label_by_text = {
        text: int(value) for text, value in values.items() if value in range(label_count)
    }
    if allow_blank:
        label_by_text[""] = MISSING
    is_invalid = table.map_values(column, lambda text: text not in label_by_text, bool)
    if is_invalid.any():
        hint = f"Labels run from 0 to {label_count - 1}, with none missing and no row of totals."
        raise table.make_value_error(int(is_invalid.argmax()), column, hint)
    return table.map_values(column, label_by_text.__getitem__)


def read_predictions(
    path: str | Path, threshold: float | None = None, names: metrics.Names | None = None
) -> metrics.Predictions:
    """Read predictions from a CSV file.

    Args:
        path: A file with the columns y, a, and prediction or score; and optionally file and
            person. With more than two classes, score_0, score_1 and so on replace score.
        threshold: Predict class 1 where the score is above this, instead of reading prediction.
        names: The classes and groups. Without it, both must run from 0 with none missing.

    Returns:
        The predictions in file order. A blank group is unknown, and becomes -1.

    Raises:
        ValueError: If a column is missing or a value is invalid. The message names its line.
    """
    table = read_table(path, ["y", "a", *COLUMN_ALIASES])
    columns = find_columns(table)
    score = parse_scores(table, columns, Path(path))
    class_count = len(names.classes) if names else None
    if score is not None:
        class_count = 2 if score.ndim == 1 else score.shape[1]
    y = parse_labels(table, columns["y"], class_count)
    a = parse_labels(table, columns["a"], len(names.groups) if names else None, allow_blank=True)
    if threshold is None and "prediction" in columns:
        prediction = parse_labels(table, columns["prediction"], class_count or count_labels(y))
    elif threshold is not None and score is not None and score.ndim == 1:
        prediction = (score > threshold).astype(int)
    else:
        raise table.make_error(
            "expected a prediction column, or a score column and a threshold "
            "(0 for logits, 0.5 for probabilities)."
        )
    p = metrics.Predictions(y, a, prediction, score)
    if "file" in columns:
        file_names = table.get_values(columns["file"])
        p = p._replace(files=[name.removeprefix("./") for name in file_names])
    if "person" in columns:
        person_ids = merge_groupings(encode_identifiers(table, columns["person"]))
        p = p._replace(person=person_ids if has_repeats(person_ids) else None)
    return p
