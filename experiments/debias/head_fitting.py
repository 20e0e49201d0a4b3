"""Refits a network's last linear layer, which is called its head, under fairness constraints.

              ┌─ the original head ─── class scores ─┐
    features ─┴─ ridge regression ──── cell scores ──┴─ decision rule ─ class

Every step is linear, so their product is a head of the original shape. A penalty on all the
features would overfit the rows that it is fitted on. On a few cross-fitted scores, it generalizes.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

import tadet

from ..linear_models import LinearHead
from ..reports import refit_notes
from ..verdicts import Budget
from . import pipeline
from .candidates import (
    Candidate,
    Fold,
    assign_held_out_masks,
    evaluate_scores,
    fit_rule_candidates,
)
from .labels import LabelTensors
from .readers import FitOptions, Ridge, TokenView
from .selection import select_replacement

ORIGINAL_CANDIDATE = "original"
MIN_RELATIVE_DEVIATION = 0.25  # Of a feature, as a fraction of the median feature's.


class HeadFormat(NamedTuple):
    """How a network computes its logits, and how they relate to the engine's score.

    Attributes:
        score_matrix: Maps logits to the score, (1 or classes, logits). Its rows are orthogonal.
        dtype: The precision of the head's computation.
    """

    score_matrix: Tensor
    dtype: torch.dtype

    def round_values(self, values: Tensor) -> Tensor:
        """Return `values` rounded to `dtype`, in float32."""
        return values.to(self.dtype).float()

    def compute_score(self, head: LinearHead, features: Tensor) -> Tensor:
        """Return the score, (n,) or (n, classes), of the logits that the network would compute."""
        weight, bias = map(self.round_values, head)
        logits = self.round_values(torch.addmm(bias, features, weight.T))
        return (logits @ self.score_matrix.T).squeeze(1)


@dataclass(frozen=True)
class HeadFit:
    """The result of `fit_head`.

    Attributes:
        selection: The candidates. `selection.unconstrained` is the original head.
        original: The parameters of the original head, in float32.
        head: The parameters of the selected head, with a zero bias if the layer has none.
        head_format: The relation of their logits to the classes.
    """

    selection: pipeline.Selection
    original: LinearHead
    head: LinearHead
    head_format: HeadFormat

    def compute_score(self, features: Tensor) -> Tensor:
        """Return the selected head's score of `features`, for `tadet.decide`."""
        return self.head_format.compute_score(self.head, features)

    def compute_original_score(self, features: Tensor) -> Tensor:
        """Return the original head's score of `features`, for `tadet.decide`."""
        return self.head_format.compute_score(self.original, features)

    @torch.no_grad()
    def copy_into(self, layer: nn.Linear) -> None:
        """Overwrite the parameters of `layer`, which equals the layer that was fitted."""
        if self.head is self.original:  # Float32 would round the parameters of a float64 layer.
            return
        layer.weight.copy_(self.head.weight)
        if layer.bias is not None:
            layer.bias.copy_(self.head.bias)


class _HeadRidge(Ridge):
    """A `Ridge` that does not amplify a unit which is almost never active."""

    def fit_standardization(self, tokens: TokenView, sample_weights: Tensor) -> None:
        """Standardize, with a lower bound on each deviation."""
        super().fit_standardization(tokens, sample_weights)
        if self.scale.any():
            self.scale.clamp_(max=self.scale[self.scale > 0].median() / MIN_RELATIVE_DEVIATION)


class _ConstantFit(NamedTuple):
    """A linear function of the features that is about 1, which replaces an absent bias."""

    weight: Tensor  # (1, features)
    generalization_error: Tensor  # (n, 1): its out-of-fold minus its in-sample values.


@dataclass(frozen=True)
class _RuleFolding:
    """Converts a decision rule on the base learners' scores to a head on the features."""

    features: Tensor
    base_learners: LinearHead  # From the features to the rule's input.
    rule_inputs: Tensor  # Its output for `features`.
    head_format: HeadFormat
    constant: _ConstantFit | None

    def build_head(self, rule: LinearHead) -> LinearHead:
        """Return the head that is nearest to `rule` in the network's format."""
        weight = rule.weight @ self.base_learners.weight
        bias = self._compute_bias(rule)
        if self.constant:
            weight = weight + bias[:, None] * self.constant.weight
        score_matrix = self.head_format.score_matrix
        pseudoinverse = score_matrix.T / score_matrix.square().sum(dim=1)
        weight = pseudoinverse @ weight
        rounded_weight = self.head_format.round_values(weight)
        if self.constant:
            return LinearHead(rounded_weight, weight.new_zeros(len(weight)))
        mean_rounding_error = (weight - rounded_weight) @ self.features.mean(dim=0)
        bias = pseudoinverse @ bias + mean_rounding_error
        return LinearHead(rounded_weight, self.head_format.round_values(bias))

    def correct_score(self, rule: LinearHead, out_of_fold_score: Tensor) -> Tensor:
        """Add the difference between the head and `rule`, so that the metrics describe the head."""
        head_score = self.head_format.compute_score(self.build_head(rule), self.features)
        error = head_score - rule.score(self.rule_inputs)
        if self.constant:
            error += (self.constant.generalization_error * self._compute_bias(rule)).squeeze(1)
        return out_of_fold_score + error

    def _compute_bias(self, rule: LinearHead) -> Tensor:
        """Return the score that `rule` gives to zero features."""
        return rule.weight @ self.base_learners.bias + rule.bias


