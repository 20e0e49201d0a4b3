"""Runs a command in a child process, which imports `run_command` from this module."""

import itertools
import os
import pkgutil
import signal
import sys

import torch
from support import PROCESSES


def inject_signal(target, call_number, signal_number, marker_path):
    """Patch the function `target` to signal this process just before call `call_number`."""
    # A shell starts a background job with SIGINT ignored, and its children inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    original = pkgutil.resolve_name(target)
    counter = itertools.count(1)

    def count_and_call(*args, **kwargs):
        if next(counter) == call_number:
            marker_path.touch()
            os.kill(os.getpid(), signal_number)
        return original(*args, **kwargs)

    owner, name = target.rsplit(".", 1)
    setattr(pkgutil.resolve_name(owner), name, count_and_call)


def run_command(main, flags, log_directory, thread_count, fault_injection):
    """Call the function named `main` with its output redirected, and exit with its result."""
    with (
        open(log_directory / "out", "w", buffering=1) as sys.stdout,
        open(log_directory / "err", "w", buffering=1) as sys.stderr,
    ):
        torch.set_num_threads(thread_count)
        if fault_injection:
            inject_signal(*fault_injection, log_directory / "signaled")
        os._exit(pkgutil.resolve_name(main)(flags))


class CommandProcess:
    """A command in a child process.

    Args:
        main: The entry point, as "module:function".
        flags: The entry point's only argument.
        log_directory: Receives standard output and standard error.
        thread_count: Number of torch threads.
        fault_injection: None, or the `target`, `call_number` and `signal_number` to inject.
    """

    def __init__(self, main, flags, log_directory, thread_count, fault_injection):
        self.log_directory = log_directory
        (log_directory / "err").touch()
        arguments = (main, flags, log_directory, thread_count, fault_injection)
        self.process = PROCESSES.Process(target=run_command, args=arguments)
        self.process.start()

    @property
    def halted(self):
        """Whether the process has reached the injected signal."""
        return (self.log_directory / "signaled").exists()

    @property
    def log(self):
        """The standard error so far."""
        return (self.log_directory / "err").read_text("utf-8")

    def __call__(self):
        """Wait for the process, and return its exit status, standard output and standard error."""
        self.process.join()
        return self.process.exitcode, (self.log_directory / "out").read_text("utf-8"), self.log
