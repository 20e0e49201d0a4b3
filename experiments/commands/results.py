"""Rebuild the tables of a Markdown page from the runs of the commands that it shows.

    tadet results docs/results.md

A line `<!-- table: LAYOUT -->` precedes each table, and refers to the last ```sh block above it.
Those commands run in the current directory, so they train only what is missing. LAYOUT is metrics,
changes, effects, worst, queries or debiased. A last column headed "Paper..." is preserved.
A line `<!-- picture: NAME -->` before an image replaces that image with the comparison's plot NAME.
"""

import shlex
from collections.abc import Sequence
from pathlib import Path

from .. import console
from ..compare.sweep import run_comparison
from ..tools.results_page import CommandOutputs, rebuild_page
from . import compare, debias


def run_page_command(line: str, outputs: CommandOutputs) -> None:
    """Run one `line` of a page's shell block, and add its results to `outputs`."""
    try:
        match shlex.split(line, comments=True):
            case ["tadet", "compare", *flags]:
                flags.append(f"--report={outputs.report_directory}")
                comparison = compare.build_comparison(*compare.parse_arguments(flags))
                outputs.settings += run_comparison(comparison)
            case ["tadet", "debias", *flags]:
                outputs.debias_directories.append(debias.run_debias(flags))
            case _:
                raise ValueError(f"A table needs `tadet compare` or `tadet debias`, not: {line}")
    except SystemExit:  # argparse has printed the reason.
        raise ValueError(f"This command has invalid flags: {line}") from None


def main(argv: Sequence[str] | None = None) -> int:
    """Run `tadet results`, and return its exit status."""
    parser = console.make_parser(__doc__)
    parser.add_argument("page", type=Path, help="Markdown file to rewrite")
    parser.add_argument("sections", nargs="*", help="rebuild only the tables under these headings")
    args = parser.parse_args(argv)
    return console.run_command(lambda: rebuild_page(args.page, args.sections, run_page_command))
