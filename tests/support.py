"""Helpers that tests in several directories import."""

import multiprocessing
import os
from pathlib import Path

import pytest
import torch
from PIL import Image

import tadet
import train

ROOT = Path(__file__).parent.parent
# The fork server imports torch once, which saves seconds in each child process.
PROCESSES = multiprocessing.get_context("forkserver" if os.name == "posix" else "spawn")
PROCESSES.set_forkserver_preload(["torch._dynamo"])
slow = pytest.mark.skipif(not os.environ.get("TADET_SLOW"), reason="slow: set TADET_SLOW=1")
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
needs_sigkill = pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")


# ---- Twelve images: one in each (y, a) cell of each split ----
NAMES = [f"{i:02}.jpg" for i in range(12)]


def write_text_file(directory, text, name="table.csv"):
    """Write `text`, a str or bytes, to the file `name` in `directory`, and return its path."""
    directory.mkdir(parents=True, exist_ok=True)
    path = directory / name
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return path


def write_images(directory, names=NAMES):
    """Write image i with the uniform gray level 20·i, which identifies it in a batch."""
    for index, name in enumerate(names):
        path = directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (20, 30), (20 * index,) * 3).save(path)


def write_celeba_annotations(root, attributes="", partition=""):
    """Write CelebA's annotation files for `NAMES`, with attributes y and a, and return `root`."""
    attribute_rows = []
    split_rows = []
    for index, name in enumerate(NAMES):
        split_index, cell = divmod(index, 4)
        y, a = divmod(cell, 2)
        attribute_rows.append(f"{name} {2 * y - 1:2} {2 * a - 1:2}\r\n")
        split_rows.append(f"{name} {split_index}\r\n")
    attribute_text = "12\r\ny a \r\n" + "".join(reversed(attribute_rows))
    write_text_file(root / attributes, attribute_text, "list_attr_celeba.txt")
    write_text_file(root / partition, "".join(split_rows), "list_eval_partition.txt")
    return root


def assert_expected_images(dataset):
    """Assert that each split of `dataset` yields its four images with their labels."""
    for index, split in enumerate((dataset.train, dataset.validation, dataset.test)):
        ((x, y, a),) = split.batches(4)
        gray_levels = (x.mean(dim=(1, 2, 3)) + 1) * 127.5
        assert (gray_levels / 20).round().tolist() == list(range(4 * index, 4 * index + 4))
        assert (2 * y + a).tolist() == [0, 1, 2, 3]


# ---- Training ----
def make_training_step(model, method, dtype=None, compiled=False):
    """Return `step(batch, learning_rate)`, which takes one step of `fit`, and its optimizer."""
    device = next(model.parameters()).device
    stage = train.Stage(1, 1e-3, 1, 0.0, "constant", "central", 0, "off")
    state = train.build_training_state(model, method, stage)
    if dtype is None:
        dtype = train.select_dtype(device)
    else:
        state.scaler = torch.amp.GradScaler(device.type, enabled=dtype == torch.float16)
    loss_function = train.compute_loss
    if compiled:
        torch.compiler.reset()
        loss_function = torch.compile(train.compute_loss)

    def step(batch, learning_rate):
        terms, _ = train.train_epoch(state, [(batch, learning_rate)], dtype, loss_function)
        return tadet.Loss(terms)

    return step, state.optimizer


def assert_same_run(actual, expected):
    """Assert that two run directories have identical weights and predictions."""
    actual_weights = tadet.load(actual).state_dict()
    expected_weights = tadet.load(expected).state_dict()
    torch.testing.assert_close(actual_weights, expected_weights, rtol=0, atol=0)
    assert (actual / "predictions.csv").read_bytes() == (expected / "predictions.csv").read_bytes()
