"""Wraps the attack that the checks test, so that they can run it at any eps and on any samples.

The user gives an attack object of a supported library, or a function of `(model, x, y, eps)`. If
they give none, our PGD is tested. The adapters make the copies with another eps or more steps.
"""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...adapters.reconfigure import (
    is_attack,
    run_attack,
    steps_of,
    targets_of,
    with_eps,
    with_steps,
)
from ...adapters.registry import owner_of
from ...attacks import Attack, Batch, Problem, best_of_pgd
from ...core import (
    CPU,
    RESULT_TOLERANCE,
    Model,
    Region,
    Threat,
    as_tensor,
    isolated,
    per_row,
    unwatched,
)

DEFAULT_STEPS = 100


class AttackUnderTest:
    """The user's `attack`, which was built for this `eps`, or our PGD if it is None.

    `steps` is its number of steps, or None if we cannot read and set that.
    """

    def __init__(self, attack: Any, eps: float) -> None:
        if attack is not None and not is_attack(attack):
            raise TypeError(
                "attack must be an attack object of a supported library, or a function of "
                f"(model, x, y, eps), not {attack!r:.60}"
            )
        self.attack = attack
        self._eps = eps
        self.name = "PGD"
        self.steps: int | None = DEFAULT_STEPS
        if attack is not None:
            self.name = _name_of(attack)
            self.steps = steps_of(attack)

    def fit(self, problem: Problem) -> None:
        """Prepare a problem that has not been entered, or raise if the attack cannot take it.

        A targeted attack gives its targets to a problem that has none.
        """
        feed = problem.threat.feed
        if owner_of(self.attack) and feed and (feed.args or feed.manipulation):
            raise ValueError(
                "a library's attack knows no args or manipulation. Give a function of "
                "(model, x, y, eps), or no attack"
            )
        problem.users_attack = self.attack
        goal = problem.goal
        if self.attack is None or goal.targeted:
            return
        with isolated(problem.state, problem.seed, insist=True), unwatched():
            targets = targets_of(self.attack, problem.threat.clean.clone(), goal.labels)
        if targets is not None:
            problem.goal = replace(goal, labels=targets.to(goal.labels), targeted=True)

    def on(self, problem: Problem, steps: int | None = None) -> Attack:
        """Return the attack for this problem. Our PGD stands in if its `steps` cannot be set."""
        attack = self.attack
        if attack is not None and steps:
            attack = with_steps(attack, steps) if self.steps else None
        if attack is None:
            return our_pgd(problem, steps)
        return partial(self._run, attack, problem.model)

    def _run(self, attack: Any, model: Model, batch: Batch) -> Tensor:
        threat = batch.threat
        seed = int(torch.randint(2**31, (), device=CPU))
        attack = with_eps(attack, threat.eps, self._eps, seed)
        with Model.with_gradients():
            threat_copy = replace(threat, clean=threat.clean.clone())  # It may write to its inputs.
            result = run_attack(attack, model.under(threat), threat_copy, batch.goal)
        if isinstance(result, tuple):
            result = result[0]
        if getattr(result, "shape", None) != threat.clean.shape:
            raise TypeError("attack must return the adversarial points, in the shape of x")
        points = as_tensor(result).to(threat.clean)
        # Rounding errors are forgiven. A point that lies further outside is left to be refused.
        is_nearly_feasible = Region(_as_known_to_attack(threat), RESULT_TOLERANCE).contains(points)
        return threat.project(points).where(per_row(is_nearly_feasible, points), points)


def our_pgd(problem: Problem, steps: int | None = None) -> Attack:
    """Return our PGD with a random start, which stands in where the user's attack cannot."""
    return partial(best_of_pgd, problem, steps=steps or DEFAULT_STEPS)


def _name_of(attack: Any) -> str:
    function = getattr(attack, "func", attack)  # A `functools.partial` has no name of its own.
    return getattr(function, "__name__", type(function).__name__)


def _as_known_to_attack(threat: Threat) -> Threat:
    """Return the threat model with no mask, one eps and one box, which is all that some take."""
    ball = replace(threat, eps=threat.largest_eps, mask=None)
    if threat.is_manipulated:
        return replace(ball, low=-math.inf, high=math.inf)
    low, high = threat.edges
    return replace(ball, low=low, high=high)
