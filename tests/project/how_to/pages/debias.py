"""The new rows of docs/debias.md, and a check of its recipe for embeddings."""

from pathlib import Path

import numpy as np
import torch

import data


def prepare(example):
    np.save("new.npy", np.ones((2, 6), np.float32))
    Path("new.csv").write_text("image_id\nfirst\nsecond\n")
    load_image = data.load_image
    example.monkeypatch.setattr(data, "load_image", lambda path, size: load_image(path, 32))


def verify(example):
    namespace = example.namespace
    embeddings = np.load("resnet.npy")
    assert embeddings.shape == (600, 6)
    pixels = (data.load_image("images/ISIC_0000007.jpg", 224) + 1) / 2
    with torch.no_grad():
        outputs = namespace["network"](((pixels - namespace["mean"]) / namespace["std"])[None])
    distances = np.linalg.norm(embeddings - outputs.pooler_output.flatten().numpy(), axis=1)
    assert distances.argmin() == 7

    (prediction,) = [command for command in example.commands if "predict" in command.arguments]
    assert "risk_yes" in prediction.stdout
    assert "second" in prediction.stdout
