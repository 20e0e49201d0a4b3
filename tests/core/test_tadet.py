"""The models, their files, and the two losses of TADeT."""

import copy
import dataclasses
import inspect
import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import tadet

VIT_CONFIG = dict(image_size=16, patch=4, width=24, layers=3, heads=3, mlp=40)
Y = torch.tensor([0, 0, 1, 1])
A = torch.tensor([0, 1, 0, 1])


def build_reference_layer(block):
    """Return torch's encoder layer with the weights of `block`."""
    layer = nn.TransformerEncoderLayer(24, 3, 40, 0.0, "gelu", 1e-6, True, norm_first=True)
    projections = block.query, block.key, block.value or block.key
    layer.self_attn.in_proj_weight.data = torch.cat([linear.weight for linear in projections])
    layer.self_attn.in_proj_bias.data = torch.cat([linear.bias for linear in projections])
    layer.self_attn.out_proj = block.merge
    layer.linear1 = block.mlp[0]
    layer.linear2 = block.mlp[2]
    layer.norm1 = block.attention_norm
    layer.norm2 = block.mlp_norm
    return layer


@pytest.mark.parametrize("shared_kv", [True, False])
def test_vit_agrees_with_torch_encoder_layers(shared_kv):
    model = tadet.ViT(**VIT_CONFIG, shared_kv=shared_kv)
    images = torch.randn(5, 3, 16, 16)
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    kernel = model.embedding.weight.view(24, 3, 4, 4)
    patches = F.conv2d(images, kernel, model.embedding.bias, stride=4).flatten(2).mT
    x = torch.cat([patches, model.class_token.expand(5, 1, 24)], dim=1) + model.position
    for block in model.blocks:
        layer = build_reference_layer(block)
        qkv = F.linear(layer.norm1(x), layer.self_attn.in_proj_weight, layer.self_attn.in_proj_bias)
        x = layer(x)
    out = model(images)
    torch.testing.assert_close(out.features, model.norm(x[:, -1]), atol=1e-5, rtol=1e-4)
    torch.testing.assert_close(out.logits, model.head(out.features))
    expected = qkv.view(5, 17, 3, 3, 8).permute(2, 0, 3, 1, 4)
    torch.testing.assert_close(torch.stack([out.q, out.k, out.v]), expected, atol=1e-5, rtol=1e-4)


def test_explicit_and_fused_attention_agree():
    q, k, v = torch.randn(3, 2, 4, 9, 8)
    torch.testing.assert_close(tadet.attention(q, k, v), tadet.attention(q, k, v, fused=True))


def test_default_vit_has_the_papers_size():
    with torch.device("meta"):
        model = tadet.ViT()
        out = model(torch.empty(2, 3, 224, 224))
    assert out.q.shape == (2, 8, 197, 64)
    assert out.k is out.v
    assert out.logits.shape == (2, 1)
    layer = 3 * (512 * 512 + 512) + (2 * 512 * 2048 + 2048 + 512) + 4 * 512
    other_parameters = (768 * 512 + 512) + 198 * 512 + 2 * 512 + (512 * 512 + 512) + 513
    assert sum(p.numel() for p in model.parameters()) == 12 * layer + other_parameters


def test_query_loss_golden_value_with_and_without_a_repeated_example():
    q = torch.tensor([[0.0, 0, 9], [3, 4, -7], [1, 1, 5], [1, 1, 0]]).view(4, 1, 3, 1)
    assert tadet.query_loss(q, Y, A).item() == pytest.approx(2.5)
    rows = [0, 1, 1, 2, 3]
    assert tadet.query_loss(q[rows], Y[rows], A[rows]).item() == pytest.approx(2.5)


def test_celeba_coding_gives_the_same_query_loss():
    q = torch.tensor([[0.0, 0, 9], [3, 4, -7], [1, 1, 5], [1, 1, 0]]).view(4, 1, 3, 1)
    for y, a in [(2 * Y - 1, 2 * A - 1), (Y, 2.0 * A - 1), (Y == 1, A == 1)]:
        assert tadet.query_loss(q, y, a).item() == pytest.approx(2.5)


