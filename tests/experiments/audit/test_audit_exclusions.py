"""Which rows an audit evaluates, who their people are, and what its verdict claims."""

import re
from pathlib import Path

import numpy as np
import pytest
from audit_tables import append_column, format_csv, make_cell_rows, select_columns

import tadet
from experiments.reports.sentences import format_headline

ROWS = [(f"{i}.jpg", *row) for i, row in enumerate(make_cell_rows([100] * 4, 100))]
PERFECT_CSV = format_csv("file,y,a,prediction", ROWS)


# ---- Every labeled row counts ----
def test_rows_of_unknown_group_count_in_pooled_metrics(run_audit):
    blank = [(f"u{i}.jpg", 1, "", 0) for i in range(300)]  # In addition to 200 true positives.
    old = format_csv("file,y,a,prediction", ROWS + [(*row[:3], 1) for row in blank])
    result = run_audit(
        "--min-recall 90 --max-ba-drop 2", old, format_csv("file,y,a,prediction", ROWS + blank)
    )
    assert [record["verdict"] for record in result.record["budgets"]] == ["beyond", "beyond"]
    assert [record["estimate"][0] for record in result.record["budgets"]] == pytest.approx(
        [0.4, -0.3]
    )
    values = [
        result.get_metric(key, 1) for key in ("equalized_odds", "balanced_accuracy", "accuracy")
    ]
    assert values == pytest.approx([0, 0.7, 4 / 7])


def test_missing_prediction_of_unknown_group_can_fail_a_budget(run_audit):
    text = format_csv("file,y,a,prediction", ROWS + [(f"u{i}.jpg", 1, "", "") for i in range(300)])
    assert run_audit("--min-recall 90", text).status == 3


@pytest.mark.parametrize("token", ["unknown", "NA", "?", "[]"])
@pytest.mark.parametrize(
    "flags", ["--task y", "--task y=cat", "--task y=cat --prediction prediction=cat"]
)
def test_predicted_missing_value_token_is_rejected(run_audit, token, flags):
    rows = [(("cat", "dog", token)[i % 3], i % 2, ("cat", "dog", token)[i % 3]) for i in range(60)]
    assert repr(token) in run_audit(flags, format_csv("y,a,prediction", rows)).get_error()


@pytest.mark.parametrize("empty", ["{}", "[]"])
def test_empty_list_is_a_missing_label(run_audit, empty):
    rows = [(("['mel']", "['nv']", empty)[i % 3], i % 2, int(i % 3 != 1)) for i in range(60)]
    result = run_audit("--task dx=mel", format_csv("dx,a,prediction", rows))
    assert (result.get_metric("accuracy"), result.record["left_out"]["an unknown class"]) == (1, 20)


def test_argmax_is_rejected_for_multilabel_targets(run_audit):
    templates = [("Mass|Edema", 2.5, 3.5), ("Mass", 2.5, -3.5), ("Edema", -2.5, 3.5)]
    text = format_csv(
        "found,logit_Mass,logit_Edema,a", [(*templates[i % 3], i % 2) for i in range(60)]
    )
    assert "several" in run_audit("--task found=Mass", text).get_error()
    assert (
        run_audit("--task found=Mass --score logit_Mass --threshold 0", text).get_metric("accuracy")
        == 1
    )


