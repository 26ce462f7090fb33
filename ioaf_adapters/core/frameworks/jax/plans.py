"""Cuts a jaxpr into the equations that the tape has to see, and compiled runs of all the others.

Running every equation by itself would be several times slower, and would compile each of them for
every batch size.
"""

import operator
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax.extend import core

from ..backend import Array
from ..tracing import Frame, Stack, is_plumbing_file
from .primitives import ARRAYS, CALLBACKS, begins_softmax, has_integers, stand_in_of

# For each primitive that we can look into, this is the parameter that holds its jaxpr.
CALLS = {
    "jit": "jaxpr",
    "remat2": "jaxpr",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
}
WITH_JAXPRS = (*CALLS, "cond", "scan", "while")
_CUSTOM_RULES = {"custom_jvp_call": "jvp_jaxpr_fun", "custom_vjp_call": "bwd"}


@dataclass(frozen=True)
class Part:
    """One equation with its stack, or else a compiled `function` of several.

    `followed` has the positions of the function's outputs that depend on a followed variable.
    """

    invars: Sequence[Any]
    outvars: Sequence[Any]
    equation: core.JaxprEqn | None = None
    stack: Stack = ()
    function: Callable[..., list[Array]] | None = None
    followed: Sequence[int] = ()


_plans: weakref.WeakKeyDictionary[core.Jaxpr, dict[tuple[bool, ...], list[Part]]]
_plans = weakref.WeakKeyDictionary()
_repeatable: weakref.WeakKeyDictionary[core.Jaxpr, bool] = weakref.WeakKeyDictionary()


def plan_of(jaxpr: core.Jaxpr, followed: Sequence[bool]) -> list[Part]:
    """Return the parts of a jaxpr. `followed` has a flag for each constant and each argument."""
    plans = _plans.setdefault(jaxpr, {})
    key = tuple(followed)
    if key not in plans:
        plans[key] = _cut(jaxpr, key)
    return plans[key]


def has_to_open(name: str, parameters: dict[str, Any], followed: list[bool]) -> bool:
    """Return whether the tape has to see inside a call, a branch or a loop.

    `followed` has a flag for each of its inputs. JAX has no backward pass for a `while`.
    """
    if name == "while" or name in _CUSTOM_RULES:
        return name == "while" or custom_rule_of(name, parameters) is not None
    for inner in core.jaxprs_in_params(parameters):
        flags = followed
        if name == "cond":
            flags = followed[1:]
        elif name == "scan":  # What it carries may come to depend on the rest.
            floats = [ARRAYS.is_continuous(variable.aval) for variable in inner.invars]
            flags = list(map(operator.or_, followed, floats))
        if any(part.equation for part in plan_of(inner, [False] * len(inner.constvars) + flags)):
            return True
    return False


def is_repeatable(jaxpr: core.Jaxpr) -> bool:
    """Return whether a second call would give the same outputs, and change nothing."""
    if jaxpr not in _repeatable:
        _repeatable[jaxpr] = all(map(_is_repeatable, jaxpr.eqns))
    return _repeatable[jaxpr]


def _is_repeatable(equation: core.JaxprEqn) -> bool:
    if equation.effects or equation.primitive.name in CALLBACKS:
        return False
    return all(map(is_repeatable, core.jaxprs_in_params(equation.params)))


def custom_rule(*functions: Any) -> tuple[str, int] | None:
    """Return the file and the line of the first of these functions that is not JAX's own.

    They are a custom gradient and the function that it is for. `defjvps` hides the former.
    """
    for function in functions:
        file = function.debug_info.func_filename or ""
        if not is_plumbing_file(file):
            return file, function.debug_info.func_lineno
    return None


def custom_rule_of(name: str, parameters: dict[str, Any]) -> tuple[str, int] | None:
    """Return the line of an equation's custom gradient, if it has one that is not JAX's own."""
    if name not in _CUSTOM_RULES:
        return None
    return custom_rule(parameters[_CUSTOM_RULES[name]], parameters["call_jaxpr"].jaxpr)


def _cut(jaxpr: core.Jaxpr, flags: tuple[bool, ...]) -> list[Part]:
    given = [*jaxpr.constvars, *jaxpr.invars]
    followed = {variable for variable, flag in zip(given, flags, strict=True) if flag}
    last_reader = {variable: len(jaxpr.eqns) for variable in _variables(jaxpr.outvars)}
    for index, equation in reversed(list(enumerate(jaxpr.eqns))):
        for variable in _variables(equation.invars):
            last_reader.setdefault(variable, index)
    parts = []
    run: list[core.JaxprEqn] = []
    for index, equation in enumerate([*jaxpr.eqns, None]):
        if equation and not _stands_alone(equation, followed):
            run.append(equation)
            if not followed.isdisjoint(_variables(equation.invars)):
                floats = [made for made in equation.outvars if ARRAYS.is_continuous(made.aval)]
                followed.update(floats)
            continue
        made = [variable for earlier in run for variable in earlier.outvars]
        needed = [variable for variable in made if last_reader.get(variable, -1) >= index]
        if needed:
            parts.append(_compiled(run, needed, followed, jaxpr))
        run = []
        if equation:
            parts.append(Part(equation.invars, equation.outvars, equation, _stack_of(equation)))
            followed.update(equation.outvars)
    return parts


def _stands_alone(equation: core.JaxprEqn, followed: set[core.Var]) -> bool:
    """Return whether an equation may hold an obstacle, takes logits, or must run only once."""
    if not _is_repeatable(equation):
        return True
    types = [
        given.aval if isinstance(given, core.Var) and given in followed else None
        for given in equation.invars
    ]
    flags = [aval is not None for aval in types]
    if not any(flags):
        return False
    name = equation.primitive.name
    if has_integers(types):
        return True
    if name == "reduce_max" and equation.invars[0].aval.ndim == 2:
        return begins_softmax(name, equation.params, _stack_of(equation))
    stand_in = stand_in_of(name, equation.params, types)
    if stand_in:
        return stand_in.applies_at(_stack_of(equation))
    if name in WITH_JAXPRS:
        return has_to_open(name, equation.params, flags)
    return not all(ARRAYS.is_continuous(made.aval) for made in equation.outvars)


def _compiled(
    run: list[core.JaxprEqn], outvars: list[core.Var], followed: set[core.Var], whole: core.Jaxpr
) -> Part:
    made = {variable for equation in run for variable in equation.outvars}
    read = [variable for equation in run for variable in _variables(equation.invars)]
    invars = [variable for variable in dict.fromkeys(read) if variable not in made]
    debug_info = whole.debug_info.with_unknown_names()
    jaxpr = core.ClosedJaxpr(core.Jaxpr([], invars, outvars, run, debug_info=debug_info), [])
    positions = [index for index, variable in enumerate(outvars) if variable in followed]
    return Part(invars, outvars, function=jax.jit(core.jaxpr_as_fun(jaxpr)), followed=positions)


def _variables(atoms: Sequence[Any]) -> list[core.Var]:
    return [atom for atom in atoms if isinstance(atom, core.Var)]


def _stack_of(equation: core.JaxprEqn) -> Stack:
    """Return the calls that made an equation, up to the function that its jaxpr was traced from."""
    traceback = equation.source_info.traceback
    frames = traceback.frames if traceback else []
    return tuple(Frame(frame.file_name, frame.line_num, frame.function_name) for frame in frames)
