"""The parts of the engine, against hand-computed values, naive loops and scikit-learn."""

import math

import numpy as np
import pytest
import torch
from populations import sample_population
from sklearn import linear_model

import metrics
import tadet
from experiments.debias import readers
from experiments.debias.candidates import Candidate, CandidateMetrics, evaluate_scores
from experiments.debias.decision_rule import DecisionRulePath, compute_stacked_features
from experiments.debias.labels import LabelTensors
from experiments.debias.logistic_solver import LogisticSolver
from experiments.debias.model import FeatureModel
from experiments.debias.pipeline import fit_base_learners
from experiments.debias.rate_penalties import (
    EqualizedOddsPenalty,
    build_floor_penalties,
    find_logit_shift,
)
from experiments.debias.readers import FitOptions, TokenView
from experiments.debias.selection import (
    compute_selection_costs,
    select_candidate,
    select_replacement,
    serialize_frontier,
)
from experiments.reports.debias_notes import list_cost_notes
from experiments.verdicts import Budget


def make_labels(y, *attributes, person_ids=None):
    classes = "abcdefg"[: max(2, max(y) + 1)]
    names = tuple(metrics.Names("kind", "site", classes, "vwxyz"[: max(a) + 1]) for a in attributes)
    person_ids = np.arange(len(y)) if person_ids is None else person_ids
    return LabelTensors(torch.tensor(y), torch.tensor(np.array(attributes)), person_ids, names)


def make_token_view(tokens):
    return TokenView(tokens, np.arange(len(tokens)))


