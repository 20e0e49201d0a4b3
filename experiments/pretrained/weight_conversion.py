"""Conversion of Hugging Face DINOv2 and ViT checkpoints to the parameters of `tadet.ViT`."""

import json
import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

StateDict = dict[str, Tensor]

# For each model type, the source name of each submodule of `tadet.Block`.
ATTENTION_NAMES = {
    "query": "attention.attention.query",
    "key": "attention.attention.key",
    "value": "attention.attention.value",
    "merge": "attention.output.dense",
}
SUBMODULE_NAMES = {
    "dinov2": {
        "attention_norm": "norm1",
        **ATTENTION_NAMES,
        "mlp_norm": "norm2",
        "mlp.0": "mlp.fc1",
        "mlp.2": "mlp.fc2",
    },
    "vit": {
        "attention_norm": "layernorm_before",
        **ATTENTION_NAMES,
        "mlp_norm": "layernorm_after",
        "mlp.0": "intermediate.dense",
        "mlp.2": "output.dense",
    },
}
LAYER_SCALE_NAMES = {"merge": "layer_scale1", "mlp.2": "layer_scale2"}

# transformers 5 renames these parts of a state dict's keys when it saves a checkpoint.
KEY_RENAMES = {
    "q_proj": "attention.query",
    "k_proj": "attention.key",
    "v_proj": "attention.value",
    "o_proj": "output.dense",
}
VIT_KEY_RENAMES = KEY_RENAMES | {
    "layers": "encoder.layer",
    "mlp.fc1": "intermediate.dense",
    "mlp.fc2": "output.dense",
}

# The defaults of transformers for keys that config.json or preprocessor_config.json omits.
BASE_CONFIG = dict(hidden_size=768, num_hidden_layers=12, num_attention_heads=12, hidden_act="gelu")
CONFIG_DEFAULTS: dict[str, dict[str, Any]] = {
    "dinov2": dict(BASE_CONFIG, patch_size=14, layer_norm_eps=1e-6),
    "vit": dict(BASE_CONFIG, patch_size=16, layer_norm_eps=1e-12),
}
BIT_PROCESSOR_DEFAULTS: dict[str, Any] = dict(
    image_mean=[0.48145466, 0.4578275, 0.40821073], image_std=[0.26862954, 0.26130258, 0.27577711]
)
VIT_PROCESSOR_DEFAULTS: dict[str, Any] = dict(image_mean=0.5, image_std=0.5)


