"""What each indicator's module provides, as its `RULE`, and what that is given."""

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
from .budget import Budget

Mask = Tensor | np.ndarray


@dataclass
class Count:
    """It held on `count` of `of` samples. `gap` says why others could not be looked at."""

    count: int = 0
    of: int = 0
    gap: str | None = None
    note: str | None = None
    parts: dict[str, int] = field(default_factory=dict)
    flags: dict[int, bool] = field(default_factory=dict)  # for each row that it looked at

    @classmethod
    def among(cls, flagged: Mask, looked_at: Mask | None = None, **rest: Any) -> "Count":
        """From two masks of shape (n,)."""
        flags = dict(enumerate(flagged.tolist()))
        if looked_at is not None:
            flags = dict(compress(flags.items(), looked_at.tolist()))
        return cls(sum(flags.values()), len(flags), flags=flags, **rest)

    def add(self, other: "Count", rows: Sequence[int]) -> None:
        """`rows` are the places of the other's rows in the evaluation, if they have any."""
        self.count += other.count
        self.of += other.of
        self.gap, self.note = self.gap or other.gap, self.note or other.note
        for part, count in other.parts.items():
            self.parts[part] = self.parts.get(part, 0) + count
        self.flags |= {rows[row]: flag for row, flag in other.flags.items() if rows}


@dataclass(frozen=True)
class Evidence:
    """One call. `target` is the model that decides success, if that is not the attacked one."""

    recording: Recording
    outcome: Outcome
    target: Model | None
    random: bool
    budget: Budget

    @property
    def thresholds(self) -> Thresholds:
        return self.budget.thresholds

    def select(self, samples: Tensor) -> tuple[Threat, Goal]:
        return self.recording.call.threat.select(samples), self.recording.goal.select(samples)

    @property
    def is_scored_by_library(self) -> bool:
        """Whether the library flagged its own successes, and those are the ones that we report."""
        flags = self.recording.library_successes
        if flags is None or self.random or self.target is not None:
            return False
        return np.array_equal(flags, self.outcome.broken_as_returned)

    @cached_property
    def resisted(self) -> np.ndarray:
        """Robust samples that the attacked model got right too, so the library had work to do."""
        is_right = self.outcome.fools_attacked_model == 0
        return np.logical_and(self.outcome.robust & ~self.outcome.borderline, is_right)


@dataclass(frozen=True)
class Rule:
    """How an indicator is computed. It needs `from_path` or `probe`."""

    # From the call and whether it has a target: why the indicator makes no sense there.
    not_applicable: Callable[[Call, bool], str | None] = lambda *_: None
    # On all samples, with no query.
    from_path: Callable[[Evidence], Count | None] = lambda _: None
    # On the few given samples, with queries, where `from_path` gives None.
    probe: Callable[[Evidence, Tensor], Count] | None = None
    # On the given samples of an attack that raised.
    diagnose: Callable[[Call, Tensor], Count] | None = None
    # Adds to the result, given the evaluation with its earlier indicators.
    explain: Callable[[IndicatorResult, Evaluation], IndicatorResult] = lambda result, _: result


@cache
def rule_of(indicator: Indicator) -> Rule:
    return importlib.import_module(f".{indicator.name.lower()}", __package__).RULE


def is_unseen(call: Call) -> bool:
    """Whether we were given the attack's results, and saw nothing of how they were found."""
    return "unseen" in call.families


def unless_path(call: Call) -> str | None:
    return "the attack's path was not seen" if is_unseen(call) else None


def unless_gradients(call: Call, _: bool = False) -> str | None:
    return None if call.uses_gradients else "the attack follows no gradient"


def unless_iterative(call: Call, _: bool = False) -> str | None:
    if "iterative" in call.families:
        return "eps is 0" if call.threat.largest_eps == 0 else None
    if "minimum_norm" in call.families:
        return "the attack minimises the norm, not a loss"
    return unless_path(call) or unless_gradients(call) or "the attack takes a single step"
