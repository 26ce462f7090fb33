"""Plans a repair: which moves of `attacks/moves.py` it plays, for how long, and in what words.

A `Remedy` is a move on one surrogate, with the words that the report gives it. Each stands for one
of the mitigations of Pintor et al.: M1 mends the gradient, M2 averages it, M4 tunes the steps, M5
attacks the real target, and M6 changes the loss or the attack.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from ...attacks import Descent, RandomSearch, Surrogate, moves
from ...attacks.branch import Branch
from ...attacks.estimated_head import EstimatedHead
from ...attacks.moves import DescentMove
from ...attacks.surrogates import Landscape
from ...reporting import Indicator
from .diagnosis import Diagnosis
from .wording import describe_surrogate

_NO_GRADIENTS = Indicator.UNAVAILABLE_GRADIENTS
_UNSTABLE = Indicator.UNSTABLE_PREDICTIONS
_SILENT_SUCCESS = Indicator.SILENT_SUCCESS
_INCOMPLETE = Indicator.INCOMPLETE_OPTIMISATION
_NO_TRANSFER = Indicator.TRANSFER_FAILURE
_FAILS_UNBOUNDED = Indicator.UNCONSTRAINED_FAILURE

# These numbers were set on the networks of benchmarks/repair.py.
_FEW_STEPS = 8
_USUAL_STEPS = 20
_MANY_STEPS = 40
_RIDGE_STEPS = 100
_PIXEL_STEPS = 60
_STEPS_PER_ESTIMATED_STEP = 2  # An estimated gradient is noisy, and more steps average that out.
_SWEPT_DRAWS = 3
_FEW_QUERIES = 60  # of a random search
_MANY_QUERIES = 600

_MORE_STEPS = "Use mitigations.more_steps(attack)"
_RESTARTS = "Give the attack more restarts."

POLISH = "polish"
"""The name of the remedy whose progress decides whether I4 remains."""

GRADIENT_FREE = "Search without gradients"
"""The action of each remedy that needs no gradient begins with these words."""


@dataclass(frozen=True)
class Remedy:
    """An attack that a repair can run, and how it is reported.

    Attributes:
        name: What a stored repair counts its tries under, so it must not change.
        mitigation: The mitigation that it stands for, such as "M4".
        answers: The report names the first of these indicators that triggered.
        action: What it does, in words. Remedies with the same action make one step of the report.
        how: How users can do the same in their own script.
        make_attack: Returns a fresh attack.
        is_aimed: Whether each row needs a rival class.
        is_first_pass: Whether it runs once on every survivor, before the remedies take turns.
        sweeps_rivals: Whether it instead runs once towards each rival of the closer survivors.
        supplement: The number, from 1, of the diagnosis's supplement that it follows, or else 0.
    """

    name: str
    mitigation: str
    answers: tuple[Indicator, ...]
    action: str
    how: str
    make_attack: Callable[[], Descent | RandomSearch]
    is_aimed: bool = False
    is_first_pass: bool = False
    sweeps_rivals: bool = False
    supplement: int = 0


def plan(diagnosis: Diagnosis) -> tuple[list[Remedy], list[Remedy]]:
    """Return the short runs that every survivor gets, and the remedies that then take turns."""
    strongest, *runners_up = diagnosis.landscapes
    if diagnosis.problem.goal.is_by_pixel:
        return _on_pixels(diagnosis)
    gradient_free = _gradient_free(diagnosis)
    if not strongest.has_gradients:
        return [replace(gradient_free[0], is_first_pass=True)], gradient_free
    descents = _Descents(diagnosis, strongest)
    if diagnosis.problem.mixes_rows:
        turns = descents.turns_on_whole_batches()
        gradient_free = []  # A search cannot tell which row's change has helped.
    elif diagnosis.problem.random:
        turns = descents.turns_on_random_model()
    else:
        turns = descents.turns_on_deterministic_model()
    # A short trial may have ranked the surrogates wrongly, so the runners-up get early turns.
    for number, landscape in enumerate(runners_up, 1):
        position = 3 * number - 1
        turns[position:position] = _Descents(diagnosis, landscape).turns_as_runner_up(number)
    first_pass = descents.first_pass()
    for number, landscape in enumerate(diagnosis.supplements, 1):
        further_pass, further_turns = _Descents(diagnosis, landscape).as_supplement(number)
        sweeps = [remedy for remedy in further_pass if remedy.sweeps_rivals]
        first_pass[1:1] = [remedy for remedy in further_pass if not remedy.sweeps_rivals]
        if not diagnosis.problem.random:
            first_pass += sweeps
        turns[1:1] = further_turns
    first_pass = [replace(remedy, is_first_pass=True) for remedy in first_pass]
    return first_pass, turns + gradient_free


def _on_pixels(diagnosis: Diagnosis) -> tuple[list[Remedy], list[Remedy]]:
    """Return the plan for a segmentation. Its moves are searches if there is no gradient."""
    landscape = diagnosis.strongest
    surrogate_words = describe_surrogate(diagnosis, landscape)

    def remedy(name: str, move: DescentMove, action: str, how: str) -> Remedy:
        attack = partial(moves.on_pixels, move, landscape, _PIXEL_STEPS)
        if not landscape.has_gradients:
            action = f"{GRADIENT_FREE}, since what withholds them is buried beyond our reach"
            how = "Add a gradient-free attack, such as Square."
        elif surrogate_words:
            return Remedy(name, "M1", (_NO_GRADIENTS, _UNSTABLE), *surrogate_words, attack)
        return Remedy(name, "M6", (_INCOMPLETE,), action, how, attack)

    masked = remedy(
        "masked",
        moves.PIXEL_MASKED,
        "Pull only on the pixels that are still right, in a wider ball that shrinks to eps",
        "Mask the cross-entropy to those pixels, as SEA does.",
    )
    counting = (
        "Lower a smooth count of the right pixels, which heeds those near the boundary",
        "Use the mean of sigmoid(margin / temperature) over the pixels as the loss.",
    )
    restart = remedy("restart", moves.PIXEL_RESTART, *counting)
    wide = remedy("wide", moves.PIXEL_WIDE, *counting)
    polish = remedy("medium", moves.PIXEL_POLISH, *counting)
    finish = remedy("narrow", moves.PIXEL_FINISH, *counting)
    first_pass = [replace(first, is_first_pass=True) for first in (masked, restart, polish)]
    return first_pass, [finish, wide, polish]


class _Descents:
    """Makes the remedies that follow one landscape's gradient."""

    def __init__(self, diagnosis: Diagnosis, landscape: Landscape) -> None:
        self._diagnosis = diagnosis
        self._problem = diagnosis.problem
        self._landscape = landscape
        self._draws = diagnosis.draws[landscape]
        self._surrogate_words = describe_surrogate(diagnosis, landscape)

    def first_pass(self) -> list[Remedy]:
        remedies = []
        if self._surrogate_words:
            remedies.append(self._on_surrogate("landscape"))
        if self._problem.random:
            remedies.append(self._averaged())
            if self._diagnosis.has_few_outcomes:
                sweeps = [self._on_one_draw(f"each rival, draw {n}") for n in range(_SWEPT_DRAWS)]
                remedies += [replace(sweep, sweeps_rivals=True) for sweep in sweeps]
            return remedies
        remedies.append(self._annealed("annealed", _USUAL_STEPS))
        remedies += self._aimed("first rival", moves.RIVAL, _FEW_STEPS)
        # With a reject class, only the remedy that also has to beat that class sweeps.
        sweep = self._aimed("each rival", moves.FIRM_RIVAL, _FEW_STEPS)[-1]
        return [*remedies, replace(sweep, sweeps_rivals=True)]

    def turns_on_deterministic_model(self) -> list[Remedy]:
        problem = self._problem
        turns = []
        if problem.goal.targeted or problem.model.readout.detector or problem.threat.references:
            turns.append(self._along_ridges())
        turns += self._aimed("rivals, soft", moves.SOFT_RIVAL, _USUAL_STEPS)
        turns.append(self._redrawn())
        turns.append(self._annealed("long", _MANY_STEPS))
        turns += self._aimed("rivals, firm", moves.FIRM_RIVAL, _USUAL_STEPS)
        turns.append(self._polish(POLISH, moves.POLISH, self._draws))
        if self._diagnosis.is_discontinuous and not _is_estimated(self._landscape):
            turns.append(self._smoothed())
        if not problem.threat.is_manipulated:  # There another sample is no point to start from.
            turns.append(self._from_afar())
        return turns

    def turns_on_random_model(self) -> list[Remedy]:
        turns = [
            self._polish(POLISH, moves.POLISH_CHANCE, 2 * self._draws),
            *self._aimed("rivals", moves.FIRM_RIVAL, _USUAL_STEPS),
            self._polish("polish the odds", moves.POLISH_ODDS, self._draws),
        ]
        if self._diagnosis.has_few_outcomes:
            turns.insert(1, self._on_one_draw("rivals, one draw"))
        return turns

    def turns_on_whole_batches(self) -> list[Remedy]:
        action = "Attack each batch as a whole, so that all its points work on the closest misses"
        how = "Lower the sum of sigmoid(margin) over the batch, and score the batch in one pass."

        def jointly(name: str, move: DescentMove) -> Remedy:
            return Remedy(name, "M6", (), action, how, self._attack(move, _RIDGE_STEPS))

        return [
            jointly("jointly", moves.JOINT_CHANCE),
            jointly("jointly, sharp", moves.SHARP_CHANCE),
            jointly("jointly, sharpest", moves.SHARPEST_CHANCE),
            *self._aimed("rivals, soft", moves.SOFT_RIVAL, _MANY_STEPS),
        ]

    def turns_as_runner_up(self, number: int) -> list[Remedy]:
        unaimed = self._on_surrogate(f"landscape {number}")
        attack = self._attack(moves.past_reject(moves.FIRM_RIVAL), _USUAL_STEPS)
        aimed = replace(unaimed, name=f"{unaimed.name}, rivals", make_attack=attack, is_aimed=True)
        return [unaimed, aimed]

    def as_supplement(self, number: int) -> tuple[list[Remedy], list[Remedy]]:
        """Return this landscape's remedies for the first pass, and those that take turns."""
        common = replace(self._on_surrogate(f"supplement {number}"), supplement=number)

        def variant(name: str, move: DescentMove, steps: int) -> Remedy:
            attack = self._attack(moves.past_reject(move) if move.is_aimed else move, steps)
            name = f"{common.name}, {name}"
            return replace(common, name=name, make_attack=attack, is_aimed=move.is_aimed)

        first_pass = [
            variant("annealed", moves.SOFT_ODDS, _MANY_STEPS),
            replace(variant("each rival", moves.FIRM_RIVAL, _USUAL_STEPS), sweeps_rivals=True),
        ]
        turns = [variant("rivals", moves.FIRM_RIVAL, _RIDGE_STEPS)]
        if isinstance(self._landscape.surrogate.inline, Branch):
            first_pass.append(variant("gentle", moves.GENTLE, _RIDGE_STEPS))
            turns.append(variant("rivals, gentle", moves.GENTLE_RIVAL, _RIDGE_STEPS))
        return first_pass, turns

    def _attack(
        self, move: DescentMove, steps: int, draws: int | None = None
    ) -> Callable[[], Descent]:
        if _is_estimated(self._landscape):
            steps *= _STEPS_PER_ESTIMATED_STEP
        return partial(move.attack, self._landscape, steps, draws=draws or self._draws)

    def _on_surrogate(self, name: str) -> Remedy:
        action, how = self._surrogate_words or ("Attack the model with its own gradient", _RESTARTS)
        answers = (_NO_GRADIENTS, _NO_TRANSFER, _FAILS_UNBOUNDED, _UNSTABLE)
        return Remedy(name, "M1", answers, action, how, self._attack(moves.ODDS, _USUAL_STEPS))

    def _averaged(self) -> Remedy:
        if self._draws == 1:
            action = "Average gradients over the steps, by momentum"
            how = f"{_MORE_STEPS}."
        else:
            action = f"Average {self._draws} gradients over the model's randomness"
            how = f"Attack mitigations.EOT(model, draws={self._draws})."
        attack = self._attack(moves.ODDS, _MANY_STEPS)
        return Remedy("averaged", "M2", (_UNSTABLE,), action, how, attack)

    def _on_one_draw(self, name: str) -> Remedy:
        action = "Attack one of the few networks that the model picks from"
        how = "Attack each of them alone, and keep the point that fools the most."
        attack = self._attack(moves.ON_ONE_DRAW, _USUAL_STEPS, draws=1)
        return Remedy(name, "M6", (_UNSTABLE,), action, how, attack, is_aimed=True)

    def _annealed(self, name: str, steps: int) -> Remedy:
        mitigation = "M4"
        answers = [_NO_TRANSFER, _INCOMPLETE, _SILENT_SUCCESS]
        action = "Take steps that shrink from twice eps to nothing"
        how = f"{_MORE_STEPS}, or APGD."
        if self._landscape.softens:
            answers.append(_FAILS_UNBOUNDED)
            action += ", with a smooth backward pass for the ReLUs"
            how = f"{_MORE_STEPS} on mitigations.SoftBackward(model)."
        if self._diagnosis.on_target:
            mitigation = "M5"
            action = f"Attack the target itself. {action}"
        attack = self._attack(moves.SOFT_ODDS, steps)
        return Remedy(name, mitigation, tuple(answers), action, how, attack)

    def _aimed(self, name: str, move: DescentMove, steps: int) -> list[Remedy]:
        """Return the aimed move and, if the model can reject, its form that beats that class."""
        goal = self._problem.goal
        if not goal.is_classification:
            action = "Descend the margin from further random points"
            how = "Use the margin as the loss, with several restarts."
        elif goal.targeted:
            action = "Descend the margin to the target class"
            how = "Use the margin as the loss."
        elif goal.has_tags:
            action = "Aim at one tag at a time, by its logit"
            how = "Attack each tag on its own."
        else:
            action = "Aim at the wrong classes that are nearest, by the margin"
            how = "Attack mitigations.Margin(model, x, y, place=k) for each k, or use APGD-T."
        attack = self._attack(move, steps)
        aimed = Remedy(name, "M6", (_FAILS_UNBOUNDED,), action, how, attack, is_aimed=True)
        if goal.reject is None:
            return [aimed]
        past_reject = Remedy(
            f"{name}, past reject",
            "M5",
            (_NO_TRANSFER, _FAILS_UNBOUNDED),
            "Make the reject class one more rival to beat",
            "Attack mitigations.Margin(model, x, y, reject=...).",
            self._attack(moves.past_reject(move), steps),
            is_aimed=True,
        )
        return [aimed, past_reject]

    def _polish(self, name: str, move: DescentMove, draws: int) -> Remedy:
        action = "Go on from the best points with shorter steps"
        attack = self._attack(move, _MANY_STEPS, draws)
        return Remedy(name, "M4", (_INCOMPLETE,), action, f"{_MORE_STEPS}.", attack)

    def _along_ridges(self) -> Remedy:
        action = "Go on from the best points along the gradient itself, and not its sign"
        how = "Use plain projected gradient steps at the end."
        attack = self._attack(moves.ALONG_RIDGES, _RIDGE_STEPS)
        return Remedy("ridges", "M4", (_INCOMPLETE,), action, how, attack)

    def _redrawn(self) -> Remedy:
        action = "Restart from the best points, with patches of them drawn anew"
        attack = self._attack(moves.REDRAWN, _USUAL_STEPS)
        return Remedy("redrawn", "M4", (_INCOMPLETE,), action, _RESTARTS, attack)

    def _from_afar(self) -> Remedy:
        action = "Start at a sample of a wrong class, in a wider ball that shrinks to eps"
        how = "Add a minimum-norm attack, such as FAB."
        if not self._problem.goal.is_classification:
            action = "Start at another sample, in a wider ball that shrinks to eps"
            how = _RESTARTS
        attack = self._attack(moves.past_reject(moves.FROM_AFAR), _USUAL_STEPS)
        return Remedy("from afar", "M6", (_FAILS_UNBOUNDED,), action, how, attack, is_aimed=True)

    def _smoothed(self) -> Remedy:
        action = "Average gradients over input noise"
        how = f"Attack mitigations.EOT(model, draws={moves.SMOOTHED_DRAWS}, noise=eps / 2)."
        attack = self._attack(moves.SMOOTHED, _MANY_STEPS, moves.SMOOTHED_DRAWS)
        return Remedy("smoothed", "M2", (_UNSTABLE,), action, how, attack)


