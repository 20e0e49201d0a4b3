"""The reductions approach, against hand-computed values and fairlearn."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

import tadet
from experiments import cli
from experiments.methods import reductions
from experiments.models import Mixture

CELLS = torch.tensor([0] * 5 + [1, 2] + [3] * 3)
TEN_ROWS = reductions.Lagrangian(torch.zeros(10, 1), CELLS // 2, CELLS % 2, torch.ones(10))


@pytest.fixture(scope="module")
def lagrangian():
    rng = np.random.default_rng(0)
    y = rng.integers(2, size=3000)
    a = np.where(rng.random(3000) < 0.75, y, 1 - y)
    x = torch.tensor(np.c_[rng.normal(1.5 * y), rng.normal(2 * a)]).float()
    order = np.argsort(a, kind="stable")  # fairlearn's grid varies the group that occurs first.
    y, a = torch.tensor(y[order]), torch.tensor(a[order])
    return reductions.Lagrangian(x[order], y, a, torch.ones(3000))


@pytest.fixture
def estimator():
    return pytest.importorskip("sklearn.linear_model").LogisticRegression(tol=1e-8)


def compute_error_and_violation(lagrangian, h):
    h = torch.as_tensor(h).float()
    return lagrangian.compute_error(h).item(), lagrangian.compute_violations(h).max().item()


def test_weights_multipliers_and_violations_match_hand_computed_values():
    w = TEN_ROWS.compute_signed_weights(torch.tensor([[0, 0], [0, 2]]))
    torch.testing.assert_close(w, torch.tensor([-1, -1, 6, -2 / 3])[CELLS])
    assert reductions.compute_multipliers(torch.zeros(8)).tolist() == pytest.approx([100 / 9] * 8)
    h = torch.tensor([1.0, 0, 0, 0, 0, 1, 0, 1, 1, 0])
    gaps = torch.tensor([[1 / 5 - 2 / 6, 1 - 2 / 6], [0 - 2 / 4, 2 / 3 - 2 / 4]])
    torch.testing.assert_close(TEN_ROWS.compute_violations(h), torch.stack([gaps, -gaps]))


def test_signed_weight_is_the_decrease_of_the_lagrangian_from_predicting_one():
    lagrangian = TEN_ROWS._replace(costs=torch.rand(10))
    delta = torch.tensor([[0.3, -1], [0.5, 2]])

    def evaluate(h):
        return lagrangian.compute_error(h) + (delta * lagrangian.compute_violations(h)[0]).sum()

    gains = [10 * (evaluate(torch.zeros(10)) - evaluate(h)) for h in torch.eye(10)]
    torch.testing.assert_close(lagrangian.compute_signed_weights(delta), torch.stack(gains))


def test_exponentiated_gradient_matches_fairlearn(lagrangian, estimator):
    fairlearn = pytest.importorskip("fairlearn.reductions")
    x, y, a, _ = (part.numpy() for part in lagrangian)
    reference_model = fairlearn.ExponentiatedGradient(
        estimator, fairlearn.EqualizedOdds(difference_bound=0.01)
    )
    reference = reference_model.fit(x, y, sensitive_features=a)._pmf_predict(x)[:, 1]
    members = reductions.run_exponentiated_gradient(lagrangian, slack=0.01, round_count=100)
    predictions = torch.stack([lagrangian.predict(head) for head in members])
    actual = compute_error_and_violation(lagrangian, predictions.mean(dim=0))
    # About one standard error of either metric.
    assert actual == pytest.approx(
        compute_error_and_violation(lagrangian, reference.copy()), abs=0.01
    )
    assert compute_error_and_violation(lagrangian, predictions[0])[1] > 0.1


def test_grid_search_matches_fairlearn(lagrangian, estimator):
    fairlearn = pytest.importorskip("fairlearn.reductions")
    x, y, a, _ = (part.numpy() for part in lagrangian)
    reference_model = fairlearn.GridSearch(
        estimator, fairlearn.EqualizedOdds(), grid_size=61, grid_limit=0.5
    )
    reference_model.fit(x, y, sensitive_features=a)
    head = reductions.run_grid_search(lagrangian, limit=0.5, radius=5)
    actual = compute_error_and_violation(lagrangian, lagrangian.predict(head))
    assert actual == pytest.approx(
        compute_error_and_violation(lagrangian, reference_model.predict(x)), abs=0.002
    )
    assert actual[1] < 0.05


@pytest.mark.parametrize(
    ("settings", "predicts_rare_class"), [({}, True), ({"objective": "accuracy"}, False)]
)
def test_default_objective_predicts_a_rare_class(monkeypatch, settings, predicts_rare_class):
    y = (torch.arange(600) < 40).long()
    a = torch.arange(600) % 2
    features = torch.randn(600, 6) + 0.4 * y[:, None]
    monkeypatch.setattr(reductions.linear_models, "extract_features", lambda *_: features)
    model = Mixture("vit", 3, **tadet.ViT(8, 4, 6, 1, 2, 4).shape)
    method = reductions.Reductions(model, y, a, rounds=3, **settings)
    method.prepare(model, SimpleNamespace(y=y, a=a))
    recall = (model.members(features[:40]) > 0).float().mean()
    assert recall > 0.6 if predicts_rare_class else recall < 0.2


def test_empty_training_cell_is_rejected():
    y, a = torch.tensor([0, 0, 1]), torch.tensor([0, 1, 1])
    with pytest.raises(ValueError, match="both classes in both groups"):
        reductions.Reductions(tadet.ViT(8, 4, 6, 1, 2, 4), y, a)


def test_mixture_samples_one_member_for_each_image():
    torch.manual_seed(0)
    model = Mixture("vit", 4, **tadet.ViT(8, 4, 6, 1, 2, 4).shape)
    model.members.load_state_dict(
        {"weight": torch.zeros(4, 6), "bias": torch.tensor([1.0, -1, -1, -1])}
    )
    assert (model.predict(torch.zeros(2000, 3, 8, 8)) > 0).float().mean().item() == pytest.approx(
        0.25, abs=0.03
    )


def test_comparison_runs_the_toolkits_methods(toy_models, build_argv, capsys):
    rows = [
        "dbvae",
        "repair --repair-epochs 1",
        "adversarial-mask",
        "reductions --rounds 2",
    ]
    flags = [
        *build_argv(epochs=1, finetune_epochs=1),
        "--methods",
        *rows,
        "--seeds=0",
        "--alphas=1",
        "--betas=1",
    ]
    assert cli.main(["compare", *flags, "--pending"]) == 0
    commands = capsys.readouterr().out.splitlines()[-len(rows) :]
    assert all(line.startswith("python -m experiments --") for line in commands)
    for row, line in zip(rows, commands, strict=True):
        method, *method_flags = row.split()
        assert f"--method={method} " in line and "=".join(method_flags) in line
    assert cli.main(["compare", *flags]) == 0
    output = capsys.readouterr().out
    assert all(f"\n{row} " in output for row in rows)


def test_mixture_can_be_scored_and_refitted_through_init(toy_models, run):
    directory = run(method="reductions", search="grid", rounds=2)
    scored = run(init=str(directory / "model.pt"), epochs=0)
    assert (scored / "predictions.csv").read_bytes() == (directory / "predictions.csv").read_bytes()
    refitted = run(method="reductions", init=str(directory), epochs=0, rounds=3)
    assert tadet.load(refitted).members.out_features == 3


def test_reductions_suggests_no_control(toy_models, build_argv, capsys):
    assert cli.main(build_argv(method="reductions", rounds=2)) == 0
    assert "--method" not in capsys.readouterr().out  # With no epochs, the baseline is its control.
