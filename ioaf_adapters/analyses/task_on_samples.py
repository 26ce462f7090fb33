"""Applies a `Task` to some samples, which gives the `Threat` and the `Goal` that attacks work with.

A `Task` has checked its own values. This module checks that they fit the samples: that arrays
broadcast against the inputs, for example, and that the inputs lie within the bounds.

Under a manipulation h(x, delta), the points that we attack are the perturbations delta. They start
at zero, and the threat's `Feed` turns them into the model's inputs.
"""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..adapters import reading
from ..core import Bound, Feed, Goal, Threat, as_tensor, flat, per_row, precise
from ..core.threat import highest
from ..evaluation.task import Task

_BOX_SLACK = 1e-5  # The inputs may leave the bounds by this share of their range.
_FARTHEST = 4  # A manipulation's perturbation may reach so many times eps, as the checks need.


def threat_on(task: Task, inputs: Tensor, dtype: torch.dtype) -> Threat:
    """Return the task's threat model around these inputs. Integers are attacked as `dtype`."""
    has_integer_type = not inputs.is_floating_point()
    clean = inputs.to(dtype) if has_integer_type else inputs
    threat = _within_bounds(clean, task.p, task.bounds)
    feed = _feed(task, inputs, threat)
    if task.p == 0 and not threat.boxed:
        raise ValueError("L0 needs finite bounds, which say how far a changed feature may go")

    integer = task.integer
    if task.manipulation is not None:
        delta_shape = task.delta_shape or inputs.shape[1:]
        clean = clean.new_zeros(len(clean), *delta_shape)
    elif has_integer_type:
        integer = True
    threat = replace(
        threat,
        clean=clean,
        eps=_eps(task.eps, clean, task.p),
        mask=_mask(task.mask, clean),
        integer=_integer_features(integer, clean),
        feed=feed,
    )
    if task.manipulation is not None:
        reach = _reach_of_perturbation(threat)
        threat = replace(threat, low=-reach, high=reach)
    return threat


def goal_on(task: Task, labels: Tensor | None, inputs: Tensor) -> Goal:
    """Return the task's goal for these samples. Only a targeted task may have no labels."""
    if task.targets is None:
        assert labels is not None
        goal = Goal(labels.to(inputs.device))
    else:
        goal = Goal(_targets(task.targets, labels, inputs), targeted=True)
    return goal.with_reject(task.reject)


def _targets(stated: Any, labels: Tensor | None, inputs: Tensor) -> Tensor:
    targets = as_tensor(stated).to(inputs.device)
    if targets.ndim == 0:
        targets = targets.expand(len(inputs))
    labels_are_tags = labels is not None and labels.ndim == 2
    targets = reading.labels(targets, tags=labels_are_tags).clone()
    shape = (len(inputs), *targets.shape[1:])
    if labels is not None:
        shape = tuple(labels.shape)
    if targets.shape != shape:
        raise ValueError(f"targets has shape {tuple(targets.shape)}, and needs {shape}")
    if labels is not None and torch.equal(targets, labels.to(targets)):
        raise ValueError(
            "targets are the true labels: give the classes that the attack is to reach"
        )
    return targets


def _within_bounds(clean: Tensor, p: float, bounds: Any) -> Threat:
    """Return a threat with these bounds and an eps of zero."""
    low, high = bounds or (None, None)
    low, high = reading.box(_edge(low, clean), _edge(high, clean), clean)
    threat = Threat(clean, p, 0.0, low, high)
    excess = (threat.confine(clean) - clean).abs().max()
    if excess > _BOX_SLACK * abs(threat.span):
        raise ValueError(
            f"x ranges from {clean.min():.3g} to {clean.max():.3g}, outside bounds={bounds!r:.60}. "
            "Pass its real range, or None, or normalise inside the model."
        )
    return threat


def _edge(edge: Any, clean: Tensor) -> Any:
    if getattr(edge, "ndim", 0) or isinstance(edge, list):
        return _broadcast("bounds", edge, clean)
    return edge


