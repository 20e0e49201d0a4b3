"""The same jobs in other libraries. Each function prepares inputs, and returns what is timed.

A peer is imported inside its function, so that only its own cases fail if it is not installed.
"""

import itertools
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from sklearn.base import BaseEstimator
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import roc_curve
from torch import Tensor

import data
import train
from experiments.pretrained.checkpoints import find_checkpoint
from experiments.pretrained.finetuning import Pretrained
from experiments.torchless import Array

from . import commands, library, training
from . import inputs as generated
from .inputs import MAX_EO, Inputs, ensure_directory, generate_features, generate_rows
from .library import CPU, SMALL_VIT
from .measuring import Job

DINOV2_SMALL = dict(image_size=112, patch=14, width=384, layers=12, heads=6, mlp=1536)
PREDICTION_BATCH_SIZE = 16
AUDIT_REPLICATE_COUNT = 10  # An audit draws 2,000, for which fairlearn would take many minutes.


# ---- timm and transformers ----
def decode_images(paths: list[Path], image_size: int) -> Array:
    """Return the central squares of the image files, uint8 (n, side, side, 3)."""
    side = data.get_cache_image_size(image_size)
    squares = []
    for path in paths:
        with Image.open(path) as image:
            squares.append(ImageOps.fit(image, (side, side), Image.Resampling.BILINEAR))
    return np.stack([np.asarray(square) for square in squares])


def iterate_image_batches(faces: Path, image_size: int) -> Iterator[Tensor]:
    """Yield the preprocessed images in `faces`. This is faster than either library's processor."""
    paths = generated.list_images(faces)
    for batch in itertools.batched(paths, PREDICTION_BATCH_SIZE, strict=False):
        yield data.crop_batch(torch.from_numpy(decode_images(list(batch), image_size)), image_size)


@torch.inference_mode()
def predict_batches(model: Any, batches: Any, dtype: torch.dtype = torch.float32) -> list[Any]:
    """Return the logits of each batch."""
    model.eval()
    return [training.compute_peer_logits(model, x, dtype).tolist() for x in batches]


def prepare_epoch(library_name: str, inputs: Inputs) -> Job:
    """One epoch of a ViT of the small preset's size, on decoded images."""
    split = training.make_random_split(inputs.size, SMALL_VIT["image_size"], CPU)
    model = training.build_peer_vit(library_name, SMALL_VIT, CPU)
    return training.make_peer_epoch(model, split, training.make_stage("small"))


def prepare_training(library_name: str, inputs: Inputs) -> Job:
    """Decode the faces, train for one epoch, and predict the validation and the test split."""
    faces = ensure_directory(generated.write_faces, inputs)
    size = SMALL_VIT["image_size"]
    stage = training.make_stage("small", batch_size=commands.TRAINING_BATCH_SIZE)

    def train_and_predict() -> None:
        pixels = decode_images(generated.list_images(faces), size)
        y, a, split_indices = map(torch.tensor, generated.read_face_labels(faces))
        rows = torch.where(split_indices == 0)[0]
        split = data.Split([""] * len(rows), y[rows], a[rows], pixels, rows, size)
        model = training.build_peer_vit(library_name, SMALL_VIT, CPU)
        training.make_peer_epoch(model, split, stage)()
        held_out = torch.from_numpy(pixels)[split_indices > 0].split(stage.batch_size)
        predict_batches(model, (data.crop_batch(batch, size) for batch in held_out))
        torch.save(model.state_dict(), "model.pt")

    return train_and_predict


def prepare_prediction(
    library_name: str, inputs: Inputs, config: dict[str, int], dtype: torch.dtype = torch.float32
) -> Job:
    """Load a ViT of the size in `config`, and predict the faces in `dtype`."""
    faces = ensure_directory(generated.write_faces, inputs)
    torch.save(training.build_peer_vit(library_name, config, CPU), "model.pt")

    def load_and_predict() -> None:
        model = torch.load("model.pt", weights_only=False)
        predict_batches(model, iterate_image_batches(faces, config["image_size"]), dtype)

    return load_and_predict


def prepare_tensor_prediction(library_name: str, inputs: Inputs) -> Job:
    """Score preprocessed images with a ViT of the small preset's size."""
    model = training.build_peer_vit(library_name, SMALL_VIT, CPU)
    return partial(predict_batches, model, library.generate_image_batches(inputs.size))


def prepare_checkpoint_prediction(inputs: Inputs) -> Job:
    """Load a timm checkpoint, and predict the faces with its own preprocessing."""
    import timm

    checkpoint = ensure_directory(generated.write_checkpoint, inputs._replace(size=0))
    paths = generated.list_images(ensure_directory(generated.write_faces, inputs))

    def load_and_predict() -> None:
        model = timm.create_model(f"local-dir:{checkpoint}", pretrained=True)
        transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
        images = (transform(Image.open(path)) for path in paths)
        batches = itertools.batched(images, PREDICTION_BATCH_SIZE, strict=False)
        predict_batches(model, map(torch.stack, batches))

    return load_and_predict


