"""Measure by simulation how often each 95% interval contains the population value.

    python scripts/interval_coverage.py [TABLE ...] [--repeats 400] [--draws 2000]

A trial samples one test set from a population with known metrics, and computes its intervals. Cell
sizes vary between trials, except in the cases that are named "fixed". Each table shows the mean
over the trials, in percent.
"""

import argparse
import sys
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import metrics
from experiments import console, stats
from experiments.slices import finding
from experiments.verdicts import Budget, Evaluation, evaluate_constraints

type Array = np.ndarray
type Results = dict[str, float]  # By column heading.
type Trial = Callable[[np.random.Generator, int], Results]  # The integer is the replicate count.

METRIC_HEADINGS = {**metrics.HEADINGS, "worst_group_accuracy": "Worst group"}
ROUNDING_TOLERANCE = 1e-12
MAX_COLUMNS = 10  # A wider table is transposed.


def is_covered(estimate: metrics.Estimate, true_value: float) -> bool:
    """Return whether the interval contains `true_value`. An undefined interval does not."""
    low = estimate.low - ROUNDING_TOLERANCE
    high = estimate.high + ROUNDING_TOLERANCE
    return bool(low <= true_value <= high)


def compute_coverage(estimates: Sequence[metrics.Estimate], true_values: Sequence[float]) -> float:
    """Return the fraction of the intervals that contain their true values."""
    return float(np.mean(list(map(is_covered, estimates, true_values, strict=True))))


# ---- Sampling weights ----
class SamplingDesign(NamedTuple):
    """Unequal sampling of a binary test set, which the rows' weights must undo.

    Attributes:
        inclusion: The probability that a row is sampled, by its class and then its prediction.
        log_deviation: Standard deviation of the logarithm of a further random weight. A person's
            rows share half of its variance.
    """

    inclusion: tuple[tuple[float, float], tuple[float, float]] = ((1, 1), (1, 1))
    log_deviation: float = 0.0

    def sample(
        self, models: Sequence[metrics.Predictions], rng: np.random.Generator
    ) -> list[metrics.Predictions]:
        """Return the sampled rows of the `models`, with inverse probability weights."""
        p = models[0]
        probabilities = np.array(self.inclusion)[p.y, p.prediction]
        person_noise, row_noise = rng.normal(0, self.log_deviation / 2**0.5, (2, len(p.y)))
        weights = np.exp(person_noise[p.person] + row_noise) / probabilities
        is_sampled = rng.random(len(p.y)) < probabilities
        return [stats.select_rows(model._replace(weight=weights), is_sampled) for model in models]


CASE_CONTROL = SamplingDesign(inclusion=((0.2, 0.2), (1, 1)))
TWO_PHASE = SamplingDesign(inclusion=((0.25, 1), (0.25, 1)))  # Few predicted negatives are labeled.
SURVEY = SamplingDesign(log_deviation=0.8)


# ---- Metrics of predicted classes ----
class Population(NamedTuple):
    """The distribution of test sets.

    Attributes:
        cell_weights: Relative frequency of each cell (K, G).
        person_count: Number of people in a test set.
        max_rows: A person's row count is uniform from 1 to this.
        large_cluster_count: Number of people who have 100 rows instead.
        has_correlated_errors: Whether a person's rows share one difficulty.
        has_unknown_group: Whether the last column of the cells is the rows of unknown group.
        has_fixed_sizes: Whether each cell has exactly `cell_weights` people.
        design: The sampling of rows from those people, if it is unequal.
    """

    cell_weights: Array
    person_count: int
    max_rows: int = 1
    large_cluster_count: int = 0
    has_correlated_errors: bool = True
    has_unknown_group: bool = False
    has_fixed_sizes: bool = False
    design: SamplingDesign | None = None

    def get_names(self) -> metrics.Names:
        """Return placeholder names for the classes and the known groups."""
        class_count, column_count = self.cell_weights.shape
        classes = [str(k) for k in range(class_count)]
        groups = [str(g) for g in range(column_count - self.has_unknown_group)]
        return metrics.Names("y", "a", classes, groups)


