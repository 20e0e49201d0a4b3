"""Upgrades of results.json from every schema that a release has written.

All have the format number 1, so they are told apart by their keys:

    train.py     `config` has `settings`; `dataset` has only name, synthetic and fingerprint
    0.2.0        the same `dataset`; no `diverged`; fewer metrics
    0.3.0        no `control` and no `dataset.people`; `command` only for debias, whose plain model
                 is the run that `baseline` names
    since 0.4.0  a debias run has `attributes`, `unit` and `infers_group`, and its plain model
"""

import shlex
from collections.abc import Sequence

from ..console import format_flag
from .files import Record

GROUP_INFERRING_METHODS = ("debias", "domain-discriminative")
# The keys of `config` that are not flags of the experiment.
NON_FLAG_KEYS = {
    "arch",
    "baseline",
    "fingerprint",
    "init_hash",
    "method_source",
    "method_version",
    "network",
    "resume",
    "settings",
    "start",
    "torch",
    "version",
}
MACHINE_FLAGS = {"out", "cache", "device", "compile"}


def upgrade_results(results: Record) -> Record:
    """Return `results` with a default for each key that its schema lacks."""
    method = results.get("method", "")
    defaults: Record = {
        "method": method,
        "baseline": None,
        "history": [],
        "selected_epoch": 0,
        "command": None,
        "diverged": None,
        "findings": {},
        "unit": "images",
        "infers_group": method in GROUP_INFERRING_METHODS,
        "frontier": None,
        "attributes": [],
    }
    dataset_defaults: Record = {
        "name": "",
        "synthetic": False,
        "people": None,
        "left_out": {},
        "split_note": None,
        "warnings": [],
        "counts": {},
    }
    return {**defaults, **results, "dataset": dataset_defaults | results["dataset"]}


def rebuild_command(config: Record) -> str:
    """Return the command of a run that stored none, from its `config`."""
    words = ["tadet"]
    if "settings" in config:
        words = ["python", "train.py", f"--arch={config['arch']}"]
    for name, value in config.items():
        if value is not None and name not in NON_FLAG_KEYS | MACHINE_FLAGS:
            words.append(f"{format_flag(name)}={value}")
    start = config.get("start")  # The network's description; or with --init, its file's hash.
    if isinstance(start, dict):
        words.append(f"--arch={start['arch']}" if "arch" in start else "--pretrained")
    return shlex.join(words)


def infer_positive_index(classes: Sequence[str]) -> int | None:
    """Return 1 if stored `classes` are no and yes, or two bins of a number; otherwise None.

    results.json stores only the names of the classes, so here they are part of a file format.
    """
    edge = classes[0].removeprefix("under ")
    return 1 if list(classes) in (["no", "yes"], [f"under {edge}", f"{edge} and over"]) else None
