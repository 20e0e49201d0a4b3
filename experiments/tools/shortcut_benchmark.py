"""Five methods on the synthetic problems that they were designed for, each against its control."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from tadet import data, metrics

from .. import catalogue, stats
from ..compare.results import MethodResult, RunGroup
from ..compare.sweep import BA_TOLERANCE
from ..console import format_flag, log
from ..runs.identity import run_folder
from ..runs.runner import run
from ..runs.training import DivergenceError
from ..verdicts import BALANCED_ACCURACY, EQUALIZED_ODDS
from .synthetic_digits import ensure_shortcut_problem

# For every run and its control. The last epoch is selected, so selection never reads the group.
SHARED_SETTINGS = dict(preset="tiny", arch="cnn", batch_size=64, finetune_epochs=6, select="last")


class Trial(NamedTuple):
    """A method with its settings, on one of `SHORTCUT_PROBLEMS`."""

    problem: str
    method: str
    settings: dict[str, Any]

    @property
    def label(self) -> str:
        """The method and its flags."""
        words = [self.method]
        for name, value in self.settings.items():
            words += [format_flag(name), value if isinstance(value, str) else f"{value:g}"]
        return " ".join(words)


# Each method at its defaults, and then at its paper's settings if those differ.
TRIALS = [
    Trial("colour", "zhang", {}),
    Trial("colour", "confusion", {}),
    Trial("colour", "confusion", dict(adversary_speed=10.0)),
    Trial("colour", "repair", {}),
    Trial("colour", "repair", dict(keep="threshold")),
    Trial("mark", "adversarial-mask", {}),
    Trial("mark", "adversarial-mask", dict(alpha=5.0, critic_norm="batch", mask_loss="reversal")),
    Trial("rare", "dbvae", {}),
    Trial("rare", "dbvae", dict(smoothing=1e6)),  # Uniform sampling isolates the VAE's loss.
]


def is_improvement(changes: dict[str, metrics.Estimate]) -> bool:
    """Return whether EO fell significantly, while BA fell by at most `BA_TOLERANCE`."""
    if not changes:
        return False
    is_fairer = stats.classify_change(changes[EQUALIZED_ODDS]) == stats.Direction.LOWER
    return is_fairer and changes[BALANCED_ACCURACY].value >= -BA_TOLERANCE


def run_trials(
    problems: Sequence[str], seeds: Sequence[int], machine_flags: dict[str, Any]
) -> list[tuple[Trial, MethodResult]]:
    """Train, or reuse, the runs and controls of the `TRIALS` on these `problems`.

    Args:
        problems: Keys of `SHORTCUT_PROBLEMS`.
        seeds: Every trial and control is trained with each.
        machine_flags: The flags out, cache and device.
    """
    trials = [trial for trial in TRIALS if trial.problem in problems]
    return [(trial, _run_trial(trial, seeds, machine_flags)) for trial in trials]


def _run_trial(trial: Trial, seeds: Sequence[int], machine_flags: dict[str, Any]) -> MethodResult:
    """Train one trial and its control."""
    cache_directory = data.get_cache_directory(machine_flags["cache"])
    data_directory = ensure_shortcut_problem(trial.problem, cache_directory)
    log.info(f"{trial.label}, on {data_directory}")
    flags: dict[str, Any] = SHARED_SETTINGS | trial.settings | machine_flags
    flags |= dict(task="Eight", protected="Group", data=str(data_directory), method=trial.method)
    configs = [catalogue.create(**flags, seed=seed) for seed in seeds]
    dataset = configs[0].load_data()
    control_runs = RunGroup([run(config.control(), dataset) for config in configs])
    for config in configs:
        try:
            run(config, dataset)
        except DivergenceError as error:
            log.warning(error)
    runs = RunGroup([run_folder(config, dataset) for config in configs])
    control_label = control_runs.records[0].method
    return MethodResult(trial.label, runs, control_label=control_label, control_runs=control_runs)
