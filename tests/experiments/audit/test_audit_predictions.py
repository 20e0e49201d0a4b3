"""Decoding the classes, predictions and scores of one table."""

import re

import numpy as np
import pytest
from audit_tables import (
    BCC_ROWS,
    MELANOMA_FLAGS,
    RUN_CSV,
    SKIN_CSV,
    SKIN_FLAGS,
    SKIN_RECALL,
    append_column,
    format_csv,
    select_columns,
)

from experiments import stats


def replace_predictions(text, predictions):
    return append_column(select_columns(text, "file,dx,sex,age,risk"), "guess", predictions.split())


def test_text_labels_name_the_classes_and_groups(run_audit):
    result = run_audit(SKIN_FLAGS, SKIN_CSV)
    assert (result.record["classes"], result.record["groups"]) == (
        ["mel", "nv"],
        ["female", "male"],
    )
    assert result.get_recall() == SKIN_RECALL
    assert result.get_metric("equalized_odds") == 0.5
    assert "Worst cell of model: dx: mel, sex: male" in result.output


def test_unpredicted_class_does_not_shift_class_indices(run_audit):
    result = run_audit(SKIN_FLAGS, SKIN_CSV + BCC_ROWS)
    assert result.get_recall() == [[0, 0], *SKIN_RECALL]
    assert "“dx: bcc” (0 of 2)" in result.output
    assert run_audit(SKIN_FLAGS, replace_predictions(SKIN_CSV, "nv " * 8)).get_recall() == [
        [0, 0],
        [1, 1],
    ]


@pytest.mark.parametrize(
    ("predictions", "prediction"),
    [
        ("mel bcc MEL nv bcc nv nv nv nv mel", "guess"),
        ("yes yes yes no yes no no no no yes", "guess"),
        ("1 1 1 -1 1 -1 -1 -1 -1 1", "guess"),
        ("mel mel mel nv mel nv nv nv nv mel", "guess=mel,bcc"),
        ("bad bad bad ok bad ok ok ok ok bad", "guess=bad"),
        ("x " * 10, "risk:0.5"),
    ],
)
def test_value_selection_accepts_class_names_or_booleans(run_audit, predictions, prediction):
    flags = f"--task dx=mel,bcc --protected sex --prediction {prediction}"
    assert run_audit(flags, replace_predictions(SKIN_CSV + BCC_ROWS, predictions)).get_recall() == [
        [0.5, 1],
        [2 / 3, 2 / 3],
    ]


def test_ambiguous_predictions_are_rejected(run_audit):
    text = "grade,a,prediction\n0,0,0\n1,1,1\n2,0,1\n2,1,0\n"
    assert "--prediction COLUMN=VALUE" in run_audit("--task grade=2", text).get_error()
    assert run_audit("--task grade=2 --prediction prediction=1", text).get_recall() == [
        [1, 0],
        [1, 0],
    ]


def test_unknown_predicted_class_is_rejected_with_its_line(run_audit):
    misspelled = replace_predictions(SKIN_CSV + BCC_ROWS, "nv nv melanoma nv bcc nv nv nv nv nv")
    assert (
        "line 4: column guess contains 'melanoma'" in run_audit(SKIN_FLAGS, misspelled).get_error()
    )
    assert (
        "not a class of dx"
        in run_audit(SKIN_FLAGS, replace_predictions(SKIN_CSV, "0 1 " * 4)).get_error()
    )
    assert "--score" in run_audit(f"{MELANOMA_FLAGS} --prediction risk", SKIN_CSV).get_error()


def test_class_absent_from_the_labels_counts_as_an_error(run_audit):
    result = run_audit(
        SKIN_FLAGS, replace_predictions(SKIN_CSV + BCC_ROWS, "df mel mel mel nv nv nv nv bcc bcc")
    )
    assert result.get_recall() == [[1, 1], [0.5, 1], [1, 1], [None, None]]
    assert result.get_metric("equalized_odds") == pytest.approx(0.5 / 3)
    assert "predicted dx df" in result.output


def test_label_column_is_not_used_as_the_prediction(run_audit):
    assert (
        "same column"
        in run_audit("--task dx --protected sex --prediction dx", SKIN_CSV).get_error()
    )
    one_hot = append_column(select_columns(SKIN_CSV, "dx,sex"), "mel,nv", ["1,0"] * 4 + ["0,1"] * 4)
    assert "--prediction COLUMN" in run_audit("--task dx --protected sex", one_hot).get_error()


