"""Fairness and accuracy metrics of a classifier across groups, with 95% confidence intervals.

There are K classes and G groups, both numbered from 0. A cell is one (class, group) subgroup, and
its recall is the fraction of its examples that the model classifies correctly. With two classes,
recall is the true positive rate (TPR) in class 1, and the true negative rate (TNR, or 1 − FPR) in
class 0. Metrics are fractions, and an undefined one is NaN, never 0. This file needs only numpy.

>>> y, group = [0, 0, 1, 1, 0, 0, 1, 1], [0, 0, 0, 0, 1, 1, 1, 1]
>>> equalized_odds(y, [0, 1, 1, 1, 0, 0, 0, 1], group)
0.5
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

Array = NDArray[Any]
MAX_CELLS = 5_000
CELL_AXES = (-2, -1)


class Predictions(NamedTuple):
    """One model's outputs on n examples. `score` is (n,) for two classes and (n, K) for more."""

    y: Array
    a: Array
    prediction: Array
    score: Array | None = None
    files: list[str] | None = None
    person: Array | None = None  # Each example's person. With None, all are different people.
    weight: Array | None = None  # Each example's positive sampling weight. With None, all are 1.


class Names(NamedTuple):
    """The names of the task, the protected attribute, and the classes and groups in index order."""

    task: str
    protected: str
    classes: Sequence[str]
    groups: Sequence[str]


def are_indices(array: Array, limit: int) -> bool:
    """Return whether `array` has an integer type, and all its values are in [0, `limit`)."""
    return array.dtype.kind in "iu" and array.min(initial=0) >= 0 and array.max(initial=0) < limit


def validate_labels(**arguments: ArrayLike) -> list[Array]:
    """Return the `arguments` as integer arrays of one length, or raise a ValueError naming one."""
    arrays = [np.asarray(value) for value in arguments.values()]
    for name, array in zip(arguments, arrays, strict=True):
        if array.ndim != 1 or array.shape != arrays[0].shape:
            raise ValueError(f"{name} has the shape {array.shape}. Pass one label for each row.")
        if not (are_indices(array, MAX_CELLS) or np.isin(array, np.arange(MAX_CELLS)).all()):
            hint = f"Threshold scores first, and pass labels of -1 and 1 as `{name} > 0`."
            raise ValueError(f"{name} must hold only 0 and 1, or 0, 1, 2 and so on. {hint}")
    return [array.astype(int, copy=False) for array in arrays]


# ---- The paper's metrics (section 4.1) ----
@np.errstate(invalid="ignore")
def compute_cell_recalls(
    y_true: ArrayLike,
    y_pred: ArrayLike,
    group: ArrayLike,
    names: Names | None = None,
    weights: Array | None = None,
) -> tuple[Array, Array]:
    """Return each cell's recall and size, both (K, G). Without `names`, the labels set K and G.

    With sampling `weights` (n,), a cell's size is the sum of its rows' weights.
    """
    y, prediction, a = validate_labels(y_true=y_true, y_pred=y_pred, group=group)
    class_count = len(names.classes) if names else y.max(initial=1) + 1
    group_count = max(2, len(names.groups)) if names else a.max(initial=1) + 1
    cell_count = class_count * group_count
    if not names and class_count == 2 and (prediction > 1).any():
        raise ValueError("y_pred must hold only 0 and 1, like y_true. Threshold scores first.")
    if (y >= class_count).any() or (a >= group_count).any():
        raise ValueError(f"names has only {class_count} classes and {group_count} groups.")
    if cell_count > MAX_CELLS:
        raise ValueError(f"y_true and group make {cell_count} cells, and the limit is {MAX_CELLS}.")
    cells = y * group_count + a
    correct_weights = y == prediction if weights is None else weights * (y == prediction)
    correct_counts = np.bincount(cells, correct_weights, cell_count)
    sizes = np.bincount(cells, weights, cell_count)
    recall = correct_counts / sizes
    return recall.reshape(-1, group_count), sizes.reshape(-1, group_count)


