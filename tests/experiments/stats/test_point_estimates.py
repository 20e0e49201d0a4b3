"""Metrics without intervals, for any number of classes and groups."""

import numpy as np
import pytest
from cells import make_predictions_from_counts, sample_predictions

import metrics
from experiments import stats

NAMES = metrics.Names("Age", "Region", ["young", "middle", "old"], ["north", "east", "south"])
GAP_KEYS = ["equalized_odds", "equalized_odds_max", "balanced_accuracy_difference"]
RECALL_KEYS = [*GAP_KEYS, "balanced_accuracy", "worst_group_accuracy"]


def test_three_classes_and_three_groups_match_hand_computed_values():
    summary = stats.summarize(make_predictions_from_counts([(4, 3, 2), (3, 3, 3), (1, 2, 4)], 4))
    expected = [5 / 12, 0.75, 1 / 12, 25 / 36, 0.25]
    assert [summary[key] for key in RECALL_KEYS] == pytest.approx(expected)
    assert summary["recall"] == [[1, 0.75, 0.5], [0.75] * 3, [0.25, 0.5, 1]]


def test_summary_equals_the_core_functions():
    p = sample_predictions(0, 2, 2)
    summary = stats.summarize(p)
    for name in ("equalized_odds", "balanced_accuracy_difference", "balanced_accuracy"):
        assert summary[name] == getattr(metrics, name)(p.y, p.prediction, p.a)
    assert summary["accuracy"] == np.mean(p.y == p.prediction)
    expected_precision = metrics.weighted_average_precision(p.y, p.score, p.a)
    assert summary["weighted_average_precision"] == expected_precision
    assert summary["cell_counts"] == np.bincount(2 * p.y + p.a).tolist()


@pytest.mark.parametrize("group_count", [2, 5])
def test_binary_metrics_match_fairlearn(group_count):
    fairlearn = pytest.importorskip("fairlearn.metrics")
    p = sample_predictions(0, 2, group_count)
    summary = stats.summarize(p)
    columns = dict(y_true=p.y, y_pred=p.prediction, sensitive_features=p.a)
    expected = {
        "equalized_odds": fairlearn.equalized_odds_difference(**columns, agg="mean"),
        "equalized_odds_max": fairlearn.equalized_odds_difference(**columns),
        "demographic_parity_difference": fairlearn.demographic_parity_difference(**columns),
        "demographic_parity_ratio": fairlearn.demographic_parity_ratio(**columns),
        "equal_opportunity_difference": fairlearn.true_positive_rate_difference(**columns),
    }
    assert {key: summary[key] for key in expected} == pytest.approx(expected)


@pytest.mark.parametrize(("class_count", "group_count"), [(2, 3), (4, 2), (3, 5)])
def test_recall_auc_and_ap_match_scikit_learn(class_count, group_count):
    from sklearn.metrics import average_precision_score, recall_score, roc_auc_score

    y, a, prediction, score, *_ = p = sample_predictions(1, class_count, group_count)
    summary = stats.summarize(p)
    if class_count > 2:
        score = np.exp(score) / np.exp(score).sum(axis=1, keepdims=True)
    selection_rates = []
    for g in range(group_count):
        recall = recall_score(y[a == g], prediction[a == g], average=None)
        assert [row[g] for row in summary["recall"]] == pytest.approx(recall)
        area = roc_auc_score(y[a == g], score[a == g], multi_class="ovr")
        assert summary["auc"][g] == pytest.approx(area)
        selection_rates.append([np.mean(prediction[a == g] == k) for k in range(class_count)])
    largest_gap = np.ptp(selection_rates, axis=0).max()
    assert summary["demographic_parity_difference"] == pytest.approx(largest_gap)
    precisions = []
    for k in range(class_count) if class_count > 2 else [1]:
        group_positive_counts = np.bincount(a[y == k])[a]
        weights = np.where(y == k, np.sum(y == k) / (group_count * group_positive_counts), 1)
        class_score = score[:, k] if class_count > 2 else score
        precisions.append(average_precision_score(y == k, class_score, sample_weight=weights))
    assert summary["weighted_average_precision"] == pytest.approx(np.mean(precisions))


def test_calibration_error_is_the_weighted_gap_over_ten_bins():
    # The bins contain 0.11 and 0.19 with one positive; 0.21 with none; 0.95 and 1 with one.
    y = np.array([1, 0, 0, 1, 0])
    probability = np.array([0.11, 0.19, 0.21, 0.95, 1])
    assert stats.calibration_error(y, probability) == pytest.approx((0.7 + 0.21 + 0.95) / 5)
    multiclass = [[0.72, 0.18, 0.1], [0.1, 0.15, 0.75], [0.3, 0.4, 0.3]]
    assert stats.calibration_error([0, 1, 1], multiclass) == pytest.approx((0.47 + 0.6) / 3)
    with pytest.raises(ValueError, match="not probabilities"):
        stats.calibration_error(y, probability + 1)


def test_calibration_error_uses_the_specified_scale():
    p = sample_predictions(0, 2, 2)
    probability = 1 / (1 + np.exp(-p.score))
    expected = [stats.calibration_error(p.y[p.a == g], probability[p.a == g]) for g in (0, 1)]
    assert stats.summarize(p)["calibration_error"] == pytest.approx(expected)
    summary = stats.summarize(p._replace(score=probability), scale="probability")
    assert summary["calibration_error"] == expected
    assert np.isnan(stats.summarize(p, scale="unknown")["calibration_error"]).all()


