"""Drawing a stage from the space, and cutting it to its share of the budget."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from ...attacks import Problem
from ...attacks.soft_relu import FIRM, SOFT
from .backbones import BACKBONES, Range, is_registered
from .losses import AIMS, FORMULAS, LossChoice
from .stage import Stage, closing_queries
from .surrogates import SurrogateChoice

_MOST_TARGETS = 9
_SOFTNESS, _NOISE = (0.0, FIRM, SOFT), (0.0, 0.5, 1.0)
_LEAST_STEPS = 10  # towards each target. Fewer targets are taken before fewer steps
_STEPS_BEFORE_DRAWS = 40  # fewer draws are averaged before a run gets shorter than this
_LEAST_ESTIMATE = 8  # queries for one of NES's gradients


@dataclass(frozen=True)
class Space:
    """That of one round. `queries` and `seconds` limit each of its stages, per sample."""

    problem: Problem
    backbones: Sequence[str]
    surrogates: Sequence[SurrogateChoice]
    queries: int | None
    seconds: float | None

    def first_trials(self, count: int) -> list[dict[str, Any]]:
        """Attacks that are known to be strong, so that the sampler has something to improve on.

        What they leave open is drawn as in any trial.
        """
        problem, draws = self.problem, 8 if self.problem.random else 1
        usual = {"formula": "hinge", "probabilities": False, "aim": "untargeted", "surrogate": 0}
        usual |= {"softness": 0.0, "noise": 0.0, "targets": _MOST_TARGETS}

        def trial(name: str, own: dict[str, Any], **more: Any) -> dict[str, Any]:
            return usual | more | {"algorithm": name} | {f"{name}.{k}": v for k, v in own.items()}

        steps = {"steps": 60, "first": 2.0, "draws": draws, "repeat": 10}
        aimed = trial("Descent", steps, aim="difference", softness=FIRM)
        entropy = trial("Descent", steps, formula="cross-entropy", softness=SOFT)
        if problem.random:  # where each further target costs many draws
            aimed["targets"] = 3
        apgd = {"n_iter": 100, "rho": 0.75, "draws": draws, "repeat": 10}
        trials = [aimed, entropy, trial("APGD", apgd, formula="cross-entropy")]
        trials += [aimed | {"surrogate": it} for it in range(1, len(self.surrogates))]
        if problem.goal.reject is not None:  # the target has to pass the detector too
            trials.append(aimed | {"formula": "L1", "aim": "targeted"})
        if not problem.random:
            trials.append(trial("Descent", steps | {"steps": 500, "draws": 4}, noise=0.5))
            trials.append(trial("Square", {"n_queries": 5000, "p_init": 0.8, "repeat": 1}))
        trials = [each for each in trials if each["algorithm"] in self.backbones]
        own = [{"algorithm": name} for name in self.backbones if is_registered(name)]
        return [*trials[:1], *own, *trials[1:]][: math.ceil(count * 2 / 3)]

    def draw(self, trial: Any) -> Stage:
        """A deterministic model gets EOT only over noise of ours."""
        name = trial.suggest_categorical("algorithm", self.backbones)
        backbone, is_random = BACKBONES[name], self.problem.random
        if backbone.aims:
            formula, aim = "hinge", trial.suggest_categorical(f"{name}.aim", backbone.aims)
        else:
            formula = trial.suggest_categorical("formula", FORMULAS)
            aim = trial.suggest_categorical("aim", AIMS)
        targets = 1 if aim == "untargeted" else trial.suggest_int("targets", 1, _MOST_TARGETS)
        on_probabilities = formula == "cross-entropy" or (
            name not in ("C&W", "FAB") and trial.suggest_categorical("probabilities", (False, True))
        )
        softness = trial.suggest_categorical("softness", _SOFTNESS) if backbone.gradients else 0.0
        is_noisy = backbone.gradients and backbone.is_ours and not is_random
        noise = trial.suggest_categorical("noise", _NOISE) if is_noisy else 0.0
        ranges = backbone.parameters.items()
        stage = Stage(
            name,
            {key: _draw(trial, f"{name}.{key}", bounds) for key, bounds in ranges},
            LossChoice(formula, aim, targets, on_probabilities),
            _draw(trial, f"{name}.draws", backbone.draws) if is_random or noise else 1,
            _draw(trial, f"{name}.repeat", backbone.repeat),
            self.seconds,
            self.queries,
            self.surrogates[trial.suggest_int("surrogate", 0, len(self.surrogates) - 1)],
            softness,
            noise,
        )
        return fitted(stage, self.problem)


def _draw(trial: Any, name: str, bounds: Range) -> Any:
    low, high, *prior = bounds
    whole = isinstance(low, int) and isinstance(high, int)
    return (trial.suggest_int if whole else trial.suggest_float)(name, low, high, log=bool(prior))


def fitted(stage: Stage, problem: Problem) -> Stage:
    """Shortened until it can finish within its queries.

    If it were cut off instead, it would never reach its small steps or its later targets.
    """
    backbone, parameters = BACKBONES[stage.backbone], stage.parameters
    if stage.queries is None or backbone.steps is None:
        return stage
    overhead = closing_queries(problem) + 1
    queries = stage.queries - 2 * overhead
    rivals = problem.goal.rival_count(problem.classes)
    least = _LEAST_STEPS * backbone.passes * (_LEAST_ESTIMATE if backbone.estimate else 1)
    targets = max(1, min(stage.loss.targets, rivals, queries // (least + overhead)))
    room = (queries // targets - overhead) // backbone.passes
    most = max(1, room // _STEPS_BEFORE_DRAWS - bool(stage.noise))
    draws = per_step = min(stage.draws, most)
    if backbone.estimate:
        per_step = int(min(parameters[backbone.estimate], max(most, _LEAST_ESTIMATE)))
        parameters = parameters | {backbone.estimate: per_step}
    per_step += bool(stage.noise or backbone.estimate)
    steps = max(1, int(min(parameters[backbone.steps], room // per_step)))
    once = targets * (steps * per_step * backbone.passes + overhead)
    return replace(
        stage,
        parameters=parameters | {backbone.steps: steps},
        loss=replace(stage.loss, targets=targets),
        draws=draws,
        repeat=min(stage.repeat, max(1, queries // once)),
    )
