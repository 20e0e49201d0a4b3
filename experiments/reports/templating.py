"""The Jinja2 environment of every HTML page."""

import functools
from pathlib import Path
from typing import TYPE_CHECKING

from .. import console

if TYPE_CHECKING:
    from jinja2 import Environment


@functools.cache
def _create_environment() -> Environment:
    """Return the environment, which escapes every value and raises for an undefined one."""
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parents[1]),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["percent"] = console.format_percent
    environment.filters["printable"] = console.escape_control_characters
    return environment


def render_template(name: str, /, **variables: object) -> str:
    """Render an HTML template.

    Args:
        name: The template's path within the toolkit, such as reports/templates/base.html.j2.
        **variables: The template's variables. Strings are escaped.
    """
    return _create_environment().get_template(name).render(variables)
