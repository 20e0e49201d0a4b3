"""The adversarial mask: its losses, gradients, phases and diagnostics."""

import copy

import pytest
import torch
from support import make_training_step

import data
import tadet
from experiments import catalogue, stats
from experiments.methods import adversarial_mask
from experiments.models import Masked
from experiments.runs import read_results
from experiments.tables import load_dataset

Y = torch.tensor([0, 0, 1, 1])
A = torch.tensor([0, 1, 0, 1])


@pytest.fixture
def model():
    torch.manual_seed(0)
    return Masked("vit", **tadet.ViT(16, 4, 6, 1, 2, 4).shape)


def test_l1_term_matches_a_hand_computed_value(model):
    model.mask.out.weight.data.zero_()
    x = torch.tensor([1.0, 2, 3]).view(3, 1, 1).expand(4, 3, 16, 16)
    loss = adversarial_mask.AdversarialMask(model, Y, A, beta=2.0)(model(x), tadet.Batch(Y, A, x=x))
    assert model.mask(x).mean().item() == pytest.approx(0.952574, abs=1e-6)
    assert loss.terms["l1"].item() == pytest.approx(2 * 0.094852, abs=2e-6)


def test_reversal_gradients_oppose_the_critic_and_serve_the_task(model):
    method = adversarial_mask.AdversarialMask(model, Y, A, alpha=5.0, mask_loss="reversal")
    x = torch.randn(4, 3, 16, 16)
    method.backward(method(model(x), tadet.Batch(Y, A, x=x)), model)
    masked = model.mask(x) * x
    critic = tadet.bce(method.critic(masked).score, A).mean()
    model_loss = (
        0.1 * (x - masked).abs().mean()
        + tadet.bce(model.predictor(masked).score, Y).mean()
        - 5 * critic
    )
    for player, objective in ((method.critic, critic), (model, model_loss)):
        expected = torch.autograd.grad(objective, list(player.parameters()), retain_graph=True)
        torch.testing.assert_close([p.grad for p in player.parameters()], list(expected))


def test_phases_train_the_critic_then_the_mask_then_everything(model):
    method = adversarial_mask.AdversarialMask(model, Y, A)
    x = torch.randn(4, 3, 16, 16)
    step, _ = make_training_step(model, method)
    parts = [method.critic, model.mask, model.predictor]
    was_updated = []
    for epoch in range(3):
        before = copy.deepcopy([next(part.parameters()) for part in parts])
        method.start_epoch(epoch, 3)
        step(tadet.Batch(Y, A, x=x), 1e-3)
        was_updated.append(
            [not torch.equal(next(p.parameters()), b) for p, b in zip(parts, before, strict=True)]
        )
    assert was_updated == [[True, False, False], [False, True, False], [True, True, True]]


def test_mask_and_its_control_use_the_baselines_learning_rate(run_settings):
    config = catalogue.create(**run_settings, method="adversarial-mask")
    assert config.finetune_lr == config.control().finetune_lr == config.lr == 1e-3


def test_run_shares_the_baseline_and_saves_a_masked_model(toy_models, run, faces):
    directory = run(method="adversarial-mask")
    assert read_results(directory)["baseline"] == run().name and (directory / "masks.png").exists()
    p = stats.read_predictions(directory / "predictions.csv")
    image = data.load_image(faces / "img_align_celeba" / p.files[0], 32)
    assert tadet.load(directory / "model.pt").predict(image).item() == pytest.approx(
        p.score[0], abs=1e-5
    )


def test_confusion_loss_trains_the_mask_and_only_bce_trains_the_critic(model):
    method = adversarial_mask.AdversarialMask(model, Y, A, alpha=2.0)
    x = torch.randn(4, 3, 16, 16)
    method.backward(method(model(x), tadet.Batch(Y, A, x=x)), model)
    masked = model.mask(x) * x
    q = method.critic(masked).score.sigmoid()
    critic = -torch.where(A == 1, q, 1 - q).log().mean()
    confusion = -(q.log() + (1 - q).log()).mean() / 2
    task = tadet.bce(model.predictor(masked).score, Y).mean()
    model_loss = task + 2 * confusion + 0.1 * (x - masked).abs().mean()
    for player, objective in ((method.critic, critic), (model, model_loss)):
        expected = torch.autograd.grad(objective, list(player.parameters()), retain_graph=True)
        torch.testing.assert_close([p.grad for p in player.parameters()], list(expected))


@pytest.mark.parametrize(
    ("norm", "expected"), [("batch", [False, False, False]), ("frozen", [False, True, False])]
)
def test_only_frozen_normalization_is_sensitive_to_attenuation(model, norm, expected):
    method = adversarial_mask.AdversarialMask(model, Y, A, critic_norm=norm)
    x = 10 * torch.randn(4, 3, 16, 16)
    actual = []
    for epoch in range(3):
        method.start_epoch(epoch, 3)
        difference = method.critic(x).score - method.critic(x / 2).score
        actual.append(difference.abs().max().item() > 1e-3)
    assert actual == expected


@pytest.mark.parametrize(("logit", "expects_warning"), [(3.0, True), (0.0, False)])
def test_inactive_mask_gives_a_warning(model, faces, tmp_path, logit, expects_warning):
    model.mask.out.weight.data.zero_()
    model.mask.out.bias.data.fill_(logit)
    dataset = load_dataset(faces, "Smiling", "Male", 16)
    findings = adversarial_mask.AdversarialMask(model, Y, A).inspect(model, dataset, tmp_path)
    assert ("warning" in findings) == expects_warning
