"""Step rules: from points and their gradient, both of shape (n, ...), to the next points."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ..core import Threat, flat, per_row, precise
from ..core.tensors import running_sum

StepRule = Callable[[Threat, Tensor, Tensor, Tensor | None, float], tuple[Tensor, Tensor]]
"""Also takes its memory (None at first) and the share of steps done, and returns a new memory."""

_MOMENTUM = 0.75  # APGD's (Croce and Hein, 2020)


def fixed(size: float) -> StepRule:
    return lambda threat, points, gradient, *_: (step(threat, points, gradient, size), points)


def annealed(first: float, noisy: bool, by_sign: bool = True) -> StepRule:
    """Steps shrink from `first` times eps to nothing, which needs no tuning.

    Under Linf, steps `by_sign` can stall on a ridge, where two terms of a loss take turns.
    """

    def rule(
        threat: Threat, points: Tensor, gradient: Tensor, memory: Tensor | None, done: float
    ) -> tuple[Tensor, Tensor]:
        size = first * (1 + math.cos(math.pi * done)) / 2
        if threat.p == 0:
            return _by_mean_gradient(threat, points, gradient, memory, min(1.0, size / 2))
        if threat.p == math.inf and not by_sign:
            pull = precise(gradient).nan_to_num(0, 0, 0) * threat.radius
            pull = pull / per_row(flat(pull).abs().mean(1).clamp(min=1e-38), pull)
            return threat.project(points - size * threat.radius * pull), points
        if noisy:  # momentum on the gradient averages the noise over the steps too
            gradient = precise(gradient).nan_to_num(0, 0, 0)
            velocity = gradient / per_row(flat(gradient).abs().mean(1).clamp(min=1e-38), gradient)
            velocity = velocity if memory is None else _MOMENTUM * memory + velocity
            return step(threat, points, velocity, size * (1 - _MOMENTUM)), velocity
        moved, before = step(threat, points, gradient, size), points if memory is None else memory
        if threat.p != 1:
            inertia = (1 - _MOMENTUM) * (points - before)
            moved = threat.project(points + _MOMENTUM * (moved - points) + inertia)
        return moved, points

    return rule


def _by_mean_gradient(
    threat: Threat, points: Tensor, gradient: Tensor, mean: Tensor | None, weight: float
) -> tuple[Tensor, Tensor]:
    """Under L0, the best corner by one gradient alone would swap its features at every step."""
    gradient = precise(gradient).nan_to_num(0, 0, 0)
    gradient = gradient if threat.mask is None else gradient * threat.mask
    gradient = gradient / per_row(flat(gradient).abs().amax(1).clamp(min=1e-38), gradient)
    mean = (precise(threat.clean - points) / threat.radius).nan_to_num(0) if mean is None else mean
    mean = mean.lerp(gradient, weight)
    return step(threat, points, mean, 1), mean


def to_surface(threat: Threat) -> float:
    """The size of one step from the input to the ball's surface."""
    return 2 if threat.p == 1 else 1


def step(threat: Threat, points: Tensor, gradient: Tensor, size: float) -> Tensor:
    """Down the gradient by `size` times eps, whatever the gradient's length."""
    gradient = precise(gradient).nan_to_num(0, 0, 0)
    if threat.mask is not None:
        gradient = gradient * threat.mask
    if threat.p == math.inf:
        return threat.project(points - size * threat.radius * gradient.sign())
    if threat.p == 0:  # which has no short steps
        move = gradient.sign() * _room(threat, gradient)
        return threat.confine(threat.clean - move * threat.fewest(gradient * move))
    if threat.p == 1:  # Frank-Wolfe: towards the best corner, which keeps the step sparse
        return threat.project(precise(points).lerp(_corner(threat, gradient), min(1.0, size / 2)))
    blocked = ((points <= threat.low) & (gradient > 0)) | ((points >= threat.high) & (gradient < 0))
    gradient = gradient.masked_fill(blocked, 0)
    gradient = gradient if threat.stretch is None else gradient * threat.stretch
    gradient = gradient / per_row(flat(gradient).abs().amax(1).clamp(min=1e-38), gradient)
    length = per_row(threat.length(gradient).clamp(min=1e-30), gradient)
    return threat.project(points - size * threat.radius * gradient / length)


def _room(threat: Threat, gradient: Tensor) -> Tensor:
    """How far each feature can go down the gradient."""
    clean = precise(threat.clean)
    room = torch.where(gradient > 0, clean - threat.low, threat.high - clean)
    room = room.clamp(min=0).minimum(threat.radius)
    return room if threat.integer is None else room.floor().where(threat.integer, room)


def _corner(threat: Threat, gradient: Tensor) -> Tensor:
    """The lowest point of a linear function on the L1 ball and the box."""
    stretch = 1 if threat.stretch is None else threat.stretch
    order = flat(gradient * stretch).abs().argsort(1, descending=True)
    room = flat(_room(threat, gradient) / stretch).gather(1, order)
    budget = flat(threat.radius).amax(1, keepdim=True)
    spent = (budget - (running_sum(room) - room)).clamp(min=0).minimum(room)
    moves = spent.scatter(1, order, spent).view_as(gradient) * stretch
    return precise(threat.clean) - gradient.sign() * moves
