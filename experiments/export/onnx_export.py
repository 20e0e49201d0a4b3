"""Converting a model, with its preprocessing and metadata, to a serialized ONNX model."""

import json
import logging
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import tadet
from tadet import data

from ..extras import require
from ..predict.inference import get_class_names, has_risk
from ..pretrained import onnx_graph, quantization

PLACEHOLDER_DOMAIN = "tadet"  # The ONNX domain of the operator that `BlockPlaceholder` emits.


class ExportWrapper(nn.Module):
    """A model of features that outputs its probabilities, and its risk if it has one."""

    input_name = "features"

    def __init__(self, model: tadet.Model) -> None:
        super().__init__()
        self.model: Any = model
        self.output_names = ["probabilities", "risk"] if has_risk(model) else ["probabilities"]

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        """Return one tensor (B, classes) for each of `output_names`."""
        outputs = self.model(x)
        probabilities = tadet.probabilities(outputs.score)
        if has_risk(self.model):
            return probabilities, self.model.compute_risk(outputs)
        return (probabilities,)

    def make_example_input(self, batch_size: int) -> Tensor:
        """Return a reproducible random batch, on the scale of the training features."""
        generator = torch.Generator().manual_seed(batch_size)
        x = torch.randn(batch_size, self.model.width, generator=generator)
        if len(self.model.centres):
            x = self.model.centres + self.model.spreads * x
        return x if self.model.needs_float64 else x.float()

    def get_input_metadata(self) -> dict[str, str]:
        """Return the metadata that describes the input."""
        return {"columns": json.dumps(self.model.columns)}


class ImageExportWrapper(ExportWrapper):
    """A model of images that also crops and normalizes its input, uint8 (B, side, side, 3)."""

    input_name = "pixels"

    def __init__(self, model: tadet.Model) -> None:
        super().__init__(model)
        self.side = data.get_cache_image_size(model.image_size)

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        return super().forward(data.crop_batch(x, self.model.image_size))

    def make_example_input(self, batch_size: int) -> Tensor:
        """Return smooth random images. Unlike white noise, they give a model varied scores."""
        generator = torch.Generator().manual_seed(batch_size)
        colors = torch.rand(batch_size, 3, 4, 4, generator=generator)
        images = F.interpolate(255 * colors, self.side, mode="bilinear")
        return images.permute(0, 2, 3, 1).to(torch.uint8).contiguous()

    def get_input_metadata(self) -> dict[str, str]:
        preprocessing = (
            "Turn the image upright, cut out its largest central square, and scale that to "
            f"{self.side} x {self.side} RGB pixels with an antialiased bilinear filter. "
            "The crop and the normalisation are inside this file."
        )
        if self.model.pixel_range:
            black, white = self.model.pixel_range
            preprocessing += (
                " In an image of more than 8 bits, first make each value v into "
                f"256 * (v - {black}) / ({white} - {black}), rounded down and kept within 0 to 255."
            )
        return {
            "image_size": str(self.side),
            "crop_size": str(self.model.image_size),
            "pixel_range": json.dumps(self.model.pixel_range),
            "preprocessing": preprocessing,
        }


class BlockPlaceholder(nn.Module):
    """Replaces a block during tracing, and emits one operator with its index and arguments."""

    def __init__(self, index: int) -> None:
        super().__init__()
        self.index = index

    def forward(self, x: Tensor, class_only: bool = False) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        batch_size, token_count, width = x.shape
        attributes: dict[str, Any] = {
            "index": self.index,
            "token_count": token_count,
            "class_only": int(class_only),
        }
        shape = [batch_size, 1 if class_only else token_count, width]
        x = torch.onnx.ops.symbolic(
            f"{PLACEHOLDER_DOMAIN}::Block", [x], attributes, dtype=x.dtype, shape=shape, version=1
        )
        empty = tadet.make_empty_tensor()
        return x, empty, empty, empty


def wrap_model(model: tadet.Model) -> ExportWrapper:
    """Return `model` in the wrapper for its kind of input, in evaluation mode."""
    wrapper_class = ImageExportWrapper if model.image_size else ExportWrapper
    return wrapper_class(model).eval()


def serialize_float32_model(wrapper: ExportWrapper) -> bytes:
    """Return the ONNX model of `wrapper`."""
    return _serialize_with_metadata(_trace_model(wrapper), wrapper, "float32")


def serialize_int8_model(wrapper: ExportWrapper) -> bytes:
    """Return the ONNX model of `wrapper`, with the int8 graph of each transformer block."""
    helper = require("onnx", "export").helper
    blocks = quantization.find_blocks(wrapper)
    placeholders: dict[Any, nn.Module] = {
        block: BlockPlaceholder(index) for index, block in enumerate(blocks)
    }
    proto = _trace_model(quantization.replace_modules(wrapper, placeholders).eval())
    for node in proto.graph.node:
        if node.domain == PLACEHOLDER_DOMAIN:
            attributes = {attribute.name: attribute.i for attribute in node.attribute}
            body = onnx_graph.Int8GraphBuilder(node.name).build_block(
                blocks[attributes["index"]],
                attributes["token_count"],
                bool(attributes["class_only"]),
            )
            scan = helper.make_node("Scan", node.input, node.output, body=body, num_scan_inputs=1)
            node.CopyFrom(scan)
    (opset,) = [opset for opset in proto.opset_import if opset.domain == PLACEHOLDER_DOMAIN]
    proto.opset_import.remove(opset)
    return _serialize_with_metadata(proto, wrapper, "int8")


def _trace_model(wrapper: ExportWrapper) -> Any:
    """Return the ModelProto from torch's exporter."""
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # It warns if torchvision is missing.
    program = torch.onnx.export(
        wrapper,
        (wrapper.make_example_input(2),),  # A batch size of 1 would be exported as a constant.
        input_names=[wrapper.input_name],
        output_names=wrapper.output_names,
        dynamic_shapes=[{0: torch.export.Dim("batch", max=65_535)}],
        opset_version=onnx_graph.OPSET_VERSION,
        verbose=False,
    )
    assert program is not None
    proto = program.model_proto
    for node in proto.graph.node:
        node.ClearField("metadata_props")  # These are stack traces, with local paths.
    return proto


def _serialize_with_metadata(proto: Any, wrapper: ExportWrapper, precision: str) -> bytes:
    """Set the documented metadata of `proto`, and serialize it."""
    metadata = wrapper.get_input_metadata() | {
        "task": wrapper.model.task,
        "class_names": json.dumps(get_class_names(wrapper.model)),
        "tadet_version": tadet.__version__,
        "precision": precision,
    }
    require("onnx", "export").helper.set_model_props(proto, metadata)
    return proto.SerializeToString()