# ---- OxonFair ----
def fit_oxonfair(score: Array, x: Array, y: Array, a: Array) -> None:
    """Fit a head for the group on `x`, and then thresholds on `score` under a constraint on EO."""
    import oxonfair

    outputs = np.stack([score, Ridge().fit(x, a).predict(x)], axis=1)
    predictor = oxonfair.DeepFairPredictor(y, outputs, a)
    objective = oxonfair.group_metrics.balanced_accuracy.average
    predictor.fit(objective, oxonfair.group_metrics.equalized_odds, MAX_EO)
    predictor.predict(oxonfair.DeepDataDict(y, outputs, a))


def fit_classifier_and_oxonfair(x: Array, y: Array, a: Array) -> None:
    """Fit one logistic regression, with no cross-validation, and then `fit_oxonfair`."""
    score = LogisticRegression(max_iter=1000).fit(x, y).decision_function(x)
    fit_oxonfair(score, x, y, a)


def prepare_constrained_fit(inputs: Inputs) -> Job:
    """Fit a classifier on features, under a constraint on EO."""
    rows = generate_rows(inputs.size)
    return partial(fit_classifier_and_oxonfair, generate_features(rows), rows.y, rows.a)


def prepare_constrained_refit(inputs: Inputs) -> Job:
    """Post-process the scores of a linear model, under a constraint on EO."""
    model, loader = library.build_linear_model_and_loader(inputs.size)

    @torch.inference_mode()
    def refit() -> None:
        x, y, a = (torch.cat(column) for column in zip(*loader, strict=True))
        fit_oxonfair(model(x)[:, 0].numpy(), x.numpy(), y.numpy(), a.numpy())

    return refit


def prepare_debias(inputs: Inputs) -> Job:
    """Embed the faces with transformers, and fit on all but the test split with OxonFair."""
    import transformers

    faces = ensure_directory(generated.write_faces, inputs)
    size = commands.DEBIAS_IMAGE_SIZE
    checkpoint = find_checkpoint(Pretrained.defaults["model"], size)
    dtype = train.select_dtype(CPU)

    @torch.inference_mode()
    def embed_and_fit() -> None:
        backbone = transformers.Dinov2Model.from_pretrained(checkpoint, dtype=dtype)
        features = [backbone(x.to(dtype)).pooler_output for x in iterate_image_batches(faces, size)]
        y, a, split_indices = generated.read_face_labels(faces)
        rows = split_indices < 2
        fit_classifier_and_oxonfair(torch.cat(features).float().numpy()[rows], y[rows], a[rows])

    return embed_and_fit


# ---- fairlearn and scikit-learn ----
def bootstrap_rates(y: Any, prediction: Any, a: Any, replicate_count: int) -> None:
    """Compute each group's TPR and FPR, with bootstrap confidence intervals."""
    from fairlearn.metrics import MetricFrame, false_positive_rate, true_positive_rate

    MetricFrame(
        metrics={"tpr": true_positive_rate, "fpr": false_positive_rate},
        y_true=y,
        y_pred=prediction,
        sensitive_features=a,
        n_boot=replicate_count,
        ci_quantiles=[0.025, 0.975],
        random_state=0,
    )


def prepare_bootstrap(replicate_count: int, inputs: Inputs) -> Job:
    """The groups' rates, with `replicate_count` bootstrap replicates."""
    rows = generate_rows(inputs.size)
    return partial(bootstrap_rates, rows.y, rows.prediction, rows.a, replicate_count)


def prepare_equalized_odds(inputs: Inputs) -> Job:
    """The point estimate of EO."""
    from fairlearn.metrics import equalized_odds_difference

    rows = generate_rows(inputs.size)
    return partial(equalized_odds_difference, rows.y, rows.prediction, sensitive_features=rows.a)


class StoredScores(BaseEstimator):
    """An estimator whose input is already its score."""

    def fit(self, x: Any, y: Any) -> StoredScores:
        self.is_fitted_ = True
        return self

    def predict(self, x: Any) -> Array:
        return np.asarray(x)[:, 0]


def prepare_thresholds(inputs: Inputs) -> Job:
    """Fit thresholds for equalized odds on the validation rows, and write the test predictions."""
    import pandas as pd  # type: ignore[import-untyped]
    from fairlearn.postprocessing import ThresholdOptimizer

    path = ensure_directory(generated.write_predictions, inputs) / "predictions.csv"

    def fit_and_predict() -> None:
        table = pd.read_csv(path)
        validation, test = (table[table.split == name] for name in ("validation", "test"))
        optimizer = ThresholdOptimizer(
            estimator=StoredScores(),
            constraints="equalized_odds",
            objective="balanced_accuracy_score",
            predict_method="predict",
        )
        optimizer.fit(validation[["score"]], validation.y, sensitive_features=validation.a)
        prediction = optimizer.predict(test[["score"]], sensitive_features=test.a)
        test.assign(prediction=prediction).to_csv("thresholds.csv")

    return fit_and_predict


def prepare_roc_curve(inputs: Inputs) -> Job:
    """The ROC curve, from which a threshold is one lookup."""
    rows = generate_rows(inputs.size)
    return partial(roc_curve, rows.y, rows.score)
