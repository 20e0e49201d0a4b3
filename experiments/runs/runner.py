"""Trains a run and its baseline if they are missing. A finished run is never rewritten."""

import json
from pathlib import Path

import numpy as np
import torch

import tadet
from tadet import train

from .. import run_storage
from ..console import format_flag, format_truncated_list, log
from ..filesystem import acquire_lock
from ..run_storage import Record, finished
from ..run_storage.history import write_tensorboard_log
from ..tables.dataset import Dataset
from ..tables.duplicates import record_training_images
from ..torchless import Array
from .config import RUN_FLAGS, Config
from .identity import format_command, get_identity_settings, run_folder
from .training import DivergenceError, StageResult, describe_divergence, predict_split, train_stage

# The descriptions of the entries of `get_resume_settings` that are not flags.
RESUME_MISMATCHES = {"fingerprint": "other data", "start": "another network"}


def run(config: Config, dataset: Dataset) -> Path:
    """Train whatever is missing of a run and of its baseline.

    Args:
        config: The run's configuration.
        dataset: The result of `config.load_data()`.

    Returns:
        The directory of the finished run.

    Raises:
        ValueError: If training diverged in every epoch, or a finished run has a damaged file.
    """
    config = config.with_dataset(dataset)
    directory = run_folder(config, dataset)
    if finished(directory):
        run_storage.validate_run_files(directory)
        log_reuse(config, directory)
        if config.tensorboard:
            write_tensorboard_log(directory, run_storage.RunRecord.read(directory).history)
        return directory
    baseline_directory = run_prerequisite(config, dataset)
    with acquire_lock(directory / ".lock"):
        if not finished(directory):
            train_and_save(config, dataset, directory, baseline_directory)
            return directory
    return run(config, dataset)  # Another process finished it while this one waited.


def resume(config: Config, dataset: Dataset, directory: Path) -> Path:
    """Finish the interrupted run in `directory`, even if other code started it, and return that."""
    config = config.with_dataset(dataset)
    check_resumable(config, dataset, directory)
    baseline_directory = run_prerequisite(config, dataset)
    with acquire_lock(directory / ".lock"):
        train_and_save(config, dataset, directory, baseline_directory)
    return directory


def select_control(config: Config, dataset: Dataset) -> Config:
    """Return the run's control. That of a control with shared flags is the one without them."""
    control = config.control()
    is_own_control = run_folder(control, dataset) == run_folder(config, dataset)
    return config.control(shared=()) if is_own_control else control


def run_references(config: Config, dataset: Dataset) -> list[tuple[str, Path]]:
    """Return the method and directory of each other run with which this one is compared.

    They are its baseline, which is trained if it is missing, and its control if that is finished.
    """
    references = [config.baseline()]
    control = select_control(config, dataset)
    if finished(run_folder(control, dataset)):
        references.append(control)
    distinct_references = {run_folder(reference, dataset): reference for reference in references}
    distinct_references.pop(run_folder(config, dataset), None)
    return [(other.method, run(other, dataset)) for other in distinct_references.values()]


def run_prerequisite(config: Config, dataset: Dataset) -> Path | None:
    """Return the directory of the baseline that the run needs, training it if it is missing."""
    prerequisite = config.get_prerequisite()
    return run(prerequisite, dataset) if prerequisite else None


def log_reuse(config: Config, directory: Path) -> None:
    """Log that a run is reused; and for a user's method, which files are known to be unchanged."""
    log.info(f"{config.method}: reusing the finished run in {directory}")
    if config.plugin:
        paths = config.plugin.list_files(config.get_method_settings())
        paths = [config.plugin.path, *paths, *config.plugin.read_opened_files(directory)]
        names = format_truncated_list([path.name for path in dict.fromkeys(paths)], limit=20)
        log.info(f"{config.plugin.class_name} depends on these unchanged files: {names}.")


def get_resume_settings(config: Config, dataset: Dataset) -> Record:
    """Return the settings that must be unchanged for --resume, as JSON restores them."""
    settings = get_identity_settings(config)
    settings |= {"method": config.method, "fingerprint": dataset.fingerprint}
    settings.pop("method_source", None)  # --resume allows an edit of any code.
    return json.loads(json.dumps(settings))


