"""More than two classes and groups: each loss is compared with a naive loop."""

import itertools
import math

import pytest
import torch
from torch.nn import functional as F

import tadet

K = 3
G = 4
PAIRS = list(itertools.combinations(range(G), 2))
CELLS = torch.tensor([*range(11), *range(0, 11, 2), 4, 4, 9])  # The last cell is empty.
Y = CELLS // G
A = CELLS % G
BATCH = tadet.Batch(Y, A)


def build_method_and_outputs(name, **settings):
    """Return a method, and its model's outputs for the batch."""
    torch.manual_seed(0)
    method_class = tadet.METHODS[name]
    model = tadet.ViT(8, 4, 6, 1, 2, 4, **method_class.get_head_options(K, G))
    return method_class(model, Y, A, **settings), model(3 * torch.randn(len(Y), 3, 8, 8))


def iterate_gaps(values):
    """Yield the difference of cell means for each class and pair of nonempty cells."""
    for k, (g, h) in itertools.product(range(K), PAIRS):
        first = values[k * G + g == CELLS]
        second = values[k * G + h == CELLS]
        if len(first) and len(second):
            yield first.mean(dim=0) - second.mean(dim=0)


def test_query_loss_golden_value_for_three_groups():
    q = torch.tensor([[0.0, 0, 7], [3, 4, 8], [0, 0, 9], *[[1, 1, 1]] * 3]).view(6, 1, 3, 1)
    y = torch.tensor([0, 0, 0, 1, 1, 1])
    a = torch.tensor([0, 1, 2, 0, 1, 2])
    assert tadet.query_loss(q, y, a, groups=3).item() == pytest.approx(10 / 6)


def test_tadet_has_softmax_adversaries_and_averages_over_group_pairs():
    method, out = build_method_and_outputs("tadet", beta=2.0)
    terms = method(out, BATCH).terms
    distances = sum(gap[:, :-1].norm(dim=1).mean() for gap in iterate_gaps(out.q))
    torch.testing.assert_close(terms["query"], 2 * distances / (K * len(PAIRS)))
    networks = method.adversary.networks
    logits = torch.stack([networks[y](q[:, -1].flatten()) for q, y in zip(out.q, Y, strict=True)])
    torch.testing.assert_close(terms["adversary"], F.cross_entropy(logits, A))
    torch.testing.assert_close(terms["task"], F.cross_entropy(out.logits, Y))
    assert logits.shape == (len(Y), G)
    assert out.logits.shape == (len(Y), K)


def test_mmd_is_the_mean_over_group_pairs():
    method, out = build_method_and_outputs("mmd", beta=1.0)
    means = [out.features[g == A].mean(dim=0) for g in range(G)]
    expected = sum((means[g] - means[h]).norm() for g, h in PAIRS) / len(PAIRS)
    torch.testing.assert_close(method(out, BATCH).terms["mmd"], expected)


def test_odds_penalty_is_twice_the_mean_squared_gap_in_soft_recall():
    method, out = build_method_and_outputs("odds", beta=1.0)
    soft_recall = out.logits.softmax(dim=1)[range(len(Y)), Y]
    expected = 2 * sum(gap**2 for gap in iterate_gaps(soft_recall)) / (K * len(PAIRS))
    torch.testing.assert_close(method(out, BATCH).terms["odds"], expected, rtol=1e-4, atol=0)


def test_laftr_is_four_times_the_mean_cell_error():
    method, out = build_method_and_outputs("laftr")
    loss = method(out, BATCH)
    inputs = torch.cat([out.features, F.one_hot(Y)[:, 1:]], dim=1)
    errors = 1 - method.adversary(inputs).softmax(dim=1)[range(len(Y)), A]
    expected = 4 * sum(errors[cell == CELLS].mean() for cell in range(11)) / 12
    torch.testing.assert_close(loss.terms["adversary"], expected)


def test_domain_independent_has_a_softmax_for_each_group():
    method, out = build_method_and_outputs("domain-independent")
    group_logits = torch.stack([z[K * a : K * a + K] for z, a in zip(out.logits, A, strict=True)])
    torch.testing.assert_close(method(out, BATCH).total(), F.cross_entropy(group_logits, Y))
    torch.testing.assert_close(out.score, sum(out.logits.split(K, dim=1)))


def test_domain_discriminative_sums_the_cells_of_each_class():
    method, out = build_method_and_outputs("domain-discriminative")
    class_probabilities = [cells.sum(dim=1) for cells in out.logits.softmax(dim=1).split(G, dim=1)]
    torch.testing.assert_close(
        tadet.probabilities(out.score), torch.stack(class_probabilities, dim=1)
    )
    prior = torch.cat([CELLS.bincount(), torch.tensor([20 / 12])])  # The empty cell gets the mean.
    expected = F.cross_entropy(out.logits + prior.log(), CELLS)
    torch.testing.assert_close(method(out, BATCH).total(), expected)


def test_confusion_loss_golden_values_for_several_groups():
    assert tadet.confusion_loss(torch.zeros(2, 4)).item() == pytest.approx(math.log(4))
    skewed_logits = torch.tensor([[1.0, 1, 2]]).log()
    assert tadet.confusion_loss(skewed_logits).item() == pytest.approx(math.log(32) / 3)


def test_weights_sampling_and_groupdro_skip_empty_cells():
    method, out = build_method_and_outputs("groupdro")
    equal_cell_mass = method.counts * tadet.cell_weights(method.counts, "equal-cell")
    assert equal_cell_mass.flatten().tolist() == pytest.approx([20 / 11] * 11 + [0])
    within_class_mass = method.counts * tadet.cell_weights(method.counts, "within-class")
    assert within_class_mass[2].tolist() == pytest.approx([2, 2, 2, 0])
    assert CELLS[method.sample(torch.Generator())].tolist() == list(range(11))
    method(out, BATCH)
    assert method.q[2, 3] == 0
    assert method.q.sum().item() == pytest.approx(1)


@pytest.mark.parametrize("name", ["tadet", "mmd", "odds", "groupdro", "end", "reweight"])
def test_direct_losses_are_invariant_to_group_numbering(name):
    method, out = build_method_and_outputs(name)
    renumbered = torch.tensor([2, 0, 3, 1])[A]
    renumbered_method = type(method)(tadet.ViT(8, 4, 6, 1, 2, 4, classes=K), Y, renumbered)
    actual = renumbered_method(out, tadet.Batch(Y, renumbered)).terms
    expected = method(out, BATCH).terms
    for term in expected.keys() - {"adversary"}:
        torch.testing.assert_close(actual[term], expected[term])


def test_equal_class_weights_do_not_depend_on_the_group():
    counts = torch.tensor([[6.0, 2], [3, 0], [1, 0]])
    weights = tadet.cell_weights(counts, "equal-class")
    torch.testing.assert_close(weights, torch.tensor([[0.5] * 2, [4 / 3] * 2, [4.0] * 2]))
