"""Draws the search's candidate attacks, or "stages", and shortens each to its share of the budget.

A trial's parameters are suggested by Optuna. Their names are stored with a search, and those that
belong to one backbone begin with its name, as in "APGD.rho".
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from ...attacks import Problem, moves
from ...attacks.soft_relu import FIRM, SOFT
from .backbones import BACKBONES, Range, is_registered
from .losses import AIMS, FORMULAS, STATED_MARGIN, LossChoice
from .stage import Stage, closing_queries
from .surrogates import SurrogateChoice

_Parameters = dict[str, Any]

_MOST_TARGETS = 9
_SOFTNESSES = (0.0, FIRM, SOFT)
_NOISES = (0.0, moves.SMOOTHED.noise, 1.0)
_DRAWS_ON_RANDOM_MODEL = 8  # in the first trials
_TARGETS_ON_RANDOM_MODEL = 3  # likewise, since each further target costs many draws
_LEAST_STEPS = 10  # towards each target. Fewer targets are taken before fewer steps.
_STEPS_BEFORE_DRAWS = 40  # Fewer draws are averaged before a run gets shorter than this.
_LEAST_ESTIMATE = 8  # queries for one of NES's gradients


@dataclass(frozen=True)
class Space:
    """The stages that one round may try. `queries` and `seconds` limit each of them, per sample."""

    problem: Problem
    backbones: Sequence[str]
    surrogates: Sequence[SurrogateChoice]
    queries: int | None
    seconds: float | None

    def first_trials(self, count: int) -> list[_Parameters]:
        """Return the fixed parameters of up to two thirds of `count` trials.

        These are attacks that are known to be strong, and the user's own backbones, so that the
        sampler has something to improve on. What they leave open is drawn as in any trial.
        """
        strong = [trial for trial in self._strong_trials() if trial["algorithm"] in self.backbones]
        registered = [{"algorithm": name} for name in self.backbones if is_registered(name)]
        return [*strong[:1], *registered, *strong[1:]][: math.ceil(count * 2 / 3)]

    def _strong_trials(self) -> list[_Parameters]:
        problem = self.problem
        draws = _DRAWS_ON_RANDOM_MODEL if problem.random else 1
        aimed = _trial_of_move(moves.FIRM_RIVAL, steps=60, draws=draws)
        if problem.random:
            aimed["targets"] = _TARGETS_ON_RANDOM_MODEL
        cross_entropy = {"formula": "cross-entropy"}
        trials = [
            aimed,
            _trial_of_move(moves.SOFT_ODDS, steps=60, draws=draws) | cross_entropy,
            _trial("APGD", n_iter=100, rho=0.75, draws=draws, repeat=10) | cross_entropy,
        ]
        trials += [aimed | {"surrogate": number} for number in range(1, len(self.surrogates))]
        if problem.goal.reject is not None:  # The target has to pass the detector too.
            trials.append(aimed | {"formula": "L1", "aim": "targeted"})
        if not problem.random:
            trials.append(_trial_of_move(moves.SMOOTHED, steps=500, draws=moves.SMOOTHED_DRAWS))
            trials.append(_trial("Square", n_queries=5000, p_init=0.8, repeat=1))
        return trials

    def draw(self, trial: Any) -> Stage:
        """Return the stage that Optuna's `trial` suggests, shortened to fit its queries."""
        name = trial.suggest_categorical("algorithm", self.backbones)
        backbone = BACKBONES[name]
        loss = STATED_MARGIN
        if self.problem.goal.is_classification:
            loss = _draw_loss(trial, name)
        softness = 0.0
        noise = 0.0
        if backbone.gradients:
            softness = trial.suggest_categorical("softness", _SOFTNESSES)
            if backbone.is_ours and not self.problem.random:
                noise = trial.suggest_categorical("noise", _NOISES)
        parameters = {
            key: _draw_number(trial, f"{name}.{key}", bounds)
            for key, bounds in backbone.parameters.items()
        }
        draws = 1
        if self.problem.random or noise:  # Otherwise all gradients would be the same.
            draws = _draw_number(trial, f"{name}.draws", backbone.draws)
        repeat = _draw_number(trial, f"{name}.repeat", backbone.repeat)
        surrogate = self.surrogates[trial.suggest_int("surrogate", 0, len(self.surrogates) - 1)]
        stage = Stage(
            name,
            parameters,
            loss,
            draws=draws,
            repeat=repeat,
            seconds=self.seconds,
            queries=self.queries,
            surrogate=surrogate,
            softness=softness,
            noise=noise,
        )
        return _shortened(stage, self.problem)