@pytest.mark.parametrize("a", [A + 1, torch.tensor([-1, 0, 1, 1]), A / 2])
def test_query_loss_rejects_invalid_groups(a):
    with pytest.raises(ValueError, match=r"^a must .* 0 to 1"):
        tadet.query_loss(torch.randn(4, 1, 3, 1), Y, a)


@pytest.mark.parametrize("seed", range(6))
def test_query_loss_equals_equation_4_as_a_loop(seed):
    torch.manual_seed(seed)
    q = torch.randn(8, 2, 6, 3)
    y, a = torch.randint(2, (2, 8))
    total = 0.0
    for label in (0, 1):
        first = q[(y == label) & (a == 0)]
        second = q[(y == label) & (a == 1)]
        if len(first) and len(second):
            for head in range(2):
                for channel in range(3):
                    gap = first[:, head, :5, channel].mean(0) - second[:, head, :5, channel].mean(0)
                    total += gap.square().sum().sqrt().item()
    assert tadet.query_loss(q, y, a).item() == pytest.approx(total / (2 * 2 * 3), abs=1e-6)


@pytest.mark.parametrize("a", [A, 0 * A], ids=["no difference", "empty cells"])
def test_zero_query_loss_has_zero_gradient(a):
    q = torch.ones(4, 2, 3, 2, requires_grad=True)
    loss = tadet.query_loss(q, Y, a)
    loss.backward()
    assert loss == 0
    assert (q.grad == 0).all()


def test_reversal_preserves_the_value_and_scales_the_gradient():
    x = torch.randn(5, requires_grad=True)
    reversed_x = tadet.reverse_gradient(x, 0.3)
    reversed_x.sum().backward()
    assert torch.equal(reversed_x, x)
    assert torch.equal(x.grad, torch.full((5,), -0.3))


def test_adversary_loss_golden_value():
    model = tadet.ViT(**VIT_CONFIG)
    method = tadet.Tadet(model, Y, A, alpha=3.0)
    method.adversary.forward = lambda x, y: torch.tensor([0.0, 1, -1, 2])
    loss = method(model(torch.randn(4, 3, 16, 16)), tadet.Batch(y=A, a=torch.tensor([0, 0, 1, 1])))
    assert loss.terms["adversary"].item() == pytest.approx(0.861650, abs=1e-6)


def test_each_adversary_network_takes_only_its_class():
    adversary = tadet.Adversary(3, 8)
    x = torch.randn(4, 3)
    expected = torch.cat([adversary.networks[0](x[:2]), adversary.networks[1](x[2:])])
    torch.testing.assert_close(adversary(x, Y), expected[:, 0])


def test_adversary_descends_its_loss_and_the_encoder_ascends_it():
    model = tadet.ViT(**VIT_CONFIG)
    x = torch.randn(4, 3, 16, 16)
    method = tadet.Tadet(model, Y, A, alpha=0.5, beta=2.0)
    method(model(x), tadet.Batch(Y, A)).total().backward()

    out = model(x)
    logits = method.adversary(out.q[:, :, -1].reshape(4, 24), Y)
    l_adv = F.binary_cross_entropy_with_logits(logits, A.float())
    l_task = F.binary_cross_entropy_with_logits(out.logits[:, 0], Y.float())
    objectives = {method: l_adv, model: l_task - 0.5 * l_adv + 2 * tadet.query_loss(out.q, Y, A)}
    for module, objective in objectives.items():
        parameters = list(module.parameters())
        expected = torch.autograd.grad(objective, parameters, retain_graph=True)
        torch.testing.assert_close([p.grad for p in parameters], list(expected))


def test_saved_model_loads_in_evaluation_mode(tmp_path):
    model = tadet.ViT(**VIT_CONFIG)
    x = torch.randn(2, 3, 16, 16)
    tadet.save(model, tmp_path / "model.pt")
    loaded = tadet.load(tmp_path / "model.pt")
    assert not loaded.training
    assert torch.equal(loaded.predict(x), model(x).logits[:, 0])
    torch.testing.assert_close(loaded.predict(x[1]), loaded.predict(x)[1:])


def test_compiled_model_saves_and_loads(tmp_path):
    model = tadet.ViT(**VIT_CONFIG)
    x = torch.randn(2, 3, 16, 16)
    expected = model.predict(x)
    model.head = torch.compile(model.head)
    tadet.save(torch.compile(model), tmp_path / "model.pt")
    assert torch.equal(tadet.load(tmp_path).predict(x), expected)


