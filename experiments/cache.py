"""Cache files that are built once, under a lock, and rebuilt if they were modified."""

import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import IO

from .console import log
from .filesystem import acquire_lock, open_atomically

COMPLETE_MTIME = 1_000_000_000  # Marks a complete entry. Any later write changes the mtime.


def is_cache_entry_valid(path: Path, size: int) -> bool:
    """Return whether `path` has `size` bytes, and is unmodified since it was completed."""
    try:
        status = path.stat()
    except FileNotFoundError:
        return False
    return status.st_size == size and status.st_mtime == COMPLETE_MTIME


def ensure_cache_entry(
    path: Path, size: int, description: str, write: Callable[[IO[bytes]], None]
) -> None:
    """Build the cache file `path`, unless it is valid.

    Args:
        path: The cache file.
        size: Its size in bytes.
        description: Its content, as a noun phrase for messages.
        write: Writes that content to an open file.

    Raises:
        OSError: If the file system has less than `size` bytes free.
    """
    if is_cache_entry_valid(path, size):  # Checked before locking, so a read-only cache works.
        return
    with acquire_lock(path.with_suffix(".lock")):
        if is_cache_entry_valid(path, size):  # Another process built it while this one waited.
            return
        if path.exists():
            log.warning(f"{path} was modified after it was written, so it is rebuilt.")
            path.unlink()
        with open_atomically(path) as file:  # Opening it frees the space of a killed build.
            free_bytes = shutil.disk_usage(path.parent).free
            if size > free_bytes:
                raise OSError(
                    f"Caching {description} needs {size / 1e9:.2f} GB, but {path.parent} has "
                    f"{free_bytes / 1e9:.2f} GB free. Choose another directory with --cache."
                )
            log.info(f"Caching {description} once: {size / 1e9:.2f} GB in {path.parent}")
            write(file)
        os.utime(path, (path.stat().st_atime, COMPLETE_MTIME))
