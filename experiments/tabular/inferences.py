"""The summary of what a command inferred from its tables."""

from collections.abc import Mapping, Sequence

import numpy as np

from ..console import escape_control_characters, log
from .sample_table import SampleTable


def log_inferences(
    samples: SampleTable, roles: Mapping[str, str], selections: Sequence[str] = ()
) -> None:
    """Log the role of each column, the selected values, the people and the excluded rows.

    Args:
        samples: The rows in use.
        roles: The column of each further role, such as "score" or "key". Blank ones are omitted.
        selections: The result of `describe_selections`.
    """
    person = "none, so each row is one person"
    if samples.person_column:
        person_count = np.count_nonzero(np.bincount(samples.person_ids))
        person = f"{samples.person_column} ({person_count:,} people in {len(samples):,} rows)"
    exclusions = [f"{name}: {count:,}" for name, count in samples.excluded_counts.items() if count]
    entries = {
        "task": samples.target.name,
        "protected": ", ".join(attribute.name for attribute in samples.attributes),
        **roles,
        "selected": "; ".join(selections),
        "person": person,
        "excluded": "; ".join(exclusions).replace("unknown_", "unknown ") or "no rows",
    }
    lines = [f"  {role:<10} {text}" for role, text in entries.items() if text]
    log.info("\n".join(["Inferred from the data:", *map(escape_control_characters, lines)]))
