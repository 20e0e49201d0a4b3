"""`RunRecord`: a finished run's results.json, with the same fields whichever release wrote it."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from .. import stats
from ..torchless import metrics
from .control import get_control_settings
from .files import (
    PREDICTION_FILES,
    Record,
    names_in,
    read_results,
    read_scored,
    validate_run_files,
)
from .upgrades import infer_positive_index, rebuild_command, upgrade_results

# What a run has in common with its control.
NETWORK_KEYS = ("start", "preset", "arch", "init")
STAGE_KEYS = ("seed", "batch_size", "weight_decay", "schedule", "crop")
CONTROL_DEFAULTS = {"balance": "none", "select": "weighted-ap"}
# These do not fine-tune, even if they have a baseline.
FROM_SCRATCH_METHODS = ("baseline", "jtt", "domain-independent", "domain-discriminative")


class DatasetRecord(NamedTuple):
    """What a run stored about its data."""

    name: str
    synthetic: bool
    fingerprint: str
    person_column: str | None
    records_people: bool  # False for train.py and up to 0.3.0, which stored no person ids.
    left_out: dict[str, int]
    split_note: str | None
    warnings: list[str]
    counts: dict[str, list[list[int]]]  # Each split's cell sizes (K, G).


class AttributeRecord(NamedTuple):
    """A protected attribute of a run, and the file of each model's test predictions by it."""

    names: metrics.Names
    files: dict[str, str]
    risk_calibration_error: list[float | None] | None = None  # By group, for a debias run.


