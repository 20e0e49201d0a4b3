"""One model's counts, metrics and intervals by one protected attribute, each computed once."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from ..torchless import Array, metrics
from .bootstrap import (
    PooledBootstrapSamples,
    compute_noise_floor,
    estimate_cell_recalls,
    sample_pooled_bootstrap,
)
from .class_weights import WeightedBootstrap, compute_class_weights, compute_row_weights
from .point_estimates import ScoreScale, compute_confusion_counts, count_correct, summarize
from .predictions import count_cell_people, count_people_by_index
from .rates import (
    MIN_CELL_PEOPLE,
    RATES,
    GroupRates,
    Rate,
    count_rate_people,
    sample_count_rate,
    sample_score_rate,
)

MIN_CLASS_RECALL = 0.1  # A model with a lower recall has collapsed on that class.
MAX_CLASSES_WITH_ALL_RATES = 10  # With more, each class has only its recall and precision.
MAX_DISPLAYED_CLASSES = 20  # For terminals, pages and figures. JSON and CSV have every class.


class ModelEvaluation:
    """Statistics of one model's predictions. Those that need a bootstrap are computed on first use.

    Args:
        predictions: The model's predictions. A group of -1 is unknown.
        names: The classes and groups.
        scale: What the scores are.
        is_diverged: Whether the model comes from a training run that diverged.
        draws: Number of bootstrap replicates.
        reference_index: The group from which the other groups' differences are reported, if any.
    """

    def __init__(
        self,
        predictions: metrics.Predictions,
        names: metrics.Names,
        scale: ScoreScale = "logit",
        is_diverged: bool = False,
        draws: int = 2000,
        reference_index: int | None = None,
    ) -> None:
        self.predictions = p = predictions
        self.names = names
        self.scale = scale
        self.is_diverged = is_diverged
        self.draws = draws
        self.reference_index = reference_index
        self.confusion_counts = compute_confusion_counts(p.y, p.prediction, p.a, names)
        self.confusion_weights = self.confusion_counts  # (K, G, K), under any sampling weights
        if p.weight is not None:
            self.confusion_weights = compute_confusion_counts(
                p.y, p.prediction, p.a, names, p.weight
            )
        self.cell_weights = self.confusion_weights.sum(axis=-1)  # (K, G)
        self.correct_counts = count_correct(self.confusion_counts)  # (K, G)
        self.sizes = self.confusion_counts.sum(axis=-1)  # (K, G)
        with np.errstate(invalid="ignore"):
            self.recall = count_correct(self.confusion_weights) / self.cell_weights
        self._rates: dict[tuple[str, int], GroupRates] = {}
        self._paired_bootstraps: dict[ModelEvaluation, PooledBootstrapSamples] = {}

    @cached_property
    def overall(self) -> ModelEvaluation:
        """The same model with all rows in one group, including those of unknown group."""
        is_taken = "overall" in map(str.casefold, self.names.groups)
        names = self.names._replace(groups=["Overall (all groups)" if is_taken else "Overall"])
        p = self.predictions  # `report` accepts any array-likes, and the rates need arrays.
        y, prediction = metrics.validate_labels(y_true=p.y, y_pred=p.prediction)
        score, person = (None if v is None else np.asarray(v) for v in (p.score, p.person))
        p = metrics.Predictions(y, np.zeros_like(y), prediction, score, None, person, p.weight)
        return ModelEvaluation(p, names, self.scale, draws=self.draws)

    # ---- Counts ----
    @cached_property
    def person_counts(self) -> Array:
        """The number of distinct people in each cell (K, G)."""
        return count_cell_people(self.predictions._replace(weight=None), self.names)

    @cached_property
    def effective_counts(self) -> Array:
        """The effective sample size of each cell (K, G), to which `MIN_CELL_PEOPLE` applies."""
        if self.predictions.weight is None:
            return self.person_counts
        return count_cell_people(self.predictions, self.names)

    @cached_property
    def group_person_counts(self) -> list[Array]:
        """The actual and the effective number of people in each group, both (G,)."""
        p = self.predictions
        return count_rate_people(p, p.a >= 0, p.a[p.a >= 0], len(self.names.groups))

    @cached_property
    def unknown_person_counts(self) -> Array:
        """The effective number of people of unknown group in each class (K,)."""
        p = self.predictions
        return count_cell_people(p._replace(a=(p.a < 0) * 1), self.names)[:, 1]

    @cached_property
    def person_count(self) -> int | None:
        """The number of distinct people, or None if the rows' people are not known."""
        person_ids = self.predictions.person
        if person_ids is None:
            return None
        return int(count_people_by_index(np.zeros(len(person_ids), int), person_ids, 1)[0])

    @property
    def has_small_cells(self) -> bool:
        """Whether a nonempty cell has fewer than `MIN_CELL_PEOPLE` people."""
        return bool(((self.person_counts > 0) & (self.effective_counts < MIN_CELL_PEOPLE)).any())

    @cached_property
    def class_weights(self) -> Array:
        """The inverse of the proportion of each class's rows whose group is known (K,)."""
        p = self.predictions
        return compute_class_weights(np.asarray(p.y, int), p.a, len(self.sizes), p.weight)

    @property
    def row_weights(self) -> Array:
        """Each row's sampling weight times its class weight (n,)."""
        return compute_row_weights(self.class_weights, self.predictions)

    @property
    def collapsed_classes(self) -> list[int]:
        """The classes whose recall over all groups is below `MIN_CLASS_RECALL`."""
        correct_weights = count_correct(self.confusion_weights).sum(axis=1)
        minimum_weights = MIN_CLASS_RECALL * self.cell_weights.sum(axis=1)
        return np.flatnonzero(correct_weights < minimum_weights).tolist()

    @property
    def reliable_recall(self) -> Array:
        """The recall (K, G), with NaN in the small cells, whose noise would set every extreme."""
        return np.where(self.effective_counts >= MIN_CELL_PEOPLE, self.recall, np.nan)

    @property
    def displayed_classes(self) -> list[int]:
        """The `MAX_DISPLAYED_CLASSES` with the largest gaps, in large cells first, by index."""
        gaps = metrics.compute_gap(np.stack([self.recall, self.reliable_recall]))
        order = np.lexsort(-gaps)  # NaN is last.
        return sorted(order[:MAX_DISPLAYED_CLASSES].tolist())

    @property
    def worst_cell(self) -> tuple[int, int]:
        """The class and the group of the cell with the lowest recall."""
        return divmod(int(np.nanargmin(self.recall)), self.recall.shape[1])

    @cached_property
    def summary(self) -> dict[str, Any]:
        """The result of `summarize`."""
        return summarize(self.predictions, self.names, self.scale)

    # ---- Intervals ----
    @cached_property
    def bootstrap(self) -> PooledBootstrapSamples:
        """The replicates of the cells' recall."""
        return sample_pooled_bootstrap([self.predictions], self.names, self.draws)

    @cached_property
    def estimates(self) -> dict[str, metrics.Estimate]:
        """The metrics of `metrics.intervals`."""
        return self.bootstrap.compute_estimates()

    @cached_property
    def recall_estimates(self) -> list[list[metrics.Estimate]]:
        """Each cell's recall, indexed by class and then by group."""
        return estimate_cell_recalls(self.bootstrap.cells)

    @cached_property
    def noise_floor(self) -> float:
        """The 95th percentile of a fair model's EO on cells of these sizes."""
        return compute_noise_floor(self.bootstrap.cells)

    @cached_property
    def tail_bootstrap(self) -> PooledBootstrapSamples:
        """More replicates than `bootstrap` has, for extreme quantiles."""
        return sample_pooled_bootstrap([self.predictions], self.names, draws=5000)

    @cached_property
    def weighted_bootstrap(self) -> WeightedBootstrap:
        """The person weights that the replicates of all rates share."""
        group_count = len(self.names.groups)
        return WeightedBootstrap(self.predictions, self.class_weights, group_count, self.draws)

    def get_paired_bootstrap(self, before: ModelEvaluation) -> PooledBootstrapSamples:
        """Return replicates of `before` and this model, which must have the same rows."""
        if before not in self._paired_bootstraps:
            pair = [before.predictions, self.predictions]
            self._paired_bootstraps[before] = sample_pooled_bootstrap(pair, self.names)
        return self._paired_bootstraps[before]

    # ---- Rates ----
    def has_scores_for(self, rate: Rate) -> bool:
        """Return whether the model has any scores that `rate` needs, on a suitable scale."""
        if rate.count_terms:
            return True
        has_scores = self.predictions.score is not None
        return has_scores and not (rate.needs_probabilities and self.scale == "unknown")

    def get_rates(self, rate: Rate, k: int) -> GroupRates:
        """Return `rate` in each group, for class `k` against the rest."""
        if (rate.name, k) not in self._rates:
            self._rates[rate.name, k] = self._sample_rates(rate, k)
        return self._rates[rate.name, k]

    def list_rates(self) -> list[Rate]:
        """Return the rates that are reported for each class."""
        if len(self.names.classes) > MAX_CLASSES_WITH_ALL_RATES:
            return [RATES["recall"], RATES["precision"]]
        return list(filter(self.has_scores_for, RATES.values()))

    def _sample_rates(self, rate: Rate, k: int) -> GroupRates:
        """Bootstrap `rate`, or reuse the replicates of its complement or of a class's recall."""
        group_count = len(self.names.groups)
        if rate.complement:
            rates = self.get_rates(RATES[rate.complement], k)
            observed, replicates = 1 - rates.observed, 1 - rates.replicates
            return replace(rates, observed=observed, replicates=replicates, rate=rate)
        if rate.name == "specificity" and len(self.names.classes) == 2:
            return replace(self.get_rates(RATES["recall"], 1 - k), rate=rate)
        if rate.name == "recall" and group_count > 1:  # `overall` needs no bootstrap of its cells.
            return GroupRates(
                observed=self.recall[k],
                replicates=self.bootstrap.cells.recall[:, 0, k],
                rate=rate,
                person_counts=self.person_counts[k],
                effective_counts=self.effective_counts[k],
            )
        if rate.count_terms:
            return sample_count_rate(rate, self.weighted_bootstrap, k, group_count)
        return sample_score_rate(rate, self.weighted_bootstrap, k, group_count, self.scale)
