"""Activation maps, attribute gaps and probes, and the commands that report them."""

import math
import re
import shutil
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from support import ROOT

import metrics
import tadet
import train
from experiments.analysis import probes
from experiments.analysis.activation_maps import CellMaps, compute_cell_maps
from experiments.analysis.attribute_gaps import compute_attribute_gaps, read_binary_attributes
from experiments.analysis.run_data import load_run_dataset
from experiments.commands import figures as figures_command
from experiments.commands import probe as probe_command
from experiments.run_storage import RunRecord
from experiments.tables import load_dataset, read_attributes
from experiments.tables.attributes import Attributes
from experiments.tabular.data_config import DataConfig


def load_dataset_of(run_directory):
    return load_run_dataset(RunRecord.open(run_directory), tadet.load(run_directory))


# ---- Activation maps ----
def test_distance_and_spread_equal_naive_loop(faces):
    split = load_dataset(faces, "Smiling", "High_Cheekbones", 32).test
    model = tadet.ViT(32, 8, 8, 1, 2, 8).eval()
    ((x, y, a),) = split.batches(len(split))
    outputs = model(x)
    maps = compute_cell_maps(model, split)
    for kind, activations in [("Query", outputs.q), ("Key", outputs.k)]:
        cells = [activations[(y == 1) & (a == group), 1, :16, 2] for group in (0, 1)]
        distance = torch.linalg.vector_norm(cells[0].mean(0) - cells[1].mean(0)).item()
        variances = [(cell - cell.mean(0)).square().sum(1).mean().item() for cell in cells]
        relative = distance / math.sqrt(sum(variances) / 2)
        assert maps[kind].compute_distance()[1, 1, 2] == pytest.approx(distance, rel=1e-4)
        assert maps[kind].compute_relative_distance()[1, 1, 2] == pytest.approx(relative, rel=1e-4)
    expected_loss = tadet.query_loss(outputs.q, y, a).item()
    assert maps["Query"].compute_distance().mean() == pytest.approx(expected_loss, rel=1e-4)


def test_distance_and_spread_equal_hand_computed_values():
    means = torch.tensor([[1.0, 2], [4, 6]]).view(1, 2, 1, 2, 1)  # One class, two patches.
    maps = CellMaps(means, torch.tensor([[1.0, 2], [2, 3]]).view_as(means))
    assert maps.compute_distance().item() == 5
    assert maps.compute_spread().item() == 2
    assert maps.compute_relative_distance().item() == 2.5


# ---- Attribute gaps ----
def test_image_with_conflicting_attribute_values_is_rejected(tmp_path):
    path = tmp_path / "table.csv"
    path.write_text("f,Male,Hat\na.jpg,1,0\na.jpg,1,1\n")
    with pytest.raises(ValueError, match=r"a\.jpg"):
        read_binary_attributes(DataConfig(paths=[path], protected=["Male"]))


def test_gaps_are_sorted_with_undefined_last():
    y = np.array([0, 0, 0, 0, 1, 1, 1, 1])
    prediction = np.array([0, 0, 1, 1, 0, 0, 1, 1])
    columns = {"task": y, "copy": y, "fair": [0, 1] * 4, "unfair": prediction}
    files = [f"{index}.jpg" for index in range(8)]
    values = np.array(list(columns.values())).T == 1
    attributes = Attributes(files[::-1], list(columns), values[::-1])
    names = metrics.Names("task", "copy", ["no", "yes"], ["no", "yes"])
    predictions = metrics.Predictions(y, y, prediction, None, files)
    gaps = compute_attribute_gaps([(names, predictions)], attributes)
    assert list(gaps) == ["unfair", "fair", "copy"]
    assert [gaps["unfair"].value, gaps["fair"].value] == [1, 0]
    assert math.isnan(gaps["copy"].value)


# ---- tadet figures ----
def test_every_figure_is_written_for_a_vit(toy_models, run, faces, tmp_path, capsys):
    run_directory = run(method="tadet")
    assert figures_command.main([str(run_directory), "--head", "0", "1"]) == 0
    sizes = {path.stem: Image.open(path).size for path in run_directory.glob("figures/*")}
    stems = ["activations-head0-channel0", "activations-head1-channel0", "attributes", "cells"]
    stems += ["attributes-baseline", "curves", "curves-baseline"]
    assert sizes == dict.fromkeys(stems, (1600, 900))
    assert "baseline query" in capsys.readouterr().out
    assert figures_command.main([str(run_directory), "--head", "2"]) == 1
    assert "--head 2" in capsys.readouterr().err

    moved = shutil.copytree(faces, tmp_path / "moved")
    argv = [str(run_directory), "--figure=cells", f"--data={moved}"]
    assert figures_command.main(argv) == 0
    shutil.copy(moved / "img_align_celeba/000002.jpg", moved / "img_align_celeba/000001.jpg")
    assert figures_command.main(argv) == 1


