"""The confidence intervals of one model, and of a paired change."""

import math

import numpy as np
import pytest

import metrics

CELEBA_SIZES = np.array([[1266, 225], [306, 1203]])
UNFAIR_RECALL = np.array([[0.93, 0.72], [0.70, 0.92]])
FAIR_RECALL = np.full((2, 2), 0.85)


def build_predictions(recall, sizes):
    """Return y, predictions and groups with this `recall`, rounded to whole rows."""
    y, a = np.divmod(np.repeat(np.arange(sizes.size), sizes.ravel()), sizes.shape[1])
    index_in_cell = np.concatenate([np.arange(size) for size in sizes.ravel()])
    is_correct = index_in_cell < np.round(recall * sizes)[y, a]
    return y, np.where(is_correct, y, (y + 1) % len(sizes)), a


def compute_recall_intervals(y, prediction, a, draws=2000, person=None):
    """Return the bounds of each cell's interval (K, G, 2)."""
    model = metrics.Predictions(y, a, prediction, person=person)
    samples = metrics.sample_bootstrap([model], draws=draws)
    return np.quantile(samples.recall[:, 0], metrics.INTERVAL_QUANTILES, axis=0).transpose(1, 2, 0)


def test_cell_interval_is_the_jeffreys_interval():
    stats = pytest.importorskip("scipy.stats")
    sizes = np.array([[10, 40], [5, 200]])
    correct_counts = np.array([[7, 10], [5, 150]])
    actual = compute_recall_intervals(
        *build_predictions(correct_counts / sizes, sizes), draws=40_000
    )
    for k, g in np.ndindex(2, 2):
        low, high = stats.beta.ppf(
            [0.025, 0.975], correct_counts[k, g] + 0.5, (sizes - correct_counts)[k, g] + 0.5
        )
        assert actual[k][g] == pytest.approx((low, high), abs=0.006)


def test_intervals_match_the_normal_approximation_without_ties():
    sizes = np.array([[4000, 1000], [2000, 3000]])
    recall = np.array([[0.9, 0.5], [0.8, 0.7]])
    variance = recall * (1 - recall) / sizes
    y, prediction, a = build_predictions(recall, sizes)
    errors = {
        "equalized_odds": math.sqrt(variance.sum()) / 2,
        "balanced_accuracy_difference": math.sqrt(variance.sum()) / 2,
        "balanced_accuracy": math.sqrt(variance.sum()) / 4,
        "accuracy": math.sqrt(0.78 * 0.22 / sizes.sum()),
        "worst_group_accuracy": math.sqrt(variance[0, 1]),
    }
    true_values = dict(zip(errors, [0.25, 0.25, 0.725, 0.78, 0.5], strict=True))
    estimates = metrics.intervals(y, prediction, a)
    change = metrics.paired_difference(y, y, prediction, a)
    for name, error in errors.items():
        expected = true_values[name] + 1.96 * error * np.array([0, -1, 1])
        assert estimates[name] == pytest.approx(expected, abs=0.7 * error)
        perfect = 0 if name in ("equalized_odds", "balanced_accuracy_difference") else 1
        assert change[name] == pytest.approx(expected - perfect, abs=0.3 * error)


def test_small_cells_do_not_shrink_the_ba_interval_toward_half():
    ba = metrics.intervals(*build_predictions(0.75, np.full((7, 15), 4)))["balanced_accuracy"]
    assert ba.value == 0.75
    assert 0.77 < ba.high < 0.8


def test_worst_group_upper_bound_has_a_bonferroni_correction():
    worst = metrics.intervals(*build_predictions(0.5, np.full((3, 5), 400)), draws=20_000)
    assert worst["worst_group_accuracy"].high == pytest.approx(0.5 + 2.93 * 0.025, abs=0.005)


