"""How `console.run_command` turns errors into messages and exit statuses."""

import os
import subprocess
import sys

import pytest
import torch
from support import ROOT

from experiments import console


def raise_runtime_error(message):
    raise RuntimeError(message)


def test_user_error_is_printed_unless_debugging_is_enabled(monkeypatch, capsys):
    monkeypatch.delenv("TADET_DEBUG", raising=False)
    assert console.run_command(lambda: int("x")) == 1
    assert capsys.readouterr().err.startswith("error: ")
    assert console.run_command(lambda: None) == 0
    assert console.run_command(lambda: 3) == 3
    monkeypatch.setenv("TADET_DEBUG", "1")
    with pytest.raises(ValueError):
        console.run_command(lambda: int("x"))


@pytest.mark.skipif(os.name != "posix", reason="needs a POSIX pipe")
def test_closed_output_pipe_exits_with_141_and_no_error(tmp_path):
    (tmp_path / "p.csv").write_text("y,a,prediction\n0,0,0\n0,1,1\n1,0,1\n1,1,1\n")
    read_end, write_end = os.pipe()
    os.close(read_end)
    command = [sys.executable, "-m", "experiments", "audit", tmp_path / "p.csv"]
    result = subprocess.run(
        command, cwd=ROOT, stdout=write_end, stderr=subprocess.PIPE, check=False
    )
    os.close(write_end)
    assert result.returncode == 141
    assert b"error" not in result.stderr.lower()


def test_out_of_memory_is_one_line_and_other_runtime_errors_propagate(capsys):
    assert console.run_command(lambda: torch.empty(2**60, dtype=torch.uint8)) == 1
    assert console.run_command(lambda: raise_runtime_error("MPS out of memory"), "Do less.") == 1
    first_line, second_line = capsys.readouterr().err.splitlines()
    assert "out of memory" in first_line and second_line == f"{first_line} Do less."
    with pytest.raises(RuntimeError):
        console.run_command(lambda: raise_runtime_error("Something else"))
