"""`tadet.scorer`, with which a scikit-learn search maximizes balanced accuracy within a budget."""

import functools
import math
from typing import Any

from ..verdicts import BALANCED_ACCURACY, Budget, ConstraintResult, find_defect
from .api import audit

WORST_SCORE = -1.0
MAX_VIOLATION = 0.99  # So that any useful model ranks above a constant one.
MIN_VIOLATION = 1e-6


def compute_violation(result: ConstraintResult) -> float:
    """Return how far the value, or with `strict` the interval, lies outside the allowed range."""
    value, low, high = result.estimate
    if math.isnan(value):
        return MAX_VIOLATION
    if not result.strict:
        low = high = value
    minimum, maximum = result.constraint.allowed_range
    return min(max(minimum - low, high - maximum), MAX_VIOLATION)


def score_within_budget(
    y_true: Any, y_pred: Any, sensitive_features: Any = None, person: Any = None, **options: Any
) -> float:
    """Return the balanced accuracy if the budget in `options` is met, or a negative score."""
    if sensitive_features is None:
        raise ValueError(
            "The scorer received no sensitive_features. Pass them to the search's fit, after "
            "calling sklearn.set_config(enable_metadata_routing=True)."
        )
    result = audit(y_true, y_pred, sensitive_features=sensitive_features, person=person, **options)
    models = [evaluation.last for evaluation in result.verdict.evaluations]
    if any(map(find_defect, models)):
        return WORST_SCORE  # A constant model has no gap, and must not win for that reason.
    accuracies = [model.estimates[BALANCED_ACCURACY].value for model in models]
    if any(map(math.isnan, accuracies)):
        return -MAX_VIOLATION
    if result.met is not False:
        return min(accuracies)
    # A small cell blocks a pass with no violation. The more accurate model then ranks higher.
    minimum_violation = MIN_VIOLATION * (2 - min(accuracies))
    return -max(minimum_violation, *map(compute_violation, result.verdict.all_results))


def scorer(max_eo: float | None = None, *, pos_label: Any = None, **limits: Any) -> Any:
    """Return a scikit-learn scorer, which receives `sensitive_features` by metadata routing.

    A model that meets the budget in `audit` scores its balanced accuracy. Any other scores below
    0: minus its largest violation. The scorer also accepts `person` by metadata routing.

    Args:
        max_eo: The maximum equalized odds gap, as a fraction.
        pos_label: The positive class, as in `audit`.
        **limits: The other budgets of `audit`, and `strict`.

    Raises:
        ValueError: A budget is invalid, or needs scores or a second model.
    """
    import sklearn
    from sklearn.metrics import make_scorer

    # A search turns an error in a fold into a score of NaN, so validate the budget here.
    for constraint in Budget(max_eo, **limits).constraints:
        if constraint.type.is_change:
            raise ValueError(
                "scorer evaluates one model, so it takes no max_eo_rise or max_ba_drop."
            )
        if constraint.rate and not constraint.rate.count_terms:
            raise ValueError(
                f"scorer receives predicted classes, but a constraint on {constraint.metric} needs "
                "scores. Check it on the selected model with tadet.audit(..., score=...)."
            )
    function = functools.partial(score_within_budget, max_eo=max_eo, pos_label=pos_label, **limits)
    with sklearn.config_context(enable_metadata_routing=True):
        result = make_scorer(functools.update_wrapper(function, score_within_budget))
        return result.set_score_request(sensitive_features=True, person=True)
