"""Thresholds that are selected on validation rows, in Python and in `tadet audit`."""

import pickle

import numpy as np
import polars as pl
import pytest
from sklearn.metrics import roc_curve

import tadet

FLAGS = "--task y --protected sex --score risk --threshold sensitivity=90"


def sample_table(row_count=600, seed=0):
    rng = np.random.default_rng(seed)
    y = rng.integers(2, size=row_count)
    person = np.arange(row_count) // 2
    return pl.DataFrame(
        {
            "file": [f"img{i}.jpg" for i in range(row_count)],
            "patient_id": [f"p{i}" for i in person],
            "split": np.array(["train", "val", "test"])[person % 3],
            "y": y,
            "sex": np.array(["f", "m"])[person % 2],
            "risk": 1 / (1 + np.exp(-rng.normal(1.5 * y - 1))),
            "w": rng.lognormal(size=row_count),
        }
    )


TABLE = sample_table()
VALIDATION, TEST = (TABLE.filter(split=name) for name in ("val", "test"))
EXPECTED = tadet.select_threshold(VALIDATION["y"], VALIDATION["risk"], sensitivity=0.9)


def audit_test_rows(threshold, table=TEST, **options):
    options = {"score": table["risk"], "sensitive_features": table["sex"], **options}
    return tadet.audit(table["y"], threshold=threshold, **options)


def get_threshold(result, model_index=0):
    assert result.status == 0, result.output
    return result.record["evidence"][model_index]["threshold"]["value"]


@pytest.mark.parametrize("seed", range(12))
def test_selected_point_matches_the_roc_curve_of_scikit_learn(seed):
    table = sample_table(200, seed)
    y, score = table["y"].to_numpy(), table["risk"].to_numpy().round(1 + seed % 3)  # With ties.
    weights = table["w"].to_numpy() if seed % 2 else None
    fpr, tpr, cuts = roc_curve(y, score, sample_weight=weights, drop_intermediate=False)
    for rule, index in [
        ({"sensitivity": 0.8}, np.flatnonzero(tpr >= 0.8 - 1e-12)[0]),
        ({"specificity": 0.7}, np.flatnonzero(fpr <= 0.3 + 1e-12)[-1]),
        ({"youden": True}, np.argmax((tpr - fpr).round(12))),
    ]:
        threshold = tadet.select_threshold(y, score, sample_weight=weights, **rule)
        assert ((score > threshold) == (score >= cuts[index])).all()


def test_logits_and_probabilities_give_the_same_predictions():
    validation_logits, test_logits = (
        np.log(t["risk"] / (1 - t["risk"])) for t in (VALIDATION, TEST)
    )
    threshold = tadet.select_threshold(VALIDATION["y"], validation_logits, sensitivity=0.9)
    assert ((test_logits > threshold) == (TEST["risk"] > EXPECTED)).all()
    with pytest.raises(ValueError, match="logits for both"):
        audit_test_rows(threshold)


@pytest.mark.parametrize(
    ("y", "options", "message"),
    [
        ([1, 0, 1, 1], {"sensitivity": 1.0}, "best is 66.7%"),
        ([0, 1, 1, 0], {"specificity": 0.9}, "best is 50.0%"),
        ([1, 1, 0, 0], {"youden": True}, "Youden"),
        ([1, 1, 1, 1], {"youden": True}, "4 of the 4"),
        ([0, 0, 1, 1], {"youden": True, "sample_weight": [1, 1, 0, 0]}, "both classes"),
        ([0, 0, 1, 1], {"youden": True, "sample_weight": [1, -1, 1, 1]}, "sample_weight"),
        ([0, 0, 1, 1], {"sensitivity": 90}, "fraction"),
        ([0, 0, 1, 1], {"sensitivity": 0}, "sensitivity=0"),
        ([0, 0, 1, 1], {"sensitivity": 0.9, "youden": True}, "exactly one"),
        ([0, 0, 1, 1], {}, "exactly one"),
        ([0, 1, 2, 2], {"youden": True}, "pos_label"),
    ],
)
def test_invalid_or_unreachable_target_is_an_error(y, options, message):
    with pytest.raises(ValueError, match=message):
        tadet.select_threshold(y, [0.1, 0.2, 0.3, 0.4], **options)


@pytest.mark.parametrize("table", [VALIDATION.reverse(), TABLE, VALIDATION.head(60)])
def test_audit_rejects_the_rows_on_which_the_threshold_was_selected(table):
    with pytest.raises(ValueError, match="selected on the evaluated rows"):
        audit_test_rows(pickle.loads(pickle.dumps(EXPECTED)), table)


@pytest.mark.parametrize("decimals", [1, 2, 3, 4])
def test_rounded_scores_of_separate_rows_are_accepted(decimals):
    validation, test = (sample_table(3000, seed) for seed in (1, 2))
    threshold = tadet.select_threshold(
        validation["y"], validation["risk"].round(decimals), youden=True
    )
    assert audit_test_rows(threshold, test, score=test["risk"].round(decimals))


