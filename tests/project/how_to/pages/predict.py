"""A run for docs/predict.md, and a check that its ONNX recipe agrees with `tadet predict`."""

import polars as pl
import pytest

from experiments import predict


def prepare(example):
    for package in ("onnx", "onnxscript", "onnxruntime"):
        pytest.importorskip(package)
    # The validation of --int8 needs 30 test subjects in every subgroup.
    flags = ["--data=metadata.csv", "--task=dx=mel", "--protected=sex", "--person=none"]
    example.run_command(["tadet", "train", *flags])


def verify(example):
    run_directory = example.get_latest_run()
    (answer,) = predict.predict(run_directory, "image.jpg")
    expected = list(answer.probabilities.values())
    assert example.namespace["probabilities"][0] == pytest.approx(expected, abs=1e-4)
    assert (run_directory / "model-int8.onnx").exists()
    columns = ["file", "prediction", "probability_no", "probability_yes", "trained_on"]
    assert pl.read_csv("predicted.csv").columns == columns
