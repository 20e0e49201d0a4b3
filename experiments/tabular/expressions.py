"""Column expressions: `race`, `dx=mel,bcc`, `age:40,60`, and several of these joined by +.

>>> table = Table.from_columns("people", {"age": ["31", "?", "70"]})
>>> parse_expression(table, "age:60")
[BinningTerm(column=0, cuts=('60',))]
>>> column = evaluate_expression(table, "age:60")
>>> column.categories, column.codes.tolist()
(['under 60', '60 and over'], [0, -1, 1])
"""

import functools
import itertools
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal

import numpy as np

from ..console import format_truncated_list
from ..torchless import Array
from .encoding import (
    MAX_CATEGORY_COUNT,
    EncodedColumn,
    check_cell_count,
    encode_table_column,
    make_column,
)
from .grouping import is_nested_in
from .table import Table
from .values import (
    BINARY_CATEGORIES,
    MISSING,
    MISSING_TOKENS,
    NUMBER_PATTERN,
    THOUSANDS_PATTERN,
    Value,
    normalize_name,
    normalize_text,
    normalize_token,
    parse_multivalue,
    parse_value,
    split_multivalue,
    suggest_names,
)

CODE_PATTERN = r"[A-Z][A-Z0-9-]{0,4}"  # Such as EU and APAC.
BINARY_CODES = ({"M", "F"}, {"Y", "N"}, {"T", "F"})  # NA cannot be a third code of these.
NEGATION_PATTERN = r"(?<![^\W_])(no|non|not|without)[\W_]+"


@dataclass(frozen=True)
class CategoryTerm:
    """`race`: one category for each value of a column."""

    column: int


@dataclass(frozen=True)
class SelectionTerm:
    """`dx=mel,bcc`: yes for `values`, which are spelled as in the table, and otherwise no."""

    column: int
    values: tuple[str, ...]
    is_exact: bool = False  # Written with ==, which accepts that similar values are no.


@dataclass(frozen=True)
class BinningTerm:
    """`age:40,60`: one category for each interval between `cuts`."""

    column: int
    cuts: tuple[str, ...]


Term = CategoryTerm | SelectionTerm | BinningTerm


# ---- References to columns, for use before the table is known ----
@functools.lru_cache(maxsize=1000)
def get_referenced_names(expression: str) -> frozenset[str]:
    """Return every substring of `expression` that could be a column name, normalized."""
    text = normalize_name(expression)
    starts = [0] + [match.end() for match in re.finditer(r"\+", text)]
    ends = [match.start() for match in re.finditer(r"[+=:]|$", text)]
    return frozenset(text[start:end] for start in starts for end in ends) - {""}


def count_referencing_expressions(names: Iterable[str], expressions: Iterable[str]) -> int:
    """Return how many of `expressions` may refer to one of the column `names`."""
    normalized_names = set(map(normalize_name, names))
    return sum(bool(get_referenced_names(text) & normalized_names) for text in expressions)


def get_referenced_columns(table: Table, expressions: Iterable[str | None]) -> set[int]:
    """Return the columns that `expressions` may refer to. Names in other tables are ignored."""
    names = {name for text in expressions if text for name in get_referenced_names(text)}
    return {i for i, name in enumerate(table.column_names) if normalize_name(name) in names}


# ---- Parsing ----
def parse_expression(table: Table, expression: str) -> list[Term]:
    """Parse `expression` against the columns and values of `table`.

    Names and values may contain the operators, so the longest match wins.

    Raises:
        ValueError: If it refers to a column or value that `table` lacks, or a cut is no number.
    """
    parts = expression.split("+")
    terms = []
    while parts:
        term, part_count = _parse_longest_term(table, parts)
        terms.append(term)
        parts = parts[part_count:]
    return terms


def _parse_longest_term(table: Table, parts: list[str]) -> tuple[Term, int]:
    """Return the longest term that is a prefix of `parts`, and the number of parts in it."""
    for part_count in range(len(parts), 1, -1):
        with suppress(ValueError):
            return _parse_term(table, "+".join(parts[:part_count])), part_count
    return _parse_term(table, parts[0]), 1


def _parse_term(table: Table, text: str) -> Term:
    """Parse one term, whose column is the longest prefix that is a column name."""
    names = set(map(normalize_name, table.column_names))
    ends = [match.start() for match in re.finditer("[=:]|$", text)]
    end = max((end for end in ends if normalize_name(text[:end]) in names), default=ends[0])
    column = table.find_column(text[:end])
    operator = text[end : end + 1]
    arguments = text[end + 1 :].split(",")
    if text[end : end + 2] == "==":
        try:  # A value may itself begin with =.
            return SelectionTerm(column, _resolve_values(table, column, arguments))
        except ValueError:
            values = _resolve_values(table, column, text[end + 2 :].split(","))
            return SelectionTerm(column, values, is_exact=True)
    if operator == "=":
        return SelectionTerm(column, _resolve_values(table, column, arguments))
    if operator == ":":
        cuts = tuple(cut.strip() for cut in arguments)
        if not all(re.fullmatch(NUMBER_PATTERN, cut) for cut in cuts):
            raise table.make_error(f"the cuts in {text!r} must be numbers, as in age:40,60.")
        return BinningTerm(column, cuts)
    return CategoryTerm(column)


