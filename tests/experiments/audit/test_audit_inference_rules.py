"""The audit's rules for keys, score columns, percentages, class indices and ordered categories."""

from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
from audit_tables import (
    SKIN_CSV,
    SKIN_FLAGS,
    SKIN_RECALL,
    append_column,
    format_csv,
    reverse_rows,
    select_columns,
)
from PIL import Image

import tadet

JOIN_FLAGS = f"{SKIN_FLAGS} --data labels.csv"
LABELS_CSV = select_columns(SKIN_CSV, "file,dx,sex")
PREDICTIONS_CSV = select_columns(SKIN_CSV, "file,guess")


# ---- Join key ----
@pytest.mark.parametrize("file_column", ["file", "path"])
@pytest.mark.parametrize("key", ["case", "case_id"])
@pytest.mark.parametrize("directory", ["", "photos/"])
def test_key_that_contradicts_file_names_is_rejected(run_audit, file_column, key, directory):
    labels = append_column(LABELS_CSV, key, "STUVWXYZ")
    rows = [line.split(",") for line in PREDICTIONS_CSV.splitlines()[1:]]
    text = format_csv(f"{file_column},guess", ([directory + file, guess] for file, guess in rows))
    text = append_column(text, key, "ZYXWVUTS")
    assert f"{key} = {key}" in run_audit(JOIN_FLAGS, text, labels=labels).get_error()
    assert run_audit(f"{JOIN_FLAGS} --id {file_column}=file", text).get_recall() == SKIN_RECALL


@pytest.mark.parametrize("key", ["case=study", "study=case"])
def test_id_flag_joins_differently_named_columns(run_audit, key):
    labels = append_column(select_columns(SKIN_CSV, "dx,sex"), "study", "STUVWXYZ")
    text = reverse_rows(append_column(select_columns(SKIN_CSV, "guess"), "case", "STUVWXYZ"))
    assert "LEFT=RIGHT" in run_audit(JOIN_FLAGS, text, labels=labels).get_error()
    assert run_audit(f"{JOIN_FLAGS} --id {key}", text).get_recall() == SKIN_RECALL
    assert "'stud'" in run_audit(f"{JOIN_FLAGS} --id case=stud", text).get_error()


def test_left_key_belongs_to_predictions_if_both_tables_have_both_names(run_audit):
    labels = append_column(select_columns(SKIN_CSV, "dx,sex"), "study", "STUVWXYZ")
    text = append_column(select_columns(SKIN_CSV, "guess"), "case", "STUVWXYZ")
    labels = append_column(labels, "case", "ZYXWVUTS")
    text = append_column(text, "study", "TUVWXYZS")
    result = run_audit(f"{JOIN_FLAGS} --id case=study", text, labels=labels)
    assert result.get_recall() == SKIN_RECALL


def test_id_position_joins_by_row_order_before_or_after_filters(run_audit):
    flags = f"{JOIN_FLAGS} --id position"
    text = select_columns(SKIN_CSV, "guess,risk")
    labels = select_columns(SKIN_CSV, "dx,sex,age")
    assert run_audit(flags, text, labels=labels).get_recall() == SKIN_RECALL
    assert run_audit(f"{flags} --where age=70", text).get_recall() == [[1, 1], [0, 1]]
    filtered_text = "guess,risk\nmel,1\nmel,1\nmel,1\nnv,0\n"
    assert run_audit(f"{flags} --where age=70", filtered_text).get_recall() == [[1, 1], [0, 1]]
    assert "4 rows cannot pair" in run_audit(flags, filtered_text).get_error()


@pytest.mark.parametrize("name", ["image_number", "img_idx", "image_id"])
@pytest.mark.parametrize("start", [0, 1])
def test_image_number_joins_zero_padded_file_names(run_audit, name, start):
    numbers = range(start, start + 8)
    labels = append_column(select_columns(SKIN_CSV, "dx,sex"), name, numbers)
    files = [f"images/{number:05}.png" for number in numbers]
    text = reverse_rows(append_column(select_columns(SKIN_CSV, "guess"), "file", files))
    assert run_audit(JOIN_FLAGS, text, labels=labels).get_recall() == SKIN_RECALL


def test_repeated_image_number_does_not_identify_a_row(run_audit):
    text = append_column(select_columns(SKIN_CSV, "dx,sex,guess"), "image_number", "12312312")
    assert run_audit(SKIN_FLAGS, text).get_recall() == SKIN_RECALL


