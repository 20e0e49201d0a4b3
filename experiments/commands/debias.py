"""Fit the most accurate model under a fairness constraint, on images or on any model's features.

The model needs no protected attribute to predict. The verdict is on the test split, and the exit
status is 3 if the constraint is not met. Another constraint on the same data takes seconds.

With --classifier, it refits only the last layer of your own transformers or timm checkpoint.
"""

import argparse
import math
import shlex
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from .. import console
from ..debias.readers import FitOptions
from ..debias.run import DebiasConfig, run_or_reuse
from ..output_files import RUN_PAGE, Output, check_outputs, write_output
from ..pretrained.finetuning import Pretrained
from ..reports import candidates
from ..reports.context import ReportContext
from ..reports.html_report import render_report
from ..reports.page import load_report_context
from ..reports.sentences import list_verdict_sentences
from ..reports.text import format_metrics
from ..run_storage import AttributeRecord, Record, RunRecord
from ..run_storage.files import get_model_path
from ..runs.config import build_data_config, check_value, drop_none
from ..user_models.checkpoint_run import refit_checkpoint
from ..verdicts import BALANCED_ACCURACY, Evaluation
from .audit_options import add_constraint_flags, parse_constraint_flags
from .options import DATA_ARGUMENTS, MACHINE_ARGUMENTS, add_shared_arguments

# For each flag, what it does, and the flags that therefore do not apply.
EXCLUDED_FLAGS = {
    "--features": ("reads no images", ("--images", "--model", "--image-size")),
    "--classifier": (
        "keeps its own network and preprocessing",
        ("--features", "--model", "--image-size", "--epochs"),
    ),
}


def build_parser() -> argparse.ArgumentParser:
    """Return the parser of `tadet debias`."""
    parser = console.make_parser(__doc__)
    add_shared_arguments(parser, "--task")
    parser.add_argument(
        "--protected",
        action="append",
        help="protected attribute, such as COLUMN or sex+age:60; may be repeated",
    )
    add_constraint_flags(parser)
    add_shared_arguments(parser, *DATA_ARGUMENTS)
    parser.add_argument(
        "--features",
        help="features to use in place of images: FILE.npy, with a row for each row of the table, "
        "or COLUMN,...",
    )
    add_shared_arguments(parser, "--model", "--image-size")
    parser.add_argument(
        "--epochs",
        type=int,
        metavar="N",
        help=f"training epochs of the attention base learners (default: {FitOptions().epochs})",
    )
    parser.add_argument(
        "--classifier",
        metavar="MODEL",
        help="directory or Hub name of a transformers or timm image classifier, whose last layer "
        "is refitted on the validation rows",
    )
    parser.add_argument(
        "--labels",
        metavar="CLASS,...",
        help="class of --task that each output of --classifier predicts, in order (default: the "
        "checkpoint's label names)",
    )
    parser.add_argument(
        "--unseen",
        action="append",
        metavar="CONDITION",
        help="rows that --classifier was not trained on, as for --where, or all; half become "
        "validation rows and half test rows (default: the table's validation and test splits)",
    )
    add_shared_arguments(parser, "--seed", *MACHINE_ARGUMENTS)
    parser.set_defaults(model=None, image_size=None)  # --features rejects explicit values.
    return parser


def build_config(args: argparse.Namespace, argv: Sequence[str]) -> DebiasConfig:
    """Validate the flags `args`, which were parsed from `argv`, and return the run's settings."""
    budget = parse_constraint_flags(args)
    first_attribute, *other_attributes = args.protected or [None]
    data_config = build_data_config(vars(args) | {"protected": first_attribute})
    for name in ("epochs", "image_size"):
        check_value(name, getattr(args, name), {"positive": True})
    for name in ("seed", "out", "cache", "device", "classifier", "labels"):
        check_value(name, getattr(args, name), {"positive": False})
    _check_flags_apply(args)
    backbone = Pretrained.defaults | drop_none(vars(args))
    return DebiasConfig(
        data_config=replace(data_config, protected=(*data_config.protected, *other_attributes)),
        budget=budget,
        command=shlex.join(["tadet", "debias", *argv]),
        features=args.features,
        model=backbone["model"],
        image_size=backbone["image_size"],
        epochs=args.epochs or FitOptions().epochs,
        seed=args.seed,
        out=args.out,
        cache=args.cache,
        device=args.device,
        classifier=args.classifier,
        labels=args.labels,
        unseen=tuple(args.unseen or ()),
    )


