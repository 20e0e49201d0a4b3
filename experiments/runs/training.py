"""One stage of a run, on the core's `fit`: the method's hooks, validation, and divergence."""

import math
from collections.abc import Callable
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

import tadet
from tadet import Batch, Loss, Method, Model, metrics, train

from .. import stats
from ..console import format_flag, format_percent, log
from ..run_storage import Record, read_results
from ..tables.dataset import Dataset, Split
from .config import Config


class DivergenceError(ValueError):
    """Every epoch of a stage diverged. A comparison catches this, and continues."""


class StageResult(NamedTuple):
    """The outcome of `train_stage`."""

    model: Model
    method: Method
    dataset: Dataset  # As the network prepared it, without the rows that the stage excluded.
    history: list[Record]


class AdversaryAccuracyMeter:
    """Counts a method's adversary's errors in each cell, without synchronizing with the device."""

    def __init__(self, method: Method, device: torch.device) -> None:
        self.counts = torch.zeros(method.counts.numel(), 2, device=device)  # Incorrect, correct.
        method.register_forward_hook(self.update)

    def update(self, method: Method, arguments: tuple[Any, Batch], loss: Loss) -> None:
        """Count one batch. This is a forward hook."""
        _, batch = arguments
        if loss.adversary_logits is not None:
            is_correct = tadet.decide(loss.adversary_logits.detach()) == batch.a
            cells = batch.y * method.groups + batch.a
            ones = torch.ones(len(cells), device=cells.device)
            self.counts.view(-1).index_add_(0, 2 * cells + is_correct, ones)

    def pop_metrics(self) -> Record:
        """Return the mean accuracy over cells since the last call, if there is an adversary."""
        incorrect, correct = self.counts.cpu().T
        accuracy = (correct / (incorrect + correct)).nanmean().item()
        self.counts.zero_()
        return {} if math.isnan(accuracy) else {"adversary_balanced_accuracy": accuracy}


# ---- Messages ----
def describe_divergence(config: Config, history: list[Record], epochs: int) -> str | None:
    """Return the cause, outcome and remedy of any divergence in a stage's first `epochs`."""
    cause = train.describe_divergence(history, epochs)
    if not cause:
        return None
    settings = config.get_method_settings()
    collapsed_records = [record for record in history if record.get("collapsed")]
    if collapsed_records:
        recall = np.array(collapsed_records[-1]["validation"]["recall"], float)
        if (np.nan_to_num(recall).max(axis=1) < stats.MIN_CLASS_RECALL).any():
            cause += " and it almost stopped predicting one class"
    epoch = train.select_epoch(history, settings["select"])
    outcome = f"It keeps epoch {epoch}" if epoch else "No epoch can be selected"
    flags = [format_flag(name) for name in ("alpha", "beta") if settings.get(name)]
    flags.append("--lr" if config.recipe.fresh else "--finetune-lr")
    remedy = f"Lower {' or '.join(flags)}"
    if settings.get("queries") == "raw":
        remedy += ", or try --queries standardised"
    if collapsed_records and settings["balance"] == "none":
        remedy += ". If the classes differ in size, pass --balance equal-class"
    return f"{config.method} diverged: {cause}. {outcome}. {remedy}."


def log_epoch(config: Config, history: list[Record], row_count: int) -> None:
    """Log the last epoch of `history` with its throughput, and warn if it has collapsed."""
    record = history[-1]
    rule = config.get_method_settings()["select"]
    line = train.describe_epoch(config.method, record, config.stage_epochs, rule)
    if "adversary_balanced_accuracy" in record:
        line += f"  adversary BA {format_percent(record['adversary_balanced_accuracy'])}"
    remaining = timedelta(seconds=round(record["seconds"] * (config.stage_epochs - len(history))))
    log.info(f"{line}  {row_count / record['seconds']:,.0f} images/s  {remaining} left")
    if "collapsed" in record:
        log.warning(describe_divergence(config, history, len(history)))


def warn_if_batches_miss_cells(config: Config, method: Method) -> None:
    """Warn if a method that compares cells within a batch will often see too few of them."""
    proportions = method.counts[method.counts > 0] / method.counts.sum()
    cell_count = len(proportions)
    if method.settings.balance == "batches":
        expected_count: float = min(config.batch_size, cell_count)
    else:
        expected_count = (1 - (1 - proportions) ** config.batch_size).sum().item()
    if method.min_batch >= 4 and expected_count < 2 / 3 * cell_count:
        log.warning(
            f"A batch of {config.batch_size} contains about {expected_count:.0f} of the "
            f"{cell_count} cells, and {config.method} compares them within a batch. "
            "Raise --batch-size."
        )


