"""Describes a task for a report: its goal, its reject class, and what is unusual about it.

The usual task is one label for each sample, under one Lp ball for all. A report lists each trait
that departs from it, such as "mask" or "eps by sample". The traits are read from the `Threat` and
the `Goal`, so they are the same for the user's attack and for one of ours, such as `repair`.
"""

from typing import Any

from torch import Tensor

from ..core import Goal, Readout, Segmentation, StatedMargin, Threat, flat
from ..core.sample_identity import varies_by_sample
from ..reporting.data import SEGMENTATION


def task_fields(threat: Threat, goal: Goal, readout: Readout) -> dict[str, Any]:
    """Return the fields of an `Evaluation` that describe its task."""
    criterion = readout.criterion
    return {
        "targeted": goal.targeted,
        "reject": reject_of(goal, readout),
        "task": _traits(threat, goal),
        "margin": criterion.name if isinstance(criterion, StatedMargin) else None,
        "ignore_index": criterion.ignore_index if isinstance(criterion, Segmentation) else None,
    }


def reject_of(goal: Goal, readout: Readout) -> int | str | None:
    """Return the reject class, or the name of the detector's function, or None for neither."""
    detector = readout.detector
    if detector is None:
        return goal.reject
    return getattr(detector, "__name__", type(detector).__name__)


def _traits(threat: Threat, goal: Goal) -> list[str]:
    eps_by_sample = False
    eps_by_feature = False
    if isinstance(threat.eps, Tensor):
        radii = flat(threat.eps.expand_as(threat.clean))
        eps_by_sample = varies_by_sample(radii)
        eps_by_feature = varies_by_sample(radii.T)
    traits = {
        "margin": not goal.is_classification and not goal.is_by_pixel,
        SEGMENTATION: goal.is_by_pixel,
        "multi-label": goal.has_tags,
        "eps by sample": eps_by_sample,
        "eps by feature": eps_by_feature,
        "mask": threat.mask is not None,
        "integer features": threat.integer is not None,
        "manipulation": threat.is_manipulated,
        "further inputs": threat.feed is not None and bool(threat.feed.args),
    }
    return [name for name, holds in traits.items() if holds]
