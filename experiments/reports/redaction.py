"""Removal of identifiers from a report, which is made to be shared."""

import re
import shlex
from collections.abc import Collection, Sequence

from ..tabular.column_roles import PERSON_PATTERN
from ..tabular.expressions import count_referencing_expressions
from ..tabular.values import is_file_column_name, normalize_name

# The clauses in which warnings that older releases stored quote a person or a file.
WARNING_EXAMPLES = (
    (r", such as .*,(?= are in more than one split)", ""),
    (r", such as .*?(?=\. Remove the copies|\.?\Z)", ""),
    (r".* matches .*(?=\. The first is used)", "A name matches several files"),
)


def redact_warning(warning: str) -> str:
    """Return a warning on the data without its examples of people or files."""
    for pattern, replacement in WARNING_EXAMPLES:
        warning = re.sub(pattern, replacement, warning, flags=re.DOTALL)
    return warning


def redact_command(
    arguments: Sequence[str], filters: Sequence[str], identifier_columns: Collection[str] = ()
) -> str:
    """Return a shell command without the values of the filters that select people or files.

    Args:
        arguments: The words of the command.
        filters: Its --where and --unseen expressions.
        identifier_columns: The names of the key, person and file columns. A column that is named
            like a person or file column is an identifier even if it is not listed.
    """
    replacements = {}
    for expression in filters:
        column, separator, _ = expression.partition("=")
        is_identifier = (
            count_referencing_expressions(list(identifier_columns), [expression])
            or re.search(PERSON_PATTERN, normalize_name(column))
            or is_file_column_name(column)
        )
        if separator and is_identifier:
            replacements[expression] = f"{column}=..."
            for flag in ("--where", "--unseen"):
                replacements[f"{flag}={expression}"] = f"{flag}={column}=..."
    return shlex.join(replacements.get(argument, argument) for argument in arguments)
