"""`tadet predict` on transformers and timm checkpoints gives their libraries' own outputs."""

import csv
import io
import json
import math
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image
from tiny_classifiers import LIBRARIES, compute_library_logits, save_classifier

from experiments.commands import audit, predict
from experiments.pretrained import classifiers

pytest.importorskip("timm")
transformers = pytest.importorskip("transformers")
safetensors = pytest.importorskip("safetensors.torch")

each_library = pytest.mark.parametrize("library", LIBRARIES)


@pytest.fixture
def image_paths(faces):
    return sorted((faces / "img_align_celeba").iterdir())[:20]


@pytest.fixture
def run_predict(capsys):
    """A function that returns the command's exit status, CSV rows and standard error."""

    def run_command(*arguments):
        capsys.readouterr()
        status = predict.main([*map(str, arguments), "--device=cpu"])
        stdout, stderr = capsys.readouterr()
        return status, list(csv.DictReader(io.StringIO(stdout, newline=""))), stderr

    return run_command


@pytest.fixture
def get_error(run_predict, image_paths):
    """A function that returns the message with which the command rejects a model."""

    def run_failing_command(model, *flags):
        status, rows, stderr = run_predict(model, image_paths[0], *flags)
        assert (status, rows) == (1, [])
        assert stderr.splitlines()[-1].startswith("error: ")
        assert str(model).removeprefix("hf-hub:") in stderr
        return stderr

    return run_failing_command


def read_probabilities(rows, labels):
    return torch.tensor([[float(row[f"probability_{name}"]) for name in labels] for row in rows])


def edit_config(directory, **entries):
    path = directory / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | entries))


def edit_weights(directory, edit):
    path = directory / "model.safetensors"
    tensors = {key: tensor.clone() for key, tensor in safetensors.load_file(path).items()}
    path.unlink()
    safetensors.save_file(edit(tensors), path, metadata={"format": "pt"})


@each_library
@pytest.mark.parametrize(
    "labels, expected_names",
    [
        (["nv", "mel", "bcc"], ["nv", "mel", "bcc"]),
        (["crane", "hen", "Crane"], ["crane (0)", "hen", "Crane (2)"]),
        (2, ["0", "1"]),
        (["mel"], ["not mel", "mel"]),
        (1, ["0", "1"]),
    ],
)
def test_output_equals_that_of_the_library(
    library, labels, expected_names, tmp_path, image_paths, run_predict
):
    save_classifier(library, tmp_path, labels)
    logits = compute_library_logits(library, tmp_path, image_paths)
    if logits.shape[1] == 1:
        logits = torch.cat([torch.zeros_like(logits), logits], dim=1)
    status, rows, stderr = run_predict(tmp_path, *image_paths)
    assert (status, stderr) == (0, "")
    assert [row["file"] for row in rows] == list(map(str, image_paths))
    assert [row["prediction"] for row in rows] == [expected_names[k] for k in logits.argmax(dim=1)]
    actual = read_probabilities(rows, expected_names)
    torch.testing.assert_close(actual, logits.softmax(dim=1), rtol=0, atol=1e-6)


@each_library
def test_multi_label_output_has_independent_probabilities_and_no_prediction(
    library, tmp_path, image_paths, run_predict
):
    labels = ["edema", "effusion"]
    save_classifier(library, tmp_path, labels, problem_type="multi_label_classification")
    _, rows, stderr = run_predict(tmp_path, *image_paths)
    expected = compute_library_logits(library, tmp_path, image_paths).sigmoid()
    torch.testing.assert_close(read_probabilities(rows, labels), expected)
    assert "prediction" not in rows[0]
    assert "multi-label" in stderr


def test_timm_imagenet_head_gets_imagenets_names(tmp_path, image_paths, run_predict):
    _, (row,), _ = run_predict(save_classifier("timm", tmp_path, 1000), image_paths[0])
    assert len(row) == 1002
    assert list(row)[2] == "probability_tench, Tinca tinca"


def test_half_precision_checkpoint_runs_in_float32(tmp_path, image_paths, run_predict):
    save_classifier("transformers", tmp_path, 2)
    edit_weights(tmp_path, lambda tensors: {key: x.bfloat16() for key, x in tensors.items()})
    expected = compute_library_logits("transformers", tmp_path, image_paths).softmax(dim=1)
    edit_config(tmp_path, dtype="bfloat16")
    _, rows, _ = run_predict(tmp_path, *image_paths)
    torch.testing.assert_close(read_probabilities(rows, "01"), expected)


