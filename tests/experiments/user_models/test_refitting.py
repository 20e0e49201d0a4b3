"""`tadet.refit_head`: the returned model is evaluated by its own forward pass, on new rows."""

import copy
import warnings
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from user_networks import HIDDEN_SIZE, Network, concatenate_batches, make_batches, make_variant

import tadet
from experiments.debias import candidates
from experiments.user_models import forward_pass, head_search

BATCHES = make_batches(1500, batch_size=500)
X, Y, A = concatenate_batches(BATCHES)
TEST_X, TEST_Y, TEST_A = concatenate_batches(make_batches(20_000, seed=1))


@pytest.fixture(autouse=True, scope="module")
def use_few_candidates():
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(candidates, "GAP_WEIGHTS", (0, 4, 35))
        yield


@torch.no_grad()
def predict_classes(model, x):
    return tadet.decide(model.eval()(x).squeeze(1))


def compute_recalls(y_pred, y=TEST_Y, a=TEST_A):
    """Return the recall of each class in each group, by a naive loop."""
    return np.array(
        [
            [(y_pred[(y == k) & (a == g)] == k).double().mean() for g in a.unique()]
            for k in y.unique()
        ]
    )


def compute_eo(recalls):
    return np.ptp(recalls, axis=1).mean()


def refit_quietly(*arguments, **options):
    with warnings.catch_warnings(action="ignore"):
        return tadet.refit_head(*arguments, **options)


@pytest.fixture(scope="module")
def reference():
    return tadet.refit_head(Network(), BATCHES, max_eo=0.08)


def assert_same_head(result, reference):
    expected = reference.model.head.state_dict()
    actual = result.model.get_submodule(result.head).state_dict()
    torch.testing.assert_close(actual, expected, atol=2e-3, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("logit_count", "bias"), [(1, True), (2, True), (2, False)])
def test_the_constraint_holds_on_new_rows(logit_count, bias, dtype):
    model = Network(logit_count, bias).to(dtype)
    result = tadet.refit_head(model, BATCHES, max_eo=0.08)
    original = compute_recalls(predict_classes(model, TEST_X.to(dtype)))
    refitted = compute_recalls(predict_classes(result.model, TEST_X.to(dtype)))
    assert result.met
    assert compute_eo(refitted) < 0.08 < 0.15 < compute_eo(original)
    assert refitted.mean() > original.mean()
    assert result.refitted.balanced_accuracy == pytest.approx(refitted.mean(), abs=0.02)


def test_only_the_head_of_the_copy_changes():
    model = Network().train()
    model.auxiliary.eval()
    model.head.requires_grad_(False)
    state = copy.deepcopy(model.state_dict())
    random_state = torch.get_rng_state()
    result = tadet.refit_head(model, BATCHES, max_eo=0.08)
    torch.testing.assert_close(model.state_dict(), state, atol=0, rtol=0)
    new_state = result.model.state_dict()
    assert list(new_state) == list(state)
    changed_keys = [key for key in state if not state[key].equal(new_state[key])]
    assert changed_keys == ["head.weight", "head.bias"]
    assert type(result.model) is Network
    assert not result.model.head.weight.requires_grad
    assert torch.get_rng_state().equal(random_state)
    for module in (model, result.model):
        assert [m.training for m in module.modules()] == [True, True, True, True, False]
        assert not any(m._forward_hooks for m in module.modules())


def test_the_result_reports_the_original_model(reference):
    y_pred = predict_classes(Network(), X)
    recalls = compute_recalls(y_pred, Y, A)
    expected = [compute_eo(recalls), recalls.mean(), recalls.min(), (y_pred == Y).numpy().mean()]
    assert list(reference.original) == pytest.approx(expected)
    assert reference.frontier[0]["name"] == "original"
    assert f"{100 * (reference.refitted.accuracy - expected[3]):+.1f}" in repr(reference)


def test_metrics_describe_a_head_that_cannot_represent_the_rule():
    """With centered features and no bias, the rule's intercept is lost."""
    model = nn.Linear(4, 1, bias=False)
    nn.init.ones_(model.weight)
    offset = X.mean(dim=0)
    result = refit_quietly(model, [(X - offset, Y, A)], min_group_recall=0.97)
    recalls = compute_recalls(predict_classes(result.model, X - offset), Y, A)
    assert result.refitted.worst_group_accuracy == pytest.approx(recalls.min(), abs=0.03)
    assert result.met is bool(recalls[1].min() > 0.97)


