"""The task that a search was for, as the arguments that run its attack again."""

import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from ...attacks import Problem
from ...evaluation.task import varies_by_sample
from ..arguments import TASK

NEEDS = "needs"  # the key of those that are to be given again


def arguments_of(problem: Problem) -> dict[str, Any]:
    """What belongs to these very samples is left out, and named under `NEEDS`."""
    threat, feed = problem.threat, problem.threat.feed
    box = (feed.low, feed.high) if feed and feed.manipulation else (threat.low, threat.high)
    edges: list[Any] = [each if isinstance(each, float) else each[0].tolist() for each in box]
    edges = [None if each in (-math.inf, math.inf) else each for each in edges]
    found = {"eps": threat.largest_eps, "norm": threat.norm, "bounds": edges}
    found |= {"reject": problem.model.readout.detector or problem.goal.reject, "seed": problem.seed}
    needs = ["targets"] * problem.goal.targeted + ["bounds"] * any(map(varies_by_sample, box))
    for name in ("eps", "mask", "integer"):
        if varies_by_sample(values := getattr(threat, name)):
            needs.append(name)
        elif isinstance(values, Tensor):
            found[name] = values[:1].tolist()
    if feed and feed.manipulation:
        found |= {"manipulation": feed.manipulation, "shape": list(threat.clean.shape[1:])}
    needs += ["args"] * bool(feed and feed.args)
    return found | {NEEDS: needs} if needs else found


def storable(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """A file holds no function."""
    functions = [name for name, value in arguments.items() if callable(value)]
    needs = {NEEDS: [*arguments.get(NEEDS, ()), *functions]} if functions else {}
    return {**arguments, **dict.fromkeys(functions), **needs}


def completed(arguments: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    if unknown := changes.keys() - {*TASK, "seed"}:
        raise TypeError(f"unknown argument {min(unknown)!r}: choose from {', '.join(TASK)}, seed")
    if missing := [f"{name}=" for name in arguments.get(NEEDS, ()) if name not in changes]:
        raise TypeError(f"this attack was found with {', '.join(missing)}, which it needs again")
    return {**arguments, **changes}
