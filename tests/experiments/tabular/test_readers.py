"""The table reader: formats, headers, size limits and malformed files."""

import gzip
import json
import os
import subprocess
import sys

import numpy as np
import polars as pl
import pytest
from support import ROOT, write_text_file

from experiments.tables import read_attributes
from experiments.tabular import readers
from experiments.tabular.expressions import evaluate_expression
from experiments.tabular.readers import read_table
from experiments.tabular.values import normalize_name

CSV_TEXT = "image_id,Big_Smile,Hat\na.jpg,1,-1\nb.jpg,-1,-1\nc.jpg,-1,1\n"
CELEBA_TEXT = "3\nBig_Smile Hat \na.jpg  1 -1\nb.jpg -1 -1\nc.jpg -1  1\n"
TEXT_BY_FORMAT = {
    "official": CELEBA_TEXT,
    "official, CRLF": CELEBA_TEXT.replace("\n", "\r\n"),
    "official, no count": CELEBA_TEXT[2:],
    "official, through a spreadsheet": "3,,\nBig_Smile,Hat,\n" + CSV_TEXT.partition("\n")[2],
    "semicolons and decimal commas": CSV_TEXT.replace(",", ";").replace("1", "1,0"),
    "tabs": CSV_TEXT.replace(",", "\t"),
    "padded": CSV_TEXT.replace(",", " , "),
    "old Mac line ends": CSV_TEXT.replace("\n", "\r"),
    "BOM, title, empty rows": "\ufeffMy faces, 2024\n,,\n\n" + CSV_TEXT.replace("\n", "\n,,\n\n"),
    "sep line": "sep=;\n" + CSV_TEXT.replace(",", ";"),
    "trailing delimiters": CSV_TEXT.replace("1\n", "1,\n"),
    "pandas index": CSV_TEXT.replace("image_id", ""),
    "other spelling": CSV_TEXT.replace("Big_Smile", "big smile"),
    "0/1": CSV_TEXT.replace("-1", "0"),
    "floats": CSV_TEXT.replace("1", "1.0"),
    "true/false": CSV_TEXT.replace("-1", "FALSE").replace("1", "True"),
    "yes/no": CSV_TEXT.replace("-1", "no").replace("1", "YES"),
    "R write.csv": '"","f","Big_Smile","Hat"\n"1","a.jpg",1,0\n"2","b.jpg",0,0\n"3","c.jpg",0,1\n',
    "R write.table": '"f" "Big_Smile" "Hat"\n"1" "a.jpg" 1 0\n"2" "b.jpg" 0 0\n"3" "c.jpg" 0 1\n',
    "file last": 'Hat,note,Big_Smile,f\n0,"x; y,\nz",1,a.jpg\n0,,0,b.jpg\n1,?,0,c.jpg\n',
    "unnamed notes": CSV_TEXT.replace("Hat", "Hat,").replace("1\n", "1,seen\n"),
    "a row twice": CSV_TEXT + "a.jpg,1,-1\n",
}


@pytest.mark.parametrize("format_name", TEXT_BY_FORMAT)
@pytest.mark.parametrize("columns", [["BIG SMILE", "hat"], None])
@pytest.mark.parametrize("name", ["table.csv", "list_attr_celeba.txt"])
def test_every_format_gives_the_same_attributes(tmp_path, format_name, columns, name):
    files, names, values = read_attributes(
        write_text_file(tmp_path, TEXT_BY_FORMAT[format_name], name), columns
    )
    values_by_name = dict(zip(map(normalize_name, names), values.T.tolist(), strict=True))
    assert files == ["a.jpg", "b.jpg", "c.jpg"] and values.dtype == bool
    assert values_by_name == {"bigsmile": [True, False, False], "hat": [False, False, True]}


def test_incorrect_row_count_warns_with_both_counts(tmp_path, caplog):
    assert len(read_attributes(write_text_file(tmp_path, "77" + CELEBA_TEXT[1:])).files) == 3
    assert "77 rows but contains 3" in caplog.text


