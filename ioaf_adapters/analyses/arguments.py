"""Checks what users pass to `repair`, `search` and the checks, and makes a `Problem` of it."""

import math
from typing import Any

import torch
from torch import Tensor

from ..adapters import reading
from ..attacks import Problem
from ..core import Goal, Model, Threat, as_tensor, finite_rows, state_of
from ..evaluation.options import parse_norm, parse_reject

_BOX_SLACK = 1e-5  # of the input range


def problem_of(
    model: Any,
    x: Any,
    y: Any,
    eps: Any,
    norm: Any,
    bounds: Any,
    reject: Any,
    seed: Any,
    batch_size: Any,
) -> Problem:
    if not callable(model):
        raise TypeError(f"model must map inputs to class scores, not be a {type(model).__name__}")
    for name, value, least in (("seed", seed, 0), ("batch_size", batch_size, 1)):
        if isinstance(value, bool) or not hasattr(value, "__index__") or value < least:
            raise ValueError(f"{name} must be a whole number, {least} or more, not {value!r}")
    with torch.inference_mode(False):
        clean, labels = _samples(x, y)
        weight = next((it for it in state_of(model).parameters() if it.is_floating_point()), None)
        if weight is not None and not isinstance(x, Tensor):
            clean = clean.to(weight.dtype)
        threat = _threat(clean, eps, parse_norm(norm), bounds)
        goal = Goal(labels.to(clean.device), reject=parse_reject(reject))
        device = clean.device if weight is None else weight.device
        return Problem(Model(model, model, device, int(batch_size)), threat, goal, int(seed))


def _samples(x: Any, y: Any) -> tuple[Tensor, Tensor]:
    if y is None:
        if hasattr(x, "shape") or not hasattr(x, "__iter__"):
            raise TypeError("give the labels as y, or a DataLoader of (inputs, labels) as x")
        if not (batches := list(map(_copied, x))):
            raise ValueError("there are no samples")
        clean, y = map(torch.cat, zip(*batches, strict=True))
    else:
        clean = as_tensor(x).clone()
    labels = reading.labels(y).clone()
    if not clean.is_floating_point() or clean.ndim < 2:
        shape = tuple(clean.shape)
        raise TypeError(f"x must be a floating-point batch, not {clean.dtype} of shape {shape}")
    if len(clean) != len(labels) or not len(clean):
        raise ValueError(f"there are {len(clean)} inputs and {len(labels)} labels")
    if not finite_rows(clean).all():
        raise ValueError("x holds NaN or infinity")
    return clean, labels


def _copied(batch: Any) -> tuple[Tensor, Tensor]:
    """A loader may reuse its buffers, and each batch from its workers holds a file open."""
    if not isinstance(batch, tuple | list) or len(batch) < 2:
        raise TypeError("the DataLoader must give (inputs, labels) pairs")
    return as_tensor(batch[0]).clone(), as_tensor(batch[1]).clone()


def _threat(clean: Tensor, eps: Any, p: float, bounds: Any) -> Threat:
    if math.prod(shape := getattr(eps, "shape", ())) != 1:
        raise ValueError(f"eps must be one number for all features, not of shape {tuple(shape)}")
    if isinstance(eps, bool | str) or not hasattr(eps, "__float__") or not 0 <= eps < math.inf:
        raise ValueError(f"eps must be a number, 0 or more, not {eps!r}")
    if bounds is not None and (not isinstance(bounds, tuple | list) or len(bounds) != 2):
        raise ValueError(f"bounds must be (low, high) or None, not {bounds!r}")
    low, high = bounds or (None, None)
    threat = Threat(clean, p, float(eps), *reading.box(low, high, clean))
    if (threat.confine(clean) - clean).abs().max() > _BOX_SLACK * abs(threat.span):
        raise ValueError(
            f"x ranges from {clean.min():.3g} to {clean.max():.3g}, outside bounds={bounds!r:.60}. "
            "Pass its real range, or None, or normalise inside the model."
        )
    return threat
