"""Inference of the person column, and the merging of clusters."""

import itertools

import numpy as np
import pytest

from experiments.tabular.column_roles import find_person_ids
from experiments.tabular.grouping import merge_groupings
from experiments.tabular.table import Table


def make_table(**columns):
    return Table.from_columns("t", {name: list(values) for name, values in columns.items()})


@pytest.mark.parametrize(
    "name",
    [
        "patient",
        "Patient ID",
        "PatientID",
        "subject_id",
        "anon_patient",
        "patient-no.",
        "id_person",
        "identity",
        "lesion_id",
        "participant_code",
        "patient_nbr",
    ],
)
def test_column_with_a_person_name_is_inferred(name):
    person_ids = find_person_ids(make_table(**{name: "cacb"}))
    assert (person_ids.column, person_ids.codes.tolist()) == (name, [0, 1, 0, 2])


@pytest.mark.parametrize(
    "name",
    ["patient_age", "has_lesion", "lesion_type", "gender_identity", "age_of_subject", "num_lesion"],
)
def test_column_describing_a_person_is_not_inferred(name):
    person_ids = find_person_ids(make_table(**{name: "cacb"}))
    assert person_ids.column == "" and person_ids.codes.tolist() == [0, 1, 2, 3]


def test_reserved_or_boolean_column_is_used_only_if_requested():
    assert find_person_ids(make_table(lesion="abca"), reserved_columns={0}).column == ""
    assert find_person_ids(make_table(lesion="0110")).column == ""
    assert find_person_ids(make_table(ward="abca"), "Ward").codes.tolist() == [0, 1, 2, 0]
    assert find_person_ids(make_table(patient="abca"), "none").codes.tolist() == [0, 1, 2, 3]


def test_coarsest_column_is_used_and_finer_one_fills_missing_values():
    person_ids = find_person_ids(make_table(lesion_id="1233445", patient_id="AAB????"))
    assert (person_ids.column, person_ids.codes.tolist()) == ("patient_id", [0, 0, 1, 1, 2, 2, 3])


def test_columns_that_are_not_nested_raise():
    with pytest.raises(ValueError, match=r"lesion_id and patient_id .* --person none"):
        find_person_ids(make_table(lesion_id="1212", patient_id="AABB"))


@pytest.mark.parametrize("seed", range(20))
def test_merged_groupings_match_a_naive_transitive_closure(seed):
    groupings = np.random.default_rng(seed).integers(-1, 25, (2, 30))
    roots = list(range(30))
    for codes, i, j in itertools.product(groupings, range(30), range(30)):
        if codes[i] == codes[j] >= 0:
            roots = [roots[i] if root == roots[j] else root for root in roots]
    distinct_roots = list(dict.fromkeys(roots))
    assert merge_groupings(*groupings).tolist() == [distinct_roots.index(root) for root in roots]


@pytest.mark.parametrize(
    ("identifiers", "expected"),
    [
        (["12", "12.0", "012", "1.2e1", "１２", "13"], [0, 0, 0, 0, 0, 1]),
        (["P7", "p7", "P07", "NA", "na"], [0, 0, 1, 2, 3]),
        (["0.5", "0,5", "1/2", "-1", "no", "10"], [0, 0, 1, 2, 3, 4]),
        (["1" * 40, "1" * 39 + "2", "1" * 40 + ".0"], [0, 1, 0]),
    ],
)
def test_identifiers_are_compared_by_parsed_value(identifiers, expected):
    assert find_person_ids(make_table(patient_id=identifiers)).codes.tolist() == expected
