"""The table reader: Parquet, and delimited text or JSON Lines that may be compressed with gzip."""

import csv
import gzip
import io
import itertools
import json
import re
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import polars as pl

from ..console import format_truncated_list, log, track_progress
from ..torchless import Array
from .layout import (
    NO_IMAGE_ROWS_MESSAGE,
    Layout,
    count_filled_fields,
    detect_layout,
    parse_row_count,
    parse_rows,
)
from .table import Table
from .values import IMAGE_SUFFIXES, MISSING_TOKENS, is_image_name, parse_missing_values

QuoteChar = Literal['"'] | None

MAX_TABLE_BYTES = 500_000_000
MAX_TABLE_LINES = 5_000_000
MAX_TABLE_FIELDS = 100_000_000
MAX_DISTINCT_VALUES = 20_000_000
MAX_LINE_BYTES = 1_000_000
HEADER_SEARCH_LINES = 200
BATCH_SIZE = 10_000  # Rows that exist as Python objects at one time.
TEXT_DTYPES = (pl.String, pl.Categorical, pl.Enum, pl.Boolean, pl.Date, pl.Time, pl.Null)
UNSUPPORTED_FORMATS = {
    **dict.fromkeys([".npy", ".npz"], "a NumPy array"),
    **dict.fromkeys([".pt", ".pth", ".pkl", ".pickle"], "a pickled array or object"),
    **dict.fromkeys([".feather", ".arrow", ".xls"], "a table in a binary format"),
}


# ---- Text ----
def check_not_html(path: Path) -> None:
    """Raise ValueError if `path` is a web page, which a failed download often saves."""
    with open(path, "rb") as file:
        prefix = file.read(1024).lower()
    if b"<!doctype html" in prefix or b"<html" in prefix:
        raise ValueError(f"{path} is a web page, so its download failed. Download it again.")


def _check_limit(path: Path, count: int, limit: int, unit: str) -> None:
    """Raise ValueError if `count` exceeds `limit`."""
    if count > limit:
        hint = "Keep only the rows and columns that you need."
        raise ValueError(f"{path} exceeds the limit of {limit:,} {unit} for a table. {hint}")


def _read_text(path: Path) -> str:
    """Return the decompressed UTF-8 content of `path`, with universal newlines."""
    suffix = path.suffix.lower()
    if suffix in UNSUPPORTED_FORMATS:
        raise ValueError(f"{path} is {UNSUPPORTED_FORMATS[suffix]}. Save it as a CSV table.")
    if zipfile.is_zipfile(path):
        raise ValueError(f"{path} is a zip or a workbook. Extract it, or save the table as CSV.")
    _check_limit(path, path.stat().st_size, MAX_TABLE_BYTES, "bytes")
    check_not_html(path)
    open_file: Any = gzip.open if suffix == ".gz" else open
    blocks = []
    size = 0
    try:
        with open_file(path, "rt", encoding="utf-8-sig") as file:
            while block := file.read(2**20):  # In blocks, as a small gzip file can expand hugely.
                size += len(block)
                _check_limit(path, size, MAX_TABLE_BYTES, "bytes")
                blocks.append(block)
    except UnicodeDecodeError:
        hint = "Save it as CSV in UTF-8, or if it is compressed, end its name with .gz."
        raise ValueError(f"{path} is not UTF-8 text. {hint}") from None
    except gzip.BadGzipFile, EOFError, zlib.error:
        raise ValueError(f"{path} is not a complete gzip file. Download it again.") from None
    return "".join(blocks)


def read_lines(path: Path) -> list[str]:
    """Return the lines of a UTF-8 text file, with their line endings. It may be gzipped."""
    return io.StringIO(_read_text(path)).readlines()


def _read_line_series(path: Path) -> pl.Series:
    """Return the lines of `path`, without line endings, and enforce the limits on them."""
    text = _read_text(path)
    _check_limit(path, text.count("\n"), MAX_TABLE_LINES, "lines")
    lines = pl.Series([text]).str.split("\n").explode()
    _check_limit(path, lines.str.len_bytes().to_numpy().max(), MAX_LINE_BYTES, "bytes per line")
    return lines