def test_only_insignificant_gaps_are_collapsed():
    noise = np.random.default_rng(0).normal(0, 0.01, (1000, 1, 2, 3))
    recall = np.array([[[0.50, 0.51, 0.52], [0.9, 0.7, 0.8]]])
    ties = metrics.collapse_insignificant_gaps(recall, noise)
    assert ties["equalized_odds"][0] == pytest.approx(np.array([[0.51] * 3, recall[0, 1]]))
    assert ties["worst_group_accuracy"][0] == pytest.approx(np.array([[0.5] * 3, recall[0, 1]]))
    assert ties["balanced_accuracy_difference"] == pytest.approx(recall)
    near = np.array([[[0.5, 0.535, 0.56], [0.9, 0.9, 0.9]]])  # Noise in two cells can make 0.035.
    ties = metrics.collapse_insignificant_gaps(near, noise)
    assert ties["worst_group_accuracy"][0, 0].tolist() == [0.5, 0.5, 0.56]
    opposed = np.array([[[0.5, 0.7, 0.6], [0.9, 0.72, 0.8]]])
    tied_means = metrics.collapse_insignificant_gaps(opposed, noise)["balanced_accuracy_difference"]
    assert np.ptp(tied_means.mean(axis=1)) == pytest.approx(0)


def test_swapping_the_models_negates_the_interval():
    y, before, a = build_predictions(UNFAIR_RECALL, CELEBA_SIZES)
    after = build_predictions(FAIR_RECALL, CELEBA_SIZES)[1]
    forward = metrics.paired_difference(y, before, after, a)["equalized_odds"]
    backward = metrics.paired_difference(y, after, before, a)["equalized_odds"]
    assert forward == pytest.approx((-backward.value, -backward.high, -backward.low), abs=0.005)
    assert forward.high < 0 < backward.low


def test_change_is_defined_for_more_classes_than_groups():
    y, prediction, a = build_predictions(
        np.array([[1, 0.5], [1, 1], [0.5, 0.5]]), np.full((3, 2), 10)
    )
    change = metrics.paired_difference(y, y, np.minimum(prediction, 1), a)
    assert change["equalized_odds"].value == pytest.approx(0.5 / 3)
    no_change = metrics.paired_difference(y, 0 * y, 0 * y, a)
    assert no_change["balanced_accuracy"].low <= 0 <= no_change["balanced_accuracy"].high


def compute_all_intervals(y, before, after, a, person):
    return [
        metrics.intervals(y, after, a, person=person),
        compute_recall_intervals(y, after, a, person=person).tolist(),
        metrics.paired_difference(y, before, after, a, person=person),
    ]


def build_two_models(sizes):
    y, before, a = build_predictions(UNFAIR_RECALL, sizes)
    after = np.where(np.random.default_rng(0).random(len(y)) < 0.85, y, 1 - y)
    return y, before, after, a


def compute_eo_change_naively(samples):
    """Compute the interval of docs/intervals.md, for one model before and one after."""

    def compute_eo(recall):
        return np.ptp(recall, axis=-1).mean(axis=-1)

    observed = samples.observed
    noise = samples.recall - observed
    ties = metrics.collapse_insignificant_gaps(observed, noise)["equalized_odds"]
    before, after = (
        compute_eo(samples.recall[:, design_effect]) - compute_eo(observed[design_effect])
        for design_effect in (0, 1)
    )
    tied_before, tied_after = (
        compute_eo(ties[design_effect] + noise[:, design_effect]) - compute_eo(ties[design_effect])
        for design_effect in (0, 1)
    )
    errors = [after - before, before - after, tied_after - before, after - tied_before]
    if samples.is_clustered:
        errors.append(tied_after - (before - 2 * before.mean()))
        errors.append((after - 2 * after.mean()) - tied_before)
    value = compute_eo(observed[1]) - compute_eo(observed[0])
    low = min(value - np.quantile(error, 0.975) for error in errors)
    high = max(value - np.quantile(error, 0.025) for error in errors)
    return value, low, high


@pytest.mark.parametrize("by_person", [False, True])
def test_change_interval_matches_a_naive_loop(by_person):
    rng = np.random.default_rng(0)
    for _ in range(10):
        sizes = rng.integers(5, 60, (2, 2))
        y, before, a = build_predictions(rng.uniform(0.4, 1, (2, 2)), sizes)
        after = build_predictions(rng.uniform(0.4, 1, (2, 2)), sizes)[1]
        person = np.arange(len(y)) // 3 if by_person else None
        models = [
            metrics.Predictions(y, a, prediction, person=person) for prediction in (before, after)
        ]
        samples = metrics.sample_bootstrap(models, draws=500)
        actual = metrics.compute_change_estimates(samples)["equalized_odds"]
        assert actual == pytest.approx(compute_eo_change_naively(samples))


