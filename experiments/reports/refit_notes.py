"""The sentences on what a refitted head costs, in comparison with the original model."""

from collections.abc import Sequence
from typing import Any

from ..console import format_percent
from ..verdicts import BALANCED_ACCURACY

LARGE_COST = 0.03  # In balanced accuracy.
ORIGINAL_KEPT_NOTE = "The original head is the best candidate, so the model is unchanged."


def list_large_cost_notes(frontier: Sequence[dict[str, Any]]) -> list[str]:
    """Return a note if the selected head is much less accurate than the best of `frontier`."""
    selected = next(record for record in frontier if record["chosen"])
    cost = max(record[BALANCED_ACCURACY] for record in frontier) - selected[BALANCED_ACCURACY]
    if cost < LARGE_COST:
        return []
    return [
        f"The constraints cost {format_percent(cost)} points of BA, against the most accurate "
        "head. A last layer can only recombine the model's features. For a lower cost, try "
        "`tadet debias` without --classifier, or fine-tune the model with `tadet.make_loss`."
    ]
