"""Find whom a model fails, with no group labels: sets of similar photos with more errors.

  tadet slices predicted.csv --data photos --html slices.html --label-sheet sheet.csv

It reads and joins its tables as `tadet audit` does.
"""

import argparse
import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from .. import console
from ..output_files import LABEL_SHEET, SLICES_PAGE, Output, check_outputs, write_output
from ..runs.config import check_value
from ..slices.finding import Slice, SliceInputs, find_slices
from ..slices.label_sheet import sample_sheet_rows, select_sheet_key, write_label_sheet
from ..slices.loading import SliceConfig, SliceData
from ..slices.page import render_page
from ..tabular.expressions import get_referenced_columns
from ..tabular.values import GROUP_COLUMN
from . import audit_options
from .options import add_shared_arguments

NO_SLICES_NOTE = (
    "That does not show that the model is fair. The search can miss a small group, and one that "
    "does not look different. To measure a group, label the photos that --label-sheet lists."
)
HOLDOUT_NOTE = (
    "Half of the people selected the slices. The recalls are the other half's, in percent with 95% "
    "intervals. A slice shows where the errors are, and not why. Others may have been missed."
)
NO_ERRORS_NOTE = (
    "So it has no weak slice. Check that it was not trained on these, and that the predictions are "
    "not a copy of the labels."
)


def build_parser() -> argparse.ArgumentParser:
    """Return the parser of `tadet slices`."""
    parser = console.make_parser(__doc__)
    parser.add_argument(
        "predictions", type=Path, metavar="FILE", help="a table of predictions, or a run directory"
    )
    audit_options.add_task_flags(parser)
    audit_options.add_table_flags(parser)
    parser.add_argument(
        "--features",
        help="features to use in place of images: FILE.npy, with a row for each row of the table, "
        "or COLUMN,...",
    )
    parser.add_argument(
        "--html", type=Path, metavar="FILE", help="write a page with the images of each slice"
    )
    parser.add_argument(
        "--label-sheet",
        type=Path,
        metavar="FILE",
        help="write a .csv file of sampled images to label with their group",
    )
    parser.add_argument(
        "--sheet-size",
        type=int,
        default=200,
        metavar="N",
        help="number of rows in the label sheet (default: %(default)s)",
    )
    add_shared_arguments(parser, "--model", "--image-size", "--images", "--cache", "--device")
    return parser


def _build_config(args: argparse.Namespace) -> SliceConfig:
    """Validate the flags and the output paths, and return the settings of the search."""
    for name in ("image_size", "sheet_size"):
        check_value(name, getattr(args, name), {"positive": True})
    outputs = [
        Output("--html", args.html, SLICES_PAGE),
        Output("--label-sheet", args.label_sheet, LABEL_SHEET),
    ]
    check_outputs(outputs, inputs=[args.predictions, args.features, *args.data])
    return SliceConfig(
        predictions=args.predictions,
        data_config=replace(
            audit_options.build_data_config(args), task=args.task or "", image_root=args.images
        ),
        columns=audit_options.build_prediction_columns(args.prediction, args.score, args.threshold),
        features=args.features,
        model=args.model,
        image_size=args.image_size,
        cache=args.cache,
        device=args.device,
    )


def _list_summary_sentences(
    data: SliceData, inputs: SliceInputs, slice_count: int, skipped_classes: Sequence[str]
) -> list[str]:
    """Return the headline, followed by the notes that qualify it."""
    extent = f"{len(inputs.y_true):,} {data.unit} of {inputs.person_ids.max() + 1:,} people"
    if slice_count:
        subject = "One weak slice is" if slice_count == 1 else f"{slice_count} weak slices are"
        sentences = [f"{subject} confirmed, in {extent}.", HOLDOUT_NOTE]
    elif np.array_equal(inputs.y_true, inputs.y_pred):
        sentences = [f"The model makes no errors on {extent}.", NO_ERRORS_NOTE]
    else:
        sentences = [f"No weak slice is confirmed, in {extent}.", NO_SLICES_NOTE]
    if skipped_classes:
        class_list = console.format_truncated_list(skipped_classes)
        sentences.append(f"These classes are too small to search: {class_list}.")
    return sentences