def test_one_row_per_person_equals_no_person_column():
    rows = build_two_models(np.full((2, 2), 40))
    assert compute_all_intervals(*rows, [f"p{i}" for i in range(160)]) == compute_all_intervals(
        *rows, None
    )


@pytest.mark.parametrize("size", [8, 2000])  # 4 · 2000 exceeds MAX_WEIGHT_BUCKETS.
def test_duplicated_rows_of_a_person_do_not_narrow_the_intervals(size):
    y, before, after, a = build_two_models(np.full((2, 2), size))
    person = np.arange(len(y))
    copies = [np.tile(column, 5) for column in (y, before, after, a, person)]
    reference = compute_all_intervals(y, before, after, a, None)
    for expected, actual in zip(reference, compute_all_intervals(*copies), strict=True):
        if isinstance(expected, dict):
            assert np.ptp(actual["equalized_odds"]) > 0.85 * np.ptp(expected["equalized_odds"])
            expected = expected["balanced_accuracy"]
            actual = actual["balanced_accuracy"]
        assert np.ravel(actual) == pytest.approx(np.ravel(expected), abs=0.15 / math.sqrt(size))


def test_unequal_clusters_match_a_naive_bootstrap():
    correct_counts = np.array([9, 0, 1, 2, 1])
    rows = np.array([10, 4, 1, 2, 3])
    rng = np.random.default_rng(1)
    design_effect = (rows**2).sum() / rows.sum()
    replicates = []
    for _ in range(10_000):
        weights = rng.exponential(size=5)
        prior_correct, prior_incorrect = rng.gamma(0.5, size=2)
        replicates.append(
            (weights @ correct_counts + prior_correct * design_effect)
            / (weights @ rows + (prior_correct + prior_incorrect) * design_effect)
        )
    person = np.repeat(range(5), rows)
    prediction = np.concatenate(
        [np.arange(n) < k for k, n in zip(correct_counts, rows, strict=True)]
    )
    y = np.ones(20, int)
    actual = compute_recall_intervals(y, prediction, 0 * y, 10_000, person=person)[1][0]
    assert actual == pytest.approx(np.quantile(replicates, (0.025, 0.975)), abs=0.015)


def test_person_has_one_weight_across_cells():
    person = np.tile(np.arange(400), 4)
    y, a = np.divmod(np.repeat(range(4), 400), 2)
    prediction = np.where(person < 200, y, 1 - y)
    actual = metrics.intervals(y, prediction, a, person=person)
    assert actual["balanced_accuracy"].high == pytest.approx(0.5 + 1.96 * 0.5 / 20, abs=0.005)
    assert actual["equalized_odds"].high < 0.01


def test_intervals_are_invariant_to_row_order_and_person_identifiers():
    y, before, after, a = build_two_models(np.full((2, 2), 60))
    rng = np.random.default_rng(0)
    person = rng.integers(50, size=240)
    order = rng.permutation(240)
    renamed = [f"MRN-{7 * number % 50}" for number in person[order]]
    permuted = compute_all_intervals(y[order], before[order], after[order], a[order], renamed)
    assert permuted == compute_all_intervals(y, before, after, a, person)


@pytest.mark.parametrize("person", [[1, 1, 2], [1, 1, math.nan, 2], ["a", "a", None, "b"]])
def test_invalid_person_column_is_rejected(person):
    with pytest.raises(ValueError, match="person"):
        metrics.intervals([0, 0, 1, 1], [0, 0, 1, 1], [0, 1, 0, 1], person=person)


