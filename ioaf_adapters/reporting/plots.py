"""What is plotted of one evaluation."""

import bisect
import statistics
from collections.abc import Iterator
from functools import partial
from typing import Any

from .charts import MOST_LINES, MOST_POINTS, Line, Plot
from .data import Curve, Evaluation

_AXES = {"eps_monotonic": "eps", "convergence": "steps", "random_starts": "starts"}
_LEAST_STEPS = 2
_STOPS = 100  # of a survival curve


def of_attack(evaluation: Evaluation) -> Iterator[Plot]:
    """Its losses, and its accuracy against steps or distance. A single step has neither."""
    curves = [it for it in evaluation.curves[:MOST_LINES] if len(it.steps) >= _LEAST_STEPS]
    loss = (evaluation.loss or "loss").partition(" (")[0]
    if curves and "," not in loss:  # an ensemble's curves are of several losses
        caption = (
            f"Loss of {len(curves)} samples: {evaluation.loss}. ● best point, ✕ returned point."
        )
        yield Plot([_line(each, loss) for each in curves], caption, "step", loss)
    yield from _survival(evaluation)


def _line(curve: Curve, loss: str) -> Line:
    def shown(value: float) -> float:
        """Stored losses are those that the attack lowers, such as minus the cross-entropy."""
        return abs(value) if loss.endswith("cross-entropy") else value

    points = list(zip(curve.steps, map(shown, curve.losses), strict=True))[:MOST_POINTS]
    last = points[-1]
    returned = last if curve.returned is None else (last[0] + 1, shown(curve.returned))
    best = next((point for point in points if point[0] == curve.best), returned)
    return Line(f"sample {curve.sample}", points, best, returned)


def _surviving(values: list[float], of: int, stops: Iterator[float]) -> list[tuple[float, float]]:
    """The accuracy at each stop, from the sorted steps or distances of the successes."""
    return [(stop, 1 - bisect.bisect(values, stop) / of) for stop in stops]


def _survival(evaluation: Evaluation) -> Iterator[Plot]:
    column: Any = evaluation.records.get("distance" if evaluation.minimum_norm else "first_success")
    if not column or evaluation.random_model:
        return
    robust = zip(column, evaluation.records["best_point"], strict=True)
    values = sorted(value for value, survives in robust if value is not None and not survives)
    if not values:
        return

    accuracies = partial(_surviving, values, len(column))
    if evaluation.minimum_norm:
        points = accuracies((values[-1] or 1) * i / _STOPS for i in range(_STOPS + 1))
        median = statistics.median(values)
        caption = f"Accuracy against distance. The median success is at {median:.4g}."
        yield Plot(
            [Line("accuracy", points)], caption, f"{evaluation.norm} distance", "accuracy", True
        )
        return
    end = max([values[-1], *(curve.steps[-1] + 1 for curve in evaluation.curves)])
    if end >= _LEAST_STEPS:
        points = accuracies(iter(sorted({round(end * i / _STOPS) for i in range(_STOPS + 1)})))
        reported = [(each, evaluation.accuracy.reported or 0) for each in (0, end)]
        lines = [Line("best point so far", points), Line("returned points", reported)]
        yield Plot(lines, "Accuracy against steps.", "step", "accuracy", True)


def of_checks(evaluation: Evaluation) -> Iterator[Plot]:
    def line(name: str, points: list[list[float]]) -> Line:
        return Line(name, [(it[0], it[1]) for it in points[:MOST_POINTS] if len(it) == 2])

    for name, axis in _AXES.items():
        if check := evaluation.checks.get(name):
            lines = [line("accuracy", check.curve)]
            if found := sorted(each for each in check.distances if each is not None):
                end = max([found[-1], *(each[0] for each in check.curve if each)])
                stops = (end * i / _STOPS for i in range(_STOPS + 1))
                nearest = Line("nearest successes", _surviving(found, len(check.distances), stops))
                lines = [nearest, line("the attack", check.curve)]
            yield Plot(lines, f"Accuracy against {axis}.", axis, "accuracy", True)
    sections = [line(*each) for each in list(evaluation.cross_section.items())[:MOST_LINES]]
    if evaluation.targeted:  # its cross-entropy is stored as the attack raises it: negative
        sections = [Line(it.name, [(x, abs(y)) for x, y in it.points]) for it in sections]
    yield Plot(sections, "The mean loss along the gradient.", "multiples of eps", "cross-entropy")
