"""This module says what is plotted of one evaluation, as lines of points with their captions.

A `Plot` knows nothing of pixels. `charts` lays one out for the page, and `terminal` draws it in
letters. `epochs` makes the plots of a training run, and `eps_curves` those against eps.
"""

import bisect
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from . import terms
from .data import Check, Curve, Evaluation, SampleFields
from .names import GREY_LEVELS

Point = tuple[float, float]

MOST_LINES = 6  # A plot with more lines could not be read.
MOST_POINTS = 200  # A line has at most this many.

_FEWEST_STEPS = 2
_INTERVALS = 100  # An accuracy is plotted over this many intervals of steps or of distance.
_X_NAMES_OF_CHECKS = {"eps_monotonic": "eps", "convergence": "steps", "random_starts": "starts"}


@dataclass(frozen=True)
class Line:
    """This is one line of a plot. On a loss, `dot` marks the best point and `cross` the result.

    With `marks_points`, each point gets a small dot, since nothing was measured between them.
    """

    name: str
    points: Sequence[Point]
    dot: Point | None = None
    cross: Point | None = None
    marks_points: bool = False


@dataclass(frozen=True)
class Plot:
    """This is some lines on common axes.

    Attributes:
        lines: The lines.
        caption: What the plot shows.
        x_name: The label of the x axis.
        y_name: The label of the y axis.
        shows_shares: Whether the y axis runs from 0 to 100%.
        rule: An x at which a vertical line is drawn.
        has_x_in_grey_levels: Whether the x axis is labelled in fractions of 255.
        names_only_line: Whether even a single line gets a legend.
    """

    lines: Sequence[Line]
    caption: str
    x_name: str
    y_name: str
    shows_shares: bool = False
    rule: float | None = None
    has_x_in_grey_levels: bool = False
    names_only_line: bool = False

    @property
    def x_scale(self) -> int:
        """The factor that turns an x into the number in its label."""
        return GREY_LEVELS if self.has_x_in_grey_levels else 1

    @property
    def points(self) -> list[Point]:
        """All the points that the axes must hold."""
        points: list[Point] = []
        for line in self.lines:
            points += line.points
            points += filter(None, [line.dot, line.cross])
        return points

    @property
    def y_range(self) -> tuple[float, float]:
        """The lowest and the highest value on the y axis. A flat line is drawn against zero."""
        if self.shows_shares:
            return 0, 1
        values = [y for _, y in self.points]
        low = min(values)
        high = max(values)
        if low != high:
            return low, high
        if high == 0:
            return 0, 1
        return min(low, 0), max(high, 0)

    def label(self, y: float) -> str:
        """Return a value of the y axis as text."""
        if self.shows_shares:
            return f"{y:.0%}"
        return f"{y + 0:.3g}"  # Adding zero turns -0.0 into 0.0.


def of_attack(evaluation: Evaluation) -> Iterator[Plot]:
    """Yield the attack's losses, and its accuracy by step. One step has neither."""
    curves = [
        curve for curve in evaluation.curves[:MOST_LINES] if len(curve.steps) >= _FEWEST_STEPS
    ]
    loss = (evaluation.loss or "loss").partition(" (")[0]
    has_several_losses = "," in loss  # An ensemble's curves cannot share an axis.
    if not evaluation.is_judged:
        if curves:
            yield _loss_by_batch(curves)
        return
    if curves and not has_several_losses:
        noun = terms.sample(evaluation)
        caption = (
            f"Loss of {len(curves)} {noun}s: {evaluation.loss}. "
            "● marks the best point, and ✕ the returned one."
        )
        yield Plot([_loss_line(curve, loss, noun) for curve in curves], caption, "step", loss)
    if evaluation.random_model or evaluation.is_segmentation:  # No step breaks a sample for good.
        return
    if not evaluation.minimum_norm:  # Otherwise the report plots its accuracy against eps.
        yield from _accuracy_by_step(evaluation)


