"""Joins in `tadet audit`: keys, duplicate rows, unmatched rows and run files."""

import gzip
import json
from pathlib import Path

import numpy as np
import pytest
from audit_tables import (
    BCC_ROWS,
    RUN_CSV,
    SKIN_CSV,
    SKIN_FLAGS,
    SKIN_RECALL,
    append_column,
    format_csv,
    make_cell_rows,
    reverse_rows,
    select_columns,
)

LABELS_CSV = select_columns(SKIN_CSV, "file,dx,sex")
PREDICTIONS_CSV = reverse_rows(select_columns(SKIN_CSV, "file,guess"))
JOIN_FLAGS = f"{SKIN_FLAGS} --data labels.csv"
SHUFFLED_IDS = [5, 2, 7, 0, 3, 6, 1, 4]
NUMBERED_CSV = append_column(append_column(SKIN_CSV, "count", range(8)), "number", SHUFFLED_IDS)
REVERSED_CSV = append_column(reverse_rows(NUMBERED_CSV), "position", range(8))


# ---- Two models ----
def test_two_models_are_joined_by_file_name_not_position(run_audit):
    improved = reverse_rows(SKIN_CSV.replace("30,nv,0.2", "30,mel,0.2"))
    for second in (improved, select_columns(improved, "file,guess")):
        result = run_audit(SKIN_FLAGS, SKIN_CSV, second)
        assert result.get_recall(1) == [[1, 1], [0.5, 1]]
        assert result.record["change"]["equalized_odds"][0] == -0.25
        assert "Joined 8 rows: file of 1.csv to file of 0.csv." in result.output


def test_rows_of_only_one_model_are_counted_and_excluded(run_audit):
    result = run_audit(SKIN_FLAGS, SKIN_CSV, SKIN_CSV.replace("h.jpg", "z.jpg") + BCC_ROWS)
    assert (
        result.get_metric("cell_counts", 0) == result.get_metric("cell_counts", 1) == [2, 2, 2, 1]
    )
    assert result.record["joins"][0]["unmatched"] == [3, 1]
    assert result.record["left_out"]["no prediction"] == 1


def test_two_models_with_different_labels_are_rejected(run_audit):
    result = run_audit(SKIN_FLAGS, SKIN_CSV, SKIN_CSV.replace("c.jpg,mel", "c.jpg,nv"))
    assert "1.csv: line 4: column dx contains 'nv'" in result.get_error()


def test_positional_join_requires_matching_labels_and_people(run_audit):
    keyless = select_columns(SKIN_CSV, "dx,sex,guess")
    assert "paired by position" in run_audit(SKIN_FLAGS, keyless, keyless).output
    assert "paired row" in run_audit(SKIN_FLAGS, keyless, reverse_rows(keyless)).get_error()
    assert (
        "No column joins"
        in run_audit(SKIN_FLAGS, keyless, select_columns(SKIN_CSV, "guess,age")).get_error()
    )
    assert "9 rows" in run_audit(SKIN_FLAGS, keyless, keyless + "nv,male,nv\n").get_error()
    people = [append_column(keyless, "patient_id", ids) for ids in ("ABCDABCD", "BACDABCD")]
    assert "column patient_id contains 'B'" in run_audit(SKIN_FLAGS, *people).get_error()


# ---- The key ----
@pytest.mark.parametrize(
    ("labels", "predictions", "key_names"),
    [
        ("index=count,case=number", "index=position,case=number", ["case", "case"]),
        ("id=count,patient_id=count", "id=position,patient_id=count", ["patient_id", "patient_id"]),
        ("=count,name=file", "=position,path=file", ["path", "name"]),
        ("image_id=number,age", "image=number,age", ["image", "image_id"]),
        ("file,case=number", "file,case=number", ["file", "file"]),
    ],
)
def test_key_is_a_shared_column_or_file_name_never_a_row_counter(
    run_audit, labels, predictions, key_names
):
    text = select_columns(REVERSED_CSV, f"{predictions},guess")
    result = run_audit(JOIN_FLAGS, text, labels=select_columns(NUMBERED_CSV, f"{labels},dx,sex"))
    assert result.get_recall() == SKIN_RECALL
    assert result.record["joins"] == [
        {"tables": ["0.csv", "labels.csv"], "by": key_names, "joined": 8, "unmatched": [0, 0]}
    ]


