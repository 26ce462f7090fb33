"""The report as one page, with no script and nothing to fetch."""

import html
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from . import advice, attention, epochs, extras, grids, plots, wording
from .answer import answer, cost
from .charts import Plot, chart
from .data import Evaluation, Picture, Run
from .grids import Entry, Grid
from .indicators import INDICATORS
from .notices import printable
from .paragraph import paragraph
from .privacy import public_command
from .table import Overview, Table
from .verdicts import of_repair

_LETTERS = 120  # in a line of a table
_OPEN_EPOCHS = 12  # a longer run's table is folded, below its plot
_LISTED = 12  # evaluations that need attention; further ones are folded together
_ILLUSTRATED = 30  # evaluations, the worst verdicts first
_PICTURES = 6  # of each
_NO_PICTURES = (
    "This report holds no pictures. For image inputs, pass pictures=True to audit, patch_all, "
    "repair or check_examples, or use ioaf run --pictures."
)
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"


def text(words: object) -> str:
    return html.escape(printable(words))


def _with_code(words: str) -> str:
    prose, code = advice.split(words)
    return text(prose) + (f" <code>{text(code)}</code>" if code else "")


def page(overview: Overview, run: Run) -> str:
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        "<title>Indicators of attack failure</title></head>\n"
        f"<body>{fragment(overview, run)}</body></html>\n"
    )


def fragment(overview: Overview, run: Run) -> str:
    in_need = attention.in_need(overview)
    needy = set(map(id, in_need))
    others = [each for each in overview.evaluations if id(each) not in needy]
    sections = [
        _section(
            each,
            overview,
            run,
            number < _ILLUSTRATED,
            is_open=len(overview.evaluations) == 1 and bool(in_need),
        )
        for number, each in enumerate([*in_need, *others])
    ]
    parts = ["<h1>Indicators of attack failure</h1>", _headline(overview)]
    parts += [*_asides(wording.circumstances(run)), *_first_screen(overview, run, in_need)]
    by_heading: dict[str, list[str]] = {"Needs attention": [], "Notes and further results": []}
    for each, section in zip(in_need, sections, strict=False):
        is_sound = each.verdict == "no_known_failure" or wording.is_aside(each)
        list(by_heading.values())[is_sound].append(section)
    parts += (
        it for name, its in by_heading.items() if its for it in (f"<h2>{name}</h2>", *_few(its))
    )
    if overview.evaluations:
        parts += [
            "<h2>For the paper</h2>",
            f'<p class="paper">{text(paragraph(overview, run))}</p>',
        ]
        parts.append("<h2>All results</h2>")
        parts.append(_folded("Indicators of each evaluation", _indicators(overview)))
    if others:
        title = f"Details of {'the other' if in_need else 'the'} evaluations ({len(others)})"
        parts.append(_folded(title, "".join(sections[len(in_need) :])))
    if overview.evaluations and not any(evaluation.pictures for evaluation in overview.evaluations):
        parts += _asides([_NO_PICTURES])
    command = " ".join(public_command(run.command))  # An older file holds all of it.
    parts.append(f'<p class="aside end">{_pairs(run.versions)} {text(command)}</p>')
    return _styled(parts)


def compact(overview: Overview, run: Run) -> str:
    """For the end of a notebook's cell: the table, and a folded line for what needs attention."""
    in_need = attention.in_need(overview)
    sections = [_section(each, overview, run, illustrated=False) for each in in_need]
    return _styled([*_first_screen(overview, run, in_need, "ioaf: "), *_few(sections)], "compact")


def _styled(parts: list[str], kind: str = "") -> str:
    style = Path(__file__).with_name("page.css").read_text(encoding="utf-8")
    body = "\n".join(parts)
    return (
        f'<style>{style}</style><div class="ioaf tex2jax_ignore mathjax_ignore {kind}">{body}</div>'
    )


def _asides(lines: Iterable[str]) -> Iterator[str]:
    return (f'<p class="aside">{text(line)}</p>' for line in lines)


