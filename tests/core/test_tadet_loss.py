"""`tadet.TadetLoss`, which computes Eq. 5's terms for any transformer."""

import copy
import math
import subprocess
import sys

import pytest
import torch
from support import ROOT, needs_cuda
from torch import nn
from torch.utils.checkpoint import checkpoint

import tadet

Y = torch.tensor([0, 0, 1, 1] * 4)
A = torch.tensor([0, 1] * 8)
UNKNOWN_ROWS = [0, 1, 6, 11, 12]
INVALID_LABELS = [0.5, -0.5, math.nan, math.inf, -math.inf, 2.0]
every_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])


def build_criterion(class_token=0, **options):
    return tadet.TadetLoss(8, 2, class_token=class_token, **options)


def sample_queries(device="cpu"):
    return torch.randn(16, 5, 8).to(device).requires_grad_()


def get_term_values(loss):
    return {name: loss.terms[name].item() for name in ("adversary", "query")}


def compute_gradients(loss, q, criterion):
    return list(torch.autograd.grad(loss.total(), [q, *criterion.parameters()]))


def compile_as_one_graph(criterion):
    torch.compiler.reset()
    return torch.compile(criterion, backend="eager", fullgraph=True)


# ---- Values and gradients ----
@pytest.mark.parametrize("standardize", [False, True])
def test_module_method_and_function_give_equal_terms_and_gradients(standardize):
    model = tadet.ViT(8, 4, 8, 1, 2, 8)
    out = model(torch.randn(16, 3, 8, 8))
    coefficients = dict(alpha=0.5, beta=2.0)
    queries = "standardised" if standardize else "raw"
    method = tadet.Tadet(model, Y, A, queries=queries, **coefficients)
    criterion = build_criterion(class_token=-1, standardise=standardize, **coefficients)
    criterion.adversary = method.adversary

    function_input = copy.copy(out)
    if standardize:
        function_input.q = (out.q - out.q.mean(0)) / (out.q.var(0, correction=0) + 1e-5).sqrt()
    expected = tadet.tadet_loss(function_input, method.adversary, Y, A, **coefficients)
    method_loss = method(out, tadet.Batch(Y, A))
    module_loss = criterion(out.q.transpose(1, 2).flatten(2), Y, A)
    torch.testing.assert_close(method_loss.terms, expected.terms)
    assert get_term_values(module_loss) == pytest.approx(get_term_values(expected), rel=1e-5)
    for name in ("adversary", "query"):
        (expected_gradient,) = torch.autograd.grad(expected.terms[name], out.q, retain_graph=True)
        for loss in (method_loss, module_loss):
            (gradient,) = torch.autograd.grad(loss.terms[name], out.q, retain_graph=True)
            torch.testing.assert_close(gradient, expected_gradient)


def test_class_token_may_have_any_index_and_registers_get_no_gradient():
    q = torch.randn(16, 7, 8, requires_grad=True)
    criterion = build_criterion(class_token=2, registers=[1, -1])
    reference = build_criterion(class_token=-1)
    reference.load_state_dict(criterion.state_dict())
    loss = criterion(q, Y, A)
    expected = reference(q[:, [0, 3, 4, 5, 2]], Y, A)
    assert get_term_values(loss) == pytest.approx(get_term_values(expected))
    loss.total().backward()
    assert q.grad.abs().sum(dim=(0, 2)).sign().tolist() == [1, 0, 1, 1, 1, 1, 0]


@every_device
def test_without_a_class_token_the_adversary_takes_the_mean_patch_query(device):
    q, y, a = sample_queries(device), Y.to(device), A.to(device)
    criterion = build_criterion(class_token=None, registers=[0]).to(device)
    patches = q[:, 1:]
    l_adv = tadet.bce(criterion.adversary(patches.mean(dim=1), y), a).mean()
    distances = []
    for label in (0, 1):
        means = [patches[(y == label) & (a == group)].mean(dim=0) for group in (0, 1)]
        distances.append((means[0] - means[1]).norm(dim=0))
    expected = {"adversary": l_adv, "query": torch.cat(distances).mean()}
    torch.testing.assert_close(criterion(q, y, a).terms, expected)


