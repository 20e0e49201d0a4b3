"""One training epoch of a ViT in this project, and of a ViT of the same size in a peer library."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

import data
import tadet
import train

from .measuring import Job

PEER_LIBRARIES = ("timm", "transformers")


def make_stage(preset: str, **overrides: Any) -> train.Stage:
    """Return the schedule of `preset`, for one epoch."""
    values: dict[str, Any] = train.PRESETS[preset] | dict(epochs=1, seed=0, compile="off")
    values |= overrides
    return train.Stage(*(values[name] for name in train.Stage._fields))


def make_random_split(image_count: int, image_size: int, device: torch.device) -> data.Split:
    """Return random images in four equal cells, on `device` as in a run."""
    side = data.get_cache_image_size(image_size)
    pixels = np.random.default_rng(0).integers(256, size=(image_count, side, side, 3), dtype="u1")
    rows = torch.arange(image_count)
    cells = rows.to(device) % 4
    images = data.move_images(pixels, device)
    return data.Split([""] * image_count, cells // 2, cells % 2, images, rows, image_size)


def make_epoch(preset: str, method_name: str, split: data.Split, stage: train.Stage) -> Job:
    """Return one epoch of `train.fit`, without its validation and checkpoint."""
    device = split.y.device
    model = tadet.ViT(**train.MODEL_CONFIGS["vit"][preset]).to(device)
    method = tadet.METHODS[method_name](model, split.y, split.a).to(device)
    state = train.build_training_state(model, method, stage)
    is_compiled = stage.compile == "on"
    loss_function = torch.compile(train.compute_loss) if is_compiled else train.compute_loss

    def run_epoch() -> None:
        batches = train.iterate_batches(method, split, stage, epoch=0)
        train.train_epoch(state, batches, train.select_dtype(device), loss_function)

    return run_epoch


def build_peer_vit(library: str, config: dict[str, int], device: torch.device) -> nn.Module:
    """Build the ViT of `library` with one logit, at the size in the `tadet.ViT` `config`."""
    if library == "timm":
        from timm.models.vision_transformer import VisionTransformer

        return VisionTransformer(
            img_size=config["image_size"],
            patch_size=config["patch"],
            embed_dim=config["width"],
            depth=config["layers"],
            num_heads=config["heads"],
            mlp_ratio=config["mlp"] / config["width"],
            num_classes=1,
        ).to(device)
    import transformers

    peer_config = transformers.ViTConfig(
        image_size=config["image_size"],
        patch_size=config["patch"],
        hidden_size=config["width"],
        num_hidden_layers=config["layers"],
        num_attention_heads=config["heads"],
        intermediate_size=config["mlp"],
        num_labels=1,
        # On a CPU either kernel can be the faster one, and timm covers the fused one.
        attn_implementation="sdpa" if device.type == "cuda" else "eager",
    )
    return transformers.ViTForImageClassification(peer_config).to(device)


def compute_peer_logits(model: nn.Module, x: Tensor, dtype: torch.dtype) -> Tensor:
    """Run a timm or transformers `model` under autocast to `dtype`, and return float32 logits."""
    with torch.autocast(x.device.type, dtype, enabled=dtype != torch.float32):
        outputs = model(x)
    return getattr(outputs, "logits", outputs).float()


def make_peer_epoch(model: nn.Module, split: data.Split, stage: train.Stage) -> Job:
    """Return one epoch of a peer's `model` on our batches, which are faster than a DataLoader's."""
    optimizer = torch.optim.AdamW(model.parameters(), stage.lr, fused=True)
    dtype = train.select_dtype(split.y.device)
    if stage.compile == "on":
        model.compile()

    def run_epoch() -> None:
        generator = torch.Generator().manual_seed(stage.seed)
        order = torch.randperm(len(split), generator=generator)
        order = order[: len(order) - len(order) % stage.batch_size]  # As `train.fit` does.
        for x, y, _ in split.batches(stage.batch_size, order, generator, stage.crop == "random"):
            logits = compute_peer_logits(model, x, dtype)
            F.binary_cross_entropy_with_logits(logits[:, 0], y.float()).backward()
            optimizer.step()
            optimizer.zero_grad()

    return run_epoch
