"""The overwrite rule of every command and Python writer.

An output flag replaces only a file that is recognizably an earlier output of that flag. Any other
existing file is an error, as is an output that is also an input or another output. A command
passes all of its outputs to `check_outputs` before it computes or writes anything.

The signatures below also match what release 0.5.0 wrote. When a format changes, add its new
signature and keep the old one. This module does not import torch.
"""

import csv
import json
import mmap
import os
import re
import shutil
import sys
import tempfile
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from enum import StrEnum, auto
from functools import partial
from itertools import combinations
from pathlib import Path
from typing import NamedTuple

STANDARD_STREAMS = {Path("/dev/stdout"): 1, Path("/dev/stderr"): 2}  # File descriptors.
HEAD_LENGTH = 2**16  # Characters. Reading no more rejects a large unrelated file quickly.
PLOT_KIND_KEY = (
    "tadet-plot"  # A PNG text chunk, a PDF keyword and, after "data-", an SVG attribute.
)
WORD_VECTORS_PATTERN = r"(\d+ \d+\n)?.* -?\d+\.\d{6} -?\d+\.\d{6}\n"
LEGACY_PLOT_SIZE = (1600, 900)  # "Legacy" marks a signature of release 0.5.0.
LEGACY_AUDIT_NOTE = "An audit reads only predictions"


class PlotKind(StrEnum):
    """The value under `PLOT_KIND_KEY` in a plot's metadata."""

    FOREST = auto()
    ROC = auto()
    CALIBRATION = auto()
    CONFUSION = auto()
    FRONTIER = auto()
    TRADE_OFF = auto()
    WORDS = auto()
    ACTIVATIONS = auto()
    ATTRIBUTES = auto()
    CELLS = auto()
    CURVES = auto()
    IMAGE_GRID = auto()
    PREVIEW = auto()  # Any figure, as a notebook displays it.


RATE_PLOT_KINDS = (PlotKind.FOREST, PlotKind.ROC, PlotKind.CALIBRATION, PlotKind.CONFUSION)


class OutputFormat(NamedTuple):
    """What one output flag writes.

    Attributes:
        description: A noun phrase for error messages.
        matches: Whether the non-empty regular file at a path is an earlier output.
        suffixes: The permitted file name suffixes. If empty, any suffix is permitted.
    """

    description: str
    matches: Callable[[Path], bool]
    suffixes: tuple[str, ...] = ()


class Output(NamedTuple):
    """A file that a command will write.

    Attributes:
        flag: The flag or parameter that names the file, for error messages.
        path: The file, or None if the flag was not given.
        format: What the flag writes.
    """

    flag: str
    path: Path | None
    format: OutputFormat


# ---- The rule ----
def check_outputs(outputs: Iterable[Output], inputs: Iterable[Path | str | None] = ()) -> None:
    """Check that writing `outputs` destroys nothing but earlier outputs of the same flags.

    Devices, pipes and empty files have no content to lose, and are accepted.

    Args:
        outputs: Every file that the command will write.
        inputs: The files that the command reads. None is ignored.

    Raises:
        ValueError: An output has the wrong suffix, is an input or another output, or is an
            existing file that does not match its format.
        OSError: An output is a directory, is below a file, or is read-only.
    """
    input_paths = [Path(path) for path in inputs if path]
    files = []
    for flag, path, output_format in outputs:
        if path is None:
            continue
        _check_suffix(flag, path, output_format.suffixes)
        if not _is_stream(path):
            files.append((flag, path, output_format))

    for (first_flag, first_path, _), (second_flag, second_path, _) in combinations(files, 2):
        if _paths_collide(first_path, second_path):
            raise ValueError(
                f"{first_flag} {first_path} and {second_flag} {second_path} name the same file. "
                "Choose a different path for each."
            )

    for flag, path, output_format in files:
        _check_parents(flag, path)
        if path.exists():
            _check_replaceable(flag, path, output_format, input_paths)


def check_empty_directory(flag: str, path: Path) -> None:
    """Check the destination of a whole data set, which replaces no file.

    Args:
        flag: The argument that names the directory, for error messages.
        path: The output directory.

    Raises:
        OSError: `path` is neither absent nor an empty directory.
    """
    _check_parents(flag, path)
    if path.is_file():
        raise NotADirectoryError(f"{flag} {path} is a file. Choose a new directory.")
    if path.exists() and any(path.iterdir()):
        raise FileExistsError(f"{flag} {path} is not empty. Choose a new directory.")


