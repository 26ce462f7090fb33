"""The attack under test, from whichever library, as something that runs at any eps."""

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
from ...core import CPU, RESULT_TOLERANCE, Region, Threat, as_tensor, isolated, per_row, unwatched

DEFAULT_STEPS = 100


class AttackUnderTest:
    """`attack` is the user's, built for `eps`, or None for our PGD."""

    def __init__(self, attack: Any, eps: float) -> None:
        if attack is not None and not is_attack(attack):
            raise TypeError(
                "attack must be an attack object of a supported library, or a function of "
                f"(model, x, y, eps), not {attack!r:.60}"
            )
        self.attack, self._eps = attack, eps
        named = getattr(attack, "func", attack)
        self.name = "PGD" if attack is None else getattr(named, "__name__", type(named).__name__)
        self.steps = DEFAULT_STEPS if attack is None else steps_of(attack)

    def fit(self, problem: Problem) -> None:
        """A targeted attack gives its goal to a problem that has no targets of its own."""
        threat, goal, feed = problem.threat, problem.goal, problem.threat.feed
        if owner_of(self.attack) and feed and (feed.args or feed.manipulation):
            raise ValueError(
                "a library's attack knows no args or manipulation. Give a function of "
                "(model, x, y, eps), or no attack"
            )
        problem.users_attack = self.attack
        if self.attack is not None and not goal.targeted:
            with isolated(problem.state, problem.seed, insist=True), unwatched():
                targets = targets_of(self.attack, threat.clean.clone(), goal.labels)
            if targets is not None:
                problem.goal = replace(goal, labels=targets.to(goal.labels), targeted=True)

    def on(self, problem: Problem, steps: int | None = None, own_start: bool = True) -> Attack:
        """With `steps`, or without `own_start`, our PGD stands in where need be."""
        attack = self.attack
        if attack is not None and steps:
            attack = with_steps(attack, steps) if self.steps else None
        if attack is None or not own_start:
            return partial(best_of_pgd, problem, steps=steps or DEFAULT_STEPS)

        def run(batch: Batch) -> Tensor:
            threat, clean = batch.threat, batch.threat.clean
            seed = int(torch.randint(2**31, (), device=CPU))
            copy = with_eps(attack, threat.eps, self._eps, seed)
            with torch.enable_grad():
                own = replace(threat, clean=clean.clone())
                result = run_attack(copy, problem.model.under(threat), own, batch.goal)
            result = result[0] if isinstance(result, tuple) else result
            if getattr(result, "shape", None) != clean.shape:
                raise TypeError("attack must return the adversarial points, in the shape of x")
            points = as_tensor(result).to(clean)
            # What lies outside the threat model is left to be refused; rounding is forgiven.
            nearly = Region(_as_told(threat), RESULT_TOLERANCE).contains(points)
            return threat.project(points).where(per_row(nearly, points), points)

        return run


def _as_told(threat: Threat) -> Threat:
    """An attack may know no mask, and one eps and one box. Its result is then projected."""
    low, high = (-math.inf, math.inf) if threat.is_manipulated else threat.edges
    return replace(threat, eps=threat.largest_eps, mask=None, low=low, high=high)
