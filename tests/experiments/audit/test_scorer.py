import numpy as np
import pytest
from populations import sample_population

import tadet

pytest.importorskip("sklearn")
import sklearn
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.model_selection import GridSearchCV

X, Y, A = sample_population(6000)
CLASS_NAMES = np.array(["well", "ill"])
GROUPS = np.array(["f", "m"])[A]


class LinearClassifier(ClassifierMixin, BaseEstimator):
    def __init__(self, weights=(1, 0, 1.75)):
        self.weights = weights

    def fit(self, x, y):
        self.classes_ = np.unique(y)
        return self

    def predict(self, x):
        signal, group, threshold = self.weights
        return CLASS_NAMES[(signal * x[:, 0] + group * x[:, 1] > threshold) * 1]


BIASED, FAIR, FAIR_INACCURATE, CONSTANT = (1, 0, 1.75), (1, -0.4, 1.25), (1, -0.4, 2.5), (0, 0, 1)


def run_search(scorer, **fit_parameters):
    grid = {"weights": [CONSTANT, BIASED, FAIR_INACCURATE, FAIR]}
    with sklearn.config_context(enable_metadata_routing=True):
        return GridSearchCV(
            LinearClassifier(), grid, scoring=scorer, cv=2, error_score="raise"
        ).fit(X, CLASS_NAMES[Y], **fit_parameters)


def test_search_maximizes_ba_within_budget_and_ranks_constant_model_last():
    search = run_search(tadet.scorer(max_eo=0.08), sensitive_features=GROUPS)
    assert search.cv_results_["rank_test_score"].tolist() == [4, 3, 2, 1]
    record = tadet.audit(CLASS_NAMES[Y], search.predict(X), sensitive_features=GROUPS).to_dict()
    assert search.best_score_ == pytest.approx(record["models"][0]["balanced_accuracy"], abs=0.005)


def test_scorer_accepts_rate_budgets():
    scorer = tadet.scorer(at_least={"specificity": 0.95}, pos_label="ill")
    assert run_search(scorer, sensitive_features=GROUPS).best_params_ == {
        "weights": FAIR_INACCURATE
    }


def test_missing_groups_and_percent_budgets_are_rejected():
    with pytest.raises(ValueError, match="sensitive_features"):
        run_search(tadet.scorer(max_eo=0.08))
    with pytest.raises(ValueError, match="fraction"):
        tadet.scorer(max_eo=8)