def _check_suffix(flag: str, path: Path, suffixes: tuple[str, ...]) -> None:
    """Raise unless `path` has one of `suffixes`, if there are any."""
    if suffixes and path.suffix.lower() not in suffixes:
        expected = " or ".join(suffixes)
        raise ValueError(f"{flag} must name a file that ends in {expected}, not {path}.")


def _check_parents(flag: str, path: Path) -> None:
    """Raise if a file is where `path` needs a directory."""
    for parent in path.resolve().parents:
        if parent.exists() and not parent.is_dir():
            raise NotADirectoryError(
                f"{flag} needs {parent} to be a directory, to write {path}. Choose another path."
            )


def _check_replaceable(
    flag: str, path: Path, output_format: OutputFormat, input_paths: list[Path]
) -> None:
    """Raise unless the existing `path` is empty or an earlier output, and is not an input."""
    if path.is_dir():
        raise IsADirectoryError(f"{flag} {path} is a directory. Name a file.")
    if any(_is_same_file(path, input_path) for input_path in input_paths):
        raise ValueError(f"{flag} {path} would overwrite an input. Choose another path.")
    if path.stat().st_size and not output_format.matches(path):
        raise ValueError(
            f"{flag} would overwrite {path}, which is not {output_format.description}. "
            "Choose another path, or move or delete that file."
        )
    if not os.access(path, os.W_OK):
        raise PermissionError(f"{flag} {path} is read-only. Choose another path.")


def _is_stream(path: Path) -> bool:
    """Return whether `path` is a standard stream, a character device or a pipe."""
    return path in STANDARD_STREAMS or path.is_char_device() or path.is_fifo()


def _is_same_file(first: Path, second: Path) -> bool:
    """Return whether both paths exist and have one inode."""
    return first.exists() and second.exists() and first.samefile(second)


def _paths_collide(first: Path, second: Path) -> bool:
    """Return whether two paths, which need not exist, name one file on any file system."""
    return _is_same_file(first, second) or _normalize_path(first) == _normalize_path(second)


def _normalize_path(path: Path) -> str:
    """Resolve `path`, and fold its case and Unicode form as macOS does."""
    resolved = str(path.resolve())
    return unicodedata.normalize("NFD", resolved).casefold()


# ---- Writing ----
@contextmanager
def stage_output(path: Path) -> Iterator[Path]:
    """Yield a temporary path, whose content atomically replaces `path` if the block succeeds.

    A truncated output would not be recognized by the next run. The temporary file is in a new
    directory, so it cannot overwrite another file.

    Args:
        path: An output that `check_outputs` has accepted. A symbolic link is followed, and a
            stream is written to, not replaced.

    Yields:
        The path to write, which has the file name of `path`.
    """
    if _is_stream(path):
        with tempfile.TemporaryDirectory() as directory:
            staged_path = Path(directory, path.name)
            yield staged_path
            _copy_to_stream(staged_path, path)
        return

    target = path.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".tadet-", dir=target.parent) as directory:
        staged_path = Path(directory, path.name)
        yield staged_path
        if target.exists():
            shutil.copymode(target, staged_path)
        staged_path.replace(target)


def write_output(path: Path, content: str | bytes) -> None:
    """Write an output atomically, creating its parent directories.

    Args:
        path: An output that `check_outputs` has accepted.
        content: The file's bytes, or text to encode as UTF-8.
    """
    if isinstance(content, str):
        content = content.encode("utf-8", "backslashreplace")
    with stage_output(path) as staged_path:
        staged_path.write_bytes(content)


def _copy_to_stream(source_path: Path, stream_path: Path) -> None:
    """Copy a file to a stream. Reopening a redirected standard stream would truncate its file."""
    sys.stdout.flush()
    target = STANDARD_STREAMS.get(stream_path, stream_path)
    owns_descriptor = stream_path not in STANDARD_STREAMS
    with open(source_path, "rb") as source, open(target, "wb", closefd=owns_descriptor) as stream:
        shutil.copyfileobj(source, stream)