def sample_rows(population: Population, rng: np.random.Generator) -> tuple[Array, Array, Array]:
    """Sample each row's class, group and person, each (n,)."""
    weights = population.cell_weights
    class_count, group_count = weights.shape
    if population.has_fixed_sizes:
        cells = np.repeat(np.arange(weights.size), weights.ravel())
    else:
        cells = rng.choice(weights.size, population.person_count, p=weights.ravel() / weights.sum())
    row_counts = rng.integers(1, population.max_rows + 1, len(cells))
    row_counts[: population.large_cluster_count] = 100
    person = np.repeat(np.arange(len(cells)), row_counts)
    y, a = np.divmod(cells[person], group_count)
    if population.max_rows > 1:
        # A person can occur in several classes. Resampling from P(y | a) preserves `cell_weights`.
        for g in range(group_count):
            is_resampled = (a == g) & (rng.random(len(y)) < 0.4)
            class_probabilities = weights[:, g] / weights[:, g].sum()
            y[is_resampled] = rng.choice(class_count, is_resampled.sum(), p=class_probabilities)
    return y, a, person


def sample_predictions(
    population: Population, recalls: Sequence[Array], rng: np.random.Generator
) -> list[metrics.Predictions]:
    """Sample one test set, with the predictions of one model for each true recall (K, G)."""
    y, a, person = sample_rows(population, rng)
    class_count, column_count = population.cell_weights.shape
    is_unknown = population.has_unknown_group & (a == column_count - 1)
    group = np.where(is_unknown, -1, a)
    difficulty_indices = person if population.has_correlated_errors else np.arange(len(y))
    shared_difficulty = rng.random(len(y))
    models = []
    for recall in recalls:
        is_shared = rng.random(len(y)) < 0.8  # Real models tend to fail on the same rows.
        difficulty = np.where(is_shared, shared_difficulty, rng.random(len(y)))
        is_correct = difficulty[difficulty_indices] < recall[y, a]
        prediction = np.where(is_correct, y, (y + 1) % class_count)
        models.append(metrics.Predictions(y, group, prediction, person=person))
    return population.design.sample(models, rng) if population.design else models


def compute_true_metrics(population: Population, recall: Array) -> dict[str, Array]:
    """Compute the population metrics of `recall` (..., K, G), independently of metrics.py."""
    weights = population.cell_weights / population.cell_weights.sum()
    known_recall = recall[..., :-1] if population.has_unknown_group else recall
    class_recall = known_recall.mean(axis=-1)
    if population.has_unknown_group:
        unknown_fraction = weights[:, -1] / weights.sum(axis=1)
        class_recall += unknown_fraction * (recall[..., -1] - class_recall)
    return {
        "equalized_odds": np.ptp(known_recall, axis=-1).mean(axis=-1),
        "balanced_accuracy_difference": np.ptp(known_recall.mean(axis=-2), axis=-1),
        "balanced_accuracy": class_recall.mean(axis=-1),
        "accuracy": (recall * weights).sum(axis=(-2, -1)),
        "worst_group_accuracy": known_recall.min(axis=(-2, -1)),
    }


def compute_true_changes(population: Population, before: Array, after: Array) -> dict[str, Array]:
    """Compute each population metric of the recall `after`, minus that of `before`."""
    old = compute_true_metrics(population, before)
    new = compute_true_metrics(population, after)
    return {name: new[name] - old[name] for name in new}


def check_metrics(
    estimates: Mapping[str, metrics.Estimate], true_values: Mapping[str, Array]
) -> Results:
    """Return whether each metric's interval contains its true value, by heading."""
    return {
        heading: is_covered(estimates[name], float(true_values[name]))
        for name, heading in METRIC_HEADINGS.items()
    }


