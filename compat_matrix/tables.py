"""Markdown tables."""

from collections.abc import Iterable, Iterator


def table(*rows: Iterable[object]) -> Iterator[str]:
    heading, *body = (["" if each is None else str(each) for each in row] for row in rows)
    for cells in (heading, ["---"] * len(heading), *body):
        yield "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"
    yield ""
