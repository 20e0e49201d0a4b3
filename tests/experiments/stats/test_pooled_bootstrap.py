"""The noise floor, each cell's interval, and a change over seeds."""

import math

import numpy as np
import pytest
from cells import make_predictions

import metrics
from experiments import stats
from experiments.stats.bootstrap import compute_t_margin, distribute_unknown_group

FAIR_RECALL = np.full((2, 2), 0.85)
SIZES = np.array([[130, 40, 70, 70, 220], [210, 340, 230, 90, 420], [70, 90, 80, 20, 420]])


def make_arguments(recall, sizes):
    """Return y_true, y_pred and group with this `recall`."""
    p = make_predictions(recall, sizes)
    return p.y, p.prediction, p.a


def test_noise_floor_is_the_95th_percentile_of_a_fair_models_eo():
    fair_recalls = np.random.default_rng(0).binomial(SIZES, 0.8, (5000, 3, 5)) / SIZES
    expected = np.quantile(np.ptp(fair_recalls, axis=2).mean(axis=1), 0.95)
    assert stats.noise_floor(*make_arguments(0.8, SIZES)) == pytest.approx(expected, rel=0.05)


def test_lower_bound_of_eo_is_its_value_minus_the_noise_floor():
    arguments = make_arguments(np.linspace(0.55, 0.92, 5), SIZES)
    eo = metrics.intervals(*arguments)["equalized_odds"]
    assert eo.low == pytest.approx(eo.value - stats.noise_floor(*arguments))


def test_t_margin_over_seeds_is_added_in_quadrature():
    sizes = np.full((2, 2), 1000)
    models = [make_predictions(recall, sizes) for recall in (0.70, 0.71, 0.72, 0.80, 0.83, 0.86)]
    samples = metrics.sample_bootstrap(models)
    value, low, high = metrics.compute_change_estimates(samples)["balanced_accuracy"]
    margin = 4.302653 * 0.02 / math.sqrt(3)  # The changes are 0.10, 0.12 and 0.14.
    expected = 0.12, 0.12 - math.hypot(value - low, margin), 0.12 + math.hypot(high - value, margin)
    y, a = models[0].y, models[0].a
    predictions = [p.prediction for p in models]
    changes = stats.change_over_seeds(y, predictions[:3], predictions[3:], a)
    assert changes["balanced_accuracy"] == pytest.approx(expected)
    assert list(changes) == [*metrics.HEADINGS, "worst_group_accuracy"]
    with pytest.raises(ValueError, match=r"befores has 3.*afters has 2"):
        stats.change_over_seeds(y, predictions[:3], predictions[4:], a)


def test_duplicating_a_persons_row_does_not_narrow_an_interval():
    arguments = make_arguments(FAIR_RECALL, 40)
    y, prediction, a = (np.tile(column, 5) for column in arguments)
    person = np.tile(np.arange(160), 5)
    expected = np.array(stats.recall_intervals(*arguments))
    assert stats.recall_intervals(y, prediction, a, person=person) == pytest.approx(expected)
    noise_floor = stats.noise_floor(y, prediction, a, person=person)
    assert noise_floor == pytest.approx(stats.noise_floor(*arguments))
    changes = stats.change_over_seeds(y, [y], [prediction], a, person=person)
    assert changes == metrics.paired_difference(y, y, prediction, a, person=person)


def test_unknown_group_is_distributed_in_proportion_to_the_known_cells():
    recall = np.array([[0.5, 1.0, 0.25], [np.nan, np.nan, 0.7]])
    sizes = np.array([[30, 10, 80], [0, 0, 10]])
    pooled_recall, pooled_sizes = distribute_unknown_group(recall, sizes)
    assert pooled_sizes.tolist() == [[30 + 60, 10 + 20], [5, 5]]
    np.testing.assert_allclose(pooled_recall, [[(15 + 15) / 90, (10 + 5) / 30], [0.7, 0.7]])


def test_t_margin_matches_the_tabulated_quantile():
    assert compute_t_margin(np.array([1.0, 2, 3])) == pytest.approx(4.302653 / math.sqrt(3))
