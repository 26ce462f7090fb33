"""The report for a terminal or a pipe."""

import io
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from . import advice, charts, extras, wording
from .answer import answer
from .comparisons import worst_cases
from .data import Evaluation, Run
from .indicators import INDICATORS
from .notices import encodable

_PLAIN_WIDTH = 100

_STYLES = {
    "invalid": "bold red",
    "unreliable": "bold red",
    "no_known_failure": "bold green",
    "not_checked": "bold yellow",
}


def plain(evaluations: Sequence[Evaluation], run: Run) -> str:
    buffer = io.StringIO()
    dumb: Any = {"color_system": None, "force_terminal": False, "force_jupyter": False}
    console = Console(file=buffer, width=_PLAIN_WIDTH, **dumb)
    _print(console, evaluations, run)
    return "\n".join(line.rstrip() for line in buffer.getvalue().splitlines())


def show(evaluations: Sequence[Evaluation], run: Run, file: Any) -> None:
    """`file` needs only a `write`."""
    file = sys.stdout if file is None else file
    if hasattr(file, "isatty") and file.isatty():
        console = Console(file=file)
        with console.capture() as coloured:
            _print(console, evaluations, run)
        words = coloured.get().removesuffix("\n")
    else:
        words = plain(evaluations, run)
    print(encodable(words, file), file=file)


def _text(words: str, style: str = "") -> Text:
    return Text(wording.printable(words), style=style)  # a Text is not read as markup


def _print(console: Console, evaluations: Sequence[Evaluation], run: Run) -> None:
    if not evaluations:
        console.print(_text(f"ioaf: {wording.NOTHING_SEEN}."))
    for number, evaluation in enumerate(evaluations):
        if number:
            console.print()
        console.print(_text(f"ioaf: {wording.title(evaluation)}", "bold"))
        rows = Table.grid(padding=(0, 0, 0, 2), pad_edge=True)
        rows.add_column(no_wrap=True)
        rows.add_column(overflow="fold")
        for label, body in _rows(evaluation):
            rows.add_row(_text(label, "cyan"), body)
        console.print(rows)
    closing = [f"worst case: {wording.worst_case(each)}." for each in worst_cases(evaluations)]
    for number, line in enumerate([*closing, *wording.circumstances(run)]):
        console.print(*[""] * (not number), _text(f"ioaf: {line}"), sep="\n")


def _rows(evaluation: Evaluation) -> Iterator[tuple[str, Text]]:
    shown: set[str] = set()
    verdict = _text(wording.spaced(evaluation.verdict), _STYLES[evaluation.verdict])
    yield "verdict", Text.assemble(verdict, _text(f": {answer(evaluation)}"))
    if accuracies := [
        f"{wording.spaced(name)} {it}" for name, it in wording.accuracies(evaluation)
    ]:
        yield "accuracy", _text("   ".join(accuracies[:3]), "bold")
        yield from (("", _text(each, "bold")) for each in accuracies[3:])
        if remarks := " ".join(wording.remarks(evaluation)):
            yield "", _text(remarks, "dim")
    for finding in evaluation.findings:
        if wording.is_harmless(finding.code, evaluation):
            prose = advice.split(finding.message)[0].partition(". ")[0].rstrip(".")
            yield "finding", _text(f"{finding.code}, {wording.HARMLESS}: {prose}.", "dim")
        elif finding.message != evaluation.reason:
            yield from _advice("finding", f"{finding.code}: ", finding.message, shown)
    for code in evaluation.triggered:
        yield from _triggered(code, evaluation, shown)
    if step := wording.next_step(evaluation):
        yield from _advice("next", "", step, shown)
    yield from _untriggered(evaluation)
    previous = None
    for heading, status, words in extras.lines(evaluation):
        style = {"triggered": "red", "clear": "dim", "not_applicable": "dim"}.get(status, "")
        yield heading * (heading != previous), _text(words, style)
        previous = heading
    bars = (row for plot in extras.plots(evaluation) for row in charts.bars(plot))
    for number, row in enumerate(bars):
        yield "plots" * (not number), _text(row)


def _advice(label: str, lead: str, words: str, shown: set[str]) -> Iterator[tuple[str, Text]]:
    """Its code gets a line of its own, to be copied whole, unless that has been `shown`."""
    prose, code = advice.split(words)
    if code in shown:
        prose, code = f"{prose.removesuffix(':')}, as above.", ""
    yield label, Text.assemble(_text(lead, "bold"), _text(prose))
    if code:
        shown.add(code)
        yield "", _text(f"  {code}", "cyan")


def _triggered(code: str, evaluation: Evaluation, shown: set[str]) -> Iterator[tuple[str, Text]]:
    indicator = evaluation.indicators[code]
    count = f"{INDICATORS.get(code, code)}: {indicator.count} of {indicator.of} samples"
    if wording.is_harmless(code, evaluation):
        yield code, _text(f"{count}, {wording.HARMLESS}", "dim")
        return
    yield code, _text(count, "red")
    yield "", _text(wording.meaning(code, indicator))
    yield from _advice("", f"Fix (M{code[1:]}): ", wording.cure(code, indicator), shown)


def _untriggered(evaluation: Evaluation) -> Iterator[tuple[str, Text]]:
    groups: dict[tuple[str, str | None], list[str]] = {}
    for code, indicator in evaluation.indicators.items():
        if indicator.status != "triggered":
            is_plain = indicator.status == "clear" and not indicator.details.get("random")
            reason = None if is_plain else indicator.reason
            groups.setdefault((indicator.status, reason), []).append(code)
    labels = {"clear": "clear", "not_applicable": "n/a", "not_measured": "unmeasured"}
    for (status, reason), codes in sorted(groups.items(), key=lambda group: group[0][0]):
        if len(codes) < len(INDICATORS):  # otherwise the verdict has said it
            why = f" ({reason})" if reason else ""
            yield labels[status], _text(", ".join(codes) + why, "dim")
