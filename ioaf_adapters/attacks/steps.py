"""The steps of our gradient attacks, for each norm.

`step` makes one move down a gradient and stays inside the threat model. A `StepRule` decides the
size and momentum of each move of a whole descent. Points and gradients have shape (n, ...), and
sizes are shares of eps.

Under Linf a step follows the gradient's sign, and under L2 its direction. Under L1 it goes part of
the way to the best corner of the ball, which keeps it sparse, as in the Frank-Wolfe method. Under
L0 there are no short steps, so it goes all the way.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ..core import Threat, flat, per_row, precise
from ..core.tensors import running_sum

StepRule = Callable[[Threat, Tensor, Tensor, Tensor | None, float], tuple[Tensor, Tensor]]
"""`rule(threat, points, gradient, memory, done)` returns the next points and the next memory.

The memory has a row for each point, and is None at first. `done` is the share of steps taken.
"""

_MOMENTUM = 0.75  # This is APGD's (Croce and Hein, 2020).
_THRESHOLD_HALVINGS = 14


def fixed(size: float) -> StepRule:
    """Return the rule of plain PGD, whose steps all have this size."""

    def rule(threat: Threat, points: Tensor, gradient: Tensor, *_: object) -> tuple[Tensor, Tensor]:
        return step(threat, points, gradient, size), points

    return rule


def annealed(first: float, noisy: bool, by_sign: bool = True) -> StepRule:
    """Return a rule whose steps shrink from the size `first` to nothing, which needs no tuning.

    `noisy` says that the gradients are random. Under Linf, steps `by_sign` can stall on a ridge,
    where two terms of a loss take turns. Without it, they follow the gradient's own values.
    """

    def rule(
        threat: Threat, points: Tensor, gradient: Tensor, memory: Tensor | None, done: float
    ) -> tuple[Tensor, Tensor]:
        size = cosine_size(first, done)
        if threat.p == 0:
            return _by_mean_gradient(threat, points, gradient, memory, min(1.0, size / 2))
        if threat.p == math.inf and not by_sign:
            direction = _with_unit_mean(_finite(gradient) * threat.radius)
            return threat.project(points - size * threat.radius * direction), points
        if noisy:
            return _with_gradient_momentum(threat, points, gradient, memory, size)
        return _with_step_momentum(threat, points, gradient, memory, size)

    return rule


def _with_gradient_momentum(
    threat: Threat, points: Tensor, gradient: Tensor, velocity: Tensor | None, size: float
) -> tuple[Tensor, Tensor]:
    """Step along a running sum of the gradients, which averages their noise over the steps."""
    direction = _with_unit_mean(_finite(gradient))
    velocity = direction if velocity is None else _MOMENTUM * velocity + direction
    return step(threat, points, velocity, size * (1 - _MOMENTUM)), velocity


def _with_step_momentum(
    threat: Threat, points: Tensor, gradient: Tensor, previous: Tensor | None, size: float
) -> tuple[Tensor, Tensor]:
    """Mix the step with the last one, as APGD does except under L1. The memory is the points."""
    moved = step(threat, points, gradient, size)
    if threat.p == 1:
        return moved, points
    if previous is None:
        previous = points
    inertia = (1 - _MOMENTUM) * (points - previous)
    return threat.project(points + _MOMENTUM * (moved - points) + inertia), points


def _by_mean_gradient(
    threat: Threat, points: Tensor, gradient: Tensor, mean: Tensor | None, weight: float
) -> tuple[Tensor, Tensor]:
    """Take an L0 step by a running mean of the gradients, in which the new one has this weight.

    The best corner by one gradient alone would swap its features at every step.
    """
    gradient = _with_unit_maximum(_masked(threat, gradient))
    if mean is None:  # We begin with a gradient that would lead to the present points.
        mean = (precise(threat.clean - points) / threat.radius).nan_to_num(0)
    mean = mean.lerp(gradient, weight)
    return step(threat, points, mean, 1), mean


def soft_thresholded(first: float) -> StepRule:
    """Return a rule for L1 that takes gradient steps, and projects them exactly onto the ball.

    Unlike steps towards a corner, these can take a feature back to its clean value. So they come
    closer to a local minimum, but they leave a poor one less often.
    """

    def rule(
        threat: Threat, points: Tensor, gradient: Tensor, _: Tensor | None, done: float
    ) -> tuple[Tensor, Tensor]:
        gradient = _masked(threat, gradient)
        is_free = ~_is_blocked(threat, points, gradient)
        steepest = per_row(flat(gradient * is_free).abs().amax(1).clamp(min=1e-30), gradient)
        length = cosine_size(first, done) * threat.radius.clamp(max=threat.span)
        moves = precise(points - threat.clean) - length * gradient / steepest
        return threat.project(threat.clean + _onto_l1_ball(threat, moves)), points

    return rule


def _onto_l1_ball(threat: Threat, moves: Tensor) -> Tensor:
    """Shorten all moves by one amount for each row, so that they fit into the ball and the box."""
    sizes = flat(moves.abs())
    room = flat(_room(threat, -moves))
    budget = flat(threat.radius)[:, :1]
    high = sizes.where(room > 0, 0).amax(1, keepdim=True)
    low = torch.zeros_like(high)
    for _ in range(_THRESHOLD_HALVINGS):
        middle = (low + high) / 2
        is_over = (sizes - middle).clamp_(min=0).minimum(room).sum(1, keepdim=True) > budget
        low = middle.where(is_over, low)
        high = high.where(is_over, middle)
    return (sizes - low).clamp_(min=0).minimum(room).view_as(moves) * moves.sign()


def cosine_size(first: float, done: float) -> float:
    """Return a size that falls from `first` to nothing, after this share of a run."""
    return first * (1 + math.cos(math.pi * done)) / 2


def to_surface(threat: Threat) -> float:
    """Return the size of a step that leads from the clean input to the ball's surface."""
    return 2 if threat.p == 1 else 1


