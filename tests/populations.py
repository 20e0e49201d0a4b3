"""Synthetic features in which the class is confounded with the group."""

import numpy as np


def sample_population(count, seed=0, width=4):
    """Return features, classes and groups. Feature 0 depends on both, feature 1 on the group."""
    rng = np.random.default_rng(seed)
    y = (rng.random(count) < 0.35).astype(int)
    a = np.where(rng.random(count) < 0.75, y, 1 - y)
    x = rng.normal(size=(count, width))
    x[:, 0] += 2.5 * y + a
    x[:, 1] += 2.5 * a
    return x.astype(np.float32), y, a
