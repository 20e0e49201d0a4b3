"""`tadet debias --classifier`, on tiny checkpoints whose last layer has learned a shortcut."""

import csv
import json
import subprocess
import sys

import numpy as np
import pytest
import tiny_classifiers
import torch
from PIL import Image
from tiny_classifiers import LIBRARIES, save_classifier

from experiments.commands import audit, debias, predict, report
from experiments.pretrained.classifiers import load_classifier
from experiments.run_storage import RunRecord
from experiments.user_models import checkpoint_run

timm = pytest.importorskip("timm")
pytest.importorskip("transformers")

SPLITS = ["train"] * 80 + ["val"] * 200 + ["test"] * 200
ROW_COUNT = len(SPLITS)
# The order of the labels differs from that of the task's classes.
LABELS = {"timm": ["mel", "nv"], "transformers": ["nv", "bcc", "mel"]}
TASKS = {"timm": ["--task=dx=mel", "--where=dx=mel,nv"], "transformers": ["--task=dx"]}
pytestmark = pytest.mark.usefixtures("shorten_frontier")


def read_rows(path):
    with open(path, newline="") as file:
        return list(csv.DictReader(file))


def write_rows(path, rows):
    with open(path, "w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return path


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    """Images whose red level shows the class, shifted by the sex, which the blue level shows."""
    directory = tmp_path_factory.mktemp("lesions")
    generator = np.random.default_rng(0)
    rows = []
    for index, split in enumerate(SPLITS):
        class_index, group = index % 3, index // 6 % 2
        red = 60 + 40 * class_index + 25 * group + generator.normal(0, 6)
        blocks = generator.normal([red, 128, 110 + 40 * group], 12, (8, 8, 3))
        pixels = np.kron(blocks, np.ones((4, 4, 1))).clip(0, 255).astype(np.uint8)
        Image.fromarray(pixels).save(directory / f"{index:03}.png")
        labels = dict(dx=("nv", "mel", "bcc")[class_index], sex="fm"[group])
        rows.append(dict(file=f"{index:03}.png", **labels, patient_id=index // 2, split=split))
    return write_rows(directory / "table.csv", rows)


def fit_nearest_centroid_head(classifier, paths, y):
    """Set the last layer of `classifier` to predict the class with the nearest mean features."""
    head = [m for m in classifier.network.modules() if isinstance(m, torch.nn.Linear)][-1]
    features = []
    with head.register_forward_pre_hook(lambda _, arguments: features.append(arguments[0])):
        for path in paths:
            classifier.compute_logits(classifier.preprocess(Image.open(path)))
    means = torch.stack([torch.cat(features)[y == k].mean(dim=0) for k in y.unique()])
    head.weight.data = means
    head.bias.data = -means.square().sum(dim=1) / 2


@pytest.fixture(scope="module")
def checkpoints(table, tmp_path_factory):
    """For each library, a checkpoint whose head is fitted on the training rows of one sex."""
    torch.manual_seed(0)
    directories = {}
    for library, labels in LABELS.items():
        root = tmp_path_factory.mktemp(library)
        classifier = load_classifier(str(save_classifier(library, root / "random", labels)), "")
        rows = [r for r in read_rows(table)[:80] if r["sex"] == "f" and r["dx"] in labels]
        y = torch.tensor([labels.index(row["dx"]) for row in rows])
        fit_nearest_centroid_head(classifier, [table.parent / row["file"] for row in rows], y)
        directories[library] = root / "trained"
        classifier.save(directories[library])
    return directories


@pytest.fixture(scope="module")
def build_flags(table, checkpoints, tmp_path_factory):
    """A function that returns the command's flags. Its keywords replace the defaults."""
    out = tmp_path_factory.mktemp("runs")

    def format_flags(library="timm", task=None, **overrides):
        options = dict(classifier=checkpoints[library], data=table, images=table.parent, out=out)
        options |= dict(protected="sex", device="cpu") | overrides
        return [*(task or TASKS[library]), *(f"--{k}={v}" for k, v in options.items() if v)]

    return format_flags


@pytest.fixture(scope="module")
def runs(build_flags):
    return {name: debias.run_debias([*build_flags(name), "--max-eo=20"]) for name in LIBRARIES}


@pytest.fixture
def load_inputs(build_flags):
    """A function that returns the `ClassifierInputs` for the arguments of `build_flags`."""

    def load_classifier_inputs(**options):
        flags = build_flags(**options)
        config = debias.build_config(debias.build_parser().parse_args(flags), flags)
        return checkpoint_run.ClassifierInputs(config)

    return load_classifier_inputs


def test_saved_checkpoint_gives_the_reported_predictions_without_this_package(
    runs, checkpoints, table
):
    jobs, expected = [], []
    for library, run in runs.items():
        models = {"predictions.csv": run / "classifier", "original.csv": checkpoints[library]}
        for file_name, directory in models.items():
            rows = read_rows(run / file_name)
            jobs.append([library, str(directory), [str(table.parent / r["file"]) for r in rows]])
            classes = ["nv", "mel"] if library == "timm" else ["bcc", "mel", "nv"]
            expected.append([classes[int(row["prediction"])] for row in rows])
    command = [sys.executable, "-P", tiny_classifiers.__file__]
    output = subprocess.check_output(command, input=json.dumps(jobs), text=True)
    for (library, *_), logits, names in zip(jobs, json.loads(output), expected, strict=True):
        assert [LABELS[library][index] for index in np.argmax(logits, axis=1)] == names


@pytest.mark.parametrize("library", LIBRARIES)
def test_only_the_head_changes_and_it_closes_the_gap(library, runs, checkpoints):
    original = load_classifier(str(checkpoints[library]), "")
    refitted = load_classifier(str(runs[library] / "classifier"), "")
    assert refitted.label_names == LABELS[library]
    assert len({path.stat().st_mode for path in refitted.directory.iterdir()}) == 1
    before, after = original.network.state_dict(), refitted.network.state_dict()
    changed_keys = [key for key in before | after if not before[key].equal(after[key])]
    head = "head" if library == "timm" else "classifier.1"
    assert changed_keys == [f"{head}.weight", f"{head}.bias"]

    run = RunRecord.open(runs[library])
    accuracies = {}
    for name in ("original", "debias"):
        p = run.load_predictions(model=name)
        accuracies[name] = [np.mean((p.y == p.prediction)[p.a == group]) for group in (0, 1)]
    assert np.ptp(accuracies["original"]) > 0.2
    assert np.ptp(accuracies["debias"]) < 0.1
    assert np.mean(accuracies["debias"]) > np.mean(accuracies["original"])


def test_head_is_fitted_on_the_validation_rows_and_tested_on_the_test_rows(runs):
    for file_name, split in (("validation.csv", "val"), ("predictions.csv", "test")):
        files = [row["file"] for row in read_rows(runs["transformers"] / file_name)]
        assert files == [f"{index:03}.png" for index in range(ROW_COUNT) if SPLITS[index] == split]


def test_finished_run_is_reported_audited_and_used_to_predict(
    runs, build_flags, table, tmp_path, capsys
):
    run = runs["timm"]
    modification_time = (run / "results.json").stat().st_mtime_ns
    assert debias.main([*build_flags(), "--max-eo=20"]) in (0, 3)
    assert (run / "results.json").stat().st_mtime_ns == modification_time
    assert f"Model:  {run / 'classifier'}\n" in capsys.readouterr().out
    page = (run / "report.html").read_text("utf-8")
    assert "the original classifier" in page
    assert "training and validation" not in page
    assert report.main([str(run), f"--html={tmp_path / 'report.html'}"]) == 0
    assert audit.main([str(run / "predictions.csv")]) == 0

    rows = read_rows(run / "predictions.csv")
    capsys.readouterr()
    assert predict.main([str(run), *(str(table.parent / row["file"]) for row in rows)]) == 0
    predicted_rows = csv.DictReader(capsys.readouterr().out.splitlines())
    actual = [float(row["probability_mel"]) for row in predicted_rows]
    expected = torch.tensor([float(row["score"]) for row in rows]).sigmoid()
    assert actual == pytest.approx(expected.tolist(), abs=0.001)


def test_another_constraint_reuses_the_features(runs, build_flags, monkeypatch):
    monkeypatch.delattr(checkpoint_run, "extract_features")
    assert debias.run_debias([*build_flags(), "--max-eo=30"]) != runs["timm"]


# ---- The split ----
@pytest.mark.parametrize(
    "split_by_name, expected",
    [
        (None, "has no split"),
        ({"val": "train"}, "has no validation split"),
        ({"test": "val"}, "has no test split"),
    ],
)
def test_incomplete_split_asks_for_the_unseen_rows(
    split_by_name, expected, table, tmp_path, load_inputs
):
    rows = read_rows(table)
    for row in rows:
        split = row.pop("split")
        if split_by_name:
            row["split"] = split_by_name.get(split, split)
    with pytest.raises(ValueError, match=f"{expected}.*--unseen"):
        load_inputs(data=write_rows(tmp_path / "table.csv", rows))


@pytest.mark.parametrize("unseen, first_index", [("all", 0), ("year=2026", 102)])
def test_unseen_rows_are_halved_by_person(unseen, first_index, table, tmp_path, load_inputs):
    rows = read_rows(table)
    for index, row in enumerate(rows):  # Rows 100 and 101 are one person's, in different years.
        del row["split"]
        row["year"] = 2025 if index <= 100 else 2026
    data = write_rows(tmp_path / "table.csv", rows)
    inputs = load_inputs(library="transformers", data=data, unseen=unseen)
    validation, test = inputs.training_indices, inputs.test_indices
    assert sorted([*validation.tolist(), *test.tolist()]) == list(range(first_index, ROW_COUNT))
    assert not torch.isin(validation // 2, test // 2).any()
    assert len(validation) == pytest.approx(len(test), abs=8)


# ---- The labels ----
@pytest.mark.parametrize(
    "names, labels, task, expected_indices",
    [
        (["nv", "mel"], None, "dx=mel", [0, 1]),
        (["MEL", "other"], None, "dx=mel", [1, 0]),
        (["mel"], None, "dx=mel", [0, 1]),
        (["mel"], None, "dx=nv", None),
        (["malignant", "not malignant"], None, "malignant", [1, 0]),
        (["nv", "bcc", "mel"], None, "dx", [1, 2, 0]),
        (3, "nv,bcc,mel", "dx", [1, 2, 0]),
        (1, "no,yes", "dx=mel", [0, 1]),
        (["a", "b"], "yes, no", "dx=mel", [1, 0]),
        (2, None, "malignant", None),
        (["a", "b"], None, "dx=mel", None),
        (["nv", "bcc", "akiec"], None, "dx", None),
        (["nv", "mel"], "yes,yes", "dx=mel", None),
        (["nv", "mel"], "nv,mel,bcc", "dx=mel", None),
    ],
)
def test_labels_are_matched_by_name(
    names, labels, task, expected_indices, table, tmp_path, load_inputs
):
    rows = [row | {"malignant": int(row["dx"] != "nv")} for row in read_rows(table)]
    options = dict(
        classifier=save_classifier("timm", tmp_path / "model", names),
        data=write_rows(tmp_path / "table.csv", rows),
        task=[f"--task={task}"],
        labels=labels,
    )
    if expected_indices:
        assert load_inputs(**options).logit_indices == expected_indices
    else:
        with pytest.raises(ValueError, match="as in --labels"):
            load_inputs(**options)


@pytest.mark.parametrize(
    "options, expected",
    [
        (dict(labels="nv,mel"), "worse than guessing"),
        (dict(library="transformers", task=["--task=dx=mel"]), "has 3 classes"),
        (dict(unseen="split=holdout"), "holdout"),
        (dict(unseen="dx"), "--unseen dx is not a binary condition"),
        (dict(epochs=3), "--epochs cannot be used with --classifier"),
        (dict(features="x.npy", images=None), "--features cannot be used with --classifier"),
        (dict(classifier=None, unseen="all"), "--unseen applies only with --classifier"),
        (dict(classifier="a/b/c"), "--classifier a/b/c does not exist"),
    ],
)
def test_invalid_flags_are_named(options, expected, build_flags, capsys):
    assert debias.main(build_flags(**options)) == 1
    assert expected in capsys.readouterr().err


def test_classifier_with_two_heads_is_an_error(build_flags, tmp_path, capsys):
    arguments = tiny_classifiers.TIMM_ARGUMENTS
    network = timm.create_model("deit_tiny_distilled_patch16_224", num_classes=2, **arguments)
    timm.models.save_for_hf(network, tmp_path, {"label_names": ["nv", "mel"]})
    assert debias.main(build_flags(classifier=tmp_path)) == 1
    assert "no single linear layer" in capsys.readouterr().err