def _is_estimated(landscape: Landscape) -> bool:
    return isinstance(landscape.surrogate.inline, EstimatedHead)


def _gradient_free(diagnosis: Diagnosis) -> list[Remedy]:
    """Return the remedies that need no gradient, the most promising first."""
    problem = diagnosis.problem
    landscape = diagnosis.strongest
    if _is_estimated(landscape):  # A search needs no estimate, and would only climb its noise.
        landscape = replace(landscape, surrogate=Surrogate(problem))
    queries = _MANY_QUERIES
    if not landscape.has_gradients:
        why = "what withholds them is buried beyond our reach"
    elif diagnosis.follows_learned_gradient:
        why = "the learned ones only imitate the model's"
    elif diagnosis.is_discontinuous:
        why = "they miss what lies between the model's jumps"
    else:
        why = "a close miss may lie where they do not lead"
        queries = _FEW_QUERIES
    attacks: dict[str, Callable[[], Descent | RandomSearch]] = {}
    if diagnosis.may_be_blind and (problem.random or problem.threat.p not in (0, math.inf)):
        attacks["estimated"] = partial(moves.THOROUGH_NES.attack, landscape, _MANY_STEPS)
    if not problem.random:  # There a random search would climb the luck of its draws.
        if diagnosis.may_be_blind:
            attacks["coarse search"] = partial(moves.COARSE_SEARCH.attack, landscape, queries)
        attacks["search"] = partial(moves.FINE_SEARCH.attack, landscape, queries)
    answers = (_NO_GRADIENTS, _UNSTABLE, _FAILS_UNBOUNDED)
    action = f"{GRADIENT_FREE}, since {why}"
    how = "Add a gradient-free attack, such as Square."
    return [Remedy(name, "M6", answers, action, how, attack) for name, attack in attacks.items()]
