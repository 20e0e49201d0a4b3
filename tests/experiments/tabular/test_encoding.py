"""The label encoder, on Python values and on table columns."""

import pytest

from experiments.tabular.encoding import ClassEncoder, encode_table_column, encode_values
from experiments.tabular.table import Table


@pytest.mark.parametrize(
    ("values", "categories", "codes", "positive_index"),
    [
        ([10, None, 9, 2.5], ["2.5", "9", "10"], [2, -1, 1, 0], None),
        (["b", "C", "a"], ["a", "b", "C"], [1, 2, 0], None),
        ([True, False], ["no", "yes"], [1, 0], 1),
        ([1, -1, float("nan")], ["no", "yes"], [1, 0, -1], 1),
    ],
)
def test_values_and_fields_get_the_same_encoding(values, categories, codes, positive_index):
    table = Table.from_columns("t", {"c": ["" if v is None else str(v) for v in values]})
    for column in (encode_values("c", values), encode_table_column(table, 0)):
        assert column.categories == categories
        assert column.codes.tolist() == codes
        assert column.positive_index == positive_index


def test_python_values_are_compared_exactly():
    assert encode_values("c", ["NA", "a", "A"]).codes.tolist() == [2, 1, 0]
    assert encode_values("c", [1, "1"]).categories == ["'1'", "1"]


def test_predictions_may_be_target_values_or_booleans():
    encoder = ClassEncoder("dx", ["mel", "nv", "bcc"], pos_label=["mel", "bcc"])
    assert (encoder.column.name, encoder.column.codes.tolist()) == ("dx=mel,bcc", [1, 0, 1])
    assert encoder.encode_predictions("y_pred", ["nv", "bcc", None]).tolist() == [0, 1, -1]
    assert encoder.encode_predictions("y_pred", [True, True, False]).tolist() == [1, 1, 0]


@pytest.mark.parametrize("predictions", [[1, 1, 1], [0.2, 0.7, 0.9]])
def test_ambiguous_or_unknown_predictions_raise(predictions):
    encoder = ClassEncoder("grade", [1, 2, 3], pos_label=3)
    with pytest.raises(ValueError, match="y_pred contains"):
        encoder.encode_predictions("y_pred", predictions)