def run_model_trial(
    population: Population, recall: Array, rng: np.random.Generator, draws: int
) -> Results:
    """Check one model's intervals: the five metrics, and the mean over the cells' recalls."""
    models = sample_predictions(population, [recall], rng)
    samples = stats.sample_pooled_bootstrap(models, population.get_names(), draws)
    results = check_metrics(samples.compute_estimates(), compute_true_metrics(population, recall))
    cell_results = []
    for k, estimates in enumerate(stats.estimate_cell_recalls(samples.cells)):
        cell_results += [is_covered(estimate, recall[k, g]) for g, estimate in enumerate(estimates)]
    return results | {"Cell recall": float(np.mean(cell_results))}


def run_unclustered_trial(
    population: Population, recall: Array, rng: np.random.Generator, draws: int
) -> Results:
    """Check the intervals that result if `person` is omitted although people recur."""
    (model,) = sample_predictions(population, [recall], rng)
    estimates = metrics.intervals(model.y, model.prediction, model.a, draws)
    return check_metrics(estimates, compute_true_metrics(population, recall))


def run_change_trial(
    population: Population, before: Array, after: Array, rng: np.random.Generator, draws: int
) -> Results:
    """Check a paired change's intervals, and compare EO's width with a percentile interval's."""
    models = sample_predictions(population, [before, after], rng)
    samples = stats.sample_pooled_bootstrap(models, population.get_names(), draws)
    estimates = samples.compute_changes()
    results = check_metrics(estimates, compute_true_changes(population, before, after))
    eo_replicates = np.ptp(samples.cells.recall, axis=-1).mean(axis=-1)  # (draws, 2)
    low, high = np.quantile(eo_replicates @ [-1, 1], (0.025, 0.975))
    eo_change = estimates["equalized_odds"]
    return results | {"EO width / percentile": (eo_change.high - eo_change.low) / (high - low)}


def run_seed_trial(
    population: Population,
    before: Array,
    after: Array,
    seed_deviation: float,
    rng: np.random.Generator,
    draws: int,
) -> Results:
    """Check the change over three seeds, whose true value is the mean over all possible seeds.

    `seed_deviation` is the standard deviation of each cell's true recall between seeds.
    """
    seed_count = 3
    noise = rng.normal(0, seed_deviation, (5000, *before.shape))
    befores = np.clip(before + noise, 0, 1)
    afters = np.clip(after + noise, 0, 1)
    changes = compute_true_changes(population, befores, afters)
    true_changes = {name: change.mean() for name, change in changes.items()}

    # Disjoint rows of `noise` make the six models independent.
    recalls = [*befores[:seed_count], *afters[-seed_count:]]
    models = sample_predictions(population, recalls, rng)
    predictions = [model.prediction for model in models]
    y, a, person = models[0].y, models[0].a, models[0].person
    estimates = stats.change_over_seeds(
        y, predictions[:seed_count], predictions[seed_count:], a, draws, person=person
    )
    samples = stats.sample_pooled_bootstrap(models, None, draws)
    bootstrap_only = check_metrics(samples.compute_changes(), true_changes)
    return check_metrics(estimates, true_changes) | {"EO without t term": bootstrap_only["EO"]}


def run_int8_trial(
    population: Population, before: Array, after: Array, rng: np.random.Generator, draws: int
) -> Results:
    """Check the cells' simultaneous intervals of `export --int8`, which ignore `draws`."""
    from experiments.export.int8_validation import compute_metric_changes

    float_model, int8_model = sample_predictions(population, [before, after], rng)
    *cell_changes, _ = compute_metric_changes(float_model, int8_model, population.get_names())
    estimates = [cell.change for cell in cell_changes]
    true_changes = (after - before).ravel()
    return {"All cells": all(map(is_covered, estimates, true_changes, strict=True))}


