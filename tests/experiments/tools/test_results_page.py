"""`tadet results` fills a page's tables from the runs of the commands that the page shows."""

import re
import shlex

import numpy as np
import pytest
from support import ROOT, slow

from experiments.commands.results import main
from experiments.console import format_percent
from experiments.runs import read_results
from experiments.tools.results_page import TABLE_PATTERN

PAPER_COLUMN = "| Paper's EO |\n| --- |\n| 15.9 |\n|  |\n| 14.8 |\n"


def parse_tables(text):
    """Return each layout's rows, as dictionaries."""
    tables = {}
    for layout, table in TABLE_PATTERN.findall(text):
        headings, _, *rows = (line[2:-2].split(" | ") for line in table.splitlines())
        tables[layout] = [dict(zip(headings, row, strict=True)) for row in rows]
    return tables


def test_method_without_a_model_has_no_standard_deviation(toy_models, build_argv, tmp_path):
    argv = [*build_argv(epochs=1), "--methods=mmd --betas 1e18 --finetune-lr 1e15"]
    page = tmp_path / "page.md"
    command = f"tadet compare {shlex.join(argv)} --seeds 0 1"
    page.write_text(f"```sh\n{command}\n```\n\n<!-- table: metrics -->\n")
    assert main([str(page)]) == 0
    rows = parse_tables(page.read_text("utf-8"))["metrics"]
    assert "±" in rows[0]["EO"]
    assert rows[-1]["EO"] == "undefined"


@slow
def test_comparison_fills_the_tables_and_other_text_is_preserved(toy_models, build_argv, tmp_path):
    argv = [*build_argv(epochs=1, finetune_epochs=1), "--seeds=0", "--methods=mmd --betas 2"]
    page = tmp_path / "page.md"
    page.write_text(
        f"# Page\n\n```sh\ntadet compare \\\n  {shlex.join(argv)}\n```\n\n"
        f"<!-- table: changes -->\n{PAPER_COLUMN}\n"
        "<!-- table: effects -->\n\n<!-- table: worst -->\n\n<!-- table: queries -->\n\n"
        "<!-- picture: Smiling-High_Cheekbones -->\n![A plot](curves.png)\n\nThe end.\n"
    )
    assert main([str(page)]) == 0
    text = page.read_text("utf-8")
    assert text.startswith("# Page\n") and text.endswith("\nThe end.\n")
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")

    tables = parse_tables(text)
    changes, worst = tables["changes"], tables["worst"]
    (baseline_directory,) = tmp_path.glob("runs/*/baseline-*")
    expected = read_results(baseline_directory)["test"]
    assert changes[0]["EO"] == worst[0]["EO"] == format_percent(expected["equalized_odds"])
    assert worst[0]["Worst cell"] == format_percent(expected["worst_group_accuracy"])
    assert changes[2]["EO change"] == worst[2]["EO change"] != ""
    assert [row["Paper's EO"] for row in changes] == ["15.9", "", "14.8"]
    assert [row["Weights"] for row in changes] == ["", "", "β = 2"]
    (effect,) = tables["effects"]
    assert effect["ΔBA change"] == changes[2]["ΔBA change"] != ""
    assert len(tables["queries"]) == 6


@slow
def test_debias_command_fills_its_table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    y, a = np.divmod(np.arange(400) % 4, 2)
    features = np.random.default_rng(0).normal(np.c_[2 * y, a])
    np.savetxt("data.csv", np.c_[y, a, features], "%g", ",", header="y,a,f1,f2", comments="")
    flags = "--data data.csv --task y --protected a --features f1,f2 --epochs 1 --max-eo 5"
    page = tmp_path / "page.md"
    page.write_text(f"```sh\ntadet debias {flags} --device cpu\n```\n<!-- table: debiased -->\n")
    assert main([str(page)]) == 0
    (row,) = parse_tables(page.read_text("utf-8"))["debiased"]
    (run_directory,) = tmp_path.glob("runs/*/debias-*")
    expected_eo = format_percent(read_results(run_directory)["test"]["equalized_odds"])
    assert row["Constraint"] == "`--max-eo 5`"
    assert row["Selected"].split()[0] == row["Its EO"].split()[0] == expected_eo
    assert row["Verdict"] in ("within", "beyond", "cannot tell")


def test_only_the_named_sections_are_rebuilt(tmp_path):
    text = f"# One\n\n```sh\necho runs\n```\n\n<!-- table: changes -->\n{PAPER_COLUMN}\n# Two\n"
    page = tmp_path / "page.md"
    page.write_text(text)
    assert main([str(page), "Two"]) == 0
    assert page.read_text() == text


@pytest.mark.parametrize(
    ("text", "sections", "message"),
    [
        ("```sh\necho runs\n```\n<!-- table: changes -->\n", [], "not: echo runs"),
        ("```sh\ntadet compare --seed 1\n```\n<!-- table: changes -->\n", [], "invalid flags"),
        ("<!-- table: changes -->\n", [], "no ```sh block"),
        ("<!-- table: other -->\n", [], "no layout other"),
        ("# One\n", ["Two"], "no heading Two"),
    ],
)
def test_invalid_page_is_rejected_and_unchanged(tmp_path, capsys, text, sections, message):
    page = tmp_path / "page.md"
    page.write_text(text)
    assert main([str(page), *sections]) == 1
    assert message in capsys.readouterr().err
    assert page.read_text() == text


def test_readme_quotes_only_intervals_from_the_results_page():
    readme = re.sub(r"```.*?```", "", (ROOT / "README.md").read_text("utf-8"), flags=re.DOTALL)
    page = (ROOT / "docs/results.md").read_text("utf-8")
    intervals = re.findall(r"[-+][\d.]+ \[[-+][\d.]+, [-+][\d.]+\]", readme)
    assert intervals
    assert [interval for interval in intervals if interval not in page] == []
