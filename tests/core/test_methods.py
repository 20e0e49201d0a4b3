"""Each method's golden values, and the property that defines it."""

import itertools
import math

import pytest
import torch
from torch.nn import functional as F

import tadet

# The cells 00, 01, 10 and 11 hold 5, 1, 1 and 3 examples.
CELLS = torch.tensor([0] * 5 + [1, 2] + [3] * 3)
Y = CELLS // 2
A = CELLS % 2
BATCH = tadet.Batch(Y, A)


@pytest.fixture(autouse=True)
def model():
    torch.manual_seed(0)
    return tadet.ViT(image_size=8, patch=4, width=6, layers=1, heads=2, mlp=4)


def build_outputs(logits=None, features=None, rows=10, scoring="plain"):
    """Return outputs that are leaf tensors, so that a test can read their gradients."""
    logits = torch.randn(rows, 1) if logits is None else torch.tensor(logits)
    features = torch.randn(len(logits), 6) if features is None else torch.tensor(features)
    qkv = (torch.randn(len(logits), 2, 5, 3) for _ in range(3))
    return tadet.Outputs(*(t.requires_grad_() for t in (logits, features, *qkv)), scoring=scoring)


def compute_gradient(loss, tensor):
    return torch.autograd.grad(loss, tensor, retain_graph=True, materialize_grads=True)[0]


def assert_gradient_reversal(method, out, activations, l_adv, weight, batch=BATCH):
    """Assert that the adversary descends `l_adv`, and `activations` ascends it times `weight`."""
    loss = method(out, batch)
    torch.testing.assert_close(loss.terms["adversary"], l_adv)
    for parameter in method.parameters():
        torch.testing.assert_close(
            compute_gradient(loss.total(), parameter), compute_gradient(l_adv, parameter)
        )
    assert compute_gradient(l_adv, activations).abs().max() > 1e-3
    torch.testing.assert_close(
        compute_gradient(loss.total(), activations), -weight * compute_gradient(l_adv, activations)
    )


def compute_bce(logits, target):
    return F.binary_cross_entropy_with_logits(logits, target.float())


# ---- The paper's baselines and ablations ----


def test_mmd_golden_value(model):
    out = build_outputs([[0.0]] * 3, [[0.0, 0], [2, 0], [4, 4]])
    method = tadet.MMD(model, Y, A, beta=2.0)
    y = torch.tensor([0, 1, 1])
    assert method(out, tadet.Batch(y, torch.tensor([0, 0, 1]))).terms["mmd"].item() == 10
    single_group_loss = method(out, tadet.Batch(y, torch.tensor([0, 0, 0]))).terms["mmd"]
    assert single_group_loss == 0
    assert (compute_gradient(single_group_loss, out.features) == 0).all()


def test_mmd_gradient_reduces_the_distance_between_group_means(model):
    out = build_outputs()
    updated_features = out.features - 0.1 * compute_gradient(
        tadet.MMD(model, Y, A)(out, BATCH).total(), out.features
    )
    before, after = (
        (f[A == 0].mean(0) - f[A == 1].mean(0)).norm() for f in (out.features, updated_features)
    )
    assert after < before


def test_dann_ramp_golden_values():
    actual = [tadet.ramp(p).item() for p in (0.0, 0.1, 0.5, 1.0)]
    assert actual == pytest.approx([0, 0.462117, 0.986614, 0.999909], abs=1e-6)


def test_dann_reverses_the_gradient_by_alpha_times_the_ramp(model):
    method = tadet.DANN(model, Y, A, alpha=2.0)
    out = build_outputs()
    (network,) = method.adversary.networks
    l_adv = compute_bce(network(out.features)[:, 0], A)
    assert_gradient_reversal(
        method, out, out.features, l_adv, 2 * 0.462117, BATCH._replace(progress=0.1)
    )


@pytest.mark.parametrize("scope", ["global", "class-specific"])
@pytest.mark.parametrize("input_name", ["features", "queries", "class-query"])
def test_table_2_adversaries_take_the_configured_input(model, input_name, scope):
    method = tadet.Tadet(
        model, Y, A, alpha=0.5, beta=0.0, adversary_input=input_name, adversary=scope
    )
    out = build_outputs()
    networks = method.adversary.networks
    inputs = {"features": out.features, "queries": out.q, "class-query": out.q[:, :, 4]}
    x = inputs[input_name].flatten(1)
    logits = torch.cat(
        [networks[0 if scope == "global" else y](row) for row, y in zip(x, Y, strict=True)]
    )
    activations = out.features if input_name == "features" else out.q
    assert_gradient_reversal(method, out, activations, compute_bce(logits, A), 0.5)


