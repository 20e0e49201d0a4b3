"""The false-positive rate of `tadet.slices`, and the slices that it finds in real images.

    python scripts/slice_claims.py
    python scripts/slice_claims.py --data celeba --protected Male --task Wavy_Hair Young

With no --data, the errors are simulated independently of the features. With it, a linear model is
fitted to each task without the groups, and its held-out rows are searched. The groups only describe
the slices afterwards.
"""

import sys
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from experiments import console
from experiments.debias.inputs import ImageInputs
from experiments.pretrained.finetuning import Pretrained
from experiments.runs.config import build_data_config
from experiments.slices.api import slices
from experiments.slices.loading import EMBEDDING_TOKENS
from experiments.tabular.data_config import DataConfig


class Scenario(NamedTuple):
    """A simulated test set. The rows of one person have similar features."""

    person_count: int
    error_rate: float
    max_rows_per_person: int = 1
    shared_error_probability: float = 1.0  # That a row's error is drawn once for its person.
    large_cluster_count: int = 0  # The number of people with 100 rows.
    class_count: int = 2


SCENARIOS = {
    "1,000 people, 20% errors": Scenario(1000, 0.2),
    "1,000 people, 3% errors": Scenario(1000, 0.03),
    "1,000 people, 85% errors": Scenario(1000, 0.85),
    "200 people": Scenario(200, 0.3),
    "Five classes": Scenario(1500, 0.3, class_count=5),
    "400 people, up to ten rows that share their errors": Scenario(400, 0.25, 10),
    "The same, sharing half of them": Scenario(400, 0.25, 10, 0.5),
    "The same, with 80% errors": Scenario(400, 0.8, 10),
    "600 people, of whom 12 have a hundred rows": Scenario(600, 0.25, 3, large_cluster_count=12),
}


def has_false_positive(scenario: Scenario, seed: int) -> bool:
    """Return whether a slice is confirmed in a simulated test set that has none."""
    rng = np.random.default_rng(seed)
    person_count = scenario.person_count
    cluster_sizes = rng.integers(1, scenario.max_rows_per_person + 1, person_count)
    cluster_sizes[: scenario.large_cluster_count] = 100
    person_ids = np.repeat(np.arange(person_count), cluster_sizes)
    row_count = len(person_ids)
    person_features = 2 * rng.normal(size=(6, 8))[rng.integers(6, size=person_count)]
    person_features += rng.normal(size=person_features.shape)
    features = person_features[person_ids] + 0.2 * rng.normal(size=(row_count, 8))
    y_true = rng.integers(scenario.class_count, size=person_count)[person_ids]
    is_shared = rng.random(row_count) < scenario.shared_error_probability
    uniform = np.where(is_shared, rng.random(person_count)[person_ids], rng.random(row_count))
    y_pred = (y_true + (uniform < scenario.error_rate)) % scenario.class_count
    return bool(slices(y_true, y_pred, features, person_ids))


def print_false_positive_rates(trial_count: int) -> None:
    """Print the fraction of `trial_count` trials of each scenario that confirm a slice."""
    for name, scenario in SCENARIOS.items():
        rate = np.mean([has_false_positive(scenario, seed) for seed in range(trial_count)])
        print(f"{name}: {console.format_percent(float(rate))}% of {trial_count}", flush=True)


def print_image_slices(config: DataConfig) -> None:
    """Print the slices of a linear probe, each with its most frequent group."""
    defaults: dict[str, Any] = Pretrained.defaults
    inputs = ImageInputs(config, defaults["model"], defaults["image_size"])
    labels = inputs.labels
    rows = np.arange(len(labels))
    tokens = inputs.token_cache.load(inputs.images, rows)[rows, EMBEDDING_TOKENS]
    features = StandardScaler().fit_transform(tokens.reshape(len(rows), -1).astype(np.float32))
    y = labels.y.numpy()
    training = inputs.dataset.train.rows.numpy()
    held_out = np.concatenate([inputs.dataset.validation.rows, inputs.test_indices])
    probe = LogisticRegression(alpha=100, max_iter=1000, class_weight="balanced")
    y_pred = probe.fit(features[training], y[training]).predict(features[held_out])

    names = labels.names[0]
    groups = labels.a[0].numpy()[held_out]
    print(f"{names.task}, on {len(held_out):,} photos")
    for confirmed in slices(y[held_out], y_pred, features[held_out], labels.person_ids[held_out]):
        slice_groups = groups[confirmed.rows]
        group = np.bincount(slice_groups[slice_groups >= 0], minlength=1).argmax()
        slice_fraction = np.mean(slice_groups == group)
        class_fraction = np.mean(groups[y[held_out] == confirmed.label] == group)
        print(
            f"  {names.classes[confirmed.label]}: {confirmed}; {names.groups[group]} "
            f"{slice_fraction:.0%}, against {class_fraction:.0%} of the class",
            flush=True,
        )


def main() -> None:
    """Run the simulation, or the search on --data."""
    parser = console.make_parser(__doc__)
    parser.add_argument("--trials", type=int, default=200, help="trials of each scenario")
    parser.add_argument("--data", help="table or directory of real images")
    parser.add_argument("--protected", help="attribute by which the slices are described")
    parser.add_argument("--task", nargs="+", default=[], help="columns to predict")
    args = parser.parse_args()
    if not args.data:
        print_false_positive_rates(args.trials)
    for task in args.task:
        print_image_slices(build_data_config(vars(args) | {"task": task}))


if __name__ == "__main__":
    main()