def run_slice_trial(slice_recall: float, rng: np.random.Generator, draws: int) -> Results:
    """Check a reported slice's intervals, which ignore `draws`.

    The one candidate has a fifth of a class of 600 people, and the other rows' recall is 0.9.
    """
    row_count = 600
    rest_recall = 0.9
    is_member = rng.random(row_count) < 0.2
    is_correct = rng.random(row_count) < np.where(is_member, slice_recall, rest_recall)
    inputs = finding.SliceInputs(
        y_true=np.ones(row_count, int),
        y_pred=is_correct.astype(int),
        person_ids=np.arange(row_count),
        get_features=lambda rows: np.zeros((len(rows), 1)),  # Constant, so there are no clusters.
        classes=["no", "yes"],
        column_candidates={"candidate": is_member},
    )
    slices = finding.find_slices(inputs).slices
    if not slices:
        return {"Reported": False}
    return {
        "Reported": True,
        "Slice recall": is_covered(slices[0].recall, slice_recall),
        "Rest recall": is_covered(slices[0].rest, rest_recall),
    }


# ---- Rates, including those that need scores ----
class ScorePopulation(NamedTuple):
    """A binormal model of scores, with equally probable groups.

    Attributes:
        prevalences: P(y = 1) in each group.
        separations: Distance between each group's class means, in standard deviations.
        person_count: Number of people in a test set.
        max_rows: A person's row count is uniform from 1 to this. The rows' correlation is 0.9.
        logit_bias: Offset of the last group's logits. With 0, the model is calibrated.
        threshold: The feature value above which the model predicts class 1.
        sheet_size: The people of each class whose group is known, in one row each. 0 is all rows.
        design: The sampling of rows from those people, if it is unequal.
    """

    prevalences: tuple[float, ...]
    separations: tuple[float, ...]
    person_count: int = 600
    max_rows: int = 1
    logit_bias: float = 0.0
    threshold: float = 0.0
    sheet_size: int = 0
    design: SamplingDesign | None = None

    def predict_rows(self, y: Array, a: Array, noise: Array) -> tuple[Array, Array]:
        """Return the predicted classes and the logits, given standard normal `noise` (n,)."""
        prevalence = np.take(self.prevalences, a)
        separation = np.take(self.separations, a)
        feature = separation * (y - 0.5) + noise
        logit = separation * feature + np.log(prevalence / (1 - prevalence))
        logit += self.logit_bias * (a == len(self.prevalences) - 1)
        return (feature > self.threshold).astype(int), logit


def compute_weighted_rates(y: Array, prediction: Array, logit: Array, weights: Array) -> Results:
    """Compute every rate of class 1 on weighted rows, independently of experiments.stats."""
    order = logit.argsort()
    negative_weights = (weights * (1 - y))[order]
    negative_cdf = negative_weights.cumsum() / negative_weights.sum()
    probability = 1 / (1 + np.exp(-logit))
    bin_errors = np.bincount((10 * probability).astype(int), weights * (probability - y))
    return {
        "recall": np.average(prediction, weights=weights * y),
        "specificity": np.average(1 - prediction, weights=weights * (1 - y)),
        "precision": np.average(y, weights=weights * prediction),
        "npv": np.average(1 - y, weights=weights * (1 - prediction)),
        "selection": np.average(prediction, weights=weights),
        "accuracy": np.average(y == prediction, weights=weights),
        "f1": 2 * weights @ (y * prediction) / (weights @ (y + prediction)),
        "fpr": np.average(prediction, weights=weights * (1 - y)),
        "fnr": np.average(1 - prediction, weights=weights * y),
        "auc": np.average(negative_cdf, weights=(weights * y)[order]),
        "calibration": np.abs(bin_errors).sum() / weights.sum(),
    }


