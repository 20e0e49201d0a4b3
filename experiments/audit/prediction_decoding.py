"""Decode the predicted values of a table to class indices, by value."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from decimal import Decimal

import numpy as np

from ..console import format_truncated_list
from ..tabular import expressions
from ..tabular.encoding import MAX_SPELLING_COUNT, MAX_UNSEEN_CLASS_COUNT, EncodedColumn
from ..tabular.expressions import BinningTerm, CategoryTerm, SelectionTerm
from ..tabular.table import Table
from ..tabular.values import (
    BINARY_CATEGORIES,
    MISSING,
    MISSING_TOKENS,
    Value,
    normalize_token,
    parse_multivalue,
    parse_value,
)
from ..torchless import Array
from .scores import NO_CLASS

NAN_TOKENS = {"na", "nan", "null", "<na>", "n/a", "#n/a"}  # Never a class in a numeric column.
SPELLING_HINT = "Predict the label values, or use --prediction COLUMN=VALUE, COLUMN:CUT or --score."


def unescape_formula(text: str) -> str:
    """Remove the apostrophe that stops a spreadsheet from evaluating `text` as a formula."""
    return re.sub(r"^'(?=[=+@-])", "", text)


def parse_class_names(names: Iterable[str]) -> dict[str, Value]:
    """Return the parsed value of each of the class `names`."""
    return {name: parse_value(unescape_formula(name)) for name in names}


class PredictionDecoder:
    """Maps predicted values to the classes of a target.

    A predicted value has two interpretations: the name of a class, and, for a task such as
    `dx=mel,bcc`, a value of the task's column.

    Attributes:
        target: The true classes. Decoding appends any class that only a model predicts.
        is_categorical: Whether the classes are the values of one column.
        code_by_value: For COLUMN=VALUES, 1 or 0 for each value of the column; otherwise empty.
        missing_values: The non-blank values of the rows whose class is missing.
        label_sets: The items of each label that lists several.
        directory_names: The sorted class directories, if the classes come from directories.
        notes: Sentences on how the predictions were read.
    """

    def __init__(self, table: Table, task: str, target: EncodedColumn) -> None:
        self.target = target
        self.code_by_value: dict[Value, int] = {}
        self.missing_values: set[Value] = set()
        self.label_sets: list[set[Value]] = []
        self.directory_names: list[str] = []
        self.notes: list[str] = []
        term, *other_terms = expressions.parse_expression(table, task)
        self.is_categorical = isinstance(term, CategoryTerm) and not other_terms
        if other_terms or isinstance(term, BinningTerm):
            return
        value_by_text = table.parse_distinct_values(term.column)
        if isinstance(term, SelectionTerm):
            self._encode_selection(value_by_text, expressions.get_selected_values(table, term))
        unlabeled_texts = table.get_series(term.column).filter(target.codes < 0).unique()
        self.missing_values = {value_by_text[text] for text in unlabeled_texts} - {""}
        known_values = set(value_by_text.values()) - set(MISSING_TOKENS)
        if all(isinstance(value, Decimal) for value in known_values):
            self.missing_values -= NAN_TOKENS
        items = [parse_multivalue(text, value) - {value} for text, value in value_by_text.items()]
        self.label_sets = [label_set for label_set in items if len(label_set) > 1]

    def _encode_selection(self, value_by_text: Mapping[str, Value], selected: set[Value]) -> None:
        """Fill `code_by_value` with whether each value, or item of a list, is `selected`."""
        for text, value in value_by_text.items():
            items = parse_multivalue(text, value)
            for item in items:
                if item in selected or item not in MISSING_TOKENS:
                    self.code_by_value[item] = int(item in selected)
            if items & selected:  # A list such as mel|nv.
                self.code_by_value[value] = 1

    @property
    def has_positive_class(self) -> bool:
        """Whether the target is binary with a positive class."""
        return self.target.positive_index is not None

    def match_class_names(self, value_by_text: Mapping[str, Value]) -> dict[str, int]:
        """Return the class of each text, or `NO_CLASS`, as a class name or as yes or no."""
        code_by_name = {parse_value(name): k for k, name in enumerate(self.target.categories)}
        if self.has_positive_class:
            code_by_name |= {parse_value(name): k for k, name in enumerate(BINARY_CATEGORIES)}
        codes = {}
        for text, value in value_by_text.items():
            literal_value = parse_value(unescape_formula(text))
            codes[text] = code_by_name.get(literal_value, code_by_name.get(value, NO_CLASS))
        return codes

    def match_column_values(self, value_by_text: Mapping[str, Value]) -> dict[str, int]:
        """Return the class of each text, or `NO_CLASS`, as a value of the task's column."""
        codes = {}
        for text, value in value_by_text.items():
            items = parse_multivalue(unescape_formula(text), value)
            codes[text] = max(self.code_by_value.get(item, NO_CLASS) for item in items)
        return codes

    def match_model_classes(self, names: Iterable[str]) -> dict[str, int] | None:
        """Return the target class of each model class in `names`, or None if one is uncovered."""
        value_by_name = parse_class_names(names)
        codes = self.match_class_names(value_by_name)
        if NO_CLASS in codes.values() and self.code_by_value:
            codes = self.match_column_values(value_by_name)
            if 1 in codes.values():  # The model's other classes are unselected, and so negative.
                codes = {name: max(0, code) for name, code in codes.items()}
        all_classes = set(range(len(self.target.categories)))
        return codes if all_classes <= set(codes.values()) else None

    def _match_values(self, table: Table, value_by_text: Mapping[str, Value]) -> dict[str, int]:
        """Return the class of each text, by the interpretation that matches more of them."""
        by_name = self.match_class_names(value_by_text)
        by_value = self.match_column_values(value_by_text)
        unmatched_names = list(by_name.values()).count(NO_CLASS)
        unmatched_values = list(by_value.values()).count(NO_CLASS)
        if unmatched_names == unmatched_values == 0 and by_name != by_value:
            texts = format_truncated_list(sorted(value_by_text))
            raise table.make_error(
                f"the predictions {texts} are ambiguous: they may be classes of "
                f"{self.target.name} or values of its column. {SPELLING_HINT}"
            )
        return by_name if unmatched_names <= unmatched_values else by_value

    def _check_no_missing_label_predicted(self, table: Table, column: int) -> None:
        """Reject a predicted missing-value token: it may be a class, whose rows must count."""
        if not self.missing_values or column == table.file_column:
            return
        for text, value in table.parse_distinct_values(column).items():
            if value in self.missing_values:
                raise table.make_error(
                    f"the model predicts {text!r}, which is a missing value in {self.target.name}. "
                    "If it is a class, rename it in both columns. If not, make it blank."
                )

    def _append_classes(self, table: Table, texts: Sequence[str]) -> None:
        """Append the classes `texts`, which a model predicts and no row has, to `target`."""
        name_by_value = {v: unescape_formula(text) for text, v in parse_class_names(texts).items()}
        names = list(name_by_value.values())
        categories = [*self.target.categories, *names]
        self.target = replace(self.target, categories=categories, positive_index=None)
        message = f"no row has the predicted {self.target.name} {format_truncated_list(names)}"
        table.warn(f"{table.source}: {message}. Those predictions count as errors.")

    def _check_numeric_directories(self, table: Table, column: int) -> None:
        """Reject predictions that are valid both as directory names and as different indices."""
        values = table.parse_distinct_values(column)
        tokens = {normalize_token(text) for text in values if values[text] not in MISSING_TOKENS}
        name_by_index = {str(index): name for index, name in enumerate(self.directory_names)}
        if not tokens <= name_by_index.keys() & set(self.directory_names):
            return
        conflicts = sorted(token for token in tokens if name_by_index[token] != token)
        if conflicts:
            raise table.make_error(
                f"the predicted {conflicts[0]} may be that directory, or torchvision's index of "
                f"the directory {name_by_index[conflicts[0]]}. Pass --data a table with each "
                "file's class, in the same coding as the predictions."
            )

    def _resolve_indices(self, table: Table, column: int) -> tuple[Table, int]:
        """Return a table and its column, with any class indices replaced by directory names."""
        name_by_index = {str(index): name for index, name in enumerate(self.directory_names)}
        value_by_text = table.parse_distinct_values(column)
        known = {
            text: value for text, value in value_by_text.items() if value not in MISSING_TOKENS
        }
        tokens = set(map(normalize_token, known))
        if not tokens <= name_by_index.keys() or tokens <= set(self.directory_names):
            return table, column
        name_by_text = {text: name_by_index[normalize_token(text)] for text in known}
        by_value = list(self._match_values(table, known).values())
        by_index = self._match_values(table, parse_class_names(name_by_text.values()))
        mapping = format_truncated_list([f"{i}={name}" for i, name in name_by_index.items()])
        name = table.column_names[column]
        if NO_CLASS not in by_value and by_value != [by_index[n] for n in name_by_text.values()]:
            raise table.make_error(
                f"{name} may contain class indices ({mapping}) or values of {self.target.name}. "
                f"Name the positive value, as in --prediction {name}=1, or write class names."
            )
        self.notes.append(
            f"{name} of {table.source} is read as class indices, in torchvision's sorted order of "
            f"the directories: {mapping}."
        )
        names = table.get_series(column).replace(name_by_text)
        resolved = Table.from_series(table.source, [name], [names], table.line_numbers)
        return replace(resolved, warnings=table.warnings, missing_values=()), 0

    def decode_column(self, table: Table, column: int, model_classes: Sequence[str] = ()) -> Array:
        """Return the class index of each predicted value in `column`, or `MISSING`.

        Args:
            table: A model's table.
            column: The index of its prediction column.
            model_classes: The names of the model's classes, if score columns declare them.

        Raises:
            ValueError: A value is not a class, or the values have two interpretations.
        """
        if column == table.file_column or table.count_distinct(column) > MAX_SPELLING_COUNT:
            hint = f"The column has too many distinct values to be classes. {SPELLING_HINT}"
            raise table.make_value_error(0, column, hint)
        if not model_classes:
            self._check_numeric_directories(table, column)
        table, column = self._resolve_indices(table, column)
        self._check_no_missing_label_predicted(table, column)
        value_by_text = {
            text: value
            for text, value in table.parse_distinct_values(column).items()
            if value not in MISSING_TOKENS or value in self.code_by_value
        }
        codes = self._match_values(table, value_by_text)
        unmatched = sorted(text for text, code in codes.items() if code == NO_CLASS)
        declared = parse_class_names(model_classes)
        is_multiclass = max(len(self.target.categories), len(model_classes)) > 2
        may_append = is_multiclass and self.is_categorical
        if may_append and 0 < len(unmatched) <= MAX_UNSEEN_CLASS_COUNT:
            # If a true class is never predicted, an unmatched value may be a misspelling of it.
            predicted_classes = set(self.match_class_names(declared | value_by_text).values())
            if predicted_classes >= set(np.unique(self.target.codes).tolist()) - {MISSING}:
                self._append_classes(table, unmatched)
                codes = self.match_class_names(value_by_text)
        if 1 in self.match_column_values(declared).values():
            # A declared class that no row has is unselected, and so negative.
            codes |= {text: 0 for text in unmatched if value_by_text[text] in declared.values()}

        predictions = table.map_values(column, lambda text: codes.get(text, MISSING))
        invalid_rows = np.flatnonzero(predictions == NO_CLASS)
        if invalid_rows.size:
            classes = f"{self.target.name} ({format_truncated_list(self.target.categories)})"
            hint = f"It is not a class of {classes}. {SPELLING_HINT}"
            raise table.make_value_error(invalid_rows[0], column, hint)
        return predictions

    def decode_expression(
        self, table: Table, expression: str, model_classes: Sequence[str] = ()
    ) -> Array:
        """Like `decode_column`, for an `expression` such as `guess`, `guess=bad` or `guess:60`."""
        try:
            term, *other_terms = expressions.parse_expression(table, expression)
        except ValueError:
            name, _, values = expression.partition("=")
            if not self.code_by_value or not self.target.name.endswith(f"={values}"):
                raise
            # The values are those of the task, and the model never predicts one of them.
            return self.decode_column(table, table.find_column(name), model_classes)
        if isinstance(term, CategoryTerm) and not other_terms:
            return self.decode_column(table, term.column, model_classes)
        if isinstance(term, SelectionTerm):
            self._check_no_missing_label_predicted(table, term.column)
        try:
            predicted = expressions.evaluate_expression(table, expression)
        except ValueError as error:
            raise ValueError(f"{error} {SPELLING_HINT}") from None
        if self.has_positive_class and len(predicted.categories) == 2 and not other_terms:
            return predicted.codes
        codes = self.match_class_names(parse_class_names(predicted.categories))
        if NO_CLASS in codes.values():
            raise table.make_error(
                f"--prediction {predicted.name} has the classes "
                f"{format_truncated_list(predicted.categories)}, but --task {self.target.name} has "
                f"{format_truncated_list(self.target.categories)}. Use matching expressions."
            )
        return np.array([*codes.values(), MISSING])[predicted.codes]
