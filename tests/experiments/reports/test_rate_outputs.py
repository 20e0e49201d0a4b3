"""The files of --table and --figure contain the audit's numbers, and keep any name as text."""

import csv
import shutil
import subprocess
from xml.etree import ElementTree

import numpy as np
import pytest
from support import ROOT

import tadet
from experiments.commands import audit as audit_command
from experiments.commands import report as report_command
from experiments.reports.latex import escape_latex

GROUP_NAMES = ["=1+1", r"\input{x} 5% $&#_^~$", "<script>&amp;</script>", "[a]\x0b|b", "*é"]
SVG = "{http://www.w3.org/2000/svg}"


@pytest.fixture(scope="module")
def audit():
    rng = np.random.default_rng(0)
    y = rng.integers(2, size=600)
    score = 1 / (1 + np.exp(rng.normal(1 - 2 * y)))
    groups = {"si}te": rng.choice(GROUP_NAMES, 600).tolist(), "sex": rng.choice(["f", "m"], 600)}
    budget = dict(at_least={"specificity": 0.6}, max_gap={"selection": 0.2})
    return tadet.audit(y, score=score, threshold=0.5, sensitive_features=groups, **budget)


def test_csv_equals_json_and_has_no_formula(audit, tmp_path):
    audit.write_table(tmp_path / "rates.csv")
    with open(tmp_path / "rates.csv", newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    assert [row["kind"] for row in rows] == ["group"] * 5 + [
        "overall",
        "gap",
        "group",
        "group",
        "overall",
        "gap",
    ]
    assert {row["group"] for row in rows[:5]} == {"'=1+1", *GROUP_NAMES[1:]}
    (expected,) = audit.to_dict()["others"][0]["evidence"][0]["rates"]
    npv = [[float(row[f"npv{suffix}"]) for suffix in ("", "_low", "_high")] for row in rows[7:]]
    assert npv == [*expected["npv"]["groups"], expected["npv"]["overall"], expected["npv"]["gap"]]
    assert [int(row["positives"]) for row in rows[7:9]] == expected["positives"]


def test_forest_plot_labels_every_group_and_limit(audit, tmp_path):
    audit.write_figure(tmp_path / "forest.svg")
    document = ElementTree.parse(tmp_path / "forest.svg")
    assert not list(document.iter(SVG + "script"))
    texts = {element.text for element in document.iter(SVG + "text")}
    assert {*GROUP_NAMES[:3], "f", "m", "at least 60", "at most 20"} <= texts


def test_latex_escapes_commands_in_names(audit, tmp_path):
    audit.write_table(tmp_path / "rates.tex")
    table = (tmp_path / "rates.tex").read_text("utf-8")
    assert r"\input" not in table
    assert r"5\% \$\&\#\_" in table
    assert table.count("{") - table.count(r"\{") == table.count("}") - table.count(r"\}")


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex on PATH")
def test_latex_compiles_without_packages_and_fits_the_page(tmp_path):
    names = [
        *GROUP_NAMES,
        "Άνδρες",
        "Γυναίκες",
        "Łódź Będzin",
        "Nguyễn Hải",
        "Ọ̀yọ́",
        "Þór",
        "Universitätsklinikum_Schleswig_Holstein",
    ]
    y, score, groups = np.random.default_rng(0).integers([2, 100, len(names)], size=(600, 3)).T
    options = dict(sensitive_features=np.array(names)[groups], reference=names[-1])
    tadet.audit(y, score=score / 100, threshold=0.5, **options).write_table(tmp_path / "rates.tex")
    document = r"\documentclass{article}\begin{document}\noindent\input{rates}\end{document}"
    (tmp_path / "paper.tex").write_text(document)
    command = ["pdflatex", "-halt-on-error", "-no-shell-escape", "paper.tex"]
    log = subprocess.run(command, cwd=tmp_path, capture_output=True, check=True).stdout
    assert b"Overfull" not in log
    assert b"Missing character" not in (tmp_path / "paper.log").read_bytes()


def test_greek_and_stacked_accents_become_commands():
    assert escape_latex("Άβ ệ") == r"$\acute{\mbox{A}}$$\beta$ $\hat{\mbox{\d{e}}}$"
    assert escape_latex("e\u0301 й 中") == "é й 中"


def test_latex_replaces_only_an_earlier_table(audit, tmp_path):
    path = tmp_path / "rates.tex"
    for _ in range(2):
        audit.write_table(path)
    path.write_text(path.read_text("utf-8") + "A paragraph of the paper.\n", "utf-8")
    with pytest.raises(ValueError, match="would overwrite"):
        audit.write_table(path)


def test_audit_and_report_write_equal_tables_and_preserve_their_input(tmp_path, capsys):
    stored_run = ROOT / "tests/released/0.2.0/stored/Smiling-Male/baseline-seed0-cf3363549b"
    run_directory = shutil.copytree(stored_run, tmp_path / "run")
    predictions_path = run_directory / "predictions.csv"
    expected_predictions = predictions_path.read_bytes()
    table_path = tmp_path / "new/rates.csv"
    figure_path = tmp_path / "new/forest.svg"
    tables = []
    for command, source in [(audit_command, predictions_path), (report_command, run_directory)]:
        assert command.main([str(source), f"--table={table_path}", f"--figure={figure_path}"]) == 0
        tables.append([line.split(",")[1:] for line in table_path.read_text().splitlines()])
        assert figure_path.read_text("utf-8").startswith("<svg")
        assert command.main([str(source), f"--table={predictions_path}"]) == 1
        assert command.main([str(source), f"--figure={tmp_path / 'forest.jpg'}"]) == 1
        assert ".svg" in capsys.readouterr().err
        shutil.rmtree(tmp_path / "new")
    assert tables[0] == tables[1]
    assert predictions_path.read_bytes() == expected_predictions
