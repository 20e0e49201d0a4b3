"""A user's method, loaded from FILE.py:CLASS."""

import shutil
import sys
from unittest.mock import Mock

import pytest
import torch

import tadet
from experiments import cli, runs
from experiments.runs import Config, read_results, run_folder

PLUGIN_SOURCE = """
import tadet

class Mine(tadet.Method):
    defaults = {"gamma": 0.5, "squared": False}

    def forward(self, out, batch):
        size = out.features.square() if self.settings.squared else out.features.abs()
        return self.loss(out, batch, size=self.settings.gamma * size.mean())
"""
PREAMBLE = """
import importlib, json, pathlib, sys
DIRECTORY = pathlib.Path(__file__).parent
sys.path.insert(0, str(DIRECTORY))
"""
# Each way to obtain a weight: code at the top of the file, and an expression in the training step.
WEIGHT_SOURCES = {
    "import": ("import helper", "helper.WEIGHT"),
    "constant": ("from helper import WEIGHT", "WEIGHT"),
    "transitive import": ("import middle", "middle.WEIGHT"),
    "relative import": ("from package import outer", "outer.WEIGHT"),
    "lazy import": ("def get():\n    import helper\n    return helper.WEIGHT", "get()"),
    "__import__": ("", "__import__('helper').WEIGHT"),
    "import_module": ("", "importlib.import_module('package.inner').WEIGHT"),
    "literal": ("", "json.loads((DIRECTORY / 'weight.json').read_text())"),
    "nested literal": ("", "json.loads((DIRECTORY / 'inputs' / 'nested.json').read_text())"),
    "literal in a module": ("import reader", "reader.read()"),
    "computed path": ("NAME = 'weight'", "json.loads((DIRECTORY / f'{NAME}.json').read_text())"),
    "computed path on load": ("W = int(next(DIRECTORY.glob('w*.json')).read_text())", "W"),
}


@pytest.fixture
def plugin(tmp_path, toy_models, monkeypatch):
    """The --method of a file with `PLUGIN_SOURCE`. What it imports is unloaded afterwards."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "mine.py").write_text(PLUGIN_SOURCE)
    yield f"{tmp_path / 'mine.py'}:Mine"
    for name in ("helper", "middle", "reader", "package", "package.inner", "package.outer"):
        sys.modules.pop(name, None)


@pytest.fixture
def get_directory(plugin, run_settings):
    """A function that returns the plugin's run directory, without training."""
    dataset = Config.create(**run_settings).load_data()
    return lambda **flags: run_folder(
        Config.create(**run_settings, method=plugin, **flags), dataset
    )


def write_plugin(directory, header="", weight="1", members=""):
    """Write mine.py with a `header`, the expression `weight` in its loss, and more `members`."""
    source = PLUGIN_SOURCE.replace("self.settings.gamma", weight)
    (directory / "mine.py").write_text(f"{PREAMBLE}{header}\n{source}    {members}\n")


def write_weight_files(directory, value):
    """Write `value` into every module and data file of `WEIGHT_SOURCES`."""
    contents = {
        "helper.py": f"WEIGHT = {value}",
        "middle.py": "from helper import WEIGHT",
        "package/inner.py": f"WEIGHT = {value}",
        "package/outer.py": "from .inner import WEIGHT",
        "reader.py": "import pathlib\n"
        "read = lambda: int(pathlib.Path(__file__).with_name('weight.json').read_text())",
        "weight.json": str(value),
        "inputs/nested.json": str(value),
    }
    for name, content in contents.items():
        (directory / name).parent.mkdir(exist_ok=True)
        (directory / name).write_text(content)


def read_penalty(directory):
    return read_results(directory)["history"][0]["loss"]["size"]


def test_defaults_become_flags_and_extend_the_inherited_settings(plugin, build_argv, run, tmp_path):
    assert cli.main(build_argv(method=plugin, gamma=0, squared="yes")) == 0
    (directory,) = tmp_path.glob("runs/*/Mine-seed0-*")
    config = read_results(directory)["config"]
    assert (config["gamma"], config["squared"], config["select"]) == (0, True, "weighted-ap")
    control = run(method="finetune")
    torch.testing.assert_close(tadet.load(directory).state_dict(), tadet.load(control).state_dict())


def test_editing_the_file_gives_a_new_run_and_moving_it_does_not(plugin, run, tmp_path):
    original = run(method=plugin)
    moved_file = (tmp_path / "mine.py").rename(tmp_path / "other.py")
    assert run(method=f"{moved_file}:Mine") == original
    moved_file.write_text(PLUGIN_SOURCE.replace("size.mean()", "size.amax()"))  # The same length.
    assert read_penalty(run(method=f"{moved_file}:Mine")) > read_penalty(original)


def test_moving_the_file_with_its_dependencies_keeps_the_directory(plugin, run_settings, tmp_path):
    dataset = Config.create(**run_settings).load_data()
    project = tmp_path / "before"
    project.mkdir()
    write_weight_files(project, 1)
    write_plugin(project, "import reader")
    original = run_folder(Config.create(**run_settings, method=f"{project}/mine.py:Mine"), dataset)
    project = project.rename(tmp_path / "after")
    config = Config.create(**run_settings, method=f"{project}/mine.py:Mine")
    assert run_folder(config, dataset) == original


