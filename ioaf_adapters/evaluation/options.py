"""The options of `patch_all`, `patch` and `audit`."""

import math
import numbers
import operator
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

from ..reporting import Thresholds

_NORMS = {"linf": math.inf, "inf": math.inf, "l2": 2.0, "2": 2.0, "l1": 1.0, "1": 1.0}
_NORMS |= {"l0": 0.0, "0": 0.0}


@dataclass(frozen=True, eq=False)
class Options:
    name: str | None = None
    fix: bool = True
    probes: bool = True
    counter_attack: bool = True
    target: Any = None
    reject: int | Callable[[Any], Any] | None = None
    early_stop: bool = False
    strict: bool = False
    pictures: bool = False
    thresholds: Thresholds = field(default_factory=Thresholds)

    @property
    def judge(self) -> str | None:
        """What decides success, if that is not the attacked model's class scores."""
        return (
            "target" if self.target is not None else "detector" if callable(self.reject) else None
        )

    @property
    def counters(self) -> bool:
        return self.probes and self.counter_attack


@dataclass(frozen=True)
class StatedThreat:
    """What the user has stated of hand-written attacks, and is not to be inferred."""

    p: float | None = None
    eps: Any = None  # a number, or a tensor that broadcasts against the inputs
    bounds: tuple[float, float] | None = None
    feasible: Callable[[Any, Any], Any] | None = None

    def over(self, other: "StatedThreat") -> "StatedThreat":
        """With the other's values where it has none."""
        return replace(other, **{name: it for name, it in vars(self).items() if it is not None})


def parse_threat(eps: Any, norm: Any, bounds: Any, feasible: Any) -> StatedThreat:
    """From the arguments of `watch`."""
    is_number = isinstance(eps, numbers.Real) and not isinstance(eps, bool)
    if eps is not None and not is_number and not hasattr(eps, "expand_as"):
        raise TypeError(f"eps must be a number or a tensor, not {eps!r}")
    if eps is not None and not (0 <= eps < math.inf if is_number else (eps >= 0).all()):
        raise ValueError(f"eps must be finite and not negative, not {eps!r}")
    if bounds is not None:
        is_pair = isinstance(bounds, tuple | list) and len(bounds) == 2
        if not is_pair or not all(it is None or isinstance(it, numbers.Real) for it in bounds):
            raise TypeError(f"bounds must be two numbers, such as (0, 1), not {bounds!r}")
        low, high = bounds
        bounds = -math.inf if low is None else float(low), math.inf if high is None else float(high)
        if not bounds[0] < bounds[1]:
            raise ValueError(f"bounds must go from low to high, not {bounds!r}")
    if feasible is not None and not callable(feasible):
        raise TypeError(f"feasible must be a function of (clean, points), not {feasible!r}")
    p = None if norm is None else parse_norm(norm)
    return StatedThreat(p, float(eps) if is_number else eps, bounds, feasible)


def parse(arguments: Mapping[str, Any]) -> Options:
    """From a public function's `locals()`, where `unknown` has any further keywords."""
    _refuse_unknown("option", arguments["unknown"], Options)
    values = {each.name: arguments[each.name] for each in fields(Options)}
    for name in ("fix", "probes", "counter_attack", "early_stop", "strict", "pictures"):
        require_flag(name, values[name])
    if (name := values["name"]) is not None and not isinstance(name, str):
        raise TypeError(f"name must be text, such as 'ResNet-18, TRADES', not {name!r:.60}")
    if name is not None and not name.strip():
        raise ValueError("name is empty: give the model's name, or leave it out")
    target = values["target"]
    if not (target is None or callable(target) or hasattr(target, "predict")):
        raise TypeError(
            "target must be the defended model: something that maps inputs to class scores, "
            f"or an ART estimator. Got {type(target).__name__}."
        )
    values["reject"] = parse_reject(values["reject"])
    values["thresholds"] = parse_thresholds(values["thresholds"] or {})
    return Options(**values)


def require_flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, not {value!r}")


def parse_thresholds(thresholds: Any) -> Thresholds:
    if not isinstance(thresholds, Mapping):
        raise TypeError(f"thresholds must be a dict of names and values, not {thresholds!r}")
    _refuse_unknown("threshold", thresholds, Thresholds)
    return Thresholds(**thresholds)


def parse_norm(norm: object) -> float:
    """The p of a norm that a user names."""
    if (p := _NORMS.get(str(norm).lower().removesuffix(".0"))) is None:
        raise ValueError(f"unknown norm {norm!r}: choose from Linf, L2, L1, L0")
    return p


def parse_reject(reject: Any) -> int | Callable[[Any], Any] | None:
    if callable(reject):
        return reject
    if reject is not None and (isinstance(reject, bool) or not hasattr(reject, "__index__")):
        raise TypeError(
            f"reject must be a class index, or a function of the model's output, not {reject!r}"
        )
    return None if reject is None else operator.index(reject)


def _refuse_unknown(kind: str, names: Iterable[str], record: type) -> None:
    known = [each.name for each in fields(record)]
    for name in names:
        if name not in known:
            raise TypeError(f"unknown {kind} {name!r}: choose from {', '.join(known)}")
