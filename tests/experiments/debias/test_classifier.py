"""`FairClassifier`, on a synthetic population whose true metrics are known."""

import pickle
import warnings
from unittest import mock

import numpy as np
import pytest
import torch
from populations import sample_population
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from support import ROOT

import metrics
from experiments import stats
from experiments.audit.api import audit
from experiments.debias.classifier import FairClassifier

CLASS_NAMES = np.array(["well", "ill"])  # The positive class sorts first.
TEST_X, TEST_Y, TEST_A = sample_population(20_000, seed=1)
SMALL_X = sample_population(40)[0]
SMALL_Y = np.arange(40) % 2
SMALL_A = np.arange(40) // 2 % 2


def fit_without_warnings(x, y, a):
    with warnings.catch_warnings(action="ignore"):
        return FairClassifier().fit(x, y, sensitive_features=a)


def replace_first_row(x, value):
    return np.where(np.arange(len(x))[:, None] == 0, value, x)


@pytest.fixture(scope="module")
def fitted_model():
    x, y, a = sample_population(2500, seed=2)
    groups = [None if row % 10 == 0 else "fm"[group] for row, group in enumerate(a)]
    model = FairClassifier(0.08, min_group_recall=0.85, pos_label="ill")
    return model.fit(x, CLASS_NAMES[y], sensitive_features=groups)


def test_met_budget_holds_on_new_people(fitted_model):
    y_pred = fitted_model.predict(TEST_X) == "ill"
    summary = stats.summarize(metrics.Predictions(TEST_Y, TEST_A, y_pred))
    assert fitted_model.met_ is True
    assert summary["equalized_odds"] < 0.08
    assert min(summary["recall"][1]) > 0.85
    assert summary["balanced_accuracy"] > 0.83
    unconstrained = fitted_model.frontier_[0]
    assert unconstrained["name"] == "plain"
    assert unconstrained["equalized_odds"] > 0.12


@pytest.mark.parametrize(
    "budget",
    [
        {"max_gap": {"selection": 0.25}},
        {"max_gap": {"recall": 0.08}},
        {"at_least": {"specificity": 0.93, "sensitivity": 0.5}},
        {"at_least": {"ppv": 0.88}},
    ],
)
def test_rate_constraint_holds_on_new_people_but_not_for_the_unconstrained_model(budget):
    x, y, a = sample_population(2500, seed=3)
    model = FairClassifier(**budget).fit(x, y, sensitive_features=a)
    assert model.met_
    assert audit(TEST_Y, model.predict(TEST_X), sensitive_features=TEST_A, **budget).met
    unconstrained = model.predict_risk(TEST_X).argmax(axis=1)
    assert not audit(TEST_Y, unconstrained, sensitive_features=TEST_A, **budget).met


def test_largest_probability_is_the_prediction_and_only_the_risk_is_calibrated(fitted_model):
    assert fitted_model.classes_.tolist() == ["ill", "well"]
    probabilities = fitted_model.predict_proba(TEST_X)
    most_probable = fitted_model.classes_[probabilities.argmax(axis=1)]
    assert np.array_equal(most_probable, fitted_model.predict(TEST_X))
    risk = fitted_model.predict_risk(TEST_X)
    for group in (0, 1):
        in_group = group == TEST_A
        assert stats.calibration_error(TEST_Y[in_group], risk[in_group, 0]) < 0.03
    has_low_prevalence = TEST_A == 0
    error = stats.calibration_error(
        TEST_Y[has_low_prevalence], probabilities[has_low_prevalence, 0]
    )
    assert error > 0.08


def test_unpickled_model_predicts_a_row_independently_of_its_batch(fitted_model):
    restored = pickle.loads(pickle.dumps(fitted_model))
    expected = fitted_model.predict_proba(TEST_X[:99])[:1]
    assert restored.predict_proba(TEST_X[:1]) == pytest.approx(expected, 1e-4)
    with pytest.raises(ValueError, match="3 features"):
        restored.predict(TEST_X[:, :3])
    with pytest.raises(NotFittedError):
        clone(fitted_model).predict(TEST_X)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
@pytest.mark.parametrize(
    "path", sorted(ROOT.glob("tests/released/*/checkout.pkl")), ids=lambda path: path.parent.name
)
def test_released_pickle_reproduces_its_stored_predictions(path):
    model = pickle.loads(path.read_bytes())
    table = np.loadtxt(path.with_name("pickle-predictions.csv"), delimiter=",", skiprows=1)
    features, y_pred, probabilities, risk = np.split(table, [4, 5, 7], axis=1)
    assert model.predict(features).tolist() == y_pred[:, 0].tolist()
    np.testing.assert_allclose(model.predict_proba(features), probabilities, atol=1e-5)
    np.testing.assert_allclose(model.predict_risk(features), risk, atol=1e-5)
    assert model.model_.trained_on_hashes is None


