"""A column that is derived from the model's score is no candidate slice, whatever its name."""

import numpy as np
import polars as pl
import pytest

from experiments.audit.sources import PredictionColumns
from experiments.slices.loading import SliceConfig, SliceData
from experiments.tabular.data_config import DataConfig

ROW_COUNT = 2000


def sample_model(class_count):
    """Return the columns of a model's table, its logits, and its probabilities."""
    rng = np.random.default_rng(0)
    y_true = rng.integers(class_count, size=ROW_COUNT)
    is_hard = rng.random(ROW_COUNT) < 0.3
    margins = np.where(is_hard, 0.3, 3.0)[:, None] * np.eye(class_count)[y_true]
    logits = margins + 1.3 * rng.normal(size=margins.shape)
    is_error = logits.argmax(axis=1) != y_true
    genuine = {
        "camera": np.where(is_hard, "old", "new"),
        "risk_factor": 40 + 20 * is_error + 10 * rng.normal(size=ROW_COUNT),
        "quality_score": rng.beta(4 - 2 * is_hard, 2),
        "lesion_area": (y_true == 1) * 0.4 + 0.6 * rng.random(ROW_COUNT),
        "subtype": [f"t{code}" for code in 2 * y_true + is_hard],
    }
    columns = {"y": y_true, "prediction": logits.argmax(axis=1), **genuine}
    return columns, logits, np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)


def derive_columns(probabilities, y_true):
    """Return the usual functions of a model's `probabilities`, by their descriptions."""
    ordered = np.sort(probabilities, axis=1)
    probability = probabilities[:, 1]
    return {
        "probability": probability.round(4),
        "percent": (100 * probability).round(),
        "logit": np.log(probability / (1 - probability)),
        "rank": probability.argsort().argsort(),
        "band": np.array(["low", "medium", "high"])[np.digitize(probability, (0.3, 0.8))],
        "decile": np.floor(10 * probability),
        "confidence": ordered[:, -1].round(4),
        "entropy": -(probabilities * np.log(probabilities)).sum(axis=1),
        "margin": ordered[:, -1] - ordered[:, -2],
        "sum": probabilities[:, 1:3].sum(axis=1).round(4),
        "flag": np.where(ordered[:, -1] < 0.7, "review", "accept"),
        "loss": -np.log(probabilities[np.arange(ROW_COUNT), y_true]),
    }


def assert_only_genuine_columns_are_candidates(directory, columns, derived, **named):
    """Search a table in which the `derived` columns have uninformative names."""
    anonymous = {f"x{chr(ord('a') + index)}": values for index, values in enumerate(derived)}
    pl.DataFrame(columns | anonymous | named).write_csv(directory / "predicted.csv")
    config = SliceConfig(
        predictions=directory / "predicted.csv",
        data_config=DataConfig(),
        columns=PredictionColumns(),
        features="risk_factor",
        model="",
        image_size=32,
        cache=None,
        device="cpu",
    )
    candidates = SliceData(config).build_search_inputs().column_candidates
    assert {text.partition(":")[0] for text in candidates} == set(columns) - {"y", "prediction"}


@pytest.mark.parametrize(
    "name",
    ["probability", "percent", "logit", "rank", "band", "decile", "confidence", "entropy", "loss"],
)
def test_single_output_is_detected_without_a_score(tmp_path, name):
    columns, _, probabilities = sample_model(2)
    derived = derive_columns(probabilities, columns["y"])[name]
    assert_only_genuine_columns_are_candidates(tmp_path, columns, [derived])


@pytest.mark.parametrize("name", ["score", "p_mel"])
def test_functions_of_a_binary_score_are_detected(tmp_path, name):
    columns, _, probabilities = sample_model(2)
    derived = derive_columns(probabilities, columns["y"]).values()
    score = {name: probabilities[:, 1]}
    assert_only_genuine_columns_are_candidates(tmp_path, columns, derived, **score)


@pytest.mark.parametrize("class_count", [2, 3, 7])
@pytest.mark.parametrize("use_logits", [False, True])
def test_per_class_outputs_and_their_functions_are_detected(tmp_path, class_count, use_logits):
    columns, logits, probabilities = sample_model(class_count)
    per_class = (logits if use_logits else probabilities.round(4)).T
    derived = derive_columns(probabilities, columns["y"]).values()
    assert_only_genuine_columns_are_candidates(tmp_path, columns, [*per_class, *derived])


@pytest.mark.parametrize("name", ["probability", "confidence", "entropy"])
def test_single_output_of_a_multiclass_model_is_detected(tmp_path, name):
    columns, _, probabilities = sample_model(4)
    derived = derive_columns(probabilities, columns["y"])[name]
    assert_only_genuine_columns_are_candidates(tmp_path, columns, [derived])


def test_outputs_of_a_model_with_more_classes_than_the_task_are_detected(tmp_path):
    columns, _, probabilities = sample_model(5)
    columns |= {name: (columns[name] < 2).astype(int) for name in ("y", "prediction")}
    derived = [*probabilities.round(2).T, probabilities.max(axis=1)]
    assert_only_genuine_columns_are_candidates(tmp_path, columns, derived)