def compute_binary_metrics(tpr: Array, tnr: Array) -> dict[str, Array]:
    """Compute the paper's metrics from the two groups' rates, each (..., 2). NaN propagates."""
    tpr_gap = tpr[..., 0] - tpr[..., 1]
    tnr_gap = tnr[..., 0] - tnr[..., 1]  # This is −ΔFPR.
    group_balanced_accuracy = (tpr + tnr) / 2
    return {
        "equalized_odds": (np.abs(tpr_gap) + np.abs(tnr_gap)) / 2,
        "balanced_accuracy_difference": np.abs(tpr_gap + tnr_gap) / 2,  # Eq. 6, without its sign.
        "balanced_accuracy": group_balanced_accuracy.mean(axis=-1),
    }


def compute_gap(rates: Array) -> Array:
    """Return the maximum minus the minimum of the last axis, if at least two values are not NaN."""
    spread = np.fmax.reduce(rates, axis=-1) - np.fmin.reduce(rates, axis=-1)
    return np.where(np.isfinite(rates).sum(axis=-1) >= 2, spread, np.nan)


@np.errstate(invalid="ignore")
def nanmean(values: Array, axis: int | tuple[int, ...]) -> Array:
    """Return `np.nanmean`, without its warning when every value is NaN."""
    return np.nansum(values, axis=axis) / np.isfinite(values).sum(axis=axis)


def compute_general_metrics(recall: Array, sizes: Array) -> dict[str, Array]:
    """Generalize `compute_binary_metrics` to `recall` (..., K, G), skipping the empty cells.

    The gaps are undefined unless two classes occur, and each that occurs is in two groups or more.
    """
    groups_per_class = (sizes > 0).sum(axis=1)
    is_comparable = np.count_nonzero(groups_per_class) >= 2 and (groups_per_class != 1).all()
    comparable_recall = recall if is_comparable else np.full(recall.shape, np.nan)
    class_gaps = compute_gap(comparable_recall)  # (..., K)
    group_balanced_accuracy = nanmean(comparable_recall, axis=-2)  # (..., G)
    return {
        "equalized_odds": nanmean(class_gaps, axis=-1),
        "balanced_accuracy_difference": compute_gap(group_balanced_accuracy),
        "balanced_accuracy": nanmean(recall, axis=CELL_AXES),
    }


@np.errstate(invalid="ignore")
def compute_metrics(recall: Array, sizes: Array) -> dict[str, Array]:
    """Compute every metric from the cells' `recall` (..., K, G) and `sizes` (K, G)."""
    if sizes.shape == (2, 2):
        results = compute_binary_metrics(tpr=recall[..., 1, :], tnr=recall[..., 0, :])
        worst_recall = recall.min(axis=CELL_AXES)
    else:
        results = compute_general_metrics(recall, sizes)
        worst_recall = np.fmin.reduce(recall, axis=CELL_AXES)
    results["accuracy"] = np.nansum(recall * sizes, axis=CELL_AXES) / sizes.sum()
    results["worst_group_accuracy"] = worst_recall
    return results


def equalized_odds(y_true: ArrayLike, y_pred: ArrayLike, group: ArrayLike) -> float:
    """Return EO = (|ΔTPR| + |ΔFPR|)/2. In general, the mean over classes of the gap in recall.

    Args:
        y_true, y_pred: The true and the predicted classes (n,), numbered from 0.
        group: The protected groups (n,), numbered from 0.

    Raises:
        ValueError: If the lengths differ, or a label is not a nonnegative integer.
    """
    recall, sizes = compute_cell_recalls(y_true, y_pred, group)
    return float(compute_metrics(recall, sizes)["equalized_odds"])


def balanced_accuracy_difference(y_true: ArrayLike, y_pred: ArrayLike, group: ArrayLike) -> float:
    """Return ΔBA = |ΔTPR − ΔFPR|/2, the gap in BA. The arguments are as in `equalized_odds`."""
    recall, sizes = compute_cell_recalls(y_true, y_pred, group)
    return float(compute_metrics(recall, sizes)["balanced_accuracy_difference"])


def balanced_accuracy(y_true: ArrayLike, y_pred: ArrayLike, group: ArrayLike) -> float:
    """Return BA, the groups' mean of (TPR + TNR)/2. The arguments are as in `equalized_odds`."""
    recall, sizes = compute_cell_recalls(y_true, y_pred, group)
    return float(compute_metrics(recall, sizes)["balanced_accuracy"])


