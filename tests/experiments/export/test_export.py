"""An exported file reproduces `tadet predict` with only onnxruntime and Pillow."""

import json
import shutil
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from support import ROOT

import data
import metrics
import tadet
from experiments import stats
from experiments.commands import export as export_command
from experiments.export import api, export, int8_validation
from experiments.images import decode
from experiments.models import Masked, Mixture
from experiments.predict import predict
from experiments.pretrained import precision
from experiments.runs import read_scored

pytest.importorskip("onnxscript", reason="needs the export extra")
onnxruntime = pytest.importorskip("onnxruntime", reason="needs the export extra")
VIT_CONFIG = dict(image_size=16, patch=8, width=8, layers=1, heads=2, mlp=8)
CNN_CONFIG = dict(image_size=16, width=2, depths=[1])
MODEL_FACTORIES = {
    "vit": lambda: tadet.ViT(**VIT_CONFIG | {"layers": 2}, outputs=2, scoring="sum"),
    "masked cnn": lambda: Masked("cnn", **CNN_CONFIG, classes=3, outputs=6, scoring="cells"),
    "pretrained": lambda: tadet.ViT(**VIT_CONFIG, probe=True, shared_kv=False, classes=4),
}


def save_random_model(model, directory):
    """Perturb every weight and batch statistic of `model`, save it, and return its path."""
    torch.manual_seed(0)
    for weight in model.parameters():
        weight.data += 0.2 * torch.randn_like(weight)
    model(torch.randn(8, 3, 16, 16))
    model.task = "kind"
    model.pixel_range = (-1000.0, 3000.0)
    model.class_names = ["=1+1", "<script>", "naïve", "d"][: model.classes]
    tadet.save(model, directory / "model.pt")
    return directory / "model.pt"


def preprocess_as_documented(path, side):
    image = Image.open(path)
    image.draft("RGB", (2 * side, 2 * side))
    return ImageOps.fit(image, (side, side), Image.Resampling.BILINEAR)


@pytest.mark.parametrize("model_name", MODEL_FACTORIES)
def test_the_onnx_file_reproduces_the_probabilities_of_predict(model_name, faces, tmp_path):
    model_path = save_random_model(MODEL_FACTORIES[model_name](), tmp_path)
    assert export_command.main([str(tmp_path)]) == 0
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.onnx", "model.pt"]
    content = (tmp_path / "model.onnx").read_bytes()
    assert str(ROOT).encode() not in content

    session = onnxruntime.InferenceSession(content)
    metadata = session.get_modelmeta().custom_metadata_map
    paths = sorted((faces / "img_align_celeba").iterdir())[:7]
    side = int(metadata["image_size"])
    pixels = np.stack([preprocess_as_documented(path, side) for path in paths])
    answers = predict(model_path, paths)
    expected = np.array([list(answer.probabilities.values()) for answer in answers])
    assert metadata["task"] == "kind"
    assert json.loads(metadata["pixel_range"]) == [-1000, 3000]
    assert json.loads(metadata["class_names"]) == list(answers[0].probabilities)
    assert np.ptp(expected, axis=0).max() > 1e-4
    for batch_size in (1, 7):
        (actual,) = session.run(["probabilities"], {"pixels": pixels[:batch_size]})
        assert actual.shape == expected[:batch_size].shape
        assert np.allclose(actual, expected[:batch_size], rtol=0, atol=1e-5)


def test_a_file_that_differs_from_torch_is_not_written(tmp_path, monkeypatch, capsys):
    model_path = save_random_model(tadet.CNN(**CNN_CONFIG), tmp_path)
    serialize = api.serialize_float32_model

    def serialize_then_perturb(wrapper):
        content = serialize(wrapper)
        assert api.compute_max_error(content, wrapper) < 1e-5
        wrapper.model.head[-1].bias.data += 0.01
        return content

    monkeypatch.setattr(api, "serialize_float32_model", serialize_then_perturb)
    assert export_command.main([str(model_path)]) == 1
    assert "tolerance" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [model_path]


def test_a_randomized_model_is_rejected(tmp_path, capsys):
    model_path = save_random_model(Mixture("cnn", members=2, **CNN_CONFIG), tmp_path)
    assert export_command.main([str(model_path)]) == 1
    assert "randomized" in capsys.readouterr().err


def test_a_model_above_the_size_limit_is_rejected(tmp_path, monkeypatch):
    tadet.save(tadet.CNN(**CNN_CONFIG), tmp_path / "model.pt")
    monkeypatch.setattr(api, "MAX_WEIGHT_BYTES", 100)
    with pytest.raises(ValueError, match="2 GB"):
        export(tmp_path, tmp_path / "model.onnx")


def test_the_input_model_is_never_overwritten(tmp_path, capsys):
    model_path = save_random_model(tadet.CNN(**CNN_CONFIG), tmp_path)
    assert export_command.main([str(model_path), "--to", str(model_path)]) == 1
    assert ".onnx" in capsys.readouterr().err
    misnamed_path = model_path.rename(tmp_path / "model.onnx")
    assert export_command.main([str(misnamed_path)]) == 1
    assert "would overwrite an input" in capsys.readouterr().err
    tadet.load(misnamed_path)


