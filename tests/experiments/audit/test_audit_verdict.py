"""The terminal, the JSON, the page and the exit status, which show one verdict."""

import html
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from audit_tables import (
    SKIN_CSV,
    SKIN_FLAGS,
    append_column,
    format_csv,
    make_cell_rows,
    select_columns,
)
from support import ROOT

import data
from experiments import console
from experiments.audit import loading
from experiments.commands import audit as command
from experiments.stats.text_report import DEFINITIONS

HEADER = "y,a,prediction"
# The recall of the positives is 90 and 70, and of the others 100: an EO of 10 and a BA of 90.
UNFAIR_CSV = format_csv(HEADER, make_cell_rows([400, 400, 360, 280], 400))
FAIR_CSV = format_csv(HEADER, make_cell_rows([400, 400, 360, 360], 400))


def read_page_text():
    return html.unescape(re.sub("<.*?>", "", Path("page.html").read_text("utf-8")))


@pytest.mark.parametrize(
    ("budget", "status", "verdict"),
    [
        ("--max-eo 20", 0, "within"),
        ("--max-eo 20 --strict", 0, "within"),
        ("--max-eo 10", 0, "cannot tell"),
        ("--max-eo 10 --strict", 3, "cannot tell"),
        ("--max-eo 9", 3, "cannot tell"),
        ("--max-eo 2", 3, "beyond"),
        ("--min-recall 75", 0, "within"),
        ("--min-recall 80", 0, "cannot tell"),
        ("--min-recall 90", 3, "beyond"),
        ("--min-group-recall 75", 3, "beyond"),
        ("--min-ba 85", 0, "within"),
        ("--min-ba 95", 3, "beyond"),
    ],
)
def test_budget_outcome_depends_on_estimate_and_interval(run_audit, budget, status, verdict):
    result = run_audit(budget, UNFAIR_CSV)
    assert (result.status, result.record["budgets"][0]["verdict"]) == (status, verdict)
    assert result.record["verdict"]["met"] == (status == 0)
    assert result.output.startswith(console.wrap_sentences(result.record["verdict"]["sentences"]))


def test_degenerate_model_fails_any_budget(run_audit):
    result = run_audit("--max-eo 5", format_csv(HEADER, make_cell_rows([400, 400, 0, 0], 400)))
    assert (result.status, result.get_metric("equalized_odds")) == (3, 0)
    assert "--balance" not in result.output + str(result.record)
    assert run_audit("--max-eo 100", format_csv(HEADER, make_cell_rows([400] * 3, 400))).status == 3


def test_change_budgets_compare_second_file_with_first(run_audit):
    assert run_audit("--max-eo-rise 2", FAIR_CSV, UNFAIR_CSV).status == 3
    assert run_audit("--max-eo-rise 2", UNFAIR_CSV, FAIR_CSV).status == 0
    assert run_audit("--max-ba-drop 2", FAIR_CSV, UNFAIR_CSV).status == 3
    assert run_audit("--max-ba-drop 8", FAIR_CSV, UNFAIR_CSV).status == 0


@pytest.mark.parametrize("order", [("a", "b"), ("b", "a")])
def test_each_attribute_has_its_own_rows_and_must_pass(run_audit, order):
    text = append_column(UNFAIR_CSV, "b", ["?"] * 10 + list("uv" * 795))
    result = run_audit("--max-eo 5 --protected {} --protected {}".format(*order), text)
    assert result.status == 3
    records = {record["protected"]: record for record in [result.record, *result.record["others"]]}
    assert tuple(records) == order
    assert [records[name]["budgets"][0]["met"] for name in "ab"] == [False, True]
    assert [records[name]["left_out"]["an unknown group"] for name in "ab"] == [0, 10]
    assert [sum(records[name]["models"][0]["cell_counts"]) for name in "ab"] == [1600, 1590]


