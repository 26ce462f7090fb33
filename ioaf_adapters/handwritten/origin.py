"""Where a query's samples came in: their clean inputs, and what may be their labels."""

from collections.abc import Container, Sequence
from dataclasses import replace
from types import FrameType

from torch import Tensor

from ..core import flat
from . import labels, queries
from .frame_variables import Variable, is_readable, loaded, variables
from .holders import Holder, Reading, batches_in, holders_of, normalisations, rows_of
from .matching import is_same, match
from .query import Query
from .space import fitted

_MOST_READINGS = 4


class Origin:
    """The likeliest of its `readings` comes first. The attack's result decides among them."""

    def __init__(self, holders: Sequence[Holder], options: list[labels.Labels]) -> None:
        self.clean, self.labels, self.readings = holders[0].reading.clean, options, list[Reading]()
        for each in (holder.reading for holder in holders):
            is_new = not any(is_same(each.given, it.given) for it in self.readings)
            self.readings += [each] * (is_new and len(self.readings) < _MOST_READINGS)
        self._holders = [each for each in holders if is_same(each.reading.clean, self.clean)]
        self._slots = [it.variable for it in self._holders if not it.variable.part]
        self._pools = [it.variable for it in self._holders if len(it.batch) > len(it.rows)]

    def was_given_to(self, frame: FrameType) -> bool:
        """Whether that function was called on these very samples."""
        return any(each.is_handed_in and each.variable.frame is frame for each in self._holders)

    def sharpen(self, query: Query) -> None:
        """A noisy query shows a normalisation only roughly, and a later one maybe exactly."""
        reading = self.readings[0]
        if not reading.space.is_exact and query.points.shape == self.clean.shape:
            batches = [each for _, each in batches_in(around(query), query.points)]
            self.readings[0] = Reading(
                reading.given, next(normalisations(query, batches), reading.space)
            )
            self.clean.copy_(self.readings[0].clean)

    def forget_iterates(self) -> None:
        """A variable that has changed by the attack's second query holds its iterate."""
        self._slots = [each for each in self._slots if not self._has_changed(each)]

    def is_replaced(self, query: Query, by_all: bool = False) -> bool:
        """Whether any variable that held the samples, or each, now holds others."""
        live = [each for each in self._slots if query.depth_of(each.frame) is not None]
        live = [each for each in live if not by_all or each not in self._pools]
        return bool(live) and (all if by_all else any)(map(self._has_changed, live))

    def is_gone(self, query: Query) -> bool:
        """Whether the variables that held the samples all hold others, or have ended."""
        return bool(self._slots) and (not self.is_held(query) or self.is_replaced(query, True))

    def is_held(self, query: Query) -> bool:
        """Whether a function that is still running has a variable for the samples."""
        return any(query.depth_of(each.frame) is not None for each in self._slots)

    def has_nearer(self, points: Tensor) -> bool:
        """Whether the data set that the samples came from has others that these rows are of."""
        for each in (each for each in self._holders if len(each.batch) > len(each.rows)):
            rows, costs = rows_of(each.reading.space.from_model(points), each.batch)
            ours = (rows[:, None] == each.rows).any(1)
            return bool((costs <= 1).all() and not ours.any())
        return False

    def _has_changed(self, variable: Variable) -> bool:
        if (now := variable.now()) is variable.value:
            return False
        for _, batch in batches_in([replace(variable, value=now)] * is_readable(now), self.clean):
            for known in (self.readings[0].given, self.clean):
                rows = batch.detach().to(known).reshape(-1, *known.shape[1:])
                if len(rows) <= len(known) and is_same(rows, known[match(rows, known)[0]]):
                    return False  # it goes on with some of them
        return True


def around(query: Query) -> list[Variable]:
    return [*variables(query.frames), *loaded(queries.thread.loaded)]


def locate(query: Query, known: Container[int], named: Variable | None = None) -> Origin | None:
    """`known` has the `marks` of earlier clean inputs. A `named` batch is all of the samples."""
    found = around(query)
    if not (holders := holders_of(query, found, known, named)):
        return None
    sure = [each for each in holders if each is holders[0] or not each.other]
    shares = {len(each.batch): each.rows for each in reversed(sure)}
    return Origin(holders, labels.candidates(found, shares, len(holders[0].rows), query))


def label_options(query: Query) -> list[labels.Labels]:
    """For a query of clean inputs."""
    found, points, shares = around(query), query.points, dict[int, Tensor]()
    lengths = labels.lengths(found) - {len(points)}
    for _, batch in batches_in(found, points) if lengths else ():
        if len(batch) in lengths - shares.keys():
            rows, costs = rows_of(points.reshape(-1, *batch.shape[1:]), batch)
            source = batch.detach()[rows.to(batch.device)].to(points)
            if (costs <= 1).all() and (
                is_same(flat(source), flat(points)) or fitted(source, points)
            ):
                shares[len(batch)] = rows
    return labels.candidates(found, shares, len(points), query)
