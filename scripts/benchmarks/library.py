"""The jobs of the Python entry points. Each function prepares inputs, and returns what is timed."""

from functools import partial
from pathlib import Path
from typing import Any

import sklearn
import torch
from sklearn.linear_model import LogisticRegression
from torch import Tensor, nn

import data
import metrics
import tadet
import train

from . import inputs as generated
from . import training
from .inputs import MAX_EO, Inputs, generate_features, generate_rows
from .measuring import Job

CPU = torch.device("cpu")
SMALL_VIT = train.MODEL_CONFIGS["vit"]["small"]
BATCH_SIZE = 128
LOSS_CALL_COUNT = 100
INTERVAL_DRAW_COUNT = 20  # fairlearn would take minutes for the default of 2,000.


def prepare_fit(inputs: Inputs) -> Job:
    """One epoch of the small preset on decoded images, with a checkpoint and no validation."""
    split = training.make_random_split(inputs.size, SMALL_VIT["image_size"], CPU)
    model = tadet.ViT(**SMALL_VIT)
    method = tadet.Baseline(model, split.y, split.a, select="last")
    stage = training.make_stage("small")
    return partial(train.fit, model, method, split, stage, Path("checkpoint.pt"), lambda _: {})


def prepare_load_dataset(inputs: Inputs) -> Job:
    """Decode and hash the faces into an empty cache."""
    faces = generated.ensure_directory(generated.write_faces, inputs)
    task, protected = generated.TASK, generated.PROTECTED
    return partial(data.load_dataset, faces, task, protected, SMALL_VIT["image_size"])


def prepare_load(inputs: Inputs) -> Job:
    """Load a ViT of the paper's width, with `inputs.size` layers."""
    tadet.save(tadet.ViT(layers=inputs.size), "model.pt")
    return partial(tadet.load, "model.pt")


def generate_image_batches(image_count: int) -> tuple[Tensor, ...]:
    """Return batches of random inputs for the small preset."""
    side = SMALL_VIT["image_size"]
    return torch.rand(image_count, 3, side, side).split(BATCH_SIZE)


def prepare_model_predict(inputs: Inputs) -> Job:
    """Score preprocessed images with the small preset's model."""
    model = tadet.ViT(**SMALL_VIT)
    batches = generate_image_batches(inputs.size)
    return lambda: [model.predict(x) for x in batches]


def prepare_tadet_loss(inputs: Inputs) -> Job:
    """The forward and backward pass on the queries of the paper's model."""
    criterion = tadet.TadetLoss(width=512, heads=8, class_token=0)
    q = torch.randn(inputs.size, 197, 512, requires_grad=True)
    cells = torch.arange(inputs.size) % 4
    return lambda: criterion(q, cells // 2, cells % 2).total().backward()


def prepare_make_loss(inputs: Inputs) -> Job:
    """Build the loss `odds`, and run `LOSS_CALL_COUNT` forward and backward passes."""
    rows = generate_rows(inputs.size)
    y, a = torch.tensor(rows.y), torch.tensor(rows.a)
    logits = torch.randn(inputs.size, 2, requires_grad=True)

    def run_passes() -> None:
        criterion = tadet.make_loss("odds", y, a)
        for _ in range(LOSS_CALL_COUNT):
            criterion(logits, y, a).backward()

    return run_passes


def prepare_metrics(inputs: Inputs) -> Job:
    """The point estimate of EO."""
    rows = generate_rows(inputs.size)
    return partial(metrics.equalized_odds, rows.y, rows.prediction, rows.a)


def prepare_intervals(inputs: Inputs) -> Job:
    """The confidence intervals, from `INTERVAL_DRAW_COUNT` replicates."""
    rows = generate_rows(inputs.size)
    return partial(metrics.intervals, rows.y, rows.prediction, rows.a, INTERVAL_DRAW_COUNT)


def prepare_audit(inputs: Inputs) -> Job:
    """Audit predicted classes against a constraint on EO."""
    rows = generate_rows(inputs.size)
    return partial(tadet.audit, rows.y, rows.prediction, sensitive_features=rows.a, max_eo=MAX_EO)


def prepare_select_threshold(inputs: Inputs) -> Job:
    """Select the threshold for a sensitivity of 90%."""
    rows = generate_rows(inputs.size)
    return partial(tadet.select_threshold, rows.y, rows.score, sensitivity=0.9)


def prepare_scorer(inputs: Inputs) -> Job:
    """Score a fitted logistic regression, as one fold of a search does."""
    rows = generate_rows(inputs.size)
    sklearn.set_config(enable_metadata_routing=True)
    x = rows.score[:, None]
    model = LogisticRegression().fit(x, rows.y)
    return lambda: tadet.scorer(MAX_EO)(model, x, rows.y, sensitive_features=rows.a)


def prepare_slices(inputs: Inputs) -> Job:
    """Search for slices in random features."""
    rows = generate_rows(inputs.size)
    return partial(tadet.slices, rows.y, rows.prediction, generate_features(rows))


def prepare_fair_classifier(inputs: Inputs) -> Job:
    """Fit under a constraint on EO, and predict the same rows."""
    rows = generate_rows(inputs.size)
    x = generate_features(rows)
    return lambda: tadet.FairClassifier(MAX_EO).fit(x, rows.y, sensitive_features=rows.a).predict(x)


def build_linear_model_and_loader(row_count: int) -> tuple[nn.Linear, list[Any]]:
    """Return a fitted linear classifier, whose forward pass is negligible, and batches for it."""
    rows = generate_rows(row_count)
    x = generate_features(rows)
    model = nn.Linear(generated.FEATURE_COUNT, 1)
    direction = x[rows.y == 1].mean(axis=0) - x[rows.y == 0].mean(axis=0)
    weight = torch.tensor(direction[None])
    model.load_state_dict({"weight": weight, "bias": -weight @ torch.tensor(x.mean(axis=0))})
    columns = [torch.tensor(values).split(BATCH_SIZE) for values in (x, rows.y, rows.a)]
    return model, list(zip(*columns, strict=True))


def prepare_audit_model(inputs: Inputs) -> Job:
    """Run a linear model, and audit it against a constraint on EO."""
    return partial(tadet.audit_model, *build_linear_model_and_loader(inputs.size), max_eo=MAX_EO)


def prepare_refit_head(inputs: Inputs) -> Job:
    """Refit a linear model under a constraint on EO."""
    return partial(tadet.refit_head, *build_linear_model_and_loader(inputs.size), max_eo=MAX_EO)
