"""Detects the delimiter and the header of a delimited text file from its first lines."""

import csv
import re
import statistics
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from .expressions import count_referencing_expressions
from .values import SPLIT_CODES, is_file_column_name, is_image_name, normalize_name, normalize_token

DELIMITERS = "\t;, "
CELEBA_FIRST_ATTRIBUTE = "5_o_Clock_Shadow"
NO_IMAGE_ROWS_MESSAGE = "no row has an image file name, such as 000001.jpg, and a value."


class Layout(NamedTuple):
    """The interpretation of a file under one delimiter."""

    delimiter: str
    names: list[str]  # The header's fields, as written.
    header_line_count: int  # All lines above the first data row.
    column_count: int
    filled_column_count: int  # Excludes trailing columns that are blank in the sampled rows.
    file_column: int | None
    quote_char: str | None = '"'  # None if quotes are ordinary characters.


def parse_rows(
    lines: Iterable[str], delimiter: str, strict: bool, quote_char: str | None = '"'
) -> Iterator[tuple[int, list[str]]]:
    """Yield each row's last line number, from 1, and its fields. `strict` validates quotes."""
    if delimiter == " ":
        lines = (line.strip().replace("\t", " ") for line in lines)
    reader = csv.reader(
        lines, delimiter=delimiter, quotechar=quote_char, skipinitialspace=True, strict=strict
    )
    for row in reader:
        yield reader.line_num, row


def count_filled_fields(row: list[str]) -> int:
    """Return the length of `row` without its trailing blank fields."""
    length = len(row)
    while length and not row[length - 1].strip():
        length -= 1
    return length


def parse_row_count(first_line: str) -> int | None:
    """Return the row count with which CelebA's attribute file begins, or None."""
    match = re.fullmatch(r"(\d+)[\s,;]*", first_line)
    return int(match[1]) if match else None


def _find_image_field(row: list[str]) -> int | None:
    """Return the index of the first image file name in a `row` of at least two fields."""
    return next((i for i, text in enumerate(row) if is_image_name(text) and len(row) > 1), None)


def _find_header(rows: list[list[str]], expected_columns: Sequence[str]) -> int:
    """Return the index of the row that names the most `expected_columns`, or −1 for no header."""
    match_counts = [count_referencing_expressions(row, expected_columns) for row in rows]
    image_rows = (i for i, row in enumerate(rows) if _find_image_field(row) is not None)
    first_image_row = next(image_rows, None)
    if first_image_row is not None:
        counts_above = match_counts[:first_image_row]
        if not counts_above or counts_above[-1] == max(counts_above):
            return first_image_row - 1
    # A title is narrower than the data rows, while a header lacks at most one name.
    widths = [count_filled_fields(row) for row in rows]
    min_width = statistics.mode(widths) - 1
    header = max(range(len(rows)), key=lambda i: (match_counts[i], widths[i] >= min_width))
    if not any(match_counts) and any(normalize_token(text) in SPLIT_CODES for text in rows[header]):
        return header - 1  # A split file needs no header.
    return header


def _try_delimiter(
    lines: list[str], delimiter: str, expected_columns: Sequence[str]
) -> Layout | None:
    """Return the layout of `lines` under `delimiter`, or None if there is then no data row."""
    parsed_rows = parse_rows(lines, delimiter, strict=False)
    row_by_line = {line: row for line, row in parsed_rows if re.search(r"\w", "".join(row))}
    rows = list(row_by_line.values())
    if not rows:
        return None
    header = _find_header(rows, expected_columns)
    data_rows = rows[header + 1 :]
    if not data_rows:
        return None
    file_column = _find_image_field(data_rows[0])
    if file_column is None and not expected_columns:
        return None
    names = [name.strip() for name in rows[header]] if header >= 0 else []
    column_count = max(statistics.mode(map(len, data_rows)), (file_column or 0) + 1)
    return Layout(
        delimiter,
        names=names[: count_filled_fields(names)],
        header_line_count=list(row_by_line)[header] if header >= 0 else 0,
        column_count=column_count,
        filled_column_count=max(count_filled_fields(row[:column_count]) for row in data_rows),
        file_column=file_column,
    )


