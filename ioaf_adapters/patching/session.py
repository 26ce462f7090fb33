"""A session gathers the evaluations of `patch_all`, or of one `audit` block."""

import itertools
import platform
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import TYPE_CHECKING

from ..report import Report
from ..report.data import Run
from .sweeps import Sweep

if TYPE_CHECKING:  # these import torch
    from ..indicators.tally import Tally
    from .case import Measured
    from .training import Trainings

# Held while a finished call is measured, and while the totals are read.
LOCK = threading.RLock()

_ORDER = itertools.count()


class Observer:
    """Hears of a session's calls. `ioaf run` has one that does something."""

    # The norm, eps and box that the user stated for hand-written attacks.
    stated: tuple[float | None, float | None, tuple[float, float] | None] = (None, None, None)

    def before_attack(self) -> None:
        """A library's attack is about to start."""

    def admit(self, place: Hashable, samples: int) -> None:
        """An attack is starting on these samples. May end the run with a BaseException."""

    def measured(self, call: "Measured") -> None:
        pass

    def before_change(self, weights: Iterable[object]) -> None:
        """These weights are about to be loaded or stepped."""

    def after_call(self) -> None:
        """The session's report has changed."""


class Session:
    def __init__(self) -> None:
        self.observer = Observer()
        self.obstacles: dict[Hashable, str | None] = {}  # to early_stop, in each model
        self.warned: set[Hashable] = set()
        self.sweeps: defaultdict[Hashable, Sweep] = defaultdict(Sweep)
        self._tallies: dict[Hashable, tuple[int, Tally]] = {}
        self._trainings: Trainings | None = None
        self._seeds = itertools.count(0x10AF)

    @property
    def trainings(self) -> "Trainings":
        from .training import Trainings

        self._trainings = self._trainings or Trainings()
        return self._trainings

    @property
    def calls(self) -> int:
        with LOCK:
            return sum(tally.calls for _, tally in self._tallies.values())

    def next_seed(self) -> int:
        """For our own draws: new each time, and the same when the program is run again."""
        return next(self._seeds)

    def tally(self, key: Hashable, make: Callable[[], "Tally"]) -> "Tally":
        if key not in self._tallies:
            self._tallies[key] = next(_ORDER), make()
        return self._tallies[key][1]

    def holds(self, tally: "Tally") -> bool:
        return any(each is tally for _, each in self._tallies.values())

    def clear(self) -> None:
        self._tallies.clear()
        self.sweeps.clear()

    def forget(self, key: Hashable) -> None:
        self._tallies.pop(key, None)


def report_of(*sessions: Session) -> Report:
    """The sessions' evaluations, in the order in which they began."""
    with LOCK:
        tallies = sorted(entry for session in sessions for entry in session._tallies.values())
        shown = [tally for _, tally in tallies if not tally.hidden]
        examples = {
            f"{number}/{name}": arrays
            for number, tally in enumerate(shown)
            for name, arrays in tally.records.examples().items()
        }
        return Report((tally.evaluation() for tally in shown), Run(versions=versions()), examples)


def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for name in ("ioaf_adapters", "torch", "numpy"):
        if version := getattr(sys.modules.get(name), "__version__", None):
            found[name] = str(version)
    return found
