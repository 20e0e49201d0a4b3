"""Running a model's transformer blocks in int8 with onnxruntime, and its other layers in torch."""

import copy
import functools
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import tadet

from ..extras import is_importable, require
from .onnx_graph import (
    GraphBuilder,
    Int8GraphBuilder,
    ResidualInt8GraphBuilder,
    serialize_batched_model,
)


def is_runtime_available() -> bool:
    """Return whether the packages that build and run the int8 graphs can be imported."""
    return is_importable("onnxruntime") and is_importable("onnx")


def create_session(serialized_model: bytes, thread_count: int = 1) -> Any:
    """Return an onnxruntime session on the CPU."""
    onnxruntime = require("onnxruntime", "pretrained")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count
    providers = ["CPUExecutionProvider"]
    return onnxruntime.InferenceSession(serialized_model, options, providers=providers)


def find_blocks(model: nn.Module) -> list[tadet.Block]:
    """Return the transformer blocks of `model`, excluding instances of subclasses."""
    return [module for module in model.modules() if type(module) is tadet.Block]


class Int8Block(nn.Module):
    """Replaces a `tadet.Block`, and returns empty Q, K and V. Threads divide the batch."""

    def __init__(self, block: tadet.Block, builder_class: type[GraphBuilder]) -> None:
        super().__init__()
        self.block = block
        self.builder_class = builder_class
        self.sessions: dict[bool, Any] = {}  # Created lazily, since some blocks never run.

    def forward(self, x: Tensor, class_only: bool = False) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        if class_only not in self.sessions:
            graph = self.builder_class("block").build_block(self.block, x.shape[1], class_only)
            self.sessions[class_only] = create_session(serialize_batched_model(graph))

        def run_chunk(chunk: Tensor) -> Any:
            return self.sessions[class_only].run(None, {"tokens": chunk.numpy()})[0]

        chunks = x.chunk(torch.get_num_threads())
        with ThreadPoolExecutor(len(chunks)) as executor:
            outputs = list(executor.map(run_chunk, chunks))
        empty = tadet.make_empty_tensor()
        return torch.from_numpy(np.concatenate(outputs)), empty, empty, empty


class PerExampleLayer(nn.Module):
    """Applies `layer` to each example separately.

    The last bit of a matrix product can depend on the batch size, and quantization amplifies that.
    """

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, batch: Tensor) -> Tensor:
        return torch.stack([self.layer(example) for example in batch])


def replace_modules[M: nn.Module](model: M, replacements: dict[Any, nn.Module]) -> M:
    """Return a deep copy of `model`, with each key of `replacements` replaced by its value."""
    memo = {id(module): replacement for module, replacement in replacements.items()}
    return copy.deepcopy(model, memo)


def quantize_model[M: nn.Module](model: M, residual_block_count: int = 0) -> M:
    """Return a copy of `model` with int8 blocks, the first few with residual quantization."""
    replacements: dict[Any, nn.Module] = {}
    for index, block in enumerate(find_blocks(model)):
        has_residual = index < residual_block_count
        builder_class = ResidualInt8GraphBuilder if has_residual else Int8GraphBuilder
        replacements[block] = Int8Block(block, builder_class)
    for module in model.modules():
        if isinstance(module, tadet.ViT):
            replacements[module.embedding] = PerExampleLayer(module.embedding)
    return replace_modules(model, replacements)


@functools.cache
@torch.no_grad()
def is_graph_equivalent() -> bool:
    """Return whether the ONNX graph matches `tadet.Block`, which a user may have edited."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        block = tadet.Block(width=16, heads=2, mlp=32, shared_kv=False, eps=1e-6).eval()
        x = torch.randn(2, 5, 16)
    graph = GraphBuilder("block").build_block(block, token_count=5, class_only=False)
    session = create_session(serialize_batched_model(graph))
    (output,) = session.run(None, {"tokens": x.numpy()})
    return np.allclose(output, block(x)[0].numpy(), rtol=0, atol=1e-5)
