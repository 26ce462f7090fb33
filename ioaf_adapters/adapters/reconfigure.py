"""Runs a user's attack for the checks, and copies it with another eps, length or seed."""

import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from ..attacks import PGD_STEP
from ..core import Bound, Goal, Model, Threat, as_tensor
from ..core.threat import highest
from ..reporting import Scalar
from .reading import shallow_copy
from .registry import owner_of

# With a fitted step size, all steps together cross the ball's radius at most this often.
_CROSSINGS = 10
_LONG_RUN, _LONGER = 200, 4  # the steps that we advise: at least these, and so many times as many


@dataclass(frozen=True)
class SettingNames:
    """The attributes or arguments in which an attack keeps its settings."""

    steps: tuple[str, ...] = ()
    step_sizes: tuple[str, ...] = ()
    radii: tuple[str, ...] = ()
    members: tuple[str, ...] = ()  # the attacks that do its work
    schedule: tuple[tuple[str, float], ...] = ()  # each with its share of the steps

    def __add__(self, other: "SettingNames") -> "SettingNames":
        return SettingNames(*(it + vars(other)[name] for name, it in vars(self).items()))


# The customary ones, which serve an attack of no library too. An adapter's `setting_names` adds.
_CUSTOMARY = SettingNames(
    steps=("steps", "max_iter", "n_iter", "nb_iter"),
    step_sizes=("alpha", "eps_step", "abs_stepsize", "eps_iter"),
    radii=("eps", "epsilon", "max_epsilon"),
    members=("_attack", "attack", "attacks"),
)


def _of_adapter(attack: Any, name: str) -> Any:
    return (integration := owner_of(attack)) and integration.function(name)


def run_attack(attack: Any, model: Model, threat: Threat, goal: Goal) -> Any:
    """A library's attack, or a function of `(model, x, y, eps)`. It may overwrite the inputs."""
    if run := _of_adapter(attack, "run"):
        return run(attack, model, threat, goal)
    is_bare = threat.feed is None or not (threat.feed.args or threat.feed.manipulation)
    takes_mask = _is_function(attack) and "mask" in inspect.signature(attack).parameters
    mask = {"mask": threat.mask} if takes_mask and threat.mask is not None else {}
    return attack(model.source if is_bare else model, threat.clean, goal.labels, threat.eps, **mask)


def targets_of(attack: Any, clean: Tensor, labels: Tensor) -> Tensor | None:
    """The classes that a targeted attack aims at when it is called with these labels."""
    if targets := _of_adapter(attack, "targets"):
        return targets(attack, clean, labels)
    stated = _settings(attack, _CUSTOMARY)[0].get("targeted", getattr(attack, "targeted", None))
    return labels if stated is True else None


def is_attack(attack: Any) -> bool:
    return not isinstance(attack, type) and (callable(attack) or owner_of(attack) is not None)


def _is_function(attack: Any) -> bool:
    return inspect.isroutine(attack) or isinstance(attack, partial)


def _settings(attack: Any, names: SettingNames) -> tuple[dict[str, Any], SettingNames]:
    if more := _of_adapter(attack, "setting_names"):
        names += more(attack)
    if not _is_function(attack):
        return dict(vars(attack)), names
    parameters = inspect.signature(attack).parameters.values()
    return {it.name: None if it.default is it.empty else it.default for it in parameters}, names


def _changed(
    attack: Any, changes: dict[str, Any], names: SettingNames, alike: Callable[[Any], Any]
) -> Any:
    if _is_function(attack):
        return partial(attack, **changes) if changes else None
    for name, member in vars(attack).items():
        if name in names.members and member is not None and not isinstance(member, str):
            many = isinstance(member, list)
            copies = [alike(each) or each for each in (member if many else [member])]
            changes[name] = copies if many else copies[0]
    return shallow_copy(attack, **changes) if changes else None


def _largest(setting: Any) -> Any:
    """Of one that may have a value for each feature."""
    return float(as_tensor(setting).max()) if getattr(setting, "ndim", 0) else setting


def steps_of(attack: Any) -> int | None:
    own, names = _settings(attack, _CUSTOMARY)
    return next((own[name] for name in names.steps if isinstance(own.get(name), int)), None)


def _step_settings(
    own: Mapping[str, Any], names: SettingNames, steps: int, fit_size: bool
) -> dict[str, Any]:
    changes: dict[str, Any] = {name: steps for name in names.steps if name in own}
    if changes and fit_size:
        share = min(PGD_STEP, _CROSSINGS / steps)
        eps: Any = next((own[name] for name in names.radii if _largest(own.get(name))), None)
        changes |= {name: share * eps for name in names.step_sizes if name in own and _largest(eps)}
        changes |= {"rel_stepsize": share, "abs_stepsize": None} if "rel_stepsize" in own else {}
    return changes


def longer_run(settings: Mapping[str, Scalar], more: SettingNames | None = None) -> str | None:
    """The arguments that give an attack with these settings more steps, as a user types them."""
    names = _CUSTOMARY + (more or SettingNames())
    counts = [it for name in names.steps if isinstance(it := settings.get(name), int)]
    if not counts:
        return None
    changes = _step_settings(settings, names, max(_LONG_RUN, _LONGER * counts[0]), True)
    typed = {name: f"{it:.4g}" if isinstance(it, float) else it for name, it in changes.items()}
    return ", ".join(f"{name}={value}" for name, value in typed.items())


def with_steps(
    attack: Any, steps: int, fit_size: bool = False, names: SettingNames = _CUSTOMARY
) -> Any:
    """None if it has no steps. With `fit_size`, they cross the ball several times and no more."""
    own, names = _settings(attack, names)
    changes = _step_settings(own, names, steps, fit_size)
    changes |= {name: max(1, int(part * steps)) for name, part in names.schedule if name in own}
    return _changed(attack, changes, names, lambda it: with_steps(it, steps, fit_size, names))


def with_eps(
    attack: Any, eps: Bound, nominal: float, seed: int, names: SettingNames = _CUSTOMARY
) -> Any:
    """`nominal` is the eps that its step size was chosen for, if it holds none itself."""
    own, names = _settings(attack, names)
    own = {name: it for name, it in own.items() if not (isinstance(it, float) and math.isinf(it))}
    radius = next((own[name] for name in names.radii if _largest(own.get(name))), nominal)
    new: Any = (
        eps if getattr(radius, "ndim", 0) else highest(eps)
    )  # one that has several takes several
    new = new.cpu().numpy() if isinstance(new, Tensor) and isinstance(radius, np.ndarray) else new
    growth = new / _largest(radius)
    sizes = {name: _largest(own.get(name)) for name in names.step_sizes}
    changes = {name: size * growth for name, size in sizes.items() if size}
    if not _is_function(attack):
        changes |= {name: new for name in names.radii if own.get(name) is not None}
        changes |= {"seed": seed} if "seed" in own else {}
    copy = _changed(attack, changes, names, lambda it: with_eps(it, eps, nominal, seed, names))
    return copy or attack