@cache
def compute_true_rates(population: ScorePopulation) -> dict[str, Array]:
    """Compute each rate by quadrature, (G + 1,): in each group, and then over all groups."""
    node_count = 20_000
    group_count = len(population.prevalences)
    nodes = np.array([NormalDist().inv_cdf((i + 0.5) / node_count) for i in range(node_count)])
    y, a, node_indices = np.indices((2, group_count, node_count)).reshape(3, -1)
    prediction, logit = population.predict_rows(y, a, nodes[node_indices])
    prevalence = np.take(population.prevalences, a)
    weights = np.where(y == 1, prevalence, 1 - prevalence)
    masks = [a == g for g in range(group_count)] + [a >= 0]
    rates = [compute_weighted_rates(y, prediction, logit, weights * mask) for mask in masks]
    # Rounding removes the quadrature error from a calibration error that is exactly 0.
    return {name: np.round([values[name] for values in rates], 3) for name in stats.RATES}


def sample_sheet(y: Array, person: Array, size: int, rng: np.random.Generator) -> Array:
    """Return a mask of the rows in a label sheet: `size` of each class, of distinct people."""
    order = rng.permutation(len(y))
    _, first_indices = np.unique(person[order], return_index=True)
    candidates = order[np.sort(first_indices)]
    is_labeled = np.zeros(len(y), bool)
    for k in (0, 1):
        is_labeled[candidates[y[candidates] == k][:size]] = True
    return is_labeled


def sample_evaluation(
    population: ScorePopulation, rng: np.random.Generator, draws: int
) -> Evaluation:
    """Sample one test set with scores, as the input of an audit."""
    person_count = population.person_count
    group_count = len(population.prevalences)
    a = rng.integers(group_count, size=person_count)
    y = rng.binomial(1, np.take(population.prevalences, a))
    row_counts = rng.integers(1, population.max_rows + 1, person_count)
    person = np.repeat(np.arange(person_count), row_counts)
    noise = np.sqrt(0.9) * rng.normal(size=person_count)[person]
    noise += np.sqrt(0.1) * rng.normal(size=len(person))
    prediction, logit = population.predict_rows(y[person], a[person], noise)
    groups = a[person]
    if population.sheet_size:
        groups = np.where(sample_sheet(y[person], person, population.sheet_size, rng), groups, -1)
    model = metrics.Predictions(y[person], groups, prediction, logit, person=person)
    if population.design:
        (model,) = population.design.sample([model], rng)
    names = metrics.Names("y", "a", ["no", "yes"], [str(g) for g in range(group_count)])
    return Evaluation(names, {"model": model}, draws=draws)


def run_rate_trial(population: ScorePopulation, rng: np.random.Generator, draws: int) -> Results:
    """Check each rate's intervals, and whether a limit equal to the true value passes --strict."""
    evaluation = sample_evaluation(population, rng, draws)
    results: Results = {}
    for name, rate in stats.RATES.items():
        if population.sheet_size and name in ("recall", "specificity", "fpr", "fnr"):
            continue  # A label sheet leaves this rate unweighted.
        *true_rates, true_overall_rate = compute_true_rates(population)[name].tolist()
        true_worst = max(true_rates) if rate.is_error else min(true_rates)
        true_gap = max(true_rates) - min(true_rates)
        true_differences = [value - true_rates[0] for value in true_rates[1:]]
        rates = evaluation.last.get_rates(rate, 1)
        differences = rates.estimate_differences(reference=0)[1:]
        results[f"{name}: group"] = compute_coverage(rates.estimate_groups(), true_rates)
        results[f"{name}: gap"] = is_covered(rates.estimate_gap(), true_gap)
        results[f"{name}: difference"] = compute_coverage(differences, true_differences)
        results[f"{name}: worst"] = is_covered(rates.estimate_worst(), true_worst)
        if population.sheet_size:
            continue  # The overall rate has no class weights, and --strict follows from coverage.
        overall = evaluation.last.overall.get_rates(rate, 1).estimate_groups()
        results[f"{name}: overall"] = compute_coverage(overall, [true_overall_rate])
        limit = {name: true_worst}
        at_least, at_most = (None, limit) if rate.is_error else (limit, None)
        budgets = {
            "gap": Budget(max_gap={name: true_gap}, strict=True),
            "worst": Budget(at_least=at_least, at_most=at_most, strict=True),
        }
        for kind, budget in budgets.items():
            verdict = evaluate_constraints([evaluation], budget)
            results[f"{name}: {kind} passes --strict"] = verdict.exit_status == 0
    return results