def _resolve_values(table: Table, column: int, arguments: list[str]) -> tuple[str, ...]:
    """Return the table's spelling of each value in a comma-separated list of `arguments`."""
    fields = table.parse_distinct_values(column)
    items = {item: parse_value(item) for text in fields for item in split_multivalue(text)}
    spelling_by_value = {value: text for text, value in [*items.items(), *fields.items()]}
    spelling_by_token = {normalize_token(text): text for text in [*items, *fields]}
    spelling_by_text = {normalize_text(text): text for text in items}

    def find_spelling(text: str) -> str | None:
        if "," in text:  # A comma separates values, unless a field has exactly this spelling.
            return spelling_by_text.get(normalize_text(text))
        similar = spelling_by_token.get(normalize_token(text))
        if similar is not None and parse_value(similar) == parse_value(text):
            return similar
        return spelling_by_value.get(parse_value(text), similar)

    spellings = []
    while arguments:
        for count in range(len(arguments), 0, -1):
            spelling = find_spelling(",".join(arguments[:count]))
            if spelling is not None:
                break
        else:
            name = table.column_names[column]
            hint = suggest_names(arguments[0], itertools.islice(items, 10_000))
            raise table.make_error(f"{name} is never {arguments[0]!r}. {hint}")
        spellings.append(spelling)
        arguments = arguments[count:]
    return tuple(spellings)


def get_expression_columns(table: Table, expressions: Iterable[str]) -> set[int]:
    """Parse `expressions`, and return the columns that they read."""
    return {term.column for text in expressions for term in parse_expression(table, text)}


# ---- Evaluating terms ----
def get_selected_values(table: Table, term: SelectionTerm) -> set[Value]:
    """Return the parsed values for which `term` is yes."""
    value_by_text = table.parse_distinct_values(term.column)
    return {value_by_text.get(text, table.parse_field(text)) for text in term.values}


def _get_missing_values(values: Iterable[Value]) -> set[Value]:
    """Return the missing-value tokens, and −1 too if the other `values` are positive numbers."""
    missing_values: set[Value] = {Decimal(-1), *MISSING_TOKENS}
    others = set(values) - missing_values
    if len(others) > 1 and all(isinstance(value, Decimal) and value > 0 for value in others):
        return missing_values
    return set(MISSING_TOKENS)


def _evaluate_selection(table: Table, term: SelectionTerm) -> EncodedColumn:
    """Encode each row as yes if its value, or one of its items, is selected."""
    selected_values = get_selected_values(table, term)
    value_by_text = table.parse_distinct_values(term.column)
    missing_values = _get_missing_values(value_by_text.values())
    # In a column that contains 1,2,3, the field 1,2 is also a list, and not a decimal number.
    texts = (text for text in value_by_text if not re.fullmatch(THOUSANDS_PATTERN, text))
    has_number_lists = any(re.fullmatch(r"\d+(, ?\d+){2,}|\d+, \d+", text) for text in texts)

    def get_code(text: str) -> int:
        values = parse_multivalue(text, value_by_text[text])
        if has_number_lists:
            values |= set(map(parse_value, text.split(",")))
        if values & selected_values:
            return 1
        return MISSING if value_by_text[text] in missing_values else 0

    name = f"{table.column_names[term.column]}={','.join(term.values)}"
    normalized_fields = set(map(normalize_text, value_by_text))
    for text in term.values:
        if "," in text and set(map(normalize_text, text.split(","))) <= normalized_fields:
            hint = "To select each of its items, add a space after the comma or reorder them."
            table.warn(f"In {name}, {text} is one value, as a field has that spelling.", hint)
    return make_column(name, BINARY_CATEGORIES, table.map_values(term.column, get_code))


def _list_fields(table: Table, column: int, mask: Array) -> list[str]:
    """Return the distinct fields of `column` in the rows of `mask`, sorted."""
    return table.get_series(column).filter(mask).unique().sort().to_list()


