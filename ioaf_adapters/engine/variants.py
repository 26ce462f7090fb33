"""Copies of a user's attack with another eps, length or seed. The libraries' names are known."""

import functools
import inspect
from typing import Any

from ..adapters.reading import twin

_STEPS = ("steps", "max_iter", "n_iter", "nb_iter")
_SIZES = ("alpha", "eps_step", "abs_stepsize", "eps_iter")
_RADII = ("eps", "epsilon", "eps_orig", "max_epsilon")
# Where attacks keep the attacks that do their work.
_MEMBERS = ("_attack", "attack", "attacks", "_autoattack", "apgd", "apgd_targeted", "fab", "square")


def _settings(attack: Any) -> dict[str, Any]:
    if inspect.isroutine(attack) or isinstance(attack, functools.partial):
        parameters = inspect.signature(attack).parameters.values()
        return {
            each.name: None if each.default is each.empty else each.default for each in parameters
        }
    return dict(vars(attack))


def _changed(attack: Any, changes: dict[str, Any], alike: Any) -> Any:
    if inspect.isroutine(attack) or isinstance(attack, functools.partial):
        return functools.partial(attack, **changes)
    for name, member in vars(attack).items():
        if name in _MEMBERS and member is not None and not isinstance(member, str):
            many = isinstance(member, list)
            copies = [alike(each) or each for each in (member if many else [member])]
            changes[name] = copies if many else copies[0]
    return twin(attack, **changes) if changes else None


def with_steps(attack: Any, steps: int, fit_size: bool = False) -> Any:
    """None if it has no steps. With `fit_size`, they cross the ball several times and no more."""
    own = _settings(attack)
    changes: dict[str, Any] = {name: steps for name in (*_STEPS, "n_iter_orig") if name in own}
    if changes and fit_size:
        share, eps = min(0.25, 10 / steps), next((own[it] for it in _RADII if own.get(it)), None)
        changes |= {name: share * eps for name in _SIZES if name in own and eps}
        changes |= {"rel_stepsize": share, "abs_stepsize": None} if "rel_stepsize" in own else {}
    if "n_iter_2" in own:  # APGD works out its schedule once
        for name, part in {"n_iter_2": 0.22, "n_iter_min": 0.06, "size_decr": 0.03}.items():
            changes[name] = max(1, int(part * steps))
    if not changes and not own.keys() & set(_MEMBERS):
        return None
    return _changed(attack, changes, lambda member: with_steps(member, steps, fit_size))


def steps_of(attack: Any) -> int | None:
    own = _settings(attack)
    return next((own[name] for name in _STEPS if isinstance(own.get(name), int)), None)


def with_eps(attack: Any, eps: float, nominal: float, seed: int) -> Any:
    """`nominal` is the eps that its step size was chosen for, if it holds none itself."""
    own = _settings(attack)
    growth = eps / next((own[name] for name in _RADII if own.get(name)), nominal)
    changes = {name: own[name] * growth for name in _SIZES if own.get(name)}
    if not (inspect.isroutine(attack) or isinstance(attack, functools.partial)):
        changes |= {name: eps for name in _RADII if name in own and own[name] is not None}
        changes |= {"seed": seed} if "seed" in own else {}
    return _changed(attack, changes, lambda member: with_eps(member, eps, nominal, seed)) or attack
