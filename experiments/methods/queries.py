"""Diagnostics for TADeT: L_q falls if the queries align, but also if they merely shrink."""

from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

import tadet
from tadet import data

from ..tables.dataset import Dataset

MAX_SAMPLE_SIZE = 512


class QueryStatistics(NamedTuple):
    """The size of a model's queries between groups and within cells."""

    distance: float  # L_q
    spread: float  # `query_spread`


def query_spread(q: Tensor, y: Tensor, a: Tensor, classes: int = 2, groups: int = 2) -> Tensor:
    """Return the root mean square of Eq. 4's distance from an image's queries to its cell's mean.

    Args:
        q: Queries (B, M, N + 1, D).
        y, a: Classes and groups (B,).
        classes, groups: Their counts.
    """
    means, _ = tadet.cell_means(q, y, a, classes, groups)
    deviations = q - means[y, a]  # (B, M, N + 1, D)
    return deviations[:, :, :-1].square().sum(dim=2).mean(dim=0).sqrt().mean()


def measure_queries(method: tadet.Method, model: tadet.Model, split: data.Split) -> QueryStatistics:
    """Measure the queries that `method` aligns, on evenly spaced examples of `split`."""
    rows = torch.linspace(0, len(split) - 1, min(len(split), MAX_SAMPLE_SIZE)).long()
    batches = split.batches(64, rows)
    q = torch.cat([model.evaluate(x, **method.model_options).q for x, _, _ in batches])
    y = split.y[rows]
    a = split.a[rows]
    distance = tadet.query_loss(q, y, a, method.classes, method.groups)
    spread = query_spread(q, y, a, method.classes, method.groups)
    return QueryStatistics(distance.item(), spread.item())


def record_initial_queries(method: Any, model: tadet.Model, split: data.Split) -> None:
    """Store the statistics from before training on `method`. This is TADeT's `prepare` hook."""
    method.initial_queries = measure_queries(method, model, split)


def compare_queries(
    method: Any, model: tadet.Model, dataset: Dataset, directory: Path
) -> dict[str, Any]:
    """Return the statistics before and after training. This is TADeT's `inspect` hook."""
    before = method.initial_queries
    after = measure_queries(method, model, dataset.train)
    findings = {
        "query_distance_between_groups": (
            f"{before.distance:.3g} before, {after.distance:.3g} after"
        ),
        "query_spread_within_cells": f"{before.spread:.3g} before, {after.spread:.3g} after",
    }
    if after.spread >= before.spread / 2:
        return findings
    # The distance has been multiplied by the product of these two factors.
    shrinkage = after.spread / before.spread
    alignment = after.distance / max(shrinkage * before.distance, 1e-30)
    if shrinkage < alignment or after.spread == 0:
        findings["warning"] = (
            "The queries have shrunk more than they have aligned, so a low L_q does not indicate "
            "fairness. Judge by EO, or lower --beta."
        )
    return findings
