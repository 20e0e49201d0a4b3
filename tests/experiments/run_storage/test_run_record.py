"""`RunRecord`, on new runs and on those that each release stored."""

import json
import shlex

import numpy as np
import pytest
from support import ROOT

from experiments import cli
from experiments.run_storage import RunRecord, read_results

RELEASES = ROOT / "tests/released"
STORED_RUNS = sorted(path.parent for path in RELEASES.glob("*/stored/*/*/results.json"))


def open_as_release_0_3(directory):
    """Return the record of a run without the keys that release 0.3.0 did not store."""
    results = read_results(directory)
    del results["control"], results["command"], results["config"]["where"]
    return RunRecord.from_results(directory, results)


@pytest.mark.parametrize("open_run", [RunRecord.open, open_as_release_0_3])
@pytest.mark.parametrize(
    ("method", "control"),
    [
        (dict(method="mmd"), dict(method="finetune")),
        (dict(method="odds"), dict(method="finetune")),
        (dict(method="mmd", balance="batches"), dict(method="finetune", balance="batches")),
        (dict(method="domain-independent"), dict(method="baseline")),
        (dict(method="jtt"), dict(method="baseline")),
    ],
)
def test_control_is_found_among_other_runs(toy_models, run, open_run, method, control):
    run(method="finetune", finetune_epochs=1)
    run(method="finetune", balance="within-class")
    expected = run(**control)
    assert open_run(run(**method)).find_control().directory == expected


@pytest.mark.parametrize("open_run", [RunRecord.open, open_as_release_0_3])
def test_command_reproduces_the_run_and_a_missing_control_is_none(
    toy_models, run, open_run, tmp_path, capsys
):
    directory = run(method="mmd", beta=0.3)
    record = open_run(directory)
    assert record.find_control() is None and record.find_baseline().directory == run()
    flags = [word for word in shlex.split(record.command) if word.startswith("--")]
    flags = [flag for flag in flags if not flag.startswith("--out=")]
    assert cli.main([*flags, f"--out={tmp_path / 'runs'}"]) == 0
    assert str(directory) in capsys.readouterr().out


def test_run_with_a_truncated_model_is_rejected(toy_models, run):
    path = run() / "model.pt"
    path.write_bytes(path.read_bytes()[:1000])
    with pytest.raises(ValueError, match=r"model\.pt is damaged"):
        RunRecord.open(path.parent)


@pytest.mark.parametrize("content", ["[]", "{", '{"config": {"task": 1}}'])
def test_results_of_another_program_are_not_a_run(tmp_path, content):
    (tmp_path / "results.json").write_text(content)
    assert RunRecord.find_adjacent(tmp_path / "predictions.csv") is None


@pytest.mark.parametrize("directory", STORED_RUNS, ids=lambda path: str(path.relative_to(RELEASES)))
def test_every_released_schema_gives_the_same_fields(directory):
    record = RunRecord.read(directory)
    assert read_results(directory) == json.loads((directory / "results.json").read_bytes())
    assert record.command and record.dataset.fingerprint and record.unit in ("images", "rows")
    assert (record.frontier is not None) == (record.method == "debias")
    p = record.load_predictions()
    assert record.get_metric("test", "accuracy") == pytest.approx(np.mean(p.y == p.prediction))
    assert record.get_metric("test", "equalized_odds_max") >= 0  # Not every schema stores it.
    for index, attribute in enumerate(record.attributes):
        for model in attribute.files:
            assert np.array_equal(record.load_predictions(index, model).y, p.y)


@pytest.mark.parametrize(
    ("classes", "expected"),
    [(["no", "yes"], 1), (["under 60", "60 and over"], 1), (["cat", "dog"], None)],
)
def test_positive_class_is_recovered_from_the_stored_class_names(classes, expected):
    results = read_results(STORED_RUNS[0])
    results["dataset"]["classes"] = classes
    assert RunRecord.from_results(STORED_RUNS[0], results).positive_index == expected
