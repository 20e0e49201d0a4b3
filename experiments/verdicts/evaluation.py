"""`Evaluation`: one or more models on the same rows, by one protected attribute."""

from collections.abc import Collection, Mapping
from functools import cached_property

import numpy as np

from .. import stats
from ..torchless import Array, metrics


class Evaluation:
    """Models on the same rows. Constraints apply to the last, or to its change from the first.

    Args:
        names: The classes, and the groups of the protected attribute.
        predictions: Each model's predictions by its title, in the same row order. A row with a
            negative group counts only where groups are pooled. A row with a negative prediction
            has none: it is excluded for every model, but is counted and can prevent a pass.
        positive_index: The positive class, if the task has one.
        unit: What a row is, in the plural.
        diverged: The titles of the models whose training diverged.
        scales: What each model's scores are, by its title. The default is logits.
        draws: Number of bootstrap replicates.
        reference_index: The group from which the other groups' differences are reported, if any.
        is_multitask: Whether it is reported together with evaluations of other tasks.

    Raises:
        ValueError: If no row has both a prediction and a group.
    """

    def __init__(
        self,
        names: metrics.Names,
        predictions: Mapping[str, metrics.Predictions],
        *,
        positive_index: int | None = None,
        unit: str = "rows",
        diverged: Collection[str] = (),
        scales: Mapping[str, stats.ScoreScale] | None = None,
        draws: int = 2000,
        reference_index: int | None = None,
        is_multitask: bool = False,
    ) -> None:
        self.names = names
        self.positive_index = positive_index
        self.unit = unit
        self.diverged = diverged
        self.scales = scales or {}
        self.draws = draws
        self.reference_index = reference_index
        self.is_multitask = is_multitask

        *_, last = predictions.values()
        is_predicted = np.all([p.prediction >= 0 for p in predictions.values()], axis=0)
        has_group = last.a >= 0
        if not (has_group & is_predicted).any() and (has_group.any() or not is_predicted.any()):
            raise ValueError(f"No row has a class, a prediction and a known {names.protected}.")
        self.observed_classes = np.flatnonzero(np.bincount(last.y[has_group]))
        # One count for each group, and a last one for the rows of unknown group.
        count_length = len(names.groups) + 1
        unpredicted_groups = last.a[~is_predicted] % count_length
        self.missing_prediction_counts = np.bincount(unpredicted_groups, minlength=count_length)

        self._all_rows = {title: p._replace(person=last.person) for title, p in predictions.items()}
        self.predictions = self._all_rows
        if not is_predicted.all():
            self.predictions = {
                title: stats.select_rows(p, is_predicted) for title, p in self._all_rows.items()
            }

    @cached_property
    def models(self) -> dict[str, stats.ModelEvaluation]:
        """Each model's statistics, by its title."""
        return {
            title: stats.ModelEvaluation(
                p,
                self.names,
                scale=self.scales.get(title, "logit"),
                is_diverged=title in self.diverged,
                draws=self.draws,
                reference_index=self.reference_index,
            )
            for title, p in self.predictions.items()
        }

    @property
    def first(self) -> stats.ModelEvaluation:
        """The model from which changes are measured."""
        return next(iter(self.models.values()))

    @property
    def last(self) -> stats.ModelEvaluation:
        """The model to which the constraints apply."""
        return next(reversed(self.models.values()))

    @cached_property
    def changes(self) -> list[dict[str, metrics.Estimate]]:
        """Each later model's metrics minus the first model's."""
        first, *later_models = self.models.values()
        return [model.get_paired_bootstrap(first).compute_changes() for model in later_models]

    @property
    def change(self) -> dict[str, metrics.Estimate] | None:
        """The last model's metrics minus the first model's, if there are several models."""
        return self.changes[-1] if self.changes else None

    @property
    def has_groups(self) -> bool:
        """Whether any row's group is known."""
        return bool(self.last.sizes.any())

    @property
    def models_agree(self) -> bool:
        """Whether there are several models, and the first and the last agree on every row."""
        first, *later = self.predictions.values()
        return bool(later) and np.array_equal(first.prediction, later[-1].prediction)

    @property
    def reported_classes(self) -> list[int]:
        """The classes whose rates are reported: the positive class, or else every class."""
        if self.positive_index is None:
            return list(range(len(self.names.classes)))
        return [self.positive_index]

    @property
    def displayed_classes(self) -> list[int]:
        """The `reported_classes` that a page has room for."""
        return self.last.displayed_classes if self.positive_index is None else [self.positive_index]

    @cached_property
    def worst_case(self) -> Evaluation:
        """The evaluation in which every missing prediction is an error."""
        predictions = {}
        for title, p in self._all_rows.items():
            incorrect_classes = (p.y + 1) % len(self.names.classes)
            predictions[title] = p._replace(
                prediction=np.where(p.prediction < 0, incorrect_classes, p.prediction),
                score=impute_worst_scores(p, incorrect_classes),
            )
        return Evaluation(
            self.names, predictions, positive_index=self.positive_index, scales=self.scales
        )


def impute_worst_scores(p: metrics.Predictions, incorrect_classes: Array) -> Array | None:
    """Return the scores, with the most extreme ones in each row that has no prediction."""
    if p.score is None:
        return None
    is_missing = p.prediction < 0
    observed_scores = p.score[~is_missing]
    if p.score.ndim == 1:
        is_favored = incorrect_classes == 1
    else:
        is_favored = incorrect_classes[:, None] == np.arange(p.score.shape[1])
    scores = p.score.copy()
    extreme_scores = np.where(is_favored, observed_scores.max(), observed_scores.min())
    scores[is_missing] = extreme_scores[is_missing]
    return scores
