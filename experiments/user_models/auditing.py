"""`tadet.audit_model`, which runs a module on a loader and audits its predictions."""

import inspect
import math
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import tadet

from ..audit.api import audit
from ..audit.measuring import Audit
from ..audit.scores import is_probability_distribution
from ..reports.context import ModelSource
from ..tabular.encoding import format_label
from ..torchless import Array
from .forward_pass import call_model, check_module, read_logits, use_evaluation_mode
from .loader_rows import LoaderLabels, find_classes

# These arguments of `audit` pair with the rows by position, which a shuffling loader would break.
COLUMN_ARGUMENTS = {"y_true", "y_pred", "sensitive_features", "score", "person", "sample_weight"}


class _ModelPredictions(NamedTuple):
    """A model's predictions, as arguments of `audit`."""

    y_pred: list[Any]
    score: dict[str, Array]


def audit_model(
    model: nn.Module,
    loader: Iterable[Any],
    *,
    classes: Sequence[Any] | None = None,
    threshold: float | None = None,
    before: nn.Module | None = None,
    **options: Any,
) -> Audit:
    """Run `model` on each batch of `loader` in evaluation mode, and audit its predictions.

    The model is left as it was, including the training mode of each of its modules.

    Args:
        model: A classifier. It returns logits of shape (B,), (B, 1) or (B, classes), or an object
            or dict with such `logits`.
        loader: Yields `(inputs, y, a)` or `(inputs, y, a, person)`. `inputs` is a tensor, a dict
            or a tuple of tensors. `a` has each row's group, with -1, None or NaN for an unknown
            group, or is a dict of several protected attributes.
        classes: The value of `y` for each class, in the order of the logits. By default, integers
            are class indices, and strings are the model's own label names.
        threshold: For a model with one output, the value above which it predicts class 1. The
            default is 0. It is required if the output may be a probability.
        before: An earlier model with the same classes and `threshold`, for a paired comparison.
        **options: `pos_label`, `reference`, `strict` and the constraints of `tadet.audit`.

    Returns:
        The `Audit`, which is falsy if a constraint is not satisfied.

    Raises:
        ValueError: If `loader` is empty, a batch or an output has the wrong form, or an output is
            not finite.
    """
    if conflicts := sorted(COLUMN_ARGUMENTS & options.keys()):
        raise ValueError(
            f"audit_model takes every column from model and loader, so it has no {conflicts[0]}. "
            "To pass your own columns, use tadet.audit."
        )
    inspect.signature(audit).bind_partial(**options)  # Rejects a typo before the forward pass.
    models = {"model": model} if before is None else {"before": before, "model": model}
    labels = LoaderLabels()
    outputs: dict[str, list[Tensor]] = {name: [] for name in models}
    with ExitStack() as stack:
        for name, module in models.items():
            check_module(name, module)
            stack.enter_context(use_evaluation_mode(module))
        for inputs, row_count in labels.read_batches(loader):
            for name, module in models.items():
                logits = read_logits(call_model(module, inputs), row_count)
                outputs[name].append(logits.cpu().double())

    predictions = {}
    for name, module in models.items():
        output = _concatenate_outputs(outputs[name])
        class_values = find_classes(module, output.shape[1], labels.y, classes)
        predictions[name] = _predict_classes(output, class_values, threshold)
    result = audit(
        labels.y,
        predictions["model"].y_pred,
        sensitive_features=labels.groups,
        score=predictions["model"].score,
        person=labels.person,
        before=None if before is None else predictions["before"].y_pred,
        **options,
    )
    origins = result.provenance.score_origins
    result.provenance = replace(
        result.provenance,
        data_name="the loader given to tadet.audit_model",
        sources=[ModelSource(name, name) for name in models],
        score_origins={task: origin and "the model's output" for task, origin in origins.items()},
    )
    return result


def _concatenate_outputs(batches: list[Tensor]) -> Tensor:
    """Return the outputs of all `batches`, which must have one width."""
    widths = sorted({batch.shape[1] for batch in batches})
    if len(widths) > 1:
        raise ValueError(f"model returned {widths} outputs a row, but must return a fixed number.")
    return torch.cat(batches)


def _predict_classes(
    output: Tensor, classes: list[Any], threshold: float | None
) -> _ModelPredictions:
    """Return the classes and the probabilities for `output`, (rows, 1 or classes)."""
    if output.shape[1] == 1:
        class_indices, probabilities = _apply_threshold(output[:, 0], threshold)
    elif threshold is None:
        is_normalized = is_probability_distribution(list(output.T.numpy()))
        class_indices = tadet.decide(output)
        probabilities = output if is_normalized else tadet.probabilities(output)
    else:
        raise ValueError(f"threshold needs a model with one output, not {output.shape[1]}.")
    # `audit` expects columns with numeric names in sorted order.
    order = sorted(range(len(classes)), key=lambda k: (isinstance(classes[k], str), classes[k]))
    return _ModelPredictions(
        y_pred=[classes[index] for index in class_indices.tolist()],
        score={format_label(classes[k]): probabilities[:, k].numpy() for k in order},
    )


def _apply_threshold(output: Tensor, threshold: float | None) -> tuple[Tensor, Tensor]:
    """Return the class indices and the probabilities, (rows, 2), for a single `output`, (rows,)."""
    is_in_unit_interval = bool(((output >= 0) & (output <= 1)).all())
    if threshold is None and is_in_unit_interval:
        raise ValueError(
            "Every output of model is from 0 to 1. Pass threshold=0.5 if they are probabilities, "
            "or threshold=0 if they are logits."
        )
    if threshold is not None and not math.isfinite(threshold):
        raise ValueError(f"threshold={threshold} must be finite.")
    class_indices = (output > (threshold or 0)).long()
    if is_in_unit_interval and threshold:
        return class_indices, torch.stack([1 - output, output], dim=1)
    return class_indices, tadet.probabilities(output)
