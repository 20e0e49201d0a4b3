"""How often a fit that reports a budget as met really meets it.

    python scripts/kept_budgets.py [TRIALS] [--method refit_head]

A trial samples rows from a known population and fits on them. If the fit claims its budget, it is
evaluated on 200,000 new people, which gives the true metrics to within 0.25 points.

For refit_head, the model is a network with 256 random ReLU features, whose head was fitted without
constraints on other people. The trials alternate between float32 and bfloat16, and between heads
with and without a bias.
"""

import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from sklearn.linear_model import RidgeClassifier
from torch import Tensor, nn

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from experiments import console
from experiments.audit.api import audit
from experiments.debias.classifier import FairClassifier
from experiments.torchless import Array
from experiments.user_models.refitting import refit_head

FEATURE_COUNT = 12
TEST_PERSON_COUNT = 200_000
HIDDEN_SIZE = 256
PREDICTION_BATCH_SIZE = 2048

Predictor = Callable[[Array], Array]


class Scenario(NamedTuple):
    """A budget, and the population that it is fitted on."""

    budget: dict[str, Any]
    cell_proportions: list[list[float]]  # (classes, groups)
    person_count: int = 4000
    rows_per_person: int = 1


CORRELATED = [[0.42, 0.08], [0.10, 0.40]]
RARE_CLASS = [[0.57, 0.24], [0.06, 0.13]]
THREE_GROUPS = [[0.28, 0.14, 0.08], [0.08, 0.14, 0.28]]
SCENARIOS = {
    "EO 5": Scenario({"max_eo": 0.05}, CORRELATED),
    "EO 10, a rare class": Scenario({"max_eo": 0.10}, RARE_CLASS),
    "EO 10, 1,000 people with four rows each": Scenario({"max_eo": 0.10}, CORRELATED, 1000, 4),
    "EO 10 and recall 80 in each of three groups": Scenario(
        {"max_eo": 0.10, "min_group_recall": 0.80}, THREE_GROUPS
    ),
    "Recall 85 and specificity 65 in each group": Scenario(
        {"at_least": {"recall": 0.85, "specificity": 0.65}}, RARE_CLASS
    ),
    "Selection 35 in each group": Scenario({"at_least": {"selection": 0.35}}, CORRELATED),
    "Precision 55 in each group": Scenario({"at_least": {"precision": 0.55}}, CORRELATED),
    "NPV 65 in each group": Scenario({"at_least": {"npv": 0.65}}, CORRELATED),
    "A gap of 5 in recall": Scenario({"max_gap": {"recall": 0.05}}, CORRELATED),
    "A gap of 5 in specificity": Scenario({"max_gap": {"specificity": 0.05}}, RARE_CLASS),
    "A gap of 5 in selection": Scenario({"max_gap": {"selection": 0.05}}, RARE_CLASS),
    "A gap of 40 in precision": Scenario({"max_gap": {"precision": 0.40}}, RARE_CLASS),
    "A gap of 10 in NPV": Scenario({"max_gap": {"npv": 0.10}}, RARE_CLASS),
}


def sample_rows(scenario: Scenario, rng: np.random.Generator) -> tuple[Array, Array, Array, Array]:
    """Return features, classes, groups and person ids. Feature 0 mixes the class and the group."""
    proportions = np.array(scenario.cell_proportions)
    cells = rng.choice(proportions.size, scenario.person_count, p=proportions.ravel())
    y, a = np.unravel_index(cells, proportions.shape)
    scaled_group = a / (proportions.shape[1] - 1)
    x = rng.normal(size=(scenario.person_count, FEATURE_COUNT))
    x[:, 0] += 2 * y + 0.7 * scaled_group
    x[:, 1] += 2 * scaled_group
    person_ids = np.repeat(np.arange(scenario.person_count), scenario.rows_per_person)
    x = x[person_ids] + 0.2 * rng.normal(size=(len(person_ids), FEATURE_COUNT))
    return x, y[person_ids], a[person_ids], person_ids


def fit_fair_classifier(
    scenario: Scenario, rng: np.random.Generator, seed: int
) -> Predictor | None:
    """Return the predictor of a `FairClassifier`, or None if it does not claim its budget."""
    x, y, a, person_ids = sample_rows(scenario, rng)
    model = FairClassifier(**scenario.budget, random_state=seed)
    model.fit(x, y, sensitive_features=a, person=person_ids)
    return model.predict if model.met_ else None


@torch.no_grad()
def build_head(features: Tensor, y: Array, has_bias: bool) -> nn.Linear:
    """Return a layer that is fitted to `y` without constraints."""
    ridge = RidgeClassifier(alpha=100, fit_intercept=has_bias).fit(features.numpy(), y)
    head = nn.Linear(HIDDEN_SIZE, 1, bias=has_bias)
    head.weight.copy_(torch.tensor(ridge.coef_))
    if has_bias:
        head.bias.copy_(torch.tensor(ridge.intercept_))
    return head


@torch.no_grad()
def fit_head(scenario: Scenario, rng: np.random.Generator, seed: int) -> Predictor | None:
    """Return the predictor from `refit_head`, or None if it does not claim its budget."""
    torch.manual_seed(seed)
    dtype = torch.bfloat16 if seed % 2 else torch.float32
    body = nn.Sequential(nn.Linear(FEATURE_COUNT, HIDDEN_SIZE), nn.ReLU()).requires_grad_(False)
    x, y, _, _ = sample_rows(scenario, rng)
    head = build_head(body(torch.tensor(x).float()), y, has_bias=seed % 4 < 2).to(dtype)
    x, y, a, person_ids = sample_rows(scenario, rng)
    loader = [(body(torch.tensor(x).float()), y, a, person_ids)]
    result = refit_head(head, loader, **scenario.budget, random_state=seed)

    def predict_classes(x: Array) -> Array:
        batches = torch.tensor(x).float().split(PREDICTION_BATCH_SIZE)
        return torch.cat(
            [result.model(body(batch).to(dtype))[:, 0] > 0 for batch in batches]
        ).numpy()

    return predict_classes if result.met else None


METHODS = {"FairClassifier": fit_fair_classifier, "refit_head": fit_head}


def run_trial(scenario: Scenario, seed: int, method: str) -> bool | None:
    """Return whether the fit meets its budget on new people, or None if it does not claim to."""
    rng = np.random.default_rng(seed)
    with warnings.catch_warnings(action="ignore"):
        predict_classes = METHODS[method](scenario, rng, seed)
    if predict_classes is None:
        return None
    population = scenario._replace(person_count=TEST_PERSON_COUNT, rows_per_person=1)
    x, y, a, _ = sample_rows(population, rng)
    return audit(y, predict_classes(x), sensitive_features=a, **scenario.budget).met


def main() -> None:
    """Print a Markdown table with the outcomes of each scenario's trials."""
    parser = console.make_parser(__doc__)
    parser.add_argument("trials", type=int, nargs="?", default=20)
    parser.add_argument("--method", choices=METHODS, default="FairClassifier")
    args = parser.parse_args()
    print("| Constraint | Fits | Claim it | Keep it |\n| --- | ---: | ---: | ---: |")
    for index, (name, scenario) in enumerate(SCENARIOS.items()):
        seeds = range(1000 * index, 1000 * index + args.trials)
        outcomes = [run_trial(scenario, seed, args.method) for seed in seeds]
        claim_count = args.trials - outcomes.count(None)
        print(f"| {name} | {args.trials} | {claim_count} | {outcomes.count(True)} |", flush=True)


if __name__ == "__main__":
    main()