# ---- People ----
@pytest.mark.parametrize(
    ("name", "values", "person_count"),
    [
        ("Lung Lesion", ["1.0", "0.0", "-1.0", ""], None),
        ("lesion", ["mel", "nv", "bcc", "df"], None),
        ("predicted_identity", list("abcd"), None),
        ("lesion_name", list("abcd"), None),
        ("anon_patient", [f"p{index}" for index in range(40)], 40),
        ("rowIndex", list(range(1, 41)), 40),
    ],
)
def test_person_column_is_detected_by_its_full_name(run_audit, name, values, person_count):
    text = append_column(PERFECT_CSV, name, values * (400 // len(values)))
    assert run_audit("", text).record["people"] == person_count


def test_prediction_column_is_not_the_person_column(run_audit):
    rows = [("abc"[i % 3], i % 2, "abc"[i % 3]) for i in range(60)]
    assert (
        run_audit("--prediction identity", format_csv("y,a,identity", rows)).record["people"]
        is None
    )


def test_patient_directories_give_person_ids(run_audit):
    rows = [
        (f"train/patient{i // 4:05}/study{i % 4}/view.jpg", *row[1:]) for i, row in enumerate(ROWS)
    ]
    assert run_audit("", format_csv("file,y,a,prediction", rows)).record["people"] == 100


# ---- Training rows ----
@pytest.mark.parametrize(
    ("column", "train_value", "test_value"),
    [("split", "train", "test"), ("usage", "Training", "Testing"), ("trained_on", "yes", "no")],
)
def test_training_rows_are_excluded_unless_selected_by_a_filter(
    run_audit, column, train_value, test_value
):
    rows = [(*row[:3], 1 - row[1] if i % 4 == 0 else row[1]) for i, row in enumerate(ROWS)]
    text = append_column(
        format_csv("file,y,a,prediction", rows), column, [test_value, *[train_value] * 3] * 100
    )
    result = run_audit("--min-ba 70", text)
    assert (result.status, result.get_metric("accuracy")) == (3, 0)
    assert 300 in result.record["left_out"].values()
    assert run_audit(f"--where {column}={train_value}", text).get_metric("accuracy") == 1
    assert (
        f"--where {column}="
        in run_audit("", append_column(PERFECT_CSV, column, [train_value] * 400)).get_error()
    )


def test_other_rows_of_a_training_person_are_excluded(run_audit):
    text = append_column(PERFECT_CSV, "trained_on", ["yes", "no", "no", "no"] * 100)
    result = run_audit("", append_column(text, "patient_id", [i // 2 for i in range(400)]))
    assert sum(result.get_metric("cell_counts")) == 200


# ---- Keys ----
@pytest.mark.parametrize(
    "make_key",
    [
        lambda i: (-1) ** (i + 1) * (10**18 + i),
        lambda i: f"http://a.example/img?id={i}",
        lambda i: f"http://a.example/get.jpg?id={i}",
    ],
)
@pytest.mark.parametrize("name", ["case_id", "url"])
def test_negative_integers_and_urls_are_keys(run_audit, make_key, name):
    rows = [(make_key(i), *row[1:]) for i, row in enumerate(ROWS)]
    labels = select_columns(format_csv(f"{name},y,a,prediction", rows[:-1]), f"{name},y,a")
    predicted = select_columns(
        format_csv(f"{name},y,a,prediction", rows[:0:-1]), f"{name},prediction"
    )
    result = run_audit("--data labels.csv", predicted, labels=labels)
    assert (result.get_metric("accuracy"), sum(result.get_metric("cell_counts"))) == (1, 398)


@pytest.mark.parametrize("format_name", [str, "row {}".format])
def test_row_numbers_are_not_joined_to_another_key(run_audit, format_name):
    predicted = format_csv(
        "file,prediction", [(format_name(i), row[3]) for i, row in enumerate(ROWS)]
    )
    labels = format_csv("image_id,y,a", [(399 - i, *row[1:3]) for i, row in enumerate(ROWS)])
    assert "No column joins" in run_audit("--data labels.csv", predicted, labels=labels).get_error()


def test_person_key_distinguishes_rows_of_one_image(run_audit):
    rows = [(5000 + i, f"{i % 200}.jpg", *row[1:]) for i, row in enumerate(ROWS)]
    text = format_csv("person_id,file,y,a,prediction", rows)
    tables = dict(labels=select_columns(text, "person_id,file,y,a"))
    result = run_audit(
        "--data labels.csv --id person_id", select_columns(text, "person_id,prediction"), **tables
    )
    assert sum(result.get_metric("cell_counts")) == 400


@pytest.mark.parametrize("names", [["score"], ["prob_no", "prob_yes"], ["score", "Score"]])
def test_invalid_unrequested_scores_are_ignored(run_audit, names):
    text = PERFECT_CSV
    for name in names:
        text = append_column(text, name, ["0.5"] * 399 + ["81%"])
    result = run_audit("", text)
    assert (result.get_metric("accuracy"), result.get_metric("auc")) == (1, [None, None])
    assert "not requested" in result.output


def test_npy_file_is_reported_as_a_numpy_array(run_audit):
    np.save("p.npy", np.zeros(400))
    Path("labels.csv").write_text(PERFECT_CSV)
    assert "NumPy array" in run_audit("p.npy --data labels.csv").get_error()


# ---- Claims ----
def test_multiple_comparisons_hide_random_gaps_and_keep_a_real_gap():
    rng = np.random.default_rng(3)
    y = rng.integers(0, 2, 1000)
    random_attributes = {f"attribute{i}": rng.integers(0, 2, 1000) for i in range(20)}
    noise = rng.random(1000)

    def run_on_recall(recall, **budget):
        prediction = np.where(noise < recall, y, 1 - y)
        return tadet.audit(y, prediction, sensitive_features=random_attributes, **budget)

    results = run_on_recall(0.8, max_eo=0.0).verdict.all_results
    assert any(result.estimate.low > 0 for result in results)  # Significant without correction.
    assert {result.outcome for result in results} == {"cannot tell"}
    assert not re.search(r"attribute\d", format_headline(run_on_recall(0.8).verdict))
    biased = run_on_recall(0.7 + 0.2 * random_attributes["attribute3"])
    assert format_headline(biased.verdict).endswith("by attribute3.")


def test_small_cells_make_a_large_gap_inconclusive(run_audit):
    text = format_csv("y,a,prediction", make_cell_rows([20, 5, 20, 5], 20))
    result = run_audit("--max-eo 10", text)
    assert (result.status, result.record["budgets"][0]["verdict"]) == (3, "cannot tell")
    assert "too small" in run_audit("", text).record["verdict"]["sentences"][0]


def test_identical_models_are_reported(run_audit):
    assert "agree on every row" in " ".join(
        run_audit("", PERFECT_CSV, PERFECT_CSV).record["verdict"]["sentences"]
    )
