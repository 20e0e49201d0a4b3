"""The candidate decision rules, one for each penalty weight, with cross-validated metrics.

A metric that only just satisfies its constraint here would violate it on new people half the time.
So a candidate is *feasible* only if it satisfies each constraint by a margin of standard errors.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tadet import metrics

from ..console import track_progress
from ..linear_models import LinearHead
from ..verdicts import (
    BALANCED_ACCURACY,
    EQUALIZED_ODDS,
    WORST_GROUP_ACCURACY,
    Budget,
    Constraint,
    ConstraintType,
    Evaluation,
    build_statistic,
)
from .decision_rule import DecisionRulePath, fit_calibrator
from .labels import LabelTensors
from .rate_penalties import (
    build_floor_penalties,
    compute_max_shortfall,
    find_logit_shift,
    get_margin,
)

GAP_WEIGHTS = (0, 1, 2, 3, 4, 6, 8, 11, 15, 22, 35, 70)
FOLD_COUNT = 4
BOOTSTRAP_REPLICATES = 500
# Stored format: the keys of `CandidateMetrics.gaps` and `.floors` begin with these words.
RATE_KEY_PREFIXES = {
    ConstraintType.GROUP_GAP: "Gap in",
    ConstraintType.GROUP_MINIMUM: "Least",
    ConstraintType.POOLED_MINIMUM: "Pooled",
}


class CandidateMetrics(NamedTuple):
    """A candidate's out-of-fold metrics, each for the attribute on which it is worst.

    Stored format: the field names are keys in results.json and in `FairClassifier.frontier_`.
    """

    equalized_odds: float
    balanced_accuracy: float
    worst_group_accuracy: float
    error: float  # The standard error of `equalized_odds`.
    shortfall: float  # The largest violation of a constraint plus its margin, or 0 if feasible.
    meets_limits: bool  # Whether the constraints are satisfied without their margins.
    gaps: dict[str, float]  # The gaps in rates that the budget constrains.
    floors: dict[str, float]  # The minima of rates that the budget constrains.


class Candidate(NamedTuple):
    """A decision rule that was fitted on all rows, and its cross-validation."""

    name: str
    rule: LinearHead
    out_of_fold_score: Tensor
    metrics: CandidateMetrics

    def to_dict(self) -> dict[str, Any]:
        """Return the name and the metrics, as results.json stores them."""
        return {"name": self.name, **self.metrics._asdict()}


class _AttributeSummary(NamedTuple):
    """A candidate's metrics for one attribute, which are ordered by EO."""

    equalized_odds: float
    balanced_accuracy: float
    worst_group_accuracy: float
    standard_error: float  # Of `equalized_odds`.


class Fold(NamedTuple):
    """One fold of the decision rule's cross-validation."""

    is_held_out: Tensor  # (n,)
    features: Tensor  # (n, features): the rule's input, from models that excluded those rows.


# Takes a rule and its out-of-fold score. Returns the score that the deployed rule would give.
ScoreCorrection = Callable[[LinearHead, Tensor], Tensor]


def assign_held_out_masks(labels: LabelTensors, seed: int) -> list[Tensor]:
    """Return a mask, (n,), of the held-out rows of each fold."""
    fold_indices = labels.assign_folds(FOLD_COUNT, seed)
    return [fold_indices == k for k in range(FOLD_COUNT)]


def fit_unconstrained_candidate(
    folds: Sequence[Fold], features: Tensor, labels: LabelTensors, budget: Budget
) -> Candidate:
    """Fit and cross-validate the calibrator. The arguments are those of `fit_rule_candidates`."""
    calibrators = [fit_calibrator(*_select_training_rows(fold, labels)) for fold in folds]
    score = _predict_out_of_fold(folds, calibrators)
    calibrator = fit_calibrator(features, labels)
    return Candidate("plain", calibrator, score, evaluate_scores(score, labels, budget))


def fit_rule_candidates(
    folds: Sequence[Fold],
    features: Tensor,
    labels: LabelTensors,
    budget: Budget,
    correct_score: ScoreCorrection = lambda rule, score: score,
) -> list[Candidate]:
    """Fit and cross-validate one decision rule for each of `GAP_WEIGHTS`.

    Args:
        folds: The folds of the cross-validation.
        features: The input of the rules that are fitted on all rows, (n, features).
        labels: The labels of the rows.
        budget: The constraints.
        correct_score: Accounts for a deployment that only approximates a rule.
    """
    fold_paths = [DecisionRulePath(*_select_training_rows(fold, labels), budget) for fold in folds]
    rule_path = DecisionRulePath(features, labels, budget)
    candidates = []
    for gap_weight in track_progress(GAP_WEIGHTS, "Fitting decision rules", unit="rule"):
        score = _predict_out_of_fold(folds, [path.fit(gap_weight) for path in fold_paths])
        rule = rule_path.fit(gap_weight)
        shift = find_logit_shift(rule_path.floor_penalties, correct_score(rule, score))
        rule = rule._replace(bias=rule.bias + shift)
        score = correct_score(rule, score + shift)
        name = _format_candidate_name(rule_path, gap_weight)
        candidates.append(Candidate(name, rule, score, evaluate_scores(score, labels, budget)))
    return candidates