def _check_flags_apply(args: argparse.Namespace) -> None:
    """Raise ValueError for a flag that the other flags in `args` would cause to be ignored."""
    passed_flags = set(map(console.format_flag, drop_none(vars(args))))
    for flag, (reason, excluded_flags) in EXCLUDED_FLAGS.items():
        for excluded_flag in excluded_flags:
            if {flag, excluded_flag} <= passed_flags:
                raise ValueError(f"{excluded_flag} cannot be used with {flag}, which {reason}.")
    for flag in ("--labels", "--unseen"):
        if flag in passed_flags and args.classifier is None:
            raise ValueError(f"{flag} applies only with --classifier.")


def _run_or_reuse(config: DebiasConfig) -> Path:
    """Return the directory of the finished run of `config`, for a new model or a classifier."""
    return run_or_reuse(config) if config.classifier is None else refit_checkpoint(config)


def run_debias(argv: Sequence[str]) -> Path:
    """Train or reuse the run with the flags `argv`, and return its directory."""
    return _run_or_reuse(build_config(build_parser().parse_args(argv), argv))


def format_frontier(records: Sequence[Record]) -> str:
    """Return a table of the Pareto front, with the unconstrained and the selected candidate."""
    constrained_names = candidates.get_constrained_metrics(records[0])
    rows = [["Candidate", "EO", "BA", "Worst cell", *constrained_names, ""]]
    pareto_front = candidates.find_pareto_front(records)
    for record in candidates.sort_by_gap(records):
        if record in pareto_front or record["chosen"] or record is records[0]:
            marker = "<- selected" if record["chosen"] else ""
            rows.append([record["name"], *candidates.format_candidate_metrics(record), marker])
    return console.format_table(rows)


def _format_calibration(attribute: AttributeRecord) -> str:
    """Return the sentence with the calibration error of the risk in each group."""
    assert attribute.risk_calibration_error is not None
    errors = [
        f"{console.format_percent(math.nan if error is None else error)} ({group})"
        for group, error in zip(
            attribute.names.groups, attribute.risk_calibration_error, strict=True
        )
    ]
    sentence = f"The risk's calibration error, by {attribute.names.protected}: {'; '.join(errors)}."
    return console.wrap_sentences([sentence])


def _format_pooled_metrics(evaluation: Evaluation) -> str:
    """Return the table for a test split in which no row has a known group."""
    rows = [["All groups as one", "BA", "Accuracy"]]
    for title, model in evaluation.models.items():
        estimates = [model.estimates[BALANCED_ACCURACY], model.estimates["accuracy"]]
        rows.append([title, *(estimate.format_percent() for estimate in estimates)])
    return console.format_table(rows)


def _format_results(run: RunRecord, context: ReportContext) -> str:
    """Return the verdict, the frontier, and the test metrics by each attribute."""
    assert run.frontier is not None
    verdict = context.verdict
    caption = f"The frontier. {run.frontier['measured_on']}"
    attribute_count = len(run.attributes)
    if attribute_count > 1:
        caption += " Each metric is that of the attribute on which it is worst."
    sections = [
        console.wrap_sentences([*list_verdict_sentences(verdict), *run.frontier["notes"]]),
        console.wrap_sentences([caption]),
        format_frontier(run.frontier["candidates"]),
    ]
    data_name = f"{run.dataset.name} (synthetic)" if run.dataset.synthetic else run.dataset.name
    for evaluation, attribute in zip(verdict.evaluations, run.attributes, strict=True):
        heading = f"Test split: {run.names.task} by {attribute.names.protected}, on {data_name}"
        sections.append(console.escape_control_characters(heading))
        if evaluation.has_groups:
            table = format_metrics(evaluation, with_scores=False, attribute_count=attribute_count)
            if attribute.risk_calibration_error is not None:
                table += f"\n{_format_calibration(attribute)}"
            sections.append(table)
        else:
            sections.append(_format_pooled_metrics(evaluation))
    return "\n\n".join(sections)


def _run(args: argparse.Namespace, argv: Sequence[str]) -> int:
    """Run the command, write its report, and return the verdict's exit status."""
    directory = _run_or_reuse(build_config(args, argv))
    report_path = directory / "report.html"
    check_outputs([Output("--out", report_path, RUN_PAGE)])
    context = load_report_context([directory])
    write_output(report_path, render_report(context))
    print(_format_results(RunRecord.read(directory), context))
    print(f"\nModel:  {get_model_path(directory)}\nReport: {report_path}")
    return context.verdict.exit_status


def main(argv: Sequence[str] | None = None) -> int:
    """Run `tadet debias`, and return its exit status."""
    arguments = list(sys.argv[1:] if argv is None else argv)
    args = build_parser().parse_args(arguments)
    memory_hint = "Lower --image-size." if args.features is None else "Pass fewer --features."
    if args.classifier is not None:
        memory_hint = "Pass --device cpu."
    return console.run_command(lambda: _run(args, arguments), memory_hint)
