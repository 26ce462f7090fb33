"""Finds an attack that hands back most of its inputs unchanged, where it should not.

APGD, AutoAttack and the minimum-norm attacks return the input wherever they fail, so on a robust
model most of their results are inputs too. Unchanged results therefore count only if one of these
shows that the samples are not robust:

- The attack's own path had adversarial points for many of them.
- We hold adversarial examples for many of them, from its path or from our counter-attack.
- The attack has no bound on the distance, so that every sample has an adversarial example.
"""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor

from ..core import flat, on_host
from ..core.tensors import rowwise
from ..reporting import Finding
from ..reporting.data import Records
from .rule import Evidence, is_unseen

CODE = "inputs-returned"

_ROUND_TRIP = 1e-5  # A change of variables, as to tanh space, errs by this share of the values.
# A sound attack misses a few samples. Our examples are many if they are at least so many, and break
# this share of the unchanged inputs or that many times as many samples as the attack did.
_LEAST_EXAMPLES = 4
_MANY_SHARE = 0.2
_MANY_TIMES = 2

_CURE_IF_LOST = (
    "The attack had found adversarial points for {} of them, and dropped them. Return the "
    "perturbed tensor, and check the test by which the attack keeps a point."
)
_CURE_IF_FAILED = (
    "Many attacks return the input wherever they fail. Give this one more steps or queries, and "
    "check its step size and any constant that weighs the distance against the loss."
)
_CURE_IF_UNBOUNDED = (
    "The attack has no eps, so this is no sign of robustness: it gave up before it reached an "
    "adversarial example. Give it more steps or larger ones, and also raise any constant that "
    "weighs the loss against the distance, such as c in C&W. One of these alone may not be enough."
)
_CURE_IF_UNSEEN = (
    "Check that you passed the attack's results, that it did not write them into x, and that it "
    "had enough steps: many attacks return the input wherever they fail."
)


@dataclass
class ReturnedInputs:
    """Notes which of one evaluation's correctly classified inputs came back unchanged."""

    _correct: int = 0
    _broken: int = 0  # The attack's results break so many of the correct samples.
    _unchanged_rows: list[int] = field(default_factory=list)
    _is_unbounded: bool = False
    _is_unseen: bool = False
    _inputs_in_words: str = "correctly classified inputs"
    _may_have_eps: bool = False  # In some call, the attack may have had an eps that we did not see.

    def add(self, evidence: Evidence, rows: range) -> None:
        """Add one call, whose samples have these `rows` in the evaluation."""
        call = evidence.recording.call
        threat = call.threat
        if not threat.largest_eps or evidence.recording.goal.is_by_pixel:
            return
        is_correct = evidence.outcome.correct > 0.5
        is_broken = evidence.outcome.broken_as_returned > 0.5
        self._correct += int(np.count_nonzero(is_correct))
        self._broken += int(np.count_nonzero(is_correct & is_broken))
        self._is_unbounded = call.has_ball and threat.minimal and threat.largest_eps == math.inf
        self._is_unseen = is_unseen(call)
        if evidence.recording.goal.targeted:
            self._inputs_in_words = "inputs outside their target class"
        elif not evidence.recording.goal.is_classification:
            self._inputs_in_words = "inputs whose margin holds"
        self._may_have_eps |= self._is_unbounded and bool(call.ambiguity)
        survives = is_correct & ~is_broken
        if survives.any():
            returned = evidence.recording.returned.to(threat.clean)
            is_unchanged = on_host(rowwise(_equals_input, returned, threat.clean))
            self._unchanged_rows += (rows.start + np.flatnonzero(survives & is_unchanged)).tolist()

    def finding(
        self, records: Records, *, has_useful_gradient: bool, is_gradient_tested: bool
    ) -> Finding | None:
        """Return the finding, given the evaluation's record of each row.

        Without a useful gradient an attack fails for that reason, which the indicators name. So
        where we hold no examples, the gradient must have been tested, if the attack takes one.
        """
        unchanged = len(self._unchanged_rows)
        if 2 * unchanged <= self._correct or self._may_have_eps:
            return None
        lost = self._rows_broken_in(records, "best_point")
        refuted = lost | self._rows_broken_in(records, "counter_attack")
        if self._are_many(len(lost)) or (lost and not self._broken):
            cause = _CURE_IF_LOST.format(len(lost))
        elif not has_useful_gradient:
            return None
        elif self._are_many(len(refuted)):
            cure = _CURE_IF_UNSEEN if self._is_unseen else _CURE_IF_FAILED
            cause = f"We found adversarial examples for {len(refuted)} of them. {cure}"
        elif self._is_unbounded and is_gradient_tested and unchanged >= _LEAST_EXAMPLES:
            cause = _CURE_IF_UNBOUNDED
        else:
            return None
        message = (
            f"{unchanged} of the {self._correct} {self._inputs_in_words} came back unchanged, "
            f"and count as robust. {cause}"
        )
        return Finding(CODE, message, "unreliable")

    def _rows_broken_in(self, records: Records, column: str) -> set[int]:
        shares: Any = records.get(column)
        if shares is None:
            return set()
        measured = (row for row in self._unchanged_rows if shares[row] is not None)
        return {row for row in measured if shares[row] < 0.5}

    def _are_many(self, examples: int) -> bool:
        if examples < _LEAST_EXAMPLES:
            return False
        is_large_share = examples >= _MANY_SHARE * len(self._unchanged_rows)
        return is_large_share or examples > _MANY_TIMES * self._broken


def _equals_input(returned: Tensor, clean: Tensor) -> Tensor:
    change = flat(returned - clean).abs_().amax(1)
    return change <= _ROUND_TRIP * flat(clean).abs().amax(1)
