"""Wraps the attack that the checks test, so that they can run it at any eps and on any samples.

The user gives an attack object of a supported library, or a function of `(model, x, y, eps)`. If
they give none, our PGD is tested. The adapters make the copies with another eps or more steps.
"""

import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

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
    BestPoints,
    Cost,
    Model,
    Region,
    Threat,
    as_tensor,
    is_broken,
    isolated,
    per_row,
    unwatched,
)
from ...core.isolation import repeated_draws
from ...core.pacing import before_pass

DEFAULT_STEPS = 100
_FIRST_STEPS = 10  # Where any success will do, our PGD mostly needs no more than these.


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
        goal = problem.goal
        if owner_of(self.attack) and not goal.is_classification:
            raise ValueError(
                "a library's attack cannot follow margin=. Give a function of (model, x, y, eps), "
                "which gets your own model and y, or no attack"
            )
        problem.users_attack = self.attack
        if self.attack is None or goal.targeted or not goal.is_classification:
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
        if attack is not None:
            return partial(self._run, attack, problem.model)
        if problem.goal.is_classification:
            return our_pgd(problem, steps)
        return partial(_pgd_from_both_starts, problem, steps=steps or DEFAULT_STEPS)

    def until_broken(self, problem: Problem, **options: Any) -> Attack:
        """Return the attack for a check that asks only whether each sample breaks.

        Our PGD then stops early if all of them do, and takes the `options` of `pgd`.
        """
        if self.attack is not None:
            return self.on(problem)
        return partial(pgd_until_broken, problem, **options)

    def _run(self, attack: Any, model: Model, batch: Batch) -> Tensor:
        threat = batch.threat
        seed = int(torch.randint(2**31, (), device=CPU))
        attack = with_eps(attack, threat.eps, self._eps, seed)
        with Model.with_gradients(), _counting_direct_passes(model):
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


def _pgd_from_both_starts(problem: Problem, batch: Batch, steps: int) -> Tensor:
    """Run our PGD from a random start and from the input, and return the better points.

    A stated margin often needs both. A tolerance can be left on two sides, and a random start may
    take the further one. A distance from the clean output has no slope at the input itself.
    """
    best = BestPoints.none(batch.threat.clean)
    for random_start in (True, False):
        points = best_of_pgd(problem, batch, steps, random_start=random_start)
        best.offer(problem.verify(batch.rows, points))
    return best.points


def pgd_until_broken(problem: Problem, batch: Batch, **options: Any) -> Tensor:
    """Run the first steps of our PGD. Unless those break all samples, run all its steps.

    Both runs have the same start, so the samples that break are those of one whole run.
    """
    if not problem.random:
        with repeated_draws():
            points = best_of_pgd(problem, batch, _FIRST_STEPS, **options)
        if is_broken(problem.verify_feasible(batch.rows, points).robust).all():
            return points
    return best_of_pgd(problem, batch, DEFAULT_STEPS, **options)


@contextmanager
def _counting_direct_passes(model: Model) -> Iterator[None]:
    """Count the calls of the user's module that do not go through `model`, as most attacks' do.

    The hook is a global one, so that nothing of ours is on the module.
    """
    thread = threading.get_ident()
    passes_seen = model.passes

    def count(module: nn.Module, arguments: tuple[Any, ...]) -> None:
        nonlocal passes_seen
        if module is not model.source or threading.get_ident() != thread:
            return
        if model.passes == passes_seen:
            before_pass()
            inputs = next((value for value in arguments if isinstance(value, Tensor)), ())
            model.charge(Cost(len(inputs), passes=1))
        passes_seen = model.passes

    with nn.modules.module.register_module_forward_pre_hook(count):
        yield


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
