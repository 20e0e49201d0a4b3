"""Writing and reading a run's files. torch is imported only to save or to validate a model."""

import json
import math
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from .. import stats
from ..filesystem import escape_csv_formula, format_json, save_csv, save_text, write_atomically
from ..torchless import metrics

if TYPE_CHECKING:
    from tadet import Model

Record = dict[str, Any]
RESULTS_FORMAT = 1
RESULTS_KEYS = {"dataset", "config", "baseline", "history", "selected_epoch", "validation", "test"}
PREDICTION_FILES = {"validation": "validation.csv", "test": "predictions.csv"}
RUN_FILES = ("model.pt", *PREDICTION_FILES.values(), "results.json")
CLASSIFIER_DIRECTORY = "classifier"  # A transformers or timm checkpoint, in place of model.pt.
SETTINGS_FILES = ("settings.json", "flags.json")  # Of an unfinished run: the toolkit's, train.py's.
RETRAIN_HINT = "A finished run is never rewritten, so move or remove its directory to retrain."
# The attributes of a `tables.Dataset` that results.json stores.
DATASET_KEYS = (
    "name",
    "synthetic",
    "fingerprint",
    "classes",
    "groups",
    "people",
    "left_out",
    "split_note",
    "warnings",
)


def finished(folder: Path) -> bool:
    """Return whether the run directory `folder` contains its model, predictions and results."""
    return all(path.exists() for path in _list_run_files(folder))


def get_model_path(directory: Path) -> Path:
    """Return the model.pt of the finished run in `directory`, or its refitted classifier."""
    with suppress(OSError, ValueError):
        if "classifier" in read_results(directory)["config"]:
            return directory / CLASSIFIER_DIRECTORY
    return directory / "model.pt"


def _list_run_files(directory: Path) -> list[Path]:
    """Return the paths that a finished run has."""
    return [get_model_path(directory), *(directory / name for name in RUN_FILES[1:])]


# ---- Writing ----
def mark_run_started(directory: Path, settings: Record) -> None:
    """Write the `settings` file that marks a run as unfinished.

    Raises:
        FileNotFoundError: If the run has finished before, and has since lost a file.
    """
    settings_path = directory / SETTINGS_FILES[0]
    is_unfinished = settings_path.exists() or (directory / "checkpoint.pt").exists()
    has_final_model = (directory / "model.pt").exists() and not is_unfinished
    if (directory / "results.json").exists() or has_final_model:
        validate_run_files(directory)
        raise FileNotFoundError(f"{directory} is missing one of its files. {RETRAIN_HINT}")
    write_atomically(settings_path, save_text, format_json(settings))


def save_split_predictions(
    directory: Path, split: str, p: metrics.Predictions, names: metrics.Names
) -> Record:
    """Write the predictions for the `split` "test" or "validation", and return their metrics."""
    write_atomically(directory / PREDICTION_FILES[split], stats.save_predictions, p)
    return stats.summarize(p, names)


def save_run(directory: Path, model: Model, dataset: Any, results: Record) -> None:
    """Write model.pt, splits.csv and finally results.json, which marks the run as finished.

    Args:
        directory: The run directory, which already contains the predictions.
        model: The trained model, which receives the task and the class names.
        dataset: The run's `tables.Dataset`. That package is in a higher layer.
        results: The content of results.json, other than its format and its data set.
    """
    import tadet

    model.task = dataset.task
    model.class_names = list(dataset.classes)
    model.pixel_range = dataset.pixel_range
    write_atomically(directory / "model.pt", tadet.save, model)
    finish_run(directory, dataset, results)


