"""The steps that fit a `FairModel`. Only the last depends on the budget, and it is the fastest.

validate_training_data(model.max_channel_count, labels)
ensemble = fit_base_learners(model.base_learners, tokens, labels, FitOptions(seed=0))
selection = fit_decision_rule(model, ensemble, labels, Budget(max_eo=0.05), seed=0)
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

import tadet

from ..console import log, track_progress
from ..linear_models import LinearHead
from ..reports import debias_notes
from ..stats import format_class_name
from ..tabular.encoding import MAX_TRAINING_CELL_COUNT, check_cell_count
from ..verdicts import Budget, evaluate_constraints
from .candidates import (
    Candidate,
    Fold,
    assign_held_out_masks,
    build_evaluations,
    evaluate_scores,
    fit_rule_candidates,
    fit_unconstrained_candidate,
)
from .decision_rule import compute_stacked_features, fit_meta_learner
from .group_imputation import impute_groups
from .labels import LabelTensors
from .model import FairModel
from .rate_penalties import get_margin
from .readers import BaseLearner, FitOptions, Ridge, TokenView
from .selection import compute_selection_costs, select_candidate, serialize_frontier

MAX_FEATURE_COUNT = 16_384  # `Ridge` holds a few square matrices of this size, of 1 GB each.
MIN_LABELED_PEOPLE = 2 * Ridge.fold_count


class CrossFitResult(NamedTuple):
    """What the decision rule needs from the fitted base learners."""

    cell_scores: Tensor  # (n, learners·cells), each from the fold models that excluded that row.
    groups: Tensor  # (attributes, n): the groups that they were fitted on, imputed ones included.


class Selection(NamedTuple):
    """The outcome of `fit_decision_rule`."""

    unconstrained: Candidate
    selected: Candidate
    frontier: list[dict[str, Any]]
    met: bool | None  # Whether the budget is met out of fold by its margin. None with no budget.
    has_imputed_groups: bool
    notes: list[str]


@contextmanager
def use_seed(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Seed the generators of the CPU and of `device`, and restore their states afterwards."""
    accelerators = [device] if device and device.type != "cpu" else []
    device_type = accelerators[0].type if accelerators else "cuda"
    with torch.random.fork_rng(accelerators, device_type=device_type):
        # `torch.manual_seed` would also reseed the accelerators that are not restored.
        torch.default_generator.manual_seed(seed)
        for accelerator in accelerators:
            state = torch.Generator(accelerator).manual_seed(seed).get_state()
            torch.get_device_module(accelerator).set_rng_state(state, accelerator)
        yield


@contextmanager
def use_torch_defaults() -> Iterator[None]:
    """Enable gradients, and compute in float32 on the CPU, whatever the caller has set."""
    caller_dtype = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    # A device context intercepts every torch call, so it is entered only if it has an effect.
    is_on_cpu = torch.get_default_device().type == "cpu"
    try:
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            nullcontext() if is_on_cpu else torch.device("cpu"),
            torch.autocast("cpu", enabled=False),
        ):
            yield
    finally:
        torch.set_default_dtype(caller_dtype)


def validate_training_data(feature_count: int, labels: LabelTensors) -> None:
    """Check that a model with `feature_count` inputs can be cross-fitted on `labels`.

    Raises:
        ValueError: If there are too many cells or features, a class is in fewer than two groups,
            or too few people have a known group.
    """
    for group_count in labels.group_counts:
        check_cell_count(labels.class_count, group_count, MAX_TRAINING_CELL_COUNT)
    if feature_count > MAX_FEATURE_COUNT:
        raise ValueError(
            f"There are {feature_count:,} features, but at most {MAX_FEATURE_COUNT:,} are "
            "supported. Reduce their dimension first, for example with PCA."
        )
    for names, cell_counts in zip(labels.names, labels.count_cells(), strict=True):
        for k, class_counts in enumerate(cell_counts):
            if class_counts.count_nonzero() < 2:
                raise ValueError(
                    f"{format_class_name(names, k)} is in fewer than two groups of "
                    f"{names.protected}, so its gap is undefined. Merge or exclude that class."
                )
    for names, a in zip(labels.names, labels.a.numpy(), strict=True):
        person_count = len(np.unique(labels.person_ids[a >= 0]))
        if person_count < MIN_LABELED_PEOPLE:
            raise ValueError(
                f"Only {person_count} people have a known {names.protected}, but cross-fitting "
                f"needs at least {MIN_LABELED_PEOPLE}."
            )


def validate_budget(budget: Budget, classes: Sequence[str]) -> None:
    """Check that a decision rule can change each constrained rate, and that its class exists.

    Raises:
        ValueError: If a rate depends on scores, as the AUC does, or its class is not in `classes`.
    """
    for constraint in budget.constraints:
        if not constraint.rate:
            continue
        if not constraint.rate.count_terms:
            raise ValueError(
                f"A decision rule cannot change {constraint.metric}, which depends on the scores. "
                "Check that constraint with an audit."
            )
        constraint.find_class_index(classes)


