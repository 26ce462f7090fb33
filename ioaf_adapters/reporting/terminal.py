"""The report for a terminal or a pipe."""

import io
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

from rich.console import Console, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from . import advice, attention, charts, extras, grids, plots, wording
from .answer import answer, cost
from .data import Evaluation, Run
from .grids import GAP, Entry, Grid
from .indicators import INDICATORS
from .notices import encodable, printable
from .table import Overview
from .verdicts import of_repair

_Block = Sequence[RenderableType]  # lines that go together
_Content = Callable[[int], Iterable[_Block]]  # for a screen of that width

_PLAIN_WIDTH = 100
_MOST_DETAILED, _MOST_LINES = 6, 20  # evaluations that need attention; further ones get a line each
_FEW = 3  # in a report of no more evaluations, those that need no attention get a line too

_STYLES = {
    "invalid": "bold red",
    "unreliable": "bold red",
    "no_known_failure": "bold green",
    "not_checked": "bold yellow",
    "triggered": "red",
    "clear": "dim",
    "not_applicable": "dim",
}


def plain(overview: Overview, run: Run, brief: bool = False) -> str:
    """With `brief`, each evaluation that needs attention gets only a line."""
    return _plain(partial(_report, overview, run, 0 if brief else _MOST_DETAILED))


def show(overview: Overview, run: Run, file: Any, details: bool) -> None:
    """`file` needs only a `write`."""
    _show(partial(_report, overview, run, None if details else _MOST_DETAILED), file)


def show_details(evaluation: Evaluation, name: str) -> None:
    """On stdout, with no table."""
    _show(lambda _: [list(_details(evaluation, name, Run(), set()))], None)


def show_grid(grid: Grid, legend: str, paragraphs: Iterable[Iterable[str]]) -> None:
    """On stdout."""
    lines = [[_text(f"ioaf: {line}") for line in each] for each in paragraphs]
    _show(lambda width: [_titled(grid, legend, width) if grid.rows else [], *lines], None)


def _print(console: Console, content: _Content) -> None:
    for number, block in enumerate(filter(None, content(console.width))):
        for each in [*[""] * bool(number), *block]:
            console.print(each)


def _plain(content: _Content) -> str:
    buffer = io.StringIO()
    dumb: Any = {"color_system": None, "force_terminal": False, "force_jupyter": False}
    _print(Console(file=buffer, width=_PLAIN_WIDTH, **dumb), content)
    return "\n".join(line.rstrip() for line in buffer.getvalue().splitlines())


def _show(content: _Content, file: Any) -> None:
    file = sys.stdout if file is None else file
    if hasattr(file, "isatty") and file.isatty():
        console = Console(file=file)
        with console.capture() as coloured:
            _print(console, content)
        words = coloured.get().removesuffix("\n")
    else:
        words = _plain(content)
    print(encodable(words, file), file=file)


def _text(words: str, style: str = "") -> Text:
    return Text(printable(words), style=style)  # a Text is not read as markup


def _indented(body: RenderableType) -> Padding:
    return Padding(body, (0, 0, 0, GAP), expand=False)


def _report(overview: Overview, run: Run, most: int | None, width: int) -> Iterator[_Block]:
    """So many of those that need attention get their details. With None, all evaluations do."""
    in_need = attention.in_need(overview)
    chosen = in_need if len(in_need) <= _FEW else attention.distinct(in_need)
    detailed = list(overview.evaluations) if most is None else chosen[:most]
    yield from _tables(overview, width)
    yield [_text(f"ioaf: {each}", "bold red") for each in attention.warnings(overview)]
    explained: set[str] = set()
    yield from (list(_details(each, overview.name_of(each), run, explained)) for each in detailed)
    is_few = len(overview.evaluations) <= _FEW
    others = (it for it in overview.evaluations if is_few and not wording.is_trained_on(it))
    done = set(map(id, detailed))
    brief = {id(each): each for each in (*in_need, *others) if id(each) not in done}
    notes = [f"{wording.NOTHING_SEEN}."] * (not overview.evaluations)
    notes += attention.scoring_notes(overview, run, detailed)
    notes += [*attention.notes(overview, detailed), *wording.circumstances(run)]
    if len(in_need) > len(detailed):
        left = f"{len(brief) - _MOST_LINES} more need attention. " * (len(brief) > _MOST_LINES)
        notes.append(f"{left}For all details: report.show(details=True), or ioaf report --details.")
    lines = (_line(each, overview.name_of(each)) for each in list(brief.values())[:_MOST_LINES])
    yield [*lines, *(_text(f"ioaf: {each}") for each in notes)]


def _tables(overview: Overview, width: int) -> Iterator[_Block]:
    found = [it for table in overview.tables for it in grids.paper_grids(table, width)]
    return (_titled(each, grids.legend(found) * (each is found[-1]), width) for each in found)


def _titled(grid: Grid, legend: str, width: int) -> _Block:
    below: _Block = ["", _indented(_text(legend, "dim"))] if legend else []
    return [
        _text(f"ioaf: {grid.title}", "bold"),
        "",
        _table(grid, grids.width(grid) > width),
        *below,
    ]


