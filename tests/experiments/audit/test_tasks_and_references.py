"""Several tasks in one audit, the Overall row, and differences from a reference group."""

import csv

import numpy as np
import polars as pl
import pytest
from audit_tables import format_csv, make_cell_rows

import tadet


def sample_findings(row_count=600):
    rng = np.random.default_rng(0)
    columns = {
        "sex": rng.choice(["f", "m"], row_count),
        "site": rng.choice(["Overall", "north", "M"], row_count),
        "split": rng.choice(["val", "test"], row_count),
    }
    for index, name in enumerate(["edema", "mass"]):
        columns[name] = rng.integers(2, size=row_count)
        columns[f"p_{name}"] = rng.normal(2 * columns[name] + 3 * index)
    table = pl.DataFrame(columns)
    return table.with_columns(mass=pl.when(pl.int_range(row_count) >= 50).then("mass"))


TABLE = sample_findings()
TASKS = ["--task edema --score p_edema", "--task mass --score p_mass"]


def audit_edema(**options):
    options = {"sensitive_features": TABLE.select("sex", "site"), **options}
    return tadet.audit(TABLE["edema"], TABLE["p_edema"] > 1, **options)


# ---- Several tasks ----
def test_each_task_has_the_rows_threshold_and_results_of_its_own_audit(run_audit):
    flags = "--protected sex --threshold youden --table rates.csv"
    singles = [run_audit(f"{flags} {task}", TABLE.write_csv()).record for task in TASKS]
    result = run_audit(f"{flags} {' '.join(TASKS)}", TABLE.write_csv())
    for single, record in zip(singles, [result.record, *result.record["others"]], strict=True):
        for key in ("task", "left_out", "models", "evidence"):
            assert record[key] == single[key]
    assert singles[0]["left_out"]["an unknown class"] < singles[1]["left_out"]["an unknown class"]
    assert result.output.count("Verdict") == 1
    with open("rates.csv", newline="") as file:
        assert [row["task"] for row in csv.DictReader(file)] == ["edema"] * 4 + ["mass"] * 4


def test_python_pairs_tasks_by_name_or_position():
    options = dict(y_true=TABLE.select("edema", "mass"), sensitive_features=TABLE["sex"])
    by_position = tadet.audit(**options, score=TABLE.select("p_edema", "p_mass"), threshold=[1, 4])
    scores = {"mass": TABLE["p_mass"], "edema": TABLE["p_edema"]}
    by_name = tadet.audit(**options, score=scores, threshold={"mass": 4, "edema": 1})
    assert str(by_name) == str(by_position)
    expected = ((TABLE["p_mass"] > 4) == (TABLE["mass"] == 1)).mean()
    assert by_name.to_dict()["others"][0]["models"][0]["accuracy"] == pytest.approx(expected)
    with pytest.raises(ValueError, match="score has 1"):
        tadet.audit(**options, score=TABLE["p_mass"], threshold=1)


@pytest.mark.parametrize("budget", [{"min_recall": 0.785}, {"min_group_recall": 0.76}])
def test_failure_is_corrected_for_the_number_of_tasks(budget):
    y, a, prediction = np.transpose(make_cell_rows([450, 450, 355, 395], 500))

    def get_outcome(task_count):
        columns = [np.tile(values[:, None], task_count) for values in (y, prediction)]
        return tadet.audit(*columns, sensitive_features=a, **budget).verdict.all_results[0].outcome

    assert [get_outcome(1), get_outcome(8)] == ["beyond", "cannot tell"]


def test_one_failing_task_fails_the_audit_and_is_named(run_audit):
    flags = f"--protected sex {' '.join(TASKS)} --threshold 1 --threshold 9 --max-eo 30"
    result = run_audit(flags, TABLE.write_csv())
    assert result.status == 3
    assert [entry["met"] for entry in result.record["verdict"]["attributes"]] == [True, False]
    assert "the model for mass almost never" in result.output


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--task edema --task mass", "its own --score"),
        ("--task edema --task mass --score p_mass", "one --score for each --task"),
        (f"{TASKS[0]} {TASKS[0]}", "once"),
        (f"{TASKS[0]} --task EDEMA --score p_mass", "twice"),
    ],
)
def test_tasks_must_pair_with_their_scores(run_audit, flags, message):
    flags = f"--protected sex --threshold 0 {flags}"
    assert message in run_audit(flags, TABLE.write_csv()).get_error()


