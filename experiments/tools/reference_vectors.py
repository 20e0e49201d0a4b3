"""The test vectors for ports, which docs/porting.md describes.

All cases draw from one random generator, so reordering any draw changes docs/vectors.json.
"""

import itertools
import json
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

import tadet
from tadet import metrics

from .. import stats
from ..output_files import TEST_VECTORS, Output, check_outputs, write_output
from ..torchless import Array

type Case = dict[str, Any]
# B, M, N and D differ, as do the patch and the grid, so that a port which confuses them fails.
MODEL_CONFIG: dict[str, Any] = dict(image_size=6, patch=2, width=8, layers=2, heads=4, mlp=5)
ALPHA, BETA = 0.7, 0.3
# A batch is a list of cell indices, y * group_count + a.
TWO_BY_TWO_CELLS = [3, 0, 2, 0, 1, 3, 0]
THREE_BY_THREE_CELLS = [8, 0, 3, 5, 1, 0, 7, 2, 4, 6, 8]
# Three groups have three pairs, so only these two distinguish classes, groups and pairs.
THREE_BY_TWO_CELLS = [5, 0, 2, 4, 1, 3, 5]
TWO_BY_FOUR_CELLS = [7, 0, 4, 2, 1, 6, 3, 5, 0]
GRADIENT_NAMES = [
    "class_token",
    "embedding.bias",
    "blocks.0.key.bias",
    "blocks.1.query.weight",
    "head.2.weight",
    "adversary.networks.0.0.weight",
    "adversary.networks.1.2.bias",
    "blocks.1.value.weight",
    "head.1.weight",
]
BINARY_METRICS = [*metrics.HEADINGS, "weighted_average_precision"]
PREDICTION_METRICS = [*metrics.HEADINGS, "worst_group_accuracy"]


def write_reference_vectors(path: Path) -> None:
    """Write the test vectors to `path`, which may replace only an earlier such file."""
    check_outputs([Output("FILE", path, TEST_VECTORS)])
    write_output(path, format_reference_vectors())


def format_reference_vectors() -> str:
    """Return the test vectors as JSON, with each array on one line and ten significant digits."""
    exact_json = json.dumps(_build_cases(), default=lambda array: array.tolist())
    rounded = json.loads(exact_json, parse_float=lambda text: float(f"{float(text):.10g}"))
    text = json.dumps(rounded, indent=1)
    return re.sub(r'\[[^"{}]*\]', lambda array: re.sub(r"\s", "", array[0]), text) + "\n"


def _build_cases() -> Case:
    """Return the file's content. Add a new case last, so that the others keep their numbers."""
    rng = np.random.default_rng(0)
    content: Case = dict(format=1, tolerances=dict(float64=1e-7, float32=1e-4))
    content |= _build_training_case(rng)
    # EO equals ΔBA if the TPR and FPR gaps have opposite signs, and |their mean| otherwise.
    cell_means = ([0.5, -1, 0, 1.5], [-1, 0.5, 0, 1.5])
    content["scored"] = [_build_tied_score_case(rng, means) for means in cell_means]
    content["three_by_three"] = _build_training_case(rng, THREE_BY_THREE_CELLS, (3, 3))
    content["three_by_three"]["scored"] = [_build_prediction_case(rng)]
    content["three_by_two"] = _build_general_case(rng, THREE_BY_TWO_CELLS, (3, 2))
    content["two_by_four"] = _build_general_case(rng, TWO_BY_FOUR_CELLS, (2, 4))
    content["separate_values"] = _build_training_case(rng, shared_kv=False)
    # This ε differs enough from the default and from the head's that a port using either fails.
    content["probe"] = _build_training_case(rng, shared_kv=False, probe=True, eps=0.01)
    content["tadet_loss"] = _build_loss_case(rng)
    content["edges"] = {
        "last_class_and_group_absent": _build_loss_case(rng, [0, 1, 3, 4, 0, 4, 3], (3, 3)),
        "overflow": _build_loss_case(rng, modify=_set_huge_logits),
        "overflow_of_a_softmax": _build_loss_case(
            rng, [0, 1, 2, 3, 5, 7, 8], (3, 3), _set_huge_logits
        ),
        "norm_of_zero": _build_loss_case(rng, [0, 1, 2, 3, 3], modify=_set_equal_patches),
    }
    content["scored"] += _build_signed_gap_cases()
    return content


