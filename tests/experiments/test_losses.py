"""`tadet.make_loss`, against the core's methods, torch's losses and hand-computed values."""

import copy
import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import tadet
from experiments.catalogue import METHODS
from experiments.losses import OPTIMIZER_CHECK_BATCH_COUNT, UNSUPPORTED_METHODS

SUPPORTED_METHODS = [name for name in METHODS if name not in UNSUPPORTED_METHODS]
GROUP_WEIGHTED_METHODS = ["reweight", "groupdro", "domain-independent", "domain-discriminative"]
FEATURE_SIZE = 5
Y = torch.tensor([0, 0, 0, 0, 0, 1, 1, 1])
A = torch.tensor([0, 0, 0, 0, 1, 0, 1, 1])


def make_labels(class_count, group_count):
    """Return 60 shuffled rows of unequal cells, none of them empty."""
    cell_count = class_count * group_count
    cells = torch.cat([torch.arange(cell_count), torch.randint(cell_count, (60 - cell_count,))])
    cells = cells[torch.randperm(60)]
    return cells // group_count, cells % group_count


def make_inputs(criterion, row_count):
    """Return logits and features that require a gradient."""
    logits = torch.randn(row_count, criterion.logit_count, requires_grad=True)
    return logits, torch.randn(row_count, FEATURE_SIZE, requires_grad=True)


def build_loss(name, y=Y, a=A, **hyperparameters):
    return tadet.make_loss(name, y, a, feature_size=FEATURE_SIZE, **hyperparameters)


@pytest.mark.parametrize("class_count, group_count", [(2, 2), (2, 3), (3, 2)])
@pytest.mark.parametrize("name", SUPPORTED_METHODS)
def test_value_and_gradients_equal_those_of_the_core_method(name, class_count, group_count):
    y, a = make_labels(class_count, group_count)
    head_options = METHODS[name].get_head_options(class_count, group_count)
    model = tadet.Model(FEATURE_SIZE, image_size=8, **head_options)
    torch.manual_seed(1)
    method = METHODS[name](model, y, a)
    torch.manual_seed(1)
    criterion = build_loss(name, y, a)

    for _ in range(2):  # The second step uses the state that the first one left.
        logits, features = make_inputs(criterion, len(y))
        core_logits = logits
        if model.outputs != criterion.logit_count:
            core_logits = logits.unflatten(1, (-1, 2)).diff().flatten(1)
        outputs = model.build_outputs(core_logits, features)
        expected = method(outputs, tadet.Batch(y, a, progress=0.1)).total()
        actual = criterion(logits, y, a, features, progress=0.1)
        torch.testing.assert_close(actual, expected)
        torch.testing.assert_close(sum(criterion.terms.values()), expected)
        gradients = [
            torch.autograd.grad(loss, [logits, features], materialize_grads=True)
            for loss in (actual, expected)
        ]
        torch.testing.assert_close(*gradients)
        expected_probabilities = tadet.probabilities(outputs.score)
        torch.testing.assert_close(criterion.compute_probabilities(logits), expected_probabilities)


def test_every_layout_of_binary_logits_gives_the_cross_entropy():
    criterion = tadet.make_loss("baseline", Y.tolist(), A.numpy())
    logits = torch.randn(8, 2)
    difference = logits[:, 1] - logits[:, 0]
    expected = F.cross_entropy(logits, Y)
    torch.testing.assert_close(criterion(logits, Y, A), expected)
    torch.testing.assert_close(criterion(difference, Y.bool(), A), expected)
    torch.testing.assert_close(criterion(difference[:, None], Y[:, None].float(), A), expected)


@pytest.mark.parametrize("name", SUPPORTED_METHODS)
def test_autocast_does_not_lower_the_precision(name):
    criterion = build_loss(name)
    logits, features = (tensor.bfloat16() for tensor in make_inputs(criterion, 8))
    expected = copy.deepcopy(criterion)(logits.float(), Y, A, features.float(), progress=0.5)
    with torch.autocast("cpu", torch.bfloat16):
        actual = criterion(logits, Y, A, features, progress=0.5)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("name", SUPPORTED_METHODS)
def test_training_step_reads_no_value_from_the_device(name):
    criterion = build_loss(name).to("meta")
    logits, features = (tensor.to("meta") for tensor in make_inputs(criterion, 8))
    assert criterion(logits, Y, A, features, progress=0.5).is_meta