def check_resumable(config: Config, dataset: Dataset, directory: Path) -> None:
    """Raise an error unless `directory` has an unfinished run that started with these flags."""
    if (directory / "results.json").exists():
        raise ValueError(f"--resume {directory} is already finished.")
    if not (directory / "checkpoint.pt").exists():
        raise FileNotFoundError(f"--resume {directory} has no checkpoint.pt.")
    expected = run_folder(config, dataset)
    pattern = f"{expected.parent.name}/{expected.name.rpartition('-')[0]}-*"
    if not directory.resolve().match(pattern):  # Up to 0.4.0, only its path identifies a run.
        raise ValueError(f"--resume {directory} must match {pattern}, the run of these flags.")
    settings_paths = [directory / name for name in run_storage.SETTINGS_FILES]
    for path in filter(Path.exists, settings_paths):
        stored = json.loads(path.read_bytes())
        stored |= stored.get("settings", {})  # train.py nests the method's settings.
        for name, value in get_resume_settings(config, dataset).items():
            if stored.get(name, value) != value:
                mismatch = RESUME_MISMATCHES.get(name, f"{format_flag(name)} {stored[name]}")
                raise ValueError(
                    f"--resume {directory} started with {mismatch}. Pass the same flags again."
                )


def collect_training_images(
    config: Config, dataset: Dataset, result: StageResult, has_baseline: bool
) -> tuple[Array, Array]:
    """Return the checksums and perceptual hashes of the images that any stage was fitted on."""
    validation = dataset.validation
    is_consumed = ~np.isin(validation.checksums, result.dataset.validation.checksums)
    checksums = [validation.checksums[is_consumed]]
    hashes = [validation.perceptual_hashes[is_consumed]]
    if result.history or has_baseline:
        checksums.append(dataset.train.checksums)
        hashes.append(dataset.train.perceptual_hashes)
    if config.init:
        model = tadet.load(config.init)
        blank_hashes = np.zeros((len(model.trained_on), 2, 32), np.uint8)  # These match no image.
        checksums.append(np.array(model.trained_on, np.int64))
        hashes.append(blank_hashes if model.trained_on_hashes is None else model.trained_on_hashes)
    return np.concatenate(checksums), np.concatenate(hashes)


def serialize_config(config: Config, dataset: Dataset, model: tadet.Model) -> Record:
    """Return the `config` entry of results.json."""
    settings = config.get_flags(RUN_FLAGS)
    if not settings["joined"]:
        del settings["joined"]
    settings |= config.network.settings
    settings |= get_identity_settings(config)
    return settings | {
        "method": config.method,
        "network": config.network_class.flag,
        "arch": model.arch,
        "task": dataset.task,
        "protected": dataset.protected,
        "version": tadet.__version__,
        "torch": str(torch.__version__),
    }


def train_and_save(
    config: Config, dataset: Dataset, directory: Path, baseline_directory: Path | None
) -> None:
    """Train the run's own stage, and write its files into `directory`."""
    if config.plugin:
        config.plugin.check_files_unedited(config.get_method_settings())
    run_storage.mark_run_started(directory, get_resume_settings(config, dataset))

    def save_progress(history: list[Record]) -> None:
        if config.plugin:
            config.plugin.save_opened_files(directory)
        if config.tensorboard:
            write_tensorboard_log(directory, history)

    try:
        result = train_stage(config, dataset, directory, baseline_directory, save_progress)
    except DivergenceError as error:
        save_progress([])
        (directory / "diverged.txt").write_text(f"{error}\n")
        raise
    model, method, prepared_dataset, history = result

    # Scored in float32, so that the metrics are those of model.pt on any device.
    torch.manual_seed(config.seed)  # For a randomized classifier.
    predictions = {
        "validation": predict_split(model, prepared_dataset.validation, config.batch_size),
        "test": predict_split(model, prepared_dataset.test, config.batch_size),
    }
    has_baseline = baseline_directory is not None
    record_training_images(model, *collect_training_images(config, dataset, result, has_baseline))
    control_directory = run_folder(select_control(config, dataset), dataset)
    results = {
        "method": config.method,
        "command": format_command(config),
        "config": serialize_config(config, dataset, model),
        "device": str(dataset.test.y.device),
        "baseline": baseline_directory.name if baseline_directory else None,
        "control": control_directory.name if control_directory != directory else None,
        "history": history,
        "selected_epoch": train.select_epoch(history, method.settings.select),
        "diverged": describe_divergence(config, history, config.stage_epochs),
        "findings": config.capabilities.inspect(method, model, prepared_dataset, directory),
    }
    for split in ("validation", "test"):
        results[split] = run_storage.save_split_predictions(
            directory, split, predictions[split], dataset.names
        )
    results |= config.network.get_result_fields(prepared_dataset)
    save_progress(history)
    run_storage.save_run(directory, model, prepared_dataset, results)
