"""The dataset of a finished run, loaded again as the run loaded it."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import tadet
from tadet import train

from ..run_storage import RunRecord
from ..tables.celeba import ATTRIBUTES_STEM, find_table, resolve_data_path
from ..tables.dataset import Dataset
from ..tables.loading import LoadOptions, read_dataset
from ..tabular.data_config import DataConfig


class DataLocation(NamedTuple):
    """Where a run's data and images are, if they have moved, and the device that reads them."""

    data: str | None = None
    images: str | None = None
    device: str = "auto"


DEFAULT_LOCATION = DataLocation()


def build_run_data_config(run: RunRecord, location: DataLocation = DEFAULT_LOCATION) -> DataConfig:
    """Return the data flags that `run` stored, with the paths of `location` if it has any."""
    config = run.config
    path = resolve_data_path(location.data or config["data"], config.get("cache"))
    # Up to release 0.3.0, only CelebA's person ids were found without --split-by.
    infers_person = run.dataset.records_people or find_table(path).name.startswith(ATTRIBUTES_STEM)
    return DataConfig(
        paths=[path, *(config.get("joined") or ())],
        task=config["task"],
        protected=[config["protected"]],
        person=config.get("split_by") or (None if infers_person else "none"),
        filters=config.get("where") or (),
        split_file=config.get("splits"),
        image_root=location.images or (None if location.data else config.get("images")),
        missing_values=config.get("missing_values"),
        is_replay=True,
    )


def load_run_dataset(
    run: RunRecord,
    model: tadet.Model,
    location: DataLocation = DEFAULT_LOCATION,
    protected: str | None = None,
) -> Dataset:
    """Load the images, labels and splits of a run. The test split has only known groups.

    Args:
        run: A finished run.
        model: The run's model, which determines the image size and the pixel range.
        location: Where the data are now, and the device to load them on.
        protected: Another protected attribute of the run. The fingerprint does not cover it, and
            is then not checked.

    Raises:
        ValueError: The run has no images, or the data differ from the run's.
        FileNotFoundError: The split depends on an --init model that no longer exists.
    """
    if not model.image_size:
        raise ValueError(f"{run.directory} was fitted on --features, so it has no images to read.")
    data_config = build_run_data_config(run, location)
    if protected:
        data_config = replace(data_config, protected=[protected])
    split_path = run.directory / "splits.csv"
    init = None if split_path.exists() else run.config.get("init")
    init_exists = bool(init) and Path(str(init)).exists()
    # Unlike train.py, `tadet train` moves the training images of --init out of the held-out splits.
    moves_rows = init_exists and not run.is_core_run
    options = LoadOptions(
        size=model.image_size,
        cache=run.config.get("cache"),
        test_only=not run.has_split("validation"),
        trained_on=tadet.load(init).trained_on if init and moves_rows else (),
        pixel_range=model.pixel_range,
        stored_split=split_path if split_path.exists() else None,
    )
    dataset = read_dataset(data_config, options)
    if protected or dataset.fingerprint == run.dataset.fingerprint:
        return replace(dataset, test=dataset.test.known()).to(train.select_device(location.device))
    if init and not init_exists:
        raise FileNotFoundError(f"This run's split depends on its --init {init}, which is missing.")
    raise ValueError(
        f"{data_config.paths[0]} differs from the data of {run.directory}. "
        "Pass the run's data with --data."
    )
