"""One table model, and its CSV, Markdown, LaTeX and plain text renderers."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from .. import console
from ..filesystem import escape_csv_formula, format_csv_row
from .latex import escape_latex


class StackedCell(NamedTuple):
    """A cell of an HTML or compact LaTeX table: `text` above `details` in smaller type."""

    text: str
    details: Sequence[str] = ()
    is_emphasized: bool = False


@dataclass(frozen=True)
class ReportTable:
    """A table whose renderers escape every cell.

    Attributes:
        header: The column names.
        rows: The cells, as strings. CSV also accepts numbers, booleans, and None for a blank.
            HTML and compact LaTeX also accept a `StackedCell`.
        title: The caption in Markdown, LaTeX and HTML.
        text_columns: The names of the left-aligned columns. The others contain numbers.
    """

    header: Sequence[str]
    rows: Sequence[Sequence[Any]]
    title: str = ""
    text_columns: Collection[str] = ()

    @classmethod
    def from_records(cls, records: Sequence[Mapping[str, Any]]) -> ReportTable:
        """Return a table with a column for every key of `records`, in order of appearance."""
        header = list(dict.fromkeys(name for record in records for name in record))
        return cls(header, [[record.get(name) for name in header] for record in records])

    def to_csv(self, line_terminator: str = "\n") -> str:
        """Return CSV in which a spreadsheet takes no text cell for a formula."""
        lines = []
        for row in [self.header, *self.rows]:
            cells = [escape_csv_formula(cell) if isinstance(cell, str) else cell for cell in row]
            lines.append(format_csv_row(cells).removesuffix("\n") + line_terminator)
        return "".join(lines)

    def to_text(self) -> str:
        """Return aligned columns for a terminal, without the title."""
        return console.format_table([self.header, *self.rows])

    def to_markdown(self) -> str:
        """Return a pipe table, below the title in bold."""
        alignment = ["---" if name in self.text_columns else "---:" for name in self.header]
        lines = [f"**{escape_markdown(self.title)}**", ""] if self.title else []
        for row in [self.header, alignment, *self.rows]:
            lines.append(f"| {' | '.join(map(escape_markdown, row))} |")
        return "\n".join(lines) + "\n"

    def to_latex(self) -> str:
        """Return a tabular environment that needs no package."""
        alignment = "".join("l" if name in self.text_columns else "r" for name in self.header)
        header, *rows = (" & ".join(map(escape_latex, row)) for row in [self.header, *self.rows])
        lines = [
            rf"\begin{{tabular}}{{{alignment}}}",
            rf"\multicolumn{{{len(self.header)}}}{{l}}{{{escape_latex(self.title)}}} \\ \hline",
            rf"{header} \\ \hline",
            *(rf"{row} \\" for row in rows),
            r"\hline",
            r"\end{tabular}",
        ]
        return "\n".join(lines) + "\n"

    def to_compact_latex(self) -> str:
        """Return a tabular of `StackedCell` rows, whose first column wraps, with no package."""
        value_count = len(self.header) - 1
        span = rf"\multicolumn{{{len(self.header)}}}{{@{{}}p{{{14 + 4 * value_count}em}}}}"
        headings = [_stack_latex(name.split()) for name in self.header[1:]]
        lines = [
            rf"\begin{{tabular}}{{@{{}}p{{14em}}{'r' * value_count}@{{}}}}",
            rf"{span}{{\textit{{{escape_latex(self.title)}}}}} \\ \hline",
            " & ".join([escape_latex(self.header[0], 12), *headings]) + r" \\ \hline",
        ]
        for label, *values in self.rows:
            font = r"\bfseries" if label.is_emphasized else ""
            first = rf"\raggedright{{{font} {escape_latex(label.text, 12)}}}"
            first += "".join(rf"\par\tiny {escape_latex(detail)}" for detail in label.details)
            cells = [_stack_latex([cell.text, *cell.details], r"\tiny ") for cell in values]
            lines.append(" & ".join([first, *cells]) + r" \tabularnewline[2pt]")
        return "\n".join([*lines, r"\hline\end{tabular}"])


def _stack_latex(lines: Sequence[str], lower_size: str = "") -> str:
    """Return a right-aligned cell. The font size command `lower_size` applies from line two."""
    content = rf"\\{lower_size}".join(map(escape_latex, lines))
    return rf"\begin{{tabular}}[t]{{@{{}}r@{{}}}}{content}\end{{tabular}}"


def escape_markdown(text: str) -> str:
    """Return `text` with every character escaped that Markdown would interpret in a table cell."""
    return re.sub(r"[\\|*`<_]|\](?=\()", r"\\\g<0>", console.escape_control_characters(text))
