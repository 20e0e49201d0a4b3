"""Plot the training curves and the paper's figures for a finished run.

curves       each loss term and validation metric by epoch, for the run and for its baseline
activations  Figures 1, 4 and 8: mean query and key maps of each cell, before and after debiasing
attributes   EO against every other attribute, for the run and for its baseline (Figure 3)
cells        Figures 5 to 7: the size of each (y, a) cell
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

from .. import console
from ..analysis.run_data import DataLocation
from ..analysis.run_figures import FORMATS, FigureOptions, StageMaps, write_run_figures
from ..output_files import PlotKind
from ..run_storage import RunRecord


def add_location_flags(parser: argparse.ArgumentParser) -> None:
    """Add the flags of a `DataLocation`, which `tadet probe` also has."""
    parser.add_argument("--data", help="path of the run's data, if it has moved")
    parser.add_argument("--images", help="path of the images, if they are not beside --data")
    parser.add_argument("--device", default="auto", help="cpu, cuda, cuda:N or mps (default: auto)")


def format_distances(stage_maps: StageMaps) -> str:
    """Return the table of mean distances between the groups' maps."""
    rows = [["Mean over classes, heads and channels", "Distance", "Spread", "Relative"]]
    for stage, maps_by_kind in stage_maps.items():
        for kind, maps in maps_by_kind.items():
            values = (
                maps.compute_distance(),
                maps.compute_spread(),
                maps.compute_relative_distance(),
            )
            rows.append([f"{stage} {kind.lower()}", *(f"{value.mean():.3f}" for value in values)])
    return console.format_table(rows)


def run_figures(args: argparse.Namespace) -> None:
    """Write the figures, and print the distances and the path of each file."""
    run = RunRecord.open(args.run)
    options = FigureOptions(
        kinds=[PlotKind(name) for name in args.figure or ()],
        heads=args.head,
        channels=args.channel,
        location=DataLocation(args.data, args.images, args.device),
        output_directory=args.out or run.directory / "figures",
    )
    paths, stage_maps = write_run_figures(run, options)
    if stage_maps:
        print(format_distances(stage_maps), end="\n\n")
    print(*paths, sep="\n")


def main(argv: Sequence[str] | None = None) -> int:
    """Run `tadet figures`, and return its exit status."""
    parser = console.make_parser(__doc__)
    parser.add_argument("run", type=Path, help="a finished run directory")
    parser.add_argument(
        "--figure",
        nargs="+",
        choices=[kind.value for kind in FORMATS],
        help="figures to plot (default: all that apply)",
    )
    parser.add_argument(
        "--head", nargs="+", type=int, default=[0], help="attention heads to map (default: 0)"
    )
    parser.add_argument(
        "--channel", nargs="+", type=int, default=[0], help="channels of each head (default: 0)"
    )
    add_location_flags(parser)
    parser.add_argument("--out", type=Path, help="output directory (default: RUN/figures)")
    args = parser.parse_args(argv)
    return console.run_command(lambda: run_figures(args))
