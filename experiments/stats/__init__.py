"""Metrics and confidence intervals beyond those of metrics.py. Nothing here imports torch.

predictions       names of classes and groups; row selection and alignment
prediction_files  the CSV format of predictions
bootstrap         the cluster bootstrap with rows of unknown group; changes over seeds
class_weights     row weights, and the bootstrap that all rates share
point_estimates   every metric of one model, without intervals
rates             the table of rates, with intervals; score_rates has AUC and calibration
leakage           leakage and bias amplification
model_evaluation  all of these for one model, each computed once
text_report       the released text report, and its warnings
"""

from .bootstrap import (
    Direction,
    PooledBootstrapSamples,
    change_over_seeds,
    classify_change,
    estimate_cell_recalls,
    noise_floor,
    recall_intervals,
    sample_pooled_bootstrap,
)
from .class_weights import normalize_weights
from .leakage import (
    bias_amplification,
    changed_by_group,
    compute_leakage,
    count_amplification,
    dataset_leakage,
    model_leakage,
)
from .model_evaluation import MIN_CLASS_RECALL, ModelEvaluation
from .point_estimates import (
    ScoreScale,
    auc,
    calibration_error,
    compute_confusion_counts,
    probabilities,
    summarize,
)
from .prediction_files import make_numbered_columns, read_predictions, save_predictions
from .predictions import (
    align_predictions,
    concatenate_predictions,
    count_cell_people,
    count_labels,
    format_cell_name,
    format_class_name,
    format_group_name,
    grouped,
    infer_names,
    select_rows,
)
from .rates import (
    MIN_CELL_PEOPLE,
    RATES,
    GroupRates,
    Rate,
    RateSamples,
    find_rate,
    sample_proportions,
)
from .score_rates import get_class_scores
from .text_report import (
    DEFINITIONS,
    TRAINING_HINT,
    describe_sample_unit,
    format_correct_counts,
    format_report,
    list_cell_warnings,
    list_class_limit_notes,
    list_model_warnings,
    list_unknown_group_notes,
    list_warnings,
    report,
)

__all__ = [
    "DEFINITIONS",
    "MIN_CELL_PEOPLE",
    "MIN_CLASS_RECALL",
    "RATES",
    "TRAINING_HINT",
    "Direction",
    "GroupRates",
    "ModelEvaluation",
    "PooledBootstrapSamples",
    "Rate",
    "RateSamples",
    "ScoreScale",
    "align_predictions",
    "auc",
    "bias_amplification",
    "calibration_error",
    "change_over_seeds",
    "changed_by_group",
    "classify_change",
    "compute_confusion_counts",
    "compute_leakage",
    "concatenate_predictions",
    "count_amplification",
    "count_cell_people",
    "count_labels",
    "dataset_leakage",
    "describe_sample_unit",
    "estimate_cell_recalls",
    "find_rate",
    "format_cell_name",
    "format_class_name",
    "format_correct_counts",
    "format_group_name",
    "format_report",
    "get_class_scores",
    "grouped",
    "infer_names",
    "list_cell_warnings",
    "list_class_limit_notes",
    "list_model_warnings",
    "list_unknown_group_notes",
    "list_warnings",
    "make_numbered_columns",
    "model_leakage",
    "noise_floor",
    "normalize_weights",
    "probabilities",
    "read_predictions",
    "recall_intervals",
    "report",
    "sample_pooled_bootstrap",
    "sample_proportions",
    "save_predictions",
    "select_rows",
    "summarize",
]
