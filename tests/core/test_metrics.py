"""The point estimates, and the printed report."""

import math
import re

import numpy as np
import pytest

import metrics

GROUP_METRICS = [
    metrics.equalized_odds,
    metrics.balanced_accuracy_difference,
    metrics.balanced_accuracy,
]


def build_predictions(tpr, fpr, size):
    """Return y, predictions and groups with `size` rows in each cell and exactly these rates."""
    rows = [
        (y, int(i < round(rates[a] * size)), a)
        for y, rates in enumerate([fpr, tpr])
        for a in (0, 1)
        for i in range(size)
    ]
    return np.array(rows).T


def sample_predictions(seed, n=200):
    rng = np.random.default_rng(seed)
    y = rng.integers(2, size=n)
    a = np.where(rng.random(n) < 0.75, y, 1 - y)
    score = np.round(rng.normal(y + 0.6 * a - 0.8), 1)  # Rounded, so that there are ties.
    return y, a, score, (score > 0).astype(int)


def test_metrics_match_the_papers_wavy_hair_baseline():
    case = build_predictions((0.6792, 0.3606), (0.1024, 0.0258), 10_000)
    assert [metric(*case) for metric in GROUP_METRICS] == pytest.approx(
        [0.1976, 0.1210, 0.7279], abs=1e-9
    )


def test_opposite_gaps_do_not_cancel():
    case = build_predictions((2 / 4, 3 / 4), (3 / 4, 1 / 4), 4)
    assert [metric(*case) for metric in GROUP_METRICS] == [0.375, 0.375, 0.5625]


def test_weighted_average_precision_golden_value():
    y = [1, 1, 1, 1, 0, 0]
    a = [1, 0, 0, 0, 1, 0]
    score = [0.3, 0.9, 0.8, 0.5, 0.6, 0.1]
    assert metrics.weighted_average_precision(y, score, a) == pytest.approx(0.844444, abs=1e-6)


@pytest.mark.parametrize("seed", range(5))
def test_metrics_agree_with_fairlearn_and_scikit_learn(seed):
    fairlearn = pytest.importorskip("fairlearn.metrics")
    sklearn = pytest.importorskip("sklearn.metrics")
    y, a, score, y_pred = sample_predictions(seed)
    by_group = [sklearn.balanced_accuracy_score(y[a == g], y_pred[a == g]) for g in (0, 1)]
    eo = fairlearn.equalized_odds_difference(y, y_pred, sensitive_features=a, agg="mean")
    expected = [eo, abs(by_group[0] - by_group[1]), np.mean(by_group)]
    assert [metric(y, y_pred, a) for metric in GROUP_METRICS] == pytest.approx(expected)
    assert metrics.accuracy(y, y_pred) == pytest.approx(sklearn.accuracy_score(y, y_pred))
    weight = [y.sum() / (2 * y[a == g].sum()) if t else 1 for t, g in zip(y, a, strict=True)]
    ap = sklearn.average_precision_score(y, score, sample_weight=weight)
    assert metrics.weighted_average_precision(y, score, a) == pytest.approx(ap)


@pytest.mark.parametrize("seed", range(5))
def test_metrics_are_invariant_to_group_numbering_and_cell_sizes(seed):
    y, a, _, y_pred = sample_predictions(seed)
    repeated_rows = np.r_[np.arange(len(y)), np.flatnonzero((y == 1) & (a == 0))]
    for metric in GROUP_METRICS:
        assert metric(y, y_pred, 1 - a) == pytest.approx(metric(y, y_pred, a))
        assert metric(y[repeated_rows], y_pred[repeated_rows], a[repeated_rows]) == pytest.approx(
            metric(y, y_pred, a)
        )
    assert metrics.balanced_accuracy_difference(y, y_pred, a) <= metrics.equalized_odds(
        y, y_pred, a
    )


def test_empty_cell_makes_the_metrics_undefined():
    y = np.array([0, 0, 1])
    y_pred = np.array([0, 0, 1])
    a = np.array([0, 1, 0])
    assert all(math.isnan(metric(y, y_pred, a)) for metric in GROUP_METRICS)
    assert metrics.intervals(y, y_pred, a)["equalized_odds"].format_percent() == "undefined"
    assert "undefined" in metrics.report({"model": metrics.Predictions(y, a, y_pred)})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([0, 1], [0.2, 0.9], [0, 1]), "y_pred must hold only 0 and 1"),
        (([0, 1], [0, 1], [0, 1, 1]), "group has the shape"),
        (([0, math.nan], [0, 1], [0, 1]), "y_true must hold"),
        (([0, 1], [[0], [1]], [0, 1]), "y_pred has the shape"),
        (([0, 1], [0, 1], ["m", "metric"]), "group must hold"),
    ],
)
def test_error_names_the_invalid_argument(arguments, message):
    with pytest.raises(ValueError, match=message):
        metrics.equalized_odds(*arguments)


