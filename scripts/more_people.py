"""Check the power analysis that follows "cannot tell": python scripts/more_people.py [REPEATS]

Each case has a budget and the cells' true recall. A trial samples a small test set whose outcome is
inconclusive, adds the recommended number of people, and checks the constraint again. The new people
are either resampled from the test set, as the analysis assumes, or sampled from the population.
"""

import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import metrics
from experiments import console
from experiments.torchless import Array
from experiments.verdicts import Budget, ConstraintResult, Evaluation, Outcome, check_constraint

MAX_ADDITIONAL_PEOPLE = 100_000  # A larger recommendation is counted, but not tested.
FAIR = np.full((2, 2), 0.8)
FAIR_3_BY_3 = np.full((3, 3), 0.8)
GAP = np.array([[0.85, 0.75], [0.75, 0.85]])
ONE_LOW_CELL = np.array([[0.9, 0.9], [0.86, 0.95]])


class Case(NamedTuple):
    """A budget with one constraint, and the population on which it is checked."""

    budget: Budget
    cell_size: int  # In people.
    recalls: list[Array]  # Each model's true recall (K, G).
    max_rows: int = 1  # A person's row count is uniform from 1 to this.


CASES = {
    "Fair, EO at most 5": Case(Budget(max_eo=0.05), 200, [FAIR]),
    "The same, up to five rows a person": Case(Budget(max_eo=0.05), 200, [FAIR], max_rows=5),
    "EO of 10, at most 5": Case(Budget(max_eo=0.05), 100, [GAP]),
    "3 × 3 and fair, EO at most 10": Case(Budget(max_eo=0.1), 100, [FAIR_3_BY_3]),
    "Minimum recall of 86, at least 80": Case(Budget(min_group_recall=0.8), 60, [ONE_LOW_CELL]),
    "BA of 80, at least 77": Case(Budget(min_ba=0.77), 60, [FAIR]),
    "No change, EO may rise by 5": Case(Budget(max_eo_rise=0.05), 100, [GAP, GAP]),
}


def sample_people(case: Case, cell_counts: Array, rng: np.random.Generator) -> Array:
    """Return a row for each person: the cell, the row count, and whether each model is correct."""
    cells = np.repeat(np.arange(len(cell_counts)), cell_counts)
    shared_difficulty = rng.random(len(cells))
    columns: list[Array] = [cells, rng.integers(1, case.max_rows + 1, len(cells))]
    for recall in case.recalls:
        is_shared = rng.random(len(cells)) < 0.8
        difficulty = np.where(is_shared, shared_difficulty, rng.random(len(cells)))
        columns.append(difficulty < recall.ravel()[cells])
    return np.stack(columns, axis=1)


def resample_people(people: Array, cell_counts: Array, rng: np.random.Generator) -> Array:
    """Resample `cell_counts` of the `people` in each cell, with replacement."""
    samples = []
    for cell, count in enumerate(cell_counts):
        samples.append(rng.choice(people[people[:, 0] == cell], count))
    return np.concatenate(samples)


def check_people(case: Case, people: Array) -> ConstraintResult:
    """Check the constraint of `case` on a test set of these `people`."""
    class_count, group_count = case.recalls[0].shape
    person_ids = np.repeat(np.arange(len(people)), people[:, 1])
    cells, _, *model_results = people[person_ids].T
    y, a = np.divmod(cells, group_count)
    predictions = {}
    for index, is_correct in enumerate(model_results):
        prediction = np.where(is_correct, y, (y + 1) % class_count)
        predictions[str(index)] = metrics.Predictions(y, a, prediction, person=person_ids)
    names = metrics.Names("y", "a", "abc"[:class_count], "xyz"[:group_count])
    (constraint,) = case.budget.constraints
    return check_constraint(Evaluation(names, predictions), constraint, strict=False)


def simulate_case(case: Case, repeats: int) -> tuple[Array, Array]:
    """Return each trial's recommended total, and whether each of three additions decides it."""
    rng = np.random.default_rng(0)
    totals: list[float] = []
    are_decided = []
    while len(totals) < repeats:
        people = sample_people(case, np.full(case.recalls[0].size, case.cell_size), rng)
        result = check_people(case, people)
        if result.outcome is not Outcome.INCONCLUSIVE:
            continue
        counts = result.additional_people
        totals.append(counts.sum() if counts is not None and counts.any() else np.inf)
        if counts is None or totals[-1] > MAX_ADDITIONAL_PEOPLE:
            continue
        additions = [
            resample_people(people, counts.ravel(), rng),
            resample_people(people, counts.ravel() // 4, rng),
            sample_people(case, counts.ravel(), rng),
        ]
        results = [check_people(case, np.concatenate([people, added])) for added in additions]
        are_decided.append([result.outcome is not Outcome.INCONCLUSIVE for result in results])
    return np.array(totals), np.array(are_decided)


def main(repeats: int) -> None:
    """Print a table with a row for each case."""
    additions = ["Resampled", "A quarter as many", "From the population"]
    rows = [["Decided, in percent", "Median total", f"Over {MAX_ADDITIONAL_PEOPLE:,}", *additions]]
    for title, case in CASES.items():
        totals, are_decided = simulate_case(case, repeats)
        fractions = [np.mean(totals > MAX_ADDITIONAL_PEOPLE), *are_decided.mean(axis=0)]
        percentages = [f"{100 * fraction:.0f}" for fraction in fractions]
        rows.append([title, f"{np.median(totals):,.0f}", *percentages])
    print(console.format_table(rows))


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 100)