@torch.enable_grad()
def fit_base_learners(
    learners: Sequence[BaseLearner], tokens: TokenView, labels: LabelTensors, options: FitOptions
) -> CrossFitResult:
    """Impute any mostly unknown groups, and cross-fit the base `learners` in place."""
    ridge = next(learner for learner in learners if isinstance(learner, Ridge))
    with use_seed(options.seed):
        labels = impute_groups(tokens.select_span(ridge.span), labels)

    cell_scores = []
    for index, learner in enumerate(learners):
        log.info(f"Fitting base learner {index + 1} of {len(learners)} on {len(labels):,} rows")
        learner_tokens = tokens.select_span(learner.span)
        folds = labels.assign_folds(learner.fold_count, options.seed + index)
        with use_seed(options.seed + index, options.device):
            learner.fit(learner_tokens, labels, folds, options)
        with torch.no_grad():
            out_of_fold = [
                tadet.gather_rows(learner(chunk), folds[indices])
                for indices, chunk in learner_tokens.iterate_chunks("Scoring out of fold")
            ]
        cell_scores.append(torch.cat(out_of_fold))
    return CrossFitResult(torch.cat(cell_scores, dim=1), labels.a)


@torch.no_grad()
def predict_cell_scores(model: FairModel, tokens: TokenView) -> Tensor:
    """Return the base learners' scores, (n, learners·cells), for rows outside the training set."""
    chunks = tokens.iterate_chunks("Scoring")
    return torch.cat([model.compute_cell_scores(chunk) for _, chunk in chunks])


@torch.enable_grad()
def fit_decision_rule(
    model: FairModel, cross_fit: CrossFitResult, labels: LabelTensors, budget: Budget, seed: int
) -> Selection:
    """Fit the meta-learner, the calibrator and the decision rule of `model` in place.

    Args:
        model: A model whose base learners are fitted.
        cross_fit: The result of fitting them.
        labels: The observed labels. Imputed groups train the rule, but cannot meet a budget.
        budget: The constraints.
        seed: Seed of the candidates' cross-validation.
    """
    cell_scores = cross_fit.cell_scores
    training_labels = replace(labels, a=cross_fit.groups)

    def compute_features(meta_learner: LinearHead) -> Tensor:
        cell_logits = meta_learner.score(cell_scores)
        return compute_stacked_features(cell_logits, labels.class_count, labels.group_counts)

    folds = []
    held_out_masks = assign_held_out_masks(training_labels, seed)
    for is_held_out in track_progress(held_out_masks, "Fitting the meta-learner", unit="fold"):
        fold_labels = training_labels.select_rows(~is_held_out)
        fold_learner = fit_meta_learner(cell_scores[~is_held_out], fold_labels)
        folds.append(Fold(is_held_out, compute_features(fold_learner)))
    meta_learner = fit_meta_learner(cell_scores, training_labels)
    features = compute_features(meta_learner)
    unconstrained = fit_unconstrained_candidate(folds, features, training_labels, budget)
    rules = fit_rule_candidates(folds, features, training_labels, budget)
    candidates = [unconstrained, *rules]
    selected = select_candidate(candidates, budget, labels.class_count)
    meta_learner.copy_into(model.stack)
    unconstrained.rule.copy_into(model.calibration)
    selected.rule.copy_into(model.rule)
    model.eval()
    return build_selection(candidates, selected, cross_fit, labels, budget)


def build_selection(
    candidates: Sequence[Candidate],
    selected: Candidate,
    cross_fit: CrossFitResult,
    labels: LabelTensors,
    budget: Budget,
) -> Selection:
    """Check the `selected` candidate against `budget`, and describe its alternatives.

    Args:
        candidates: The unconstrained classifier, followed by those of `fit_rule_candidates`.
        selected: One of `candidates`.
        cross_fit: The result of fitting the base learners.
        labels: The observed labels.
        budget: The constraints.
    """
    has_imputed_groups = not labels.a.equal(cross_fit.groups)
    notes = [debias_notes.IMPUTED_GROUPS_NOTE] if has_imputed_groups else []
    met = None
    if budget.constraints:
        score = selected.out_of_fold_score
        is_feasible = not selected.metrics.shortfall
        if is_feasible and has_imputed_groups:
            is_feasible = not evaluate_scores(score, labels, budget).shortfall
        # The verdict also rejects a model that only guesses, and cells that are too small.
        verdict = evaluate_constraints(build_evaluations(score, labels), budget)
        met = is_feasible and bool(verdict.met)
        costs = compute_selection_costs(candidates, selected, labels.class_count)
        notes += debias_notes.list_out_of_fold_notes(verdict)
        notes += debias_notes.list_cost_notes(costs, get_margin(budget))
    frontier = serialize_frontier(candidates, selected)
    return Selection(candidates[0], selected, frontier, met, has_imputed_groups, notes)
