"""Gathers the evaluations of `patch_all`, of `ioaf run` or of one `audit` block, and reports them.

A `Session` holds the running `Totals` of each evaluation, the results of our own analyses, and all
that has to be remembered from one attack call to the next. `report_of` turns sessions into a
`Report`. This module must not import torch, since a session exists before the program imports it.
"""

from __future__ import annotations

import itertools
import platform
import sys
import threading
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from ..reporting import EvaluationKey, Report, warn
from ..reporting.data import Evaluation, Run
from ..reporting.privacy import with_public_settings
from ..reporting.proofs import with_proofs
from .allowance import Allowance
from .options import Options, StatedThreat
from .steps import STEPS
from .training import Trainings

if TYPE_CHECKING:  # These import torch.
    from .measure import Measurement
    from .totals import Totals
    from .variants import Variants

# This is held while a finished call is measured, and while the totals are read.
LOCK = threading.RLock()

# The evaluations of all sessions are numbered in the order in which they began.
_EVALUATION_NUMBERS = itertools.count()
_FIRST_SEED = 0x10AF


class Observer:
    """Is told of a session's calls, and does nothing. `ioaf run` has a subclass that acts."""

    def before_attack(self) -> None:
        """Note that an attack is about to start."""

    def admit(self, evaluation: Hashable, samples: int) -> None:
        """Note that an attack is starting on this many samples of the evaluation with this key.

        This may end the program, by raising a BaseException.
        """

    def measured(self, call: Measurement) -> None:
        """Note that a call has been measured and added to its evaluation."""

    def before_change(self, weights: Iterable[object]) -> None:
        """Note that these weights are about to be loaded or stepped."""

    def after_call(self) -> None:
        """Note that the session's report has changed."""


@dataclass(frozen=True)
class _Analysis:
    """A finished repair, search or check, with the methods by which a report reads `Totals`."""

    result: Evaluation
    calls: int = 1

    def evaluation(self) -> Evaluation:
        return self.result


@dataclass
class KnownModels:
    """What a session has learnt of its models, so that `grouping.py` knows each one again.

    A model's layout is the structure of its modules. A volatile attribute is one that changes from
    call to call, as a counter of queries does, and so does not make another model.
    """

    volatile_by_layout: dict[Hashable, set[str]] = field(default_factory=dict)
    latest_settings_by_layout: dict[Hashable, dict[str, Any]] = field(default_factory=dict)
    # A model's digests change when we learn what is volatile. This maps them to its first ones.
    aliases: dict[Hashable, Hashable] = field(default_factory=dict)
    # Reports hold these digests, so each stays as it was first computed.
    stored_digests: dict[Hashable, str] = field(default_factory=dict)
    # The calls with one of these keys have met several models: see `variants.py`.
    variants: dict[EvaluationKey, Variants] = field(default_factory=dict)
    # This says of each model why `early_stop` cannot be used on it, or has None if it can.
    early_stop_obstacles: dict[Hashable, str | None] = field(default_factory=dict)


class Session:
    """The evaluations that go into one report."""

    def __init__(self) -> None:
        self.observer = Observer()
        self.stated = StatedThreat()  # The user has stated this for hand-written attacks.
        self.name: str | None = None  # Evaluations get this name if their options give none.
        self._seeds = itertools.count(_FIRST_SEED)
        self.clear()

    def clear(self) -> None:
        """Forget all evaluations, and all that has been learnt from them."""
        self.models = KnownModels()
        self.trainings = Trainings()
        self.allowance = Allowance()  # The examples for a proof may take this much memory.
        self.series: dict[Hashable, Any] = {}  # This is what we know of each hand-written attack.
        self.checked_eps: dict[Hashable, float] = {}  # Each set-up was last checked at this eps.
        # The report leaves these out, as when their points were only meant for another model.
        self.hidden: set[Totals] = set()
        # These are other sessions' analyses, whose adversarial examples count in our report too.
        self.witnesses: list[Evaluation] = []
        self._warned_topics: set[Hashable] = set()
        self._numbered_totals: dict[EvaluationKey, tuple[int, Totals]] = {}
        self._forgotten: set[Totals] = set()
        self._analyses: dict[int, _Analysis] = {}

    @property
    def calls(self) -> int:
        """Return the number of attack calls and analyses so far."""
        with LOCK:
            watched_calls = sum(totals.calls for _, totals in self._numbered_totals.values())
            return watched_calls + len(self._analyses)

    def next_seed(self) -> int:
        """Return a seed for our draws: new each time, and the same when the program runs again."""
        return next(self._seeds)

    def totals(self, key: EvaluationKey, make: Callable[[], Totals]) -> Totals:
        """Return the totals of this evaluation. If it is new, `make` is called for them."""
        if key not in self._numbered_totals:
            totals = make()
            totals.samples.examples.allowance = self.allowance
            self._numbered_totals[key] = next(_EVALUATION_NUMBERS), totals
        _, totals = self._numbered_totals[key]
        return totals

    def find(self, key: EvaluationKey) -> Totals | None:
        """Return the totals of this evaluation, if there are any."""
        if key not in self._numbered_totals:
            return None
        _, totals = self._numbered_totals[key]
        return totals

    def forget(self, key: EvaluationKey) -> None:
        """Drop an evaluation from the report, with all evaluations that scored its results."""
        _, totals = self._numbered_totals.pop(key)
        self._forgotten.add(totals)

    def add_analysis(self, evaluation: Evaluation) -> None:
        """Add a finished repair, search or check to the report."""
        self._analyses[next(_EVALUATION_NUMBERS)] = _Analysis(evaluation)

    def shown(self) -> list[tuple[int, Totals | _Analysis]]:
        """Return what the report shows, with numbers that tell the order in which they began."""
        shown: list[tuple[int, Totals | _Analysis]] = []
        for number, totals in self._numbered_totals.values():
            if totals not in self.hidden and self._forgotten.isdisjoint(totals.sources):
                shown.append((number, totals))
        shown += self._analyses.items()
        return shown

    def warn_once(self, topic: Hashable, message: str) -> None:
        """Warn the user, unless this session has warned of the topic before."""
        if topic not in self._warned_topics:
            self._warned_topics.add(topic)
            warn(message)


Watching = tuple[Session, Options]
"""A call is watched for this session, and with these options."""


def report_of(*sessions: Session) -> Report:
    """Return a report of the sessions' evaluations, in the order in which they began."""
    report, _ = report_and_numbers(*sessions)
    return report


def report_and_numbers(*sessions: Session) -> tuple[Report, list[int]]:
    """Return the sessions' report, and the lasting number of each of its evaluations."""
    with LOCK:
        STEPS.catch_up()  # A step may show that we have fixed what is trained on.
        by_number: dict[int, Totals | _Analysis] = {}
        witnesses = []
        for session in sessions:
            by_number.update(session.shown())
            witnesses += session.witnesses
        numbers = sorted(by_number)
        sources = [by_number[number] for number in numbers]

        evaluations = list(with_public_settings(source.evaluation() for source in sources))
        if witnesses:
            evaluations = with_proofs(evaluations, witnesses)
        return Report(evaluations, Run(versions=versions())), numbers


def versions() -> dict[str, str]:
    """Return the versions that a report records, of the packages that have been imported."""
    by_name = {"python": platform.python_version()}
    for name in ("ioaf_adapters", "torch", "numpy", "tensorflow", "keras", "jax"):
        version = getattr(sys.modules.get(name), "__version__", None)
        if version:
            by_name[name] = str(version)
    return by_name
