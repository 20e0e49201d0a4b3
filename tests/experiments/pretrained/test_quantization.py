"""The int8 blocks approximate `tadet.Block`, independently for each image."""

import pytest
import torch

import tadet
import train
from experiments.pretrained import onnx_graph, precision, quantization
from experiments.pretrained.finetuning import BackbonePrefix

pytest.importorskip("onnxruntime", reason="needs onnxruntime")
CPU = torch.device("cpu")
MODEL_CONFIG = dict(image_size=16, patch=4, layers=2, heads=2, mlp=64)


@pytest.fixture
def vit(monkeypatch):
    """A small ViT for which int8 is selected on any CPU."""
    monkeypatch.setattr(precision, "MIN_INT8_WIDTH", 32)
    monkeypatch.setattr(precision, "has_int8_instructions", lambda device: True)
    monkeypatch.setattr(precision, "has_amx", lambda: False)
    return tadet.ViT(**MODEL_CONFIG, width=32, shared_kv=False).eval()


@pytest.mark.parametrize("class_only", [False, True])
@pytest.mark.parametrize("shared_kv", [False, True])
def test_the_float32_graph_equals_the_block(shared_kv, class_only):
    block = tadet.Block(12, 3, 21, shared_kv, eps=0.1)
    for weight in block.parameters():
        weight.data += 0.3 * torch.randn_like(weight)
    x = torch.randn(3, 7, 12)
    graph = onnx_graph.GraphBuilder("block").build_block(block, 7, class_only)
    session = quantization.create_session(onnx_graph.serialize_batched_model(graph))
    (actual,) = session.run(None, {"tokens": x.numpy()})
    torch.testing.assert_close(torch.tensor(actual), block(x, class_only)[0], atol=1e-5, rtol=0)


@pytest.mark.parametrize("width", [64, 7])
def test_weights_round_to_nearest_and_no_pair_of_products_overflows_int16(width):
    weight = torch.cat([torch.randn(500, width), torch.ones(1, width), torch.zeros(1, width)])
    quantized, scale = onnx_graph.quantize_weight(weight)
    assert ((quantized * scale[:, None] - weight).abs() <= 0.5001 * scale[:, None]).all()
    for pair in quantized.long().split(2, dim=1):
        assert 255 * pair.clamp(min=0).sum(dim=1).max() < 2**15
        assert 255 * pair.clamp(max=0).sum(dim=1).min() >= -(2**15)
    assert quantized.abs().max() == 127


def test_int8_approximates_float32_and_does_not_modify_the_model(vit):
    x = torch.randn(5, 3, 16, 16)
    expected = vit.evaluate(x).features
    actual = precision.make_inference_function("int8", vit)(x).features
    assert 1e-4 < torch.dist(actual, expected) / torch.linalg.vector_norm(expected) < 0.02
    assert torch.equal(vit.evaluate(x).features, expected)


def test_each_fallback_precision_is_more_accurate_than_the_previous(vit, monkeypatch):
    monkeypatch.setattr(train, "select_dtype", lambda device: torch.bfloat16)
    vit.blocks[0].mlp[0].bias.data[0] = 40  # An outlier leaves few levels for other activations.
    vit.blocks[0].mlp[2].weight.data[:, 0] = 0
    layers = BackbonePrefix(vit, 2)
    x = torch.randn(5, 3, 16, 16)
    errors = []
    for name in ["int8", *precision.get_precision_fallbacks(layers, CPU)]:
        errors.append(torch.dist(precision.make_inference_function(name, layers)(x), layers(x)))
    assert errors[0] / 3 > errors[1] > errors[2] > 0


@pytest.mark.parametrize(("thread_count", "name"), [(1, "int8"), (3, precision.RESIDUAL_INT8)])
def test_the_output_is_bit_identical_in_any_batch(vit, monkeypatch, thread_count, name):
    run_layers = precision.make_inference_function(name, BackbonePrefix(vit, 2))
    x = torch.randn(7, 3, 16, 16)
    x[2] *= 50
    expected = torch.cat([run_layers(image[None]) for image in x])
    monkeypatch.setattr(torch, "get_num_threads", lambda: thread_count)
    assert torch.equal(run_layers(x), expected)


def test_int8_is_selected_only_for_a_wide_transformer_on_a_suitable_cpu(monkeypatch):
    monkeypatch.setattr(train, "select_dtype", lambda device: torch.bfloat16)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX2")
    monkeypatch.setattr("platform.machine", lambda: "x86_64")
    wide_vit = tadet.ViT(**MODEL_CONFIG, width=384)
    monkeypatch.setattr(precision, "has_amx", lambda: True)
    assert precision.select_precision(wide_vit, CPU) == "bfloat16"
    monkeypatch.setattr(precision, "has_amx", lambda: False)
    assert precision.select_precision(wide_vit, CPU) == "int8"
    assert precision.select_precision(wide_vit, torch.device("cuda")) == "bfloat16"
    assert precision.select_precision(tadet.ViT(**MODEL_CONFIG, width=128), CPU) == "bfloat16"
    assert precision.select_precision(tadet.CNN(16, width=2, depths=[1]), CPU) == "bfloat16"
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "DEFAULT")
    assert precision.select_precision(wide_vit, CPU) == "bfloat16"


def test_int8_is_not_selected_for_an_edited_block(vit, monkeypatch):
    uncached_check = quantization.is_graph_equivalent.__wrapped__
    monkeypatch.setattr(quantization, "is_graph_equivalent", uncached_check)
    assert precision.select_precision(vit, CPU) == "int8"
    attention = tadet.attention
    monkeypatch.setattr(tadet, "attention", lambda q, k, v, fused: attention(1.1 * q, k, v))
    assert precision.select_precision(vit, CPU) != "int8"
