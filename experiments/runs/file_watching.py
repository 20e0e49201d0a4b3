"""Notification of the files that given source files open, through an audit hook (PEP 578)."""

import functools
import importlib.util
import os
import sys
import traceback
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Any

# Each has `source_names`, the files whose code it watches, and `record_opened_file(path)`.
WATCHERS: weakref.WeakSet[Any] = weakref.WeakSet()


def _notify_watchers(event: str, arguments: tuple[Any, ...]) -> None:
    """Pass a file that is opened for reading to each watcher whose code is on the stack."""
    if event != "open":
        return
    file, _, flags = arguments
    if isinstance(file, int) or flags & (os.O_WRONLY | os.O_RDWR):
        return
    name = os.fsdecode(file)
    with suppress(ValueError):  # An import may open only a module's cached bytecode.
        name = importlib.util.source_from_cache(name)
    callers = {frame.f_code.co_filename for frame, _ in traceback.walk_stack(None)}
    for watcher in list(WATCHERS):
        if watcher.source_names & callers:
            watcher.record_opened_file(Path(name).absolute())


@functools.cache
def install_audit_hook() -> None:
    """Start to notify the `WATCHERS`. A process cannot remove an audit hook, so it gets one."""
    sys.addaudithook(_notify_watchers)
