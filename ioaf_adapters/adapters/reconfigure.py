"""Runs a user's attack, and copies it with another eps, number of steps or seed.

The sanity checks need both, `mitigations.more_steps` needs the copies, and the advice on an attack
that has not converged names the same changes. The user's own attack is never changed.

An attack is an object of a library or a function of `(model, x, y, eps)`. An object's settings are
its attributes, and a function's are its default arguments. We find them by their customary names,
to which an adapter's `setting_names` adds those of its library.
"""

import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ..attacks import PGD_STEP
from ..core import Bound, Goal, Model, Threat, as_tensor
from ..core.references import copied
from ..core.threat import highest
from ..reporting import Scalar
from .interceptor import counting
from .reading import shallow_copy
from .registry import owner_of

# With a fitted step size, all steps together cross the ball's radius at most this often.
_CROSSINGS = 10
# We advise at least this many steps, and at least this many times as many as the attack took.
_ADVISED_STEPS = 200
_ADVISED_FACTOR = 4


@dataclass(frozen=True)
class SettingNames:
    """The names of the attributes or arguments in which an attack keeps its settings.

    `members` hold the attacks that do its work. `schedule` has the settings that follow from the
    number of steps, each with its share of that number.
    """

    steps: tuple[str, ...] = ()
    step_sizes: tuple[str, ...] = ()
    radii: tuple[str, ...] = ()
    members: tuple[str, ...] = ()
    schedule: tuple[tuple[str, float], ...] = ()

    def __add__(self, other: "SettingNames") -> "SettingNames":
        joined = {kind: names + getattr(other, kind) for kind, names in vars(self).items()}
        return SettingNames(**joined)


_CUSTOMARY = SettingNames(
    steps=("steps", "max_iter", "n_iter", "nb_iter"),
    step_sizes=("alpha", "eps_step", "abs_stepsize", "eps_iter"),
    radii=("eps", "epsilon", "max_epsilon"),
    members=("_attack", "attack", "attacks"),
)


def is_attack(attack: Any) -> bool:
    """Return whether `run_attack` can run this."""
    return not isinstance(attack, type) and (callable(attack) or owner_of(attack) is not None)


def run_attack(attack: Any, model: Model, threat: Threat, goal: Goal) -> Any:
    """Run the attack and return its result. It may overwrite the clean inputs."""
    run = _adapter_function(attack, "run")
    if run:
        return run(attack, model, threat, goal)
    # A function gets the user's own model, unless only our wrapper knows how to feed it.
    needs_wrapper = threat.feed is not None and (threat.feed.args or threat.feed.manipulation)
    if needs_wrapper and model.backend:
        raise ValueError(
            f"an attack in {model.backend.title} cannot be given args or a manipulation. "
            "Leave the attack out, and our PGD is tested"
        )
    attacked = model if needs_wrapper else model.source
    y = goal.labels
    if threat.references:
        y = copied(threat.references.on(threat.clean.device))
        if needs_wrapper:
            attacked = partial(_output_at, model, threat)
    options = {}
    takes_mask = _is_function(attack) and "mask" in inspect.signature(attack).parameters
    if takes_mask and threat.mask is not None:
        options["mask"] = threat.mask
    arguments = (threat.clean, y, threat.eps)
    if model.backend:
        attacked = counting(model)
        arguments, options = tree_map_only(Tensor, model.backend.array, (arguments, options))
    return attack(attacked, *arguments, **options)


def _output_at(model: Model, threat: Threat, points: Tensor) -> Any:
    """Return the model's own output, which is what the user's margin takes."""
    model.count(len(points))
    return model.forward(*threat.arguments_at(points))


def targets_of(attack: Any, clean: Tensor, labels: Tensor) -> Tensor | None:
    """Return the classes that the attack aims at if given these labels, or None if untargeted."""
    targets = _adapter_function(attack, "targets")
    if targets:
        return targets(attack, clean, labels)
    targeted = _settings(attack).get("targeted", getattr(attack, "targeted", None))
    return labels if targeted is True else None


def steps_of(attack: Any) -> int | None:
    """Return the attack's number of steps, if it has one under a name that we know."""
    names = _names_for(attack, _CUSTOMARY)
    return _step_count(_settings(attack), names)


def longer_run(settings: Mapping[str, Scalar], more: SettingNames | None = None) -> str | None:
    """Return the arguments that give an attack more steps, as a user would type them.

    `more` has the library's own names for the `settings`. The result is None if there are no steps.
    """
    names = _CUSTOMARY + (more or SettingNames())
    steps = _step_count(settings, names)
    if steps is None:
        return None
    advised = max(_ADVISED_STEPS, _ADVISED_FACTOR * steps)
    arguments = []
    for name, value in _step_settings(settings, names, advised, fit_size=True).items():
        typed = f"{value:.4g}" if isinstance(value, float) else value
        arguments.append(f"{name}={typed}")
    return ", ".join(arguments)