def _check_selection(table: Table, term: SelectionTerm, column: EncodedColumn) -> None:
    """Raise ValueError if an unselected field contains a selected word, unless it negates it."""
    words = [normalize_text(text) for text in term.values if isinstance(parse_value(text), str)]
    pattern = "|".join(rf"(?<![^\W_]){re.escape(word)}(?![^\W_])" for word in words if word)
    if term.is_exact or table.is_replay or not pattern:
        return
    negated_pattern = re.compile(f"{NEGATION_PATTERN}({pattern})")
    similar_fields = [
        repr(text)
        for text in _list_fields(table, term.column, column.codes == 0)
        if re.search(pattern, negated_pattern.sub("", normalize_text(text)))
    ]
    if similar_fields:
        selected_fields = list(map(repr, _list_fields(table, term.column, column.codes == 1)))
        exact_expression = f"{table.column_names[term.column]}=={','.join(term.values)}"
        raise table.make_error(
            f"{column.name} selects {format_truncated_list(selected_fields)}, but not "
            f"{format_truncated_list(similar_fields)}, with the same word. Add each intended value "
            f"after a comma, or write {exact_expression!r} to select no others."
        )


def _is_code_like(word: str, token: str) -> bool:
    """Return whether `word` is a short code in the same letter case as `token`."""
    has_same_case = (word.isupper(), word.islower()) == (token.isupper(), token.islower())
    return has_same_case and re.fullmatch(CODE_PATTERN, word.upper()) is not None


def _check_na_is_missing(table: Table, terms: Sequence[Term]) -> None:
    """Raise ValueError if NA, na or Na is among short codes of its case, so may be one of them."""
    if table.missing_values is not None or table.is_replay:
        return
    for term in terms:
        if isinstance(term, BinningTerm):
            continue
        value_by_text = table.parse_distinct_values(term.column)
        texts = {text for text, value in value_by_text.items() if value not in MISSING_TOKENS}
        words = [text for text in texts if isinstance(value_by_text[text], str)]
        tokens = sorted({"NA", "na", "Na"} & value_by_text.keys())
        is_selected = not set(tokens).isdisjoint(getattr(term, "values", ()))
        if is_selected or set(map(str.upper, texts)) in BINARY_CODES:
            continue
        for token in tokens:
            codes = sorted(word for word in words if _is_code_like(word, token))
            if len(codes) > len(texts) / 2:
                raise table.make_error(
                    f"column {table.column_names[term.column]} has {token} among codes such as "
                    f"{', '.join(codes[:3])}. Pass --missing-values none if {token} is a value, or "
                    f"--missing-values {token} if it is missing."
                )


def _evaluate_binning(table: Table, term: BinningTerm) -> EncodedColumn:
    """Encode each row by its bin. A bin includes its lower edge."""
    cut_by_edge = {float(cut): cut for cut in term.cuts}
    edges = sorted(cut_by_edge)
    cuts = [cut_by_edge[edge] for edge in edges]
    inner_bins = [f"{low} to under {high}" for low, high in itertools.pairwise(cuts)]
    categories = [f"under {cuts[0]}", *inner_bins, f"{cuts[-1]} and over"]

    numbers = table.parse_numbers(term.column)
    codes = np.searchsorted(edges, numbers, side="right")
    codes[np.isnan(numbers)] = MISSING
    is_negative = numbers < 0
    is_boolean = (np.abs(numbers[codes >= 0]) == 1).all()
    if (numbers[is_negative] == -1).all() and edges[0] > 0 and not is_boolean:
        codes[is_negative] = MISSING  # −1 is a common placeholder for an unknown age or type.
    name = f"{table.column_names[term.column]}:{','.join(cuts)}"
    return EncodedColumn(name, categories, codes, positive_index=1 if len(cuts) == 1 else None)


def evaluate_term(table: Table, term: Term) -> EncodedColumn:
    """Encode the rows of `table` by one term."""
    if term.column == table.file_column:
        raise table.make_value_error(0, term.column, "Expected labels, but these are file names.")
    match term:
        case CategoryTerm():
            return encode_table_column(table, term.column)
        case SelectionTerm():
            column = _evaluate_selection(table, term)
            _check_selection(table, term, column)
            return column
        case BinningTerm():
            return _evaluate_binning(table, term)


def _cross_columns(columns: list[EncodedColumn]) -> EncodedColumn:
    """Encode each observed combination of categories. A row is missing if any part is."""
    is_known = np.all([column.codes >= 0 for column in columns], axis=0)
    codes = np.where(is_known, 0, MISSING)
    combinations: list[list[str]] = [[]]
    for column in columns:
        names = column.categories
        if names == BINARY_CATEGORIES:  # "no, yes" would not identify the columns.
            names = [f"not {column.name}", column.name]
        pair_codes = codes[is_known] * len(names) + column.codes[is_known]
        observed_pair_codes, codes[is_known] = np.unique(pair_codes, return_inverse=True)
        pairs = [divmod(pair_code, len(names)) for pair_code in observed_pair_codes]
        combinations = [[*combinations[prefix], names[code]] for prefix, code in pairs]
    name = "+".join(column.name for column in columns)
    return EncodedColumn(name, [", ".join(names) for names in combinations], codes)


