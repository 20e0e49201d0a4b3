"""Parsing column expressions, and evaluating them to classes and groups."""

import pytest
from support import write_text_file

from experiments.tabular.expressions import (
    BinningTerm,
    CategoryTerm,
    SelectionTerm,
    evaluate_expression,
    evaluate_filters,
    parse_expression,
)
from experiments.tabular.readers import read_table
from experiments.tabular.table import Table


def make_table(tmp_path, fields):
    """Return a table whose column c has the slash-separated `fields`."""
    rows = [f'{index},"{field}"' for index, field in enumerate(fields.split(" / "))]
    return read_table(write_text_file(tmp_path, "\n".join(["row,c", *rows])), ["c"])


BINARY = ["no", "yes"]


@pytest.mark.parametrize(
    ("fields", "expression", "name", "categories", "codes"),
    [
        ("nv / Mel / mel  / bcc", "C", "c", ["bcc", "Mel", "nv"], [2, 1, 1, 0]),
        ("10 / 9 / 9.0 / 1e1", "c", "c", ["9", "10"], [1, 0, 0, 1]),
        ("1 / 1,000 / 1.0", "c", "c", ["1", "1,000"], [0, 1, 0]),
        ("1,000 / 0,000", "c", "c", BINARY, [1, 0]),
        ("male / male. / ｍａｌｅ / female", "c", "c", ["female", "male"], [1, 1, 1, 0]),
        ("３１．５ / 70", "c:60", "c:60", ["under 60", "60 and over"], [0, 1]),
        ("A B / AB", "c", "c", ["A B", "AB"], [0, 1]),
        ("TRUE / 0 / yes / 1.0 / No", "c", "c", BINARY, [1, 0, 1, 1, 0]),
        ("-1 / 1 / false", "c", "c", BINARY, [0, 1, 0]),
        ("f /  / NA / n/a / NaN / null / ? / Unknown / m", "c", "c", ["f", "m"], [0, *[-1] * 7, 1]),
        ("mel / nv / bcc / ?", "c=MEL, bcc", "c=mel,bcc", BINARY, [1, 0, 1, -1]),
        ("f / unknown / NA", "c=unknown", "c=unknown", BINARY, [0, 1, -1]),
        ("1 / TRUE / 0", "c=1", "c=1", BINARY, [1, 1, 0]),
        ("-1 / 1", "c=no", "c=-1", BINARY, [1, 0]),
        ("-1 / 0 / 1", "c=0", "c=0", BINARY, [0, 1, 0]),
        ("1 / 1,000 / 0", "c=1,000", "c=1,000", BINARY, [0, 1, 0]),
        ("1 / 1,000 / 0", "c=1", "c=1", BINARY, [1, 0, 0]),
        ("a / b / a,b", "c=a,b", "c=a,b", BINARY, [0, 0, 1]),
        ("Mass|Edema / Massive / Edema; Mass", "c=Mass", "c=Mass", BINARY, [1, 0, 1]),
        ("mel,bcc / bcc, mel / mel / nv", "c=mel", "c=mel", BINARY, [1, 1, 1, 0]),
        ("a/b / b+a / a & b / ['b', 'a'] / b (a) / ab", "c=a", "c=a", BINARY, [1, 1, 1, 1, 1, 0]),
        ("Asian / East Asian / Non-Asian / not_Asian", "c==Asian", "c=Asian", BINARY, [1, 0, 0, 0]),
        ("A / A+ / A- / N/A / B|N/A", "c==A", "c=A", BINARY, [1, 0, 0, -1, 0]),
        ("ER+|PR- / ER-|PR+", "c=ER+", "c=ER+", BINARY, [1, 0]),
        ("5 / <5 / 2.5 / 2,5 / 2.5|7 / 5|7", "c=5", "c=5", BINARY, [1, 0, 0, 0, 0, 1]),
        ("1 / 1,2 / 2,3,1 / 2", "c=1", "c=1", BINARY, [1, 1, 1, 0]),
        ("Black/African;Asian / Asian", "c=Black/African", "c=Black/African", BINARY, [1, 0]),
        ("a / b / a, b / c", "c=a,b", "c=a,b", BINARY, [1, 1, 1, 0]),
        ("0 / 1 / 2", "c=1,0", "c=1,0", BINARY, [1, 1, 0]),
        ("1.0 / 2.0 / 0.0", "c=2,0", "c=2.0,0.0", BINARY, [0, 1, 1]),
        ("1,0 / 0,0 / 2,0", "c=1,0", "c=1,0", BINARY, [1, 0, 0]),
        ("-1 / 1 / 6", "c=1", "c=1", BINARY, [-1, 1, 0]),
        ("-1 / 1 / 6", "c=-1", "c=-1", BINARY, [1, 0, 0]),
        ("-1 / 0 / 6", "c:4", "c:4", ["under 4", "4 and over"], [-1, 0, 1]),
        ("-1 / -2 / 6", "c:4", "c:4", ["under 4", "4 and over"], [0, 0, 1]),
        ("-1 / 3 / 6", "c:0", "c:0", ["under 0", "0 and over"], [0, 1, 1]),
        ("-1 / 1", "c:0.5", "c:0.5", ["under 0.5", "0.5 and over"], [0, 1]),
        ("41+ / 0-19", "c=41+", "c=41+", BINARY, [1, 0]),
        ("59.9 / 60 / ", "c:60", "c:60", ["under 60", "60 and over"], [0, 1, -1]),
        (
            "3 / 40 / 70,5",
            "c:60,40",
            "c:40,60",
            ["under 40", "40 to under 60", "60 and over"],
            [0, 1, 2],
        ),
    ],
)
def test_expression_gives_expected_categories_and_codes(
    tmp_path, fields, expression, name, categories, codes
):
    column = evaluate_expression(make_table(tmp_path, fields), expression)
    assert (column.name, column.categories, column.codes.tolist()) == (name, categories, codes)


