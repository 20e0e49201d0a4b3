"""Checks that docs/checkpoints.md refits a checkpoint of each library, and writes its files."""

from pathlib import Path


def verify(example):
    directories = list(Path("runs").glob("*/debias-*"))
    assert len(directories) == 2
    for directory in directories:
        names = {path.name for path in directory.iterdir()}
        assert names >= {"classifier", "report.html", "predictions.csv", "original.csv"}
    assert example.namespace["model"].config.id2label == {0: "nv", 1: "mel"}
