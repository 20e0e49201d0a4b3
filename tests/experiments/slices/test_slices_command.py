"""The documented workflow on class directories: find a slice, label a sample, audit and debias."""

import csv
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support import ROOT

from experiments import cli
from experiments.runs import read_results

pytest.importorskip("safetensors")

BACKBONE_FLAGS = ["--model", str(ROOT / "tests/released/0.2.0/backbone"), "--image-size", "32"]
ROW_COUNT = 480
CLASSES = np.array(["cat", "dog"])[np.arange(ROW_COUNT) % 2]
IS_DARK = np.arange(ROW_COUNT) // 2 % 3 == 0
FILES = [f"{name}/{row:03}.png" for row, name in enumerate(CLASSES)]
ERROR_RATES = np.where(IS_DARK & (CLASSES == "dog"), 0.8, 0.05)
IS_ERROR = np.random.default_rng(0).random(ROW_COUNT) < ERROR_RATES
PREDICTIONS = np.where((CLASSES == "dog") ^ IS_ERROR, "dog", "cat")
SEARCH = "slices predicted.csv --data photos"


def write_csv(path, **columns):
    with open(path, "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([columns, *zip(*columns.values(), strict=True)])


def read_csv(path):
    with open(path, newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def get_row_index(file_name):
    return int(Path(file_name).stem)


def fill_sheet(path, fraction=1.0):
    """Enter the true group in the first `fraction` of the rows of a label sheet."""
    files = [record["file"] for record in read_csv(path)]
    groups = ["dark" if IS_DARK[get_row_index(file)] else "light" for file in files]
    filled_count = round(fraction * len(files))
    write_csv(path, file=files, group=groups[:filled_count] + [""] * (len(files) - filled_count))


@pytest.fixture(scope="module")
def image_directory(tmp_path_factory):
    """Class directories in which dogs are redder than cats, and a third of the images are dark."""
    directory = tmp_path_factory.mktemp("classes") / "photos"
    rng = np.random.default_rng(1)
    for file, class_name, is_dark in zip(FILES, CLASSES, IS_DARK, strict=True):
        pixels = rng.integers(60, size=(8, 8, 3)) + (10 if is_dark else 150)
        pixels[..., 0] += 40 * (class_name == "dog")
        (directory / class_name).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.astype(np.uint8)).resize((40, 40)).save(directory / file)
    return directory


@pytest.fixture
def run_tadet(image_directory, tmp_path, monkeypatch, capsys, caplog):
    """A function that runs a command beside photos/ and predicted.csv: (status, all output)."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(image_directory, "photos")
    write_csv("predicted.csv", file=[f"photos/{file}" for file in FILES], prediction=PREDICTIONS)

    def run_command(command_line):
        argv = command_line.split()
        if argv[0] in ("slices", "debias") and "--features" not in argv:
            argv += BACKBONE_FLAGS
        caplog.clear()
        status = cli.main(argv)
        output = "".join(capsys.readouterr()) + caplog.text
        return status, " ".join(output.split())

    return run_command


# ---- Finding slices ----
def test_dark_dogs_are_found_and_shown_in_a_self_contained_page(run_tadet):
    status, output = run_tadet(f"{SEARCH} --html page.html")
    assert status == 0
    assert "1. class: dog" in output
    page = Path("page.html").read_text("utf-8")
    typical_rows = re.findall(r'alt="[^"]*?(\d+)\.png"', page)[:12]
    assert len(typical_rows) == 12
    assert IS_DARK[list(map(int, typical_rows))].all()
    assert all(url.startswith("data:") for url in re.findall(r'(?:src|href)="(.*?)"', page))
    assert "default-src 'none'; img-src data:;" in page
    assert page.index("people’s photos") < page.index("<h1")


def test_no_file_is_written_without_an_output_flag(run_tadet):
    assert run_tadet(SEARCH)[0] == 0
    assert sorted(path.name for path in Path().iterdir()) == ["photos", "predicted.csv"]


def test_row_order_does_not_change_the_output(run_tadet):
    run_tadet(SEARCH)  # Fills the cache, which logs a message.
    expected = run_tadet(SEARCH)
    write_csv("predicted.csv", file=FILES[::-1], prediction=PREDICTIONS[::-1])
    assert run_tadet(SEARCH) == expected


def test_column_value_is_a_candidate_and_is_escaped_in_the_page(run_tadet):
    np.save("x.npy", np.random.default_rng(0).normal(size=(ROW_COUNT, 3)))
    camera = np.where(IS_DARK, "<script>old", "new")
    write_csv("t.csv", label=CLASSES, prediction=PREDICTIONS, camera=camera, missed=IS_ERROR * 1)
    status, output = run_tadet("slices t.csv --task label --features x.npy --html page.html")
    assert status == 0
    assert "camera: <script>old" in output
    assert "missed:" not in output  # That column only restates the errors.
    page = Path("page.html").read_text("utf-8")
    assert "<script>" not in page
    assert "camera: &lt;script&gt;old" in page


def test_empty_result_suggests_a_label_sheet(run_tadet):
    is_error = np.random.default_rng(2).random(ROW_COUNT) < 0.2
    predictions = np.where((CLASSES == "dog") ^ is_error, "dog", "cat")
    write_csv("predicted.csv", file=FILES, prediction=predictions)
    status, output = run_tadet(SEARCH)
    assert status == 0
    assert "No weak slice" in output
    assert "--label-sheet" in output


def test_model_without_errors_is_reported_as_such(run_tadet):
    write_csv("predicted.csv", file=FILES, prediction=CLASSES)
    status, output = run_tadet(f"{SEARCH} --html page.html")
    assert status == 0
    assert "no errors" in output


def test_images_of_a_single_class_are_searched(run_tadet):
    write_csv("predicted.csv", file=FILES[1::2], prediction=PREDICTIONS[1::2])
    status, output = run_tadet(SEARCH)
    assert status == 0
    assert "1. class: dog" in output


def test_too_few_images_are_rejected_before_the_backbone_runs(run_tadet):
    write_csv("predicted.csv", file=FILES[:40], prediction=PREDICTIONS[:40])
    status, output = run_tadet(f"{SEARCH} --cache new_cache")
    assert status == 1
    assert "too few" in output
    assert not list(Path().glob("new_cache/activations*"))


def test_error_names_an_unreadable_image(run_tadet):
    Path("photos/dog/001.png").write_text("not an image")
    status, output = run_tadet(SEARCH)
    assert status == 1
    assert "001.png" in output


def test_run_directory_supplies_its_predictions_and_its_data(run_tadet):
    splits = np.repeat(["train", "test"], ROW_COUNT // 2)
    write_csv("groups.csv", file=FILES, group=np.where(IS_DARK, "dark", "light"), split=splits)
    assert run_tadet("debias --data photos --data groups.csv --epochs 1")[0] == 0
    (directory,) = Path("runs").glob("*/debias-*")
    status, output = run_tadet(f"slices {directory}")
    assert status == 0
    assert f"{ROW_COUNT // 2} photos" in output


# ---- The label sheet ----
def test_sheet_is_class_balanced_and_independent_of_the_errors(run_tadet):
    run_tadet(f"{SEARCH} --label-sheet first.csv --sheet-size 100")
    write_csv("predicted.csv", file=[f"photos/{file}" for file in FILES], prediction=CLASSES)
    run_tadet(f"{SEARCH} --label-sheet second.csv --sheet-size 100")
    records = read_csv("first.csv")
    assert records == read_csv("second.csv")
    assert {record["group"] for record in records} == {""}
    classes = sorted(Path(record["file"]).parent.name for record in records)
    assert classes == ["cat"] * 50 + ["dog"] * 50


def test_sheet_has_one_image_of_each_person(run_tadet):
    write_csv("people.csv", file=FILES, patient=np.arange(ROW_COUNT) // 4)
    run_tadet(f"{SEARCH} --data people.csv --label-sheet sheet.csv")
    person_ids = [get_row_index(record["file"]) // 4 for record in read_csv("sheet.csv")]
    assert sorted(person_ids) == list(range(ROW_COUNT // 4))


def test_filled_sheet_is_not_overwritten_and_the_next_lists_other_images(run_tadet):
    run_tadet(f"{SEARCH} --label-sheet first.csv")
    fill_sheet("first.csv")
    records = read_csv("first.csv")
    assert run_tadet(f"{SEARCH} --label-sheet first.csv")[0] == 1
    assert read_csv("first.csv") == records
    run_tadet(f"{SEARCH} --data first.csv --label-sheet second.csv")
    assert len({record["file"] for record in records + read_csv("second.csv")}) == 400


# ---- Using the sheet ----
@pytest.mark.parametrize("fraction", [1, 0.5])
def test_audit_accepts_a_fully_or_partly_filled_sheet(run_tadet, fraction):
    run_tadet(f"{SEARCH} --label-sheet sheet.csv")
    fill_sheet("sheet.csv", fraction)
    assert run_tadet("audit predicted.csv --data photos --data sheet.csv --json audit.json")[0] == 0
    (model,) = json.loads(Path("audit.json").read_text())["models"]
    rows = [get_row_index(record["file"]) for record in read_csv("sheet.csv") if record["group"]]
    dark_dogs = [row for row in rows if IS_DARK[row] and CLASSES[row] == "dog"]
    assert model["recall"][1][0] == pytest.approx(1 - IS_ERROR[dark_dogs].mean())


def test_debias_on_a_small_sheet_measures_no_gap_and_requests_more_labels(run_tadet):
    run_tadet(f"{SEARCH} --label-sheet sheet.csv --sheet-size 120")
    fill_sheet("sheet.csv")
    status, output = run_tadet("debias --data photos --data sheet.csv --epochs 1")
    assert status == 0
    assert re.search(r"about \d+ more", output)
    assert "mostly inferred" in output
    (directory,) = Path("runs").glob("*/debias-*")
    assert read_results(directory)["test"]["equalized_odds"] is None
    page = (directory / "report.html").read_text("utf-8")
    assert "<img" not in page
    assert "<table" not in page.partition("Warnings")[0]
    assert run_tadet(f"report {directory} --html report.html")[0] == 0


def test_test_split_without_groups_does_not_meet_a_budget(run_tadet):
    run_tadet(f"{SEARCH} --label-sheet sheet.csv --sheet-size 120")
    fill_sheet("sheet.csv")
    assert run_tadet("debias --data photos --data sheet.csv --epochs 1 --max-eo 50")[0] == 3


@pytest.mark.parametrize("command", ["debias", "train", "compare", "audit predicted.csv"])
def test_command_without_groups_suggests_slices(run_tadet, command):
    status, output = run_tadet(f"{command} --data photos")
    assert status == 1
    assert "tadet slices" in output
    assert not Path("runs").exists()


@pytest.mark.parametrize("command", ["debias", "audit predicted.csv"])
def test_blank_sheet_is_rejected(run_tadet, command):
    run_tadet(f"{SEARCH} --label-sheet sheet.csv")
    status, output = run_tadet(f"{command} --data photos --data sheet.csv")
    assert status == 1
    assert "group" in output
