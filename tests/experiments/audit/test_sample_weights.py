"""Sampling weights apply to every estimate and interval of an audit."""

from functools import partial

import numpy as np
import polars as pl
import pytest
from sklearn import metrics as sklearn_metrics

import tadet
from experiments import stats


def sample_columns(seed=0, class_count=2, row_count=400):
    """Return the arguments of an audit, and weights that depend on the group and the class."""
    rng = np.random.default_rng(seed)
    y = rng.integers(class_count, size=row_count)
    a = rng.integers(2, size=row_count)
    logits = rng.normal(size=(row_count, class_count)) + 1.5 * np.eye(class_count)[y]
    score = stats.probabilities(logits)
    columns = dict(y_true=y, y_pred=score.argmax(axis=1), sensitive_features=a, score=score)
    return columns, rng.lognormal(0, 0.6, row_count) * (1 + 3 * a) * (1 + y)


def flatten(value):
    """Return the numbers in a JSON value, in order."""
    if isinstance(value, dict | list):
        items = value.values() if isinstance(value, dict) else value
        return [number for item in items for number in flatten(item)]
    return [value] if isinstance(value, int | float) else []


def get_numbers(columns, **options):
    record = tadet.audit(**columns, **options).to_dict()
    return flatten([record[key] for key in ("models", "evidence", "change", "budgets")])


def compute_expected_rates(y, y_pred, score, weights):
    def measure(name, output=y_pred, **options):
        return getattr(sklearn_metrics, name)(y, output, sample_weight=weights, **options)

    bins = np.minimum(10 * score, 9).astype(int)
    residuals = [np.sum((weights * (score - y))[bins == index]) for index in range(10)]
    return {
        "recall": measure("recall_score"),
        "specificity": measure("recall_score", pos_label=0),
        "precision": measure("precision_score"),
        "npv": measure("precision_score", pos_label=0),
        "selection": np.average(y_pred, weights=weights),
        "auc": measure("roc_auc_score", score),
        "calibration": np.abs(residuals).sum() / weights.sum(),
        "accuracy": measure("accuracy_score"),
        "f1": measure("f1_score"),
        "fpr": measure("confusion_matrix", normalize="true")[0, 1],
        "fnr": measure("confusion_matrix", normalize="true")[1, 0],
    }


