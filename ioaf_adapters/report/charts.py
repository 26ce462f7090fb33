"""Line charts as inline SVG."""

from collections.abc import Sequence
from dataclasses import dataclass
from html import escape

Point = tuple[float, float]

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
_WIDTH, _HEIGHT = 400, 210
_LEFT, _RIGHT, _TOP, _BOTTOM = 54, 16, 10, 36


@dataclass(frozen=True)
class Line:
    """`dot` and `cross` are marked points."""

    name: str
    points: Sequence[Point]
    dot: Point | None = None
    cross: Point | None = None


def chart(lines: Sequence[Line], caption: str, x_name: str, shares: bool = False) -> str:
    """With `shares`, the y axis runs from 0 to 100%."""
    points = [each for line in lines for each in (*line.points, line.dot, line.cross) if each]
    if not points:
        return ""
    xs, ys = zip(*points, strict=True)
    left, right = min(xs), max(xs)
    low, high = (0, 1) if shares else (min(ys), max(ys))

    def x(value: float) -> str:
        return f"{_LEFT + (value - left) / (right - left or 1) * (_WIDTH - _LEFT - _RIGHT):.1f}"

    def y(value: float) -> str:
        return f"{_TOP + (high - value) / (high - low or 1) * (_HEIGHT - _TOP - _BOTTOM):.1f}"

    parts = []
    for value in dict.fromkeys((low, (low + high) / 2, high)):
        label = f"{value:.0%}" if shares else f"{value + 0:.3g}"
        parts.append(f'<path class="grid" d="M{_LEFT} {y(value)}H{_WIDTH - _RIGHT}"/>')
        parts.append(
            f'<text x="{_LEFT - 6}" y="{y(value)}" dy="4" text-anchor="end">{label}</text>'
        )
    for value, words in (
        (left, f"{left:.4g}"),
        ((left + right) / 2, x_name),
        (right, f"{right:.4g}"),
    ):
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
