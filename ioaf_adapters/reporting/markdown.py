"""The report as a Markdown table."""

import re
from collections.abc import Sequence

from . import wording
from .answer import answer
from .comparisons import worst_cases
from .data import Evaluation, Run
from .indicators import INDICATORS

_ENTITIES = {"<": "&lt;", ">": "&gt;", "&": "&amp;"}


def _text(words: str) -> str:
    """Escape all that could be markup, a link, a mention or the end of a cell."""
    plain = wording.printable(words)
    escaped = re.sub(r"[\\`*_\[\]|#~!$@]|:(?=//)|(?<=www)\.", r"\\\g<0>", plain)
    return re.sub("[<>&]", lambda found: _ENTITIES[found[0]], escaped)


def table(evaluations: Sequence[Evaluation], run: Run) -> str:
    heading, *rows = wording.overview(evaluations)
    cells = [heading, ["---"] * len(heading), *(list(map(_text, row)) for row in rows)]
    lines = [f"| {' | '.join(row)} |" for row in cells]
    legend = ", ".join(f"{code} {name}" for code, name in INDICATORS.items())
    notes = [
        *(
            f"{wording.name(each)} at {each.site}: {answer(each)}."
            for each in evaluations
            if each.overstatement
        ),
        *(
            f"{wording.name(each)} at {each.site}, {finding.code}: {finding.message}"
            for each in evaluations
            for finding in each.findings
        ),
        *(f"Worst case: {wording.worst_case(each)}." for each in worst_cases(evaluations)),
        *wording.circumstances(run),
    ]
    blocks = ["\n".join(lines), f"{wording.LEGEND} {legend}."] if rows else [wording.NOTHING_SEEN]
    return "\n\n".join(filter(None, [*blocks, "\n".join(f"- {_text(n)}" for n in notes)])) + "\n"