def test_audit_rejects_the_people_on_whom_the_threshold_was_selected():
    first, second = TABLE.gather_every(2), TABLE.gather_every(2, offset=1)
    person = first["patient_id"]
    threshold = tadet.select_threshold(first["y"], first["risk"], youden=True, person=person)
    with pytest.raises(ValueError, match="300 people"):
        audit_test_rows(threshold, second, person=second["patient_id"])


@pytest.mark.parametrize("flags", ["", "--where split=test"])
def test_command_selects_on_the_validation_split_and_evaluates_the_test_split(run_audit, flags):
    result = run_audit(f"{FLAGS} {flags}", TABLE.write_csv())
    assert get_threshold(result) == EXPECTED
    assert result.record["models"] == audit_test_rows(EXPECTED).to_dict()["models"]
    assert f"is {EXPECTED}, selected for a sensitivity of at least 90" in result.output


def test_command_uses_the_weights_in_the_selection(run_audit):
    columns = VALIDATION["y"], VALIDATION["risk"]
    expected = tadet.select_threshold(*columns, sensitivity=0.9, sample_weight=VALIDATION["w"])
    assert (
        get_threshold(run_audit(f"{FLAGS} --weight w", TABLE.write_csv())) == expected != EXPECTED
    )


@pytest.mark.parametrize("has_split", [True, False])
def test_validation_file_is_joined_like_the_test_file(run_audit, has_split):
    labels = TABLE if has_split else TABLE.filter(pl.col("split") != "train").drop("split")
    result = run_audit(
        f"{FLAGS} --data labels.csv --validation first.csv --min-recall 50",
        TEST.select("file", "risk").write_csv(),
        labels=labels.drop("risk").write_csv(),
        first=VALIDATION.select("file", "risk").reverse().write_csv(),
    )
    assert get_threshold(result) == EXPECTED
    assert result.record["left_out"]["no prediction"] == 0


def test_numbered_files_may_restart_in_the_validation_file(run_audit):
    test, first = (
        table.drop("patient_id").with_columns(file=pl.format("{}.png", pl.int_range(200)))
        for table in (TEST, VALIDATION)
    )
    result = run_audit(f"{FLAGS} --validation first.csv", test.write_csv(), first=first.write_csv())
    assert get_threshold(result) == EXPECTED


def test_each_model_has_its_own_threshold(run_audit):
    halved = TABLE.with_columns(pl.col("risk") / 2)
    result = run_audit(FLAGS, TABLE.write_csv(), halved.write_csv())
    assert [get_threshold(result, index) for index in (0, 1)] == [EXPECTED, EXPECTED / 2]


ROWS = TABLE.drop("split")
ANONYMOUS = ROWS.drop("patient_id")
NAMED_BY_PERSON = ANONYMOUS.with_columns(file=ROWS["patient_id"] + "_" + ROWS["file"])


@pytest.mark.parametrize(
    ("flags", "test", "other", "message"),
    [
        ("", ROWS, ROWS, "--validation FILE"),
        ("", VALIDATION, ROWS, "No rows to evaluate"),
        ("--where split=val", TABLE, ROWS, "No rows to evaluate"),
        ("--validation 0.csv", ANONYMOUS.drop("file"), ROWS, "selected on the evaluated rows"),
        ("--validation other.csv", ANONYMOUS[298:], ANONYMOUS[:300], "2 people or files"),
        ("--validation other.csv", ROWS[::2], ROWS[1::2], "300 people"),
        (
            r"--validation other.csv --person ^(p\d+)_",
            NAMED_BY_PERSON[::2],
            NAMED_BY_PERSON[1::2],
            "300 people",
        ),
        ("", ROWS.with_columns(split=pl.Series(["val", "test"] * 300)), ROWS, "300 people"),
        ("--validation other.csv --validation other.csv", ROWS, ROWS, "one --validation"),
        ("--threshold 0.5", TABLE, ROWS, "one --threshold"),
    ],
)
def test_command_rejects_selection_on_evaluated_data(run_audit, flags, test, other, message):
    result = run_audit(f"{FLAGS} {flags}", test.write_csv(), other=other.write_csv())
    assert message in result.get_error()


def test_one_shared_row_of_a_label_table_is_an_error(run_audit):
    scores = ANONYMOUS.select("file", "risk")
    tables = {"labels": ANONYMOUS.drop("risk").write_csv(), "first": scores[:301].write_csv()}
    flags = f"{FLAGS} --data labels.csv --validation first.csv"
    assert "contains 1 rows" in run_audit(flags, scores[300:].write_csv(), **tables).get_error()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--threshold sensitivity=0.9", "write 90%"),
        ("--threshold sensitivity=0", "above 0"),
        ("--threshold ppv=90", "ppv=90"),
        ("--threshold 0.5 --validation 0.csv", "requires a rule"),
    ],
)
def test_invalid_threshold_flag_is_named(run_audit, flags, message):
    assert message in run_audit(f"--protected sex {flags}", TABLE.write_csv()).get_error()