def _feed(task: Task, inputs: Tensor, bounded: Threat) -> Feed | None:
    """Return how a point becomes the model's arguments, or None if it is passed as it is."""
    args = _further_inputs(task.args or (), inputs)
    unmoved = frozenset(index for index, arg in enumerate(args) if arg.device != inputs.device)
    if task.manipulation is not None:
        return Feed(args, task.manipulation, inputs, bounded.low, bounded.high, unmoved=unmoved)
    if not inputs.is_floating_point():
        return Feed(args, dtype=inputs.dtype, unmoved=unmoved)
    if args:
        return Feed(args, unmoved=unmoved)
    return None


def _further_inputs(args: Any, inputs: Tensor) -> tuple[Tensor, ...]:
    for index, arg in enumerate(args):
        shape = tuple(getattr(arg, "shape", ()))
        if shape[:1] != (len(inputs),):
            described = f"has shape {shape}" if hasattr(arg, "shape") else f"is {arg!r:.40}"
            raise ValueError(
                f"args[{index}] {described}, and needs a row for each of {len(inputs)} samples. "
                "Bind what all samples share with functools.partial"
            )
    return tuple(as_tensor(arg).clone() for arg in args)


def _reach_of_perturbation(threat: Threat) -> float:
    """Return how far from zero a feature of a manipulation's perturbation may ever go."""
    if threat.p == 0:
        return highest(threat.high - threat.low)
    if threat.largest_eps == 0:
        return 1
    return _FARTHEST * threat.largest_eps


def _eps(eps: Any, clean: Tensor, p: float) -> Bound:
    """Return one radius if all are the same, or else a tensor in the shape of `clean`."""
    is_one_number = not isinstance(eps, list | tuple) and math.prod(getattr(eps, "shape", ())) == 1
    radii = as_tensor(eps).double().reshape(()) if is_one_number else _radii(eps, clean)
    if p == 0 and (radii != radii.round()).any():
        raise ValueError("under L0, eps is a whole number: that of the features that may change")
    if radii.min() == radii.max():
        return float(radii.max())
    if p == 0 and (flat(radii) != flat(radii)[:, :1]).any():
        raise ValueError("under L0, eps counts features, and cannot vary by feature. Use a mask")
    return radii


def _radii(eps: Any, clean: Tensor) -> Tensor:
    """Return an array of radii in the shape of `clean`. One of shape (n,) goes by sample."""
    count = len(clean)
    if isinstance(eps, list | tuple):
        is_by_sample = len(eps) == count and not hasattr(eps[0], "__len__")
    else:
        is_by_sample = tuple(eps.shape) == (count,)
    if is_by_sample:
        if clean.shape[1:] == (count,):
            raise ValueError(
                f"eps could be for the {count} samples or for as many features: give it the "
                f"shape ({count}, 1) or (1, {count})"
            )
        eps = per_row(as_tensor(eps), clean)
    return _broadcast("eps", eps, clean).to(precise(clean[:0]).dtype)


def _mask(mask: Any, clean: Tensor) -> Tensor | None:
    if mask is None:
        return None
    may_change = _flags("mask", mask, clean)
    if not may_change.any():
        raise ValueError("mask allows no change: it is to be True where a feature may be changed")
    return may_change


def _integer_features(integer: Any, clean: Tensor) -> Tensor | None:
    if integer is None:
        return None
    is_integer = _flags("integer", integer, clean)
    if not is_integer.any():
        return None
    if (is_integer & (clean != clean.round())).any():
        raise ValueError("some features that integer names are no whole numbers in x")
    return is_integer


def _flags(name: str, value: Any, clean: Tensor) -> Tensor:
    flags = _broadcast(name, value, clean)
    if ((flags != 0) & (flags != 1)).any():
        raise ValueError(f"{name} must hold True or False for each feature, not other values")
    return flags.bool()


def _broadcast(name: str, value: Any, clean: Tensor) -> Tensor:
    """Return a copy of the argument of this name, in the shape and on the device of `clean`."""
    try:
        values = as_tensor(value).to(clean.device, copy=True)
    except (TypeError, ValueError):
        raise TypeError(f"{name} must be a tensor or an array, not {value!r:.60}") from None
    try:
        return values.expand_as(clean)
    except RuntimeError:
        raise ValueError(
            f"{name} has shape {tuple(values.shape)}, "
            f"which does not broadcast to {tuple(clean.shape)}"
        ) from None
