"""Checks that the jobs of docs/cluster.md train every run that the comparison needs."""

from pathlib import Path


def verify(example):
    jobs = Path("jobs.txt").read_text().splitlines()
    assert "--method=baseline" in jobs[0]
    assert len(example.commands) == len(jobs) + 2
    assert len(list(Path("runs").glob("*/*/results.json"))) == len(jobs)
