"""Compare methods over loss weights and seeds, or reproduce a table of the paper.

  tadet compare --table 1 --data celeba
  tadet compare --task Smiling --protected Male --methods mmd "tadet --beta 0"

Any other flag of `tadet train` applies to every method and to the controls. Finished runs are
reused. Each method's weights are selected on validation data: the lowest EO among those whose BA is
at most two points below the baseline's, or else the highest BA.

--table trains the paper's losses, with raw queries and unweighted classes, at every preset. At
small and tiny, Table 1 adds our variant of TADeT, which has that preset's defaults.
"""

import argparse
import shlex
from collections.abc import Iterable, Sequence
from itertools import zip_longest
from pathlib import Path

from .. import catalogue, console
from ..compare.paper_tables import (
    PAPER_SETTINGS,
    PAPER_TABLES,
    VARIANT_LABEL,
    PaperTable,
    format_published_values,
)
from ..compare.plan import MethodEntry, MethodPlan, plan_setting
from ..compare.sweep import Comparison, iterate_pending_jobs, run_comparison
from ..compare.tables import format_comparison
from ..methods.base import get_capabilities
from ..run_storage import SHARED_FLAGS
from ..runs.identity import format_command
from ..runs.plugins import find_method
from .train import build_run_parser

PRESET_INPUTS = ("task", "protected", "data", "device", "pretrained")


def add_grid_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags that apply either to the comparison or to one entry of --methods."""
    description = "values of {} to try (default: its default times each of --factors)"
    for flag, weight in [("--alphas", "--alpha"), ("--betas", "--beta")]:
        help_text = description.format(weight)
        parser.add_argument(flag, nargs="+", type=float, metavar="X", help=help_text)


def parse_arguments(argv: Sequence[str] | None) -> tuple[argparse.Namespace, list[str]]:
    """Return the comparison's own flags, and the remaining flags of `tadet train`."""
    parser = console.make_parser(__doc__)
    add = parser.add_argument
    add("--table", type=int, choices=PAPER_TABLES, help="number of the paper's table to reproduce")
    add("--task", nargs="+", default=[], help="target column of each setting")
    add("--protected", nargs="+", default=[], help="protected attribute of each setting")
    add("--methods", nargs="+", help="methods, each with any flags of its own (default: tadet)")
    seeds_help = "seeds with which every method is trained (default: 0 1 2)"
    add("--seeds", nargs="+", type=int, default=[0, 1, 2], metavar="N", help=seeds_help)
    add_grid_arguments(parser)
    factors_help = "multiples of each default loss weight to try (default: 0.3 1)"
    add("--factors", nargs="+", type=float, default=[0.3, 1], metavar="X", help=factors_help)
    first_seed_help = (
        "select the weights on the first seed, and train the other seeds only at those"
    )
    add("--sweep-first-seed", action="store_true", help=first_seed_help)
    add("--pretrained", action="store_true", help="start from a pretrained network")
    add("--pending", action="store_true", help="print the unfinished runs' commands, and exit")
    add(
        "--report", type=Path, help="directory for the tables (default: OUT/tableN, OUT/comparison)"
    )
    args, run_flags = parser.parse_known_args(argv)
    for name in ("--seed", "--method"):
        if any(flag.partition("=")[0] == name for flag in run_flags):
            parser.error(f"a comparison takes {name}s, not {name}")
    return args, run_flags


def build_comparison(args: argparse.Namespace, run_flags: list[str]) -> Comparison:
    """Validate the result of `parse_arguments`, load the data, and plan the runs."""
    if args.table and args.methods:
        raise ValueError(f"--table {args.table} has its own methods. Pass it or --methods.")
    if args.task and args.protected and len(args.task) != len(args.protected):
        counts = f"{len(args.task)} and {len(args.protected)}"
        raise ValueError(f"--task and --protected need equally many columns, but have {counts}.")
    seeds = list(dict.fromkeys(args.seeds))
    if min(seeds) < 0:
        raise ValueError(f"--seeds must not be negative, but contains {min(seeds)}.")
    if args.pretrained:
        run_flags = [*run_flags, "--pretrained"]
    run_flags = _resolve_preset(run_flags)

    column_pairs = list(zip_longest(args.task, args.protected))
    if args.table and not column_pairs:
        column_pairs = list(PAPER_TABLES[args.table].settings)
    settings = []
    for task, protected in column_pairs or [(None, None)]:
        columns = {"--task": task, "--protected": protected}
        column_flags = [f"{flag}={value}" for flag, value in columns.items() if value is not None]
        settings.append(_parse_setting(args, run_flags + column_flags))

    name = f"table{args.table}" if args.table else "comparison"
    report_directory = args.report or Path(settings[0][0].first_job.config.out) / name
    sweep_seeds = seeds[:1] if args.sweep_first_seed else seeds
    return Comparison(settings, seeds, sweep_seeds, report_directory)


