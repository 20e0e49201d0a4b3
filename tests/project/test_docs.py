"""The code and the numbers that the docs hand to their readers."""

import json
import re
import runpy
import shutil
import sys
from pathlib import Path

import pytest
import torch
from PIL import Image, ImageChops, ImageStat
from support import PROCESSES, ROOT, slow

import tadet
import train
from experiments import catalogue, cli
from experiments.compare import paper_tables
from experiments.tools import reference_vectors

PAGES = sorted(
    path.relative_to(ROOT).as_posix() for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
)
REPRODUCING = (ROOT / "docs/reproducing.md").read_text("utf-8")
CELEBA_TRAINING_IMAGE_COUNT = 162_770
TUTORIAL = (ROOT / "docs/tutorial.md").read_text("utf-8")
TUTORIAL_FILES = [
    "tadet.py",
    "metrics.py",
    "data.py",
    "docs/tutorial_plots.py",
    "docs/vectors.json",
]
# The answers train eleven more models. Untrained and unscored, they still make all their own calls.
SKIP_TRAINING = "EPOCHS = 0\npredict_test_split = lambda model: before"
PRINT_TO_FILE = "import sys\nsys.stdout = open('printed.txt', 'w', 1, 'utf-8')"


def find_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page, re.S)


def parse_metrics(row, output):
    """Return EO, ΔBA, BA and accuracy from the `row` of a printed report."""
    line = re.search(rf"^{row} .*", output, re.M)[0]
    return [float(value) for value in re.findall(r"([\d.]+) \[", line)]


@slow
def test_tutorial_runs_from_copied_files_and_matches_its_page(tmp_path, monkeypatch):
    for name in TUTORIAL_FILES:
        shutil.copy(ROOT / name, tmp_path)
    body, answers = TUTORIAL.split("## Answers")
    script = [
        PRINT_TO_FILE,
        *find_code_blocks(body, "python"),
        SKIP_TRAINING,
        *find_code_blocks(answers, "python"),
    ]
    (tmp_path / "tutorial.py").write_text("\n".join(script), "utf-8")
    # The process takes this working directory and sys.path, so it cannot import from the checkout.
    other_paths = [path for path in sys.path if Path(path).resolve() != ROOT.resolve()]
    monkeypatch.setattr(sys, "path", [str(tmp_path), *other_paths])
    monkeypatch.chdir(tmp_path)
    process = PROCESSES.Process(target=runpy.run_path, args=("tutorial.py",))
    process.start()
    process.join()
    assert process.exitcode == 0

    output = (tmp_path / "printed.txt").read_text("utf-8")
    documented_output = "".join(find_code_blocks(TUTORIAL, "text"))
    assert len(output.splitlines()) == len(documented_output.splitlines())
    for row in ("before", "after"):  # One face of the smallest subgroup moves EO by 0.4.
        assert parse_metrics(row, output) == pytest.approx(
            parse_metrics(row, documented_output), abs=2
        )
    for name in ("tutorial-gap.png", "tutorial-queries.png"):
        image = Image.open(tmp_path / "runs/tutorial" / name)
        difference = ImageChops.difference(image, Image.open(ROOT / "docs/images" / name))
        assert max(ImageStat.Stat(difference).mean) < 8, name


def load_tutorial_function(name, replacement=("", "")):
    """Execute the tutorial's definition of `name`, after one text `replacement` in its source."""
    source = re.search(rf"^def {name}\(.*?(?=\n\n\n)", TUTORIAL, re.S | re.M)[0]
    assert replacement[0] in source
    namespace = {"json": json, "Path": Path, "torch": torch}
    exec(source.replace(*replacement), namespace)
    return namespace[name]


def test_tutorial_check_accepts_the_solution_and_the_core(monkeypatch):
    monkeypatch.chdir(ROOT / "docs")
    check_query_loss = load_tutorial_function("check_query_loss")
    check_query_loss(load_tutorial_function("compute_query_loss_with_loop"))
    check_query_loss(tadet.query_loss)


MISTAKES = {
    "includes the class token": ("q[:, :, :-1]", "q"),
    "squares the norm": ("torch.linalg.vector_norm(gap, dim=1)", "gap.square().sum(1)"),
    "takes the norm over channels": ("gap, dim=1", "gap, dim=2"),
    "divides by the batch size": ("group_0.mean(dim=0)", "group_0.sum(dim=0) / len(q)"),
    "averages an empty subgroup": ("len(group_0) and len(group_1)", "True"),
    "has a NaN gradient": ("torch.linalg.vector_norm(gap, dim=1)", "gap.square().sum(1).sqrt()"),
}