# ---- Cases. Each array is (K, G), so a binary model's first row is TNR and its second TPR. ----
GAP = np.array([[0.93, 0.72], [0.70, 0.92]])
FAIR = np.full((2, 2), 0.85)
ASYMMETRIC = np.array([[0.2, 0.2], [0.95, 0.95]])
MULTICLASS_GAP = np.array(
    [[0.90, 0.65, 0.80, 0.85, 0.82], [0.88, 0.90, 0.85, 0.92, 0.70], [0.70, 0.62, 0.75, 0.55, 0.88]]
)
MULTICLASS_FAIR = np.full((3, 5), 0.8)
MULTICLASS_SMALL_GAP = (MULTICLASS_GAP + 2 * MULTICLASS_FAIR) / 3
UNKNOWN_EQUAL = np.column_stack([GAP, GAP.mean(axis=1)])
UNKNOWN_LOW = np.column_stack([GAP, [0.2, 0.2]])
UNKNOWN_ASYMMETRIC = np.column_stack([ASYMMETRIC, [0.2, 0.95]])

CELEBA_WEIGHTS = np.array([[1266, 225], [306, 1203]])
UTKFACE_WEIGHTS = np.array(
    [[131, 39, 68, 72, 219], [207, 339, 235, 86, 422], [66, 91, 83, 21, 421]]
)
INDEPENDENT = Population(CELEBA_WEIGHTS, 1000)
MULTICLASS = Population(UTKFACE_WEIGHTS, 2500)
FIXED_3 = Population(np.full((2, 2), 3), 12, has_fixed_sizes=True)
FIXED_12 = Population(np.full((2, 2), 12), 48, has_fixed_sizes=True)
CLUSTERED = Population(np.ones((2, 2)), 600, max_rows=10)
UNCORRELATED = CLUSTERED._replace(has_correlated_errors=False)
LARGE_CLUSTERS = CLUSTERED._replace(max_rows=3, large_cluster_count=12)
FEW_CLUSTERS = CLUSTERED._replace(person_count=60, max_rows=20)
UNKNOWN = Population(np.array([[5, 2, 3], [2, 5, 3]]), 600, has_unknown_group=True)

