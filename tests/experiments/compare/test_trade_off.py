"""A comparison's plot of EO against BA."""

import numpy as np
import pytest
from scipy import stats

import metrics
from experiments.compare.results import RunGroup
from experiments.plots.trade_off import TradeOffSeries, plot_trade_off, sort_by_swept_weight
from metrics import Estimate


@pytest.mark.parametrize(
    ("weights", "expected_indices"),
    [
        ([dict(alpha=alpha, beta=1) for alpha in (10, 1e-5, 3)], [1, 2, 0]),
        ([dict(alpha=1, beta=1), dict(alpha=1, beta=2), dict(alpha=3, beta=1)], []),
        ([dict(beta=5)], []),
        ([{}], []),
        ([], []),
    ],
)
def test_candidates_are_ordered_only_if_one_weight_varies(weights, expected_indices):
    assert sort_by_swept_weight(weights) == expected_indices


def test_collapsed_candidate_is_counted_and_does_not_widen_the_axes():
    candidates = [({"beta": 1}, (0.8, 0.1)), ({"beta": 10}, (0.5, 0.0))]
    series = [TradeOffSeries("_$mmd$", Estimate(0.8, 0.8, 0.8), Estimate(0.1, 0, 0.2), candidates)]
    (axes,) = plot_trade_off("data", series, np.zeros((0, 2))).axes
    assert axes.get_xlim() == pytest.approx((77, 80.5))
    assert axes.get_title("right").endswith(": 1.")
    assert [text.get_text() for text in axes.get_legend().get_texts()] == ["_$mmd$"]


def test_error_bars_span_the_intervals_and_are_within_the_axes():
    series = [TradeOffSeries("odds", Estimate(0.75, 0.625, 0.875), Estimate(0.25, 0.125, 0.5))]
    (axes,) = plot_trade_off("data", series, np.zeros((0, 2))).axes
    bars = [line.get_xydata().tolist() for line in axes.lines[:2]]
    assert bars == [[[62.5, 25], [87.5, 25]], [[75, 12.5], [75, 50]]]
    assert all(axes.viewLim.contains(*point) for bar in bars for point in bar)


def test_interval_of_the_mean_covers_test_data_and_seeds(run):
    groups = [RunGroup([run(seed=seed)]) for seed in (0, 1)]
    singles = np.array([group.estimate_mean("balanced_accuracy") for group in groups])
    (p,) = groups[0].predictions
    assert singles[0] == pytest.approx(
        metrics.intervals(p.y, p.prediction, p.a)["balanced_accuracy"]
    )
    margin = stats.t.ppf(0.975, 1) * stats.sem(singles[:, 0])
    value, low, _ = singles.mean(axis=0)
    both = RunGroup([group.directories[0] for group in groups]).estimate_mean("balanced_accuracy")
    assert both[:2] == pytest.approx((value, max(0, value - np.hypot(value - low, margin))))
    assert margin > 0