@pytest.mark.parametrize("method_class", [tadet.DANN, tadet.Beutel])
def test_class_specific_adversary_is_selected_by_the_label(model, method_class):
    method = method_class(model, Y, A, adversary="class-specific")
    out = build_outputs()
    expected = [method.adversary.networks[y](f) for f, y in zip(out.features, Y, strict=True)]
    torch.testing.assert_close(method(out, BATCH).adversary_logits, torch.cat(expected))


def test_global_query_loss_ignores_the_class(model):
    out = build_outputs()
    gap = out.q[A == 0, :, :4].mean(dim=0) - out.q[A == 1, :, :4].mean(dim=0)
    loss = tadet.Tadet(model, Y, A, beta=3.0, query_loss="global")(out, BATCH)
    torch.testing.assert_close(loss.terms["query"], 3 * gap.norm(dim=1).mean())


def test_gap_is_group_0_minus_group_1():
    assert tadet.pair_gaps(CELLS.square().float(), Y, A)[:, 0].tolist() == [0 - 1, 4 - 9]


def test_laftr_golden_values():
    assert tadet.laftr_loss(torch.full((10,), 0.3), Y, A).item() == pytest.approx(2)
    h = torch.tensor([0.2, 0.4, 0.9, 0.5, 0.6])
    y = torch.tensor([0, 0, 0, 1, 1])
    a = torch.tensor([0, 0, 1, 0, 1])
    assert tadet.laftr_loss(h, y, a).item() == pytest.approx(1.3)


def test_laftr_adversary_takes_the_label_and_reverses_the_gradient(model):
    method = tadet.LAFTR(model, Y, A, alpha=0.7)
    out = build_outputs()
    h = method.adversary(torch.column_stack([out.features, Y]))[:, 0].sigmoid()
    l_adv = sum((h - A)[cell == CELLS].abs().mean() for cell in range(4))
    assert_gradient_reversal(method, out, out.features, l_adv, 0.7)


def test_domain_independent_trains_one_head_and_predicts_with_both(model):
    out = build_outputs([[2.0, -3.0]], scoring="sum")
    loss = tadet.DomainIndependent(model, Y, A)(out, tadet.Batch(Y[-1:], A[:1])).total()
    assert loss.item() == pytest.approx(0.126928, abs=1e-6)
    assert compute_gradient(loss, out.logits)[0, 1] == 0
    assert out.score.item() == -1


def test_default_cnn_has_the_body_of_resnet_50():
    with torch.device("meta"):
        cnn = tadet.CNN()
        assert cnn.body(torch.empty(2, 3, 224, 224)).shape == (2, 2048, 7, 7)
    assert sum(p.numel() for p in cnn.body.parameters()) == 23_508_032


def test_cnn_agrees_with_transformers_resnet():
    transformers = pytest.importorskip("transformers")
    cnn = tadet.CNN(32, 4, [2, 1])
    x = torch.randn(3, 3, 32, 32)
    reference = transformers.ResNetModel(
        transformers.ResNetConfig(embedding_size=4, hidden_sizes=[16, 32], depths=[2, 1])
    )

    def sort_shortcuts_last(body):
        items = sorted(body.named_parameters(), key=lambda item: "shortcut" in item[0])
        return [parameter for _, parameter in items]

    for target, source in zip(
        sort_shortcuts_last(cnn.body), sort_shortcuts_last(reference), strict=True
    ):
        target.data = source.data
    torch.testing.assert_close(cnn(x).features, reference(x).pooler_output.flatten(1))


@pytest.mark.parametrize(
    ("name", "settings"), [("tadet", {}), ("dann", {"adversary_input": "queries"})]
)
def test_method_that_needs_queries_rejects_a_cnn(name, settings):
    with pytest.raises(ValueError, match="--arch"):
        tadet.METHODS[name](tadet.CNN(32, 4, [1]), Y, A, **settings)


# ---- Weighting and sampling ----


