"""Hardt's post-processing, on arrays, on a run and on a table of scores."""

import numpy as np
import pytest
from sklearn.base import BaseEstimator

import metrics
from experiments import stats, thresholds
from experiments.commands.thresholds import main
from experiments.tabular.data_config import DataConfig

TABLE_ARGV = ["scores.csv", "--task=dx=mel", "--protected=sex", "--score=risk"]


def compute_positive_rates(probabilities, y, a):
    """Return each group's FPR in the first row, and its TPR in the second."""
    groups = np.unique(a)
    return np.array([[probabilities[(y == k) & (a == g)].mean() for g in groups] for k in (0, 1)])


def fit_and_compute_rates(y, score, a, objective="balanced-accuracy"):
    rules = thresholds.fit_rules(y, score, a, objective)
    return compute_positive_rates(thresholds.compute_probabilities(rules, score, a), y, a)


def make_biased_scores(seed, row_count=800):
    rng = np.random.default_rng(seed)
    y = (rng.random(row_count) < 0.35).astype(int)
    a = np.where(rng.random(row_count) < 0.7, y, 1 - y)
    return y, np.round(rng.normal((1 + a) * y + 0.5 * a), 1), a


class ScorePassthrough(BaseEstimator):
    def fit(self, x, y):
        self.fitted_ = True
        return self

    def predict(self, x):
        return np.asarray(x)[:, 0]


def test_rules_match_hand_computed_values():
    y = np.repeat([0, 0, 1, 1], 10)
    a = np.repeat([0, 1, 0, 1], 10)
    score = np.concatenate([np.arange(10) < count for count in (2, 2, 8, 6)]).astype(float)
    first_rule, second_rule = thresholds.fit_rules(y, score, a, "accuracy")
    assert first_rule.compute_probability(np.array([0.0, 1])) == pytest.approx([1 / 15, 11 / 15])
    assert second_rule.compute_probability(np.array([0.0, 1])) == pytest.approx([0, 1])
    rates = fit_and_compute_rates(y, score, a, "accuracy")
    assert rates.ravel() == pytest.approx([0.2, 0.2, 0.6, 0.6])


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("objective", thresholds.OBJECTIVES)
def test_rates_are_equal_and_match_fairlearn(seed, objective):
    postprocessing = pytest.importorskip("fairlearn.postprocessing")
    y, score, a = make_biased_scores(seed)
    rates = fit_and_compute_rates(y, score, a, objective)
    assert rates[:, 0] == pytest.approx(rates[:, 1])
    optimizer = postprocessing.ThresholdOptimizer(
        estimator=ScorePassthrough(),
        constraints="equalized_odds",
        objective=objective.replace("-", "_") + "_score",
        predict_method="predict",
    ).fit(score[:, None], y, sensitive_features=a)
    probabilities = optimizer._pmf_predict(score[:, None], sensitive_features=a)[:, 1]
    assert rates == pytest.approx(compute_positive_rates(probabilities, y, a), abs=1e-6)


@pytest.mark.parametrize("scale", [0.0, 9.0, -9.0], ids=["constant", "perfect", "reversed"])
def test_degenerate_scores_give_equal_rates(scale):
    y, _, a = make_biased_scores(0)
    tpr = int(scale > 0)
    assert fit_and_compute_rates(y, scale * y, a).ravel() == pytest.approx([0, 0, tpr, tpr])


def test_three_groups_get_one_tpr_and_one_fpr():
    y, score, a = make_biased_scores(0)
    a[::3] = 2
    rates = fit_and_compute_rates(y, score, a)
    assert np.ptp(rates, axis=1) == pytest.approx([0, 0])
    assert rates[1, 0] > rates[0, 0] + 0.3


def test_command_fits_on_validation_and_predicts_for_test(run, capsys):
    directory = run()
    assert main([str(directory)]) == 0
    assert "protected attribute" in capsys.readouterr().out
    validation = stats.read_predictions(directory / "validation.csv")
    test = stats.read_predictions(directory / "thresholds-balanced-accuracy.csv")
    assert set(validation.files).isdisjoint(test.files)
    rules = thresholds.fit_rules(validation.y, validation.score, validation.a)
    probabilities = thresholds.compute_probabilities(rules, test.score, test.a)
    expected = np.random.default_rng(0).random(len(probabilities)) < probabilities
    assert test.prediction.tolist() == expected.tolist()


def test_command_reports_how_often_the_group_changes_the_prediction(run, capsys, monkeypatch):
    rules = [thresholds.ThresholdRule([threshold], [1.0]) for threshold in (-np.inf, 0.0)]
    monkeypatch.setattr(thresholds, "fit_rules", lambda *_: rules)
    directory = run()
    assert main([str(directory)]) == 0
    expected_fraction = (stats.read_predictions(directory / "predictions.csv").score <= 0).mean()
    assert expected_fraction > 0
    assert f"{100 * expected_fraction:.1f}% of the images" in capsys.readouterr().out


@pytest.fixture
def write_scores(tmp_path, monkeypatch):
    """A function that writes scores.csv, cycling through any `splits` that it receives."""
    monkeypatch.chdir(tmp_path)
    y, score, a = make_biased_scores(0, row_count=3000)

    def write_table(splits):
        lines = ["dx,sex,risk,split" if splits else "dx,sex,risk"]
        for row in range(len(y)):
            split = [splits[row % len(splits)]] if splits else []
            lines.append(",".join([("nv", "mel")[y[row]], "fm"[a[row]], str(score[row]), *split]))
        (tmp_path / "scores.csv").write_text("\n".join(lines))

    return write_table


@pytest.mark.parametrize(
    ("splits", "expected_sizes"),
    [
        ((), (2400, 600)),
        (("train", "val", "test"), (1000, 1000)),
        (("train", "test"), (1500, 1500)),
    ],
)
def test_table_is_divided_into_disjoint_fitting_and_test_rows(write_scores, splits, expected_sizes):
    write_scores(splits)
    config = DataConfig(paths=["scores.csv"], task="dx=mel", protected=["sex"])
    inputs = thresholds.load_table_scores(config, "risk")
    assert (len(inputs.validation.y), len(inputs.test.y)) == pytest.approx(expected_sizes, abs=4)
    assert set(inputs.validation.files).isdisjoint(inputs.test.files)


def test_thresholds_reduce_the_eo_of_a_table(write_scores):
    write_scores(["val", "test"])
    assert main(TABLE_ARGV) == 0
    p = stats.read_predictions("thresholds-balanced-accuracy.csv")
    assert metrics.equalized_odds(p.y, p.score > 1, p.a) > 0.2
    assert metrics.equalized_odds(p.y, p.prediction, p.a) < 0.07


@pytest.mark.parametrize(
    ("splits", "flag", "message"),
    [
        ([], "--out=scores.csv", "would overwrite an input"),
        (["val"], "--out=out.csv", "no test rows"),
        (["test"], "--out=out.csv", "validation cell is empty"),
    ],
)
def test_unusable_table_is_rejected(write_scores, capsys, splits, flag, message):
    write_scores(splits)
    assert main([*TABLE_ARGV, flag]) == 1
    assert message in capsys.readouterr().err
