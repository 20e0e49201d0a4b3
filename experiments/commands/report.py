"""Write an HTML report on finished runs, for a reader who does not know fairness metrics.

    tadet report runs/Smiling-Male/tadet-seed0-0123456789

One run is compared with its control, or else with its baseline. Of several runs, the first is the
reference, and the verdict is on the last.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

from .. import console
from ..output_files import RATE_PLOT_KINDS
from ..reports.page import write_report
from ..run_storage import RunRecord


def add_rate_output_flags(parser: argparse.ArgumentParser) -> None:
    """Add --table, --figure and --plot, which `tadet audit` also has."""
    parser.add_argument(
        "--table",
        type=Path,
        metavar="FILE",
        help="also write each group's rates, as .csv in fractions or as .tex",
    )
    parser.add_argument(
        "--figure",
        type=Path,
        metavar="FILE",
        help="also write a plot by group, as .svg, .png or .pdf",
    )
    parser.add_argument(
        "--plot",
        choices=[kind.value for kind in RATE_PLOT_KINDS],
        help="kind of plot that --figure writes (default: forest)",
    )


def run_report(args: argparse.Namespace) -> None:
    """Write the report, and print the path of each output."""
    page_path = args.html or RunRecord.open(args.runs[-1]).directory / "report.html"
    write_report(args.runs, page_path, args.table, args.figure, args.plot)
    for path in filter(None, [page_path, args.table, args.figure]):
        print(f"Saved in {path}")


def main(argv: Sequence[str] | None = None) -> int:
    """Run `tadet report`, and return its exit status."""
    parser = console.make_parser(__doc__)
    parser.add_argument(
        "runs", type=Path, metavar="RUN", nargs="+", help="a finished run directory"
    )
    parser.add_argument(
        "--html",
        type=Path,
        metavar="FILE",
        help="path of the report (default: report.html in the last run directory)",
    )
    add_rate_output_flags(parser)
    args = parser.parse_intermixed_args(argv)
    return console.run_command(lambda: run_report(args))