@pytest.mark.parametrize(
    ("method", "settings", "weights"),
    [
        (tadet.Finetune, {}, [1, 1, 1, 1]),
        (tadet.Reweight, {}, [0.72, 2.4, 2.4, 0.533333]),
        (tadet.Reweight, {"balance": "within-class"}, [0.6, 3, 2, 0.666667]),
        (tadet.Odds, {}, [0.5, 2.5, 2.5, 0.833333]),
        (tadet.Tadet, {"balance": "equal-cell"}, [0.5, 2.5, 2.5, 0.833333]),
        (tadet.Resample, {}, [1, 1, 1, 1]),  # Weighting as well would correct twice.
    ],
)
def test_cell_weights_golden_values(model, method, settings, weights):
    out = build_outputs()
    losses = F.binary_cross_entropy_with_logits(out.logits[:, 0], Y.float(), reduction="none")
    actual = method(model, Y, A, **settings)(out, BATCH).terms["task"]
    torch.testing.assert_close(actual, (torch.tensor(weights)[CELLS] * losses).mean())


def test_kamiran_calders_weights_make_label_and_group_independent():
    counts = torch.tensor([[50.0, 7], [21, 12]])
    mass = counts * tadet.cell_weights(counts, "kamiran-calders")
    torch.testing.assert_close(mass, torch.outer(counts.sum(dim=1), counts.sum(dim=0)) / 90)


