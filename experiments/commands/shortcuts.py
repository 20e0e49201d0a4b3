"""Benchmark five methods on the problems that they were designed for, each against its control.

The problems are synthetic digits with a color shortcut, a mark shortcut, or a rare group. Finished
runs are reused. The full table takes about ten minutes on one CPU core.

Each problem has 3,000 training, 1,000 validation and 2,000 test images. They blend a 3 and an 8,
since unmitigated training removes most of the bias if the shapes are unambiguous. Outside training,
the group is independent of the label. Problems and settings were selected on validation data.
"""

import argparse
from collections.abc import Sequence

from .. import console
from ..compare.results import RunGroup
from ..compare.sweep import BA_TOLERANCE
from ..compare.tables import format_change, format_seeds_note
from ..tools.shortcut_benchmark import is_improvement, run_trials
from ..tools.synthetic_digits import SHORTCUT_PROBLEMS
from ..verdicts import BALANCED_ACCURACY, EQUALIZED_ODDS
from .options import MACHINE_ARGUMENTS, add_shared_arguments

METRICS = (EQUALIZED_ODDS, BALANCED_ACCURACY)
NOTE = (
    "Test split, percent. A change is from the control above it, with a 95% paired interval. "
    f"A method helps if EO falls significantly while BA loses at most {100 * BA_TOLERANCE:g} "
    "points. (diverged): a run's validation BA collapsed in an epoch, which was not selected."
)


def format_runs(label: str, runs: RunGroup) -> list[str]:
    """Return a row's label, mean EO and mean BA."""
    means = [console.format_percent(runs.get_mean(metric)) for metric in METRICS]
    return [f"{label} (diverged)" if runs.diverged_count else label, *means]


def benchmark_and_print(args: argparse.Namespace) -> None:
    """Run the command, and print its results."""
    seeds = list(dict.fromkeys(args.seeds))
    machine_flags = dict(out=args.out, cache=args.cache, device=args.device)
    rows = [["Problem and method", "EO", "BA", "EO change", "BA change", "Helps"]]
    plot_lines = []
    previous_controls = None
    for trial, result in run_trials(args.problems, seeds, machine_flags):
        if result.control_runs and result.control_runs.directories != previous_controls:
            previous_controls = result.control_runs.directories
            label = f"{trial.problem}: {result.control_label}"
            rows.append([*format_runs(label, result.control_runs), "", "", ""])
        changes = [format_change(result, metric) for metric in METRICS]
        verdict = "yes" if is_improvement(result.changes) else "no"
        rows.append([*format_runs(f"  {result.label}", result.runs), *changes, verdict])
        plot_paths = result.runs.directories[0].glob("*.png")
        plot_lines += [f"{result.label}: {path}" for path in plot_paths]
    note = console.wrap_sentences([NOTE + format_seeds_note(len(seeds))])
    print(console.format_table(rows), "", note, *plot_lines, sep="\n")


def main(argv: Sequence[str] | None = None) -> int:
    """Run `tadet shortcuts`, and return its exit status."""
    parser = console.make_parser(__doc__)
    problems = list(SHORTCUT_PROBLEMS)
    add = parser.add_argument
    help_text = "synthetic problems to benchmark (default: all)"
    add("--problems", nargs="+", choices=problems, default=problems, help=help_text)
    add("--seeds", nargs="+", type=int, default=[0, 1, 2], help="training seeds (default: 0 1 2)")
    add_shared_arguments(parser, *MACHINE_ARGUMENTS)
    args = parser.parse_args(argv)
    return console.run_command(lambda: benchmark_and_print(args))