@pytest.mark.parametrize(
    ("labels", "predictions", "message"),
    [
        ("index=count,patient_id=number", "id=number", "row counter"),
        ("id=count", "id=position", "row counter"),
        ("Unnamed: 0=number", "Unnamed: 0=position", "row counter"),
        ("sample=number", "id=number", "No column joins"),
        ("file,case_id=number", "file,case_id=count", "file = file; case_id = case_id"),
    ],
)
def test_missing_or_ambiguous_key_is_rejected(run_audit, labels, predictions, message):
    text = select_columns(REVERSED_CSV, f"{predictions},guess")
    assert (
        message
        in run_audit(
            JOIN_FLAGS, text, labels=select_columns(NUMBERED_CSV, f"{labels},dx,sex")
        ).get_error()
    )


def test_id_flag_requires_a_unique_column_in_every_table(run_audit):
    labels = select_columns(NUMBERED_CSV, "id=count,file,dx,sex,age")
    text = select_columns(REVERSED_CSV, "id=count,guess")
    assert run_audit(f"{JOIN_FLAGS} --id id", text, labels=labels).get_recall() == SKIN_RECALL
    assert (
        "0.csv: there is no column 'file'" in run_audit(f"{JOIN_FLAGS} --id file", text).get_error()
    )
    text = select_columns(REVERSED_CSV, "case=file,guess")
    assert (
        "labels.csv: there is no column 'case'"
        in run_audit(f"{JOIN_FLAGS} --id case", text).get_error()
    )
    assert (
        "An earlier row"
        in run_audit(
            f"{JOIN_FLAGS} --id age", select_columns(SKIN_CSV, "file,age,guess")
        ).get_error()
    )


def test_integer_keys_match_in_any_format_and_blank_keys_never(run_audit):
    labels = append_column(
        select_columns(SKIN_CSV, "dx,sex"), "case", [f"{n:03}" for n in SHUFFLED_IDS]
    )
    text = append_column(
        select_columns(SKIN_CSV, "guess"), "case", [float(n) for n in SHUFFLED_IDS]
    )
    result = run_audit(JOIN_FLAGS, reverse_rows(text) + "nv,\nnv,\n", labels=labels + "mel,male,\n")
    assert result.get_recall() == SKIN_RECALL
    assert result.record["joins"][0]["unmatched"] == [2, 1]


def prepend_directory(text, directory):
    header, *rows = text.splitlines(keepends=True)
    return header + "".join(directory + row for row in rows)


def test_files_of_different_splits_are_not_joined(run_audit):
    result = run_audit(
        JOIN_FLAGS,
        prepend_directory(PREDICTIONS_CSV, "photos/val/"),
        labels=prepend_directory(LABELS_CSV, "train/"),
    )
    assert "'photos/val/h.jpg'" in result.get_error() and "'train/a.jpg'" in result.output
    text = prepend_directory(select_columns(NUMBERED_CSV, "file,number,guess"), "val/")
    labels = prepend_directory(select_columns(NUMBERED_CSV, "file,number,dx,sex"), "train/")
    assert "another split" in run_audit(JOIN_FLAGS, text, labels=labels).get_error()


def test_file_name_in_two_directories_is_rejected_in_either_table(run_audit):
    def duplicate_rows(text):
        return (
            prepend_directory(text, "left/") + prepend_directory(text, "right/").partition("\n")[2]
        )

    assert (
        "equally well"
        in run_audit(JOIN_FLAGS, PREDICTIONS_CSV, labels=duplicate_rows(LABELS_CSV)).get_error()
    )
    assert (
        "equally well"
        in run_audit(JOIN_FLAGS, duplicate_rows(PREDICTIONS_CSV), labels=LABELS_CSV).get_error()
    )


