"""A session gathers the evaluations of `patch_all`, or of one `audit` block."""

import itertools
import threading
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING

from ..report import Report

if TYPE_CHECKING:  # these import torch
    from ..indicators.tally import Tally
    from .training import Trainings

# Held while a finished call is measured, and while the totals are read.
LOCK = threading.RLock()

_ORDER = itertools.count()


class Session:
    def __init__(self) -> None:
        self._tallies: dict[Hashable, tuple[int, Tally]] = {}
        self._trainings: Trainings | None = None
        self._seeds = itertools.count(0x10AF)

    @property
    def trainings(self) -> "Trainings":
        from .training import Trainings

        self._trainings = self._trainings or Trainings()
        return self._trainings

    def next_seed(self) -> int:
        """For our own draws: new each time, and the same when the program is run again."""
        return next(self._seeds)

    def tally(self, key: Hashable, make: Callable[[], "Tally"]) -> "Tally":
        if key not in self._tallies:
            self._tallies[key] = next(_ORDER), make()
        return self._tallies[key][1]

    def forget(self, key: Hashable) -> None:
        self._tallies.pop(key, None)


def report_of(*sessions: Session) -> Report:
    """The sessions' evaluations, in the order in which they began."""
    with LOCK:
        tallies = sorted(entry for session in sessions for entry in session._tallies.values())
        return Report(tally.evaluation() for _, tally in tallies)
