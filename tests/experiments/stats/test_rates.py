"""Each rate and its gap, against fairlearn and scikit-learn, and the constraints on them."""

import numpy as np
import pytest

import tadet
from experiments import stats


def sample_columns(seed, class_count=2):
    """Return classes, groups and probabilities, with a different prevalence in each group."""
    rng = np.random.default_rng(seed)
    a = rng.integers(rng.integers(2, 5), size=900)
    y = np.minimum(rng.integers(class_count + a), class_count - 1)
    logits = rng.normal(size=(900, class_count)) + np.eye(class_count)[y] * (1 + a[:, None] / 2)
    return y, a, np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)


def make_audit_arguments(*group_counts):
    """Return columns with each group's counts of TP, FP, FN and TN."""
    outcomes = [(1, 1), (0, 1), (1, 0), (0, 0)]
    rows = []
    for g, counts in enumerate(group_counts):
        for (y_true, y_pred), count in zip(outcomes, counts, strict=True):
            rows += [(y_true, y_pred, g)] * count
    return dict(zip(["y_true", "y_pred", "sensitive_features"], np.transpose(rows), strict=True))


def get_rates(audit):
    return audit.to_dict()["evidence"][0]["rates"]


CLINIC = make_audit_arguments((900, 300, 100, 2700), (1800, 1440, 200, 560))


@pytest.mark.parametrize(("seed", "class_count"), [(0, 2), (1, 2), (2, 3), (3, 4)])
def test_every_rate_and_gap_matches_fairlearn_and_scikit_learn(seed, class_count):
    fairlearn = pytest.importorskip("fairlearn.metrics")
    from sklearn.calibration import calibration_curve
    from sklearn.metrics import accuracy_score, f1_score, precision_score, roc_auc_score

    def compute_calibration_error(y_true, score):
        frequencies, confidences = calibration_curve(y_true, score, n_bins=10, strategy="uniform")
        sizes = np.histogram(score, 10, (0, 1))[0]
        return np.average(abs(frequencies - confidences), weights=sizes[sizes > 0])

    references = {
        "recall": fairlearn.true_positive_rate,
        "specificity": fairlearn.true_negative_rate,
        "precision": precision_score,
        "npv": lambda y_true, y_pred: precision_score(y_true, y_pred, pos_label=0),
        "selection": fairlearn.selection_rate,
        "auc": roc_auc_score,
        "calibration": compute_calibration_error,
        "accuracy": accuracy_score,
        "f1": f1_score,
        "fpr": fairlearn.false_positive_rate,
        "fnr": fairlearn.false_negative_rate,
    }
    assert references.keys() == stats.RATES.keys()
    y, a, score = sample_columns(seed, class_count)
    prediction = score.argmax(axis=1)
    person = np.arange(900) // 2
    audit = tadet.audit(y, prediction, sensitive_features=a, score=score, person=person)
    classes = [1] if class_count == 2 else range(class_count)
    for k, rates in zip(classes, get_rates(audit), strict=True):
        assert rates["positives"] == np.bincount(a[y == k]).tolist()
        for name, reference in references.items():
            output = (prediction == k) * 1 if stats.RATES[name].count_terms else score[:, k]
            frame = fairlearn.MetricFrame(
                metrics=reference, y_true=(y == k) * 1, y_pred=output, sensitive_features=a
            )
            values, lows, highs = np.transpose(rates[name]["groups"])
            assert values == pytest.approx(frame.by_group.to_numpy())
            assert (lows <= values).all() and (values < highs).all()
            assert rates[name]["gap"][0] == pytest.approx(frame.difference())


@pytest.mark.parametrize(
    ("parameter", "rate", "value"),
    [
        ("at_least", "Sensitivity", 0.9),
        ("at_least", "specificity", 0.28),
        ("at_least", "PPV", 1800 / 3240),
        ("at_least", "npv", 560 / 760),
        ("at_least", "selection-rate", 0.3),
        ("at_least", "recall:no", 0.28),
        ("max_gap", "TNR", 0.62),
        ("max_gap", "precision", 0.75 - 1800 / 3240),
        ("max_gap", "demographic_parity", 0.51),
    ],
)
def test_outcome_of_a_rate_constraint_follows_its_slack(parameter, rate, value):
    slack_sign = -1 if parameter == "at_least" else 1
    outcomes = []
    for slack in (0.08, 0.002, -0.002, -0.08):
        budget = {parameter: {rate: value + slack_sign * slack}}
        audit = tadet.audit(**CLINIC, **budget)
        (result,) = audit.to_dict()["budgets"]
        assert result["estimate"][0] == pytest.approx(value)
        assert (result["more_people"] != {}) == (abs(slack) < 0.01)
        strict_audit = tadet.audit(**CLINIC, **budget, strict=True)
        outcomes.append((result["verdict"], audit.met, strict_audit.met))
    assert outcomes == [
        ("within", True, True),
        ("cannot tell", True, False),
        ("cannot tell", False, False),
        ("beyond", False, False),
    ]


def test_min_group_recall_equals_a_minimum_on_tpr():
    expected = tadet.audit(**CLINIC, at_least={"tpr": 0.89}).to_dict()["budgets"]
    assert tadet.audit(**CLINIC, min_group_recall=0.89).to_dict()["budgets"] == expected


@pytest.mark.parametrize("budget", [{"at_least": {"ppv": 0.0}}, {"max_gap": {"ppv": 0.99}}])
def test_undefined_rate_meets_no_constraint(budget):
    arguments = make_audit_arguments((900, 100, 100, 900), (0, 0, 100, 900), (900, 100, 100, 900))
    audit = tadet.audit(**arguments, **budget)
    assert audit.met is False and "undefined" in str(audit)
    (rates,) = get_rates(audit)
    assert rates["precision"]["groups"][1] == [None] * 3
    assert rates["npv"]["groups"][1][0] == pytest.approx(0.9)


def test_incompatible_gap_constraints_report_the_prevalence_gap():
    assert "25.0 points" in str(tadet.audit(**CLINIC, max_eo=0.05, max_gap={"ppv": 0.05}))
    assert "25.0 points" not in str(tadet.audit(**CLINIC, max_eo=0.05))


def test_constraint_on_auc_needs_scores():
    with pytest.raises(ValueError, match="scores"):
        tadet.audit(**CLINIC, at_least={"auc": 0.7})


def test_multiclass_rate_constraint_needs_a_class():
    y, a, score = sample_columns(0, 3)
    with pytest.raises(ValueError, match="pos_label"):
        tadet.audit(y, score.argmax(axis=1), sensitive_features=a, at_least={"recall": 0.5})
    audit = tadet.audit(y, score.argmax(axis=1), sensitive_features=a, at_least={"ppv:2": 0.1})
    minimum = min(value for value, _, _ in get_rates(audit)[2]["precision"]["groups"])
    assert audit.to_dict()["budgets"][0]["estimate"][0] == minimum


def test_score_and_threshold_replace_the_predictions():
    y, a, score = sample_columns(0)
    arguments = dict(sensitive_features=a, score=score[:, 1])
    expected = get_rates(tadet.audit(y, score[:, 1] > 0.3, **arguments))
    assert get_rates(tadet.audit(y, threshold=0.3, **arguments)) == expected
    with pytest.raises(ValueError, match="threshold"):
        tadet.audit(y, **arguments)