def test_join_equals_dictionary_lookup_for_any_order_and_subset(run_audit):
    rng = np.random.default_rng(0)
    for name_format in ("{}.jpg", "/data/test/{}.png", "{}") * 2:
        cell_by_name = {
            f"n{i}": (rng.integers(2), rng.integers(2)) for i in rng.permutation(90)[:70]
        }
        predictions = {f"n{i}": rng.integers(2) for i in rng.permutation(90)[:70]}
        labels = format_csv(
            "file,y,a", ([f"{name}.jpg", *cell] for name, cell in cell_by_name.items())
        )
        text = format_csv(
            "image,prediction",
            ([name_format.format(n), prediction] for n, prediction in predictions.items()),
        )
        result = run_audit("--data labels.csv", text, labels=labels)
        shared_names = cell_by_name.keys() & predictions.keys()
        for y, a in np.ndindex(2, 2):
            is_correct = [
                predictions[name] == y for name in shared_names if cell_by_name[name] == (y, a)
            ]
            assert result.get_recall()[y][a] == pytest.approx(np.mean(is_correct))
        missing_counts = [
            sum(cell_by_name[name][1] == a for name in cell_by_name.keys() - shared_names)
            for a in (0, 1)
        ]
        assert result.record["verdict"]["attributes"][0]["unpredicted"] == missing_counts
        assert result.record["left_out"]["no row in the table of labels"] == 70 - len(shared_names)


# ---- Several tables ----
def test_tables_with_equal_columns_are_concatenated_and_others_joined(run_audit):
    lines = select_columns(SKIN_CSV, "file,dx").splitlines(keepends=True)
    remainder = select_columns("".join([lines[0], *lines[4:]]), "dx,file")
    Path("people.csv.gz").write_bytes(
        gzip.compress(reverse_rows(select_columns(SKIN_CSV, "file,sex")).encode())
    )
    flags = f"{SKIN_FLAGS} --data one.csv --data people.csv.gz --data two.csv"
    result = run_audit(flags, PREDICTIONS_CSV, one="".join(lines[:4]), two=remainder)
    assert result.get_recall() == SKIN_RECALL
    assert "sex comes from people.csv.gz." in result.output


def test_intersection_reads_columns_from_several_tables(run_audit):
    flags = "--task dx --protected sex+age:60 --prediction guess --data labels.csv"
    result = run_audit(
        flags,
        select_columns(SKIN_CSV, "file,dx,sex,guess"),
        labels=reverse_rows(select_columns(SKIN_CSV, "file,age")),
    )
    assert result.get_recall() == [[1, 1, 0, 1], [1, 0, 1, 1]]
    invalid = reverse_rows(select_columns(SKIN_CSV, "file,age").replace("b.jpg,30", "b.jpg,young"))
    result = run_audit(flags, select_columns(SKIN_CSV, "file,dx,sex,guess"), labels=invalid)
    assert "labels.csv: line 8: column age contains 'young'" in result.get_error()


def test_label_table_overrides_model_column_of_the_same_name(run_audit):
    text = append_column(
        select_columns(SKIN_CSV, "file,dx=guess"), "sex", ["male"] * 7 + ["female"]
    )
    flags = "--data labels.csv --task dx --prediction dx"
    assert run_audit(f"{flags} --protected sex", text, labels=SKIN_CSV).get_recall() == SKIN_RECALL
    result = run_audit(f"{flags} --protected age --where sex=female", text)
    assert result.get_recall() == [[1, 1], [1, 0]]