@pytest.mark.parametrize(
    ("text", "column", "message"),
    [
        ("<!DOCTYPE html><html>Quota</html>", "Hat", "download failed"),
        (CSV_TEXT, "Big_Smil", "closest matches are: Big_Smile"),
        (
            CSV_TEXT.replace("b.jpg,-1,-1", "b.jpg,-1"),
            "Hat",
            "line 3: the row b.jpg, -1 has 2 fields",
        ),
        (CSV_TEXT.replace("b.jpg,-1,-1", "b.jpg,-1,1,1"), "Hat", "line 3: .* has 4 fields"),
        (CSV_TEXT.replace("c.jpg,-1,1", "c.jpg,-1,"), "Hat", "line 4: column Hat contains ''"),
        (
            CSV_TEXT.replace("c.jpg,-1,1", "c.jpg,-1,maybe"),
            None,
            "line 4: column Hat contains 'maybe'",
        ),
        (CSV_TEXT.replace("b.jpg,-1,-1", "b.jpg,-1,0"), "Hat", "mixes -1, 0 and 1"),
        (CSV_TEXT + "Total,1,1\n", "Hat", "line 5: .*'Total'. Expected an image"),
        (CSV_TEXT + "a.jpg,1,1\n", "Hat", "lines 2 and 5: a.jpg"),
        (CSV_TEXT.replace("Big_Smile", "hat"), "Hat", "2 columns named"),
        (CSV_TEXT.replace("a.jpg", "é.jpg").encode("cp1252"), "Hat", "Save it as CSV in UTF-8"),
        (CSV_TEXT.encode("utf-16"), "Hat", "UTF-8"),
        ('f,Hat,note\na.jpg,1,\nb.jpg,0,"open\nc.jpg,1,\n', "Hat", "from line 3: a quote"),
        (b"PK\x05\x06" + bytes(18), "Hat", "zip or a workbook"),
        ("", "Hat", "no row has an image"),
        ("f,race\na.jpg,Black\n", "race", "race=VALUE"),
        ("f,race\na.jpg,Black\n", "race=Blak", "closest matches are: Black"),
        ("f,race\na.jpg,Black\nb.jpg,NA\n", "race=Black", "line 3: column race contains 'NA'"),
    ],
)
def test_malformed_table_raises_with_its_cause(tmp_path, text, column, message):
    with pytest.raises(ValueError, match=rf"table\.csv.*{message}"):
        read_attributes(write_text_file(tmp_path, text), column and [column])


def test_text_column_accepts_a_selected_value(tmp_path):
    path = write_text_file(tmp_path, "file,age,race\na.jpg,9-Mar,East Asian\nb.jpg,,Black\n")
    _, names, values = read_attributes(path, ["Race=east_asian"])
    assert names == ["race=East Asian"] and values.tolist() == [[True], [False]]


def test_oversized_file_is_rejected_before_reading(tmp_path):
    path = write_text_file(tmp_path, CSV_TEXT)
    os.truncate(path, readers.MAX_TABLE_BYTES + 1)
    with pytest.raises(ValueError, match="limit of 500,000,000 bytes"):
        read_attributes(path)


@pytest.mark.parametrize(
    ("limit", "value", "message"),
    [
        ("MAX_TABLE_LINES", 3, "3 lines"),
        ("MAX_TABLE_FIELDS", 11, "11 fields"),
        ("MAX_LINE_BYTES", 12, "12 bytes per line"),
    ],
)
def test_line_and_field_limits_are_checked_before_parsing(
    tmp_path, monkeypatch, limit, value, message
):
    monkeypatch.setattr(readers, limit, value)
    monkeypatch.delattr(pl, "read_csv")
    with pytest.raises(ValueError, match=f"exceeds the limit of .*{message}"):
        read_table(write_text_file(tmp_path, CSV_TEXT))


def test_distinct_value_limit_is_enforced(tmp_path, monkeypatch):
    rows = [f"{i % 3},{i}.5" for i in range(2000)]
    path = write_text_file(tmp_path, "\n".join(["y,score", *rows]))
    table = read_table(path, ["y"])
    assert np.array_equal(table.parse_numbers("score"), np.arange(2000) + 0.5)
    assert np.array_equal(evaluate_expression(table, "y").codes, np.arange(2000) % 3)
    monkeypatch.setattr(readers, "MAX_DISTINCT_VALUES", 1000)
    with pytest.raises(ValueError, match="1,000 distinct values"):
        read_table(path, ["y"])


def test_tabular_imports_neither_torch_nor_scipy():
    modules = "experiments.tabular.readers, experiments.tabular.column_roles"
    code = f"import sys, {modules}; print(bool(sys.modules.keys() & ['torch', 'scipy']))"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT).strip() == b"False"


@pytest.mark.parametrize(
    ("text", "notes", "line_numbers"),
    [
        ("y,note\n1,a\n\n,\n0,b\n", ["a", "b"], [2, 5]),
        ('y,note\n1,"a,""b"""\n0,""\n', ['a,"b"', ""], [2, 3]),
        ('y,note\n1,"a\n\nb"\n0,c\n', ["a\n\nb", "c"], [4, 5]),
        ('y,note\n1,5" tall\n0,6" tall\n', ['5" tall', '6" tall'], [2, 3]),
        ('y,note\n1, "a,b"\n0,c,\n', ["a,b", "c"], [2, 3]),
        ("note,y\nx^2,1\nb,0\n", ["x^2", "b"], [2, 3]),  # x^ is also zlib's signature.
    ],
)
def test_quoted_fields_and_line_numbers_are_preserved(tmp_path, text, notes, line_numbers):
    table = read_table(write_text_file(tmp_path, text), ["y"])
    assert table.get_values("note") == notes
    assert table.line_numbers.tolist() == line_numbers


