"""The backbone attacks, with the parameter ranges of the paper's Tables 4 and 5."""

import importlib.util
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...attacks import Descent, Problem, RandomSearch, descend, fixed, nes_gradient
from ...core import LossFunction, Threat
from .. import library_attacks
from ..library_attacks import LibraryModel
from .losses import LossChoice

Range = tuple[float, float] | tuple[float, float, str]
"""Whole numbers if both ends are. A third item, "log", gives a log-uniform prior."""


@dataclass(frozen=True)
class BackboneRun:
    """One run of a backbone. If it has target classes, they are the `place`-th likeliest."""

    model: LibraryModel
    objective: LossFunction
    loss: LossChoice
    place: int | None
    repetition: int


@dataclass(frozen=True)
class Backbone:
    """`draws` and `repeat` are the ranges of EOT and of repetition. `aims` is for one that keeps
    its library's loss.

    One that `is_ours` takes any task. Its `run` makes an `Attack` from a
    surrogate, a loss and the settings that smooth a gradient.

    `steps` names the parameter that counts its steps. Each takes so many `passes`, times the
    parameter that is named by `estimate`.
    """

    run: Callable[..., Any]
    parameters: Mapping[str, Range] = field(default_factory=dict)
    draws: Range = (1, 1)
    repeat: Range = (1, 1)
    gradients: bool = True
    aims: tuple[str, ...] | None = None
    needs: str | None = None
    images_only: bool = False
    is_ours: bool = False
    steps: str | None = None
    passes: int = 1
    estimate: str | None = None


def _given_loss(attack: Callable[..., Any]) -> Callable[..., Any]:
    return lambda run, **parameters: attack(run.model, run.objective, **parameters)


def _deepfool(run: BackboneRun) -> Tensor:
    loss = "crossentropy" if run.loss.probabilities else "logits"
    return library_attacks.deepfool(run.model, run.loss.targets, loss)


def _nes(run: BackboneRun, step: int, rel_stepsize: float, n_samples: int) -> Tensor:
    """No library's form of it takes another loss."""
    model = run.model
    threat = Threat(model.x, model.p, model.eps, 0.0, 1.0)

    def loss(points: Tensor) -> Tensor:
        return run.objective(model(points), model.batch.goal)

    spread = model.eps / threat.corner
    estimate = partial(nes_gradient, loss, threat, spread=spread, pairs=n_samples // 2)
    points = start = threat.random_point()
    with torch.no_grad():
        for points in descend(threat, start, estimate, fixed(rel_stepsize), step):
            model.hand_in(points)
    return points


_DRAWS, _REPEATS = (1, 40), (1, 10)
_PGD: dict[str, Range] = {"step": (20, 200), "rel_stepsize": (0.001, 1.0, "log")}
_APGD: dict[str, Range] = {"n_iter": (20, 500), "rho": (0.5, 0.9)}
BACKBONES = {
    "FGSM": Backbone(
        _given_loss(library_attacks.pgd), {}, (1, 200), (1, 10_000, "log"), needs="foolbox"
    ),
    "PGD": Backbone(
        _given_loss(library_attacks.pgd), _PGD, _DRAWS, _REPEATS, needs="foolbox", steps="step"
    ),
    "APGD": Backbone(
        _given_loss(library_attacks.apgd),
        _APGD,
        _DRAWS,
        _REPEATS,
        needs="pyautoattack",
        steps="n_iter",
    ),
    "DeepFool": Backbone(_deepfool, aims=("difference",), needs="foolbox"),
    "C&W": Backbone(
        lambda run, **parameters: library_attacks.carlini_wagner(run.model, **parameters),
        {
            "confidence": (0.0, 0.1),
            "max_iter": (20, 200),
            "binary_search_steps": (5, 25),
            "learning_rate": (0.0001, 0.01, "log"),
            "max_halving": (5, 15),
            "max_doubling": (5, 15),
        },
        aims=("untargeted", "targeted"),
        needs="art",
    ),
    "FAB": Backbone(
        lambda run, **given: library_attacks.fab(run.model, run.place, run.repetition > 0, **given),
        {"n_iter": (10, 200), "eta": (1.0, 1.2), "beta": (0.7, 1.0)},
        repeat=_REPEATS,
        aims=("untargeted", "targeted"),
        needs="pyautoattack",
        steps="n_iter",
        passes=2,
    ),
    "Square": Backbone(
        _given_loss(library_attacks.square),
        {"n_queries": (1000, 8000), "p_init": (0.5, 0.9)},
        repeat=(1, 3),
        gradients=False,
        needs="pyautoattack",
        images_only=True,
        steps="n_queries",
    ),
    "NES": Backbone(
        _nes,
        {"step": (20, 80), "rel_stepsize": (0.01, 0.1, "log"), "n_samples": (400, 4000)},
        gradients=False,
        steps="step",
        estimate="n_samples",
    ),
    "Descent": Backbone(
        lambda surrogate, loss, smoothing, **given: Descent(surrogate, loss, **smoothing, **given),
        {"steps": (20, 500), "first": (0.1, 2.0, "log")},
        _DRAWS,
        _REPEATS,
        is_ours=True,
        steps="steps",
    ),
    "RandomSearch": Backbone(
        lambda surrogate, loss, _, **given: RandomSearch(
            surrogate, loss, start=surrogate.problem.best.points, **given
        ),
        {"queries": (1000, 8000), "first": (0.02, 0.9, "log")},
        repeat=(1, 3),
        gradients=False,
        is_ours=True,
        steps="queries",
    ),
}


def backbones_for(problem: Problem) -> list[str]:
    """Those that are installed, and that take this task."""
    names = [
        name
        for name, each in BACKBONES.items()
        if (each.is_ours or problem.is_plain)
        and not (each.needs and importlib.util.find_spec(each.needs) is None)
        and not (each.images_only and problem.threat.clean.ndim != 4)
    ]
    if problem.is_plain and "APGD" not in names:
        raise ModuleNotFoundError("the search needs its extra: pip install '.[search]'")
    return names


def is_registered(name: str) -> bool:
    """Whether it is the user's."""
    return name not in _BUILT_IN


def register_backbone(
    name: str,
    attack: Callable[..., Any],
    parameters: Mapping[str, Range] | None = None,
    gradients: bool = True,
) -> None:
    """Add `attack(model, x, y, eps, norm, loss, **parameters)` to the search. It returns points.

    Its inputs are in [0, 1]. `loss(scores)` has one value per sample, to be raised.
    """
    if name in _BUILT_IN:
        raise ValueError(f"{name!r} is a built-in backbone: choose another name")
    for key, bounds in (parameters or {}).items():
        shaped = isinstance(bounds, tuple | list) and list(bounds[2:]) in ([], ["log"])
        if not shaped or len(bounds) < 2 or not bounds[0] <= bounds[1]:
            raise ValueError(f'the range of {key} must be (low, high) or (low, high, "log")')

    def backbone(run: BackboneRun, **given: Any) -> Any:
        model = run.model
        loss = model.loss(run.objective)
        return attack(model, model.x.clone(), model.y.clone(), model.eps, model.norm, loss, **given)

    draws = _DRAWS if gradients else (1, 1)
    BACKBONES[name] = Backbone(backbone, dict(parameters or {}), draws, _REPEATS, gradients)


_BUILT_IN = frozenset(BACKBONES)