def test_alpha_reverses_only_the_gradient_of_the_queries():
    q = sample_queries()
    criterion = build_criterion(alpha=3.0, beta=0.0)
    actual = compute_gradients(criterion(q, Y, A), q, criterion)
    l_adv = tadet.bce(criterion.adversary(q[:, 0], Y), A).mean()
    q_gradient, *adversary_gradients = torch.autograd.grad(l_adv, [q, *criterion.parameters()])
    torch.testing.assert_close(actual, [-3 * q_gradient, *adversary_gradients])


def test_standardized_terms_are_scale_invariant_and_computed_in_float32():
    q = sample_queries()
    criterion = build_criterion(standardise=True)
    expected = get_term_values(criterion(q, Y, A))
    assert get_term_values(criterion(q / 5 + 3, Y, A)) == pytest.approx(expected, rel=1e-2)
    with torch.autocast("cpu", torch.bfloat16):
        expected = get_term_values(criterion(q.bfloat16().float(), Y, A))
        assert get_term_values(criterion(q.bfloat16(), Y, A)) == expected


# ---- Labels ----
@every_device
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("standardize", [False, True])
@pytest.mark.parametrize("groups", [2, 3])
def test_rows_of_a_negative_group_are_excluded(device, compiled, standardize, groups):
    criterion = build_criterion(standardise=standardize, groups=groups).to(device)
    a = torch.arange(16) % groups
    a[UNKNOWN_ROWS] = torch.tensor([-1, -1, -1, -2, -100])
    q, y, a = sample_queries(device), Y.to(device), a.to(device)
    expected = criterion(q[a >= 0], y[a >= 0], a[a >= 0])
    actual = (compile_as_one_graph(criterion) if compiled else criterion)(q, y, a)
    torch.testing.assert_close(actual.terms, expected.terms)
    gradients = compute_gradients(actual, q, criterion)
    torch.testing.assert_close(gradients, compute_gradients(expected, q, criterion))
    assert not gradients[0][UNKNOWN_ROWS].any()


@every_device
@pytest.mark.parametrize("standardize", [False, True])
def test_batch_of_only_negative_groups_has_zero_loss_and_gradient(device, standardize):
    criterion = build_criterion(standardise=standardize).to(device)
    q = sample_queries(device)
    loss = criterion(q, Y.to(device), torch.full((16,), -1, device=device))
    assert get_term_values(loss) == {"adversary": 0, "query": 0}
    assert not any(gradient.any() for gradient in compute_gradients(loss, q, criterion))


@every_device
def test_celeba_boolean_and_float_labels_give_equal_terms(device):
    criterion = build_criterion().to(device)
    q, y, a = sample_queries(device), Y.to(device), A.to(device)
    expected = criterion(q, y, a).terms
    for labels in [
        (2 * y - 1, 2 * a - 1),
        (2.0 * y - 1, 2.0 * a - 1),
        (y == 1, a == 1),
        (y.float(), a.float()),
        (y.byte(), a.byte()),
    ]:
        torch.testing.assert_close(criterion(q, *labels).terms, expected)


def test_celeba_coding_persists_through_a_batch_of_only_positives():
    criterion = build_criterion()
    reference = copy.deepcopy(criterion)
    q = sample_queries()
    for y in (Y, torch.ones_like(Y)):
        actual = criterion(q, 2 * y - 1, 2 * A - 1)
        torch.testing.assert_close(actual.terms, reference(q, y, A).terms)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("name", ["y", "a"])
def test_soft_nan_and_out_of_range_labels_are_rejected(name, compiled):
    criterion = compile_as_one_graph(build_criterion()) if compiled else build_criterion()
    for value in INVALID_LABELS:
        labels = {"y": Y.float(), "a": A.float()}
        labels[name][3] = value
        with pytest.raises(RuntimeError if compiled else ValueError, match=f"{name} must"):
            criterion(sample_queries(), **labels)


@needs_cuda
def test_soft_label_fails_a_device_assertion_on_cuda():
    # A device assertion makes the CUDA context unusable, so it needs its own process.
    program = """
import torch, tadet
criterion = tadet.TadetLoss(8, 2, class_token=0).cuda()
q = torch.randn(4, 5, 8, device="cuda", requires_grad=True)
y = torch.tensor([0, 0, 1, 1], device="cuda")
for last_group in (1.0, 0.5):
    criterion(q, y, torch.tensor([0, 1, 0, last_group], device="cuda")).total().item()
    print("accepted", last_group, flush=True)
"""
    command = [sys.executable, "-c", program]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert result.returncode != 0
    assert "accepted 1.0" in result.stdout
    assert "accepted 0.5" not in result.stdout