def _evaluate_terms(table: Table, terms: Sequence[Term]) -> EncodedColumn:
    """Encode the rows of `table` by a parsed expression, and validate the result."""
    columns = [evaluate_term(table, term) for term in terms]
    column = columns[0] if len(columns) == 1 else _cross_columns(columns)
    if len(column.categories) > MAX_CATEGORY_COUNT:
        raise table.make_error(
            f"{column.name} has {len(column.categories)} values, which exceeds the limit of "
            f"{MAX_CATEGORY_COUNT}. Use fewer columns."
        )
    if (column.codes == MISSING).all():
        raise table.make_error(f"{column.name} is missing in every row.")
    return column


# ---- Evaluating expressions ----
def evaluate_expression(table: Table, expression: str) -> EncodedColumn:
    """Encode the rows of `table` by `expression`.

    Raises:
        ValueError: If it is invalid, has too many categories, or is missing in every row.
    """
    terms = parse_expression(table, expression)
    column = _evaluate_terms(table, terms)
    _check_na_is_missing(table, terms)
    return column


def describe_selections(table: Table, expressions: Iterable[str]) -> list[str]:
    """Return the fields that each COLUMN=VALUE term selects. Other tables' columns are ignored."""
    descriptions = []
    for expression in expressions:
        if not get_referenced_columns(table, [expression]):
            continue
        for term in parse_expression(table, expression):
            if isinstance(term, SelectionTerm):
                column = _evaluate_selection(table, term)
                fields = list(map(repr, _list_fields(table, term.column, column.codes == 1)))
                descriptions.append(f"{column.name} is {format_truncated_list(fields)}")
    return descriptions


def evaluate_filters(table: Table, expressions: Sequence[str]) -> Array:
    """Return a mask of the rows for which every one of the --where `expressions` is yes.

    Raises:
        ValueError: If an expression is not binary, or no row remains.
    """
    mask = np.ones(len(table), bool)
    for expression in expressions:
        column = _evaluate_terms(table, parse_expression(table, expression))
        if column.positive_index is None:
            hint = "Write COLUMN=VALUE, and repeat --where for each column."
            raise table.make_error(f"--where {expression} is not a binary condition. {hint}")
        mask &= column.codes == column.positive_index
    if not mask.any():
        raise table.make_error(f"no row satisfies --where {' --where '.join(expressions)}.")
    return mask


def check_groups_mix_classes(target: EncodedColumn, attribute: EncodedColumn) -> None:
    """Raise ValueError if every group of `attribute` has a single class of `target`."""
    classes = target.codes[(target.codes >= 0) & (attribute.codes >= 0)]
    if (classes != classes[:1]).any() and is_nested_in(attribute.codes, target.codes):
        raise ValueError(
            f"Every group of {attribute.name} has a single class of {target.name}, so it encodes "
            "the label, and no class can be compared between groups. Pass the attribute itself "
            "as --protected (sensitive_features in Python)."
        )


def encode_target_and_attribute(
    table: Table, task: str, protected: str
) -> tuple[EncodedColumn, EncodedColumn]:
    """Evaluate the expressions `task` and `protected`, and check that fairness is defined on them.

    Raises:
        ValueError: If they share a column, either is constant or ambiguous, the groups encode the
            classes, or they have too many cells.
    """
    target_terms = parse_expression(table, task)
    attribute_terms = parse_expression(table, protected)
    if {term.column for term in target_terms} & {term.column for term in attribute_terms}:
        raise ValueError(f"--task {task} and --protected {protected} must use different columns.")
    target = _evaluate_terms(table, target_terms)
    attribute = _evaluate_terms(table, attribute_terms)
    _check_na_is_missing(table, [*target_terms, *attribute_terms])
    for column in (target, attribute):
        if len(column.categories) < 2:
            value = column.categories[0]
            raise table.make_error(f"{column.name} is always {value!r}, but must have two values.")
    check_cell_count(len(target.categories), len(attribute.categories))
    if not table.is_replay:
        check_groups_mix_classes(target, attribute)
    for term in attribute_terms:
        if isinstance(term, SelectionTerm):
            _warn_of_merged_groups(table, term)
    return target, attribute


def _warn_of_merged_groups(table: Table, term: SelectionTerm) -> None:
    """Warn if `race=Black` merges several other values, whose gaps can then cancel."""
    column = _evaluate_selection(table, term)
    value_by_text = table.parse_distinct_values(term.column)
    unselected_texts = _list_fields(table, term.column, column.codes == 0)
    merged_count = len({value_by_text[text] for text in unselected_texts})
    if merged_count > 1:
        table.warn(
            f"{column.name} puts {merged_count} values in one group, which can hide gaps among "
            f"them. --protected {table.column_names[term.column]} compares them all."
        )