def _trial(backbone: str, **settings: Any) -> _Parameters:
    """Return the parameters of an untargeted hinge loss on the best surrogate, with `settings`."""
    shared = {
        "algorithm": backbone,
        "formula": "hinge",
        "probabilities": False,
        "aim": "untargeted",
        "targets": _MOST_TARGETS,
        "surrogate": 0,
        "softness": 0.0,
        "noise": 0.0,
    }
    return shared | {f"{backbone}.{key}": value for key, value in settings.items()}


def _trial_of_move(move: moves.DescentMove, steps: int, draws: int) -> _Parameters:
    """Return the parameters of one of our moves, with the hinge loss from the search's space."""
    trial = _trial("Descent", steps=steps, first=move.first_step, draws=draws, repeat=10)
    trial["softness"] = move.softness
    trial["noise"] = move.noise
    if move.is_aimed:
        trial["aim"] = "difference"
    return trial


def _draw_loss(trial: Any, backbone: str) -> LossChoice:
    library_aims = BACKBONES[backbone].aims
    if library_aims:
        formula = "hinge"
        aim = trial.suggest_categorical(f"{backbone}.aim", library_aims)
    else:
        formula = trial.suggest_categorical("formula", FORMULAS)
        aim = trial.suggest_categorical("aim", AIMS)
    targets = 1
    if aim != "untargeted":
        targets = trial.suggest_int("targets", 1, _MOST_TARGETS)
    if formula == "cross-entropy":
        on_probabilities = True
    elif backbone in ("C&W", "FAB"):
        on_probabilities = False
    else:
        on_probabilities = trial.suggest_categorical("probabilities", (False, True))
    return LossChoice(formula, aim, targets, on_probabilities)


def _draw_number(trial: Any, name: str, bounds: Range) -> Any:
    low, high, *prior = bounds
    if isinstance(low, int) and isinstance(high, int):
        return trial.suggest_int(name, low, high, log=bool(prior))
    return trial.suggest_float(name, low, high, log=bool(prior))


def _shortened(stage: Stage, problem: Problem) -> Stage:
    """Return the stage with so few targets, draws, steps and repetitions that it can finish.

    If it were cut off instead, it would never reach its small steps or its later targets.
    """
    backbone = BACKBONES[stage.backbone]
    if stage.queries is None or backbone.steps is None:
        return stage
    parameters = dict(stage.parameters)
    overhead = closing_queries(problem) + 1  # of each run
    queries = stage.queries - 2 * overhead

    shortest_run = _LEAST_STEPS * backbone.passes
    if backbone.estimate:
        shortest_run *= _LEAST_ESTIMATE
    rivals = problem.goal.rival_count(problem.classes)
    targets = max(1, min(stage.loss.targets, rivals, queries // (shortest_run + overhead)))

    # A step that averages over noise, or estimates its gradient, also queries the point itself.
    queries_per_run = (queries // targets - overhead) // backbone.passes
    most_draws = queries_per_run // _STEPS_BEFORE_DRAWS
    if stage.noise:
        most_draws -= 1
    most_draws = max(1, most_draws)
    draws = min(stage.draws, most_draws)
    queries_per_step = draws
    if backbone.estimate:
        queries_per_step = int(min(parameters[backbone.estimate], max(most_draws, _LEAST_ESTIMATE)))
        parameters[backbone.estimate] = queries_per_step
    if stage.noise or backbone.estimate:
        queries_per_step += 1

    steps = max(1, int(min(parameters[backbone.steps], queries_per_run // queries_per_step)))
    parameters[backbone.steps] = steps
    queries_per_repetition = targets * (steps * queries_per_step * backbone.passes + overhead)
    repeat = min(stage.repeat, max(1, queries // queries_per_repetition))
    loss = replace(stage.loss, targets=targets)
    return replace(stage, parameters=parameters, loss=loss, draws=draws, repeat=repeat)