def accuracy(y_true: ArrayLike, y_pred: ArrayLike) -> float:
    """Return the fraction of all examples for which `y_pred` equals `y_true`."""
    recall, sizes = compute_cell_recalls(y_true, y_pred, group=np.zeros_like(y_true))
    return float(compute_metrics(recall, sizes)["accuracy"])


def weighted_average_precision(
    y_true: ArrayLike, score: ArrayLike, group: ArrayLike, weights: Array | None = None
) -> float:
    """Return the AP in which each group's positives have equal total weight (Wang et al. 2020).

    Args:
        y_true, group: As in `equalized_odds`.
        score: The score of class 1 (n,). Or each class's probability (n, K), which gives the mean
            of the one-versus-rest APs.
        weights: Each row's sampling weight (n,). The default is 1.
    """
    y, a = validate_labels(y_true=y_true, group=group)
    scores = np.asarray(score, dtype=float)
    if scores.ndim == 2:
        aps = [weighted_average_precision(y == k, s, a, weights) for k, s in enumerate(scores.T)]
        return float(nanmean(np.array(aps), axis=0))
    if scores.shape != y.shape or not np.isfinite(scores).all() or (y > 1).any():
        raise ValueError("score must hold one finite number for each row, or one for each class.")
    weights = np.ones(len(y)) if weights is None else weights.astype(float)
    positive_counts = np.bincount(a[y == 1], weights[y == 1])  # (G,)
    if not positive_counts.any():
        return math.nan
    group_count = np.count_nonzero(positive_counts)
    weights[y == 1] *= positive_counts.sum() / (group_count * positive_counts[a[y == 1]])
    _, ranks = np.unique(-scores, return_inverse=True)  # Tied scores share one threshold.
    true_positives = np.bincount(ranks, weights * y)
    precision = true_positives.cumsum() / np.bincount(ranks, weights).cumsum()
    return float(true_positives @ precision / true_positives.sum())


def evaluate_predictions(predictions: Predictions) -> dict[str, Any]:
    """Return the metrics that select an epoch, and that results.json stores."""
    y, a, weights = predictions.y, predictions.a, predictions.weight
    if predictions.score is None:
        raise ValueError("predictions.score is None, and the weighted AP needs scores.")
    recall, sizes = compute_cell_recalls(y, predictions.prediction, a, weights=weights)
    return {
        **{name: float(value) for name, value in compute_metrics(recall, sizes).items()},
        "weighted_average_precision": weighted_average_precision(y, predictions.score, a, weights),
        "cell_counts": sizes.ravel().tolist(),
    }


# ---- The Bayesian cluster bootstrap (Rubin 1981), with one cluster for each person ----
MAX_WEIGHT_BUCKETS = 2000  # More people share weights at random, which keeps the same variance.
MAX_DENSE_CLASSES = 100  # With more, a cell uses few buckets, so skipping the others is faster.


class BootstrapSamples(NamedTuple):
    """The observed recall of models on the same rows, and its bootstrap replicates."""

    observed: Array  # (models, K, G)
    recall: Array  # (draws, models, K, G)
    accuracy: Array  # (draws, models). It also varies with the cell sizes, which recall does not.
    accuracy_error: float  # The first model's cluster-robust standard error of accuracy.
    cell_weights: Array  # (draws, 1, K, G): the cell sizes of each replicate
    sizes: Array  # (K, G): each cell's row count, or its total sampling weight
    weight_scales: Array  # (K, G): Σw²/Σw. A size divided by this is Kish's effective size.
    is_clustered: bool  # Whether any person has more than one row.


def encode_people(person: ArrayLike | None, row_count: int) -> Array:
    """Return each row's person as an index from 0. With None, all rows are different people."""
    if person is None:
        return np.arange(row_count)
    identifiers = np.asarray(person)
    if identifiers.shape == (row_count,) and are_indices(identifiers, 20 * row_count):
        is_present = np.bincount(identifiers.astype(int, copy=False)) > 0
        return (is_present.cumsum() - 1)[identifiers]  # As np.unique below, without sorting.
    is_nan = identifiers != identifiers  # Unlike np.isnan, this also accepts strings.
    if identifiers.shape != (row_count,) or is_nan.any() or None in identifiers:
        raise ValueError("person must hold one identifier for each row, with no NaN or None.")
    return np.unique(identifiers, return_inverse=True)[1]


