"""Post-process a run, or any table of scores, for equalized odds (Hardt, Price and Srebro 2016).

Each group gets its own randomized threshold, fitted on the validation rows, so that all groups
have one TPR and one FPR there. The result NEEDS THE PROTECTED ATTRIBUTE to predict.
"""

import argparse
import math
from collections.abc import Sequence
from pathlib import Path

from .. import console, stats, thresholds
from ..tabular.data_config import DataConfig
from ..thresholds import DEFAULT_FILE_NAME, OBJECTIVES, ThresholdInputs, ThresholdRule

TABLE_DEFAULTS: dict[str, object] = dict(task="y", protected="a", score="score", where=())
TABLE_DEFAULTS |= dict.fromkeys(["splits", "person", "missing_values"])


def build_parser() -> argparse.ArgumentParser:
    """Return the parser of `tadet thresholds`."""
    parser = console.make_parser(__doc__)
    add = parser.add_argument
    add("run", type=Path, help="a run directory, or a table of scores")
    objective_help = "metric to maximize (default: %(default)s)"
    add("--objective", choices=OBJECTIVES, default=OBJECTIVES[0], help=objective_help)
    add(
        "--out",
        type=Path,
        help="CSV file for the new predictions (default: thresholds-OBJECTIVE.csv in RUN, or for a "
        "table in the current directory)",
    )
    add("--task", help="for a table: binary target, such as dx=mel,bcc (default: y)")
    add("--protected", help="for a table: protected attribute (default: a)")
    add("--score", help="for a table: column of scores for the positive class (default: score)")
    add("--splits", help="for a table: split file (default: the table's split column)")
    help_text = "for a table: person column, file-name pattern, or none (default: inferred)"
    add("--person", "--split-by", help=help_text)
    help_text = "for a table: comma-separated fields that are missing, besides blanks, or none"
    add("--missing-values", metavar="TOKENS", action="append", help=help_text)
    add("--where", action="append", help="for a table: keep only matching rows; may be repeated")
    return parser


def load_inputs(args: argparse.Namespace) -> ThresholdInputs:
    """Load the table or the run that `args` name."""
    values = vars(args)
    overrides = {name: values[name] for name in TABLE_DEFAULTS if values[name] is not None}
    if not args.run.is_file():
        if overrides:
            flag = console.format_flag(min(overrides))
            raise ValueError(f"{flag} applies only to a table, and {args.run} is not a file.")
        return thresholds.load_run_scores(args.run)
    flags = argparse.Namespace(**TABLE_DEFAULTS | overrides)
    config = DataConfig(
        paths=[args.run],
        task=flags.task,
        protected=[flags.protected],
        person=flags.person,
        filters=flags.where,
        split_file=flags.splits,
        missing_values=flags.missing_values,
    )
    return thresholds.load_table_scores(config, flags.score)


def format_rule(rule: ThresholdRule) -> str:
    """Return each prediction that `rule` can sample, with its probability."""
    constants = {-math.inf: "1", math.inf: "0"}
    parts = []
    for threshold, probability in zip(rule.thresholds, rule.probabilities, strict=True):
        if probability:
            prediction = constants.get(threshold, f"score > {threshold:.6g}")
            parts.append(f"{prediction} with probability {probability:.1%}")
    return ", or ".join(parts)


def post_process_and_print(args: argparse.Namespace) -> None:
    """Run the command, and print its results."""
    inputs = load_inputs(args)
    default_directory = Path() if args.run.is_file() else args.run
    path = args.out or default_directory / DEFAULT_FILE_NAME.format(args.objective)
    input_paths = [args.run, args.splits, args.run / "predictions.csv", args.run / "validation.csv"]
    result = thresholds.write_thresholded_predictions(inputs, args.objective, path, input_paths)

    names, validation, test, model_name, unit, _ = inputs
    models = ({model_name: test} if model_name else {}) | {"thresholds": result.predictions}
    print(f"Fitted on {len(validation.y):,} {unit}, and tested on {len(test.y):,} others.\n")
    print(stats.report(models, names, unit, advice=""))
    print("These predictions need the protected attribute, and are partly random.")
    percentage = console.format_percent(result.group_dependent_fraction)
    print(f"For {percentage}% of the {unit}, another group would change the prediction.\n")
    for group, rule in enumerate(result.rules):
        line = f"{stats.format_group_name(names, group)}: predict {format_rule(rule)}"
        print(console.escape_control_characters(line))
    print(f"\nSaved in {path}")


def main(argv: Sequence[str] | None = None) -> int:
    """Run `tadet thresholds`, and return its exit status."""
    args = build_parser().parse_args(argv)
    return console.run_command(lambda: post_process_and_print(args))
