"""Finds a model's head, which is the linear layer that computes its logits, and records its input.

Neither the order of registration nor the order of the calls identifies the head. So the layers'
outputs are compared with the model's, and the result is tested with other parameters.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import tadet

from ..console import format_truncated_list
from .forward_pass import (
    call_model,
    check_finite,
    list_output_tensors,
    read_logits,
    unwrap_model,
    use_evaluation_mode,
)

MIN_TOLERANCE = 1e-4
TOLERANCE_IN_EPSILONS = 4


class Head(NamedTuple):
    """A model's head.

    Attributes:
        name: Its name in `model.named_modules()`.
        layer: The layer.
        dtype: The precision in which it computes, which autocast may lower.
        is_explicit: Whether the user named it. An activation function may then follow it.
    """

    name: str
    layer: nn.Linear
    dtype: torch.dtype
    is_explicit: bool


class _LayerCall(NamedTuple):
    """The input and the output of one call of a linear layer."""

    features: Tensor
    logits: Tensor


def find_head(model: nn.Module, inputs: Any, row_count: int, head: Any = None) -> Head:
    """Return the head of `model`, and verify that new parameters would take effect as expected.

    Args:
        model: The model. Its parameters are changed during the call, and then restored.
        inputs: The inputs of one batch.
        row_count: The number of rows in that batch.
        head: The name of the head, or None to search for it.

    Raises:
        ValueError: If no linear layer computes the logits, or if that layer cannot be refitted.
    """
    layers = _list_linear_layers(model) if head is None else _look_up_layer(model, head)
    with use_evaluation_mode(model):
        # Only a narrow layer can be the head, so the inputs of the others need not be kept.
        output = call_model(model, inputs)
        if head is None:
            logit_count = read_logits(output, row_count).shape[1]
            layers = {name: m for name, m in layers.items() if m.out_features == logit_count}
        for name, layer in reversed(layers.items()):
            with _record_calls(layer) as calls:
                output = call_model(model, inputs)
            if _match_features(calls, output, row_count, head is not None) is not None:
                result = Head(name, layer, calls[-1].logits.dtype, head is not None)
                _check_refittable(model, result, inputs, row_count)
                return result
    raise _make_mismatch_error(head, list(layers))


def extract_features(model: nn.Module, head: Head, inputs: Any, row_count: int) -> Tensor:
    """Return the input of `head` for one batch, as float32 (rows, features) on the CPU.

    Call it inside `use_evaluation_mode(model)`.

    Raises:
        ValueError: If the output of `model` is not finite, or is not that of `head`.
    """
    with (
        head.layer.register_forward_hook(_recompute_token_logits),
        _record_calls(head.layer) as calls,
    ):
        output = call_model(model, inputs)
    if not head.is_explicit:
        read_logits(output, row_count)  # For its errors.
    features = _match_features(calls, output, row_count, head.is_explicit)
    if features is None:
        raise _make_mismatch_error(head.name if head.is_explicit else None, [head.name])
    return features.cpu()


def _recompute_token_logits(layer: nn.Module, args: Any, logits: Tensor) -> Tensor:
    """Return the logits of tokens in float32. In 16 bits, those of different tokens often tie."""
    if logits.ndim < 3 or logits.element_size() >= 4 or not args:
        return logits
    with torch.autocast(logits.device.type, enabled=False):
        return F.linear(args[0].float(), *_get_float_parameters(layer))


def _get_float_parameters(layer: Any) -> tuple[Tensor, Tensor | None]:
    """Return the weight and any bias of the linear `layer`, in float32."""
    return layer.weight.float(), None if layer.bias is None else layer.bias.float()


def _list_linear_layers(model: nn.Module) -> dict[str, nn.Linear]:
    """Return the linear layers of `model` by name."""
    return {name: m for name, m in model.named_modules() if isinstance(m, nn.Linear)}


def _look_up_layer(model: nn.Module, name: str) -> dict[str, nn.Linear]:
    """Return the linear layer `name` of `model`, or of the module that it wraps."""
    for root in (model, unwrap_model(model)):
        layer = dict(root.named_modules(remove_duplicate=False)).get(name)
        if isinstance(layer, nn.Linear):
            return {name: layer}
    choices = format_truncated_list(list(_list_linear_layers(model))[::-1]) or "none"
    raise ValueError(f"head={name!r} is not an nn.Linear of model. Its linear layers: {choices}.")


def _make_mismatch_error(head: str | None, candidates: Sequence[str]) -> ValueError:
    """Return the error for a model whose output is not that of `head`, or of any linear layer."""
    if head is not None:
        return ValueError(
            f"The output of model does not come from head={head!r} alone. Only a sigmoid, a "
            "softmax, a log-softmax or a positive scale factor may follow the head."
        )
    choices = format_truncated_list(candidates[::-1]) or "none"
    return ValueError(
        "The output of model is not the output of one of its nn.Linear layers. If a softmax, a "
        "sigmoid or a temperature follows the last layer, pass that layer's name as head. "
        f"Linear layers of the output's size: {choices}."
    )


@contextmanager
def _record_calls(layer: nn.Linear) -> Iterator[list[_LayerCall]]:
    """Yield a list, to which each call of `layer` is appended."""
    calls = []

    def record_call(_: nn.Module, args: Any, kwargs: dict[str, Any], logits: Tensor) -> None:
        features = (*args, *kwargs.values())[0]
        calls.append(_LayerCall(features.clone(), logits.clone()))  # Either may change in place.

    with layer.register_forward_hook(record_call, with_kwargs=True):
        yield calls


def _match_features(
    calls: Sequence[_LayerCall], output: Any, row_count: int, allow_activation: bool
) -> Tensor | None:
    """Return the features, (rows, features), that explain the model's `output`, or None.

    A layer may be called several times, or on every token. A row's logits are then those of one
    of these positions, or their mean, whose input is the mean of the features.
    """
    calls = [call for call in calls if len(torch.atleast_2d(call.logits)) == row_count]
    if not calls:
        return None
    features, logits = (
        _stack_positions(tensors, row_count) for tensors in zip(*calls, strict=True)
    )
    epsilon = torch.finfo(calls[-1].logits.dtype).eps
    tolerance = max(MIN_TOLERANCE, TOLERANCE_IN_EPSILONS * epsilon)
    tensors = [output] if isinstance(output, Tensor) else list_output_tensors(output)
    for tensor in tensors:
        if tensor.numel() != logits[:, 0].numel():
            continue
        expected = tensor.reshape(row_count, 1, -1).float()
        check_finite(expected)
        for activation in (
            _list_activations(logits, expected) if allow_activation else [torch.clone]
        ):
            errors = ((activation(logits) - expected).abs() / (1 + expected.abs())).amax(dim=2)
            min_errors, positions = errors.min(dim=1)
            if (min_errors <= tolerance).all():
                return tadet.gather_rows(features, positions)
    return None


def _stack_positions(tensors: Sequence[Tensor], row_count: int) -> Tensor:
    """Return each call's `tensors` as float32 (rows, positions, width), followed by their mean."""
    positions = torch.cat([t.reshape(row_count, -1, t.shape[-1]).float() for t in tensors], dim=1)
    return torch.cat([positions, positions.mean(dim=1, keepdim=True)], dim=1)