def test_missing_values_are_excluded_and_counted(run_audit):
    extra_rows = (
        "k.jpg,,male,1,nv,0\nl.jpg,mel,unknown,1,nv,0\nm.jpg,nv,?,1,nv,0\nn.jpg,mel,male,1,,0\n"
    )
    result = run_audit(SKIN_FLAGS, SKIN_CSV + extra_rows)
    assert result.get_recall() == SKIN_RECALL
    assert list(result.record["left_out"].values()) == [1, 2, 1]  # Class, group and prediction.


def test_intersection_ignores_unused_duplicate_column_names(run_audit):
    text = SKIN_CSV.replace("\n", ",note,note\n")
    result = run_audit("--task dx --protected sex+age:60 --prediction guess", text)
    assert result.record["groups"][2] == "male, under 60"
    assert result.get_recall() == [[1, 1, 0, 1], [1, 0, 1, 1]]


@pytest.mark.parametrize(
    "text",
    [
        RUN_CSV,
        "\ufeff" + RUN_CSV.replace("\n", "\r\n"),
        "My model;;\n\n" + re.sub(r"\.5", ",5", RUN_CSV.replace(",", ";")) + ";;;;\n",
        RUN_CSV.replace(",", "\t").replace("y\ta", "Y_true\tGroup"),
        RUN_CSV.replace(",0\n", ",FALSE\n").replace(",1\n", ",1.0\n"),
    ],
)
def test_audit_and_read_predictions_agree_on_file_formats(run_audit, text):
    result = run_audit("", text)
    expected = stats.summarize(stats.read_predictions("0.csv"))
    assert expected["recall"] == [[1, 0], [1, 1]]
    for key in ("recall", "equalized_odds", "weighted_average_precision", "auc"):
        assert result.get_metric(key) == expected[key]
    assert result.record["models"][0].keys() == expected.keys()


def test_minus_one_is_negative_in_a_signed_binary_column(run_audit):
    text = RUN_CSV.replace("p.jpg,0", "p.jpg,-1").replace("q.jpg,0", "q.jpg,-1")
    assert run_audit("", text, RUN_CSV).get_recall() == [[1, 0], [1, 1]]


# ---- Summary rows ----
KEYLESS_CSV = select_columns(RUN_CSV, "y,a,score,prediction")


def test_row_of_totals_is_validated_like_any_other_row(run_audit):
    result = run_audit(SKIN_FLAGS, SKIN_CSV + "Total,,,400,8,4.0\n")
    assert "line 10: column guess" in result.get_error()


@pytest.mark.parametrize(
    "text",
    [
        KEYLESS_CSV + "2,2,3.0,2\n",
        "y,a,prediction\n0,0,0\n1,0,1\n0,1,0\n1,1,1\n",
        "y,a,prediction\nkind,u,kind\nkind,v,kind\nmean,u,mean\nmean,v,mean\n",
    ],
)
def test_last_row_that_resembles_totals_is_counted(run_audit, text):
    assert sum(run_audit("", text).get_metric("cell_counts")) == text.count("\n") - 1


# ---- Scores ----
def test_score_requires_a_threshold_and_a_positive_class(run_audit):
    result = run_audit(f"{MELANOMA_FLAGS} --score risk --threshold 0.5", SKIN_CSV)
    assert result.get_recall() == [[0.5, 1], [1, 0.5]]
    assert result.get_metric("auc") == [1, 0.5]
    assert result.get_metric("calibration_error") == pytest.approx([1 / 4, 1.8 / 4])
    assert "--threshold" in run_audit(f"{MELANOMA_FLAGS} --score risk", SKIN_CSV).get_error()
    assert "--task dx=VALUE" in run_audit(f"{SKIN_FLAGS} --score risk", SKIN_CSV).get_error()


@pytest.mark.parametrize(
    ("scores", "reason"),
    [
        ("1 1 1 0 1 0 0 0", "are hard decisions"),
        ("1 1 1 -1 1 -1 -1 -1", "are hard decisions"),
        (".9 .8 .7 .8 .6 .9 .7 .6", "do not reproduce"),  # The confidence in the predicted class.
        (".1 .2 .3 .8 .4 .9 .7 .6", "do not reproduce"),  # The other class's probability.
        (".9 .8 .7 .2 .6 .1 .3 nan", "are missing"),
    ],
)
def test_invalid_scores_give_no_score_metrics(run_audit, scores, reason):
    result = run_audit(
        f"{MELANOMA_FLAGS} --prediction guess", append_column(SKIN_CSV, "score", scores.split())
    )
    assert result.get_metric("auc") == result.get_metric("calibration_error") == [None, None]
    assert result.get_metric("weighted_average_precision") is None
    assert f"they {reason}" in result.output


def test_scores_with_per_group_thresholds_are_accepted(run_audit):
    scores = [0.9, 0.8, 0.35, 0.2, 0.6, 0.5, 0.3, 0.1]
    result = run_audit(
        f"{MELANOMA_FLAGS} --prediction guess", append_column(SKIN_CSV, "score", scores)
    )
    assert result.get_metric("auc") == [1, 0.75]


