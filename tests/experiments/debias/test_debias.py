"""`tadet debias`, from a table to a run directory."""

import csv
import json
import logging
import re
import shlex
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch
from populations import sample_population
from support import ROOT

import data
import metrics
import tadet
from experiments import cli, console, stats
from experiments.commands import debias as debias_command
from experiments.debias import pipeline, readers
from experiments.debias.inputs import FeatureInputs, load_prediction_inputs
from experiments.debias.run import compute_learner_key
from experiments.export.api import export_int8
from experiments.runs import read_results, read_scored
from experiments.runs.config import drop_none
from experiments.tables import load_dataset
from experiments.tabular.data_config import DataConfig

X, Y, A = sample_population(1200)
ROWS = np.arange(1200)
SEX = np.array(["f", "m"])[A]
SPLIT = np.repeat(["train", "val", "test"], [500, 100, 600])
BACKBONE_FLAGS = dict(features=None, model=ROOT / "tests/released/0.2.0/backbone", image_size=32)


class CommandResult(NamedTuple):
    status: int
    directory: Path | None
    stdout: str
    stderr: str


def write_csv(path, **columns):
    with open(path, "w", newline="") as file:
        csv.writer(file).writerows([columns, *zip(*columns.values(), strict=True)])


def write_table(**overrides):
    """Write t.csv. An override of None removes that column."""
    columns = dict(ill=Y, sex=SEX, split=SPLIT, u=X[:, 0], v=X[:, 1])
    write_csv("t.csv", **drop_none(columns | overrides))


def load_feature_inputs(source="x.npy", protected=("sex",), filters=()):
    config = DataConfig(paths=["t.csv"], task="ill", protected=protected, filters=filters)
    return FeatureInputs(config, source)


def load_images(root, file_names):
    directory = Path(root) / "img_align_celeba"
    return torch.stack([data.load_image(directory / name, 32) for name in file_names])


def run_audit(*arguments):
    """Return the JSON of a successful audit."""
    assert cli.main(["audit", *map(str, arguments), "--json=audit.json"]) in (0, 3)
    return json.loads(Path("audit.json").read_text())


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    """Change to a directory that contains t.csv and x.npy."""
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", X)
    write_table()


@pytest.fixture
def run_debias(tmp_path, capsys):
    """A function that runs the command on t.csv. An override of None removes that flag."""

    def run_command(*arguments, **overrides):
        flags = dict(data="t.csv", task="ill", protected="sex", features="x.npy", epochs=1)
        flags = drop_none(flags | dict(out=tmp_path / "runs", device="cpu") | overrides)
        argv = [f"{console.format_flag(name)}={value}" for name, value in flags.items()]
        status = debias_command.main([*argv, *arguments])
        stdout, stderr = capsys.readouterr()
        match = re.search(r"Model:  (.*)", stdout)
        return CommandResult(status, Path(match[1]).parent if match else None, stdout, stderr)

    return run_command


@pytest.fixture
def two_attribute_run(run_debias, faces):
    """The directory of a run on images, by High_Cheekbones and by Male."""
    pytest.importorskip("safetensors")
    columns = dict(data=faces, task="Smiling", protected="High_Cheekbones")
    return run_debias("--protected=Male", **columns, **BACKBONE_FLAGS).directory


# ---- Images ----
def test_stored_image_model_reproduces_its_test_scores(run_debias, many):
    pytest.importorskip("safetensors")
    status, directory, stdout, _ = run_debias(**many, **BACKBONE_FLAGS)
    assert status == 0
    assert stdout.startswith("Verdict:")
    assert stdout.count("<- selected") == 1
    assert "infers the group" in (directory / "report.html").read_text("utf-8")
    assert shlex.split(read_results(directory)["command"])[:2] == ["tadet", "debias"]

    model = tadet.load(directory)
    stored = read_scored(directory)
    outputs = model.evaluate(load_images(many["images"], stored.files))
    np.testing.assert_allclose(outputs.score, stored.score, atol=0.05)  # The cache is in float16.
    assert tadet.decide(outputs.score).tolist() == stored.prediction.tolist()
    stored_risk = stats.probabilities(stats.read_predictions(directory / "plain.csv").score)
    np.testing.assert_allclose(model.compute_risk(outputs), stored_risk, atol=0.02)

    dataset = load_dataset(many["data"], "kind", "site", 32, images=many["images"])
    assert len(model.trained_on) == 450  # Includes the validation images of unknown group.
    assert set(dataset.validation.checksums) < set(model.trained_on)
    assert set(dataset.test.checksums).isdisjoint(model.trained_on)


