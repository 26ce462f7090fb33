"""Line charts, as inline SVG and as rows of text."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from html import escape

Point = tuple[float, float]

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
MOST_POINTS, MOST_LINES = 200, 6  # of a line, and of a chart
_WIDTH, _HEIGHT = 400, 210
_LEFT, _RIGHT, _TOP, _BOTTOM = 54, 16, 10, 36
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
    """With `shares`, the y axis runs from 0 to 100%."""

    lines: Sequence[Line]
    caption: str
    x_name: str
    shares: bool = False

    @property
    def points(self) -> list[Point]:
        return [it for line in self.lines for it in (*line.points, line.dot, line.cross) if it]

    @property
    def y_range(self) -> tuple[float, float]:
        """A flat line gets room around it, or it would hide on the frame."""
        if self.shares:
            return 0, 1
        low, high = min(y for _, y in self.points), max(y for _, y in self.points)
        room = (abs(low) or 1) * (low == high)
        return low - room, high + room

    def label(self, y: float) -> str:
        return f"{y:.0%}" if self.shares else f"{y + 0:.3g}"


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


def chart(plot: Plot) -> str:
    if not plot.points:
        return ""
    lines, caption = plot.lines, plot.caption
    left, right = min(x for x, _ in plot.points), max(x for x, _ in plot.points)
    low, high = plot.y_range

    def x(value: float) -> str:
        return f"{_LEFT + (value - left) / (right - left or 1) * (_WIDTH - _LEFT - _RIGHT):.1f}"

    def y(value: float) -> str:
        return f"{_TOP + (high - value) / (high - low or 1) * (_HEIGHT - _TOP - _BOTTOM):.1f}"

    parts = []
    for value in dict.fromkeys((low, (low + high) / 2, high)):
        label = plot.label(value)
        parts.append(f'<path class="grid" d="M{_LEFT} {y(value)}H{_WIDTH - _RIGHT}"/>')
        position = f'x="{_LEFT - 6}" y="{y(value)}" dy="4" text-anchor="end"'
        parts.append(f"<text {position}>{label}</text>")
    ticks = (left, f"{left:.4g}"), ((left + right) / 2, plot.x_name), (right, f"{right:.4g}")
    for value, words in ticks:
        position = f'x="{x(value)}" y="{_HEIGHT - _BOTTOM + 20}" text-anchor="middle"'
        parts.append(f"<text {position}>{escape(words)}</text>")
    for number, line in enumerate(lines):
        colour = COLOURS[number % len(COLOURS)]
        path = " ".join(f"{x(a)},{y(b)}" for a, b in line.points)
        parts.append(f'<g stroke="{colour}"><title>{escape(line.name)}</title>')
        parts.append(f'<polyline points="{path}"/>')
        if line.dot:
            centre = f'cx="{x(line.dot[0])}" cy="{y(line.dot[1])}"'
            parts.append(f'<circle class="best" {centre} r="4" fill="{colour}"/>')
        if line.cross:
            start = f"M{x(line.cross[0])} {y(line.cross[1])}"
            parts.append(f'<path class="returned" d="{start}m-4-4l8 8m0-8l-8 8"/>')
        parts.append("</g>")
    key = " ".join(
        f'<span style="color:{COLOURS[number % len(COLOURS)]}">━</span>&nbsp;{escape(line.name)}'
        for number, line in enumerate(lines)
        if len(lines) > 1
    )
    return (
        f'<figure><svg role="img" aria-label="{escape(caption)}" viewBox="0 0 {_WIDTH} {_HEIGHT}">'
        f"{''.join(parts)}</svg><figcaption>{escape(caption)}<br>{key}</figcaption></figure>"
    )
