"""Each renderer of the table model keeps a user's text as text."""

import csv
import io

from experiments.reports.tables import ReportTable

TABLE = ReportTable(["Name", "EO"], [["a|b_c & 5%", "1.5"]], "By *sex*", text_columns=["Name"])


def test_csv_has_every_key_and_no_formula():
    records = [{"name": "=1+1", "change": -0.25}, {"name": "a,\rb", "count": 3}]
    content = ReportTable.from_records(records).to_csv()
    assert list(csv.reader(io.StringIO(content, newline=""))) == [
        ["name", "change", "count"],
        ["'=1+1", "-0.25", ""],
        ["a,\rb", "", "3"],
    ]


def test_markdown_is_escaped_and_aligned():
    assert TABLE.to_markdown().splitlines() == [
        r"**By \*sex\***",
        "",
        "| Name | EO |",
        "| --- | ---: |",
        r"| a\|b\_c & 5% | 1.5 |",
    ]


def test_latex_is_escaped_and_aligned():
    lines = TABLE.to_latex().splitlines()
    assert lines[0] == r"\begin{tabular}{lr}"
    assert r"a$|$b\_c \& 5\% & 1.5 \\" in lines