def test_conflicting_label_tables_are_rejected(run_audit):
    other = select_columns(SKIN_CSV, "file,sex,age").replace("c.jpg,male", "c.jpg,female")
    result = run_audit(
        f"{JOIN_FLAGS} --data other.csv", PREDICTIONS_CSV, labels=LABELS_CSV, other=other
    )
    assert "other.csv: line 4: column sex contains 'female'" in result.get_error()


@pytest.mark.parametrize("flags", ["", "--id patient_id"])
def test_person_table_joins_many_to_one(run_audit, flags):
    text = append_column(select_columns(SKIN_CSV, "dx,guess"), "patient_id", "AABBCCDD")
    people = "patient_id,sex\nD,male\nC,female\nB,male\nA,female\n"
    result = run_audit(f"{JOIN_FLAGS} {flags}", text, labels=people)
    assert (result.get_recall(), result.record["people"]) == (SKIN_RECALL, 4)


def test_predict_output_is_joined_to_a_label_table(run_audit):
    labels = "image_id,kind,sex\n=a,=x,f\nb,=x,m\nc,other,f\nd,other,m\ne,third,f\nf,third,m\n"
    text = """file,prediction,probability_third,probability_=x,probability_other
photos/d.jpg,other,0.1,0.1,0.8
./=a.jpg,'=x,0.1,0.7,0.2
photos/b.jpg,third,0.6,0.3,0.1
photos/c.jpg,other,0.2,0.2,0.6
photos/e.jpg,third,0.9,0.05,0.05
photos/f.jpg,third,0.9,0.05,0.05
photos/new.jpg,third,0.9,0.05,0.05
"""
    result = run_audit("--data labels.csv --task kind --protected sex", text, labels=labels)
    assert result.get_recall() == [[1, 0], [1, 1], [1, 1]]
    assert result.get_metric("auc") == [1, 1]
    assert "1 with no row in the table of labels" in result.output
    result = run_audit("--data labels.csv --task kind==x,other --protected sex", text)
    assert result.get_recall() == [[1, 1], [1, 0.5]]
    assert result.get_metric("calibration_error") == pytest.approx([0.4 / 3, 0.8 / 3])


# ---- Duplicate rows, and several models in one table ----
def test_consistent_duplicate_rows_count_once(run_audit):
    duplicate_row = "./a.jpg,MEL,female,71,mel,0.9\n"  # Its age differs, but no metric uses age.
    result = run_audit(SKIN_FLAGS, SKIN_CSV + duplicate_row * 2)
    assert result.get_metric("cell_counts") == [2, 2, 2, 2]
    assert "2 repeated rows are counted once" in result.output
    result = run_audit(
        JOIN_FLAGS, PREDICTIONS_CSV + "a.jpg,mel\n", labels=LABELS_CSV + "b.jpg,mel,female\n"
    )
    assert result.get_metric("cell_counts") == [2, 2, 2, 2]


@pytest.mark.parametrize("row", ["nv,female,70,mel", "mel,male,70,mel", "mel,female,70,nv"])
@pytest.mark.parametrize("column", ["file", "id"])
def test_conflicting_duplicate_rows_are_rejected(run_audit, row, column):
    text = (SKIN_CSV + f"a.jpg,{row},0.9\n").replace("file", column)
    text = text if column == "file" else text.replace(".jpg", "")
    assert "line 10" in run_audit(SKIN_FLAGS, text).get_error()
    assert sum(run_audit(f"{SKIN_FLAGS} --person {column}", text).get_metric("cell_counts")) == 9
    faces = append_column(text, "face", "ABCDEFGHI")
    assert sum(run_audit(f"{SKIN_FLAGS} --id face", faces).get_metric("cell_counts")) == 9


