"""Post-processing for equalized odds (Hardt, Price and Srebro 2016).

Each group gets its own randomized threshold, so that all groups have one TPR and one FPR.
"""

import io
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from . import stats
from .output_files import Output, OutputFormat, check_outputs, write_output
from .run_storage import RunRecord
from .tables.dataset import count_cells
from .tables.samples import build_sample_table
from .tables.splits import assign_splits
from .tabular.data_config import DataConfig
from .tabular.expressions import get_expression_columns
from .tabular.grouping import has_repeats
from .tabular.readers import read_table
from .tabular.sample_table import TEST, TRAIN, VALIDATION
from .tabular.values import NO_GROUPS_MESSAGE, normalize_name
from .torchless import Array, metrics

OBJECTIVES = ("balanced-accuracy", "accuracy")
DEFAULT_FILE_NAME = "thresholds-{}.csv"  # With the objective.


# ---- The method, on arrays ----
class ThresholdRule(NamedTuple):
    """One group's rule: sample one of `thresholds`, and predict score > threshold."""

    thresholds: list[float]
    probabilities: list[float]

    def compute_probability(self, score: Array) -> Array:
        """Return the probability of predicting 1 for each `score`."""
        return (score[:, None] > self.thresholds) @ np.array(self.probabilities)


def compute_roc_hull(y: Array, score: Array) -> Array:
    """Return the vertices (FPR, TPR, threshold) of the ROC curve's upper convex hull.

    This is Andrew's monotone chain, starting at (0, 0).
    """
    negated_scores, ranks = np.unique(-score.astype(float), return_inverse=True)
    fprs = np.bincount(ranks, y == 0).cumsum() / (y == 0).sum()
    tprs = np.bincount(ranks, y == 1).cumsum() / (y == 1).sum()
    thresholds = np.append(-(negated_scores[:-1] + negated_scores[1:]) / 2, [-np.inf])
    # A vertex is the last point, or a corner: the TPR rises before it, and the FPR after it.
    is_corner = (np.diff(tprs, prepend=0)[:-1] > 0) & (np.diff(fprs) > 0)
    points = np.column_stack([fprs, tprs, thresholds])[np.append(is_corner, True)]
    hull = [(0.0, 0.0, np.inf)]
    for fpr, tpr, threshold in points.tolist():
        while len(hull) > 1:
            (fpr0, tpr0, _), (fpr1, tpr1, _) = hull[-2:]
            if (fpr1 - fpr0) * (tpr - tpr0) < (tpr1 - tpr0) * (fpr - fpr0):
                break  # The last vertex is above the chord.
            hull.pop()
        hull.append((fpr, tpr, threshold))
    return np.array(hull)


def interpolate_rule(hull: Array, fpr: float, tpr: float) -> ThresholdRule:
    """Return the rule with rates (`fpr`, `tpr`), which must be on or below `hull`.

    A mixture of two vertices gives the hull's point at `fpr`. A random classifier that predicts 1
    with probability `fpr` has TPR = FPR, so mixing it in lowers the TPR and preserves the FPR.
    """
    right = min(int(np.searchsorted(hull[:, 0], fpr, side="right")), len(hull) - 1)
    (fpr0, tpr0, left_threshold), (fpr1, tpr1, right_threshold) = hull[right - 1], hull[right]
    right_weight = (fpr - fpr0) / (fpr1 - fpr0)
    hull_tpr = tpr0 + right_weight * (tpr1 - tpr0)
    random_weight = 0.0
    if hull_tpr > fpr:
        random_weight = float(np.clip((hull_tpr - tpr) / (hull_tpr - fpr), 0, 1))
    probabilities = [
        (1 - random_weight) * (1 - right_weight),
        (1 - random_weight) * right_weight,
        random_weight * fpr,
        random_weight * (1 - fpr),
    ]
    return ThresholdRule([left_threshold, right_threshold, -np.inf, np.inf], probabilities)


def fit_rules(
    y: Array, score: Array, a: Array, objective: str = OBJECTIVES[0]
) -> list[ThresholdRule]:
    """Return each group's rule for the best point below all ROC hulls, on an FPR grid of 0.001.

    Raises:
        ValueError: If a (y, a) cell is empty.
    """
    group_count = max(2, a.max(initial=0) + 1)
    if not count_cells(y, a, (2, group_count)).all():
        raise ValueError("Fitting thresholds needs validation samples in every (y, a) cell.")
    hulls = [compute_roc_hull(y[a == group], score[a == group]) for group in range(group_count)]
    fprs = np.linspace(0, 1, 1001)
    tprs = np.min([np.interp(fprs, hull[:, 0], hull[:, 1]) for hull in hulls], axis=0)
    positive_weight = y.mean() if objective == "accuracy" else 0.5
    best = np.argmax(positive_weight * tprs + (1 - positive_weight) * (1 - fprs))
    return [interpolate_rule(hull, fprs[best], tprs[best]) for hull in hulls]


def compute_probabilities(rules: list[ThresholdRule], score: Array, a: Array) -> Array:
    """Return each sample's probability of the prediction 1, under the rule of its group."""
    probabilities = np.stack([rule.compute_probability(score) for rule in rules])
    return probabilities[a, np.arange(len(a))]


# ---- The method, on a run or a table ----
class ThresholdInputs(NamedTuple):
    """A model's scores, for the rows that fit the thresholds and the rows that test them."""

    names: metrics.Names
    validation: metrics.Predictions
    test: metrics.Predictions
    model_name: str = ""  # Empty for a table, which has scores but no predictions.
    unit: str = "rows"
    seed: int = 0


