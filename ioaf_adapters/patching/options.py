"""The options of `patch_all`, `patch` and `audit`."""

import operator
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from ..indicators.thresholds import Thresholds


@dataclass(frozen=True, eq=False)
class Options:
    fix: bool = True
    probes: bool = True
    target: Any = None
    reject: int | None = None
    early_stop: bool = False
    strict: bool = False
    thresholds: Thresholds = field(default_factory=Thresholds)


def parse(given: Mapping[str, Any]) -> Options:
    _refuse_unknown("option", given, Options)
    values = dict(given)
    for name in ("fix", "probes", "early_stop", "strict"):
        if not isinstance(values.get(name, True), bool):
            raise TypeError(f"{name} must be True or False, not {values[name]!r}")
    target = values.get("target")
    if not (target is None or callable(target) or hasattr(target, "predict")):
        raise TypeError(
            "target must be the defended model: something that maps inputs to class scores, "
            f"or an ART estimator. Got {type(target).__name__}."
        )
    if (reject := values.get("reject")) is not None:
        if isinstance(reject, bool) or not hasattr(reject, "__index__"):
            raise TypeError(f"reject must be a class index, not {reject!r}")
        values["reject"] = operator.index(reject)
    thresholds = values.get("thresholds") or {}
    if not isinstance(thresholds, Mapping):
        raise TypeError(f"thresholds must be a dict of names and values, not {thresholds!r}")
    _refuse_unknown("threshold", thresholds, Thresholds)
    values["thresholds"] = Thresholds(**thresholds)
    return Options(**values)


def _refuse_unknown(kind: str, names: Iterable[str], record: type) -> None:
    known = [each.name for each in fields(record)]
    for name in names:
        if name not in known:
            raise TypeError(f"unknown {kind} {name!r}: choose from {', '.join(known)}")
