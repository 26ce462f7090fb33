"""Brings saved attacks, stored searches and stored repairs of earlier releases up to date.

This is the only module that knows what those releases wrote. The code that reads such a file
passes its plain data through a function here, and then sees only today's keys. Nothing is checked
here: damaged data raises a KeyError or a TypeError, or is refused by the reader afterwards.
tests/formats has a sample of each kind of file. Reports are migrated in `reporting`.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

_REPAIR_BUDGET = 10_000  # An attack that was saved without a repair's budget gets this one.

# Searches once went by the clock, and counted no queries. These were their budgets.
_TIMED_DEFAULT = {
    "length": 2,
    "trials": 8,
    "samples": 12,
    "seconds": 0.04,
    "total_seconds": 150,
    "queries": math.inf,
}
_TIMED_PAPER = {
    "length": 3,
    "trials": 64,
    "samples": 100,
    "seconds": 1.0,
    "total_seconds": math.inf,
    "queries": math.inf,
}


@dataclass(frozen=True)
class EarlierSearch:
    """The fields of the `Budget`, and the backbones, that an earlier release gave a search."""

    budget: Mapping[str, Any]
    backbones: list[str]


def earlier_searches(
    budget: str | Mapping[str, Any], is_ours: Mapping[str, bool], *, is_plain: bool
) -> list[EarlierSearch]:
    """Return what earlier releases made of this `budget` argument, the oldest first.

    A stored search is named by its budget and its backbones, so it is looked for under these too.
    `is_ours` has today's backbones for the task, and tells ours from the libraries'. The task
    `is_plain` if the libraries' attacks take it.
    """
    if isinstance(budget, str):
        timed = _TIMED_PAPER if budget == "paper" else _TIMED_DEFAULT
    elif "queries" not in budget:
        timed = {**_TIMED_DEFAULT, **budget}
    else:
        return []
    # At first, a plain task got only the libraries' backbones, and any other task only ours.
    first_backbones = [name for name in is_ours if is_ours[name] != is_plain]
    searches = [EarlierSearch(timed, first_backbones)]
    # Later, only a budget that gave `seconds` went by the clock.
    if not isinstance(budget, str) and "seconds" in budget:
        searches.append(EarlierSearch(timed, list(is_ours)))
    return searches


def saved_attack(document: dict[str, Any]) -> dict[str, Any]:
    """Return the JSON document of a saved attack with today's keys."""
    stages = [_stage(stage) for stage in document["stages"]]
    return {"repair_budget": _REPAIR_BUDGET, **document, "stages": stages}


def search_decision(key: str, value: Any) -> Any:
    """Return what a stored search has decided under this key, with today's keys."""
    if key == "surrogate":  # There was one surrogate, and it was taken to give gradients.
        return {"choices": [{}], "gradients": True, **value}
    if key.startswith("halving"):
        return search_trial(value)
    if key.startswith("winner"):
        return _stage(value)
    return value


def search_trial(result: dict[str, Any]) -> dict[str, Any]:
    """Return a stored trial's result with today's keys.

    A trial that did not record its samples and its seed cannot be run again, so it counts as
    having broken none. No trial of today has the seed 0.
    """
    unrecorded: dict[str, Any] = {"rows": [], "seed": 0, "queries": 0, "passes": None}
    if result["state"] != "crashed":
        unrecorded["broke"] = []
    return {**unrecorded, **result, "stage": _stage(result["stage"])}


def _stage(stage: dict[str, Any]) -> dict[str, Any]:
    """Return a stage with the settings that were added later, at the values that it ran with."""
    stage = {"queries": None, "surrogate": {}, "softness": 0.0, "noise": 0.0, **stage}
    if stage.get("seconds") == math.inf:
        stage["seconds"] = None
    return stage


def repair_header(header: dict[str, Any]) -> dict[str, Any]:
    """Return the header of a stored repair with today's keys."""
    # The first repairs were untargeted, and took no manipulation.
    identity = {"goal": None, "manipulation": None, **header["identity"]}
    return {**header, "identity": identity}