def test_confidence_in_a_constant_negative_is_not_a_score(run_audit):
    text = replace_predictions(SKIN_CSV, "nv " * 8)
    confident = append_column(text, "score", np.linspace(0.6, 0.9, 8))
    assert run_audit(f"{MELANOMA_FLAGS} --prediction guess", confident).get_metric("auc") == [
        None,
        None,
    ]
    low = append_column(text, "score", np.linspace(0.4, 0.1, 8))
    assert run_audit(f"{MELANOMA_FLAGS} --prediction guess", low).get_metric("auc") == [1, 1]


LABELS_CSV = select_columns(SKIN_CSV + BCC_ROWS, "file,dx,sex")
# The argmax is correct except for d.jpg, and for e.jpg, where it is a class that no row has.
ARGMAX_CLASSES = ["mel", "mel", "mel", "nv", "df", "nv", "nv", "nv", "bcc", "bcc"]


def format_class_scores(header, high=0.7, low=0.1):
    rows = []
    for file, best in zip("abcdefghij", ARGMAX_CLASSES, strict=True):
        rows.append([file, *(high if name == best else low for name in ("nv", "mel", "bcc", "df"))])
    return format_csv(f"image,{header}", rows)


@pytest.mark.parametrize(
    "text",
    [
        format_class_scores("NV,MEL,BCC,DF"),
        format_class_scores("prob_nv,prob_mel,prob_bcc,prob_df"),
        format_class_scores("p nv,p mel,p bcc,p df"),
    ],
    ids=["bare", "prob", "p"],
)
def test_class_score_columns_predict_by_argmax(run_audit, text):
    result = run_audit("--data labels.csv --task dx --protected sex", text, labels=LABELS_CSV)
    assert result.record["classes"] == ["bcc", "mel", "nv", "DF" if "DF" in text else "df"]
    assert result.get_recall()[:3] == [[1, 1], [1, 0.5], [0.5, 1]]
    result = run_audit("--data labels.csv --task dx=mel,bcc --protected sex", text)
    assert result.get_recall() == [[1, 1], [1, 2 / 3]]
    assert result.get_metric("auc") == pytest.approx([1, 5 / 6])


def test_maximum_column_is_not_a_class(run_audit):
    rows = [[dx, sex, *np.eye(2)[int(dx == "nv")] * 0.6 + 0.2, 0.8] for dx, sex in CELL_LABELS]
    text = format_csv("dx,sex,prob_mel,prob_nv,prob_max", rows)
    assert run_audit("--task dx --protected sex", text).get_recall() == [[1, 1], [1, 1]]


CELL_LABELS = [(dx, sex) for dx in ("mel", "nv") for sex in "fm"]


def test_class_logit_columns_predict_by_argmax(run_audit):
    rows = [[dx, sex, *((2.5, -1.5) if dx == "mel" else (0.5, 1.5))] for dx, sex in CELL_LABELS]
    result = run_audit("--task dx --protected sex", format_csv("dx,sex,logit_mel,logit_nv", rows))
    assert result.get_recall() == [[1, 1], [1, 1]]


@pytest.mark.parametrize(
    ("task", "header"), [("dx=mel", "dx,sex,mel,nv"), ("sick", "sick,sex,pred_0,pred_1")]
)
def test_non_exclusive_class_columns_are_rejected(run_audit, task, header):
    rows = [[dx if task != "sick" else int(dx == "mel"), sex, 0.8, 0.7] for dx, sex in CELL_LABELS]
    rows[0][2] = 0.6  # Columns that are sorted in every row would be ranks.
    result = run_audit(f"--task {task} --protected sex", format_csv(header, rows))
    assert "do not sum to 1" in result.get_error()


def test_calibrated_risk_columns_override_probabilities(run_audit):
    rows = [
        [y, a, "yes" if y else "no", 0.9 - 0.8 * y, 0.1 + 0.8 * y] for y in (0, 1) for a in "uv"
    ]
    text = format_csv("y,a,prediction,probability_no,probability_yes", rows)
    assert run_audit("", text).get_metric("calibration_error") == pytest.approx([0.1, 0.1])
    text = append_column(text, "risk_no,risk_yes", ["0.98,0.02"] * 2 + ["0.58,0.42"] * 2)
    assert run_audit("", text).get_metric("calibration_error") == pytest.approx([0.3, 0.3])
    assert run_audit("--threshold 0.5", text).get_recall() == [[1, 1], [1, 1]]
    explicit = run_audit("--score probability_yes", text)
    assert explicit.get_metric("calibration_error") == pytest.approx([0.1, 0.1])
