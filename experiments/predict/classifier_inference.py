"""Batched inference with a transformers or timm classifier, through its own preprocessing."""

import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

import tadet
from tadet import data

from ..images import HIGH_DEPTH_MODES, describe_read_error, map_in_threads, open_image
from ..pretrained.classifiers import ImageClassifier, ModelInputs
from .inference import BATCH_SIZE
from .inputs import ErrorHandler, NamedImage


class InputBatch(NamedTuple):
    """Preprocessed images, and their names."""

    names: list[str]
    inputs: ModelInputs


class ClassifierOutput(NamedTuple):
    """A classifier's output for one image."""

    name: str
    prediction: str | None  # None for a multi-label classifier.
    probabilities: dict[str, float]


def load_batches(
    classifier: ImageClassifier,
    images: Iterable[NamedImage],
    on_error: ErrorHandler,
    batch_size: int | None = None,
) -> Iterator[InputBatch]:
    """Yield the readable images in order, preprocessed in threads.

    Args:
        classifier: Provides the preprocessing.
        images: The encoded images.
        on_error: Receives a message for each image that cannot be read.
        batch_size: The maximum number of images in a batch.
    """
    examples = _preprocess_images(classifier, images, on_error)
    # A processor that keeps the aspect ratio gives tensors that cannot all be concatenated.
    for _, group in itertools.groupby(examples, lambda e: [x.shape for x in e.inputs.values()]):
        for batch in itertools.batched(group, batch_size or BATCH_SIZE, strict=False):
            names = [name for example in batch for name in example.names]
            inputs = {key: torch.cat([e.inputs[key] for e in batch]) for key in batch[0].inputs}
            yield InputBatch(names, inputs)


def compute_finite_logits(classifier: ImageClassifier, batch: InputBatch) -> Tensor:
    """Return the logits (B, labels) of `classifier` for `batch`.

    Raises:
        ValueError: If a logit is not finite, or there is not one for each label.
    """
    logits = classifier.compute_logits(batch.inputs)
    expected_shape = (len(batch.names), len(classifier.label_names))
    tadet.check_shape(f"The output of {classifier.name}", logits, expected_shape)
    for name in itertools.compress(batch.names, ~logits.isfinite().all(dim=1)):
        raise ValueError(
            f"{classifier.name} returns NaN or infinity for {name}, so it cannot predict. "
            "Check whether its training diverged."
        )
    return logits


def run_classifier(
    classifier: ImageClassifier, batches: Iterable[InputBatch]
) -> Iterator[ClassifierOutput]:
    """Yield the output of `classifier` for each image in `batches`."""
    names = classifier.label_names if classifier.is_multi_label else classifier.class_names
    for batch in batches:
        logits = compute_finite_logits(classifier, batch)
        predictions: list[str | None]
        if classifier.is_multi_label:
            probabilities = logits.sigmoid()
            predictions = [None] * len(logits)
        else:
            score = logits.squeeze(1)
            probabilities = tadet.probabilities(score)
            predictions = [names[index] for index in tadet.decide(score).tolist()]
        rows = zip(batch.names, predictions, probabilities.tolist(), strict=True)
        for name, prediction, values in rows:
            yield ClassifierOutput(name, prediction, dict(zip(names, values, strict=True)))


def _preprocess_images(
    classifier: ImageClassifier, images: Iterable[NamedImage], on_error: ErrorHandler
) -> Iterator[InputBatch]:
    """Yield each readable image as a batch of one."""

    def preprocess_image(image: NamedImage) -> ModelInputs:
        with image.open() as file, open_image(file) as original:
            if original.mode.startswith(HIGH_DEPTH_MODES):  # Pillow would clip these to white.
                raise ValueError("it has over 8 bits a channel. Convert it as for training")
            return classifier.preprocess(data.apply_exif_orientation(original))

    for image, result in map_in_threads(images, preprocess_image):
        if isinstance(result, Exception):
            on_error(f"{image.name} cannot be read: {describe_read_error(image.name, result)}.")
        else:
            yield InputBatch([image.name], result)
