"""Defines what each indicator's module provides, and what it is given.

An indicator's module has the name of its member of `Indicator`, and defines one `RULE`. For each
call of an attack, the rule gets the `Evidence` and returns a `Count`. `evaluation/` runs the rules
and sums the counts. A "probe" is a test that makes queries of its own, and so runs on few samples.
"""

import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from itertools import compress
from typing import Any

import numpy as np
from torch import Tensor

from ..core import Goal, Model, Threat
from ..recording import Call, Outcome, Recording
from ..reporting import Evaluation, Indicator, IndicatorResult, Thresholds
from .budget import QueryBudget

Mask = Tensor | np.ndarray


@dataclass
class Count:
    """Says that an indicator held on `count` of the `of` samples that it looked at."""

    count: int = 0
    of: int = 0
    gap: str | None = None  # This says why other samples could not be looked at.
    note: str | None = None  # This is a remark for the report.
    parts: dict[str, int] = field(default_factory=dict)  # These are the counts of its single tests.
    flags: dict[int, bool] = field(default_factory=dict)  # This has each row that it looked at.

    @classmethod
    def among(cls, flagged: Mask, looked_at: Mask | None = None, **rest: Any) -> "Count":
        """Count the `flagged` rows among those `looked_at`, or among all. Masks have shape (n,)."""
        flags = dict(enumerate(flagged.tolist()))
        if looked_at is not None:
            flags = dict(compress(flags.items(), looked_at.tolist()))
        return cls(sum(flags.values()), len(flags), flags=flags, **rest)

    def add(self, other: "Count", rows: Sequence[int]) -> None:
        """Add another count. `rows` has the number in the evaluation of each of its rows.

        The samples of an attack that raised are in no evaluation, and then `rows` is empty.
        """
        self.count += other.count
        self.of += other.of
        self.gap = self.gap or other.gap
        self.note = self.note or other.note
        for part, count in other.parts.items():
            self.parts[part] = self.parts.get(part, 0) + count
        if rows:
            self.flags |= {rows[row]: flag for row, flag in other.flags.items()}


@dataclass(frozen=True)
class Evidence:
    """Holds all that we know about one call of an attack.

    `target` is the model that decides success, if that is not the attacked one. `random` says that
    either model is random.
    """

    recording: Recording
    outcome: Outcome
    target: Model | None
    random: bool
    budget: QueryBudget

    @property
    def thresholds(self) -> Thresholds:
        return self.budget.thresholds

    def select(self, samples: Tensor) -> tuple[Threat, Goal]:
        """Return the threat model and the goal of some of the call's samples."""
        return self.recording.call.threat.select(samples), self.recording.goal.select(samples)

    @property
    def is_scored_by_library(self) -> bool:
        """This says that the library flagged its own successes, and that we report the same."""
        flags = self.recording.library_successes
        if flags is None or self.random or self.target is not None:
            return False
        return np.array_equal(flags, self.outcome.broken_as_returned)

    @cached_property
    def resisted(self) -> np.ndarray:
        """This flags the robust samples on which the library surely had work to do.

        It may skip one that the attacked model gets wrong, or got wrong at another batch size.
        """
        is_right = self.outcome.fools_attacked_model == 0
        return np.logical_and(self.outcome.robust & ~self.outcome.borderline, is_right)


@dataclass(frozen=True)
class Rule:
    """Says how an indicator is computed. It needs `from_path` or `probe`."""

    # Given the call and whether it has a target, this says why the indicator makes no sense there.
    not_applicable: Callable[[Call, bool], str | None] = lambda *_: None
    # This counts on all samples, with no query.
    from_path: Callable[[Evidence], Count | None] = lambda _: None
    # This counts on the few given samples, with queries, where `from_path` gives None.
    probe: Callable[[Evidence, Tensor], Count] | None = None
    # This counts on the given samples of an attack that raised an exception.
    diagnose: Callable[[Call, Tensor], Count] | None = None
    # This adds to the result, given the evaluation with its earlier indicators.
    explain: Callable[[IndicatorResult, Evaluation], IndicatorResult] = lambda result, _: result


@cache
def rule_of(indicator: Indicator) -> Rule:
    """Return the `RULE` of the module that is named after the indicator."""
    return importlib.import_module(f".{indicator.name.lower()}", __package__).RULE


def is_unseen(call: Call) -> bool:
    """Return whether we were given the attack's results, and saw nothing of how they were found."""
    return "unseen" in call.families


# Each of these returns why an indicator does not apply, unless the attack is of the named kind.
# Those that take `has_target` can serve as a rule's `not_applicable`.


def unless_path(call: Call) -> str | None:
    if is_unseen(call):
        return "the attack's path was not seen"
    return None


def unless_gradients(call: Call, has_target: bool = False) -> str | None:
    if call.uses_gradients:
        return None
    return "the attack follows no gradient"


def unless_iterative(call: Call, has_target: bool = False) -> str | None:
    if "iterative" in call.families:
        if call.threat.largest_eps == 0:
            return "eps is 0"
        return None
    if "minimum_norm" in call.families:
        return "the attack minimises the norm, not a loss"
    return unless_path(call) or unless_gradients(call) or "the attack takes a single step"
