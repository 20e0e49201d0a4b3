"""The paper's Figure 3: a model's equalized odds gap by every binary attribute."""

from collections.abc import Sequence

import numpy as np

from tadet import metrics

from .. import console, stats
from ..tables.attributes import Attributes, encode_attributes, find_binary_columns
from ..tables.samples import read_data_table
from ..tabular.data_config import DataConfig
from ..tabular.expressions import evaluate_filters
from ..tabular.path_matching import match_paths


def read_binary_attributes(config: DataConfig) -> Attributes:
    """Return the columns that are binary in every selected row; none without a file column."""
    table = read_data_table(config, [*config.protected, *config.filters])
    table = table.take(evaluate_filters(table, config.filters))
    columns = find_binary_columns(table, min_fraction=1)
    if not columns or table.file_column is None:
        return Attributes([], [], np.zeros((0, 0), bool))
    return encode_attributes(table, columns)


def compute_attribute_gaps(
    protected: Sequence[tuple[metrics.Names, metrics.Predictions]], attributes: Attributes
) -> dict[str, metrics.Estimate]:
    """Return the equalized odds gap by each attribute, largest first and undefined last.

    Args:
        protected: One model's predictions by each of its run's protected attributes.
        attributes: Further attributes. The task's own column is skipped.
    """
    names, predictions = protected[0]
    groupings = {}
    rows = match_paths(predictions.files or [], attributes.files)
    if (rows >= 0).all():  # Otherwise the table's first file column is not the run's.
        for name, groups in zip(attributes.names, attributes.values[rows].T, strict=True):
            if name != names.task.partition("=")[0]:
                binary_names = names._replace(protected=name, groups=["no", "yes"])
                groupings[name] = (binary_names, predictions._replace(a=groups))
    groupings |= {names.protected: (names, predictions) for names, predictions in protected}
    gaps = {}
    for names, predictions in console.track_progress(groupings.values(), "Bootstrapping"):
        samples = stats.sample_pooled_bootstrap([predictions], names)
        gaps[names.protected] = samples.compute_estimates()["equalized_odds"]
    return dict(sorted(gaps.items(), key=lambda item: -np.nan_to_num(item[1].value, nan=-1)))
