"""The Python variables that the pages take as the reader's own: a model, loaders and arrays."""

from collections import OrderedDict

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

BATCH_SIZE = 32


def build_loader(y, a):
    """Return a loader of noise images whose first two channels show the class and the group."""
    y, a = torch.as_tensor(y), torch.as_tensor(a)
    colors = torch.stack([y, a, torch.zeros_like(y)], dim=1) + 0.5 * torch.randn(len(y), 3)
    images = colors[:, :, None, None] + 0.1 * torch.randn(len(y), 3, 32, 32)
    return DataLoader(TensorDataset(images, y, a), BATCH_SIZE)


def train_classifier(loader):
    """Return a small CNN that is fitted to `loader`. Its last layer is `fc`."""
    layers = OrderedDict(
        conv=nn.Conv2d(3, 8, kernel_size=8, stride=8),
        activation=nn.Tanh(),
        pool=nn.AdaptiveAvgPool2d(1),
        flatten=nn.Flatten(),
        fc=nn.Linear(8, 2),
    )
    model = nn.Sequential(layers)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for images, y, _ in [*loader, *loader]:
        nn.functional.cross_entropy(model(images), y).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def build_variables():
    """Return the initial globals of a page, from the example files in the working directory."""
    pandas = pytest.importorskip("pandas")
    df = pandas.read_csv("scores.csv")
    y_true = (df.dx == "mel").to_numpy(np.int64)
    groups = (df.sex == "male").to_numpy(np.int64)
    features = np.load("features.npy")
    variables = {
        "df": df,
        "y_true": y_true,
        "y_pred": (df.prediction == "mel").to_numpy(np.int64),
        "score": df.score.to_numpy(),
        "features": features,
    }
    for name, split in [("train", "train"), ("validation", "val"), ("test", "test")]:
        rows = (df.split == split).to_numpy()
        variables[name] = df[rows]
        variables[f"X_{name}"] = features[rows]
        variables[f"y_{name}"] = y_true[rows]
        variables[f"a_{name}"] = groups[rows]
        variables[f"{name}_loader"] = build_loader(y_true[rows], groups[rows])

    images, y, a = next(iter(variables["train_loader"]))
    model = train_classifier(variables["train_loader"])
    return variables | {
        "val_loader": variables["validation_loader"],
        "loader": variables["test_loader"],
        "model": model,
        "images": images,
        "y": y,
        "a": a,
        "q": torch.randn(BATCH_SIZE, 5, 768, requires_grad=True),
        "task_loss": torch.ones((), requires_grad=True),
    }
