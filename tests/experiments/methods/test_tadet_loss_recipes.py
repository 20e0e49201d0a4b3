"""`tadet.TadetLoss` with Hugging Face models."""

import pytest
import torch

import tadet
from experiments.pretrained.checkpoints import load_checkpoint

Y = torch.tensor([0, 0, 1, 1] * 4)
A = torch.tensor([0, 1] * 8)
MODEL_CONFIG = dict(
    hidden_size=16, num_hidden_layers=2, num_attention_heads=4, patch_size=8, image_size=32
)


@pytest.mark.parametrize("family", ["ViT", "Dinov2"])
def test_transformers_model_and_its_converted_copy_give_equal_terms(family, tmp_path):
    transformers = pytest.importorskip("transformers")
    config = getattr(transformers, f"{family}Config")(**MODEL_CONFIG, initializer_range=0.3)
    source_model = getattr(transformers, f"{family}Model")(config).eval()
    source_model.save_pretrained(tmp_path)
    (tmp_path / "preprocessor_config.json").write_text('{"image_mean": 0.5, "image_std": 0.5}')
    projections = [
        module
        for name, module in source_model.named_modules()
        if name.endswith(("q_proj", "query"))
    ]
    queries = []
    projections[-1].register_forward_hook(lambda module, inputs, output: queries.append(output))
    x = torch.rand(16, 3, 32, 32) * 2 - 1
    source_model(x)

    criterion = tadet.TadetLoss(16, 4, class_token=0, alpha=2.0, beta=0.5)
    converted_model = load_checkpoint(str(tmp_path), 32).build_vit()
    expected = tadet.tadet_loss(converted_model(x), criterion.adversary, Y, A, alpha=2.0, beta=0.5)
    actual = criterion(queries[0], Y, A)
    for name in ("adversary", "query"):
        assert actual.terms[name].item() == pytest.approx(expected.terms[name].item(), abs=1e-4)
