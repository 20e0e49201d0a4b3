"""Every command opens a run directory that `python train.py` wrote."""

import shlex

import pytest
import torch
from support import assert_same_run

import tadet
import train
from experiments import cli
from experiments.run_storage import RunRecord
from experiments.runs import read_results


@pytest.fixture
def run_core(build_argv, capsys):
    """A function that runs train.py with overrides, and returns the `RunRecord`."""

    def train_run(**overrides):
        assert train.main(build_argv(**overrides)) == 0
        return RunRecord.open(capsys.readouterr().out.rpartition("Saved in ")[2].strip())

    return train_run


def test_every_command_opens_a_core_run(run_core, faces, capsys):
    directory = run_core(method="tadet").directory
    commands = [["report"], ["figures"], ["probe"], ["thresholds"]]
    for command in commands:
        assert cli.main([*command, str(directory)]) == 0, command
    assert cli.main(["predict", str(directory), str(faces / "img_align_celeba/000001.jpg")]) == 0
    assert cli.main(["audit", str(directory / "predictions.csv")]) == 0
    assert "Smiling by High_Cheekbones" in capsys.readouterr().out
    assert "synthetic" in (directory / "report.html").read_text("utf-8")


def test_control_is_found_by_its_settings(run_core):
    record = run_core(method="odds")
    run_core(method="finetune", balance="equal-cell", select="last")
    run_core(method="finetune", finetune_epochs=1)
    assert record.find_control() is None
    control = run_core(method="finetune", init=record.find_baseline().directory, epochs=None)
    assert record.find_control().directory == control.directory


def test_recorded_command_and_the_toolkit_train_the_same_model(run_core, run, tmp_path):
    record = run_core(method="tadet", beta=0.5)
    _, _, *flags = shlex.split(record.command)
    assert train.main([*flags, f"--out={tmp_path / 'again'}"]) == 0
    assert_same_run(next(tmp_path.glob("again/*/tadet-*")), record.directory)
    assert_same_run(run(method="tadet", beta=0.5), record.directory)


@pytest.mark.parametrize(
    ("task", "flags", "balance"),
    [
        ("Wavy_Hair", {}, "equal-class"),
        ("Wavy_Hair", dict(balance="none"), "none"),
        ("Smiling", {}, "none"),
    ],
)
def test_both_commands_balance_imbalanced_classes_in_every_stage(
    build_argv, tmp_path, task, flags, balance
):
    flags = dict(task=task, protected="Male", method="tadet", epochs=12, finetune_epochs=1, **flags)
    train.main(build_argv(**flags, out=tmp_path / "core"))
    cli.main(build_argv(**flags, out=tmp_path / "toolkit"))
    for stage in ("baseline", "tadet"):
        (expected,) = tmp_path.glob(f"core/*/{stage}-*")
        (actual,) = tmp_path.glob(f"toolkit/*/{stage}-*")
        assert read_results(actual)["config"]["balance"] == balance
        torch.testing.assert_close(
            tadet.load(actual).state_dict(), tadet.load(expected).state_dict()
        )
