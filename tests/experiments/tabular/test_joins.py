"""The key rules of `join_tables`, and table concatenation."""

import numpy as np
import pytest

from experiments.tabular import concatenation, joins
from experiments.tabular.table import Table


def make_side(source, **columns):
    """Return a join side of all the rows of `columns`, which are space-separated values."""
    table = Table.from_columns(source, {name: text.split() for name, text in columns.items()})
    counters = {i for i in range(len(columns)) if joins.is_row_counter(table, i)}
    return joins.JoinSide(table, np.arange(len(table)), counter_columns=counters)


@pytest.mark.parametrize(
    ("left_columns", "right_columns", "expected_indices"),
    [
        ({"case": "a b c"}, {"case": "c a b"}, [1, 2, 0]),
        ({"case": "7 8 -9"}, {"case": "-09 8.0 007"}, [2, 1, 0]),
        ({"case_id": "7 8 9"}, {"case_id": "07 7 9"}, [1, -1, 2]),  # 07 and 7 stay distinct.
        ({"case_id": "a NA b"}, {"case_id": "b na a"}, [2, -1, 0]),
        ({"case_id": "=a b"}, {"case_id": "b '=a"}, [1, 0]),
        ({"image": "a b c"}, {"path": "x/c.png x/a.png"}, [1, -1, 0]),
        ({"patient_id": "p q p"}, {"patient_id": "q p"}, [1, 0, 1]),
    ],
)
def test_join_gives_right_index_for_each_left_row(left_columns, right_columns, expected_indices):
    left, right = make_side("left", **left_columns), make_side("right", **right_columns)
    join = joins.join_tables(left, right, many_to_one=True)
    assert join.right_indices.tolist() == expected_indices


def test_person_key_requires_many_to_one():
    left, right = make_side("left", patient_id="p q p"), make_side("right", patient_id="q p")
    assert joins.join_tables(left, right) is None
    left.key_name = right.key_name = "patient_id"
    with pytest.raises(ValueError, match="--id"):
        joins.join_tables(left, right)


def test_row_counter_is_a_key_only_if_specified():
    left, right = make_side("left", id="0 1 2"), make_side("right", id="2 0 1")
    assert joins.join_tables(left, right) is None
    left.key_name = right.key_name = "id"
    assert joins.join_tables(left, right).right_indices.tolist() == [1, 2, 0]


def test_ambiguous_join_lists_every_conflicting_key():
    left = make_side("left", case_id="a b c", scan_id="d e f", visit_id="g h i")
    right = make_side("right", case_id="a b c", scan_id="e f d", visit_id="i h g")
    with pytest.raises(ValueError, match=r"case_id.*scan_id.*visit_id.*--id"):
        joins.join_tables(left, right)
    left.key_name = right.key_name = "scan_id"
    assert joins.join_tables(left, right).right_indices.tolist() == [2, 0, 1]


def test_rows_outside_row_indices_do_not_join():
    left, right = make_side("left", case_id="a b c"), make_side("right", case_id="b b a")
    left.row_indices, right.row_indices = np.array([0, 1]), np.array([1, 2])
    assert joins.join_tables(left, right).right_indices.tolist() == [2, 1, -1]


def test_concatenation_aligns_columns_by_normalized_name():
    first = make_side("first", b="1", c="2", a="3").table
    other = make_side("other", b="4").table
    second = make_side("second", A="5", b="6", c="7").table
    same_columns, _ = concatenation.group_by_columns([first, other, second])
    table = concatenation.concatenate_tables(same_columns)
    assert table.column_names == ["b", "c", "a"]
    assert table.frame.rows() == [("1", "2", "3"), ("6", "7", "5")]