def compute_out_of_fold_accuracy(learner, tokens, y, a):
    """Fit `learner` on two classes and two groups, and return its accuracy on the class."""
    labels = make_labels(y, a)
    folds = labels.assign_folds(learner.fold_count, seed=0)
    learner.fit(make_token_view(tokens), labels, folds, FitOptions(epochs=2))
    cells = tadet.gather_rows(learner(torch.tensor(tokens)), folds).argmax(dim=1)
    return (cells.numpy() // 2 == y).mean()


# ---- Labels ----
@pytest.mark.parametrize("seed", range(3))
def test_folds_keep_a_person_together_and_spread_a_rare_cell(seed):
    person_ids = np.repeat(np.arange(100), np.random.default_rng(seed).integers(1, 5, 100))
    y = person_ids % 2
    a = (person_ids < 10).astype(int)
    folds = make_labels(y, a, person_ids=person_ids).assign_folds(5, seed).numpy()
    assert len(set(zip(person_ids, folds, strict=True))) == 100
    for k in (0, 1):
        assert set(folds[(y == k) & (a == 1)]) == set(range(5))


@pytest.mark.parametrize(
    ("unknown_group_weight", "expected"),
    [(0, [0.75, 0.75, 1.5, 1.5, 1.5, 0]), (1, [0.625, 0.625, 1.25, 1.25, 1.25, 1])],
)
def test_sample_weights_balance_the_cells(unknown_group_weight, expected):
    labels = make_labels([0, 0, 0, 1, 1, 1], [0, 0, 1, 0, 1, -1])
    assert labels.compute_sample_weights(unknown_group_weight).tolist() == pytest.approx(expected)


# ---- Base learners ----
def test_cell_loss_marginalizes_an_unknown_group():
    labels = make_labels([0, 1, 1], [1, 0, -1])
    logits = torch.tensor([0.1, 0.2, 0.3, 0.4]).log().expand(3, 1, 4)
    losses = readers.compute_cell_losses(logits, [torch.zeros(4)], labels.build_cell_masks())
    assert (-losses[:, 0]).exp().tolist() == pytest.approx([0.2, 0.3, 0.7])


@pytest.mark.parametrize("width", [4, 300], ids=["primal", "dual"])
def test_each_ridge_fold_model_matches_scikit_learn_on_the_other_folds(monkeypatch, width):
    monkeypatch.setattr(readers.Ridge, "l2_penalties", (0.3,))
    monkeypatch.setattr(readers, "CHUNK_ELEMENTS", 64)
    x, y, a = sample_population(200)
    x = np.pad(x * np.float32([1, 100, 0.01, 0]), [(0, 0), (0, width - 4)]) + 7
    labels = make_labels(y, a)
    folds = labels.assign_folds(5, seed=0)
    ridge = readers.Ridge(start=0, stop=1, width=width, cell_count=4)
    ridge.fit(make_token_view(x[:, None]), labels, folds, FitOptions())
    scores = ridge(torch.tensor(x[:, None]))

    cells = 2 * y + a
    weights = 1 / (4 * np.bincount(cells)[cells])
    standardized = x[:, :3] - weights @ x[:, :3]  # The constant column is ignored.
    standardized /= np.sqrt(weights @ standardized**2)
    targets = np.eye(4)[cells] - 0.25
    for fold in range(5):
        is_training = folds.numpy() != fold
        reference = linear_model.Ridge(0.3, fit_intercept=False)
        reference.fit(standardized[is_training], targets[is_training], weights[is_training])
        np.testing.assert_allclose(scores[:, fold], reference.predict(standardized), atol=1e-3)


def test_cross_fitting_by_person_prevents_memorizing_random_labels():
    person_ids = np.repeat(np.arange(80), 4)
    x = np.random.default_rng(0).normal(size=(80, 1, 100)).astype(np.float32)[person_ids]
    y = person_ids % 2
    a = person_ids // 2 % 2

    def compute_learner_accuracies(labels):
        model = FeatureModel(100, 2, [2])
        result = fit_base_learners(
            model.base_learners, make_token_view(x), labels, FitOptions(epochs=2)
        )
        predicted_cells = result.cell_scores.view(-1, 2, 4).argmax(dim=2).numpy()
        return (2 * y + a == predicted_cells.T).mean(axis=1)

    assert compute_learner_accuracies(make_labels(y, a)).min() > 0.6
    assert compute_learner_accuracies(make_labels(y, a, person_ids=person_ids)).max() < 0.4


def test_attention_finds_a_signal_in_any_token():
    rng = np.random.default_rng(0)
    y, a = rng.integers(2, size=(2, 400))
    tokens = rng.normal(size=(400, 8, 4)).astype(np.float32)
    tokens[np.arange(400), rng.integers(8, size=400), y] += 8
    attention = readers.Attention(start=0, stop=8, width=4, cell_count=4)
    assert compute_out_of_fold_accuracy(attention, tokens, y, a) > 0.95


def test_attention_on_one_token_equals_attention_on_two_copies_of_it():
    single = readers.Attention(start=0, stop=1, width=4, cell_count=4).eval()
    double = readers.Attention(start=0, stop=2, width=4, cell_count=4).eval()
    state = single.state_dict() | {"position": double.position, "place": double.place}
    double.load_state_dict(state)
    x = torch.randn(5, 1, 4)
    torch.testing.assert_close(single(x), double(x.repeat(1, 2, 1)))


def test_grid_ridge_finds_a_signal_that_the_mean_patch_lacks():
    rng = np.random.default_rng(0)
    y, a = rng.integers(2, size=(2, 400))
    patches = rng.normal(size=(400, 6, 6, 2)).astype(np.float32)
    patches[:, 0] += (2 * y - 1)[:, None, None]
    patches[:, 5] -= (2 * y - 1)[:, None, None]
    tokens = patches.reshape(400, 36, 2)
    grid = readers.GridRidge(start=0, stop=36, width=2, cell_count=4)
    top_left = grid.extract_features(torch.tensor(tokens))[0, :2]
    np.testing.assert_allclose(top_left, patches[0, :2, :2].mean(axis=(0, 1)), atol=1e-6)
    assert compute_out_of_fold_accuracy(grid, tokens, y, a) > 0.95


# ---- The decision rule ----
def test_stacked_features_are_cell_probabilities_and_class_log_probabilities():
    logits = torch.tensor([[1.0, 2, 3, 4]]).log()
    (features,) = compute_stacked_features(logits, class_count=2, group_counts=[2])
    assert features.tolist() == pytest.approx([0.1, 0.2, 0.3, 0.4, math.log(0.3), math.log(0.7)])


@pytest.mark.parametrize("class_count", [2, 3])
def test_odds_penalty_sums_the_core_penalty_over_the_known_groups(class_count):
    y, first, second = np.random.default_rng(0).integers([class_count, 2, 3], size=(60, 3)).T
    first[:9] = -1
    second[(y == 0) & (second == 2)] = 0  # An empty cell.
    score = torch.randn(60, tadet.count_logits(class_count)).squeeze(1)
    labels = make_labels(y, first, second)
    expected = tadet.odds_penalty(score[9:], labels.y[9:], labels.a[0, 9:], class_count, 2)
    expected += tadet.odds_penalty(score, labels.y, labels.a[1], class_count, 3)
    penalty, _ = EqualizedOddsPenalty(labels)(tadet.probabilities(score).numpy()[range(60), y])
    assert penalty == pytest.approx(expected.item(), rel=1e-5)


def make_rule_path(class_count, budget):
    """Return a rule path on random features, and its unpenalized scores."""
    rng = np.random.default_rng(0)
    y, first, second = rng.integers([class_count, 2, 3], size=(200, 3)).T
    first[:9] = -1
    x = rng.normal(size=(200, 3)) + np.stack([y, first, y == 1], axis=1)
    path = DecisionRulePath(torch.tensor(x).float(), make_labels(y, first, second), budget)
    return path, path.solver.compute_score()


@pytest.mark.parametrize("class_count", [2, 3])
@pytest.mark.parametrize("logit_scale", [1, 0.1])  # The second activates the scale barrier.
@pytest.mark.parametrize(
    "budget", [Budget(0.05), Budget(at_least={"ppv:b": 0.9}, max_gap={"selection:a": 0.05})]
)
def test_penalty_gradient_matches_finite_differences(class_count, logit_scale, budget):
    path, score = make_rule_path(class_count, budget)
    score *= logit_scale
    _, gradient = path.compute_penalty(20, score)
    noise = np.random.default_rng(1).normal(size=score.shape)
    for direction in (gradient, gradient + gradient.std() * noise):
        step = 1e-4 * logit_scale * direction / np.linalg.norm(direction)
        upper, lower = (path.compute_penalty(20, score + sign * step)[0] for sign in (1, -1))
        assert (upper - lower) / 2 == pytest.approx(np.vdot(gradient, step), rel=1e-5)


def test_shrinking_the_logits_does_not_lower_the_penalty():
    path, score = make_rule_path(2, Budget(0.05))
    expected, _ = path.compute_penalty(20, score)
    assert path.compute_penalty(20, score / 2)[0] == pytest.approx(expected, rel=1e-5)
    assert path.compute_penalty(20, score / 10)[0] > expected + 0.5


@pytest.mark.parametrize("class_count", [2, 4])
def test_logistic_solver_matches_scikit_learn(class_count):
    rng = np.random.default_rng(0)
    y = rng.integers(class_count, size=300)
    x = rng.normal(size=(300, 3)) + y[:, None] * [1, 0, -0.5]
    x = np.column_stack([x, x[:, 0] - x[:, 1]]) * [1, 100, 0.01, 1] + 5  # Collinear and unscaled.
    weights = rng.uniform(0.5, 1.5, size=300)
    solver = LogisticSolver(
        torch.tensor(x), torch.tensor(y), class_count, 0.05, torch.tensor(weights)
    )
    probabilities = tadet.probabilities(solver.fit().score(torch.tensor(x).float()))
    standardized = (x - x.mean(axis=0)) / x.std(axis=0)
    peer = linear_model.LogisticRegression(alpha=0.05 * 300, tol=1e-8)
    peer.fit(standardized, y, sample_weight=weights)
    np.testing.assert_allclose(probabilities, peer.predict_proba(standardized), atol=2e-3)


def test_logit_shift_is_the_least_at_which_every_group_clears_its_floor():
    score = torch.cat([torch.arange(-80.0, 20), torch.arange(-30.0, 70)]) + 0.5
    labels = make_labels([1] * 200, [0] * 100 + [1] * 100)
    shift = find_logit_shift(build_floor_penalties(labels, Budget(min_group_recall=0.7)), score)
    assert (score[:100] + shift > 0).sum() == 77  # 70 + 1.5 · 4.6
    assert find_logit_shift(build_floor_penalties(labels, Budget(min_group_recall=0.1)), score) == 0


# ---- Candidate metrics ----
def make_scores(recalls, cell_size=400):
    """Return the scores, classes and groups of the cells 00, 01, 10 and 11, with `recalls`."""
    y, a = np.repeat([[0, 0, 1, 1], [0, 1, 0, 1]], cell_size, axis=1)
    is_correct = np.concatenate([np.arange(cell_size) < recall * cell_size for recall in recalls])
    return torch.tensor(np.where(is_correct == y, 1.0, -1.0)), y, a


@pytest.mark.parametrize(
    ("budget", "expected"),
    [
        (Budget(0.10), 0.0303),  # 1.5 · √(4 · 0.0004)/2, up to the bootstrap's noise
        (Budget(0.14), 0),
        (Budget(0.14, strict=True), 0.0206),
        (Budget(min_ba=0.75), 0.0162),  # 1.5 · √(2 · 0.0004 + 2 · 0.000525)/4
        (Budget(min_recall=0.75), 0.0230),  # 1.5 · √(0.75 · 0.25/800)
        (Budget(min_group_recall=0.70), 0.0344),  # 1.5 · √(0.7 · 0.3/400)
        (Budget(at_least={"specificity": 0.70}), 0.0344),
        (Budget(at_least={"ppv": 0.70}), 0.0055),  # 0.7 + 1.5 · √(0.7 · 0.3/440) - 320/440
        (Budget(max_gap={"recall": 0.10}), 0.0456),  # 1.5 · √(0.0004 + 0.000525)
    ],
)
def test_shortfall_includes_the_margin_of_each_constraint(budget, expected):
    score, y, a = make_scores([0.8, 0.7, 0.7, 0.8])
    result = evaluate_scores(score, make_labels(y, a), budget)
    assert result.equalized_odds == pytest.approx(0.1)
    assert result.balanced_accuracy == pytest.approx(0.75)
    assert result.worst_group_accuracy == pytest.approx(0.7)
    assert result.shortfall == pytest.approx(expected, abs=0.005)


def test_standard_error_is_by_person_and_for_the_worst_attribute():
    score, y, a = make_scores([0.8, 0.7, 0.7, 0.8])
    rows = np.arange(len(y))
    by_row = evaluate_scores(score, make_labels(y, rows % 2, a), Budget())
    by_person = evaluate_scores(score, make_labels(y, a, person_ids=rows // 4), Budget())
    assert by_row.equalized_odds == pytest.approx(0.1)
    assert by_person.error == pytest.approx(2 * by_row.error, rel=0.2)


# ---- Selection ----
def make_candidate(eo, ba, worst_group=0.7, shortfall=0.0):
    result = CandidateMetrics(eo, ba, worst_group, 0, shortfall, False, {}, {})
    return Candidate(f"{eo} {ba}", None, None, result)


@pytest.mark.parametrize(
    ("shortfalls", "expected_index"),
    [
        ([0, 0, 0, 0], 0),
        ([0.1, 0.001, 0, 0], 2),  # The second is nearly feasible.
        ([0.2, 0.1, 0.05, 0.03], 0),  # With none feasible, no accuracy is spent on the shortfall.
    ],
)
def test_most_accurate_feasible_candidate_is_selected(shortfalls, expected_index):
    candidates = [make_candidate(0, 0.88 - i / 50, shortfall=s) for i, s in enumerate(shortfalls)]
    candidates.append(make_candidate(0, 0.52))  # Feasible, but hardly better than guessing.
    assert select_candidate(candidates, Budget(0.05), class_count=2) is candidates[expected_index]


def test_infeasible_budget_selects_the_nearest_candidate_that_does_not_level_down():
    unconstrained = make_candidate(0.3, 0.85, 0.5, shortfall=0.3)
    cell_balanced = make_candidate(0.2, 0.92, 0.7, shortfall=0.2)
    fairer = make_candidate(0.15, 0.915, 0.72, shortfall=0.15)
    leveled_down = make_candidate(0.08, 0.72, 0.6, shortfall=0.08)
    candidates = [unconstrained, cell_balanced, fairer, leveled_down]
    assert select_candidate(candidates, Budget(0.05), class_count=2) is fairer
    costs = compute_selection_costs(candidates, fairer, class_count=2)
    assert costs.nearer["name"] == leveled_down.name
    assert "72.0" in list_cost_notes(costs, margin=1.5)[-1]

    near_guessing = make_candidate(0.0, 0.55, 0.5)
    candidates.append(near_guessing)
    assert select_candidate(candidates, Budget(0.05), class_count=2) is fairer
    costs = compute_selection_costs(candidates, fairer, class_count=2)
    assert costs.uninformative["name"] == near_guessing.name
    notes = " ".join(list_cost_notes(costs, margin=1.5))
    assert "55.0" in notes
    assert "no candidate" not in notes


def test_a_model_in_use_is_not_replaced_by_a_larger_violation():
    original = make_candidate(0.06, 0.6, 0.2, shortfall=0.02)
    violating = make_candidate(0.2, 0.8, 0.6, shortfall=0.2)
    feasible = make_candidate(0.02, 0.75, 0.7)
    assert select_candidate([original, violating], Budget(0.05), class_count=2) is violating
    assert select_replacement([original, violating], Budget(0.05), class_count=2) is original
    assert select_replacement([original, violating, feasible], Budget(0.05), 2) is feasible


def test_no_budget_selects_the_least_eo_within_the_accuracy_tolerance():
    candidates = [
        make_candidate(0.15, 0.88),
        make_candidate(0.10, 0.875),
        make_candidate(0.08, 0.87, worst_group=0.71),
        make_candidate(0.05, 0.875, worst_group=0.69),  # Levels down.
        make_candidate(0.01, 0.86, worst_group=0.8),  # Beyond the tolerance.
    ]
    assert select_candidate(candidates, Budget(), class_count=2) is candidates[2]


def test_frontier_lists_only_the_selected_one_of_tied_candidates():
    values = [(0.2, 0.8), (0.05, 0.85), (0.0501, 0.85), (0, 0.8)]
    candidates = [make_candidate(eo, ba) for eo, ba in values]
    records = serialize_frontier(candidates, selected=candidates[2])
    assert [record["equalized_odds"] for record in records] == [0.2, 0.0501, 0]
    assert [record["chosen"] for record in records] == [False, True, False]
