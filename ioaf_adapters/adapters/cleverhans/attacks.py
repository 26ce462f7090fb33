"""The adapter for CleverHans: it lists the hooks, and reads a call into a `Call`.

CleverHans' attacks are functions that take all of their settings as arguments. We see their
queries by handing them a proxy in the place of `model_fn`. `run` and `copy_of` let the checks run
such an attack by themselves.
"""

import inspect
import math
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ...attacks import PGD_STEP
from ...core import Goal, Model, Threat, as_tensor, losses
from ...recording import Call, Method, Rerun, Visit, stepping
from .. import reading
from ..hooks import Entry, Hook, Invocation, NotCovered
from ..interceptor import Interceptor, ModelProxy, visiting
from ..reconfigure import longer_run
from . import ATTACKS

# Every other attack with a model takes steps of a fixed size on the cross-entropy.
_SPECIAL_METHODS = {
    "carlini_wagner_l2": Method("minimum_norm", losses.HINGE, unbounded=True),
    "hop_skip_jump_attack": Method("black_box", aligned=False, unbounded=True),
    "spsa": Method("black_box", aligned=False),
}
_WITHOUT_MODEL = ("noise", "semantic")
_FIXED_NORMS = {"carlini_wagner_l2": 2, "sparse_l1_descent": 1}
_DEFAULT_STEPS = 40
_UNSET = (inspect.Parameter.empty, None, math.inf, -math.inf)  # Such a default is no real value.


def hooks(module: ModuleType) -> list[Hook]:
    """Return an entry for each attack that this module of the library defines."""
    entries: list[Hook] = []
    for name in reading.defined_in(module) & set(ATTACKS):
        position = 0 if name in _WITHOUT_MODEL else 1
        entries.append(Entry(module, name, _describe, inputs=(position, "x")))
    return entries


def run(attack: Any, model: Model, threat: Threat, goal: Goal) -> Tensor:
    """Run the function, with values of ours for the arguments that have no default."""
    eps = threat.largest_eps
    ours = {"norm": threat.p, "eps_iter": PGD_STEP * eps, "nb_iter": _DEFAULT_STEPS}
    if threat.boxed:
        ours["clip_min"], ours["clip_max"] = threat.edges
    parameters = inspect.signature(attack).parameters
    options = {}
    for name, value in ours.items():
        if name in parameters and parameters[name].default in _UNSET:
            options[name] = value
    if "sanity_checks" in parameters:
        options["sanity_checks"] = False
    if goal.targeted:
        options["targeted"] = True
    return attack(model_fn=model, x=threat.clean, y=goal.labels, eps=eps, **options)


def copy_of(invocation: Invocation) -> Any:
    """Return the called function with its settings bound, and without what `run` supplies."""
    supplied = ("model_fn", "x", "y", "eps")
    settings = {name: value for name, value in invocation.by_name().items() if name not in supplied}
    return partial(invocation.function, **settings)


def _describe(invocation: Invocation) -> Interceptor:
    """Read a call, and replace its model with a proxy."""
    name = invocation.function.__name__
    arguments = invocation.by_name()
    if "model_fn" not in arguments:
        raise NotCovered("it is given no model, so there is nothing to measure")
    model = arguments["model_fn"]
    threat = _threat(name, arguments)
    goal = _goal(arguments)

    def in_single_precision(points: Tensor) -> Any:
        return model(points.float())

    if name in _SPECIAL_METHODS:
        method = _SPECIAL_METHODS[name]
        forward = model
    else:
        method = _descent(invocation.function, arguments)
        forward = in_single_precision  # These attacks cast their inputs so.
    settings = reading.plain(arguments)
    call = Call(
        attack=name,
        settings=settings,
        model=Model(forward, model),
        threat=threat,
        goal=goal,
        given_labels=arguments.get("y"),
        labels_predicted=goal is None,
        methods=(method,),
        keeps_successes=bool(arguments.get("confidence")),
        more_steps=longer_run(settings),
    )
    interceptor = Interceptor(call, ending=torch.clone)
    invocation.replace(0, ModelProxy(model, interceptor.query))
    return interceptor


def _threat(name: str, arguments: dict[str, Any]) -> Threat:
    clean = reading.inputs(arguments["x"])
    p = reading.order(arguments.get("norm", _FIXED_NORMS.get(name)))
    low, high = reading.box(arguments["clip_min"], arguments["clip_max"], clean)
    eps = float(arguments.get("eps", math.inf))
    return Threat(clean, p, eps, low, high, minimal="eps" not in arguments)


def _goal(arguments: dict[str, Any]) -> Goal | None:
    """Return the goal, or None if the attack takes the model's predictions for the labels."""
    # HopSkipJump has neither `y` nor `targeted`, and is targeted if it is given `y_target`.
    labels = arguments.get("y", arguments.get("y_target"))
    targeted = bool(arguments.get("targeted", labels is not None))
    if labels is not None:
        return Goal(reading.labels_for(arguments["model_fn"], labels), targeted=targeted)
    if targeted:
        raise NotCovered("targeted=True without y= aims at the class that is already predicted")
    return None


def _descent(attack: Callable[..., Tensor], arguments: dict[str, Any]) -> Method:
    steps = arguments.get("nb_iter", 1)
    step_size = arguments.get("eps_iter")
    return Method(
        stepping(steps),
        losses.CROSS_ENTROPY,
        _rerun(attack, arguments),
        reach=reading.reach(steps, step_size),
        step=reading.fixed_step(steps, step_size),
    )


def _rerun(attack: Callable[..., Tensor], arguments: dict[str, Any]) -> Rerun:
    """Return a function that runs the attack in a larger ball, from a start in the old one."""

    def rerun(threat: Threat, goal: Goal, visit: Visit) -> Tensor:
        eps = threat.largest_eps
        changes = {
            "model_fn": visiting(arguments["model_fn"], visit),
            "x": threat.clean,
            "y": goal.labels,
            "eps": eps,
            "eps_iter": eps * min(1, arguments["eps_iter"] / arguments["eps"]),
            "sanity_checks": False,
        }
        if "rand_minmax" in arguments:
            changes["rand_minmax"] = min(arguments["rand_minmax"] or math.inf, arguments["eps"])
        else:
            # This is sparse L1 descent. Its start has no size that we could set, and its sparsity
            # may have a value for each sample of the original batch.
            changes["rand_init"] = False
            changes["grad_sparsity"] = float(as_tensor(arguments["grad_sparsity"]).float().mean())
        return attack(**arguments | changes)

    return rerun