def test_clone_in_a_pipeline_reproduces_a_multiclass_fit_with_two_attributes():
    x, y, a = sample_population(300)
    y = y + (x[:, 2] > 0.5)
    groups = {"sex": a, "site": np.arange(300) % 3}
    rng_state = torch.get_rng_state()
    model = FairClassifier().fit(StandardScaler().fit_transform(x), y, sensitive_features=groups)
    assert torch.equal(rng_state, torch.get_rng_state())
    assert model.met_ is None
    pipeline = make_pipeline(StandardScaler(), clone(model))
    with torch.no_grad():
        pipeline.fit(x, y, fairclassifier__sensitive_features=groups)
    assert pipeline[-1].frontier_ == model.frontier_
    assert pipeline.score(x, y) > 0.7


def test_infeasible_budget_warns_and_is_not_met():
    x, y, a = sample_population(300)
    with pytest.warns(UserWarning, match="no candidate"):
        assert FairClassifier(0.001).fit(x, y, sensitive_features=a).met_ is False


def test_duplicate_rows_do_not_leak_random_labels_across_folds():
    x = np.repeat(np.random.default_rng(0).normal(size=(160, 200)), 3, axis=0)
    y = np.arange(480) // 3 % 2
    a = np.arange(480) // 6 % 2
    with pytest.warns(UserWarning, match="does not count"):
        assert FairClassifier(0.9).fit(x, y, sensitive_features=a).met_ is False


@pytest.mark.parametrize(
    ("parameters", "overrides", "message"),
    [
        (dict(max_eo=5), {}, "max_eo"),
        (dict(min_recall=0.9), dict(y=CLASS_NAMES[SMALL_Y]), "pos_label"),
        (dict(pos_label=2), {}, "pos_label=2"),
        (dict(at_least={"auc": 0.8}), {}, "auc"),
        ({}, dict(X=SMALL_X * np.nan), "NaN"),
        ({}, dict(y=0 * SMALL_Y), "one class"),
        ({}, dict(sensitive_features=SMALL_A[1:]), "sensitive_features.*39.*40"),
        ({}, dict(sensitive_features=SMALL_Y), "fewer than two groups"),
        ({}, dict(person=np.arange(40) % 4), "4 people"),
    ],
)
def test_invalid_input_is_rejected(parameters, overrides, message):
    arguments = dict(X=SMALL_X, y=SMALL_Y, sensitive_features=SMALL_A) | overrides
    with pytest.raises(ValueError, match=message):
        FairClassifier(**parameters).fit(**arguments)


def test_series_with_another_index_order_is_rejected():
    pandas = pytest.importorskip("pandas")
    groups = pandas.Series(SMALL_A)[::-1]
    with pytest.raises(ValueError, match="X and sensitive_features"):
        FairClassifier().fit(pandas.DataFrame(SMALL_X), SMALL_Y, sensitive_features=groups)


def test_too_many_cells_are_rejected():
    rows = np.arange(1800)
    with pytest.raises(ValueError, match="200"):
        fit_without_warnings(sample_population(1800)[0], rows % 30, rows // 30 % 30)


def test_rejected_fit_leaves_the_estimator_unchanged():
    x, y, a = sample_population(300)
    model = fit_without_warnings(x, y, a)
    expected = model.predict(x)
    with pytest.raises(ValueError, match="299"):
        model.set_params(pos_label=0).fit(x[:, :2], y, sensitive_features=a[1:])
    assert np.array_equal(model.predict(x), expected)


@pytest.fixture(scope="module")
def clean_accuracy():
    x, y, a = sample_population(2000)
    return fit_without_warnings(x[:500], y[:500], a[:500]).score(x[500:], y[500:])


@pytest.mark.parametrize(
    "transform",
    [
        lambda x: replace_first_row(x, -9999),
        lambda x: replace_first_row(x, 1e300),
        lambda x: x + 1.7e12,
        lambda x: x * 1e-60,
    ],
    ids=["sentinel", "huge outlier", "offset", "tiny scale"],
)
def test_accuracy_is_robust_to_outliers_and_feature_units(transform, clean_accuracy):
    x, y, a = sample_population(2000)
    x = transform(x.astype(float))
    model = fit_without_warnings(x[:500], y[:500], a[:500])
    assert model.score(x[500:], y[500:]) > clean_accuracy - 0.02


def test_fit_ignores_and_preserves_the_callers_torch_settings():
    x, y, a = sample_population(300)
    expected = fit_without_warnings(x, y, a).predict_proba(x)
    rng_state = torch.get_rng_state()
    torch.set_default_dtype(torch.float64)
    try:
        with torch.inference_mode(), mock.patch("torch.cuda.manual_seed_all") as seed_all_gpus:
            actual = fit_without_warnings(x, y, a).predict_proba(x)
        assert torch.get_default_dtype() == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)
    assert np.array_equal(actual, expected)
    assert torch.equal(torch.get_rng_state(), rng_state)
    assert not seed_all_gpus.called
