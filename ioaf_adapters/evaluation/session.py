"""A session gathers the evaluations of `patch_all`, or of one `audit` block."""

from __future__ import annotations

import itertools
import platform
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ..reporting import EvaluationKey, Report, warn
from ..reporting.data import Evaluation, Run
from ..reporting.privacy import with_public_settings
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


@dataclass(frozen=True)
class _Analysis:
    """A finished repair, search or check, which reads as `Totals` do."""

    result: Evaluation
    calls: int = 1

    def evaluation(self) -> Evaluation:
        return self.result

    def examples(self) -> dict[int, Any]:
        return {}


class Session:
    def __init__(self) -> None:
        self.observer, self.stated = Observer(), StatedThreat()
        self.name: str | None = None  # for evaluations whose options give none
        self._seeds = itertools.count(0x10AF)
        self.clear()

    def clear(self) -> None:
        self.obstacles: dict[Hashable, str | None] = {}  # to early_stop, in each model
        self.announced: dict[Hashable, float] = {}  # each place's latest eps
        self.series: dict[Hashable, Any] = {}  # what is known of each hand-written attack
        self.trainings = Trainings()
        self.volatile: defaultdict[Hashable, set[str]] = defaultdict(set)  # by a model's layout
        self.settings: dict[Hashable, dict[str, Any]] = {}  # the latest, by a model's layout
        self.digests: dict[Hashable, str] = {}  # that reports hold, which a tally must not change
        self.aliases: dict[Hashable, Hashable] = {}  # from a model's digests to its first ones
        self.hidden: set[Totals] = set()  # whose points were only ever meant for another model
        self.witnesses: list[Evaluation] = []  # other sessions' analyses, whose examples are proof
        self._warned: set[Hashable] = set()
        self._totals: dict[EvaluationKey, tuple[int, Totals]] = {}
        self._forgotten: set[Totals] = set()
        self._analyses: list[tuple[int, _Analysis]] = []

    @property
    def calls(self) -> int:
        with LOCK:
            return len(self._analyses) + sum(totals.calls for _, totals in self._totals.values())

    def next_seed(self) -> int:
        """For our own draws: new each time, and the same when the program is run again."""
        return next(self._seeds)

    def totals(self, key: EvaluationKey, make: Callable[[], Totals]) -> Totals:
        if key not in self._totals:
            self._totals[key] = next(_ORDER), make()
        return self._totals[key][1]

    def add_analysis(self, evaluation: Evaluation) -> None:
        self._analyses.append((next(_ORDER), _Analysis(evaluation)))

    def shown(self) -> list[tuple[int, Totals | _Analysis]]:
        """Each with a number, which tells the order in which they began."""
        watched = (
            (number, each)
            for number, each in self._totals.values()
            if each not in self.hidden and self._forgotten.isdisjoint(each.sources)
        )
        return [*watched, *self._analyses]

    def find(self, key: EvaluationKey) -> Totals | None:
        return self._totals[key][1] if key in self._totals else None

    def forget(self, key: EvaluationKey) -> None:
        """With all that scored its results."""
        self._forgotten.add(self._totals.pop(key)[1])

    def warn_once(self, topic: Hashable, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            warn(message)


Watching = tuple[Session, Options]


def report_of(*sessions: Session) -> Report:
    """The sessions' evaluations, in the order in which they began."""
    return report_and_sources(*sessions)[0]


def report_and_sources(*sessions: Session) -> tuple[Report, list[int]]:
    """With the number that each evaluation has in its session."""
    with LOCK:
        numbered = dict(it for each in sessions for it in each.shown())
        shown = [numbered[number] for number in sorted(numbered)]
        evaluations = list(with_public_settings(totals.evaluation() for totals in shown))
        examples = [
            it.examples() if its.records else {} for it, its in zip(shown, evaluations, strict=True)
        ]
        if witnesses := [it for each in sessions for it in each.witnesses]:
            evaluations = with_proofs(evaluations, witnesses)
        return Report(evaluations, Run(versions=versions()), examples), sorted(numbered)


def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for name in ("ioaf_adapters", "torch", "numpy"):
        if version := getattr(sys.modules.get(name), "__version__", None):
            found[name] = str(version)
    return found