# ---- Unknown groups ----
@pytest.mark.parametrize("name", SUPPORTED_METHODS)
def test_unknown_group_affects_at_most_the_task_term(name):
    y = torch.cat([Y, torch.tensor([0, 1, 1])])
    a = torch.cat([A, torch.tensor([-1, -1, -1])])
    torch.manual_seed(1)
    criterion = build_loss(name, y, a)
    torch.manual_seed(1)
    known_criterion = build_loss(name)
    logits, features = make_inputs(criterion, 11)
    criterion(logits, y, a, features, progress=0.5).backward()
    known_criterion(logits[:8], Y, A, features[:8], progress=0.5)

    is_excluded = name in GROUP_WEIGHTED_METHODS
    assert logits.grad[8:].any() != is_excluded
    if not is_excluded:
        del criterion.terms["task"], known_criterion.terms["task"]
    torch.testing.assert_close(criterion.terms, known_criterion.terms)


def test_unknown_group_has_the_mean_weight_of_its_class():
    y = torch.tensor([0, 0, 0, 0, 1, 1, 1, 1, 1, 1])
    a = torch.tensor([0, 0, 0, 1, 0, 1, -1, -1, -1, -1])
    logits = torch.randn(10)
    # The estimated cell sizes are 3, 1, 3 and 3, and each cell should total 10 / 4.
    weights = 2.5 / torch.tensor([3, 3, 3, 1, 3, 3, 3, 3, 3, 3])
    expected = F.binary_cross_entropy_with_logits(logits, y.float(), weights)
    torch.testing.assert_close(build_loss("odds", y, a, beta=0)(logits, y, a), expected)


@pytest.mark.parametrize("known_count", [0, 1])
@pytest.mark.parametrize("name", SUPPORTED_METHODS)
def test_batch_with_hardly_any_group_gives_every_parameter_a_gradient(name, known_count):
    criterion = build_loss(name, [*Y.tolist(), 0], [*A.tolist(), -1])
    logits, features = make_inputs(criterion, 8)
    a = torch.where(torch.arange(8) < known_count, A, -1)
    criterion(logits, Y, a, features, progress=0.5).backward()
    for tensor in [logits, *criterion.parameters()]:
        assert tensor.grad.isfinite().all()


def test_unknown_group_that_a_train_lacks_is_accepted_only_in_evaluation():
    criterion = build_loss("odds")
    with pytest.raises(ValueError, match="a must contain integers from 0 to 1"):
        criterion(torch.randn(8), Y, 2 * A - 1)
    assert criterion.eval()(torch.randn(8), Y, A - 1).isfinite()


# ---- State ----
@pytest.mark.parametrize("name", ["groupdro", "group-head"])
def test_state_changes_only_in_training_and_is_restored_from_the_state_dict(name):
    criterion = build_loss(name)
    initial_state = copy.deepcopy(criterion.state_dict())
    logits, features = make_inputs(criterion, 8)
    with torch.no_grad():
        criterion(logits, Y, A, features)
    criterion.eval()(logits, Y, A, features)
    torch.testing.assert_close(criterion.state_dict(), initial_state, rtol=0, atol=0)

    criterion.train()(logits[:6], Y[:6], A[:6], features[:6])
    assert any((criterion.state_dict()[key] != value).any() for key, value in initial_state.items())
    restored = build_loss(name)
    restored.load_state_dict(criterion.state_dict())
    assert restored(logits, Y, A, features) == criterion(logits, Y, A, features)


def test_groupdro_raises_the_weight_of_a_hard_cell_that_most_batches_lack():
    cells = torch.repeat_interleave(torch.tensor([400, 300, 280, 20]))
    y, a = cells // 2, cells % 2
    logits = torch.tensor([-0.5, -0.5, 0.5, -0.5])[cells]  # Only the rare cell is misclassified.
    criterion = tadet.make_loss("groupdro", y, a)
    for rows in torch.cat([torch.randperm(1000) for _ in range(3)]).split(10):
        criterion(logits[rows], y[rows], a[rows])
    # With full batches, 300 steps of 0.01 on a loss gap of 0.5 would give a log ratio of 1.5.
    q = criterion.state_dict()["method.q"]
    assert math.log(q[1, 1] / q[0, 0]) == pytest.approx(1.5, abs=0.4)


def test_groupdro_recovers_from_a_batch_that_overflows():
    criterion = build_loss("groupdro")
    assert not criterion(torch.full((8,), math.nan), Y, A).isfinite()
    assert criterion(torch.randn(8), Y, A).isfinite()


@pytest.mark.parametrize(
    "name, hyperparameters, expected_lr",
    [("laftr", {}, 1.0), ("confusion", {}, 10.0), ("dann", {"adversary_speed": 3}, 0.3)],
)
def test_param_group_has_the_adversary_and_its_learning_rate(name, hyperparameters, expected_lr):
    criterion = build_loss(name, **hyperparameters)
    group = criterion.build_param_group(0.1)
    assert group["lr"] == pytest.approx(expected_lr)
    assert group["params"] == list(criterion.parameters()) != []


