"""The sanity check that lifts the bound on the attack, which should then break every sample.

As in the indicator I6, the attack runs at the box's diameter, or else midway to it.

A classifier has another class somewhere, but a stated margin need not be below zero anywhere, and
a sound descent may end in a local minimum above zero. So under a margin a failure counts only if
our PGD succeeds there, or if it cannot lower the margin at all although a success is known.
"""

from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from ...attacks import Problem
from ...core import is_broken
from ...indicators import stated_margin
from ...indicators.unconstrained_failure import lifted_radii
from ...reporting import Check, Scalar
from ...reporting.answer import counted
from .attack_under_test import AttackUnderTest, pgd_until_broken

# The step is a share of the lifted eps. A random start that large would win by itself.
_PGD_OPTIONS: dict[str, Any] = {"size": 0.05, "random_start": False}
_LEAST_FALL = 1e-4  # A margin that falls by less than this share of itself has not moved.


def check(problem: Problem, tested: AttackUnderTest, rows: Tensor, successes: Tensor) -> Check:
    """Return the outcome on these rows. `successes` has a point for each sample of the problem.

    That point is a success at any distance, where one is known.
    """
    threat = problem.threat
    if threat.is_manipulated or (tested.attack and threat.mask is not None):
        return Check("not_applicable", "a mask or a manipulation bounds the attack at any eps")
    threat = replace(threat, clean=threat.rounded(threat.start_of_descent()))
    tried = len(rows)
    lifted_problems = []
    for eps in lifted_radii(threat, threat.span):
        if not len(rows):
            break
        lifted = problem.fork(threat=threat.lifted(eps))
        lifted_problems.append(lifted)
        attack = tested.until_broken(lifted, **_PGD_OPTIONS)
        has_failed = lifted.attempt(attack, rows).robust > 0.5
        rows = rows[has_failed.cpu()]

    left_out = 0
    if len(rows) and not problem.goal.is_classification:
        if stated_margin.lacks_gradient(problem.model):
            return Check("not_measured", stated_margin.GAP)
        is_avoidable = _is_avoidable(lifted_problems, rows, successes)
        left_out = int((~is_avoidable).sum())
        rows = rows[is_avoidable]
    if left_out == tried:
        reason = "even with no bound, no descent reaches a margin below zero, and there may be none"
        return Check("not_applicable", reason)
    reason = f"with no bound, the attack failed on {len(rows)} of {tried - left_out} samples"
    if left_out:
        reason += f"; on {counted(left_out, 'other')}, no descent reaches a margin below zero"
    figures: dict[str, Scalar] = {"failed": len(rows), "of": tried - left_out}
    return Check("triggered" if len(rows) else "clear", reason, figures, rows.tolist())


def _is_avoidable(lifted_problems: list[Problem], rows: Tensor, successes: Tensor) -> Tensor:
    """Flag the rows whose failure is the fault of the attack or the gradient, not of the margin."""
    widest = lifted_problems[0]
    first_margins = widest.best.rank[rows]
    for lifted in lifted_problems:
        widest.keep(rows, lifted.attempt(partial(pgd_until_broken, lifted, **_PGD_OPTIONS), rows))
    is_stuck = widest.best.rank[rows] >= (1 - _LEAST_FALL) * first_margins
    has_success = is_broken(widest.verify_feasible(rows, successes[rows]).robust)
    return (is_broken(widest.best.robust[rows]) | (is_stuck & has_success)).cpu()
