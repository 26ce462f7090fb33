"""The search's budget, and drawing a stage from the space."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from .backbones import BACKBONES, Range
from .losses import AIMS, FORMULAS, LossChoice
from .stage import Stage


@dataclass(frozen=True)
class Budget:
    length: int = 2  # the paper's m: attacks in the sequence
    trials: int = 8  # k, for each of them
    samples: int = 12  # n, on which a trial is first scored
    seconds: float = 0.04  # per sample and attack
    total_seconds: float = 150  # after which no further trial starts


_MOST_TARGETS = 9
_NAMED = {"default": Budget(), "paper": Budget(3, 64, 100, 1.0, math.inf)}


def budget_of(given: Any) -> Budget:
    if isinstance(given, str) and given in _NAMED:
        return _NAMED[given]
    names = vars(Budget())
    if not isinstance(given, Mapping) or not given.keys() <= names.keys():
        raise ValueError(
            f"unknown budget {given!r}: choose from {', '.join(_NAMED)}, "
            f"or give a dict with any of {', '.join(names)}"
        )
    for name, value in given.items():
        if (
            not isinstance(value, int | float if "seconds" in name else int)
            or isinstance(value, bool)
            or not value > 0
        ):
            kind = "a number" if "seconds" in name else "a whole number"
            raise ValueError(f"the budget's {name} must be {kind} above 0, not {value!r}")
    return replace(Budget(), **given)


def _draw(trial: Any, name: str, bounds: Range) -> Any:
    low, high, *prior = bounds
    whole = isinstance(low, int) and isinstance(high, int)
    return (trial.suggest_int if whole else trial.suggest_float)(name, low, high, log=bool(prior))


def draw(trial: Any, names: Sequence[str], random_model: bool, seconds: float) -> Stage:
    """EOT is left out on a deterministic model, as in the paper."""
    name = trial.suggest_categorical("backbone", list(names))
    backbone = BACKBONES[name]
    if backbone.aims:
        formula, aim = "hinge", trial.suggest_categorical(f"{name}.aim", backbone.aims)
    else:
        formula = trial.suggest_categorical("formula", FORMULAS)
        aim = trial.suggest_categorical("aim", AIMS)
    targets = 1 if aim == "untargeted" else trial.suggest_int("targets", 1, _MOST_TARGETS)
    on_probabilities = formula == "cross-entropy" or (
        name not in ("C&W", "FAB") and trial.suggest_categorical("probabilities", (False, True))
    )
    return Stage(
        name,
        {key: _draw(trial, f"{name}.{key}", bounds) for key, bounds in backbone.parameters.items()},
        LossChoice(formula, aim, targets, on_probabilities),
        _draw(trial, f"{name}.draws", backbone.draws) if random_model else 1,
        _draw(trial, f"{name}.repeat", backbone.repeat),
        seconds,
    )
