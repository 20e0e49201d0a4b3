"""A stage that collapses, or whose loss is not finite, reports it and keeps an earlier epoch."""

import copy
import itertools
import math

import pytest
import torch

import tadet
import train
from experiments import cli, stats
from experiments.runs import read_results


@pytest.mark.parametrize(
    ("best_ba", "current_ba", "cell_size", "classes", "collapsed"),
    [
        (0.83, 0.65, 500, 2, True),
        (0.83, 0.68, 500, 2, False),  # Over half of its margin above chance remains.
        (0.59, 0.51, 500, 2, True),
        (0.59, 0.51, 20, 2, False),  # Two standard errors are 11 points.
        (0.50, 0.49, 500, 2, False),
        (0.55, 0.36, 500, 7, False),
        (0.55, 0.20, 500, 7, True),
    ],
)
def test_collapse_is_a_significant_loss_of_half_the_margin_above_chance(
    best_ba, current_ba, cell_size, classes, collapsed
):
    validation = {"balanced_accuracy": current_ba, "cell_counts": [cell_size] * 2 * classes}
    assert train.has_collapsed(validation, [], best_ba, classes) == collapsed


@pytest.fixture
def mock_validation(toy_models, monkeypatch):
    """A function that mocks the validation BA of each epoch, and collects the weights there."""

    def install_mocks(accuracies):
        remaining = iter(accuracies)
        weights = []
        summarize = stats.summarize
        predict = train.predict

        def mock_summarize(*arguments):
            ba = next(remaining, 0.9)
            mock_metrics = {"balanced_accuracy": ba, "weighted_average_precision": 1 - ba}
            return summarize(*arguments) | mock_metrics

        def record_weights(model, *arguments):
            weights.append(copy.deepcopy(model.position))
            return predict(model, *arguments)

        monkeypatch.setattr(stats, "summarize", mock_summarize)
        monkeypatch.setattr(train, "predict", record_weights)
        return weights

    return install_mocks


def test_collapsed_epoch_is_logged_and_never_selected(mock_validation, run, caplog):
    run()
    weights = mock_validation([0.9, 0.5, 0.52])
    directory = run(method="tadet", finetune_epochs=3)
    results = read_results(directory)
    assert results["selected_epoch"] == 1 and torch.equal(
        tadet.load(directory).position, weights[0]
    )
    assert "collapsed in epoch 2" in caplog.text and "keeps epoch 1. Lower --alpha" in caplog.text
    assert "collapsed in epoch 2, 3" in results["diverged"]


def test_stage_with_only_collapsed_epochs_fails_and_saves_no_model(
    mock_validation, run, build_argv, capsys
):
    mock_validation([])
    root = run().parent
    mock_validation([0.5, 0.5])
    assert cli.main(build_argv(method="mmd")) == 1
    assert "No epoch can be selected" in capsys.readouterr().err
    assert not list(root.glob("mmd-*/model.pt")) and list(root.glob("mmd-*/diverged.txt"))


def test_collapsed_run_is_not_retried_in_another_directory(mock_validation, run, build_argv):
    mock_validation([])
    root = run().parent
    mock_validation([0.5, 0.5])
    assert cli.main(build_argv(method="tadet")) == 1
    assert len(list(root.glob("tadet-*"))) == 1


def test_later_non_finite_loss_keeps_the_earlier_epoch(toy_models, run, monkeypatch):
    run()
    steps = itertools.count()  # An epoch has four.
    monkeypatch.setattr(
        tadet, "mmd_loss", lambda *_: torch.tensor(math.nan if next(steps) > 4 else 0.0)
    )
    directory = run(method="mmd", finetune_epochs=3, select="last")
    results = read_results(directory)
    assert "finite in epoch 2. It keeps epoch 1" in results["diverged"]
    assert len(results["history"]) == 1 and tadet.load(directory).position.isfinite().all()


def test_converged_run_is_not_marked_as_diverged(toy_models, run):
    assert read_results(run(method="tadet"))["diverged"] is None


@pytest.mark.parametrize(("peak", "is_diverged"), [(0.64, False), (0.8, True)])
def test_fluctuation_of_a_baseline_near_chance_is_not_a_collapse(
    mock_validation, run, peak, is_diverged
):
    mock_validation([peak, 0.3])
    assert bool(read_results(run())["diverged"]) == is_diverged
