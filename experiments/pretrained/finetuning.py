"""Fine-tuning a pretrained DINOv2 or ViT, as the network of a run.

The output of the frozen layers is cached, and shared by every method, seed, task and protected
attribute. The saved model.pt is a complete `tadet.ViT` that takes images.
"""

import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import tadet
from tadet import data, train

from ..methods.base import get_required_outputs
from ..run_storage import Record
from ..runs.networks import Network
from ..tables.dataset import Dataset
from .activation_cache import ActivationSplit, cache_activations
from .checkpoints import Checkpoint, load_checkpoint

SCHEDULE = dict(
    epochs=2, finetune_epochs=3, batch_size=128, lr=3e-3, finetune_lr=3e-3, weight_decay=2.0
)
LEARN_MODES = ("head", "block", "all")  # The values of --learn other than a number of blocks.
# The default learning rate of the pretrained layers, relative to the head's.
BACKBONE_LR_MULTIPLIER = 0.01
LAST_BLOCKS_LR_MULTIPLIER = 0.03  # With --learn N.


class BackbonePrefix(nn.Module):
    """Maps images to the output tokens of a ViT's first `layer_count` blocks."""

    def __init__(self, vit: tadet.ViT, layer_count: int) -> None:
        super().__init__()
        self.vit = vit
        self.layer_count = layer_count

    def forward(self, images: Tensor) -> Tensor:
        x = self.vit.embed(images)
        for block in self.vit.blocks[: self.layer_count]:
            x, _, _, _ = block(x)
        return x


class BackboneSuffix(nn.Module):
    """Maps the input tokens of a ViT's last block to the input features of its head."""

    def __init__(self, vit: tadet.ViT) -> None:
        super().__init__()
        self.vit = vit

    def forward(self, tokens: Tensor) -> Tensor:
        return self.vit.forward_from_layer(tokens, self.vit.layers - 1).features


class LastBlocks(tadet.ViT):
    """A ViT whose input is the cached output of its first `frozen_layer_count` blocks."""

    frozen_layer_count: int

    def forward(self, tokens: Tensor, layer: int | None = None) -> tadet.Outputs:
        return self.forward_from_layer(tokens, self.frozen_layer_count, layer)


class LastBlock(tadet.ViT):
    """A ViT that runs its last block and head on cached tokens, without computing K and V.

    With one query for each image, q·(W_k x) = (W_kᵀq)·x and Σ p·(W_v x) = W_v Σ p·x, so no patch
    is projected. The key's bias is the same for every token, and cancels in the softmax.
    """

    # Q is empty unless it is required, so a loss that uses it undeclared fails instead of being 0.
    required_outputs = {"q"}

    def forward(self, tokens: Tensor, layer: int | None = None) -> tadet.Outputs:
        block: Any = self.blocks[-1]
        normalized = block.attention_norm(tokens)
        w_k = block.key.weight.unflatten(0, (block.heads, -1))  # (M, D, width)
        w_v = block.value.weight.unflatten(0, (block.heads, -1))
        query_input = normalized if "q" in self.required_outputs else normalized[:, -1:]
        q = block.split_heads(block.query(query_input))
        class_query = q[:, :, -1] * q.shape[-1] ** -0.5  # (B, M, D)
        scores = torch.einsum("bhd,hdw->bhw", class_query, w_k) @ normalized.mT  # (B, M, N + 1)
        pooled = scores.softmax(dim=-1) @ normalized  # (B, M, width)
        context = torch.einsum("bhw,hdw->bhd", pooled, w_v).flatten(1)  # (B, width)
        x = tokens[:, -1] + block.merge(context + block.value.bias)
        x = x + block.mlp(block.mlp_norm(x))
        features = self.pool_tokens(x[:, None], tokens)
        if self.required_outputs.isdisjoint({"q", "class query"}):
            q = tadet.make_empty_tensor()
        return self.build_outputs(self.head(features), features, q=q)


