"""The attacks that a repair chooses from, each with the mitigation that it stands for."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ...attacks import Batch, Descent, Problem, RandomSearch
from ...attacks.landscape import Landscape
from ...attacks.soft_relu import FIRM, SOFT
from ...core import CPU, losses
from ...reporting import Indicator
from .diagnosis import Diagnosis
from .wording import of_landscape

NO_GRADIENTS, UNSTABLE = Indicator.UNAVAILABLE_GRADIENTS, Indicator.UNSTABLE_PREDICTIONS
SILENT, INCOMPLETE = Indicator.SILENT_SUCCESS, Indicator.INCOMPLETE_OPTIMISATION
TRANSFER, UNBOUNDED = Indicator.TRANSFER_FAILURE, Indicator.UNCONSTRAINED_FAILURE

# The numbers in this file were set on the networks of benchmarks/repair.py.
_SHORT, _USUAL, _LONG, _RIDGE = 8, 20, 40, 100  # steps
_REDRAWN, _PATCHES = 0.3, 5  # a share of the features, in patches of an image's side over this
_FEW_QUERIES, _MANY_QUERIES = 60, 600  # of a random search
_FINE_WINDOW, _COARSE_WINDOW = 0.02, 0.3
_PAIRS, _NES_STEP = 25, 4.0

_MORE_STEPS = "Use mitigations.more_steps(attack)"
_RESTARTS = "Give the attack more restarts."


@dataclass(frozen=True)
class Move:
    """It `answers` the first of these indicators that triggered. Moves of one action make one step.

    One that is `aimed` gets a rival for each row. One for `everyone` is run once on each survivor,
    or, if it `sweeps`, once towards each rival of the closer ones.
    """

    name: str
    mitigation: str
    answers: tuple[Indicator, ...]
    action: str
    how: str
    attack: Callable[[], Descent | RandomSearch]
    aimed: bool = False
    everyone: bool = False
    sweeps: bool = False


def plan(diagnosis: Diagnosis) -> tuple[list[Move], list[Move]]:
    """The short runs that every survivor gets, and the moves that then take turns."""
    lead, *others = diagnosis.landscapes
    blind = _without_gradients(diagnosis)
    if not lead.has_gradients:
        return [replace(blind[0], everyone=True)], blind
    moves = _WithGradients(diagnosis, lead)
    turns = moves.on_draws() if diagnosis.problem.random else moves.on_one_pass()
    for number, each in enumerate(others, 1):  # a short trial may have ranked them wrongly
        place = 3 * number - 1
        turns[place:place] = _WithGradients(diagnosis, each).as_runner_up(number)
    return [replace(each, everyone=True) for each in moves.opening()], turns + blind


class _WithGradients:
    def __init__(self, diagnosis: Diagnosis, landscape: Landscape) -> None:
        self._diagnosis, self._landscape, self._problem = diagnosis, landscape, diagnosis.problem
        self._softens, self._draws = landscape.softens, diagnosis.draws[landscape]
        self._log_odds = partial(losses.log_odds, temperature=landscape.temperature)
        self._past_reject = partial(losses.logit_lead, past_reject=True)
        self._words = of_landscape(diagnosis, landscape)

    def _descent(self, loss: Any, steps: int, softness: float = 0, **options: Any) -> Any:
        options = {"draws": self._draws, "softness": softness * self._softens} | options
        return partial(Descent, self._landscape.surrogate, loss, steps, **options)

    def opening(self) -> list[Move]:
        moves = [self.landscape("landscape")] if self._words else []
        if self._problem.random:
            return [*moves, self._averaged("averaged")]
        moves += [self._annealed("annealed", _USUAL), *self._aimed("first rival", _SHORT, 0)]
        return [*moves, replace(self._aimed("each rival", _SHORT, FIRM)[-1], sweeps=True)]

    def landscape(self, name: str) -> Move:
        words = self._words or ("Attack the model with its own gradient", _RESTARTS)
        answers = NO_GRADIENTS, TRANSFER, UNBOUNDED, UNSTABLE
        return Move(name, "M1", answers, *words, self._descent(self._log_odds, _USUAL))

    def as_runner_up(self, number: int) -> list[Move]:
        move, loss = self.landscape(f"landscape {number}"), self._past_reject
        aimed = replace(move, attack=self._descent(loss, _USUAL, FIRM), aimed=True)
        return [move, replace(aimed, name=f"{move.name}, rivals")]

    def on_one_pass(self) -> list[Move]:
        return [
            *self._along_ridges(),
            *self._aimed("rivals, soft", _USUAL, SOFT),
            self._redrawn(),
            self._annealed("long", _LONG),
            *self._aimed("rivals, firm", _USUAL, FIRM),
            self._polish(losses.logit_margin, _LONG),
            *self._smoothed(),
            *self._from_afar(),
        ]

    def on_draws(self) -> list[Move]:
        failure = partial(losses.chance_of_failure, temperature=self._landscape.temperature)
        return [
            self._polish(failure, _LONG, draws=2 * self._draws),
            *self._aimed("rivals", _USUAL, FIRM),
            self._polish(self._log_odds, _LONG, "polish the odds"),
        ]

    def _averaged(self, name: str) -> Move:
        action = f"Average {self._draws} gradients over the model's randomness"
        how = f"Attack mitigations.EOT(model, draws={self._draws})."
        if self._draws == 1:
            action, how = "Average gradients over the steps, by momentum", f"{_MORE_STEPS}."
        return Move(name, "M2", (UNSTABLE,), action, how, self._descent(self._log_odds, _LONG))

    def _annealed(self, name: str, steps: int) -> Move:
        on_target = self._diagnosis.on_target
        action, how = "Take steps that shrink from twice eps to nothing", f"{_MORE_STEPS}, or APGD."
        answers = [TRANSFER, INCOMPLETE, SILENT]
        if self._softens:
            answers.append(UNBOUNDED)
            action += ", with a smooth backward pass for the ReLUs"
            how = f"{_MORE_STEPS} on mitigations.SoftBackward(model)."
        words = "Attack the target itself. " * on_target + action, how
        attack = self._descent(self._log_odds, steps, SOFT)
        return Move(name, "M5" if on_target else "M4", tuple(answers), *words, attack)

    def _aimed(self, name: str, steps: int, softness: float) -> list[Move]:
        action = "Aim at the wrong classes that are nearest, by the margin"
        how = "Attack mitigations.Margin(model, x, y, place=k) for each k, or use APGD-T."
        if self._problem.goal.targeted:
            action, how = "Descend the margin to the target class", "Use the margin as the loss."
        elif self._problem.goal.has_tags:
            action, how = "Aim at one tag at a time, by its logit", "Attack each tag on its own."
        attack = self._descent(losses.logit_lead, steps, softness)
        moves = [Move(name, "M6", (UNBOUNDED,), action, how, attack, aimed=True)]
        if self._problem.goal.reject is not None:
            action = "Make the reject class one more rival to beat"
            how = "Attack mitigations.Margin(model, x, y, reject=...)."
            attack = self._descent(self._past_reject, steps, softness)
            answers = TRANSFER, UNBOUNDED
            moves += [Move(f"{name}, past reject", "M5", answers, action, how, attack, aimed=True)]
        return moves

    def _polish(self, loss: Any, steps: int, name: str = "polish", **options: Any) -> Move:
        attack = self._descent(loss, steps, start=self._problem.best.points, first=0.5, **options)
        action = "Go on from the best points with shorter steps"
        return Move(name, "M4", (INCOMPLETE,), action, f"{_MORE_STEPS}.", attack)

    def _along_ridges(self) -> list[Move]:
        """For a goal that needs several things at once."""
        problem = self._problem
        if not problem.goal.targeted and not problem.model.readout.detector:
            return []
        move = self._polish(losses.logit_margin, _RIDGE, "ridges", by_sign=False)
        action = "Go on from the best points along the gradient itself, and not its sign"
        return [replace(move, action=action, how="Use plain projected gradient steps at the end.")]

    def _redrawn(self) -> Move:
        start = partial(_partly_redrawn, self._problem)
        attack = self._descent(losses.logit_margin, _USUAL, SOFT, start=start)
        action = "Restart from the best points, with patches of them drawn anew"
        return Move("redrawn", "M4", (INCOMPLETE,), action, _RESTARTS, attack)

    def _from_afar(self) -> list[Move]:
        start = partial(_of_rival_class, self._problem)
        attack = self._descent(self._past_reject, _USUAL, FIRM, start=start, reach=1)
        action = "Start at a sample of a wrong class, in a wider ball that shrinks to eps"
        how = "Add a minimum-norm attack, such as FAB."
        move = Move("from afar", "M6", (UNBOUNDED,), action, how, attack, aimed=True)
        return [] if self._problem.threat.is_manipulated else [move]

    def _smoothed(self) -> list[Move]:
        attack = self._descent(self._log_odds, _LONG, draws=4, noise=0.5)
        how = "Attack mitigations.EOT(model, draws=4, noise=eps / 2)."
        move = Move(
            "smoothed", "M2", (UNSTABLE,), "Average gradients over input noise", how, attack
        )
        return [move] * self._diagnosis.is_discontinuous


def _without_gradients(diagnosis: Diagnosis) -> list[Move]:
    problem, lead = diagnosis.problem, diagnosis.landscapes[0]
    why, queries = "a close miss may lie where they do not lead", _FEW_QUERIES
    if not lead.has_gradients:
        why, queries = "what withholds them is buried beyond our reach", _MANY_QUERIES
    elif diagnosis.is_discontinuous:
        why, queries = "they miss what lies between the model's jumps", _MANY_QUERIES
    words = f"Search without gradients, since {why}", "Add a gradient-free attack, such as Square."
    given = lead.surrogate, losses.logit_margin
    search = partial(RandomSearch, *given, queries, problem.best.points)
    estimated = partial(
        Descent, *given, _LONG, estimates=_PAIRS, first=_NES_STEP, start=problem.best.points
    )
    attacks: dict[str, Any] = {}
    if not lead.has_gradients and (problem.random or problem.threat.p not in (0, math.inf)):
        attacks["estimated"] = estimated
    if not problem.random:  # or it would climb the luck of its draws
        attacks |= (
            {"coarse search": partial(search, _COARSE_WINDOW)} if not lead.has_gradients else {}
        )
        attacks["search"] = partial(search, _FINE_WINDOW)
    answers = NO_GRADIENTS, UNSTABLE, UNBOUNDED
    return [Move(name, "M6", answers, *words, attack) for name, attack in attacks.items()]


def _partly_redrawn(problem: Problem, batch: Batch) -> Tensor:
    threat, clean = batch.threat, batch.threat.clean
    chances = torch.rand(clean.shape, device=clean.device)
    if clean.ndim == 4:
        chances = functional.interpolate(chances[:, :1, :_PATCHES, :_PATCHES], clean.shape[2:])
    drawn = clean + threat.radius * threat.random_direction().sign() * (threat.p == math.inf)
    return drawn.where(chances < _REDRAWN, problem.best.points[batch.rows].to(drawn))


def _of_rival_class(problem: Problem, batch: Batch) -> Tensor:
    """A random sample of each row's rival class, or of any class if it has none."""
    order = torch.randperm(len(problem), device=CPU)
    labels, places = problem.goal.classes.cpu()[order].sort(stable=True)
    wanted = (batch.goal.classes if batch.goal.rivals is None else batch.goal.rivals).cpu()
    first, end = (torch.searchsorted(labels, wanted, right=right) for right in (False, True))
    chosen = first + (torch.rand(len(wanted), device=CPU) * (end - first)).long()
    return problem.threat.clean[order[places[chosen.clamp(max=len(order) - 1)]]]