def _table(grid: Grid, is_tight: bool = False) -> Padding:
    """Where it `is_tight`, an interval goes below its accuracy."""
    table = Table(box=None, padding=(0, 0, 0, GAP), pad_edge=False, header_style="cyan")
    marked = [any(row[it].mark for row in grid.rows) for it in range(len(grid.heading))]

    def cell(number: int, entry: Entry) -> Padding:
        breaks = is_tight and number in grid.numeric
        lines = entry.text.split(" ", 1) if breaks else [entry.text]
        text = Text("\n").join(_text(each, _STYLES.get(entry.status, "")) for each in lines)
        room = marked[number] and not entry.mark  # so that the digits stay aligned
        return Padding(text.append(entry.mark, _STYLES.get(entry.status, "")), (0, room, 0, 0))

    for number, heading in enumerate(grid.heading):
        title, is_numeric = Text("\n").join(map(_text, heading.split(", "))), number in grid.numeric
        side: Any = "right" if is_numeric else "left"
        table.add_column(title, justify=side, overflow="fold", no_wrap=is_numeric)
    for row in grid.rows:
        table.add_row(*(cell(*each) for each in enumerate(row)))
    return _indented(table)


def _verdict(verdict: str, words: str) -> Text:
    return Text.assemble(_text(wording.spaced(verdict), _STYLES[verdict]), _text(f": {words}"))


def _line(evaluation: Evaluation, name: str) -> Text:
    is_sound = evaluation.verdict == "no_known_failure"
    codes = "" if is_sound else ", ".join(wording.causes(evaluation))
    where = f"{wording.source(evaluation)} at {evaluation.site}"
    words = answer(evaluation) + f" [{codes}]" * bool(codes) + "."
    return Text.assemble(_text(f"ioaf: {name} ({where}): "), _verdict(evaluation.verdict, words))


def _details(
    evaluation: Evaluation, name: str, run: Run, shown: set[str]
) -> Iterator[RenderableType]:
    """An explanation that has been `shown` for another evaluation is not repeated."""
    yield _text(f"ioaf: {name}", "bold")
    rows = Table.grid(padding=(0, 0, 0, GAP), pad_edge=True)
    rows.add_column(no_wrap=True)
    rows.add_column(overflow="fold")
    for label, body in _rows(evaluation, run, shown):
        rows.add_row(_text(label, "cyan"), body)
    yield rows
    for grid in extras.grids(evaluation):
        yield from ("", _indented(_text(grid.title, "bold")), _table(grid))
    bars = [_text(row) for plot in plots.of_checks(evaluation) for row in charts.bars(plot)]
    if bars:
        yield ""
        yield from map(_indented, bars)


def _rows(evaluation: Evaluation, run: Run, explained: set[str]) -> Iterator[tuple[str, Text]]:
    shown: set[str] = set()
    yield "attack", _text(wording.title(evaluation))
    yield "verdict", _verdict(evaluation.verdict, answer(evaluation))
    if accuracies := [f"{name} {it}" for name, it in wording.shown_accuracies(evaluation, run)]:
        yield "accuracy", _text("   ".join(accuracies[:2]), "bold")
        yield from [("", _text("   ".join(accuracies[2:]), "bold"))] * (len(accuracies) > 2)
    if remarks := " ".join([*cost(evaluation), *wording.remarks(evaluation)]):
        yield "", _text(remarks, "dim")
    if scoring := wording.scoring(evaluation, run):
        is_news = wording.is_unscored_by_program(evaluation, run)
        yield "", _text(scoring, "" if is_news else "dim")
    for finding in wording.findings(evaluation):
        if wording.is_harmless(finding.code, evaluation):
            prose = advice.split(finding.message)[0].partition(". ")[0].rstrip(".")
            yield "finding", _text(f"{finding.code}, {wording.HARMLESS}: {prose}.", "dim")
        else:
            yield from _advice("finding", f"{finding.code}: ", finding.message, shown)
    if evaluation.received == "repaired":
        yield from (("indicators", _text(each)) for each in wording.of_first_attack(evaluation))
        return
    for code in evaluation.triggered:
        yield from _triggered(code, evaluation, shown, explained)
    if evaluation.repaired_verdict:
        yield "repaired", _verdict(*of_repair(evaluation))
    elif step := wording.next_step(evaluation):
        yield from _advice("next", "", step, shown)
    yield from _untriggered(evaluation)


def _advice(label: str, lead: str, words: str, shown: set[str]) -> Iterator[tuple[str, Text]]:
    """Its code gets a line of its own, to be copied whole, unless that has been `shown`."""
    prose, code = advice.split(words)
    if code in shown:
        prose, code = f"{prose.removesuffix(':')}, as above.", ""
    yield label, Text.assemble(_text(lead, "bold"), _text(prose))
    if code:
        shown.add(code)
        yield "", _text(f"  {code}", "cyan")


def _triggered(
    code: str, evaluation: Evaluation, shown: set[str], explained: set[str]
) -> Iterator[tuple[str, Text]]:
    indicator = evaluation.indicators[code]
    count = f"{INDICATORS.get(code, code)}: {indicator.count} of {indicator.of} samples"
    if wording.is_harmless(code, evaluation):
        yield code, _text(f"{count}, {wording.HARMLESS}", "dim")
        return
    yield code, _text(count, "red")
    if (meaning := wording.meaning(code, indicator)) not in explained:
        explained.add(meaning)
        yield "", _text(meaning)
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