# ---- Delimited text ----
def _has_quotes(lines: pl.Series, layout: Layout) -> bool:
    """Return whether any of `lines` contains the layout's quote character."""
    return layout.quote_char is not None and lines.str.contains(layout.quote_char).any()


def _is_rectangular(lines: pl.Series, layout: Layout) -> bool:
    """Return whether each line is one RFC 4180 record with exactly the layout's columns."""
    delimiter = layout.delimiter
    if _has_quotes(lines, layout):
        field = f'(?:"(?:[^"]|"")*"|[^"{delimiter}]*)'
        if delimiter == " " or not lines.str.contains(f"^{field}(?:{delimiter}{field})*$").all():
            return False
        lines = lines.str.replace_all('"[^"]*"', "")
    field_counts = lines.str.count_matches(delimiter, literal=True) + 1
    return (field_counts == layout.column_count).all()


def _parse_rectangular(lines: pl.Series, layout: Layout) -> pl.DataFrame:
    """Parse `lines` that satisfy `_is_rectangular`."""
    header = layout.delimiter.join(map(str, range(layout.column_count)))
    content = pl.concat([pl.Series([header]), lines]).str.join("\n").cast(pl.Binary).item()
    return pl.read_csv(
        content, separator=layout.delimiter, quote_char=layout.quote_char, infer_schema=False
    )


def _iterate_padded_rows(
    path: Path, lines: pl.Series, layout: Layout
) -> Iterator[tuple[int, list[str]]]:
    """Yield the line number and fields of each non-blank row, padded to the layout's width."""
    width = layout.column_count
    min_width = count_filled_fields(layout.names)
    line_number = layout.header_line_count
    terminated_lines = (f"{line}\n" for line in track_progress(lines, f"Reading {path.name}"))
    rows = parse_rows(terminated_lines, layout.delimiter, strict=True, quote_char=layout.quote_char)
    try:
        for offset, row in rows:
            line_number = layout.header_line_count + offset
            filled_count = count_filled_fields(row)
            if not filled_count:
                continue
            if len(row) < min_width or filled_count > width:
                raise ValueError(
                    f"{path}: line {line_number}: the row {', '.join(row[:3])} has {len(row)} "
                    f"fields, but the header has {width}."
                )
            yield line_number, row[:width] + [""] * (width - len(row))
    except csv.Error as error:
        message = f"{path}: from line {line_number + 1}: a quote is misplaced ({error})."
        raise ValueError(message) from None


def _parse_irregular(path: Path, lines: pl.Series, layout: Layout) -> tuple[pl.DataFrame, Array]:
    """Parse and validate `lines` row by row, and return the frame and its line numbers."""
    schema = {str(column): pl.String for column in range(layout.column_count)}
    frames = [pl.DataFrame(schema=schema)]
    line_numbers: list[int] = []
    rows = _iterate_padded_rows(path, lines, layout)
    for batch in itertools.batched(rows, BATCH_SIZE, strict=False):
        line_numbers += [line_number for line_number, _ in batch]
        frames.append(pl.DataFrame([row for _, row in batch], schema, orient="row"))
    return pl.concat(frames, rechunk=True), np.array(line_numbers, np.int64)


def _parse_data_lines(path: Path, lines: pl.Series, layout: Layout) -> tuple[pl.DataFrame, Array]:
    """Parse the `lines` below the header, and return the frame and its line numbers.

    polars pads a short row without an error, and does not report line numbers. So it parses only
    files with one complete row per line, and the csv module parses the others.
    """
    if layout.delimiter == " " and not _has_quotes(lines, layout):
        lines = pl.Series([" ".join(line.split()) for line in lines], dtype=pl.String)
    is_filled = lines != ""
    filled_lines = lines.filter(is_filled)
    if not _is_rectangular(filled_lines, layout):
        return _parse_irregular(path, lines, layout)
    line_numbers = np.flatnonzero(is_filled.to_numpy()) + layout.header_line_count + 1
    return _parse_rectangular(filled_lines, layout), line_numbers


