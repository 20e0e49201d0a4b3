"""Reports with several attributes, undefined rates or many classes."""

import numpy as np
import pytest
from cells import make_predictions, sample_predictions

import metrics
import tadet
from experiments import stats


def test_each_balanced_accuracy_names_its_attribute():
    p = sample_predictions(0, 2, 2)
    features = {"sex": p.a, "site": np.arange(len(p.y)) % 3}
    audit = tadet.audit(p.y, p.prediction, sensitive_features=features)
    page = audit.to_html()
    for name in features:
        assert f"BA by {name}" in str(audit)
        assert f"Balanced accuracy by {name}" in page
        assert f"accuracy by {name} is" in page


@pytest.mark.parametrize("case", ["no positive prediction", "unsampled class"])
def test_figure_and_page_show_an_undefined_rate(case, tmp_path):
    p = make_predictions([[0.9, 1], [0.9, 0]], 100)
    groups = p.a if case == "no positive prediction" else np.where(p.y == 1, p.a, np.nan)
    features = {"site": groups, "sex": np.arange(len(p.y)) % 2}
    audit = tadet.audit(
        p.y, p.prediction, sensitive_features=features, before=p.y, at_least={"precision": 0.3}
    )
    audit.write_figure(tmp_path / "rates.svg")
    assert "undefined" in (tmp_path / "rates.svg").read_text()
    assert "undefined" in audit.to_html()
    assert "undefined" in str(audit)


def test_many_classes_are_all_in_the_json_and_the_largest_gaps_in_the_text():
    recall = np.full((114, 2), 0.9)
    recall[77, 1] = 0.2
    p = make_predictions(recall, 30)
    audit = tadet.audit(p.y, p.prediction, sensitive_features=p.a)
    lines = str(audit).splitlines()
    assert "class: 77" in lines
    assert len(lines) < 110
    assert len(audit.to_dict()["evidence"][0]["rates"]) == 114


def test_noise_floor_of_many_cells_matches_the_binomial_distribution():
    rng = np.random.default_rng(0)
    correct_counts = rng.binomial(10, 0.5, (500, 300, 2))
    expected = np.quantile(np.ptp(correct_counts / 10, axis=-1).mean(axis=-1), 0.95)
    p = make_predictions(correct_counts[0] / 10, 10)
    assert stats.noise_floor(p.y, p.prediction, p.a, 300) == pytest.approx(expected, rel=0.05)


def test_bootstrap_of_many_classes_equals_the_dense_computation(monkeypatch):
    p = make_predictions(np.full((120, 2), 0.8), 10)
    sparse = metrics.sample_bootstrap([p], draws=20).recall
    monkeypatch.setattr(metrics, "MAX_DENSE_CLASSES", 120)
    assert sparse == pytest.approx(metrics.sample_bootstrap([p], draws=20).recall)
