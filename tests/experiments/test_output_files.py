"""An output flag replaces only its own earlier output, and a rejected command changes nothing."""

import itertools
import json
import os
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support import ROOT

import tadet
from experiments import cli, output_files
from experiments.language.embeddings import word_lists
from experiments.language.embeddings.io import Vocabulary, write_vectors
from experiments.output_files import Output, PlotKind, check_outputs
from experiments.plots.rendering import create_figure, save_figure
from experiments.reports.page import write_report

RELEASE_DIRECTORY = ROOT / "tests/released/0.5.0"
STORED_RUN = RELEASE_DIRECTORY / "stored/Smiling-Male/baseline-seed0-81bb7e9861"
USER_CONTENT = b"file,y,group\n0.jpg,1,u\n"
AUDIT = "audit scores.csv"
SLICES = "slices scores.csv --features u,v"
THRESHOLDS = "thresholds scores.csv"
WORDS = "words --vectors vectors.txt --lists lists"
FIGURES = "figures run --data faces --device cpu --out plots"
COMPARE = (
    "compare --task Smiling --protected Male --data faces --preset tiny --epochs 1 --device cpu "
    "--methods baseline --seeds 0 --report tables"
)
COMPARISON_FILES = ["table.md", "table.tex", "table.csv", "sweep.csv", "Smiling-Male.png"]
PLOT_FILES = ["activations-head0-channel0.png", "attributes.png", "cells.png"]

# Each command, the flag that its errors name, and the files that it writes.
COMMANDS = [
    (f"{AUDIT} --json out.json", "--json", ["out.json"]),
    (f"{AUDIT} --html out.html", "--html", ["out.html"]),
    (f"{AUDIT} --table out.csv", "--table", ["out.csv"]),
    (f"{AUDIT} --table out.tex", "--table", ["out.tex"]),
    (f"{AUDIT} --figure out.svg", "--figure", ["out.svg"]),
    ("report run", "--html", ["run/report.html"]),
    ("report run --html out.html", "--html", ["out.html"]),
    ("report run --table out.csv", "--table", ["out.csv"]),
    ("report run --figure out.svg", "--figure", ["out.svg"]),
    (f"{SLICES} --html out.html", "--html", ["out.html"]),
    (f"{SLICES} --label-sheet out.csv", "--label-sheet", ["out.csv"]),
    ("export run --to out.onnx", "--to", ["out.onnx"]),
    (f"{THRESHOLDS} --out out.csv", "--out", ["out.csv"]),
    (THRESHOLDS, "--out", ["thresholds-balanced-accuracy.csv"]),
    (COMPARE, "--report", [f"tables/{name}" for name in COMPARISON_FILES]),
    (FIGURES, "--out", [f"plots/{name}" for name in PLOT_FILES]),
    (f"{WORDS} --out out.txt", "--out", ["out.txt", "out.txt.png"]),
    (f"{WORDS} --pool 10 --out out.txt", "--out", ["out.txt", "out.txt.png"]),
    ("vectors out.json", "FILE", ["out.json"]),
]
OUTPUTS = [(command, flag, name) for command, flag, names in COMMANDS for name in names]
EXTRAS = {"slices": ["sklearn"], "export": ["onnxscript", "onnxruntime"]}


def write_scores(path, seed=0):
    rng = np.random.default_rng(seed)
    lines = ["file,y,a,score,prediction,u,v"]
    for index in range(200):
        y, a = index % 2, index // 2 % 2
        score, u, v = rng.normal([y - 0.5, 0, 0]).round(3)
        lines.append(f"{index}.jpg,{y},{a},{score},{int(score > 0)},{u},{v}")
    Path(path).write_text("\n".join(lines))