def _read_delimited(path: Path, expected_columns: Sequence[str], quote_char: QuoteChar) -> Table:
    """Read a file whose fields are separated by tabs, semicolons, commas or spaces."""
    lines = _read_line_series(path)
    first_lines = lines.head(HEADER_SEARCH_LINES).to_list()
    first_lines = io.StringIO("\n".join(first_lines)).readlines(MAX_LINE_BYTES)
    if quote_char is None:  # An unclosed quote must not merge lines, and names may be quoted.
        first_lines = [line.replace('"', "") for line in first_lines]
    layout = detect_layout(path, first_lines, expected_columns)._replace(quote_char=quote_char)
    _check_limit(path, (len(lines) - 1) * layout.column_count, MAX_TABLE_FIELDS, "fields")

    frame, line_numbers = _parse_data_lines(path, lines[layout.header_line_count :], layout)
    frame = frame.select(pl.all().str.strip_chars().fill_null(""))
    table = Table(frame, layout.names, path, line_numbers, layout.file_column)
    is_filled = frame.select(pl.any_horizontal(pl.all() != "")).to_series()
    if not is_filled.all():
        table = table.take(is_filled.to_numpy())

    declared_count = parse_row_count(first_lines[0])
    if layout.header_line_count and declared_count not in (None, len(table)):
        table.warn(f"{path} declares {declared_count} rows but contains {len(table)}.")
    return table


# ---- JSON Lines ----
def _format_json_value(value: Any) -> str:
    """Return a JSON value as a field. A list becomes a multi-valued field."""
    if isinstance(value, str):
        return value
    if isinstance(value, list):
        return "|".join(map(_format_json_value, value)) or "[]"
    return "" if value is None else json.dumps(value)


def _iterate_json_records(path: Path, lines: pl.Series) -> Iterator[tuple[int, dict[str, str]]]:
    """Yield each record with its line number. Numbers keep their spelling, unlike in polars."""
    decoder = json.JSONDecoder(parse_float=str, parse_int=str, parse_constant=str)
    for line_number, line in enumerate(track_progress(lines, f"Reading {path.name}"), 1):
        if not line.strip():
            continue
        try:
            record = decoder.decode(line)
        except json.JSONDecodeError, RecursionError:
            record = None
        if not isinstance(record, dict):
            example = '{"file": "a.jpg", "y": 1}'
            raise ValueError(f"{path}: line {line_number} is not a JSON object, such as {example}.")
        yield line_number, {key: _format_json_value(value) for key, value in record.items()}


def read_json_lines(path: Path) -> Table:
    """Read JSON Lines, with one column for each key. A key that a row lacks is blank there."""
    lines = _read_line_series(path)
    first_values: dict[str, str] = {}
    frames = []
    line_numbers: list[int] = []
    for batch in itertools.batched(_iterate_json_records(path, lines), BATCH_SIZE, strict=False):
        for line_number, record in batch:
            line_numbers.append(line_number)
            first_values |= {key: record[key] for key in record if key not in first_values}
        _check_limit(path, (len(lines) - 1) * len(first_values), MAX_TABLE_FIELDS, "fields")
        columns = [[record.get(key, "") for _, record in batch] for key in first_values]
        # The extra column preserves the height of a batch of empty objects.
        frames.append(pl.DataFrame([[""] * len(batch), *columns], orient="col"))
    if not first_values:
        raise ValueError(f"{path} has no rows.")

    frame = pl.concat(frames, how="diagonal", rechunk=True)
    series = [column.str.strip_chars() for column in frame.get_columns()[1:]]
    table = Table.from_series(path, list(first_values), series, np.array(line_numbers))
    table.file_column = _find_file_column(first_values.values())
    return table


def _find_file_column(first_values: Iterable[str]) -> int | None:
    """Return the index of the first image name among the columns' `first_values`, if any."""
    return next((index for index, text in enumerate(first_values) if is_image_name(text)), None)


# ---- Parquet ----
def _convert_to_text(column: pl.Expr, dtype: Any) -> pl.Expr | None:
    """Return `column` as the fields of a text table, or None if `dtype` has no such form."""
    if dtype == pl.Struct and "path" in dtype.to_schema():  # An image of Hugging Face's datasets.
        return _convert_to_text(column.struct.field("path"), dtype.to_schema()["path"])
    if dtype == pl.List and (dtype.inner == pl.String or dtype.inner.is_integer()):
        return column.cast(pl.List(pl.String)).list.join("|").replace("", "[]")
    if dtype == pl.Datetime:  # pandas stores a date as its midnight.
        return column.cast(pl.String).str.replace(r"( 00:00:00)?\.0+$", "")
    if not (dtype.is_numeric() or dtype in TEXT_DTYPES):
        return None
    return (column.fill_nan(None) if dtype.is_float() else column).cast(pl.String).str.strip_chars()