def _loss_by_batch(curves: list[Curve]) -> Plot:
    """Where we cannot judge success, we know only the attack's own loss on each whole batch."""
    lines = []
    for curve in curves:
        points = list(zip(curve.steps, curve.losses, strict=True))[:MOST_POINTS]
        best = next((point for point in points if point[0] == curve.best), None)
        lines.append(Line(f"batch {curve.sample}", points, dot=best))
    caption = "The attack's loss on each batch, turned so that lower is better for the attacker."
    if any(line.dot for line in lines):
        caption += " ● marks the best step."
    return Plot(lines, caption, "step", "loss")


def _loss_line(curve: Curve, loss: str, noun: str) -> Line:
    def shown(value: float) -> float:
        """A stored loss is one that the attack lowers, such as minus the cross-entropy."""
        return abs(value) if loss.endswith("cross-entropy") else value

    points = list(zip(curve.steps, map(shown, curve.losses), strict=True))[:MOST_POINTS]
    returned = points[-1]
    if curve.returned is not None:
        returned = (points[-1][0] + 1, shown(curve.returned))
    best = next((point for point in points if point[0] == curve.best), returned)
    return Line(f"{noun} {curve.sample}", points, dot=best, cross=returned)


def _first_successes(evaluation: SampleFields) -> list[float]:
    """Return the sorted steps at which the broken samples first fell."""
    records: Any = evaluation.records
    if "first_success" not in records:
        return []
    rows = zip(records["first_success"], records["best_point"], strict=True)
    return sorted(step for step, survives in rows if step is not None and not survives)


def _accuracy_curve(successes: list[float], samples: int, xs: Iterable[float]) -> list[Point]:
    """Return the accuracy at each x, from the sorted steps or distances of the successes."""
    return [(x, 1 - bisect.bisect(successes, x) / samples) for x in xs]


def _evenly_up_to(end: float) -> list[float]:
    return [end * index / _INTERVALS for index in range(_INTERVALS + 1)]


def _accuracy_by_step(evaluation: Evaluation) -> Iterator[Plot]:
    first_successes = _first_successes(evaluation)
    if not first_successes:
        return
    curve_ends = [curve.steps[-1] + 1 for curve in evaluation.curves]
    last_step = max([first_successes[-1], *curve_ends])
    if last_step < _FEWEST_STEPS:
        return
    steps = sorted({round(step) for step in _evenly_up_to(last_step)})
    reported = evaluation.accuracy.reported or 0
    lines = [
        Line("best point so far", _accuracy_curve(first_successes, evaluation.samples, steps)),
        Line("returned points", [(0, reported), (last_step, reported)]),
    ]
    yield Plot(lines, "Accuracy against steps.", "step", "accuracy", shows_shares=True)


def of_checks(evaluation: Evaluation) -> Iterator[Plot]:
    """Yield the curves of the sanity checks, and the loss along the gradient."""
    measure = terms.measure(evaluation)
    for name, x_name in _X_NAMES_OF_CHECKS.items():
        if name in evaluation.checks:
            lines = _lines_of_check(evaluation.checks[name])
            caption = f"{measure.capitalize()} against {x_name}."
            yield Plot(lines, caption, x_name, measure, shows_shares=True)

    lines = []
    for model, pairs in list(evaluation.cross_section.items())[:MOST_LINES]:
        points = _as_points(pairs)
        if evaluation.targeted:  # Its cross-entropy is stored as the attack raises it: negative.
            points = [(x, abs(y)) for x, y in points]
        lines.append(Line(model, points))
    if lines:
        loss = "loss" if evaluation.has_margin else "cross-entropy"
        yield Plot(lines, "The mean loss along the gradient.", "multiples of eps", loss)


def _lines_of_check(check: Check) -> list[Line]:
    points = _as_points(check.curve)
    distances = sorted(distance for distance in check.distances if distance is not None)
    if not distances:
        return [Line("accuracy", points)]
    end = max([distances[-1], *(x for x, _ in points)])
    nearest = _accuracy_curve(distances, len(check.distances), _evenly_up_to(end))
    return [Line("nearest successes", nearest), Line("the attack", points)]


def _as_points(pairs: list[list[float]]) -> list[Point]:
    return [(pair[0], pair[1]) for pair in pairs[:MOST_POINTS] if len(pair) == 2]
