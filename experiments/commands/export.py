"""Write a model as one ONNX file, and validate it against torch.

    tadet export runs/Smiling-Male/tadet-seed0-0123456789 --to smiling.onnx

The input is `pixels`, uint8 RGB of shape (batch, side, side, 3), and the output is `probabilities`,
of shape (batch, classes). The metadata contains the side length and the class names.
"""

from collections.abc import Sequence
from pathlib import Path

from tadet import train

from .. import console, stats
from ..export.api import export, export_int8
from ..export.int8_validation import MetricChange


def main(argv: Sequence[str] | None = None) -> int:
    """Run `tadet export`, and return its exit status."""
    parser = console.make_parser(__doc__)
    parser.add_argument("model", type=Path, metavar="MODEL", help="a model.pt or a run directory")
    parser.add_argument(
        "--to",
        type=Path,
        metavar="FILE",
        help="output file (default: model.onnx or model-int8.onnx, in the directory of model.pt)",
    )
    parser.add_argument(
        "--int8",
        action="store_true",
        help="quantize the transformer blocks, unless that changes a cell's recall or EO",
    )
    parser.add_argument(
        "--data",
        type=Path,
        metavar="PATH",
        help="with --int8, the directory or zip archive of the run's images, if they have moved",
    )
    args = parser.parse_args(argv)
    if args.data and not args.int8:
        parser.error("--data requires --int8.")
    model_file = train.get_model_path(args.model)
    if args.int8:
        return console.run_command(lambda: _run_int8_export(model_file, args.to, args.data))
    return console.run_command(lambda: _run_float32_export(model_file, args.to))


def _run_float32_export(model_file: Path, path: Path | None) -> None:
    """Export the model, and print the result of its validation."""
    path = path or model_file.with_suffix(".onnx")
    max_error = export(model_file, path)
    console.log.info(f"Validated with onnxruntime: within {max_error:.1e} of torch.")
    print(f"Saved in {path}")


def _run_int8_export(model_file: Path, path: Path | None, image_root: Path | None) -> None:
    """Export the model in int8, and print the change of each metric."""
    path = path or model_file.with_name(f"{model_file.stem}-int8.onnx")
    changes = export_int8(model_file, path, image_root)
    rows = [["Recall (images)", "float32", "int8", "change"]]
    for metric in changes:
        before = console.format_percent(metric.float32_value)
        after = console.format_percent(metric.float32_value + metric.change.value)
        rows.append([_format_metric_name(metric), before, after, metric.change.format_percent("+")])
    print(console.format_table(rows))
    significant = [_format_metric_name(metric) for metric in changes if metric.is_significant]
    if significant:
        raise ValueError(
            f"--int8 significantly changes {console.format_truncated_list(significant)}, so {path} "
            "was not written. Export without --int8."
        )
    print(f"\nNo recall or EO changes significantly.\nSaved in {path}")


def _format_metric_name(metric: MetricChange) -> str:
    """Return the label of a row of the table."""
    if metric.cell is None:
        return f"EO by {metric.names.protected}"
    return f"{stats.format_cell_name(metric.names, *metric.cell)} ({metric.image_count:,})"