# ---- Recognizing earlier outputs ----
def _read_text(path: Path, length: int = -1) -> str:
    """Return up to `length` characters of any file, with universal newlines."""
    with open(path, encoding="utf-8", errors="replace") as file:
        return file.read(length)


def _head_matches(pattern: str, path: Path) -> bool:
    """Return whether the file begins with a match of the regular expression."""
    head = _read_text(path, HEAD_LENGTH)
    return re.match(pattern, head) is not None


def _is_audit_json(path: Path) -> bool:
    """Return whether the file is a JSON object with the keys of `Audit.to_dict`."""
    if not _head_matches(r'\{\s*"task":', path):
        return False
    try:
        document = json.loads(path.read_bytes())
    except ValueError:
        return False
    return {"models", "evidence", "budgets", "others", "joins", "verdict"} <= document.keys()


def _has_page_title(title: str, path: Path) -> bool:
    """Return whether the file is one of our HTML pages, with a title that begins with `title`."""
    head = r'<!doctype html>\n<html lang="en">\n(<meta .*>\n)+\n<title>'
    return _head_matches(head + re.escape(title), path)


def _is_report_page(kind: str, path: Path) -> bool:
    """Return whether the file is a fairness report of `kind`, which is "audit" or "run"."""
    if not _has_page_title("Fairness report: ", path):
        return False
    page = _read_text(path)
    if stamp := re.search(r'<meta name="tadet-report" content="(\w+)">', page):
        return stamp[1] == kind
    return kind == ("audit" if LEGACY_AUDIT_NOTE in page else "run")


def _is_rate_table(path: Path) -> bool:
    """Return whether the file is a table of rates, as CSV or LaTeX."""
    if _head_matches("model,protected,class,kind,group,", path):
        return True
    preamble = r"(% .*\n)*\{\\scriptsize\\setlength\{\\tabcolsep\}.*\n"
    if not _head_matches(preamble + re.escape(r"\begin{tabular}{@{}p{"), path):
        return False
    return _read_text(path).endswith(("people.\\par}\n", "\\end{tabular}}\n"))  # Or legacy.


def _is_blank_label_sheet(path: Path) -> bool:
    """Return whether the file is a label sheet with nothing beside its first column."""
    if not _head_matches("\ufeff.*,group\n", path):
        return False
    try:
        with open(path, encoding="utf-8-sig", newline="") as file:
            header, *rows = csv.reader(file, strict=True)
    except UnicodeDecodeError, csv.Error:
        return False
    return len(header) == 2 and all(row[1:] == [""] for row in rows)


def _is_exported_model(path: Path) -> bool:
    """Return whether the file is an ONNX model from torch with the metadata key tadet_version."""
    # Searching for the serialized protobuf fields avoids parsing up to 2 GB of weights.
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        has_producer = b"\x12\x07pytorch" in content[:16]
        return has_producer and content.rfind(b"\x0a\x0dtadet_version\x12") >= 0


def _is_png_plot(kind: PlotKind, legacy_name_pattern: str, path: Path) -> bool:
    """Return whether the file is a PNG stamped with `kind`, or a legacy plot with such a name."""
    from PIL import Image

    try:
        with Image.open(path, formats=["PNG"]) as image:
            if image.info:
                return image.info.get(PLOT_KIND_KEY) == kind
            has_legacy_format = image.size == LEGACY_PLOT_SIZE and image.mode == "RGB"
    except OSError, Image.DecompressionBombError:
        return False
    return has_legacy_format and re.fullmatch(legacy_name_pattern, path.name) is not None


def _is_rate_plot(path: Path) -> bool:
    """Return whether the file is an SVG, a PDF or a PNG with one of the `RATE_PLOT_KINDS`."""
    kinds = "|".join(RATE_PLOT_KINDS)
    svg_stamp = f'data-{PLOT_KIND_KEY}="({kinds})"|aria-label="Forest plot of '
    if _head_matches(f"<svg [^>]*({svg_stamp})", path):
        return True
    # A paper that includes the plot has its keywords too, but not matplotlib's first object.
    if _head_matches(r"%PDF-1\.4\n%.*\n1 0 obj\n<< /Type /Catalog /Pages 2 0 R >>\n", path):
        return bool(re.search(rf"/Keywords \({PLOT_KIND_KEY}=({kinds})\)", _read_text(path)))
    return any(_is_png_plot(kind, "", path) for kind in RATE_PLOT_KINDS)


