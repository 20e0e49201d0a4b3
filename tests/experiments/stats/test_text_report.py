"""The text of `stats.report`, and its warnings."""

import re

import numpy as np
from cells import make_predictions, make_predictions_from_counts, sample_predictions

import metrics
from experiments import console, stats

NAMES = metrics.Names("Smiling", "Male", ["no", "yes"], ["no", "yes"])


def list_warnings(p):
    return stats.list_warnings(stats.ModelEvaluation(p, NAMES))


def test_report_names_the_worst_cell_and_gives_the_noise_floor():
    p = make_predictions_from_counts([(90, 80), (30, 60)], [(100, 100), (50, 70)])
    text = stats.report({"m": p}, NAMES)
    assert re.search(r"Worst cell of m: Smiling: yes, Male: no, .* 60\.0 \(30 of 50\)", text)
    noise_floor = console.format_percent(stats.noise_floor(p.y, p.prediction, p.a))
    assert re.search(rf"noise floor.* is {noise_floor}\.", text)
    assert "between seeds" in text
    assert "Warning" not in text and list_warnings(p) == []


def test_report_says_which_changes_are_significant():
    biased = make_predictions([[0.9, 0.6], [0.6, 0.9]], 500)
    fair = make_predictions(np.full((2, 2), 0.75), 500)
    text = stats.report({"old": biased, "new": fair})
    assert "EO lower, BA not significant" in text
    assert re.search(r"change from old +-30\.0 \[", text)
    assert re.search(r"class: 1\n  group: 0 +500 +60\.0 \[.*\] +75\.0 \[", text)
    assert "EO higher" in stats.report({"new": fair, "old": biased})


def test_report_lists_the_cell_sizes_in_order():
    sizes = [[1, 2], [3, 4]]
    text = stats.report({"m": make_predictions_from_counts(sizes, sizes)})
    assert re.findall(r"group: \d +(\d)\*", text) == ["1", "2", "3", "4"]


def test_collapsed_class_has_a_warning_with_the_remedy():
    sizes = [[900], [100]]
    (warning,) = list_warnings(make_predictions_from_counts([(900, 899), (1, 1)], sizes))
    assert "Smiling: yes (2 of 200" in warning and "--balance equal-cell" in warning
    assert list_warnings(make_predictions_from_counts([(900, 899), (10, 10)], sizes)) == []


def test_cell_of_fewer_than_30_rows_has_a_warning():
    p = make_predictions_from_counts([(20, 20), (20, 20)], [(30, 29), (30, 30)])
    (warning,) = list_warnings(p)
    assert "30 images: Smiling: no, Male: yes." in warning


def test_cell_size_is_counted_in_people_if_any_model_identifies_them():
    p = make_predictions_from_counts([(90, 80), (80, 70)], 100)
    rows = np.arange(400)
    clustered = p._replace(person=np.where(rows < 100, rows // 10, rows))
    assert stats.count_cell_people(clustered, NAMES).tolist() == [[10, 100], [100, 100]]
    (warning,) = list_warnings(clustered)
    assert "30 people: Smiling: no, Male: no." in warning
    text = stats.report({"a": clustered, "b": clustered})
    assert "100*      10*" in text and "by person" in text
    assert text == stats.report({"a": clustered, "b": p})
    assert text == stats.report({"a": p, "b": clustered})


def test_report_on_105_cells_fits_a_terminal_and_escapes_control_characters():
    groups = [f"Indian, 20-{g}\x1b[0m" for g in range(15)]
    names = metrics.Names("dx", "race+age_band", list("abcdefg"), groups)
    p = sample_predictions(0, 7, 15, row_count=3000)
    text = stats.report({"first": p, "second": p._replace(prediction=p.y)}, names)
    assert max(map(len, text.splitlines())) <= 104 and "\x1b" not in text


def test_report_pairs_rows_by_file_name():
    p = make_predictions_from_counts([(90, 60), (30, 60)], 100)
    p = p._replace(files=[str(row) for row in range(400)])
    reversed_rows = stats.select_rows(p, np.arange(400)[::-1])
    assert stats.report({"a": reversed_rows, "b": p}) == stats.report({"a": p, "b": p})


def test_unit_definitions_and_advice_are_optional():
    models = {"m": make_predictions_from_counts([(20, 20), (0, 0)], 20)}
    default_text = stats.report(models)
    custom_text = stats.report(models, unit="rows", definitions=False, advice="")
    for phrase in ("images", "EO is the mean gap", "--balance"):
        assert phrase in default_text and phrase not in custom_text
    assert "30 rows" in custom_text and "always predicts one class" in custom_text


def test_report_pools_the_groups_of_predictions_that_are_lists():
    y = [False, False, True, True] * 2
    p = metrics.Predictions(y, [0] * 4 + [1] * 4, [0, 0, 1, 1, 0, 1, 0, 0], [0.5] * 8)
    assert re.findall(r"Overall +4\* +(\d+)", stats.report({"m": p})) == ["75", "50"]
