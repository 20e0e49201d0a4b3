"""Predict the class of new images, and write a CSV to standard output.

    tadet predict runs/Smiling-Male/tadet-seed0-0123456789 photos/ more.zip > predictions.csv
    tadet predict microsoft/resnet-50 photos/ > predictions.csv

A model of features takes a table, or a .npy file and optionally a table of its row ids.
"""

import argparse
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch

import tadet
from tadet import train

from .. import console
from ..console import log
from ..filesystem import escape_csv_formula, format_csv_row
from ..models import Mixture
from ..predict import inference
from ..predict.classifier_inference import load_batches, run_classifier
from ..predict.inputs import ErrorHandler, find_images, load_examples
from ..pretrained.classifiers import load_classifier
from ..run_storage.files import CLASSIFIER_DIRECTORY
from ..runs.config import check_value
from ..tables.duplicates import TrainingImageIndex
from ..tabular.values import BINARY_CATEGORIES, TRAINED_ON_COLUMN

UNREADABLE_INPUT_STATUS = 3
Fields = list[tuple[str, str]]  # Each column's name and value, for one row.


def main(argv: Sequence[str] | None = None) -> int:
    """Run `tadet predict`, and return its exit status."""
    parser = console.make_parser(__doc__)
    parser.add_argument(
        "model",
        metavar="MODEL",
        help="a model.pt, a run directory, or the directory or Hub name of a transformers or timm "
        "image classifier",
    )
    parser.add_argument(
        "paths", type=Path, metavar="PATH", nargs="+", help="an image, a directory or a zip archive"
    )
    parser.add_argument("--device", default="auto", help="cpu, cuda, cuda:N or mps (default: auto)")
    parser.add_argument(
        "--batch-size",
        type=int,
        metavar="N",
        help=f"images in each batch (default: {inference.BATCH_SIZE}, "
        f"or {inference.FAST_BATCH_SIZE} with --fast)",
    )
    parser.add_argument(
        "--seed", type=int, default=0, metavar="N", help="seed of a randomized model (default: 0)"
    )
    parser.add_argument(
        "--fast",
        action="store_true",
        help="use int8 or 16-bit floats, and float32 only for low-margin predictions",
    )
    args = parser.parse_intermixed_args(argv)
    return console.run_command(lambda: _run_prediction(args), console.BATCH_SIZE_HINT)


def _run_prediction(args: argparse.Namespace) -> int:
    """Print the predictions and the warnings, and return the exit status."""
    check_value("batch_size", args.batch_size, {"positive": True})
    check_value("seed", args.seed, {})
    error_count = 0

    def log_error(message: str) -> None:
        nonlocal error_count
        error_count += 1
        log.warning(f"warning: {console.escape_control_characters(message)}")

    if classifier_source := _find_classifier_source(args.model):
        rows = _predict_with_classifier(classifier_source, args, log_error)
    else:
        rows = _predict_with_model(args, log_error)
    if not sys.stdout.isatty():  # On a terminal, a progress bar would overwrite the rows.
        rows = console.track_progress(rows, "Predicting")
    row_count = _print_table(rows)
    if error_count:
        log.warning(
            f"Predicted {row_count:,} images, and skipped {error_count:,} unreadable inputs."
        )
    return UNREADABLE_INPUT_STATUS if error_count else 0


def _find_classifier_source(model: str) -> str | None:
    """Return the transformers or timm checkpoint that `model` specifies, or None for a model.pt."""
    path = Path(model).expanduser()
    if (path / "config.json").is_file():
        return model
    if path.is_file() or (path / "model.pt").exists():
        return None
    if (path / CLASSIFIER_DIRECTORY / "config.json").exists():  # A run of `debias --classifier`.
        return str(path / CLASSIFIER_DIRECTORY)
    if path.is_dir():
        raise FileNotFoundError(
            f"MODEL {model} contains neither a finished run's model.pt nor a transformers or timm "
            "classifier's config.json."
        )
    return model  # A name on the Hub, or a mistyped path.


def _predict_with_classifier(
    source: str, args: argparse.Namespace, on_error: ErrorHandler
) -> Iterable[Fields]:
    """Yield the row of each image, for the transformers or timm classifier `source`."""
    device = train.select_device(args.device)
    classifier = load_classifier(source, "MODEL")
    if args.fast:
        raise ValueError(f"--fast applies only to a model.pt, and not to {classifier.name}.")
    if classifier.is_multi_label:
        log.warning(
            "The classifier is multi-label, so each label has its own probability, and there is no "
            "prediction column. Audit a label with --score COLUMN and --threshold."
        )
    classifier.move_to(device)
    batches = load_batches(classifier, find_images(args.paths, on_error), on_error, args.batch_size)
    for output in run_classifier(classifier, batches):
        yield _format_prediction(*output)


def _predict_with_model(args: argparse.Namespace, on_error: ErrorHandler) -> Iterable[Fields]:
    """Yield the row of each input, for a model.pt."""
    model = tadet.load(Path(args.model).expanduser()).to(train.select_device(args.device))
    if isinstance(model, Mixture):
        log.warning(
            f"The model is randomized, with --seed {args.seed}. "
            "An image's prediction also depends on its position in the input."
        )
    torch.manual_seed(args.seed)
    training_images = TrainingImageIndex(model.trained_on, model.trained_on_hashes)
    examples = load_examples(model, args.paths, on_error, training_images)
    training_count = 0
    for result in inference.run_inference(model, examples, args.batch_size, args.fast):
        training_count += result.example.in_training_set
        yield _format_result(model, result)
    if training_count:
        log.warning(
            f"{training_count:,} of the inputs are in the model's training set. "
            f"The column {TRAINED_ON_COLUMN} marks them."
        )


def _print_table(rows: Iterable[Fields]) -> int:
    """Print each row as soon as it is computed, and return the number of rows."""
    row_count = 0
    for fields in rows:
        if row_count == 0:
            _print_row([column for column, _ in fields])
        _print_row([value for _, value in fields])
        row_count += 1
    if row_count == 0:
        raise ValueError("No input in PATH could be read.")
    return row_count


def _format_prediction(
    file: str, prediction: str | None, probabilities: dict[str, float]
) -> Fields:
    """Return the columns that every model has, escaped so that no spreadsheet runs a formula."""
    fields = [("file", escape_csv_formula(file, "./"))]
    if prediction is not None:
        fields.append(("prediction", escape_csv_formula(prediction)))
    for name, probability in probabilities.items():
        fields.append((f"probability_{name}", f"{probability:.7g}"))
    return fields


def _format_result(model: tadet.Model, result: inference.InferenceResult) -> Fields:
    """Return the columns of a model.pt, which may add a risk, an id and a training-set flag."""
    example, answer, risks = result
    fields = _format_prediction(*answer)
    for name, risk in zip(answer.probabilities, risks, strict=False):  # Most models have no risk.
        fields.append((f"risk_{name}", f"{risk:.7g}"))
    if example.id_column not in ("", "file"):
        fields.append((escape_csv_formula(example.id_column), escape_csv_formula(example.name)))
    if model.trained_on:
        fields.append((TRAINED_ON_COLUMN, BINARY_CATEGORIES[example.in_training_set]))
    return fields


def _print_row(values: Sequence[str]) -> None:
    """Print one CSV row, with backslash escapes for characters that stdout cannot encode."""
    encoding = sys.stdout.encoding or "utf-8"
    line = format_csv_row(values).encode(encoding, "backslashreplace")
    sys.stdout.write(line.decode(encoding))
