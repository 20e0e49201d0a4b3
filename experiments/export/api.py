"""Exporting a saved model in float32 or int8, and validating the result before it is written."""

from pathlib import Path

import numpy as np
import torch

import tadet
from tadet import train

from ..console import log
from ..extras import require
from ..models import Mixture
from ..output_files import ONNX_MODEL, Output, check_outputs, write_output
from ..predict.inputs import StrPath
from ..pretrained import quantization
from ..run_storage import RunRecord
from . import int8_validation
from .onnx_export import ExportWrapper, serialize_float32_model, serialize_int8_model, wrap_model

VALIDATION_BATCH_SIZES = (1, 7)
PROBABILITY_TOLERANCE = 1e-4
MAX_WEIGHT_BYTES = 2**31 - 10**7  # The limit of a protobuf message, minus space for the graph.


def export(model_path: StrPath, path: StrPath) -> float:
    """Write a model as an ONNX file, if onnxruntime reproduces torch's outputs.

    Args:
        model_path: A model.pt or a run directory.
        path: The output file.

    Returns:
        The maximum absolute difference between onnxruntime's probabilities and torch's.

    Raises:
        ValueError: If that exceeds 1e-4, the model is randomized or larger than 2 GB, or `path`
            is an existing file other than an exported model.
    """
    path = Path(path)
    wrapper = _load_exportable_model(model_path, path)
    log.info("Exporting the model to ONNX")
    serialized_model = serialize_float32_model(wrapper)
    max_error = compute_max_error(serialized_model, wrapper)
    if not max_error <= PROBABILITY_TOLERANCE:  # NaN fails too.
        raise ValueError(
            f"The ONNX model's probabilities differ from torch's by {max_error:.1e}, above the "
            f"tolerance of {PROBABILITY_TOLERANCE:.0e}, so {path} was not written. "
            "Upgrade torch, onnxscript and onnxruntime."
        )
    write_output(path, serialized_model)
    return max_error


def export_int8(
    model_path: StrPath, path: Path, image_root: Path | None = None
) -> list[int8_validation.MetricChange]:
    """Write a run's model as an int8 ONNX file, unless a held-out metric changes significantly.

    Args:
        model_path: A run directory, or the model.pt in it.
        path: The output file.
        image_root: Directory or zip archive of the run's images, if they have moved.

    Returns:
        The change of each metric. `path` was written if none of them `is_significant`.
    """
    wrapper = _load_exportable_model(model_path, path)
    if not quantization.find_blocks(wrapper):
        raise ValueError(f"--int8 quantizes transformer blocks, but {model_path} has none.")
    if not quantization.is_graph_equivalent():
        raise ValueError("--int8 implements the released tadet.Block, which has been edited.")
    model_file = train.get_model_path(Path(model_path)).resolve()
    if model_file.name != "model.pt" or not model_file.with_name("results.json").exists():
        raise ValueError(
            f"--int8 is validated on a run's held-out images, but {model_path} is not a run "
            "directory or the model.pt in one."
        )
    run = RunRecord.open(model_file)
    held_out = int8_validation.load_held_out_data(run, wrapper.model, image_root)
    log.info("Exporting the model to ONNX")
    serialized_model = serialize_int8_model(wrapper)
    changes = int8_validation.evaluate_int8_model(wrapper, serialized_model, held_out)
    if not any(change.is_significant for change in changes):
        write_output(path, serialized_model)
    return changes


@torch.no_grad()
def compute_max_error(serialized_model: bytes, wrapper: ExportWrapper) -> float:
    """Return the maximum absolute difference between onnxruntime's outputs and torch's."""
    session = quantization.create_session(serialized_model)
    errors = []
    for batch_size in VALIDATION_BATCH_SIZES:
        x = wrapper.make_example_input(batch_size)
        onnx_outputs = np.stack(session.run(None, {wrapper.input_name: x.numpy()}))
        torch_outputs = np.stack(wrapper(x))
        errors.append(np.abs(onnx_outputs - torch_outputs).max())
    return float(np.max(errors))


def _load_exportable_model(model_path: StrPath, path: Path) -> ExportWrapper:
    """Load the model, with every check that can precede the slow export."""
    for package in ("onnxruntime", "onnx", "onnxscript"):
        require(package, "export")
    check_outputs(
        [Output("--to", path, ONNX_MODEL)], inputs=[train.get_model_path(Path(model_path))]
    )
    model = tadet.load(model_path)
    if isinstance(model, Mixture):
        raise ValueError(
            f"{model_path} is a randomized model, so its ONNX file cannot be validated against "
            "torch. Use `tadet predict`, or export another method's model."
        )
    byte_count = sum(tensor.nbytes for tensor in model.state_dict().values())
    if byte_count > MAX_WEIGHT_BYTES:
        raise ValueError(
            f"{model_path} has {byte_count / 1e9:.1f} GB of weights, but an ONNX file is limited "
            "to 2 GB."
        )
    return wrap_model(model)