def test_second_label_sheet_fills_blank_groups_of_the_first(run_audit):
    lines = select_columns(SKIN_CSV, "file,group=sex").splitlines(keepends=True)
    sheets = {"first": "".join(lines[:5]) + "e.jpg,\n", "second": "".join([lines[0], *lines[5:]])}
    flags = "--task dx --prediction guess --data first.csv --data second.csv"
    result = run_audit(flags, select_columns(SKIN_CSV, "file,dx,guess"), **sheets)
    assert result.get_recall() == SKIN_RECALL


# ---- One table for each split ----
NUMBERED_CSV = append_column(SKIN_CSV, "name", [f"{index}.png" for index in range(8)])
TEST_SPLIT_CSV = append_column(
    select_columns(SKIN_CSV, "guess"), "file", [f"test/{index}.png" for index in range(8)]
)


@pytest.mark.parametrize("path", ["{}/metadata", "{}", "{}_data/metadata"])
def test_predictions_join_only_the_table_of_their_split(run_audit, path):
    train_path, test_path = path.format("train"), path.format("test")
    for table_path in (train_path, test_path):
        Path(table_path).parent.mkdir(exist_ok=True)
    test_labels = select_columns(NUMBERED_CSV, "name,dx,sex")
    train_labels = test_labels.replace("mel", "x").replace("nv", "mel").replace(",x,", ",nv,")
    tables = {train_path: train_labels, test_path: test_labels}
    flags = f"{SKIN_FLAGS} --data {train_path}.csv"
    assert "matches no rows" in run_audit(flags, TEST_SPLIT_CSV, **tables).get_error()
    result = run_audit(f"{flags} --data {test_path}.csv", TEST_SPLIT_CSV)
    assert result.get_recall() == SKIN_RECALL


def test_table_named_train_joins_files_that_were_divided_later(run_audit):
    header, *rows = PREDICTIONS_CSV.splitlines(keepends=True)
    text = header + "".join(f"val/{row}" for row in rows)
    result = run_audit(f"{SKIN_FLAGS} --data train.csv", text, train=LABELS_CSV)
    assert result.get_recall() == SKIN_RECALL


