"""This module sets a report's sections as HTML: one file, with no script and nothing to fetch.

`sections` decides what is said, and the Jinja2 templates in templates/ hold all of the markup.
Names and messages come from the user's program, so every value that a template prints is escaped
and loses its control codes. No template may mark a value as safe.
"""

import functools
from pathlib import Path
from typing import TYPE_CHECKING

from . import sections
from .charts import charts_of
from .data import Run
from .notices import printable
from .sections import Layout
from .table import Overview
from .wording import spaced

if TYPE_CHECKING:
    import jinja2

_LETTERS = 120  # A line of a table has room for this many.
_WHOLE_PAGE = Layout(letters=_LETTERS, can_fold=True, is_whole_page=True)
_AFTER_A_CELL = Layout(letters=_LETTERS, can_fold=True)


def page(overview: Overview, run: Run) -> str:
    """Return the report as a complete HTML document."""
    return _render("page.html", overview, run, _WHOLE_PAGE)


def fragment(overview: Overview, run: Run) -> str:
    """Return the body of that document, with its styles, for a notebook to show."""
    return _render("report.html", overview, run, _WHOLE_PAGE)


def compact(overview: Overview, run: Run) -> str:
    """Return the summary after a notebook's cell: the table, and what needs attention, folded."""
    return _render("report.html", overview, run, _AFTER_A_CELL)


def _render(template: str, overview: Overview, run: Run, layout: Layout) -> str:
    content = sections.of_report(overview, run, layout)
    return templates().get_template(template).render(sections=content, layout=layout)


@functools.cache
def templates() -> "jinja2.Environment":
    """Return the Jinja2 environment that loads our templates."""
    import jinja2  # Most runs render no page, and should not pay for this import.

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        finalize=_without_control_codes,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["charts"] = charts_of
    environment.filters["class_name"] = lambda value: type(value).__name__
    environment.filters["spaced"] = spaced
    return environment


def _without_control_codes(value: object) -> object:
    is_output_of_macro = hasattr(value, "__html__")
    return value if is_output_of_macro else printable(value)
