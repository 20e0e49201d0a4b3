"""`tadet.audit_model`, against `tadet.audit` on predictions from a plain forward pass."""

import copy
from collections import UserDict
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from user_networks import Network, concatenate_batches, make_batches, make_variant

import tadet
from experiments.user_models import loader_rows

BATCHES = make_batches(201, batch_size=100)  # The last batch has one row.
X, Y, A = concatenate_batches(BATCHES)
LOGIT = 2 * (X[:, 0] - 2)  # That of `Network`.
METRICS = ("equalized_odds", "balanced_accuracy", "accuracy")


def get_metrics(audit, index=-1):
    return [audit.to_dict()["models"][index][name] for name in METRICS]


def get_predictions(audit, attribute_index=0):
    return audit.verdict.evaluations[attribute_index].last.predictions


@pytest.fixture(scope="module")
def expected():
    return pytest.approx(get_metrics(tadet.audit(Y, LOGIT > 0, sensitive_features=A)))


@pytest.mark.parametrize(
    ("logit_count", "wrap_output"),
    [
        (1, lambda logits: logits),
        (1, torch.squeeze),
        (2, lambda logits: logits),
        (2, lambda logits: logits.softmax(dim=1)),
        (2, lambda logits: SimpleNamespace(logits=logits, features=logits + 1)),
        (2, lambda logits: {"features": -logits, "logits": logits}),
        (2, lambda logits: (logits,)),
    ],
)
def test_each_form_of_output_gives_the_same_scores(expected, logit_count, wrap_output):
    model = make_variant(lambda m, x: wrap_output(Network.forward(m, x)), logit_count=logit_count)
    audit = tadet.audit_model(model, BATCHES)
    assert get_metrics(audit) == expected
    predictions = get_predictions(audit)
    assert predictions.score == pytest.approx(LOGIT.sigmoid().numpy(), abs=1e-6)


@pytest.mark.parametrize(
    ("forward", "wrap_input"),
    [
        (lambda m, half, rest: m.head(m.embed(half + rest)), lambda x: [x / 2, x / 2]),
        (lambda m, *, pixels: m.head(m.embed(pixels)), lambda x: UserDict(pixels=x)),
        (lambda m, batch: m.head(m.embed(batch["x"])), lambda x: {"x": x}),
        (lambda m, rows: m.head(m.embed(torch.stack(rows))), list),
        (Network.forward, torch.Tensor.double),
    ],
)
def test_each_form_of_input_reaches_the_model(expected, forward, wrap_input):
    batches = ([wrap_input(x), y, a] for x, y, a in BATCHES)
    assert get_metrics(tadet.audit_model(make_variant(forward), batches)) == expected


