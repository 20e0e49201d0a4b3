"""The toolkit runs without onnxruntime, and disables its telemetry before any import of it."""

import os
import subprocess
import sys

import pytest
from support import ROOT

from experiments import cli, extras
from experiments.pretrained import precision
from experiments.runs import read_results

BACKBONE = ROOT / "tests/released/0.2.0/backbone"
TORCH_PRECISIONS = ("float32", "bfloat16")


@pytest.fixture
def int8_hardware(monkeypatch):
    """Make int8 the fastest precision for the small test backbone, on any processor."""
    monkeypatch.setattr(precision, "MIN_INT8_WIDTH", 1)
    monkeypatch.setattr(precision, "has_int8_instructions", lambda device: True)
    monkeypatch.setattr(precision, "has_amx", lambda: False)


@pytest.fixture
def run_command(faces, tmp_path, int8_hardware):
    """Return a function that runs a command on the test backbone and returns its run directory."""
    pytest.importorskip("safetensors", reason="needs the pretrained extra")

    def run(*command, output_name="runs"):
        output_directory = tmp_path / output_name
        flags = [f"--data={faces}", "--task=Smiling", "--protected=High_Cheekbones"]
        flags += [f"--model={BACKBONE}", "--image-size=16", "--epochs=1", "--device=cpu"]
        flags += [f"--cache={tmp_path / 'cache'}", f"--out={output_directory}"]
        assert cli.main([*command, *flags]) == 0
        (model_path,) = output_directory.glob("*/*/model.pt")
        return model_path.parent

    return run


def hide_onnxruntime(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)


@pytest.mark.parametrize("command", ["--pretrained", "debias"])
def test_training_and_prediction_fall_back_to_torch(
    run_command, faces, monkeypatch, capsys, command
):
    hide_onnxruntime(monkeypatch)
    run_directory = run_command(command)
    assert read_results(run_directory)["frozen_precision"] in TORCH_PRECISIONS
    capsys.readouterr()

    def predict_classes(*flags):
        image_paths = sorted(map(str, faces.glob("*/*.jpg")))[:20]
        assert cli.main(["predict", str(run_directory), *image_paths, "--device=cpu", *flags]) == 0
        rows = capsys.readouterr().out.splitlines()[1:]
        return [row.split(",")[1] for row in rows]

    expected = predict_classes()
    assert len(expected) == 20
    assert predict_classes("--fast") == expected


@pytest.mark.parametrize("command", ["--pretrained", "debias"])
def test_an_int8_cache_is_not_reused_without_onnxruntime(
    run_command, tmp_path, monkeypatch, command
):
    pytest.importorskip("onnxruntime", reason="needs onnxruntime")
    int8_run = run_command(command, output_name="int8")
    hide_onnxruntime(monkeypatch)
    warm_cache_run = run_command(command, output_name="warm")
    (tmp_path / "cache").rename(tmp_path / "previous_cache")
    cold_cache_run = run_command(command, output_name="cold")

    assert read_results(int8_run)["frozen_precision"] == "int8"
    assert read_results(warm_cache_run)["frozen_precision"] in TORCH_PRECISIONS
    expected = (cold_cache_run / "predictions.csv").read_text()
    assert (warm_cache_run / "predictions.csv").read_text() == expected
    assert (int8_run / "predictions.csv").read_text() != expected


def test_slices_falls_back_to_torch(run_command, faces, tmp_path, monkeypatch):
    pytest.importorskip("sklearn", reason="needs the sklearn extra")
    hide_onnxruntime(monkeypatch)
    predictions_path = run_command("--pretrained") / "predictions.csv"
    cache_directory = tmp_path / "slices_cache"
    flags = [f"--data={faces}", "--task=Smiling", f"--cache={cache_directory}"]
    flags += [f"--model={BACKBONE}", "--image-size=16", "--device=cpu"]
    monkeypatch.chdir(tmp_path)
    assert cli.main(["slices", str(predictions_path), *flags]) == 0
    (shard_path,) = cache_directory.glob("activations-*.f16")
    assert shard_path.name.split("-")[2] in TORCH_PRECISIONS


def test_export_names_the_missing_runtime_and_advises_no_pip_command(monkeypatch, capsys):
    pytest.importorskip("onnxscript", reason="needs the export extra")
    hide_onnxruntime(monkeypatch)
    assert cli.main(["export", "model.pt"]) == 1
    message = capsys.readouterr().err
    assert "onnxruntime, which is not installed" in message
    assert "Python 3.15" in message
    assert "pip" not in message


def test_a_broken_runtime_is_not_reported_as_missing(tmp_path, monkeypatch):
    (tmp_path / "onnxruntime.py").write_text("raise ImportError('missing shared library')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "onnxruntime", raising=False)
    assert not extras.is_importable("onnxruntime")
    with pytest.raises(ValueError, match="onnxruntime, which cannot be imported"):
        extras.require("onnxruntime", "export")


REQUIRE = "from experiments import extras; extras.require('onnxruntime', 'export')"
# The last statement stands for an indirect import, such as one by torch.onnx or transformers.
TOOLKIT_IMPORT = "import experiments; import onnxruntime"
SCRIPT_IMPORT = "import benchmark; import onnxruntime"


@pytest.mark.parametrize(
    ("program", "user_value", "expected"),
    [
        (REQUIRE, None, "1"),
        (REQUIRE, "0", "0"),
        (TOOLKIT_IMPORT, None, "1"),
        (SCRIPT_IMPORT, None, "1"),
    ],
    ids=["require", "user_value", "toolkit_import", "script_import"],
)
def test_telemetry_is_disabled_before_the_first_import(tmp_path, program, user_value, expected):
    stub_source = "import os; print(os.environ.get('ORT_DISABLE_TELEMETRY'))"
    (tmp_path / "onnxruntime.py").write_text(stub_source)
    search_path = os.pathsep.join(map(str, [tmp_path, ROOT, ROOT / "scripts"]))
    environment = os.environ | {"PYTHONPATH": search_path}
    environment.pop("ORT_DISABLE_TELEMETRY", None)
    if user_value is not None:
        environment["ORT_DISABLE_TELEMETRY"] = user_value
    command = [sys.executable, "-c", program]
    output = subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)
    assert output.strip() == expected
