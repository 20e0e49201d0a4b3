"""Checks that the files which docs/compare.md names are written."""

from pathlib import Path


def verify(example):
    names = {path.name for path in Path("runs/comparison").iterdir()}
    assert names >= {"table.md", "table.tex", "table.csv", "sweep.csv", "Wavy_Hair-Male.png"}
    assert Path("thresholds-balanced-accuracy.csv").exists()
