"""The two linear steps from the base learners' scores to a class.

The meta-learner of the stacking ensemble gives a probability for each cell. The decision rule is
linear in those probabilities, which is the form of the most accurate classifier under equalized
odds (Hardt et al. 2016).
"""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

import tadet

from ..linear_models import LinearHead
from ..torchless import Array
from ..verdicts import Budget
from .labels import LabelTensors
from .logistic_solver import LogisticSolver, compute_probabilities
from .rate_penalties import EqualizedOddsPenalty, build_floor_penalties, build_gap_penalties

L2_PRIOR_ROWS = 20.0  # The L2 penalty is this number divided by the number of rows.
SOFT_RATE_LOGIT_SCALE = 6.0  # At this deviation of the logits, a soft rate is near the hard one.
FLOOR_LOSS_WEIGHT = 200.0  # Leaves a soft rate about 0.005 short, which the logit shift corrects.
MIN_SCALE_RATIO = 0.25  # The logits may shrink to this fraction of their unpenalized scale.
SCALE_LOSS_WEIGHT = 30


def fit_meta_learner(cell_scores: Tensor, labels: LabelTensors) -> LinearHead:
    """Fit a cell-balanced logistic regression to the cells of each attribute, and concatenate them.

    Args:
        cell_scores: The base learners' out-of-fold scores, (n, learners·cells).
        labels: The labels of those rows. An attribute's regression omits its unknown groups.
    """
    heads = []
    for a, cell_counts in zip(labels.a, labels.count_cells(), strict=True):
        is_labeled = a >= 0
        y = labels.y[is_labeled]
        groups = a[is_labeled]
        solver = LogisticSolver(
            cell_scores[is_labeled],
            y * cell_counts.shape[1] + groups,
            class_count=cell_counts.numel(),
            l2_penalty=L2_PRIOR_ROWS / len(y),
            sample_weights=tadet.cell_weights(cell_counts, "equal-cell")[y, groups],
        )
        heads.append(solver.fit())
    weight = torch.cat([head.weight for head in heads])
    bias = torch.cat([head.bias for head in heads])
    return LinearHead(weight, bias)


def compute_stacked_features(
    cell_logits: Tensor, class_count: int, group_counts: Sequence[int]
) -> Tensor:
    """Return the decision rule's input, from the meta-learner's `cell_logits`, (B, cells).

    For each attribute, it has the probability of each cell and the log probability of each class.
    """
    features = []
    for logits in cell_logits.split([class_count * count for count in group_counts], dim=1):
        log_probabilities = logits.log_softmax(dim=1)
        class_log_probabilities = log_probabilities.unflatten(1, (class_count, -1)).logsumexp(dim=2)
        features += [log_probabilities.exp(), class_log_probabilities]
    return torch.cat(features, dim=1)


def fit_calibrator(features: Tensor, labels: LabelTensors) -> LinearHead:
    """Fit an unweighted logistic regression, whose probabilities are those of the population."""
    return LogisticSolver(features, labels.y, labels.class_count, 1 / len(features)).fit()


def compute_logit_scale(score: Array) -> tuple[float, Array]:
    """Return the deviation of `score`, (logits, n), as a binary log odds; and its gradient."""
    centered = score - score.mean(axis=1, keepdims=True)
    factor = 1 / (score.shape[1] - 1)
    if len(score) > 1:
        centered -= centered.mean(axis=0)
        factor *= 4 / len(score)
    scale = float(np.sqrt(factor * np.vdot(centered, centered) + 1e-6))
    return scale, factor / scale * centered


class DecisionRulePath:
    """The regularization path of the decision rule over the weight of the gap penalty.

    Each fit is warm-started from the previous one, so call `fit` with increasing weights.

    Args:
        features: The stacked features of the training rows, (n, features).
        labels: The labels of those rows.
        budget: Decides which gaps and floors are penalized. With no gap in a rate, EO is.
    """

    def __init__(self, features: Tensor, labels: LabelTensors, budget: Budget) -> None:
        sample_weights = labels.compute_sample_weights()
        l2_penalty = L2_PRIOR_ROWS / len(features)
        self.solver = LogisticSolver(
            features, labels.y, labels.class_count, l2_penalty, sample_weights
        )
        self.is_true_class = (labels.y.numpy() == np.arange(labels.class_count)[:, None]).astype(
            float
        )
        self.gap_penalties = build_gap_penalties(labels, budget)
        self.floor_penalties = build_floor_penalties(labels, budget)
        penalizes_odds = budget.max_eo is not None or not self.gap_penalties
        self.odds_penalty = EqualizedOddsPenalty(labels) if penalizes_odds else None
        self.head = self.solver.fit()
        self.unpenalized_scale, _ = compute_logit_scale(self.solver.compute_score())

    def fit(self, gap_weight: float) -> LinearHead:
        """Return the rule that minimizes the cell-balanced cross-entropy plus the penalties."""
        if gap_weight or self.floor_penalties:
            self.head = self.solver.fit(partial(self.compute_penalty, gap_weight))
        return self.head

    def compute_penalty(self, gap_weight: float, score: Array) -> tuple[float, Array]:
        """Return the penalties on `score`, (logits, n), with a scale barrier; and the gradient."""
        # The soft rates use logits of a fixed deviation. Otherwise a strong penalty would only
        # shrink them: each soft recall would approach 0.5, and the hard gaps would remain.
        scale, scale_gradient = compute_logit_scale(score)
        normalized = SOFT_RATE_LOGIT_SCALE / scale * score
        probabilities = compute_probabilities(normalized)
        loss, gradient = self._compute_probability_loss(gap_weight, probabilities)
        gradient -= (gradient * probabilities).sum(axis=0)  # The Jacobian of the softmax.
        gradient = (gradient * probabilities)[-len(score) :]

        scale_shortfall = max(0, MIN_SCALE_RATIO - scale / self.unpenalized_scale)
        loss += SCALE_LOSS_WEIGHT * scale_shortfall**2
        scale_derivative = -2 * SCALE_LOSS_WEIGHT * scale_shortfall / self.unpenalized_scale
        scale_derivative -= np.vdot(gradient, normalized) / scale
        return loss, SOFT_RATE_LOGIT_SCALE / scale * gradient + scale_derivative * scale_gradient

    def _compute_probability_loss(
        self, gap_weight: float, probabilities: Array
    ) -> tuple[float, Array]:
        """Return the weighted sum of the soft error, the gaps and the floors; and its gradient."""
        true_class_probability = (probabilities * self.is_true_class).sum(axis=0)
        loss = 2 * (1 - self.solver.row_weights @ true_class_probability)
        true_class_gradient = -2 * self.solver.row_weights
        if self.odds_penalty:
            odds_loss, odds_gradient = self.odds_penalty(true_class_probability)
            loss += 2 * gap_weight * odds_loss
            true_class_gradient += 2 * gap_weight * odds_gradient
        gradient = self.is_true_class * true_class_gradient
        terms = [(gap, gap.compute_gap_loss, 2 * gap_weight) for gap in self.gap_penalties]
        terms += [
            (floor, floor.compute_floor_loss, FLOOR_LOSS_WEIGHT) for floor in self.floor_penalties
        ]
        for penalty, compute_loss, weight in terms:
            rate_loss, rate_gradient = compute_loss(probabilities[penalty.class_index])
            loss += weight * rate_loss
            gradient[penalty.class_index] += weight * rate_gradient
        return loss, gradient
