"""TADeT's diagnostics of its queries."""

import math

import pytest
import torch

from experiments.methods import queries
from experiments.runs import read_results


def test_query_spread_matches_a_hand_computed_value():
    q = torch.tensor([[0.0, 0, 7], [6, 8, 9], [1, 1, 1], [1, 1, 5]]).view(4, 1, 3, 1)
    y, a = torch.tensor([[0, 0, 1, 1], [1, 1, 0, 0]])
    assert queries.query_spread(q, y, a).item() == pytest.approx(math.sqrt((25 + 25) / 4))


@pytest.mark.parametrize(
    ("after", "expects_warning"), [((0.02, 0.2), True), ((0.02, 1.2), False), ((0.001, 1.0), False)]
)
def test_queries_that_shrink_more_than_they_align_give_a_warning(
    toy_models, run, monkeypatch, after, expects_warning
):
    measurements = iter([queries.QueryStatistics(0.6, 3.0), queries.QueryStatistics(*after)])
    monkeypatch.setattr(queries, "measure_queries", lambda *_: next(measurements))
    assert ("warning" in read_results(run(method="tadet"))["findings"]) == expects_warning
