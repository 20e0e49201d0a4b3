"""Measure how well the group can be predicted from a model's representations, within each class.

An adversary at chance proves little, since it may only have failed to converge. This fits new
linear probes on the training split, one for each class, and scores them on the test split.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

from .. import console
from ..analysis.probes import REPRESENTATIONS, probe_run
from ..analysis.run_data import DataLocation
from ..run_storage import RunRecord
from .figures import add_location_flags


def run_probes(args: argparse.Namespace) -> None:
    """Print the probes' balanced accuracy for each run."""
    runs = [RunRecord.open(directory) for directory in args.runs]
    names = runs[0].names
    for run in runs:
        if run.names != names:
            raise ValueError(
                f"{runs[0].directory} and {run.directory} have different classes or groups. "
                "Probe them one at a time."
            )
    location = DataLocation(args.data, args.images, args.device)
    rows = [["", *map(str.capitalize, REPRESENTATIONS)]]
    for run in runs:
        accuracies = probe_run(run, args.layer, location)
        cells = {name: estimate.format_percent() for name, estimate in accuracies.items()}
        rows.append([run.directory.name, *(cells.get(name, "") for name in REPRESENTATIONS)])
    chance = console.format_percent(1 / len(names.groups))
    print(console.format_table(rows), end="\n\n")
    print(f"BA of predicting {names.protected} within each class, in percent. Chance is {chance}.")


def main(argv: Sequence[str] | None = None) -> int:
    """Run `tadet probe`, and return its exit status."""
    parser = console.make_parser(__doc__)
    parser.add_argument("runs", nargs="+", type=Path, help="finished run directories")
    help_text = "transformer block whose representations are probed, from 1 (default: the last)"
    parser.add_argument("--layer", type=int, help=help_text)
    add_location_flags(parser)
    args = parser.parse_args(argv)
    return console.run_command(lambda: run_probes(args))
