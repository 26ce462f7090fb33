"""Line charts, as inline SVG and as rows of text."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from html import escape

from .notices import printable

Point = tuple[float, float]

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
MOST_POINTS, MOST_LINES = 200, 6  # of a line, and of a chart
_DASHES = ("none", "7 3", "2 2", "9 3 2 3", "4 4", "1 4")  # to tell lines apart in black and white
_WIDTH, _PLOT_HEIGHT, _TOP, _BELOW = 420, 170, 12, 42
_LETTER, _LINE, _SWATCH = 7.5, 17, 28  # pixels: room for a letter, a line of text, a line's sample
_LONGEST_NAME = 44
_INTERVALS = 6  # between an axis's ticks, at most
_BARS = "_.-~=+*#"
_CELLS = 24


@dataclass(frozen=True)
class Line:
    """`dot` and `cross` are marked points."""

    name: str
    points: Sequence[Point]
    dot: Point | None = None
    cross: Point | None = None


@dataclass(frozen=True)
class Plot:
    """With `shares`, the y axis runs from 0 to 100%. A `rule` is a vertical line at that x."""

    lines: Sequence[Line]
    caption: str
    x_name: str
    y_name: str
    shares: bool = False
    rule: float | None = None

    @property
    def points(self) -> list[Point]:
        return [it for line in self.lines for it in (*line.points, line.dot, line.cross) if it]

    @property
    def y_range(self) -> tuple[float, float]:
        """A flat line is drawn against zero."""
        if self.shares:
            return 0, 1
        low, high = min(y for _, y in self.points), max(y for _, y in self.points)
        return (min(low, 0), max(high, 0) if high else 1) if low == high else (low, high)

    def label(self, y: float) -> str:
        return f"{y:.0%}" if self.shares else f"{y + 0:.3g}"


def ticks(low: float, high: float, whole: bool = False) -> list[Fraction]:
    """Multiples of 1, 2 or 5 times a power of ten, which enclose the range."""
    start, end = (Fraction(f"{each:.6g}") for each in (low, high))  # exact at any size
    span = end - start or abs(end) or Fraction(1)
    power = math.floor(math.log10(span.numerator) - math.log10(span.denominator)) - 1
    sizes = (factor * Fraction(10) ** (power + more) for more in range(3) for factor in (1, 2, 5))
    for size in (max(each, Fraction(whole)) for each in sizes):
        first, last = math.floor(start / size), math.ceil(end / size)
        if last - first <= _INTERVALS:
            break
    return [number * size for number in range(first, max(last, first + 1) + 1)]


def _number(tick: Fraction) -> str:
    return f"{float(max(min(tick, Fraction(10**308)), -Fraction(10**308))):.7g}"


def bars(plot: Plot) -> Iterator[str]:
    """For each line, its points from left to right as bars on the plot's scale, and its ends."""
    for line in (each for each in plot.lines if len(each.points) > 1):
        (low, high), points = plot.y_range, line.points
        shown = points[:: -(-len(points) // _CELLS)]
        heights = (min(max((y / 2 - low / 2) / (high / 2 - low / 2 or 1), 0), 1) for _, y in shown)
        width = _CELLS // len(shown)
        row = "".join(_BARS[round(it * (len(_BARS) - 1))] * width for it in heights)
        ends = [f"{plot.label(y)} at {x:.4g}" for x, y in (points[0], points[-1])]
        name = line.name if plot.shares else f"{line.name} loss"
        yield f"{row:<{_CELLS}}  {name} against {plot.x_name}: {ends[0]}, {ends[1]}"


class _Axes:
    """From a plot's values to pixels. The margins follow the labels."""

    def __init__(self, plot: Plot) -> None:
        xs = [x for x, _ in plot.points]
        self._xs = ticks(
            min(xs), max(xs), whole=plot.x_name in ("step", "steps", "starts", "epoch")
        )
        self._ys, self._plot = ticks(*plot.y_range), plot
        self._labels = [f"{100 * it}%" if plot.shares else _number(it) for it in self._ys]
        self._left = _LINE + 12 + _LETTER * max(map(len, self._labels))
        self._right = _WIDTH - 6 - _LETTER * len(_number(self._xs[-1])) / 2

    def x(self, value: float | Fraction) -> str:
        return f"{self._left + _share(value, self._xs) * (self._right - self._left):.1f}"

    def y(self, value: float | Fraction) -> str:
        return f"{_TOP + (1 - _share(value, self._ys)) * _PLOT_HEIGHT:.1f}"

    def drawn(self) -> Iterator[str]:
        left, right, floor = self._left, self._right, _TOP + _PLOT_HEIGHT
        for tick, label in zip(self._ys, self._labels, strict=True):
            yield f'<path class="grid" d="M{left} {self.y(tick)}H{right}"/>'
            yield _text(label, f'x="{left - 6}" y="{self.y(tick)}" dy="4"', "end")
        for tick in self._xs:
            yield f'<path class="axis" d="M{self.x(tick)} {floor}v4"/>'
            yield _text(_number(tick), f'x="{self.x(tick)}" y="{floor + _LINE}"')
        yield f'<path class="axis" d="M{left} {_TOP}V{floor}H{right}"/>'
        yield _text(self._plot.x_name, f'x="{(left + right) / 2}" y="{floor + 2 * _LINE}"')
        upright = f'transform="translate(13 {_TOP + _PLOT_HEIGHT / 2}) rotate(-90)"'
        yield _text(self._plot.y_name, upright)
        if self._plot.rule is not None:
            yield f'<path class="rule" d="M{self.x(self._plot.rule)} {_TOP}V{floor}"/>'


def _share(value: float | Fraction, axis: list[Fraction]) -> float:
    return min(1.0, max(0.0, float((Fraction(value) - axis[0]) / (axis[-1] - axis[0]))))


def _text(words: str, position: str, anchor: str = "middle") -> str:
    return f'<text {position} text-anchor="{anchor}">{escape(printable(words))}</text>'


def _stroke(number: int) -> str:
    dashes = _DASHES[number % len(_DASHES)]
    return f'stroke="{COLOURS[number % len(COLOURS)]}" stroke-dasharray="{dashes}"'


def _drawn(line: Line, number: int, axes: _Axes) -> Iterator[str]:
    colour = COLOURS[number % len(COLOURS)]
    path = " ".join(f"{axes.x(a)},{axes.y(b)}" for a, b in line.points)
    yield f'<polyline {_stroke(number)} points="{path}"/>'
    if line.dot:
        centre = f'cx="{axes.x(line.dot[0])}" cy="{axes.y(line.dot[1])}"'
        yield f'<circle class="best" {centre} r="4" fill="{colour}"/>'
    if line.cross:
        start = f"M{axes.x(line.cross[0])} {axes.y(line.cross[1])}"
        yield f'<path class="returned" stroke="{colour}" d="{start}m-4-4l8 8m0-8l-8 8"/>'


def _key(lines: Sequence[Line]) -> tuple[list[str], float]:
    """The legend, below the axes, and the height of the whole chart."""
    parts, x, y = [], float(_WIDTH), float(_TOP + _PLOT_HEIGHT + _BELOW)
    for number, line in enumerate(lines if len(lines) > 1 else ()):
        name = line.name if len(line.name) <= _LONGEST_NAME else f"{line.name[:_LONGEST_NAME]}…"
        width = _SWATCH + _LETTER * len(name) + 12
        x, y = (8.0, y + _LINE) if x + width > _WIDTH else (x, y)
        parts.append(
            f'<polyline {_stroke(number)} points="{x},{y - 9} {x + _SWATCH - 5},{y - 9}"/>'
        )
        parts.append(_text(name, f'x="{x + _SWATCH}" y="{y - 5}"', "start"))
        x += width
    return parts, y


def chart(plot: Plot) -> str:
    """Empty unless some line has two points."""
    if all(len(line.points) < 2 for line in plot.lines):
        return ""
    axes, (key, height), caption = _Axes(plot), _key(plot.lines), escape(printable(plot.caption))
    lines = (part for number, line in enumerate(plot.lines) for part in _drawn(line, number, axes))
    return (
        f'<figure><svg role="img" aria-label="{caption}" viewBox="0 0 {_WIDTH} {height:g}">'
        f"{''.join([*axes.drawn(), *lines, *key])}</svg><figcaption>{caption}</figcaption></figure>"
    )
