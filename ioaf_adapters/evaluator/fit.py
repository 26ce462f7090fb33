"""Checks that eps, the bounds and the certified flags fit the data, before any work is spent."""

import math

import numpy as np
import torch
from torch import Tensor

from ..sources.conversion import LEAST_WHITE
from ..sources.errors import explained
from ..sources.subject import Subject
from .clean_pass import CleanPass
from .request import Refusal, Request

_BOX_SLACK = 1e-6  # Rounding may take the inputs beyond the bounds by this share of their range.


def check_ball(request: Request, features: int) -> None:
    """Refuse an eps whose ball holds every valid input, since it must be in other units."""
    if request.bounds is None:
        return
    low, high = request.bounds
    diameters = {"L0": features, "L1": features * (high - low)}
    diameters |= {"L2": math.sqrt(features) * (high - low), "Linf": high - low}
    eps = max(request.eps)
    if eps >= diameters[request.norm]:
        hint = ""
        if request.norm != "L0" and (low, high) == (0, 1):
            hint = (
                f". For {eps:g} of 255 levels, give --eps {eps:g}/255. If the inputs have another "
                "range, give --bounds"
            )
        ball = f"{request.norm} eps {eps:g}"
        raise Refusal(f"{ball} lets an input in [{low:g}, {high:g}] become any other{hint}")


def check_range(request: Request, clean: CleanPass) -> None:
    """Refuse inputs that lie outside the bounds, or in so small a part that eps spans them all."""
    if request.norm == "Linf" and max(request.eps) >= clean.high - clean.low > 0:
        raise Refusal(
            f"the inputs range only from {clean.low:.4g} to {clean.high:.4g}, so Linf eps "
            f"{max(request.eps):g} lets each become any other. If they are bytes that stay below "
            "255, give their largest value as --divide-by"
        )
    if request.bounds is None:
        return
    low, high = request.bounds
    slack = _BOX_SLACK * (high - low)
    if low - slack <= clean.low and clean.high <= high + slack:
        return
    if clean.low >= 0 and LEAST_WHITE <= clean.high <= 255:
        advice = (
            "If they are pixels, give --divide-by 255 for a model that takes [0, 1], or else "
            "--bounds 0,255 with eps in those units"
        )
    else:
        advice = (
            "If they are normalised images, give their pixels with --mean and --std, so that eps "
            "is in pixels"
        )
    raise Refusal(
        f"the inputs range from {clean.low:.4g} to {clean.high:.4g}, outside the bounds "
        f"[{low:g}, {high:g}]. {advice}. For other inputs, give --bounds LOW,HIGH or --bounds none"
    )


def certified_flags(request: Request, subject: Subject) -> Tensor | None:
    """Return a flag for each sample. The file has one for each of those, or for all in DATA."""
    path = request.certified
    if path is None:
        return None
    with explained(f"{path} is no array from numpy.save"), path.open("rb") as file:
        flags = np.lib.format.read_array(file, allow_pickle=False)
    if flags.shape not in ((len(subject),), (len(subject.store),)):
        raise Refusal(
            f"{path} has shape {flags.shape}, and needs a flag for each of the "
            f"{len(subject.store):,} samples"
        )
    if not np.isin(flags, (0, 1)).all():
        raise Refusal(
            f"{path} must hold True or False for each sample. From certified radii, save "
            "`radii >= eps`"
        )
    if len(flags) != len(subject):
        flags = flags[list(subject.positions)]
    return torch.from_numpy(flags.astype(bool))
