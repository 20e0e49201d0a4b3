"""Serializing text safely, and writing files atomically or under a lock."""

import csv
import io
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from .console import log


# ---- Content ----
def format_json(value: Any) -> str:
    """Return `value` as strict JSON, with NaN as null."""
    cleaned = json.loads(json.dumps(value), parse_constant=lambda _: None)
    return json.dumps(cleaned, indent=2) + "\n"


def escape_csv_formula(text: str, prefix: str = "'") -> str:
    """Add `prefix` if a spreadsheet would evaluate `text` as a formula. For a path, pass ./"""
    is_formula = text.lstrip().startswith(("=", "+", "-", "@")) and not re.fullmatch(r"-\d+", text)
    return prefix + text if is_formula else text


def format_csv_row(fields: Sequence[Any]) -> str:
    """Return one CSV row. A field that contains any kind of line break is quoted."""
    line = io.StringIO()
    csv.writer(line).writerow(fields)
    return line.getvalue().removesuffix("\r\n") + "\n"


def save_text(text: str, file: io.BytesIO) -> None:
    """Write `text` to `file` as UTF-8."""
    file.write(text.encode())


def save_csv(rows: Iterable[Sequence[Any]], file: io.BytesIO) -> None:
    """Write `rows` to `file` as CSV."""
    save_text("".join(map(format_csv_row, rows)), file)


# ---- Atomic writes and locks ----
@contextmanager
def open_atomically(path: Path) -> Iterator[IO[bytes]]:
    """Open a file that replaces `path` once it is complete. Concurrent writers need a lock."""
    partial = path.with_name(path.name + ".partial")
    try:
        with open(partial, "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_atomically(path: Path, save: Callable[[Any, io.BytesIO], object], value: Any) -> None:
    """Call `save(value, buffer)`, and write the buffer. torch would hide a full disk's OSError."""
    content = io.BytesIO()
    save(value, content)
    with open_atomically(path) as file:
        file.write(content.getbuffer())


@contextmanager
def acquire_lock(path: Path) -> Iterator[None]:
    """Wait for the lock file `path`, and hold it until the block or the process ends.

    Raises:
        OSError: If the file system does not support locks.
    """
    import filelock

    path.parent.mkdir(parents=True, exist_ok=True)
    # A soft lock would stay held after its process is killed.
    lock = filelock.FileLock(path, fallback_to_soft=False)
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        log.warning(f"Waiting for another process that holds {path}.")
        lock.acquire()
    except OSError as error:
        hint = "Choose a local directory with --cache and --out."
        raise OSError(f"Cannot lock {path}: {error.strerror}. {hint}") from error
    try:
        yield
    finally:
        lock.release()