def test_metrics_describe_a_head_whose_precision_loses_the_rule():
    """The folded bias is in the hundreds, where bfloat16 has steps of 1 or more."""
    model = nn.Linear(4, 1).bfloat16()
    x = (X + 120).bfloat16()
    result = refit_quietly(model, [(x, Y, A)], max_eo=0.08)
    recalls = compute_recalls(predict_classes(result.model, x), Y, A)
    assert result.refitted.worst_group_accuracy == pytest.approx(recalls.min(), abs=0.015)


def forward_last_token(model, x):
    """Apply the head to every token, and take a different position in each row, as GPT-2 does."""
    tokens = model.embed(torch.stack([x, x.flip(1)], dim=1))
    is_reversed = (x[:, 3] > 0).long()
    tokens = torch.where(is_reversed[:, None, None] == 1, tokens.flip(1), tokens)
    return tadet.gather_rows(model.head(tokens), is_reversed)


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: SimpleNamespace(logits=Network.forward(m, x)),
        lambda m, x: [m.head(m.embed(x)), m.head(m.embed(-x))][0],
        lambda m, x: (m.head(m.embed(x + 1)) + m.head(m.embed(x - 1))) / 2,
        forward_last_token,
    ],
    ids=["logits attribute", "second call unused", "mean of two calls", "last token"],
)
def test_the_head_is_found_however_it_is_called(reference, forward):
    assert_same_head(tadet.refit_head(make_variant(forward), BATCHES, max_eo=0.08), reference)


@pytest.mark.parametrize(
    "activation", [lambda z: z.log_softmax(dim=1), lambda z: z / 3, lambda z: (z.flip(1) + 1, z)]
)
def test_a_transformed_output_needs_head(reference, activation):
    model = make_variant(lambda m, x: activation(Network.forward(m, x)))
    with pytest.raises(ValueError, match=r"head|2 tensors"):
        tadet.refit_head(model, BATCHES)
    assert_same_head(tadet.refit_head(model, BATCHES, max_eo=0.08, head=model.head), reference)


def test_the_pooled_token_is_identified_in_bfloat16():
    model = make_variant(lambda m, x: m.head(x)[:, -1], logit_count=1).bfloat16()
    tokens = torch.randn(50, 200, HIDDEN_SIZE, generator=torch.Generator().manual_seed(0))
    nn.init.normal_(model.head.weight, generator=torch.Generator().manual_seed(1))
    head = head_search.find_head(model, tokens, 50)
    with forward_pass.use_evaluation_mode(model):
        features = head_search.extract_features(model, head, tokens, 50)
    assert features.equal(tokens[:, -1].bfloat16().float())


def make_tied_network():
    model = Network()
    model.auxiliary.weight = model.head.weight
    return model


def make_parametrized_network():
    model = Network()
    nn.init.ones_(model.head.weight)
    nn.utils.parametrizations.weight_norm(model.head)
    return model


def forward_with_feedback(model, x):
    return model.head(model.embed(x) + model.head(model.embed(x)).sum(dim=1, keepdim=True))


@pytest.mark.parametrize(
    ("model", "head", "message"),
    [
        (make_tied_network(), None, "shares a parameter with 'auxiliary'"),
        (make_parametrized_network(), None, "parametrization"),
        (make_variant(forward_with_feedback), None, "earlier step"),
        (make_variant(lambda m, x: m.head(m.embed(x)) + x[:, :2]), "head", "does not come from"),
        (Network(), "auxiliary", "does not come from head='auxiliary'"),
        (Network(), "dropout", "not an nn.Linear"),
        (Network(), nn.Linear(HIDDEN_SIZE, 2), "head must be a layer of model"),
        (nn.Identity(), None, "none"),
        (Network(logit_count=3), None, "no row of the classes 2"),
    ],
)
def test_a_head_that_cannot_be_refitted_is_rejected(model, head, message):
    with pytest.raises(ValueError, match=message):
        tadet.refit_head(model, BATCHES, head=head)