def test_balanced_batches_have_equal_cells_and_repeat_examples_evenly(model):
    cells = CELLS.repeat(8)
    order = tadet.Resample(model, cells // 2, cells % 2).sample(torch.Generator().manual_seed(0))
    assert all(cells[batch].bincount().tolist() == [4] * 4 for batch in order.split(16))
    use_counts = order.bincount(minlength=80)
    assert len(order) == 80
    for cell in (0, 1):
        assert use_counts[cells == cell].max() - use_counts[cells == cell].min() == 1


def test_balancing_rejects_an_empty_cell(model):
    with pytest.raises(ValueError, match="balance="):
        tadet.Reweight(model, Y, Y)


def test_odds_penalty_golden_value_and_gradient_sign(model):
    out = build_outputs(torch.tensor([[0.1], [0.4], [0.5], [0.9]]).logit().tolist())
    batch = tadet.Batch(torch.tensor([0, 0, 1, 1]), torch.tensor([0, 1, 0, 1]))
    penalty = tadet.Odds(model, Y, A, beta=2.0)(out, batch).terms["odds"]
    assert penalty.item() == pytest.approx(2 * (0.3**2 + 0.4**2))
    assert compute_gradient(penalty, out.logits).sign().flatten().tolist() == [-1, 1, -1, 1]


# ---- The other adversaries and losses ----


@pytest.mark.parametrize(
    ("labels", "cells"), [("positive", [0, 0, 3, 3]), ("negative", [3, 3, 0, 0])]
)
def test_beutel_sample_has_the_selected_label_and_equal_groups(model, labels, cells):
    all_cells = CELLS.repeat(5)
    method = tadet.Beutel(model, all_cells // 2, all_cells % 2, sample_size=6, sample_labels=labels)
    assert all_cells[method.in_sample == 1].bincount(minlength=4).tolist() == cells


def test_beutel_adversary_trains_only_on_its_sample(model):
    method = tadet.Beutel(model, Y, A, alpha=0.4)
    out = build_outputs()
    rows = torch.randperm(10)
    y = Y[rows]
    a = A[rows]
    in_sample = method.in_sample[rows] == 1
    l_adv = compute_bce(method.adversary(out.features, y)[in_sample], a[in_sample])
    for groups in (a, torch.where(y == 0, 1 - a, a)):  # The negatives' a changes nothing.
        batch = tadet.Batch(y, groups, rows)
        assert_gradient_reversal(method, out, out.features, l_adv, 0.4, batch)
        torch.testing.assert_close(method(out, batch).terms["task"], compute_bce(out.score, y))


def test_zhang_projection_golden_values():
    task = torch.tensor([1.0, 2])
    assert tadet.project_away(task, torch.tensor([2.0, 0]), 0.5).tolist() == [-1, 2]
    assert tadet.project_away(task, torch.zeros(2), 0.5).tolist() == [1, 2]


def test_zhang_projects_only_the_model_gradients(model):
    method = tadet.Zhang(model.double(), Y, A, alpha=0.3).double()
    out = model(torch.randn(10, 3, 8, 8).double())
    method.c.data.fill_(-0.5)
    s = (1.5 * out.score).sigmoid()
    logits = method.adversary(torch.column_stack([s, s * Y, s * (1 - Y)]))[:, 0]
    l_adv = F.binary_cross_entropy_with_logits(logits, A.double())
    task = F.binary_cross_entropy_with_logits(out.score, Y.double())
    expected = {
        p: (compute_gradient(task, p), compute_gradient(l_adv, p)) for p in model.parameters()
    }
    adversary_gradient = compute_gradient(l_adv, method.adversary.weight)
    method.backward(method(out, BATCH), model)
    torch.testing.assert_close(method.adversary.weight.grad, adversary_gradient)
    for parameter, (g_p, g_a) in expected.items():
        projection = (g_p * g_a).sum() / g_a.square().sum().clamp(min=1e-300)
        torch.testing.assert_close(
            parameter.grad, g_p - (projection + 0.3) * g_a, atol=1e-12, rtol=1e-6
        )


def test_confusion_golden_values():
    assert tadet.confusion_loss(torch.zeros(1)).item() == pytest.approx(0.693147, abs=1e-6)
    logits = torch.tensor([math.log(9)])
    assert tadet.confusion_loss(logits).item() == pytest.approx(1.203973, abs=1e-6)


def test_confusion_trains_only_the_encoder_and_bce_only_the_adversary(model):
    method = tadet.Confusion(model, Y, A, alpha=2.0)
    out = build_outputs()
    total = method(out, BATCH).total()
    logits = method.adversary(out.features)[:, 0]
    uniform = compute_bce(logits, torch.full((10,), 0.5))
    torch.testing.assert_close(
        compute_gradient(total, out.features), 2 * compute_gradient(uniform, out.features)
    )
    for parameter in method.parameters():
        torch.testing.assert_close(
            compute_gradient(total, parameter), compute_gradient(compute_bce(logits, A), parameter)
        )


def test_domain_discriminative_divides_out_the_prior(model):
    method = tadet.DomainDiscriminative(model, Y, A)
    posterior = torch.tensor([0.5, 0.1, 0.25, 0.15])
    out = build_outputs(
        [(posterior / torch.tensor([0.5, 0.1, 0.1, 0.3])).log().tolist()], scoring="cells"
    )
    for cell in torch.arange(4)[:, None]:  # In training, these logits mean that posterior.
        loss = method(out, tadet.Batch(cell // 2, cell % 2)).total()
        torch.testing.assert_close(loss, -posterior[cell].log()[0])
    assert out.score.item() == pytest.approx(math.log(3 / 2))


@pytest.mark.parametrize("balance", ["equal-cell", "batches"])
def test_domain_discriminative_prior_is_uniform_after_balancing(model, balance):
    method = tadet.DomainDiscriminative(model, Y, A, balance=balance)
    assert method.log_prior.exp().tolist() == pytest.approx([0.25] * 4)


@pytest.mark.parametrize("seed", range(3))
def test_end_equals_a_loop_over_pairs(seed):
    torch.manual_seed(seed)
    features = torch.randn(12, 3)
    y, a = torch.randint(2, (2, 12))
    within = ([], [])
    across = []
    for i, j in itertools.combinations(range(12), 2):
        cosine = F.cosine_similarity(features[i], features[j], dim=0).item()
        if a[i] == a[j]:
            within[a[i]].append(cosine)
        elif y[i] == y[j]:
            across.append((1 - cosine) / 2)
    orthogonal = sum(abs(sum(group)) for group in within) / sum(map(len, within))
    expected = [orthogonal, sum(across) / len(across)]
    assert list(tadet.end_terms(features, y, a)) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("order", [[0, 1, 2, 3], [3, 1, 0, 2]])
def test_end_golden_values_in_any_order_and_at_any_scale(model, order):
    features = torch.tensor([[1.0, 0], [1.8, 2.4], [0, 1], [0.8, -0.6]])[order]
    y, a = torch.tensor([[0, 1, 1, 0], [1, 1, 0, 0]])[:, order]
    method = tadet.EnD(model, Y, A, alpha=2.0, beta=3.0)
    terms = method(build_outputs([[0.0]] * 4, features.tolist()), tadet.Batch(y, a)).terms
    assert terms["disentangling"].item() == pytest.approx(2 * 0.6)
    assert terms["entangling"].item() == pytest.approx(3 * 0.1)


@pytest.mark.parametrize("name", tadet.METHODS)
@pytest.mark.parametrize("rows", [[0, 1, 2], [0, 5], [5, 6], [9]], ids=str)
def test_batch_with_empty_cells_gives_finite_gradients(name, rows):
    method_class = tadet.METHODS[name]
    model = tadet.ViT(8, 4, 6, 1, 2, 4, **method_class.get_head_options(2, 2))
    method = method_class(model, Y, A)
    rows = torch.tensor(rows)
    loss = method(model(torch.randn(len(rows), 3, 8, 8)), tadet.Batch(Y[rows], A[rows], rows))
    method.backward(loss, model)
    assert all(p.grad.isfinite().all() for p in [*model.parameters(), *method.parameters()])


@pytest.mark.parametrize("name", tadet.METHODS)
def test_celeba_coding_gives_every_method_the_same_loss(name):
    def compute_terms(y, a):
        torch.manual_seed(0)
        method_class = tadet.METHODS[name]
        model = tadet.ViT(8, 4, 6, 1, 2, 4, **method_class.get_head_options(2, 2))
        return method_class(model, y, a)(model(torch.randn(10, 3, 8, 8)), tadet.Batch(y, a)).terms

    torch.testing.assert_close(compute_terms(2 * Y - 1, 2 * A - 1), compute_terms(Y, A))


def test_groupdro_golden_value_and_gradient(model):
    method = tadet.GroupDRO(model, Y, A)
    out = build_outputs([[-99.0], [-99.0], [99.0], [-100.0]])  # The losses are 0, 0, 0 and 100.
    loss = method(out, tadet.Batch(torch.tensor([0, 0, 1, 1]), torch.tensor([0, 1, 0, 1]))).total()
    assert method.q.flatten().tolist() == pytest.approx([0.174878] * 3 + [0.475367], abs=1e-6)
    assert loss.item() == pytest.approx(47.5367, abs=1e-4)
    assert compute_gradient(loss, out.logits)[3].item() == pytest.approx(-0.475367, abs=1e-6)


@pytest.mark.parametrize(("sign", "is_reversed"), [(1, True), (-1, False)])
def test_bounded_reversal_applies_only_while_the_adversary_outperforms_the_prior(
    model, sign, is_reversed
):
    method = tadet.Adversarial(model, Y, A, reversal="bounded", adversary="class-specific")
    prior = method.prior_loss.neg().exp()
    assert prior.flatten().tolist() == pytest.approx([5 / 6, 1 / 6, 1 / 4, 3 / 4])
    method.adversary.forward = lambda x, y: x[:, 0]
    out = build_outputs(features=(sign * (4.0 * A - 2))[:, None].expand(10, 6).tolist())
    assert (compute_gradient(method(out, BATCH).total(), out.features) != 0).any() == is_reversed


@pytest.mark.parametrize(("probability", "expected"), [(0.62, True), (0.58, False)])
def test_adversary_is_compared_with_the_prior_of_each_class(model, probability, expected):
    """The priors of these two examples' groups are 5/6 and 1/4, with geometric mean 0.456."""
    method = tadet.Adversarial(model, Y, A, reversal="bounded", adversary="class-specific")
    batch = tadet.Batch(torch.tensor([0, 1]), torch.tensor([0, 0]))
    method.adversary.forward = lambda x, y: x[torch.arange(2), y]
    probabilities = torch.tensor(
        [[probability, 0.99], [0.99, 0.35]]
    )  # Of group 0, by each class's head.
    assert method.outperforms_prior(-probabilities.logit(), batch) == expected


def test_bounded_reversal_scales_the_gradient_by_alpha(model):
    method = tadet.Adversarial(model, Y, A, alpha=0.4, reversal="bounded")
    method.outperforms_prior = lambda x, batch: torch.tensor(True)
    out = build_outputs()
    assert_gradient_reversal(
        method, out, out.features, compute_bce(method.adversary(out.features, Y), A), 0.4
    )


def test_single_logit_gives_the_probabilities_of_both_classes():
    probabilities = tadet.probabilities(torch.tensor([math.log(3)]))
    assert probabilities[0].tolist() == pytest.approx([0.25, 0.75])


def test_foreign_network_is_directed_to_make_loss():
    labels = torch.tensor([0, 1])
    with pytest.raises(ValueError, match="make_loss"):
        tadet.METHODS["groupdro"](torch.nn.Linear(4, 2), labels, labels)