# ---- Models and losses. `shape` is (class count, group count). ----
def _randomize_tensors(rng: Generator, tensors: dict[str, Tensor]) -> None:
    """Fill each tensor with numbers of two decimals, which the file stores exactly."""
    for name, tensor in tensors.items():
        mean = 1 if name.endswith("norm.weight") else 0
        values = rng.normal(mean, 0.4, tensor.shape)
        if name.endswith("running_var"):
            values = np.exp(values)
        tensor.data = torch.tensor(values.round(2))


def _get_running_statistics(model: tadet.ViT) -> dict[str, Tensor]:
    """Return the batch normalization buffers, which only a probe's head has."""
    return {name: buffer for name, buffer in model.named_buffers() if "running" in name}


def _build_training_case(
    rng: Generator,
    cells: list[int] = TWO_BY_TWO_CELLS,
    shape: tuple[int, int] = (2, 2),
    **options: Any,
) -> Case:
    """Return weights and a batch for a ViT with `options`, and its results in float64."""
    classes, groups = shape
    y = torch.tensor(cells) // groups
    a = torch.tensor(cells) % groups
    model = tadet.ViT(**MODEL_CONFIG, **options, classes=classes).double()
    adversary = tadet.Adversary(model.width, model.width, classes=classes, groups=groups).double()
    parameters = dict(model.named_parameters()) | dict(adversary.named_parameters("adversary"))
    weights = parameters | _get_running_statistics(model)
    _randomize_tensors(rng, weights)
    initial_weights = {name: weight.clone() for name, weight in weights.items()}
    pixels = torch.tensor(rng.integers(256, size=(len(y), 6, 6, 3)))
    x = pixels.permute(0, 3, 1, 2).double() / 127.5 - 1
    evaluation_logits = model.predict(x)  # First, since training updates the running statistics.
    outputs = model(x)
    loss = tadet.tadet_loss(outputs, adversary, y, a, ALPHA, BETA)
    loss.total().backward()

    expected = dict(q=outputs.q, k=outputs.k, features=outputs.features, logits=outputs.score)
    expected["adversary_logits"] = loss.adversary_logits
    if not model.shape["shared_kv"]:
        expected["v"] = outputs.v
    mask = (y != 1) | (a != 0)
    case = {
        "config": MODEL_CONFIG | dict(eps=model.shape["eps"], alpha=ALPHA, beta=BETA) | options,
        "weights": initial_weights,
        "batch": dict(pixels=pixels, y=y, a=a),
        "outputs": expected,
        "losses": {
            "task": loss.terms["task"],
            "adversary": loss.terms["adversary"],
            "query": tadet.query_loss(outputs.q, y, a, *shape),
            "total": loss.total(),
            "query_without_cell_10": tadet.query_loss(outputs.q[mask], y[mask], a[mask], *shape),
        },
        "gradients": {name: weights[name].grad for name in GRADIENT_NAMES if name in weights},
    }
    if model.probe:
        case["evaluation_logits"] = evaluation_logits
        case["running_statistics"] = _get_running_statistics(model)
    return case


def _build_general_case(rng: Generator, cells: list[int], shape: tuple[int, int]) -> Case:
    """Return a training case that states its `shape`, and a case of metrics."""
    case = _build_training_case(rng, cells, shape)
    case["config"] |= dict(classes=shape[0], groups=shape[1])
    case["scored"] = [_build_logit_case(rng, shape)]
    return case


def _build_loss_case(
    rng: Generator,
    cells: list[int] = TWO_BY_TWO_CELLS,
    shape: tuple[int, int] = (2, 2),
    modify: Callable[[dict[str, Tensor]], None] | None = None,
) -> Case:
    """Return the inputs, terms and gradients of Eq. 5 alone. `modify` edits the random inputs."""
    classes, groups = shape
    y = torch.tensor(cells) // groups
    a = torch.tensor(cells) % groups
    adversary = tadet.Adversary(inputs=6, hidden=6, classes=classes, groups=groups).double()
    weights: dict[str, Tensor] = dict(adversary.named_parameters("adversary"))
    input_shapes = {
        "logits": (len(y),) if classes == 2 else (len(y), classes),
        "q": (len(y), 2, 5, 3),  # M = 2, N = 4 and D = 3.
    }
    inputs = {name: torch.empty(size, requires_grad=True) for name, size in input_shapes.items()}
    _randomize_tensors(rng, weights | inputs)
    if modify:
        modify({name: tensor.data for name, tensor in inputs.items()})
    sample_weights = torch.tensor(rng.uniform(0.2, 2, len(y)).round(2))
    logits = inputs["logits"].view(len(y), -1)
    outputs = tadet.Outputs(logits, tadet.make_empty_tensor(), q=inputs["q"], classes=classes)
    loss = tadet.tadet_loss(outputs, adversary, y, a, ALPHA, BETA, sample_weights)
    loss.total().backward()
    stated_shape = {} if shape == (2, 2) else dict(classes=classes, groups=groups)
    return {
        "config": dict(alpha=ALPHA, beta=BETA) | stated_shape,
        "weights": weights,
        "inputs": inputs | dict(y=y, a=a, weights=sample_weights),
        "adversary_logits": loss.adversary_logits,
        "terms": loss.terms | dict(total=loss.total()),
        "gradients": {name: tensor.grad for name, tensor in (inputs | weights).items()},
    }