def assign_weight_buckets(person_keys: Array, rng: np.random.Generator) -> Array:
    """Assign each person to a random bucket, whose members share one bootstrap weight.

    People are ranked by `person_keys`, which are hashes of their results. So neither their
    identifiers nor the order of the rows can change an interval.
    """
    buckets = np.empty(len(person_keys), int)
    buckets[person_keys.argsort()] = rng.permutation(len(person_keys)) % MAX_WEIGHT_BUCKETS
    return buckets


def sample_prior_counts(
    person_weights: Array, model_count: int, draws: int, rng: np.random.Generator
) -> tuple[Array, Array]:
    """Sample the prior's correct (draws, models) and total (draws,) pseudo-counts for one cell.

    The prior has a quarter of a person for each of four outcomes: all models are correct, none is,
    only those after the change, or only those before it. With one row for each person, a model's
    recall then has the Jeffreys posterior, Beta(correct + ½, incorrect + ½). `person_weights` has
    each person's row count in the cell, or the total sampling weight of those rows.
    """
    is_after = np.arange(model_count) >= model_count // 2
    outcomes = np.array([np.ones_like(is_after), np.zeros_like(is_after), is_after, ~is_after])
    design_effect = person_weights @ person_weights / person_weights.sum()  # One person's weight.
    pseudo_counts = design_effect * rng.gamma(0.25, size=(draws, 4))
    return pseudo_counts @ outcomes, pseudo_counts.sum(axis=1)


def sample_bootstrap(
    models: Sequence[Predictions], names: Names | None = None, draws: int = 2000, seed: int = 0
) -> BootstrapSamples:
    """Sample replicates in which a person's rows share one Exp(1) weight, in every cell and model.

    Args:
        models: One model; or, on the same rows, those before a change and equally many after it.
        names, draws, seed: As in `intervals`.
    """
    y, a = validate_labels(y_true=models[-1].y, group=models[-1].a)
    cell_results = [
        compute_cell_recalls(y, p.prediction, a, names, models[-1].weight) for p in models
    ]
    observed = np.stack([recall for recall, _ in cell_results])
    _, sizes = cell_results[0]
    is_correct = np.stack([y == np.asarray(p.prediction) for p in models], axis=1)  # (n, models)
    cells = y * sizes.shape[1] + a
    people = encode_people(models[-1].person, len(y))
    row_weights = np.ones(len(y)) if models[-1].weight is None else models[-1].weight

    # 1. Sample one weight for each bucket of people, in every replicate.
    rng = np.random.default_rng(seed)
    cell_keys = rng.random(cells.max(initial=0) + 1)[cells]
    row_keys = cell_keys * (1 + is_correct @ rng.random(len(models)))
    person_keys = np.bincount(people, row_weights * row_keys)
    buckets = assign_weight_buckets(person_keys, rng)[people]
    bucket_count = min(len(person_keys), MAX_WEIGHT_BUCKETS)
    weights = rng.standard_exponential((draws, bucket_count))

    # 2. In each cell, recall is the weighted fraction of correct rows, with the prior's added.
    recall = np.full((draws, *observed.shape), np.nan)
    cell_weights = np.zeros((draws, 1, *sizes.shape))
    weight_scales = np.ones(sizes.shape)
    for k, g in np.argwhere(sizes):
        rows = np.flatnonzero(cells == k * sizes.shape[1] + g)
        sampling_weights = row_weights[rows]
        weight_scales[k, g] = sampling_weights @ sampling_weights / sizes[k, g]
        person_weights = np.bincount(people[rows], sampling_weights)
        prior_correct, prior_total = sample_prior_counts(person_weights, len(models), draws, rng)
        row_buckets = buckets[rows]
        row_counts = np.bincount(row_buckets, sampling_weights, bucket_count)
        correct_weights = sampling_weights * is_correct[rows].T  # (models, rows)
        correct_counts = [np.bincount(row_buckets, c, bucket_count) for c in correct_weights]
        used = np.flatnonzero(row_counts) if len(sizes) > MAX_DENSE_CLASSES else slice(None)
        used_weights = weights[:, used]
        total = used_weights @ row_counts[used]  # (draws,)
        correct = used_weights @ np.stack(correct_counts, axis=1)[used]  # (draws, models)
        recall[:, :, k, g] = (correct + prior_correct) / (total + prior_total)[:, None]
        cell_weights[:, 0, k, g] = total

    # 3. Accuracy averages the recalls by the replicate's own cell sizes.
    with np.errstate(invalid="ignore"):
        accuracies = np.nansum(recall * cell_weights, CELL_AXES) / cell_weights.sum(CELL_AXES)
        observed_accuracy = row_weights @ is_correct[:, 0] / row_weights.sum()
        residuals = row_weights * (is_correct[:, 0] - observed_accuracy)
        error = float(np.linalg.norm(np.bincount(people, residuals)) / row_weights.sum())
    is_clustered = len(person_keys) < len(y)
    return BootstrapSamples(
        observed, recall, accuracies, error, cell_weights, sizes, weight_scales, is_clustered
    )


