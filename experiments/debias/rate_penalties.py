"""Differentiable penalties on the groups' rates, and the threshold shift that enforces a floor.

A rate is *soft* if it is computed from predicted probabilities, and not from predicted classes.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

import tadet

from ..stats.class_weights import compute_class_weights
from ..torchless import Array
from ..verdicts import Budget, Constraint, ConstraintType
from .labels import LabelTensors

MARGIN_STANDARD_ERRORS = 1.5
THRESHOLD_COUNT = 400  # The approximate number of quantiles that the threshold search tries.
THRESHOLD_BATCH_SIZE = 32


def get_margin(budget: Budget) -> float:
    """Return the number of standard errors by which a candidate must satisfy each constraint."""
    return 2 * MARGIN_STANDARD_ERRORS if budget.strict else MARGIN_STANDARD_ERRORS


class EqualizedOddsPenalty:
    """`tadet.odds_penalty`, summed over the attributes, with the work on `labels` done once."""

    def __init__(self, labels: LabelTensors) -> None:
        self.nonempty_masks = [counts.numpy() > 0 for counts in labels.count_cells()]
        self.averaging_matrices = []  # For each attribute, (cells, n): the mean over each cell.
        for a, cell_mask in zip(labels.a, labels.build_cell_masks(), strict=True):
            membership = (cell_mask.T & (a >= 0)).contiguous().numpy()
            cell_sizes = membership.sum(axis=1, keepdims=True).clip(min=1)
            self.averaging_matrices.append(membership / cell_sizes)

    def __call__(self, true_class_probability: Array) -> tuple[float, Array]:
        """Return the penalty on the squared gaps in soft recall, and its gradient, (n,)."""
        penalty = 0.0
        gradient = np.zeros_like(true_class_probability)
        for averaging, is_nonempty in zip(
            self.averaging_matrices, self.nonempty_masks, strict=True
        ):
            class_count, group_count = is_nonempty.shape
            recall = (averaging @ true_class_probability).reshape(class_count, group_count)
            are_both_nonempty = is_nonempty[:, :, None] & is_nonempty[:, None]
            gaps = (recall[:, :, None] - recall[:, None]) * are_both_nonempty
            pair_count = class_count * group_count * (group_count - 1)
            penalty += 2 * np.vdot(gaps, gaps) / pair_count
            gradient += (8 / pair_count * gaps.sum(axis=2).ravel()) @ averaging
        return penalty, gradient


class RatePenalty:
    """One constraint on a rate, evaluated in the groups of one attribute.

    Args:
        constraint: A gap in, or a floor on, a rate that depends only on the predicted classes.
        labels: The labels of the n rows that will be scored.
        a: Their group indices, (n,), with -1 for an unknown group.
        margin: The number of standard errors by which a floor must be exceeded.
    """

    def __init__(
        self, constraint: Constraint, labels: LabelTensors, a: Tensor, margin: float
    ) -> None:
        assert constraint.rate and constraint.rate.count_terms
        count_terms = constraint.rate.count_terms
        self.constraint = constraint
        self.margin = margin
        self.class_index = constraint.find_class_index(labels.names[0].classes)
        y, groups = labels.y.numpy(), a.numpy()
        # A label sheet samples the classes unequally, so a row has its class's inverse rate.
        row_weights = np.nan_to_num(compute_class_weights(y, groups, labels.class_count))[y]
        membership = (groups == np.unique(groups[groups >= 0])[:, None]) * row_weights

        def compute_row_terms(prediction: float) -> Array:
            is_positive = (y == self.class_index).astype(float)
            numerator, denominator = count_terms(is_positive, np.full(len(y), prediction))
            weighted_denominator = membership * denominator
            return np.stack(
                [membership * numerator, weighted_denominator, membership * weighted_denominator]
            )

        # Each of the three sums in `compute_rates` is affine in the predictions.
        negative_terms, positive_terms = compute_row_terms(0), compute_row_terms(1)
        self.offsets = negative_terms.sum(axis=2, keepdims=True)  # (3, groups, 1)
        self.slopes = positive_terms - negative_terms  # (3, groups, n)
        denominator_masks = negative_terms[1] + positive_terms[1] > 0
        design_effects = [_compute_design_effect(labels.person_ids[m]) for m in denominator_masks]
        self.design_effects = np.array(design_effects)[:, None]

    def compute_shortfalls(self, predicted: Tensor) -> Tensor:
        """Return the floor plus its margin, minus each rate, (groups, m), for predictors (n, m)."""
        rates, totals, squared_totals = self.compute_rates(predicted.double().numpy())
        targets, _ = self._compute_targets(totals, squared_totals)
        return torch.from_numpy(targets - rates)

    def compute_gap_loss(self, probability: Array) -> tuple[float, Array]:
        """Return the mean squared gap in the soft rate, and its gradient in `probability`, (n,)."""
        rates, totals, _ = self.compute_rates(probability[:, None])
        deviations = rates - rates.mean()
        factor = 2 / (len(rates) - 1)
        rate_derivatives = np.stack([1 / totals, -rates / totals, np.zeros_like(rates)])
        gradient = self._backpropagate(2 * factor * deviations * rate_derivatives)
        return factor * np.vdot(deviations, deviations), gradient

    def compute_floor_loss(self, probability: Array) -> tuple[float, Array]:
        """Return the squared hinge loss of the soft shortfalls, and its gradient, (n,)."""
        rates, totals, squared_totals = self.compute_rates(probability[:, None])
        targets, margins = self._compute_targets(totals, squared_totals)
        shortfalls = np.maximum(targets - rates, 0)
        # A margin is proportional to √squared_total / total.
        derivatives = np.stack(
            [-1 / totals, (rates - margins) / totals, margins / squared_totals / 2]
        )
        return np.vdot(shortfalls, shortfalls), self._backpropagate(2 * shortfalls * derivatives)

    def compute_rates(self, predicted: Array) -> tuple[Array, Array, Array]:
        """Return each rate, and its denominator's sum of weights and of squares, (groups, m)."""
        sums = self.offsets + self.slopes @ predicted
        totals, squared_totals = np.maximum(sums[1:], 1e-6)
        return sums[0] / totals, totals, squared_totals

    def _compute_targets(self, totals: Array, squared_totals: Array) -> tuple[Array, Array]:
        """Return the floor plus its margin; and that margin, or 0 where it is clipped."""
        floor = self.constraint.value
        effective_sizes = totals**2 / squared_totals / self.design_effects  # Kish's formula.
        margins = self.margin * np.sqrt(floor * (1 - floor) / np.maximum(effective_sizes, 1))
        is_unbounded = (effective_sizes > 1) & (floor + margins < 1)
        return np.minimum(floor + margins, 1), margins * is_unbounded

    def _backpropagate(self, sum_derivatives: Array) -> Array:
        """Return the gradient in the predictions, from the derivatives in the three sums."""
        return sum_derivatives.ravel() @ self.slopes.reshape(sum_derivatives.size, -1)


