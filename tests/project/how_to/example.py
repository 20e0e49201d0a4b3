"""Executes the code blocks of one page, in the working directory and in one Python namespace."""

import contextlib
import io
import re
import runpy
import shlex
import shutil
import sys
import textwrap
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import pytest

import train
from experiments import cli

from .shell import SKIPPED_PYTHON_MODULES, run_shell_block

EXECUTED_LANGUAGES = ("sh", "console", "python")
DATA_LANGUAGES = ("text", "json", "bibtex", "yaml", "toml", "math")
CONSTRAINT_FLAG_PREFIXES = ("--max-", "--min-", "--at-least", "--at-most")
CONSTRAINT_STATUS = 3  # The example data is too small to satisfy every documented constraint.
DEFAULT_RUN_FLAGS = ["--task=Smiling", "--protected=High_Cheekbones", "--method=tadet"]


class Block(NamedTuple):
    """A fenced code block."""

    language: str
    code: str
    line_number: int  # Of its opening fence.


class Command(NamedTuple):
    """An executed command."""

    arguments: list[str]
    status: int
    stdout: str


def parse_blocks(markdown):
    """Return the blocks of `markdown` that are to be executed."""
    blocks = []
    for match in re.finditer(r"^ *```(\w*)\n(.*?)^ *```", markdown, re.S | re.M):
        language, code = match.groups()
        line_number = markdown.count("\n", 0, match.start()) + 1
        assert language in EXECUTED_LANGUAGES + DATA_LANGUAGES, (
            f"The block on line {line_number} has the unknown language {language!r}."
        )
        if language in EXECUTED_LANGUAGES:
            blocks.append(Block(language, textwrap.dedent(code), line_number))
    return blocks


def extract_console_commands(transcript):
    """Return the commands of a console `transcript`, with their continuation lines."""
    return "".join(re.findall(r"^\$ ((?:.*\\\n)*.*\n)", transcript, re.M))


def add_shrinking_flags(arguments):
    """Give `compare` one seed and one factor, and `debias` one epoch, unless a page sets them."""
    defaults = {}
    if arguments[:1] == ["compare"]:
        defaults = {"--seeds": "0", "--factors": "1"}
    elif arguments[:1] == ["debias"] and "--classifier" not in arguments:
        defaults = {"--epochs": "1"}
    for flag, value in defaults.items():
        if flag not in arguments:
            arguments = [*arguments, flag, value]
    return arguments


def call_main(program, arguments):
    """Call the function that the command would call, and return its exit status."""
    match [program, *arguments]:
        case ["tadet", *flags] | [_, "-m", "experiments", *flags]:
            return cli.main(add_shrinking_flags(flags))
        case [_, "train.py", *flags]:
            return train.main(flags)
        case [_, "-m", module, *_] if module in SKIPPED_PYTHON_MODULES:
            return 0
    sys.argv = arguments
    runpy.run_path(arguments[0], run_name="__main__")
    return 0


@dataclass
class Example:
    """The state that the blocks of one page share.

    Attributes:
        namespace: The globals of the Python blocks.
        monkeypatch: The test's fixture.
        commands: The `tadet` and `python` commands so far.
    """

    namespace: dict
    monkeypatch: pytest.MonkeyPatch
    commands: list[Command] = field(default_factory=list)

    def run_block(self, block, page):
        """Execute `block` of the file `page`. A block that begins with `# NAME.py` is saved."""
        if block.language == "sh":
            run_shell_block(block.code, self.run_command)
        elif block.language == "console":
            run_shell_block(extract_console_commands(block.code), self.run_command)
        elif file_name := re.match(r"# (\w+\.py)\n", block.code):
            Path(file_name[1]).write_text(block.code, "utf-8")
        else:
            code = self.expand_placeholders(block.code, preceded_by="[\"']")
            # The blank lines give a traceback the page's own line numbers.
            exec(compile("\n" * block.line_number + code, page, "exec"), self.namespace)

    def run_command(self, words):
        """Execute a `tadet` or `python` command, check its exit status, and return its output."""
        program, *arguments = [self.expand_placeholders(word, preceded_by="^") for word in words]
        print(f"$ {shlex.join(words)}")
        self.monkeypatch.setattr(sys, "argv", [program])
        with contextlib.redirect_stdout(io.StringIO()) as stdout:
            try:
                status = call_main(program, arguments)
            except SystemExit as error:
                status = error.code or 0
        print(stdout.getvalue())

        has_constraint = any(word.startswith(CONSTRAINT_FLAG_PREFIXES) for word in arguments)
        expected_statuses = (0, CONSTRAINT_STATUS) if has_constraint else (0,)
        assert status in expected_statuses, f"Exit status {status}: {shlex.join(words)}"
        self.commands.append(Command(words, status, stdout.getvalue()))
        return stdout.getvalue()

    def expand_placeholders(self, text, preceded_by):
        """Replace RUN and MODEL in `text`, where they follow the pattern `preceded_by`."""

        def get_path(match):
            directory = self.get_latest_run()
            return (directory if match[1] == "RUN" else directory / "model.pt").as_posix()

        return re.sub(rf"(?<={preceded_by})(RUN|MODEL)\b", get_path, text)

    def get_latest_run(self):
        """Return the directory of the run that finished last. Train one if there is none."""
        if not any(Path("runs").glob("*/*/results.json")):
            with contextlib.redirect_stdout(io.StringIO()):
                assert cli.main(DEFAULT_RUN_FLAGS) == 0
        results_paths = Path("runs").glob("*/*/results.json")
        return max(results_paths, key=lambda path: path.stat().st_mtime_ns).parent

    def copy_default_model(self):
        """Write model.pt, for a page that names that file without making it."""
        shutil.copy(self.get_latest_run() / "model.pt", "model.pt")