def compute_replicate_metrics(samples: BootstrapSamples) -> dict[str, Array]:
    """Compute every metric for each replicate and model, (draws, models)."""
    return compute_metrics(samples.recall, samples.sizes) | {"accuracy": samples.accuracy}


# ---- Confidence intervals. docs/intervals.md derives each one. ----
INTERVAL_QUANTILES = (0.025, 0.975)
MAX_UNCORRECTED_CELLS = 200  # See `compute_noise`.


class Estimate(NamedTuple):
    """A metric with its 95% confidence interval."""

    value: float
    low: float
    high: float

    def format_percent(self, sign: str = "") -> str:
        """Return text such as "9.5 [4.7, 14.2]". With `sign` "+", every number is signed."""
        value, low, high = (f"{100 * number:{sign}.1f}" for number in self)
        return "undefined" if math.isnan(self.value) else f"{value} [{low}, {high}]"


def make_estimate(value: float, bounds: ArrayLike, minimum: float = 0) -> Estimate:
    """Return the shortest interval that has `value` and all `bounds`, clipped to [minimum, 1]."""
    points = np.append(np.clip(bounds, minimum, 1), [value])
    return Estimate(float(value), float(points.min()), float(points.max()))


def compute_noise(samples: BootstrapSamples) -> Array:
    """Return one model's replicates minus its observed recall, (draws, K, G).

    For a cell of n rows, their variance is too low by up to (n − 1)/(n + 2). That matters only in
    a mean over many cells, which has little variance of its own, so it is corrected there.
    """
    noise = samples.recall[:, 0] - samples.observed[0]
    if samples.sizes.size > MAX_UNCORRECTED_CELLS:
        effective_sizes = samples.sizes / samples.weight_scales
        noise *= np.sqrt((effective_sizes + 2) / np.maximum(effective_sizes - 1, 1))
    return noise


def compute_estimates(samples: BootstrapSamples) -> dict[str, Estimate]:
    """Return one model's percentile intervals, corrected for three known biases."""
    observed = compute_metrics(samples.observed[0], samples.sizes)
    replicates = compute_replicate_metrics(samples)
    recall = samples.recall[:, 0]
    noise_metrics = compute_metrics(compute_noise(samples), samples.sizes)
    bounds = {name: np.quantile(replicates[name], INTERVAL_QUANTILES).tolist() for name in observed}

    # Noise inflates a gap. By the triangle inequality, it adds at most the gap of the noise alone.
    for name in ("equalized_odds", "balanced_accuracy_difference"):
        bounds[name][0] = float(observed[name] - np.quantile(noise_metrics[name], 0.95))

    # The prior shrinks every cell toward 50%, which adds up over many small cells.
    biased_metrics = compute_metrics(recall - samples.observed[0], samples.sizes)
    for name in ("balanced_accuracy", "accuracy"):
        bias = biased_metrics[name].mean()
        bounds[name] += [bound - bias for bound in bounds[name]]

    # Accuracy also has a normal interval in closed form, which is free of Monte Carlo error.
    margin = 1.96 * samples.accuracy_error
    bounds["accuracy"] += [float(observed["accuracy"]) + sign * margin for sign in (-1, 1)]

    # A minimum of noisy values is biased low, so bound all cells at once (Bonferroni correction).
    upper_bounds = np.quantile(recall, 1 - 0.025 / samples.sizes.size, axis=0)
    bounds["worst_group_accuracy"][1] = float(np.fmin.reduce(upper_bounds, axis=None))
    return {name: make_estimate(float(value), bounds[name]) for name, value in observed.items()}


