"""The interface between a method and `tadet train`, beyond what the core's `fit` uses."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, ClassVar

import tadet
from tadet import data

from ..tables.dataset import Dataset
from . import queries

ALL_OUTPUTS = ("logits", "features", "class query", "q", "k", "v")
ADVERSARY_INPUTS = {"features": "features", "class-query": "class query", "queries": "q"}


class Method(tadet.Method):
    """A method with hooks that `tadet train` calls. `python train.py` rejects one."""

    needs_baseline = False  # True: `consult` gets the trained baseline even if `fresh` is set.
    trains = True  # False: its hooks do all its work, so its stage has no epochs.
    full_rate = False  # True: fine-tunes at the baseline's learning rate.
    reads_group = True  # True: trains only on the examples whose group is known.
    reads_pixels = False  # True: needs images as input, and not cached activations.
    changes_features = False  # True: needs more than the head to be trainable.
    reads: ClassVar[tuple[str, ...]] = ALL_OUTPUTS  # The outputs that it uses. Not inherited.
    # Every data file or directory that it reads, relative to FILE.py. Their content keys the run.
    # None: the existing files that string literals in its source name.
    input_files: ClassVar[Sequence[str] | None] = None

    @classmethod
    def wrap(cls, model: tadet.Model, settings: dict[str, Any]) -> tadet.Model:
        """Return the model to train and save, for a method that adds a network to `model`.

        Args:
            model: The classifier that the stage starts from.
            settings: The method's hyperparameters.
        """
        return model

    def prepare(self, model: tadet.Model, split: data.Split) -> None:
        """Make any pass of `model` over the training `split`, before the first epoch."""

    def consult(self, baseline: tadet.Model, dataset: Dataset) -> Dataset:
        """Use the trained `baseline`, and return `dataset` without any rows that this consumed."""
        return dataset

    def inspect(self, model: tadet.Model, dataset: Dataset, folder: Path) -> dict[str, Any]:
        """Return diagnostics, which results.json stores under `findings`.

        Args:
            model: The trained model.
            dataset: The run's data.
            folder: The run directory, into which it may write files.
        """
        return {}


@dataclass(frozen=True)
class Capabilities:
    """The attributes and hooks of `Method`, resolved for any subclass of `tadet.Method`.

    `prepare`, `consult` and `inspect` are unbound, so their first argument is the method.
    """

    needs_baseline: bool
    trains: bool
    full_rate: bool
    reads_group: bool
    reads_pixels: bool
    changes_features: bool
    reads: tuple[str, ...]
    input_files: Sequence[str] | None
    wrap: Callable[[tadet.Model, dict[str, Any]], tadet.Model]
    prepare: Callable[[tadet.Method, tadet.Model, data.Split], None]
    consult: Callable[[tadet.Method, tadet.Model, Dataset], Dataset]
    inspect: Callable[[tadet.Method, tadet.Model, Dataset, Path], dict[str, Any]]


LOGIT_LOSS: dict[str, Any] = dict(reads=("logits",))
FEATURE_LOSS: dict[str, Any] = dict(reads=("logits", "features"), changes_features=True)
# What the core's classes would declare if they extended `Method`.
CORE_METHOD_CAPABILITIES: dict[type, dict[str, Any]] = {
    tadet.Baseline: dict(LOGIT_LOSS, reads_group=False),
    tadet.Finetune: LOGIT_LOSS,
    tadet.Adversarial: dict(changes_features=True),
    tadet.Tadet: dict(
        reads=("logits", "features", "q"),
        prepare=queries.record_initial_queries,
        inspect=queries.compare_queries,
    ),
    tadet.MMD: FEATURE_LOSS,
    tadet.DANN: FEATURE_LOSS,
    tadet.LAFTR: FEATURE_LOSS,
    tadet.DomainIndependent: LOGIT_LOSS,
    tadet.DomainDiscriminative: LOGIT_LOSS,
    tadet.Reweight: LOGIT_LOSS,
    tadet.Resample: LOGIT_LOSS,
    tadet.GroupDRO: LOGIT_LOSS,
    tadet.Odds: LOGIT_LOSS,
    tadet.Beutel: FEATURE_LOSS,
    tadet.Zhang: LOGIT_LOSS,
    tadet.Confusion: FEATURE_LOSS,
    tadet.EnD: FEATURE_LOSS,
}


def get_capabilities(method_class: type[tadet.Method]) -> Capabilities:
    """Return the capabilities that `method_class` declares or inherits, or else the defaults."""
    values = {option.name: getattr(Method, option.name) for option in fields(Capabilities)}
    for base in reversed(method_class.__mro__):
        values["reads"] = ALL_OUTPUTS  # A subclass's loss may use more outputs than its parent's.
        values |= CORE_METHOD_CAPABILITIES.get(base, {})
        values |= {name: getattr(method_class, name) for name in values if name in vars(base)}
    return Capabilities(**values)


def get_required_outputs(method_class: type[tadet.Method], settings: dict[str, Any]) -> set[str]:
    """Return the names of the model outputs that `method_class` uses with `settings`."""
    outputs = set(get_capabilities(method_class).reads)
    if "adversary_input" in settings:
        outputs.add(ADVERSARY_INPUTS[settings["adversary_input"]])
    return outputs
