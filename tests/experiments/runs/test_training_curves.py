"""A run's scalars by epoch, in its plot and in TensorBoard."""

import math
import sys
from unittest.mock import Mock

import pytest
import support

import train
from experiments import cli
from experiments.plots.training_curves import plot_training_curves
from experiments.run_storage import read_results
from experiments.run_storage.history import collect_scalars


def read_events(run_directory):
    """Return the (step, value) pairs of each tag, with any duplicates."""
    module = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    accumulator = module.EventAccumulator(
        str(run_directory / "tensorboard"), purge_orphaned_data=False
    )
    tags = accumulator.Reload().Tags()["scalars"]
    return {tag: [(event.step, event.value) for event in accumulator.Scalars(tag)] for tag in tags}


def assert_events_equal_history(run_directory):
    history = read_results(run_directory)["history"]
    events = read_events(run_directory)
    assert events.keys() == collect_scalars(history).keys()
    for section, name in [("loss", "task"), ("validation", "equalized_odds")]:
        expected = [(record["epoch"], pytest.approx(record[section][name])) for record in history]
        assert events[f"{section}/{name}"] == expected


def test_plot_has_each_scalar_and_marks_the_selected_epoch():
    validation = {"accuracy": 0.5, "auc": [0.5, 0.5], "unknown_group": 3, "undefined": None}
    history = [
        {"loss": {"task": 2.0}, "validation": validation},
        {"loss": {"task": 1.0, "$late$": 3.0}, "validation": validation | {"accuracy": 0.75}},
    ]
    figure = plot_training_curves(collect_scalars(history), 2, "method")
    values = {axes.get_title("left"): list(axes.lines[0].get_ydata()) for axes in figure.axes}
    assert values == {
        "loss: task": [2, 1],
        "validation: accuracy (%)": [50, 75],
        "loss: $late$": pytest.approx([math.nan, 3], nan_ok=True),
    }
    assert {axes.lines[1].get_xdata()[0] for axes in figure.axes} == {2}
    assert list(figure.axes[0].lines[0].get_xdata()) == [1, 2]


def test_tensorboard_changes_no_run_and_logs_new_and_reused_ones(toy_models, run, tmp_path):
    pytest.importorskip("tensorboard")
    plain = run(method="tadet")
    logged = run(method="tadet", tensorboard=True, out=str(tmp_path / "logged"))
    assert logged.name == plain.name
    support.assert_same_run(logged, plain)
    assert not (plain / "tensorboard").exists()
    for _ in range(2):
        assert run(method="tadet", tensorboard=True) == plain
    for directory in (plain, logged, logged.with_name(read_results(logged)["baseline"])):
        assert_events_equal_history(directory)


def test_resumed_run_has_each_epoch_once(toy_models, build_argv, tmp_path):
    pytest.importorskip("tensorboard")
    argv = [*build_argv(), "--tensorboard"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(train, "save_checkpoint", Mock(side_effect=KeyboardInterrupt))
        assert cli.main(argv) == 130
    (directory,) = tmp_path.glob("runs/*/*")
    assert len(read_events(directory)["loss/task"]) == 1
    assert cli.main(argv) == 0
    assert_events_equal_history(directory)


def test_missing_extra_is_reported_before_training(build_argv, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    assert cli.main([*build_argv(), "--tensorboard"]) == 1
    assert ".[tensorboard]" in capsys.readouterr().err
    assert not (tmp_path / "runs").exists()