def test_low_margin_predictions_are_recomputed_from_pixels(run_debias, many, monkeypatch):
    pytest.importorskip("safetensors")
    monkeypatch.setattr("experiments.debias.inputs.LOW_MARGIN", 2)  # Above every margin.
    directory = run_debias(**many, **BACKBONE_FLAGS).directory
    stored = read_scored(directory)
    score = tadet.load(directory).predict(load_images(many["images"], stored.files))
    np.testing.assert_allclose(score, stored.score, atol=1e-4)


def test_int8_export_is_validated_for_each_attribute(two_attribute_run, faces, monkeypatch):
    pytest.importorskip("onnxscript", reason="needs the export extra")
    pytest.importorskip("onnxruntime", reason="needs onnxruntime")
    with pytest.raises(ValueError, match=r"--int8.*30"):
        export_int8(two_attribute_run, Path("int8.onnx"))
    monkeypatch.setattr(stats, "MIN_CELL_PEOPLE", 5)
    changes = export_int8(two_attribute_run, Path("int8.onnx"))
    eo_by_attribute = {c.names.protected: c.float32_value for c in changes if c.cell is None}
    assert len(changes) == 10
    assert eo_by_attribute.keys() == {"High_Cheekbones", "Male"}

    stored = stats.read_predictions(two_attribute_run / "predictions-2.csv")
    y_pred = tadet.decide(tadet.load(two_attribute_run).predict(load_images(faces, stored.files)))
    expected = metrics.equalized_odds(stored.y, y_pred, stored.a)
    assert eo_by_attribute["Male"] == pytest.approx(expected)


def test_figures_cover_each_attribute(two_attribute_run):
    assert cli.main(["figures", str(two_attribute_run)]) == 0
    plots = {path.stem: path.read_bytes() for path in (two_attribute_run / "figures").iterdir()}
    assert plots.keys() == {"attributes", "cells", "cells-2"}
    assert plots["cells"] != plots["cells-2"]


# ---- Features ----
def test_frontier_has_the_constrained_rates_on_all_training_rows(run_debias):
    _, directory, stdout, _ = run_debias("--at-least=specificity=70", "--max-gap=selection=30")
    assert "Gap in selection" in stdout
    assert "Least specificity" in stdout
    assert "Gap in selection" in (directory / "report.html").read_text("utf-8")
    (selected,) = [c for c in read_results(directory)["frontier"]["candidates"] if c["chosen"]]
    stored = stats.read_predictions(directory / "validation.csv")
    assert len(stored.y) == 600
    selection_rates = [stored.prediction[stored.a == group].mean() for group in (0, 1)]
    assert selected["gaps"]["Gap in selection"] == pytest.approx(np.ptp(selection_rates))


def test_frontier_table_has_the_pareto_front_and_the_plain_and_selected_candidates():
    values = {
        "plain": (0.3, 0.8),
        "accurate": (0.2, 0.9),
        "dominated": (0.2, 0.85),
        "fair": (0.01, 0.8),
        "selected": (0.02, 0.7),
    }
    records = [
        dict(name=name, equalized_odds=eo, balanced_accuracy=ba, worst_group_accuracy=0.5)
        | dict(chosen=name == "selected")
        for name, (eo, ba) in values.items()
    ]
    rows = [line.split()[:2] for line in debias_command.format_frontier(records).splitlines()[1:]]
    assert rows == [["fair", "1.0"], ["selected", "2.0"], ["accurate", "20.0"], ["plain", "30.0"]]


def test_each_base_learner_is_logged_and_training_steps_are_tracked(
    run_debias, monkeypatch, caplog
):
    totals = []

    def record_total(items, description, total=None, unit=""):
        totals.append(total)
        return items

    monkeypatch.setattr(readers, "track_progress", record_total)
    with caplog.at_level(logging.INFO, "tadet"):
        run_debias(seed=98)  # A seed that no other test has cached.
    assert "1 of 2" in caplog.text
    assert "2 of 2" in caplog.text
    assert 67 in totals  # 600 rows in batches of 9.


def test_out_of_memory_error_names_the_features_flag(run_debias, monkeypatch):
    def raise_memory_error(*_):
        raise MemoryError

    monkeypatch.setattr(pipeline, "fit_base_learners", raise_memory_error)
    result = run_debias(seed=99)
    assert result.status == 1
    assert "--features" in result.stderr.splitlines()[-1]