def test_editing_the_file_after_loading_does_not_affect_the_run(plugin, run_settings, tmp_path):
    config = Config.create(**run_settings, method=plugin)
    dataset = config.load_data()
    directory = run_folder(config, dataset)
    (tmp_path / "mine.py").write_text("invalid syntax")
    assert runs.run(config, dataset) == directory


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("class Mine: pass", "tadet.Method"),
        (PLUGIN_SOURCE.replace('"gamma"', '"lr"'), "--lr"),
        (PLUGIN_SOURCE.replace('"gamma"', '"task"'), "--task"),
        (PLUGIN_SOURCE + "    input_files = ['absent.json']", "absent.json"),
    ],
    ids=["not a method", "run flag", "data flag", "missing input file"],
)
def test_invalid_plugin_is_rejected(plugin, build_argv, tmp_path, capsys, source, message):
    (tmp_path / "mine.py").write_text(source)
    assert cli.main(build_argv(method=plugin)) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("source", WEIGHT_SOURCES)
def test_editing_a_dependency_gives_a_new_run(plugin, run, tmp_path, source):
    write_plugin(tmp_path, *WEIGHT_SOURCES[source])
    directories = []
    for value in (0, 1, 1, 0):
        write_weight_files(tmp_path, value)
        directories.append(run(method=plugin, epochs=1, finetune_epochs=1))
        assert (read_penalty(directories[-1]) > 0) == value
    assert directories[:2] == directories[:1:-1]


def test_editing_an_unrelated_file_keeps_the_directory(get_directory, tmp_path):
    write_weight_files(tmp_path, 0)
    original = get_directory()
    write_weight_files(tmp_path, 1)
    assert get_directory() == original


def test_creating_a_file_that_a_literal_names_changes_the_directory(get_directory, tmp_path):
    write_plugin(tmp_path, "OPTIONAL = 'weight.json'")
    original = get_directory()
    write_weight_files(tmp_path, 1)
    assert get_directory() != original


def test_editing_a_file_that_a_setting_names_changes_the_directory(get_directory, tmp_path):
    write_plugin(tmp_path, members="defaults['table'] = None")
    directories = []
    for value in (0, 1, 0):
        write_weight_files(tmp_path, value)
        directories.append(get_directory(table=str(tmp_path / "weight.json")))
    assert directories[0] == directories[2] != directories[1]


def test_input_files_replaces_the_search_for_literals(get_directory, tmp_path):
    write_weight_files(tmp_path, 0)
    write_plugin(tmp_path, "LOG = 'weight.json'", members="input_files = ['inputs']")
    original = get_directory()
    (tmp_path / "weight.json").write_text("1")
    assert get_directory() == original
    (tmp_path / "inputs/nested.json").write_text("1")
    assert get_directory() != original


def test_reuse_names_the_tracked_files(plugin, run, tmp_path, caplog):
    write_weight_files(tmp_path, 1)
    write_plugin(tmp_path, "import helper\nNAME = 'weight'", WEIGHT_SOURCES["computed path"][1])
    assert run(method=plugin) == run(method=plugin)
    (message,) = [message for message in caplog.messages if "unchanged" in message]
    assert message.endswith("mine.py; helper.py; weight.json.")


def test_copied_project_reuses_a_run_until_its_own_opened_file_changes(plugin, run, tmp_path):
    (tmp_path / "first").mkdir()
    write_weight_files(tmp_path / "first", 0)
    write_plugin(tmp_path / "first", *WEIGHT_SOURCES["computed path"])
    original = run(method=f"{tmp_path}/first/mine.py:Mine")
    copy = shutil.copytree(tmp_path / "first", tmp_path / "second")
    assert run(method=f"{copy}/mine.py:Mine") == original
    (copy / "weight.json").write_text("1")
    assert read_penalty(run(method=f"{copy}/mine.py:Mine")) > 0


def test_interrupted_run_is_not_resumed_after_an_opened_file_changes(plugin, run, tmp_path):
    write_weight_files(tmp_path, 0)
    write_plugin(tmp_path, *WEIGHT_SOURCES["computed path"])
    run()
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(runs.runner, "predict_split", Mock(side_effect=KeyboardInterrupt))
        run(method=plugin)
    write_weight_files(tmp_path, 1)
    assert read_penalty(run(method=plugin)) > 0


def test_file_that_the_method_writes_does_not_prevent_reuse(plugin, run, tmp_path):
    header = "def log():\n    with open(DIRECTORY / ('log' + '.text'), 'a') as file:"
    write_plugin(tmp_path, f"{header}\n        return file.write('.')", "log()")
    original = run(method=plugin)
    (tmp_path / "log.text").write_text("")
    assert run(method=plugin) == original


@pytest.mark.parametrize(
    ("source", "file"), [("lazy import", "helper.py"), ("literal", "weight.json")]
)
def test_editing_an_unread_dependency_before_training_is_an_error(
    plugin, run_settings, tmp_path, source, file
):
    write_weight_files(tmp_path, 0)
    write_plugin(tmp_path, *WEIGHT_SOURCES[source])
    config = Config.create(**run_settings, method=plugin)
    write_weight_files(tmp_path, 1)
    with pytest.raises(ValueError, match=file):
        runs.run(config, config.load_data())


def test_hooks_are_called_on_a_subclass_of_the_cores_method(plugin, run, tmp_path):
    hooks = """
    def prepare(self, model, split):
        self.row_count = len(split)

    def inspect(self, model, dataset, folder):
        return {"rows": self.row_count}
"""
    (tmp_path / "mine.py").write_text(PLUGIN_SOURCE + hooks)
    assert read_results(run(method=plugin))["findings"] == {"rows": 300}