def _compute_design_effect(person_ids: Array) -> float:
    """Return Kish's design effect, assuming that the rows of a person are perfectly correlated."""
    _, cluster_sizes = np.unique(person_ids, return_counts=True)
    if not cluster_sizes.size:
        return 1.0
    return float(cluster_sizes @ cluster_sizes / cluster_sizes.sum())


def build_gap_penalties(labels: LabelTensors, budget: Budget) -> list[RatePenalty]:
    """Return a penalty for each of the budget's gaps in a rate, for each attribute."""
    return [
        RatePenalty(constraint, labels, a, get_margin(budget))
        for constraint in budget.constraints
        if constraint.type is ConstraintType.GROUP_GAP
        for a in labels.a
    ]


def build_floor_penalties(labels: LabelTensors, budget: Budget) -> list[RatePenalty]:
    """Return a penalty for each of the budget's floors on a rate: pooled, or for each attribute."""
    margin = get_margin(budget)
    penalties = []
    for constraint in budget.constraints:
        if constraint.type is ConstraintType.POOLED_MINIMUM:
            penalties.append(RatePenalty(constraint, labels, torch.zeros_like(labels.y), margin))
        elif constraint.type is ConstraintType.GROUP_MINIMUM:
            penalties += [RatePenalty(constraint, labels, a, margin) for a in labels.a]
    return penalties


def compute_max_shortfall(floors: Sequence[RatePenalty], score: Tensor) -> float:
    """Return the largest shortfall of any group under the classes that `score` predicts."""
    y_pred = tadet.decide(score)[:, None]
    shortfalls = [
        floor.compute_shortfalls((y_pred == floor.class_index).float()) for floor in floors
    ]
    return max((float(shortfall.max()) for shortfall in shortfalls), default=0)


def find_logit_shift(floors: Sequence[RatePenalty], score: Tensor) -> Tensor:
    """Return the smallest offset to `score` that satisfies `floors`, or else comes nearest.

    This is threshold moving, by a grid search for one class at a time.
    """
    is_binary = score.ndim == 1
    logits = torch.stack([0 * score, score], dim=1) if is_binary else score.clone()
    shift = torch.zeros(logits.shape[1])
    for k in sorted({floor.class_index for floor in floors}):
        best_other_logit = logits.index_fill(1, torch.tensor(k), -torch.inf).amax(dim=1)
        class_floors = [floor for floor in floors if floor.class_index == k]
        shift[k] = _search_offset(class_floors, logits[:, k] - best_other_logit)
        logits[:, k] += shift[k]
    return shift[1:] - shift[:1] if is_binary else shift


def _search_offset(floors: Sequence[RatePenalty], logit_margins: Tensor) -> Tensor:
    """Return the offset to one class's `logit_margins`, (n,), with the least worst shortfall."""
    stride = max(1, len(logit_margins) // THRESHOLD_COUNT)
    offsets = 1e-4 - logit_margins.sort().values[::stride]
    # Ascending in magnitude, since `argmin` takes the first of equal values.
    offsets = torch.cat([torch.zeros(1), offsets[offsets.abs().argsort()]])
    worst_shortfalls = []
    for batch in offsets.split(THRESHOLD_BATCH_SIZE):
        predicted = (logit_margins[:, None] + batch > 0).float()
        shortfalls = torch.cat([floor.compute_shortfalls(predicted) for floor in floors])
        worst_shortfalls.append(shortfalls.amax(dim=0).clamp(min=0))
    return offsets[torch.cat(worst_shortfalls).argmin()]
