"""Checks that the hooks of docs/own-transformer.md capture the queries."""

import pytest
import torch


def verify(example):
    namespace = example.namespace
    assert all(weight.grad.any() for weight in namespace["optimizer"].param_groups[1]["params"])
    assert namespace["loss"].requires_grad

    # The page's hook on timm's ViT must give the tensor that timm itself treats as Q.
    timm_queries = []
    attention = namespace["attention"]
    attention.q_norm.register_forward_hook(lambda module, inputs, q: timm_queries.append(q))
    namespace["model"](namespace["images"])
    assert torch.equal(namespace["captured"]["q"], timm_queries[0].transpose(1, 2).flatten(2))

    for name in ("beit_base_patch16_224", "eva02_tiny_patch14_224"):
        verify_separate_bias_remedy(name, namespace["images"])


def verify_separate_bias_remedy(name, images):
    """Check that the hook fires only with `qkv_bias_separate`, and includes the bias."""
    timm = pytest.importorskip("timm")
    model = timm.create_model(name, img_size=32, embed_dim=16, depth=1, num_heads=2).eval()
    attention = model.blocks[-1].attn
    torch.nn.init.normal_(attention.q_bias)
    calls = []
    attention.qkv.register_forward_hook(
        lambda module, inputs, output: calls.append((inputs[0], output[..., :16]))
    )
    expected_logits = model(images)
    assert not calls

    attention.qkv_bias_separate = True
    torch.testing.assert_close(model(images), expected_logits)
    ((tokens, queries),) = calls
    torch.testing.assert_close(queries, tokens @ attention.qkv.weight[:16].T + attention.q_bias)
    queries.sum().backward()
    assert attention.q_bias.grad.all()