def _select_training_rows(fold: Fold, labels: LabelTensors) -> tuple[Tensor, LabelTensors]:
    """Return the features and the labels of the rows that `fold` does not hold out."""
    return fold.features[~fold.is_held_out], labels.select_rows(~fold.is_held_out)


def _predict_out_of_fold(folds: Sequence[Fold], heads: Sequence[LinearHead]) -> Tensor:
    """Score each fold's held-out rows with its head, and restore the order of the rows."""
    scores = [
        head.score(fold.features[fold.is_held_out]) for fold, head in zip(folds, heads, strict=True)
    ]
    row_indices = torch.cat([fold.is_held_out.nonzero()[:, 0] for fold in folds])
    return torch.cat(scores)[row_indices.argsort()]


def _format_candidate_name(rule_path: DecisionRulePath, gap_weight: float) -> str:
    """Return the name under which results.json lists the rule, such as "odds 35"."""
    penalty_name = "odds" if rule_path.odds_penalty else "gaps"
    name = f"{penalty_name} {gap_weight:g}" if gap_weight else "equal cells"
    return f"{name}, with floors" if rule_path.floor_penalties else name


def build_evaluations(score: Tensor, labels: LabelTensors, draws: int = 2000) -> list[Evaluation]:
    """Return an evaluation of `score` for each attribute, with `draws` bootstrap replicates."""
    return [
        Evaluation(names, {"model": predictions}, draws=draws)
        for names, predictions in zip(labels.names, labels.build_predictions(score), strict=True)
    ]


def evaluate_scores(score: Tensor, labels: LabelTensors, budget: Budget) -> CandidateMetrics:
    """Return the metrics of the classes that `score` predicts, and their distance from `budget`."""
    evaluations = build_evaluations(score, labels, BOOTSTRAP_REPLICATES)
    floors = build_floor_penalties(labels, budget)
    violations = [0.0]
    shortfalls = [0.0, compute_max_shortfall(floors, score)]
    gaps: dict[str, float] = {}
    minima: dict[str, float] = {}
    for evaluation in evaluations:
        for constraint in budget.constraints:
            statistic = build_statistic(constraint, evaluation)
            violation = _compute_violation(constraint, statistic.value)
            violations.append(violation)
            if constraint.rate and constraint.type.is_minimum:  # Its margin is in `floors`.
                key = _format_rate_key(constraint)
                minima[key] = min(minima.get(key, 1), statistic.value)
                continue
            standard_error = np.nan_to_num(statistic.standard_error)
            shortfalls.append(violation + get_margin(budget) * standard_error)
            if constraint.rate:
                key = _format_rate_key(constraint)
                gaps[key] = max(gaps.get(key, 0), statistic.value)

    summaries = [_summarize_attribute(evaluation) for evaluation in evaluations]
    least_fair = max(summaries)
    return CandidateMetrics(
        equalized_odds=least_fair.equalized_odds,
        balanced_accuracy=float(np.min([s.balanced_accuracy for s in summaries])),
        worst_group_accuracy=float(np.min([s.worst_group_accuracy for s in summaries])),
        error=least_fair.standard_error,
        shortfall=round(float(max(shortfalls)), 6),
        meets_limits=bool(max(violations) <= 1e-9),
        gaps=gaps,
        floors=minima,
    )


def _summarize_attribute(evaluation: Evaluation) -> _AttributeSummary:
    """Return the observed metrics for one attribute, without computing their intervals."""
    bootstrap = evaluation.last.bootstrap
    values = {}
    for metric in (EQUALIZED_ODDS, BALANCED_ACCURACY, WORST_GROUP_ACCURACY):
        samples = bootstrap.get_samples(metric)
        values[metric] = float(metrics.compute_metrics(samples.observed[0], samples.sizes)[metric])
    return _AttributeSummary(
        **values, standard_error=bootstrap.compute_standard_error(EQUALIZED_ODDS)
    )


def _compute_violation(constraint: Constraint, value: float) -> float:
    """Return the signed distance of `value` beyond the constraint's limit, or 1 if it is NaN."""
    violation = value - constraint.value if constraint.type.is_gap else constraint.value - value
    return float(np.nan_to_num(violation, nan=1))


def _format_rate_key(constraint: Constraint) -> str:
    """Return the stored key of a constrained rate, such as "Gap in recall:mel"."""
    class_suffix = f":{constraint.class_name}" if constraint.class_name else ""
    return f"{RATE_KEY_PREFIXES[constraint.type]} {constraint.metric}{class_suffix}"
