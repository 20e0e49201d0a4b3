"""The scalars of a run's training history, which its curves and TensorBoard show."""

import math
from collections.abc import Sequence
from pathlib import Path

from .. import extras
from .files import Record


def collect_scalars(history: Sequence[Record]) -> dict[str, list[float]]:
    """Return each loss term and metric by epoch, under tags such as "loss/task".

    A value is NaN in an epoch that lacks it. Counts, and the values of each cell, are omitted.
    """
    scalars: dict[str, list[float]] = {}
    for index, record in enumerate(history):
        training = {"adversary_balanced_accuracy": record.get("adversary_balanced_accuracy")}
        sections = {"loss": record["loss"], "train": training, "validation": record["validation"]}
        for section, values in sections.items():
            for name, value in values.items():
                if isinstance(value, float) and not math.isnan(value):
                    tag = f"{section}/{name}"
                    scalars.setdefault(tag, [math.nan] * len(history))[index] = value
    return scalars


def write_tensorboard_log(run_directory: Path, history: Sequence[Record]) -> None:
    """Replace the events in `run_directory`/tensorboard, so that each epoch is there once."""
    if not history:
        return
    tensorboard = extras.require("torch.utils.tensorboard", "tensorboard")
    for path in run_directory.glob("tensorboard/*.tfevents.*.tadet"):
        path.unlink(missing_ok=True)
    with tensorboard.SummaryWriter(
        run_directory / "tensorboard", filename_suffix=".tadet"
    ) as writer:
        for tag, values in collect_scalars(history).items():
            for epoch, value in enumerate(values, start=1):
                writer.add_scalar(tag, value, epoch)
