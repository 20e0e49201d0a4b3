"""The outcome of each constraint, and the verdict on all of them."""

import json
import subprocess
import sys

import numpy as np
import pytest
from cells import FAIR_RECALL, UNFAIR_RECALL, make_names, make_predictions
from support import ROOT

import metrics
from experiments import stats
from experiments.filesystem import format_json
from experiments.reports import sentences
from experiments.reports.text import format_verdict
from experiments.verdicts import (
    Budget,
    Conclusion,
    Defect,
    Evaluation,
    GapStatus,
    Outcome,
    classify_gap,
    evaluate_constraints,
)

RECALL_80 = [[0.8, 0.8], [0.8, 0.8]]
LOOSE_BUDGET = Budget(
    max_eo=0.9, min_recall=0, min_group_recall=0, min_ba=0, max_eo_rise=0.9, max_ba_drop=0.9
)


def make_evaluation(*models, protected="site", **options):
    predictions = {f"m{index}": p for index, p in enumerate(models)}
    return Evaluation(make_names(models[-1], protected), predictions, **options)


def evaluate_models(*models, **budget):
    return evaluate_constraints([make_evaluation(*models)], Budget(**budget))


def get_more_people(verdict):
    return sentences.serialize_result(verdict.all_results[0])["more_people"]


def remove_predictions(p, mask):
    return p._replace(prediction=np.where(mask, -1, p.prediction))


# ---- Outcomes ----
@pytest.mark.parametrize(
    ("name", "value", "limits"),
    [  # The value is far inside, just inside, just outside and far outside these limits.
        ("max_eo", 0.2, (0.3, 0.21, 0.19, 0.1)),
        ("min_recall", 0.8, (0.7, 0.79, 0.81, 0.9)),
        ("min_group_recall", 0.7, (0.6, 0.69, 0.71, 0.8)),
        ("min_ba", 0.8, (0.7, 0.795, 0.805, 0.9)),
        ("max_eo_rise", 0.2, (0.3, 0.21, 0.19, 0.1)),
        ("max_ba_drop", -0.1, (0.2, 0.105, 0.095, 0.05)),
    ],
)
def test_outcome_follows_the_interval_and_strict_fails_if_inconclusive(name, value, limits):
    evaluation = make_evaluation(make_predictions(FAIR_RECALL), make_predictions(UNFAIR_RECALL))
    outcomes = []
    for limit in limits:
        verdict = evaluate_constraints([evaluation], Budget(**{name: limit}))
        strict_verdict = evaluate_constraints([evaluation], Budget(**{name: limit}, strict=True))
        (result,) = verdict.all_results
        assert result.estimate.value == result.statistic.value == pytest.approx(value)
        assert result.outcome in sentences.describe_result(result)
        assert verdict.met == (verdict.exit_status == 0)
        outcomes.append((result.outcome, verdict.exit_status, strict_verdict.exit_status))
    assert outcomes == [
        (Outcome.PASS, 0, 0),
        (Outcome.INCONCLUSIVE, 0, 3),
        (Outcome.INCONCLUSIVE, 3, 3),
        (Outcome.FAIL, 3, 3),
    ]


def test_estimates_equal_the_cores_clustered_intervals():
    person = np.arange(4000) // 5
    before = make_predictions(FAIR_RECALL)._replace(person=person)
    after = make_predictions(UNFAIR_RECALL)._replace(person=person)
    verdict = evaluate_models(before, after, max_eo=0.5, min_recall=0.5, max_eo_rise=0.5)
    y, a, prediction = after[:3]
    changes = metrics.paired_difference(y, before.prediction, prediction, a, person=person)
    pooled_recall = stats.recall_intervals(y, prediction, 0 * a, person=person)[1][0]
    assert [result.estimate for result in verdict.all_results] == [
        metrics.intervals(y, prediction, a, person=person)["equalized_odds"],
        pytest.approx(pooled_recall, abs=0.005),  # It has other replicates.
        changes["equalized_odds"],
    ]


def test_pooled_recall_can_pass_while_one_group_fails():
    p = make_predictions([[0.9, 0.9], [0.95, 0.58]], [[500, 500], [900, 100]])
    verdict = evaluate_models(p, min_recall=0.8, min_group_recall=0.8)
    assert [result.outcome for result in verdict.all_results] == [Outcome.PASS, Outcome.FAIL]
    assert verdict.exit_status == 3 and "(site: w) is 58.0" in format_verdict(verdict)