@pytest.mark.parametrize("labels", [["nv", "mel"], ["mel", "nv"], ["mel"]])
def test_csv_is_audited_by_label_name(labels, tmp_path, image_paths, capsys):
    model = save_classifier("timm", tmp_path / "model", labels)
    logit_of_mel = 9 * torch.tensor([float(name == "mel") for name in labels])
    edit_weights(model, lambda tensors: tensors | {"head.bias": logit_of_mel})
    assert predict.main([str(model), *map(str, image_paths)]) == 0
    (tmp_path / "predictions.csv").write_text(capsys.readouterr().out)
    lines = [
        f"{p.name},{'nv' if i % 5 else 'mel'},{'fm'[i % 2]}" for i, p in enumerate(image_paths)
    ]
    (tmp_path / "labels.csv").write_text("\n".join(["file,dx,sex", *lines]))

    flags = [f"--data={tmp_path / 'labels.csv'}", "--task=dx=mel", "--protected=sex"]
    flags.append(f"--json={tmp_path / 'audit.json'}")
    assert audit.main([str(tmp_path / "predictions.csv"), *flags]) == 0
    assert '"accuracy": 0.2,' in (tmp_path / "audit.json").read_text()


def test_images_are_upright_and_unreadable_ones_are_skipped(tmp_path, image_paths, run_predict):
    model = save_classifier("timm", tmp_path / "model", 2)
    (tmp_path / "images").mkdir()
    image = Image.open(image_paths[0])
    image.save(tmp_path / "images/a.png")
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 3
    image.rotate(180).save(tmp_path / "images/b.png", exif=exif)
    Image.fromarray(np.full((40, 40), 3000, np.uint16)).save(tmp_path / "images/c.png")
    (tmp_path / "images/d.png").write_text("not an image")

    status, rows, stderr = run_predict(model, tmp_path / "images")
    assert status == predict.UNREADABLE_INPUT_STATUS
    upright, rotated = read_probabilities(rows, "01")
    torch.testing.assert_close(upright, rotated)
    assert "c.png cannot be read: it has over 8 bits" in stderr
    assert "d.png cannot be read" in stderr


def test_images_that_keep_different_sizes_are_predicted(tmp_path, image_paths, run_predict):
    model = save_classifier("transformers", tmp_path / "model", 2)
    transformers.ConvNextImageProcessor(do_resize=False).save_pretrained(model)
    Image.open(image_paths[0]).resize((40, 50)).save(tmp_path / "small.png")
    paths = [image_paths[0], tmp_path / "small.png", image_paths[1]]
    expected = torch.cat([compute_library_logits("transformers", model, [p]) for p in paths])
    _, rows, _ = run_predict(model, *paths)
    torch.testing.assert_close(read_probabilities(rows, "01"), expected.softmax(dim=1))


def test_grayscale_network_gets_one_channel(tmp_path, image_paths, run_predict):
    save_classifier("transformers", tmp_path, 2, num_channels=1)
    processor = transformers.ViTImageProcessor(size=32, image_mean=0.5, image_std=0.5)
    processor.save_pretrained(tmp_path)
    network = transformers.AutoModelForImageClassification.from_pretrained(tmp_path)
    inputs = processor(Image.open(image_paths[0]).convert("L"), return_tensors="pt")
    _, rows, _ = run_predict(tmp_path, image_paths[0])
    expected = network(**inputs).logits.softmax(dim=1)
    torch.testing.assert_close(read_probabilities(rows, "01"), expected)


def test_network_that_needs_contiguous_activations_is_run(tmp_path, image_paths):
    classifier = classifiers.load_classifier(str(save_classifier("transformers", tmp_path, 2)), "")
    embedder = classifier.network.resnet.embedder
    embedder.register_forward_hook(lambda _, inputs, output: output.view(-1).view_as(output))
    classifier.move_to(torch.device("cpu"))
    actual = classifier.compute_logits(classifier.preprocess(Image.open(image_paths[0])))
    expected = compute_library_logits("transformers", tmp_path, image_paths[:1])
    torch.testing.assert_close(actual, expected)


# ---- Checkpoints that are rejected ----
@each_library
def test_nan_output_is_an_error(library, tmp_path, get_error):
    save_classifier(library, tmp_path, 2)
    bias = "head.bias" if library == "timm" else "classifier.1.bias"
    edit_weights(tmp_path, lambda tensors: tensors | {bias: torch.tensor([0, math.nan])})
    assert "NaN" in get_error(tmp_path)


