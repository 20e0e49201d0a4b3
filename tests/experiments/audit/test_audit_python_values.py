"""`tadet.audit` compares Python values exactly, without the normalization of file values."""

import numpy as np
import pytest

import tadet

RNG = np.random.default_rng(0)
SEX = RNG.choice(["f", "m"], 1000)
GRADE = RNG.integers(0, 5, 1000)


def compute_metrics(*columns, groups=SEX, **options):
    record = tadet.audit(*columns, sensitive_features=groups, **options).to_dict()
    return record | record["models"][-1]


@pytest.mark.parametrize("name", ["NA", "", "?", "unknown", "nan", "None", "[]", -1])
def test_only_none_and_nan_are_missing(name):
    groups = [(name, "EU", None, float("nan"))[i % 4] for i in range(1000)]
    record = compute_metrics(GRADE > 1, GRADE > 1, groups=groups)
    assert sorted(record["groups"]) == sorted([str(name), "EU"])
    assert record["left_out"]["an unknown group"] == 500


@pytest.mark.parametrize("pair", [("a", "A"), ("1", "1.0"), ("x", "x "), ("1", 1), ("yes", "true")])
def test_unequal_values_are_distinct_classes_and_people(pair):
    y = [pair[k % 2] for k in GRADE]
    swapped = [pair[1 - k % 2] for k in GRADE]
    record = compute_metrics(y, swapped, person=y)
    assert (len(set(record["classes"])), record["accuracy"], record["people"]) == (2, 0, 2)


@pytest.mark.parametrize(
    ("classes", "pos_label"),
    [
        (["a,b", "a", "b"], "a"),
        (["Mass|Edema", "Mass", "none"], "Mass"),
        ([-1, 1, 2], 2),
        (["NA", "EU", "US"], "NA"),
        ([0, 1], 0),
        (["no", "yes"], "no"),
        ([False, True], False),
    ],
)
def test_pos_label_selects_exactly_one_class(classes, pos_label):
    y = [classes[k % len(classes)] for k in GRADE]
    record = compute_metrics(y, y, pos_label=pos_label)
    assert sum(record["cell_counts"][2:]) == y.count(pos_label)
    assert sum(record["cell_counts"]) == 1000 and record["accuracy"] == 1


def test_true_means_positive_and_not_class_one():
    assert compute_metrics(GRADE, GRADE >= 2, pos_label=[2, 3, 4])["accuracy"] == 1
    assert compute_metrics(GRADE, GRADE, pos_label=np.array([2, 3, 4]))["accuracy"] == 1
    with pytest.raises(ValueError, match="y_pred contains"):
        compute_metrics(GRADE, GRADE >= 2)


@pytest.mark.parametrize(
    ("y", "prediction", "pos_label"),
    [(GRADE, (GRADE >= 2).astype(int), [2, 3, 4]), (GRADE % 2, GRADE % 2 == 0, 0)],
)
def test_ambiguous_y_pred_is_rejected(y, prediction, pos_label):
    with pytest.raises(ValueError, match=r"y_pred .* may be values of y_true"):
        compute_metrics(y, prediction, pos_label=pos_label)


def test_float_labels_with_nan_match_integer_predictions():
    record = compute_metrics(np.where(np.arange(1000) < 5, np.nan, GRADE), GRADE)
    assert (record["classes"], record["accuracy"]) == (list("01234"), 1)