@pytest.mark.parametrize("order", [1, -1])
def test_every_attribute_must_pass(order):
    evaluations = [
        make_evaluation(make_predictions(FAIR_RECALL), protected="sex"),
        make_evaluation(make_predictions(UNFAIR_RECALL)),
    ]
    verdict = evaluate_constraints(evaluations[::order], Budget(max_eo=0.1))
    record = json.loads(format_json(sentences.serialize_verdict(verdict)))
    assert (record["met"], record["status"]) == (False, 3)
    met = {attribute["protected"]: attribute["met"] for attribute in record["attributes"]}
    assert met == {"sex": True, "site": False}
    text = format_verdict(verdict)
    assert "EO by sex is 0.0" in text and "EO by site is 20.0" in text


@pytest.mark.parametrize(
    ("recall", "sizes", "status", "phrase"),
    [
        (FAIR_RECALL, 1000, GapStatus.NOT_SIGNIFICANT, "no gap in recall is significant"),
        (UNFAIR_RECALL, 1000, GapStatus.SIGNIFICANT, "works better"),
        ([[1, 1], [0, 0]], 1000, GapStatus.DEFECTIVE_MODEL, "cannot be called fair"),
        ([[1, 0.5], [1, 0.5]], 20, GapStatus.SMALL_CELLS, "too small"),
    ],
)
def test_without_constraints_the_gap_is_classified_and_nothing_fails(recall, sizes, status, phrase):
    verdict = evaluate_models(make_predictions(recall, sizes))
    assert verdict.met is None and verdict.exit_status == 0
    assert classify_gap(verdict.evaluations[0], 1) is status
    assert phrase in sentences.format_headline(verdict)


# ---- Blocked results ----
@pytest.mark.parametrize(
    ("recall", "sizes", "defect", "phrase"),
    [
        ([[1, 1], [0, 0]], 1000, Defect.COLLAPSED_CLASS, "“kind: b” (0 of 2,000)"),
        ([[0.05, 0.05], [1, 1]], 1000, Defect.COLLAPSED_CLASS, "“kind: a” (100 of 2,000)"),
        ([[0.51, 0.51], [0.51, 0.51]], 1000, Defect.CHANCE_LEVEL, "chance"),
        ([[0.5, 0.5], [0.5, 0.5]], [[99, 0], [99, 99]], Defect.CHANCE_LEVEL, "chance"),
        (FAIR_RECALL, [[0, 0], [99, 99]], Defect.SINGLE_CLASS, "one class"),
        (FAIR_RECALL, 1000, Defect.DIVERGED, "diverged"),
        (FAIR_RECALL, 14, None, "30 people"),
    ],
)
def test_defective_model_or_small_sample_meets_no_constraint(recall, sizes, defect, phrase):
    p = make_predictions(recall, sizes)
    evaluation = make_evaluation(p, p, diverged=["m1"] if defect is Defect.DIVERGED else [])
    verdict = evaluate_constraints([evaluation], LOOSE_BUDGET)
    expected = Conclusion.DEFECTIVE_MODEL if defect else Conclusion.INSUFFICIENT_DATA
    assert verdict.exit_status == 3 and verdict.conclusion is expected
    assert phrase in format_verdict(verdict) and "not met" in sentences.format_headline(verdict)
    for result in verdict.all_results:
        assert (result.met, result.outcome, result.defect) == (False, Outcome.INCONCLUSIVE, defect)


def test_chance_level_is_one_over_the_number_of_classes():
    assert evaluate_models(make_predictions([[0.4, 0.4]] * 3), max_eo=0.2).met
    assert not evaluate_models(make_predictions([[0.34, 0.34]] * 3), max_eo=0.2).met


def test_only_the_cells_of_a_statistic_need_30_people():
    p = make_predictions(FAIR_RECALL, [[29, 300], [30, 300]])
    verdict = evaluate_models(p, max_eo=0.9, min_group_recall=0.5)
    assert [result.met for result in verdict.all_results] == [False, True]
    assert get_more_people(verdict) == {"kind: a, site: v": 1}


