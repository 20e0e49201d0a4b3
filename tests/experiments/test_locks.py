"""The file lock that guards caches and run directories."""

import errno
import logging
import threading

import pytest

from experiments.filesystem import acquire_lock


def test_file_system_without_locks_raises(tmp_path, monkeypatch):
    fcntl = pytest.importorskip("fcntl")

    def raise_unsupported(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", raise_unsupported)
    with pytest.raises(OSError, match="--cache"), acquire_lock(tmp_path / "lock"):
        pass


def test_second_holder_waits_for_the_first(tmp_path, caplog):
    is_waiting = threading.Event()
    order = []

    def acquire_second():
        with acquire_lock(tmp_path / "lock"):
            order.append("second")

    caplog.handler.addFilter(lambda record: is_waiting.set() or True)
    thread = threading.Thread(target=acquire_second)
    with caplog.at_level(logging.WARNING), acquire_lock(tmp_path / "lock"):
        thread.start()
        assert is_waiting.wait(60)
        order.append("first")
    thread.join()
    caplog.handler.filters.clear()
    assert order == ["first", "second"]
