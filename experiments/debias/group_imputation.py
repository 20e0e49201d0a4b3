"""Stochastic imputation of the protected group, for attributes that few rows have.

Imputed groups are used for fitting only. No verdict depends on them.
"""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

import tadet

from ..console import track_progress
from ..torchless import Array
from .labels import LabelTensors
from .logistic_solver import LogisticSolver
from .readers import Ridge, TokenView

SUFFICIENT_CELL_SIZE = 200  # With this many labeled rows in every cell, nothing is imputed.
MAX_LABELED_ROWS = 3000  # The time of the dual ridge regression is cubic in its rows.


class _DualSolution(NamedTuple):
    """A kernel ridge regression's coefficients and its leave-one-out residuals, (n, groups)."""

    coefficients: Tensor
    residuals: Tensor


def is_mostly_unknown(groups: Tensor | Array) -> bool:
    """Return whether fewer than half of the group indices `groups` are known."""
    return 2 * int((groups >= 0).sum()) < len(groups)


def impute_groups(tokens: TokenView, labels: LabelTensors) -> LabelTensors:
    """Return `labels` with every group filled in, for each attribute that is mostly unknown.

    A group is sampled from its predicted distribution. The most probable group would make the
    groups look more separable than they are.
    """
    attributes = []
    for a, cell_counts in zip(labels.a, labels.count_cells(), strict=True):
        if is_mostly_unknown(a) and cell_counts.min() < SUFFICIENT_CELL_SIZE:
            probabilities = _predict_group_probabilities(tokens, labels, a, cell_counts.shape[1])
            sampled_groups = torch.multinomial(probabilities, 1)[:, 0]
            a = torch.where(a >= 0, a, sampled_groups)
        attributes.append(a)
    return replace(labels, a=torch.stack(attributes))


def _predict_group_probabilities(
    tokens: TokenView, labels: LabelTensors, a: Tensor, group_count: int
) -> Tensor:
    """Return P(group | tokens, class), (n, groups), by Platt scaling of ridge scores."""
    labeled = (a >= 0).nonzero()[:, 0]
    labeled = labeled[torch.randperm(len(labeled))[:MAX_LABELED_ROWS]]
    scores = _compute_ridge_scores(tokens, labeled, F.one_hot(a[labeled], group_count).float())
    features = torch.cat([scores, F.one_hot(labels.y, labels.class_count)], dim=1)
    head = LogisticSolver(features[labeled], a[labeled], group_count, 1 / len(labeled)).fit()
    return tadet.probabilities(head.score(features))


def _compute_ridge_scores(tokens: TokenView, labeled: Tensor, targets: Tensor) -> Tensor:
    """Return every row's ridge scores, (n, groups). The `labeled` rows' are leave-one-out."""
    features = tokens.read_rows(labeled).flatten(1)
    mean = features.mean(dim=0)
    scale = 1 / (features.std(dim=0).clamp(min=1e-6) * features.shape[1] ** 0.5)
    standardized = (features - mean) * scale
    kernel = (standardized @ standardized.T + 1).double()  # The constant is the intercept.
    solutions = [
        _solve_dual_ridge(kernel, targets.double(), penalty)
        for penalty in track_progress(Ridge.l2_penalties, "Imputing groups", unit="penalty")
    ]
    best = min(solutions, key=lambda solution: float(solution.residuals.square().sum()))

    coefficients = best.coefficients.float()
    weight = standardized.T @ coefficients
    chunk_scores = [
        ((chunk.flatten(1) - mean) * scale) @ weight
        for _, chunk in tokens.iterate_chunks("Imputing groups")
    ]
    scores = torch.cat(chunk_scores) + coefficients.sum(dim=0)
    return scores.index_copy(0, labeled, targets - best.residuals.float())


def _solve_dual_ridge(kernel: Tensor, targets: Tensor, penalty: float) -> _DualSolution:
    """Solve a kernel ridge regression, with its leave-one-out residuals in closed form."""
    inverse = torch.linalg.inv(kernel + penalty * torch.eye(len(kernel)))
    coefficients = inverse @ targets
    return _DualSolution(coefficients, coefficients / inverse.diagonal()[:, None])
