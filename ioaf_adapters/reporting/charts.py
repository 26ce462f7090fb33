"""This module lays out a `Plot` as a line chart: it chooses the ticks and turns values into pixels.

templates/chart.html draws the result as inline SVG, so the page needs no script and no plotting
library. The origin is at the top left. Values are kept as fractions, which are exact at any size,
since a broken attack's losses may be as large or as small as floats get.
"""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

from .plots import Line, Plot, Point

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
_DASHES = ("none", "7 3", "2 2", "9 3 2 3", "4 4", "1 4")  # These also work in black and white.
_WHOLE_NUMBER_AXES = ("step", "steps", "starts", "epoch")
_MOST_INTERVALS = 6  # An axis has at most this many between its ticks.
_LONGEST_NAME = 44  # The legend cuts a name of more letters.
_LARGEST_FLOAT = Fraction(10**308)

# These are sizes in pixels.
_PLOT_HEIGHT = 170
_ROOM_BELOW_AXIS = 42
_LETTER_WIDTH = 7.5
_LINE_HEIGHT = 17
_SWATCH_WIDTH = 28  # The legend shows a piece of each line, and this includes the gap after it.


class Tick(NamedTuple):
    """This is a mark on an axis, at a `position` in pixels."""

    position: float
    label: str


class DrawnLine(NamedTuple):
    """This is a `Line` with its style, and with its points and marks in pixels."""

    colour: str
    dashes: str
    points: list[Point]
    dot: Point | None
    cross: Point | None
    marks_points: bool = False


class LegendItem(NamedTuple):
    """This is a short piece of a line, and the line's name, which begins at `x` and `y`."""

    swatch: DrawnLine
    name: str
    x: float
    y: float


class Chart:
    """This is everything that the template needs to draw a plot, in pixels.

    Attributes:
        plot: The plot, for its caption and the names of its axes.
        width: The width of the whole picture.
        height: Its height, with the legend.
        left: The left edge of the area within the axes, as `right`, `top` and `bottom` are the
            other edges. The margins leave room for the longest labels.
        x_ticks: The marks on the x axis.
        y_ticks: The marks on the y axis.
        rule: The x of the plot's vertical line, if it has one.
        lines: The plot's lines.
        legend: Their names, if there are several.
    """

    width = 420
    top = 12
    bottom = top + _PLOT_HEIGHT

    def __init__(self, plot: Plot) -> None:
        self.plot = plot
        xs = [x * plot.x_scale for x, _ in plot.points]
        x_numbers = ticks(min(xs), max(xs), whole=plot.x_name in _WHOLE_NUMBER_AXES)
        self._x_values = [number / plot.x_scale for number in x_numbers]
        x_labels = [_x_label(number, plot) for number in x_numbers]
        self._y_values = ticks(*plot.y_range)
        if plot.shows_shares:
            y_labels = [f"{100 * value}%" for value in self._y_values]
        else:
            y_labels = [_label(value) for value in self._y_values]
        self.left = _LINE_HEIGHT + 12 + _LETTER_WIDTH * max(map(len, y_labels))
        self.right = self.width - 6 - _LETTER_WIDTH * len(x_labels[-1]) / 2

        labelled_values = zip(self._x_values, x_labels, strict=True)
        self.x_ticks = [Tick(self._x(value), label) for value, label in labelled_values]
        labelled_values = zip(self._y_values, y_labels, strict=True)
        self.y_ticks = [Tick(self._y(value), label) for value, label in labelled_values]
        self.rule = None if plot.rule is None else self._x(plot.rule)
        self.lines = [self._drawn(line, index) for index, line in enumerate(plot.lines)]
        self.height: float = self.bottom + _ROOM_BELOW_AXIS
        self.legend: list[LegendItem] = []
        if len(plot.lines) > 1 or plot.names_only_line:
            self._add_legend()

    def _x(self, value: float | Fraction) -> float:
        return round(
            self.left + _share_of_axis(value, self._x_values) * (self.right - self.left), 1
        )

    def _y(self, value: float | Fraction) -> float:
        return round(self.top + (1 - _share_of_axis(value, self._y_values)) * _PLOT_HEIGHT, 1)

    def _mark(self, point: Point | None) -> Point | None:
        if point is None:
            return None
        return self._x(point[0]), self._y(point[1])

    def _drawn(self, line: Line, index: int) -> DrawnLine:
        return DrawnLine(
            colour=COLOURS[index % len(COLOURS)],
            dashes=_DASHES[index % len(_DASHES)],
            points=[(self._x(x), self._y(y)) for x, y in line.points],
            dot=self._mark(line.dot),
            cross=self._mark(line.cross),
            marks_points=line.marks_points,
        )

    def _add_legend(self) -> None:
        """Set the names in rows below the axes, and make the picture higher for each row."""
        x: float = self.width  # This makes the first name begin a row.
        for line, drawn in zip(self.plot.lines, self.lines, strict=True):
            name = line.name
            if len(name) > _LONGEST_NAME:
                name = f"{name[:_LONGEST_NAME]}…"
            item_width = _SWATCH_WIDTH + _LETTER_WIDTH * len(name) + 12
            if x + item_width > self.width:
                x = 8
                self.height += _LINE_HEIGHT
            ends = [(x, self.height - 9), (x + _SWATCH_WIDTH - 5, self.height - 9)]
            swatch = DrawnLine(drawn.colour, drawn.dashes, ends, dot=None, cross=None)
            self.legend.append(LegendItem(swatch, name, x + _SWATCH_WIDTH, self.height - 5))
            x += item_width


def charts_of(plots: Sequence[Plot]) -> list[Chart]:
    """Return a chart for each plot in which some line has two points or more."""
    return [Chart(plot) for plot in plots if any(len(line.points) > 1 for line in plot.lines)]


def ticks(low: float, high: float, *, whole: bool = False) -> list[Fraction]:
    """Return multiples of 1, 2 or 5 times a power of ten, which enclose the range.

    With `whole`, they are whole numbers.
    """
    start = Fraction(f"{low:.6g}")
    end = Fraction(f"{high:.6g}")
    span = end - start
    if not span:
        span = abs(end) if end else Fraction(1)
    lowest_power = math.floor(math.log10(span.numerator) - math.log10(span.denominator)) - 1
    powers = [Fraction(10) ** (lowest_power + more) for more in range(3)]
    steps = [factor * power for power in powers for factor in (1, 2, 5)]
    for step in steps:
        if whole:
            step = max(step, Fraction(1))
        first = math.floor(start / step)
        last = math.ceil(end / step)
        if last - first <= _MOST_INTERVALS:
            break
    last = max(last, first + 1)
    return [multiple * step for multiple in range(first, last + 1)]


def _label(value: Fraction) -> str:
    return f"{float(max(min(value, _LARGEST_FLOAT), -_LARGEST_FLOAT)):.7g}"


def _x_label(number: Fraction, plot: Plot) -> str:
    if number and plot.has_x_in_grey_levels:
        return f"{_label(number)}/{plot.x_scale}"
    return _label(number)


def _share_of_axis(value: float | Fraction, axis: list[Fraction]) -> float:
    share = (Fraction(value) - axis[0]) / (axis[-1] - axis[0])
    return min(1.0, max(0.0, float(share)))