@dataclass(frozen=True, eq=False, kw_only=True)
class RunRecord:
    """A finished run of train.py, `tadet train` or `tadet debias`."""

    directory: Path
    method: str
    config: Record  # The stored flags, which depend on the command and the release.
    dataset: DatasetRecord
    attributes: list[AttributeRecord]  # Only a debias run can have several.
    unit: str
    history: list[Record]
    selected_epoch: int
    split_metrics: dict[str, Record]  # For "validation" and "test".
    findings: Record
    divergence: str | None  # The stored description, if training diverged.
    infers_group: bool  # Whether the model infers the group in order to correct for it.
    frontier: Record | None  # The budget and the candidates of a debias run.
    includes_plain_model: bool  # True for debias since 0.4.0, whose scores are not calibrated.
    baseline_name: str | None
    control_name: str | None
    records_control: bool  # False for train.py and up to 0.3.0.
    stored_command: str | None

    # ---- Loading ----
    @classmethod
    def from_results(cls, directory: Path, stored: Record) -> RunRecord:
        """Return the record of the `stored` content of results.json, in any release's schema."""
        results = upgrade_results(stored)
        dataset = results["dataset"]
        return cls(
            directory=directory,
            method=results["method"],
            config=results["config"],
            dataset=DatasetRecord(
                name=dataset["name"],
                synthetic=dataset["synthetic"],
                fingerprint=dataset["fingerprint"],
                person_column=dataset["people"],
                records_people="people" in stored["dataset"],
                left_out=dataset["left_out"],
                split_note=dataset["split_note"],
                warnings=dataset["warnings"],
                counts=dataset["counts"],
            ),
            attributes=list_attributes(results),
            unit=results["unit"],
            history=results["history"],
            selected_epoch=results["selected_epoch"],
            split_metrics={split: results[split] for split in PREDICTION_FILES},
            findings=results["findings"],
            divergence=results["diverged"] or None,
            infers_group=results["infers_group"],
            frontier=results["frontier"],
            includes_plain_model="attributes" in stored,
            baseline_name=results["baseline"],
            control_name=stored.get("control"),
            records_control="control" in stored,
            stored_command=results["command"] or None,
        )

    @classmethod
    def read(cls, directory: str | Path) -> RunRecord:
        """Read results.json in `directory`, without validating the run's other files."""
        return cls.from_results(Path(directory), read_results(directory))

    @classmethod
    def open(cls, path: str | Path) -> RunRecord:
        """Read and validate the run that a user specifies by its directory, or by a file in it.

        Raises:
            ValueError: If `path` is not a finished run, or one of its files is damaged.
            FileNotFoundError: If one of its files is missing.
        """
        path = Path(path)
        directory = (path.parent if path.is_file() else path).resolve()
        if (directory / "results.json").exists():
            validate_run_files(directory)
            return cls.read(directory)
        if (directory / "diverged.txt").exists():
            raise ValueError(f"{path} diverged and left no model, so there is nothing to report.")
        raise ValueError(f"{path} is not a finished run's directory: it has no results.json.")

    @classmethod
    def find_adjacent(cls, file: Path) -> RunRecord | None:
        """Return the run whose directory contains `file`. Another program's results give None."""
        try:
            stored = json.loads(file.with_name("results.json").read_bytes())
            record = cls.from_results(file.parent, stored)
            has_cells = all("cell_counts" in stored[split] for split in PREDICTION_FILES)
        except OSError, ValueError, LookupError, TypeError, AttributeError:
            return None
        return record if has_cells else None

    # ---- Derived fields ----
    @property
    def names(self) -> metrics.Names:
        """The task, and the first protected attribute."""
        return self.attributes[0].names

    @property
    def positive_index(self) -> int | None:
        """The index of the positive class, if the task has one."""
        return infer_positive_index(self.names.classes)

    @property
    def is_core_run(self) -> bool:
        """Whether train.py wrote the run."""
        return "settings" in self.config

    @property
    def has_stored_command(self) -> bool:
        """Whether `command` is stored, and not rebuilt from `config`."""
        return self.stored_command is not None

    @property
    def command(self) -> str:
        """The command that reproduces the run."""
        return self.stored_command or rebuild_command(self.config)

    # ---- Predictions and metrics ----
    def has_split(self, split: str) -> bool:
        """Return whether the `split` "test" or "validation" has a row of known group."""
        return any(self.split_metrics[split]["cell_counts"])

    def get_metric(self, split: str, name: str) -> float:
        """Return a metric of `stats.summarize` on `split`, or NaN if it is undefined."""
        values = self.split_metrics[split]
        if name not in values:  # train.py and release 0.2.0 store fewer.
            values = stats.summarize(self.load_split(split))
        return math.nan if values[name] is None else values[name]

    def load_split(self, split: str = "test") -> metrics.Predictions:
        """Return the predictions for "test" or "validation", sorted by file name."""
        return read_scored(self.directory, split)

    def load_predictions(self, attribute: int = 0, model: str | None = None) -> metrics.Predictions:
        """Return a model's test predictions by one protected attribute.

        Args:
            attribute: An index into `attributes`.
            model: A key of that attribute's `files`. The default is the run's own model.
        """
        names, files, _ = self.attributes[attribute]
        file = files[model or self.method]
        if not self.includes_plain_model:
            return self.load_split()
        return stats.read_predictions(self.directory / file, names=names)

    # ---- Related runs, which are in the same parent directory and have the same data ----
    def find_baseline(self) -> RunRecord | None:
        """Return the finished run that this one started from or consulted, if it exists."""
        return self._open_sibling(self.baseline_name)

    def find_control(self) -> RunRecord | None:
        """Return the finished run with the same training and no fairness method, if it exists."""
        if self.records_control:
            return self._open_sibling(self.control_name)
        return self._search_for_control()

    def _read_sibling(self, name: str) -> RunRecord | None:
        """Read the run of this `name` without validating it."""
        sibling = RunRecord.find_adjacent(self.directory.with_name(name) / "results.json")
        has_same_data = sibling and sibling.dataset.fingerprint == self.dataset.fingerprint
        return sibling if has_same_data else None

    def _open_sibling(self, name: str | None) -> RunRecord | None:
        """Read and validate the run of this `name`."""
        sibling = self._read_sibling(name) if name else None
        return RunRecord.open(sibling.directory) if sibling else None

    def _list_training_settings(self, fine_tunes: bool) -> list[Any]:
        """Return the settings of this stage and, if it `fine_tunes`, of the stage before it."""
        if not fine_tunes:
            return [self.config.get(key) for key in (*NETWORK_KEYS, *STAGE_KEYS, "epochs", "lr")]
        settings = [self.config.get(key) for key in (*STAGE_KEYS, "finetune_epochs", "finetune_lr")]
        baseline = self.find_baseline()
        if baseline:
            return settings + baseline._list_training_settings(fine_tunes=False)
        return [*settings, self.config.get("init")]

    def _search_for_control(self) -> RunRecord | None:
        """Find a control that results.json does not name, by comparing settings."""
        has_start = self.baseline_name or self.config.get("init")
        fine_tunes = bool(has_start and self.history) and self.method not in FROM_SCRATCH_METHODS
        paths = sorted(self.directory.parent.glob("*/results.json"))
        names = [path.parent.name for path in paths if path.parent != self.directory]
        siblings = [sibling for sibling in map(self._read_sibling, names) if sibling]
        # Release 0.3.0 did not record which settings were explicit, so try all of them and none.
        interpretations = [self.config["settings"]] if self.is_core_run else [self.config, {}]
        for explicit_settings in interpretations:
            method, shared_settings = get_control_settings(fine_tunes, explicit_settings)
            for sibling in siblings:
                settings = {key: sibling.config.get(key) for key in CONTROL_DEFAULTS}
                if (
                    sibling.method == method != self.method
                    and settings == CONTROL_DEFAULTS | shared_settings
                    and sibling._list_training_settings(fine_tunes)
                    == self._list_training_settings(fine_tunes)
                ):
                    return RunRecord.open(sibling.directory)
        return None


def list_attributes(results: Record) -> list[AttributeRecord]:
    """Return the protected attributes of upgraded `results`."""
    names = names_in(results)
    attributes = []
    for entry in results["attributes"]:
        entry_names = names._replace(protected=entry["protected"], groups=entry["groups"])
        calibration_error = entry.get("risk_calibration_error")
        attributes.append(AttributeRecord(entry_names, entry["models"], calibration_error))
    return attributes or [AttributeRecord(names, {results["method"]: PREDICTION_FILES["test"]})]
