"""REPAIR: its measure of bias, its minimax game and its resampling rules."""

import math
from types import SimpleNamespace

import pytest
import torch

import tadet
from experiments.methods import repair
from experiments.tables import load_dataset
from experiments.tools import synthetic_digits

Y = torch.tensor([0, 0, 0, 0, 1, 1, 1, 1])
PHI = torch.tensor([0.0, 0, 0, 1, 1, 1, 1, 0])[:, None]


def test_bias_matches_hand_computed_values():
    actual = repair.compute_loss_and_entropy(
        (2 * PHI[:, 0] - 1) * math.log(3), Y, torch.ones(8), slice(None)
    )
    assert [value.item() for value in actual] == pytest.approx([0.562335, 0.693147], abs=1e-6)
    assert repair.compute_bias(PHI, Y, torch.ones(8)) == pytest.approx(0.188722, abs=1e-5)
    assert repair.compute_bias(PHI, Y, torch.tensor([0.25, 0.25, 0.25, 0.75] * 2)) == pytest.approx(
        0, abs=1e-5
    )


def test_dropping_a_class_has_zero_gradient():
    w = torch.tensor([0.2] * 4 + [0.8] * 4, requires_grad=True)
    loss, entropy = repair.compute_loss_and_entropy(
        torch.full((8,), math.log(4)), Y, w, slice(None)
    )
    (1 - loss / entropy).backward()
    assert w.grad.abs().max() < 1e-6


def test_loss_is_invariant_to_the_scale_of_the_weights():
    actual = repair.compute_loss_and_entropy(torch.zeros(8), Y, torch.full((8,), 0.3), slice(None))
    assert list(actual) == pytest.approx([math.log(2)] * 2)


def test_minimax_weights_favor_examples_that_contradict_the_shortcut():
    torch.manual_seed(0)
    phi, y = 2 * PHI.repeat(64, 1) - 1, Y.repeat(64)
    w = repair.fit_minimax_weights(phi, y, epochs=100)
    contradicts = (phi[:, 0] > 0) != y
    assert w[contradicts].min() > 0.5 > w[~contradicts].max()
    assert repair.compute_bias(phi, y, w) < 0.02
    assert y[repair.select_examples(torch.arange(512.0), y, "class-rank")].bincount().tolist() == [
        128,
        128,
    ]


def test_sampling_keeps_each_example_with_probability_w():
    torch.manual_seed(0)
    w = torch.tensor([0.0, 0.2, 0.7, 1.0])
    keep = repair.select_examples(w.repeat(4000), Y.repeat(2000), "sample")
    assert keep.view(-1, 4).float().mean(dim=0) == pytest.approx(w, abs=0.03)


@pytest.mark.parametrize("keep", ["threshold", None])
def test_thresholding_reverses_a_weak_shortcut_and_the_default_removes_it(keep, caplog):
    torch.manual_seed(0)
    y = Y.repeat(64)
    gray = (0.4 * y + torch.randn(len(y))).view(-1, 1, 1, 1).expand(-1, 3, 1, 1)
    split = SimpleNamespace(y=y, batches=lambda size: [(gray, y, y)])
    model = tadet.CNN(image_size=8, width=1, depths=[1])
    method = repair.Repair(model, y, y.roll(2), repair_epochs=40, **{"keep": keep} if keep else {})
    method.prepare(model, split)
    findings = method.findings
    assert findings["bias_under_the_weights"] < 0.005 < findings["bias_before"] < 0.1
    assert findings["bias_after"] > 0.5 if keep == "threshold" else findings["bias_after"] < 0.01
    assert ("may have reversed" in caplog.text) == (keep == "threshold")


def test_reversing_a_strong_shortcut_warns_although_the_bias_fell(caplog, monkeypatch):
    y = Y.repeat_interleave(20)
    index = torch.arange(160) % 80
    is_misleading = index < 4  # One in 20.
    gray = (y ^ is_misleading).float().view(-1, 1, 1, 1).expand(-1, 3, 1, 1)
    # Under these weights the two subsets are nearly balanced, but thresholding keeps four to one.
    w = torch.where(index < 5, 0.9, 0.04)
    monkeypatch.setattr(repair, "fit_minimax_weights", lambda *_: w)
    method = repair.Repair(
        tadet.CNN(image_size=8, width=1, depths=[1]), y, y.roll(2), keep="threshold"
    )
    method.prepare(None, SimpleNamespace(y=y, batches=lambda size: [(gray, y, y)]))
    # 1 − H(p)/ln 2, for p = 1/20 and p = 1/5.
    assert method.findings["bias_before"] == pytest.approx(0.7136, abs=1e-3)
    assert method.findings["bias_after"] == pytest.approx(0.2781, abs=1e-3)
    assert "may have reversed" in caplog.text


def test_class_weights_balance_the_kept_examples(monkeypatch):
    gray = torch.randn(8, 3, 1, 1)
    w = torch.tensor([1.0, 1, 1, 0, 1, 0, 0, 0])
    monkeypatch.setattr(repair, "fit_minimax_weights", lambda *_: w)
    method = repair.Repair(tadet.CNN(8, 1, [1]), Y, Y.roll(2), balance="equal-class", keep="sample")
    method.prepare(None, SimpleNamespace(y=Y, batches=lambda size: [(gray, Y, Y)]))
    assert method.weights[:, 0].tolist() == pytest.approx([4 / 6, 4 / 2])


def test_bias_falls_on_colored_digits(tmp_path):
    digits = synthetic_digits.write_colored_digits(tmp_path / "digits", 1200)
    dataset = load_dataset(digits, "Eight", "Red", 32)
    saturation = [
        next(split.batches(50))[0].std(dim=1).max() for split in (dataset.train, dataset.test)
    ]
    assert saturation[0] > 0.1 and saturation[1] == 0
    split = dataset.train
    method = repair.Repair(tadet.CNN(8, 1, [1]), split.y, split.a)
    method.prepare(None, split)
    findings = method.findings
    assert findings["kept_by"] == "threshold"  # Sampling leaves most of so strong a bias.
    assert findings["bias_before"] > 0.7 and findings["bias_after"] < findings["bias_before"] / 2