def test_cell_size_is_counted_in_people():
    p = make_predictions(FAIR_RECALL)._replace(person=np.arange(4000) // 50)
    verdict = evaluate_models(p, max_eo=0.9)
    assert not verdict.met and "“kind: a, site: v” (20)" in format_verdict(verdict)


@pytest.mark.parametrize("group_count", [2, 3])
def test_empty_cell_blocks_a_constraint_on_eo(group_count):
    sizes = np.full((2, group_count), 500)
    sizes[1, 1] = 0
    verdict = evaluate_models(make_predictions(0.9, sizes), max_eo=0.9)
    assert verdict.exit_status == 3 and "“kind: b, site: w” (0)" in format_verdict(verdict)
    assert classify_gap(verdict.evaluations[0], 1) is GapStatus.EMPTY_CELL
    assert "empty" in format_verdict(evaluate_constraints(verdict.evaluations, Budget()))


def test_missing_predictions_block_only_if_counting_them_as_errors_would_fail():
    p = make_predictions(FAIR_RECALL)
    few_missing = remove_predictions(p, (p.a == 1) & (np.arange(4000) % 100 == 0))
    assert evaluate_models(few_missing, max_eo=0.05).met
    assert "20 (20 in site: w)" in format_verdict(evaluate_models(few_missing))
    many_missing = remove_predictions(p, (p.a == 1) & (np.arange(4000) % 2 == 0))
    verdict = evaluate_models(many_missing, max_eo=0.05)
    assert verdict.all_results[0].estimate.value == 0
    assert verdict.exit_status == 3 and "would be 45.0" in format_verdict(verdict)
    assert sentences.serialize_verdict(verdict)["attributes"][0]["unpredicted"] == [0, 1000]


def test_second_model_cannot_hide_a_drop_by_omitting_its_errors():
    before = make_predictions(FAIR_RECALL)
    after = make_predictions(RECALL_80)
    is_new_error = (after.prediction != after.y) & (before.prediction == before.y)
    verdict = evaluate_models(before, remove_predictions(after, is_new_error), max_ba_drop=0.02)
    assert verdict.exit_status == 3
    assert verdict.all_results[0].worst_case.estimate.value == pytest.approx(-0.1)


@pytest.mark.parametrize("column", ["y", "a"])
def test_class_or_group_without_predictions_meets_no_constraint(column):
    p = make_predictions(np.full((3, 3), 0.9))
    assert evaluate_models(remove_predictions(p, getattr(p, column) == 2), max_eo=0.1).met is False


def test_predicting_a_fifth_of_the_rows_meets_no_constraint():
    y, a = np.divmod(np.arange(20_000) % 4, 2)
    p = metrics.Predictions(y, a, np.where(np.arange(20_000) < 4000, y, -1))
    verdict = evaluate_models(p, max_eo=0.1)
    assert verdict.exit_status == 3 and "useful" in format_verdict(verdict)


def test_rows_of_unknown_group_are_in_no_cell():
    p = make_predictions(FAIR_RECALL)
    evaluation = make_evaluation(p._replace(a=np.where(np.arange(4000) < 100, -1, p.a)))
    assert evaluation.last.sizes.tolist() == [[900, 1000], [1000, 1000]]
    assert not evaluation.missing_prediction_counts.any()


# ---- Sample size ----
@pytest.mark.parametrize("size", [50, 300])
def test_fair_model_needs_about_900_people_a_cell_to_show_an_eo_under_5(size):
    verdict = evaluate_models(make_predictions(RECALL_80, size), max_eo=0.05)
    counts = verdict.all_results[0].additional_people
    assert counts.all() and counts.mean() + size == pytest.approx(900, rel=0.15)
    assert f"About {counts.sum():,} more people" in format_verdict(verdict)


@pytest.mark.parametrize("limit", [0.75, 0.85])
def test_sample_size_for_one_recall_matches_the_normal_approximation(limit):
    p = make_predictions([[0.9, 0.9], [0.8, 0.99]], [[100, 100], [100, 400]])
    counts = get_more_people(evaluate_models(p, min_group_recall=limit))
    z = (1.96 if limit < 0.8 else 2.24) + 0.84  # The upper bound is corrected for two groups.
    expected = 0.8 * 0.2 * (z / 0.05) ** 2
    assert counts == {"kind: b, site: v": pytest.approx(expected - 100, abs=0.25 * expected)}


def test_only_the_noisy_cells_need_more_people():
    p = make_predictions(RECALL_80, [[5000, 5000], [5000, 50]])
    assert list(get_more_people(evaluate_models(p, max_eo=0.05))) == ["kind: b, site: w"]


@pytest.mark.parametrize("budget", [dict(max_eo=0), dict(min_ba=0.8), dict(max_ba_drop=0)])
def test_no_sample_size_decides_a_value_at_its_limit(budget):
    p = make_predictions(RECALL_80)
    verdict = evaluate_models(p, p, **budget)
    assert get_more_people(verdict) is None and "No number" in format_verdict(verdict)


# ---- Errors and imports ----
def test_constraint_that_does_not_apply_to_the_models_is_rejected():
    with pytest.raises(ValueError, match="max_eo_rise"):
        evaluate_models(make_predictions(FAIR_RECALL), max_eo_rise=0.1)
    with pytest.raises(ValueError, match="recall needs two classes"):
        evaluate_models(make_predictions([[0.9, 0.9]] * 3), min_recall=0.5)


def test_verdict_and_its_page_do_not_import_torch():
    modules = "experiments.reports.text, experiments.reports.page"
    code = f"import sys, {modules}; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=False).returncode == 0
