"""A Parquet file gives the table that its CSV export gives."""

import datetime
import decimal
import math

import polars as pl
import pytest

from experiments.commands import audit as audit_command
from experiments.tabular.readers import read_table

TYPED_COLUMNS = {
    "boolean": (pl.Series([True, None]), ["true", ""]),
    "integer": (pl.Series([2**62 + 1, None]), [str(2**62 + 1), ""]),
    "float": (pl.Series([0.1 + 0.2, math.nan]), ["0.30000000000000004", ""]),
    "float32": (pl.Series([0.1, -math.inf], dtype=pl.Float32), ["0.1", "-inf"]),
    "decimal": (pl.Series([decimal.Decimal("1.50"), None]), ["1.50", ""]),
    "category": (pl.Series([" é ", None], dtype=pl.Categorical), ["é", ""]),
    "^date.*$": (pl.Series([datetime.date(2024, 2, 1), None]), ["2024-02-01", ""]),
    "midnight": (pl.Series([datetime.datetime(2024, 2, 1), None]), ["2024-02-01", ""]),
    "null": (pl.Series([None, None]), ["", ""]),
    "list": (pl.Series([["a", "b"], []]), ["a|b", "[]"]),
    "image": (pl.Series([{"bytes": b"\xff", "path": "a.jpg"}, None]), ["a.jpg", ""]),
}


def test_typed_columns_become_text_and_others_are_reported(tmp_path, caplog):
    ignored = {"blob": [b"\xff", b""], "embedding": [[0.5], [1.0]], "box": [{"x": 1}, {"x": 2}]}
    frame = pl.DataFrame(ignored | {name: series for name, (series, _) in TYPED_COLUMNS.items()})
    frame = frame.with_columns(month=pl.col("integer").ext.to(pl.Extension("period", pl.Int64)))
    frame.write_parquet(tmp_path / "table[1].parquet")
    table = read_table(tmp_path / "table[1].parquet", ["boolean"])
    columns = {name: table.get_values(index) for index, name in enumerate(table.column_names)}
    assert columns == {name: expected for name, (_, expected) in TYPED_COLUMNS.items()}
    assert table.column_names[table.file_column] == "image"
    assert "blob; embedding; box; month" in caplog.text


@pytest.mark.parametrize("content", [b"", b"y,a\n1,0\n", b"PAR1" + bytes(20), b"<html>"])
def test_invalid_file_is_rejected_by_name(tmp_path, content):
    (tmp_path / "table.parquet").write_bytes(content)
    with pytest.raises(ValueError, match=r"table\.parquet"):
        read_table(tmp_path / "table.parquet", ["y"])


def test_audit_of_joined_parquet_equals_that_of_csv(tmp_path):
    ids = pl.int_range(200, eager=True)
    tables = {
        "scores": pl.DataFrame(
            {"id": "p" + ids.cast(str), "score": ids * 37 % 200 / 200}
        ).reverse(),
        "labels": pl.DataFrame(
            {"id": "p" + ids.cast(str), "y": ids % 3 == 0, "age": (ids % 90).replace(7, None)}
        ),
    }
    for name, frame in tables.items():
        frame.write_csv(tmp_path / f"{name}.csv")
        frame.with_row_index("__index_level_0__").write_parquet(tmp_path / f"{name}.parquet")
    results = []
    for suffix in ("csv", "parquet"):
        argv = [f"{tmp_path}/scores.{suffix}", f"--data={tmp_path}/labels.{suffix}"]
        argv += ["--protected=age:45", "--threshold=0.5", f"--table={tmp_path}/rates.csv"]
        assert audit_command.main(argv) == 0
        results.append((tmp_path / "rates.csv").read_text())
    assert results[0] == results[1]