def test_predict_preserves_modes_and_batch_statistics():
    model = tadet.CNN(16, 2, [1])
    x = torch.randn(4, 3, 16, 16)
    model.head.eval()
    before = copy.deepcopy(model.state_dict())
    scores = model.predict(x)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model.training
    assert not model.head.training
    assert torch.equal(scores, model.eval()(x).score)


def test_scoring_rule_is_saved_with_the_model(tmp_path):
    logits = torch.tensor([[1.0, 2, 3, 5]]).log()
    rules = [(4, "plain"), (2, "cells"), (2, "sum")]
    expected = [logits, torch.tensor([8 / 3]).log(), torch.tensor([30.0]).log()]
    for (classes, scoring), score in zip(rules, expected, strict=True):
        model = tadet.ViT(**VIT_CONFIG, outputs=4, classes=classes, scoring=scoring)
        model.head[2].load_state_dict({"weight": torch.zeros(4, 24), "bias": logits[0]})
        tadet.save(model, tmp_path / "model.pt")
        torch.testing.assert_close(tadet.load(tmp_path).predict(torch.zeros(3, 16, 16)), score)


@pytest.mark.parametrize("layer", [1, 2])
def test_earlier_layer_gives_its_activations_and_the_same_logits(layer):
    model = tadet.ViT(**VIT_CONFIG)
    x = torch.randn(2, 3, 16, 16)
    shallow = tadet.ViT(**VIT_CONFIG | {"layers": layer})
    shallow.load_state_dict(model.state_dict(), strict=False)
    out = model(x, layer=layer)
    expected = shallow(x)
    torch.testing.assert_close(out.logits, model(x).logits)
    for name in ("features", "q", "k", "v"):
        torch.testing.assert_close(getattr(out, name), getattr(expected, name))


def test_method_rejects_the_outputs_of_another_layer():
    model = tadet.ViT(**VIT_CONFIG)
    x = torch.randn(4, 3, 16, 16)
    last_queries = model(x).q
    method = tadet.Tadet(model, Y, A, layer=1)
    assert torch.equal(model(x).q, last_queries)
    with pytest.raises(ValueError, match=r"model\(x, layer=1\)"):
        method(model(x), tadet.Batch(Y, A))
    with pytest.raises(ValueError, match="layer=None"):
        tadet.MMD(model, Y, A)(model(x, layer=1), tadet.Batch(Y, A))


@pytest.mark.parametrize("classes", [2, 3, 4])
def test_loss_uses_replaced_logits(classes):
    model = tadet.ViT(**VIT_CONFIG, classes=classes)
    y = torch.arange(4) % classes
    out = model(torch.randn(4, 3, 16, 16))
    uniform_out = dataclasses.replace(out, logits=torch.zeros_like(out.logits))
    loss = tadet.Baseline(model, y, A)(uniform_out, tadet.Batch(y, A))
    assert loss.total().item() == pytest.approx(math.log(classes))


def test_extra_logits_need_a_scoring_rule():
    with pytest.raises(ValueError, match="outputs=4"):
        tadet.ViT(**VIT_CONFIG, outputs=4)


def test_part_1_trains_tadet_by_itself():
    part_1_source, _ = inspect.getsource(tadet).split("# ==== Part 2.")
    paper = {"__name__": __name__}
    exec(part_1_source, paper)
    assert "Method" not in paper
    model = paper["VisionTransformer"](**VIT_CONFIG)
    adversary = paper["Adversary"](24, 24)
    y = Y.repeat(4)
    a = A.repeat(4)
    x = torch.randn(16, 3, 16, 16) + y.view(-1, 1, 1, 1)
    optimizer = torch.optim.Adam([*model.parameters(), *adversary.parameters()], lr=3e-3)
    history = []
    for _ in range(20):
        loss = paper["tadet_loss"](model(x), adversary, y, a, alpha=1.0, beta=1.0)
        history.append({name: term.item() for name, term in loss.terms.items()})
        optimizer.zero_grad()
        loss.total().backward()
        optimizer.step()
    assert all(history[-1][name] < history[0][name] / 2 for name in ("task", "query"))