@each_library
def test_missing_head_is_not_initialized_at_random(library, tmp_path, get_error):
    save_classifier(library, tmp_path, 2)
    prefix = "head." if library == "timm" else "classifier."
    edit_weights(tmp_path, lambda old: {k: x for k, x in old.items() if not k.startswith(prefix)})
    assert prefix in get_error(tmp_path)


def test_backbones_are_not_classifiers(tmp_path, get_error):
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1])
    transformers.ResNetModel(config).save_pretrained(tmp_path / "transformers")
    save_classifier("timm", tmp_path / "timm", 0)
    for library in LIBRARIES:
        assert "is not an image classifier" in get_error(tmp_path / library)


@pytest.mark.parametrize(
    "entries, expected",
    [
        (dict(problem_type="regression"), "regression"),
        (dict(auto_map={"AutoModelForImageClassification": "mine.Network"}), "auto_map"),
        (dict(model_type="mine"), "transformers cannot load"),
        (dict(id2label={0: "a", 1: "b", 2: "c"}), "would be random"),
    ],
)
def test_unusable_configuration_is_an_error(entries, expected, tmp_path, get_error):
    edit_config(save_classifier("transformers", tmp_path, 2), **entries)
    assert expected in get_error(tmp_path)


def test_subclass_with_further_layers_is_an_error(tmp_path, get_error):
    save_classifier("transformers", tmp_path, 2)
    edit_config(tmp_path, architectures=["GatedResNetForImageClassification"])
    edit_weights(tmp_path, lambda tensors: tensors | {"gate.weight": torch.ones(24)})
    assert "gate.weight" in get_error(tmp_path)


def test_missing_image_processor_is_an_error(tmp_path, get_error):
    (save_classifier("transformers", tmp_path, 2) / "preprocessor_config.json").unlink()
    assert "processor.save_pretrained" in get_error(tmp_path)


@each_library
def test_pickled_weights_load_only_if_they_are_tensors(
    library, tmp_path, image_paths, run_predict, get_error
):
    save_classifier(library, tmp_path, 2)
    expected = run_predict(tmp_path, *image_paths)
    tensors = safetensors.load((tmp_path / "model.safetensors").read_bytes())
    (tmp_path / "model.safetensors").unlink()
    torch.save(tensors, tmp_path / "pytorch_model.bin")
    assert run_predict(tmp_path, *image_paths) == expected
    torch.save(tensors | {"output_directory": Path("runs")}, tmp_path / "pytorch_model.bin")
    assert "objects other than tensors" in get_error(tmp_path)


def test_fast_is_rejected(tmp_path, get_error):
    assert "--fast" in get_error(save_classifier("timm", tmp_path, 2), "--fast")


# ---- Paths and Hub names ----
@pytest.mark.parametrize(
    "model", ["runs/typo", "runs/task/typo", "typo", "typo.pt", "typo/model.pt", "./a/b", "runs"]
)
def test_mistyped_path_is_not_looked_up_on_the_hub(model, tmp_path, monkeypatch, get_error):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delattr(classifiers, "download_snapshot")
    Path("runs").mkdir()
    assert ("contains neither" if model == "runs" else "does not exist") in get_error(model)


@pytest.mark.parametrize("name", ["owner/model@v1", "hf-hub:owner/model@v1"])
def test_hub_name_is_downloaded(name, tmp_path, image_paths, monkeypatch, run_predict):
    repository = save_classifier("transformers", tmp_path / "repository", 2)
    (tmp_path / "snapshot").mkdir()

    def copy_files(repo_id, revision, allow_patterns):
        assert (repo_id, revision) == ("owner/model", "v1")
        for pattern in allow_patterns:
            for path in repository.glob(pattern):
                shutil.copy(path, tmp_path / "snapshot")
        return tmp_path / "snapshot"

    monkeypatch.setattr("huggingface_hub.snapshot_download", copy_files)
    assert run_predict(name, *image_paths) == run_predict(repository, *image_paths)


@pytest.mark.skipif(not os.environ.get("TADET_DOWNLOAD"), reason="downloads: set TADET_DOWNLOAD=1")
def test_published_checkpoints(image_paths, run_predict, get_error):
    for name in ("timm/resnet18.a1_in1k", "microsoft/resnet-50"):
        _, (row,), _ = run_predict(name, image_paths[0])
        expected = transformers.pipeline("image-classification", name)(str(image_paths[0]))[0]
        assert row["prediction"] == expected["label"]
        assert float(row[f"probability_{row['prediction']}"]) == pytest.approx(
            expected["score"], abs=1e-4
        )
    assert "Dinov2Model" in get_error("facebook/dinov2-small")