def _set_huge_logits(inputs: dict[str, Tensor]) -> None:
    """Set logits above 709, where the exponential overflows even in float64."""
    inputs["logits"].view(-1)[:3] = torch.tensor([720.0, -720.0, 720.0])


def _set_equal_patches(inputs: dict[str, Tensor]) -> None:
    """Equalize the patch queries of class 0's two images, so that its gaps are exactly 0."""
    inputs["q"][1, :, :-1] = inputs["q"][0, :, :-1]


# ---- Metrics ----
def _serialize_metrics(p: metrics.Predictions, metric_names: Sequence[str]) -> Case:
    """Return the labels, the scores or else the predictions, and the expected metrics."""
    summary = stats.summarize(p)
    model_outputs = {"prediction": p.prediction} if p.score is None else {"score": p.score}
    expected = {name: summary[name] for name in metric_names}
    return dict(y=p.y, a=p.a, **model_outputs, metrics=expected)


def _sample_labels(
    rng: Generator, cell_sizes: Sequence[int] | Array, group_count: int
) -> tuple[Array, Array]:
    """Return y and a, in random order, with these sizes of the cells."""
    cells = rng.permutation(np.repeat(range(len(cell_sizes)), cell_sizes))
    return np.divmod(cells, group_count)


def _build_tied_score_case(rng: Generator, cell_means: list[float]) -> Case:
    """Return scores with ties and zeros, around `cell_means` in four unequal cells."""
    y, a = _sample_labels(rng, [11, 5, 7, 9], group_count=2)
    doubled_scores = (2 * rng.normal(np.take(cell_means, 2 * y + a))).round()
    score = doubled_scores / 2 + 0.0  # Adding 0 turns −0 into 0.
    predictions = metrics.Predictions(y, a, (score > 0).astype(int), score)
    return _serialize_metrics(predictions, BINARY_METRICS)


def _build_signed_gap_cases() -> list[Case]:
    """Return a case for each sign of the TPR gap, with each sign of the FPR gap."""
    cases = []
    y, a = np.divmod(np.repeat(range(4), 5), 2)
    for false_positives, true_positives in itertools.product([(1, 2), (2, 1)], [(2, 5), (5, 2)]):
        counts = (*false_positives, *true_positives)
        is_positive = np.concatenate([np.arange(5) < count for count in counts])
        score = np.where(is_positive, 1.0, -1.0)
        predictions = metrics.Predictions(y, a, is_positive.astype(int), score)
        cases.append(_serialize_metrics(predictions, BINARY_METRICS))
    return cases


def _build_prediction_case(rng: Generator) -> Case:
    """Return predictions without scores, in nine unequal cells."""
    y, a = _sample_labels(rng, [5, 3, 4, 6, 2, 7, 3, 4, 5], group_count=3)
    prediction = np.where(rng.random(len(y)) < 0.5, y, rng.integers(3, size=len(y)))
    return _serialize_metrics(metrics.Predictions(y, a, prediction), PREDICTION_METRICS)


def _build_logit_case(rng: Generator, shape: tuple[int, int]) -> Case:
    """Return noisy logits that favor the true class, in unequal cells."""
    classes, groups = shape
    y, a = _sample_labels(rng, rng.integers(3, 9, size=classes * groups), groups)
    logits = rng.normal(np.eye(classes)[y])  # (samples, classes)
    if classes == 2:
        logits = logits[:, 1] - logits[:, 0]
    score = logits.round(2)
    predictions = metrics.Predictions(y, a, tadet.decide(torch.tensor(score)).numpy(), score)
    return _serialize_metrics(predictions, [*PREDICTION_METRICS, "weighted_average_precision"])