def finish_run(directory: Path, dataset: Any, results: Record) -> None:
    """Write splits.csv and results.json, once the model is saved. See `save_run`."""
    rows = [(escape_csv_formula(name, "./"), split) for name, split in dataset.split_of.items()]
    write_atomically(directory / "splits.csv", save_csv, [("file", "split"), *rows])

    dataset_record = {key: getattr(dataset, key) for key in DATASET_KEYS}
    dataset_record["counts"] = dataset.counts()
    content = format_json({"format": RESULTS_FORMAT, "dataset": dataset_record, **results})
    write_atomically(directory / "results.json", save_text, content)
    for name in (SETTINGS_FILES[0], "checkpoint.pt", "diverged.txt"):
        (directory / name).unlink(missing_ok=True)


# ---- Reading ----
def make_damage_error(path: Path, reason: str) -> ValueError:
    """Return the error for a run's file that has changed since the run wrote it."""
    return ValueError(f"{path} is damaged: {reason}. {RETRAIN_HINT}")


def read_results(folder: str | Path) -> Record:
    """Return the content of results.json in the run directory `folder`, as it is stored.

    Raises:
        ValueError: If the file is damaged, or a newer release wrote it.
    """
    path = Path(folder) / "results.json"
    try:
        results = json.loads(path.read_bytes())
        is_newer = results["format"] > RESULTS_FORMAT
    except ValueError, LookupError, TypeError:
        raise make_damage_error(path, "it is not a JSON object with a format number") from None
    if is_newer:
        raise ValueError(f"{path} has the newer format {results['format']}. Upgrade TADeT.")
    if missing_keys := RESULTS_KEYS - results.keys():
        raise make_damage_error(path, f"it lacks {', '.join(sorted(missing_keys))}")
    return results


def names_in(results: Record) -> metrics.Names:
    """Return the task, the protected attribute, the classes and the groups of a run's `results`."""
    # train.py and release 0.2.0 have only binary labels, and store no names for them.
    classes = results["dataset"].get("classes", ["no", "yes"])
    groups = results["dataset"].get("groups", ["no", "yes"])
    return metrics.Names(results["config"]["task"], results["config"]["protected"], classes, groups)


def read_scored(folder: Path, split: str = "test") -> metrics.Predictions:
    """Read a run's predictions, sorted by file name.

    Args:
        folder: The run directory.
        split: "test" or "validation".

    Raises:
        ValueError: If the file is invalid, or disagrees with results.json.
    """
    path = Path(folder) / PREDICTION_FILES[split]
    results = read_results(folder)
    row_count = sum(results[split]["cell_counts"]) + results[split].get("unknown_group", 0)
    try:
        p = stats.read_predictions(path, names=names_in(results))
    except ValueError as error:
        raise make_damage_error(path, str(error).rstrip(".")) from None
    if len(p.y) != row_count:
        raise make_damage_error(path, f"it has {len(p.y):,} rows, but its run scored {row_count:,}")
    if p.files is None or p.score is None or len(set(p.files)) != row_count:
        raise make_damage_error(path, "it must list each file once, with its score")
    if not math.isclose(np.mean(p.y == p.prediction), results[split]["accuracy"]):
        raise make_damage_error(path, "its accuracy differs from that in results.json")
    return stats.select_rows(p, np.argsort(p.files))  # A spreadsheet may have reordered the rows.


def validate_run_files(directory: Path) -> None:
    """Check that every file of a finished run exists and can be read.

    Raises:
        FileNotFoundError: If a file is missing.
        ValueError: If a file is damaged.
    """
    import tadet

    for path in _list_run_files(directory):
        if not path.exists():
            raise FileNotFoundError(f"{directory} is missing its {path.name}. {RETRAIN_HINT}")
    try:
        if not (directory / CLASSIFIER_DIRECTORY).is_dir():
            tadet.read_torch_file(directory / "model.pt", "arch", tadet.MODEL_FORMAT)
    except ValueError as error:
        raise ValueError(f"{error} {RETRAIN_HINT}") from None
    results = read_results(directory)
    for split in PREDICTION_FILES:
        if any(results[split]["cell_counts"]):  # With --init, a run may have only a test split.
            read_scored(directory, split)