@pytest.mark.parametrize("wrap", [nn.DataParallel, lambda m: torch.compile(m, backend="eager")])
def test_a_wrapper_is_kept_and_runs_the_new_head(reference, wrap):
    model = wrap(Network().eval())
    original = predict_classes(model, TEST_X)
    result = tadet.refit_head(model, BATCHES, max_eo=0.08, head="head")
    assert type(result.model) is type(model)
    assert list(result.model.state_dict()) == list(model.state_dict())
    assert predict_classes(result.model, TEST_X).equal(predict_classes(reference.model, TEST_X))
    assert predict_classes(model, TEST_X).equal(original)


def test_a_forward_that_is_bound_to_the_original_is_rejected():
    model = Network()
    bound_forward = model.forward
    model.forward = lambda x: bound_forward(x)  # As `torch.compile(model.forward)` is.
    with pytest.raises(ValueError, match="forward"):
        tadet.refit_head(model, BATCHES)


def test_shuffling_and_inference_mode_do_not_change_the_result(reference):
    loader = DataLoader(TensorDataset(X, Y, A), 256, shuffle=True)
    with torch.inference_mode():
        result = tadet.refit_head(Network(), iter(loader), max_eo=0.08)
    assert_same_head(result, reference)
    assert not result.model.head.weight.is_inference()


@pytest.mark.parametrize("logit_count", [1, 2])
def test_pos_label_may_be_the_first_class(logit_count):
    batches = [(X, [["sick", "healthy"][k] for k in Y], ["fm"[k] for k in A])]
    options = {"classes": ["sick", "healthy"], "min_group_recall": 0.93}
    with pytest.raises(ValueError, match="pos_label"):
        tadet.refit_head(Network(logit_count), batches, **options)
    result = refit_quietly(Network(logit_count), batches, pos_label="sick", **options)
    recalls = compute_recalls(predict_classes(result.model, TEST_X))
    assert result.met
    assert recalls[0].min() > 0.93 > recalls[1].max() > 0.6


@pytest.mark.parametrize(
    "constraints",
    [
        {"min_recall": 0.95},
        {"min_ba": 0.8, "max_eo": 0.12, "strict": True},
        {"at_least": {"specificity": 0.92}},
        {"max_gap": {"selection": 0.2}},
    ],
)
def test_other_constraints_hold_on_new_rows(constraints):
    result = refit_quietly(Network(), BATCHES, **constraints)
    test_batches = [(TEST_X, TEST_Y, TEST_A)]
    assert result.met
    assert tadet.audit_model(result.model, test_batches, **constraints)
    assert not tadet.audit_model(Network(), test_batches, **constraints)


def test_several_classes_attributes_and_unknown_groups():
    generator = torch.Generator().manual_seed(0)
    y, a, site = torch.randint(3, (3, 12_000), generator=generator)
    x = torch.randn(12_000, 4, generator=generator)
    x[:, :3] += 2.5 * torch.eye(3)[y]
    x[:, 0] += 1.5 * (a - 1)
    x[:, 3] += 3 * (a - 1)
    model = nn.Linear(4, 3)
    model.load_state_dict({"weight": torch.eye(3, 4), "bias": torch.zeros(3)})
    groups = {"a": torch.where(torch.arange(3000) % 5 == 0, -1, a[:3000]), "site": site[:3000]}
    result = refit_quietly(model, [(x[:3000], y[:3000], groups)], max_eo=0.1)
    original, refitted = (
        compute_recalls(predict_classes(m, x[3000:]), y[3000:], a[3000:])
        for m in (model, result.model)
    )
    assert compute_eo(refitted) < 0.05 < 0.15 < compute_eo(original)
    assert refitted.mean() > original.mean()


def test_a_large_cost_points_to_other_methods():
    with pytest.warns(UserWarning, match="make_loss"):
        tadet.refit_head(Network(), BATCHES, max_gap={"selection": 0.1})


def test_an_unreachable_constraint_is_reported():
    with pytest.warns(UserWarning, match="not satisfied"):
        assert tadet.refit_head(Network(), BATCHES, min_ba=0.99).met is False


def test_a_rarely_active_unit_gets_no_extreme_weight():
    rare_unit = torch.zeros(len(X), 1)
    rare_unit[0] = 1e-4
    result = refit_quietly(nn.Linear(5, 1), [(torch.cat([X, rare_unit], dim=1), Y, A)])
    assert result.model.weight[0, 4].abs() < 0.5
