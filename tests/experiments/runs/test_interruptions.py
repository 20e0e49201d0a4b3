"""Signals, full disks and concurrent processes."""

import errno
import functools
import os
import signal
import time

import pytest
import support
import torch

import train
from experiments import cli
from experiments.runs import read_results

MAIN = "experiments.cli:main"


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def assert_same_run(root, expected):
    support.assert_same_run(root / expected.parent.name / expected.name, expected)


@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")
def test_repeatedly_killed_run_has_the_weights_of_an_uninterrupted_one(
    run, build_argv, start_command, tmp_path
):
    flags = build_argv(method="tadet", out=tmp_path / "killed", cache=tmp_path / "cache")

    def kill_at(target, call_number, signal_number=signal.SIGKILL):
        process = start_command(
            MAIN, flags, torch.get_num_threads(), (target, call_number, signal_number)
        )
        status, _, log = process()
        assert status == (-9 if signal_number == signal.SIGKILL else 130), log
        return log

    kill_at("data.decode_image", 400)
    assert "Caching" in kill_at("train.Batch", 6)  # An epoch has four steps.
    cache_files = [path for path in (tmp_path / "cache").rglob("*") if path.suffix != ".lock"]
    assert [path.suffix for path in cache_files] == [".u8"]
    assert "after epoch 1" in kill_at("train.Batch", 4 + 6)
    assert "after epoch 1" in kill_at("os.replace", 2)  # While it saves.
    interrupted = kill_at("train.Batch", 2, signal.SIGINT)
    assert "after epoch 1" in interrupted and "Traceback" not in interrupted
    assert cli.main(flags) == 0
    assert_same_run(tmp_path / "killed", run(method="tadet"))


@pytest.mark.parametrize("write_count", [1, 3], ids=["model", "predictions"])
def test_full_disk_leaves_the_last_checkpoint_intact(
    run, build_argv, tmp_path, capsys, write_count
):
    expected = run()
    allowed_writes = iter(range(write_count))

    def fsync(_):
        if next(allowed_writes, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        assert cli.main(build_argv(out=tmp_path / "full")) == 1
    assert "No space left" in capsys.readouterr().err
    assert not list(tmp_path.glob("full/*/*/results.json"))
    assert cli.main(build_argv(out=tmp_path / "full")) == 0
    assert "Continuing after" in capsys.readouterr().err
    assert_same_run(tmp_path / "full", expected)


@pytest.mark.skipif(os.name != "posix", reason="needs SIGSTOP")
@pytest.mark.parametrize(
    "stopped_function", ["data.decode_image", "train.Batch"], ids=["cache", "run"]
)
def test_second_process_waits_for_the_lock_and_repeats_no_work(
    build_argv, start_command, tmp_path, stopped_function
):
    flags = build_argv(method="tadet", cache=tmp_path / "cache")
    first = start_command(
        MAIN, flags, 1, (stopped_function, 2, signal.SIGSTOP)
    )  # It holds the lock.
    try:
        wait_until(lambda: first.halted)
        second = start_command(MAIN, flags)
        wait_until(lambda: "Waiting for another process" in second.log)
    finally:
        os.kill(first.process.pid, signal.SIGCONT)
    status, output, log = first()
    other_status, other_output, other_log = second()
    assert status == other_status == 0 and output == other_output != ""
    for message in ("Caching 600", "baseline 1/2", "tadet 2/2"):
        assert (log + other_log).count(message) == 1


@pytest.fixture
def interrupted(run, tmp_path):
    """A function that interrupts a method's run after one epoch, and returns its directory."""

    def interrupt(method, **flags):
        def write(path, content):
            original_write(path, content)
            if path.parent.name.startswith(method):
                raise KeyboardInterrupt

        original_write = train.write_atomically
        with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(train, "write_atomically", write)
            run(method=method, **flags, out=str(tmp_path / "stopped"))
        (directory,) = tmp_path.glob(f"stopped/*/{method}-*")
        return directory

    return interrupt


@pytest.mark.parametrize("method", ["groupdro", "jtt"])
def test_method_state_survives_an_interruption(toy_models, run, interrupted, tmp_path, method):
    interrupted(method, select="last")
    run(method=method, select="last", out=str(tmp_path / "stopped"))
    assert_same_run(tmp_path / "stopped", run(method=method, select="last"))


def test_compiled_runs_checkpoint_resumes_without_compilation(
    toy_models, run, interrupted, tmp_path, monkeypatch
):
    compile_eagerly = functools.partial(torch.compile, backend="eager", fullgraph=True)
    monkeypatch.setattr(torch, "compile", compile_eagerly)
    directory = interrupted("dann", compile="on")
    assert run(method="dann", compile="off", out=str(tmp_path / "stopped")) == directory
    first, second = read_results(directory)["history"]
    assert first.keys() == second.keys() >= {"adversary_balanced_accuracy"}


def test_resume_after_an_upgrade_finishes_the_directory_only_with_the_same_flags(
    toy_models, run, interrupted, build_argv, tmp_path, monkeypatch, capsys
):
    expected = run(method="mmd")
    directory = interrupted("mmd")
    monkeypatch.setattr("experiments.runs.identity.hash_modules", lambda *_: "other code")
    flags = dict(method="mmd", resume=directory, out=tmp_path / "stopped")
    for overrides, cause in [({"beta": 5}, "--beta 0.1"), ({"method": "end"}, "end-seed0")]:
        assert cli.main(build_argv(**flags | overrides)) == 1 and cause in capsys.readouterr().err
    assert cli.main(build_argv(**flags)) == 0
    output = capsys.readouterr()
    assert f"Saved in {directory}" in output.out and "after epoch 1" in output.err
    support.assert_same_run(directory, expected)
    assert cli.main(build_argv(**flags)) == 1 and "finished" in capsys.readouterr().err
