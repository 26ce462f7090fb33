"""Keeps what an attack has judged of its own points, which may be all that its program counts."""

from collections import deque
from collections.abc import Hashable

import torch
from torch import Tensor

from ..core import BestPoints, per_row
from .matching import Sighting
from .observing.query import Backward, Uses
from .trail import Trail, updated


class _Line:
    """Holds each sample's `newest` and `worst` point among those that one line has queried.

    The line `monitors` the attack if it queries a sample after several steps of one run.
    """

    def __init__(self, clean: Tensor, is_attacked_model: bool) -> None:
        self.newest = BestPoints.none(clean)
        self.worst = BestPoints.none(clean)
        self.is_attacked_model = is_attacked_model
        self.monitors = False
        self.steps = 0  # The attack had taken so many before this line's latest query.
        self.runs = torch.full_like(self.newest.predicted, -1)  # Each sample was last seen in this.
        self.uses: deque[Uses] = deque(maxlen=2)
        self._backwards: list[Backward] = []

    @property
    def is_differentiated(self) -> bool:
        return any(backward.happened for backward in self._backwards)

    @property
    def is_judged(self) -> bool:
        return self.is_attacked_model and any(uses.are_judged for uses in self.uses)

    def add(self, seen: Sighting, scored: BestPoints, run: int, steps: int) -> None:
        self.uses.append(seen.query.uses)
        if self.is_differentiated:
            return
        runs = seen.of_samples(self.runs)
        self.monitors = self.monitors or (steps != self.steps and bool((runs == run).any()))
        self.runs = seen.onto(self.runs, torch.full_like(runs, run))
        self.steps = steps
        self._backwards = [*self._backwards[:1], seen.query.backward]
        self.newest = updated(self.newest, seen, scored)
        self.worst.offer(scored, seen.samples)


class Endings:
    def __init__(self, clean: Tensor, trail: Trail) -> None:
        self.restarts = 0  # The attack has restarted so often.
        self._clean = clean
        self._trail = trail
        self._lines: dict[tuple[int, int], _Line] = {}  # The one that was used last comes last.

    def knows(self, route: int) -> bool:
        return any(route == known for known, _ in self._lines)

    def monitors(self, route: int) -> bool:
        return any(line.monitors for (known, _), line in self._lines.items() if known == route)

    def add(self, seen: Sighting, scored: BestPoints, is_attacked_model: bool) -> None:
        key = seen.query.route, id(seen.query.network.parts[0])
        line = self._lines.pop(key, None) or _Line(self._clean, is_attacked_model)
        self._lines[key] = line
        line.add(seen, scored, self.restarts, self._trail.total_steps)

    def _closing_line(self) -> _Line | None:
        """Return the latest line that has scored the points of the last step, or later ones."""
        for line in reversed(self._lines.values()):
            if line.steps >= self._trail.total_steps - 1 and not line.is_differentiated:
                return line
        return None

    def last_points(self, is_search: bool) -> Tensor | None:
        """Return the points that were scored last. A search's last try may be a rejected one."""
        line = self._closing_line()
        if line is None:
            return None
        points = (line.worst if is_search else line.newest).points
        return points.where(per_row(line.runs >= 0, points), self._trail.latest.points)

    def tallies(self, best: BestPoints) -> dict[Hashable, Tensor]:
        """Return the flags of robustness that it may have kept. `best` is of all its queries."""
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