def test_quoted_delimiter_does_not_hide_a_short_row(tmp_path):
    path = write_text_file(tmp_path, 'y,note,a\n1,b,0\n0,b,1\n0,"c,d"\n')
    with pytest.raises(ValueError, match=r"line 4: .* 2 fields"):
        read_table(path, ["y"])


@pytest.mark.parametrize("ending", ["\n", "\t\n"])
def test_quotes_are_literal_without_a_quote_char(tmp_path, ending):
    path = write_text_file(tmp_path, f'text\ty\n"open\t1\nclosed"\t0{ending}')
    assert read_table(path, ["y"], quote_char=None).get_values("text") == ['"open', 'closed"']


# ---- JSON Lines and gzip ----

RECORDS = [
    {"file": "a.jpg", "sick": True, "findings": ["Mass", "Edema"], "id": 12345678901234567890},
    {"sick": False, "file": "b.jpg", "findings": [], "id": 1.5, "age": None},
    {"file": "c.jpg", "sick": 1, "findings": None, "age": 70},
]
JSON_LINES = "".join(json.dumps(record) + "\r\n\n" for record in RECORDS).encode()


@pytest.mark.parametrize(
    ("name", "content"),
    [("t.jsonl", JSON_LINES), ("T.JSONL.gz", gzip.compress(JSON_LINES, mtime=0))],
)
def test_json_lines_are_read_as_rows(tmp_path, name, content):
    table = read_table(write_text_file(tmp_path, content, name), ["sick"])
    assert table.get_file_names() == ["a.jpg", "b.jpg", "c.jpg"]
    assert table.line_numbers.tolist() == [1, 3, 5]
    assert table.get_values("id") == ["12345678901234567890", "1.5", ""]
    assert evaluate_expression(table, "sick").codes.tolist() == [1, 0, 1]
    assert evaluate_expression(table, "findings=Edema").codes.tolist() == [1, -1, -1]
    assert evaluate_expression(table, "age:60").codes.tolist() == [-1, -1, 1]


def test_size_limit_applies_to_decompressed_text(tmp_path, monkeypatch):
    path = write_text_file(tmp_path, gzip.compress((CSV_TEXT + "\n" * 2000).encode()), "t.csv.gz")
    assert read_attributes(path).values.tolist() == [[1, 0], [0, 0], [0, 1]]
    monkeypatch.setattr(readers, "MAX_TABLE_BYTES", 1000)
    with pytest.raises(ValueError, match="exceeds the limit"):
        read_table(path)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv.gz", gzip.compress(CSV_TEXT.encode(), mtime=0)[:-12], "not a complete gzip file"),
        ("t.csv.gz", CSV_TEXT, "not a complete gzip file"),
        ("t.csv", gzip.compress(CSV_TEXT.encode(), mtime=0), r"compressed.*\.gz"),
        ("t.jsonl", '{"y": 1}\n{"y": ', "line 2 is not a JSON object"),
        ("t.jsonl", "[1]", "line 1 is not a JSON object"),
        ("t.jsonl", "\n", "no rows"),
        ("t.json", '[{"y": 1}]', "is JSON. Save it as CSV"),
    ],
)
def test_malformed_gzip_or_json_raises_with_its_cause(tmp_path, name, content, message):
    with pytest.raises(ValueError, match=message):
        read_table(write_text_file(tmp_path, content, name), ["y"])


# ---- Headers ----


@pytest.mark.parametrize(
    "text",
    [
        "Pathology Hat\na.jpg 1 0\nb.jpg 0 0\n",
        "Pathology,Hat\na.jpg,1,0\nb.jpg,0,0\n",
        "sample,Pathology,Hat\na.jpg,1,0,1\nb.jpg,0,0,1\n",
        "img_id,file,Pathology,Hat\n1,a.jpg,1,0,1\n2,b.jpg,0,0,1\n",
        '"file"\t"Pathology"\t"Hat"\n"1"\t"a.jpg"\t1\t0\n"2"\t"b.jpg"\t0\t0\n',
        "celeb_id Pathology Hat\na.jpg 1 0\nb.jpg 0 0\n",
        "Pathology, Hat\n\nPathology Hat\na.jpg 1 0\nb.jpg 0 0\n",
        "scan,Pathology,Hat,url\na,1,0,\nb,0,0,http://x/b.jpg\n",
    ],
)
def test_header_names_align_with_their_columns(tmp_path, text):
    table = read_table(write_text_file(tmp_path, text), ["Pathology", "Hat"])
    assert table.get_values("Pathology") == ["1", "0"] and table.get_values("Hat") == ["0", "0"]