def intervals(
    y_true: ArrayLike,
    y_pred: ArrayLike,
    group: ArrayLike,
    draws: int = 2000,
    seed: int = 0,
    names: Names | None = None,
    person: Any = None,
) -> dict[str, Estimate]:
    """Estimate one model's EO, ΔBA, BA, accuracy and worst-group accuracy, with 95% intervals.

    Args:
        y_true, y_pred, group: As in `equalized_odds`.
        draws: Number of bootstrap replicates.
        seed: Seed of the bootstrap.
        names: The classes and groups, if some may be absent from the labels.
        person: Each row's person (n,). With None, all rows count as different people.

    Returns:
        The estimates, under the names of this module's functions and "worst_group_accuracy".
    """
    y, prediction, a = validate_labels(y_true=y_true, y_pred=y_pred, group=group)
    model = Predictions(y, a, prediction, person=person)
    return compute_estimates(sample_bootstrap([model], names, draws, seed))


def collapse_insignificant_gaps(recall: Array, noise: Array) -> dict[str, Array]:
    """For each metric with a maximum or minimum, return `recall` with its insignificant gaps tied.

    `recall` is (models, K, G). A gap is insignificant if it is within the 99th percentile of the
    same gap in the `noise` (draws, models, K, G).
    """
    threshold = np.quantile(compute_gap(noise), 0.99, axis=0)  # (models, K)
    is_tied = compute_gap(recall) <= threshold
    deviations = recall - nanmean(recall, axis=-1)[..., None]
    tied_within_classes = recall - deviations * is_tied[..., None]

    group_means = nanmean(recall, axis=-2)  # (models, G)
    threshold = np.quantile(compute_gap(nanmean(noise, axis=-2)), 0.99, axis=0)  # (models,)
    is_tied = compute_gap(group_means) <= threshold
    tied_group_means = recall - group_means[:, None] * is_tied[:, None, None]

    worst_recall = np.fmin.reduce(recall, axis=CELL_AXES, keepdims=True)  # (models, 1, 1)
    worst_noise = np.fmin.reduce(noise, axis=CELL_AXES, keepdims=True)
    threshold = np.quantile(noise - worst_noise, 0.99, axis=0)  # (models, K, G)
    tied_with_worst = np.where(recall - worst_recall <= threshold, worst_recall, recall)
    return {
        "equalized_odds": tied_within_classes,
        "balanced_accuracy_difference": tied_group_means,
        "worst_group_accuracy": tied_with_worst,
    }


def compute_change_estimates(samples: BootstrapSamples) -> dict[str, Estimate]:
    """Return each metric's mean over the second half of the models, minus that over the first.

    The interval is the union of the percentile and the basic bootstrap intervals. Both are biased
    where true recalls tie, so it also spans the errors under a tie after the change, or before it.
    """
    pair_count = len(samples.observed) // 2
    contrast = np.repeat([-1 / pair_count, 1 / pair_count], pair_count)  # (models,)
    is_after = contrast > 0
    noise = samples.recall - samples.observed
    replicates = compute_replicate_metrics(samples)
    tied_recalls = collapse_insignificant_gaps(samples.observed, noise)
    estimates = {}
    for name, observed in compute_metrics(samples.observed, samples.sizes).items():
        error = replicates[name] - observed  # (draws, models)
        errors = [error, -error]  # These give the basic and the percentile interval.
        if name in tied_recalls:
            tied_replicates = compute_metrics(tied_recalls[name] + noise, samples.sizes)[name]
            tied_error = tied_replicates - compute_metrics(tied_recalls[name], samples.sizes)[name]
            untied_errors = [error]
            if samples.is_clustered:  # A few people may dominate a cell, so try the opposite bias.
                untied_errors.append(error - 2 * error.mean(axis=0))
            for untied_error in untied_errors:
                errors.append(np.where(is_after, tied_error, untied_error))
                errors.append(np.where(is_after, untied_error, tied_error))
        change = float(observed @ contrast)
        bounds = change - np.quantile(np.stack(errors) @ contrast, INTERVAL_QUANTILES, axis=1)
        estimates[name] = make_estimate(change, bounds, minimum=-1)
    return estimates