def test_a_shuffling_loader_keeps_rows_and_people_aligned(expected):
    loader = DataLoader(TensorDataset(X, Y[:, None].float(), A, torch.arange(201) // 3), 64, True)
    audit = tadet.audit_model(Network(), loader, max_eo=0.01)
    assert get_metrics(audit) == expected
    assert len(set(get_predictions(audit).person)) == 67
    assert audit.met is False


def test_the_model_is_unchanged_even_after_an_error():
    model = nn.Sequential(nn.BatchNorm1d(4), Network()).train()
    model[1].dropout.eval()
    flags = [module.training for module in model.modules()]
    state = copy.deepcopy(model.state_dict())
    tadet.audit_model(model, BATCHES)
    with pytest.raises(ValueError, match="Batch 3"):
        tadet.audit_model(model, [*BATCHES, (X, Y)])
    assert [module.training for module in model.modules()] == flags
    torch.testing.assert_close(model.state_dict(), state)


def test_string_labels_follow_classes_or_the_models_names_and_never_their_sorted_order(expected):
    batches = [(X, [["sick", "healthy"][k] for k in Y], tuple("fm"[k] for k in A))]
    model = Network()
    with pytest.raises(ValueError, match="classes="):
        tadet.audit_model(model, batches)
    audit = tadet.audit_model(model, batches, classes=["sick", "healthy"], pos_label="sick")
    assert get_metrics(audit) == expected
    score = get_predictions(audit).score
    assert score == pytest.approx((-LOGIT).sigmoid().numpy(), abs=1e-6)
    model.config = SimpleNamespace(id2label={1: "healthy", 0: "sick"})
    assert get_metrics(tadet.audit_model(model, batches)) == expected


def test_integer_labels_in_another_order_keep_their_scores(expected):
    audit = tadet.audit_model(Network(), [(X, 1 - Y, A)], classes=[1, 0])
    assert get_metrics(audit) == expected
    score = get_predictions(audit).score
    assert score == pytest.approx((-LOGIT).sigmoid().numpy(), abs=1e-6)


def test_minus_one_is_an_unknown_group_unless_the_groups_are_signs():
    partial = torch.where(torch.arange(201) < 50, -1, A)
    audit = tadet.audit_model(Network(), [(X, Y, {"partial": partial, "sign": 2 * A - 1})])
    assert get_predictions(audit, 0).a.tolist() == partial.tolist()
    assert get_predictions(audit, 1).a.tolist() == A.tolist()


def test_a_single_probability_needs_a_threshold(expected):
    model = nn.Sequential(Network(logit_count=1), nn.Sigmoid())
    with pytest.raises(ValueError, match=r"threshold=0\.5"):
        tadet.audit_model(model, BATCHES)
    assert get_metrics(tadet.audit_model(model, BATCHES, threshold=0.5)) == expected


def test_before_runs_on_the_same_batches(expected):
    inverted = make_variant(lambda m, x: -Network.forward(m, x))
    audit = tadet.audit_model(inverted, iter(BATCHES), before=Network(), max_ba_drop=0.1)
    assert get_metrics(audit, 0) == expected
    assert audit.met is False


def test_progress_is_tracked_without_a_configured_logger(monkeypatch):
    monkeypatch.setattr("experiments.console.log.level", 0)
    progress = loader_rows.track_progress(BATCHES, "Running", show_by_default=True)
    assert progress.total == len(BATCHES)


@pytest.mark.parametrize("function", ["audit_model", "refit_head"])
@pytest.mark.parametrize(
    ("model", "loader", "message"),
    [
        (Network(), [], "no batches"),
        (Network(), None, "loader must be an iterable"),
        (len, BATCHES, "model must be a torch.nn.Module"),
        (Network(), [(X, Y)], "Batch 0 .* 2 elements"),
        (Network(), [{"x": X, "y": Y, "a": A}], "Batch 0 .* a dict"),
        (Network(), [(X, Y, A[:5])], "a has 5 values, but y has 201"),
        (Network(), [(X, Y, [A, A])], "as a dict"),
        (Network(), [(X, Y, A), (X, Y, A, Y)], "Batch 1"),
        (Network(), [(X, torch.stack([Y, Y], dim=1), A)], "y has 2 columns"),
        (Network(), [(X[:5], Y, A)], r"shape \(5, 2\) for a batch of 201"),
        (Network(), [(X[:, None], Y, A)], r"shape \(201, 1, 2\)"),
        (Network(), [(X, Y + 1, A)], "y contains 2"),
        (Network(), [(X, Y, A), (X.log(), Y, A)], "NaN"),
        (make_variant(lambda m, x: (x, Network.forward(m, x))), BATCHES, "2 tensors"),
    ],
)
def test_invalid_input_has_a_clear_error(function, model, loader, message):
    with pytest.raises(ValueError, match=message):
        getattr(tadet, function)(model, loader)


def test_a_column_that_the_loader_could_misalign_is_rejected():
    with pytest.raises(ValueError, match="sample_weight"):
        tadet.audit_model(Network(), BATCHES, sample_weight=torch.ones(201))