def fit_head(
    layer: nn.Linear,
    features: Tensor,
    labels: LabelTensors,
    budget: Budget,
    *,
    seed: int = 0,
    logit_indices: Sequence[int] | None = None,
    dtype: torch.dtype | None = None,
) -> HeadFit:
    """Fit the most accurate head that satisfies `budget` out of fold.

    Args:
        layer: The original head, which is not modified.
        features: Its input, float32 (n, features) on the CPU, for rows that it was not trained on.
        labels: The labels of those rows. With two classes, class 1 is the positive class.
        budget: The constraints.
        seed: Seed of the folds.
        logit_indices: The network's index of each class of `labels`. The default is the same
            index. A network with one logit predicts index 1 where that logit is positive.
        dtype: The precision in which `layer` computes. The default is that of its parameters.

    Raises:
        ValueError: If the labels or `budget` cannot be fitted, or do not suit `layer`.
    """
    pipeline.validate_training_data(features.shape[1], labels)
    pipeline.validate_budget(budget, labels.names[0].classes)
    with pipeline.use_torch_defaults():
        score_matrix = _build_score_matrix(layer.out_features, labels.class_count, logit_indices)
        head_format = HeadFormat(score_matrix, dtype or layer.weight.dtype)
        original = _read_parameters(layer)
        tokens = TokenView(features[:, None].numpy(), np.arange(len(features)))
        ridge = _HeadRidge(0, 1, features.shape[1], labels.class_count * sum(labels.group_counts))
        cross_fit = pipeline.fit_base_learners([ridge], tokens, labels, FitOptions(seed=seed))
        training_labels = replace(labels, a=cross_fit.groups)

        base_learners = _concatenate_base_learners(original, score_matrix, ridge)
        rule_inputs = base_learners.score(features)
        constant = _fit_constant(tokens, features, labels, seed) if layer.bias is None else None
        folding = _RuleFolding(features, base_learners, rule_inputs, head_format, constant)
        scores = torch.cat([rule_inputs[:, : len(score_matrix)], cross_fit.cell_scores], dim=1)
        folds = [Fold(mask, scores) for mask in assign_held_out_masks(training_labels, seed)]
        rules = fit_rule_candidates(folds, scores, training_labels, budget, folding.correct_score)

        original_score = head_format.compute_score(original, features)
        original_metrics = evaluate_scores(original_score, training_labels, budget)
        unchanged = Candidate(ORIGINAL_CANDIDATE, original, original_score, original_metrics)
        candidates = [unchanged, *rules]
        selected = select_replacement(candidates, budget, labels.class_count)
        selection = pipeline.build_selection(candidates, selected, cross_fit, labels, budget)
        if selected is unchanged:
            selection.notes.append(refit_notes.ORIGINAL_KEPT_NOTE)
        head = original if selected is unchanged else folding.build_head(selected.rule)
    return HeadFit(selection, original, head, head_format)


def _build_score_matrix(
    logit_count: int, class_count: int, logit_indices: Sequence[int] | None
) -> Tensor:
    """Return `HeadFormat.score_matrix`."""
    indices = list(range(class_count) if logit_indices is None else logit_indices)
    if max(logit_count, 2) != class_count or sorted(indices) != list(range(class_count)):
        raise ValueError(
            f"The head has {logit_count} outputs, but the labels have {class_count} classes, at "
            f"the indices {indices}. Each class of the model must occur exactly once."
        )
    class_logits = torch.tensor([[0.0], [1.0]]) if logit_count == 1 else torch.eye(logit_count)
    class_logits = class_logits[indices]
    if tadet.count_logits(class_count) == 1:
        return class_logits[1:] - class_logits[:1]
    return class_logits


def _read_parameters(layer: nn.Linear) -> LinearHead:
    """Return a float32 copy of the parameters of `layer` on the CPU. An absent bias is zero."""
    bias = torch.zeros(layer.out_features) if layer.bias is None else layer.bias
    return LinearHead(
        *(p.detach().to("cpu", torch.float32, copy=True) for p in (layer.weight, bias))
    )


def _average_fold_models(ridge: Ridge) -> LinearHead:
    """Return the mean of the fold models of `ridge`, as a map from unstandardized features."""
    weight = ridge.weight.unflatten(1, (ridge.fold_count, -1)).mean(dim=1).T * ridge.scale
    return LinearHead(weight, -weight @ ridge.mean)


def _concatenate_base_learners(
    original: LinearHead, score_matrix: Tensor, ridge: Ridge
) -> LinearHead:
    """Return the map from the features to the original score, followed by the cell scores."""
    cell_head = _average_fold_models(ridge)
    weight = torch.cat([score_matrix @ original.weight, cell_head.weight])
    bias = torch.cat([score_matrix @ original.bias, cell_head.bias])
    return LinearHead(weight, bias)


def _fit_constant(
    tokens: TokenView, features: Tensor, labels: LabelTensors, seed: int
) -> _ConstantFit:
    """Cross-fit a ridge regression from the uncentered `features` to the constant 1."""
    row_count, feature_count = features.shape
    ridge = Ridge(0, 1, feature_count, cell_count=1)
    root_mean_square = features.norm() / features.numel() ** 0.5
    ridge.scale.div_(root_mean_square.clamp(min=1e-30))
    folds = labels.assign_folds(ridge.fold_count, seed)
    sample_weights = torch.full((row_count,), 1 / row_count)
    ridge.fit_targets(tokens, torch.ones(row_count, 1), sample_weights, folds)
    values = ridge(features)  # (n, folds, 1)
    generalization_error = tadet.gather_rows(values, folds) - values.mean(dim=1)
    return _ConstantFit(_average_fold_models(ridge).weight, generalization_error)
