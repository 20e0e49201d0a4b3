"""The ways in which the code leaves the checkout: copied as one file, or installed."""

import ast
import os
import shutil
import subprocess
import sys
import zipfile

import pytest
from support import ROOT

import tadet
from experiments import cli, source_hash

MODULES = ["tadet.py", "metrics.py", "data.py", "train.py"]


def run_process(*command, cwd, **environment):
    process = subprocess.run(
        command, cwd=cwd, env=os.environ | environment, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


def test_there_are_exactly_four_modules():
    assert sorted(path.name for path in ROOT.glob("*.py")) == sorted(MODULES)


@pytest.mark.parametrize("module", MODULES[:3])
def test_a_module_copied_alone_runs_its_example(tmp_path, module):
    shutil.copy(ROOT / module, tmp_path)
    assert "Test passed" in run_process(
        sys.executable, "-E", "-m", "doctest", "-v", module, cwd=tmp_path
    )


def test_the_four_files_alone_train(tmp_path, build_argv):
    for module in MODULES:
        shutil.copy(ROOT / module, tmp_path)
    output = run_process(
        sys.executable, "-E", "train.py", *build_argv(method="tadet"), cwd=tmp_path
    )
    assert "change from baseline" in output


def install_project(tmp_path, origin):
    """Install a copy of the project, as a wheel or from git. Returns where it went."""
    pytest.importorskip("hatchling")
    project, site = tmp_path / "project", tmp_path / "site"
    project.mkdir()
    for name in [*MODULES, "pyproject.toml", "README.md"]:
        shutil.copy(ROOT / name, project)
    for name in ("experiments", "installed"):
        shutil.copytree(ROOT / name, project / name, ignore=lambda *_: ["__pycache__"])
    if origin == "wheel":
        run_process(sys.executable, "-m", "hatchling", "build", "-t", "wheel", cwd=project)
        (requirement,) = project.glob("dist/*.whl")
        assert all(name.startswith("tadet") for name in zipfile.ZipFile(requirement).namelist())
    else:
        for step in ("init", "add .", "-c user.name=t -c user.email=t@example.com commit -m t"):
            run_process("git", *step.split(), cwd=project)
        requirement = f"git+{project.as_uri()}"
    offline = ["--no-deps", "--no-index", "--no-build-isolation", "--target", site]
    run_process(sys.executable, "-m", "pip", "install", *offline, requirement, cwd=tmp_path)
    assert sorted(path.name.split("-")[0] for path in site.iterdir()) == ["bin", "tadet", "tadet"]
    return site


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    return install_project(tmp_path_factory.mktemp("wheel"), "wheel")


def test_the_command_from_a_wheel_trains_outside_the_checkout(tmp_path, build_argv, site):
    output = run_process(
        site / "bin/tadet", *build_argv(method="dfr"), cwd=tmp_path, PYTHONPATH=str(site)
    )
    assert "change from baseline" in output


def test_the_command_from_git_lists_pending_runs_under_its_own_name(tmp_path, build_argv):
    site = install_project(tmp_path, "git")
    flags = ["compare", *build_argv(), "--methods=jtt", "--seeds=0", "--pending"]
    output = run_process(site / "bin/tadet", *flags, cwd=tmp_path, PYTHONPATH=str(site))
    assert [command.split()[0] for command in output.splitlines()] == ["tadet", "tadet"]


def test_the_installed_package_has_the_names_of_tadet_py_and_the_modules(tmp_path, site):
    program = """
import tadet
print(*dir(tadet))
from tadet import *
assert ViT is tadet.ViT and tadet.train.Model is Model and not hasattr(tadet, "Vit")
assert tadet.data.__name__ == "tadet.data" and tadet.__version__
"""
    output = run_process(sys.executable, "-c", program, cwd=tmp_path, PYTHONPATH=str(site))
    assert set(output.split()) >= {name for name in dir(tadet) if not name.startswith("_")}


@pytest.mark.parametrize("layout", ["checkout", "installed"])
def test_help_and_the_audit_never_import_torch(tmp_path, request, layout):
    if layout == "checkout":
        python_path = ROOT
        command = ["-m", "experiments"]
    else:
        python_path = request.getfixturevalue("site")
        command = [python_path / "bin/tadet"]

    def list_imports(*flags):
        process = subprocess.run(
            [sys.executable, "-X", "importtime", *command, *flags],
            cwd=tmp_path,
            env=os.environ | {"PYTHONPATH": str(python_path)},
            capture_output=True,
            check=True,
        )
        return {line.split()[-1] for line in process.stderr.decode().splitlines()}

    assert {"difflib", "numpy", "torch"} & list_imports("--help") == {"difflib"}
    release = ROOT / "tests/released/0.2.0"
    predictions = release / "stored/Smiling-Male/tadet-seed0-5b5e2f6971/predictions.csv"
    labels = [f"--data={release}/faces/list_attr_celeba.txt", "--task=Smiling", "--protected=Male"]
    modules = list_imports("audit", predictions, *labels, "--json=out.json", "--html=out.html")
    assert {"numpy", "torch"} & modules == {"numpy"}
    slow_imports = {"torch", "matplotlib", "scipy", "sklearn"}
    assert not slow_imports & list_imports("audit", predictions, *labels)
    page = (tmp_path / "out.html").read_text("utf-8")
    assert f"TADeT {tadet.__version__} made" in page and "synthetic images" in page


def test_the_core_imports_three_packages_and_three_of_its_modules_no_sibling():
    for module in MODULES:
        imported = set()
        for node in ast.walk(ast.parse((ROOT / module).read_text("utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                names = [getattr(node, "module", None) or alias.name for alias in node.names]
                imported |= {name.partition(".")[0] for name in names}
        allowed = {"torch", "numpy", "PIL"} | ({"tadet"} if module == "train.py" else set())
        assert imported - sys.stdlib_module_names <= allowed


@pytest.mark.parametrize("command", cli.COMMANDS)
def test_every_subcommand_has_help_that_a_windows_console_can_print(command, capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["tadet"])
    with pytest.raises(SystemExit, match="0"):
        cli.main([command, "--help"])
    output = capsys.readouterr().out
    assert f"usage: tadet {command}" in output and output.encode("cp1252")


def test_misspelled_subcommand_suggests_the_nearest(capsys):
    assert cli.main(["comprae"]) == 2 and "nearest is: compare" in capsys.readouterr().err


def test_the_installed_audit_function_imports_neither_torch_nor_pandas(tmp_path, site):
    program = """
import sys, tadet
result = tadet.audit([0, 0, 1, 1], [0, 1, 1, 1], sensitive_features=["f", "m", "f", "m"])
print(result.to_dict()["models"][0]["equalized_odds"], {"torch", "pandas"} & set(sys.modules))
"""
    assert (
        run_process(sys.executable, "-c", program, cwd=tmp_path, PYTHONPATH=str(site))
        == "0.5 set()\n"
    )


def test_the_installed_package_has_the_checkouts_code_and_so_its_runs(tmp_path, site):
    program = "from tadet.experiments import source_hash; print(source_hash.hash_modules('runs'))"
    output = run_process(sys.executable, "-c", program, cwd=tmp_path, PYTHONPATH=str(site))
    assert output.strip() == source_hash.hash_modules("runs")


@pytest.mark.parametrize(
    "path", sorted(ROOT.glob("tests/released/*/installed.pkl")), ids=lambda path: path.parent.name
)
def test_estimator_pickled_by_an_installed_release_gives_its_stored_predictions(site, path):
    program = """
import pickle, numpy as np
model = pickle.load(open("installed.pkl", "rb"))
table = np.loadtxt("pickle-predictions.csv", delimiter=",", skiprows=1)
print(np.abs(model.predict_proba(table[:, :4]) - table[:, 5:7]).max())
"""
    output = run_process(sys.executable, "-c", program, cwd=path.parent, PYTHONPATH=str(site))
    assert float(output) < 1e-5


def test_version_flag_prints_the_package_version(capsys):
    assert cli.main(["--version"]) == 0
    assert capsys.readouterr().out == f"tadet {tadet.__version__}\n"