# ---- Inputs that cannot train the encoder ----
@every_device
def test_batch_of_one_is_rejected_only_in_training(device):
    criterion = build_criterion().to(device)
    inputs = sample_queries(device)[:1], Y[:1].to(device), A[:1].to(device)
    with pytest.raises(ValueError, match="batch size is 1"):
        criterion(*inputs)
    with torch.no_grad():
        assert criterion(*inputs).terms["query"] == 0
    assert criterion.eval()(*inputs).terms["query"] == 0


@every_device
def test_only_reentrant_checkpointing_is_rejected(device):
    criterion = build_criterion().to(device)
    x, y, a = sample_queries(device), Y.to(device), A.to(device)
    projection = nn.Linear(8, 8).to(device)
    layer = nn.Sequential(projection, nn.Tanh())
    queries = []
    projection.register_forward_hook(lambda module, inputs, output: queries.append(output))

    checkpoint(layer, x, use_reentrant=True)
    with pytest.raises(ValueError, match="use_reentrant"):
        criterion(queries[-1], y, a)
    checkpoint(layer, x, use_reentrant=False)
    criterion(queries[-1], y, a).total().backward()
    assert projection.weight.grad.any()


@pytest.mark.parametrize("a", [0 * A, 2 * A - 1], ids=["group 0", "only a in CelebA's coding"])
def test_data_of_one_group_is_rejected_after_1000_rows(a):
    criterion = build_criterion()
    q = sample_queries()
    for _ in range(999 // int((a >= 0).sum())):
        criterion(q, Y, a)
    with pytest.raises(ValueError, match="one group"):
        criterion(q, Y, a)


def test_batches_of_one_group_are_accepted_after_a_second_group():
    criterion = build_criterion()
    q = sample_queries()
    criterion(q, Y, A)
    for _ in range(70):
        assert criterion(q, Y, 0 * A).terms["query"] == 0


# ---- No host synchronization ----
@pytest.mark.parametrize("options", [{}, dict(class_token=None, registers=[1], standardise=True)])
@pytest.mark.parametrize("dtype", [torch.int64, torch.float32])
def test_loss_reads_no_value_on_the_host(options, dtype):
    criterion = build_criterion(**options).to("meta")  # Reading a value on this device is an error.
    q = sample_queries("meta")
    criterion(q, Y.to("meta", dtype), A.to("meta", dtype)).total().backward()
    assert q.grad.is_meta


@needs_cuda
@pytest.mark.parametrize("options", [{}, dict(class_token=None, registers=[1], standardise=True)])
def test_loss_never_synchronizes_on_cuda(options):
    criterion = build_criterion(**options).cuda()
    a = A.float()
    a[UNKNOWN_ROWS] = -1
    inputs = sample_queries("cuda"), Y.cuda(), a.cuda()
    criterion(*inputs).total().backward()
    torch.cuda.set_sync_debug_mode("error")
    try:
        criterion(*inputs).total().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize(
    ("shape", "y", "options", "parameter"),
    [
        pytest.param((16, 2, 5, 4), Y, {}, "^q ", id="split heads"),
        pytest.param((16, 5, 24), Y, {}, "^q ", id="fused qkv"),
        pytest.param((5, 16, 8), Y, {}, "^y ", id="tokens first"),
        pytest.param((16, 5, 8), Y[:, None], {}, "^y ", id="column of labels"),
        pytest.param((16, 5, 8), Y, dict(class_token=5), "class_token=5", id="out of range"),
        pytest.param((16, 5, 8), Y, dict(registers=[-5]), "registers=", id="duplicate index"),
    ],
)
def test_invalid_shape_or_index_is_rejected_without_a_host_read(shape, y, options, parameter):
    criterion = build_criterion(**options).to("meta")
    q = torch.empty(shape, device="meta", requires_grad=True)
    with pytest.raises(ValueError, match=parameter):
        criterion(q, y.to("meta"), A.to("meta"))
