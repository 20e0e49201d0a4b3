"""The identity of a run. Two runs share a directory if their settings, data and code are equal."""

import json
import re
import shlex
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path

from tadet import data

from ..console import format_flag
from ..run_storage import Record
from ..source_hash import hash_modules
from ..tables.dataset import Dataset
from .config import RUN_FLAGS, TRAINING_FLAGS, Config

MAX_NAME_BYTES = 100  # File systems allow 255 in a name, and Windows 260 in a whole path.
ALWAYS_RECORDED_FLAGS = ("method", "preset", "seed")


def get_identity_settings(config: Config) -> Record:
    """Return every setting that changes the result. --init and a user's method count by content."""
    settings = config.get_flags(TRAINING_FLAGS) | config.get_method_settings()
    if config.recipe.fresh:
        del settings["finetune_epochs"], settings["finetune_lr"]
    if config.plugin:
        settings["method"] = config.plugin.class_name
        settings["method_source"] = config.plugin.source_hash
    return settings | {"start": config.network.get_identity()}


def build_run_path(
    out: str | Path,
    dataset: Dataset,
    settings: Record,
    *,
    seed: int,
    modules: Sequence[str],
    protected: str | None = None,
) -> Path:
    """Return OUT/TASK-PROTECTED/METHOD-seedN-HASH.

    Args:
        out: The root of the run directories.
        dataset: The data, whose content is in the hash.
        settings: JSON values that are in the hash. `settings["method"]` is METHOD.
        seed: N.
        modules: The toolkit modules whose import closure is in the hash.
        protected: PROTECTED, if it is not that of `dataset`.
    """
    normalized_settings = json.loads(json.dumps(settings), parse_int=float)  # So that 1 is 1.0.
    data_identity = [dataset.fingerprint, dataset.people_digest, dataset.classes, dataset.groups]
    key = data.hash_json(hash_modules(*modules), normalized_settings, data_identity)
    parent = re.sub(r"[^\w=+-]", "_", f"{dataset.task}-{protected or dataset.protected}")
    if len(parent.encode()) > MAX_NAME_BYTES:
        parent = f"{parent[: MAX_NAME_BYTES // 5]}-{data.hash_json(parent)[:10]}"
    return Path(out) / parent / f"{settings['method']}-seed{seed}-{key[:10]}"


def run_folder(config: Config, dataset: Dataset) -> Path:
    """Return the directory of a run, whether or not it has started.

    Args:
        config: The run's configuration.
        dataset: The result of `config.load_data()`.
    """
    config = config.with_dataset(dataset)
    settings = get_identity_settings(config)
    if dataset.left_out.get("unknown_group"):
        settings["drops_unknown"] = config.drops_unknown
    if config.plugin:
        settings["method_files"] = config.plugin.hash_dependencies(config.get_method_settings())
    prerequisite = config.get_prerequisite()
    if prerequisite:
        settings["baseline"] = run_folder(prerequisite, dataset).name
    modules = config.list_source_modules()
    while True:
        directory = build_run_path(config.out, dataset, settings, seed=config.seed, modules=modules)
        changes = config.plugin.hash_changed_inputs(directory) if config.plugin else []
        if not changes:
            return directory
        # The run there read other content, so the present content extends the key.
        settings["changed_inputs"] = [directory.name, changes]


def format_command(config: Config) -> str:
    """Return the shell command that trains this run, with the flags that are not defaults."""
    defaults = {option.name: option.default for option in fields(Config)}
    defaults |= config.get_preset_flags()
    if config.lr != defaults["lr"] or config.capabilities.full_rate:
        defaults["finetune_lr"] = config.lr
    is_installed = __name__.startswith("tadet.")
    words = ["tadet"] if is_installed else ["python", "-m", "experiments"]
    if config.network_class.flag:
        words.append(format_flag(config.network_class.flag))
    for name, value in config.get_flags(RUN_FLAGS).items():
        if value != defaults.get(name) or name in ALWAYS_RECORDED_FLAGS:
            flag = format_flag("data" if name == "joined" else name)
            repeated_values = value if isinstance(value, tuple) else [value]
            words += [f"{flag}={item}" for item in repeated_values]
    words += [f"{format_flag(name)}={value}" for name, value in config.settings.items()]
    return shlex.join(words)
