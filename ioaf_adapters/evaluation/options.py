"""The options of `patch_all`, `patch` and `audit`, and what `watch` is told of a threat model.

patching/api.py checks the user's arguments with the `parse_` functions here. The code that watches
and measures an attack then reads the resulting records. This module must not import torch.
"""

import math
import numbers
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

from ..reporting import Thresholds
from .task import (
    Margin,
    Reject,
    check_bounds,
    check_eps,
    check_margin,
    parse_ignore_index,
    parse_norm,
    parse_reject,
)

_FLAGS = (
    "fix",
    "probes",
    "counter_attack",
    "early_stop",
    "strict",
    "pictures",
    "proof",
    "progress",
)


@dataclass(frozen=True, eq=False)
class Options:
    """How attacks are watched. The docstring of `patch_all` explains each field."""

    name: str | None = None
    fix: bool = True
    probes: bool = True
    counter_attack: bool = True
    target: Any = None
    reject: Reject = None
    margin: Margin | None = None
    ignore_index: int | None = None
    early_stop: bool = False
    strict: bool = False
    pictures: bool = False
    proof: bool = False
    progress: bool = True
    thresholds: Thresholds = field(default_factory=Thresholds)

    @property
    def judge(self) -> str | None:
        """The name of what decides success, if that is not the attacked model's class scores."""
        if self.target is not None:
            return "target"
        if callable(self.reject):
            return "detector"
        return None

    @property
    def counters(self) -> bool:
        """Whether the counter-attack runs. It queries the model, so it needs `probes` too."""
        return self.probes and self.counter_attack


@dataclass(frozen=True)
class StatedThreat:
    """What the user has stated of a hand-written attack's threat model. None is to be inferred."""

    p: float | None = None
    eps: Any = None  # This is a number, or a tensor that broadcasts against the inputs.
    bounds: tuple[float, float] | None = None
    feasible: Callable[[Any, Any], Any] | None = None

    def over(self, other: "StatedThreat") -> "StatedThreat":
        """Return this statement, with the other's values where it has none."""
        stated = {name: value for name, value in vars(self).items() if value is not None}
        return replace(other, **stated)


def parse_options(**given: Any) -> Options:
    """Check the keywords of `patch_all`, `patch` or `audit`, and return them as `Options`."""
    _refuse_unknown("option", given, Options)
    for flag in _FLAGS:
        require_flag(flag, given[flag])
    _check_name(given["name"])
    _check_target(given["target"])
    given["reject"] = parse_reject(given["reject"])
    check_margin(given["margin"], reject=given["reject"])
    given["ignore_index"] = parse_ignore_index(given["ignore_index"])
    given["thresholds"] = parse_thresholds(given["thresholds"] or {})
    return Options(**given)


def _check_name(name: object) -> None:
    if name is None:
        return
    if not isinstance(name, str):
        raise TypeError(f"name must be text, such as 'ResNet-18, TRADES', not {name!r:.60}")
    if not name.strip():
        raise ValueError("name is empty: give the model's name, or leave it out")


def _check_target(target: object) -> None:
    if not (target is None or callable(target) or hasattr(target, "predict")):
        raise TypeError(
            "target must be the defended model: something that maps inputs to class scores, "
            f"or an ART estimator. Got {type(target).__name__}."
        )


def parse_threat(eps: Any, norm: Any, bounds: Any, feasible: Any) -> StatedThreat:
    """Check the arguments of `watch`. They are a `Task`'s, but take fewer kinds of arrays."""
    if eps is not None:
        check_eps(eps)
        if isinstance(eps, numbers.Real):
            eps = float(eps)
        elif not hasattr(eps, "expand_as"):
            raise TypeError(f"eps must be a number or a tensor, not {eps!r:.60}")
    if bounds is not None:
        check_bounds(bounds)
        bounds = (_edge(bounds[0], absent=-math.inf), _edge(bounds[1], absent=math.inf))
    if feasible is not None and not callable(feasible):
        raise TypeError(f"feasible must be a function of (clean, points), not {feasible!r}")
    p = None if norm is None else parse_norm(norm)
    return StatedThreat(p, eps, bounds, feasible)


def _edge(edge: object, *, absent: float) -> float:
    if edge is None:
        return absent
    if not isinstance(edge, numbers.Real):
        raise TypeError(f"bounds must be two numbers, such as (0, 1), and one is {edge!r:.60}")
    return float(edge)


def require_flag(name: str, value: object) -> None:
    """Raise unless the argument of this name is True or False."""
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, not {value!r}")


def parse_thresholds(thresholds: Any) -> Thresholds:
    """Return the default thresholds, with the changes in this dictionary."""
    if not isinstance(thresholds, Mapping):
        raise TypeError(f"thresholds must be a dict of names and values, not {thresholds!r}")
    _refuse_unknown("threshold", thresholds, Thresholds)
    return Thresholds(**thresholds)


def _refuse_unknown(kind: str, names: Iterable[str], record: type) -> None:
    known = [known_field.name for known_field in fields(record)]
    for name in names:
        if name not in known:
            raise TypeError(f"unknown {kind} {name!r}: choose from {', '.join(known)}")