def read_config(directory: Path, image_size: int) -> dict[str, Any]:
    """Return config.json in `directory`, with defaults for the keys that it omits.

    Raises:
        ValueError: If `tadet.ViT` cannot represent the model at `image_size`.
    """
    path = directory / "config.json"
    config = _read_json_object(path)
    model_type = config.get("model_type", "")
    if model_type not in CONFIG_DEFAULTS:
        raise ValueError(
            f"--model must be a DINOv2 or a ViT, but {path} has model_type={model_type!r}. "
            "`tadet debias --features` takes the embeddings of any model."
        )
    config = CONFIG_DEFAULTS[model_type] | config
    head_count = config["num_attention_heads"]
    head_size = config.get("head_dim", config["hidden_size"] // head_count)
    patch_sizes = np.unique(config["patch_size"]).tolist()
    requirements = {  # For each key, whether its value is supported, and what is required.
        "use_swiglu_ffn": (not config.get("use_swiglu_ffn"), "a GELU MLP"),
        "hidden_act": (config["hidden_act"] == "gelu", "a GELU MLP"),
        "patch_size": (len(patch_sizes) == 1, "square patches"),
        "num_channels": (config.get("num_channels", 3) == 3, "RGB input"),
        "image_size": (len(np.unique(config.get("image_size", 0))) <= 1, "square input"),
        "head_dim": (
            head_size * head_count == config["hidden_size"],
            "heads that sum to its width",
        ),
    }
    for key, (is_supported, requirement) in requirements.items():
        if not is_supported:
            value = config.get(key)
            raise ValueError(f"--model must have {requirement}, but {path} has {key}={value!r}.")
    (patch_size,) = patch_sizes
    if image_size % patch_size:
        raise ValueError(f"--image-size {image_size} must be a multiple of {patch_size=}.")
    return config | {"patch_size": patch_size}


def convert_checkpoint(
    directory: Path, tensors: StateDict, image_size: int
) -> tuple[dict[str, Any], StateDict]:
    """Convert the `tensors` of the checkpoint in `directory`, for images of `image_size`.

    Returns:
        The arguments of `tadet.ViT`, and its state dict without the head.

    Raises:
        ValueError: If the architecture is unsupported, or a tensor is missing.
    """
    config = read_config(directory, image_size)
    model_type = config["model_type"]
    source = {_normalize_key(key, model_type): tensor.float() for key, tensor in tensors.items()}
    mean, std = _read_normalization(directory, model_type)
    try:
        state_dict = _convert_embeddings(source, mean, std, image_size // config["patch_size"])
        state_dict["norm.weight"] = source["layernorm.weight"]
        state_dict["norm.bias"] = source["layernorm.bias"]
        for index in range(config["num_hidden_layers"]):
            state_dict |= _convert_block(source, index, model_type)
    except KeyError as error:
        raise ValueError(f"The checkpoint in {directory} has no tensor {error}.") from None
    model_config = {
        "image_size": image_size,
        "patch": config["patch_size"],
        "width": config["hidden_size"],
        "layers": config["num_hidden_layers"],
        "heads": config["num_attention_heads"],
        "mlp": len(state_dict["blocks.0.mlp.0.bias"]),
        "shared_kv": False,
        "eps": config["layer_norm_eps"],
    }
    return model_config, state_dict


def _read_json_object(path: Path) -> dict[str, Any]:
    """Read a JSON object, and drop its null values."""
    try:
        content = json.loads(path.read_bytes())
        return {key: value for key, value in content.items() if value is not None}
    except ValueError, AttributeError:
        raise ValueError(f"{path} must contain a JSON object.") from None


def _read_normalization(directory: Path, model_type: str) -> tuple[Tensor, Tensor]:
    """Return the mean and std (3, 1, 1) of the source model's input, (pixel/255 − mean)/std."""
    config = _read_json_object(directory / "preprocessor_config.json")
    processor = config.get("image_processor_type", "Bit" if model_type == "dinov2" else "ViT")
    defaults = BIT_PROCESSOR_DEFAULTS if processor.startswith("Bit") else VIT_PROCESSOR_DEFAULTS
    config = defaults | config
    if not config.get("do_normalize", True):
        config |= dict(image_mean=0.0, image_std=1.0)
    factor = config.get("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 1
    max_value = round(255 * factor, 9)
    mean = torch.tensor(config["image_mean"]).view(-1, 1, 1).expand(3, 1, 1)
    std = torch.tensor(config["image_std"]).view(-1, 1, 1).expand(3, 1, 1)
    return mean / max_value, std / max_value


def _normalize_key(key: str, model_type: str) -> str:
    """Return a state dict's `key` as a saved checkpoint of the base model spells it."""
    key = key.removeprefix(f"{model_type}.")
    renames = VIT_KEY_RENAMES if model_type == "vit" else KEY_RENAMES
    for runtime_name, saved_name in renames.items():
        key = key.replace(f"{runtime_name}.", f"{saved_name}.")
    return key


def _convert_embeddings(source: StateDict, mean: Tensor, std: Tensor, grid_size: int) -> StateDict:
    """Fold the normalization into the patch projection, and resize the position embeddings."""
    kernel = source["embeddings.patch_embeddings.projection.weight"]  # (width, 3, patch, patch)
    bias = source["embeddings.patch_embeddings.projection.bias"]
    positions = source["embeddings.position_embeddings"]  # (1, 1 + N, width), class token first
    source_size = math.isqrt(positions.shape[1] - 1)
    grid = positions[:, 1:].mT.unflatten(2, (source_size, source_size))
    grid = F.interpolate(grid, (grid_size, grid_size), mode="bicubic")
    patch_positions = grid.flatten(2).mT  # (1, grid_size², width)
    # For `tadet.ViT`'s input x in [-1, 1], the source's input is (x/2 + 1/2 − mean)/std.
    return {
        "embedding.weight": (kernel / (2 * std)).flatten(1),
        "embedding.bias": bias + (kernel * (0.5 - mean) / std).sum(dim=(1, 2, 3)),
        "class_token": source["embeddings.cls_token"],
        "position": torch.cat([patch_positions, positions[:, :1]], dim=1),
    }


def _convert_block(source: StateDict, index: int, model_type: str) -> StateDict:
    """Convert one block, and fold DINOv2's LayerScale into the linear layer before it."""
    state_dict: StateDict = {}
    prefix = f"encoder.layer.{index}"
    for name, source_name in SUBMODULE_NAMES[model_type].items():
        weight = source[f"{prefix}.{source_name}.weight"]
        bias_key = f"{prefix}.{source_name}.bias"
        if name in ("query", "key", "value"):  # These have no bias if qkv_bias is false.
            bias = source.get(bias_key, torch.zeros(len(weight)))
        else:
            bias = source[bias_key]
        if model_type == "dinov2" and name in LAYER_SCALE_NAMES:
            scale = source[f"{prefix}.{LAYER_SCALE_NAMES[name]}.lambda1"]
            weight = scale[:, None] * weight
            bias = scale * bias
        state_dict[f"blocks.{index}.{name}.weight"] = weight
        state_dict[f"blocks.{index}.{name}.bias"] = bias
    return state_dict
