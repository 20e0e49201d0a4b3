"""Checks that the methods of docs/add-a-method.md train with their own loss terms."""

from pathlib import Path

from experiments.runs import read_results


def verify(example):
    for class_name, term, run_count in [("Mine", "keys", 2), ("FeatureAdversary", "adversary", 1)]:
        directories = list(Path("runs").glob(f"*/{class_name}-*"))
        assert len(directories) == run_count
        for directory in directories:
            assert read_results(directory)["history"][0]["loss"][term] > 0
