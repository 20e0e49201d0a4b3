"""A training step on cached activations compiles to one graph, and never synchronizes."""

import functools

import pytest
import torch
from support import make_training_step

import tadet
import train
from experiments import catalogue
from experiments.pretrained.finetuning import Head, LastBlock, LastBlocks

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
MODEL_CONFIG = dict(image_size=16, patch=8, width=8, layers=3, heads=2, mlp=8, shared_kv=False)
MODELS_AND_METHODS = [(LastBlocks, "group-head"), (LastBlock, "tadet"), (Head, "jtt")]


def compute_step_loss(model_class, method_name, device, compiled=False):
    """Return the loss of one training step on random activations."""
    torch.manual_seed(0)
    model = model_class(**MODEL_CONFIG, probe=True, classes=3)
    model.frozen_layer_count = 1
    torch.nn.init.normal_(model.head[-1].weight)
    rows = torch.arange(24)
    y, a = rows % 3, rows % 4
    method = catalogue.METHODS[method_name](model, y, a)
    x = torch.randn(24, 16) if model_class is Head else torch.randn(24, 5, 8)
    batch = tadet.Batch(*(tensor.to(device) for tensor in (y, a, rows, torch.tensor(0.5), x)))
    step = make_training_step(model.to(device), method.to(device), compiled=compiled)[0]
    return step(batch, 1e-3).total()


@pytest.mark.parametrize(("model_class", "method_name"), MODELS_AND_METHODS)
def test_a_step_is_one_graph_without_synchronization(model_class, method_name, monkeypatch):
    compile_full_graph = functools.partial(torch.compile, backend="aot_eager", fullgraph=True)
    monkeypatch.setattr(torch, "compile", compile_full_graph)
    actual = compute_step_loss(model_class, method_name, "cpu", compiled=True)
    expected = compute_step_loss(model_class, method_name, "cpu")
    assert actual.item() == pytest.approx(expected.item(), rel=0.02)
    monkeypatch.setattr(train, "select_dtype", lambda device: torch.float32)
    assert compute_step_loss(model_class, method_name, "meta").is_meta


@needs_cuda
@pytest.mark.parametrize(("model_class", "method_name"), MODELS_AND_METHODS)
def test_the_loss_on_cuda_matches_the_cpu(model_class, method_name):
    actual = compute_step_loss(model_class, method_name, "cuda")
    expected = compute_step_loss(model_class, method_name, "cpu")
    assert actual.item() == pytest.approx(expected.item(), rel=0.05)