@pytest.mark.parametrize("replacement", MISTAKES.values(), ids=MISTAKES)
def test_tutorial_check_rejects_a_wrong_query_loss(monkeypatch, replacement):
    monkeypatch.chdir(ROOT / "docs")
    check_query_loss = load_tutorial_function("check_query_loss")
    wrong_query_loss = load_tutorial_function("compute_query_loss_with_loop", replacement)
    with pytest.raises(AssertionError):
        check_query_loss(wrong_query_loss)


def test_notebook_is_up_to_date():
    generator = runpy.run_path(str(ROOT / "scripts/make_notebook.py"))
    saved = (ROOT / "docs/tutorial.ipynb").read_text("utf-8")
    assert saved == generator["build_notebook"](), "Run python scripts/make_notebook.py."


def test_notebook_has_every_tutorial_block_as_a_cell_or_an_output():
    cells = json.loads((ROOT / "docs/tutorial.ipynb").read_text("utf-8"))["cells"]
    code = [cell for cell in cells if cell["cell_type"] == "code"]
    outputs = [output for cell in code for output in cell["outputs"]]
    texts = ["".join(output["text"]) for output in outputs if "text" in output]
    assert ["".join(cell["source"]) + "\n" for cell in code] == find_code_blocks(TUTORIAL, "python")
    assert texts == find_code_blocks(TUTORIAL, "text")
    assert sum("data" in output for output in outputs) == TUTORIAL.count("![")


def test_every_method_has_a_section_and_is_in_the_readme():
    methods_page = (ROOT / "docs/methods.md").read_text("utf-8")
    assert set(re.findall(r"^### `([\w-]+)`$", methods_page, re.M)) == set(catalogue.METHODS)
    readme = (ROOT / "README.md").read_text("utf-8")
    section = readme.split("## Methods")[1].split("\n## ")[0]
    expected = {(name, "" if name in tadet.METHODS else "†") for name in catalogue.METHODS}
    assert set(re.findall(r"`(\w[\w-]*)`(†?)", section)) == expected


def test_reference_vectors_match_the_code():
    saved = (ROOT / "docs/vectors.json").read_text()
    expected = json.loads(saved, parse_float=lambda text: pytest.approx(float(text), abs=1e-8))
    assert json.loads(reference_vectors.format_reference_vectors()) == expected


def count_pending_runs_and_epochs(command, faces, capsys):
    """Return the runs that a documented `tadet compare` command plans, and their total epochs."""
    arguments = [str(faces) if word == "celeba" else word for word in command.split()[1:]]
    assert cli.main([*arguments, "--pending"]) == 0
    methods = re.findall(r"--method=(\S+)", capsys.readouterr().out)
    preset = train.PRESETS["paper"]
    stages = ["epochs" if tadet.METHODS[name].fresh else "finetune_epochs" for name in methods]
    return [len(methods), sum(preset[stage] for stage in stages)]


@pytest.mark.parametrize("number", paper_tables.PAPER_TABLES)
def test_documented_cost_of_each_table_matches_its_plan(
    number, tmp_path, monkeypatch, capsys, faces
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["tadet"])
    # The plan does not depend on the model's size, and a small one needs a smaller image cache.
    for configs in train.MODEL_CONFIGS.values():
        monkeypatch.setitem(configs, "paper", configs["tiny"])
    command = re.search(rf"^tadet compare --table {number} .*", REPRODUCING, re.M)[0]
    runs, epochs = count_pending_runs_and_epochs(command, faces, capsys)
    one_seed = count_pending_runs_and_epochs(f"{command} --seeds 0 --factors 1", faces, capsys)
    hours = round(epochs * CELEBA_TRAINING_IMAGE_COUNT / 1000 / 3600)
    fields = [f"{value:,}" for value in (number, runs, epochs, hours, *one_seed)]
    assert f"| {' | '.join(fields)} |" in REPRODUCING.splitlines()


def test_documented_values_of_the_paper_match_those_that_compare_prints():
    documented = set(re.findall(r"[\d.]+(?: / [\d.]+){3}", REPRODUCING))
    rows = [row for table in paper_tables.PAPER_TABLES.values() for row in table.rows]
    entries = [entry for row in rows for entry in row.values]
    assert documented == {" / ".join(f"{value:.2f}" for value in entry) for entry in entries}


def is_link_valid(page_path, link):
    """Return whether the file that `link` names exists, and has the heading after its "#"."""
    file, _, anchor = link.partition("#")
    target = page_path.parent / file if file else page_path
    if not (target.exists() and anchor):
        return target.exists()
    headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
    return anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]


@pytest.mark.parametrize("page", PAGES)
def test_every_link_between_pages_resolves(page):
    links = re.findall(r"\]\((?!http)([^)]*)\)", (ROOT / page).read_text("utf-8"))
    assert [link for link in links if not is_link_valid(ROOT / page, link)] == []


def test_readme_links_to_every_page():
    readme = (ROOT / "README.md").read_text("utf-8")
    assert [page for page in PAGES if f"]({page})" not in readme] == ["README.md"]