# ---- People and missing values ----
@pytest.mark.parametrize(
    ("columns", "person"), [("file=name", r"^(\D*\d+)[-_]"), ("file=stem,user", "user")]
)
def test_person_candidate_in_a_joined_table_requires_the_flag(run_audit, columns, person):
    rows = [(f"{i // 4}_{i}.jpg", f"{i}.jpg", i // 4, i % 2, i // 4 % 2) for i in range(400)]
    table = format_csv("name,stem,user,y,a", rows)
    labels = select_columns(table, f"{columns.split(',')[0]},y,a")
    text = select_columns(table, f"{columns},prediction=y")
    assert "--person" in run_audit("--data labels.csv", text, labels=labels).get_error()
    assert run_audit(f"--data labels.csv --person {person}", text).record["people"] == 100
    assert run_audit("--data labels.csv --person none", text).record["people"] is None


def test_missing_values_flag_keeps_the_group_na(run_audit):
    rows = [(i % 2, i % 2, ("EU", "NA", "AS")[i % 3]) for i in range(12)]
    text = format_csv("y,prediction,group", rows)
    assert "--missing-values" in run_audit("", text).get_error()
    assert run_audit("--missing-values none", text).record["groups"] == ["AS", "EU", "NA"]


def test_groups_that_encode_the_class_are_rejected_in_python():
    with pytest.raises(ValueError, match="single class"):
        tadet.audit([0, 0, 1, 1], [0, 1, 1, 1], sensitive_features=[0, 1, 2, 3])


# ---- Score columns ----
@pytest.mark.parametrize("header", ["prob_0,prob_1", "prob_1,prob_0"])
@pytest.mark.parametrize("class_header", ["index_0,index_1", "pred_0,pred_1"])
def test_sorted_score_columns_are_not_classes(run_audit, header, class_header):
    rows = [(f"{i}.jpg", i % 2, 1 - i % 2, 0.8, 0.2, i % 2, "uv"[i // 2 % 2]) for i in range(8)]
    text = format_csv(f"file,{class_header},{header},label,group", rows)
    labels = select_columns(text, "file,label,group")
    assert "ranks" in run_audit("--data labels.csv", text, labels=labels).get_error()
    result = run_audit(f"--prediction {class_header.split(',')[0]}", text)
    assert (result.get_recall(), result.get_metric("auc")) == ([[1, 1], [1, 1]], [None, None])


def test_sorted_score_columns_named_for_classes_are_classes(run_audit):
    rows = [(("cat", "dog")[i % 2], "uv"[i // 2 % 2], 0.8, 0.2) for i in range(8)]
    text = format_csv("label,group,prob_cat,prob_dog", rows)
    assert run_audit("", text).get_recall() == [[1, 1], [0, 0]]


def test_probability_matrix_replaces_y_pred():
    rng = np.random.default_rng(0)
    classes = np.array(["ant", "bee", "cat"])
    y_true, groups = rng.choice(classes, 90), rng.choice(["u", "v"], 90)
    matrix = rng.dirichlet(np.ones(3), 90)
    y_pred = classes[matrix.argmax(axis=1)]
    expected = tadet.audit(y_true, y_pred, score=matrix, sensitive_features=groups).to_dict()
    for score in (matrix, dict(zip(classes[::-1], matrix.T[::-1], strict=True))):
        result = tadet.audit(y_true, score=score, sensitive_features=groups)
        assert result.to_dict()["models"] == expected["models"]
    with pytest.raises(ValueError, match="ranks"):
        tadet.audit(y_true, score=np.sort(matrix), sensitive_features=groups)


# ---- Percentages ----
@pytest.mark.parametrize(
    "flag",
    ["--max-eo ", "--min-ba ", "--max-eo-rise ", "--at-least recall=", "--max-gap selection="],
)
def test_percentage_below_one_requires_percent_sign(run_audit, flag):
    flags = f"--task dx=mel --protected sex --prediction guess {flag}0.5"
    assert "write 50" in run_audit(flags, SKIN_CSV, SKIN_CSV).get_error()
    assert 0.005 in run_audit(f"{flags}%", SKIN_CSV, SKIN_CSV).record["budgets"][0]["allowed"]


# ---- Classes and groups ----
def test_class_limit_is_one_thousand(run_audit):
    rows = [(f"c{index}", f"c{index}", group) for index in range(1001) for group in "uv"]
    text = format_csv("label,prediction,group", rows[:228])
    assert run_audit("", text).get_recall() == [[1, 1]] * 114
    error = run_audit("", format_csv("label,prediction,group", rows)).get_error()
    assert "1,000" in error and "Bin" not in error


def test_ordered_categories_keep_their_order():
    order = ["young", "middle", "unused", "old"]
    values = ["old", "young", "middle"] * 4
    y_true = [0, 1] * 6
    ordered = pd.Series(pd.Categorical(values, order, ordered=True))
    for column in (ordered, ordered.to_frame("age"), pl.Series(values, dtype=pl.Enum(order))):
        record = tadet.audit(y_true, y_true, sensitive_features=column).to_dict()
        assert record["groups"] == ["young", "middle", "old"]
    record = tadet.audit(ordered, values, sensitive_features=y_true).to_dict()
    assert record["classes"] == ["young", "middle", "old"]


def write_class_directories(names):
    """Write two images for each class, and return predictions that are its index in `names`."""
    rows = []
    for index, name in enumerate(names):
        Path("images", name).mkdir(parents=True)
        for group in "uv":
            Image.new("RGB", (8, 8)).save(f"images/{name}/{group}.png")
            rows.append((f"{name}/{group}.png", index, group))
    return format_csv("file,prediction,group", rows)


@pytest.mark.parametrize("names", [["Zebra", "ant", "bee"], ["1", "10", "2"]])
def test_class_indices_follow_torchvision_order(run_audit, names):
    result = run_audit("--data images", write_class_directories(names))
    assert result.get_recall() == [[1, 1]] * 3
    assert f"0={names[0]}" in " ".join(result.record["notes"])


def test_class_indices_that_contradict_binary_predictions_are_rejected(run_audit):
    text = write_class_directories(["cat", "dog"])
    assert run_audit("--data images --task class=dog", text).get_recall() == [[1, 1]] * 2
    flags = "--data images --task class=cat"
    assert "--prediction" in run_audit(flags, text).get_error()
    assert run_audit(f"{flags} --prediction prediction=0", text).get_recall() == [[1, 1]] * 2


def test_numeric_directories_that_differ_from_their_indices_are_rejected(run_audit):
    text = write_class_directories(sorted(map(str, range(11))))
    assert "--data" in run_audit("--data images", text).get_error()


def test_two_images_in_each_label_row_get_advice_that_covers_both(run_audit):
    rows = [(f"{i}_left.jpg", f"{i}_right.jpg", i % 2, i // 2 % 2) for i in range(40)]
    Path("labels.csv").write_text(format_csv("Left,Right,y,a", rows))
    predictions = [(name, row[2]) for row in rows for name in row[:2]]
    error = run_audit("--data labels.csv", format_csv("file,prediction", predictions)).get_error()
    assert "one row per prediction" in error
