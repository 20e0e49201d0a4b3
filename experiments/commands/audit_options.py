"""The table flags of `audit` and `slices`, and the constraint flags of `audit` and `debias`."""

import argparse
import math
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from .. import console, stats
from ..audit.operating_point import ThresholdRule
from ..audit.sources import PredictionColumns
from ..tabular.data_config import DataConfig
from ..verdicts import NAMED_CONSTRAINTS, RATE_CONSTRAINTS, Budget, ConstraintType


# ---- Tables ----
def add_task_flags(parser: argparse.ArgumentParser) -> None:
    """Add the flags that select the columns of one task."""
    add = parser.add_argument
    add("--task", metavar="COLUMN", help="true class, as in dx, dx=mel,bcc or age:60 (default: y)")
    add("--prediction", metavar="COLUMN", help="predicted class (default: prediction)")
    add("--score", metavar="COLUMN", help="score of the positive class (default: score)")
    add("--threshold", metavar="X", type=float, help="predict positive where the score exceeds X")


def add_table_flags(parser: argparse.ArgumentParser) -> None:
    """Add the flags that select the tables, their rows and the person column."""
    add = parser.add_argument
    help_text = "person of each row: a column, a regular expression for the file name, or none"
    add("--person", metavar="COLUMN|PATTERN|none", help=f"{help_text} (default: inferred)")
    help_text = "comma-separated tokens that mark a missing value, or none; a blank is always"
    help_text += " missing (default: NA, N/A, NaN, null, ?, unknown and similar)"
    add("--missing-values", metavar="TOKENS", action="append", help=help_text)
    help_text = "keep only the matching rows, as in split=test; may be repeated"
    add("--where", metavar="EXPRESSION", action="append", default=[], help=help_text)
    help_text = "table of labels, or directory of class directories; may be repeated"
    add("--data", metavar="TABLE", type=Path, action="append", default=[], help=help_text)
    help_text = "join key, or position for the row order (default: a shared column, or file names)"
    add("--id", metavar="COLUMN|LEFT=RIGHT|position", help=help_text)


def build_data_config(args: argparse.Namespace) -> DataConfig:
    """Return the configuration given by the table flags."""
    return DataConfig(
        paths=args.data,
        person=args.person,
        key=args.id,
        missing_values=args.missing_values,
        filters=args.where,
    )


def build_prediction_columns(
    prediction: str | None, score: str | None, threshold: float | ThresholdRule | None
) -> PredictionColumns:
    """Return the validated values of --prediction, --score and --threshold for one task."""
    if isinstance(threshold, float) and not math.isfinite(threshold):
        raise ValueError(f"--threshold {threshold} must be finite.")
    if threshold is not None and prediction:
        raise ValueError("Pass either --prediction, or --score with --threshold, but not both.")
    return PredictionColumns(prediction, score, threshold)


def parse_threshold(text: str) -> float | ThresholdRule:
    """Parse a value of the audit's --threshold."""
    with suppress(ValueError):
        return float(text)
    name, separator, number = text.lower().partition("=")
    if name == "youden" and not separator:
        return ThresholdRule(name)
    if name in ("sensitivity", "specificity") and number:
        target = _parse_percent(f"--threshold {name}", ConstraintType.MINIMUM, number)
        if target > 0:
            return ThresholdRule(name, target)
    expected = "a number, sensitivity=X or specificity=X with X above 0, or youden"
    raise ValueError(f"--threshold expects {expected}, but got {text}.")


# ---- Constraints ----
def add_constraint_flags(parser: argparse.ArgumentParser) -> None:
    """Add the flags for constraints on one model."""
    add = parser.add_argument
    add("--max-eo", metavar="X", help="maximum equalized odds gap (EO), in percent")
    add("--min-recall", metavar="X", help="minimum recall of the positive class, in percent")
    help_text = "minimum recall of the positive class in every group, in percent"
    add("--min-group-recall", metavar="X", help=help_text)
    add("--min-ba", metavar="X", help="minimum balanced accuracy (BA), in percent")
    names = [name for name, rate in stats.RATES.items() if not rate.is_error]
    rates = f"RATE is one of {', '.join(names)}, or RATE:CLASS"
    help_text = f"minimum of a rate in every group, in percent; {rates}; may be repeated"
    add("--at-least", metavar="RATE=X", action="append", help=help_text)
    help_text = "maximum gap in a rate between groups, in percentage points; may be repeated"
    add("--max-gap", metavar="RATE=X", action="append", help=help_text)
    help_text = "fail unless the whole confidence interval satisfies each constraint"
    add("--strict", action="store_true", help=help_text)


def add_audit_constraint_flags(parser: argparse.ArgumentParser) -> None:
    """Add the flags for the constraints that only an audit checks."""
    help_text = "maximum of fpr, fnr or calibration in every group, in percent; may be repeated"
    parser.add_argument("--at-most", metavar="RATE=X", action="append", help=help_text)
    help_text = "maximum increase in EO from the first file to the second, in percentage points"
    parser.add_argument("--max-eo-rise", metavar="X", help=help_text)
    help_text = "maximum decrease in BA from the first file to the second, in percentage points"
    parser.add_argument("--max-ba-drop", metavar="X", help=help_text)


def _parse_percent(flag: str, constraint_type: ConstraintType, text: str) -> float:
    """Return the percentage `text` as a fraction. One that may be a fraction requires a % sign."""
    try:
        percent = float(text.removesuffix("%"))
    except ValueError:
        raise ValueError(f"{flag} expects a percentage, such as 5, but got {text}.") from None
    if not 0 <= percent <= 100:
        raise ValueError(f"{flag} is in percent, so it must be from 0 to 100, not {percent:g}.")
    may_be_fraction = 0 < percent < 1 or (percent == 1 and constraint_type.is_minimum)
    if may_be_fraction and not text.endswith("%"):
        meanings = f"If it is a fraction, write {100 * percent:g}%. Otherwise write {text}%."
        raise ValueError(f"{flag} is in percent, so {text} is ambiguous. {meanings}")
    return percent / 100


def _parse_rate_limits(
    flag: str, constraint_type: ConstraintType, texts: Sequence[str]
) -> dict[str, float]:
    """Parse the RATE=X values `texts` of a repeated flag."""
    limits = {}
    for text in texts:
        rate, _, number = text.rpartition("=")
        if not rate or not re.fullmatch(r"[+-]?\d*\.?\d+%?", number):
            raise ValueError(f"{flag} expects RATE=X, such as specificity=60, but got {text}.")
        if rate in limits:
            raise ValueError(f"{flag} {rate} is given twice. Give it once.")
        limits[rate] = _parse_percent(f"{flag} {rate}", constraint_type, number)
    return limits


def parse_constraint_flags(args: argparse.Namespace) -> Budget:
    """Return the budget given by the constraint flags. A flag that `args` lacks is ignored."""
    flags = vars(args)
    limits: dict[str, Any] = {}
    for name, (_, constraint_type) in NAMED_CONSTRAINTS.items():
        if flags.get(name) is not None:
            limits[name] = _parse_percent(console.format_flag(name), constraint_type, flags[name])
    for name, constraint_type in RATE_CONSTRAINTS.items():
        if flags.get(name):
            flag = console.format_flag(name)
            limits[name] = _parse_rate_limits(flag, constraint_type, flags[name])
    if flags.get("strict") and not limits:
        raise ValueError("--strict requires a constraint, such as --max-eo.")
    return Budget(**limits, strict=bool(flags.get("strict")))
