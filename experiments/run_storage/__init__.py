"""A run directory's files and their formats. Importing this package does not import torch."""

from .control import SHARED_FLAGS, get_control_settings
from .files import (
    PREDICTION_FILES,
    RESULTS_KEYS,
    RUN_FILES,
    SETTINGS_FILES,
    Record,
    finished,
    mark_run_started,
    names_in,
    read_results,
    read_scored,
    save_run,
    save_split_predictions,
    validate_run_files,
)
from .record import AttributeRecord, DatasetRecord, RunRecord

__all__ = [
    "PREDICTION_FILES",
    "RESULTS_KEYS",
    "RUN_FILES",
    "SETTINGS_FILES",
    "SHARED_FLAGS",
    "AttributeRecord",
    "DatasetRecord",
    "Record",
    "RunRecord",
    "finished",
    "get_control_settings",
    "mark_run_started",
    "names_in",
    "read_results",
    "read_scored",
    "save_run",
    "save_split_predictions",
    "validate_run_files",
]