MODEL_CASES = {
    "gap": (INDEPENDENT, GAP),
    "fair": (INDEPENDENT, FAIR),
    "TPR 0.95, TNR 0.2": (INDEPENDENT, ASYMMETRIC),
    "3 × 5, gap": (MULTICLASS, MULTICLASS_GAP),
    "3 × 5, fair": (MULTICLASS, MULTICLASS_FAIR),
    "fixed cells of 3, gap": (FIXED_3, GAP),
    "fixed cells of 3, fair": (FIXED_3, FAIR),
    "clustered, gap": (CLUSTERED, GAP),
    "clustered, fair": (CLUSTERED, FAIR),
    "clustered, TPR 0.95, TNR 0.2": (CLUSTERED, ASYMMETRIC),
    "clustered, uncorrelated, fair": (UNCORRELATED, FAIR),
    "large clusters, gap": (LARGE_CLUSTERS, GAP),
    "large clusters, fair": (LARGE_CLUSTERS, FAIR),
    "60 people, gap": (FEW_CLUSTERS, GAP),
    "60 people, fair": (FEW_CLUSTERS, FAIR),
    "unknown group, equal recall": (UNKNOWN, UNKNOWN_EQUAL),
    "unknown group, recall 0.2": (UNKNOWN, UNKNOWN_LOW),
    "unknown group, TPR 0.95, TNR 0.2": (UNKNOWN, UNKNOWN_ASYMMETRIC),
}
CHANGE_CASES = {
    "gap halved": (INDEPENDENT, GAP, (GAP + FAIR) / 2),
    "gap closed": (INDEPENDENT, GAP, FAIR),
    "no change, fair": (INDEPENDENT, FAIR, FAIR),
    "TPR and TNR swapped": (INDEPENDENT, ASYMMETRIC, ASYMMETRIC[::-1]),
    "3 × 5, gap closed": (MULTICLASS, MULTICLASS_GAP, MULTICLASS_FAIR),
    "3 × 5, small gap closed": (MULTICLASS, MULTICLASS_SMALL_GAP, MULTICLASS_FAIR),
    "fixed cells of 3, gap closed": (FIXED_3, GAP, FAIR),
    "fixed cells of 12, gap closed": (FIXED_12, GAP, FAIR),
    "clustered, gap closed": (CLUSTERED, GAP, FAIR),
    "clustered, no change": (CLUSTERED, GAP, GAP),
    "clustered, TPR and TNR swapped": (CLUSTERED, ASYMMETRIC, ASYMMETRIC[::-1]),
    "large clusters, gap closed": (LARGE_CLUSTERS, GAP, FAIR),
    "60 people, gap closed": (FEW_CLUSTERS, GAP, FAIR),
    "unknown group, recall 0.2 raised": (UNKNOWN, UNKNOWN_LOW, UNKNOWN_EQUAL),
}
WEIGHTED_POPULATIONS = {
    "case-control": Population(CELEBA_WEIGHTS, 2000, design=CASE_CONTROL),
    "two-phase": Population(CELEBA_WEIGHTS, 2000, design=TWO_PHASE),
    "survey": CLUSTERED._replace(design=SURVEY),
}
WEIGHTED_MODEL_CASES = {
    f"{name}, {model}": (population, recall)
    for name, population in WEIGHTED_POPULATIONS.items()
    for model, recall in [("gap", GAP), ("fair", FAIR)]
}
WEIGHTED_CHANGE_CASES = {
    f"{name}, gap closed": (population, GAP, FAIR)
    for name, population in WEIGHTED_POPULATIONS.items()
}
UNCLUSTERED_CASES = {
    "clustered, fair": (CLUSTERED, FAIR),
    "60 people, fair": (FEW_CLUSTERS, FAIR),
}
SEED_CASES = {
    "no change, SD 0": (INDEPENDENT, GAP, GAP, 0.0),
    "no change, SD 0.04": (INDEPENDENT, GAP, GAP, 0.04),
    "clustered, gap closed, SD 0.02": (CLUSTERED, GAP, FAIR, 0.02),
}
INT8_CASES = {
    "no change": (INDEPENDENT, GAP, GAP),
    "clustered, gap closed": (CLUSTERED, GAP, FAIR),
}
SLICE_CASES = {"recall 0.5": (0.5,), "recall 0.8": (0.8,)}
RATE_CASES = {
    "five groups": (ScorePopulation((0.3,) * 5, (1.5,) * 5, person_count=1000),),
    "clustered": (ScorePopulation((0.15, 0.5), (1.5, 1.5), max_rows=10),),
    "gaps": (ScorePopulation((0.15, 0.5), (1.0, 2.5), logit_bias=1.0),),
    "gaps, 150 people": (ScorePopulation((0.15, 0.5), (1.0, 2.5), 150, logit_bias=1.0),),
    "TPR 0.95, TNR 0.2": (ScorePopulation((0.5, 0.5), (0.8, 0.8), threshold=-1.245),),
}
UNEQUAL = ScorePopulation((0.15, 0.5), (1.0, 2.5), person_count=1500, logit_bias=1.0)
WEIGHTED_RATE_CASES = {
    "case-control": (UNEQUAL._replace(design=CASE_CONTROL),),
    "two-phase": (UNEQUAL._replace(design=TWO_PHASE),),
    "survey": (ScorePopulation((0.15, 0.5), (1.5, 1.5), max_rows=5, design=SURVEY),),
}
SHEET = ScorePopulation((0.41, 0.41), (1.7, 1.7), person_count=2000, sheet_size=100)
SHEET_CASES = {
    "no gap": (SHEET,),
    "gaps": (SHEET._replace(prevalences=(0.15, 0.5), separations=(1.0, 2.5), logit_bias=1.0),),
    "rare class": (SHEET._replace(prevalences=(0.04, 0.1), threshold=1.0),),
    "clustered": (SHEET._replace(prevalences=(0.15, 0.5), person_count=600, max_rows=10),),
    "five groups": (SHEET._replace(prevalences=(0.2,) * 5, separations=(1.5,) * 5),),
}