def _folded(title: str, body: str) -> str:
    return f"<details><summary>{text(title)}</summary>{body}</details>"


def _few(sections: list[str]) -> list[str]:
    rest = sections[_LISTED:]
    return sections[:_LISTED] + [_folded(f"{len(rest)} more", "".join(rest))] * bool(rest)


def _headline(overview: Overview) -> str:
    worst, words = attention.headline(overview)
    lead = f"<b>{wording.spaced(worst).capitalize()}:</b>"
    return f'<p class="verdict {worst}">{lead} {text(words)}</p>'


def _first_screen(
    overview: Overview, run: Run, in_need: list[Evaluation], lead: str = ""
) -> Iterator[str]:
    yield from (
        f'<p class="verdict unreliable">{text(it)}</p>' for it in attention.warnings(overview)
    )
    found: list[Grid] = []
    for table in overview.tables:
        found += (parts := list(grids.paper_grids(table, _LETTERS)))
        yield f"<h2>{lead}{text(parts[0].title)}</h2>{_paper_table(table, parts)}"
    yield from _asides([grids.legend(found)] * bool(found))
    yield from _asides(attention.scoring_notes(overview, run, detailed=()))  # details are folded
    yield from _asides(attention.notes(overview, in_need))


def _paper_table(table: Table, parts: list[Grid]) -> str:
    is_long = table.is_training and len(table.rows) > _OPEN_EPOCHS
    body = "".join(map(_table, parts))
    body = _folded(f"The {len(table.rows)} rows", body) if is_long else body
    return _charts(epochs.plots(table)) + body


def _table(grid: Grid) -> str:
    """On a narrow screen each row becomes a card, whose cells take their labels from `data-of`."""

    def cell(number: int, entry: Entry) -> str:
        kind = " ".join(filter(None, ["number" * (number in grid.numeric), entry.status]))
        mark = f'<span class="mark">{entry.mark}</span>' * bool(entry.mark)
        label = text(grid.heading[number])
        return f'<td class="{kind}" data-of="{label}">{text(entry.text)}{mark}</td>'

    kinds = (' class="number"' * (it in grid.numeric) for it in range(len(grid.heading)))
    titles = (",</span> <span>".join(map(text, each.split(", "))) for each in grid.heading)
    heading = "".join(f"<th{next(kinds)}><span>{each}</span></th>" for each in titles)
    rows = "".join(f"<tr>{''.join(cell(*it) for it in enumerate(row))}</tr>" for row in grid.rows)
    table = f"<table><thead><tr>{heading}</tr></thead><tbody>{rows}</tbody></table>"
    return f'<div class="wide">{table}</div>'


def _indicators(overview: Overview) -> str:
    rows = []
    for each in overview.evaluations:
        entries = [Entry(overview.name_of(each))]
        for code in INDICATORS:
            status = getattr(indicator := each.indicators.get(code), "status", "")
            is_past = wording.is_harmless(code, each) or each.received == "repaired"
            entries.append(Entry(wording.mark(indicator), "clear" if is_past else status))
        verdict = Entry(wording.spaced(each.verdict), each.verdict)
        rows.append([*entries, Entry(wording.too_high_by(each)), verdict])
    heading = ["evaluation", *INDICATORS, "points too high", "verdict"]
    names = ", ".join(f"{code} {name}" for code, name in INDICATORS.items())
    legend = f'<p class="aside">{wording.LEGEND} {names}.</p>'
    return _table(Grid("", heading, rows, range(0))) + legend


def _pairs(values: Mapping[str, Any]) -> str:
    return ", ".join(f"{text(name)}&nbsp;{text(value)}" for name, value in values.items())


def _charts(found: Iterable[Plot]) -> str:
    charts = "".join(map(chart, found))
    return f'<div class="row">{charts}</div>' * bool(charts)


def _badge(verdict: str) -> str:
    return f'<span class="badge {verdict}">{wording.spaced(verdict)}</span>'