def write_word_inputs():
    lists = word_lists.BUILT_IN_LISTS
    paired_words = itertools.chain.from_iterable(lists.gender_pairs)
    professions = [*word_lists.FEMALE_PROFESSIONS, *word_lists.MALE_PROFESSIONS]
    words = list(dict.fromkeys([*paired_words, *professions, *lists.neutral]))
    vectors = np.random.default_rng(0).normal(size=(len(words), 12))
    write_vectors(Path("vectors.txt"), Vocabulary(words), vectors)
    Path("lists").mkdir()
    Path("lists/definitional_pairs.json").write_text(json.dumps(lists.definitional))
    Path("lists/gender_specific_full.json").write_text(json.dumps(lists.gender_specific))


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    """Run each test in a directory that has the inputs of every command."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(STORED_RUN, "run")
    shutil.copytree(RELEASE_DIRECTORY / "faces", "faces")
    write_scores("scores.csv")
    write_word_inputs()


def run_command(command):
    arguments = shlex.split(command)
    for module in EXTRAS.get(arguments[0], []):
        pytest.importorskip(module)
    return cli.main(arguments)


def read_tree():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


@pytest.fixture
def assert_rejected(capsys):
    """Assert status 1, an error that contains each fragment, and that no file has changed."""

    def check_command(command, *fragments):
        expected_tree = read_tree()
        capsys.readouterr()
        assert run_command(command) == 1
        error = capsys.readouterr().err
        assert [fragment for fragment in fragments if fragment not in error] == []
        assert read_tree() == expected_tree

    return check_command


# ---- Every flag ----
@pytest.mark.parametrize(("command", "flag", "name"), OUTPUTS)
def test_unrelated_file_is_preserved(assert_rejected, command, flag, name):
    path = Path(name)
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(USER_CONTENT)
    assert_rejected(command, flag, path.name, "Choose another path")


@pytest.mark.parametrize(("command", "flag", "names"), COMMANDS)
def test_rerun_replaces_earlier_outputs(toy_models, command, flag, names):
    assert run_command(command) == 0
    for name in names:
        os.utime(name, (0, 0))
    assert run_command(command) == 0
    assert all(Path(name).stat().st_mtime > 0 for name in names)


@pytest.mark.parametrize("command", ["digits data", "subset faces data --identity scores.csv"])
def test_data_set_needs_empty_directory(assert_rejected, command):
    Path("data").write_bytes(USER_CONTENT)
    assert_rejected(command, "data is a file")
    Path("data").unlink()
    Path("data").mkdir()
    Path("data/metadata.csv").write_bytes(USER_CONTENT)
    assert_rejected(command, "data is not empty")


def test_results_page_preserves_unrelated_image(assert_rejected):
    Image.new("RGB", output_files.LEGACY_PLOT_SIZE, "white").save("photo.png")
    Path("page.md").write_text("<!-- picture: Smiling-Male -->\n![A plot](photo.png)\n")
    assert_rejected("results page.md", "photo.png")


def test_python_writers_preserve_unrelated_files():
    from experiments.export import export

    audit = tadet.audit([0, 0, 1, 1], [0, 1, 1, 1], sensitive_features=[0, 1, 0, 1])
    writers = {
        "out.csv": audit.write_table,
        "out.svg": audit.write_figure,
        "out.html": lambda path: write_report([Path("run")], path),
        "out.onnx": lambda path: export("run", path),
    }
    for name, write in writers.items():
        Path(name).write_bytes(USER_CONTENT)
        with pytest.raises(ValueError, match=name):
            write(name)
        assert Path(name).read_bytes() == USER_CONTENT


# ---- Files that resemble an earlier output ----
@pytest.mark.parametrize(
    ("first", "second"),
    [
        *itertools.permutations(
            [f"{name} --html out.html" for name in (AUDIT, SLICES, "report run")], 2
        ),
        *itertools.permutations(
            [
                f"{AUDIT} --table out.csv",
                f"{SLICES} --label-sheet out.csv",
                f"{THRESHOLDS} --out out.csv",
            ],
            2,
        ),
        (f"{AUDIT} --json out.json", "vectors out.json"),
    ],
)
def test_output_of_another_flag_is_preserved(assert_rejected, first, second):
    assert run_command(first) == 0
    assert_rejected(second, "would overwrite")


@pytest.mark.parametrize(
    ("source", "command"),
    [
        ("run/results.json", f"{AUDIT} --json copy.json"),
        ("run/predictions.csv", "thresholds run --out copy.csv"),
        ("run/model.pt", "export run --to copy.onnx"),
        ("vectors.txt", f"{WORDS} --out copy.txt"),
    ],
)
def test_similar_file_is_preserved(assert_rejected, source, command):
    shutil.copy(source, command.split()[-1])
    assert_rejected(command, "would overwrite")


def test_svg_of_another_program_is_preserved(assert_rejected):
    Path("out.svg").write_text('<svg xmlns="http://www.w3.org/2000/svg"><g id="figure_1"/></svg>')
    assert_rejected(f"{AUDIT} --figure out.svg", "--figure")


def test_plot_matches_only_its_own_format():
    assert run_command(FIGURES) == 0
    assert run_command(f"{WORDS} --out out.txt") == 0
    formats = {
        Path("plots/activations-head0-channel0.png"): output_files.ACTIVATIONS_PLOT,
        Path("plots/attributes.png"): output_files.ATTRIBUTES_PLOT,
        Path("plots/cells.png"): output_files.CELLS_PLOT,
        Path("out.txt.png"): output_files.WORD_PLOT,
        Path("Smiling-Male.png"): output_files.TRADE_OFF_PLOT,
    }
    save_figure(create_figure("Trade-off"), PlotKind.TRADE_OFF, Path("Smiling-Male.png"))
    for path, expected in formats.items():
        matching = [candidate for candidate in formats.values() if candidate.matches(path)]
        assert matching == [expected]


@pytest.mark.parametrize(
    ("name", "output_format"),
    [
        ("activations-head1-channel20.png", output_files.ACTIVATIONS_PLOT),
        ("attributes.png", output_files.ATTRIBUTES_PLOT),
        ("cells-2.png", output_files.CELLS_PLOT),
        ("dx=mel-sex+age_60.png", output_files.TRADE_OFF_PLOT),
        ("vectors.txt.png", output_files.WORD_PLOT),
    ],
)
def test_legacy_plot_needs_generated_name_exact_size_and_no_metadata(name, output_format):
    image = Image.new("RGB", output_files.LEGACY_PLOT_SIZE, "white")
    image.save("photo.png")
    assert not output_format.matches(Path("photo.png"))
    shutil.copy("photo.png", name)
    assert output_format.matches(Path(name))
    image.save(name, dpi=(72, 72))
    assert not output_format.matches(Path(name))
    image.resize((160, 90)).save(name)
    assert not output_format.matches(Path(name))


def test_legacy_pages_and_forest_plot_match_only_their_own_format():
    head = '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">\n\n'
    page = head + "<title>Fairness report: y by a</title>"
    formats = {
        page: output_files.RUN_PAGE,
        page + "<p>An audit reads only predictions.</p>": output_files.AUDIT_PAGE,
        '<svg role="img" aria-label="Forest plot of y">': output_files.RATE_PLOT,
    }
    path = Path("legacy")
    for content, expected in formats.items():
        path.write_text(content)
        matching = [candidate for candidate in formats.values() if candidate.matches(path)]
        assert matching == [expected]


@pytest.mark.parametrize("suffix", [",u\n", ",,a note\n", ", \n", ",\na note\n"])
def test_edited_label_sheet_is_preserved(assert_rejected, suffix):
    command = f"{SLICES} --label-sheet sheet.csv"
    assert run_command(command) == 0
    sheet = Path("sheet.csv")
    sheet.write_bytes(sheet.read_bytes().removesuffix(b",\n") + suffix.encode())
    assert_rejected(command, "--label-sheet")
    assert_rejected("report run --table sheet.csv", "--table")


def test_thresholds_rerun_with_other_objective_or_scores():
    assert run_command(f"{THRESHOLDS} --out out.csv") == 0
    assert run_command(f"{THRESHOLDS} --out out.csv --objective accuracy") == 0
    assert run_command(THRESHOLDS) == 0
    write_scores("scores.csv", seed=1)
    assert run_command(THRESHOLDS) == 0


# ---- One file under two names ----
@pytest.mark.parametrize("alias", ["out.csv", "run/../out.csv", "OUT.csv", "link.json"])
def test_two_flags_cannot_name_one_new_file(assert_rejected, alias):
    Path("link.json").symlink_to("out.csv")
    assert_rejected(f"{AUDIT} --table out.csv --json {alias}", "--json", "--table", "same file")


@pytest.mark.parametrize("create_link", [os.symlink, os.link])
@pytest.mark.parametrize(
    "command",
    [
        f"{AUDIT} --html out.html --table out.csv",
        "report run --html out.html --table out.csv",
        f"{SLICES} --html out.html --label-sheet out.csv",
    ],
)
def test_two_flags_cannot_name_linked_files(assert_rejected, command, create_link):
    Path("out.html").touch()
    create_link("out.html", "out.csv")
    assert_rejected(command, "--html", "same file")


def test_earlier_output_cannot_be_replaced_while_it_is_an_input(assert_rejected):
    assert run_command(f"{WORDS} --out out.txt") == 0
    assert_rejected("words --vectors out.txt --lists lists --out out.txt", "an input")


# ---- Writing ----
def test_unwritable_path_is_rejected_before_other_outputs_are_written(assert_rejected):
    Path("out.svg").mkdir()
    assert_rejected(f"{AUDIT} --json out.json --figure out.svg", "--figure", "is a directory")
    assert_rejected(f"{AUDIT} --json out.json --table scores.csv/out.csv", "--table")


def test_empty_file_is_replaced_through_symbolic_link():
    Path("target.json").touch()
    Path("link.json").symlink_to("target.json")
    assert run_command(f"{AUDIT} --json link.json") == 0
    assert Path("link.json").is_symlink()
    assert "verdict" in json.loads(Path("target.json").read_text())


def test_failed_write_changes_nothing():
    expected_tree = read_tree()
    with pytest.raises(OSError), output_files.stage_output(Path("scores.csv")) as staged_path:
        staged_path.write_text("truncated")
        raise OSError
    assert read_tree() == expected_tree


def test_crlf_output_is_recognized():
    assert run_command(f"{AUDIT} --table out.tex") == 0
    path = Path("out.tex")
    path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    check_outputs([Output("--table", path, output_files.RATE_TABLE)])


@pytest.mark.skipif(os.name != "posix", reason="needs /dev")
def test_json_can_be_written_to_streams(capfd):
    assert run_command(f"{AUDIT} --json /dev/null") == 0
    assert Path("/dev/null").is_char_device()
    print("earlier output")
    assert run_command(f"{AUDIT} --json /dev/stdout") == 0
    printed = capfd.readouterr().out
    assert "earlier output" in printed
    assert '"verdict"' in printed
