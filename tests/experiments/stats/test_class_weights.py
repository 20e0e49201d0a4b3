"""Rates on a label sheet, whose rows are weighted by the inverse of their class's sampling rate."""

import math

import numpy as np
import pytest
from cells import make_names, sample_predictions
from sklearn.metrics import average_precision_score, roc_auc_score

import metrics
from experiments import stats


def sample_sheet_predictions(class_count):
    """Return predictions with probabilities, whose group is known more often in later classes."""
    p = sample_predictions(0, class_count, 2, row_count=900)
    is_known = np.random.default_rng(1).random(len(p.y)) < 0.2 + 0.3 * p.y
    return p._replace(a=np.where(is_known, p.a, -1), score=stats.probabilities(p.score))


def list_weights(p):
    return np.array([np.sum(p.y == k) / np.sum((p.y == k) & (p.a >= 0)) for k in p.y])


def compute_naive_rates(p, k, g):
    weights = list_weights(p)
    scores = p.score if p.score.ndim == 1 else p.score[:, k]
    rows = np.flatnonzero(p.a == g)
    counts = np.zeros((2, 2))
    residuals = np.zeros(10)
    for row in rows:
        counts[int(p.y[row] == k), int(p.prediction[row] == k)] += weights[row]
        residuals[int(10 * scores[row])] += weights[row] * (scores[row] - (p.y[row] == k))
    (tn, fp), (fn, tp) = counts
    return {
        "recall": tp / (tp + fn),
        "specificity": tn / (tn + fp),
        "precision": tp / (tp + fp),
        "npv": tn / (tn + fn),
        "selection": (tp + fp) / counts.sum(),
        "auc": roc_auc_score(p.y[rows] == k, scores[rows], sample_weight=weights[rows]),
        "calibration": np.abs(residuals).sum() / counts.sum(),
    }


def evaluate_model(p):
    return stats.ModelEvaluation(p, make_names(p), "probability")


@pytest.mark.parametrize("class_count", [2, 3])
def test_every_rate_matches_a_naive_weighted_loop(class_count):
    p = sample_sheet_predictions(class_count)
    model = evaluate_model(p)
    for g in (0, 1):
        for name, expected in compute_naive_rates(p, 1, g).items():
            rates = model.get_rates(stats.RATES[name], 1)
            assert rates.observed[g] == pytest.approx(expected), name
            low, high = np.quantile(rates.replicates[:, g], [0.1, 0.9])
            assert low < expected < high, name


def test_summary_is_weighted():
    p = sample_sheet_predictions(2)
    summary = evaluate_model(p).summary
    expected = [compute_naive_rates(p, 1, g) for g in (0, 1)]
    low, high = sorted(rates["selection"] for rates in expected)
    assert summary["demographic_parity_difference"] == pytest.approx(high - low)
    assert summary["demographic_parity_ratio"] == pytest.approx(low / high)
    assert summary["calibration_error"] == pytest.approx([r["calibration"] for r in expected])


def test_average_precision_is_weighted():
    p = sample_sheet_predictions(2)
    p = p._replace(a=np.minimum(p.a, 0))
    rows = p.a == 0
    weights = list_weights(p)[rows]
    expected = average_precision_score(p.y[rows], p.score[rows], sample_weight=weights)
    assert evaluate_model(p).summary["weighted_average_precision"] == pytest.approx(expected)


def test_leakage_and_amplification_match_repeated_rows():
    p = sample_predictions(0, 2, 2, row_count=4000)
    p = stats.select_rows(p, (p.y == p.a) | (np.arange(4000) % 3 == 0))
    rows = np.concatenate([np.arange(len(p.y)), *[np.flatnonzero(p.y == 0)] * 3])
    full = stats.select_rows(p, rows)
    groups = np.where(np.arange(len(rows)) < len(p.y), full.a, -1)
    amplification = stats.count_amplification(full.y, full.prediction, groups, names=make_names(p))
    assert amplification == pytest.approx(
        stats.count_amplification(full.y, full.prediction, full.a)
    )
    leakage = stats.compute_leakage(p.y, p.prediction, p.a, weights=np.take([4, 1], p.y))
    assert leakage == pytest.approx(stats.compute_leakage(full.y, full.prediction, full.a))


def test_precision_interval_matches_a_naive_bootstrap():
    p = sample_sheet_predictions(2)
    rng = np.random.default_rng(0)
    replicates = []
    for _ in range(2000):
        _, a, prediction, *_ = sample = stats.select_rows(p, rng.integers(900, size=900))
        tp, fp = (
            np.sum(rows & (a == 0) & (prediction == 1)) * rows.sum() / np.sum(rows & (a >= 0))
            for rows in (sample.y == 1, sample.y == 0)
        )
        replicates.append(tp / (tp + fp))
    _, *bounds = evaluate_model(p).get_rates(stats.RATES["precision"], 1).estimate_groups()[0]
    assert bounds == pytest.approx(np.quantile(replicates, [0.025, 0.975]), abs=0.025)


def test_precision_is_uncertain_if_the_sheet_has_no_false_positive_of_a_common_class():
    y = np.repeat([1, 0], [100, 10_000])
    a = np.where(np.arange(len(y)) < 200, np.arange(len(y)) % 2, -1)
    rates = evaluate_model(metrics.Predictions(y, a, y)).get_rates(stats.RATES["precision"], 1)
    value, low, _ = rates.estimate_groups()[0]
    assert value == 1
    assert low < 0.3


def test_rates_that_include_an_unsampled_class_are_undefined():
    p = sample_sheet_predictions(2)
    model = evaluate_model(p._replace(a=np.where(p.y == 1, p.a, -1)))
    for name in ("precision", "npv", "selection", "calibration"):
        assert np.isnan(model.get_rates(stats.RATES[name], 1).observed).all(), name
    assert math.isnan(model.summary["weighted_average_precision"])
    assert math.isnan(model.summary["demographic_parity_difference"])


def test_weighted_intervals_do_not_depend_on_row_order():
    p = sample_sheet_predictions(2)
    shuffled = stats.select_rows(p, np.random.default_rng(0).permutation(len(p.y)))
    first, second = (evaluate_model(q).get_rates(stats.RATES["npv"], 1) for q in (p, shuffled))
    assert first.replicates == pytest.approx(second.replicates)
