"""Which edits of the project's own source give a new run."""

import os
import runpy
import shutil
import sys
from pathlib import Path

import pytest
from support import PROCESSES, ROOT

from experiments import catalogue, source_hash
from experiments.runs import Config, read_results, run_folder

PROGRAM = """
import sys
from experiments import cli
sys.stdout = open("stdout.txt", "w", 1, "utf-8")
sys.stderr = open("stderr.txt", "w", 1, "utf-8")
sys.exit(cli.main({flags}))
"""
UNRELATED_PACKAGES = ("language", "reports", "audit", "commands", "tools", "slices", "compare")


@pytest.fixture
def edit_source(monkeypatch):
    """A function that appends `text` to the imported source of each file with a path prefix."""

    def edit(prefix, text="# A comment."):
        paths = [path for path in source_hash.SOURCES if path.startswith(prefix)]
        assert paths
        for path in paths:
            edited = source_hash.SOURCES[path] + f"{text}\n".encode()
            monkeypatch.setitem(source_hash.SOURCES, path, edited)

    return edit


@pytest.fixture
def run_edited_copy(tmp_path, build_argv, monkeypatch):
    """A function that edits a copy of the project, trains there, and returns the run directory."""
    checkout = tmp_path / "checkout"
    checkout.mkdir()
    for name in source_hash.CORE_FILES:
        shutil.copy(ROOT / name, checkout)
    shutil.copytree(ROOT / "experiments", checkout / "experiments")
    flags = build_argv(data=None, epochs=1, cache=tmp_path / "cache")
    (checkout / "program.py").write_text(PROGRAM.format(flags=flags))
    other_paths = [path for path in sys.path if Path(path).resolve() != ROOT.resolve()]
    monkeypatch.setattr(sys, "path", [str(checkout), *other_paths])
    monkeypatch.chdir(checkout)

    def edit_and_run(file, old, new):
        text = (checkout / file).read_text("utf-8")
        assert old in text
        (checkout / file).write_text(text.replace(old, new), "utf-8")
        shutil.rmtree(checkout / "__pycache__", ignore_errors=True)
        process = PROCESSES.Process(target=runpy.run_path, args=("program.py",))
        process.start()
        process.join()
        assert process.exitcode == os.EX_OK, (checkout / "stderr.txt").read_text("utf-8")
        return Path((checkout / "stdout.txt").read_text("utf-8").split("Saved in ")[1].strip())

    return edit_and_run


def test_editing_the_core_gives_a_new_run_and_editing_data_gives_new_faces(run_edited_copy):
    directories = [
        run_edited_copy("data.py", "count: int = 6000", "count: int = 600"),
        run_edited_copy("tadet.py", "nn.GELU()", "nn.ReLU()"),
        run_edited_copy("data.py", "CUE_NOISE = (0.7", "CUE_NOISE = (0.1"),
    ]
    assert len(set(directories)) == 3
    fingerprints = [read_results(path)["dataset"]["fingerprint"] for path in directories]
    assert fingerprints[0] == fingerprints[1] != fingerprints[2]


@pytest.mark.parametrize(
    ("prefix", "method", "changes_directory"),
    [
        *((f"experiments/{package}/", "dbvae", False) for package in UNRELATED_PACKAGES),
        *((file, "baseline", True) for file in source_hash.CORE_FILES),
        ("experiments/methods/dbvae.py", "dbvae", True),
        ("experiments/methods/dbvae.py", "tadet", False),
        ("experiments/methods/queries.py", "tadet", True),
        ("experiments/linear_models.py", "dfr", True),
        ("experiments/tables/splits.py", "baseline", True),
        ("experiments/tabular/readers.py", "baseline", True),
        ("experiments/images.py", "baseline", True),
        ("experiments/runs/training.py", "baseline", True),
    ],
)
def test_the_directory_depends_only_on_source_that_training_imports(
    run_settings, edit_source, prefix, method, changes_directory
):
    config = catalogue.create(**run_settings, method=method)
    dataset = config.load_data()
    original = run_folder(config, dataset)
    edit_source(prefix)
    assert (run_folder(config, dataset) != original) == changes_directory


def test_no_method_or_network_imports_an_unrelated_package():
    paths = source_hash.find_source_files("catalogue", "runs")
    assert {"experiments/pretrained/finetuning.py", "experiments/methods/jtt.py"} <= set(paths)
    assert not [path for path in paths if Path(path).parent.name in UNRELATED_PACKAGES]


def test_a_plugins_directory_depends_on_the_toolkit_modules_that_it_imports(
    run_settings, edit_source, tmp_path
):
    source = "import tadet\nfrom experiments import linear_models\nclass Mine(tadet.Method): pass"
    (tmp_path / "mine.py").write_text(source)
    config = Config.create(**run_settings, method=f"{tmp_path / 'mine.py'}:Mine")
    dataset = config.load_data()
    original = run_folder(config, dataset)
    edit_source("experiments/linear_models.py")
    assert run_folder(config, dataset) != original


@pytest.mark.parametrize(
    ("statement", "is_included"),
    [
        ("from .language import corsair", True),
        ("def f():\n    from .language.corsair import name", True),
        ("import tadet.experiments.language.corsair", True),
        ("if TYPE_CHECKING:\n    from .language import corsair", False),
        ("from language import corsair", False),
    ],
)
def test_the_closure_follows_every_executed_import(edit_source, statement, is_included):
    edit_source("experiments/extras.py", statement)
    paths = source_hash.find_source_files("extras")
    assert ("experiments/language/corsair.py" in paths) == is_included
    assert ("experiments/language/__init__.py" in paths) == is_included


def test_a_module_has_one_hash_under_each_of_its_names():
    names = ("images", "experiments.images", "tadet.experiments.images")
    assert len({source_hash.hash_modules(name) for name in names}) == 1


def test_an_unknown_module_or_file_is_an_error():
    with pytest.raises(LookupError, match=r"runs\.absent"):
        source_hash.hash_modules("runs.absent")
    with pytest.raises(LookupError, match="experiments/runs/"):
        source_hash.hash_source_files("data.py", "experiments/runs/")


def test_a_process_that_outlives_an_edit_of_training_code_creates_no_config(
    run_settings, edit_source
):
    edit_source("experiments/language/")
    Config.create(**run_settings)
    edit_source("tadet.py")
    with pytest.raises(ValueError, match=r"tadet\.py has changed"):
        Config.create(**run_settings)