def _find_header_offset(
    layout: Layout, has_row_count: bool, expected_columns: Sequence[str]
) -> int | None:
    """Return 1 if the first column is unnamed, 0 if it is named, and None if that is ambiguous.

    A header that is one name short may instead lack its last name, or be above unquoted decimal
    commas. A wrong offset would shift every column, so offset 1 needs evidence.
    """
    names, file_column = layout.names, layout.file_column
    unnamed_count = layout.filled_column_count - len(names)
    if not names or unnamed_count < 0:  # The reader reports a short row, with its line number.
        return 0
    is_aligned = file_column is not None and any(map(is_file_column_name, names[file_column:][:1]))
    if unnamed_count == 1 and file_column:  # R writes the row numbers first, with no name.
        shifted_name = normalize_name(names[file_column - 1])
        if is_file_column_name(shifted_name) and not shifted_name.endswith(("id", "index")):
            return None if is_aligned else 1
    if is_aligned:
        return 0
    if unnamed_count == 0:
        return None if _may_have_split_name(layout) else 0
    if unnamed_count > 1:
        return None
    if file_column == 0 and count_referencing_expressions(names[:1], expected_columns):
        return 1  # A label's name cannot belong to the column of files.
    is_celeba_or_r = layout.delimiter == " " or has_row_count or names[0] == CELEBA_FIRST_ATTRIBUTE
    return 1 if is_celeba_or_r and not is_file_column_name(names[0]) else None


def _may_have_split_name(layout: Layout) -> bool:
    """Return whether a name that contains a space may make CelebA's short header look complete."""
    names = layout.names
    if layout.delimiter != " " or layout.file_column != 0 or len(names) == 2:
        return False
    first_name_words = re.split(r"[\W_]", names[0])
    return not (
        CELEBA_FIRST_ATTRIBUTE in names[1:] or any(map(is_file_column_name, first_name_words))
    )


def detect_layout(path: Path, lines: list[str], expected_columns: Sequence[str]) -> Layout:
    """Return the layout under which the header names the most `expected_columns`.

    Args:
        path: The file, for error messages.
        lines: Its first lines.
        expected_columns: Column names or expressions.

    Returns:
        A layout with one name for each column. An unnamed column has the name "".

    Raises:
        ValueError: If there is no data row, or the names cannot be aligned with the columns.
    """

    def get_priority(layout: Layout) -> tuple[int, ...]:
        return (
            count_referencing_expressions(layout.names, expected_columns),
            layout.file_column is not None,
            max(len(layout.names), layout.column_count) > 1,
            layout.delimiter != " ",  # Spaces are the delimiter only if nothing else is.
            len(layout.names),
        )

    candidates = []
    for delimiter in DELIMITERS:
        with suppress(csv.Error):  # Under the wrong delimiter, a wide row is one oversized field.
            candidates.append(_try_delimiter(lines, delimiter, expected_columns))
    layout = max(filter(None, candidates), key=get_priority, default=None)
    if layout is None:
        message = "expected a header and data rows." if expected_columns else NO_IMAGE_ROWS_MESSAGE
        raise ValueError(f"{path}: {message}")

    has_row_count = layout.header_line_count > 1 and parse_row_count(lines[0]) is not None
    offset = _find_header_offset(layout, has_row_count, expected_columns)
    if offset is None:
        raise ValueError(
            f"{path}: the header has {len(layout.names)} names and the rows have "
            f"{layout.filled_column_count} fields, so their alignment is ambiguous. Give every "
            "column one name, and name the column of images 'file'."
        )
    names = [""] * offset + layout.names
    names += [""] * (layout.column_count - len(names))
    return layout._replace(names=names, column_count=len(names))