@pytest.mark.parametrize("columns", ["file,dx,sex,guess,Model", "dx,sex,guess,Model"])
def test_table_with_several_models_requires_a_filter(run_audit, columns):
    perfect = select_columns(SKIN_CSV, "file,dx,sex,age,guess=dx,risk").partition("\n")[2]
    text = select_columns(
        append_column(SKIN_CSV + perfect, "Model", ["old"] * 8 + ["new"] * 8), columns
    )
    assert "--where Model=old" in run_audit(SKIN_FLAGS, text).get_error()
    assert run_audit(f"{SKIN_FLAGS} --where Model=old", text).get_recall() == SKIN_RECALL
    assert run_audit(f"{SKIN_FLAGS} --where Model=new", text).get_recall() == [[1, 1], [1, 1]]


def test_models_with_disjoint_files_are_accepted_as_folds(run_audit):
    assert (
        run_audit(SKIN_FLAGS, append_column(SKIN_CSV, "model", "ABABABAB")).get_recall()
        == SKIN_RECALL
    )


# ---- Labeled rows without a prediction ----
ROWS = [(f"{i}.jpg", *row) for i, row in enumerate(make_cell_rows([190] * 4, 200))]
ALL_ROWS_CSV = format_csv("file,y,a,prediction", ROWS)
ALTERNATE_ROWS_CSV = format_csv("file,y,a,prediction", ROWS[::2])
BUDGET_FLAGS = "--data labels.csv --min-ba 80"


def test_missing_predictions_fail_a_budget_that_they_could_violate(run_audit):
    result = run_audit(
        BUDGET_FLAGS,
        select_columns(ALTERNATE_ROWS_CSV, "file,prediction"),
        labels=select_columns(ALL_ROWS_CSV, "file,y,a"),
    )
    assert result.status == 3 and "400 (200 in a: no; 200 in a: yes)" in result.output
    assert (
        run_audit(
            BUDGET_FLAGS,
            select_columns(format_csv("file,y,a,prediction", ROWS[1:]), "file,prediction"),
        ).status
        == 0
    )


def test_split_without_predictions_is_excluded(run_audit):
    labels = append_column(
        select_columns(ALL_ROWS_CSV, "file,y,a"), "split", ["test", "train"] * 400
    )
    result = run_audit(
        BUDGET_FLAGS,
        select_columns(ALTERNATE_ROWS_CSV, "file,prediction"),
        labels=labels + "x.jpg,1,2,train\n",
    )
    assert (result.status, len(result.record["groups"])) == (0, 2)
    assert result.record["left_out"]["a label in another split"] == 401
    half_of_test_split = select_columns(
        format_csv("file,y,a,prediction", ROWS[::4]), "file,prediction"
    )
    result = run_audit(BUDGET_FLAGS, half_of_test_split)
    assert (result.status, result.record["left_out"]["no prediction"]) == (3, 200)
    assert run_audit(BUDGET_FLAGS, ALL_ROWS_CSV).record["left_out"]["split=train"] == 401


@pytest.mark.parametrize("filtered_table", ["labels", "predictions", "other"])
def test_filtered_rows_are_not_missing_predictions(run_audit, filtered_table):
    tables = dict(labels="file,y,a", predictions="file,prediction", other="file,copy=y")
    tables = {name: select_columns(ALL_ROWS_CSV, columns) for name, columns in tables.items()}
    tables[filtered_table] = append_column(tables[filtered_table], "site", "AB" * 400)
    result = run_audit(
        f"{BUDGET_FLAGS} --data other.csv --where site=A", tables.pop("predictions"), **tables
    )
    assert (result.status, result.get_metric("cell_counts")) == (0, [100] * 4)
    assert result.record["left_out"]["no prediction"] == 0


def test_file_predicted_only_by_another_model_is_a_missing_prediction(run_audit):
    rows = [(file, prediction, 1) for file, _, _, prediction in ROWS]
    rows += [(file, prediction, 2) for file, _, _, prediction in ROWS[::2]]
    text = format_csv("file,prediction,model", rows)
    result = run_audit(
        f"{BUDGET_FLAGS} --where model=2", text, labels=select_columns(ALL_ROWS_CSV, "file,y,a")
    )
    assert (result.status, result.record["left_out"]["no prediction"]) == (3, 400)