def test_ba_change_interval_matches_a_stratified_bootstrap():
    y, a, score, before = sample_predictions(0, 1000)
    after = (score - 0.5 * a > -0.2).astype(int)
    rng = np.random.default_rng(1)
    cells = [np.flatnonzero(2 * y + a == cell) for cell in range(4)]
    changes = []
    for _ in range(600):
        rows = np.concatenate([rng.choice(cell, len(cell)) for cell in cells])
        ba = [metrics.balanced_accuracy(y[rows], model[rows], a[rows]) for model in (before, after)]
        changes.append(ba[1] - ba[0])
    actual = metrics.paired_difference(y, before, after, a, draws=10_000)
    for metric in GROUP_METRICS:
        assert actual[metric.__name__].value == pytest.approx(
            metric(y, after, a) - metric(y, before, a)
        )
    expected = np.quantile(changes, (0.025, 0.975))
    assert actual["balanced_accuracy"][1:] == pytest.approx(expected, abs=0.3 * np.std(changes))


def test_model_does_not_differ_from_itself():
    y, a, _, y_pred = sample_predictions(0)
    for change in metrics.paired_difference(y, y_pred, y_pred, a).values():
        assert change.value == 0
        assert change.low <= 0 <= change.high


def test_report_shows_the_change_and_each_cell_size_and_recall():
    y, biased, a = build_predictions((0.6, 0.9), (0.1, 0.4), 500)
    fair = build_predictions((0.75, 0.75), (0.25, 0.25), 500)[1]
    models = {"old": metrics.Predictions(y, a, biased), "new": metrics.Predictions(y, a, fair)}
    text = metrics.report(models, metrics.Names("Smiling", "Male", "ny", "ny"))
    assert re.search(r"change from old +-30\.0 \[", text)
    assert "Warning" not in text
    assert re.search(r"Smiling: y, Male: n +500 +60\.0 \[.*\] +75\.0 \[", text)
    assert "Warning" in metrics.report({"no": metrics.Predictions(y, a, 0 * y)})
    with pytest.raises(ValueError, match="same rows"):
        metrics.report(models | {"other": metrics.Predictions(y[::-1], a, fair)})


def test_golden_values_for_three_classes_and_three_groups():
    recall = np.array([(4, 3, 2), (3, 3, 3), (1, 2, 4)]) / 4
    actual = metrics.compute_metrics(recall, np.full((3, 3), 4))
    assert list(actual.values()) == pytest.approx([5 / 12, 1 / 12, 25 / 36, 25 / 36, 0.25])


def test_binary_and_general_metrics_match_the_papers_equations():
    for tpr, fpr in np.random.default_rng(0).random((20, 2, 2)):
        recall = np.stack([1 - fpr, tpr])
        sizes = np.ones((2, 2), int)
        tpr_gap = tpr[0] - tpr[1]
        fpr_gap = fpr[0] - fpr[1]
        expected = [
            (abs(tpr_gap) + abs(fpr_gap)) / 2,
            abs(tpr_gap - fpr_gap) / 2,
            np.mean(tpr + 1 - fpr) / 2,
        ]
        for actual in (
            metrics.compute_metrics(recall, sizes),
            metrics.compute_binary_metrics(tpr=tpr, tnr=1 - fpr),
            metrics.compute_general_metrics(recall, sizes),
        ):
            assert [actual[metric.__name__] for metric in GROUP_METRICS] == pytest.approx(expected)


def test_weighted_cell_recalls_match_hand_computed_values():
    y, prediction, a = [0, 0, 0, 1, 1, 1], [0, 1, 0, 1, 0, 1], [0, 0, 1, 0, 1, 1]
    weights = np.array([3.0, 1, 2, 5, 4, 6])
    recall, sizes = metrics.compute_cell_recalls(y, prediction, a, weights=weights)
    assert sizes.tolist() == [[4, 2], [5, 10]]
    assert recall.tolist() == [[0.75, 1], [1, 0.6]]


def test_weighted_average_precision_equals_that_of_repeated_rows():
    rng = np.random.default_rng(0)
    y, a = rng.integers(2, size=(2, 60))
    score = rng.normal(y)
    counts = rng.integers(1, 5, 60)
    expected = metrics.weighted_average_precision(*np.repeat([y, score, a], counts, axis=1))
    assert metrics.weighted_average_precision(y, score, a, counts) == pytest.approx(expected)
