"""A few rows with a known group train almost as well as all, and never support a false verdict."""

import pytest
import torch
from populations import sample_population

import metrics
import tadet
from experiments import stats
from experiments.debias.labels import LabelTensors
from experiments.debias.rate_penalties import build_floor_penalties
from experiments.verdicts import Budget


def hide_groups(groups, labeled_count):
    return [group if row < labeled_count else None for row, group in enumerate(groups.tolist())]


def test_200_labeled_rows_halve_the_gap_on_new_people():
    x, y, a = sample_population(3000, seed=3)
    with pytest.warns(UserWarning, match="inferred"):
        model = tadet.FairClassifier().fit(x, y, sensitive_features=hide_groups(a, 200))
    test_x, test_y, test_a = sample_population(20_000, seed=4)
    unconstrained_gap, selected_gap = (
        stats.summarize(metrics.Predictions(test_y, test_a, y_pred))["equalized_odds"]
        for y_pred in (model.predict_risk(test_x).argmax(axis=1), model.predict(test_x))
    )
    assert unconstrained_gap > 0.12
    assert selected_gap < unconstrained_gap / 2


def test_imputed_groups_do_not_meet_a_budget():
    x, y, a = sample_population(2000, seed=3)
    with pytest.warns(UserWarning):
        model = tadet.FairClassifier(max_eo=0.3).fit(x, y, sensitive_features=hide_groups(a, 80))
    assert model.met_ is False


def test_precision_floor_weights_a_class_balanced_sheet_to_the_prevalence():
    rows = torch.arange(4000)
    y = (rows < 400).long()
    a = torch.where((rows < 200) | (rows >= 3800), rows % 2, -1)
    names = metrics.Names("y", "a", ["no", "yes"], ["u", "v"])
    labels = LabelTensors(y, a[None], rows.numpy(), (names,))
    (floor,) = build_floor_penalties(labels, Budget(at_least={"precision": 0.5}))
    rates, _, _ = floor.compute_rates((y ^ (rows % 5 == 0)).double().numpy()[:, None])
    expected = 0.1 * 0.8 / (0.1 * 0.8 + 0.9 * 0.2)
    assert rates.flatten().tolist() == pytest.approx([expected, expected])
