"""Sets the Markdown tables of the matrix's pages."""

from collections.abc import Iterable, Iterator, Sequence


def table(heading: Sequence[object], *rows: Iterable[object]) -> Iterator[str]:
    """Yield the table's lines, and an empty line after them."""
    for row in (heading, ["---"] * len(heading), *rows):
        yield "| " + " | ".join(map(_cell_text, row)) + " |"
    yield ""


def _cell_text(value: object) -> str:
    if value is None:
        return ""
    return str(value).replace("|", "\\|")