@pytest.mark.parametrize(
    ("seed", "class_count", "is_weighted"), [(0, 2, True), (1, 2, False), (2, 3, True)]
)
def test_group_and_overall_rates_match_scikit_learn(seed, class_count, is_weighted):
    columns, weights = sample_columns(seed, class_count)
    y, y_pred, a, score = columns.values()
    options = dict(sample_weight=weights if is_weighted else None, person=np.arange(400) // 2)
    record = tadet.audit(**columns, **options, reference=0).to_dict()
    weights = weights if is_weighted else np.ones(400)
    rates = record["evidence"][0]["rates"][-1]
    k = class_count - 1
    arrays = (y == k) * 1, (y_pred == k) * 1, score[:, k], weights
    first, second, overall = (
        compute_expected_rates(*(array[rows] for array in arrays))
        for rows in (a == 0, a == 1, a >= 0)
    )
    for name in stats.RATES:
        entry = rates[name]
        estimates = [*entry["groups"], entry["overall"], entry["gap"], entry["differences"][1]]
        difference = second[name] - first[name]
        expected = [first[name], second[name], overall[name], abs(difference), difference]
        assert [value for value, _, _ in estimates] == pytest.approx(expected), name
        assert all(low < high for _, low, high in estimates), name


@pytest.mark.parametrize(("class_count", "unknown_count"), [(2, 0), (2, 150), (3, 150)])
def test_integer_weights_give_the_values_of_repeated_rows(class_count, unknown_count):
    columns, weights = sample_columns(3, class_count)
    counts = np.ceil(weights).astype(int)
    columns["sensitive_features"] = np.where(
        np.arange(400) < unknown_count, np.nan, columns["sensitive_features"]
    )
    columns["before"] = np.roll(columns["y_pred"], 1)
    repeated = {name: np.repeat(values, counts, axis=0) for name, values in columns.items()}

    def list_values(record):
        summary, evidence = record["models"][1], record["evidence"][1]
        summary = {k: v for k, v in summary.items() if k not in ("cell_counts", "unknown_group")}
        estimates = [*evidence["intervals"].values(), *record["change"].values()]
        for name in stats.RATES:
            estimates += [
                *evidence["rates"][0][name]["groups"],
                evidence["rates"][0][name]["overall"],
            ]
        amplification = evidence["leakage"]["count_amplification"]
        return [*flatten(summary), *(estimate[0] for estimate in estimates), amplification]

    weighted = list_values(tadet.audit(**columns, sample_weight=counts).to_dict())
    assert weighted == pytest.approx(list_values(tadet.audit(**repeated).to_dict()))


def test_results_depend_neither_on_the_scale_of_the_weights_nor_on_zero_weights():
    columns, weights = sample_columns()
    audit_numbers = partial(get_numbers, max_eo=0.1, at_most={"fpr": 0.3})
    expected = audit_numbers(columns, sample_weight=weights)
    assert audit_numbers(columns, sample_weight=weights * 1e200) == pytest.approx(
        expected, abs=1e-6
    )
    padded = {name: np.concat([values, values[::-1]]) for name, values in columns.items()}
    padded_numbers = audit_numbers(padded, sample_weight=np.concat([weights, np.zeros(400)]))
    assert padded_numbers == pytest.approx(expected, abs=1e-6)
    assert audit_numbers(columns, sample_weight=np.full(400, 7)) == audit_numbers(columns)


def test_intervals_of_count_rates_do_not_depend_on_the_scores():
    columns, _ = sample_columns()
    records = [tadet.audit(**columns | {"score": s}).to_dict() for s in (columns["score"], None)]
    with_scores, without_scores = (record["evidence"][0]["rates"][0] for record in records)
    assert with_scores["precision"] == without_scores["precision"]


def test_intervals_and_noise_floor_widen_with_the_design_effect():
    columns, _ = sample_columns(row_count=4000)
    columns["before"] = np.where(np.arange(4000) % 3, columns["y_pred"], columns["y_true"])

    def get_widths(weights):
        record = tadet.audit(**columns, sample_weight=weights).to_dict()
        evidence = record["evidence"][1]
        estimates = [evidence["rates"][0][name]["groups"][0] for name in ("recall", "f1", "auc")]
        estimates += [evidence["intervals"]["accuracy"], record["change"]["balanced_accuracy"]]
        return np.array([*(high - low for _, low, high in estimates), evidence["noise_floor"]])

    # A quarter of the rows have nearly all the weight, so the design effect is 4.
    weights = np.where(np.arange(4000) % 4, 1e-6, 1)
    assert get_widths(weights) / get_widths(None) == pytest.approx([2] * 6, rel=0.2)


def test_minimum_cell_size_uses_the_effective_number_of_people():
    y, a = np.divmod(np.arange(320) // 80, 2)
    weights = np.ones(320)
    weights[-2:] = [9, 11]  # The last cell has 39 people of weight 2, and one of weight 20.
    options = dict(sensitive_features=a, person=np.arange(320) // 2, min_group_recall=0.5)
    assert tadet.audit(y, y, **options).met
    result = tadet.audit(y, y, sample_weight=weights, **options)
    (budget,) = result.to_dict()["budgets"]
    assert result.met is False
    assert f"({98**2 // (39 * 4 + 400)})" in budget["reasons"][0]  # 17 effective people.
    assert list(budget["more_people"].values()) == [np.ceil((30 - 17) * 40 / 17)]


@pytest.mark.parametrize("value", [-1, np.inf, None])
def test_invalid_weight_is_an_error(value):
    columns, weights = sample_columns()
    with pytest.raises(ValueError, match="sample_weight must be finite and nonnegative"):
        tadet.audit(**columns, sample_weight=[value, *weights[1:]])


def make_table():
    columns, _ = sample_columns()
    y, prediction, a, score = columns.values()
    table = pl.DataFrame({"file": [f"{i}.jpg" for i in range(400)], "y": y, "a": a})
    # Each weight repeats within one group, as a person's identifier does.
    weights = 1 + a + 2 * (np.arange(400) % 40)
    return table.with_columns(prediction=prediction, score=score[:, 1], stratum=weights)


def test_weight_column_is_joined_and_is_no_person_column(run_audit):
    table = make_table()
    assert "--person stratum" in run_audit("", table.write_csv()).get_error()
    predictions = table.select("file", "prediction").reverse().write_csv()
    labels = table.drop("prediction").write_csv()
    result = run_audit("--weight stratum --data labels.csv", predictions, labels=labels)
    expected = np.average(table["y"] == table["prediction"], weights=table["stratum"])
    assert result.get_metric("accuracy") == pytest.approx(expected)
    assert result.record["people"] is None


def test_row_without_a_prediction_or_a_weight_counts_as_a_heavy_error(run_audit):
    table = make_table().with_columns(prediction="y")
    predictions = table.select("file", "prediction", "stratum")[20:].write_csv()
    flags = "--weight stratum --data labels.csv --min-recall 92"
    result = run_audit(flags, predictions, labels=table.select("file", "y", "a").write_csv())
    assert result.status == 3
    assert "counted as errors" in result.output


@pytest.mark.parametrize(
    ("name", "message"),
    [("score", "is also a"), ("a", "is also a"), ("strata", "stratum"), ("blank", "missing")],
)
def test_invalid_weight_column_is_an_error(run_audit, name, message):
    table = make_table().with_columns(blank=pl.Series([None, *[1] * 399]))
    assert message in run_audit(f"--weight {name} --person none", table.write_csv()).get_error()
