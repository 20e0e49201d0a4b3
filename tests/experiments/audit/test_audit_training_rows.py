"""An audit evaluates training rows, or their people, only if --where selects them."""

from pathlib import Path

import pytest
from audit_tables import (
    SKIN_CSV,
    SKIN_FLAGS,
    SKIN_RECALL,
    append_column,
    format_csv,
    select_columns,
)

LABELS_CSV = select_columns(SKIN_CSV, "file,dx,sex")
PREDICTIONS_CSV = select_columns(SKIN_CSV, "file,guess")


@pytest.mark.parametrize("name", ["train", "labels_train", "train/metadata"])
def test_lone_training_table_requires_a_filter(run_audit, name):
    Path(name).parent.mkdir(exist_ok=True)
    flags = f"{SKIN_FLAGS} --data {name}.csv"
    error = run_audit(flags, PREDICTIONS_CSV, **{name: LABELS_CSV}).get_error()
    assert f"{name}.csv" in error and "--where split=train" in error
    assert run_audit(f"{flags} --where split=train", PREDICTIONS_CSV).get_recall() == SKIN_RECALL


@pytest.mark.parametrize("name", ["test", "trained_labels", "training_course/labels"])
def test_table_that_is_not_named_for_training_is_evaluated(run_audit, name):
    Path(name).parent.mkdir(exist_ok=True)
    result = run_audit(f"{SKIN_FLAGS} --data {name}.csv", PREDICTIONS_CSV, **{name: LABELS_CSV})
    assert result.get_recall() == SKIN_RECALL


def test_split_column_overrides_the_name_of_a_table(run_audit):
    text = append_column(PREDICTIONS_CSV, "split", ["val"] * 8)
    result = run_audit(f"{SKIN_FLAGS} --data train.csv", text, train=LABELS_CSV)
    assert result.get_recall() == SKIN_RECALL


def make_table(training_patients, training_prediction):
    """Return one test row for each of 80 patients, and a training row for some of them."""
    rows = [(i, i % 2, i // 2 % 2, i % 2, "test") for i in range(80)]
    rows += [(i, i % 2, i // 2 % 2, training_prediction, "train") for i in training_patients]
    return format_csv("patient_id,y,a,prediction,split", rows)


@pytest.mark.parametrize("training_prediction", [1, ""])
def test_test_rows_of_a_person_in_the_training_split_are_excluded(run_audit, training_prediction):
    text = make_table(range(20), training_prediction)
    assert sum(run_audit("", text).get_metric("cell_counts")) == 60
    assert sum(run_audit("--where split=test", text).get_metric("cell_counts")) == 80


def test_error_if_every_person_is_in_the_training_split(run_audit):
    assert "--where split=" in run_audit("", make_table(range(80), "")).get_error()