def test_accuracy_interval_is_binomial_when_tpr_and_tnr_differ():
    # With fixed cell sizes, the standard error would be 0.0047, not 0.0079.
    recall = np.array([[0.9, 0.9], [0.1, 0.1]])
    y, prediction, a = build_predictions(recall, np.full((2, 2), 1000))
    standard_error = math.sqrt(0.5 * 0.5 / 4000)
    expected = 0.5 + 1.96 * standard_error * np.array([0, -1, 1])
    actual = metrics.intervals(y, prediction, a, draws=4000)["accuracy"]
    assert actual == pytest.approx(expected, abs=0.2 * standard_error)


def test_accuracy_change_interval_matches_the_paired_standard_error():
    sizes = np.full((2, 2), 1000)
    y, before, a = build_predictions(np.array([[0.95, 0.95], [0.2, 0.2]]), sizes)
    _, after, _ = build_predictions(np.array([[0.3, 0.3], [0.95, 0.95]]), sizes)
    differences = (after == y).astype(int) - (before == y)
    standard_error = differences.std() / math.sqrt(len(y))
    expected = 0.05 + 1.96 * standard_error * np.array([0, -1, 1])
    actual = metrics.paired_difference(y, before, after, a, draws=4000)["accuracy"]
    assert actual == pytest.approx(expected, abs=0.2 * standard_error)


def test_accuracy_interval_has_nominal_coverage_when_tpr_and_tnr_differ():
    rng = np.random.default_rng(0)
    covered_count = 0
    for _ in range(200):
        y, a = rng.integers(2, size=(2, 300))
        is_correct = rng.random(300) < np.where(y == 1, 0.1, 0.95)
        estimate = metrics.intervals(y, np.where(is_correct, y, 1 - y), a, draws=300)["accuracy"]
        covered_count += estimate.low <= 0.525 <= estimate.high
    assert 182 <= covered_count <= 198


@pytest.mark.parametrize("rows_per_person", [1, 5])
def test_accuracy_interval_contains_the_normal_interval_with_few_replicates(rows_per_person):
    y = np.repeat(np.arange(400) % 2, rows_per_person)
    person = np.repeat(np.arange(400), rows_per_person)
    prediction = np.where(person < 300, y, 1 - y)
    estimate = metrics.intervals(y, prediction, person // 2 % 2, draws=3, person=person)["accuracy"]
    margin = 1.96 * math.sqrt(0.75 * 0.25 / 400)
    assert estimate.low <= 0.75 - margin + 1e-12
    assert estimate.high >= 0.75 + margin - 1e-12


def build_weighted_model():
    """Return a model of 800 rows, whose correct rows have the larger sampling weights."""
    y, prediction, a = build_predictions(UNFAIR_RECALL, np.full((2, 2), 200))
    weight = np.random.default_rng(0).uniform(1, 3, 800) + (y == prediction)
    return metrics.Predictions(y, a, prediction, weight=weight)


def test_weighted_bootstrap_has_the_weighted_recall_and_kishs_effective_size():
    p = build_weighted_model()
    samples = metrics.sample_bootstrap([p])
    for k, g in np.ndindex(2, 2):
        rows = (p.y == k) & (p.a == g)
        weights = p.weight[rows]
        recall = np.average(p.prediction[rows] == k, weights=weights)
        assert samples.recall[:, 0, k, g].mean() == pytest.approx(recall, abs=0.005)
        effective_size = weights.sum() ** 2 / (weights**2).sum()
        assert (samples.sizes / samples.weight_scales)[k, g] == pytest.approx(effective_size)


def test_weighted_accuracy_error_is_the_linearized_standard_error():
    p = build_weighted_model()
    is_correct = p.y == p.prediction
    residuals = is_correct - np.average(is_correct, weights=p.weight)
    expected = math.sqrt(((p.weight * residuals) ** 2).sum()) / p.weight.sum()
    assert metrics.sample_bootstrap([p]).accuracy_error == pytest.approx(expected)


def test_weighted_intervals_are_invariant_to_row_order():
    p = build_weighted_model()
    reversed_rows = metrics.Predictions(
        p.y[::-1], p.a[::-1], p.prediction[::-1], weight=p.weight[::-1]
    )
    actual = metrics.sample_bootstrap([reversed_rows]).recall
    np.testing.assert_allclose(actual, metrics.sample_bootstrap([p]).recall)
