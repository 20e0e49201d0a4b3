"""Fixtures for the whole test suite."""

import gc
import os
import tempfile
from pathlib import Path

import pytest
import torch
from started import CommandProcess
from support import write_celeba_annotations, write_images

import data
import train

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # Some tests import onnxruntime directly.
if "PYTEST_XDIST_WORKER" in os.environ:  # The workers already use every core.
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
if "TADET_PRECISION" in os.environ:  # float32 or bfloat16. Every test must pass with both.
    train.select_dtype = lambda device: getattr(torch, os.environ["TADET_PRECISION"])


def pytest_runtest_teardown():
    gc.freeze()  # Otherwise every collection traverses all of torch's objects again.


@pytest.fixture(autouse=True)
def seed_torch():
    """Seed the global generator, so that no test depends on the order of the tests."""
    torch.manual_seed(0)


@pytest.fixture(scope="session", autouse=True)
def isolate_environment(tmp_path_factory):
    """Isolate the tests from the user's cache and data set."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TADET_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.delenv("CELEBA_DIR", raising=False)
        patch.setattr(os, "fsync", lambda descriptor: None)  # It is slow, and no test needs it.
        yield


@pytest.fixture(scope="session")
def shared():
    """The directory of real data, from $TADET_SHARED."""
    if not os.environ.get("TADET_SHARED"):
        pytest.skip("needs real data: TADET_SHARED is not set")
    return Path(os.environ["TADET_SHARED"]).resolve()


@pytest.fixture(scope="session")
def faces(tmp_path_factory):
    """A directory of 600 synthetic faces."""
    return data.draw_faces(tmp_path_factory.mktemp("faces"), count=600)


@pytest.fixture
def celeba_directory(tmp_path):
    """A directory of twelve images in CelebA's layout."""
    write_images(tmp_path / "set/img_align_celeba")
    return write_celeba_annotations(tmp_path / "set")


@pytest.fixture
def run_settings(faces, tmp_path):
    """The options of a training run that takes about a second."""
    columns = dict(task="Smiling", protected="High_Cheekbones", data=str(faces))
    schedule = dict(preset="tiny", epochs=2, finetune_epochs=2, batch_size=64, device="cpu")
    return dict(**columns, **schedule, out=str(tmp_path / "runs"))


@pytest.fixture
def build_argv(run_settings):
    """A function that formats `settings` and its overrides as flags. None removes a flag."""

    def format_flags(**overrides):
        options = run_settings | overrides
        return [
            f"--{name.replace('_', '-')}={value}"
            for name, value in options.items()
            if value is not None
        ]

    return format_flags


@pytest.fixture
def toy_models(monkeypatch):
    """Shrink the tiny preset's models, for a test that does not depend on their accuracy."""
    vit = dict(image_size=32, patch=16, width=16, layers=1, heads=2, mlp=16)
    cnn = dict(image_size=32, width=2, depths=[1])
    monkeypatch.setitem(train.MODEL_CONFIGS["vit"], "tiny", vit)
    monkeypatch.setitem(train.MODEL_CONFIGS["cnn"], "tiny", cnn)


@pytest.fixture
def start_command(tmp_path):
    """A function that starts a `CommandProcess`. `sabotage` is its `fault_injection`."""

    def start_process(main, flags, threads=1, sabotage=None):
        log_directory = Path(tempfile.mkdtemp(dir=tmp_path))
        return CommandProcess(main, flags, log_directory, threads, fault_injection=sabotage)

    return start_process