def with_steps(
    attack: Any, steps: int, fit_size: bool = False, names: SettingNames = _CUSTOMARY
) -> Any:
    """Return a copy of the attack with this many steps, or None if it has no steps.

    With `fit_size`, the step size changes so that the steps cross the ball several times.
    """
    names = _names_for(attack, names)
    settings = _settings(attack)
    changes = _step_settings(settings, names, steps, fit_size=fit_size)
    for name, share in names.schedule:
        if name in settings:
            changes[name] = max(1, int(share * steps))
    change_member = partial(with_steps, steps=steps, fit_size=fit_size, names=names)
    return _changed(attack, changes, names, change_member)


def with_eps(
    attack: Any, eps: Bound, nominal: float, seed: int, names: SettingNames = _CUSTOMARY
) -> Any:
    """Return the attack with this eps and seed, and with a step size that grows as eps does.

    `nominal` is the eps that the step size was chosen for, if the attack holds none itself.
    A function is given its eps when it is called, so only its step size changes.
    """
    names = _names_for(attack, names)
    settings = {name: value for name, value in _settings(attack).items() if not _is_infinite(value)}
    old_eps = _radius(settings, names)
    if old_eps is None:
        old_eps = nominal
    new_eps = _in_form_of(old_eps, eps)
    growth = new_eps / _largest(old_eps)

    changes = {}
    for name in names.step_sizes:
        size = _largest(settings.get(name))
        if size:
            changes[name] = size * growth
    if not _is_function(attack):
        changes |= {name: new_eps for name in names.radii if settings.get(name) is not None}
        if "seed" in settings:
            changes["seed"] = seed
    change_member = partial(with_eps, eps=eps, nominal=nominal, seed=seed, names=names)
    return _changed(attack, changes, names, change_member) or attack


def _adapter_function(attack: Any, name: str) -> Any:
    """Return the function of this name from the adapter of the attack's library, or None."""
    integration = owner_of(attack)
    return integration.function(name) if integration else None


def _is_function(attack: Any) -> bool:
    return inspect.isroutine(attack) or isinstance(attack, partial)


def _names_for(attack: Any, names: SettingNames) -> SettingNames:
    """Add the names that the attack's library uses."""
    setting_names = _adapter_function(attack, "setting_names")
    if setting_names:
        return names + setting_names(attack)
    return names


def _settings(attack: Any) -> dict[str, Any]:
    """Return an object's attributes, or a function's defaults with None where it has none."""
    if not _is_function(attack):
        return dict(vars(attack))
    defaults = {}
    for name, parameter in inspect.signature(attack).parameters.items():
        defaults[name] = None if parameter.default is parameter.empty else parameter.default
    return defaults


def _changed(
    attack: Any, changes: dict[str, Any], names: SettingNames, change_member: Callable[[Any], Any]
) -> Any:
    """Return a copy with these changes and with changed members, or None if there are neither."""
    if _is_function(attack):
        return partial(attack, **changes) if changes else None
    for name, value in vars(attack).items():
        # In Torchattacks, the attribute `attack` is only the attack's name.
        if name not in names.members or value is None or isinstance(value, str):
            continue
        if isinstance(value, list):
            changes[name] = [change_member(member) or member for member in value]
        else:
            changes[name] = change_member(value) or value
    if changes:
        return shallow_copy(attack, **changes)
    return None


def _step_count(settings: Mapping[str, Any], names: SettingNames) -> int | None:
    for name in names.steps:
        if isinstance(settings.get(name), int):
            return settings[name]
    return None


def _radius(settings: Mapping[str, Any], names: SettingNames) -> Any:
    """Return the first radius among the settings that is not zero, or None."""
    for name in names.radii:
        if _largest(settings.get(name)):
            return settings[name]
    return None


def _step_settings(
    settings: Mapping[str, Any], names: SettingNames, steps: int, *, fit_size: bool
) -> dict[str, Any]:
    """Return the changes that set the number of steps, and with `fit_size` their size too."""
    changes: dict[str, Any] = {name: steps for name in names.steps if name in settings}
    if not changes or not fit_size:
        return changes
    share_of_eps = min(PGD_STEP, _CROSSINGS / steps)
    eps = _radius(settings, names)
    if eps is not None:
        changes |= {name: share_of_eps * eps for name in names.step_sizes if name in settings}
    if "rel_stepsize" in settings:  # Foolbox uses this only if it has no absolute size.
        changes |= {"rel_stepsize": share_of_eps, "abs_stepsize": None}
    return changes


def _in_form_of(old_eps: Any, eps: Bound) -> Any:
    """Return eps in a form that the attack takes: one value per feature only if it had that."""
    if not getattr(old_eps, "ndim", 0):
        return highest(eps)
    if isinstance(eps, Tensor) and isinstance(old_eps, np.ndarray):
        return eps.cpu().numpy()
    return eps


def _largest(setting: Any) -> Any:
    """Return the largest value of a setting that may have one for each feature."""
    if getattr(setting, "ndim", 0):
        return float(as_tensor(setting).max())
    return setting


def _is_infinite(setting: Any) -> bool:
    return isinstance(setting, float) and math.isinf(setting)
