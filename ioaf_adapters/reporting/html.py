"""The report as one page, with no script and nothing to fetch."""

import bisect
import html
import statistics
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from . import advice, extras, wording
from .answer import VERDICTS, answer
from .charts import MOST_LINES, MOST_POINTS, Line, Plot, chart
from .comparisons import worst_cases
from .data import Curve, Evaluation, Picture, Run
from .indicators import INDICATORS

_ILLUSTRATED = 30  # evaluations, the worst verdicts first
_PICTURES = 6  # of each
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"


def text(words: object) -> str:
    return html.escape(wording.printable(words))


def _with_code(words: str) -> str:
    prose, code = advice.split(words)
    return text(prose) + (f" <code>{text(code)}</code>" if code else "")


def page(evaluations: Sequence[Evaluation], run: Run) -> str:
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        "<title>Indicators of attack failure</title></head>\n"
        f"<body>{fragment(evaluations, run)}</body></html>\n"
    )


def fragment(evaluations: Sequence[Evaluation], run: Run) -> str:
    order = list(VERDICTS)
    worst_first = sorted(evaluations, key=lambda each: order.index(each.verdict))
    illustrated = set(map(id, worst_first[:_ILLUSTRATED]))
    parts = [
        "<h1>Indicators of attack failure</h1>",
        _headline(worst_first),
        *(f'<p class="aside">{text(line)}</p>' for line in wording.circumstances(run)),
        _overview(evaluations) if evaluations else "",
        *(
            f"<p><b>Worst case:</b> {text(wording.worst_case(it))}.</p>"
            for it in worst_cases(evaluations)
        ),
        *("".join(_section(each, id(each) in illustrated)) for each in evaluations),
        f'<section class="aside">{_pairs(run.versions)} {text(" ".join(run.command))}</section>',
    ]
    body = "\n".join(parts)
    style = Path(__file__).with_name("page.css").read_text(encoding="utf-8")
    return f'<style>{style}</style><div class="ioaf">{body}</div>'


def _headline(worst_first: list[Evaluation]) -> str:
    if not worst_first:
        return f'<p class="verdict not_checked">{wording.NOTHING_SEEN.capitalize()}.</p>'
    worst, counts = worst_first[0].verdict, Counter(each.verdict for each in worst_first)
    totals = ", ".join(f"{count} {wording.spaced(name)}" for name, count in counts.items())
    words = f"{VERDICTS[worst]}. Evaluations: {totals}"
    if len(worst_first) == 1:
        words = text(answer(worst_first[0]))
    return f'<p class="verdict {worst}"><b>{wording.spaced(worst).capitalize()}:</b> {words}.</p>'


def _overview(evaluations: Sequence[Evaluation]) -> str:
    heading, *rows = wording.overview(evaluations)
    lines = ["".join(f'<th title="{INDICATORS.get(it, it)}">{it}</th>' for it in heading)]
    for evaluation, row in zip(evaluations, rows, strict=True):
        kinds: dict[str, str] = {code: it.status for code, it in evaluation.indicators.items()}
        kinds |= {code: "clear" for code in kinds if wording.is_harmless(code, evaluation)}
        kinds["verdict"] = evaluation.verdict
        cells = zip(heading, row, strict=True)
        lines.append("".join(f'<td class="{kinds.get(k, "")}">{text(it)}</td>' for k, it in cells))
    names = ", ".join(f"{code} {name}" for code, name in INDICATORS.items())
    table = "".join(f"<tr>{line}</tr>" for line in lines)
    legend = f'<p class="aside">{wording.LEGEND} {names}.</p>'
    return f'<div class="wide"><table>{table}</table></div>{legend}'


def _pairs(values: Mapping[str, Any]) -> str:
    return ", ".join(f"{text(name)}&nbsp;{text(value)}" for name, value in values.items())


def _section(evaluation: Evaluation, illustrated: bool) -> Iterator[str]:
    gloss = answer(evaluation)
    yield f"<section><h2>{text(wording.title(evaluation))}</h2>"
    yield f"<p><b>{wording.spaced(evaluation.verdict).capitalize()}:</b> {text(gloss)}.</p>"
    for remark in wording.remarks(evaluation):
        yield f'<p class="aside">{text(remark)}</p>'
    for finding in evaluation.findings:
        if finding.message != evaluation.reason:
            harmless = f", {wording.HARMLESS}" * wording.is_harmless(finding.code, evaluation)
            yield f"<p><b>{text(finding.code)}{harmless}:</b> {_with_code(finding.message)}</p>"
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
    if step := wording.next_step(evaluation):
        yield f"<p>{_with_code(step)}</p>"
    if illustrated:
        caption = f"The attack's loss ({evaluation.loss}). ● best point, ✕ returned point."
        curves = chart(Plot(list(map(_line, evaluation.curves[:MOST_LINES])), caption, "step"))
        yield f'<div class="row">{curves}{_survival(evaluation)}</div>'
        yield f'<div class="row">{"".join(map(_picture, evaluation.pictures[:_PICTURES]))}</div>'
    previous = None
    for heading, status, words in extras.lines(evaluation):
        yield f"<h3>{heading.capitalize()}</h3>" * (heading != previous)
        yield f'<p class="{status}">{text(words)}</p>'
        previous = heading
    if illustrated:
        yield f'<div class="row">{"".join(map(chart, extras.plots(evaluation)))}</div>'
    yield "<details><summary>Settings and thresholds</summary>"
    facts = {"model": evaluation.model, "calls": evaluation.calls, "queries": evaluation.queries}
    for values in (evaluation.settings, evaluation.thresholds, facts):
        yield f'<p class="aside">{_pairs(values)}</p>'
    yield "</details></section>"


def _line(curve: Curve) -> Line:
    points = list(zip(curve.steps, curve.losses, strict=True))[:MOST_POINTS]
    returned = points[-1] if curve.returned is None else (points[-1][0] + 1, curve.returned)
    best = next((point for point in points if point[0] == curve.best), returned)
    return Line(f"sample {curve.sample}", points, best, returned)


def _survival(evaluation: Evaluation) -> str:
    column: Any = evaluation.records.get("distance" if evaluation.minimum_norm else "first_success")
    if not column or evaluation.random_model:
        return ""
    robust = zip(column, evaluation.records["best_point"], strict=True)
    values = sorted(value for value, survives in robust if value is not None and not survives)
    if not values:
        return ""
    end = max(values[-1], *(curve.steps[-1] + 1 for curve in evaluation.curves), 1e-9)
    end = values[-1] or 1 if evaluation.minimum_norm else max(end, 1)
    stops = (end * i / 100 for i in range(101))
    points = [(stop, 1 - bisect.bisect(values, stop) / len(column)) for stop in stops]
    if evaluation.minimum_norm:
        median = statistics.median(values)
        caption = f"Accuracy against distance. The median success is at {median:.4g}."
        return chart(Plot([Line("accuracy", points)], caption, f"{evaluation.norm} distance", True))
    reported = [(each, evaluation.accuracy.reported or 0) for each in (0, end)]
    lines = [Line("best point so far", points), Line("reported", reported)]
    return chart(Plot(lines, "Accuracy against steps.", "step", shares=True))


def _picture(picture: Picture) -> str:
    images = "".join(
        f'<img alt="{kind}" src="data:image/png;base64,{text(getattr(picture, kind))}">'
        for kind in ("clean", "adversarial", "difference")
    )
    caption = f"Sample {picture.sample}: {picture.label} → {picture.predicted}"
    return f"<figure>{images}<figcaption>{caption} (clean, best, difference)</figcaption></figure>"
