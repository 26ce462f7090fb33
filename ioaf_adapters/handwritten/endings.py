"""Keeps what a hand-written attack has itself judged of its points.

Some attacks return no points. They score their iterates as they go, or once at the end, and the
program counts those outcomes. `loop` therefore passes each query, which is one forward pass, to
`Endings`. That sorts the queries by the source line that made them, and answers two questions:

- Which points did the attack end on? They are those of the last line that scored without taking a
  gradient.
- Which flags of robustness may it have kept? It may count each sample's newest point or its worst
  one, at the end or over all steps. Each such *tally* is only a candidate, which the program's own
  figure has to confirm.

A point's `rank` is its margin, which is below zero where the attack has succeeded.
"""

from collections import deque
from collections.abc import Hashable

import torch
from torch import Tensor

from ..core import BestPoints, per_row
from .matching import MatchedRows
from .observing.query import Backward, Uses
from .trail import Trail, updated


class _QueryingLine:
    """Holds each sample's `newest` and `worst` point among those that one line has queried.

    The line `monitors` the attack if it queries a sample after several steps of one run.
    """

    def __init__(self, clean: Tensor, *, is_attacked_model: bool) -> None:
        self.newest = BestPoints.none(clean)
        self.worst = BestPoints.none(clean)
        self.is_attacked_model = is_attacked_model
        self.monitors = False
        self.steps = 0  # The attack had taken so many before this line's latest query.
        # Each sample has the number of the restart in which it was last queried, or -1.
        self.runs = torch.full_like(self.newest.predicted, -1)
        self.uses: deque[Uses] = deque(maxlen=2)
        self._backwards: list[Backward] = []

    @property
    def is_differentiated(self) -> bool:
        return any(backward.happened for backward in self._backwards)

    @property
    def is_judged(self) -> bool:
        """This is true if the program has read this line's scores, or predicted from them."""
        return self.is_attacked_model and any(uses.are_judged for uses in self.uses)

    def add(self, matched: MatchedRows, scored: BestPoints, run: int, steps: int) -> None:
        self.uses.append(matched.query.uses)
        if self.is_differentiated:
            return
        runs = matched.of_samples(self.runs)
        if not self.monitors and steps != self.steps:
            self.monitors = bool((runs == run).any())
        self.runs = matched.onto(self.runs, torch.full_like(runs, run))
        self.steps = steps
        self._backwards = [*self._backwards[:1], matched.query.backward]
        self.newest = updated(self.newest, matched, scored)
        self.worst.offer(scored, matched.samples)


class Endings:
    """Keeps the lines that have queried the model during one call of an attack."""

    def __init__(self, clean: Tensor, trail: Trail) -> None:
        self.restarts = 0  # The attack has restarted so often.
        self._clean = clean
        self._trail = trail
        self._lines: dict[
            tuple[int, int], _QueryingLine
        ] = {}  # The one that was used last comes last.

    def knows(self, route: int) -> bool:
        """Return whether a query has come by this route, which is a chain of source lines."""
        return any(route == known for known, _ in self._lines)

    def monitors(self, route: int) -> bool:
        """Return whether this route scores the samples repeatedly while the attack steps."""
        return any(line.monitors for (known, _), line in self._lines.items() if known == route)

    def add(self, matched: MatchedRows, scored: BestPoints, *, is_attacked_model: bool) -> None:
        """Take a query, whose rows are `scored` under the attack's goal."""
        key = matched.query.route, id(matched.query.network.parts[0])
        line = self._lines.pop(key, None) or _QueryingLine(
            self._clean, is_attacked_model=is_attacked_model
        )
        self._lines[key] = line
        line.add(matched, scored, self.restarts, self._trail.total_steps)

    def _closing_line(self) -> _QueryingLine | None:
        """Return the latest line that has scored the points of the last step, or later ones."""
        for line in reversed(self._lines.values()):
            if line.steps >= self._trail.total_steps - 1 and not line.is_differentiated:
                return line
        return None

    def last_points(self, *, is_search: bool) -> Tensor | None:
        """Return the points that were scored last. A search's last try may be a rejected one."""
        line = self._closing_line()
        if line is None:
            return None
        points = line.worst.points if is_search else line.newest.points
        return points.where(per_row(line.runs >= 0, points), self._trail.latest.points)

    def tallies(self, best: BestPoints) -> dict[Hashable, Tensor]:
        """Return the flags of robustness that the attack may have kept, by name.

        `best` has each sample's best point among all of the attack's queries.
        """
        newest = self._trail.latest.rank >= 0
        tallies: dict[Hashable, Tensor] = {}
        closing = self._closing_line()
        if closing and closing.is_judged:
            is_seen = closing.runs >= 0
            tallies["newest result"] = (closing.newest.rank >= 0).where(is_seen, newest)
            tallies["worst result"] = (closing.worst.rank >= 0).where(is_seen, newest)
        judged = [line for line in self._lines.values() if line.is_judged]
        if any(line.monitors or line.is_differentiated for line in judged):
            tallies["worst iterate"] = best.rank >= 0
            if closing is None:
                tallies["newest iterate"] = newest
        return tallies