def test_stored_column_model_reproduces_its_scores_and_calibration_error(run_debias):
    status, directory, stdout, _ = run_debias("--max-eo=30", features="v,U")
    assert status == 0
    assert "images" not in stdout
    model = tadet.load(directory)
    inputs = load_prediction_inputs([Path("t.csv")], model)
    assert model.columns == ["v", "u"]
    np.testing.assert_allclose(inputs.features, X[:, [1, 0]], rtol=1e-5)

    stored = read_scored(directory)
    test_rows = [inputs.row_ids.index(row_id) for row_id in stored.files]
    outputs = model.evaluate(torch.tensor(inputs.features[test_rows]))
    np.testing.assert_allclose(outputs.score, stored.score, atol=1e-4)
    risk = model.compute_risk(outputs)[:, 1].numpy()
    errors = [stats.calibration_error(stored.y[stored.a == g], risk[stored.a == g]) for g in (0, 1)]
    (attribute,) = read_results(directory)["attributes"]
    assert attribute["risk_calibration_error"] == pytest.approx(errors, abs=1e-4)
    assert f"{100 * errors[0]:.1f} (f); {100 * errors[1]:.1f} (m)" in stdout


def test_new_budget_reuses_the_base_learners_and_same_budget_reuses_the_run(
    run_debias, monkeypatch
):
    first = run_debias("--max-eo=50")
    monkeypatch.setattr(readers.Ridge, "fit", None)
    second = run_debias("--min-recall=95")
    assert second.directory != first.directory
    stored = read_scored(second.directory)
    assert stored.prediction[stored.y == 1].mean() > 0.93
    results_path = second.directory / "results.json"
    modified_time = results_path.stat().st_mtime_ns
    assert run_debias("--min-recall=95").stdout == second.stdout
    assert results_path.stat().st_mtime_ns == modified_time


def test_test_labels_decide_the_exit_status_but_not_the_weights(run_debias):
    original = run_debias("--max-eo=30")
    write_table(ill=np.where((SPLIT == "test") & (A == 1), 1 - Y, Y))
    flipped = run_debias("--max-eo=30")
    assert flipped.directory != original.directory
    weights = [tadet.load(result.directory).state_dict() for result in (original, flipped)]
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    results = read_results(flipped.directory)
    assert (original.status, flipped.status, results["verdict"]["status"]) == (0, 3, 3)
    assert results["frontier"]["met"]


def test_each_attribute_is_evaluated_on_all_rows_that_have_it(run_debias):
    write_table(
        site=np.array(["north", "south", "west"])[ROWS % 3], sex=np.where(ROWS % 4, SEX, "")
    )
    status, directory, stdout, _ = run_debias("--protected=site", "--max-eo=0.1%")
    assert status == 3
    assert "no candidate" in stdout
    assert "EO by site" in stdout
    assert "BA by site" in stdout
    assert "BA by sex" in stdout
    attributes = read_results(directory)["attributes"]
    assert [sum(attribute["test"]["cell_counts"]) for attribute in attributes] == [450, 600]
    assert len(stats.read_predictions(directory / attributes[1]["validation"]).y) == 600


@pytest.mark.parametrize(
    "overrides",
    [
        dict(ill=np.roll(Y, 1)),
        dict(sex=np.array(["female", "male"])[A]),
        dict(patient=ROWS // 2),
        dict(site=ROWS // 2 % 2),
        dict(u=X[:, 2]),
    ],
    ids=lambda overrides: next(iter(overrides)),
)
def test_learner_cache_key_depends_on_labels_names_people_and_features(overrides):
    keys = []
    for columns in ({}, {}, overrides):
        write_table(**dict(site=ROWS % 2) | columns)
        keys.append(compute_learner_key(load_feature_inputs("u,v", ["sex", "site"]), 1, seed=0))
    assert keys[0] == keys[1] != keys[2]


def test_npy_rows_follow_the_table_through_sorting_and_filtering():
    write_table(file=[f"{1200 - row}.jpg" for row in ROWS], included=ROWS % 7 > 0)
    inputs = load_feature_inputs(filters=["included"])
    rows = [1200 - int(Path(row_id).stem) for row_id in inputs.samples.row_ids]
    assert len(rows) == 1028
    assert np.array_equal(inputs.features, X[rows])
    assert inputs.labels.y.tolist() == Y[rows].tolist()


def test_duplicate_feature_rows_stay_in_one_split():
    write_table(split=None)
    np.save("x.npy", np.tile(sample_population(600, width=20)[0], (2, 1)))
    split_of = load_feature_inputs().dataset.split_of
    assert all(split_of[f"row {row}"] == split_of[f"row {row + 600}"] for row in range(600))


def test_table_without_training_rows_trains_on_its_validation_rows():
    inputs = load_feature_inputs(filters=["split=val,test"])
    assert (len(inputs.training_indices), len(inputs.test_indices)) == (100, 600)


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (X[1:], r"1,199 rows.*t\.csv.*1,200"),
        (X.T, "4 rows"),
        (X[:, :, None], r"\(1200, 4, 1\)"),
        (X.astype(str), "dtype"),
        (X.astype(object), "numpy.save"),
        (np.where(ROWS[:, None] == 70, np.nan, X), "row 70"),
    ],
    ids=["row count", "transposed", "three axes", "text", "objects", "NaN"],
)
def test_invalid_npy_is_rejected(run_debias, array, message):
    np.save("x.npy", array)
    result = run_debias()
    assert (result.status, result.directory) == (1, None)
    assert re.search(f"x.npy.*{message}", result.stderr)