def _read_parquet(path: Path) -> Table:
    """Read the columns that have a text form. A null or a NaN is blank."""
    check_not_html(path)
    try:
        source = pl.scan_parquet(path.absolute(), glob=False)
        schema = source.collect_schema()
        row_count = source.select(pl.len()).collect().item()
        _check_limit(path, row_count, MAX_TABLE_LINES, "rows")
        _check_limit(path, row_count * len(schema), MAX_TABLE_FIELDS, "fields")
        columns = [_convert_to_text(pl.nth(i), dtype) for i, dtype in enumerate(schema.dtypes())]
        readable = {name: c for name, c in zip(schema, columns, strict=True) if c is not None}
        # Numbered, since polars reads a name such as ^a$ as a regular expression.
        frame = source.select(c.alias(str(i)) for i, c in enumerate(readable.values())).collect()
    except pl.exceptions.PolarsError as error:
        raise ValueError(f"{path} cannot be read as Parquet: {error}") from None
    if ignored := [name for name in schema if name not in readable]:
        names = format_truncated_list(ignored)
        log.warning(f"{path}: columns that are not text, numbers or dates are ignored: {names}.")
    if frame.is_empty():
        raise ValueError(f"{path} has no rows.")
    # As in a CSV file, the index that pandas adds has no name, and so it is not a join key.
    column_names = [re.sub(r"^__index_level_\d+__$", "", name) for name in readable]
    table = Table.from_series(path, column_names, frame.get_columns())
    table.file_column = _find_file_column(table.frame.row(0))
    return table


# ---- Any table ----
def _check_image_names(table: Table) -> None:
    """Raise ValueError unless every row of `table` has an image file name."""
    if table.file_column is None or not len(table):
        raise table.make_error(NO_IMAGE_ROWS_MESSAGE)
    extensions = table.get_series(table.file_column).str.extract(r"(\.[^.]*)$").fill_null("")
    invalid_rows = (~extensions.str.to_lowercase().is_in(IMAGE_SUFFIXES)).arg_true()
    if len(invalid_rows):
        hint = "Expected an image file name."
        raise table.make_value_error(invalid_rows[0], table.file_column, hint)


def read_table(
    path: str | Path,
    expected_columns: Sequence[str] = (),
    missing_values: Sequence[str] | None = None,
    quote_char: QuoteChar = '"',
) -> Table:
    """Read a table of strings.

    Args:
        path: A .parquet file; or a delimited text or .jsonl file, which may be compressed as .gz.
        expected_columns: Column names or expressions, by which the header is recognized. If there
            are none, every row must name an image, and the header is above the first such row.
        missing_values: The values of --missing-values, or None for `MISSING_TOKENS`.
        quote_char: None if quotes in delimited text are ordinary characters.

    Raises:
        ValueError: If the file is malformed, ambiguous, or exceeds a size limit.
    """
    path = Path(path)
    name = path.name.lower().removesuffix(".gz")
    if name.endswith(".json"):
        raise ValueError(f"{path} is JSON. Save it as CSV, or as .jsonl with one object per line.")
    if name.endswith(".jsonl"):
        table = read_json_lines(path)
    elif name.endswith((".parquet", ".pq", ".parquet.gzip")):
        table = _read_parquet(path)
    else:
        table = _read_delimited(path, expected_columns, quote_char)
    if len(table) * len(table.column_names) > MAX_DISTINCT_VALUES:
        columns = set(range(len(table.column_names))) - {table.file_column}
        distinct_count = sum(map(table.count_distinct, columns))
        _check_limit(path, distinct_count, MAX_DISTINCT_VALUES, "distinct values")
    if not expected_columns:
        _check_image_names(table)
    table.missing_values = missing_values
    if extra_tokens := parse_missing_values(missing_values or ()) - set(MISSING_TOKENS):
        is_known = ~pl.all().str.to_lowercase().is_in(extra_tokens)
        table.frame = table.frame.select(pl.when(is_known).then(pl.all()).fill_null(""))
    return table
