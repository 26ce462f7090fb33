"""What sets a task apart from one label under one ball, as a report states it."""

from typing import Any

from torch import Tensor

from ..core import Goal, Readout, Threat, flat


def varies_by_sample(values: Any) -> bool:
    return isinstance(values, Tensor) and bool((values != values[:1]).any())


def task_of(threat: Threat, goal: Goal) -> list[str]:
    eps = flat(threat.eps.expand_as(threat.clean)) if isinstance(threat.eps, Tensor) else None
    traits = {
        "multi-label": goal.has_tags,
        "eps by sample": varies_by_sample(eps),
        "eps by feature": eps is not None and varies_by_sample(eps.T),
        "mask": threat.mask is not None,
        "integer features": threat.integer is not None,
        "manipulation": threat.is_manipulated,
        "further inputs": threat.feed and threat.feed.args,
    }
    return [name for name, holds in traits.items() if holds]


def reject_of(goal: Goal, readout: Readout) -> int | str | None:
    """The class, or the name of the function."""
    if (detector := readout.detector) is None:
        return goal.reject
    return getattr(detector, "__name__", type(detector).__name__)


def task_fields(threat: Threat, goal: Goal, readout: Readout) -> dict[str, Any]:
    """Those of an `Evaluation`."""
    reject, task = reject_of(goal, readout), task_of(threat, goal)
    return {"targeted": goal.targeted, "reject": reject, "task": task}