@pytest.mark.parametrize(
    ("arguments", "overrides", "message"),
    [
        ([], dict(features="u,ill"), "--features.*ill.*--task"),
        ([], dict(features="u,U"), "--features u,U"),
        ([], dict(features="u,partial"), "line 5.*partial"),
        ([], dict(features="t.csv"), "--features.*t.csv"),
        (["--image-size=28"], {}, "--image-size.*--features"),
        (["--protected=SEX"], {}, "--protected sex"),
        (["--protected=twin"], {}, "twin.*--protected"),
        (["--min-recall=50"], dict(task="kind"), "positive class"),
        ([], dict(epochs=0), "--epochs"),
        ([], dict(seed=-1), "--seed"),
        ([], dict(device="abacus"), "abacus"),
    ],
)
def test_invalid_flags_are_rejected_before_a_run_starts(run_debias, arguments, overrides, message):
    write_table(partial=[1, 2, 3, ""] * 300, twin=Y, kind=np.array(["a", "b", "c"])[ROWS % 3])
    result = run_debias(*arguments, **overrides)
    assert result.status == 1
    assert re.search(message, result.stderr)
    assert not Path("runs").exists()


@pytest.mark.parametrize("id_column", ["image_id", "case_id"])
def test_audit_joins_on_row_ids_and_excludes_training_rows(run_debias, capsys, id_column):
    ids = np.random.default_rng(0).permutation(1200) - 600
    write_table(**{id_column: ids}, split=None)
    directory = run_debias(features="u,v").directory
    expected = read_results(directory)["test"]
    write_csv("wards.csv", **{id_column: ids[::-1]}, ward=A[::-1], ill=Y[::-1])

    assert cli.main(["predict", str(directory), "t.csv"]) == 0
    Path("predicted.csv").write_text(capsys.readouterr().out)
    for path in (directory / "predictions.csv", "predicted.csv"):
        (actual,) = run_audit(path, "--data=wards.csv", "--task=ill", "--protected=ward")["models"]
        assert actual["cell_counts"] == expected["cell_counts"]
        assert actual["equalized_odds"] == pytest.approx(expected["equalized_odds"], abs=0.02)
        assert actual["calibration_error"] == pytest.approx(expected["calibration_error"], abs=1e-3)
    assert cli.main(["audit", str(directory / "validation.csv")]) == 1
    assert "--where trained_on=" in capsys.readouterr().err
    assert run_audit(directory / "validation.csv", "--where=trained_on=yes")["models"]


def test_test_rows_of_unknown_group_count_in_a_pooled_floor(run_debias):
    is_unknown = (ROWS >= 600) & (ROWS % 2 == 0)
    write_table(sex=np.where(is_unknown, "", A), ill=np.where(is_unknown, 1, Y))
    status, directory, _, _ = run_debias("--min-recall=80")
    stored = read_scored(directory)
    assert (status, len(stored.y), (stored.a < 0).sum()) == (3, 600, 300)
    (result,) = read_results(directory)["verdict"]["attributes"][0]["budgets"]
    assert result["estimate"][0] == pytest.approx(stored.prediction[stored.y == 1].mean())
    assert run_audit(directory / "predictions.csv", "--min-recall=80")["budgets"] == [result]
