"""The network that a run trains: a preset's architecture, or the model of --init."""

from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import torch

import tadet
from tadet import Model, train

from .. import source_hash
from ..run_storage import Record
from ..tables.dataset import Dataset

if TYPE_CHECKING:
    from .config import Config

DEFAULT_ARCH = "vit"


class Network:
    """Builds and loads the models of one run. A subclass supplies another kind of network."""

    flag: ClassVar[str | None] = None  # The name of the flag that selects this class.
    defaults: ClassVar[Record] = {}  # Its own settings and their rules, as for a method.
    rules: ClassVar[dict[str, Record]] = {}
    presets: ClassVar[dict[str, Record]] = train.PRESETS
    method_lr_multiplier = 1.0  # Scales the learning rate of the method's own parameters.

    def __init__(self, config: Config) -> None:
        self.config = config
        self.settings = self.defaults | config.get_explicit_settings(self.defaults)

    def validate(self) -> None:
        """Raise ValueError for a setting or a method that this network does not support."""

    def get_identity(self) -> Any:
        """Return the JSON value that represents this network in the run's key."""
        config = self.config
        if config.init:
            return source_hash.hash_file(train.get_model_path(Path(config.init)))
        return {"arch": config.arch, **train.MODEL_CONFIGS[config.arch][config.preset]}

    def build_model(self) -> Model:
        """Return the model with which a stage from scratch starts."""
        config = self.config
        if config.init:
            return load_initial_model(config, config.init)
        model_config = train.MODEL_CONFIGS[config.arch][config.preset]
        return tadet.ARCHITECTURES[config.arch](**model_config, **config.get_head_options())

    def load_model(self, directory: Path) -> Model:
        """Return the model of the finished run in `directory`, ready for fine-tuning."""
        return tadet.load(directory)

    def prepare_dataset(self, dataset: Dataset) -> Dataset:
        """Return `dataset` in the form that this network's models take as input."""
        return dataset

    def get_result_fields(self, dataset: Dataset) -> Record:
        """Return further entries of results.json, given the prepared `dataset`."""
        return {}

    def get_parameter_groups(self, model: Model) -> list[Record] | None:
        """Return the `groups` argument of `train.fit`, or None for its default."""
        return None


def load_initial_model(config: Config, path: str) -> Model:
    """Load the --init model at `path`, and check it against the data and the method."""
    model = tadet.load(path)
    if config.arch not in (model.arch, DEFAULT_ARCH):
        raise ValueError(f"--arch is {config.arch}, but --init {path} is a {model.arch}.")
    if config.names is None:  # The other checks need the data.
        return model
    model_classes = model.class_names or ["no", "yes"]
    data_classes = list(config.names.classes)
    names_match = list(map(str.casefold, model_classes)) == list(map(str.casefold, data_classes))
    if model.classes != len(data_classes) or not names_match:
        raise ValueError(
            f"--init {path} has the classes {model_classes}, but the data has {data_classes}."
        )
    logit_count = config.get_head_options()["outputs"]
    if config.stage_epochs and model.outputs != logit_count:
        raise ValueError(
            f"--init {path} has {model.outputs} logits, but --method {config.method} trains "
            f"{logit_count}."
        )
    return model


def build_trial_model(config: Config) -> Model:
    """Build the run's model and its method once, so that an error precedes any slow work.

    Raises:
        ValueError: If the model is unreadable, or the method does not support it or the data.
    """
    settings = config.get_method_settings()
    model = config.network.build_model()
    group_count = len(config.names.groups) if config.names else 2
    y, a = torch.cartesian_prod(torch.arange(model.classes), torch.arange(group_count)).T
    config.recipe(config.capabilities.wrap(model, settings), y, a, **settings)
    has_four_cells = config.names is not None and len(y) == 4
    if has_four_cells and settings["balance"] == "batches" and config.batch_size % 4:
        raise ValueError(
            f"--batch-size {config.batch_size} must be a multiple of 4 with --balance batches."
        )
    return model