def test_unit_follows_the_data_and_definitions_and_leakage_need_verbose(run_audit):
    result = run_audit("--html page.html", UNFAIR_CSV)
    assert "image" not in result.output + str(result.record) + read_page_text()
    verbose_output = run_audit("--verbose", UNFAIR_CSV).output
    for phrase in (DEFINITIONS[0], "Model leakage"):
        assert phrase in verbose_output and phrase not in result.output
    assert DEFINITIONS[0] in result.record["definitions"]
    assert result.record["evidence"][0]["leakage"]["dataset"] < 0.55
    assert result.output.index("Verdict") < result.output.index("PPV") < result.output.index("ΔBA")
    assert "on 8 images" in run_audit(SKIN_FLAGS, SKIN_CSV).output


# ---- People ----
PERSON_ROWS = [(*row, f"MRN-{i}") for i, row in enumerate(make_cell_rows([32] * 4, 40))]


def get_interval_widths(result):
    """Return the interval widths of BA and of one cell's recall, and the noise floor."""
    evidence = result.record["evidence"][0]
    intervals = [evidence["intervals"]["balanced_accuracy"], evidence["recall_intervals"][0][0]]
    return np.array([high - low for _, low, high in intervals] + [evidence["noise_floor"]])


@pytest.mark.parametrize(("column", "flags"), [("Patient ID", ""), ("who", "--person who")])
def test_repeated_rows_of_a_person_do_not_narrow_intervals(run_audit, column, flags):
    expected_widths = get_interval_widths(
        run_audit(flags, format_csv(f"{HEADER},{column}", PERSON_ROWS))
    )
    tenfold = format_csv(f"{HEADER},{column}", PERSON_ROWS * 10)
    result = run_audit(flags, tenfold)
    assert get_interval_widths(result) == pytest.approx(expected_widths, rel=0.12)
    assert f"on 1,600 rows of 160 people (by {column})" in result.output
    assert get_interval_widths(run_audit("--person none", tenfold)) == pytest.approx(
        expected_widths / 10**0.5, rel=0.15
    )


def test_change_interval_uses_person_column_of_label_table(run_audit):
    def compute_change_width(copies):
        rows = [(f"{i}.jpg", *row) for i, row in enumerate(PERSON_ROWS * copies)]
        text = format_csv(f"file,{HEADER},patient", rows)
        models = select_columns(text, "file,prediction"), select_columns(text, "file,prediction=y")
        result = run_audit(
            "--data labels.csv", *models, labels=select_columns(text, "file,y,a,patient")
        )
        _, low, high = result.record["change"]["balanced_accuracy"]
        return high - low

    assert compute_change_width(10) == pytest.approx(compute_change_width(1), rel=0.2)


def test_page_and_json_omit_person_identifiers(run_audit):
    rows = [(f"{row[-1]}-{i}.jpg", *row) for i, row in enumerate(PERSON_ROWS * 2)]
    text = format_csv(f"file,{HEADER},patient_id", [*rows, rows[0]])
    person_list = ",".join(row[-1] for row in PERSON_ROWS[1:])
    for where in (f"--where patient_id={person_list}", f"--where=patient_id={person_list}"):
        flags = f"--data labels.csv --html page.html --max-eo 5 {where}"
        result = run_audit(flags, select_columns(text, "file,prediction"), labels=text)
        assert result.record["people"] == 159
        assert "MRN" not in str(result.record) + read_page_text()


# ---- The page ----
def test_page_contains_verdict_warnings_and_command(run_audit):
    texts = [
        text.replace(HEADER, "y,site,prediction") + "1,unknown,1\n"
        for text in (FAIR_CSV, UNFAIR_CSV)
    ]
    texts = [text + "1,2,1\n" * 40 + "0,2,0\n" * 40 for text in texts]
    flags = "--protected=site=1 --max-eo=5 --html=page.html"
    result = run_audit(flags, *texts)
    assert result.status == 3
    assert result.record["verdict"]["sentences"][1] in read_page_text()
    for phrase in ("paired by position", "can hide gaps among them", "site=1 is unknown"):
        assert phrase in read_page_text()
    assert f"tadet audit 0.csv 1.csv --json out.json {flags}" in read_page_text()