@pytest.mark.parametrize("shared_kv", [True, False])
def test_vit_forward_equals_the_papers_model_and_forward_from_layer(shared_kv):
    model = tadet.ViT(**VIT_CONFIG, shared_kv=shared_kv)
    paper_model = tadet.VisionTransformer(**VIT_CONFIG, shared_kv=shared_kv)
    paper_model.load_state_dict(model.state_dict())
    x = torch.randn(4, 3, 16, 16)
    expected = model(x)
    tokens = model.embed(x)
    first_layer_tokens, *_ = model.blocks[0](tokens)
    for actual in (
        paper_model(x),
        model(x, layer=3),
        model.forward_from_layer(tokens),
        model.forward_from_layer(first_layer_tokens, start=1),
    ):
        for name in ("logits", "score", "features", "q", "k", "v"):
            assert torch.equal(getattr(actual, name), getattr(expected, name)), name


@pytest.mark.parametrize("layer", [-1, 0, 4, 5])
def test_vit_rejects_a_layer_out_of_range(layer):
    with pytest.raises(ValueError, match=f"layer={layer}"):
        tadet.ViT(**VIT_CONFIG)(torch.randn(2, 3, 16, 16), layer=layer)


@pytest.mark.parametrize("model_class", [tadet.VisionTransformer, tadet.ViT])
@pytest.mark.parametrize("shape", [(2, 3, 20, 20), (2, 3, 8, 32), (2, 1, 16, 16), (3, 16, 16)])
def test_vit_rejects_a_wrong_image_shape(model_class, shape):
    with pytest.raises(ValueError, match=r"^images .*16, 16"):
        model_class(**VIT_CONFIG)(torch.randn(shape))


@pytest.mark.parametrize(("name", "value"), [("image_size", 18), ("heads", 5)])
def test_vit_rejects_an_indivisible_size(name, value):
    with pytest.raises(ValueError, match=f"{name}={value}"):
        tadet.ViT(**VIT_CONFIG | {name: value})


def test_model_file_stores_training_checksums_and_pixel_range(tmp_path):
    model = tadet.ViT(**VIT_CONFIG)
    model.trained_on = [-(2**63), 7, 2**63 - 1]
    model.pixel_range = (0.0, 4096.0)
    tadet.save(model, tmp_path / "model.pt")
    loaded = tadet.load(tmp_path)
    assert (loaded.trained_on, loaded.pixel_range) == (model.trained_on, model.pixel_range)


@pytest.mark.parametrize("model_class", [tadet.ViT, tadet.CNN])
def test_exported_model_takes_any_batch_size(model_class):
    model = (
        model_class(**VIT_CONFIG) if model_class is tadet.ViT else model_class(16, 2, [1])
    ).eval()
    dynamic_shapes = [{0: torch.export.Dim("batch", max=1024)}]
    exported = torch.export.export(
        model, (torch.randn(2, 3, 16, 16),), dynamic_shapes=dynamic_shapes
    )
    for x in (torch.randn(1, 3, 16, 16), torch.randn(7, 3, 16, 16)):
        torch.testing.assert_close(exported.module()(x).score, model(x).score)


def flip_weight_bit(path, saved):
    content = bytearray(path.read_bytes())
    content[content.index(saved["weights"]["position"].numpy().tobytes()) + 9] ^= 1
    path.write_bytes(content)


def test_handwritten_format_1_file_loads_and_predicts(tmp_path):
    """These keys and shapes define format 1, which users have stored."""
    layers = {"embedding": (2, 3), "norm": (2,), "head.0": (2, 2), "head.2": (1, 2)}
    layers |= {f"blocks.0.{name}": (2, 2) for name in ("query", "key", "merge", "mlp.0", "mlp.2")}
    layers |= {"blocks.0.attention_norm": (2,), "blocks.0.mlp_norm": (2,)}
    weights = {f"{name}.weight": torch.zeros(size) for name, size in layers.items()}
    weights |= {f"{name}.bias": torch.zeros(size[0]) for name, size in layers.items()}
    weights |= {"class_token": torch.tensor([[[5.0, 1]]]), "position": torch.zeros(1, 2, 2)}
    weights |= {"norm.weight": torch.ones(2), "head.0.weight": torch.eye(2)}
    weights |= {"head.2.weight": torch.tensor([[3.0, 7]])}
    shape = dict(image_size=1, patch=1, width=2, layers=1, heads=1, mlp=2, outputs=1)
    shape |= dict(shared_kv=True, eps=1e-6, probe=False)
    torch.save(dict(format=1, arch="vit", shape=shape, weights=weights), tmp_path / "model.pt")
    # The class token is normalized to (1, −1), and the ReLU leaves 3·1.
    assert tadet.load(tmp_path / "model.pt").predict(torch.ones(3, 1, 1)).item() == pytest.approx(3)


