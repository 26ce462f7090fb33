"""This module collects a report's curves of accuracy against eps, and arranges them in plots.

A curve comes from the `distances` of a minimum-norm attack, or from one of the `sweeps`. A model
with sweeps also has the curve of its best known accuracy, and that of its certified one if a
verifier gave any. The page and `curve_export` show the same plots.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from . import names, terms
from .data import Evaluation
from .distances import Distances, has_distances
from .plots import MOST_LINES, MOST_POINTS, Line, Plot, Point
from .rows import Row
from .sweeps import Sweep, sweeps_in
from .table import Overview


@dataclass(frozen=True, kw_only=True)
class AccuracyCurve:
    """This is one model's accuracy against eps.

    Attributes:
        model: The model's name.
        name: The attack's name, or that of a column such as "best known".
        threat: The threat model in words, without eps.
        measure: What the accuracy is called in this kind of task.
        samples: The number of samples.
        points: Pairs of eps and the accuracy, in the order of eps.
        is_stepped: Whether each accuracy holds up to the next point. A sweep knows only its points.
        is_in_grey_levels: Whether a paper would give eps as a fraction of 255.
    """

    model: str
    name: str
    threat: str
    measure: str
    samples: int
    points: list[Point]
    is_stepped: bool
    is_in_grey_levels: bool


def curves_of(overview: Overview) -> list[AccuracyCurve]:
    """Return all the curves that have a point."""
    sweeps_by_setting: defaultdict[tuple[str, str, int], list[Sweep]] = defaultdict(list)
    swept = set[int]()
    for sweep in sweeps_in(overview):
        sweeps_by_setting[sweep.model, sweep.threat, sweep.rows[0].samples].append(sweep)
        swept.update(map(id, sweep.evaluations))
    curves = [curve for sweeps in sweeps_by_setting.values() for curve in _of_sweeps(sweeps)]
    for evaluation in overview.evaluations:
        if has_distances(evaluation) and id(evaluation) not in swept and not evaluation.epoch:
            curves.append(_of_distances(evaluation, overview))
    return [curve for curve in curves if curve.points]


def _of_distances(evaluation: Evaluation, overview: Overview) -> AccuracyCurve:
    distances = Distances(evaluation)
    name = overview.attack_of(evaluation)
    if evaluation.eps is not None:
        name += f" up to {names.distance(evaluation.eps)}"
    return AccuracyCurve(
        model=overview.model_of(evaluation) or "model",
        name=name,
        threat=names.threat_without_eps(evaluation),
        measure=terms.measure(evaluation),
        samples=evaluation.samples,
        points=distances.corners(),
        is_stepped=True,
        is_in_grey_levels=distances.is_in_grey_levels,
    )


def _of_sweeps(sweeps: Sequence[Sweep]) -> Iterator[AccuracyCurve]:
    """The sweeps share their model, their threat model and their number of samples."""
    first = sweeps[0]
    rows_by_eps: dict[float, Row] = {row.eps or 0: row for sweep in sweeps for row in sweep.rows}
    rows = sorted(rows_by_eps.items())
    best_known = AccuracyCurve(
        model=first.model,
        name=terms.BEST_KNOWN,
        threat=first.threat,
        measure=terms.measure(first.evaluations[0]),
        samples=first.rows[0].samples,
        points=[(eps, row.best_known) for eps, row in rows if row.best_known is not None],
        is_stepped=False,
        is_in_grey_levels=any(map(names.is_in_grey_levels, rows_by_eps)),
    )
    for sweep in sweeps:
        cells = [(row.eps or 0, row.cells[sweep.attack]) for row in sweep.rows]
        points = [(eps, cell.accuracy) for eps, cell in cells if cell.verdict != "invalid"]
        is_ours = sweep.evaluations[0].is_our_attack
        if not (is_ours and points == best_known.points):
            yield replace(best_known, name=sweep.attack, points=points)
    yield best_known
    certified = [(eps, row.certified) for eps, row in rows if row.certified is not None]
    yield replace(best_known, name=terms.CERTIFIED, points=certified)


def plots_of(curves: Sequence[AccuracyCurve]) -> list[Plot]:
    """Return a plot for each threat model, or one for each model if it would be too full."""
    by_threat: defaultdict[str, list[AccuracyCurve]] = defaultdict(list)
    for curve in curves:
        if len(curve.points) > 1:
            by_threat[curve.threat].append(curve)
    return [_plot(group) for alike in by_threat.values() for group in _readable_groups(alike)]


def _readable_groups(curves: list[AccuracyCurve]) -> Iterator[list[AccuracyCurve]]:
    if len(curves) <= MOST_LINES:
        yield curves
        return
    by_model: defaultdict[str, list[AccuracyCurve]] = defaultdict(list)
    for curve in curves:
        by_model[curve.model].append(curve)
    for of_model in by_model.values():
        for start in range(0, len(of_model), MOST_LINES):
            yield of_model[start : start + MOST_LINES]


def _plot(curves: list[AccuracyCurve]) -> Plot:
    first = curves[0]
    models_differ = any(curve.model != first.model for curve in curves)
    sizes_differ = any(curve.samples != first.samples for curve in curves)
    lines = []
    for curve in curves:
        name = f"{curve.model}, {curve.name}" if models_differ else curve.name
        if sizes_differ:
            name += f" (n={curve.samples:,})"
        lines.append(Line(name, _drawn_points(curve), marks_points=not curve.is_stepped))

    caption = first.measure.capitalize()
    if not models_differ:
        caption += f" of {first.model}"
    caption += f" against eps ({first.threat})."
    return Plot(
        lines,
        caption,
        x_name=f"eps ({first.threat})",
        y_name=first.measure,
        shows_shares=True,
        has_x_in_grey_levels=all(curve.is_in_grey_levels for curve in curves),
        names_only_line=True,
    )


def _drawn_points(curve: AccuracyCurve) -> list[Point]:
    """Keep some of a long curve's points. Fewer steps can only raise it, so it stays a bound."""
    stride = -(-len(curve.points) // MOST_POINTS)  # This division rounds up.
    points = [*curve.points[:-1:stride], curve.points[-1]]
    if not curve.is_stepped:
        return points
    stairs = [points[0]]
    for (_, accuracy_before), (eps, accuracy) in pairwise(points):
        stairs += [(eps, accuracy_before), (eps, accuracy)]
    return stairs