def _is_word_plot(path: Path) -> bool:
    """Return whether the file is a plot of words. A legacy one is named after the vectors' file."""
    vectors_path = path.with_suffix("")
    has_vectors = vectors_path.is_file() and _head_matches(WORD_VECTORS_PATTERN, vectors_path)
    return _is_png_plot(PlotKind.WORDS, r".+\.png" if has_vectors else "", path)


def _is_debiased_vectors(path: Path) -> bool:
    """Return whether the file has word vectors with six decimals, and their plot beside it."""
    # GloVe and word2vec also write six decimals, so only the plot identifies the writer.
    plot_path = path.with_name(path.name + ".png")
    has_plot = plot_path.is_file() and _is_word_plot(plot_path)
    return has_plot and _head_matches(WORD_VECTORS_PATTERN, path)


AUDIT_JSON = OutputFormat("an earlier audit's JSON", _is_audit_json)
AUDIT_PAGE = OutputFormat(
    "an earlier audit's page", partial(_is_report_page, "audit"), (".html", ".htm")
)
RUN_PAGE = OutputFormat(
    "an earlier report on a run", partial(_is_report_page, "run"), (".html", ".htm")
)
RATE_TABLE = OutputFormat("an earlier table of rates", _is_rate_table, (".csv", ".tex"))
RATE_PLOT = OutputFormat("an earlier plot of rates", _is_rate_plot, (".svg", ".png", ".pdf"))
SLICES_PAGE = OutputFormat(
    "an earlier page of slices",
    partial(_has_page_title, "Where the model fails<"),
    (".html", ".htm"),
)
LABEL_SHEET = OutputFormat("a blank label sheet", _is_blank_label_sheet, (".csv",))
ONNX_MODEL = OutputFormat("an earlier exported model", _is_exported_model, (".onnx",))
TEST_VECTORS = OutputFormat(
    "an earlier file of test vectors",
    partial(_head_matches, r'\{\n "format": \d+,\n "tolerances":'),
)
WORD_VECTORS = OutputFormat("earlier debiased vectors beside their plot", _is_debiased_vectors)
WORD_PLOT = OutputFormat("an earlier plot of words", _is_word_plot)
ACTIVATIONS_PLOT = OutputFormat(
    "an earlier plot of activations",
    partial(_is_png_plot, PlotKind.ACTIVATIONS, r"activations-head\d+-channel\d+\.png"),
)
ATTRIBUTES_PLOT = OutputFormat(
    "an earlier plot of attributes", partial(_is_png_plot, PlotKind.ATTRIBUTES, r"attributes\.png")
)
CURVES_PLOT = OutputFormat("earlier training curves", partial(_is_png_plot, PlotKind.CURVES, ""))
CELLS_PLOT = OutputFormat(
    "an earlier plot of cell sizes", partial(_is_png_plot, PlotKind.CELLS, r"cells(-\d+)?\.png")
)
TRADE_OFF_PLOT = OutputFormat(
    "an earlier comparison's plot",
    partial(_is_png_plot, PlotKind.TRADE_OFF, r"[\w=+-]+-[\w=+-]+\.png"),  # TASK-PROTECTED
)
COMPARISON_MARKDOWN = OutputFormat(
    "an earlier comparison's Markdown table",
    partial(_head_matches, r"\*\*.*\*\*\n\n\| Method \| Weights \| .* \| Minutes \| Control \|"),
)
COMPARISON_LATEX = OutputFormat(
    "an earlier comparison's LaTeX table",
    partial(_head_matches, r"% Test split, percent\. EO is "),
)
COMPARISON_CSV = OutputFormat(
    "an earlier comparison's CSV table", partial(_head_matches, "setting,method,weights,seeds,")
)
SWEEP_CSV = OutputFormat(
    "an earlier comparison's sweep",
    partial(_head_matches, r"setting,method,weights,validation_|\n\Z"),  # An empty sweep is \n.
)