def _format_slices(data: SliceData, slices: Sequence[Slice]) -> str:
    """Return a table with the size and the recall of each slice."""
    rows = [["Slice", data.unit.capitalize(), "Recall", "Rest of the class"]]
    for number, confirmed in enumerate(slices, start=1):
        name = f"{number}. {data.target.name}: {confirmed.label}; {confirmed.description}"
        recalls = [confirmed.recall.format_percent(), confirmed.rest.format_percent()]
        rows.append([name, f"{len(confirmed.rows):,}", *recalls])
    return console.format_table(rows)


def _format_command(words: Sequence[str], flags: dict[str, Any]) -> str:
    """Return a `tadet` command line. A flag is repeated for a list, and is omitted for None."""
    arguments = ["tadet", *words]
    for name, values in flags.items():
        for value in values if isinstance(values, list) else [values]:
            arguments += [] if value is None else [console.format_flag(name), str(value)]
    return shlex.join(arguments)


def _list_sheet_commands(data: SliceData, sheet: Path) -> list[str]:
    """Return the `audit` and `debias` commands that read the filled `sheet`."""
    config, tables = data.config, data.tables
    data_config = config.data_config
    paths = [*map(Path, data_config.paths), sheet]
    flags: dict[str, Any] = {
        "data": paths,
        "task": tables.task,
        "protected": GROUP_COLUMN,
        "where": list(data_config.filters),
        "person": data_config.person,
        "missing_values": list(data_config.missing_values or ()),
    }
    audit_flags = flags | config.columns._asdict() | {"id": data_config.key}
    audit_command = _format_command(["audit", str(config.predictions)], audit_flags)

    # `debias` takes the table of the classes first, and joins the others to it.
    paths = [tables.main_path, *paths]
    expressions = [*(config.features or "").split(","), *data_config.filters, data_config.person]
    label_tables = [source.table for source in tables.label_tables]
    for expression in filter(None, expressions):
        is_labeled = any(get_referenced_columns(table, [expression]) for table in label_tables)
        if not is_labeled and get_referenced_columns(tables.model_tables[0].table, [expression]):
            paths.insert(1, config.predictions)
    flags |= {"data": list(dict.fromkeys(paths)), "features": config.features}
    flags |= {"images": None if config.features else data_config.image_root}
    return [audit_command, _format_command(["debias"], flags)]


def _run(args: argparse.Namespace) -> None:
    """Search for slices, write the requested files, and print the result."""
    data = SliceData(_build_config(args))
    inputs = data.build_search_inputs()
    slices, skipped_classes = find_slices(inputs)
    summary = _list_summary_sentences(data, inputs, len(slices), skipped_classes)
    sections = [console.wrap_sentences(summary[:1])]
    if slices:
        sections.append(_format_slices(data, slices))
    sections.append(console.wrap_sentences([*summary[1:], *data.notes]))

    sheet_rows = []
    if args.label_sheet:
        sheet_key = select_sheet_key(data)
        sheet_rows = sample_sheet_rows(data, sheet_key, inputs.person_ids, args.sheet_size)
        extent = f"{args.label_sheet} lists {len(sheet_rows):,} {data.unit}."
        request = f"{extent} Fill in its column group. Then measure the gap, or reduce it:"
        sections.append("\n  ".join([request, *_list_sheet_commands(data, args.label_sheet)]))
    if args.html:
        write_output(args.html, render_page(data, slices, summary, sheet_rows))
        sections.append(f"Page: {args.html}")
    if args.label_sheet:  # After the page, whose images may fail to load.
        write_label_sheet(args.label_sheet, sheet_key, sheet_rows)
    print("\n\n".join(sections))


def main(argv: Sequence[str] | None = None) -> int:
    """Run `tadet slices`, and return its exit status."""
    args = build_parser().parse_args(argv)
    return console.run_command(lambda: _run(args))
