"""The attack under test, from whichever library, as something that runs at any eps."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...adapters.reconfigure import is_attack, run_attack, steps_of, with_eps, with_steps
from ...attacks import Attack, Batch, Problem, best_of_pgd
from ...core import CPU, RESULT_TOLERANCE, Region, as_tensor, per_row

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
            copy = with_eps(attack, threat.largest_eps, self._eps, seed)
            with torch.enable_grad():
                own = replace(threat, clean=clean.clone())
                result = run_attack(copy, problem.model, own, batch.goal)
            result = result[0] if isinstance(result, tuple) else result
            if getattr(result, "shape", None) != clean.shape:
                raise TypeError("attack must return the adversarial points, in the shape of x")
            points = as_tensor(result).to(clean)
            # What lies outside the threat model is left to be refused; rounding is forgiven.
            nearly = Region(threat, RESULT_TOLERANCE).contains(points)
            return threat.project(points).where(per_row(nearly, points), points)

        return run