def _section(
    each: Evaluation, overview: Overview, run: Run, illustrated: bool, is_open: bool = False
) -> str:
    summary = f"{_badge(each.verdict)} <b>{text(overview.name_of(each))}:</b> {text(answer(each))}."
    body = "".join(_details(each, run, illustrated))
    kind = 'class="evaluation"' + " open" * is_open
    return f"<details {kind}><summary>{summary}</summary>{body}</details>"


def _details(evaluation: Evaluation, run: Run, illustrated: bool) -> Iterator[str]:
    yield f"<p>{text(wording.title(evaluation))}</p>"
    accuracies = wording.shown_accuracies(evaluation, run)
    shares = (f"<span>{name} <b>{value}</b></span>" for name, value in accuracies)
    yield f'<p class="row">{" ".join(shares)}</p>'
    yield from _asides(filter(None, [" ".join([*cost(evaluation), *wording.remarks(evaluation)])]))
    if scoring := wording.scoring(evaluation, run):
        yield from _asides([scoring])
    for finding in wording.findings(evaluation):
        harmless = f", {wording.HARMLESS}" * wording.is_harmless(finding.code, evaluation)
        yield f"<p><b>{text(finding.code)}{harmless}:</b> {_with_code(finding.message)}</p>"
    if evaluation.received == "repaired":
        yield from (f"<p>{text(each)}</p>" for each in wording.of_first_attack(evaluation))
    else:
        yield from _failures(evaluation)
    if illustrated and evaluation.received != "repaired":
        yield _charts(plots.of_attack(evaluation))
    if illustrated and evaluation.pictures:
        yield from _pictures(evaluation)
    for grid in extras.grids(evaluation):
        yield f"<h3>{text(grid.title)}</h3>{_table(grid)}"
    yield _charts(plots.of_checks(evaluation)) if illustrated else ""
    facts = {"model digest": evaluation.model, "calls": evaluation.calls}
    settings = (evaluation.settings, evaluation.thresholds, facts)
    body = "".join(f'<p class="aside">{_pairs(each)}</p>' for each in settings)
    yield _folded("Settings and thresholds", body)


def _failures(evaluation: Evaluation) -> Iterator[str]:
    for code, indicator in evaluation.indicators.items():
        name = text(f"{code} {INDICATORS.get(code, '')}")
        if wording.is_harmless(code, evaluation):
            count = f"{indicator.count} of {indicator.of}"
            yield f'<p class="aside">{name}, on {count} samples: {wording.HARMLESS}.</p>'
        elif indicator.status == "triggered":
            meaning, cure = wording.meaning(code, indicator), wording.cure(code, indicator)
            yield f"<p><b>{name}, on {indicator.count} of {indicator.of} samples.</b> "
            yield f"{text(meaning)} <i>Fix:</i> {_with_code(cure)}</p>"
        elif indicator.status == "not_measured" and evaluation.records:
            yield f"<p><b>{name} went unmeasured:</b> {text(indicator.reason)}.</p>"
    if evaluation.repaired_verdict:
        verdict, why = of_repair(evaluation)
        yield f"<p><b>The repaired accuracy:</b> {_badge(verdict)} {text(why)}.</p>"
    elif step := wording.next_step(evaluation):
        yield f"<p>{_with_code(step)}</p>"


def _pictures(evaluation: Evaluation) -> Iterator[str]:
    figures = "".join(map(_picture, evaluation.pictures[:_PICTURES]))
    yield f'<div class="row">{figures}</div>'
    point = "its best point"
    if evaluation.received == "repaired":
        point += f" under {wording.FIRST_ATTACK}"
    yield from _asides([f"Each has the input, {point}, and their stretched difference."])


def _picture(picture: Picture) -> str:
    images = "".join(
        f'<img alt="{kind}" src="data:image/png;base64,{text(getattr(picture, kind))}">'
        for kind in ("clean", "adversarial", "difference")
    )
    caption = f"Sample {picture.sample}: {picture.label} → {picture.predicted}"
    return f"<figure>{images}<figcaption>{caption}</figcaption></figure>"
