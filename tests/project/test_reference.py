"""The pages that scripts/reference.py writes from the code."""

import argparse
import ast
import json
import re
import runpy
from types import SimpleNamespace

import pytest
from support import ROOT

from experiments import cli, library

reference = SimpleNamespace(**runpy.run_path(str(ROOT / "scripts/reference.py")))


@pytest.mark.parametrize("page", reference.PAGES)
def test_reference_page_matches_the_code(page, monkeypatch):
    pytest.importorskip("sklearn")
    monkeypatch.setenv("COLUMNS", "30")  # Its author's terminal had another width.
    stored = (ROOT / "docs" / page).read_text("utf-8")
    remedy = f"docs/{page} is stale. Run: python scripts/reference.py"
    assert stored.splitlines() == reference.PAGES[page]().splitlines(), remedy


def test_each_kind_of_argument_is_listed_in_command_line_form():
    def main(argv):
        parser = argparse.ArgumentParser()
        parser.add_argument("runs", nargs="+", help="folders such as runs/*")
        parser.add_argument("-q", "--quiet", action="store_true", help="a | b, unlike --size 3")
        parser.add_argument("--size", default=5, metavar="N", help="100%% is %(default)s")
        parser.add_argument("--kind", choices=[1, 2], required=True, help="which")
        parser.add_argument("--hidden", help=argparse.SUPPRESS)
        parser.parse_intermixed_args(argv)

    parser = reference.capture_parser(main)
    lines = [
        r"- `RUNS ...`: folders such as runs/\*",
        "- `--quiet`: a | b, unlike `--size 3`",
        "- `--size N`: 100% is 5",
        "- `--kind {1,2}`: which",
    ]
    assert reference.format_command_flags(parser, {}) == lines
    assert reference.format_introduction("x", parser)[1] == "`x RUNS ... --kind {1,2} [options]`"
    shared = "- `--quiet`, `--size`: as for [`y`](#tadet-y)"
    first_commands = dict.fromkeys(lines[:3], "y")
    assert reference.format_command_flags(parser, first_commands) == [lines[0], lines[3], shared]


def test_every_documented_parameter_is_described():
    assert reference.list_undescribed_parameters() == {}


def scale(values, factor, offset, *, limit=None, **options):
    """Multiply `values`.

    Args:
        factor: The multiplier, which is applied
            before the limit.
        **options: Such as a < b.

    Returns:
        The scaled values.
    """


def shift(values, factor, offset, step):
    """Shift by `step`. The other arguments are as in `scale`."""


def test_parameters_without_a_description_are_found():
    definition = reference.Definition(f"{__name__}:scale")
    assert definition.list_undescribed_parameters() == ["offset", "limit"]
    assert reference.Definition(f"{__name__}:shift").list_undescribed_parameters() == ["offset"]


def test_docstring_sections_become_markdown():
    _, *blocks = reference.format_definition(reference.Definition(f"{__name__}:scale"))
    assert blocks == [
        "```python\ndef scale(values, factor, offset, *, limit=None, **options): ...\n```",
        "Multiply `values`.",
        "**Parameters**",
        "- `factor`: The multiplier, which is applied before the limit.\n"
        r"- `**options`: Such as a \< b.",
        "**Returns:** The scaled values.",
    ]


def list_documented_names():
    """Return each name on python.md as MODULE:NAME, and each member as MODULE:CLASS.NAME."""
    page = (ROOT / "docs/python.md").read_text("utf-8")
    names = set()
    for module, stub in re.findall(r"^### (\S+)\.\w+\n\n```python\n(.*?)```", page, re.M | re.S):
        (node,) = ast.parse(stub).body
        members = re.findall(r"^    (?:def )?(\w+)", stub, re.M) if stub.startswith("class") else []
        names |= {f"{module}:{node.name}", *(f"{module}:{node.name}.{name}" for name in members)}
    return names


def test_python_page_keeps_the_names_of_the_last_release():
    *_, path = sorted(ROOT.glob("tests/released/*/documented.json"))
    released_names = json.loads(path.read_text())["names"].keys()
    assert released_names - list_documented_names() == set()


def test_python_page_lists_every_entry_point():
    entry_points = {f"tadet:{name}" for name in library.MODULES}
    assert entry_points - list_documented_names() == set()


def test_python_page_has_no_private_name():
    page = (ROOT / "docs/python.md").read_text("utf-8")
    code = " ".join(re.findall(r"^```python\n.*?^```|`[^`\n]+`", page, re.M | re.S))
    underscored_names = set(re.findall(r"\b_\w+", code))
    constants = set(re.findall(r"[=`] ?([A-Z][A-Z_]{4,})\b", code))
    assert underscored_names | constants == {"__init__"}


def test_every_flag_has_help_that_shows_its_default():
    for command in cli.COMMANDS:
        parser = reference.capture_parser(cli.main, command)
        for action in reference.filter_documented(parser._actions):
            line = reference.format_flag_line(action)
            assert action.help, f"{command}: {line}"
            if action.default and action.default != argparse.SUPPRESS:
                assert "default" in line, f"{command}: {line}"