def test_a_missing_extra_is_reported_with_its_install_command(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    assert export_command.main(["model.pt"]) == 1
    assert 'pip install ".[export]"' in capsys.readouterr().err


# ---- int8 ----
def assert_session_matches_int8_inference(session, model, image_paths):
    pixels = np.stack([decode(path, 37) for path in image_paths])
    (batched,) = session.run(None, {"pixels": pixels})
    unbatched = [session.run(None, {"pixels": image[None]})[0][0] for image in pixels]
    assert np.array_equal(batched, unbatched)
    x = data.crop_batch(torch.from_numpy(pixels), 32)
    outputs = precision.make_inference_function("int8", model)(x)
    assert np.allclose(batched, tadet.probabilities(outputs.score), atol=5e-3)


def test_int8_is_validated_on_the_runs_held_out_images(run, faces, tmp_path, capsys, monkeypatch):
    data_directory = shutil.copytree(faces, tmp_path / "data")
    run_directory = run(data=str(data_directory), epochs=8, batch_size=32)
    monkeypatch.setattr(stats, "MIN_CELL_PEOPLE", 10)
    capsys.readouterr()
    assert export_command.main([str(run_directory), "--int8"]) == 0
    assert capsys.readouterr().out.count("Smiling: ") == 4
    content = (run_directory / "model-int8.onnx").read_bytes()
    assert len(content) < 0.6 * (run_directory / "model.pt").stat().st_size
    assert str(ROOT).encode() not in content

    files = read_scored(run_directory, "validation").files + read_scored(run_directory).files
    image_paths = [faces / "img_align_celeba" / file for file in files]
    session = onnxruntime.InferenceSession(content)
    assert_session_matches_int8_inference(session, tadet.load(run_directory), image_paths[:7])

    def get_export_error(*flags):
        path = tmp_path / "rejected.onnx"
        assert export_command.main([str(run_directory), "--int8", f"--to={path}", *flags]) == 1
        assert not path.exists()
        return capsys.readouterr().err

    def run_on_black_images(output_names, inputs):
        return session.run(output_names, {"pixels": 0 * inputs["pixels"]})

    monkeypatch.setattr(api, "serialize_int8_model", lambda wrapper: content)
    moved_directory = data_directory.rename(tmp_path / "moved")
    assert "--data" in get_export_error()

    with monkeypatch.context() as patch:
        faulty_session = SimpleNamespace(run=run_on_black_images)
        patch.setattr(int8_validation, "create_session", lambda *arguments: faulty_session)
        assert "significantly changes Smiling: " in get_export_error(f"--data={moved_directory}")

    for file, other_path in zip(files, reversed(image_paths), strict=True):
        shutil.copy(other_path, moved_directory / "img_align_celeba" / file)
    assert "do not reproduce" in get_export_error(f"--data={moved_directory}")


@pytest.mark.parametrize(
    ("model_class", "config", "expected_text"),
    [(tadet.CNN, CNN_CONFIG, "transformer blocks"), (tadet.ViT, VIT_CONFIG, "run directory")],
)
def test_int8_requires_a_transformer_and_its_run(
    model_class, config, expected_text, tmp_path, capsys
):
    model_path = save_random_model(model_class(**config), tmp_path)
    assert export_command.main([str(model_path), "--int8"]) == 1
    assert expected_text in capsys.readouterr().err


@pytest.mark.parametrize(
    ("cell_size", "new_error_count", "corrected_count", "images_per_person", "significant_cells"),
    [
        (100, 0, 0, 1, []),
        (100, 3, 0, 1, []),
        (100, 12, 12, 1, []),
        (100, 20, 0, 1, [(1, 1), None]),  # None is EO.
        (100, 20, 0, 10, []),  # The 20 images are of two people.
        (20_000, 100, 0, 1, []),  # The interval excludes 0, but the change is half a point.
    ],
)
def test_a_significant_change_excludes_zero_and_exceeds_one_point(
    cell_size, new_error_count, corrected_count, images_per_person, significant_cells
):
    cell = np.repeat(np.arange(4), cell_size)
    y, a = cell // 2, cell % 2
    quantile = np.tile(np.arange(cell_size), 4) / cell_size
    was_correct = quantile < np.where(cell == 3, 0.7, 0.9)
    is_correct = was_correct.copy()
    is_correct[3 * cell_size : 3 * cell_size + new_error_count] = False
    is_correct[4 * cell_size - corrected_count :] = True
    person = np.arange(4 * cell_size) // images_per_person
    before = metrics.Predictions(y, a, np.where(was_correct, y, 1 - y), person=person)
    after = before._replace(prediction=np.where(is_correct, y, 1 - y))
    names = metrics.Names("y", "a", "01", "01")
    changes = int8_validation.compute_metric_changes(before, after, names)
    recall_change = (corrected_count - new_error_count) / cell_size
    expected = [0, 0, 0, recall_change, -recall_change / 2]
    assert [metric.change.value for metric in changes] == pytest.approx(expected)
    assert [metric.cell for metric in changes if metric.is_significant] == significant_cells
