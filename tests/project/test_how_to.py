"""Executes every `sh`, `console` and `python` block of the README and the how-to pages.

A page's blocks run in order and unedited, in a directory of example files (how_to/files.py) and
with predefined variables (how_to/variables.py). The models are tiny, and none is downloaded. RUN
stands for the run that finished last, and MODEL for its model.pt. how_to/pages/ has each page's
own setup and assertions, and how_to/shell.py lists the few programs that are not executed.
"""

import importlib
import importlib.util
import re
import sys

import pytest
from how_to.example import Block, Example, parse_blocks
from how_to.files import copy_example_files, write_example_files
from how_to.models import provide_models
from how_to.variables import build_variables
from support import ROOT

import experiments
import train
from experiments.debias import candidates
from experiments.pretrained import checkpoints

# docs/training-loop.md and docs/tutorial.md have their own tests.
HOW_TO_NAMES = [
    "audit",
    "plots",
    "existing-model",
    "checkpoints",
    "own-transformer",
    "add-a-method",
    "compare",
    "own-data",
    "slices",
    "debias",
    "predict",
    "cluster",
]
PAGES = [ROOT / "README.md", *(ROOT / f"docs/{name}.md" for name in HOW_TO_NAMES)]
TOY_SCHEDULE = dict(epochs=2, finetune_epochs=1, batch_size=64, lr=3e-3)

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs bash and inherited pipes")


def get_module_name(page):
    return page.stem.lower().replace("-", "_")


@pytest.fixture(scope="session")
def example_files(tmp_path_factory):
    root = tmp_path_factory.mktemp("example-files")
    write_example_files(root)
    return root


@pytest.fixture
def toy_training(toy_models, monkeypatch):
    """Give every preset a toy model and a short schedule, and `debias` few candidates."""
    for preset, schedule in train.PRESETS.items():
        for configs in train.MODEL_CONFIGS.values():
            monkeypatch.setitem(configs, preset, configs["tiny"])
        for name, value in TOY_SCHEDULE.items():
            monkeypatch.setitem(schedule, name, value)
    monkeypatch.setattr(candidates, "GAP_WEIGHTS", (0, 30))
    monkeypatch.setattr(candidates, "FOLD_COUNT", 2)


@pytest.fixture
def example(example_files, toy_training, tmp_path, monkeypatch):
    """An `Example` in a new directory of the example files."""
    copy_example_files(example_files, tmp_path / "example")
    monkeypatch.chdir(tmp_path / "example")
    monkeypatch.setitem(sys.modules, "tadet.experiments", experiments)  # As if it were installed.
    # The cache is keyed by the model's name, which the stand-ins share with the real models.
    checkpoints.load_checkpoint.cache_clear()
    yield Example(build_variables(), monkeypatch)
    checkpoints.load_checkpoint.cache_clear()


@pytest.mark.parametrize("page", PAGES, ids=get_module_name)
def test_every_block_runs(page, example, monkeypatch):
    blocks = parse_blocks(page.read_text("utf-8"))
    assert blocks
    code = "\n".join(block.code for block in blocks)
    provide_models(code, monkeypatch)
    if re.search(r"""[\s"']model\.pt""", code):
        example.copy_default_model()
    hooks = {}
    hooks_name = f"how_to.pages.{get_module_name(page)}"
    if importlib.util.find_spec(hooks_name):
        hooks = vars(importlib.import_module(hooks_name))

    if "prepare" in hooks:
        hooks["prepare"](example)
    for block in blocks:
        example.run_block(block, page)
    if "verify" in hooks:
        hooks["verify"](example)


@pytest.mark.parametrize(
    ("language", "code", "error_type", "message"),
    [
        ("sh", "tadet audit scores.csv --no-such-flag", AssertionError, "Exit status 2"),
        ("sh", "pip install . && python train.py --task", AssertionError, "Exit status 2"),
        ("sh", "tadet audit missing.csv | cat", AssertionError, "Exit status 1"),
        ("sh", "no-such-program\ntrue", AssertionError, "status 127"),
        ("console", "$ tadet audit \\\n  missing.csv\nOutput\n", AssertionError, "Exit status 1"),
        ("python", "import tadet\ntadet.no_such_name", AttributeError, "no_such_name"),
    ],
)
def test_faulty_block_fails(language, code, error_type, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(error_type, match=message):
        Example({}, monkeypatch).run_block(Block(language, code, 1), "page.md")


def test_block_in_an_unknown_language_fails():
    with pytest.raises(AssertionError, match=r"line 2 .* 'bash'"):
        parse_blocks("Run:\n```bash\ntadet --help\n```\n")