class ThresholdResult(NamedTuple):
    """The rules, their test predictions, and the fraction of those that depends on the group."""

    rules: list[ThresholdRule]
    predictions: metrics.Predictions
    group_dependent_fraction: float


def load_run_scores(directory: Path) -> ThresholdInputs:
    """Return a finished run's scores, or raise ValueError unless it has two classes."""
    run = RunRecord.open(directory)
    if len(run.names.classes) != 2:
        raise ValueError(f"Thresholds need two classes, but the run has {len(run.names.classes)}.")
    validation, test = (stats.grouped(run.load_split(split)) for split in ("validation", "test"))
    return ThresholdInputs(run.names, validation, test, run.method, run.unit, run.config["seed"])


def load_table_scores(config: DataConfig, score_column: str) -> ThresholdInputs:
    """Return a table's scores. With no validation rows, all but the test rows are used for fitting.

    Raises:
        ValueError: If the task has no positive class, a score is invalid, or no row is a test row.
    """
    expressions = [config.task, *config.protected]
    expected_columns = [*expressions, score_column, *config.filters]
    source_table = read_table(config.paths[0], expected_columns, config.missing_values)
    if "a" in config.protected and "a" not in map(normalize_name, source_table.column_names):
        raise source_table.make_error(NO_GROUPS_MESSAGE)
    score_index = source_table.find_column(score_column)
    samples = build_sample_table(source_table, config, reserved_columns=[score_index])
    table, target, attribute = samples.get_table(), samples.target, samples.attributes[0]
    if target.positive_index is None:
        raise ValueError(
            f"--task {config.task} must have two classes, of which one is positive. "
            f"Name that class, as in --task {config.task}=VALUE."
        )
    if score_index in get_expression_columns(table, expressions):
        raise ValueError(f"--score {score_column} must not be a column of --task or --protected.")

    fitting_splits = [VALIDATION] if VALIDATION in samples.split else [TRAIN, VALIDATION]
    if not samples.is_split_predefined:
        assign_splits(samples)
    is_labeled = (target.codes >= 0) & (attribute.codes >= 0)
    is_fitting = is_labeled & np.isin(samples.split, fitting_splits)
    is_test = is_labeled & (samples.split == TEST)
    if not is_test.any():
        raise table.make_error("the split has no test rows. Mark some, or remove the split.")
    scores = table.parse_numbers(score_index)
    invalid_rows = np.flatnonzero((is_fitting | is_test) & ~np.isfinite(scores))
    if invalid_rows.size:
        hint = "A score must be a finite number."
        raise table.make_value_error(invalid_rows[0], score_index, hint)

    person_ids = samples.person_ids if has_repeats(samples.person_ids) else None
    y = target.codes
    rows = metrics.Predictions(
        y, attribute.codes, np.zeros_like(y), scores, samples.row_ids, person_ids
    )
    names = metrics.Names(target.name, attribute.name, target.categories, attribute.categories)
    validation, test = (stats.select_rows(rows, np.flatnonzero(m)) for m in (is_fitting, is_test))
    return ThresholdInputs(names, validation, test)


def post_process(inputs: ThresholdInputs, objective: str) -> ThresholdResult:
    """Fit the rules on the validation rows, and sample predictions for the test rows.

    Raises:
        ValueError: If a validation cell is empty.
    """
    names, validation, test = inputs.names, inputs.validation, inputs.test
    assert validation.score is not None and test.score is not None
    empty_cells = np.argwhere(count_cells(validation.y, validation.a, (2, len(names.groups))) == 0)
    if len(empty_cells):
        cell_name = stats.format_cell_name(names, *empty_cells[0])
        raise ValueError(f"Cannot fit thresholds, since a validation cell is empty: {cell_name}.")
    rules = fit_rules(validation.y, validation.score, validation.a, objective)

    uniform_samples = np.random.default_rng(inputs.seed).random(len(test.y))
    is_positive = uniform_samples < compute_probabilities(rules, test.score, test.a)
    predictions_by_group = [
        (uniform_samples < rule.compute_probability(test.score)).astype(int) for rule in rules
    ]
    predictions = test._replace(prediction=is_positive.astype(int))
    return ThresholdResult(rules, predictions, stats.changed_by_group(predictions_by_group))


def write_thresholded_predictions(
    inputs: ThresholdInputs, objective: str, path: Path, input_paths: Iterable[Path | str | None]
) -> ThresholdResult:
    """Write the predictions of `post_process` to `path`, which must not be in `input_paths`."""
    description = "an earlier output of tadet thresholds for these scores"
    output_format = OutputFormat(description, partial(_is_earlier_output, inputs))
    check_outputs([Output("--out", path, output_format)], input_paths)
    result = post_process(inputs, objective)
    write_output(path, _serialize_predictions(result))
    return result


def _serialize_predictions(result: ThresholdResult) -> bytes:
    """Return the CSV content of --out."""
    buffer = io.BytesIO()
    stats.save_predictions(result.predictions, buffer)
    return buffer.getvalue()


def _is_earlier_output(inputs: ThresholdInputs, path: Path) -> bool:
    """Return whether `path` has our header, and a default name or the content for `inputs`."""
    with open(path, "rb") as file:
        header = file.readline(100).rstrip().removesuffix(b",person")
    if header != b"file,y,a,score,prediction":  # Any model's predictions can have this header.
        return False
    if path.resolve().name in map(DEFAULT_FILE_NAME.format, OBJECTIVES):
        return True
    results = (post_process(inputs, objective) for objective in OBJECTIVES)
    return path.read_bytes() in map(_serialize_predictions, results)
