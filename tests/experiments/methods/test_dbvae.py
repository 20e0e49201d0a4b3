"""The debiasing VAE: its sampling probabilities and its loss."""

import math

import numpy as np
import pytest
import torch
from PIL import Image

import tadet
from experiments.methods import dbvae

MEANS = torch.tensor([[0.0, 0], [0, 0], [0, 1], [1, 1]])


@pytest.mark.parametrize(
    ("rule", "expected"), [("product", [1 / 6] * 3 + [1 / 2]), ("max", [0.2] * 3 + [0.4])]
)
def test_sampling_probabilities_match_hand_computed_values_and_the_uniform_limit(rule, expected):
    assert dbvae.compute_sampling_probabilities(
        MEANS, 0, rule, bin_count=2
    ).tolist() == pytest.approx(expected)
    assert dbvae.compute_sampling_probabilities(
        MEANS, 1e5, rule, bin_count=2
    ).tolist() == pytest.approx([0.25] * 4, abs=1e-4)
    assert dbvae.compute_sampling_probabilities(
        MEANS.repeat(1, 500), 0, rule
    ).sum().item() == pytest.approx(1)


@pytest.mark.parametrize("rule", ["product", "max"])
def test_sampling_probabilities_match_numpys_histograms(rule):
    means = np.random.default_rng(0).normal(0, [1, 5, 0.2], (40, 3))
    inverse_densities = []
    for column in means.T:
        height, edges = np.histogram(column, 4, density=rule == "max")
        q = height[np.digitize(column, edges[1:-1])] / (1 if rule == "max" else 40)
        inverse_densities.append(1 / (q + 0.1))
    w = (
        np.max([r / r.sum() for r in inverse_densities], 0)
        if rule == "max"
        else np.prod(inverse_densities, 0)
    )
    actual = dbvae.compute_sampling_probabilities(
        torch.tensor(means).float(), 0.1, rule, bin_count=4
    )
    assert actual.numpy() == pytest.approx(w / w.sum(), rel=1e-4)


def test_decoder_input_is_the_reparameterized_latent(monkeypatch):
    model = tadet.ViT(8, 4, 6, 1, 2, 4)
    y = torch.tensor([0, 1])
    x = torch.randn(2, 3, 8, 8)
    method = dbvae.DBVAE(model, y, y, latents=1)
    latents = []
    method.encoder.forward = lambda _: torch.tensor([[5, math.log(9)]] * 2)
    method.decoder.register_forward_pre_hook(lambda _, inputs: latents.append(inputs[0]))
    monkeypatch.setattr(torch, "randn_like", lambda mean: torch.full_like(mean, 2))
    method(model(x), tadet.Batch(y, y, x=x))
    assert latents[0][0].item() == pytest.approx(5 + 3 * 2)


def test_vae_loss_matches_a_hand_computed_value():
    x = torch.ones(1, 3, 2, 2)
    mean = torch.tensor([[2.0, 0]])
    log_variance = torch.tensor([[0, math.log(4)]])
    expected = 0.25 + 0.0005 * (4 + 3 - math.log(4)) / 2
    assert dbvae.compute_vae_losses(x, 0.75 * x, mean, log_variance).item() == pytest.approx(
        expected
    )


def test_rare_positives_are_oversampled_and_only_positives_are_reconstructed():
    torch.manual_seed(0)
    model = tadet.ViT(8, 4, 6, 1, 2, 4)
    y = (torch.arange(1000) < 200).long()
    method = dbvae.DBVAE(model, y, 0 * y)
    method.extract_features = lambda rows: (rows < 20)[:, None] * torch.ones(6)  # A tenth are rare.
    method.start_epoch(0, 1)
    order = method.sample(torch.Generator().manual_seed(0))
    assert y[order].tolist() == [1, 0] * 500 and 0.4 < (order[::2] < 20).float().mean() < 0.6
    x = torch.randn(2, 3, 8, 8)
    terms = [
        method(model(x), tadet.Batch(y[rows], 0 * y[rows], x=x)).terms["vae"]
        for rows in ([0, 1], [998, 999])
    ]
    assert terms[0] > 0 and terms[1] == 0


def test_run_ignores_the_protected_attribute_and_plots_its_samples(run):
    directories = [run(method="dbvae", protected=name) for name in ("Male", "High_Cheekbones")]
    torch.testing.assert_close(
        *(tadet.load(path / "model.pt").state_dict() for path in directories), rtol=0, atol=0
    )
    assert Image.open(directories[0] / "sampled.png").format == "PNG"