@pytest.mark.parametrize("reason", ["ViT", "two classes and two groups"])
def test_activations_are_skipped_unless_requested(toy_models, run, many, capsys, reason):
    run_directory = run(arch="cnn") if reason == "ViT" else run(**many)
    assert figures_command.main([str(run_directory)]) == 0
    stems = {path.stem for path in run_directory.glob("figures/*")}
    assert stems == {"attributes", "cells", "curves"}
    assert figures_command.main([str(run_directory), "--figure=activations"]) == 1
    assert reason in capsys.readouterr().err


def test_curves_are_written_for_a_run_whose_data_are_gone(tmp_path, capsys):
    stored_run = ROOT / "tests/released/0.2.0/stored/Smiling-Male/baseline-seed0-cf3363549b"
    run_directory = shutil.copytree(stored_run, tmp_path / "run")
    assert figures_command.main([str(run_directory)]) == 0
    assert [path.name for path in run_directory.glob("figures/*")] == ["curves.png"]
    assert "Only the training curves" in capsys.readouterr().err
    for flag in ("--figure=cells", f"--data={tmp_path / 'absent'}"):
        assert figures_command.main([str(run_directory), flag]) == 1


def test_curves_of_a_run_with_no_epochs_are_an_error(tmp_path, capsys):
    run_directory = ROOT / "tests/released/0.5.0/stored/y-a/debias-seed0-1f72ca0356"
    assert figures_command.main([str(run_directory), "--figure=curves", f"--out={tmp_path}"]) == 1
    assert "--figure curves" in capsys.readouterr().err


@pytest.fixture
def clustered_settings(faces, tmp_path):
    """Settings for a table with no split, in which each person has five images."""
    files, _, values = read_attributes(faces, ["Smiling", "Male"])
    lines = ["file,Smiling,Male,patient_id,site"]
    for index, (file, (y, a)) in enumerate(zip(files, values.tolist(), strict=True)):
        lines.append(f"{file},{y},{a},{index // 5},{'north' if index < 400 else 'south'}")
    (tmp_path / "people.csv").write_text("\n".join(lines))
    return dict(data=str(tmp_path / "people.csv"), images=str(faces), protected="Male", epochs=1)


def test_run_dataset_has_the_stored_test_split(toy_models, run, clustered_settings):
    filtered_run = run(**clustered_settings, where=["site=north"], split_by="none")
    initialized_run = run(**clustered_settings, init=str(filtered_run))
    for directory in (filtered_run, initialized_run):
        assert load_dataset_of(directory).test.files == RunRecord.open(directory).load_split().files
    assert figures_command.main([str(filtered_run), "--figure=attributes"]) == 0
    shutil.rmtree(filtered_run)
    load_dataset_of(initialized_run)
    (initialized_run / "splits.csv").unlink()  # Releases before 0.4.0 wrote none.
    with pytest.raises(FileNotFoundError, match="--init"):
        load_dataset_of(initialized_run)


# ---- Probes ----
def test_probe_predicts_group_within_each_class():
    """The group has opposite signs in the two classes, so one probe for both would fail."""
    torch.manual_seed(0)
    y = torch.randint(2, (400,))
    a = (torch.rand(400) < 0.1).long()
    x = (0.1 * torch.randn(400) + (2 * y - 1) * a)[:, None]
    train_split = SimpleNamespace(y=y[:300], a=a[:300])
    assert torch.equal(probes.predict_groups(x[:300], train_split, x[300:], y[300:], 2), a[300:])


def test_probe_detects_synthetic_attribute_in_trained_model(run, capsys):
    assert probe_command.main([str(run())]) == 0
    accuracies = re.findall(r"([\d.]+) \[", capsys.readouterr().out)
    assert len(accuracies) == 2
    assert min(map(float, accuracies)) > 65


def test_probe_reads_requested_layer(faces):
    split = load_dataset(faces, "Smiling", "Male", 32).test
    model = tadet.ViT(32, 16, 8, 2, 2, 8)
    x, _, _ = next(split.batches(len(split)))
    block = model.blocks[0]
    expected = block.query(block.attention_norm(model.embed(x)))[:, -1]
    actual = probes.extract_representations(model, split, {"layer": 1})["class query"]
    torch.testing.assert_close(actual, expected, atol=0.05, rtol=0)  # It may run in bf16.


def test_duplicate_images_of_a_person_do_not_narrow_intervals(faces):
    dataset = load_dataset(faces, "Smiling", "Male", 32)
    model = tadet.ViT(32, 16, 8, 1, 2, 8)
    rows = torch.arange(len(dataset.test)).repeat(9)
    duplicated = replace(dataset.test.subset(rows), person=rows.numpy())
    no_attributes = Attributes([], [], np.zeros((0, 0), bool))
    widths = []
    for test in (dataset.test, duplicated):
        accuracy = probes.evaluate_probes(model, replace(dataset, test=test))["features"]
        p = train.predict(model, test)
        p = p._replace(prediction=(p.score > np.median(p.score)).astype(int))
        gap = compute_attribute_gaps([(dataset.names, p)], no_attributes)["Male"]
        widths.append([accuracy.high - accuracy.low, gap.high - gap.low])
    assert widths[1] == pytest.approx(widths[0], rel=0.3)  # Resampling rows would give a third.