def test_plus_gives_the_observed_combinations(tmp_path):
    text = "sex,age\nm,70\nf,20\nm,20\n?,70\nf,\n"
    column = evaluate_expression(
        read_table(write_text_file(tmp_path, text), ["sex+age:60"]), "Sex + age:60"
    )
    assert column.name == "sex+age:60"
    assert column.categories == ["f, under 60", "m, under 60", "m, 60 and over"]
    assert column.codes.tolist() == [2, 0, 1, -1, -1]


def test_exact_column_name_takes_precedence_over_operators(tmp_path):
    text = "BMI>=30,BMI>,ER+,ER,a:1,a,ER+a\n1,0,0,1,0,5,1\n0,30,1,0,1,0,0\n"
    table = read_table(write_text_file(tmp_path, text), ["BMI>=30"])
    for name in ("BMI>=30", "ER+", "a:1", "ER+a"):
        assert evaluate_expression(table, name).codes.tolist() == list(
            map(int, table.get_values(name))
        )
    assert evaluate_expression(table, "ER++BMI>=30").categories == [
        "not ER+, BMI>=30",
        "ER+, not BMI>=30",
    ]


def test_singleton_value_is_logged_but_not_stored(tmp_path, caplog):
    table = make_table(tmp_path, "yes / no / " * 20 + "yse")
    assert evaluate_expression(table, "c").categories == ["no", "yes", "yse"]
    assert "line 42: column c contains 'yse'" in caplog.text
    assert table.warnings == ["One value of c is in a single row."]


@pytest.mark.parametrize(
    ("fields", "expression", "message"),
    [
        ("30 / old", "c:60", "line 3: column c contains 'old'"),
        ("30 / 1,500", "c:60", "line 3: column c contains '1,500'. Write thousands"),
        ("30 / 40", "c:old", "must be numbers"),
        ("-1 / 0 / 1.0", "c", "mixes -1, 0 and 1"),
        ("mel / nv", "c=mel,bc", "never 'bc'"),
        ("mel / nv", "c+sex", "no column 'sex'"),
        ("? / NA", "c", "missing in every row"),
        (" / ".join(map(str, range(1001))), "c", "limit of 1,000 values. Bin it"),
    ],
)
def test_invalid_expression_raises_with_its_cause(tmp_path, fields, expression, message):
    with pytest.raises(ValueError, match=rf"table\.csv.*{message}"):
        evaluate_expression(make_table(tmp_path, fields), expression)


# ---- Filters ----

PEOPLE = Table.from_columns(
    "people", {"sex": ["f", "m", "f", "?", "x"], "age": ["70", "80", "20", "90", ""]}
)


def test_filters_keep_rows_that_satisfy_every_expression():
    assert evaluate_filters(PEOPLE, []).all()
    filtered = PEOPLE.take(evaluate_filters(PEOPLE, ["sex=f,m", "age:60"]))
    assert filtered.get_values("age") == ["70", "80"] and evaluate_expression(
        filtered, "sex"
    ).categories == ["f", "m"]


@pytest.mark.parametrize(
    ("filters", "message"),
    [(["sex"], "not a binary condition"), (["sex=x", "age:60"], "no row")],
)
def test_non_binary_or_empty_filter_raises(filters, message):
    with pytest.raises(ValueError, match=message):
        evaluate_filters(PEOPLE, filters)


def test_expression_is_parsed_to_typed_terms():
    assert parse_expression(PEOPLE, "Sex=F,m+age:40,60+sex") == [
        SelectionTerm(0, ("f", "m")),
        BinningTerm(1, ("40", "60")),
        CategoryTerm(0),
    ]


@pytest.mark.parametrize(
    ("expression", "positive_index"),
    [("sex=f", 1), ("age:60", 1), ("sex", None), ("age:40,60", None), ("sex=f+age:10", None)],
)
def test_only_a_binary_term_has_a_positive_class(expression, positive_index):
    assert evaluate_expression(PEOPLE, expression).positive_index == positive_index