@pytest.mark.parametrize(
    ("text", "widths"),
    [
        ("2\nBig Smile Hat\na.jpg 1 0\nb.jpg 0 0\n", "3 names and the rows have 3"),
        ("scan,Smile,Hat\na.jpg,1,0,1\nb.jpg,0,0,1\n", "3 names and the rows have 4"),
        ("scan,Smile,Hat\na.jpg,1,0,\nb.jpg,0,0,\nc.jpg,0,0,1\n", "3 names and the rows have 4"),
        ("id,scan,Smile,Hat\n1,a.jpg,1,0,1\n", "4 names and the rows have 5"),
        ("Smile,Hat\n7,1,0\n8,0,0\n", "2 names and the rows have 3"),
        ("Smile Hat\na.jpg 1 0 1\n", "2 names and the rows have 4"),
    ],
)
def test_ambiguous_header_raises_with_both_widths(tmp_path, text, widths):
    with pytest.raises(ValueError, match=f"header has {widths} fields"):
        read_table(write_text_file(tmp_path, text), ["Hat"])


@pytest.mark.parametrize(
    "text",
    [
        "y,note,note,score\nno,,,0.5\nyes,,,-1e3\nno,,,NA\n",
        "Scores for y and others\n\ny;score\nno;0,5\n;\nyes;\N{MINUS SIGN}1000,0\nno;?\n",
        "y\tscore\r\nno\t.5\r\nyes\t-1000\r\nno\t\r\n",
        "y score\nno 0.5\nyes -1000\nno nan\n",
    ],
)
def test_table_without_images_is_read(tmp_path, text):
    table = read_table(write_text_file(tmp_path, text), ["y=yes", "score"])
    assert table.get_values("Y") == ["no", "yes", "no"] and table.get_file_names() == []
    np.testing.assert_array_equal(table.parse_numbers("score"), [0.5, -1000, np.nan])


def test_data_row_containing_an_expected_name_is_not_the_header(tmp_path):
    table = read_table(
        write_text_file(tmp_path, "file,gender\na.jpg,Male\nb.jpg,Female\n"), ["Male"]
    )
    assert table.column_names == ["file", "gender"]


def test_misspelled_column_gets_suggestions_from_the_header(tmp_path):
    table = read_table(
        write_text_file(tmp_path, "Results\nlabel,sex,score\ncat,f,3\ndog,m,4\n"), ["lable"]
    )
    with pytest.raises(ValueError, match="closest matches are: label"):
        evaluate_expression(table, "lable")


# ---- Real files ----


@pytest.mark.parametrize(
    ("sample", "counts"),
    [
        ("attr_official_crlf.txt", dict(Smiling=15, Male=12)),
        ("attr_no_count_line.txt", dict(Smiling=15, Male=12)),
        ("attr_truncated_lf.txt", dict(Smiling=15, Male=12)),
        ("attr_stale_count.txt", dict(Smiling=4, Male=1)),
        ("attr_kaggle.csv", dict(Smiling=15, Male=12)),
        ("attr_zero_one.csv", dict(Smiling=15, Male=12)),
        ("attr_pandas_unnamed_index.csv", dict(Smiling=15, Male=12)),
        ("attr_filename_header_crlf.csv", dict(Smiling=15, Male=12)),
        ("attr_absolute_png_paths.csv", dict(Attractive=7, Male=30)),
        ("attr_celebamask_hq.txt", dict(Smiling=7, Male=5)),
        ("attr_with_partition_column.csv", dict(Smiling=15)),
        ("other_waterbirds_metadata.csv", dict(y=30)),
    ],
)
def test_public_tables_have_expected_counts(shared, sample, counts):
    _, names, values = read_attributes(shared / "file-forms" / sample)
    assert counts.items() <= dict(zip(names, values.sum(axis=0), strict=True)).items()


def test_fairface_is_read_and_html_is_rejected(shared):
    directory = shared / "file-forms"
    for name in ("train", "spreadsheet_dates"):
        path = directory / f"other_fairface_{name}.csv"
        values = read_attributes(path, ["gender=Female", "race=Black"]).values
        counts = [path.read_text().count(word) for word in ("Female", "Black")]
        assert values.sum(axis=0).tolist() == counts
    with pytest.raises(ValueError, match="download failed"):
        read_attributes(directory / "other_drive_quota_page.txt")