def _resolve_preset(run_flags: list[str]) -> list[str]:
    """Add the default --preset if none is passed, so that it is selected and logged once."""
    args, _ = build_run_parser().parse_known_args([*run_flags, "--task=y", "--protected=a"])
    if "preset" in args:
        return run_flags
    inputs = {name: value for name, value in vars(args).items() if name in PRESET_INPUTS}
    return [*run_flags, f"--preset={catalogue.create(**inputs).preset}"]


def _get_unused_settings(method_names: Iterable[str]) -> set[str]:
    """Return the settings that a built-in method has, and none of these methods."""
    unused = {name for method in catalogue.METHODS.values() for name in method.collect_defaults()}
    for method_name in method_names:
        unused -= find_method(method_name, catalogue.METHODS).collect_defaults().keys()
    return unused


def _parse_setting(args: argparse.Namespace, run_flags: list[str]) -> list[MethodPlan]:
    """Plan the setting whose task and protected attribute are in `run_flags`."""
    if args.table:
        entries = _parse_paper_table(PAPER_TABLES[args.table], args, run_flags)
    else:
        texts = dict.fromkeys(args.methods or ["tadet"])
        entries = [_parse_method_entry(text, args, run_flags) for text in texts]
    method_names = [entry.flags["method"] for entry in entries]
    common_flags = vars(build_run_parser(method_names).parse_args(run_flags))
    unused = common_flags.keys() & _get_unused_settings(method_names)
    if unused:
        raise ValueError(f"None of --methods uses {console.format_flag(min(unused))}. Remove it.")
    shared_settings = {name: value for name, value in common_flags.items() if name in SHARED_FLAGS}
    return plan_setting(entries, shared_settings, args.factors)


def _parse_paper_table(
    table: PaperTable, args: argparse.Namespace, run_flags: list[str]
) -> list[MethodEntry]:
    """Return the rows of `table` with the paper's losses, and then any variant of TADeT."""
    variant = _parse_method_entry("tadet", args, run_flags)._replace(label=VARIANT_LABEL)
    is_reduced = variant.flags["preset"] != "paper"
    entries = []
    for row in table.rows:
        entry = _parse_method_entry(row.method, args, run_flags)
        unused = _get_unused_settings([entry.flags["method"]])
        restored = {name: value for name, value in PAPER_SETTINGS.items() if name not in unused}
        flags = restored | entry.flags if is_reduced else entry.flags
        entries.append(MethodEntry(row.label, flags, entry.grids))
    if table.has_variant and variant.flags != entries[-1].flags:
        entries.append(variant)
    return entries


def _parse_method_entry(text: str, args: argparse.Namespace, run_flags: list[str]) -> MethodEntry:
    """Parse one entry of --methods, whose own flags override those of the comparison."""
    lexer = shlex.shlex(text, posix=True)
    lexer.whitespace_split = True
    lexer.commenters = lexer.escape = ""  # A backslash is part of a Windows path.
    method, *method_argv = list(lexer) or [""]
    grid_parser = console.make_parser(None)
    add_grid_arguments(grid_parser)
    method_grids, method_argv = grid_parser.parse_known_args(method_argv)
    grids = {"alpha": method_grids.alphas or args.alphas, "beta": method_grids.betas or args.betas}

    # A method's flag that is passed to the comparison reaches only the methods that have it.
    parser = build_run_parser([method])
    common_args, _ = parser.parse_known_args(run_flags)
    method_args = parser.parse_args([f"--method={method}", *method_argv])
    unused = _get_unused_settings([method])
    if not get_capabilities(find_method(method, catalogue.METHODS)).trains:
        unused |= set(SHARED_FLAGS)
    flags = {name: value for name, value in vars(common_args).items() if name not in unused}
    return MethodEntry(" ".join([method, *method_argv]), flags | vars(method_args), grids)


def compare_and_print(args: argparse.Namespace, run_flags: list[str]) -> None:
    """Run the command, and print its results."""
    comparison = build_comparison(args, run_flags)
    if args.pending:
        configs = [job.config for job in iterate_pending_jobs(comparison)]
        for config in sorted(configs, key=lambda config: config.method != "baseline"):
            print(format_command(config))
    else:
        print(format_comparison(run_comparison(comparison)))
        if args.table:
            print(f"\n{format_published_values(args.table)}")
        print(f"\nSaved in {comparison.report_directory}")


def main(argv: Sequence[str] | None = None) -> int:
    """Run `tadet compare`, and return its exit status."""
    args, run_flags = parse_arguments(argv)
    return console.run_command(lambda: compare_and_print(args, run_flags), console.BATCH_SIZE_HINT)
