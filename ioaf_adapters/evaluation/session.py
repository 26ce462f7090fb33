"""A session gathers the evaluations of `patch_all`, or of one `audit` block."""

from __future__ import annotations

import itertools
import platform
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import TYPE_CHECKING, Any

from ..reporting import EvaluationKey, Report, warn
from ..reporting.data import Evaluation, Run
from ..reporting.proofs import with_proofs
from .options import Options, StatedThreat
from .training import Trainings

if TYPE_CHECKING:  # these import torch
    from .measure import Measurement
    from .totals import Totals

# Held while a finished call is measured, and while the totals are read.
LOCK = threading.RLock()

_ORDER = itertools.count()


class Observer:
    """Is told of a session's calls. `ioaf run` has one that does something."""

    def before_attack(self) -> None:
        """An attack is about to start."""

    def admit(self, place: Hashable, samples: int) -> None:
        """An attack is starting on these samples. May end the run with a BaseException."""

    def measured(self, call: Measurement) -> None:
        pass

    def before_change(self, weights: Iterable[object]) -> None:
        """These weights are about to be loaded or stepped."""

    def after_call(self) -> None:
        """The session's report has changed."""


class Session:
    def __init__(self) -> None:
        self.observer, self.stated = Observer(), StatedThreat()
        self._seeds = itertools.count(0x10AF)
        self.clear()

    def clear(self) -> None:
        self.obstacles: dict[Hashable, str | None] = {}  # to early_stop, in each model
        self.announced: dict[Hashable, float] = {}  # each place's latest eps
        self.series: dict[Hashable, Any] = {}  # what is known of each hand-written attack
        self.trainings = Trainings()
        self.volatile: defaultdict[Hashable, set[str]] = defaultdict(set)  # by a model's layout
        self.aliases: dict[Hashable, Hashable] = {}  # from a model's digests to its first ones
        self.hidden: set[Totals] = set()  # whose points were only ever meant for another model
        self.witnesses: list[Evaluation] = []  # repairs and searches, whose examples are proof
        self._warned: set[Hashable] = set()
        self._totals: dict[EvaluationKey, tuple[int, Totals]] = {}

    @property
    def calls(self) -> int:
        with LOCK:
            return sum(totals.calls for _, totals in self._totals.values())

    def next_seed(self) -> int:
        """For our own draws: new each time, and the same when the program is run again."""
        return next(self._seeds)

    def totals(self, key: EvaluationKey, make: Callable[[], Totals]) -> Totals:
        if key not in self._totals:
            self._totals[key] = next(_ORDER), make()
        return self._totals[key][1]

    def shown(self) -> list[tuple[int, Totals]]:
        return [entry for entry in self._totals.values() if entry[1] not in self.hidden]

    def forget(self, key: EvaluationKey) -> None:
        self._totals.pop(key, None)

    def warn_once(self, topic: Hashable, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            warn(message)


Watching = tuple[Session, Options]


def report_of(*sessions: Session) -> Report:
    """The sessions' evaluations, in the order in which they began."""
    with LOCK:
        shown = [totals for _, totals in sorted(it for each in sessions for it in each.shown())]
        evaluations = [each.evaluation() for each in shown]
        examples = [
            it.examples() if its.records else {} for it, its in zip(shown, evaluations, strict=True)
        ]
        if witnesses := [it for each in sessions for it in each.witnesses]:
            evaluations = with_proofs(evaluations, witnesses)
        return Report(evaluations, Run(versions=_versions()), examples)


def _versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for name in ("ioaf_adapters", "torch", "numpy"):
        if version := getattr(sys.modules.get(name), "__version__", None):
            found[name] = str(version)
    return found
