"""Predictions for tests: random, or with exactly the specified recalls."""

import numpy as np

import metrics
from experiments.stats import count_labels

FAIR_RECALL = [[0.9, 0.9], [0.9, 0.9]]
UNFAIR_RECALL = [[0.9, 0.7], [0.9, 0.7]]


def make_predictions_from_counts(correct_counts, sizes):
    """Return predictions with these `correct_counts` (K, G). An error predicts the next class."""
    correct_counts = np.array(correct_counts)
    sizes = np.broadcast_to(sizes, correct_counts.shape)
    rows = []
    for (k, g), correct_count in np.ndenumerate(correct_counts):
        rows += [(k, g, k)] * correct_count
        rows += [(k, g, (k + 1) % len(sizes))] * (sizes[k, g] - correct_count)
    return metrics.Predictions(*np.array(rows).T)


def make_predictions(recall, sizes=1000):
    """Return predictions with this `recall` (K, G), in cells of these `sizes`."""
    return make_predictions_from_counts(np.rint(np.multiply(recall, sizes)).astype(int), sizes)


def sample_predictions(seed, class_count, group_count, row_count=600):
    """Return random predictions with logits, which are more accurate in later groups."""
    rng = np.random.default_rng(seed)
    y = rng.integers(class_count, size=row_count)
    a = rng.integers(group_count, size=row_count)
    noise = rng.normal(size=(row_count, class_count))
    logits = noise + np.eye(class_count)[y] * (1 + a[:, None] / 2)
    if class_count == 2:
        score = np.round(logits[:, 1] - logits[:, 0], 1)  # Rounded, so that there are ties.
        return metrics.Predictions(y, a, (score > 0).astype(int), score)
    return metrics.Predictions(y, a, logits.argmax(axis=1), logits)


def make_names(p, protected="site"):
    """Return names for `p`, in which the classes are a, b, ... and the groups v, w, ..."""
    classes = "abcdefg"[: count_labels(p.y)]
    return metrics.Names("kind", protected, classes, "vwxyz"[: count_labels(p.a)])
