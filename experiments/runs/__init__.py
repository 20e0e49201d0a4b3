"""Training runs: each is trained once, into a directory that is keyed by its content."""

from ..run_storage import finished, names_in, read_results, read_scored
from .config import Config
from .identity import run_folder
from .runner import run

__all__ = ["Config", "finished", "names_in", "read_results", "read_scored", "run", "run_folder"]