@pytest.mark.parametrize(
    ("corrupt", "cause"),
    [
        (lambda path, saved: path.write_bytes(path.read_bytes()[:5000]), "damaged"),
        (lambda path, saved: path.write_bytes(b""), "damaged"),
        (flip_weight_bit, "damaged"),
        (lambda path, saved: torch.save(saved | {"weights": {}}, path), "damaged"),
        (lambda path, saved: torch.save(saved["weights"], path), "foreign"),
        (lambda path, saved: torch.save(nn.Linear(1, 1), path), "foreign"),
        (lambda path, saved: torch.save(saved | {"format": 99}, path), "newer"),
    ],
)
def test_invalid_model_file_error_names_the_cause(tmp_path, corrupt, cause):
    path = tmp_path / "model.pt"
    tadet.save(tadet.ViT(**VIT_CONFIG), path)
    corrupt(path, torch.load(path, weights_only=True))
    with pytest.raises(ValueError, match=rf"model\.pt .*{cause}"):
        tadet.load(path)


def build_meta_labels():
    return torch.zeros(2, 8, dtype=torch.long, device="meta")


@pytest.mark.parametrize(
    ("loss", "shape"),
    [
        (tadet.query_loss, (8, 17, 64)),
        (tadet.odds_penalty, (8, 1)),
        (tadet.odds_penalty, (8, 3)),
        (tadet.laftr_loss, (8, 1)),
        (tadet.end_terms, (8, 17, 64)),
        (lambda x, y, a: tadet.mmd_loss(x, a), (8, 17, 64)),
        (lambda x, y, a: tadet.mmd_loss(x, a[:, None]), (8, 64)),
        (lambda x, y, a: tadet.cross_entropy(x, y), (8, 1)),
        (lambda x, y, a: tadet.confusion_loss(x), (8, 1)),
        (lambda x, y, a: tadet.Adversary(64, 4).to("meta")(x, y), (8, 17, 64)),
        (lambda x, y, a: tadet.Adversary(64, 4).to("meta")(x, y), (8, 32)),
    ],
)
def test_loss_rejects_a_wrong_shape_without_a_host_read(loss, shape):
    with pytest.raises(ValueError, match="shape"):
        loss(torch.empty(shape, device="meta"), *build_meta_labels())


def test_standardized_queries_give_the_same_terms_at_any_scale():
    model = tadet.ViT(16, 8, 8, 1, 2, 8)
    y, a = torch.tensor([[0, 0, 1, 1] * 4, [0, 1] * 8])
    method = tadet.Tadet(model, y, a, queries="standardised")
    out = model(torch.randn(16, 3, 16, 16))
    out.q = torch.randn_like(out.q)
    terms = method(out, tadet.Batch(y, a)).terms
    out.q = out.q / 3 + 1
    torch.testing.assert_close(method(out, tadet.Batch(y, a)).terms, terms, rtol=1e-3, atol=0)


def test_example_weights_scale_only_the_task_loss():
    out = tadet.ViT(**VIT_CONFIG)(torch.randn(4, 3, 16, 16))
    adversary = tadet.Adversary(24, 8)
    weights = torch.tensor([2.0, 0, 1, 3])
    weighted = tadet.tadet_loss(out, adversary, Y, A, weights=weights).terms
    expected = tadet.tadet_loss(out, adversary, Y, A).terms
    expected["task"] = F.binary_cross_entropy_with_logits(out.score, Y.float(), weights)
    torch.testing.assert_close(weighted, expected)
