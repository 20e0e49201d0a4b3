"""Every label sheet joins back, by the commands that `tadet slices` prints."""

import csv
import json
import shlex
from pathlib import Path

import numpy as np
import pytest

from experiments import cli
from experiments.commands import debias as debias_command
from experiments.debias.run import load_inputs

ROW_COUNT = 600
ROWS = np.arange(ROW_COUNT)
Y_TRUE = ROWS % 2
Y_PRED = Y_TRUE ^ (ROWS % 7 == 0)
GROUPS = np.array(["u", "v"])[ROWS // 4 % 2]
FEATURES = np.random.default_rng(0).normal(size=(ROW_COUNT, 2)).round(5)
SEARCH = "tadet slices predicted.csv --features f1,f2"
KEY_COLUMNS = {
    "file": {"file": [f"{row}.jpg" for row in ROWS]},
    "image_id": {"image_id": [f"ISIC_{row}" for row in ROWS]},
    "unique_patient": {"patient_id": [f"P{row}" for row in ROWS]},
    "repeated_patient": {"patient_id": [f"P{row // 2 * 2}" for row in ROWS]},
    "counter": {"id": ROWS},
    "no_key": {},
}


def write_csv(path, **columns):
    with open(path, "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([columns, *zip(*columns.values(), strict=True)])


def write_predictions(**columns):
    features = {"f1": FEATURES[:, 0], "f2": FEATURES[:, 1]}
    write_csv("predicted.csv", **columns, y=Y_TRUE, prediction=Y_PRED, **features)


def fill_sheet(path, blank_period=ROW_COUNT):
    """Enter the true groups except in every nth row, and return the labeled rows of the table."""
    with open(path, newline="", encoding="utf-8-sig") as file:
        (key_name, _), *records = csv.reader(file)
    keys = [key for key, _ in records]
    rows = [int("".join(filter(str.isdigit, key))) for key in keys]
    groups = ["" if (i + 1) % blank_period == 0 else GROUPS[row] for i, row in enumerate(rows)]
    write_csv(path, **{key_name: keys, "group": groups})
    return [row for row, group in zip(rows, groups, strict=True) if group]


@pytest.fixture
def run_tadet(tmp_path, monkeypatch, capsys):
    """A function that runs a command line successfully, and returns the commands that it prints."""
    monkeypatch.chdir(tmp_path)

    def run_command(command_line):
        assert cli.main(shlex.split(command_line)[1:]) == 0
        lines = capsys.readouterr().out.splitlines()
        return [line for line in lines if line.startswith("  tadet ")]

    return run_command


def assert_groups_are_joined(run_tadet, commands, rows):
    """Check that the audit and debias `commands` find the true group of exactly `rows`."""
    audit_line, debias_line = commands
    run_tadet(f"{audit_line} --json audit.json")
    (model,) = json.loads(Path("audit.json").read_text())["models"]
    is_labeled = np.isin(ROWS, rows)
    is_correct = Y_TRUE == Y_PRED
    cells = [[is_labeled & (k == Y_TRUE) & (g == GROUPS) for g in "uv"] for k in (0, 1)]
    expected = [[is_correct[cell].mean() for cell in class_cells] for class_cells in cells]
    np.testing.assert_allclose(model["recall"], expected)

    argv = shlex.split(debias_line)[2:]
    config = debias_command.build_config(debias_command.build_parser().parse_args(argv), argv)
    samples = load_inputs(config).samples
    attribute = samples.attributes[0]
    actual = np.array([*attribute.categories, ""])[attribute.codes]
    assert actual.tolist() == np.where(is_labeled, GROUPS, "")[samples.row_indices].tolist()


@pytest.mark.parametrize("key", KEY_COLUMNS)
def test_two_sheets_with_blank_groups_join_back(run_tadet, key):
    write_predictions(**KEY_COLUMNS[key])
    run_tadet(f"{SEARCH} --label-sheet first.csv --sheet-size 100")
    rows = fill_sheet("first.csv", blank_period=5)
    commands = run_tadet(f"{SEARCH} --data first.csv --label-sheet second.csv --sheet-size 100")
    rows += fill_sheet("second.csv", blank_period=7)
    assert len(set(rows)) == 80 + 86
    if key == "repeated_patient":
        rows += [row + 1 for row in rows]
    assert_groups_are_joined(run_tadet, commands, rows)


def test_row_numbers_count_the_rows_before_the_filter(run_tadet):
    write_predictions(site=np.where(ROWS < 100, "old", "new"))
    np.save("x.npy", FEATURES)
    search = "tadet slices predicted.csv --features x.npy --where site=new --label-sheet sheet.csv"
    commands = run_tadet(search)
    rows = fill_sheet("sheet.csv")
    assert min(rows) >= 100
    assert_groups_are_joined(run_tadet, commands, rows)


def test_sheet_joins_to_a_separate_table_of_classes(run_tadet):
    keys = KEY_COLUMNS["image_id"]
    write_csv("predicted.csv", **keys, prediction=Y_PRED, f1=FEATURES[:, 0], f2=FEATURES[:, 1])
    write_csv("labels.csv", **keys, label=Y_TRUE)
    commands = run_tadet(f"{SEARCH} --data labels.csv --label-sheet sheet.csv")
    assert_groups_are_joined(run_tadet, commands, fill_sheet("sheet.csv"))


def test_printed_debias_command_fits_a_model(run_tadet):
    write_predictions()
    _, debias_line = run_tadet(f"{SEARCH} --label-sheet sheet.csv")
    fill_sheet("sheet.csv")
    run_tadet(f"{debias_line} --epochs 1")
    assert list(Path("runs").glob("*/debias-*/model.pt"))


def test_row_numbers_are_rejected_for_a_reordered_table(run_tadet, capsys, caplog):
    write_predictions()
    commands = run_tadet(f"{SEARCH} --label-sheet sheet.csv")
    fill_sheet("sheet.csv")
    header, *lines = Path("predicted.csv").read_text().splitlines()
    Path("predicted.csv").write_text("\n".join([header, *reversed(lines)]))
    for command in commands:
        caplog.clear()
        assert cli.main(shlex.split(command)[1:]) == 1
        assert "row order" in capsys.readouterr().err + caplog.text
