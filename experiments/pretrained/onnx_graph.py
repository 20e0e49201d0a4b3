"""`tadet.Block` as a graph of standard ONNX operators, in float32 or with dynamic quantization.

Building the graphs directly takes a fraction of a second, and torch's exporter takes many seconds.
A graph takes one image, so its quantization scales do not depend on the rest of the batch.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..extras import require

OPSET_VERSION = 18
IR_VERSION = 8  # That of the opset. onnxruntime often does not support the newest.


def quantize_weight(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Quantize `weight` (outputs, inputs) symmetrically, with one scale for each output channel.

    A CPU without VNNI sums two adjacent products in 16 bits, and saturates. So each weight, and
    the sum of each adjacent pair, is at most 128 in magnitude, which times 255 does not overflow.

    Returns:
        The int8 weight, and the scales (outputs,).
    """
    padded = F.pad(weight, (0, weight.shape[1] % 2))
    pair_sums = padded[:, 0::2] + padded[:, 1::2]
    max_magnitude = torch.maximum(weight.abs().amax(dim=1), pair_sums.abs().amax(dim=1))
    scale = max_magnitude.clamp(min=1e-30) / 127
    return (weight / scale[:, None]).round().to(torch.int8), scale


class GraphBuilder:
    """Builds one float32 graph. A string is the name of a value in the graph."""

    def __init__(self, name: str) -> None:
        self.onnx = require("onnx", "pretrained")
        self.name = name
        self.nodes: list[Any] = []
        self.initializers: list[Any] = []

    def add_constant(self, value: Any) -> str:
        """Add `value` as an initializer."""
        array = torch.as_tensor(value).detach().numpy()
        name = f"{self.name}.constant{len(self.initializers)}"
        self.initializers.append(self.onnx.numpy_helper.from_array(array, name))
        return name

    def add_node(
        self, operator: str, *inputs: Any, output_count: int = 1, **attributes: Any
    ) -> Any:
        """Add a node, and return its output or list of outputs. A non-string input is constant."""
        names = [value if isinstance(value, str) else self.add_constant(value) for value in inputs]
        outputs = [f"{self.name}.node{len(self.nodes)}.{index}" for index in range(output_count)]
        self.nodes.append(self.onnx.helper.make_node(operator, names, outputs, **attributes))
        return outputs[0] if output_count == 1 else outputs

    def add_matmul(self, x: str, weight: Tensor) -> str:
        """Add the product of `x` and the transpose of `weight`."""
        return self.add_node("MatMul", x, weight.T)

    def add_linear(self, x: str, *layers: Any) -> str:
        """Add the linear `layers` as one layer, with their outputs concatenated."""
        weight = torch.cat([layer.weight for layer in layers])
        bias = torch.cat([layer.bias for layer in layers])
        return self.add_node("Add", self.add_matmul(x, weight), bias)

    def add_layer_norm(self, x: str, norm: nn.LayerNorm) -> str:
        """Add the layer `norm`."""
        return self.add_node("LayerNormalization", x, norm.weight, norm.bias, epsilon=norm.eps)

    def add_gelu(self, x: str) -> str:
        """Add the exact GELU, x·(1 + erf(x/√2))/2."""
        erf = self.add_node("Erf", self.add_node("Div", x, math.sqrt(2)))
        product = self.add_node("Mul", x, self.add_node("Add", erf, 1.0))
        return self.add_node("Mul", product, 0.5)

    def add_attention(self, q: str, k: str, v: str, head_size: int) -> str:
        """Add Eq. 1, for values of shape (M, tokens, D)."""
        scores = self.add_node("MatMul", q, self.add_node("Transpose", k, perm=[0, 2, 1]))
        scores = self.add_node("Mul", scores, head_size**-0.5)
        return self.add_node("MatMul", self.add_node("Softmax", scores, axis=-1), v)

    def build_graph(self, input_name: str, input_shape: list[Any], output_name: str) -> Any:
        """Return the GraphProto of the nodes that were added."""
        helper = self.onnx.helper
        float_type = self.onnx.TensorProto.FLOAT
        inputs = [helper.make_tensor_value_info(input_name, float_type, input_shape)]
        outputs = [helper.make_tensor_value_info(output_name, float_type, None)]
        return helper.make_graph(self.nodes, self.name, inputs, outputs, self.initializers)

    def build_block(self, block: Any, token_count: int, class_only: bool) -> Any:
        """Return the GraphProto of `tadet.Block.forward` for the tokens of one image."""
        input_name = f"{self.name}.tokens"
        x = input_name
        width = block.merge.in_features
        head_size = width // block.heads
        projections = [block.query, block.key, block.value or block.key]
        qkv = self.add_linear(self.add_layer_norm(x, block.attention_norm), *projections)
        qkv = self.add_node("Reshape", qkv, [-1, 3 * block.heads, head_size])
        qkv = self.add_node("Transpose", qkv, perm=[1, 0, 2])  # (3·M, N + 1, D)
        q, k, v = self.add_node("Split", qkv, output_count=3, num_outputs=3)
        if class_only:
            q = self.add_node("Gather", q, [-1], axis=1)
            x = self.add_node("Gather", x, [-1], axis=0)
        context = self.add_attention(q, k, v, head_size)
        context = self.add_node("Transpose", context, perm=[1, 0, 2])
        context = self.add_node("Reshape", context, [-1, width])
        x = self.add_node("Add", x, self.add_linear(context, block.merge))
        hidden = self.add_linear(self.add_layer_norm(x, block.mlp_norm), block.mlp[0])
        x = self.add_node("Add", x, self.add_linear(self.add_gelu(hidden), block.mlp[2]))
        return self.build_graph(input_name, [token_count, width], x)


class Int8GraphBuilder(GraphBuilder):
    """Multiplies in int8. onnxruntime fuses each product and its bias into one kernel."""

    def add_matmul(self, x: str, weight: Tensor) -> str:
        int8_weight, weight_scale = quantize_weight(weight)
        quantized, scale, zero_point = self.add_node("DynamicQuantizeLinear", x, output_count=3)
        product = self.add_node("MatMulInteger", quantized, int8_weight.T, zero_point)
        product = self.add_node("Cast", product, to=self.onnx.TensorProto.FLOAT)
        return self.add_node("Mul", product, self.add_node("Mul", scale, weight_scale))


class ResidualInt8GraphBuilder(Int8GraphBuilder):
    """Also multiplies the input's quantization residual, which gives the input about 16 bits."""

    def add_matmul(self, x: str, weight: Tensor) -> str:
        quantized = self.add_node("DynamicQuantizeLinear", x, output_count=3)
        residual = self.add_node("Sub", x, self.add_node("DequantizeLinear", *quantized))
        product = super().add_matmul(x, weight)
        return self.add_node("Add", product, super().add_matmul(residual, weight))


def serialize_batched_model(block_graph: Any) -> bytes:
    """Return an ONNX model that runs `block_graph` on each image of its input, `tokens`."""
    builder = GraphBuilder("batch")
    output_name = builder.add_node("Scan", "tokens", body=block_graph, num_scan_inputs=1)
    image_shape = [dim.dim_value for dim in block_graph.input[0].type.tensor_type.shape.dim]
    graph = builder.build_graph("tokens", ["batch", *image_shape], output_name)
    opset = builder.onnx.helper.make_opsetid("", OPSET_VERSION)
    model = builder.onnx.helper.make_model(graph, opset_imports=[opset], ir_version=IR_VERSION)
    return model.SerializeToString()
