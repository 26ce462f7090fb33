"""The backbone attacks, with the parameter ranges of the paper's Tables 4 and 5."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..engine import borrowed, geometry
from ..engine.borrowed import Bench
from ..engine.objectives import Objective
from ..tracing.threat import per_row
from .losses import LossChoice

Range = tuple[float, float] | tuple[float, float, str]
"""Whole numbers if both ends are. A third item, "log", gives a log-uniform prior."""


@dataclass(frozen=True)
class Turn:
    """One run of a backbone. `rivals` are its target classes, the `place`-th likeliest."""

    bench: Bench
    objective: Objective
    loss: LossChoice
    rivals: Tensor | None
    place: int | None
    repetition: int


@dataclass(frozen=True)
class Backbone:
    """`draws` and `repeat` are the ranges of EOT and of repetition. `aims` is for one that keeps
    its library's loss."""

    run: Callable[..., Any]
    parameters: Mapping[str, Range] = field(default_factory=dict)
    draws: Range = (1, 1)
    repeat: Range = (1, 1)
    gradients: bool = True
    aims: tuple[str, ...] | None = None
    needs: str | None = None
    images_only: bool = False


def _given_loss(attack: Callable[..., Any]) -> Callable[..., Any]:
    return lambda turn, **parameters: attack(turn.bench, turn.objective, **parameters)


def _deepfool(turn: Turn) -> Tensor:
    loss = "crossentropy" if turn.loss.probabilities else "logits"
    return borrowed.deepfool(turn.bench, None, turn.loss.targets, loss)


def _nes(turn: Turn, step: int, rel_stepsize: float, n_samples: int) -> Tensor:
    """Ilyas et al. (2018). No library's form of it takes another loss."""
    bench = turn.bench
    threat = type(bench.task.threat)(bench.x, bench.p, bench.eps, 0.0, 1.0)
    points, spread = geometry.random_point(threat), bench.eps / threat.corner
    with torch.no_grad():
        for _ in range(step):
            gradient = torch.zeros_like(points)
            for _ in range(n_samples // 2):
                noise = torch.randn_like(points)
                ends = [(points + sign * spread * noise).clamp(0, 1) for sign in (1, -1)]
                up, down = (turn.objective(bench(each), bench.task) for each in ends)
                gradient += per_row(up - down, points) * noise
            points = geometry.step(threat, points, gradient, rel_stepsize)
            bench.hand_in(points)
    return points


BACKBONES = {
    "FGSM": Backbone(_given_loss(borrowed.fgsm), {}, (1, 200), (1, 10_000, "log"), needs="foolbox"),
    "PGD": Backbone(
        _given_loss(borrowed.pgd),
        {"step": (20, 200), "rel_stepsize": (0.001, 1.0, "log")},
        (1, 40),
        (1, 10),
        needs="foolbox",
    ),
    "APGD": Backbone(
        _given_loss(borrowed.apgd),
        {"n_iter": (20, 500), "rho": (0.5, 0.9)},
        (1, 40),
        (1, 10),
        needs="pyautoattack",
    ),
    "DeepFool": Backbone(_deepfool, aims=("difference",), needs="foolbox"),
    "C&W": Backbone(
        lambda turn, **parameters: borrowed.carlini_wagner(turn.bench, turn.rivals, **parameters),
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
        lambda turn, **given: borrowed.fab(turn.bench, turn.place, turn.repetition > 0, **given),
        {"n_iter": (10, 200), "eta": (1.0, 1.2), "beta": (0.7, 1.0)},
        repeat=(1, 10),
        aims=("untargeted", "targeted"),
        needs="pyautoattack",
    ),
    "Square": Backbone(
        _given_loss(borrowed.square),
        {"n_queries": (1000, 8000), "p_init": (0.5, 0.9)},
        repeat=(1, 3),
        gradients=False,
        needs="pyautoattack",
        images_only=True,
    ),
    "NES": Backbone(
        _nes,
        {"step": (20, 80), "rel_stepsize": (0.01, 0.1, "log"), "n_samples": (400, 4000)},
        gradients=False,
    ),
}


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

    def run(turn: Turn, **given: Any) -> Any:
        bench = turn.bench
        loss = bench.loss(turn.objective)
        return attack(bench, bench.x.clone(), bench.y.clone(), bench.eps, bench.norm, loss, **given)

    BACKBONES[name] = Backbone(
        run, dict(parameters or {}), (1, 40 if gradients else 1), (1, 10), gradients
    )


_BUILT_IN = frozenset(BACKBONES)
