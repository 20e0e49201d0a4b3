"""Batched inference, in float32 or in a cascade of reduced precisions."""

import functools
import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

import tadet
from tadet import data, train

from ..console import track_progress
from ..debias.model import FairModel, FeatureModel, PhotoModel
from ..models import Mixture
from ..pretrained import precision
from .inputs import InputExample, InputSource, StrPath, load_examples, raise_input_error

BATCH_SIZE = 16  # On a CPU, a batch should fit in the hardware cache.
FAST_BATCH_SIZE = 64  # Large enough that its low-margin examples also fill a batch.
# With --fast, a prediction is recomputed if its two highest probabilities differ by less than this.
# Each is about 3.5 standard deviations of int8's error on validation images.
MIN_MARGIN = 0.4
PHOTO_MODEL_MIN_MARGIN = 0.25


class Answer(NamedTuple):
    """A model's prediction for one image or row.

    Attributes:
        file: The image's path, or the row's id.
        prediction: The name of the predicted class.
        probabilities: The probability of each class, by name.
    """

    file: str
    prediction: str
    probabilities: dict[str, float]


class InferenceResult(NamedTuple):
    """An example, its prediction, and each class's risk if the model has one."""

    example: InputExample
    answer: Answer
    risks: list[float]


# Maps a batch to its score, (B,) or (B, classes), and its risk, (B, classes) or (B, 0).
ScoreFunction = Callable[[Tensor], tuple[Tensor, Tensor]]


def predict(
    model: tadet.Model | StrPath,
    photos: Iterable[InputSource] | InputSource,
    device: str | None = None,
    seed: int = 0,
    fast: bool = False,
) -> list[Answer]:
    """Predict the class of each image.

    Args:
        model: A model, a model.pt, or a run directory that contains one.
        photos: PIL images, or paths of images, directories and zip archives. A model of features
            takes the path of a .npy file or a table instead.
        device: Device to move the model to. With None, the model stays on its device.
        seed: Seed of a `reductions` model, whose predictions are randomized.
        fast: Whether to use int8 or 16-bit floats, and float32 only for low-margin predictions.

    Returns:
        One `Answer` for each image, in order.

    Raises:
        ValueError: If an input cannot be read, or a score is not finite.
    """
    if not isinstance(model, tadet.Model):
        model = tadet.load(model)
    if device:
        model.to(train.select_device(device))
    if isinstance(photos, str | os.PathLike | Image.Image):
        photos = [photos]
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        examples = load_examples(model, photos, raise_input_error)
        results = run_inference(model, track_progress(examples, "Predicting"), fast=fast)
        return [result.answer for result in results]


def run_inference(
    model: tadet.Model,
    examples: Iterable[InputExample],
    batch_size: int | None = None,
    fast: bool = False,
) -> Iterator[InferenceResult]:
    """Yield the result of each example. Unless `fast`, it is in float32, like a run's metrics."""
    class_names = get_class_names(model)
    device = next(model.parameters()).device
    compute_scores = _make_score_function(model, device, fast)
    batch_size = batch_size or (FAST_BATCH_SIZE if fast else BATCH_SIZE)
    for batch in itertools.batched(examples, batch_size, strict=False):
        x = torch.from_numpy(np.stack([example.values for example in batch]))
        if model.image_size:
            x = data.crop_batch(x.to(device), model.image_size)
        score, risk = compute_scores(x)
        if not score.isfinite().all():
            raise ValueError("The model's scores are not finite, so it cannot predict.")
        predictions = tadet.decide(score).tolist()
        probabilities = tadet.probabilities(score).tolist()
        risks = risk.tolist()
        for index, example in enumerate(batch):
            probability_by_class = dict(zip(class_names, probabilities[index], strict=True))
            answer = Answer(example.name, class_names[predictions[index]], probability_by_class)
            yield InferenceResult(example, answer, risks[index])


def get_class_names(model: tadet.Model) -> list[str]:
    """Return the class names of `model`, or default names if it stores none."""
    if model.class_names:
        return list(model.class_names)
    return ["no", "yes"] if model.classes == 2 else [str(k) for k in range(model.classes)]


def has_risk(model: tadet.Model) -> bool:
    """Return whether `model` also outputs a calibrated probability of each class."""
    return isinstance(model, FairModel)


def _make_score_function(model: tadet.Model, device: torch.device, fast: bool) -> ScoreFunction:
    """Return the float32 function, or if `fast` a cascade of precisions that ends in it."""
    score_function: ScoreFunction = functools.partial(_compute_float32_scores, model)
    # Recomputing a `Mixture`'s prediction would sample another member.
    if fast and not isinstance(model, Mixture | FeatureModel):
        for name in reversed(precision.get_precision_fallbacks(model, device)):
            score_function = _make_cascade_stage(model, name, fallback=score_function)
    return score_function


def _make_cascade_stage(
    model: tadet.Model, precision_name: str, fallback: ScoreFunction
) -> ScoreFunction:
    """Return a function that scores in `precision_name`, and with `fallback` at a low margin."""
    is_photo_model = isinstance(model, PhotoModel)  # Only its backbone runs in reduced precision.
    layers = model.frozen if isinstance(model, PhotoModel) else model
    run_layers = precision.make_inference_function(precision_name, layers)
    min_margin = PHOTO_MODEL_MIN_MARGIN if is_photo_model else MIN_MARGIN
    if precision_name == precision.BF16_LINEAR:
        min_margin *= precision.BF16_LINEAR_ERROR_RATIO

    @torch.no_grad()
    def compute_scores(x: Tensor) -> tuple[Tensor, Tensor]:
        outputs = run_layers(x)
        if isinstance(model, PhotoModel):
            outputs = model.forward_from_tokens(outputs.float())
        score, risk = _get_score_and_risk(model, outputs)
        highest, second_highest = tadet.probabilities(score).topk(2).values.T
        is_confident = highest - second_highest >= min_margin  # False for NaN.
        if not is_confident.all():
            score[~is_confident], risk[~is_confident] = fallback(x[~is_confident])
        return score, risk

    return compute_scores


def _compute_float32_scores(model: tadet.Model, x: Tensor) -> tuple[Tensor, Tensor]:
    """The `ScoreFunction` in float32."""
    return _get_score_and_risk(model, model.evaluate(x))


@torch.no_grad()
def _get_score_and_risk(model: tadet.Model, outputs: tadet.Outputs) -> tuple[Tensor, Tensor]:
    """Return the score, and the risk, which has no columns if `model` has none."""
    score = outputs.score
    if isinstance(model, FairModel):
        return score, model.compute_risk(outputs)
    return score, score.new_empty(len(score), 0)
