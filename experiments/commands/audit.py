"""Audit any model's predictions for fairness, or compare two models. No images are needed.

tadet audit predictions.csv --task dx=mel --protected sex --protected age:60 --max-eo 5
"""

import argparse
import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from .. import console
from ..audit.file_audit import audit_files
from ..audit.operating_point import ThresholdRule
from ..audit.sources import PredictionColumns
from ..filesystem import format_json
from ..output_files import AUDIT_JSON, AUDIT_PAGE, Output, check_outputs, write_output
from ..reports import outputs
from . import audit_options
from .report import add_rate_output_flags


def add_task_flags(parser: argparse.ArgumentParser) -> None:
    """Add the flags that are repeated for each task of a multi-label model."""
    add = partial(parser.add_argument, action="append", default=[])
    help_text = "true class, as in dx, dx=mel,bcc or age:60 (default: y); may be repeated"
    add("--task", metavar="COLUMN", help=help_text)
    add("--prediction", metavar="COLUMN", help="predicted class of each task (default: prediction)")
    add("--score", metavar="COLUMN", help="score of each task's positive class (default: score)")
    help_text = (
        "predict positive where the score exceeds X, or a threshold that is selected on the "
    )
    help_text += "validation rows by sensitivity=PERCENT, specificity=PERCENT or youden"
    add("--threshold", metavar="X|RULE", help=f"{help_text}; pass one for all tasks, or one each")
    help_text = "each model's validation predictions (default: the rows with split=val)"
    add("--validation", metavar="FILE", type=Path, help=help_text)


def build_parser() -> argparse.ArgumentParser:
    """Return the parser of `tadet audit`."""
    parser = console.make_parser(__doc__.splitlines()[0], prog="tadet audit")
    add = parser.add_argument
    add("first", metavar="FILE", type=Path, help="table with one row per prediction")
    help_text = "table of a later model on the same rows, to which the constraints apply"
    add("second", metavar="FILE", type=Path, nargs="?", help=help_text)
    help_text = "protected attribute, as in race or sex+age:60 (default: a, group); may be repeated"
    add("--protected", metavar="COLUMN", action="append", default=[], help=help_text)
    help_text = "also report each group's difference from this group; one for each attribute"
    add("--reference", metavar="[ATTRIBUTE=]GROUP", action="append", default=[], help=help_text)
    add_task_flags(parser)
    add("--weight", metavar="COLUMN", help="sampling weight of each row")
    audit_options.add_table_flags(parser)
    add("--verbose", action="store_true", help="also print the definitions and the leakage table")
    add("--json", metavar="FILE", type=Path, help="also write the metrics as JSON, in fractions")
    add("--html", metavar="FILE", type=Path, help="also write an HTML report for non-specialists")
    add_rate_output_flags(parser)
    audit_options.add_constraint_flags(parser)
    audit_options.add_audit_constraint_flags(parser)
    return parser


def parse_task_flags(args: argparse.Namespace) -> dict[str, PredictionColumns]:
    """Pair each --task with its --prediction, --score and --threshold, in order."""
    tasks = args.task or [""]
    thresholds = list(map(audit_options.parse_threshold, args.threshold))
    if args.validation and not any(isinstance(value, ThresholdRule) for value in thresholds):
        raise ValueError("--validation requires a rule, such as --threshold sensitivity=90.")
    if len(set(tasks)) < len(tasks) or (len(tasks) > 1 and not (args.score or args.prediction)):
        raise ValueError("Pass each --task once, with its own --score or --prediction.")
    values_by_flag = {
        "--prediction": args.prediction,
        "--score": args.score,
        "--threshold": thresholds * len(tasks) if len(thresholds) == 1 else thresholds,
    }
    for flag, values in values_by_flag.items():
        if values and len(values) != len(tasks):
            counts = f"{len(values)} for {len(tasks)}"
            raise ValueError(f"Pass one {flag} for each --task, in the same order, not {counts}.")
    columns = [values or [None] * len(tasks) for values in values_by_flag.values()]
    prediction_columns = map(audit_options.build_prediction_columns, *columns, strict=True)
    return dict(zip(tasks, prediction_columns, strict=True))


def validate_arguments(args: argparse.Namespace) -> None:
    """Reject invalid flags and output paths before any table is read."""
    for path in (args.first, args.second, *args.validation):
        if path and path.is_dir():
            raise ValueError(
                f"{path} is a directory. Pass its predictions.csv, or use tadet report."
            )
    if len(args.validation) not in (0, 2 if args.second else 1):
        raise ValueError("Pass one --validation for each model's file, in the same order.")
    if not args.second and (args.max_eo_rise is not None or args.max_ba_drop is not None):
        raise ValueError(
            "--max-eo-rise and --max-ba-drop require two files, the earlier one first."
        )
    output_files = [
        Output("--json", args.json, AUDIT_JSON),
        Output("--html", args.html, AUDIT_PAGE),
        *outputs.list_rate_outputs(args.table, args.figure, args.plot),
    ]
    check_outputs(output_files, inputs=[args.first, args.second, *args.validation, *args.data])


def run_audit_command(args: argparse.Namespace, arguments: Sequence[str]) -> int:
    """Run the audit, write its outputs, print it and return the exit status."""
    validate_arguments(args)
    result = audit_files(
        [path for path in (args.first, args.second) if path],
        replace(
            audit_options.build_data_config(args), protected=args.protected, weight=args.weight
        ),
        parse_task_flags(args),
        audit_options.parse_constraint_flags(args),
        command=["tadet", "audit", *arguments],
        validation_paths=args.validation,
        references=args.reference,
    )
    outputs.write_rate_outputs(result.verdict, args.table, args.figure, args.plot)
    if args.json:
        write_output(args.json, format_json(result.to_dict()))
    if args.html:
        write_output(args.html, result.to_html())
    print(result.to_text(args.verbose))
    return result.verdict.exit_status


def main(argv: Sequence[str] | None = None) -> int:
    """Run `tadet audit` with the arguments `argv`, and return its exit status."""
    arguments = list(sys.argv[1:] if argv is None else argv)
    args = build_parser().parse_intermixed_args(arguments)
    return console.run_command(lambda: run_audit_command(args, arguments))
