"""Fairness constraints, evaluated once for the terminal, the JSON, the page and the exit status.

    evaluation = Evaluation(names, {"model": predictions})
    verdict = evaluate_constraints([evaluation], Budget(max_eo=0.05))
    verdict.met, verdict.exit_status

Results are numbers and enums, and `reports.sentences` puts them into words. Nothing here imports
torch.
"""

from .constraint_checks import ConstraintResult, Outcome, check_constraint
from .constraints import (
    BALANCED_ACCURACY,
    EQUALIZED_ODDS,
    NAMED_CONSTRAINTS,
    RATE_CONSTRAINTS,
    WORST_GROUP_ACCURACY,
    Budget,
    Constraint,
    ConstraintType,
    validate_constraint_classes,
)
from .diagnostics import (
    Defect,
    GapStatus,
    classify_gap,
    find_defect,
    find_disparate_classes,
    has_significant_gap,
)
from .evaluation import Evaluation
from .statistic import RateStatistic, Statistic, build_statistic
from .verdict import (
    NOT_MET_STATUS,
    Conclusion,
    Verdict,
    are_all_met,
    evaluate_constraints,
    find_prevalence_conflict,
)

__all__ = [
    "BALANCED_ACCURACY",
    "EQUALIZED_ODDS",
    "NAMED_CONSTRAINTS",
    "NOT_MET_STATUS",
    "RATE_CONSTRAINTS",
    "WORST_GROUP_ACCURACY",
    "Budget",
    "Conclusion",
    "Constraint",
    "ConstraintResult",
    "ConstraintType",
    "Defect",
    "Evaluation",
    "GapStatus",
    "Outcome",
    "RateStatistic",
    "Statistic",
    "Verdict",
    "are_all_met",
    "build_statistic",
    "check_constraint",
    "classify_gap",
    "evaluate_constraints",
    "find_defect",
    "find_disparate_classes",
    "find_prevalence_conflict",
    "has_significant_gap",
    "validate_constraint_classes",
]
