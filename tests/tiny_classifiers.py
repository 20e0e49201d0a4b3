"""Tiny random checkpoints of transformers and timm, and each library's own way to run one.

It imports nothing from the project, so that a process can use it to check a saved checkpoint.
"""

import json
import sys

import torch
from PIL import Image

LIBRARIES = ("transformers", "timm")
TIMM_ARGUMENTS = dict(img_size=32, patch_size=8, embed_dim=24, depth=1, num_heads=2)


def save_transformers_classifier(directory, labels, **config):
    """Save a ResNet whose logits are named `labels`, or that has `labels` unnamed logits."""
    import transformers

    if isinstance(labels, int):
        config["num_labels"] = labels
    else:
        config["id2label"] = dict(enumerate(labels))
    sizes = dict(embedding_size=8, hidden_sizes=[24], depths=[1], layer_type="basic")
    network = transformers.ResNetForImageClassification(
        transformers.ResNetConfig(**sizes, **config)
    )
    network.save_pretrained(directory)
    processor = transformers.ConvNextImageProcessor(size={"shortest_edge": 32}, image_std=0.3)
    processor.save_pretrained(directory)
    return directory


def save_timm_classifier(directory, labels, **config):
    """Save a ViT, with the arguments of `save_transformers_classifier`."""
    import timm

    if not isinstance(labels, int):
        config["label_names"] = labels
    class_count = labels if isinstance(labels, int) else len(labels)
    network = timm.create_model("vit_tiny_patch16_224", num_classes=class_count, **TIMM_ARGUMENTS)
    data_config = dict(std=(0.2, 0.3, 0.4), crop_pct=0.8)
    timm.models.save_for_hf(
        network, directory, config, safe_serialization=True, data_config=data_config
    )
    return directory


def save_classifier(library, directory, labels, **config):
    """Save a classifier of either of `LIBRARIES`."""
    save = save_timm_classifier if library == "timm" else save_transformers_classifier
    return save(directory, labels, **config)


@torch.no_grad()
def compute_library_logits(library, directory, paths):
    """Return the logits for the images at `paths`, as the library's documentation computes them."""
    images = [Image.open(path).convert("RGB") for path in paths]
    if library == "timm":
        import timm

        network = timm.create_model(f"local-dir:{directory}", pretrained=True).eval()
        transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
        return network(torch.stack([transform(image) for image in images]))

    import transformers

    network = transformers.AutoModelForImageClassification.from_pretrained(directory)
    processor = transformers.AutoImageProcessor.from_pretrained(directory)
    return network(**processor(images, return_tensors="pt")).logits


if __name__ == "__main__":  # Reads a JSON list of argument lists, and prints each one's logits.
    results = [compute_library_logits(*arguments).tolist() for arguments in json.load(sys.stdin)]
    assert not {"tadet", "experiments"} & sys.modules.keys()
    json.dump(results, sys.stdout)