def test_run_file_audit_reports_run_warnings(run_audit):
    stored = ROOT / "tests/released/0.2.0/stored/Smiling-Male/tadet-seed0-5b5e2f6971"
    shutil.copytree(stored, "run")
    results = Path("run/results.json")
    extra_keys = '{"diverged": "It diverged.", "infers_group": true,'
    results.write_text(
        results.read_text().replace('"diverged"', '"old"').replace("{", extra_keys, 1)
    )
    assert run_audit("run/validation.csv --html page.html").record["task"] == "Smiling"
    for phrase in ("synthetic images", "run that diverged", "model selection", "infers"):
        assert phrase in read_page_text()


def test_synthetic_marker_matches_the_core():
    assert loading.SYNTHETIC_MARKER == data.SYNTHETIC_MARKER


# ---- Flags ----
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--task dxx --protected sex", "are: dx"),
        ("--task dx --protected sex+agee:60", "are: age"),
        ("--task dx", "--protected"),
        ("--task dx --protected dx=mel", "--protected dx=mel"),
        (f"{SKIN_FLAGS} --max-eo nan", "--max-eo is in percent"),
        (f"{SKIN_FLAGS} --min-ba 0.9", "write 90"),
        (f"{SKIN_FLAGS} --min-recall 50", "--task dx=VALUE"),
        (f"{SKIN_FLAGS} --max-eo-rise 1", "require two files"),
        (f"{SKIN_FLAGS} --person who", "--person: 0.csv has no column 'who'"),
        (f"{SKIN_FLAGS} --person sex", "--person sex must differ"),
        (f"{SKIN_FLAGS} --where split=test", "--where: 0.csv has no column 'split'"),
        (f"{SKIN_FLAGS} --html 0.csv", "ends in .html"),
        (f"{SKIN_FLAGS} --data missing.csv", "missing.csv"),
    ],
)
def test_error_names_the_invalid_flag(run_audit, flags, message):
    assert message in run_audit(flags, SKIN_CSV).get_error()


@pytest.mark.skipif(not shutil.which("sh"), reason="The documented command needs a POSIX shell.")
def test_documented_ci_command_fails_only_on_a_regression(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    section = (ROOT / "docs/audit.md").read_text("utf-8").split("## Gate a release")[1]
    shell_command = re.search(r"```sh\n(.*?)```", section, re.S)[1]
    # The shell splits the arguments, and the command then runs in this process.
    script = 'tadet() { printf "%s\\n" "$@"; }\n' + shell_command
    arguments = subprocess.run(
        ["sh", "-c", script], capture_output=True, text=True, check=True
    ).stdout
    assert shlex.split(shell_command)[:2] == ["tadet", "audit"]

    def write_table(name, correct_counts, keep=slice(None)):
        rows = []
        for i, (y, a, prediction) in enumerate(make_cell_rows(correct_counts, 2000)):
            rows.append([f"{i}.jpg", ("nv", "mel")[y], "fm"[a], 30 + 40 * (i % 2), prediction])
        text = format_csv("file,dx,sex,age,prediction", rows[keep])
        columns = "file,dx,sex,age" if name == "labels" else "file,prediction"
        Path(f"{name}.csv").write_text(select_columns(text, columns))

    write_table("labels", [0] * 4)
    write_table("released", [1800] * 4)
    for correct_counts, keep, status in [
        ([1810] * 4, slice(None), 0),
        ([1900, 1900, 1900, 1500], slice(None), 3),  # Less fair.
        ([1600] * 4, slice(None), 3),  # Less accurate.
        ([1800] * 4, slice(0, 7000), 3),  # Some predictions are missing.
    ]:
        write_table("candidate", correct_counts, keep)
        assert command.main(arguments.splitlines()[1:]) == status