def step(threat: Threat, points: Tensor, gradient: Tensor, size: float) -> Tensor:
    """Move the points down the gradient by `size` times eps, whatever the gradient's length."""
    gradient = _masked(threat, gradient)
    if threat.p == math.inf:
        return threat.project(points - size * threat.radius * gradient.sign())
    if threat.p == 0:
        move = gradient.sign() * _room(threat, gradient)
        return threat.confine(threat.clean - move * threat.most_valuable_features(gradient * move))
    if threat.p == 1:
        share = min(1.0, size / 2)  # The ball is two radii wide.
        return threat.project(precise(points).lerp(_best_corner(threat, gradient), share))
    # A feature that would leave the box gets no part of the step's length.
    gradient = gradient.masked_fill(_is_blocked(threat, points, gradient), 0)
    if threat.stretch is not None:
        gradient = gradient * threat.stretch
    gradient = _with_unit_maximum(gradient)  # Otherwise its squares could underflow.
    length = per_row(threat.length(gradient).clamp(min=1e-30), gradient)
    return threat.project(points - size * threat.radius * gradient / length)


def dual_norm(gradient: Tensor, threat: Threat) -> Tensor:
    """Return the most that a linear function with this gradient changes over a step of length 1."""
    order = {math.inf: 1, 1: math.inf}.get(threat.p, 2)
    return torch.linalg.vector_norm(flat(precise(gradient)), order, dim=1)


def gain_of_step(gradient: Tensor, threat: Threat) -> Tensor:
    """Return the most that a linear function with this gradient changes over a step of eps."""
    return dual_norm(_masked(threat, gradient) * threat.radius, threat)


def _is_blocked(threat: Threat, points: Tensor, gradient: Tensor) -> Tensor:
    """Flag the features that a step down the gradient would take out of the box."""
    return ((points <= threat.low) & (gradient > 0)) | ((points >= threat.high) & (gradient < 0))


def _finite(gradient: Tensor) -> Tensor:
    return precise(gradient).nan_to_num(0, 0, 0)


def _masked(threat: Threat, gradient: Tensor) -> Tensor:
    """Return the gradient with zeros where it is not finite, and where a feature may not change."""
    gradient = _finite(gradient)
    if threat.mask is None:
        return gradient
    return gradient * threat.mask


def _with_unit_mean(rows: Tensor) -> Tensor:
    return rows / per_row(flat(rows).abs().mean(1).clamp(min=1e-38), rows)


def _with_unit_maximum(rows: Tensor) -> Tensor:
    return rows / per_row(flat(rows).abs().amax(1).clamp(min=1e-38), rows)


def _room(threat: Threat, gradient: Tensor) -> Tensor:
    """Return how far each feature can go down the gradient from its clean value."""
    clean = precise(threat.clean)
    room = torch.where(gradient > 0, clean - threat.low, threat.high - clean)
    room = room.clamp(min=0).minimum(threat.radius)
    if threat.integer is None:
        return room
    return room.floor().where(threat.integer, room)


def _best_corner(threat: Threat, gradient: Tensor) -> Tensor:
    """Return the lowest point of the linearised loss within the L1 ball and the box.

    The steepest features move first, each as far as it can, until eps is spent.
    """
    stretch = 1 if threat.stretch is None else threat.stretch
    order = flat(gradient * stretch).abs().argsort(1, descending=True)
    room = flat(_room(threat, gradient) / stretch).gather(1, order)
    budget = flat(threat.radius).amax(1, keepdim=True)
    spent_before = running_sum(room) - room
    spent = (budget - spent_before).clamp(min=0).minimum(room)
    moves = spent.scatter(1, order, spent).view_as(gradient) * stretch
    return precise(threat.clean) - gradient.sign() * moves
