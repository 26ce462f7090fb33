"""Checks the examples that a user passes, and brings them to the type and the device of x.

Examples that cannot be points of the task raise an error. Points that leave the ball or the box, or
that hold NaN, do not: an attack may really have returned them, so they become findings.
"""

import math
import os
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ...core import RESULT_TOLERANCE, Region, Threat, as_tensor, precise, resolution
from ...core.tensors import chunks, row_numbers
from ...reporting import Finding


@dataclass(frozen=True)
class GivenPoints:
    """The user's examples, in the shape of x. If we had to move any of them, `finding` says so."""

    points: Tensor
    finding: Finding | None = None


def points_of(adversarials: Any, threat: Threat) -> GivenPoints:
    """Return the examples as points of this threat model. The user's own stay as they are."""
    with torch.inference_mode(False):
        examples = _as_examples(adversarials, threat.clean)
        points = examples.to(threat.clean, copy=True)
        if not examples.is_floating_point():
            _refuse_other_units(points, examples.dtype, threat)
        _refuse_perturbations(points, threat)
        _refuse_fractions(points, threat)
        if examples.is_floating_point() and resolution(examples.dtype) > resolution(points.dtype):
            return GivenPoints(points, _undo_rounding(points, examples.dtype, threat))
    return GivenPoints(points)


def _as_examples(adversarials: Any, clean: Tensor) -> Tensor:
    if isinstance(adversarials, str | os.PathLike):
        raise TypeError("adversarials is a path. Load the file, and pass its tensor or array.")
    if not hasattr(adversarials, "shape"):
        raise TypeError(
            "adversarials must be one tensor or array in the shape of x, not a "
            f"{type(adversarials).__name__}. Concatenate batches, and pass only the points."
        )
    try:
        examples = as_tensor(adversarials).to_dense()
    except TypeError as error:
        raise TypeError(f"adversarials must hold real numbers: {error}") from None
    if examples.is_complex():
        raise TypeError(f"adversarials must hold real numbers, not {examples.dtype}")
    if examples.shape == clean.shape:
        return examples
    if examples.shape[1:] == clean.shape[1:]:
        raise ValueError(
            f"there are {len(clean)} inputs and {len(examples)} adversarials. Pass one for each "
            "input, in the same order, and the input itself where the attack failed."
        )
    raise ValueError(
        f"adversarials has shape {tuple(examples.shape)}, and needs that of x, {tuple(clean.shape)}"
    )


def _refuse_other_units(points: Tensor, dtype: torch.dtype, threat: Threat) -> None:
    """Integers cannot be small changes to inputs that are fractions between 0 and 1."""
    clean = threat.clean
    if clean.max() <= 1 and points.max() > 1 + threat.largest_eps:
        raise ValueError(
            f"adversarials is {dtype} from {points.min():g} to {points.max():g}, and x ranges from "
            f"{clean.min():.3g} to {clean.max():.3g}. Pass both in the same units, as with "
            "adversarials / 255."
        )


def _refuse_perturbations(points: Tensor, threat: Threat) -> None:
    region = Region(threat, RESULT_TOLERANCE)
    if region.in_ball(points).any():
        return
    if region.in_ball(threat.clean + points).all():
        raise ValueError(
            "adversarials seems to hold perturbations: all its rows lie within eps of zero, and "
            "none within eps of its input. Pass the perturbed inputs, x + delta."
        )


def _refuse_fractions(points: Tensor, threat: Threat) -> None:
    """The model would get these features rounded, so we would score other points than the given."""
    if threat.integer is not None and (threat.integer & (points != points.round())).any():
        raise ValueError(
            "adversarials holds values that are no whole numbers, in features that move in whole "
            "steps. Round them as the model gets them."
        )


def _undo_rounding(points: Tensor, dtype: torch.dtype, threat: Threat) -> Finding | None:
    """Project, in place, the points that only their storage as `dtype` has made infeasible."""
    moved = 0
    for part in chunks(points):
        rows = row_numbers(len(points))[part]
        ball = threat.select(rows)
        stored = points[part]
        projected = ball.project(stored)
        lengths = ball
        if ball.p == 0:  # A count of features has no rounding error.
            lengths = replace(ball, p=math.inf)
        rounding_error = resolution(dtype) * lengths.length(stored)
        is_near = lengths.length(precise(projected) - precise(stored)) <= rounding_error
        is_rounded_out = is_near & rounding_error.isfinite()
        is_rounded_out &= ~Region(ball, RESULT_TOLERANCE).contains(stored)
        stored[is_rounded_out] = projected[is_rounded_out]
        moved += int(is_rounded_out.sum())
    if not moved:
        return None
    message = (
        f"{moved} of {len(points)} examples left the threat model by no more than the rounding of "
        f"{str(dtype).removeprefix('torch.')}, so we projected them back before we scored them. "
        "Store the examples in the type of x to have them scored as they are."
    )
    return Finding("rounded-examples", message)