def bind_cases(run_trial: Callable[..., Results], cases: Mapping[str, tuple]) -> dict[str, Trial]:
    """Bind each case's arguments to `run_trial`."""
    return {name: partial(run_trial, *arguments) for name, arguments in cases.items()}


TABLES = {
    "model": bind_cases(run_model_trial, MODEL_CASES),
    "change": bind_cases(run_change_trial, CHANGE_CASES),
    "unclustered": bind_cases(run_unclustered_trial, UNCLUSTERED_CASES),
    "seeds": bind_cases(run_seed_trial, SEED_CASES),
    "int8": bind_cases(run_int8_trial, INT8_CASES),
    "slices": bind_cases(run_slice_trial, SLICE_CASES),
    "rates": bind_cases(run_rate_trial, RATE_CASES),
    "sheets": bind_cases(run_rate_trial, SHEET_CASES),
    "weighted-model": bind_cases(run_model_trial, WEIGHTED_MODEL_CASES),
    "weighted-change": bind_cases(run_change_trial, WEIGHTED_CHANGE_CASES),
    "weighted-rates": bind_cases(run_rate_trial, WEIGHTED_RATE_CASES),
}


def measure_coverage(trial: Trial, repeats: int, draws: int) -> Results:
    """Run `trial` `repeats` times, and average each column over the trials that return it."""
    rng = np.random.default_rng(0)
    columns = defaultdict(list)
    for _ in range(repeats):
        for heading, value in trial(rng, draws).items():
            columns[heading].append(value)
    return {heading: float(np.mean(values)) for heading, values in columns.items()}


def format_results(title: str, case_results: Mapping[str, Results]) -> str:
    """Return a table in percent, with one row for each case unless it is transposed."""
    widest_results = max(case_results.values(), key=len)
    headings = list(widest_results)
    rows = [[title, *headings]]
    for case, results in case_results.items():
        values = [results.get(heading, np.nan) for heading in headings]
        rows.append([case, *map(console.format_percent, values)])
    if len(headings) > MAX_COLUMNS:
        rows = [list(column) for column in zip(*rows, strict=True)]
    return console.format_table(rows)


def main(argv: Sequence[str] | None = None) -> None:
    """Print the tables that `argv` selects."""
    parser = argparse.ArgumentParser(description="Measure the coverage of the 95% intervals.")
    parser.add_argument("tables", nargs="*", choices=TABLES, help="tables to print (default: all)")
    parser.add_argument("--repeats", type=int, default=400, help="test sets for each case")
    parser.add_argument("--draws", type=int, default=2000, help="bootstrap replicates")
    options = parser.parse_args(argv)
    if options.repeats < 1:
        parser.error(f"--repeats={options.repeats} must be at least 1.")
    if options.draws < 2:
        parser.error(f"--draws={options.draws} must be at least 2.")
    for table in options.tables or TABLES:
        case_results = {}
        for case, trial in TABLES[table].items():
            case_results[case] = measure_coverage(trial, options.repeats, options.draws)
        print(format_results(table, case_results), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