@pytest.mark.parametrize("is_optimized", [False, True])
def test_adversary_that_no_optimizer_updates_is_an_error(is_optimized):
    criterion = build_loss("confusion")
    logits, features = make_inputs(criterion, 8)
    for _ in range(OPTIMIZER_CHECK_BATCH_COUNT):
        criterion(logits, Y, A, features)
    if is_optimized:
        nn.init.zeros_(next(criterion.parameters()))
        assert criterion(logits, Y, A, features).isfinite()
    else:
        with pytest.raises(ValueError, match="build_param_group"):
            criterion(logits, Y, A, features)


def test_only_consecutive_small_batches_are_an_error():
    criterion = build_loss("odds")
    for size in (8, 1, 8, 2):
        criterion(torch.randn(size), Y[:size], A[:size])
    with pytest.raises(ValueError, match="at least 4 on each device, not 2"):
        criterion(torch.randn(2), Y[:2], A[:2])


# ---- Invalid arguments ----
@pytest.mark.parametrize("name", UNSUPPORTED_METHODS)
def test_unsupported_method_is_rejected_with_an_alternative(name):
    with pytest.raises(ValueError, match=rf"'{name}'.* (Use|Run) "):
        build_loss(name)


@pytest.mark.parametrize(
    "arguments, pattern",
    [
        (dict(method="group-dro"), "'group-dro' must be one of .*groupdro"),
        (dict(method="laftr"), "needs feature_size"),
        (dict(feature_size=0), "feature_size .* not 0"),
        (dict(y_train=2 * Y - 1), "y_train .* contains -1"),
        (dict(a_train=2 * A - 1), r"a_train .*\[1\].*a_train > 0"),
        (dict(a_train=A + 1), r"a_train .*\[1, 2\]"),
        (dict(a_train=["f", "m"] * 4), "a_train .* contains 'f'"),
        (dict(a_train=np.where(A, 1, np.nan)), "a_train .* contains nan"),
        (dict(a_train=torch.where(Y == 1, -1, A)), "every row of class 1"),
        (dict(a_train=A[:7]), "8 rows, but a_train has 7"),
        (dict(y_train=F.one_hot(Y)), r"y_train .*\(8, 2\)"),
        (dict(y_train=[]), r"y_train .*\(0,\)"),
        (dict(alpha=1.0), "no hyperparameter alpha. It has balance, beta"),
        (dict(beta=-1.0), "beta .* not -1.0"),
        (dict(beta="5"), "beta .* not '5'"),
        (dict(balance="batches"), "equal-cell"),
        (dict(balance="cells"), "balance='cells'"),
        (dict(select="last"), "no select"),
        (dict(method="dann", adversary_input="queries"), "TadetLoss"),
        (dict(method="dann", adversary_speed=0), "adversary_speed must be above 0"),
    ],
)
def test_invalid_argument_is_named(arguments, pattern):
    with pytest.raises(ValueError, match=pattern):
        tadet.make_loss(**dict(method="odds", y_train=Y, a_train=A) | arguments)


@pytest.mark.parametrize(
    "name, arguments, pattern",
    [
        ("odds", dict(logits=torch.zeros(8, 1000)), r"\(8, 1000\): y_train has 2 classes"),
        ("odds", dict(logits=torch.zeros(8, 2, 1)), r"logits .*\(8, 2, 1\)"),
        ("odds", dict(logits=torch.zeros(0, 2)), r"logits .*\(0, 2\)"),
        ("odds", dict(logits={"logits": torch.zeros(8)}), "tensor, not dict"),
        ("odds", dict(logits=Y), "not torch.int64"),
        ("odds", dict(y=0.9 * Y), "y must contain integers"),
        ("odds", dict(y=2 * Y - 1), "y must contain integers"),
        ("odds", dict(y=F.one_hot(Y)), r"y must have the shape"),
        ("odds", dict(a=2 * A), "a must contain integers"),
        ("odds", dict(a=A[:1]), "a must have the shape"),
        ("domain-independent", {}, r"\(B, 4\).*compute_probabilities"),
        ("mmd", dict(features=None), "needs `features`"),
        ("mmd", dict(features=torch.zeros(8, FEATURE_SIZE)), "requires_grad"),
        ("laftr", dict(features=torch.zeros(8, 6)), "features must have the shape"),
        ("dann", {}, "pass progress"),
        ("dann", dict(progress=30), "progress .* not 30"),
    ],
)
def test_invalid_batch_is_named(name, arguments, pattern):
    features = torch.randn(8, FEATURE_SIZE, requires_grad=True)
    with pytest.raises(ValueError, match=pattern):
        build_loss(name)(**dict(logits=torch.randn(8, 2), y=Y, a=A, features=features) | arguments)


def test_module_that_was_cast_to_half_precision_is_an_error():
    with pytest.raises(ValueError, match=r"cast to torch\.bfloat16"):
        build_loss("groupdro").bfloat16()(torch.randn(8), Y, A)