# ---- A stage ----
def predict_split(
    model: Model, split: Split, batch_size: int, dtype: torch.dtype = torch.float32
) -> metrics.Predictions:
    """Call `train.predict`, but allow the empty validation split of a model that is only scored."""
    if len(split):
        return train.predict(model, split, batch_size, dtype)
    labels = split.y.cpu().numpy()
    scores = torch.zeros(0, tadet.count_logits(model.classes)).squeeze(1).numpy()
    return metrics.Predictions(labels, labels, labels, scores, [])


def fill_unknown_groups(split: Split) -> Split:
    """Replace the group −1 with 0. Only a method that never reads the group has such rows."""
    return replace(split, a=split.a.clamp(min=0))


def build_method(config: Config, model: Model, split: Split) -> Method:
    """Build the method for `model`, move both to the device of `split`, and call `prepare`."""
    settings = config.get_method_settings()
    method = config.recipe(model, split.y, fill_unknown_groups(split).a, **settings)
    if not settings.get("adversary_speed"):
        method.speed *= config.network.method_lr_multiplier
    model.to(split.y.device)
    method.to(split.y.device)
    config.capabilities.prepare(method, model, split)
    return method


def build_stage(config: Config) -> train.Stage:
    """Return the schedule of the run's own stage."""
    return train.build_stage(config, config.recipe.fresh)._replace(epochs=config.stage_epochs)


def initialize_stage(
    config: Config, dataset: Dataset, baseline_directory: Path | None
) -> tuple[Model, Method, Dataset]:
    """Return the model, the method and the data of a stage, after the hooks that precede it."""
    network = config.network
    dataset = network.prepare_dataset(dataset)
    if config.drops_unknown:
        dataset = replace(dataset, train=dataset.train.known())
    torch.manual_seed(config.seed)
    if baseline_directory and not config.recipe.fresh:
        model = network.load_model(baseline_directory)
    else:
        model = network.build_model()
    model = config.capabilities.wrap(model, config.get_method_settings())
    method = build_method(config, model, dataset.train)
    if baseline_directory:
        baseline = network.load_model(baseline_directory) if config.recipe.fresh else model
        dataset = config.capabilities.consult(method, baseline.to(dataset.train.y.device), dataset)
    return model, method, dataset


def train_stage(
    config: Config,
    dataset: Dataset,
    directory: Path,
    baseline_directory: Path | None,
    save_progress: Callable[[list[Record]], None],
) -> StageResult:
    """Build the run's model and method, and train them with a checkpoint in `directory`.

    `save_progress` is called with the history before each checkpoint is written.

    Raises:
        DivergenceError: If no epoch can be selected.
    """
    model, method, dataset = initialize_stage(config, dataset, baseline_directory)
    warn_if_batches_miss_cells(config, method)
    device = dataset.train.y.device
    meter = AdversaryAccuracyMeter(method, device)
    initial_ba = 0.0
    if baseline_directory and not config.recipe.fresh:
        initial_ba = read_results(baseline_directory)["validation"]["balanced_accuracy"] or 0.0
    stage = build_stage(config)
    if stage.epochs:
        log.info(train.HYPERPARAMETER_HEADING)
        log.info(train.describe_model(model))
        log.info(train.describe_stage(config.method, config.recipe, stage, vars(method.settings)))

    def validate(history: list[Record]) -> Record:
        dtype = train.select_dtype(device)
        predictions = predict_split(model, dataset.validation, config.batch_size, dtype)
        record: Record = {"epoch": len(history) + 1} | meter.pop_metrics()
        record["validation"] = stats.summarize(predictions, dataset.names)
        if train.has_collapsed(record["validation"], history, initial_ba, model.classes):
            record["collapsed"] = True
        return record

    def report(history: list[Record]) -> None:
        log_epoch(config, history, len(dataset.train))
        save_progress(history)

    split = fill_unknown_groups(dataset.train)
    groups = config.network.get_parameter_groups(model)
    checkpoint = directory / "checkpoint.pt"
    history = train.fit(model, method, split, stage, checkpoint, validate, groups, report=report)
    if stage.epochs:
        if not train.select_epoch(history, method.settings.select):
            raise DivergenceError(describe_divergence(config, history, stage.epochs))
        log.info(train.describe_selection(config.method, history, method.settings.select))
    return StageResult(model, method, dataset, history)