class Head(tadet.ViT):
    """A ViT that runs only its head, on cached features."""

    def forward(self, features: Tensor, layer: int | None = None) -> tadet.Outputs:
        return self.build_outputs(self.head(features), features)


class Pretrained(Network):
    """The network of `--pretrained`: a Hugging Face checkpoint with a new head."""

    flag = "pretrained"
    defaults = dict(
        model="facebook/dinov2-small",
        image_size=112,
        learn="block",
        head="probe",
        backbone_speed=0.0,
    )
    rules = {
        "model": dict(help="pretrained model: a directory, or a Hugging Face NAME[@REVISION]"),
        "image_size": dict(
            help="input size in pixels, a multiple of the pretrained model's patch size",
            positive=True,
        ),
        "learn": dict(
            help="layers to train: head; block (the head and last block); N last blocks; or all"
        ),
        "head": dict(
            help="classifier head: probe is linear, on the class token and the mean patch; "
            "paper takes only the class token",
            choices=("probe", "paper"),
        ),
        "backbone_speed": dict(
            help="learning rate of the pretrained layers relative to the head's; 0 selects "
            f"{LAST_BLOCKS_LR_MULTIPLIER} with --learn N, and otherwise {BACKBONE_LR_MULTIPLIER}"
        ),
    }
    presets = dict.fromkeys(train.PRESETS, train.SHORT_SCHEDULE | SCHEDULE)
    # --lr already suits untrained layers. At ten times that rate, LAFTR's adversary saturates.
    method_lr_multiplier = 1 / tadet.Method.speed

    @property
    def learn(self) -> str:
        """The value of --learn."""
        return str(self.settings["learn"])

    @property
    def last_block_count(self) -> int:
        """The number of blocks after the cached tokens."""
        return int(self.learn) if self.learn.isdecimal() else 1

    @property
    def backbone_lr_multiplier(self) -> float:
        """The learning rate of the pretrained layers, relative to the head's."""
        default = LAST_BLOCKS_LR_MULTIPLIER if self.learn.isdecimal() else BACKBONE_LR_MULTIPLIER
        return self.settings["backbone_speed"] or default

    @property
    def checkpoint(self) -> Checkpoint:
        """The checkpoint of --model, which is loaded once in a process."""
        return load_checkpoint(self.settings["model"], self.settings["image_size"])

    @property
    def required_outputs(self) -> set[str]:
        """The model outputs that the run's method uses."""
        return get_required_outputs(self.config.recipe, self.config.get_method_settings())

    def validate(self) -> None:
        config = self.config
        is_block_count = self.learn.isdecimal() and self.last_block_count > 0
        if self.learn not in LEARN_MODES and not is_block_count:
            expected = "head, block, all, or a positive number of blocks"
            raise ValueError(f"--learn must be {expected}, but is {self.learn!r}.")
        if config.arch != "vit":
            raise ValueError(f"--arch {config.arch} cannot be combined with --pretrained.")
        if config.init:
            raise ValueError(f"--init {config.init} cannot be combined with --pretrained.")
        if config.crop == "random" and self._select_model_class() is not tadet.ViT:
            raise ValueError(
                f"--crop random needs --learn all. With --learn {self.learn}, the frozen layers "
                "run once for each image."
            )
        if config.batch_size < 2:
            raise ValueError(
                f"--batch-size {config.batch_size} must be at least 2, since the head of a "
                "pretrained model normalizes each batch."
            )
        if self.learn == "head" and config.capabilities.changes_features:
            raise ValueError(
                f"--method {config.method} changes the features, which --learn head freezes. "
                "Pass --learn block, a number of blocks, or all."
            )

    def get_identity(self) -> Any:
        return {
            "checkpoint": self.checkpoint.digest,
            "image_size": self.settings["image_size"],
            "head": self.settings["head"],
            "learn": self.learn,
            "backbone_speed": self.backbone_lr_multiplier,
        }

    def build_model(self) -> tadet.ViT:
        frozen_layer_count = self._count_frozen_layers()
        model = self._select_model_class()(
            **self.checkpoint.model_config,
            **self.config.get_head_options(),
            probe=self.settings["head"] == "probe",
        )
        model.load_state_dict(model.state_dict() | self.checkpoint.state_dict)
        model.requires_grad_(self.learn == "all")
        model.head.requires_grad_(True)
        if self.learn != "head":
            model.blocks[frozen_layer_count:].requires_grad_(True)
        if self.learn == "block":
            # With this norm frozen, backpropagation stops at the Q, K and V projections.
            model.blocks[-1].get_submodule("attention_norm").requires_grad_(False)
            model.blocks[-1].get_parameter("key.bias").requires_grad_(False)  # It has no effect.
        if isinstance(model, LastBlocks):
            model.frozen_layer_count = frozen_layer_count
        if isinstance(model, LastBlock):
            model.required_outputs = self.required_outputs
        return model

    def load_model(self, directory: Path) -> tadet.Model:
        model = self.build_model()
        model.load_state_dict(tadet.load(directory).state_dict())
        return model

    def prepare_dataset(self, dataset: Dataset) -> Dataset:
        if self._select_model_class() is tadet.ViT or isinstance(dataset.train, ActivationSplit):
            return dataset
        model = self.build_model()
        layer_count = self._count_frozen_layers()
        key = data.hash_json(self.checkpoint.digest, layer_count, dataset.content)
        directory = data.get_cache_directory(self.config.cache)
        dataset = cache_activations(BackbonePrefix(model, layer_count), dataset, key, directory)
        if isinstance(model, Head):
            key = data.hash_json(key, "features", model.probe)
            dataset = cache_activations(BackboneSuffix(model), dataset, key, directory)
        return dataset.to(dataset.train.y.device)

    def get_result_fields(self, dataset: Dataset) -> Record:
        precision = dataset.train.precision if isinstance(dataset.train, ActivationSplit) else None
        return {"model_revision": self.checkpoint.revision, "frozen_precision": precision}

    def get_parameter_groups(self, model: tadet.Model) -> list[Record]:
        vit = next(module for module in model.modules() if isinstance(module, tadet.ViT))
        head_weights = [p for p in vit.head.parameters() if p.ndim == 2]
        head_biases = [p for p in vit.head.parameters() if p.ndim == 1]
        backbone = [p for name, p in vit.named_parameters() if not name.startswith("head.")]
        vit_parameters = set(vit.parameters())
        wrapper_parameters = [p for p in model.parameters() if p not in vit_parameters]
        return [
            {"params": head_weights, "weight_decay": self.config.weight_decay},
            {"params": head_biases + wrapper_parameters},
            {"params": backbone, "speed": self.backbone_lr_multiplier},
        ]

    def _select_model_class(self) -> type[tadet.ViT]:
        """Return the fastest model class that provides the outputs that the method uses."""
        if self.learn == "all" or self.config.capabilities.reads_pixels:
            return tadet.ViT
        if self.learn == "head" and self.required_outputs <= {"logits", "features"}:
            return Head
        if self.learn == "block" and self.required_outputs.isdisjoint({"k", "v"}):
            return LastBlock
        return LastBlocks

    def _count_frozen_layers(self) -> int:
        """Count the blocks before the cached tokens, and check --learn and --layer against it."""
        layer_count = self.checkpoint.model_config["layers"]
        frozen_count = layer_count - self.last_block_count
        if frozen_count < 0:
            raise ValueError(f"--learn {self.learn} exceeds the {layer_count} blocks of --model.")
        layer = self.config.get_method_settings().get("layer") or math.inf
        if self.learn != "all" and layer <= frozen_count:
            raise ValueError(
                f"--layer {layer} is frozen with --learn {self.learn}. "
                f"It must be at least {frozen_count + 1}."
            )
        return frozen_count
