"""`predict` and `export` support the models of `debias`, which also output a risk."""

import csv
import io
import json

import numpy as np
import pytest
import torch

import data
import tadet
from experiments.commands import predict as predict_command
from experiments.debias.model import FeatureModel, PhotoModel
from experiments.export import export
from experiments.predict import inference, predict
from experiments.pretrained import precision

VIT_CONFIG = dict(image_size=16, patch=8, width=8, layers=1, heads=2, mlp=8)
CLASS_NAMES = ["ant", "bee", "cow"]


@pytest.fixture
def onnxruntime():
    pytest.importorskip("onnxscript", reason="needs the export extra")
    return pytest.importorskip("onnxruntime", reason="needs onnxruntime")


def save_random_model(model, directory):
    """Perturb the weights of `model`, save it in `directory`, and return it."""
    for weight in model.parameters():
        weight.data += 0.3 * torch.randn_like(weight)
    model.class_names = CLASS_NAMES[: model.classes]
    tadet.save(model, directory / "model.pt")
    return model.eval()


def run_predict(capsys, *arguments):
    """Return the row ids, and the stacked probabilities and risks (2, rows, classes)."""
    assert predict_command.main([*map(str, arguments), "--device=cpu"]) == 0
    header, *rows = csv.reader(io.StringIO(capsys.readouterr().out))
    names = CLASS_NAMES[: len(header) // 2 - 1]
    assert header[2:] == [f"{kind}_{name}" for kind in ("probability", "risk") for name in names]
    values = np.array([row[2:] for row in rows], float)
    return [row[0] for row in rows], np.stack(np.hsplit(values, 2))


@torch.no_grad()
def compute_expected_outputs(model, x):
    outputs = model(x)
    return np.stack([tadet.probabilities(outputs.score), model.compute_risk(outputs)])


def test_a_feature_model_reads_a_npy_file_or_named_columns(tmp_path, capsys):
    model = save_random_model(FeatureModel(2, 3, [2], ["age", "dose"]), tmp_path)
    x = torch.tensor([[0.5, -1.0], [2.0, 0.25]])
    np.save(tmp_path / "new.npy", x.numpy())
    (tmp_path / "new.csv").write_text("dose,file,age\n-1,a.jpg,0.5\n0.25,b.jpg,2\n")
    for file, expected_ids in (("new.npy", ["row 0", "row 1"]), ("new.csv", ["a.jpg", "b.jpg"])):
        row_ids, outputs = run_predict(capsys, tmp_path, tmp_path / file, "--fast")
        assert row_ids == expected_ids
        assert np.allclose(outputs, compute_expected_outputs(model, x), atol=1e-6)
    with pytest.raises(ValueError, match="NumPy array"):
        predict(model, [tmp_path / "new.npy"] * 2)


def test_fast_recomputes_the_risk_at_a_low_margin(faces, tmp_path, capsys, monkeypatch):
    pytest.importorskip("onnxruntime", reason="needs onnxruntime")
    model = save_random_model(PhotoModel(VIT_CONFIG, 2, [2], 16, grid=True), tmp_path)
    paths = sorted(faces.glob("*/*.jpg"))[:20]
    x = torch.stack([data.load_image(path, 16) for path in paths])
    expected = compute_expected_outputs(model, x)

    def compute_max_error(*flags):
        _, outputs = run_predict(capsys, tmp_path, *paths, *flags)
        return abs(outputs - expected).max()

    assert compute_max_error() < 5e-6
    monkeypatch.setattr(precision, "select_precision", lambda model, device: "int8")
    monkeypatch.setattr(inference, "PHOTO_MODEL_MIN_MARGIN", 0)
    assert 1e-5 < compute_max_error("--fast") < 0.1
    monkeypatch.setattr(inference, "PHOTO_MODEL_MIN_MARGIN", 4)  # Above 1 at every stage.
    assert compute_max_error("--fast") < 5e-6


def test_an_exported_feature_model_takes_features_and_outputs_the_risk(tmp_path, onnxruntime):
    model = save_random_model(FeatureModel(2, 3, [2, 3], ["age", "dose"]), tmp_path)
    export(tmp_path, tmp_path / "head.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "head.onnx")
    x = torch.randn(5, 2)
    outputs = session.run(["probabilities", "risk"], {"features": x.numpy()})
    assert np.allclose(outputs, compute_expected_outputs(model, x), atol=1e-5)
    assert json.loads(session.get_modelmeta().custom_metadata_map["columns"]) == ["age", "dose"]


@pytest.mark.parametrize(("center", "dtype"), [(50.0, "float"), (1.7e9, "double")])
def test_the_input_is_float64_only_if_a_feature_needs_it(tmp_path, onnxruntime, center, dtype):
    model = FeatureModel(2, 2, [2], centres=[center, 0.0], spreads=[10.0, 1.0])
    save_random_model(model, tmp_path)
    assert export(tmp_path, tmp_path / "model.onnx") < 1e-4
    (onnx_input,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").get_inputs()
    assert onnx_input.type == f"tensor({dtype})"
