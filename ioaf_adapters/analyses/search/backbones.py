"""The attacks that the search builds on, with the ranges in Tables 4 and 5 of Yao et al. (2021).

A backbone is an algorithm whose loss, surrogate and parameters the search chooses. Most come from
attack libraries, two are our own, and users can register more.
"""

import importlib.util
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor

from ...attacks import Descent, Problem, RandomSearch, Surrogate, descend, fixed, nes_gradient
from ...core import LossFunction, Model, Threat
from .. import library_attacks
from ..library_attacks import LibraryModel
from .losses import LossChoice

Range = tuple[float, float] | tuple[float, float, str]
"""Two whole numbers give whole numbers. A third item, "log", gives a log-uniform prior."""


@dataclass(frozen=True)
class BackboneRun:
    """What one run of a library's or a user's backbone gets.

    `objective` is the function that `loss` describes. If the run aims at a class, that is the
    `rival_number`-th likeliest wrong one, counted from 1. `repetition` counts from 0.
    """

    model: LibraryModel
    objective: LossFunction
    loss: LossChoice
    rival_number: int | None
    repetition: int


@dataclass(frozen=True)
class Backbone:
    """An attack that the search can choose, and what it may choose for it.

    Attributes:
        run: Takes a `BackboneRun` and the parameters, and returns points. If the backbone
            `is_ours`, it instead makes an `Attack` from a surrogate, a loss, the settings that
            smooth a gradient, and the parameters.
        parameters: The range of each parameter.
        draws: The range of the number of gradients that a step averages (EOT).
        repeat: The range of the number of repetitions.
        gradients: Whether it needs gradients.
        aims: If it keeps its library's loss, the aims that this loss can have.
        needs: The module of its library.
        images_only: Whether its inputs must have four axes.
        is_ours: Whether it is one of our own, which take any task.
        steps: The name of the parameter that counts its steps.
        passes: The queries of one step, for each gradient.
        estimate: The name of the parameter that counts the queries for one estimated gradient.
        keeps_rows: Whether it is a library's that queries all its rows at each step, in their
            order, so that several of its runs can share a batch.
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
    keeps_rows: bool = False


def _with_our_loss(attack: Callable[..., Any]) -> Callable[..., Any]:
    return lambda run, **parameters: attack(run.model, run.objective, **parameters)


def _deepfool(run: BackboneRun) -> Tensor:
    loss = "crossentropy" if run.loss.probabilities else "logits"
    return library_attacks.deepfool(run.model, run.loss.targets, loss)


def _carlini_wagner(run: BackboneRun, **parameters: Any) -> Tensor:
    return library_attacks.carlini_wagner(run.model, **parameters)


def _fab(run: BackboneRun, **parameters: Any) -> Tensor:
    is_restart = run.repetition > 0
    return library_attacks.fab(run.model, run.rival_number, is_restart, **parameters)


def _nes(run: BackboneRun, step: int, rel_stepsize: float, n_samples: int) -> Tensor:
    """Run NES for `step` steps. We have our own, since no library's takes another loss."""
    model = run.model
    threat = Threat(model.x, model.p, model.eps, 0.0, 1.0)

    def loss(points: Tensor) -> Tensor:
        return run.objective(model(points), model.batch.goal)

    spread = model.eps / threat.corner
    estimate = partial(nes_gradient, loss, threat, spread=spread, pairs=n_samples // 2)
    last = threat.random_point()
    with Model.without_gradients():
        for points in descend(threat, last, estimate, fixed(rel_stepsize), step):
            model.hand_in(points)
            last = points
    return last


def _descent(
    surrogate: Surrogate, loss: LossFunction, smoothing: dict[str, Any], **parameters: Any
) -> Descent:
    return Descent(surrogate, loss, **smoothing, **parameters)


def _random_search(
    surrogate: Surrogate, loss: LossFunction, _smoothing: dict[str, Any], **parameters: Any
) -> RandomSearch:
    return RandomSearch(surrogate, loss, start=surrogate.problem.best.points, **parameters)


_DRAWS = (1, 40)
_REPEATS = (1, 10)

# The name of a stored search depends on the order of these.
BACKBONES = {
    "FGSM": Backbone(
        _with_our_loss(library_attacks.pgd),
        draws=(1, 200),
        repeat=(1, 10_000, "log"),
        needs="foolbox",
        keeps_rows=True,
    ),
    "PGD": Backbone(
        _with_our_loss(library_attacks.pgd),
        {"step": (20, 200), "rel_stepsize": (0.001, 1.0, "log")},
        draws=_DRAWS,
        repeat=_REPEATS,
        needs="foolbox",
        steps="step",
        keeps_rows=True,
    ),
    "APGD": Backbone(
        _with_our_loss(library_attacks.apgd),
        {"n_iter": (20, 500), "rho": (0.5, 0.9)},
        draws=_DRAWS,
        repeat=_REPEATS,
        needs="pyautoattack",
        steps="n_iter",
        keeps_rows=True,
    ),
    "DeepFool": Backbone(_deepfool, aims=("difference",), needs="foolbox"),
    "C&W": Backbone(
        _carlini_wagner,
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
        _fab,
        {"n_iter": (10, 200), "eta": (1.0, 1.2), "beta": (0.7, 1.0)},
        repeat=_REPEATS,
        aims=("untargeted", "targeted"),
        needs="pyautoattack",
        steps="n_iter",
        passes=2,
    ),
    "Square": Backbone(
        _with_our_loss(library_attacks.square),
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
        _descent,
        {"steps": (20, 500), "first": (0.1, 2.0, "log")},
        draws=_DRAWS,
        repeat=_REPEATS,
        is_ours=True,
        steps="steps",
    ),
    "RandomSearch": Backbone(
        _random_search,
        {"queries": (1000, 8000), "first": (0.02, 0.9, "log")},
        repeat=(1, 3),
        gradients=False,
        is_ours=True,
        steps="queries",
    ),
}
_BUILT_IN = frozenset(BACKBONES)


def backbones_for(problem: Problem) -> list[str]:
    """Return the names of the backbones that are installed, and that take this task."""
    names = [name for name, backbone in BACKBONES.items() if _can_run(backbone, problem)]
    if problem.is_plain and "APGD" not in names:
        raise ModuleNotFoundError("the search needs its extra: pip install '.[search]'")
    return names


def _can_run(backbone: Backbone, problem: Problem) -> bool:
    if not backbone.is_ours and not problem.is_plain:
        return False
    if backbone.needs and importlib.util.find_spec(backbone.needs) is None:
        return False
    return not backbone.images_only or problem.threat.clean.ndim == 4


def is_registered(name: str) -> bool:
    """Return whether the backbone of this name is the user's."""
    return name not in _BUILT_IN


def register_backbone(
    name: str,
    attack: Callable[..., Any],
    parameters: Mapping[str, Range] | None = None,
    gradients: bool = True,
) -> None:
    """Add an attack of your own to those that `ioaf.search` chooses from.

    Args:
        name: What the attack is called in results and in saved attacks. Register it under the same
            name again before you load one that uses it.
        attack: A function `attack(model, x, y, eps, norm, loss, **parameters)` that returns a point
            for each input. The inputs are in [0, 1]. `loss(scores)` has one value for each sample,
            which the attack should raise.
        parameters: The range of each parameter that the search may tune, as `(low, high)`, or
            `(low, high, "log")` for a log-uniform prior. Two whole numbers give whole numbers.
        gradients: Whether the attack needs the model's gradients.
    """
    if name in _BUILT_IN:
        raise ValueError(f"{name!r} is a built-in backbone: choose another name")
    ranges = dict(parameters or {})
    for key, bounds in ranges.items():
        if not _is_range(bounds):
            raise ValueError(f'the range of {key} must be (low, high) or (low, high, "log")')

    def run_attack(run: BackboneRun, **drawn: Any) -> Any:
        model = run.model
        loss = model.loss(run.objective)
        return attack(model, model.x.clone(), model.y.clone(), model.eps, model.norm, loss, **drawn)

    draws = _DRAWS if gradients else (1, 1)
    BACKBONES[name] = Backbone(run_attack, ranges, draws, _REPEATS, gradients=gradients)


def _is_range(bounds: Any) -> bool:
    if not isinstance(bounds, tuple | list) or len(bounds) < 2:
        return False
    return list(bounds[2:]) in ([], ["log"]) and bounds[0] <= bounds[1]
