"""Leakage and bias amplification."""

import math
import re

import numpy as np
import pytest
from cells import make_names, make_predictions_from_counts, sample_predictions

from experiments import cli, stats
from experiments.reports.text import format_leakage
from experiments.stats.leakage import compute_macro_f1
from experiments.verdicts import Evaluation


def test_leakage_and_amplification_match_hand_computed_values():
    y, a = np.divmod(np.repeat(range(4), [400, 100, 100, 400]), 2)
    is_error = (y != a) & (np.arange(1000) % 2 == 0)
    prediction = np.where(is_error, a, y)
    assert stats.dataset_leakage(y, a) == pytest.approx(0.8)
    assert stats.dataset_leakage(y, a, flip=0.1) == pytest.approx(0.74)
    assert stats.model_leakage(prediction, a) == pytest.approx(0.9)
    assert stats.bias_amplification(y, prediction, a) == pytest.approx(0.16)
    assert stats.compute_leakage(y, prediction, a) == pytest.approx((0.8, 0.9, 0.16))


def test_amplification_flips_labels_until_macro_f1_equals_the_models():
    y, a = np.divmod(np.repeat(range(4), [600, 200, 40, 160]), 2)
    # Predicting a has the F1 scores 600/720 and 160/280, and a leakage of 1.
    flips = np.linspace(0, 0.5, 100_001)
    macro_f1 = (1 - flips) * (800 / (1600 - 600 * flips) + 200 / (400 + 600 * flips))
    flip = flips[abs(macro_f1 - (600 / 720 + 160 / 280) / 2).argmin()]
    label_leakage = 0.5 + ((600 / 640 + 160 / 360) / 2 - 0.5) * (1 - 2 * flip)
    assert stats.bias_amplification(y, a, a) == pytest.approx(1 - label_leakage, abs=1e-4)


def test_random_errors_have_no_amplification():
    rng = np.random.default_rng(0)
    y = rng.random(50_000) < 0.2
    a = y ^ (rng.random(50_000) < 0.15)
    prediction = y ^ (rng.random(50_000) < 0.2)
    assert stats.bias_amplification(y, prediction, a) == pytest.approx(0, abs=0.006)


def test_attacker_is_cross_fitted_and_group_balanced():
    rng = np.random.default_rng(0)
    noise = [stats.model_leakage(rng.random(100), rng.random(100) < 0.2) for _ in range(100)]
    assert np.mean(noise) == pytest.approx(0.5, abs=0.02)
    a = rng.random(20_000) < 0.2
    assert stats.model_leakage(rng.normal(2 * a), a) == pytest.approx(0.8413, abs=0.015)  # Φ(1)


def test_leakage_accepts_three_groups():
    a = np.tile([0, 1, 2], 300)
    assert stats.model_leakage(a, a) == pytest.approx(1)
    assert stats.dataset_leakage(a == 0, a, flip=0.5) == pytest.approx(1 / 3)


def test_count_amplification_matches_the_papers_cooking_example():
    # Women are 66% of those who cook, and 84% of those predicted to. Class 1 has more men.
    p = make_predictions_from_counts([(34, 66), (66, 16)], [(52, 66), (66, 34)])
    expected = ((0.84 - 0.66) + (84 / 118 - 66 / 118)) / 2
    assert stats.count_amplification(p.y, p.prediction, p.a) == pytest.approx(expected)
    assert stats.count_amplification(p.y, p.y, p.a) == 0
    # With these training counts, only one cell is overrepresented, at 60%.
    amplification = stats.count_amplification(p.y, p.prediction, p.a, [[5, 5], [6, 4]])
    assert amplification == pytest.approx((0.84 - 0.6) / 2)
    assert math.isnan(stats.count_amplification([0, 1], [0, 1], [0, 0]))


def test_changed_by_group_is_the_fraction_of_rows_that_differ():
    assert stats.changed_by_group([[0, 1, 2, 1], [0, 1, 1, 1], [0, 0, 0, 1]]) == 0.5
    assert stats.changed_by_group([[0, 1], [0, 1]]) == 0


@pytest.mark.parametrize("class_count", [2, 3])
def test_table_has_leakage_only_for_two_classes(class_count):
    p = sample_predictions(0, class_count, 3)
    text = format_leakage(Evaluation(make_names(p), {"m": p}))
    assert ("leakage" in text) == ("Chance is 33" in text) == (class_count == 2)


def test_verbose_audit_prints_the_leakage_table(tmp_path, capsys):
    row_counts = {"0,0,0": 400, "0,1,0": 50, "0,1,1": 50, "1,0,0": 50, "1,0,1": 50, "1,1,1": 400}
    rows = "".join(f"{row}\n" * count for row, count in row_counts.items())
    (tmp_path / "p.csv").write_text(f"y,a,prediction\n{rows}")
    assert cli.main(["audit", str(tmp_path / "p.csv"), "--verbose"]) == 0
    assert re.search(r"model +80\.0 +90\.0 +\+16\.0", capsys.readouterr().out)


def test_three_groups_have_leakage_with_two_classes_and_none_with_more():
    a = np.tile([0, 1, 2], 300)
    expected = (2 / 3, 2 / 3, 0)  # Cross-fitting loses a little where two groups tie.
    assert stats.compute_leakage(a == 0, a == 0, a) == pytest.approx(expected, abs=0.03)
    with pytest.raises(ValueError, match="y_true has 3"):
        stats.dataset_leakage(a, a == 0)


def test_undefined_weights_make_leakage_undefined():
    y, a = np.divmod(np.arange(100) % 4, 2)
    assert np.isnan(stats.compute_leakage(y, y, a, weights=np.where(y, np.nan, 1))).all()


def test_macro_f1_matches_hand_computed_values():
    counts = np.array([[6, 2], [1, 3]])
    assert compute_macro_f1(counts) == pytest.approx((12 / 15 + 6 / 9) / 2)
