"""Tiny stand-ins for the published models that the pages name, so that none is downloaded."""

from pathlib import Path

import pytest
import torch

CLASS_NAMES = ["nv", "mel"]
# 28 divides every documented --image-size.
VIT_CONFIG = dict(
    hidden_size=16, num_hidden_layers=2, num_attention_heads=2, intermediate_size=16, patch_size=28
)
TIMM_VIT_ARGUMENTS = dict(embed_dim=12, depth=2, num_heads=2)
TIMM_RESNET_ARGUMENTS = dict(layers=(1, 1, 1, 1), channels=(8, 8, 8, 8))


def write_transformers_model(directory, class_name, input_size, **config):
    """Save a model of the transformers class `class_name`, with its image processor."""
    transformers = pytest.importorskip("transformers")
    model_class = getattr(transformers, class_name)
    model_class(model_class.config_class(**config)).save_pretrained(directory)
    processor = transformers.ViTImageProcessor(size={"height": input_size, "width": input_size})
    processor.save_pretrained(directory)


def write_dinov2(directory):
    write_transformers_model(directory, "Dinov2Model", 112, **VIT_CONFIG, image_size=112)


def write_vit_backbone(directory):
    config = dict(VIT_CONFIG, patch_size=8)
    write_transformers_model(directory, "ViTModel", 32, **config, image_size=32)


def write_vit_classifier(directory):
    config = dict(VIT_CONFIG, patch_size=8, id2label=dict(enumerate(CLASS_NAMES)))
    write_transformers_model(directory, "ViTForImageClassification", 32, **config, image_size=32)


def write_resnet_classifier(directory):
    config = dict(embedding_size=4, hidden_sizes=[6], depths=[1])
    write_transformers_model(directory, "ResNetForImageClassification", 32, **config)


def write_timm_classifier(directory):
    timm = pytest.importorskip("timm")
    from timm.models._hub import save_for_hf

    model = timm.create_model("resnet18", num_classes=len(CLASS_NAMES), **TIMM_RESNET_ARGUMENTS)
    save_for_hf(
        model,
        directory,
        model_config={"label_names": CLASS_NAMES},
        data_config={"input_size": (3, 32, 32)},
        safe_serialization=True,
    )


# A local directory takes precedence over the Hub's model of the same name.
MODEL_WRITERS = {
    "facebook/dinov2-small": write_dinov2,
    "google/vit-base-patch16-224": write_vit_classifier,
    "google/vit-base-patch16-224-in21k": write_vit_backbone,
    "microsoft/resnet-18": write_resnet_classifier,
    "timm/resnet18.a1_in1k": write_timm_classifier,
    "my-classifier": write_vit_classifier,
    "my-timm-classifier": write_timm_classifier,
}
DEFAULT_MODEL = "facebook/dinov2-small"


def patch_timm(monkeypatch):
    """Make `timm.create_model` build a small random model in place of a pretrained one."""
    timm = pytest.importorskip("timm")
    create_model = timm.create_model

    def create_small_model(name, pretrained=False, **options):
        if not pretrained or ":" in name:  # A name with a colon is a checkpoint.
            return create_model(name, pretrained=pretrained, **options)
        if name.startswith("vit"):
            options |= TIMM_VIT_ARGUMENTS | {"img_size": 32}
        elif name.startswith("resnet"):
            options |= TIMM_RESNET_ARGUMENTS
        return create_model(name, **options)

    monkeypatch.setattr(timm, "create_model", create_small_model)


def provide_models(code, monkeypatch):
    """Provide the default backbone and each model that `code` names, and forbid downloads."""
    constants = pytest.importorskip("huggingface_hub.constants")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(Path("empty-hub-cache").resolve()))
    for name, write_model in MODEL_WRITERS.items():
        if name == DEFAULT_MODEL or name in code:
            torch.manual_seed(0)
            write_model(Path(name))
    if "timm.create_model" in code:
        patch_timm(monkeypatch)
