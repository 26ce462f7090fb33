"""Checks what a saved attack or a stored search holds, before any of it runs."""

import math
from dataclasses import replace
from typing import Any, get_args

from ...attacks.surrogate import OpeningKind
from ...evaluation.options import parse_norm, parse_reject
from ...reporting.notices import printable
from ..arguments import TASK
from .backbones import BACKBONES, Range
from .losses import AIMS, FORMULAS, LossChoice
from .stage import Stage
from .surrogates import SurrogateChoice
from .task import NEEDS

# Where a built-in backbone's parameter must be more than positive.
_SHARES = (("APGD", "rho"), ("FAB", "beta"), ("Square", "p_init"), ("RandomSearch", "first"))
_LEAST = {("NES", "n_samples"): 2}  # it draws them in pairs


def require(holds: bool, name: str, wanted: str, value: Any) -> None:
    if not holds:
        raise ValueError(printable(f"{name} must be {wanted}, not {value!r:.60}"))


def require_number(
    value: Any,
    name: str,
    least: float = -math.inf,
    most: float = math.inf,
    whole: bool = False,
    above: bool = False,
) -> None:
    """With `above`, `least` itself is too little."""
    is_number = type(value) is int or (type(value) is float and math.isfinite(value) and not whole)
    limits = [f"above {least:g}" if above else f"{least:g} or more"] * math.isfinite(least)
    limits += [f"at most {most:g}"] * math.isfinite(most)
    wanted = ", ".join(["a whole number" if whole else "a finite number", *limits])
    holds = is_number and least <= value <= most and not (above and value == least)
    require(holds, name, wanted, value)


def decode_stage(encoded: Any) -> Stage:
    """A parameter may lie outside the range that the search draws from, if it makes sense."""
    stage = replace(Stage(**encoded), loss=LossChoice(**encoded["loss"]))
    stage = replace(stage, surrogate=decode_surrogate(encoded.get("surrogate", {})))
    name, loss, parameters = stage.backbone, stage.loss, stage.parameters
    require(isinstance(name, str), "a backbone", "a name", name)
    require(loss.formula in FORMULAS, f"{name}'s formula", f"one of {FORMULAS}", loss.formula)
    require(loss.aim in AIMS, f"{name}'s aim", f"one of {AIMS}", loss.aim)
    is_flag = isinstance(loss.probabilities, bool)
    require(is_flag, f"{name}'s probabilities", "true or false", loss.probabilities)
    counts = {"draws": stage.draws, "repeat": stage.repeat, "targets": loss.targets}
    for key, count in counts.items():
        require_number(count, f"{name}'s {key}", 1, whole=True)
    if stage.seconds not in (None, math.inf):
        require_number(stage.seconds, f"{name}'s seconds", 0, above=True)
    if stage.queries is not None:
        require_number(stage.queries, f"{name}'s queries", 1, whole=True)
    require_number(stage.softness, f"{name}'s softness", 0)
    require_number(stage.noise, f"{name}'s noise", 0)
    require(isinstance(parameters, dict), f"{name}'s parameters", "an object", parameters)
    for key, value in parameters.items():
        require_number(value, f"{name}'s {key}")
    if backbone := BACKBONES.get(name):  # the user's own may be registered later
        given, known = sorted(parameters), sorted(backbone.parameters)
        require(given == known, f"{name}'s parameters", str(known), given)
        for key, bounds in backbone.parameters.items():
            _check_parameter(name, key, parameters[key], bounds)
    return stage


def decode_surrogate(encoded: Any) -> SurrogateChoice:
    choice, kinds = SurrogateChoice(**encoded), (None, *get_args(OpeningKind))
    require(choice.opening in kinds, "a surrogate's opening", f"one of {kinds}", choice.opening)
    require(isinstance(choice.layer, str), "a surrogate's layer", "a name", choice.layer)
    for name, flag in (("removes", choice.removes), ("inset", choice.inset)):
        require(isinstance(flag, bool), f"a surrogate's {name}", "true or false", flag)
    return choice


def _check_parameter(name: str, key: str, value: Any, bounds: Range) -> None:
    """It has the sign of its range, and is whole if that is."""
    low, high = bounds[0], bounds[1]
    least = _LEAST.get((name, key), 0 if low >= 0 else -math.inf)
    most, whole = 1 if (name, key) in _SHARES else math.inf, type(low) is type(high) is int
    require_number(value, f"{name}'s {key}", least, most, whole, above=low > 0 == least)


def checked_threat(encoded: Any) -> dict[str, Any]:
    threat = {key: encoded[key] for key in ("eps", "norm", "bounds", "reject", "seed")}
    threat |= {key: encoded[key] for key in ("mask", "integer", "shape", NEEDS) if key in encoded}
    needs = threat.get(NEEDS, [])
    require(
        isinstance(needs, list) and set(needs) <= set(TASK), NEEDS, "a list of arguments", needs
    )
    for eps in _leaves(threat["eps"]):
        require_number(eps, "eps", 0)
    parse_norm(threat["norm"])
    parse_reject(threat["reject"])
    require_number(threat["seed"], "seed", 0, whole=True)
    if (bounds := threat["bounds"]) is not None:
        require(isinstance(bounds, list) and len(bounds) == 2, "bounds", "[low, high]", bounds)
        lows, highs = ([] if edge is None else _leaves(edge) for edge in bounds)
        for edge in (*lows, *highs):
            require_number(edge, "each edge of bounds")
        is_ordered = not lows or not highs or (min(lows) <= min(highs) and max(lows) <= max(highs))
        require(is_ordered, "bounds", "[low, high]", bounds)
    return threat


def _leaves(value: Any) -> list[Any]:
    return [it for each in value for it in _leaves(each)] if isinstance(value, list) else [value]
