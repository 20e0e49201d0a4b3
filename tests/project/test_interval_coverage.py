"""The coverage simulation, with few repeats and replicates."""

import runpy
from types import SimpleNamespace

import numpy as np
import pytest
from support import ROOT

import metrics
from experiments import stats

simulation = SimpleNamespace(**runpy.run_path(str(ROOT / "scripts/interval_coverage.py")))
METRIC_HEADINGS = list(simulation.METRIC_HEADINGS.values())
MIN_COVERAGE = 0.85  # With 50 repeats, a coverage of 95% has a standard error of 0.03.


def measure_case(table, case, repeats=50):
    return simulation.measure_coverage(simulation.TABLES[table][case], repeats, draws=300)


@pytest.mark.parametrize(
    ("table", "case"), [("model", "TPR 0.95, TNR 0.2"), ("change", "TPR and TNR swapped")]
)
def test_accuracy_interval_includes_the_variance_of_cell_sizes(table, case):
    assert measure_case(table, case, repeats=120)["Accuracy"] >= 0.9


@pytest.mark.parametrize(
    ("table", "case"),
    [
        ("model", "gap"),
        ("model", "fair"),
        ("model", "3 × 5, fair"),
        ("model", "fixed cells of 3, gap"),
        ("model", "60 people, fair"),
        ("model", "unknown group, equal recall"),
        ("change", "gap closed"),
        ("change", "fixed cells of 3, gap closed"),
        ("change", "60 people, gap closed"),
    ],
)
def test_every_interval_has_nominal_coverage(table, case):
    assert min(measure_case(table, case).values()) >= MIN_COVERAGE


def test_eo_change_interval_is_less_than_twice_as_wide_as_the_percentile_interval():
    assert 1 <= measure_case("change", "gap halved", repeats=5)["EO width / percentile"] < 2


def test_intervals_undercover_if_person_is_omitted():
    assert max(measure_case("unclustered", "60 people, fair", repeats=30).values()) < 0.8


def test_change_over_seeds_needs_the_t_term_for_coverage():
    results = measure_case("seeds", "no change, SD 0.04", repeats=30)
    assert min(results[heading] for heading in METRIC_HEADINGS) >= MIN_COVERAGE
    assert results["EO without t term"] < results["EO"]


def test_rates_are_covered_and_a_model_at_its_limit_rarely_passes_strict():
    for heading, frequency in measure_case("rates", "clustered", repeats=30).items():
        if heading.endswith("--strict"):
            assert frequency <= 0.15, heading
        else:
            assert frequency >= 0.8, heading


@pytest.mark.parametrize("max_rows", [1, 10])
def test_cell_sizes_vary_around_the_population_proportions(max_rows):
    population = simulation.Population(np.array([[4, 1], [2, 3]]), 1000, max_rows)
    rng = np.random.default_rng(0)
    proportions = []
    for _ in range(100):
        y, a, _ = simulation.sample_rows(population, rng)
        proportions.append(np.bincount(2 * y + a) / len(y))
    assert np.mean(proportions, axis=0) == pytest.approx([0.4, 0.1, 0.2, 0.3], abs=0.01)
    assert np.std(proportions, axis=0).min() > 0.005


def test_true_rates_match_the_binormal_closed_form():
    rates = simulation.compute_true_rates(simulation.ScorePopulation((0.2, 0.5), (2.0, 2.0)))
    assert rates["recall"] == pytest.approx(0.841)  # Φ(1)
    assert rates["auc"][:2] == pytest.approx(0.921)  # Φ(√2)
    assert rates["calibration"] == pytest.approx(0)


def test_command_prints_only_the_selected_tables(capsys):
    simulation.main(["int8", "slices", "--repeats", "1"])
    tables = capsys.readouterr().out.strip().split("\n\n")
    assert [table.split()[0] for table in tables] == ["int8", "slices"]


@pytest.mark.parametrize("argument", ["--repeats=0", "--draws=1", "missing"])
def test_invalid_argument_is_named_in_the_error(argument, capsys):
    with pytest.raises(SystemExit):
        simulation.main([argument])
    assert argument in capsys.readouterr().err


def test_balanced_accuracy_interval_includes_the_proportion_of_unknown_groups():
    """Known rows are all correct and unknown rows all wrong, so only their proportion varies."""
    y = np.arange(2000) % 2
    a = np.where(np.arange(2000) < 1000, np.arange(2000) // 2 % 2, -1)
    predictions = metrics.Predictions(y, a, np.where(a < 0, 1 - y, y))
    names = metrics.Names("y", "a", ["no", "yes"], ["f", "m"])
    estimate = stats.ModelEvaluation(predictions, names).estimates["balanced_accuracy"]
    binomial_margin = 1.96 * (0.25 / 2000) ** 0.5
    assert estimate == pytest.approx((0.5, 0.5 - binomial_margin, 0.5 + binomial_margin), abs=0.004)