def paired_difference(
    y_true: ArrayLike,
    before: ArrayLike,
    after: ArrayLike,
    group: ArrayLike,
    draws: int = 2000,
    seed: int = 0,
    names: Names | None = None,
    person: Any = None,
) -> dict[str, Estimate]:
    """Estimate each metric of `intervals` for the predictions `after`, minus that for `before`.

    Both models' predictions (n,) are for the same rows. The other arguments are as in `intervals`.
    """
    y, a, *predictions = validate_labels(y_true=y_true, group=group, before=before, after=after)
    models = [Predictions(y, a, prediction, person=person) for prediction in predictions]
    return compute_change_estimates(sample_bootstrap(models, names, draws, seed))


# ---- The printed report ----
HEADINGS = {
    "equalized_odds": "EO",
    "balanced_accuracy_difference": "ΔBA",
    "balanced_accuracy": "BA",
    "accuracy": "Accuracy",
}
LEGEND = """Metrics are in percent. Recall is the accuracy within one class and group: TPR or TNR.
EO is the mean gap in recall between groups (0 is fair), BA the mean recall, and ΔBA the gap in BA.
The 95% confidence intervals cover the sampling of test {unit}, but not the training seed."""


def format_table(rows: Sequence[Sequence[str]]) -> str:
    """Return `rows` as text, with the first column left-aligned and the others right-aligned."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for label, *values in rows:
        fields = [value.rjust(width) for value, width in zip(values, widths[1:], strict=True)]
        lines.append("  ".join([label.ljust(widths[0]), *fields]).rstrip())
    return "\n".join(lines)


def format_recall_table(model_samples: Mapping[str, BootstrapSamples], names: Names | None) -> str:
    """Return a table of each cell's size, and of each model's recall in that cell."""
    sizes = next(iter(model_samples.values())).sizes
    rows = [["Recall", "images", *model_samples]]
    for (k, g), size in np.ndenumerate(sizes):
        label = f"y = {k}, a = {g}"
        if names:
            label = f"{names.task}: {names.classes[k]}, {names.protected}: {names.groups[g]}"
        row = [label, f"{size:,}"]
        for samples in model_samples.values():
            bounds = np.quantile(samples.recall[:, 0, k, g], INTERVAL_QUANTILES)
            row.append(make_estimate(samples.observed[0, k, g], bounds).format_percent())
        rows.append(row)
    return format_table(rows)


def report(models: Mapping[str, Predictions], names: Names | None = None) -> str:
    """Return each model's metrics, the last one's change from each other one, and the recalls.

    Args:
        models: Each model's name and its predictions, all for the same rows in the same order.
        names: The names to print for the classes and groups.
    """
    *other_names, last_name = models
    last = models[last_name]
    for name, model in models.items():
        has_same_labels = np.array_equal([model.y, model.a], [last.y, last.a])
        if not has_same_labels or model.files not in (None, last.files):
            raise ValueError(f"{name} and {last_name} must be scored on the same rows, in order.")

    samples = {name: sample_bootstrap([model], names) for name, model in models.items()}
    rows = [["", *HEADINGS.values()]]
    notes = [LEGEND.format(unit="people" if samples[last_name].is_clustered else "images")]
    for name in models:
        estimates = compute_estimates(samples[name])
        rows.append([name, *(estimates[key].format_percent() for key in HEADINGS)])
        if (nanmean(samples[name].observed[0], axis=1) < 0.1).any():
            notes.append(f"Warning: {name} has a recall under 10% in one class, which lowers EO.")
    for name in other_names:
        changes = compute_change_estimates(sample_bootstrap([models[name], last], names))
        fields = [changes[key].format_percent("+") for key in HEADINGS]
        rows.append([f"change from {name}", *fields])
    return "\n\n".join([format_table(rows), format_recall_table(samples, names), "\n".join(notes)])
