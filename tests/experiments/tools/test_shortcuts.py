"""The synthetic shortcut problems, and the benchmark that runs the methods on them."""

import re

import numpy as np
import pytest

import data
from experiments import catalogue
from experiments.commands.shortcuts import main
from experiments.runs import read_results
from experiments.runs.identity import get_identity_settings
from experiments.tables import load_dataset
from experiments.tools import shortcut_benchmark, synthetic_digits
from experiments.tools.shortcut_benchmark import SHARED_SETTINGS, TRIALS, Trial
from metrics import Estimate


@pytest.fixture(autouse=True)
def small_splits(monkeypatch):
    sizes = {"train": 300, "validation": 40, "test": 100}
    monkeypatch.setattr(synthetic_digits, "SHORTCUT_SPLIT_SIZES", sizes)


@pytest.mark.parametrize(
    ("name", "train_prevalences"),
    [("colour", [0.05, 0.95]), ("mark", [0.05, 0.95]), ("rare", [0.5, 0.02])],
)
def test_cue_encodes_the_group_and_correlates_with_the_class_only_in_training(
    name, train_prevalences
):
    directory = synthetic_digits.ensure_shortcut_problem(name, data.get_cache_directory())
    dataset = load_dataset(directory, "Eight", "Group", 32)
    assert dataset.synthetic
    cases = [(dataset.train, train_prevalences, 0.08), (dataset.test, [0.5, 0.5], 0.2)]
    for split, expected, tolerance in cases:
        x, y, a = next(split.batches(len(split)))
        is_red = (x[:, 0] - x[:, 1]).amax(dim=(1, 2)) > 0.5
        is_marked = x[:, :, 1:7, 1:7].amax(dim=(1, 2, 3)) < -0.5
        cue, unused_cue = (is_marked, is_red) if name == "mark" else (is_red, is_marked)
        assert cue.tolist() == a.bool().tolist()
        assert not unused_cue.any()
        prevalences = [a[y == label].float().mean().item() for label in (0, 1)]
        assert prevalences == pytest.approx(expected, abs=tolerance)


def test_generation_is_deterministic(tmp_path):
    first = synthetic_digits.ensure_shortcut_problem("mark", data.get_cache_directory())
    second = synthetic_digits.ensure_shortcut_problem("mark", tmp_path)
    for file_name in ("metadata.csv", "test-0099.png"):
        assert (first / file_name).read_bytes() == (second / file_name).read_bytes()


@pytest.mark.parametrize(
    ("eo_change", "ba_change", "expected"),
    [
        ((-0.1, -0.2, -0.01), -0.01, True),
        ((-0.1, -0.2, 0.01), 0.05, False),
        ((0.1, 0.01, 0.2), 0.05, False),
        ((-0.2, -0.3, -0.1), -0.38, False),
    ],
    ids=["fairer", "not significant", "less fair", "collapsed"],
)
def test_improvement_needs_significantly_lower_eo_and_similar_ba(eo_change, ba_change, expected):
    changes = {
        "equalized_odds": Estimate(*eo_change),
        "balanced_accuracy": Estimate(ba_change, -1, 1),
    }
    assert shortcut_benchmark.is_improvement(changes) == expected


@pytest.mark.parametrize("trial", TRIALS)
def test_every_setting_of_a_trial_reaches_its_run(trial):
    flags = dict(task="Eight", protected="Group", method=trial.method, **SHARED_SETTINGS)
    config = catalogue.create(**flags | trial.settings)
    default_identity = get_identity_settings(catalogue.create(**flags))
    assert trial.settings.items() <= config.get_method_settings().items()
    assert (get_identity_settings(config) != default_identity) == bool(trial.settings)


def test_table_has_the_test_metrics_of_each_run_and_its_control(
    toy_models, monkeypatch, tmp_path, capsys
):
    schedule = dict(epochs=4, finetune_epochs=1, lr=0.02, batch_size=32)
    monkeypatch.setattr(shortcut_benchmark, "SHARED_SETTINGS", SHARED_SETTINGS | schedule)
    monkeypatch.setattr(shortcut_benchmark, "TRIALS", [Trial("colour", "zhang", {"alpha": 2.0})])
    assert main([f"--out={tmp_path}", "--device=cpu", "--seeds", "0", "1"]) == 0
    _, control_row, method_row, *_ = capsys.readouterr().out.splitlines()
    assert control_row.startswith("colour: finetune")
    assert "zhang --alpha 2 " in method_row

    def read_mean_eo(method):
        results = [read_results(directory) for directory in tmp_path.glob(f"*/{method}-*")]
        assert len(results) == 2
        return 100 * np.mean([result["test"]["equalized_odds"] for result in results])

    def parse_numbers(row):
        return [float(text) for text in re.findall(r"(?<=  )[-+]?\d+\.\d", row)]

    before = read_mean_eo("finetune")
    after = read_mean_eo("zhang")
    assert abs(after - before) > 1
    assert parse_numbers(control_row)[0] == pytest.approx(before, abs=0.051)
    eo, _, eo_change, _ = parse_numbers(method_row)
    assert [eo, eo_change] == pytest.approx([after, after - before], abs=0.051)