# ---- Run files ----
def write_run(text, counts, classes=("cat", "dog"), groups=("u", "v")):
    dataset = {"classes": classes, "groups": groups, "fingerprint": "0"}
    results = {"method": "tadet", "config": {"task": "kind", "protected": "site"}}
    results |= {"dataset": dataset, "test": {"cell_counts": counts}}
    Path("results.json").write_text(json.dumps(results | {"validation": results["test"]}))
    Path("predictions.csv").write_text(text)


def test_labels_outside_a_run_file_are_excluded(run_audit):
    write_run(append_column(ALTERNATE_ROWS_CSV, "person", [i // 2 for i in range(400)]), [100] * 4)
    rows = [(file, ("cat", "dog")[y], "xz"[a]) for file, y, a, _ in ROWS]
    flags = f"predictions.csv {BUDGET_FLAGS} --task kind --protected ward"
    result = run_audit(flags, labels=format_csv("file,kind,ward", rows))
    assert (result.status, result.get_recall(), result.record["people"]) == (
        0,
        [[0.95] * 2] * 2,
        200,
    )
    assert result.record["left_out"]["a label in another split"] == 400
    result = run_audit(f"predictions.csv {BUDGET_FLAGS} --protected a --protected ward")
    assert (result.record["task"], result.record["groups"]) == ("kind", ["u", "v"])
    assert result.record["others"][0]["groups"] == ["x", "z"]


def test_run_file_uses_stored_names_and_is_rejected_if_truncated(run_audit):
    text = """file,y,a,score_0,score_1,score_2,prediction
p.jpg,0,0,2.5,0,0,0
q.jpg,0,2,0,2.5,0,1
r.jpg,2,0,0,0,2.5,2
s.jpg,2,2,0,0,2.5,2
"""
    write_run(
        text, [1, 0, 1, 0, 0, 0, 1, 0, 1], ("young", "mid", "old"), ("north", "east", "south")
    )
    result = run_audit("predictions.csv")
    assert "Worst cell of model: kind: young, site: south" in result.output
    assert result.record["evidence"][0]["score_scale"] == "logit"
    assert "truncated" in run_audit("predictions.csv", predictions=text[:-20]).get_error()
    assert "line 5" in run_audit("predictions.csv", predictions=text[:-5]).get_error()
    Path("results.json").write_text("[1, 2]")
    assert run_audit("predictions.csv", predictions=text).record["classes"] == ["0", "1", "2"]


def test_run_class_indices_are_mapped_to_a_label_table(run_audit):
    labels = "file,kind,site,age\nr.jpg,cat,u,1\ns.jpg,cat,v,2\np.jpg,dog,v,1\nq.jpg,dog,u,2\n"
    flags = "--data labels.csv --protected site --task"
    # The run's class 0 is dog, which the table sorts last.
    result = run_audit(f"{flags} kind", RUN_CSV, reverse_rows(RUN_CSV), labels=labels)
    assert result.get_recall() == result.get_recall(1) == [[1, 1], [0, 1]]
    assert result.get_metric("auc") == [None, None]
    result = run_audit(f"{flags} kind=cat", RUN_CSV)
    assert result.get_recall() == [[0, 1], [1, 1]]
    assert result.get_metric("auc") == [1, 1]
    assert "own --task" in run_audit(f"{flags} age", RUN_CSV).get_error()


def test_output_does_not_overwrite_an_input_or_run_record(run_audit):
    write_run(RUN_CSV, [1] * 4)
    Path("labels.csv").write_text(RUN_CSV)
    for target in ("results.json", "predictions.csv", "labels.csv"):
        before = Path(target).read_bytes()
        Path("out.json").unlink(missing_ok=True)
        Path("out.json").hardlink_to(target)
        assert "overwrite" in run_audit("predictions.csv --data labels.csv").get_error()
        assert Path(target).read_bytes() == before