# ---- The Overall row ----
def test_overall_row_includes_unknown_groups_and_is_in_no_gap():
    y, a, prediction = np.transpose(make_cell_rows([40, 40, 40, 40], 50))
    groups = [*a, *[None] * 100]
    result = tadet.audit([*y, *[1] * 100], [*prediction, *[0] * 100], sensitive_features=groups)
    (rates,) = result.to_dict()["evidence"][0]["rates"]
    assert rates["overall"] == {"people": 300, "rows": 300, "positives": 200}
    assert rates["recall"]["overall"][0] == 0.4
    assert rates["recall"]["gap"][0] == 0


def test_group_named_overall_is_distinct_from_the_overall_row():
    pytest.importorskip("pandas")
    result = audit_edema(sensitive_features=TABLE["site"])
    for frame in (result.to_frame(), result.to_frame(every_rate=True)):
        kinds = dict(zip(frame["group"], frame["kind"], strict=True))
        assert (kinds["Overall"], kinds["Overall (all groups)"]) == ("group", "overall")


# ---- Reference groups ----
@pytest.mark.parametrize(
    ("reference", "expected"),
    [("m", ["m", None]), ("NORTH", [None, "north"]), ({"sex": "F", "site": "m"}, ["f", "M"])],
)
def test_reference_applies_to_the_attribute_that_has_it(reference, expected):
    evaluations = audit_edema(reference=reference).verdict.evaluations
    indices = [(e.names.groups, e.reference_index) for e in evaluations]
    assert [None if index is None else groups[index] for groups, index in indices] == expected


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--reference nroth", "site=north"),
        ("--reference sex=north", "is not a group"),
        ("--reference m --reference f", "two reference groups"),
        (
            "--reference yes --protected p_mass:4+mass --protected split=val --protected mass",
            "ambig",
        ),
    ],
)
def test_invalid_reference_is_an_error(run_audit, flags, message):
    flags = f"{TASKS[0]} --threshold 1 --protected sex --protected site {flags}"
    assert message in run_audit(flags, TABLE.write_csv()).get_error()


def test_difference_has_the_interval_of_two_proportions(run_audit):
    text = format_csv("y,a,prediction", make_cell_rows([800, 700, 800, 800], 1000))
    result = run_audit("--reference 0", text)
    margin = 1.96 * np.sqrt((0.2 * 0.8 + 0.3 * 0.7) / 1000)
    differences = result.record["evidence"][0]["rates"][0]["fpr"]["differences"]
    assert differences[1] == pytest.approx([0.1, 0.1 - margin, 0.1 + margin], abs=0.004)
    assert "yes − no" in result.output


# ---- Error rates and F1 ----
@pytest.mark.parametrize(
    ("limit", "verdict"), [(40, "within"), (29, "cannot tell"), (25, "beyond")]
)
def test_maximum_of_an_error_rate_mirrors_the_minimum_of_its_complement(run_audit, limit, verdict):
    text = format_csv("y,a,prediction", make_cell_rows([800, 700, 800, 800], 1000))
    result = run_audit(f"--at-most fpr={limit} --at-least specificity={100 - limit}", text)
    minimum, maximum = result.record["budgets"]
    assert maximum["verdict"] == minimum["verdict"] == verdict
    assert maximum["more_people"] == minimum["more_people"]
    assert maximum["estimate"] == pytest.approx(1 - np.take(minimum["estimate"], [0, 2, 1]))


@pytest.mark.parametrize(
    ("budget", "message"),
    [({"at_least": {"fnr": 0.1}}, "takes at_most"), ({"at_most": {"f1": 0.9}}, "takes at_least")],
)
def test_constraint_in_the_wrong_direction_is_an_error(budget, message):
    with pytest.raises(ValueError, match=message):
        audit_edema(**budget)


def test_f1_without_positives_is_zero_or_undefined():
    y, prediction = [1, 0, 0, 0, 0, 0], [1, 0, 1, 0, 0, 0]
    result = tadet.audit(y, prediction, sensitive_features=list("aabbcc"), at_least={"f1": 0.0})
    groups = result.to_dict()["evidence"][0]["rates"][0]["f1"]["groups"]
    assert [value for value, _, _ in groups] == [1, 0, None]
    assert result.met is False


def test_audit_returns_an_editable_figure():
    figure = audit_edema(score=TABLE["p_edema"]).plot("roc")
    assert type(figure).__name__ == "Figure" and figure.axes