def _list_activations(logits: Tensor, expected: Tensor) -> list[Callable[[Tensor], Tensor]]:
    """Return the functions that may follow a head, all of which keep the predicted class."""
    scale = expected.norm() / logits[:, -1].norm()
    activations: list[Callable[[Tensor], Tensor]] = [
        torch.clone,
        torch.sigmoid,
        lambda x: scale * x,
    ]
    if logits.shape[2] == 1:
        return activations
    return [*activations, lambda x: x.softmax(dim=2), lambda x: x.log_softmax(dim=2)]


def _check_refittable(model: nn.Module, head: Head, inputs: Any, row_count: int) -> None:
    """Raise ValueError unless the head's parameters affect only the logits, and do so linearly."""
    layer = head.layer
    parameters = dict(layer.named_parameters())
    if not {"weight"} <= parameters.keys() <= {"weight", "bias"} or not _is_float(layer.weight):
        raise ValueError(
            f"The head {head.name!r} has the parameters {list(parameters)}, but must have only a "
            "floating-point weight and bias. Merge any adapter or parametrization into it first."
        )
    addresses = {parameter.data_ptr() for parameter in parameters.values()}
    for name, module in model.named_modules():
        is_tied = any(p.data_ptr() in addresses for p in module.parameters(recurse=False))
        if is_tied and module is not layer:
            raise ValueError(
                f"The head {head.name!r} shares a parameter with {name!r}, which a refit would "
                "also change. Give the head its own parameters, here and in deployment."
            )
    features = extract_features(model, head, inputs, row_count)
    with _use_random_parameters(layer), _record_calls(layer) as calls:
        output = call_model(model, inputs)
        features = features.to(layer.weight.device)
        expected_logits = F.linear(features, *_get_float_parameters(layer)).to(calls[-1].logits)
    expected_call = _LayerCall(features, expected_logits)
    if _match_features([expected_call], output, row_count, head.is_explicit) is None:
        raise ValueError(
            f"With other parameters in the head {head.name!r}, the output of model is not linear "
            "in the same features. The model may use those parameters in an earlier step too, or "
            "be random in evaluation mode."
        )


def _is_float(tensor: Tensor) -> bool:
    """Return whether `tensor` has a floating-point type of at least 16 bits."""
    return tensor.is_floating_point() and tensor.element_size() >= 2


@contextmanager
def _use_random_parameters(layer: nn.Linear) -> Iterator[None]:
    """Give `layer` seeded random parameters of about its present magnitude, and restore them."""
    generator = torch.Generator().manual_seed(0)
    magnitude = float(layer.weight.float().square().mean().sqrt()) or layer.in_features**-0.5
    with ExitStack() as stack:
        for parameter in layer.parameters():
            stack.callback(parameter.copy_, parameter.clone())
            noise = torch.randn(parameter.shape, generator=generator, device="cpu")
            parameter.copy_(magnitude * noise)
        yield