def test_softmax_does_not_overflow():
    assert stats.probabilities(np.array([[1000.0, 0, -1000]])).tolist() == [[1, 0, 0]]


@pytest.mark.parametrize("seed", range(5))
def test_metrics_are_invariant_to_permuting_classes_groups_and_rows(seed):
    p = sample_predictions(seed, 4, 5)
    rng = np.random.default_rng(seed)
    classes, groups, rows = (rng.permutation(count) for count in (4, 5, len(p.y)))
    columns = [classes[p.y], groups[p.a], classes[p.prediction], p.score[:, classes.argsort()]]
    before = stats.summarize(p)
    after = stats.summarize(metrics.Predictions(*(column[rows] for column in columns)))
    other_keys = ["accuracy", "demographic_parity_difference", "weighted_average_precision"]
    for key in RECALL_KEYS + other_keys:
        assert after[key] == pytest.approx(before[key])
    assert np.array(after["auc"])[groups] == pytest.approx(before["auc"])


def test_empty_cell_is_skipped_with_three_groups():
    sizes = [(4, 4, 0), (4, 4, 4), (4, 4, 4)]
    p = make_predictions_from_counts([(4, 2, 0), (3, 3, 1), (4, 4, 4)], sizes)
    summary = stats.summarize(p._replace(score=np.eye(3)[p.y]), NAMES)
    expected = [1 / 3, 0.5, 7 / 24, 25 / 32, 0.25]
    assert [summary[key] for key in RECALL_KEYS] == pytest.approx(expected)
    assert summary["weighted_average_precision"] == pytest.approx(1)
    empty_warning, _ = stats.list_cell_warnings(stats.ModelEvaluation(p, NAMES))
    assert "empty" in empty_warning and "Age: young, Region: south" in empty_warning
    for estimates in (
        metrics.intervals(p.y, p.prediction, p.a),
        metrics.paired_difference(p.y, p.y, p.prediction, p.a),
    ):
        assert all(low < value < high for value, low, high in estimates.values())


def test_gaps_are_undefined_if_a_class_occurs_in_one_group():
    sizes = [(4, 0, 0), (4, 4, 4), (4, 4, 4)]
    p = make_predictions_from_counts([(4, 0, 0), (3, 3, 1), (4, 4, 4)], sizes)
    summary = stats.summarize(p)
    assert np.isnan([summary[key] for key in GAP_KEYS]).all()
    assert summary["balanced_accuracy"] == pytest.approx(23 / 28)
    assert "EO is undefined" in stats.report({"m": p})


def test_names_add_cells_for_a_class_or_group_with_no_rows():
    p = make_predictions_from_counts([(4, 2), (3, 3)], 4)
    summary = stats.summarize(p, NAMES)
    assert summary["cell_counts"] == [4, 4, 0, 4, 4, 0, 0, 0, 0]
    assert summary["equalized_odds"] == stats.summarize(p)["equalized_odds"] == 0.25
    with pytest.raises(ValueError, match="names"):
        stats.summarize(sample_predictions(0, 4, 2), NAMES)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("names", "score_shape"), [(None, (0,)), (NAMES, (0, 3))])
def test_every_metric_is_undefined_with_no_rows(names, score_shape):
    empty = np.zeros(0, int)
    p = metrics.Predictions(empty, empty, empty, np.zeros(score_shape))
    summary = stats.summarize(p, names)
    assert not any(summary.pop("cell_counts"))
    assert all(np.isnan(value).all() for value in summary.values())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([-1, 1], [0, 1], [0, 1]), "`y_true > 0`"),
        (([0, 1], [0, 1], np.array([-1, 1])), "`group > 0`"),
        (([0, 1], [12, 97], [0, 1]), "y_pred"),
        (([0, 1], [0, 1], [0, 10**12]), "group"),
        (([0, 99], [0, 1], [0, 99]), "5000"),
    ],
)
def test_signs_integer_scores_and_identifiers_are_rejected_as_labels(arguments, message):
    with pytest.raises(ValueError, match=message):
        metrics.equalized_odds(*arguments)


def test_weighted_ap_uses_only_the_groups_with_positives():
    y, score, a = [1, 1, 1, 0], [0.9, 0.8, 0.1, 0.5], [1, 1, 2, 0]
    assert metrics.weighted_average_precision(y, score, a) == pytest.approx(0.5 + 0.5 * 3 / 4)


def test_one_score_column_is_rejected_for_three_classes():
    with pytest.raises(ValueError, match="score"):
        metrics.weighted_average_precision([0, 1, 2], [0.1, 0.2, 0.3], [0, 1, 0])
    with pytest.raises(ValueError, match="score"):
        stats.auc([0, 1, 2], [0.1, 0.2, 0.3])


def test_weighted_summary_equals_that_of_repeated_rows():
    p = sample_predictions(0, 2, 3)
    counts = np.random.default_rng(0).integers(1, 4, len(p.y))
    repeated = metrics.Predictions(*(np.repeat(column, counts) for column in p[:4]))
    actual = stats.summarize(p._replace(weight=counts.astype(float)))
    expected = stats.summarize(repeated)
    for key in [*RECALL_KEYS, "accuracy", "recall"]:
        np.testing.assert_allclose(actual[key], expected[key])


def test_summary_counts_the_rows_of_unknown_group():
    p = sample_predictions(0, 2, 2)
    a = np.where(np.arange(len(p.y)) < 7, -1, p.a)
    assert stats.summarize(p._replace(a=a))["unknown_group"] == 7
