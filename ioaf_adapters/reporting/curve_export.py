"""This module writes a report's curves of accuracy against eps for a paper: as CSV, LaTeX or SVG.

`eps_curves` finds the curves. The CSV has all their points, and the two figures show the same plots
as the page.
"""

import textwrap
from collections.abc import Iterator

from . import html, latex, spreadsheet
from .charts import COLOURS, Chart
from .data import Scalar
from .eps_curves import AccuracyCurve, curves_of, plots_of
from .plots import Line, Plot
from .table import Overview

_NO_CURVE = (
    "this report has no curve of accuracy against eps. A curve needs ioaf.robustness_curve, a "
    "minimum-norm attack, or one attack at three or more values of eps, with a valid result"
)
_LINE_STYLES = ("solid", "dashed", "densely dotted", "dashdotted", "densely dashed", "dotted")
_ROOM_FOR_TITLE = 22  # This is in pixels.


def as_csv(overview: Overview) -> str:
    """Return a line for each point of each curve, with the accuracy in percent.

    Raises:
        ValueError: The report has no curve.
    """
    lines: list[list[Scalar]] = [["model", "threat model", "samples", "curve", "eps", "accuracy"]]
    for curve in _curves(overview):
        for eps, accuracy in curve.points:
            percent = round(100 * accuracy, 4)
            lines.append([curve.model, curve.threat, curve.samples, curve.name, eps, percent])
    return spreadsheet.as_text(lines)


def as_latex(overview: Overview) -> str:
    """Return a figure for each plot, which needs the package pgfplots.

    Raises:
        ValueError: The report has no curve.
    """
    figures = ["\n".join(_figure(plot)) for plot in _plots(overview)]
    return "% Needs \\usepackage{pgfplots}\n" + "\n\n".join(figures) + "\n"


def as_svg(overview: Overview) -> str:
    """Return one SVG file. Several plots stand below one another, each with its title.

    Raises:
        ValueError: The report has no curve.
    """
    charts = [Chart(plot) for plot in _plots(overview)]
    room_for_title = _ROOM_FOR_TITLE if len(charts) > 1 else 0
    height = 0.0
    placed = []
    for chart in charts:
        placed.append((height + room_for_title, chart))
        height += room_for_title + chart.height
    template = html.templates().get_template("curves.svg")
    return template.render(placed=placed, width=Chart.width, height=height)


def _curves(overview: Overview) -> list[AccuracyCurve]:
    curves = curves_of(overview)
    if not curves:
        raise ValueError(_NO_CURVE)
    return curves


def _plots(overview: Overview) -> list[Plot]:
    plots = plots_of(_curves(overview))
    if not plots:
        raise ValueError("this report has no curve to draw, since none has more than one point")
    return plots


def _figure(plot: Plot) -> Iterator[str]:
    options = [
        r"width=0.8\linewidth, height=0.5\linewidth",
        "xmin=0, ymin=0, ymax=100, ymajorgrids",
        "xlabel={" + latex.with_formulas(plot.x_name) + "}",
        "ylabel={" + latex.with_formulas(f"{plot.y_name} (%)") + "}",
        "scaled x ticks=false, max space between ticks=55",
        _x_labels(plot),
        r"legend style={at={(0.5,1.03)}, anchor=south, draw=none, font=\small}",
        "legend columns=2, legend cell align=left",
    ]
    yield r"\begin{figure}"
    yield r"  \centering"
    for number, colour in enumerate(COLOURS[: len(plot.lines)]):
        yield rf"  \definecolor{{curve{number}}}{{HTML}}{{{colour.removeprefix('#').upper()}}}"
    yield r"  \begin{tikzpicture}"
    yield r"    \begin{axis}["
    yield from (f"      {option}," for option in options)
    yield "    ]"
    for number, line in enumerate(plot.lines):
        yield textwrap.indent(_added_plot(line, number, plot.x_scale), "      ")
    yield r"    \end{axis}"
    yield r"  \end{tikzpicture}"
    yield r"  \caption{" + latex.with_formulas(plot.caption) + "}"
    yield r"\end{figure}"


def _x_labels(plot: Plot) -> str:
    number = r"\pgfmathprintnumber[fixed relative, precision=4]{\tick}"
    denominator = f"/{plot.x_scale}" if plot.has_x_in_grey_levels else ""
    return f"xticklabel={{${number}{denominator}$}}"


def _added_plot(line: Line, number: int, x_scale: int) -> str:
    mark = "*" if line.marks_points else "none"
    style = f"curve{number}, thick, {_LINE_STYLES[number]}, mark={mark}, mark size=1.2pt"
    points = " ".join(f"({x * x_scale:.6g},{100 * y:.6g})" for x, y in line.points)
    lines = [rf"\addplot[{style}, mark options=solid] coordinates {{"]
    lines += textwrap.wrap(
        points, initial_indent="  ", subsequent_indent="  ", break_on_hyphens=False
    )
    lines += ["};", r"\addlegendentry{" + latex.with_formulas(line.name) + "}"]
    return "\n".join(lines)
