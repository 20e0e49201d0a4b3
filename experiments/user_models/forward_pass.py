"""Calls a user's module on a batch of inputs, and reads the logits from its output."""

import inspect
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import tadet


def check_module(argument: str, model: Any) -> None:
    """Raise ValueError unless `model`, which is the parameter `argument`, is a module."""
    if not isinstance(model, nn.Module):
        raise ValueError(f"{argument} must be a torch.nn.Module, not a {type(model).__name__}.")


def unwrap_model(model: nn.Module) -> nn.Module:
    """Return the module inside any wrappers for data parallelism or from `torch.compile`."""
    if isinstance(model, nn.DataParallel | DistributedDataParallel):
        return unwrap_model(model.module)
    compiled_module = dict(model.named_children()).get("_orig_mod")
    return model if compiled_module is None else unwrap_model(compiled_module)


@contextmanager
def use_evaluation_mode(model: nn.Module) -> Iterator[None]:
    """Run `model` eagerly, in evaluation mode and without gradients. Restore each module's mode."""
    training_flags = {module: module.training for module in model.modules()}
    with ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        if "torch._dynamo" in sys.modules:  # Otherwise nothing is compiled, and the import is slow.
            # Compiled code ignores a hook that is added later, and recompiles for a new mode.
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        try:
            model.eval()
            yield
        finally:
            # Parents come first. An override of `train` may do more than set the flag.
            for module, is_training in training_flags.items():
                if module.training != is_training:
                    module.train(is_training)
            for module, is_training in training_flags.items():
                module.training = is_training


def call_model(model: nn.Module, inputs: Any) -> Any:
    """Return the output of `model`, after moving `inputs` to its device and floating-point type.

    A mapping is passed as keyword arguments, and several tensors as positional arguments, unless
    the signature of `forward` does not accept them.
    """
    model = unwrap_model(model)
    tensors = chain(model.parameters(), model.buffers())
    reference = next((tensor for tensor in tensors if tensor.is_floating_point()), None)
    if reference is not None:
        inputs = _convert_inputs(inputs, reference)
    if isinstance(inputs, Mapping) and _accepts_arguments(model, (), inputs):
        return model(**inputs)
    is_sequence = isinstance(inputs, tuple | list) and len(inputs) > 1
    if is_sequence and isinstance(inputs[0], Tensor) and _accepts_arguments(model, inputs, {}):
        return model(*inputs)
    return model(inputs)


def _convert_inputs(inputs: Any, reference: Tensor) -> Any:
    """Move each tensor in `inputs` to the device of `reference`, and floats to its dtype."""
    if isinstance(inputs, Tensor):
        return inputs.to(reference.device, reference.dtype if inputs.is_floating_point() else None)
    if isinstance(inputs, Mapping):
        return {key: _convert_inputs(value, reference) for key, value in inputs.items()}
    if isinstance(inputs, tuple | list):
        values = [_convert_inputs(value, reference) for value in inputs]
        return getattr(inputs, "_make", type(inputs))(values)  # A named tuple has `_make`.
    return inputs


def _accepts_arguments(model: nn.Module, positional: Any, keywords: Mapping[str, Any]) -> bool:
    """Return whether `model.forward` can be called with these arguments."""
    try:
        inspect.signature(model.forward).bind(*positional, **keywords)
    except TypeError:
        return False
    except ValueError:  # A traced module has no signature.
        return True
    return True


def list_output_tensors(output: Any) -> list[Tensor]:
    """Return the logits in a model's `output` if it names them, and otherwise all its tensors."""
    if isinstance(output, tadet.Outputs):
        output = output.score
    elif isinstance(output, Mapping):
        output = output.get("logits", list(output.values()))
    else:
        output = getattr(output, "logits", output)
    values = output if isinstance(output, tuple | list) else [output]
    return [value for value in values if isinstance(value, Tensor) and value.ndim]


def read_logits(output: Any, row_count: int) -> Tensor:
    """Return the logits in a model's `output` for `row_count` rows, as (rows, 1 or classes).

    Raises:
        ValueError: If `output` has no single tensor of logits, or they are not finite.
    """
    tensors = list_output_tensors(output)
    if row_count == 1 and isinstance(output, Tensor):  # `squeeze()` also removes a batch of one.
        tensors = [torch.atleast_2d(output)]
    if len(tensors) != 1:
        raise ValueError(
            f"model returned a {type(output).__name__} with {len(tensors)} tensors, but must "
            "return a tensor of logits, or an object or dict with `logits`."
        )
    (logits,) = tensors
    if logits.ndim > 2 or len(logits) != row_count or not logits.is_floating_point():
        raise ValueError(
            f"model returned {logits.dtype} of shape {tuple(logits.shape)} for a batch of "
            f"{row_count} labels, but must return floating-point logits of shape ({row_count},), "
            f"({row_count}, 1) or ({row_count}, classes)."
        )
    check_finite(logits)
    return logits.reshape(row_count, -1)


def check_finite(values: Tensor) -> None:
    """Raise ValueError if any of `values`, (rows, ...), which a model computed, is not finite."""
    invalid_count = int((~values.isfinite()).reshape(len(values), -1).any(dim=1).sum())
    if invalid_count:
        raise ValueError(
            f"model returned NaN or infinity for {invalid_count} of the {len(values)} rows of a "
            "batch. Check the inputs and the weights. In float16, an activation may overflow."
        )
