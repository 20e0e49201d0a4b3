"""Runs a block in a real shell, which sends the project's commands back to this process."""

import os
import subprocess
import tempfile
from pathlib import Path

# Stands in for a program. It stores its arguments, and waits for this process to execute them.
PROXY_SCRIPT = r"""#!/usr/bin/env bash
printf '%s\0' "${0##*/}" "$@" > "$PROXY_DIRECTORY/arguments"
echo >&"$PROXY_REQUEST_FD"
read -r -u "$PROXY_REPLY_FD" || exit 1
cat "$PROXY_DIRECTORY/stdout"
"""
# These install software or need a scheduler, so they are not executed.
SKIPPED_PROGRAMS = ("pip", "uv", "git", "sbatch", "cd", "source")
SKIPPED_PYTHON_MODULES = ("pip", "venv", "pytest")
PRELUDE = [
    *(f"{program}() {{ :; }}" for program in SKIPPED_PROGRAMS),
    "parallel() { bash -e; }",  # Runs the lines of its input, one at a time.
]


def run_shell_block(code, run_command):
    """Run `code` in bash, and assert that each of its commands succeeds.

    Args:
        code: A shell script.
        run_command: Executes the arguments of a `tadet` or `python` command, and returns its
            standard output.
    """
    request_reader, request_writer = os.pipe()
    reply_reader, reply_writer = os.pipe()
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        for program in ("tadet", "python", "python3"):
            (directory / program).write_text(PROXY_SCRIPT)
            (directory / program).chmod(0o700)
        environment = os.environ | {
            "PATH": f"{directory}{os.pathsep}{os.environ['PATH']}",
            "PROXY_DIRECTORY": directory_name,
            "PROXY_REQUEST_FD": str(request_writer),
            "PROXY_REPLY_FD": str(reply_reader),
        }
        shell = subprocess.Popen(
            ["bash", "-e", "-o", "pipefail", "-c", "\n".join([*PRELUDE, code])],
            stdin=subprocess.DEVNULL,
            env=environment,
            pass_fds=(request_writer, reply_reader),
        )
        os.close(request_writer)
        os.close(reply_reader)
        with shell, open(request_reader, "rb") as requests, open(reply_writer, "wb", 0) as replies:
            for _ in requests:
                arguments = (directory / "arguments").read_text("utf-8").split("\0")[:-1]
                (directory / "stdout").write_text(run_command(arguments), "utf-8")
                replies.write(b"\n")
    assert shell.returncode == 0, f"The shell exited with status {shell.returncode}:\n{code}"
