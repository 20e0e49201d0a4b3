"""A comparison's finished runs: their metrics over the seeds, and their changes from a control."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from .. import stats
from ..run_storage import RunRecord, finished
from ..stats.bootstrap import compute_t_margin
from ..torchless import Array, metrics
from ..verdicts import BALANCED_ACCURACY, EQUALIZED_ODDS


@dataclass(eq=False)
class RunGroup:
    """The runs of one configuration, one for each seed, and its loss weights."""

    directories: list[Path]
    weights: dict[str, float] = field(default_factory=dict)

    @cached_property
    def records(self) -> list[RunRecord]:
        """The runs that left a model."""
        return [RunRecord.read(directory) for directory in self.directories if finished(directory)]

    @cached_property
    def predictions(self) -> list[metrics.Predictions]:
        """The test predictions of each of `records`."""
        return [record.load_split() for record in self.records]

    @property
    def is_complete(self) -> bool:
        """Whether every seed left a model."""
        return len(self.records) == len(self.directories)

    @property
    def diverged_count(self) -> int:
        """The number of runs that diverged, with or without leaving a model."""
        return len(self.directories) - sum(not record.divergence for record in self.records)

    @property
    def constant_count(self) -> int:
        """The number of runs that predict one class for every test image."""
        return sum(len(np.unique(p.prediction)) == 1 for p in self.predictions)

    def get_values(self, metric: str, split: str = "test") -> Array:
        """Return each seed's `metric`, or NaN for all if a run left no model.

        The mean of only the surviving seeds would be biased in the method's favor.
        """
        if not self.is_complete:
            return np.full(len(self.directories), math.nan)
        return np.array([record.get_metric(split, metric) for record in self.records])

    def get_mean(self, metric: str, split: str = "test") -> float:
        """Return the mean of `get_values`."""
        return float(self.get_values(metric, split).mean())

    def get_standard_deviation(self, metric: str) -> float | None:
        """Return the sample standard deviation on the test split, or None for one seed."""
        return float(self.get_values(metric).std(ddof=1)) if len(self.directories) > 1 else None

    def estimate_mean(self, metric: str) -> metrics.Estimate:
        """Return the mean test `metric`, with an interval for the test data and the seeds."""
        estimates = [
            stats.ModelEvaluation(p, record.names).estimates[metric]
            for p, record in zip(self.predictions, self.records, strict=True)
        ]
        value, low, high = np.mean(estimates, axis=0)
        margin = compute_t_margin(self.get_values(metric))
        bounds = [value - math.hypot(value - low, margin), value + math.hypot(high - value, margin)]
        return metrics.make_estimate(value, bounds)


@dataclass(eq=False)
class MethodResult:
    """One row of the table: the runs at the selected weights, every candidate, and the control."""

    label: str
    runs: RunGroup
    candidates: list[RunGroup] = field(default_factory=list)
    control_label: str = ""
    control_runs: RunGroup | None = None

    @cached_property
    def changes(self) -> dict[str, metrics.Estimate]:
        """Each metric's change from the control. Empty if a run is missing on either side."""
        if self.control_runs and self.control_runs.is_complete and self.runs.is_complete:
            return estimate_changes(self.runs, self.control_runs)
        return {}


class SettingResult(NamedTuple):
    """The results of one (task, protected) setting. The first method is its baseline."""

    title: str
    names: metrics.Names
    methods: list[MethodResult]


def estimate_changes(runs: RunGroup, controls: RunGroup) -> dict[str, metrics.Estimate]:
    """Return each metric's mean change from `controls`, with images paired by file name.

    Raises:
        ValueError: If two runs have different test images.
    """
    reference = controls.predictions[0]

    def align_group(group: RunGroup) -> list[Array]:
        aligned = []
        for directory, predictions in zip(group.directories, group.predictions, strict=True):
            try:
                aligned.append(stats.align_predictions(predictions, reference).prediction)
            except ValueError as error:
                problem = f"Cannot pair {directory} with {controls.directories[0]}"
                raise ValueError(f"{problem}: {error}") from None
        return aligned

    befores = align_group(controls)
    afters = align_group(runs)
    names = controls.records[0].names
    return stats.change_over_seeds(
        reference.y, befores, afters, reference.a, names=names, person=reference.person
    )


def compute_threshold_curve(runs: RunGroup) -> Array:
    """Return the (101, 2) mean (BA, EO) as one threshold moves through the score percentiles.

    The result is empty for more than two classes, which have no single threshold.
    """
    curves = []
    for p in map(stats.grouped, runs.predictions):
        if p.score is None or p.score.ndim > 1:
            return np.zeros((0, 2))
        thresholds = np.quantile(p.score, np.linspace(0, 1, 101))
        cells = [metrics.compute_cell_recalls(p.y, p.score > t, p.a) for t in thresholds]
        recalls, sizes = zip(*cells, strict=True)
        values = metrics.compute_metrics(np.stack(recalls), sizes[0])
        curves.append(np.stack([values[BALANCED_ACCURACY], values[EQUALIZED_ODDS]], axis=1))
    return np.mean(curves, axis=0)
