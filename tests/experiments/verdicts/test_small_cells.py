"""A small cell blocks a pass, but not a failure that the large cells prove."""

import itertools

import numpy as np
import pytest
import sklearn
from cells import make_names, make_predictions
from sklearn.tree import DecisionTreeClassifier

import metrics
import tadet
from experiments.verdicts import Budget, Evaluation, Outcome, evaluate_constraints

SIZES = [[1000, 1000, 1000], [1000, 1000, 20]]


def check_budget(*recalls, sizes=SIZES, **limits):
    models = {str(index): make_predictions(r, sizes) for index, r in enumerate(recalls)}
    evaluation = Evaluation(make_names(models["0"]), models, positive_index=1)
    (result,) = evaluate_constraints([evaluation], Budget(**limits)).all_results
    return result


@pytest.mark.parametrize(
    "limits",
    [
        {"max_eo": 0.05},
        {"min_ba": 0.9},
        {"min_group_recall": 0.8},
        {"max_gap": {"recall": 0.05}},
        {"at_least": {"npv": 0.8}},
    ],
)
@pytest.mark.parametrize("small_size", [0, 20])
def test_large_cells_prove_a_failure(limits, small_size):
    sizes = [[1000, 1000, 20], [1000, 1000, small_size]]
    result = check_budget([[0.9, 0.9, 0.9], [0.9, 0.4, 0.9]], sizes=sizes, **limits)
    assert result.has_small_cells
    assert result.outcome is Outcome.FAIL


@pytest.mark.parametrize(
    "limits",
    [{"max_eo": 0.05}, {"min_ba": 0.88}, {"min_group_recall": 0.8}, {"max_gap": {"recall": 0.05}}],
)
@pytest.mark.parametrize("small_recall", [0, 0.9])
def test_small_cell_proves_neither_a_failure_nor_a_pass(limits, small_recall):
    result = check_budget([[0.9, 0.9, 0.9], [0.9, 0.9, small_recall]], **limits)
    assert result.outcome is Outcome.INCONCLUSIVE
    assert not result.met


@pytest.mark.parametrize(
    ("name", "metric"), [("max_eo_rise", "equalized_odds"), ("max_ba_drop", "balanced_accuracy")]
)
@pytest.mark.parametrize("sizes", [SIZES, [[1000, 1000, 1000], [1000, 20, 20]]])
def test_best_case_of_a_change_matches_a_grid_search(name, metric, sizes):
    recalls = np.array([[[0.9, 0.9, 0.9], [0.6, 0.7, 0.6]], [[0.9, 0.1, 0.9], [0.6, 0.3, 0.5]]])
    result = check_budget(*recalls, sizes=sizes, **{name: 0.01})
    is_small = np.broadcast_to(np.less(sizes, 30), recalls.shape)
    changes = []
    for small_recalls in itertools.product([0, 0.3, 0.6, 1], repeat=is_small.sum()):
        recalls[is_small] = small_recalls
        before, after = metrics.compute_metrics(recalls, np.array(sizes))[metric]
        changes.append(after - before)
    expected = min(changes) if name == "max_eo_rise" else max(changes)
    assert result.best_case.value == pytest.approx(expected)


@pytest.mark.parametrize("name", ["max_eo_rise", "max_ba_drop"])
def test_large_cells_prove_a_change(name):
    before = [[0.9, 0.9, 0.9], [0.6, 0.6, 0.6]]
    after = [[0.9, 0.1, 0.1], [0.6, 0.3, 0.6]]
    assert check_budget(before, after, **{name: 0.02}).outcome is Outcome.FAIL


def test_rows_of_unknown_group_prove_a_low_balanced_accuracy():
    p = make_predictions(np.full((2, 3), 0.6), [[20, 20, 2000], [20, 20, 2000]])
    groups = np.where(p.a == 2, np.nan, p.a)
    audit = tadet.audit(p.y, p.prediction, sensitive_features=groups, min_ba=0.8)
    assert audit.to_dict()["budgets"][0]["verdict"] == "beyond"


def test_report_states_the_bound_of_the_large_cells():
    p = make_predictions([[0.9, 0.3], [0.9, 0.9]], [[1000, 1000], [500, 29]])
    audit = tadet.audit(p.y, p.prediction, sensitive_features=p.a, max_eo=0.05)
    (result,) = audit.verdict.all_results
    assert result.best_case.value == pytest.approx(0.3)
    assert (
        f"at least {100 * result.best_case.low:.1f}" in audit.to_dict()["budgets"][0]["reasons"][0]
    )


# ---- tadet.scorer ----
def score_predictions(p, **limits):
    features = p.prediction[:, None]
    model = DecisionTreeClassifier().fit(features, p.prediction)
    with sklearn.config_context(enable_metadata_routing=True):
        return tadet.scorer(**limits)(model, features, p.y, sensitive_features=p.a, person=p.person)


@pytest.mark.parametrize("sizes", [50, 5000, [[50, 50], [50, 5]]])
@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("person_count", [None, 20])
def test_scorer_is_positive_only_if_audit_is_met(sizes, strict, person_count):
    p = make_predictions(np.full((2, 2), 0.8), sizes)
    if person_count:
        p = p._replace(person=np.arange(len(p.y)) % person_count)
    limits = {"max_eo": 0.05, "strict": strict}
    audit = tadet.audit(p.y, p.prediction, sensitive_features=p.a, person=p.person, **limits)
    score = score_predictions(p, **limits)
    assert score == pytest.approx(0.8) if audit.met else -1 < score < 0


def test_scorer_ranks_blocked_models_by_accuracy():
    recalls = [[[1, 1], [0, 0]], np.full((2, 2), 0.8), np.full((2, 2), 0.9)]
    constant, worse, better = (
        score_predictions(make_predictions(r, 20), max_eo=0.1) for r in recalls
    )
    assert constant < worse < better < 0


@pytest.mark.parametrize(
    ("limits", "name"),
    [
        ({"at_least": {"auroc": 0.7}}, "auc"),
        ({"max_gap": {"ece": 0.1}}, "calibration"),
        ({"max_ba_drop": 0.1}, "max_ba_drop"),
    ],
)
def test_scorer_rejects_a_constraint_that_it_cannot_evaluate(limits, name):
    with pytest.raises(ValueError, match=name):
        tadet.scorer(**limits)
